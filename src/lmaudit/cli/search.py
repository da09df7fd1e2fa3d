"""`lmaudit search`: find a tokenizer that beats BPE with GPT-4's pattern on the user's text."""

from functools import partial

from lmaudit.cli.job import Job, Result
from lmaudit.cli.launch import launch_trainings, prepare_on_slurm
from lmaudit.cli.study import Options
from lmaudit.cli.study_config import parse_overrides
from lmaudit.design_search.pipeline import plan_search
from lmaudit.errors import UserError
from lmaudit.progress import format_duration
from lmaudit.report.search import build_search_view
from lmaudit.specs import LoggerSpec
from lmaudit.specs.search import SearchSpec
from lmaudit.workflows import execute_search

_TOKENIZER_SETTINGS = ("tokenizer.vocab_size", "tokenizer.fit_bytes", "tokenizer.sample")


def run(job: Job) -> Result:
    return _run_prepared(prepare_on_slurm(job, _run_prepared))


def _run_prepared(job: Job) -> Result:
    spec, options, logger = job.parse_spec(SearchSpec), job.parse_spec(Options), job.parse_spec(LoggerSpec)
    overrides = parse_overrides(job)
    for key in overrides:
        if key.partition(".")[0] == "tokenizer" and key not in _TOKENIZER_SETTINGS:
            raise UserError(
                f"search chooses the tokenizer, so {key} cannot be set. It takes "
                f"{', '.join(_TOKENIZER_SETTINGS)}. To test a tokenizer of your own, use lmaudit compare."
            )
    plan = plan_search(spec, job.run_spec, job.store, chooses_size="tokenizer.vocab_size" not in overrides)
    if options.dry_run:
        names, size = [item.design.name for item in plan.candidates], plan.baseline.tokenizer.vocab_size
        seconds = plan.estimate_seconds(len(names))
        message = (
            f"These {len(names)} candidates are to be trained at {size:,} types, in about "
            f"{format_duration(seconds)} from the start, if one after another on this machine."
        )
        data = {"trained": 0, "candidates": names, "vocab_size": size, "seconds": seconds}
        return Result(data, [*names, message])
    result, paths = execute_search(plan, logger, partial(launch_trainings, job))
    return Result(result.summary() | paths, build_search_view(result, paths)) if paths else Result({})
