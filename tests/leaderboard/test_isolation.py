import json
import os

import pytest

from lmaudit.corpus.suite import load_suite
from lmaudit.leaderboard import measure
from lmaudit.leaderboard.submissions import Submission, read_submissions


@pytest.fixture
def measure_after(cohort_builder, store, monkeypatch):
    """The entry of a bad file, after checking that a good one behind it in the same queue was measured."""
    monkeypatch.setattr(measure, "MAX_WORKERS", 1)

    def run(name, seconds=None, memory_bytes=4 * 10**9):
        paths = [
            cohort_builder.directory / name,
            cohort_builder.directory / cohort_builder.write_tokenizer("good.json", "z"),
        ]
        submissions = [Submission("t", "Ada", path) for path in paths]
        bad, good = measure.measure_submissions(
            submissions, load_suite(cohort_builder.suite), store, seconds, memory_bytes
        )
        assert good.measurement.document_tokens["one"] == [40, 20, 40]
        assert bad.measurement is None
        return bad.failure

    return run


def test_timeout_fails_only_that_submission(cohort_builder, measure_after):
    # Millions of letters, rewritten 10,000 times: minutes of work in little memory.
    def replace(old, new):
        return {"type": "Replace", "pattern": {"String": old}, "content": new}

    steps = [replace("a", "a" * 100_000)] + 5_000 * [replace("a", "b"), replace("b", "a")]
    cohort_builder.write_tokenizer("slow.json", "", normalizer={"type": "Sequence", "normalizers": steps})
    assert "timed out after 2 s" in measure_after("slow.json", seconds=2)


def test_memory_exhaustion_fails_only_that_submission(cohort_builder, measure_after):
    steps = 4 * [{"type": "Replace", "pattern": {"String": "a"}, "content": "a" * 100_000}]
    cohort_builder.write_tokenizer("bomb.json", "", normalizer={"type": "Sequence", "normalizers": steps})
    assert "500 MB of memory" in measure_after("bomb.json", memory_bytes=5 * 10**8)


def test_fifo_is_rejected_without_blocking(cohort_builder, measure_after):
    os.mkfifo(cohort_builder.directory / "pipe.json")
    assert "not a regular file" in measure_after("pipe.json")


def test_submitted_code_is_not_executed(cohort_builder, store, monkeypatch):
    author = cohort_builder.directory / "entries" / "ada"
    cohort_builder.write_tokenizer("entries/ada/tokenizer.json", "a")
    for module in ("custom", "numpy", "lmaudit", "sitecustomize"):
        (author / f"{module}.py").write_text("open('ran', 'w')")
    (author / "tokenizer_config.json").write_text(
        json.dumps({"auto_map": {"AutoTokenizer": ["custom.T", None]}})
    )
    monkeypatch.chdir(author)
    (entry,) = measure.measure_submissions(
        read_submissions(author.parent), load_suite(cohort_builder.suite), store, None, 10**10
    )
    assert entry.measurement.document_tokens["one"] == [20, 20, 40]
    assert not (author / "ran").exists()
