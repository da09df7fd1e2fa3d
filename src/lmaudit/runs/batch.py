"""Execute several runs sequentially. A failure does not stop the remaining runs."""

from collections.abc import Sequence
from dataclasses import dataclass

from lmaudit.errors import UserError, format_error
from lmaudit.lm.distributed import find_launched_ranks
from lmaudit.progress import log
from lmaudit.runs.execute import run
from lmaudit.runs.record import RunRecord
from lmaudit.runs.result_log import StudyLabels
from lmaudit.specs import LoggerSpec, RunSpec
from lmaudit.store import Store

Outcome = RunRecord | UserError
"""A run's result, or the error that prevented it."""


@dataclass(frozen=True)
class Request:
    spec: RunSpec
    study: StudyLabels
    progress_label: str
    """The request's index among all requests, such as `3/9`."""


def run_sequentially(requests: Sequence[Request], store: Store, logger: LoggerSpec | None) -> list[Outcome]:
    outcomes: list[Outcome] = []
    for request in requests:
        try:
            record = run(request.spec, store, logger, study=request.study)
        except Exception as error:
            # If one rank of torchrun or srun continued, the ranks would execute different runs.
            if find_launched_ranks():
                raise
            if not isinstance(error, UserError | OSError):
                log.exception("This is a fault in lmaudit:")
            # The error itself would keep the failed model in memory, through its traceback.
            outcomes.append(UserError(format_error(error)))
            status = "failed"
        else:
            outcomes.append(record)
            status = f"lm_bpb {record.lm_bpb:.4f}"
        log.info(
            "[%s] %s, seed %d: %s", request.progress_label, request.study.condition, request.spec.seed, status
        )
    return outcomes
