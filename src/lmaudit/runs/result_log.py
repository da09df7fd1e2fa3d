"""Log each result to wandb exactly once for each study, under a condition that identifies its settings.

Only listed fields of the corpus and of the record are logged, so a field that is added later, which may
hold file or domain names, stays on this machine.
"""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from pydantic import BaseModel, Field, ValidationError

from lmaudit.runs.plan import RunPlan
from lmaudit.runs.record import CurvePoint, RunRecord
from lmaudit.runs.tracking import Tracker, generate_run_id, get_destination
from lmaudit.specs import LoggerSpec, ProtocolSpec
from lmaudit.store import compute_cache_key, write_text

CORPUS_FIELDS = {
    *("name", "kind", "path", "subset", "split", "revision"),
    *("format", "encoding", "document", "quoting", "shares", "bytes"),
}
SUMMARY_FIELDS = {
    *("key", "setting", "algorithm_version", "resumed_from_step", "precision", "hardware"),
    *("lm_bpb", "lm_bpb_complete", "best_step", "last_step", "stopped_early", "still_improving"),
    *("val_documents", "val_bytes", "val_tokens", "scored_tokens", "train_bytes", "train_tokens"),
    *("vocab_size", "fit_bytes", "body_parameters", "embedding_parameters"),
    *("tokenizer_sha256", "checkpoint_sha256"),
}


@dataclass(frozen=True)
class StudyLabels:
    name: str
    key: str
    """From `compute_study_key`. It distinguishes runs of one study under different overrides."""
    condition: str
    """As in `runs.csv`."""


class _RunState(BaseModel):
    """What a job leaves beside the marker, so that the next job resumes the same wandb run."""

    run_id: str = Field(default_factory=generate_run_id)
    next_step: int = 0


def compute_study_key(conditions: Iterable[tuple[str, Sequence[RunPlan]]]) -> str:
    """Hash each condition's label and settings. Seeds are excluded, so more seeds extend the same study."""
    return compute_cache_key({label: _describe_condition(plans) for label, plans in conditions})[:8]


def _describe_condition(plans: Sequence[RunPlan]) -> dict[str, Any]:
    first = plans[0]
    spec, protocol = first.spec, first.spec.protocol
    tokenizer: Any = first.segmentation
    if any(plan.segmentation != tokenizer for plan in plans):
        # Each seed has a different fitting sample.
        tokenizer = [
            spec.tokenizer.model_dump(mode="json", exclude={"name", "sample"}),
            spec.tokenizer.sample - spec.seed,
            [first.corpus.hashes[role] for role in ("tok_fit", "tok_val")],
        ]
    budget = [protocol.steps, protocol.patience, protocol.steps in protocol.also_steps]
    return first.shared_key_fields | {"tokenizer": tokenizer, "budget": budget}


class ResultLog:
    """The wandb run of `plan`'s result at `budget`. A marker file under `logged/` records that it exists."""

    def __init__(
        self, plan: RunPlan, budget: ProtocolSpec, logger: LoggerSpec, study: StudyLabels | None
    ) -> None:
        self.plan, self.budget, self.logger, self.study = plan, budget, logger, study
        self.tracker = Tracker(logger, plan.store)
        self.bytes_per_token = 0.0

    @property
    def is_pending(self) -> bool:
        return self.logger.kind != "none" and not self._get_marker_path().exists()

    def start(self, curve: Sequence[CurvePoint], bytes_per_token: float) -> None:
        """Open the run and log `curve`. `bytes_per_token` is the mean over `lm_train`."""
        self.bytes_per_token = bytes_per_token
        spec, built, study = self.plan.spec.replace(protocol=self.budget), self.plan.tokenizer, self.study
        condition = self._get_condition()
        config = spec.model_dump(mode="json") | {
            "corpus": spec.corpus.model_dump(mode="json", include=CORPUS_FIELDS),
            "condition": condition,
            "study": study and f"{study.name}-{study.key}",
            "study_name": study and study.name,
            "key": self.plan.key,
            "vocab_size": built.tokenizer.vocab_size,
            "fit_bytes": built.fit_bytes,
        }
        self.state = self._read_state()
        name, group = f"{condition}-seed{spec.seed}", study.name if study else condition
        self.tracker.start(self.state.run_id, name, "train", group, config, self.state.next_step)
        self._write_state()
        for point in curve:
            self.log_point(point)

    def log_point(self, point: CurvePoint) -> None:
        scores = {"val/lm_bpb": point.lm_bpb, "val/lm_bpb_complete": point.lm_bpb_complete}
        self.log_metrics(point.step, scores | {"train/seconds": point.train_seconds}, commit=True)
        if point.step >= self.state.next_step:
            self.state.next_step = point.step + 1
            self._write_state()

    def log_metrics(self, step: int, metrics: dict[str, float], *, commit: bool = False) -> None:
        tokens = step * self.plan.cost_model.tokens_per_step
        axes = {"updates": step, "tokens": tokens, "bytes": round(tokens * self.bytes_per_token)}
        self.tracker.log_row(step, axes | metrics, commit=commit)

    def finish(self) -> bool:
        """Close the run, as failed if there is no result. Return whether the result was logged."""
        record = self._read_result()
        is_logged = self.tracker.finish(record.model_dump(include=SUMMARY_FIELDS) if record else None)
        if is_logged:
            write_text(self._get_marker_path(), "")
            self._get_state_path().unlink(missing_ok=True)
        return is_logged

    def log_stored_result(self) -> bool:
        """Log the stored result unless it is logged already. Return False if wandb failed."""
        if not self.is_pending:
            return True
        # A job that is training this result holds the lock until it has written the marker.
        with self.plan.store.lock(f"runs/{self.plan.key}"):
            if self.is_pending and (record := self._read_result()):
                self.start(record.curve, record.train_bytes / record.train_tokens)
                return self.finish()
        return True

    def _read_state(self) -> _RunState:
        try:
            return _RunState.model_validate_json(self._get_state_path().read_bytes())
        except FileNotFoundError, ValidationError:
            return _RunState()

    def _write_state(self) -> None:
        if self.tracker.run:
            write_text(self._get_state_path(), self.state.model_dump_json())

    def _get_state_path(self) -> Path:
        return self._get_marker_path().with_suffix(".json")

    def _read_result(self) -> RunRecord | None:
        record = self.plan.trajectory.read_result(self.budget)
        return record and record.model_copy(update={"fit_bytes": self.plan.tokenizer.fit_bytes})

    def _get_result_name(self) -> str:
        """Return `steps-N` or `replay-N`, with any patience."""
        return self.plan.trajectory.get_result_directory(self.budget).name

    def _get_condition(self) -> str:
        """Outside a study, hash everything that determines the result except the seed."""
        if self.study:
            return self.study.condition
        tokenizer = self.plan.tokenizer.tokenizer
        fields = self.plan.shared_key_fields | {
            "tokenizer": self.plan.segmentation,
            "budget": self._get_result_name(),
        }
        return f"{self.plan.spec.tokenizer.name}-{tokenizer.vocab_size}-{compute_cache_key(fields)[:8]}"

    def _get_marker_path(self) -> Path:
        fields: dict[str, Any] = {
            "destination": get_destination(self.logger),
            "study": self.study and vars(self.study),
            "result": [self.plan.key, self._get_result_name()],
        }
        if self.logger.run_group:
            fields["group"] = self.logger.run_group
        return self.plan.store.root / "logged" / compute_cache_key(fields)


def log_stored_results(result_logs: Iterable[ResultLog]) -> None:
    """Log the pending results, and stop at the first wandb failure: each attempt can wait for a timeout."""
    for result_log in result_logs:
        if not result_log.log_stored_result():
            return
