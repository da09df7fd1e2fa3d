"""Intervals for a difference in BPB, when both the replicates and the scored text are random.

The data are bits, with a row for each replicate and a column for each document. A replicate's seed and
fitting sample shift its row, and a group of documents shifts its columns, so the variance of the mean has a
component for each. More replicates reduce only the first component, and more text only the second.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from statistics import fmean, stdev

import numpy as np
from numpy.typing import NDArray
lazy from scipy.special import stdtrit

from lmaudit.comparison.documents import Bits, ScoredDocuments
from lmaudit.errors import UserError
from lmaudit.specs.compare import MAX_REPLICATES, MIN_VERDICT_REPLICATES

ERROR_RATE = 0.05


@dataclass(frozen=True)
class PairedEffect:
    """The stored form of a `Gap`, with the seed of each difference."""

    seeds: tuple[int, ...]
    differences: tuple[float, ...]
    mean: float
    sd: float | None
    """The sample SD (n - 1) of the differences. None for one seed."""
    low: float | None
    high: float | None
    """None if neither the seeds nor the text give a variance."""
    limitation: str | None = None
    """What the interval does not cover."""

    @property
    def excludes_zero(self) -> bool:
        """False for one seed, whose interval omits the variance between seeds."""
        return self.sd is not None and ((self.low or 0) > 0 or (self.high or 0) < 0)

    @property
    def by_seed(self) -> dict[int, float]:
        return dict(zip(self.seeds, self.differences, strict=True))

    def is_contradicted_by(self, other: PairedEffect) -> bool:
        """True if this effect has a sign and the mean of `other` does not have the same one."""
        return self.mean != 0 and self.mean * other.mean <= 0


@dataclass(frozen=True)
class Gap:
    """A paired difference in bits per byte."""

    differences: tuple[float, ...]
    """One for each replicate."""
    text_variance: float = 0.0
    """The variance of the mean that is due to the sample of documents."""
    effective_groups: float = 1.0
    """The number of equally sized, independent groups that the text is equivalent to."""
    covers_text: bool = False
    """False if some stratum has only one group, or if no bits for single documents are known."""
    arm_count: int = 2
    pooled_variance: float = 0.0
    """The mean `replicate_variance` of all pairs among the `arm_count` arms of the comparison."""

    @property
    def mean(self) -> float:
        return fmean(self.differences)

    @property
    def replicate_count(self) -> int:
        return len(self.differences)

    @property
    def replicate_variance(self) -> float:
        """The variance of the mean that is due to seeds and fitting samples. 0 for one replicate."""
        count, mean = self.replicate_count, self.mean
        return sum((value - mean) ** 2 for value in self.differences) / (count * max(1, count - 1))

    @property
    def low(self) -> float:
        return self.mean - self.compute_half_width()

    @property
    def high(self) -> float:
        """With `low`, the 95% interval of one pair, at a replicate count that was fixed in advance."""
        return self.mean + self.compute_half_width()

    @property
    def is_significant(self) -> bool:
        return self.replicate_count > 1 and abs(self.mean) > self.compute_half_width()

    @property
    def limitation(self) -> str | None:
        """What the interval does not cover, or None."""
        by_count = {
            1: "With one seed, the interval omits the variance between seeds and fitting samples.",
            2: "With two seeds, the variance between seeds has one degree of freedom, and the interval has "
            "no correction for adding seeds.",
        }
        text = "" if self.covers_text else "The interval omits some or all of the variance between documents."
        return f"{by_count.get(self.replicate_count, '')} {text}".strip() or None

    def compute_half_width(self, error_rate: float = ERROR_RATE) -> float:
        variance = self.replicate_variance + self.text_variance
        if not variance:
            return 0.0
        fraction = self.replicate_variance / variance
        # Satterthwaite squares both fractions, which gives too little coverage with three replicates.
        replicate_term = fraction**1.5 / max(1, self.replicate_count - 1)
        text_term = (1 - fraction) ** 2 / max(1, self.effective_groups - 1)
        return _get_critical_value(1 / (replicate_term + text_term), error_rate) * math.sqrt(variance)

    def compute_margin(
        self, pair_count: int, replicate_count: int | None = None, text_factor: float = 1.0
    ) -> float | None:
        """Return the half-width that holds for `pair_count` pairs at once, however replicates were added.

        The error rate is split evenly among the pairs. For the replicates' component it is split again among
        all stopping points: r replicates get 1 / ((r - 1)(r - 2)), which sums to 1 from r = 3, so fewer give
        None. The text is the same at every count, and its component keeps half of the rate.
        The arms share their estimate of the replicates' variance, which multiplies its degrees of freedom. A
        pair whose own variance is larger keeps that, since the arms need not be equally noisy.
        `replicate_count` and `text_factor` project the margin of a larger comparison.
        """
        count, rate = replicate_count or self.replicate_count, ERROR_RATE / pair_count
        if count < MIN_VERDICT_REPLICATES:
            return None
        variance = max(self.replicate_variance, self.pooled_variance)
        replicate_se = math.sqrt(variance * self.replicate_count / count)
        degrees_of_freedom = (self.arm_count - 1) * (count - 1)
        text_se = math.sqrt(self.text_variance / text_factor)
        return math.hypot(
            replicate_se * _get_critical_value(degrees_of_freedom, rate / ((count - 1) * (count - 2))),
            text_se * _get_critical_value(max(1, self.effective_groups * text_factor - 1), rate / 2),
        )

    def to_effect(self, seeds: Sequence[int], error_rate: float = ERROR_RATE) -> PairedEffect:
        sd = stdev(self.differences) if self.replicate_count > 1 else None
        half_width, mean = self.compute_half_width(error_rate), self.mean
        low, high = (None, None) if sd is None and not half_width else (mean - half_width, mean + half_width)
        return PairedEffect(tuple(seeds), self.differences, mean, sd, low, high, self.limitation)


def measure_gap(differences: Bits, documents: ScoredDocuments) -> Gap:
    """Return the weighted sum of the strata's bits per byte, averaged over the rows of `differences`.

    The text's variance is a stratified jackknife over the groups, less the noise of single runs on single
    groups, which the replicates' variance includes already. A group may span several strata.
    """
    if not np.isfinite(differences).all():
        raise UserError("Expected finite bits for each document, got NaN or infinity. A run has diverged.")
    replicate_count, group_count = len(differences), int(documents.groups.max()) + 1
    shifts = np.zeros((replicate_count, group_count))
    variances, degrees_of_freedom = [], []
    for weight, rows in documents.strata:
        groups, indices = np.unique(documents.groups[rows], return_inverse=True)
        if len(groups) < 2:
            continue
        sizes = np.bincount(indices, documents.sizes[rows])
        bits = np.array([np.bincount(indices, row) for row in differences[:, rows]])
        residuals = bits - bits.sum(axis=1, keepdims=True) / sizes.sum() * sizes
        # The change in each replicate's total when one group is left out, times the jackknife's factor.
        shift = weight * math.sqrt(1 - 1 / len(groups)) * residuals / (sizes.sum() - sizes)
        shifts[:, groups] += shift
        variances.append(float((shift.mean(axis=0) ** 2).sum()))
        degrees_of_freedom.append(count_effective_groups(sizes) - 1)
    variance = float((shifts.mean(axis=0) ** 2).sum())
    if replicate_count > 1:
        variance -= float(shifts.var(axis=0, ddof=1).sum()) / replicate_count
    # Satterthwaite's degrees of freedom for a sum over strata.
    fractions = np.array(variances) / sum(variances) if sum(variances) else np.ones(len(variances))
    inverse = float(((fractions / fractions.sum()) ** 2 / np.array(degrees_of_freedom)).sum())
    return Gap(
        differences=tuple((differences @ documents.coefficients).tolist()),
        text_variance=max(0.0, variance),
        effective_groups=1 + (1 / inverse if variances else 0),
        covers_text=len(variances) == len(documents.strata),
    )


def count_effective_groups(group_sizes: NDArray[np.number]) -> float:
    """Return Kish's effective sample size."""
    return float(1 / ((group_sizes / group_sizes.sum()) ** 2).sum())


@dataclass(frozen=True)
class RequiredSampleSize:
    """What would make a gap significant, if its mean and variances stay as measured."""

    replicate_count: int
    text_factor: float
    """A multiple of the current validation text."""


def find_required_sample_size(gaps: Sequence[Gap], pair_count: int) -> RequiredSampleSize | None:
    """Return the least that makes all `gaps` significant, with more text only if it halves the replicates.

    None if that exceeds MAX_REPLICATES, or about a thousand times the text.
    """

    def is_sufficient(count: int, text_factor: float) -> bool:
        return all((gap.compute_margin(pair_count, count, text_factor) or 0) < abs(gap.mean) for gap in gaps)

    options = []
    for factor in (2.0**exponent for exponent in range(11)):
        counts = range(gaps[0].replicate_count + (factor == 1), MAX_REPLICATES + 1)
        if counts and is_sufficient(MAX_REPLICATES, factor):
            options.append(RequiredSampleSize(next(n for n in counts if is_sufficient(n, factor)), factor))
    return next((size for size in options if size.replicate_count <= 2 * options[-1].replicate_count), None)


def _get_critical_value(degrees_of_freedom: float, error_rate: float) -> float:
    """Return Student's two-sided critical value."""
    return -float(stdtrit(degrees_of_freedom, error_rate / 2))
