"""Conditions and studies as plain data: the runs to make, and the runs that are finished."""

import json
import re
from collections.abc import Iterable, Sequence
from operator import not_
from pathlib import Path
from statistics import fmean
from typing import Any, Literal, Self

from pydantic import BaseModel, ConfigDict, Field, ValidationError, model_validator

from lmaudit.comparison.arms import build_incomparable_error, format_arm_name, group_by
from lmaudit.comparison.differences import differ_as_declared
from lmaudit.comparison.ranking import Metric, PairedRanking, rank_records
from lmaudit.errors import UserError
from lmaudit.runs import RunRecord
from lmaudit.specs import CorpusSpec, RunSpec, TokenizerSpec
from lmaudit.specs.redaction import redact_paths
from lmaudit.specs.study import AXES, Analysis, Settings
from lmaudit.store import Store, compute_cache_key, write_text

STUDY_FILE = "study.json"
_LOCAL_DIRECTORY = ".local"


class ConditionKey(BaseModel):
    """One arm at one grid point."""

    model_config = ConfigDict(frozen=True)

    arm: str
    point: dict[str, str] = {}
    """The label of the value on each axis."""

    @property
    def label(self) -> str:
        name, point = self.arm, dict(self.point)
        if size := re.fullmatch(r"V ([\d,]+)", point.get(AXES["sweep"], "")):
            name = format_arm_name(name, size[1].replace(",", ""))
            del point[AXES["sweep"]]
        return ", ".join([name, *point.values()])

    def format_point(self, excluded_axis: str | None = None) -> str:
        return ", ".join(value for axis, value in self.point.items() if axis != excluded_axis)


class Condition(ConditionKey):
    runs: tuple[RunSpec, ...]
    """One for each seed."""


class Selection(BaseModel):
    """The result of tuning one condition."""

    model_config = ConfigDict(frozen=True)

    condition: str
    scores: tuple[float | None, ...]
    """Each candidate's `lm_bpb_complete` on `tok_val`; None if it diverged."""
    best: int


class Study(BaseModel):
    """Everything that is needed to run and analyse a study. It can be built directly, and saved as JSON."""

    model_config = ConfigDict(frozen=True)

    format_version: Literal[1] = 1
    name: str
    question: str = ""
    conditions: tuple[Condition, ...]
    analyses: dict[str, Analysis] = {}
    differences: tuple[str, ...] = Field((), exclude_if=not_)
    """The settings in which paired arms may differ."""
    candidates: tuple[Settings, ...] = Field((), exclude_if=not_)
    """The optimizer settings to select from."""
    selections: tuple[Selection, ...] = Field((), exclude_if=not_)
    """One for each condition, once its runs have the selected settings."""

    @model_validator(mode="after")
    def _validate_labels(self) -> Self:
        if len({condition.label for condition in self.conditions}) < len(self.conditions):
            raise UserError(f"Two conditions of study '{self.name}' have the same name. Rename an arm.")
        return self

    @property
    def needs_tuning(self) -> bool:
        return bool(self.candidates) and not self.selections and self.needs_training

    @property
    def needs_training(self) -> bool:
        return not self.analyses or any(analysis.kind != "mdl" for analysis in self.analyses.values())

    def group_conditions(self, analysis: Analysis) -> dict[str, list[Condition]]:
        """Return the sets of conditions that `analysis` takes one at a time, by grid label."""
        axis = AXES.get(analysis.kind)
        selected = [item for item in self.conditions if not analysis.arms or item.arm in analysis.arms]
        if analysis.kind == "mdl":
            return {group[0].label: group[:1] for group in group_by(selected, _build_merge_path_key).values()}
        if analysis.kind in ("sweep", "variance"):
            return group_by(selected, lambda key: ", ".join(filter(None, [key.arm, key.format_point(axis)])))
        return group_by(selected, lambda key: key.format_point(axis))

    def save(self, store: Store) -> Path:
        """Write `study.json` in a directory that is named after its content, and return the directory.

        The file is for sharing, so it has no absolute path. A copy with the paths stays beside the directory.
        """
        stem = re.sub(r"[^\w-]+", "_", self.name)[:40]
        directory = store.root / "studies" / f"{stem}-{compute_cache_key(self.model_dump(mode='json'))[:8]}"
        write_shared_json(directory / STUDY_FILE, self)
        return directory

    @classmethod
    def load(cls, folder: str | Path) -> Self:
        path = Path(folder).expanduser() / STUDY_FILE
        try:
            return cls.model_validate_json(read_shared_json(path))
        except FileNotFoundError, NotADirectoryError:
            raise UserError(
                f"{folder} holds no {STUDY_FILE}. Give the report directory that a study or a comparison "
                "wrote under output_dir/studies. For an older comparison, repeat its command first."
            ) from None
        except ValidationError:
            raise UserError(f"{path} is damaged or from a newer lmaudit. Run that study again.") from None


def write_shared_json(path: Path, model: BaseModel) -> None:
    """Write `model` into a study's directory without absolute paths. Keep any full version outside it."""
    values = model.model_dump(mode="json")
    shared = _redact_locations(values)
    text = json.dumps(shared, indent=1, ensure_ascii=False)
    if shared != values:
        write_text(_get_local_copy_path(path, text), model.model_dump_json(indent=1))
    write_text(path, text)


def read_shared_json(path: Path) -> bytes:
    """Return the content of `path`, with its absolute paths if it is still in the store that wrote it."""
    content = path.read_bytes()
    local_copy = _get_local_copy_path(path, content.decode(errors="replace"))
    return local_copy.read_bytes() if local_copy.exists() else content


def _get_local_copy_path(path: Path, text: str) -> Path:
    return path.resolve().parent.parent / _LOCAL_DIRECTORY / f"{compute_cache_key({'text': text})}.json"


def _redact_locations(value: Any) -> Any:
    """A pattern or a separator can look like a path, and must stay exact."""
    if isinstance(value, dict):
        return {
            redact_paths(key): item if key in ("pattern", "separator") else _redact_locations(item)
            for key, item in value.items()
        }
    return list(map(_redact_locations, value)) if isinstance(value, list) else redact_paths(value)


def _build_merge_path_key(condition: Condition) -> tuple[str, CorpusSpec, str]:
    """A merge path depends on neither the vocabulary size nor the training."""
    run = condition.runs[0]
    return condition.arm, run.corpus, run.tokenizer.model_dump_json(exclude={"vocab_size"})


class Measured(ConditionKey):
    """The finished runs of a condition."""

    records: tuple[RunRecord, ...]
    """One for each seed."""
    differences: tuple[str, ...] = ()
    """Those that its study declares."""

    def get_scores(self, metric: Metric = "lm_bpb") -> dict[int, float]:
        """Return `metric` by seed."""
        scores = {record.spec.seed: getattr(record, metric) for record in self.records}
        if len(scores) < len(self.records):
            raise UserError(f"'{self.label}' has two runs with one seed. Give each seed once.")
        return scores

    def get_curves(self) -> dict[int, dict[int, float]]:
        """Return `lm_bpb` by step and then by seed, for the steps that every seed evaluated."""
        curves = {run.spec.seed: {point.step: point.lm_bpb for point in run.curve} for run in self.records}
        steps = sorted(set.intersection(*map(set, curves.values())))
        return {step: {seed: curve[step] for seed, curve in curves.items()} for step in steps}

    def mean(self, field: str = "lm_bpb") -> float:
        return fmean(getattr(record, field) for record in self.records)

    @property
    def seeds(self) -> list[int]:
        return sorted(self.get_scores())

    @property
    def tokenizer(self) -> TokenizerSpec:
        return self.records[0].spec.tokenizer

    @property
    def fit_bytes(self) -> int:
        """Realized. Like `vocab_size`, it is a mean if the seeds have different samples."""
        return round(self.mean("fit_bytes"))

    @property
    def vocab_size(self) -> int:
        return round(self.mean("vocab_size"))

    @property
    def requested_vocab_size(self) -> int | None:
        return self.tokenizer.vocab_size if self.tokenizer.has_configured_size else None

    @property
    def short(self) -> bool:
        """True if the fitting sample had too few pairs for the requested vocabulary size."""
        requested = 0 if self.tokenizer.stop else self.requested_vocab_size or 0
        return any(record.vocab_size < requested for record in self.records)

    @property
    def still_improving(self) -> bool:
        return any(record.still_improving for record in self.records)

    def summary(self) -> dict[str, Any]:
        return {
            "arm": self.arm,
            "point": self.point,
            "seeds": self.seeds,
            "lm_bpb": self.mean(),
            "lm_bpb_complete": self.mean("lm_bpb_complete"),
            "vocab_size": self.vocab_size,
            "fit_bytes": self.fit_bytes,
            "short": self.short,
            "still_improving": self.still_improving,
        }


def check_comparable(conditions: Sequence[Measured]) -> None:
    """Raise UserError if `conditions` differ in more than tokenizer, seed and declared settings."""
    first, reference = conditions[0], conditions[0].records[0]
    for condition in conditions:
        for record in condition.records:
            if record.setting != reference.setting and not (
                differ_as_declared([reference.spec, record.spec], first.differences)
                and _get_fixed_fields(record) == _get_fixed_fields(reference)
            ):
                raise build_incomparable_error(first.label, condition.label)


def _get_fixed_fields(record: RunRecord) -> list[Any]:
    """Return what no study may declare as a difference."""
    texts = [record.partitions[role] for role in ("lm_train", "lm_val")]
    return [texts, record.document_weights().tolist(), record.precision, record.algorithm_version]


def rank_pair(first: Measured, second: Measured, metric: Metric = "lm_bpb") -> PairedRanking:
    """Return the ranking of two conditions on one `lm_val`, with the arms `first` and `second`."""
    if unmatched := sorted(set(first.seeds) ^ set(second.seeds)):
        raise UserError(f"Seeds {unmatched} have a run on one side only. Give both sides the same seeds.")
    sides = {"first": first, "second": second}
    arms = {name: sorted(side.records, key=lambda run: run.spec.seed) for name, side in sides.items()}
    return rank_records(arms, metric)


def restrict_to_shared_seeds(conditions: Iterable[Measured]) -> list[Measured]:
    """Return `conditions` with only the seeds that all of them have; an empty list if there is none."""
    conditions = list(conditions)
    seeds = set.intersection(*(set(condition.seeds) for condition in conditions)) if conditions else set()
    return [
        condition.model_copy(update={"records": tuple(r for r in condition.records if r.spec.seed in seeds)})
        for condition in conditions
        if seeds
    ]
