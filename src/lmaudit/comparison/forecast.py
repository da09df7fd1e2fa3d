"""Forecast a comparison's gaps at the target model, and check them against the trained models."""

from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass
from functools import cached_property
from itertools import combinations
from statistics import fmean
from typing import Any

import numpy as np

from lmaudit.comparison.arms import group_by
from lmaudit.comparison.documents import Bits, ScoredDocuments
from lmaudit.comparison.intervals import measure_gap
from lmaudit.comparison.results import ModelSizeResult
from lmaudit.comparison.validation_set import ValidationSet
from lmaudit.corpus import Corpus, Partition
from lmaudit.errors import UserError
from lmaudit.forecast.calibration import load_calibration
from lmaudit.forecast.evidence import FEATURES, MAX_COUNTED_BYTES, Feature, measure_evidence
from lmaudit.forecast.gaps import Candidate, ForecastGap, compute_budget_effect, forecast_gap
from lmaudit.forecast.scaling import Target
from lmaudit.runs import RunPlan
from lmaudit.specs import CorpusSpec
from lmaudit.specs.compare import Budget
from lmaudit.store import Store
from lmaudit.tokenization import Tokenizer, open_corpus
from lmaudit.tokenization.stochastic import is_stochastic

NEGLIGIBLE_BPB = 0.002
"""About the difference between two seeds of a published model of 1B parameters."""
MIN_BODY_PARAMETERS, MIN_TRAINED_TOKENS = 400_000, 1_000_000
"""Smaller runs cannot check a forecast. `tiny` under `quick` has 426,752 and 1,638,400."""


@dataclass(frozen=True)
class Forecast:
    target: Target
    budget: Budget
    candidates: Mapping[str, Candidate]
    gaps: Mapping[tuple[str, str], ForecastGap]
    """For each pair of arms, in their order."""
    counted_bytes: int
    extrapolation: Mapping[str, float]
    """The octaves by which each quantity lies outside the backtest's range."""
    has_sufficient_runs: bool
    contradicted: Sequence[tuple[str, str]]
    """The pairs whose trained models have a significant gap of the other sign, at equal tokens."""
    size_groups: Mapping[str, Sequence[str]]
    """The arms of each tokenizer that was fitted at several sizes, smallest first."""

    def get_gap(self, first: str, second: str) -> ForecastGap:
        """Return `first` minus `second`."""
        if first == second:
            return ForecastGap(0, 0, 0)
        return self.gaps[first, second] if (first, second) in self.gaps else -self.gaps[second, first]

    @cached_property
    def ranking(self) -> list[str]:
        reference = next(iter(self.candidates))
        return sorted(self.candidates, key=lambda name: self.get_gap(name, reference).mean)

    @property
    def leader(self) -> str:
        return self.ranking[0]

    @property
    def contenders(self) -> list[str]:
        """The leader, and every arm whose interval against it includes zero."""
        return [name for name in self.ranking if not self.get_gap(name, self.leader).excludes_zero]

    @property
    def winner(self) -> str | None:
        return None if self.contenders[1:] else self.leader

    def list_equivalent_arms(self, names: Sequence[str]) -> list[str]:
        """Return those of `names` that are forecast within `NEGLIGIBLE_BPB` of the best of them."""
        best = min(names, key=self.ranking.index)
        return [name for name in names if self.get_gap(name, best).mean < NEGLIGIBLE_BPB]

    def compute_token_ratio(self, first: str, second: str) -> float:
        return self.candidates[first].rates["tokens"] / self.candidates[second].rates["tokens"]

    def count_serving_flops(self, name: str) -> float:
        """Return the FLOPs of the target's forward pass for one byte of text."""
        candidate = self.candidates[name]
        return self.target.count_flops_per_token(candidate.vocab_size) / 3 * candidate.rates["tokens"]

    def summarize_sizes(self) -> dict[str, dict[str, Any]]:
        summaries = {}
        for group, names in self.size_groups.items():
            sizes = {name: round(self.candidates[name].vocab_size) for name in names}
            equivalent = [sizes[name] for name in self.list_equivalent_arms(names)]
            best = sizes[min(names, key=self.ranking.index)]
            summaries[group] = {
                "best": best,
                "as_good": [min(equivalent), max(equivalent)],
                "tried": [min(sizes.values()), max(sizes.values())],
                "embedding_fraction": self.target.compute_embedding_fraction(best),
            }
        return summaries

    def summarize_pair(self, first: str, second: str) -> dict[str, Any]:
        """Return the gap, and what choosing `second` over `first` saves."""
        gap = self.get_gap(first, second)
        saved = self.target.compute_saved_fraction(gap.mean)
        cost = self.target.compute_training_cost(self.candidates[second].vocab_size)
        return {
            "first": first,
            "second": second,
            **asdict(gap),
            "compute_saved": saved,
            "money_saved": cost and saved * cost,
            "token_ratio": self.compute_token_ratio(second, first),
        }

    def summarize(self) -> dict[str, Any]:
        return {
            "winner": self.winner,
            "ranking": self.ranking,
            "pairs": [self.summarize_pair(*pair) for pair in self.gaps],
            "target": asdict(self.target),
            "budget": self.budget,
            "vocab_sizes": self.summarize_sizes(),
            "counted_bytes": self.counted_bytes,
            "extrapolation": dict(self.extrapolation),
            "has_sufficient_runs": self.has_sufficient_runs,
            "contradicted": list(map(list, self.contradicted)),
        }


def build_forecast(
    result: ModelSizeResult, validation: ValidationSet, target: Target, budget: Budget
) -> Forecast:
    """An interval is extended to zero if the runs of `result` contradict it, or are too small to check it."""
    plans = {name: [trial.plan for trial in trials] for name, trials in result.trials.items()}
    reference = next(iter(plans.values()))[0]
    store, calibration = reference.store, load_calibration()
    counted = select_counted_text(reference.spec.corpus, reference.corpus, store)
    fit, documents = calibration.interpolate_fit(counted.text_bytes), validation.documents
    candidates, combined = {}, {}
    for name, replicates in plans.items():
        tokenizers = [plan.tokenizer.tokenizer for plan in replicates]
        candidates[name], totals = measure_candidate(tokenizers, counted, validation.text, documents, store)
        combined[name] = np.sum([weight * totals[key] for key, weight in fit.coefficients.items()], axis=0)

    def measure_extrapolation(*names: str) -> dict[str, float]:
        sizes = [candidates[name].vocab_size for name in names]
        return calibration.measure_extrapolation(target, sizes, counted.text_bytes)

    has_sufficient_runs = (
        result.model.body_parameters >= MIN_BODY_PARAMETERS
        and reference.spec.protocol.steps * reference.cost_model.tokens_per_step >= MIN_TRAINED_TOKENS
    )
    gaps, contradicted = {}, []
    for first, second in combinations(plans, 2):
        pair = candidates[first], candidates[second]
        gap = forecast_gap(
            *pair,
            target,
            budget,
            fit,
            measurement_margin=measure_gap(
                combined[first] - combined[second], documents
            ).compute_half_width(),
            extrapolated_octaves=sum(measure_extrapolation(first, second).values()),
        )
        trained = result.get_ranking("updates").measure_gap(first, second)
        at_equal_tokens = gap.mean - compute_budget_effect(*pair, target, budget)
        is_contradicted = (
            has_sufficient_runs and trained.is_significant and trained.mean * at_equal_tokens < 0
        )
        if any(
            is_stochastic(plans[name][0].tokenizer.tokenizer, plans[name][0].spec.tokenizer)
            for name in (first, second)
        ):
            # The counts see only the deterministic segmentation, so the runs must bound the rest.
            measured = result.get_ranking(budget).measure_gap(first, second)
            gap = ForecastGap(gap.mean, min(gap.low, measured.low), max(gap.high, measured.high))
        contradicted += [(first, second)] if is_contradicted else []
        gaps[first, second] = gap if has_sufficient_runs and not is_contradicted else gap.extend_to_zero()
    return Forecast(
        target=target,
        budget=budget,
        candidates=candidates,
        gaps=gaps,
        counted_bytes=counted.text_bytes,
        extrapolation=measure_extrapolation(*plans),
        has_sufficient_runs=has_sufficient_runs,
        contradicted=contradicted,
        size_groups=_group_by_design({name: replicates[0] for name, replicates in plans.items()}),
    )


def measure_candidate(
    replicates: Sequence[Tokenizer],
    counted: Partition,
    held_out: Partition,
    documents: ScoredDocuments,
    store: Store,
) -> tuple[Candidate, dict[Feature, Bits]]:
    """Return one design's mean evidence, and each feature's total for each replicate and document."""
    measured = [measure_evidence(tokenizer, counted, held_out, store) for tokenizer in replicates]
    totals = {feature: np.array([evidence[feature] for evidence in measured]) for feature in FEATURES}
    rates = {feature: float((totals[feature] @ documents.coefficients).mean()) for feature in FEATURES}
    return Candidate(rates, round(fmean(tokenizer.vocab_size for tokenizer in replicates))), totals


def select_counted_text(spec: CorpusSpec, corpus: Corpus, store: Store) -> Partition:
    """Return up to `MAX_COUNTED_BYTES` of `lm_train`. `spec` is that of `corpus`, without the run's cap."""
    text = corpus.partition("lm_train")
    if text.text_bytes >= MAX_COUNTED_BYTES:
        return text.take_prefix(MAX_COUNTED_BYTES)
    try:
        return open_corpus(spec.with_train_bytes(MAX_COUNTED_BYTES), store).partition("lm_train")
    except UserError:
        # A mixture's smallest domain can be too small for the larger size.
        return text


def _group_by_design(plans: Mapping[str, RunPlan]) -> dict[str, list[str]]:
    def describe_design(name: str) -> str:
        spec = plans[name].spec
        return f"{spec.tokenizer.model_dump(exclude={'name', 'vocab_size'})} {spec.corpus.fit_weights}"

    fitted = [name for name, plan in plans.items() if plan.spec.tokenizer.is_fitted]
    groups = group_by(sorted(fitted, key=lambda name: plans[name].cost_model.vocab_size), describe_design)
    return {
        names[0].replace(f"@{plans[names[0]].spec.tokenizer.vocab_size}", ""): names
        for names in groups.values()
        if names[1:]
    }
