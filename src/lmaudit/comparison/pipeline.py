"""A comparison from start to end: check and plan it, train its runs, and derive its answer."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from lmaudit.comparison.arms import group_by
from lmaudit.comparison.design import Condition, Measured, Study
from lmaudit.comparison.execution import Launcher, TrainingResult, plan_conditions, train_runs
from lmaudit.comparison.forecast import Forecast, build_forecast
from lmaudit.comparison.passages import Passage, find_divergent_passages
from lmaudit.comparison.planning import (
    ComparisonConfig,
    Exclusion,
    Trial,
    Trials,
    find_lossy_arms,
    plan_trials,
    scale_fitting_samples,
)
from lmaudit.comparison.ranking import PairedRanking, Trend, classify_trend
from lmaudit.comparison.recommendation import format_recommendation
from lmaudit.comparison.results import ModelSizeResult, read_model_result
from lmaudit.comparison.validation_set import ValidationSet, build_validation_set
from lmaudit.comparison.verdict import SavedVerdict, Verdict, decide_verdict
from lmaudit.corpus import Corpus
from lmaudit.errors import UserError
from lmaudit.forecast.scaling import Target
from lmaudit.intrinsic import Measurements, measure_tokenizers
from lmaudit.runs import Planner, estimate_seconds
from lmaudit.specs import LoggerSpec
from lmaudit.specs.compare import BUDGETS
from lmaudit.store import Store, compute_cache_key


@dataclass(frozen=True)
class ComparisonPlan:
    """Everything that is known before training."""

    config: ComparisonConfig
    store: Store
    corpus: Corpus
    validation: ValidationSet
    excluded: Sequence[Exclusion]
    intrinsic: Measurements | None
    """Of the first replicate's tokenizers. None without `tok_val`, or if the arms differ in `fit_weights`."""
    trials_by_model: Sequence[Trials]

    @property
    def trials(self) -> list[Trial]:
        return [trial for trials in self.trials_by_model for arm in trials.values() for trial in arm]

    @property
    def fit_fraction(self) -> float:
        """The largest fraction of `tok_fit` that one fitting sample takes; 0 if nothing is fitted."""
        plans = (trial.plan for trial in self.trials if trial.plan.tokenizer.fit_bytes)
        fractions = (plan.tokenizer.fit_bytes / plan.corpus.partition("tok_fit").text_bytes for plan in plans)
        return max(fractions, default=0.0)

    @cached_property
    def study(self) -> Study:
        conditions = tuple(
            Condition(
                arm=name,
                point={"model": model.name} if self.config.models[1:] else {},
                runs=tuple(trial.plan.spec for trial in replicates),
            )
            for model, trials in zip(self.config.models, self.trials_by_model, strict=True)
            for name, replicates in trials.items()
        )
        return Study(name="compare", question="Which tokenizer should I train with?", conditions=conditions)

    def estimate_remaining_seconds(self) -> list[float]:
        """Return an estimate for each run that has steps left."""
        return list(filter(None, estimate_seconds([trial.plan for trial in self.trials])))


def plan_comparison(
    config: ComparisonConfig, store: Store, on_intrinsic: Callable[[Measurements], None] | None = None
) -> ComparisonPlan:
    """Check, fit and plan without training. `on_intrinsic` gets the intrinsic metrics once they exist."""
    planner = Planner(store)
    config = scale_fitting_samples(config, planner)
    corpus = planner.corpus(next(iter(config.arms.values())).capped_corpus)
    validation = build_validation_set(corpus, config.base.protocol, config.spec.by, store)
    exclusions = find_lossy_arms(config, corpus, store)
    intrinsic = None
    if corpus.manifest.partitions["tok_val"].documents and len({r.corpus for r in config.arms.values()}) == 1:
        specs = [config.build_run(name, config.models[0], config.seeds[0]).tokenizer for name in config.arms]
        intrinsic = measure_tokenizers(specs, corpus, store)
        if on_intrinsic:
            on_intrinsic(intrinsic)
    arms = [name for name in config.arms if name not in exclusions]
    trials = [plan_trials(config, arms, model, planner) for model in config.models]
    return ComparisonPlan(config, store, corpus, validation, list(exclusions.values()), intrinsic, trials)


def train_comparison(
    plan: ComparisonPlan, logger: LoggerSpec | None = None, launch: Launcher | None = None
) -> TrainingResult:
    """Raise if any run fails: a verdict on the remaining runs would be biased."""
    result = train_runs(
        "compare", plan_conditions(plan.study.conditions, plan.store), plan.store, logger, launch
    )
    if result.failures:
        raise UserError("\n".join([*result.failures, "There is no verdict. The finished runs are kept."]))
    return result


@dataclass(frozen=True)
class Answer:
    plan: ComparisonPlan
    conditions: Sequence[Measured]
    trained: int
    """The number of models that were trained or continued."""
    model_results: Sequence[ModelSizeResult]
    """Smallest model first. The verdict is that of the last."""
    verdict: Verdict
    """On the trained models."""
    forecast: Forecast
    passages: Sequence[Passage]
    """For the leader and the runner-up, in the first replicate."""

    @property
    def result(self) -> ModelSizeResult:
        """Of the largest model."""
        return self.model_results[-1]

    @property
    def ranking(self) -> PairedRanking:
        return self.result.get_ranking(self.verdict.budget)

    @property
    def paths(self) -> dict[str, Path]:
        """Each arm's tokenizer file in the first replicate."""
        return {name: trials[0].plan.tokenizer.tokenizer.path for name, trials in self.result.trials.items()}

    @property
    def fit_weights(self) -> dict[str, dict[str, float]]:
        """Of each fitted arm that has `corpus.fit_weights`."""
        arms = {name: run for name, run in self.plan.config.arms.items() if run.tokenizer.is_fitted}
        return {name: weights for name, run in arms.items() if (weights := run.corpus.fit_weights)}

    def classify_training_trend(self, competitor: str) -> Trend:
        """Return how the gap of `competitor` changed in the second half of the budget."""
        earlier = self.result.rankings[self.verdict.budget][0.5]
        return classify_trend(earlier, self.ranking, competitor, self.ranking.leader)

    def classify_scale_trend(self, competitor: str) -> Trend:
        """Return how the gap of `competitor` changed from the smallest model to the largest."""
        smallest = self.model_results[0].get_ranking(self.verdict.budget)
        return classify_trend(smallest, self.ranking, competitor, self.ranking.leader)

    @cached_property
    def _part_rows(self) -> dict[str, list[int]]:
        labels = self.plan.validation.labels
        return group_by(range(len(labels)), labels.__getitem__)

    @cached_property
    def gap_fractions(self) -> dict[str, float | None]:
        """Each part's fraction of the gap between the best two arms. None if that gap is 0."""
        ranking = self.ranking
        differences = (ranking.bits[ranking.competitors[0]] - ranking.bits[ranking.leader]).mean(axis=0)
        contributions = differences * ranking.documents.coefficients
        gap = contributions.sum()
        return {
            label: float(contributions[rows].sum() / gap) if gap else None
            for label, rows in self._part_rows.items()
        }

    def rank_parts(self) -> dict[str, PairedRanking]:
        """Return the ranking on each file, directory or field value, by descending |`gap_fractions`|."""
        labels = sorted(self._part_rows, key=lambda label: -abs(self.gap_fractions[label] or 0))
        return {label: self.ranking.select_documents(np.array(self._part_rows[label])) for label in labels}

    def save(self) -> Path:
        """Save the study and the verdict, and return the report directory.

        It is inside the study's directory, since one set of runs serves every budget and breakdown.
        """
        config, budget = self.plan.config, self.verdict.budget
        view = config.spec.model_dump(include={"checkpoint"}, exclude_defaults=True)
        view |= config.spec.target.model_dump(exclude_defaults=True)
        view_key = compute_cache_key({"by": config.spec.by, "target": config.target.model_dump()} | view)[:8]
        directory = self.plan.study.save(self.plan.store) / f"{budget}-{view_key}"
        conditions = tuple(
            Condition(arm=name, runs=tuple(record.spec for record in self.result.read_records(name, budget)))
            for name in self.result.trials
        )
        effects = {name: gap.to_effect(config.seeds) for name, gap in self.ranking.gaps_to_leader.items()}
        SavedVerdict(budget=budget, leader=self.ranking.leader, conditions=conditions, effects=effects).save(
            directory
        )
        return directory

    def summary(self) -> dict[str, Any]:
        verdict, result, competitors = self.verdict, self.result, self.ranking.competitors
        required, val_bytes = verdict.required_size, self.plan.validation.text.text_bytes
        scale_trends = {name: self.classify_scale_trend(name) for name in competitors}
        return {
            "winner": verdict.winner,
            "winner_path": self.paths[verdict.winner] if verdict.winner else None,
            "verdict": verdict.sentence,
            "forecast": self.forecast.summarize() | {"verdict": format_recommendation(self.forecast)},
            "budget": verdict.budget,
            "model": result.model.name,
            "replicates": self.plan.config.spec.replicates,
            "val_bytes": val_bytes,
            "domains": {},
            **self.ranking.summarize(),
            "fit_weights": self.fit_weights,
            "replicates_to_settle": required and required.replicate_count,
            "val_bytes_to_settle": required and round(required.text_factor * val_bytes),
            "reversed_at": verdict.reversals,
            "budgets": {
                budget: {"amount": result.get_budget_size(budget)}
                | {"updates": {name: result.get_step(name, budget) for name in result.trials}}
                | result.get_ranking(budget).summarize()
                for budget in BUDGETS
            },
            "models": {
                size.model.name: size.get_ranking(verdict.budget).summarize() for size in self.model_results
            },
            "with_scale": scale_trends if self.model_results[1:] else None,
            "with_training": {name: self.classify_training_trend(name) for name in competitors},
            "still_improving": list(result.count_improving_runs(verdict.budget)),
            "by": self.plan.validation.by,
            "parts": {
                label: {"bytes": int(part.documents.sizes.sum()), "lm_bpb_complete": part.bpb}
                | {"gap_fraction": self.gap_fractions[label]}
                for label, part in self.rank_parts().items()
            },
            "passages": [
                {"origin": item.origin, "text": item.text, "bpb": item.bpb} for item in self.passages
            ],
            "excluded": list(map(vars, self.plan.excluded)),
            "paths": self.paths,
            "trained": self.trained,
        }


def read_answer(plan: ComparisonPlan, training: TrainingResult) -> Answer:
    budget = plan.config.spec.budget
    results = [
        read_model_result(trials, plan.validation.documents, plan.config.spec.checkpoint)
        for trials in plan.trials_by_model
    ]
    rankings = {name: results[-1].get_ranking(name) for name in BUDGETS}
    best_two = {name: results[-1].trials[name][0] for name in list(rankings[budget].bpb)[:2]}
    passages = find_divergent_passages(best_two, budget, plan.validation.text)
    verdict = decide_verdict(rankings, budget)
    target = Target.from_spec(plan.config.spec.target, plan.config.target)
    forecast = build_forecast(results[-1], plan.validation, target, budget)
    return Answer(plan, training.conditions, training.trained_count, results, verdict, forecast, passages)
