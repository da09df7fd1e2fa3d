"""Check the statistics of the comparison engine on simulated runs, whose true gaps are known.

python scripts/simulate_compare.py [TRIALS]

The bits go through the product's checkpoint selection, intervals and ranking. The exit status is 1 if a
coverage is outside 93-97%, or if a false winner is named more than 5% of the time.
"""

import sys
from dataclasses import dataclass

import numpy as np

from lmaudit.comparison.documents import ScoredDocuments
from lmaudit.comparison.ranking import PairedRanking

MAX_REPLICATES = 12


@dataclass(frozen=True)
class Scenario:
    """Each SD is in bits per byte, and is drawn independently for each tokenizer."""

    name: str
    seed_sd: float = 0.003
    sample_sd: float = 0.003
    """For the first `fitted_count` tokenizers only, as when the others are pretrained."""
    fitted_count: int = 1
    others_behind: float = 0.0
    """The true gap of each tokenizer after the first two, which leaves those two as the only contenders."""
    text_sd: float = 0.02
    """Of a tokenizer's rate on one group of documents."""
    noise_sd: float = 0.004
    """Of one checkpoint's rate on one document of mean size."""
    group_count: int = 30
    group_size: int = 1
    replicate_count: int = 3
    checkpoint_count: int = 1
    """Of equal quality, for the first tokenizer only, which selection on the scored text would favour."""
    domains: tuple[tuple[float, int, float], ...] = ()
    """The weight, the number of groups and the true gap of each. The weighted sum of the gaps is 0."""

    def draw_bits(self, rng, tokenizer_count, replicate_count):
        """Return the bits by tokenizer, and the documents. The best two have the same true total."""
        weights, counts, gaps = zip(*self.domains or [(1, self.group_count, 0)], strict=True)
        groups = np.repeat(np.arange(sum(counts)), self.group_size)
        domains = np.repeat(np.arange(len(counts)), counts)[groups]
        sizes = np.ceil(rng.lognormal(9, 1, len(groups))).astype(np.int64)
        documents = ScoredDocuments.create(sizes, groups, domains, {str(i): w for i, w in enumerate(weights)})
        shared = 2 + rng.normal(0, 0.2, len(groups)) + rng.normal(0, 0.02, (replicate_count, 1))
        bits = {}
        for index in range(tokenizer_count):
            run_sd = np.hypot(self.seed_sd, self.sample_sd * (index < self.fitted_count))
            rates = (
                shared + self.others_behind * (index > 1) + run_sd * rng.standard_normal((replicate_count, 1))
            )
            rates += rng.normal(0, self.text_sd, sum(counts))[groups] + index * np.array(gaps)[domains]
            shape = (replicate_count, 1 if index else self.checkpoint_count, len(groups))
            noise = rng.normal(0, self.noise_sd, shape) * np.sqrt(sizes * sizes.mean())
            bits[str(index)] = np.array(
                [documents.cross_fit(run) for run in (rates * sizes)[:, None] + noise]
            )
        return bits, documents


SCENARIOS = (
    Scenario("all three inputs alike"),
    Scenario("seeds dominate", seed_sd=0.02, sample_sd=0),
    Scenario("fitting samples dominate", sample_sd=0.03, text_sd=0.01),
    Scenario("documents dominate", text_sd=0.1),
    Scenario("only seeds differ", sample_sd=0, text_sd=0),
    Scenario("two noisy leaders", sample_sd=0.03, text_sd=0, fitted_count=2, others_behind=1),
    Scenario("one noisy leader", sample_sd=0.03, text_sd=0, others_behind=1),
    Scenario("12 documents", group_count=12),
    Scenario("500 documents", group_count=500),
    Scenario("20 groups of 10 related documents", group_count=20, group_size=10, text_sd=0.05),
    Scenario("best of 20 checkpoints", checkpoint_count=20, noise_sd=0.03, text_sd=0.005),
    Scenario("10 replicates", replicate_count=10),
    Scenario(
        "three weighted domains", text_sd=0.05, domains=((0.6, 30, 0.1), (0.3, 15, -0.1), (0.1, 10, -0.3))
    ),
    Scenario("most weight on 10 documents", text_sd=0.05, domains=((0.8, 10, 0.05), (0.2, 60, -0.2))),
)


def measure_coverage(scenario, trial_count, rng):
    """Return how often the uncorrected interval of a pair includes the true gap."""
    draws = (scenario.draw_bits(rng, 2, scenario.replicate_count) for _ in range(trial_count))
    gaps = (PairedRanking(*draw).measure_gap("0", "1") for draw in draws)
    return np.mean([gap.low <= 0 <= gap.high for gap in gaps])


def measure_false_winner_rate(scenario, tokenizer_count, trial_count, rng):
    """Return how often a winner is named if replicates are added one at a time until there is one.

    The other budgets can only withhold a verdict, so they are left out.
    """

    def has_winner():
        bits, documents = scenario.draw_bits(rng, tokenizer_count, MAX_REPLICATES)
        return any(
            not PairedRanking({name: bits[name][:count] for name in bits}, documents).not_significantly_worse
            for count in range(scenario.replicate_count, MAX_REPLICATES + 1)
        )

    return np.mean([has_winner() for _ in range(trial_count)])


def main(trial_count=4_000):
    rng, has_passed = np.random.default_rng(0), True
    counts = {2: trial_count // 4, 4: trial_count // 8}
    print(f"| case | coverage ({trial_count:,}) | false winner of 2 ({counts[2]:,}) | of 4 ({counts[4]:,}) |")
    print("|---|---:|---:|---:|")
    for scenario in SCENARIOS:
        coverage = measure_coverage(scenario, trial_count, rng)
        two, four = (measure_false_winner_rate(scenario, arms, counts[arms], rng) for arms in counts)
        print(f"| {scenario.name} | {coverage:.1%} | {two:.1%} | {four:.1%} |", flush=True)
        has_passed &= 0.93 <= coverage <= 0.97 and max(two, four) <= 0.05
    return int(not has_passed)


if __name__ == "__main__":
    sys.exit(main(*map(int, sys.argv[1:])))
