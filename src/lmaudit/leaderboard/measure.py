"""Run each submission on the suite, in child processes with limits, and keep the counts in the store."""

import os
import pickle
import signal
import subprocess
import sys
import threading
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass
from importlib.metadata import version
from pathlib import Path
from typing import NamedTuple

from pydantic import BaseModel

from lmaudit.corpus import Partition
from lmaudit.errors import UserError
from lmaudit.leaderboard.submissions import Submission
from lmaudit.progress import format_bytes, open_progress_bar
from lmaudit.store import Store
from lmaudit.tokenization.sources import find_files, hash_source_file
lazy from lmaudit.leaderboard.worker import measure_loaded_tokenizer

VERSION = 3
MAX_WORKERS = 4
BASE_SECONDS, SECONDS_PER_MB = 30, 10
_ONE_THREAD = dict.fromkeys(("RAYON_NUM_THREADS", "OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS"), "1")


class FirstMismatch(NamedTuple):
    domain: str
    document: int
    byte: int
    detail: str
    """The quotation that follows the document's origin. The origin can change while the text stays."""


class Measurement(BaseModel):
    """One tokenizer on one suite."""

    format: str
    caveat: str | None
    """Why its fidelity is `core_only`, if it is."""
    scoring_note: str | None
    vocab_size: int
    tokenizer_sha256: str
    document_tokens: dict[str, list[int]]
    unknown_tokens: int
    lossy_documents: int
    first_mismatch: FirstMismatch | None
    leakage: str | None
    """The evidence that the tokenizer was fitted on the suite."""
    encode_bytes_per_second: float | None
    decode_bytes_per_second: float | None


@dataclass(frozen=True)
class MeasuredSubmission:
    """A submission with its measurement, or else with the reason that it has none."""

    submission: Submission
    file_hashes: Sequence[str] = ()
    measurement: Measurement | None = None
    failure: str | None = None


def measure_submissions(
    submissions: Sequence[Submission],
    suite: Mapping[str, Partition],
    store: Store,
    timeout_seconds: float | None,
    memory_bytes: int,
) -> list[MeasuredSubmission]:
    """Return a result for each submission. `timeout_seconds` and `memory_bytes` apply to each separately."""
    megabytes = sum(domain.text_bytes for domain in suite.values()) / 1e6
    workers = _WorkerPool(
        suite, store, timeout_seconds or round(BASE_SECONDS + SECONDS_PER_MB * megabytes), memory_bytes
    )
    cache_key_fields = {
        "suite": {name: domain.sha256 for name, domain in suite.items()},
        "libraries": [version(name) for name in ("lmaudit", "tokenizers", "sentencepiece")],
        "version": VERSION,
    }

    def measure_submission(submission: Submission) -> MeasuredSubmission:
        try:
            files, hashes = _hash_submission_files(submission)
        except (UserError, OSError, ValueError) as error:
            return MeasuredSubmission(submission, failure=str(error))
        if submission.sha256 and submission.sha256 not in hashes:
            failure = f"Its stated sha256 does not match: the SHA-256 of {files[0].name} is {hashes[0]}."
            return MeasuredSubmission(submission, hashes, failure=failure)

        def build(directory: Path) -> None:
            if submission.tokenizer:
                measurement = measure_loaded_tokenizer(submission.tokenizer, suite, store)
            else:
                measurement = workers.measure(files, submission.pattern)
            (directory / "measurement.json").write_text(measurement.model_dump_json(), "utf-8")

        try:
            inputs: dict[str, object] = {
                "files": hashes,
                "suffix": files[0].suffix,
                "pattern": submission.pattern,
            }
            inputs["provenance"] = sorted(path.name for path in files[0].parent.glob("*.provenance"))
            directory = store.get_or_build("cache/leaderboard", cache_key_fields | inputs, build)
        except UserError as error:
            return MeasuredSubmission(submission, hashes, failure=str(error))
        return MeasuredSubmission(
            submission, hashes, Measurement.model_validate_json((directory / "measurement.json").read_bytes())
        )

    executor = ThreadPoolExecutor(min(MAX_WORKERS, os.cpu_count() or 1))
    try:
        entries = executor.map(measure_submission, submissions)
        return list(open_progress_bar("Measuring", len(submissions), "tokenizer", iterable=entries))
    finally:
        executor.shutdown(wait=False, cancel_futures=True)
        workers.close()


def _hash_submission_files(submission: Submission) -> tuple[list[Path], list[str]]:
    if submission.failure:
        raise UserError(submission.failure)
    if not submission.path:
        raise UserError("Its row has no path.")
    submission.check_containment(submission.path)
    files = find_files(submission.path)
    for file in files:
        submission.check_containment(file)
    return files, [hash_source_file(file) for file in files]


class _WorkerPool:
    """A child process for each calling thread: started on first use, and restarted after it exits."""

    def __init__(
        self, suite: Mapping[str, Partition], store: Store, timeout_seconds: float, memory_bytes: int
    ) -> None:
        self.suite, self.timeout_seconds, self.memory_bytes = dict(suite), timeout_seconds, memory_bytes
        self.store = store
        self.processes: dict[int, subprocess.Popen[bytes]] = {}
        self.lock, self.closed = threading.Lock(), False

    def measure(self, files: Sequence[Path], pattern: str | None) -> Measurement:
        process, is_new = self._get_process()
        assert process.stdin
        assert process.stdout
        try:
            if is_new:
                pickle.dump((self.suite, self.store, self.timeout_seconds, self.memory_bytes), process.stdin)
            pickle.dump((files, pattern), process.stdin)
            process.stdin.flush()
            response: Measurement | str = pickle.load(process.stdout)
        except EOFError, BrokenPipeError, pickle.UnpicklingError:
            response = self._describe_exit(process.wait())
            _stop_process(process)
        if isinstance(response, str):
            raise UserError(response)
        return response

    def close(self) -> None:
        with self.lock:
            self.closed = True
        for process in self.processes.values():
            _stop_process(process)

    def _get_process(self) -> tuple[subprocess.Popen[bytes], bool]:
        thread = threading.get_ident()
        with self.lock:
            if self.closed:
                raise UserError("The leaderboard was stopped.")
            is_new = thread not in self.processes or self.processes[thread].poll() is not None
            if is_new:
                # -P keeps the working directory, which may hold submitted .py files, off the import path.
                self.processes[thread] = subprocess.Popen(
                    [sys.executable, "-P", "-m", "lmaudit.leaderboard.worker"],
                    stdin=subprocess.PIPE,
                    stdout=subprocess.PIPE,
                    stderr=subprocess.DEVNULL,
                    env=os.environ | _ONE_THREAD,
                )
            return self.processes[thread], is_new

    def _describe_exit(self, status: int) -> str:
        if -status in (signal.SIGPROF, signal.SIGALRM):
            return f"It timed out after {self.timeout_seconds:g} s. timeout_seconds sets that limit."
        return (
            f"The process that ran it crashed (status {status}), as it does past "
            f"{format_bytes(self.memory_bytes)} of memory. memory_bytes sets that limit."
        )


def _stop_process(process: subprocess.Popen[bytes]) -> None:
    process.kill()
    # Leaving the block closes the pipes, whose unsent bytes now have no reader.
    with suppress(BrokenPipeError), process:
        pass
    process.wait()
