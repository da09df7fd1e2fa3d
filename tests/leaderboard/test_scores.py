import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from lmaudit.leaderboard import scores


def test_scores_match_manual_computation():
    # Two rows by ada, so the weights are 1/2, 1/2, 1, 1, 1. log2 V is 10, 14, 10, 12, 14, with mean 12.
    vocab_sizes = np.array([1024, 16384, 1024, 4096, 16384])
    weights = scores.compute_author_weights(["ada", "ada", "bo", "cy", "di"])
    assert weights.tolist() == [0.5, 0.5, 1, 1, 1]
    # In each domain these have weighted sum 0 and equal weighted sums at 10 and 14: they are the residuals.
    residuals = 0.01 * np.array([[-4, 2, 1, 2, -2], [4, 4, -1, -2, -1], [-2, -6, 2, -2, 4]])
    intercepts, slopes = np.array([2.0, 3.0, 1.0]), np.array([-0.1, -0.2, 0.05])
    rates = np.exp(intercepts[:, None] + slopes[:, None] * np.log2(vocab_sizes) + residuals)

    result = scores.compute_scores(rates, vocab_sizes, weights)

    assert result.lines.intercept == pytest.approx(intercepts)
    assert result.lines.slope == pytest.approx(slopes)
    assert result.lines.residuals == pytest.approx(residuals)
    # Weight with a larger residual + half the equal weight:
    #   3.75 0.75 2    0.75 3      less 0.75, over 3
    #   0.5  0.5  2    3.5  2      less 0.5,  over 3
    #   2.75 3.75 1.5  2.75 0.5    less 0.5,  over 3.25
    expected = [[100, 0, 125 / 3, 0, 75], [0, 0, 50, 100, 50], [900 / 13, 100, 400 / 13, 900 / 13, 0]]
    assert result.percentiles == pytest.approx(np.array(expected))
    # Of three values, the lower quartile is halfway between the two smallest.
    means = np.array([2200 / 39, 100 / 3, 4775 / 117, 2200 / 39, 125 / 3])
    quartiles = np.array([450 / 13, 0, 2825 / 78, 450 / 13, 25])
    assert result.quality == pytest.approx(0.8 * means + 0.2 * quartiles)
    assert result.quality_tenths.tolist() == [521, 267, 399, 521, 383]
    assert result.ranks.tolist() == [1, 5, 3, 1, 3]
    assert result.adjusted_compression_index == pytest.approx(np.exp(np.array([-2, 0, 2, -2, 1]) / 300))


def generate_cohort(seed, rows=9):
    random = np.random.default_rng(seed)
    authors = random.integers(4, size=rows).tolist()
    return random.uniform(1, 4, (5, rows)), random.integers(256, 200_000, rows), authors


def test_lines_agree_with_numpy_polyfit():
    rates, vocab_sizes, authors = generate_cohort(0)
    weights = scores.compute_author_weights(authors)
    lines = scores.fit_lines(rates, vocab_sizes, weights)
    slope, intercept = np.polyfit(np.log2(vocab_sizes), np.log(rates).T, 1, w=np.sqrt(weights))
    assert lines.slope == pytest.approx(slope)
    assert lines.intercept == pytest.approx(intercept)


@pytest.mark.parametrize("copies", [1, 6])
def test_duplicate_rows_of_one_author_preserve_scores(copies):
    rates, vocab_sizes, authors = generate_cohort(1)
    rows = [*range(9), *copies * [row for row in range(9) if authors[row] == authors[0]]]
    once = scores.compute_scores(rates, vocab_sizes, scores.compute_author_weights(authors))
    repeated = scores.compute_scores(
        rates[:, rows], vocab_sizes[rows], scores.compute_author_weights([authors[i] for i in rows])
    )
    assert repeated.lines.slope == pytest.approx(once.lines.slope, abs=1e-13)
    assert repeated.lines.intercept == pytest.approx(once.lines.intercept, abs=1e-13)
    assert repeated.quality[:9] == pytest.approx(once.quality)


@given(st.lists(st.tuples(st.integers(-3, 3), st.integers(1, 4)), min_size=1, max_size=9))
@settings(deadline=None, database=None)
def test_percentiles_follow_their_definition(rows):
    weight_below = np.array(
        [sum((1 + np.sign(other - residual)) / 2 / n for other, n in rows) for residual, _ in rows]
    )
    expected = (
        100 * (weight_below - weight_below.min()) / np.ptp(weight_below)
        if np.ptp(weight_below)
        else np.full(len(rows), 50)
    )
    residuals, counts = np.array(rows, float).T
    assert scores.compute_percentiles(residuals, 1 / counts) == pytest.approx(expected)


def test_tier_includes_rows_within_two_points_of_leader():
    assert scores.assign_tier_ranks(np.array([760, 800, 779, 780, 759, 758])).tolist() == [3, 1, 3, 1, 3, 6]


@pytest.mark.parametrize(
    ("vocab_sizes", "tokens"),
    [
        ([300, 600, 1200, 2400], [2700, 1800, 1200, 800]),
        ([50257, 50257, 50258], [977, 977, 4001]),
        ([999, 999, 999], [7, 7, 7]),
    ],
)
def test_zero_residuals_tie(vocab_sizes, tokens):
    result = scores.compute_scores(np.array([tokens]) / 13, np.array(vocab_sizes), np.ones(len(tokens)))
    assert set(result.quality) == {50}
    assert set(result.ranks) == {1}


def test_relative_difference_of_1e9_is_not_a_tie():
    result = scores.compute_scores(np.array([[1e9 + 1, 1e9]]), np.array([500, 500]), np.ones(2))
    assert result.lines.slope.tolist() == [0]
    assert result.ranks.tolist() == [2, 1]


def test_batched_scores_match_individual_scores():
    _, vocab_sizes, authors = generate_cohort(2)
    batch = np.stack([generate_cohort(seed)[0] for seed in range(20)])
    weights = scores.compute_author_weights(authors)
    individual_ranks = [scores.compute_scores(rates, vocab_sizes, weights).ranks.tolist() for rates in batch]
    assert scores.compute_scores(batch, vocab_sizes, weights).ranks.tolist() == individual_ranks


def test_rank_intervals_use_paired_resamples():
    # Lengths vary far more than the rows do, so only a draw shared by all rows keeps the first row first.
    lengths = np.arange(1, 21)[:, None] * 1000
    tokens = lengths + np.array([[0, 10, 20, 30], [0, 20, 10, 30]] * 10)
    intervals = scores.compute_rank_intervals([tokens], np.full(4, 500), np.ones(4), resamples=300, seed=0)
    assert intervals.T.tolist() == [[1, 1], [2, 3], [2, 3], [4, 4]]
