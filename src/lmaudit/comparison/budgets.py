"""The step at which each run of one replicate reaches equal steps, equal bytes and equal FLOPs.

Every run takes `protocol.steps` steps. An equal budget is the most that all of them reach: the bytes that
the worst compressor reads, or the FLOPs that the cheapest run uses. The others are evaluated earlier.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from lmaudit.runs import RunPlan
from lmaudit.specs import ModelSpec
from lmaudit.specs.compare import BUDGETS, Budget

FRACTIONS = (0.25, 0.5, 1.0)
"""Of each budget, at which runs are compared. Powers of two, so a doubled budget reuses earlier points."""
MEASURED_WINDOWS = 4_096


@dataclass(frozen=True)
class BudgetSchedule:
    """The cost of one step of a run, and the step at which the run reaches each budget."""

    cost_per_step: dict[Budget, float]
    inference_flops_per_byte: float
    """Of a forward pass of the target model."""
    budget_steps: dict[Budget, float]
    """Not rounded."""

    def get_step(self, budget: Budget, fraction: float = 1.0) -> float:
        return max(1.0, fraction * self.budget_steps[budget])

    @property
    def eval_steps(self) -> list[int]:
        return sorted(
            {round(self.get_step(budget, fraction)) for budget in BUDGETS for fraction in FRACTIONS}
        )


def build_schedules(plans: Sequence[RunPlan], target: ModelSpec) -> list[BudgetSchedule]:
    """Return a schedule for each of the `plans` of one replicate. FLOPs are counted at `target`."""
    max_context = max(plan.spec.context for plan in plans)
    costs: list[dict[Budget, float]] = []
    for plan in plans:
        # Under protocol.context_bytes, the target's context scales with the run's.
        context = round(target.context * plan.spec.context / max_context)
        flops = plan.cost_model.tokens_per_step * target.flops_per_token(plan.cost_model.vocab_size, context)
        costs.append(
            {"updates": 1, "bytes": plan.spec.batch_size * _measure_window_bytes(plan), "flops": flops}
        )
    step_count = plans[0].spec.protocol.steps
    min_cost = {budget: min(cost[budget] for cost in costs) for budget in BUDGETS}
    schedules = []
    for plan, cost in zip(plans, costs, strict=True):
        tokens_per_byte = len(plan.train_text.ids) / plan.train_text.text_bytes
        inference_flops = cost["flops"] / plan.cost_model.tokens_per_step / 3 * tokens_per_byte
        steps = {budget: step_count * (min_cost[budget] / cost[budget]) for budget in BUDGETS}
        schedules.append(BudgetSchedule(cost, inference_flops, steps))
    return schedules


def _measure_window_bytes(plan: RunPlan) -> float:
    """Return the mean number of bytes that a training window predicts.

    Window starts are uniform in bytes, so compressible text gets more windows than it has tokens, and the
    mean bytes per token would be an underestimate.
    """
    text = plan.train_windows.text
    starts = text.find_token_indices(np.arange(MEASURED_WINDOWS) * text.text_bytes // MEASURED_WINDOWS)
    targets = starts[:, None] + np.arange(1, plan.spec.context + 1)
    return float(text.get_token_lengths(targets).sum() / MEASURED_WINDOWS)
