import math
from collections import Counter

import numpy as np
import pytest
from scipy.optimize import minimize_scalar

from lmaudit.corpus import Partition
from lmaudit.forecast.calibration import Calibration, Fit
from lmaudit.forecast.evidence import measure_evidence
from lmaudit.forecast.gaps import Candidate, forecast_gap
from lmaudit.forecast.scaling import Target
from lmaudit.intrinsic.bigram import BigramModel
from lmaudit.specs import ModelSpec
from lmaudit.specs.target import TargetSpec
from lmaudit.tokenization import fit_merges
from lmaudit.tokenization.round_trip import round_trip

FIT = Fit(coefficients={"bigram": 0.3}, margins=(0.02, 0.1))
TARGET = Target(1e9, 2e10, 1_728)
FINE = Candidate({"tokens": 0.30, "bigram": 2.3}, 8_192)
COARSE = Candidate({"tokens": 0.22, "bigram": 2.1}, 262_144)


def test_unset_target_settings_follow_the_model_or_the_parameter_count():
    model = ModelSpec.preset("544M")
    assert Target.from_spec(TargetSpec(), model) == Target(502_735_616, 20 * 502_735_616, 1_280)
    assert Target.from_spec(TargetSpec(parameters=681_838_272, tokens=9e9), model).width == 1_536


def test_saved_compute_matches_a_numerical_optimum_of_the_scaling_law():
    def find_optimum(flops):
        def build_target(log_parameters):
            return Target(math.exp(log_parameters), flops / 6 / math.exp(log_parameters), 1)

        return build_target(minimize_scalar(lambda x: build_target(x).reducible_bpb, bounds=(15, 30)).x)

    full, reduced = find_optimum(1e20), find_optimum(0.8e20)
    # A tokenizer that is worse by this gap needs all the compute to match the better one's 80%.
    assert full.compute_saved_fraction(reduced.reducible_bpb - full.reducible_bpb) == pytest.approx(0.2, 1e-4)


@pytest.mark.parametrize("budget", ["updates", "bytes", "flops"])
def test_swapping_the_tokenizers_negates_the_gap(budget):
    forward, backward = (
        forecast_gap(*pair, TARGET, budget, FIT) for pair in [(FINE, COARSE), (COARSE, FINE)]
    )
    assert list(vars(forward).values()) == pytest.approx(list(vars(-backward).values()))


def test_other_budgets_give_more_tokens_to_the_finer_or_smaller_vocabulary():
    gaps = {
        name: forecast_gap(FINE, COARSE, TARGET, name, FIT).mean for name in ("updates", "bytes", "flops")
    }
    assert gaps["updates"] == pytest.approx(0.3 * 0.2 * TARGET.reducible_bpb)
    token_ratios = {"bytes": 0.30 / 0.22, "flops": (1e9 + 262_144 * 1_728) / (1e9 + 8_192 * 1_728)}
    for name, ratio in token_ratios.items():
        fewer, more = (Target(1e9, 2e10 * ratio**power, 1).reducible_bpb for power in (-0.5, 0.5))
        assert gaps["updates"] - gaps[name] == pytest.approx(fewer - more, rel=0.01)


def test_intervals_widen_with_measurement_error_and_outside_the_backtest():
    ranges = {"parameters": (1e7, 1e9), "tokens": (1e8, 1e11), "vocab_size": (8_192, 262_144)}
    calibration = Calibration(fits={1_000: FIT}, ranges=ranges)
    assert calibration.measure_extrapolation(TARGET, [8_192, 16_384], 10**6) == {}
    outside = calibration.measure_extrapolation(Target(4e9, 2e10, 1), [1_024, 16_384], 500)
    assert outside == pytest.approx({"parameters": 2, "vocab_size": 3, "counted_bytes": 1})
    base = forecast_gap(FINE, COARSE, TARGET, "updates", FIT)
    for option in ({"extrapolated_octaves": 2}, {"measurement_margin": 0.05}):
        wider = forecast_gap(FINE, COARSE, TARGET, "updates", FIT, **option)
        assert wider.low < base.low < base.mean == wider.mean < base.high < wider.high


def test_fits_are_interpolated_in_the_logarithm_of_the_counted_bytes():
    other = Fit(coefficients={"unigram": 0.1}, margins=(0.04, 0.3))
    fit = Calibration(fits={100: FIT, 10_000: other}, ranges={}).interpolate_fit(1_000)
    assert (fit.coefficients["bigram"], fit.coefficients["unigram"]) == pytest.approx((0.15, 0.05))
    assert fit.margins == pytest.approx((0.03, 0.2))


def test_evidence_matches_a_count_of_each_document(paragraphs, store):
    counted, held_out = Partition.from_texts(paragraphs[:100]), Partition.from_texts(paragraphs[100:104])
    tokenizer = fit_merges(counted, "raw", 900, store).to_tokenizer()
    evidence, training = measure_evidence(tokenizer, counted, held_out, store), round_trip(tokenizer, counted)
    counts, bigram = Counter(training.ids.tolist()), BigramModel.fit(training.ids, training.offsets, 900)
    for index, ids in enumerate(tokenizer.encode(list(held_out))):
        expected = {
            "tokens": len(ids),
            "unigram": -sum(math.log2((counts[token] + 0.5) / (counts.total() + 450)) for token in ids),
            "bigram": bigram.compute_bits(ids, np.array([0, len(ids)])),
        }
        assert {name: values[index] for name, values in evidence.items()} == pytest.approx(expected)
