"""Produce a run's result: read it from the store, derive it from a longer run's history, or train."""

import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace

from lmaudit.errors import Interrupted
from lmaudit.lm.distributed import find_launched_ranks, is_main_process
from lmaudit.lm.preemption import is_stop_requested
from lmaudit.runs.plan import RunPlan, plan_run
from lmaudit.runs.record import RunRecord
from lmaudit.runs.recorder import Recorder
from lmaudit.runs.result_log import ResultLog, StudyLabels, log_stored_results
from lmaudit.runs.results import (
    derive_from_history,
    list_missing_budgets,
    list_requested_budgets,
    publish_reached,
    repair_checkpoint,
)
from lmaudit.runs.trajectory import verify_resume
from lmaudit.specs import LoggerSpec, ProtocolSpec, RunSpec, TrainerSpec
from lmaudit.store import Store
lazy from lmaudit.lm.hardware import Hardware, find_hardware
lazy from lmaudit.lm.module import TrainingJob
lazy from lmaudit.lm.training import train

type RecorderFactory = Callable[[ProtocolSpec], Recorder]


def run(
    spec: RunSpec, store: Store, logger: LoggerSpec | None = None, *, study: StudyLabels | None = None
) -> RunRecord:
    """Return the result of `spec`, and train only what `store` lacks. `study` labels it in wandb."""
    plan = plan_run(spec, store)
    disabled_logger = LoggerSpec(kind="none")
    # A study reports only `protocol.steps`. Its `also_steps` would be averaged into the same condition.
    logged_budgets = (
        list_requested_budgets(spec.protocol)[-1:] if study else list_requested_budgets(spec.protocol)
    )
    unlogged = {
        budget.steps: ResultLog(plan, budget, logger or disabled_logger, study) for budget in logged_budgets
    }

    def create_recorder(budget: ProtocolSpec) -> Recorder:
        """Log live only for a new result: a replay for a checkpoint may repeat a logged one."""
        result_log = unlogged.get(budget.steps)
        if result_log and result_log.is_pending and not plan.trajectory.read_result(budget):
            return Recorder(plan, unlogged.pop(budget.steps))
        return Recorder(plan, ResultLog(plan, budget, disabled_logger, study))

    if list_missing_budgets(plan):
        run_rank = _run_main_rank if is_main_process() else _run_secondary_rank
        run_rank(plan, create_recorder)
    record = plan.record
    assert record
    if is_main_process():
        repair_checkpoint(plan, record)
        log_stored_results(unlogged.values())
    return record


def _run_secondary_rank(plan: RunPlan, create_recorder: RecorderFactory) -> None:
    """Train whenever rank 0 must train, and otherwise wait until it publishes the results."""
    while missing := list_missing_budgets(plan):
        points = plan.trajectory.read_resume_points()
        if budgets := [
            budget
            for budget in missing
            if not any(derive_from_history(plan, point, budget) for point in points)
        ]:
            _train_budgets(plan, budgets, create_recorder)
        else:
            time.sleep(0.1)


def _run_main_rank(plan: RunPlan, create_recorder: RecorderFactory) -> None:
    with plan.store.lock(f"runs/{plan.key}"):
        plan.trajectory.remove_temporary_files()
        for point in plan.trajectory.read_resume_points():
            publish_reached(plan, point, resumed_from=None)
        while budgets := list_missing_budgets(plan):
            _train_budgets(plan, budgets, create_recorder)
            plan.trajectory.discard_replay_checkpoints()


def _train_budgets(plan: RunPlan, budgets: list[ProtocolSpec], create_recorder: RecorderFactory) -> None:
    """Train from one checkpoint through all of `budgets` for which it is the latest start point."""
    start = plan.trajectory.find_start_point(budgets[0])
    if start:
        verify_resume(start.directory)
    last_budget = [budget for budget in budgets if plan.trajectory.find_start_point(budget) == start][-1]

    spec = plan.spec.replace(protocol=last_budget)
    requested = replace(find_hardware(spec.trainer), precision=plan.precision)
    with lock_gpus(requested, spec.trainer, plan.store) as hardware:
        job = TrainingJob(
            spec,
            hardware,
            plan.train_windows,
            plan.eval_windows,
            plan.eval_partition.document_weights,
            start.directory if start else None,
            create_recorder(last_budget),
        )
        train(job)
    if is_stop_requested() and list_missing_budgets(plan):
        raise Interrupted


@contextmanager
def lock_gpus(hardware: Hardware, trainer: TrainerSpec, store: Store) -> Iterator[Hardware]:
    """Lock GPUs against the other jobs of `store`, and yield `hardware` with the locked devices.

    `trainer.devices=1` takes any free GPU. Jobs that see a single GPU, and launched ranks, lock nothing.
    """
    if hardware.device_count == 1 or find_launched_ranks():
        yield hardware
        return
    names = [f"gpu-{uuid}" for uuid in hardware.list_gpu_uuids()]
    with ExitStack() as stack:
        if trainer.devices == 1:
            hardware = replace(hardware, devices=(stack.enter_context(store.lock(*names)),))
        else:
            # Locking in order of UUID prevents deadlock between jobs that index the GPUs differently.
            for name in sorted({names[index] for index in hardware.devices}):
                stack.enter_context(store.lock(name))
        yield hardware
