"""Start the ranks of one node as child processes, and re-raise their errors in the parent."""

import multiprocessing
import os
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from multiprocessing.queues import SimpleQueue

from lightning.fabric.plugins.environments import LightningEnvironment
from torch.multiprocessing.spawn import ProcessExitedException, start_processes

from lmaudit.errors import UserError


def spawn_ranks(function: Callable[[], None], rank_count: int) -> None:
    """Call the picklable `function` in `rank_count` processes, with LOCAL_RANK and MASTER_PORT set.

    The first UserError or OSError of any rank is raised here. Other exceptions are bugs, and arrive as
    torch's ProcessRaisedException with the rank's traceback. No rank outlives this call.
    """
    with _use_spawn_start_method():
        errors: SimpleQueue[Exception] = multiprocessing.SimpleQueue()
        arguments = (function, LightningEnvironment().main_port, errors)
        context = start_processes(_run_rank, arguments, rank_count, join=False)
    try:
        while not context.join():
            pass
    except Exception as error:
        # The other ranks then fail in a collective operation, and one of them can exit first.
        if not errors.empty():
            raise errors.get() from None
        if isinstance(error, ProcessExitedException):
            raise UserError(
                f"A training process died ({error}). Repeat the command to resume from the last checkpoint."
            ) from None
        raise
    finally:
        for process in context.processes:
            process.kill()
            process.join()


def _run_rank(rank: int, function: Callable[[], None], port: int, errors: SimpleQueue[Exception]) -> None:
    threading.Thread(target=_exit_with_parent, daemon=True).start()
    os.environ.update(LOCAL_RANK=str(rank), MASTER_PORT=str(port))
    try:
        function()
    except (UserError, OSError) as error:
        errors.put(error)
        sys.exit(1)


def _exit_with_parent() -> None:
    """The parent holds the run's lock, so a rank that outlived it would write without one."""
    parent = multiprocessing.parent_process()
    assert parent
    parent.join()
    os._exit(1)


@contextmanager
def _use_spawn_start_method() -> Iterator[None]:
    """A child inherits the default start method, and cannot import the one that joblib's workers set."""
    previous = multiprocessing.get_start_method(allow_none=True)
    multiprocessing.set_start_method("spawn", force=True)
    try:
        yield
    finally:
        multiprocessing.set_start_method(previous, force=True)
