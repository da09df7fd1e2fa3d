"""The statistics of a study, as functions of plain numbers."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray
lazy from scipy.stats import spearmanr

from lmaudit.comparison.intervals import Gap, PairedEffect
from lmaudit.errors import UserError


def paired_effect(
    first: Mapping[int, float], second: Mapping[int, float], confidence: float = 0.95
) -> PairedEffect:
    """Return `first` minus `second`, from BPB by seed. The interval is Student's t, over the seeds only."""
    if unmatched := sorted(first.keys() ^ second.keys()):
        raise UserError(f"Seeds {unmatched} have a run on one side only. Give both sides the same seeds.")
    if not first:
        raise UserError("A paired effect needs at least one seed.")
    seeds = sorted(first)
    differences = _require_finite([first[seed] - second[seed] for seed in seeds])
    return Gap(tuple(differences.tolist())).to_effect(seeds, 1 - confidence)


@dataclass(frozen=True)
class VarianceComponents:
    ms_between: float
    """r times the variance of the samples' means, for r seeds per sample."""
    ms_within: float
    """The variance across seeds, pooled over the samples."""
    sigma_between: float
    """sqrt(max(0, (ms_between - ms_within) / r)): the SD of BPB across fitting samples."""
    sigma_within: float
    """sqrt(ms_within): the SD of BPB across seeds."""


def variance_components(bpb: Sequence[Sequence[float]]) -> VarianceComponents:
    """Return the one-way random-effects ANOVA of `bpb`: a row for each sample, a column for each seed."""
    row_lengths = {len(row) for row in bpb}
    if len(bpb) < 2 or len(row_lengths) > 1 or min(row_lengths) < 2:
        raise UserError(
            "Variance components need two or more fitting samples, each with the same two or more seeds."
        )
    table = _require_finite(bpb)
    seed_count = table.shape[1]
    ms_between = seed_count * float(table.mean(axis=1).var(ddof=1))
    ms_within = float(table.var(axis=1, ddof=1).mean())
    sigma_between = math.sqrt(max(0.0, (ms_between - ms_within) / seed_count))
    return VarianceComponents(ms_between, ms_within, sigma_between, math.sqrt(ms_within))


def flat_region(bpb: Sequence[float], tolerance: float) -> range:
    """Return the contiguous indices around the minimum of `bpb` that are within `tolerance` of it."""
    values = _require_finite(bpb)
    is_near = values <= values.min() + tolerance
    start = stop = int(values.argmin())
    while start > 0 and is_near[start - 1]:
        start -= 1
    while stop < len(is_near) and is_near[stop]:
        stop += 1
    return range(start, stop)


def rank_correlation(x: Sequence[float], y: Sequence[float]) -> float | None:
    """Return Spearman's rho, with ties at their mean rank; None if `x` or `y` is constant."""
    if len(set(x)) < 2 or len(set(y)) < 2:
        return None
    return float(spearmanr(_require_finite(x), _require_finite(y)).statistic)


def _require_finite(values: Sequence[float] | Sequence[Sequence[float]]) -> NDArray[np.float64]:
    array = np.asarray(values, dtype=np.float64)
    if len(indices := np.argwhere(~np.isfinite(array))):
        raise UserError(f"Expected finite values, got NaN or infinity at values{indices[0].tolist()}.")
    return array
