"""Everything but a command's result goes to standard error."""

import logging
import sys
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stdout
from typing import TextIO

from lmaudit.errors import format_error
from lmaudit.lm.distributed import find_launched_ranks, is_main_process
from lmaudit.progress import CONTROL_ESCAPES, log


class _EscapingHandler(logging.StreamHandler[TextIO]):
    def format(self, record: logging.LogRecord) -> str:
        return super().format(record).translate(CONTROL_ESCAPES)


@contextmanager
def log_to_stderr() -> Iterator[None]:
    """Send lmaudit's log and any library's printed output to standard error."""
    handlers, level, propagate = log.handlers, log.level, log.propagate
    log.handlers, log.propagate = [_EscapingHandler(sys.stderr)], False
    log.setLevel(logging.WARNING if not is_main_process() else logging.INFO)
    try:
        with redirect_stdout(sys.stderr):
            yield
    finally:
        log.handlers, log.propagate = handlers, propagate
        log.setLevel(level)


def format_job_failure(error: Exception) -> str:
    """Return the message for the `error` of one job, after which the other jobs continue.

    A rank that torchrun or srun started exits instead, or it would meet the other ranks in different jobs.
    """
    if find_launched_ranks():
        sys.exit(f"lmaudit: {format_error(error)}".translate(CONTROL_ESCAPES))
    return format_error(error)
