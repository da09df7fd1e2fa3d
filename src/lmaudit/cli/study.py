"""`lmaudit study`: train what a study lacks, analyse it, and write its report."""

from dataclasses import replace
from functools import partial
from typing import Any

from lmaudit.analysis.execution import plan_study
from lmaudit.analysis.findings import Findings
from lmaudit.analysis.handover import load_rerun
from lmaudit.analysis.study import GROUPS
from lmaudit.analysis.tuning import list_trials
from lmaudit.cli.job import Job, Result
from lmaudit.cli.launch import launch_trainings, prepare_on_slurm
from lmaudit.cli.study_config import compose_study, format_command_line, parse_overrides
from lmaudit.comparison.arms import group_by
from lmaudit.comparison.design import Study
from lmaudit.progress import format_duration
from lmaudit.report.study.ablations import list_arm_differences
from lmaudit.report.tables import Column, Table
from lmaudit.report.writer import Report
from lmaudit.runs import estimate_seconds
from lmaudit.specs import LoggerSpec, Spec, TrainerSpec
from lmaudit.specs.study import RerunSpec, flatten_settings
from lmaudit.workflows import execute_rerun, execute_study


class Options(Spec):
    dry_run: bool = False


def run(job: Job) -> Result:
    return _run_prepared(prepare_on_slurm(job, _run_prepared, _list_trainers))


def _list_trainers(job: Job) -> list[TrainerSpec]:
    """Return the trainer of each run. A rerun has none to resolve, since its precision is saved."""
    conditions = () if job.parse_spec(RerunSpec).rerun else compose_study(job).conditions
    return [spec.trainer for condition in conditions for spec in condition.runs]


def _run_prepared(job: Job) -> Result:
    if (rerun := job.parse_spec(RerunSpec)).rerun:
        return _run_again(job, rerun)
    study, logger = compose_study(job), job.parse_spec(LoggerSpec)
    if job.parse_spec(Options).dry_run:
        return _describe_plan(job, study)
    launch = partial(launch_trainings, job)
    return build_result(*execute_study(study, job.store, logger, launch, format_command_line(job)))


def _run_again(job: Job, spec: RerunSpec) -> Result:
    overrides = {
        name: value
        for name, value in parse_overrides(job).items()
        if name.partition(".")[0] in (*GROUPS, "study") and name not in ("corpus", "trainer")
    }
    if "trainer" in parse_overrides(job):
        settings = job.parse_spec(TrainerSpec).model_dump(exclude={"precision"})
        overrides = flatten_settings(settings, "trainer.") | overrides
    if job.parse_spec(Options).dry_run:
        return _describe_plan(job, load_rerun(spec, overrides, job.store)[0])
    logger, launch = job.parse_spec(LoggerSpec), partial(launch_trainings, job)
    rerun = execute_rerun(spec, overrides, job.store, logger, launch, format_command_line(job))
    result = build_result(rerun.findings, rerun.report)
    return replace(
        result, data=result.data | {"agrees": rerun.agrees, "rerun": list(map(vars, rerun.agreements))}
    )


def build_result(findings: Findings, report: Report | None) -> Result:
    if report is None:
        return Result({})
    study = findings.study
    data = {
        "study": findings.name,
        "trained": findings.trained,
        "runs_csv": report.runs_csv,
        "report": report.page,
        "analyses": findings.summary(),
        "conditions": [condition.summary() for condition in findings.conditions],
        "failures": findings.failures,
        "differing_settings": list_arm_differences(study) if study else [],
        "tuned": {item.condition: study.candidates[item.best] for item in study.selections} if study else {},
    }
    return Result(data, report.view, failure="\n".join(findings.failures) or None)


def _describe_plan(job: Job, study: Study) -> Result:
    is_untuned = study.needs_tuning
    if is_untuned:
        trials = tuple(trial for condition in study.conditions for trial in list_trials(study, condition))
        study = Study(name=study.name, conditions=(*trials, *study.conditions))
    plan = plan_study(study, job.store)
    # A training costs what its longest budget does, since that includes the shorter ones.
    to_train = ([run for run in training if run.plan.steps_left] for training in plan.trainings)
    longest = {training[-1].label: training[-1].plan for training in to_train if training}
    estimates = dict(zip(longest, estimate_seconds(list(longest.values())), strict=True))
    runs: list[dict[str, Any]] = [
        {
            "condition": run.condition.label,
            "seed": run.spec.seed,
            "status": "train" if run.label in longest else "shared" if run.is_unfinished else "cached",
            "steps_left": run.plan.steps_left if run.label in longest else 0,
            "seconds": estimates.get(run.label, 0.0),
        }
        for run in plan.runs
    ]
    statuses = {"cached": "seeds cached", "train": "to train", "shared": "from another run"}
    columns = [Column("condition"), *(Column(status, label) for status, label in statuses.items())]
    columns += [Column("updates", format=","), Column("time", format=format_duration)]
    rows = [
        [
            condition,
            *(" ".join(str(run["seed"]) for run in group if run["status"] == status) for status in statuses),
            *(sum(run[key] for run in group) or None for key in ("steps_left", "seconds")),
        ]
        for condition, group in group_by(runs, lambda run: run["condition"]).items()
    ]
    seconds, cached = sum(estimates.values()), sum(run["status"] == "cached" for run in runs)
    note = f"{cached} of {len(runs)} runs are cached. {len(longest)} would be trained"
    note += f", in about {format_duration(seconds)} if one after another on this machine." if longest else "."
    if any(run_plan.spec.protocol.patience for run_plan in longest.values()):
        note += " That is the most: protocol.patience can end a run long before its budget."
    if is_untuned:
        note += " The reported runs are counted with untuned settings, so some may be cached already."
    data = {"study": study.name, "trained": 0, "cached": cached, "to_train": len(longest), "seconds": seconds}
    view = Table("plan", "", columns, rows, note).build_view() if runs else [f"{study.name} trains nothing."]
    return Result(data | {"runs": runs}, view, failure="\n".join(plan.failures) or None)
