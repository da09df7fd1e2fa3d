"""Plan the runs of some conditions, and train those that the store lacks.

Runs that differ only in their budget are one training. They run shortest first, so each continues the last
and every budget keeps its best checkpoint.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import chain, count
from typing import NamedTuple

from lmaudit import runs
from lmaudit.comparison.arms import group_by
from lmaudit.comparison.design import Condition, Measured
from lmaudit.errors import UserError
from lmaudit.lm.distributed import is_main_process
from lmaudit.progress import log, open_progress_bar
from lmaudit.runs import Outcome, Request, RunRecord
from lmaudit.runs.result_log import ResultLog, StudyLabels, compute_study_key, log_stored_results
from lmaudit.runs.results import list_missing_budgets
from lmaudit.specs import LoggerSpec, RunSpec
from lmaudit.store import Store

Launcher = Callable[[Sequence[Sequence[Request]]], Sequence[Outcome]]
"""Returns the concatenated outcomes of several trainings. The requests of one training run in order."""


@dataclass(frozen=True)
class PlannedRun:
    condition: Condition
    spec: RunSpec
    plan: runs.RunPlan

    @property
    def label(self) -> str:
        return f"{self.condition.label}, seed {self.spec.seed}"

    @cached_property
    def is_unfinished(self) -> bool:
        return bool(list_missing_budgets(self.plan))


@dataclass(frozen=True)
class StudyPlan:
    runs: Sequence[PlannedRun]
    """Of the conditions that passed their checks."""
    failures: Sequence[str]

    @property
    def by_condition(self) -> dict[str, list[PlannedRun]]:
        return group_by(self.runs, lambda run: run.condition.label)

    @property
    def trainings(self) -> list[list[PlannedRun]]:
        """The unfinished runs of each training, in order of seed, so an interrupted study has whole pairs."""
        missing = sorted((run for run in self.runs if run.is_unfinished), key=lambda run: run.spec.seed)
        trainings = group_by(missing, lambda run: run.plan.key).values()
        return [sorted(training, key=lambda run: run.spec.protocol.steps) for training in trainings]

    def collect_conditions(self, outcomes: Mapping[str, Outcome | None] | None = None) -> list[Measured]:
        """Return the finished runs. `outcomes`, by label, take precedence over the store."""
        conditions = []
        for planned in self.by_condition.values():
            results = [(outcomes or {}).get(run.label) or run.plan.record for run in planned]
            if records := tuple(result for result in results if isinstance(result, RunRecord)):
                key = planned[0].condition
                conditions.append(Measured(arm=key.arm, point=key.point, records=records))
        return conditions


class TrainingResult(NamedTuple):
    conditions: list[Measured]
    failures: list[str]
    trained_count: int
    """The number of models that were trained or continued. The budgets of one model count once."""


def plan_conditions(conditions: Sequence[Condition], store: Store) -> StudyPlan:
    """Read the text, build every tokenizer and check its round trips. Failed conditions are left out."""
    planned, errors, planner = [], [], runs.Planner(store)
    with open_progress_bar("Checking", len(conditions), "condition") as bar:
        for condition in conditions:
            try:
                planned += [PlannedRun(condition, spec, planner.plan(spec)) for spec in condition.runs]
            except UserError as error:
                errors.append((condition.label, error))
            bar.update()
    return StudyPlan(planned, _format_failures(errors))


def train_runs(
    name: str, plan: StudyPlan, store: Store, logger: LoggerSpec | None = None, launch: Launcher | None = None
) -> TrainingResult:
    """Train the unfinished runs of `plan`, sequentially unless `launch` is given.

    `logger` also receives the cached results, under the study `name`. A launcher logs what it trains.
    """
    by_condition = plan.by_condition
    study_key = compute_study_key(
        (label, [run.plan for run in group]) for label, group in by_condition.items()
    )
    labels = {label: StudyLabels(name, study_key, label) for label in by_condition}
    missing = list(chain(*plan.trainings))
    if logger and is_main_process():
        log_stored_results(
            ResultLog(run.plan, run.spec.protocol, logger, labels[run.condition.label])
            for run in plan.runs
            if not run.is_unfinished
        )
    # The other missing runs are derived from the history of a longer one.
    to_train = [run for run in missing if run.plan.steps_left]
    outcomes: dict[str, Outcome] = {}
    if missing:
        log.info("%s: %d of %d runs are finished.", name, len(plan.runs) - len(missing), len(plan.runs))
        positions = (f"{number}/{len(missing)}" for number in count(1))
        requests = [
            [Request(run.spec, labels[run.condition.label], next(positions)) for run in training]
            for training in plan.trainings
        ]
        results = launch(requests) if launch else runs.run_sequentially(list(chain(*requests)), store, logger)
        outcomes = dict(zip((run.label for run in missing), results, strict=True))
    trained = {run.plan.key for run in to_train if isinstance(outcomes[run.label], RunRecord)}
    errors = [
        (run.label, error) for run in plan.runs if isinstance(error := outcomes.get(run.label), UserError)
    ]
    failures = [*plan.failures, *_format_failures(errors)]
    return TrainingResult(plan.collect_conditions(outcomes), failures, len(trained))


def _format_failures(errors: Sequence[tuple[str, UserError]]) -> list[str]:
    """Return each cause once, after the labels of all runs that it stopped."""
    causes = group_by(errors, lambda failure: str(failure[1]))
    return [f"{'; '.join(label for label, _ in failed)}: {cause}" for cause, failed in causes.items()]
