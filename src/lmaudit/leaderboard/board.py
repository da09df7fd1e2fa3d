"""Build a Board from measurements: gates, scores, labels and unscored columns."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import asdict, dataclass, field
from importlib.metadata import version
from typing import Any

import numpy as np
lazy from scipy.stats import spearmanr

from lmaudit.corpus import Partition
from lmaudit.leaderboard import scores
from lmaudit.leaderboard.lm_results import Trained, find_comparable_runs
from lmaudit.leaderboard.measure import MeasuredSubmission, Measurement
from lmaudit.leaderboard.rows import BEST_OF_N_LABEL, BoardRow, Domain, escape_surrogates
from lmaudit.leaderboard.submissions import normalize_author
from lmaudit.runs.record import RunRecord
from lmaudit.specs.redaction import redact_paths

STATEMENT = (
    "This is a diagnostic relative to the cohort: it compares token counts with what these tokenizers "
    "achieve at each vocabulary size, and every score moves when the cohort does. "
    "It makes no claim about model quality."
)


@dataclass
class Board:
    rows: list[BoardRow]
    """Best first, and then the unranked."""
    domains: list[Domain]
    notes: list[str] = field(default_factory=list)
    """What a reader must know about this cohort or suite."""
    lm_comparison: dict[str, Any] | None = None
    """The runs behind the LM-BPB column, and the rank correlation of quality with it."""

    suite: str = "built-in"
    """The directory of the suite."""
    quotations: list[str] = field(default_factory=list)
    """The suite's text at each row's first round-trip mismatch. `summary` omits it."""

    @property
    def ranked(self) -> list[BoardRow]:
        return [row for row in self.rows if row.rank is not None]

    def summary(self) -> dict[str, Any]:
        """Return JSON values, with absolute paths redacted."""
        header = {"format_version": 1, "lmaudit": version("lmaudit"), "statement": STATEMENT}
        values = asdict(self)
        del values["quotations"]
        return {**header, **redact_paths(values)}


def build_board(
    entries: Sequence[MeasuredSubmission],
    suite: Mapping[str, Partition],
    evidence: Mapping[str, float],
    records: Iterable[RunRecord],
    resamples: int,
    seed: int,
) -> Board:
    """Return the ranking of `entries`. `evidence` maps normalized authors to review scores out of 20."""
    # One order for the sums, so that the order of submission does not move even the last digit.
    entries = sorted(entries, key=lambda entry: (entry.submission.name, repr(entry.submission)))
    domains = [Domain.from_partition(name, partition) for name, partition in suite.items()]
    authors = _choose_author_spellings(entry.submission.author for entry in entries)
    rows = []
    for entry in entries:
        key = normalize_author(entry.submission.author)
        rows.append(
            BoardRow.from_entry(
                entry, authors[key], list_failed_gates(entry, suite), evidence.get(key), domains
            )
        )
    board = Board(rows, domains)
    for row, entry in zip(rows, entries, strict=True):
        if entry.measurement and (mismatch := entry.measurement.first_mismatch):
            origin = suite[mismatch.domain].get_origin(mismatch.document)
            board.quotations.append(escape_surrogates(f"{row.name}, at {origin}{mismatch.detail}"))
    cohort = [
        (row, e.measurement) for row, e in zip(rows, entries, strict=True) if row.eligible and e.measurement
    ]
    if cohort:
        cohort = _exclude_isolated_tokenizers(board, cohort)
    if cohort:
        _assign_ranks(
            board, [row for row, _ in cohort], [measured for _, measured in cohort], resamples, seed
        )
    elif not any(row.eligible for row in rows):
        board.notes.append("Nothing is ranked: no row passed the gates.")
    rows.sort(key=lambda row: (row.rank is None, -round(row.quality or 0, 9), row.name))
    _label_author_leaders(board.ranked)
    if unmatched_authors := sorted(evidence.keys() - authors.keys()):
        board.notes.append(
            f"The evidence file reviews authors who have no row: {', '.join(unmatched_authors)}."
        )
    hashes = {row.tokenizer_sha256 for row in rows if row.tokenizer_sha256}
    if trained := find_comparable_runs(records, hashes):
        _add_lm_bpb(board, trained)
    return board


def list_failed_gates(entry: MeasuredSubmission, suite: Mapping[str, Partition]) -> str | None:
    """Return the reasons that `entry` is ineligible, joined, or None if it is eligible."""
    measured = entry.measurement
    if measured is None:
        return entry.failure
    reasons = []
    if measured.caveat:
        reasons.append(f"Its fidelity is core_only: {measured.caveat}.")
    if loss := measured.first_mismatch:
        reasons.append(
            f"It fails the round trip on {measured.lossy_documents:,} of {sum(map(len, suite.values())):,} "
            f"documents, first at {suite[loss.domain].get_origin(loss.document)}: "
            f"from byte {loss.byte}."
        )
    if measured.leakage:
        reasons.append(
            f"It was fitted on the suite: {measured.leakage}. Rank it on text that it has not seen."
        )
    if measured.unknown_tokens:
        reasons.append(f"It gave {measured.unknown_tokens:,} unknown token(s).")
    return " ".join(reasons) or None


def _choose_author_spellings(authors: Iterable[str]) -> dict[str, str]:
    """Return the most frequent spelling of each normalized author; ties go to mixed case."""
    counts = Counter(authors)
    rarest_first = sorted(
        counts, key=lambda name: (counts[name], not (name.islower() or name.isupper()), name)
    )
    return {normalize_author(name): name for name in rarest_first}


def _exclude_isolated_tokenizers(
    board: Board, cohort: list[tuple[BoardRow, Measurement]]
) -> list[tuple[BoardRow, Measurement]]:
    """Return `cohort` without any tokenizer that is the only one at one of exactly two vocabulary sizes.

    Its residual is 0 whatever its token counts, also if it is submitted twice. Its rows get that reason.
    """
    hashes_by_size = defaultdict(set)
    for _, measurement in cohort:
        hashes_by_size[measurement.vocab_size].add(measurement.tokenizer_sha256)
    if len(hashes_by_size) != 2 or len(cohort) == 2:
        return cohort
    for row, measurement in cohort:
        if len(hashes_by_size[measurement.vocab_size]) == 1:
            row.reason = (
                f"It is the only tokenizer with {measurement.vocab_size:,} types, one of only two vocabulary "
                "sizes, so the fitted line passes through it whatever its token counts. Add another "
                "tokenizer of that size or of a third size."
            )
            board.notes.append(
                f"{row.name} is alone at one of only two vocabulary sizes, so it is not ranked."
            )
    return [(row, measurement) for row, measurement in cohort if row.reason is None]


def _assign_ranks(
    board: Board, rows: list[BoardRow], measured: list[Measurement], resamples: int, seed: int
) -> None:
    sizes = [measurement.vocab_size for measurement in measured]
    if len(rows) <= (parameters := scores.count_line_parameters(sizes)):
        reason = (
            f"The cohort is too small to rank: the fitted line has {parameters} parameter(s), so it passes "
            f"through all {len(rows)} eligible row(s). Add another tokenizer."
        )
        board.notes.append(reason)
        for row in rows:
            row.reason = reason
        return
    vocab_sizes, weights = np.array(sizes), scores.compute_author_weights([row.author for row in rows])
    rates = np.array([[row.domains[domain.name].tokens_per_word for row in rows] for domain in board.domains])
    result = scores.compute_scores(rates, vocab_sizes, weights)
    for domain, intercept, slope in zip(
        board.domains, result.lines.intercept, result.lines.slope, strict=True
    ):
        domain.intercept, domain.slope = float(intercept), float(slope)
    indices = result.adjusted_compression_index
    for row_index, row in enumerate(rows):
        row.rank, row.author_rows = int(result.ranks[row_index]), round(1 / weights[row_index])
        row.quality, row.quality_shown = (
            float(result.quality[row_index]),
            int(result.quality_tenths[row_index]) / 10,
        )
        row.adjusted_compression_index = float(indices[row_index])
        for domain_index, domain in enumerate(board.domains):
            row.domains[domain.name].residual = float(result.lines.residuals[domain_index, row_index])
            row.domains[domain.name].percentile = float(result.percentiles[domain_index, row_index])
    board.notes += _list_cohort_notes(
        rows, sizes, bool((result.percentiles == 50).all())
    ) + _list_duplicate_notes(rows)
    single_document_domains = [domain.name for domain in board.domains if domain.documents == 1]
    if resamples and not single_document_domains:
        tokens = [
            np.array([measurement.document_tokens[domain.name] for measurement in measured]).T
            for domain in board.domains
        ]
        lows, highs = scores.compute_rank_intervals(tokens, vocab_sizes, weights, resamples, seed)
        for row, rank, low, high in zip(rows, result.ranks, lows, highs, strict=True):
            row.rank_low, row.rank_high = int(min(low, rank)), int(max(high, rank))
    if resamples and single_document_domains:
        board.notes.append(
            f"A domain that is one document cannot be resampled "
            f"({', '.join(single_document_domains)}), so there are no "
            "rank intervals. reading.document=paragraph or reading.document=line splits text files."
        )


def _list_cohort_notes(rows: Sequence[BoardRow], sizes: Sequence[int], all_tied: bool) -> list[str]:
    notes, rows_of_size = [], Counter(sizes)
    if all_tied:
        notes.append("Every row lies on the fitted line in every domain, so all tie at 50.")
    if len({row.author for row in rows}) == 1:
        notes.append(
            "All ranked rows are by one author, so they weigh the same and are compared only with each other."
        )
    if len(rows_of_size) == 1:
        notes.append(
            "All ranked rows have one vocabulary size, so the slope is 0 and fewer tokens rank higher."
        )
    return notes


def _list_duplicate_notes(rows: Sequence[BoardRow]) -> list[str]:
    """Return a note for each group of `rows` with equal token counts and different ranks."""
    by_counts = defaultdict(list)
    for row in rows:
        by_counts[tuple(result.tokens for result in row.domains.values())].append(row)
    return [
        f"{' and '.join(row.name for row in duplicates)} have the same token count in every domain. "
        "Only their vocabulary sizes set them apart."
        for duplicates in by_counts.values()
        if len({row.rank for row in duplicates}) > 1
    ]


def _label_author_leaders(best_first: Sequence[BoardRow]) -> None:
    for leader in {row.author: row for row in reversed(best_first)}.values():
        if leader.author_rows != 1:
            leader.labels.append(BEST_OF_N_LABEL)


def _add_lm_bpb(board: Board, trained: Trained) -> None:
    for row in board.rows:
        row.lm_bpb = trained.mean(row.tokenizer_sha256, "lm_bpb")
        row.lm_bpb_complete = trained.mean(row.tokenizer_sha256, "lm_bpb_complete")
    # A tokenizer that was submitted twice is still one observation.
    pairs = {
        row.tokenizer_sha256: (row.quality_shown, row.lm_bpb_complete)
        for row in board.ranked
        if row.lm_bpb is not None
    }
    quality, lm_bpb = np.array(list(pairs.values()), float).reshape(-1, 2).T
    correlation = None
    if len(pairs) > 2 and np.ptp(quality) and np.ptp(lm_bpb):
        correlation = float(spearmanr(quality, -lm_bpb).statistic)
    board.lm_comparison = trained.summary() | {"pairs": len(pairs), "rank_correlation": correlation}
