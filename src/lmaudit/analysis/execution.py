"""Run a study: check every run, train what the store lacks, and analyse."""

from dataclasses import replace

from lmaudit.analysis.findings import Findings, analyse_study
from lmaudit.analysis.tuning import tune_study
from lmaudit.comparison.arms import build_identical_ids_error, build_incomparable_error
from lmaudit.comparison.design import Study
from lmaudit.comparison.differences import differ_as_declared
from lmaudit.comparison.execution import Launcher, StudyPlan, plan_conditions, train_runs
from lmaudit.errors import UserError
from lmaudit.progress import log
from lmaudit.runs import RunPlan
from lmaudit.specs import LoggerSpec
from lmaudit.specs.study import Mdl, Paired
from lmaudit.store import Store

_FIXED_FIELDS = ("version", "text", "weights", "precision")
"""The fields of a run key that no study may declare as a difference."""


def plan_study(study: Study, store: Store) -> StudyPlan:
    """Plan the runs without training. Raise UserError if none of the study's analyses could be made."""
    if not study.needs_training:
        return StudyPlan([], [])
    plan = plan_conditions(study.conditions, store)
    problems = [problem for name in study.analyses if (problem := _find_problem(study, name, plan))]
    if len(problems) == len(study.analyses) and (problems or not plan.runs):
        raise UserError("\n".join([*plan.failures, *problems]))
    for problem in [*plan.failures, *problems]:
        log.info("%s The rest of the study goes on.", problem)
    return plan


def _find_problem(study: Study, name: str, plan: StudyPlan) -> str | None:
    """Return why the analysis `name` is impossible at every grid point, or None."""
    analysis, planned = study.analyses[name], plan.by_condition
    if isinstance(analysis, Mdl):
        return None
    reason = "it needs a condition that failed its check."
    for conditions in study.group_conditions(analysis).values():
        labels = [condition.label for condition in conditions]
        if not planned.keys() >= set(labels):
            continue
        plans = [[run.plan for run in planned[label]] for label in labels]
        settings = [replicates[0].shared_key_fields for replicates in plans]
        specs = [replicates[0].spec for replicates in plans]
        if is_ablation := differ_as_declared(specs, study.differences):
            settings = [{name: fields.get(name) for name in _FIXED_FIELDS} for fields in settings]
        if others := [
            label for label, setting in zip(labels, settings, strict=True) if setting != settings[0]
        ]:
            reason = str(build_incomparable_error(labels[0], others[0]))
        elif is_ablation:
            return None
        elif isinstance(analysis, Paired) and any(map(RunPlan.has_identical_ids, *plans, strict=False)):
            reason = str(build_identical_ids_error(*labels))
        else:
            return None
    return f"Analysis '{name}': {reason}"


def run_study(
    study: Study, store: Store, logger: LoggerSpec | None = None, launch: Launcher | None = None
) -> Findings:
    """Train what is missing, sequentially unless `launch` is given, and analyse the runs that finished."""
    tuned_count = 0
    if study.needs_tuning:
        plan_study(study, store)  # An impossible analysis should fail before any training.
        study, tuned_count = tune_study(study, store, logger, launch)
    training = train_runs(study.name, plan_study(study, store), store, logger, launch)
    findings = analyse_study(study, training.conditions, store)
    return replace(
        findings,
        failures=[*training.failures, *findings.failures],
        trained=tuned_count + training.trained_count,
    )
