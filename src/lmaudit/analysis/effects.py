"""The paired effect of one condition against another."""

from collections.abc import Iterable
from dataclasses import asdict, dataclass, replace
from typing import Any

from lmaudit.analysis.statistics import paired_effect
from lmaudit.analysis.variance import SampleVariance, find_sample_variance
from lmaudit.comparison.arms import build_identical_ids_error
from lmaudit.comparison.design import Measured, check_comparable, rank_pair
from lmaudit.comparison.intervals import PairedEffect
from lmaudit.comparison.ranking import Metric, PairedRanking


@dataclass(frozen=True)
class Comparison:
    """`first` minus `second`, so a positive effect favours `second`."""

    first: Measured
    second: Measured
    effect: PairedEffect
    """In `lm_bpb`."""
    complete: PairedEffect
    """In `lm_bpb_complete`."""
    domains: dict[str, dict[str, Any]]
    """As `summarize_domain_effects` returns them."""
    samples: int | None = None
    """For an effect of the amount of fitting text: the number of distinct samples of the smaller size."""
    sample_variance: SampleVariance | None = None
    """For such an effect: the variance across samples, if it was measured."""

    @property
    def grid_label(self) -> str:
        return self.first.format_point()

    @property
    def contradicted(self) -> bool:
        """True if `lm_bpb_complete` does not have the sign of `lm_bpb`."""
        return self.effect.is_contradicted_by(self.complete)

    @property
    def winner(self) -> str | None:
        """The better arm, if the intervals of both scores exclude zero on the same side."""
        if self.contradicted or not (self.effect.excludes_zero and self.complete.excludes_zero):
            return None
        return (self.second if self.effect.mean > 0 else self.first).arm

    @property
    def sigma_between(self) -> float | None:
        return self.sample_variance.components.sigma_between if self.sample_variance else None

    def compute_effects_by_step(self) -> dict[int, PairedEffect]:
        """Return the effect at each step that every run evaluated, with no checkpoint selection."""
        first, second = self.first.get_curves(), self.second.get_curves()
        return {step: paired_effect(first[step], second[step]) for step in first if step in second}

    def summary(self) -> dict[str, Any]:
        return {
            "first": self.first.arm,
            "second": self.second.arm,
            "at": self.grid_label,
            **asdict(self.effect),
            "complete": asdict(self.complete),
            "domains": self.domains,
            "contradicted": self.contradicted,
            "winner": self.winner,
            "samples": self.samples,
            "sigma_between": self.sigma_between,
            "still_improving": self.first.still_improving or self.second.still_improving,
        }


def measure_effect(first: Measured, second: Measured, metric: Metric = "lm_bpb") -> PairedEffect:
    """Return `first` minus `second`, paired by seed and by document."""
    gap = rank_pair(first, second, metric).measure_gap("first", "second")
    # The same values up to rounding, but exactly those that a reader gets from runs.csv.
    differences = paired_effect(first.get_scores(metric), second.get_scores(metric)).differences
    return replace(gap, differences=differences).to_effect(first.seeds)


def summarize_domain_effects(
    ranking: PairedRanking, complete: PairedRanking, seeds: list[int]
) -> dict[str, dict[str, Any]]:
    """Return each domain's `weight`, its effect in `lm_bpb`, and that in `lm_bpb_complete` as `complete`."""
    return {
        name: {"weight": weight}
        | asdict(ranking.domains[name].measure_gap("first", "second").to_effect(seeds))
        | {"complete": asdict(complete.domains[name].measure_gap("first", "second").to_effect(seeds))}
        for name, weight in ranking.documents.domain_weights.items()
    }


def measure_comparison(first: Measured, second: Measured) -> Comparison:
    """Pair two conditions that were scored on one `lm_val`, whatever else they differ in."""
    effect, complete = measure_effect(first, second), measure_effect(first, second, "lm_bpb_complete")
    domains = {}
    if first.records[0].spec.corpus.has_domains:
        rankings = rank_pair(first, second), rank_pair(first, second, "lm_bpb_complete")
        domains = summarize_domain_effects(*rankings, first.seeds)
    return Comparison(first, second, effect, complete, domains)


def compare(first: Measured, second: Measured, spreads: Iterable[SampleVariance] = ()) -> Comparison:
    """Pair two tokenizers. An effect of the amount of fitting text gets the closest of `spreads`."""
    check_comparable([first, second])
    comparison = measure_comparison(first, second)
    if first.records[0].setting != second.records[0].setting:
        return comparison
    if have_identical_ids(first, second):
        raise build_identical_ids_error(first.label, second.label)
    smaller, larger = sorted((first, second), key=lambda side: side.fit_bytes)
    # Two samples of one requested size differ in their realized sizes too, which is no effect of size.
    if (
        smaller.tokenizer.fit_bytes == larger.tokenizer.fit_bytes
        or not 0 < smaller.fit_bytes < larger.fit_bytes
    ):
        return comparison
    sample_count = len({record.tokenizer_sha256 for record in smaller.records})
    variance = find_sample_variance(smaller.records[0], spreads)
    return replace(comparison, samples=sample_count, sample_variance=variance)


def have_identical_ids(first: Measured, second: Measured) -> bool:
    """True if a seed has one tokenizer file on both sides, or if every seed has exactly equal results."""
    files = [{(run.spec.seed, run.segmentation) for run in side.records} for side in (first, second)]
    scores = [
        {(run.spec.seed, run.val_tokens, run.lm_bpb) for run in side.records} for side in (first, second)
    ]
    return bool(files[0] & files[1]) or scores[0] == scores[1]
