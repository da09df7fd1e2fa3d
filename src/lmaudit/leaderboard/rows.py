"""A row and a domain of the board, with the fields that the CSV and the JSON have. None is `null`."""

import json
import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Self

from lmaudit.corpus import Partition
from lmaudit.leaderboard.evidence import MAX_REVIEW_SCORE
from lmaudit.leaderboard.measure import MeasuredSubmission, Measurement

BASELINE_LABEL = "reference_baseline"
BEST_OF_N_LABEL = "author_best_of_N_selection_bias"
NATIVE_READINESS, ADAPTED_READINESS = 100, 70
MAX_REASON_LENGTH = 2000
"""A library's message can quote any amount of the file."""


@dataclass
class Domain:
    name: str
    documents: int
    bytes: int
    words: int
    sha256: str
    intercept: float | None = None
    slope: float | None = None
    """Of ln(tokens per word), for each doubling of the vocabulary."""

    @classmethod
    def from_partition(cls, name: str, text: Partition) -> Self:
        return cls(
            name, len(text), text.text_bytes, sum(len(document.split()) for document in text), text.sha256
        )


@dataclass
class DomainResult:
    tokens: int
    tokens_per_word: float
    residual: float | None = None
    percentile: float | None = None


@dataclass(kw_only=True)
class BoardRow:
    name: str
    author: str
    rank: int | None = None
    rank_low: int | None = None
    rank_high: int | None = None
    quality: float | None = None
    quality_shown: float | None = None
    adjusted_compression_index: float | None = None
    eligible: bool
    """Whether it passed the gates. It is then ranked, unless the fitted line must pass through it."""
    reason: str | None
    """Why it has no rank."""
    labels: list[str]
    baseline: bool
    author_rows: int | None = None
    """The ranked rows by its author: the N of the label, and the inverse of its weight."""
    vocab_size: int | None = None
    format: str | None = None
    fidelity: str | None = None
    lossy_documents: int | None = None
    unknown_token_rate: float | None = None
    readiness: int | None = None
    evidence_package_score: float | None
    traceability_score: int
    traceability_checks_json: str
    encode_mb_per_second_info_only: float | None = None
    decode_mb_per_second_info_only: float | None = None
    lm_bpb: float | None = None
    lm_bpb_complete: float | None = None
    path: str
    pattern: str | None
    repository: str | None
    source_path: str | None
    commit: str | None
    sha256: str | None
    """Of the file that was found, whatever the submission stated."""
    tokenizer_sha256: str | None = None
    """As run records have it. It differs from `sha256` where the file needed an adapter."""
    scoring_note: str | None = None
    """How its counts depart from the file's own pipeline: an NFC normalizer or a prefix space."""
    domains: dict[str, DomainResult] = field(default_factory=dict)

    @classmethod
    def from_entry(
        cls,
        entry: MeasuredSubmission,
        author: str,
        reason: str | None,
        review_score: float | None,
        domains: Sequence[Domain],
    ) -> Self:
        """Return a row with the fields that do not depend on the rest of the cohort."""
        submission = entry.submission
        checks = {
            "repository": bool(submission.repository),
            "source_path": bool(submission.source_path),
            # A branch or a tag can move, so only a hash pins.
            "commit": bool(re.fullmatch(r"[0-9a-fA-F]{7,64}", submission.commit or "")),
            "sha256": submission.sha256 in entry.file_hashes,
        }
        row = cls(
            name=escape_surrogates(submission.name),
            author=escape_surrogates(author),
            eligible=reason is None,
            reason=reason and escape_surrogates(reason[:MAX_REASON_LENGTH]),
            labels=[BASELINE_LABEL] if submission.baseline else [],
            baseline=submission.baseline,
            evidence_package_score=None if review_score is None else 100 / MAX_REVIEW_SCORE * review_score,
            traceability_score=25 * sum(checks.values()),
            traceability_checks_json=json.dumps(checks),
            path=escape_surrogates(str(submission.path)),
            pattern=submission.pattern,
            repository=submission.repository,
            source_path=submission.source_path,
            commit=submission.commit,
            sha256=next(iter(entry.file_hashes), None),
        )
        if entry.measurement:
            row._add_measurement(entry.measurement, domains)
        return row

    def _add_measurement(self, measured: Measurement, domains: Sequence[Domain]) -> None:
        self.vocab_size, self.format = measured.vocab_size, measured.format
        self.tokenizer_sha256, self.lossy_documents = measured.tokenizer_sha256, measured.lossy_documents
        self.scoring_note = measured.scoring_note
        self.fidelity = "core_only" if measured.caveat else "exact"
        if not measured.caveat:
            self.readiness = NATIVE_READINESS if measured.format == "tokenizer.json" else ADAPTED_READINESS
        totals = {name: sum(tokens) for name, tokens in measured.document_tokens.items()}
        self.unknown_token_rate = measured.unknown_tokens / max(1, sum(totals.values()))
        if measured.encode_bytes_per_second and measured.decode_bytes_per_second:
            self.encode_mb_per_second_info_only = measured.encode_bytes_per_second / 1e6
            self.decode_mb_per_second_info_only = measured.decode_bytes_per_second / 1e6
        # The counts of a tokenizer that drops text, or splits it as its author would not, only mislead.
        if self.eligible:
            self.domains = {
                domain.name: DomainResult(totals[domain.name], totals[domain.name] / max(1, domain.words))
                for domain in domains
            }


def escape_surrogates(text: str) -> str:
    """Return `text` with the undecodable bytes of a file name escaped, so that it encodes as UTF-8."""
    return text.encode(errors="backslashreplace").decode()
