import numpy as np
import pytest

from lmaudit.analysis.adhoc import analyse_records
from lmaudit.analysis.claims import build_claim, compute_claims_key
from lmaudit.analysis.disagreement import disagreement
from lmaudit.analysis.effects import compare
from lmaudit.analysis.excess import excess_risk
from lmaudit.analysis.sweep import vocab_sweep
from lmaudit.analysis.variance import list_sample_variances, sample_spread
from lmaudit.errors import UserError

SEEDS = np.array([0.0, 0.03, -0.02])


def collect_records(*conditions):
    return [record for condition in conditions for record in condition.records]


@pytest.fixture
def samples(measured):
    """Three samples, `sigma` apart, on whose LM-BPB the seed has almost no effect."""

    def make_conditions(sigma, **options):
        options = {"fit_bytes": 100_000} | options
        return [measured("raw", 2 + sigma * n + SEEDS * 1e-6, sample=n, **options) for n in range(3)]

    return make_conditions


def test_a_positive_effect_favours_the_second(measured):
    comparison = compare(measured("raw", 2.1 + SEEDS), measured("gpt2", 2.0 + SEEDS))
    assert comparison.effect.differences == pytest.approx([0.1] * 3)
    assert comparison.samples is None
    along = {step: effect.mean for step, effect in comparison.compute_effects_by_step().items()}
    assert along == pytest.approx({500: 0.1, 1000: 0.1})
    assert build_claim("x", comparison).statement == "gpt2 beats raw"


def test_incomparable_conditions_are_rejected(measured):
    raw = measured("raw", [2.1, 2.2])
    with pytest.raises(UserError, match="not compared"):
        compare(raw, measured("gpt2", [2.0, 2.1], setting="b"))
    with pytest.raises(UserError, match="one side only"):
        compare(raw, measured("gpt2", [2.0]))
    with pytest.raises(UserError, match="one and the same tokenizer"):
        compare(raw, measured("twin", [2.0, 2.1], pattern="raw"))


@pytest.mark.parametrize(
    ("sigma", "elsewhere", "rejection"),
    [
        (0.024, {}, None),
        (0.026, {}, "less than twice"),
        (0.024, {"setting": "longer"}, None),
        (0.001, {"text": "other"}, "not been measured"),
        (0.001, {"fit_bytes": 3_000_000}, "not been measured"),
    ],
)
def test_a_claim_about_fitting_text_needs_twice_sigma(measured, samples, sigma, elsewhere, rejection):
    variances = list_sample_variances(collect_records(*samples(sigma, **elsewhere)))
    small, large = measured("raw", 2.05 + SEEDS, fit_bytes=100_000), measured("raw", 2.0 + SEEDS)
    for pair in ((small, large), (large, small)):
        reason = build_claim("data", compare(*pair, variances)).not_admitted
        assert rejection in reason if rejection else reason is None


def test_the_closest_sigma_is_used_and_else_the_widest(measured, samples):
    pair = measured("raw", 2.05 + SEEDS, fit_bytes=100_000), measured("raw", 2.0 + SEEDS)
    others = collect_records(*samples(0.02, setting="b"), *samples(0.03, setting="c"))
    assert compare(*pair, list_sample_variances(others)).sigma_between == pytest.approx(0.03)
    own = collect_records(*samples(0.01))
    assert compare(*pair, list_sample_variances(others + own)).sigma_between == pytest.approx(0.01)


def test_a_claim_replicated_over_samples_is_admitted(measured):
    drawn = collect_records(*(measured("raw", {n: 2.01}, fit_bytes=100_000, sample=n) for n in range(3)))
    small = measured("raw", []).model_copy(update={"records": tuple(drawn)})
    comparison = compare(small, measured("raw", [2.0] * 3))
    assert (comparison.samples, build_claim("data", comparison).not_admitted) == (3, None)


def test_frozen_claims_are_known_by_checkpoints_and_sign_alone(measured):
    raw, gpt2 = measured("raw", 2.1 + SEEDS), measured("gpt2", 2.0 + SEEDS)
    claim = build_claim("a", compare(raw, gpt2))
    key = compute_claims_key([claim], "test")
    assert compute_claims_key([build_claim("b", compare(gpt2, raw)), claim], "test") == key
    assert compute_claims_key([claim], "other") != key
    assert compute_claims_key([claim.model_copy(update={"sign": -1})], "test") != key
    assert (
        compute_claims_key([build_claim("a", compare(raw, measured("attach", 2.0 + SEEDS)))], "test") != key
    )


def test_identical_samples_give_no_variance(samples):
    first, second, third = samples(0.02)
    assert sample_spread([first, second, third]).size_r_squared == pytest.approx(1, abs=1e-3)
    with pytest.raises(UserError, match="one tokenizer"):
        sample_spread([first, first])
    assert list_sample_variances(collect_records(first, first)) == []


def test_sweep(measured):
    levels = {8192: 2.163, 1024: 2.146, 2048: 2.143, 4096: 2.157}
    sweep = vocab_sweep(
        [measured("raw", bpb + SEEDS, vocab_size=size) for size, bpb in levels.items()], 0.015
    )
    assert (sweep.best.vocab_size, sweep.flat_sizes, sweep.best_at_edge) == (2048, (1024, 4096), False)
    assert [gap.mean for gap in sweep.above_best] == pytest.approx([0.003, 0, 0.014, 0.02])


@pytest.fixture
def method(measured):
    def make_conditions(name, oracle, excess, noise=0.0, short=()):
        sizes = zip((100_000, 6_000_000, 50_000_000), (*excess, 0), (noise, 0, 0), strict=True)
        return [
            measured(name, oracle + above + SEEDS * (1 + off), fit_bytes=n, realized=9000 * (n in short))
            for n, above, off in sizes
        ]

    return make_conditions


@pytest.mark.parametrize(
    ("oracle", "excess", "noise", "verdicts", "better"),
    [
        (1.87, (0.166, 0.002), 0, ("differ", "agree"), ("gpt2", None)),
        (2.001, (0.05, 0.002), 0, ("agree", "differ"), (None, "gpt2")),
        (1.87, (0.3, 0.002), 0, ("differ", "differ"), ("gpt2", "raw")),
        (1.87, (0.166, 0.002), 1, ("differ", "unresolved"), ("gpt2", None)),
    ],
)
def test_class_or_estimator(method, oracle, excess, noise, verdicts, better):
    methods = {"raw": method("raw", 2.0, (0.166, 0.002)), "gpt2": method("gpt2", oracle, excess, noise)}
    risk = excess_risk(methods, 0.015)
    (reading,) = risk.readings
    assert (reading.oracles, reading.curves) == verdicts
    assert (reading.better_class, reading.better_estimator) == better
    assert [item.mean for item in risk.curves[0].excess] == pytest.approx([0.166, 0.002, 0])
    assert risk.curves[0].done_by == 6_001_000


def test_a_short_vocabulary_is_marked_and_not_compared(method):
    raw = method("raw", 2.0, (0.166, 0.002))
    risk = excess_risk({"raw": raw, "gpt2": method("gpt2", 1.9, (0.9, 0.002), short=[100_000])}, 0.015)
    assert risk.curves[1].excess[0] is None
    assert (risk.readings[0].curves, risk.readings[0].excess_gap_bytes) == ("agree", 6_001_000)
    risk = excess_risk({"raw": raw, "gpt2": method("gpt2", 1.9, (0.9, 0.002), short=[50_000_000])}, 0.015)
    assert risk.curves[1].excess == [None] * 3
    assert risk.readings[0].oracles == "not compared"


def test_excess_is_shown_against_sigma_between(method, samples):
    variances = list_sample_variances(collect_records(*samples(0.02)))
    (curve,) = excess_risk({"raw": method("raw", 2.0, (0.166, 0.002))}, 0.015, spreads=variances).curves
    assert curve.sigma_between == pytest.approx(0.02)


def test_winner_is_computed_per_metric(measured):
    arms = [measured(name, bpb + SEEDS) for name, bpb in (("raw", 2.1), ("gpt2", 2.0), ("attach", 2.02))]
    result = disagreement(arms, {"tpb": [0.19, 0.25, 0.23], "unigram_bpb": [2.6, 2.55, 2.5]}).metrics
    assert [result[name].winners for name in ("tpb", "unigram_bpb", "lm_bpb")] == [
        ["raw"],
        ["attach"],
        ["gpt2"],
    ]
    assert (result["tpb"].spearman, result["unigram_bpb"].spearman) == pytest.approx((-1, 0.5))


def test_ad_hoc_runs_pair_on_shared_seeds_within_one_setting(measured):
    findings = analyse_records(
        collect_records(
            measured("raw", {0: 2.1, 1: 2.2, 5: 9.0}),
            measured("gpt2", {1: 2.0, 0: 2.0}),
            measured("attach", [1.0, 1.0], setting="b", steps=200),
        )
    )
    labels = [item.label for item in findings.conditions]
    assert labels == ["attach, steps 200", "gpt2, steps 1000", "raw, steps 1000"]
    assert list(findings.analyses) == ["gpt2 vs raw"]
    assert findings.summary()["gpt2 vs raw"]["differences"] == pytest.approx([-0.1, -0.2])


def test_ad_hoc_runs_on_different_text_are_not_paired(measured):
    findings = analyse_records(collect_records(measured("raw", [2.1]), measured("gpt2", [2.0], setting="b")))
    assert [item.label for item in findings.conditions] == ["raw, #a", "gpt2, #b"]
    assert not findings.analyses


def test_ad_hoc_optimizers_are_paired_under_one_tokenizer_text_and_protocol(measured):
    def build_runs_with_lr(lr, arm, bpb, **options):
        return [
            run.model_copy(update={"spec": run.spec.replace(optimizer={"lr": lr})})
            for run in measured(arm, bpb, setting=f"{lr}{options}", **options).records
        ]

    runs = build_runs_with_lr(0.01, "raw", [2.1, 2.2]) + build_runs_with_lr(0.02, "raw", [2.0, 2.15, 9.0])
    ((name, result),) = analyse_records(runs).summary().items()
    assert (name, result["at"]) == ("lr 0.01 vs lr 0.02", "raw")
    assert result["differences"] == pytest.approx([0.1, 0.05])
    for arm, options in (("gpt2", {}), ("raw", {"steps": 200}), ("raw", {"text": "b"})):
        assert not analyse_records(runs[:2] + build_runs_with_lr(0.02, arm, [2.0, 2.0], **options)).analyses


def test_ad_hoc_labels_say_what_each_tokenizer_is(measured):
    existing = measured("pretrained", [2.0], kind="pretrained", source="a/b", pattern=None, realized=50257)
    runs = [existing.records[0].model_copy(update={"fit_bytes": 0})]
    runs += collect_records(measured("gpt2", [2.1], pattern="attach", fit_bytes=10_000))
    for size, fit_bytes in ((512, 10_000), (1024, 10_000), (1024, 20_000)):
        runs += measured("raw", [2.2], vocab_size=size, fit_bytes=fit_bytes).records
    labels = {item.label for item in analyse_records(runs).conditions}
    assert {"a/b@50257", "gpt2 (pattern attach)@16384 fit 10 KB", "raw@512 fit 10 KB"} <= labels


def test_ad_hoc_sweeps_are_recognised(measured, samples):
    sizes = [measured("gpt2", bpb + SEEDS, vocab_size=v) for v, bpb in ((512, 2.3), (1024, 1.9), (2048, 2.2))]
    fits = [measured("attach", bpb + SEEDS, fit_bytes=n) for n, bpb in ((1e4, 2.5), (1e5, 2.3), (1e6, 2.2))]
    summary = analyse_records(collect_records(*sizes, *fits, *samples(0.02))).summary()
    assert summary["sweep"]["best_vocab"] == 1024
    assert summary["variance"]["sigma_between"] == pytest.approx(0.02)
    assert summary["excess"]["curves"]["attach"]["fits"][0]["excess"]["mean"] == pytest.approx(0.3)
    assert summary["excess"]["curves"]["attach"]["sigma_between"] is None
    assert sum(" vs gpt2@1024" in name for name in summary) == 8
