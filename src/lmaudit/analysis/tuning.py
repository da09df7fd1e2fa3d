"""Give each condition of a study its own best optimizer settings.

Candidates are trained with a seed that no reported run has, and ranked on `tok_val`. So neither the noise of
the reported seeds nor that of `lm_val` takes part in the selection.
"""

from pathlib import Path

from lmaudit.comparison.design import Condition, Selection, Study
from lmaudit.comparison.execution import Launcher, plan_conditions, train_runs
from lmaudit.corpus import Partition
from lmaudit.errors import UserError
from lmaudit.progress import log
from lmaudit.runs import Planner, RunRecord, score_run
from lmaudit.specs import LoggerSpec, RunSpec
from lmaudit.specs.study import TUNING_SEED, Settings
from lmaudit.store import Store, compute_cache_key
from lmaudit.tokenization import encode

_DIVERGED = "Training diverged"


def apply_candidate(run: RunSpec, candidate: Settings) -> RunSpec:
    changes = {name.removeprefix("optimizer."): value for name, value in candidate.items()}
    return run.model_copy(update={"optimizer": run.optimizer.replace(**changes)})


def format_candidate(candidate: Settings) -> str:
    return " ".join(f"{name.removeprefix('optimizer.')}={value}" for name, value in candidate.items())


def list_trials(study: Study, condition: Condition) -> list[Condition]:
    """Return a condition with one run for each of the study's candidates."""
    run = condition.runs[0].model_copy(update={"seed": TUNING_SEED})
    return [
        Condition(
            arm=condition.arm,
            point=condition.point | {"tune": f"tuning {format_candidate(candidate)}"},
            runs=(apply_candidate(run, candidate),),
        )
        for candidate in study.candidates
    ]


def tune_study(
    study: Study, store: Store, logger: LoggerSpec | None, launch: Launcher | None
) -> tuple[Study, int]:
    """Return `study` with the selected settings in its runs, and the number of models that were trained."""
    planner, trials = Planner(store), {item.label: list_trials(study, item) for item in study.conditions}
    texts = {
        item.label: planner.corpus(item.runs[0].capped_corpus).partition("tok_val")
        for item in study.conditions
    }
    plan = plan_conditions([trial for group in trials.values() for trial in group], store)
    for run in plan.runs:
        # Only the planned tokenizer can repeat a fit whose state was not stored. Scoring reuses these ids.
        encode(run.plan.tokenizer.tokenizer, run.plan.corpus.partition("tok_val"), store)
    training = train_runs(f"{study.name}-tuning", plan, store, logger, launch)
    # Any other failure would leave out a candidate that might have won.
    if failures := [failure for failure in training.failures if _DIVERGED not in failure]:
        raise UserError("\n".join(failures))
    records = {condition.label: condition.records[0] for condition in training.conditions}

    def score_trial(record: RunRecord, text: Partition) -> float:
        def write_score(directory: Path) -> None:
            (directory / "bpb").write_text(repr(score_run(record, text, store).lm_bpb_complete))

        fields = {"run": record.key, "weights": record.checkpoint_sha256, "text": text.sha256}
        fields["domains"] = compute_cache_key({"weights": text.document_weights.tolist()})
        return float((store.get_or_build("cache/tuning", fields, write_score) / "bpb").read_text())

    conditions, selections = [], []
    for condition in study.conditions:
        scores = [
            score_trial(records[trial.label], texts[condition.label]) if trial.label in records else None
            for trial in trials[condition.label]
        ]
        if not (finished := [score for score in scores if score is not None]):
            raise UserError(
                f"Every candidate of study.tune diverged for '{condition.label}'. Add lower values."
            )
        best = scores.index(min(finished))
        log.info("%s: selected %s", condition.label, format_candidate(study.candidates[best]))
        runs = tuple(apply_candidate(run, study.candidates[best]) for run in condition.runs)
        conditions.append(condition.model_copy(update={"runs": runs}))
        selections.append(Selection(condition=condition.label, scores=tuple(scores), best=best))
    update = {"conditions": tuple(conditions), "selections": tuple(selections)}
    return study.model_copy(update=update), training.trained_count
