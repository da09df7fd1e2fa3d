"""Run the leaderboard's steps in order."""

from pathlib import Path

from lmaudit.corpus.suite import load_suite
from lmaudit.errors import UserError
from lmaudit.leaderboard.board import Board, build_board
from lmaudit.leaderboard.evidence import read_evidence
from lmaudit.leaderboard.measure import measure_submissions
from lmaudit.leaderboard.rows import escape_surrogates
from lmaudit.leaderboard.submissions import fit_cohort, list_unread_inputs, read_submissions
from lmaudit.runs.record import read_records
from lmaudit.specs import CorpusSpec, ProtocolSpec
from lmaudit.specs.leaderboard import LeaderboardSpec
from lmaudit.store import Store
from lmaudit.tokenization import open_corpus

DEFAULT_SUITE = Path(__file__).with_name("suite")
SYNTHETIC_NOTE = (
    "The built-in suite is a small sample of model-written synthetic text. "
    "Rank on natural text (suite=DIR) before you publish a result."
)


def rank_tokenizers(spec: LeaderboardSpec, store: Store, corpus: CorpusSpec | None = None) -> Board:
    """Return the board for `spec`. Without submissions, a cohort is fitted on `corpus` (default `sotu`)."""
    for setting, directory in (("submissions", spec.submissions), ("suite", spec.suite)):
        if directory and store.root.is_relative_to(Path(directory).expanduser().resolve()):
            raise UserError(
                f"output_dir ({store.root}) lies within {setting}={directory}, so lmaudit would read its own "
                "results as part of that. Set output_dir to a directory elsewhere."
            )
    evidence = read_evidence(spec.evidence, spec.encoding) if spec.evidence else {}
    submissions = read_submissions(spec.submissions, spec.encoding) if spec.submissions else []
    suite = load_suite(spec.suite or DEFAULT_SUITE, spec.reading, settings="reading", store=store)
    notes = [] if spec.suite else [SYNTHETIC_NOTE]
    if spec.submissions:
        notes += list_unread_inputs(spec.submissions, spec.encoding)
    else:
        # With the default protocol's cap, the corpus is the one that `train` has stored, or will.
        corpus = (corpus or CorpusSpec.preset("sotu")).with_train_bytes(ProtocolSpec().train_bytes)
        submissions = fit_cohort(spec.cohort, open_corpus(corpus, store), store)
        notes.append(f"There were no submissions, so this cohort was fitted on the corpus {corpus.name}.")
    try:
        records = read_records(store)
    except UserError as error:
        records = []
        notes.append(f"There is no LM-BPB column, because {error}")
    entries = measure_submissions(submissions, suite, store, spec.timeout_seconds, spec.memory_bytes)
    board = build_board(entries, suite, evidence, records, spec.resamples, spec.seed)
    if spec.suite:
        board.suite = escape_surrogates(str(spec.suite))
    board.notes += map(escape_surrogates, notes)
    return board
