"""RunSpec -> RunRecord.

`plan` computes a run's cache key, `execute` trains what the store lacks, and `results` turns the checkpoints
of a `trajectory` into records. `batch` executes several runs sequentially.
"""

from lmaudit.runs.batch import Outcome, Request, run_sequentially
from lmaudit.runs.estimate import estimate_seconds
from lmaudit.runs.execute import run
from lmaudit.runs.export import export_run
from lmaudit.runs.plan import Planner, RunPlan, plan_run, select_eval_documents
from lmaudit.runs.record import RunRecord, read_record, read_records
from lmaudit.runs.score import Score, score_run, verify_checkpoint
from lmaudit.runs.tracking import log_tables

__all__ = [
    "Outcome",
    "Planner",
    "Request",
    "RunPlan",
    "RunRecord",
    "Score",
    "estimate_seconds",
    "export_run",
    "log_tables",
    "plan_run",
    "read_record",
    "read_records",
    "run",
    "run_sequentially",
    "score_run",
    "select_eval_documents",
    "verify_checkpoint",
]
