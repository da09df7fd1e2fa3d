import runpy
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from scipy import stats

from lmaudit.comparison.documents import ScoredDocuments
from lmaudit.comparison.intervals import Gap, find_required_sample_size, measure_gap
from lmaudit.comparison.ranking import PairedRanking, classify_trend
from lmaudit.comparison.results import Curve
from lmaudit.comparison.verdict import decide_verdict

SIMULATION = runpy.run_path(str(Path(__file__).parents[2] / "scripts" / "simulate_compare.py"))
SCENARIOS = {scenario.name: scenario for scenario in SIMULATION["SCENARIOS"]}


def build_ranking(noise=0.001, seed=0, replicate_count=3, **bpb):
    rng, sizes = np.random.default_rng(seed), np.full(40, 1000)
    bits = {name: (rate + rng.normal(0, noise, (replicate_count, 40))) * sizes for name, rate in bpb.items()}
    return PairedRanking(bits, ScoredDocuments.create(sizes))


def repeat_for_budgets(ranking):
    return dict.fromkeys(("bytes", "updates", "flops"), ranking)


def test_gap_is_total_bits_over_total_bytes():
    assert measure_gap(np.array([[9.0, 0.0]] * 3), ScoredDocuments.create([9, 81])).mean == pytest.approx(0.1)


def test_interval_is_students_with_one_variance_component():
    rates, sizes = np.array([0.03, 0.01, 0.025, 0.04]), np.full(4, 100)
    expected = tuple(stats.ttest_1samp(rates, 0).confidence_interval())
    for differences in (np.outer(rates, sizes), np.tile(rates * sizes, (3, 1)), [rates * sizes]):
        gap = measure_gap(np.array(differences), ScoredDocuments.create(sizes))
        assert (gap.low, gap.high) == pytest.approx(expected)


def test_text_variance_is_a_jackknife():
    rng = np.random.default_rng(0)
    bits, sizes = rng.normal(size=9), rng.integers(1, 50, 9)
    rates = [np.delete(bits, index).sum() / np.delete(sizes, index).sum() for index in range(9)]
    expected = 8 / 9 * ((np.array(rates) - bits.sum() / sizes.sum()) ** 2).sum()
    gap = measure_gap(np.tile(bits, (3, 1)), ScoredDocuments.create(sizes))
    assert gap.text_variance == pytest.approx(expected)


def test_two_equally_weighted_domains_give_welchs_interval():
    rng = np.random.default_rng(0)
    first, second = rng.normal(0.5, 0.1, 6), rng.normal(-0.2, 0.02, 20)
    sizes = np.repeat([100, 7], [6, 20])
    documents = ScoredDocuments.create(sizes, None, ["a"] * 6 + ["b"] * 20, {"a": 0.5, "b": 0.5})
    gap = measure_gap(np.tile(np.concatenate([first, second]) * sizes, (3, 1)), documents)
    expected = stats.ttest_ind(first / 2, -second / 2, equal_var=False).confidence_interval()
    assert (gap.low, gap.high) == pytest.approx(tuple(expected))


def test_domain_with_one_group_is_reported_as_a_limitation():
    documents = ScoredDocuments.create([1, 2, 3], None, ["a", "a", "b"], {"a": 0.5, "b": 0.5})
    gap = measure_gap(np.tile([1.0, 5.0, 3.0], (3, 1)), documents)
    assert gap.mean == pytest.approx(1.5)
    assert "between documents" in gap.limitation


def test_splitting_documents_within_groups_keeps_the_interval():
    ranking = build_ranking(a=2.0, b=2.0, noise=0.05)
    documents = ScoredDocuments.create(np.full(400, 100), np.repeat(np.arange(40), 10))
    split = PairedRanking({name: np.repeat(ranking.bits[name], 10, axis=1) / 10 for name in "ab"}, documents)
    assert split.summarize_pairs()[0] == pytest.approx(ranking.summarize_pairs()[0])


def test_checkpoint_is_selected_on_the_other_half():
    checkpoints = np.array([[1.0, 9.0, 1.0, 9.0], [8.0, 2.0, 8.0, 2.0]])
    assert ScoredDocuments.create([1] * 4).cross_fit(checkpoints).tolist() == [8, 9, 8, 9]


def test_best_checkpoint_is_selected_on_all_documents():
    curve = Curve(np.array([1, 2]), np.array([[1.0, 9.0], [7.0, 2.0]]), np.array([True, True]))
    assert curve.select_best_bits(2, ScoredDocuments.create([1, 1]), "best").tolist() == [7, 2]


def test_budget_is_interpolated_or_uses_the_best_scheduled_evaluation():
    steps, documents = np.array([100, 137, 200, 300]), ScoredDocuments.create([1, 1])
    falling = Curve(steps, np.outer(10 - np.log(steps), [1, 2]), steps % 100 == 0)
    assert falling.select_best_bits(137.4, documents) == pytest.approx(
        (10 - np.log(137.4)) * np.array([1, 2])
    )
    overfitted = replace(falling, bits=np.outer([5.0, 1.0, 4.0, 6.0], [1, 2]))
    assert overfitted.select_best_bits(300, documents).tolist() == [4, 8]


@pytest.mark.parametrize(
    "name", ["fitting samples dominate", "20 groups of 10 related documents", "three weighted domains"]
)
def test_interval_coverage_is_near_95_percent(name):
    assert 0.93 <= SIMULATION["measure_coverage"](SCENARIOS[name], 2000, np.random.default_rng(1)) <= 0.97


def test_correction_limits_false_winners_under_optional_stopping(monkeypatch):
    def measure_rate():
        return SIMULATION["measure_false_winner_rate"](
            SCENARIOS["seeds dominate"], 2, 300, np.random.default_rng(1)
        )

    assert measure_rate() <= 0.05
    monkeypatch.setattr(Gap, "compute_margin", lambda gap, pair_count: gap.compute_half_width())
    assert measure_rate() > 0.1


def test_winner_must_beat_every_competitor():
    decided = decide_verdict(repeat_for_budgets(build_ranking(a=2.1, b=2.0, c=2.2)), "bytes")
    assert decided.winner == "b"
    assert decided.sentence.startswith("b wins at equal bytes: it leads a by 0.")
    tied = decide_verdict(repeat_for_budgets(build_ranking(a=2.0003, b=2.0, c=2.2)), "bytes")
    assert (tied.winner, sorted(tied.contenders)) == (None, ["a", "b"])
    assert f"about {tied.required_size.replicate_count} replicates" in tied.sentence


@pytest.mark.parametrize(("count", "limitation"), [(1, "With one seed"), (2, "With two seeds")])
def test_fewer_than_three_replicates_give_a_gap_but_no_winner(count, limitation):
    ranking = build_ranking(a=3.0, b=2.0, replicate_count=count)
    verdict, (pair,) = decide_verdict(repeat_for_budgets(ranking), "bytes"), ranking.summarize_pairs()
    assert (verdict.winner, pair["corrected_low"]) == (None, None)
    assert 0.9 < pair["low"] < pair["mean"] < pair["high"] < 1.1
    assert limitation in verdict.sentence


def test_more_pairs_widen_the_margin():
    gap = build_ranking(a=2.0, b=2.0).measure_gap("a", "b")
    assert gap.compute_half_width() < gap.compute_margin(1) < gap.compute_margin(6)


def test_four_arms_share_their_variance_without_more_false_winners():
    gap = Gap((0.1, 0.2, 0.4), arm_count=4)
    assert (
        gap.compute_margin(6) < 5 * gap.replicate_variance**0.5 < replace(gap, arm_count=2).compute_margin(6)
    )
    rng = np.random.default_rng(1)
    assert SIMULATION["measure_false_winner_rate"](SCENARIOS["two noisy leaders"], 4, 200, rng) <= 0.06


def test_only_a_significant_reversal_withholds_the_verdict():
    rankings = repeat_for_budgets(build_ranking(a=2.0, b=2.1))
    noisy = build_ranking(a=2.001, b=2.0, noise=0.05, seed=3)
    assert decide_verdict(rankings | {"flops": noisy}, "bytes").winner == "a"
    withheld = decide_verdict(rankings | {"flops": build_ranking(a=2.1, b=2.0)}, "bytes")
    assert (withheld.winner, withheld.reversals) == (None, {"flops": "b"})
    assert "b is better at equal FLOPs" in withheld.sentence


def test_required_sample_size_is_minimal_and_adds_text_if_replicates_cannot_help():
    gap = Gap((0.0, 0.01, 0.02), effective_groups=20)
    required = find_required_sample_size([gap], 1)
    count = required.replicate_count
    assert required.text_factor == 1
    assert gap.compute_margin(1, count) < gap.mean <= gap.compute_margin(1, count - 1)
    assert find_required_sample_size([replace(gap, text_variance=0.01**2)], 1).text_factor >= 8
    assert find_required_sample_size([replace(gap, differences=(-0.01, 1e-7, 0.01))], 1) is None


@pytest.mark.parametrize(
    ("before", "after", "expected"),
    [
        (0.1, 0.1, "holds"),
        (0.1, 0.05, "shrinks"),
        (0.1, 0, "shrinks"),
        (0.1, 0.2, "grows"),
        (0.1, -0.1, "reverses"),
        (0, 0.1, "grows"),
        (0, -0.1, "grows"),
        (0, 0, "unclear"),
    ],
)
def test_trend_classification(before, after, expected):
    earlier, later = build_ranking(a=2 + before, b=2.0), build_ranking(a=2 + after, b=2.0, seed=1)
    assert classify_trend(earlier, later, "a", "b") == expected


def test_gap_that_crosses_zero_is_not_closing():
    earlier, later = build_ranking(a=1.948, b=2.0), build_ranking(a=2.004, b=2.0, noise=0.5, seed=1)
    assert later.measure_gap("a", "b").mean > 0
    assert not later.measure_gap("a", "b").is_significant
    assert classify_trend(earlier, later, "a", "b") == "changes sign"


def test_gap_holds_only_if_significant_at_both_ends():
    earlier, later = build_ranking(a=1.98, b=2.0, noise=0.5, seed=2), build_ranking(a=2.01, b=2.0)
    assert later.measure_gap("a", "b").is_significant
    assert not earlier.measure_gap("a", "b").is_significant
    assert classify_trend(earlier, later, "a", "b") == "unclear"
