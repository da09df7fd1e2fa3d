"""Excess risk: a method's LM-BPB when fitted on n bytes, minus that of its largest fit, the oracle.

Two methods whose oracles differ have different hypothesis classes: one can express better tokenizers. Two
whose excess curves differ are different estimators: one approaches its oracle with less text.
"""

import itertools
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass
from typing import Any, Literal

from lmaudit.analysis.effects import measure_effect
from lmaudit.analysis.variance import SampleVariance, find_sample_variance
from lmaudit.comparison.design import Measured, check_comparable, rank_pair
from lmaudit.comparison.intervals import ERROR_RATE, Gap, PairedEffect, measure_gap
from lmaudit.comparison.ranking import Metric
from lmaudit.errors import UserError

Agreement = Literal["differ", "agree", "unresolved", "not compared"]


@dataclass(frozen=True)
class ExcessCurve:
    method: str
    fits: Sequence[Measured]
    """From the smallest sample to the oracle."""
    excess: Sequence[PairedEffect | None]
    """None where the vocabulary of the fit or of the oracle is below its requested size."""
    done_by: int | None
    """The smallest realized size, below the oracle's, from which the excess stays within the tolerance."""
    sigma_between: float | None
    """The SD across samples for the smallest fit that is compared, if it was measured."""

    @property
    def oracle(self) -> Measured:
        return self.fits[-1]


@dataclass(frozen=True)
class ExcessRiskComparison:
    """`first` minus `second`, so a positive gap favours `second`."""

    first: str
    second: str
    oracle_gap: PairedEffect | None = None
    oracles: Agreement = "not compared"
    excess_gap: PairedEffect | None = None
    """The gap that decided `curves`: the largest significant one, or else the largest."""
    excess_gap_bytes: int | None = None
    curves: Agreement = "not compared"

    @property
    def better_class(self) -> str | None:
        return self._get_better_method(self.oracle_gap) if self.oracles == "differ" else None

    @property
    def better_estimator(self) -> str | None:
        return self._get_better_method(self.excess_gap) if self.curves == "differ" else None

    def _get_better_method(self, gap: PairedEffect | None) -> str:
        return self.second if gap and gap.mean > 0 else self.first


@dataclass(frozen=True)
class ExcessRisk:
    grid_label: str
    curves: Sequence[ExcessCurve]
    readings: Sequence[ExcessRiskComparison]
    tolerance: float

    def summary(self) -> dict[str, Any]:
        curves = {
            curve.method: {
                "done_by": curve.done_by,
                "sigma_between": curve.sigma_between,
                "fits": [
                    fit.summary() | {"excess": excess and asdict(excess)}
                    for fit, excess in zip(curve.fits, curve.excess, strict=True)
                ],
            }
            for curve in self.curves
        }
        readings = [
            asdict(pair) | {"better_class": pair.better_class, "better_estimator": pair.better_estimator}
            for pair in self.readings
        ]
        return {"at": self.grid_label, "tolerance": self.tolerance, "curves": curves, "readings": readings}


def excess_risk(
    methods: Mapping[str, Sequence[Measured]],
    tolerance: float,
    at: str = "",
    spreads: Sequence[SampleVariance] = (),
) -> ExcessRisk:
    """Return the curve of each of `methods`, which has a condition for each size of fitting sample."""
    check_comparable([fit for fits in methods.values() for fit in fits])
    curves = [_build_curve(method, fits, tolerance, spreads) for method, fits in methods.items()]
    pairs = [_compare_curves(first, second, tolerance) for first, second in itertools.combinations(curves, 2)]
    return ExcessRisk(at, curves, pairs, tolerance)


def _build_curve(
    method: str, conditions: Sequence[Measured], tolerance: float, variances: Sequence[SampleVariance]
) -> ExcessCurve:
    fits = sorted(conditions, key=lambda fit: fit.fit_bytes)
    oracle = fits[-1]
    if fits[0].fit_bytes == oracle.fit_bytes:
        raise UserError(f"Excess risk needs '{method}' fitted on at least two amounts of text.")
    excess = [None if fit.short or oracle.short else measure_effect(fit, oracle) for fit in fits]
    done_by = None
    for fit, risk in zip(fits[-2::-1], excess[-2::-1], strict=True):
        if risk is None or risk.mean > tolerance:
            break
        done_by = fit.fit_bytes
    smallest = next((fit for fit, risk in zip(fits, excess, strict=True) if risk), oracle)
    variance = find_sample_variance(smallest.records[0], variances)
    return ExcessCurve(method, fits, excess, done_by, variance.components.sigma_between if variance else None)


def _compare_curves(first: ExcessCurve, second: ExcessCurve, tolerance: float) -> ExcessRiskComparison:
    first_fits, second_fits = (
        {
            fit.tokenizer.numeric_fit_bytes: fit
            for fit, risk in zip(curve.fits, curve.excess, strict=True)
            if risk
        }
        for curve in (first, second)
    )
    oracle_size = first.oracle.tokenizer.numeric_fit_bytes
    if not (first_fits and second_fits) or oracle_size != second.oracle.tokenizer.numeric_fit_bytes:
        return ExcessRiskComparison(first.method, second.method)

    def measure_size_gap(size: int | None, metric: Metric) -> Gap:
        """Return the gap between the oracles for `oracle_size`, and between the excesses otherwise."""
        oracles = rank_pair(first.oracle, second.oracle, metric)
        differences = oracles.bits["first"] - oracles.bits["second"]
        if size != oracle_size:
            fits = rank_pair(first_fits[size], second_fits[size], metric).bits
            differences = fits["first"] - fits["second"] - differences
        return measure_gap(differences, oracles.documents)

    def classify_sizes(sizes: list[int | None]) -> tuple[PairedEffect, int, Agreement]:
        gaps = {size: measure_size_gap(size, "lm_bpb") for size in sizes}
        # Any one size can show a difference, so the sizes split the error rate (Bonferroni).
        effects = {size: gaps[size].to_effect(first.oracle.seeds, ERROR_RATE / len(sizes)) for size in sizes}
        differs = {size: gap.excludes_zero and abs(gap.mean) > tolerance for size, gap in effects.items()}
        largest = max(sizes, key=lambda size: (differs[size], abs(gaps[size].mean)))
        agreement: Agreement = "unresolved"
        if differs[largest] and gaps[largest].mean * measure_size_gap(largest, "lm_bpb_complete").mean > 0:
            agreement = "differ"
        # Two one-sided tests at 5% are a 90% interval. All gaps must pass, so no correction is needed.
        elif all(
            gap.replicate_count > 1 and abs(gap.mean) + gap.compute_half_width(2 * ERROR_RATE) <= tolerance
            for gap in gaps.values()
        ):
            agreement = "agree"
        return effects[largest], first_fits[largest].fit_bytes, agreement

    oracle_gap, _, oracles = classify_sizes([oracle_size])
    sizes = [size for size in first_fits if size in second_fits and size != oracle_size]
    curves = classify_sizes(sizes) if sizes else ()
    return ExcessRiskComparison(first.method, second.method, oracle_gap, oracles, *curves)
