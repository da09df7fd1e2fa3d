"""From token counts to ranks: a line per domain, its residuals, percentiles, quality and tiers.

These are pure array functions. The last axis is always the cohort's rows and the one before it the
domains; leading axes pass through, so that many resamples of a suite are scored at once.
"""

from collections import Counter
from collections.abc import Hashable, Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

Floats = NDArray[np.float64]
Integers = NDArray[np.int64]

RESIDUAL_TOLERANCE = 1e-11
"""Residuals closer than this are equal. Rounding leaves about 1e-15; one token in a billion is 1e-9."""
TIER_TENTHS = 20
MEAN_WEIGHT, QUARTILE_WEIGHT = 0.8, 0.2
CONFIDENCE = 0.95
RESAMPLE_BATCH_SIZE = 100
"""Scoring takes ten times the memory of its input."""


@dataclass(frozen=True)
class Lines:
    """ln(tokens per word) = intercept + slope x log2(V) + residual, for each domain."""

    intercept: Floats
    slope: Floats
    residuals: Floats


@dataclass(frozen=True)
class Scores:
    lines: Lines
    percentiles: Floats
    quality: Floats
    quality_tenths: Integers
    """Quality as it is shown, in tenths of a point. Order and tiers are decided on these."""
    ranks: Integers

    @property
    def adjusted_compression_index(self) -> Floats:
        """exp(mean residual): below 1 is fewer tokens than the cohort's line expects at that V."""
        return np.asarray(np.exp(self.lines.residuals.mean(axis=-2)))


def compute_author_weights(authors: Sequence[Hashable]) -> Floats:
    """Return 1 / (rows by the same author) for each of `authors`, so each author's weights sum to 1."""
    rows = Counter(authors)
    return np.array([1 / rows[author] for author in authors])


def count_line_parameters(vocab_sizes: Sequence[int]) -> int:
    """Return the number of parameters of the line fitted to `vocab_sizes`: 1 if all are equal, else 2."""
    return min(2, len(set(vocab_sizes)))


def compute_scores(tokens_per_word: Floats, vocab_sizes: Integers, weights: Floats) -> Scores:
    lines = fit_lines(tokens_per_word, vocab_sizes, weights)
    percentiles = compute_percentiles(lines.residuals, weights)
    quality = MEAN_WEIGHT * percentiles.mean(axis=-2) + QUARTILE_WEIGHT * np.quantile(
        percentiles, 0.25, axis=-2
    )
    # Qualities often end in exactly 5 hundredths. The first rounding keeps noise from choosing their side.
    tenths = np.rint(np.round(10 * quality, 8)).astype(np.int64)
    return Scores(lines, percentiles, quality, tenths, assign_tier_ranks(tenths))


def fit_lines(tokens_per_word: Floats, vocab_sizes: Integers, weights: Floats) -> Lines:
    """Return the weighted least-squares line per domain, with slope 0 if all `vocab_sizes` are equal."""
    normalized_weights = weights / weights.sum()
    smallest = vocab_sizes.min()
    # Measured from the smallest V, octaves keep their precision when the sizes differ by a few types.
    octaves = np.log1p((vocab_sizes - smallest) / smallest) / np.log(2)
    log_rates = np.log(tokens_per_word)
    mean_octaves, mean_log_rate = octaves @ normalized_weights, log_rates @ normalized_weights
    x, y = octaves - mean_octaves, log_rates - mean_log_rate[..., None]
    slope = (
        (x * y) @ normalized_weights / ((x * x) @ normalized_weights)
        if x.any()
        else np.zeros_like(mean_log_rate)
    )
    intercept = mean_log_rate - slope * (mean_octaves + np.log2(smallest))
    return Lines(intercept, slope, y - slope[..., None] * x)


def compute_percentiles(residuals: Floats, weights: Floats) -> Floats:
    """Return the weight of rows with a larger residual plus half that of equal ones, rescaled to 0-100."""
    order = np.argsort(-residuals, axis=-1, kind="stable")
    worst_first = np.take_along_axis(residuals, order, axis=-1)
    cumulative_weights = np.cumsum(weights[order], axis=-1)
    opens_tie = np.diff(worst_first, axis=-1, prepend=np.inf) < -RESIDUAL_TOLERANCE
    closes_tie = np.roll(opens_tie, -1, axis=-1)
    before_tie = np.maximum.accumulate(np.where(opens_tie, cumulative_weights - weights[order], 0), axis=-1)
    through_tie = np.minimum.accumulate(np.where(closes_tie, cumulative_weights, np.inf)[..., ::-1], axis=-1)[
        ..., ::-1
    ]
    weight_below = (before_tie + through_tie) / 2
    weight_below -= weight_below[..., :1]
    span = weight_below[..., -1:]
    result = np.empty_like(residuals)
    np.put_along_axis(
        result, order, np.where(span > 0, weight_below / np.where(span > 0, span, 1), 0.5), axis=-1
    )
    return 100 * result


def assign_tier_ranks(quality_tenths: Integers) -> Integers:
    """Return competition ranks (1, 1, 3). A tier is its leader and the rows within 2.0 points of it."""
    order = np.argsort(-quality_tenths, axis=-1, kind="stable")
    best_first = np.take_along_axis(quality_tenths, order, axis=-1)
    ranks = np.ones_like(best_first)
    leader = best_first[..., 0]
    for index in range(1, ranks.shape[-1]):
        starts_tier = leader - best_first[..., index] > TIER_TENTHS
        leader = np.where(starts_tier, best_first[..., index], leader)
        ranks[..., index] = np.where(starts_tier, index + 1, ranks[..., index - 1])
    return np.take_along_axis(ranks, np.argsort(order, axis=-1), axis=-1)


def compute_rank_intervals(
    document_tokens: Sequence[Integers], vocab_sizes: Integers, weights: Floats, resamples: int, seed: int
) -> Integers:
    """Return each row's lowest and highest rank in the central 95% of bootstrap resamples, shape (2, rows).

    `document_tokens` has a (documents, rows) array per domain. A resample draws each domain's documents
    with replacement, the same for every row, and then fits and ranks afresh. Words cancel, so are left out.
    """
    random = np.random.default_rng(seed)
    totals = np.empty((resamples, len(document_tokens), len(weights)))
    for domain, tokens in enumerate(document_tokens):
        documents, as_floats = len(tokens), tokens.astype(np.float64)
        for resample in range(resamples):
            draws = np.bincount(random.integers(documents, size=documents), minlength=documents)
            totals[resample, domain] = draws @ as_floats
    batches = np.array_split(totals, -(-resamples // RESAMPLE_BATCH_SIZE))
    ranks = np.concatenate([compute_scores(batch, vocab_sizes, weights).ranks for batch in batches])
    tail = (1 - CONFIDENCE) / 2
    low, high = np.quantile(ranks, tail, 0, method="lower"), np.quantile(ranks, 1 - tail, 0, method="higher")
    return np.stack([low, high]).astype(np.int64)
