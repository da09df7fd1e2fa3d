"""`lmaudit leaderboard`: rank existing tokenizers on a suite of domains."""

from pathlib import Path

from lmaudit.cli.job import Job, Result
from lmaudit.leaderboard.pipeline import rank_tokenizers
from lmaudit.report.leaderboard import build_terminal_view, write_leaderboard
from lmaudit.specs import CorpusSpec
from lmaudit.specs.leaderboard import LeaderboardSpec
from lmaudit.store import compute_cache_key


def run(job: Job) -> Result:
    spec, corpus = job.parse_spec(LeaderboardSpec), job.parse_spec(CorpusSpec)
    board = rank_tokenizers(spec, job.store, corpus)
    # The same command writes to the same directory, and no other command does.
    settings = {"board": spec.model_dump(mode="json"), "corpus": corpus.model_dump(mode="json")}
    directory = job.store.root / "leaderboard" / compute_cache_key(settings | {"from": str(Path.cwd())})
    files = write_leaderboard(board, directory)
    return Result(
        board.summary() | files,
        [*build_terminal_view(board), *(f"{kind}: {path}" for kind, path in files.items())],
    )
