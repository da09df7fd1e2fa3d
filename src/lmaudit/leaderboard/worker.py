"""The child process that runs submitted tokenizers, so that a crash or a timeout fails only one row.

It reads pickles from standard input, first the suite and the limits and then one request a tokenizer, and
answers each with a Measurement or the reason that there is none. Only lmaudit writes to either pipe.
"""

import os
import pickle
import resource
import signal
import sys
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

import numpy as np

from lmaudit.corpus import Partition
from lmaudit.errors import UserError
from lmaudit.leaderboard.leakage import SuiteOccurrences
from lmaudit.leaderboard.measure import FirstMismatch, Measurement
from lmaudit.progress import format_bytes
from lmaudit.store import Store
from lmaudit.tokenization.pretrained import read_tokenizer
from lmaudit.tokenization.round_trip import round_trip_batches
from lmaudit.tokenization.tokenizer import Tokenizer

TIMED_SIZE = 20_000
MIN_TIMED_BYTES = 10_000
MIN_TIMED_SECONDS = 0.1
"""The CPU clock can advance in steps of 10 ms."""


def measure_tokenizer(
    files: Sequence[Path], pattern: str | None, suite: Mapping[str, Partition], store: Store
) -> Measurement:
    tokenizer = read_tokenizer(files, pattern)
    tokenizer.source_directory = files[0].parent
    return measure_loaded_tokenizer(tokenizer, suite, store)


def measure_loaded_tokenizer(
    tokenizer: Tokenizer, suite: Mapping[str, Partition], store: Store
) -> Measurement:
    occurrences = SuiteOccurrences(tokenizer)
    encode_rate, decode_rate = _measure_throughput(tokenizer, suite)
    document_tokens: dict[str, list[int]] = {name: [] for name in suite}
    unknown_tokens, lossy_documents, first_mismatch = 0, 0, None
    for name, domain in suite.items():
        for batch in round_trip_batches(tokenizer, domain):
            document_tokens[name] += np.diff(batch.offsets).tolist()
            occurrences.add_tokens(batch.ids)
            if tokenizer.unknown_id is not None:
                unknown_tokens += int(np.count_nonzero(batch.ids == tokenizer.unknown_id))
            lossy_documents += len(batch.mismatches)
            if batch.mismatches and first_mismatch is None:
                mismatch = batch.mismatches[0]
                detail = str(replace(mismatch, origin=""))
                first_mismatch = FirstMismatch(name, mismatch.document, mismatch.byte, detail)
    return Measurement(
        format=tokenizer.format,
        caveat=tokenizer.caveat,
        scoring_note=tokenizer.scoring_note,
        vocab_size=tokenizer.vocab_size,
        tokenizer_sha256=tokenizer.sha256,
        document_tokens=document_tokens,
        unknown_tokens=unknown_tokens,
        lossy_documents=lossy_documents,
        first_mismatch=first_mismatch,
        leakage=occurrences.find_leakage(suite, store),
        encode_bytes_per_second=encode_rate,
        decode_bytes_per_second=decode_rate,
    )


def _measure_throughput(
    tokenizer: Tokenizer, suite: Mapping[str, Partition]
) -> tuple[float, float] | tuple[None, None]:
    """Return the bytes encoded and decoded per CPU second on each domain's start; None if too short."""
    texts = [text[:TIMED_SIZE] for domain in suite.values() for text in domain.take_prefix(TIMED_SIZE)]
    text_bytes = sum(len(text.encode()) for text in texts)
    if text_bytes < MIN_TIMED_BYTES:
        return None, None
    encoded = tokenizer.encode(texts)
    return (
        text_bytes / _time_repeatedly(lambda: tokenizer.encode(texts)),
        text_bytes / _time_repeatedly(lambda: list(map(tokenizer.decode, encoded))),
    )


def _time_repeatedly(operation: Callable[[], object]) -> float:
    """Return the mean CPU seconds of `operation`, repeated for at least `MIN_TIMED_SECONDS`."""
    start, call_count = time.process_time(), 0
    while (seconds := time.process_time() - start) < MIN_TIMED_SECONDS or not call_count:
        operation()
        call_count += 1
    return seconds / call_count


def _set_alarms(seconds: float) -> None:
    """Start timers that terminate the process after `seconds`, even in native code or without a parent.

    The limit is on CPU time, so that a busy machine costs no row its rank. The clock catches a blocked read.
    """
    signal.setitimer(signal.ITIMER_PROF, seconds)
    signal.setitimer(signal.ITIMER_REAL, 10 * seconds)


def serve_requests() -> None:
    responses = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)  # Whatever a library prints must stay out of the answers.
    suite, store, seconds, memory_bytes = pickle.load(sys.stdin.buffer)
    # A lower limit may already be in force.
    with suppress(ValueError):
        resource.setrlimit(resource.RLIMIT_DATA, (memory_bytes, memory_bytes))
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    while True:
        files, pattern = pickle.load(sys.stdin.buffer)
        _set_alarms(seconds)
        response: Measurement | str
        try:
            response = measure_tokenizer(files, pattern, suite, store)
        except UserError as error:
            response = str(error)
        except MemoryError:
            response = (
                f"It needs more than {format_bytes(memory_bytes)} of memory. memory_bytes sets that limit."
            )
        except Exception as error:  # A file can be malformed in more ways than a loader foresees.
            response = f"It could not be run ({type(error).__name__}: {error})."
        _set_alarms(0)
        pickle.dump(response, responses)
        responses.flush()


if __name__ == "__main__":
    serve_requests()
