"""`lmaudit report`: a study's report, from the runs in `output_dir`."""

from lmaudit.cli.job import Job, Result
from lmaudit.cli.study import build_result
from lmaudit.cli.study_config import format_command_line
from lmaudit.specs import LoggerSpec
from lmaudit.workflows import execute_report


def run(job: Job) -> Result:
    return build_result(*execute_report(job.store, job.parse_spec(LoggerSpec), format_command_line(job)))
