from dataclasses import replace
from itertools import pairwise

import pytest
from backtesting.fitting import cross_validate, fit_forecast
from backtesting.measurements import read_measurements
from backtesting.published import read_pairs

from lmaudit.forecast.calibration import load_calibration
from lmaudit.forecast.evidence import MAX_COUNTED_BYTES


@pytest.fixture(scope="module")
def pairs():
    return [pair for pair in read_pairs(read_measurements(), MAX_COUNTED_BYTES) if pair.is_fitted]


@pytest.fixture(scope="module")
def forecasts(pairs):
    return cross_validate(pairs)


def test_shipped_calibration_is_the_fit_to_the_stored_measurements(pairs):
    expected, shipped = fit_forecast(pairs), load_calibration().fits[MAX_COUNTED_BYTES]
    assert shipped.coefficients == pytest.approx(expected.coefficients)
    assert shipped.margins == pytest.approx(expected.margins, rel=1e-3)


def test_a_forecast_does_not_depend_on_the_published_results_of_its_family(pairs, forecasts):
    altered = [replace(pair, gap=-3 * pair.gap) if "unigram" in pair.families else pair for pair in pairs]
    is_unchanged = [first == second for first, second in zip(forecasts, cross_validate(altered), strict=True)]
    assert is_unchanged == ["unigram" in pair.families for pair in pairs]


def test_out_of_sample_intervals_cover_nine_in_ten_published_gaps(pairs, forecasts):
    covered = [gap.low <= pair.gap <= gap.high for pair, gap in zip(pairs, forecasts, strict=True)]
    assert sum(covered) >= 0.9 * len(covered)


def test_vocabulary_gains_shrink_with_each_doubling_and_end_near_zero(pairs, forecasts):
    ladder = {pair.names: gap for pair, gap in zip(pairs, forecasts, strict=True) if "d12" in pair.set_name}
    gains = [ladder[names].mean for names in pairwise(f"nanochat-{2**power}" for power in range(13, 19))]
    assert gains == sorted(gains, reverse=True)
    assert 0 <= gains[-1] < 0.002 < gains[-2]
