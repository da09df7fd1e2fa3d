"""The limits of an answer, each with the overrides that would lift it."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from lmaudit.comparison.forecast import MIN_BODY_PARAMETERS, MIN_TRAINED_TOKENS
from lmaudit.comparison.intervals import RequiredSampleSize, count_effective_groups
from lmaudit.comparison.pipeline import Answer, ComparisonPlan
from lmaudit.comparison.verdict import join_names
from lmaudit.progress import format_bytes
from lmaudit.specs import ModelSpec
from lmaudit.specs.compare import MAX_REPLICATES, MIN_VERDICT_REPLICATES
from lmaudit.tokenization import propose_marks_preset

MAX_FIT_FRACTION = 0.2
"""Two samples that each take this fraction of `tok_fit` overlap by about the same fraction."""
MIN_VOCAB_RATIO = 1.2
"""Vocabularies count as differently sized from this ratio on."""
MIN_EFFECTIVE_GROUPS = 5
MAX_REPLICATE_FACTOR = 8
"""No more than this multiple of the current replicates is suggested."""
MAX_MARGIN_RATIO = 0.9
"""Twice the replicates are suggested if they reduce the margin to this fraction."""


@dataclass(frozen=True)
class Advice:
    subject: str
    text: str
    overrides: tuple[str, ...] = ()
    """To be added to the command line."""


def list_advice(answer: Answer) -> list[Advice]:
    advisers = (
        _advise_forecast,
        _advise_sample_size,
        _advise_convergence,
        _advise_scale,
        _advise_vocab_sizes,
    )
    return [advice for advise in advisers for advice in advise(answer)] + list_plan_advice(answer.plan)


def list_plan_advice(plan: ComparisonPlan) -> list[Advice]:
    """Return the advice that is known before training."""
    advice = [Advice("Excluded", str(exclusion)) for exclusion in plan.excluded]
    for name, trials in plan.trials_by_model[0].items():
        shortfalls = [text for trial in trials if (text := trial.plan.tokenizer.shortfall)]
        advice += [Advice("Vocabulary size", f"{name}: {text}") for text in shortfalls[:1]]
    tokenizers = {name: trials[0].plan.tokenizer for name, trials in plan.trials_by_model[0].items()}
    for name, built in tokenizers.items():
        if built.spec.is_external and (note := built.tokenizer.scoring_note):
            advice.append(Advice("Scoring", f"{name}: {note}"))
    fitted = [built.spec for built in tokenizers.values() if built.spec.is_fitted]
    if proposal := propose_marks_preset(fitted, plan.corpus):
        advice.append(Advice("Combining marks", proposal))
    if (fraction := plan.fit_fraction) > MAX_FIT_FRACTION:
        text = (
            f"A replicate fits on up to {fraction:.0%} of tok_fit, so the samples overlap, and the "
            f"intervals cover {'none' if fraction == 1 else 'only part'} of what other fitting text would "
            "do. Add text, or lower tokenizer.fit_bytes."
        )
        advice.append(Advice("Small fitting pool", text))
    scored_bytes, total_bytes = plan.validation.text.text_bytes, plan.corpus.partition("lm_val").text_bytes
    if scored_bytes < total_bytes:
        text = (
            f"Under protocol.eval_bytes, the comparison scores the first {format_bytes(scored_bytes)} of "
            f"lm_val. Its figures differ from those of single runs, which cover {format_bytes(total_bytes)}."
        )
        advice.append(Advice("Part of lm_val", text))
    documents = plan.validation.documents
    group_count = count_effective_groups(
        np.bincount(documents.groups, documents.sizes * documents.coefficients)
    )
    if group_count < MIN_EFFECTIVE_GROUPS:
        setting = "protocol.eval_bytes" if plan.config.base.protocol.eval_bytes else "corpus.bytes.lm_val"
        text = (
            f"lm_val is worth only {group_count:.1f} unrelated documents of equal size, so the intervals are "
            f"wide and approximate. Add text, or raise {setting}."
        )
        advice.append(Advice("Few documents", text))
    return advice


def _advise_forecast(answer: Answer) -> Iterator[Advice]:
    forecast = answer.forecast
    if not forecast.has_sufficient_runs:
        yield Advice(
            "Runs too small",
            "These runs cannot check the forecast, so each of its intervals is extended to zero. It takes "
            f"{MIN_BODY_PARAMETERS:,} parameters without embeddings and {MIN_TRAINED_TOKENS:,} tokens in "
            "each run, as model=tiny has under protocol=quick.",
        )
    if pairs := [" against ".join(pair) for pair in forecast.contradicted]:
        yield Advice(
            "Conflicting evidence",
            f"At equal tokens, the trained models and the forecast disagree on {join_names(pairs)}, so that "
            "interval is extended to zero.",
        )
    if forecast.extrapolation:
        factors = [
            f"{name} by a factor of {2**octaves:.1f}" for name, octaves in forecast.extrapolation.items()
        ]
        yield Advice(
            "Outside the backtest",
            f"The intervals are widened, as this is outside the published range: {join_names(factors)}.",
        )


def _advise_sample_size(answer: Answer) -> Iterator[Advice]:
    verdict, ranking, count = answer.verdict, answer.ranking, answer.plan.config.spec.replicates
    required = verdict.required_size
    if verdict.reversals:
        yield Advice(
            "Your budget", "Go by what you have least of: equal bytes for text, equal FLOPs for compute."
        )
    if count < MIN_VERDICT_REPLICATES:
        yield Advice(
            "For a verdict", "The finished runs are reused.", (f"replicates={MIN_VERDICT_REPLICATES}",)
        )
    elif required and required.replicate_count <= MAX_REPLICATE_FACTOR * count:
        yield _advise_required_size(answer.plan, required)
    elif ranking.not_significantly_worse:
        gap, doubled = (
            ranking.gaps_to_leader[ranking.not_significantly_worse[0]],
            min(2 * count, MAX_REPLICATES),
        )
        current, projected = (gap.compute_margin(ranking.pair_count, n) or 0 for n in (count, doubled))
        if projected < MAX_MARGIN_RATIO * current:
            text = f"{doubled} replicates would take the ± from {current:.4f} to about {projected:.4f}."
            yield Advice("To narrow it", text, (f"replicates={doubled}",))


def _advise_required_size(plan: ComparisonPlan, required: RequiredSampleSize) -> Advice:
    needs_replicates = required.replicate_count > plan.config.spec.replicates
    overrides = [f"replicates={required.replicate_count}"] * needs_replicates
    if required.text_factor == 1:
        return Advice("To settle it", "The finished runs are reused.", tuple(overrides))
    size = round(required.text_factor * plan.validation.text.text_bytes)
    if size > plan.corpus.partition("lm_val").text_bytes:
        overrides.append(f"corpus.bytes.lm_val={size}")
    if plan.config.base.protocol.eval_bytes:
        overrides.append(f"protocol.eval_bytes={size}")
    text = f"It takes {format_bytes(size)} of lm_val, and new runs."
    available = plan.corpus.manifest.partitions["lm_val"].available_bytes
    if available is not None and available < size:
        text += f" The corpus has {format_bytes(available)} for it, so add text first."
    return Advice("To settle it", text, tuple(overrides))


def _advise_convergence(answer: Answer) -> Iterator[Advice]:
    ranking, sentences = answer.ranking, []
    if improving := answer.result.count_improving_runs(answer.verdict.budget):
        run_count = sum(map(len, answer.result.trials.values()))
        subject = f"{improving.total()} of {run_count} runs, with {join_names(list(improving))},"
        subject = "All runs" if improving.total() == run_count else subject
        competitor, rankings = ranking.competitors[0], answer.result.rankings[answer.verdict.budget]
        start, end = (rankings[part].measure_gap(competitor, ranking.leader).mean for part in (0.25, 1.0))
        sentences.append(
            f"{subject} were still improving. {competitor} minus {ranking.leader} was {start:+.4f} bits per "
            f"byte at a quarter of the budget, and {end:+.4f} at its end."
        )
    trends = {name: answer.classify_training_trend(name) for name in ranking.competitors}
    for matches, predicate in (
        (["shrinks"], "was still closing"),
        (["reverses", "changes sign"], "changed sign"),
    ):
        if names := [name for name in trends if trends[name] in matches]:
            sentences.append(
                f"The gap between {ranking.leader} and {join_names(names)} {predicate} in the second half."
            )
    if sentences:
        override = f"protocol.steps={2 * answer.plan.config.base.protocol.steps}"
        yield Advice("Not converged", " ".join([*sentences, "The same runs can be continued."]), (override,))


def _advise_scale(answer: Answer) -> Iterator[Advice]:
    names, ranking = [result.label for result in answer.model_results], answer.ranking
    if names[1:]:
        trends = "; ".join(f"to {name}: {answer.classify_scale_trend(name)}" for name in ranking.competitors)
        text = f"From {names[0]} to there, the gap from {ranking.leader} {trends}."
        yield Advice("Model size", f"The measured verdict is for {names[-1]}. {text}")
        return
    model = answer.result.model
    presets = sorted(map(ModelSpec.preset, ModelSpec.presets()), key=lambda preset: preset.body_parameters)
    larger = [preset.name for preset in presets if preset.body_parameters > model.body_parameters]
    yield Advice(
        "One model size",
        f"The measured gaps hold for {names[0]} only. A second size checks the forecast's direction.",
        (f"models=[{names[0]},{larger[0]}]",) if larger and model in presets else (),
    )


def _advise_vocab_sizes(answer: Answer) -> Iterator[Advice]:
    result = answer.result
    sizes = list(map(result.get_vocab_size, result.trials))
    if max(sizes) >= MIN_VOCAB_RATIO * min(sizes):
        train_bytes = answer.plan.corpus.partition("lm_train").text_bytes
        yield Advice(
            "This much text",
            f"The vocabularies range from {min(sizes):,} to {max(sizes):,} types, so the gaps hold only "
            f"for this amount of training text ({format_bytes(result.get_budget_size('bytes'))} read, from "
            f"{format_bytes(train_bytes)}). Too little text favours small vocabularies.",
        )
    for index, end, direction in ((0, "smallest", "smaller"), (-1, "largest", "larger")):
        # A fit below its requested size would be the same under a larger request.
        names = [
            name
            for name in (group[index] for group in answer.forecast.size_groups.values())
            if name in answer.verdict.contenders and not result.trials[name][0].plan.tokenizer.shortfall
        ]
        if names:
            has, was = ("have", "were") if names[1:] else ("has", "was")
            yield Advice(
                "Edge of the sizes",
                f"{join_names(names)} {has} the {end} size that was tried and {was} not beaten in the runs, "
                f"so a {direction} one may be better. Add one to vocab_sizes.",
            )
