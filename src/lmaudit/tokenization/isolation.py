"""Run a pipeline of unknown cost in a child process, with limits on CPU time and memory.

A regex can backtrack exponentially and normalizers can multiply the text, both in native code that cannot be
cancelled and that aborts when an allocation fails. One child serves all such tokenizers of a process.
"""

import atexit
import hashlib
import json
import os
import resource
import signal
import socket
import subprocess
import sys
import threading
from collections.abc import Sequence
from functools import cache
from multiprocessing.connection import Connection
from typing import Any, cast

from lmaudit.errors import UserError
from lmaudit.progress import format_bytes
from lmaudit.tokenization.byte_level import iter_steps
from lmaudit.tokenization.hf_backend import Backend, CompiledTokenizer, Ids, LibraryError
from lmaudit.tokenization.patterns import TRUSTED_REGEXES
from lmaudit.tokenization.staged_backend import StagedTokenizer

BASE_SECONDS, SECONDS_PER_MB = 2, 10
BASE_MEMORY_BYTES, MEMORY_PER_BYTE = 1_000_000_000, 500
"""The rates apply to the input of one call: a batch of text, or a `tokenizer.json` to compile."""
_MAX_THREADS = 4
"""Contention among more threads would count as CPU time."""
_CACHED_TOKENIZERS = 4
_lock = threading.Lock()


class LimitError(UserError):
    """A tokenizer exceeded the limit on CPU time or memory."""


def compile_tokenizer(description: str, pipeline: dict[str, Any]) -> Backend:
    """Return a backend for the `tokenizer.json` text `description`, whose parsed form is `pipeline`."""
    # A process with a CPU timer, such as a leaderboard worker, is already isolated and measures its own time.
    if _has_linear_cost(pipeline) or signal.getitimer(signal.ITIMER_PROF)[0]:
        return _compile_in_process(description)
    return IsolatedTokenizer(description)


def _compile_in_process(description: str) -> Backend:
    try:
        return CompiledTokenizer(description)
    except LibraryError as error:
        pipeline = json.loads(description)
        if not StagedTokenizer.supports_pipeline(pipeline):
            raise
        try:
            return StagedTokenizer(pipeline)
        except LibraryError:
            raise error from None


def _has_linear_cost(pipeline: dict[str, Any]) -> bool:
    """True if every regex is trusted, and each step that can lengthen text is small and occurs once."""
    for name in ("normalizer", "pre_tokenizer", "piece_normalizer", "decoder"):
        steps = list(iter_steps(pipeline.get(name)))
        types = [str(step.get("type")) for step in steps if step.get("type") != "Split"]
        if len(set(types)) < len(types) or "Precompiled" in types:
            return False
        for step in steps:
            regex = step["pattern"].get("Regex") if isinstance(step.get("pattern"), dict) else None
            inserted = str(step.get("content") or step.get("prepend") or "")
            if len(inserted) > 1 or (regex is not None and str(regex) not in TRUSTED_REGEXES):
                return False
    return True


class IsolatedTokenizer:
    """A proxy for a backend in the child process. After one LimitError, every call raises it."""

    def __init__(self, description: str) -> None:
        self._description, self._key = description, hashlib.sha256(description.encode()).digest()
        self._limit_message: str | None = None
        self.encode([])

    def encode(self, texts: Sequence[str]) -> list[Ids]:
        return cast(list[Ids], self._call_method("encode", sum(len(t.encode()) for t in texts), list(texts)))

    def decode(self, ids: Ids) -> str:
        return cast(str, self._call_method("decode", 4 * len(ids), ids))

    def get_vocabulary(self) -> dict[str, int]:
        return cast(dict[str, int], self._call_method("get_vocabulary", len(self._description)))

    def _call_method(self, method: str, input_bytes: int, *arguments: Any) -> Any:
        with _lock:
            if self._limit_message:
                raise LimitError(self._limit_message)
            process, connection = _start_child(os.getpid())
            try:
                connection.send((self._key, method, input_bytes, arguments))
                if (result := connection.recv()) is None:
                    connection.send(self._description)
                    result = connection.recv()
            except BaseException as error:
                _start_child.cache_clear()
                connection.close()
                if not isinstance(error, EOFError | ConnectionError):
                    process.kill()
                    process.wait()
                    raise
                self._limit_message = _explain_exit(process.wait(), input_bytes)
                raise LimitError(self._limit_message) from None
        if isinstance(result, LibraryError):
            raise result
        return result


def _explain_exit(status: int, input_bytes: int) -> str:
    context = f" on {format_bytes(input_bytes)} of text" if input_bytes else ""
    if status == -signal.SIGPROF:
        return (
            f"The tokenizer exceeded the CPU time limit of {BASE_SECONDS} s plus {SECONDS_PER_MB} s per MB"
            f"{context}: its pattern backtracks, or its normalizer expands the text. Remove nested "
            "quantifiers such as (x+)+ from tokenizer.pattern or from the tokenizer's file."
        )
    return (
        f"The tokenizer's process ended with status {status}{context}. Its memory limit is "
        f"{format_bytes(BASE_MEMORY_BYTES)} plus {MEMORY_PER_BYTE} times the input, which a normalizer or "
        "decoder that expands the text exceeds. Remove such steps from the tokenizer's file."
    )


@cache
def _start_child(_parent_pid: int) -> tuple[subprocess.Popen[bytes], Connection]:
    """`_parent_pid` is the cache key, so a forked process starts a child of its own."""
    parent_socket, child_socket = socket.socketpair()
    thread_count = str(min(_MAX_THREADS, os.process_cpu_count() or 1))
    environment = {"RAYON_NUM_THREADS": thread_count, **os.environ, "OPENBLAS_NUM_THREADS": "1"}
    with child_socket:
        process = subprocess.Popen(
            [sys.executable, "-P", "-c", f"from {__name__} import serve_requests; serve_requests()"],
            stdin=child_socket.fileno(),
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            env=environment | {"PYTHONPATH": os.pathsep.join(filter(None, sys.path))},
            start_new_session=True,
        )
    atexit.register(process.kill)
    return process, Connection(parent_socket.detach())


def serve_requests() -> None:
    """Run the child. It replies None to request a description, and exits when the parent disconnects."""
    connection = Connection(sys.stdin.fileno())
    backends: dict[bytes, Backend] = {}
    file_sizes: dict[bytes, int] = {}
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    while True:
        key, method, input_bytes, arguments = connection.recv()
        try:
            if key not in backends:
                connection.send(None)
                description = connection.recv()
                if len(backends) == _CACHED_TOKENIZERS:
                    del backends[next(iter(backends))]
                file_sizes[key] = len(description)
                _set_limits(len(description), sum(file_sizes[name] for name in backends))
                backends[key] = _compile_in_process(description)
            _set_limits(input_bytes, sum(file_sizes[name] for name in backends))
            result = getattr(backends[key], method)(*arguments)
        except LibraryError as error:
            result = error
        connection.send(result)


def _set_limits(input_bytes: int, compiled_file_bytes: int) -> None:
    """SIGPROF has no handler, so it ends the process even inside native code."""
    signal.setitimer(signal.ITIMER_PROF, BASE_SECONDS + SECONDS_PER_MB * input_bytes / 1e6)
    limit = BASE_MEMORY_BYTES + MEMORY_PER_BYTE * input_bytes + 100 * compiled_file_bytes
    _, hard_limit = resource.getrlimit(resource.RLIMIT_DATA)
    if hard_limit != resource.RLIM_INFINITY:
        limit = min(limit, hard_limit)
    resource.setrlimit(resource.RLIMIT_DATA, (limit, hard_limit))
