"""`lmaudit compare`: which tokenizer to train with, and how sure that is."""

import sys
from collections.abc import Sequence
from dataclasses import replace
from functools import partial

from lmaudit.cli.config import CONFIG_ERRORS, format_config_error, quote_override
from lmaudit.cli.intrinsic import resolve_tokenizers
from lmaudit.cli.job import Job, Result
from lmaudit.cli.launch import launch_trainings, prepare_on_slurm
from lmaudit.cli.study import Options
from lmaudit.cli.study_config import format_command_line, parse_overrides
from lmaudit.comparison.advice import list_advice, list_plan_advice
from lmaudit.comparison.fit_command import format_fit_command
from lmaudit.comparison.pipeline import ComparisonPlan, plan_comparison
from lmaudit.comparison.planning import ComparisonConfig
from lmaudit.errors import UserError
from lmaudit.intrinsic import Measurements
from lmaudit.lm.distributed import is_main_process
from lmaudit.progress import format_duration, log
from lmaudit.report.intrinsic import build_corpus_tables
from lmaudit.report.terminal import escape_control_characters, print_view
from lmaudit.specs import LoggerSpec, ModelSpec
from lmaudit.specs.compare import CompareSpec
from lmaudit.workflows import execute_comparison


def run(job: Job) -> Result:
    return _run_prepared(prepare_on_slurm(job, _run_prepared))


def _run_prepared(job: Job) -> Result:
    config, options, logger = _build_config(job), job.parse_spec(Options), job.parse_spec(LoggerSpec)
    plan = plan_comparison(config, job.store, _show_intrinsic if is_main_process() else None)
    estimate = _describe_plan(plan)
    if options.dry_run:
        return estimate
    for line in estimate.view:
        log.info("%s", escape_control_characters(str(line)))
    outcome = execute_comparison(plan, logger, partial(launch_trainings, job), partial(_format_command, job))
    if outcome is None:
        return Result({})
    answer, report = outcome
    data = {
        "advice": list(map(vars, list_advice(answer))),
        "fit_command": format_fit_command(answer),
        "report": report.page,
        "runs_csv": report.runs_csv,
    }
    return Result(answer.summary() | data, report.view)


def _build_config(job: Job) -> ComparisonConfig:
    spec, base, overrides = job.parse_spec(CompareSpec), job.run_spec, parse_overrides(job)
    if spec.models and "model" in overrides:
        raise UserError("model and models cannot be used together. Put them all in models=[...].")
    for key in ("tokenizer.kind", "tokenizer.pattern"):
        if key in overrides:
            raise UserError(
                f"{key} would turn the entries into other tokenizers under the same names. List a preset of "
                "your own from --config-dir, or give an existing tokenizer its pattern as FILE::PATTERN."
            )
    if spec.vocab_sizes and "tokenizer.vocab_size" in overrides:
        spec = spec.replace(vocab_sizes=sorted({*spec.vocab_sizes, base.tokenizer.vocab_size}))
    models, target = [_compose_model(job, name) for name in spec.models], None
    if spec.target_model not in ModelSpec.presets():
        # The model.* overrides apply only to the models that are trained.
        target = _compose_model(replace(job, overrides=()), spec.target_model)
    return ComparisonConfig.create(spec, base, resolve_tokenizers(job, spec.tokenizers), models, target)


def _compose_model(job: Job, name: str) -> ModelSpec:
    try:
        return job.with_overrides([quote_override("model", name)]).parse_spec(ModelSpec).replace(name=name)
    except CONFIG_ERRORS as error:
        raise UserError(format_config_error(error, {})) from None


def _show_intrinsic(measurements: Measurements) -> None:
    print_view([*build_corpus_tables(measurements)[0].build_view(), ""], sys.stderr)


def _describe_plan(plan: ComparisonPlan) -> Result:
    seconds = plan.estimate_remaining_seconds()
    message = f"All {len(plan.trials)} runs are finished."
    if seconds:
        message = (
            f"{len(seconds)} of {len(plan.trials)} runs are to be trained, in about "
            f"{format_duration(sum(seconds))} if one after another on this machine."
        )
    excluded = list(map(vars, plan.excluded))
    data = {"trained": 0, "to_train": len(seconds), "seconds": sum(seconds), "excluded": excluded}
    return Result(data, [*(f"{advice.subject}: {advice.text}" for advice in list_plan_advice(plan)), message])


def _format_command(job: Job, overrides: Sequence[str]) -> str:
    """Return the command line of `job`, with `overrides` replacing the settings that they name."""
    replaced = {override.partition("=")[0] for override in overrides}
    replaced |= {"model"} if "models" in replaced else set()
    kept = tuple(override for override in job.overrides if override.partition("=")[0] not in replaced)
    return format_command_line(replace(job, overrides=kept), overrides)
