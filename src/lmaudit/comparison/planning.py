"""From a list of tokenizers to the arms of a comparison, and the plan of every run."""

import json
import shlex
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import combinations

from lmaudit.comparison.arms import build_identical_ids_error, build_replicate, format_arm_name
from lmaudit.comparison.budgets import BudgetSchedule, build_schedules
from lmaudit.corpus import Corpus
from lmaudit.errors import UserError
from lmaudit.runs import Planner, RunPlan
from lmaudit.specs import ModelSpec, RunSpec, TokenizerSpec
from lmaudit.specs.compare import CompareSpec
from lmaudit.specs.tokenizer import DEFAULT_FIT_BYTES
from lmaudit.store import Store
from lmaudit.tokenization import LossyError, build_tokenizer, encode, require_unseen
from lmaudit.tokenization.lossless import find_lossy_documents

MAX_ARMS = 32
FIT_BYTES_PER_TYPE = DEFAULT_FIT_BYTES / 16_384


@dataclass(frozen=True)
class ComparisonConfig:
    """A `CompareSpec` with its names resolved."""

    spec: CompareSpec
    base: RunSpec
    """The settings that all runs share. Its seed is that of the first replicate."""
    arms: dict[str, RunSpec]
    """`base` with each arm's tokenizer and `corpus.fit_weights`, by name."""
    models: Sequence[ModelSpec]
    """Smallest first."""
    target: ModelSpec

    @classmethod
    def create(
        cls,
        spec: CompareSpec,
        base: RunSpec,
        tokenizers: Sequence[TokenizerSpec],
        models: Sequence[ModelSpec] = (),
        target: ModelSpec | None = None,
    ) -> ComparisonConfig:
        """`models` and `target` default to the presets that `spec` names."""
        arms = _expand_fit_weights(_expand_vocab_sizes(tokenizers, spec.vocab_sizes), base, spec)
        if not 2 <= len(arms) <= MAX_ARMS:
            raise UserError(
                f"compare takes from 2 to {MAX_ARMS} tokenizers, not {len(arms)}. "
                "List presets, files or Hub ids, such as: 'tokenizers=[gpt2,unigram,./mine.json]'"
            )
        require_fixed_budget(base)
        models = models or [ModelSpec.preset(name) for name in spec.models] or [base.model]
        models = sorted(models, key=lambda model: model.body_parameters)
        for first, second in combinations(models, 2):
            if first.body_parameters == second.body_parameters:
                raise UserError(
                    f"models '{first.name}' and '{second.name}' have the same size "
                    f"({first.body_parameters:,} body parameters). Leave out the model.* settings."
                )
        return cls(spec, base, arms, models, target or ModelSpec.preset(spec.target_model))

    @property
    def seeds(self) -> range:
        return range(self.base.seed, self.base.seed + self.spec.replicates)

    def build_run(self, arm: str, model: ModelSpec, seed: int) -> RunSpec:
        return build_replicate(self.arms[arm].model_copy(update={"model": model}), seed, resample=True)


def require_fixed_budget(run: RunSpec) -> None:
    if run.protocol.patience:
        raise UserError("protocol.patience would end the runs at unequal budgets. Leave it out.")


def scale_fitting_samples(config: ComparisonConfig, planner: Planner) -> ComparisonConfig:
    """Return `config` with each unset `tokenizer.fit_bytes` scaled to the largest vocabulary.

    All arms get one size, as far as `tok_fit` holds it, so that no gap is an effect of the sample.
    """
    fitted = {name: run for name, run in config.arms.items() if run.tokenizer.is_fitted}
    vocab_size = max((run.tokenizer.vocab_size for run in fitted.values()), default=0)
    scaled = {name: scale_fitting_sample(run, vocab_size, planner) for name, run in fitted.items()}
    return replace(config, arms=config.arms | scaled)


def scale_fitting_sample(run: RunSpec, vocab_size: int, planner: Planner) -> RunSpec:
    """Return `run` with the fitting sample for `vocab_size` types, unless `tokenizer.fit_bytes` is set."""
    available = planner.corpus(run.capped_corpus).partition("tok_fit").text_bytes
    fit_bytes = min(round(FIT_BYTES_PER_TYPE * vocab_size), available)
    if run.tokenizer.fit_bytes is not None or fit_bytes <= DEFAULT_FIT_BYTES:
        return run
    return run.model_copy(update={"tokenizer": run.tokenizer.replace(fit_bytes=fit_bytes)})


def _expand_vocab_sizes(tokenizers: Sequence[TokenizerSpec], sizes: Sequence[int]) -> list[TokenizerSpec]:
    def is_resizable(spec: TokenizerSpec) -> bool:
        return spec.is_fitted and spec.stop != "mdl"

    if sizes and tokenizers and not any(map(is_resizable, tokenizers)):
        raise UserError("vocab_sizes is for tokenizers that are fitted to a size, and none is. Leave it out.")
    expanded = []
    for spec in tokenizers:
        names = {size: format_arm_name(spec.name, size) if sizes[1:] else spec.name for size in sorted(sizes)}
        resized = [spec.replace(name=names[size], vocab_size=size) for size in names if is_resizable(spec)]
        expanded += resized or [spec]
    return expanded


def _expand_fit_weights(
    tokenizers: Sequence[TokenizerSpec], base: RunSpec, spec: CompareSpec
) -> dict[str, RunSpec]:
    """Arms are numbered, since their names are logged and domain names must not be."""
    if spec.fit_weights and base.corpus.fit_weights:
        raise UserError(
            "fit_weights and corpus.fit_weights cannot be used together. List all in fit_weights."
        )
    if spec.fit_weights and tokenizers and not any(tokenizer.is_fitted for tokenizer in tokenizers):
        raise UserError("fit_weights is for tokenizers that are fitted, and none is. Leave it out.")
    corpora = [base.corpus.with_fit_weights(weights) for weights in spec.fit_weights]
    arms = {}
    for tokenizer in tokenizers:
        variants = corpora if corpora and tokenizer.is_fitted else [base.corpus]
        for number, corpus in enumerate(variants, 1):
            name = f"{tokenizer.name}#{number}" if variants[1:] else tokenizer.name
            if name in arms:
                raise UserError(f"Two arms are named {name}. Rename one of the tokenizers.")
            arms[name] = base.model_copy(update={"tokenizer": tokenizer.replace(name=name), "corpus": corpus})
    return arms


@dataclass(frozen=True)
class Exclusion:
    name: str
    reason: str
    option: str
    """The override that would admit the tokenizer, quoted for a shell."""
    lost_share: float
    """The fraction of the bytes of `lm_val` that `option` would remove for every tokenizer."""

    def __str__(self) -> str:
        if self.lost_share == 1:
            return (
                f"{self.name} is excluded: {self.reason}. It loses some of every document of lm_val, "
                f"so not even {self.option} would admit it."
            )
        return (
            f"{self.name} is excluded: {self.reason}. To admit it, add {self.option}, which drops the "
            f"documents that it loses for all tokenizers ({self.lost_share:.1%} of lm_val)."
        )


def find_lossy_arms(config: ComparisonConfig, corpus: Corpus, store: Store) -> dict[str, Exclusion]:
    """Return the arms that do not round-trip `lm_train` and `lm_val`. Two others must remain."""
    corpus.require("lm_train", "lm_val")
    exclusions, validation = {}, corpus.partition("lm_val")
    for name, run in config.arms.items():
        # A lossy Python class is an error, which planning its runs raises.
        if not run.tokenizer.is_external or run.tokenizer.kind == "custom":
            continue
        tokenizer = build_tokenizer(run.tokenizer, corpus, store).tokenizer
        try:
            for role in ("lm_val", "lm_train"):
                encode(tokenizer, corpus.partition(role), store)
        except LossyError as error:
            lossy = validation.select(find_lossy_documents(tokenizer, validation, store))
            entries = json.dumps([*corpus.spec.exclude_lossy, tokenizer.entry], ensure_ascii=False)
            option = shlex.quote(f"corpus.exclude_lossy={entries}")
            fraction = lossy.text_bytes / validation.text_bytes
            exclusions[name] = Exclusion(name, f"it loses text ({error.mismatch})", option, fraction)
        else:
            require_unseen(tokenizer, validation, corpus, store)
    if len(config.arms) - len(exclusions) < 2:
        reasons = map(str, exclusions.values())
        raise UserError("\n".join([*reasons, "Fewer than two tokenizers are left to compare."]))
    return exclusions


@dataclass(frozen=True)
class Trial:
    """One run of a comparison."""

    plan: RunPlan
    schedule: BudgetSchedule


type Trials = dict[str, list[Trial]]
"""The replicates of each arm, at one model size."""


def plan_trials(config: ComparisonConfig, arms: Sequence[str], model: ModelSpec, planner: Planner) -> Trials:
    """Fit every replicate's tokenizers, and schedule an evaluation wherever a run reaches a budget."""
    trials: Trials = {name: [] for name in arms}
    for seed in config.seeds:
        plans = [planner.plan(config.build_run(name, model, seed)) for name in arms]
        for name, plan, schedule in zip(arms, plans, build_schedules(plans, config.target), strict=True):
            steps = sorted({*schedule.eval_steps, *config.base.protocol.also_steps})
            spec = plan.spec.replace(protocol={"also_steps": steps})
            trials[name].append(Trial(replace(plan, spec=spec), schedule))
    for first, second in combinations(arms, 2):
        if all(a.plan.has_identical_ids(b.plan) for a, b in zip(trials[first], trials[second], strict=True)):
            raise build_identical_ids_error(first, second)
    return trials
