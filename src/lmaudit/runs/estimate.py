"""Estimate the remaining training time of runs from their FLOPs and a timed matrix product."""

from collections.abc import Sequence
from dataclasses import replace
from functools import cache

from lmaudit.runs.plan import RunPlan
from lmaudit.runs.results import list_missing_budgets
from lmaudit.specs import TrainerSpec
lazy from lmaudit.lm.hardware import find_hardware

# Fractions of the matrix-product rate that training reaches, and the minimum duration of a step.
CPU_EFFICIENCY, GPU_EFFICIENCY, MIN_STEP_SECONDS = 0.55, 0.4, 0.005


def estimate_seconds(plans: Sequence[RunPlan]) -> list[float]:
    """Return the remaining seconds for each of `plans`; 0 for one with nothing to train."""
    measure_throughput = cache(_measure_throughput)

    def estimate_plan(plan: RunPlan) -> float:
        budgets = list_missing_budgets(plan)
        if not budgets:
            return 0.0
        plan = replace(plan, spec=plan.spec.replace(protocol=budgets[-1]))
        steps, protocol = plan.steps_left, plan.spec.protocol
        if not steps:
            return 0.0
        scheduled_steps = filter(protocol.on_grid, range(protocol.steps - steps + 1, protocol.steps))
        evaluation_count = len({*scheduled_steps, *(budget.steps for budget in budgets)})
        # Scoring a token costs a third of training on it.
        scoring_flops = (
            evaluation_count * plan.eval_windows.scored_tokens * plan.cost_model.flops_per_token / 3
        )
        flops_per_second, has_sparse_kernel = measure_throughput(plan.spec.trainer)
        step_flops = (
            plan.cost_model.sparse_flops_per_step if has_sparse_kernel else plan.cost_model.flops_per_step
        )
        return steps * max(MIN_STEP_SECONDS, step_flops / flops_per_second) + scoring_flops / flops_per_second

    return [estimate_plan(plan) for plan in plans]


def _measure_throughput(trainer: TrainerSpec) -> tuple[float, bool]:
    """Return the expected training FLOP/s, and whether the device has a sparse gradient kernel."""
    hardware = find_hardware(trainer)
    if hardware.accelerator == "cpu":
        return hardware.measure_flops() * CPU_EFFICIENCY, hardware.precision != "64-true"
    return hardware.measure_flops() * GPU_EFFICIENCY * len(hardware.devices) * trainer.num_nodes, False
