import numpy as np
import pytest
from scipy import stats

from lmaudit.analysis.statistics import flat_region, paired_effect, rank_correlation, variance_components
from lmaudit.errors import UserError


@pytest.mark.parametrize(("seeds", "confidence"), [(2, 0.95), (3, 0.95), (12, 0.99)])
def test_paired_effect_matches_scipy(seeds, confidence):
    first, second = np.random.default_rng(seeds).normal(2, 0.05, (2, seeds))
    effect = paired_effect(dict(enumerate(first)), dict(enumerate(second)), confidence)
    interval = stats.ttest_rel(first, second).confidence_interval(confidence)
    assert (effect.low, effect.high) == pytest.approx(tuple(interval))
    assert effect.mean == pytest.approx(first.mean() - second.mean())
    assert effect.sd == pytest.approx(stats.tstd(first - second))


def test_pairs_go_by_seed_and_the_sd_is_that_of_the_differences():
    effect = paired_effect({7: 3.0191, 0: 2.0107, 3: 1.0147}, {3: 1.0, 7: 3.0, 0: 2.0})
    assert effect.by_seed == pytest.approx({0: 0.0107, 3: 0.0147, 7: 0.0191})
    assert (round(effect.mean, 4), round(effect.sd, 4)) == (0.0148, 0.0042)


def test_the_interval_covers_a_known_effect_95_times_in_100():
    rng = np.random.default_rng(0)
    levels = rng.normal(2, 0.1, (4000, 3))
    effects = [
        paired_effect(dict(enumerate(first)), dict(enumerate(second)))
        for first, second in zip(levels + rng.normal(0.002, 0.004, levels.shape), levels, strict=True)
    ]
    assert np.mean([effect.low < 0.002 < effect.high for effect in effects]) == pytest.approx(0.95, abs=0.012)


def test_one_seed_has_no_error_bar():
    effect = paired_effect({0: 2.5}, {0: 2.0})
    assert (effect.mean, effect.sd, effect.low, effect.high) == (0.5, None, None, None)
    assert not effect.excludes_zero


@pytest.mark.parametrize(
    ("first", "second", "message"),
    [({0: 1, 1: 1}, {0: 1, 2: 1}, r"Seeds \[1, 2\]"), ({}, {}, "one seed"), ({0: np.nan}, {0: 1}, "NaN")],
)
def test_bad_pairs_are_refused(first, second, message):
    with pytest.raises(UserError, match=message):
        paired_effect(first, second)


def test_mean_squares_match_a_regression_in_statsmodels():
    from statsmodels.regression.linear_model import OLS

    rng = np.random.default_rng(1)
    table = rng.normal(2, 0.03, (5, 1)) + rng.normal(0, 0.006, (5, 3))
    fit = OLS(table.ravel(), np.repeat(np.eye(5), 3, axis=0), hasconst=True).fit()
    components = variance_components(table.tolist())
    assert (components.ms_between, components.ms_within) == pytest.approx((fit.mse_model, fit.mse_resid))
    assert components.ms_between / components.ms_within == pytest.approx(stats.f_oneway(*table).statistic)


@pytest.mark.parametrize(("between", "within"), [(0.026, 0.006), (0.005, 0.01)])
def test_known_variances_are_recovered(between, within):
    rng = np.random.default_rng(2)
    table = rng.normal(2, between, (20_000, 1)) + rng.normal(0, within, (20_000, 3))
    components = variance_components(table.tolist())
    assert (components.sigma_between, components.sigma_within) == pytest.approx((between, within), rel=0.04)


def test_a_negative_estimate_is_zero():
    assert variance_components([[1.0, 3.0], [3.0, 1.0]]).sigma_between == 0


@pytest.mark.parametrize("table", [[], [[1, 2]], [[1], [2]], [[1, 2], [1, 2, 3]]])
def test_variance_needs_a_full_table(table):
    with pytest.raises(UserError, match="two or more"):
        variance_components(table)


def test_rank_correlation_gives_ties_their_mean_rank_and_needs_both_sides_to_vary():
    # Ranks 1, 2.5, 2.5, 4 against 1, 2, 3, 4.
    assert rank_correlation([1, 5, 5, 90], [1, 2, 3, 4]) == pytest.approx(4.5 / (4.5 * 5) ** 0.5)
    assert rank_correlation([1, 1, 1], [1, 2, 3]) is None
    assert rank_correlation([1, 2, 3], [1, 1, 1]) is None


def test_the_flat_region_is_unbroken():
    assert flat_region([2.146, 2.143, 2.157, 2.163, 2.239], 0.015) == range(3)
    assert flat_region([2.001, 2.5, 2.01, 2.0], 0.015) == range(2, 4)
    assert flat_region([2.0], 0) == range(1)
