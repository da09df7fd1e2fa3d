"""The forecast of one gap.

At equal tokens, gap = the target's reducible loss x the fitted combination of the gaps in the evidence. Any
other budget gives the two models unequal numbers of tokens, whose effect comes from the scaling law.
"""

import math
from collections.abc import Mapping
from dataclasses import dataclass

from lmaudit.forecast.calibration import WIDENING_PER_OCTAVE, Fit
from lmaudit.forecast.evidence import Feature
from lmaudit.forecast.scaling import Target
from lmaudit.specs.compare import Budget

SCALING_LAW_MARGIN = 2 / 3
"""The assumed relative 95% half-width of the effect of unequal tokens. Few published pairs test it."""


@dataclass(frozen=True)
class Candidate:
    """A tokenizer's evidence on one text."""

    rates: Mapping[Feature, float]
    """Per byte."""
    vocab_size: float

    def count_cost_per_token(self, budget: Budget, target: Target) -> float:
        """Return how much of `budget` one training token uses."""
        costs = {"updates": 1, "bytes": 1 / self.rates["tokens"]}
        return (costs | {"flops": target.count_flops_per_token(self.vocab_size)})[budget]


@dataclass(frozen=True)
class ForecastGap:
    """First minus second, in BPB, with a 95% interval."""

    mean: float
    low: float
    high: float

    @property
    def excludes_zero(self) -> bool:
        return self.low > 0 or self.high < 0

    def extend_to_zero(self) -> ForecastGap:
        return ForecastGap(self.mean, min(self.low, 0), max(self.high, 0))

    def __neg__(self) -> ForecastGap:
        return ForecastGap(-self.mean, -self.high, -self.low)


def compute_budget_effect(first: Candidate, second: Candidate, target: Target, budget: Budget) -> float:
    """Return the BPB that `first` loses to `second` by training on fewer tokens under `budget`."""
    cost_ratio = first.count_cost_per_token(budget, target) / second.count_cost_per_token(budget, target)
    return target.bpb_per_log_tokens * math.log(cost_ratio)


def compute_error_terms(first: Candidate, second: Candidate) -> tuple[float, float]:
    """Return the factors of `Fit.margins`. The more two token counts differ, the larger the error is."""
    return 1.0, abs(math.log(first.rates["tokens"] / second.rates["tokens"]))


def forecast_gap(
    first: Candidate,
    second: Candidate,
    target: Target,
    budget: Budget,
    fit: Fit,
    *,
    measurement_margin: float = 0.0,
    extrapolated_octaves: float = 0.0,
) -> ForecastGap:
    """Return the gap at `target`.

    `measurement_margin` is the 95% half-width of the combination of the evidence under `fit.coefficients`.
    """
    relative_gap = sum(
        coefficient * (first.rates[name] - second.rates[name])
        for name, coefficient in fit.coefficients.items()
    )
    terms = zip(fit.margins, compute_error_terms(first, second), strict=True)
    backtest_margin = target.reducible_bpb * math.hypot(*map(math.prod, terms))
    budget_effect = compute_budget_effect(first, second, target, budget)
    margin = math.hypot(
        backtest_margin * (1 + WIDENING_PER_OCTAVE * extrapolated_octaves),
        SCALING_LAW_MARGIN * budget_effect,
        target.reducible_bpb * measurement_margin,
    )
    mean = target.reducible_bpb * relative_gap + budget_effect
    return ForecastGap(mean, mean - margin, mean + margin)
