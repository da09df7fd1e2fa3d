"""Run native code in daemon threads, so that signals end the process at once. It must release the GIL."""

from collections import deque
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from contextlib import nullcontext
from functools import partial
from threading import Semaphore, Thread
from typing import Any

import numpy as np
from numpy.typing import NDArray

from lmaudit.corpus.partition import split_into_batches

_BATCHES_PER_WORKER = 2


def call_interruptibly[Result](function: Callable[[], Result]) -> Result:
    """Return `function()`. The calling thread only waits, so it can run signal handlers."""
    return _start_thread(function).result()


def map_batches[Result](
    function: Callable[[slice], Result],
    sizes: NDArray[np.integer[Any]],
    batch_bytes: int,
    worker_count: int = 2,
) -> Iterator[Result]:
    """Yield `function(rows)` for consecutive batches, which `worker_count` threads compute in advance."""
    pending: deque[tuple[Future[Result], int]] = deque()
    semaphore = Semaphore(worker_count)
    prefetch_bytes = _BATCHES_PER_WORKER * worker_count * batch_bytes
    try:
        for rows in split_into_batches(sizes, batch_bytes):
            size = int(sizes[rows].sum())
            while pending and size + sum(queued for _, queued in pending) > prefetch_bytes:
                yield pending.popleft()[0].result()
            pending.append((_start_thread(partial(function, rows), semaphore), size))
        while pending:
            yield pending.popleft()[0].result()
    finally:
        for future, _ in pending:
            future.cancel()


def _start_thread[Result](
    function: Callable[[], Result], semaphore: Semaphore | None = None
) -> Future[Result]:
    """The interpreter joins the threads of a `ThreadPoolExecutor` at exit, but not this one."""
    future: Future[Result] = Future()

    def run_function() -> None:
        with semaphore or nullcontext():
            if future.set_running_or_notify_cancel():
                try:
                    future.set_result(function())
                except BaseException as error:
                    future.set_exception(error)

    Thread(target=run_function, daemon=True).start()
    return future
