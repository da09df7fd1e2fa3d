"""A search from start to end. It selects on `tok_val`, and confirms on `lm_val` with other seeds."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from lmaudit.comparison.arms import build_replicate
from lmaudit.comparison.design import Condition
from lmaudit.comparison.execution import Launcher, plan_conditions, train_runs
from lmaudit.comparison.fit_command import format_production_command
from lmaudit.comparison.forecast import Forecast
from lmaudit.comparison.pipeline import Answer, plan_comparison, read_answer, train_comparison
from lmaudit.comparison.planning import ComparisonConfig, require_fixed_budget, scale_fitting_sample
from lmaudit.comparison.ranking import PairedRanking
from lmaudit.comparison.validation_set import build_validation_set
from lmaudit.design_search.halving import Round, count_selection_runs, list_losing_domains, run_rounds
from lmaudit.design_search.screening import ScreenedDesign, Screener, select_candidates
from lmaudit.design_search.space import BASELINE_NAME
from lmaudit.errors import UserError
from lmaudit.forecast.scaling import Target
from lmaudit.health.pipeline import TokenizerCheck, check_built_tokenizer
from lmaudit.progress import format_duration
from lmaudit.runs import Planner, estimate_seconds
from lmaudit.specs import LoggerSpec, ModelSpec, RunSpec
from lmaudit.specs.check import CheckSpec
from lmaudit.specs.compare import MAX_REPLICATES
from lmaudit.specs.search import SearchSpec
from lmaudit.store import Store, compute_cache_key
from lmaudit.tokenization import BuiltTokenizer, build_tokenizer

SELECTION_SEED_OFFSET = MAX_REPLICATES
"""Keeps the seeds and fitting samples of the selection apart from those of any confirmation."""


@dataclass(frozen=True)
class SearchPlan:
    """Everything that is known before training."""

    spec: SearchSpec
    baseline: RunSpec
    """As the confirmation runs it."""
    confirmation_model: ModelSpec
    target: Target
    planner: Planner
    size_losses: Mapping[int, float]
    """The forecast BPB of each vocabulary size above the best. Empty if the size was given."""
    screened: Sequence[ScreenedDesign]
    candidates: Sequence[ScreenedDesign] = ()

    @property
    def key(self) -> str:
        specs = [self.spec, self.baseline, self.confirmation_model]
        hashes = self.planner.corpus(self.baseline.capped_corpus).hashes
        return compute_cache_key({"specs": [spec.model_dump(mode="json") for spec in specs], "text": hashes})

    def estimate_seconds(self, candidate_count: int) -> float:
        """Return the training time of a search with nothing cached, if every run took the baseline's."""
        if not candidate_count:
            return 0.0
        # No run has this seed, so none of its steps are finished.
        run = self.baseline.replace(seed=self.baseline.seed + 2 * SELECTION_SEED_OFFSET)
        runs = [run, run.model_copy(update={"model": self.confirmation_model})]
        selection, confirmation = estimate_seconds(list(map(self.planner.plan, runs)))
        return count_selection_runs(candidate_count) * selection + 2 * self.spec.replicates * confirmation

    def get_run(self, name: str) -> RunSpec:
        """Return the run of a design, as the confirmation trains it."""
        if name == BASELINE_NAME:
            return self.baseline
        run = next(item.run for item in self.screened if item.design.name == name)
        corpus = self.baseline.corpus.with_fit_weights(run.corpus.fit_weights)
        tokenizer = run.tokenizer.replace(sample=self.baseline.tokenizer.sample)
        return self.baseline.model_copy(update={"tokenizer": tokenizer, "corpus": corpus})

    def build_config(self, arms: dict[str, RunSpec], model: ModelSpec) -> ComparisonConfig:
        spec = self.spec.comparison
        return ComparisonConfig(spec, arms[BASELINE_NAME], arms, [model], ModelSpec.preset(spec.target_model))


def _prepare_for_selection(run: RunSpec) -> RunSpec:
    caps = run.corpus.bytes
    cap = min(filter(None, (caps.tok_val, caps.lm_val)), default=None)
    corpus = {"score_tok_val": True, "bytes": {"tok_val": cap}}
    return run.replace(corpus=corpus, seed=run.seed + SELECTION_SEED_OFFSET)


def plan_search(spec: SearchSpec, baseline: RunSpec, store: Store, *, chooses_size: bool) -> SearchPlan:
    """Choose the vocabulary size if `chooses_size`, screen the designs, and select those to train."""
    require_fixed_budget(baseline)
    if baseline.corpus.score_tok_val:
        raise UserError(
            "corpus.score_tok_val would confirm on the text that the search selects on. Unset it."
        )
    if spec.max_domain_loss is not None and not baseline.corpus.has_domains:
        raise UserError("max_domain_loss needs domains. Set corpus.domain_by to directory, file or a field.")
    model = ModelSpec.preset(spec.confirmation_model) if spec.confirmation_model else baseline.model
    planner, size_losses = Planner(store), dict[int, float]()
    corpus = planner.corpus(baseline.capped_corpus)
    corpus.require("tok_fit", "tok_val", "lm_train", "lm_val")
    # It raises now if the confirmation could give no interval.
    build_validation_set(corpus, baseline.protocol, None, store)
    target = Target.from_spec(spec.target, ModelSpec.preset(spec.comparison.target_model))
    if chooses_size:
        size, size_losses = Screener(_prepare_for_selection(baseline), target, planner).choose_vocab_size()
        baseline = baseline.replace(tokenizer={"vocab_size": size})
    baseline = scale_fitting_sample(baseline, baseline.tokenizer.vocab_size, planner)
    selection = _prepare_for_selection(baseline)
    # The sample of the first round's fits, so that they are cached.
    selection = selection.replace(tokenizer={"sample": selection.tokenizer.sample + selection.seed})
    screened = Screener(selection, target, planner).screen_designs(spec)
    plan = SearchPlan(spec, baseline, model, target, planner, size_losses, screened)
    candidates = select_candidates(screened)[: spec.candidates]
    return replace(plan, candidates=candidates[: _fit_time_limit(plan, len(candidates))])


def _fit_time_limit(plan: SearchPlan, max_count: int) -> int:
    """Return how many candidates `max_minutes` allows. It is stored, so a resumed search has the same."""
    if (minutes := plan.spec.max_minutes) is None or not max_count:
        return max_count

    def write_count(directory: Path) -> None:
        counts = (count for count in range(max_count, 0, -1) if plan.estimate_seconds(count) <= 60 * minutes)
        if not (count := next(counts, 0)):
            raise UserError(
                f"max_minutes={minutes:g} is too short: confirming one candidate takes about "
                f"{format_duration(plan.estimate_seconds(1))}. Raise it, or lower protocol.steps."
            )
        (directory / "count").write_text(str(count))

    directory = plan.planner.store.get_or_build("cache/search", {"key": plan.key}, write_count)
    return int((directory / "count").read_text())


@dataclass(frozen=True)
class SearchResult:
    plan: SearchPlan
    rounds: Sequence[Round]
    finalist: str | None
    """The candidate that was sent to the confirmation, if any."""
    confirmation: Answer | None
    rejection: str | None
    """Why the baseline is returned. None if the finalist is."""
    path: Path
    baseline_path: Path
    check: TokenizerCheck
    """Of the returned tokenizer."""
    trained: int

    @property
    def winner(self) -> str:
        return BASELINE_NAME if self.rejection or not self.finalist else self.finalist

    def format_command(self, command: str) -> str:
        """Return `lmaudit fit` or `lmaudit export` for the winner on all the fitting text."""
        return format_production_command(command, self.plan.get_run(self.winner))

    def summarize_gain(self, name: str) -> dict[str, Any]:
        """Return the baseline minus `name` in the confirmation: in total, by domain, and as forecast."""

        def summarize(ranking: PairedRanking) -> dict[str, float]:
            gap = ranking.measure_gap(BASELINE_NAME, name)
            return {"mean": gap.mean, "low": gap.low, "high": gap.high}

        if name == BASELINE_NAME or not self.confirmation:
            zero = {"mean": 0.0, "low": 0.0, "high": 0.0}
            return zero | {"domains": {}, "forecast": zero}
        ranking = self.confirmation.ranking
        return summarize(ranking) | {
            "domains": {domain: summarize(part) for domain, part in ranking.domains.items()},
            "forecast": self.confirmation.forecast.summarize_pair(BASELINE_NAME, name),
        }

    def summary(self) -> dict[str, Any]:
        trained_gains = {name: item.get_gain(name) for item in self.rounds for name in item.order}
        return {
            "winner": self.winner,
            "path": self.path,
            "baseline_path": self.baseline_path,
            "gain": self.summarize_gain(self.winner),
            "finalist": self.finalist and {"name": self.finalist, "gain": self.summarize_gain(self.finalist)},
            "rejection": self.rejection,
            "vocab_size": self.plan.baseline.tokenizer.vocab_size,
            "vocab_sizes": self.plan.size_losses,
            "designs": [
                {
                    "name": item.design.name,
                    "forecast_gain": item.forecast_gain,
                    "token_ratio": item.token_ratio,
                }
                | {"selection_gain": trained_gains.get(item.design.name), "rejection": item.rejection}
                for item in self.plan.screened
            ],
            "rounds": [{name: item.get_gain(name) for name in item.order} for item in self.rounds],
            "finding_counts": {name: finding.count for name, finding in self.check.findings.items()},
            "fit_command": self.format_command("fit"),
            "export_command": self.format_command("export"),
            "trained": self.trained,
        }


def select_finalist(candidates: Sequence[str], rounds: Sequence[Round]) -> str | None:
    """Return the best candidate, or None if it did not beat the baseline even on the text that chose it."""
    if not rounds:
        return candidates[0] if candidates else None
    best = rounds[-1].order[0]
    return best if rounds[-1].get_gain(best) > 0 else None


def find_rejection(
    ranking: PairedRanking, forecast: Forecast | None, finalist: str, spec: SearchSpec
) -> str | None:
    """Return why the confirmation does not support `finalist`, or None if it does."""
    gap = ranking.measure_gap(BASELINE_NAME, finalist)
    if gap.low <= 0:
        return f"its gain was {gap.mean:+.4f} (95% interval {gap.low:+.4f} to {gap.high:+.4f})"
    if domains := list_losing_domains(ranking, finalist, spec.max_domain_loss):
        return f"it lost more than max_domain_loss={spec.max_domain_loss:g} in {len(domains)} domain(s)"
    if forecast and not spec.allows_token_ratio(forecast.compute_token_ratio(finalist, BASELINE_NAME)):
        return f"its tokens on lm_val exceed max_extra_tokens={spec.max_extra_tokens:g}"
    if forecast and forecast.get_gap(BASELINE_NAME, finalist).high < 0:
        return "it is forecast to lose at the target"
    return None


def run_search(
    plan: SearchPlan, logger: LoggerSpec | None = None, launch: Launcher | None = None
) -> SearchResult:
    store, trained_counts = plan.planner.store, []

    def train(conditions: Sequence[Condition]) -> None:
        result = train_runs("search", plan_conditions(conditions, store), store, logger, launch)
        if result.failures:
            raise UserError("\n".join([*result.failures, "The search stopped. The finished runs are kept."]))
        trained_counts.append(result.trained_count)

    names = [item.design.name for item in plan.candidates]
    arms = {name: _prepare_for_selection(plan.get_run(name)) for name in (BASELINE_NAME, *names)}
    config = plan.build_config(arms, plan.baseline.model)
    rounds = list(run_rounds(config, plan.spec.max_domain_loss, plan.planner, train))
    finalist, answer = select_finalist(names, rounds), None
    rejection: str | None = (
        "The selection left no candidate with a gain." if names else "No design passed the screening."
    )
    if finalist:
        arms = {name: plan.get_run(name) for name in (BASELINE_NAME, finalist)}
        comparison = plan_comparison(plan.build_config(arms, plan.confirmation_model), store)
        answer = read_answer(comparison, train_comparison(comparison, logger, launch))
        trained_counts.append(answer.trained)
        reason = find_rejection(answer.ranking, answer.forecast, finalist, plan.spec)
        rejection = reason and f"The best candidate, {finalist}, was not confirmed: {reason}."

    def build_first_replicate(name: str) -> BuiltTokenizer:
        run = build_replicate(plan.get_run(name), plan.baseline.seed, resample=True)
        return build_tokenizer(run.tokenizer, plan.planner.corpus(run.capped_corpus), store)

    baseline = build_first_replicate(BASELINE_NAME)
    winner = build_first_replicate(finalist) if finalist and not rejection else baseline
    check_spec = CheckSpec(target=plan.spec.target)
    corpus = plan.planner.corpus(plan.baseline.corpus.with_train_bytes(check_spec.sample_bytes))
    check = check_built_tokenizer(winner, corpus, check_spec, store)
    paths = winner.tokenizer.path, baseline.tokenizer.path
    return SearchResult(plan, rounds, finalist, answer, rejection, *paths, check, sum(trained_counts))
