"""A study as it is written in YAML: named arms x a grid x seeds, and analyses that name the arms."""

import itertools
import math
from collections.abc import Mapping
from typing import Annotated, Any, Literal, Self, get_args

from pydantic import Field, field_validator, model_validator

from lmaudit.specs.base import Location, Positive, Spec, Whole
from lmaudit.specs.run import ModelSpec, OptimizerSpec, ProtocolSpec
from lmaudit.specs.tokenizer import DEFAULT_FIT_BYTES

Settings = dict[str, Any]
"""Overrides as data: `{"tokenizer": "raw", "tokenizer.vocab_size": 1024}`."""


def flatten_settings(settings: Mapping[str, Any], prefix: str = "") -> Settings:
    """Return `{"protocol": {"steps": 8}}` as `{"protocol.steps": 8}`."""
    flat: Settings = {}
    for key, value in settings.items():
        flat |= (
            flatten_settings(value, f"{prefix}{key}.")
            if isinstance(value, Mapping)
            else {f"{prefix}{key}": value}
        )
    return flat


def _list_axes(grid: Mapping[str, Any]) -> dict[str, list[Any]]:
    items = flatten_settings(grid).items()
    return {axis: list(values) if isinstance(values, list | tuple) else [values] for axis, values in items}


class Paired(Spec):
    """LM-BPB of `first` minus that of `second`, within each seed, at each point of the grid."""

    kind: Literal["paired"] = "paired"
    first: str
    second: str
    claim: bool = True
    """Whether the final test freezes the sign of this effect."""

    @property
    def arms(self) -> tuple[str, ...]:
        return self.first, self.second


class _MultiArmAnalysis(Spec):
    arms: tuple[str, ...] = ()
    """Empty takes every arm."""


class Sweep(_MultiArmAnalysis):
    """LM-BPB along the grid's `tokenizer.vocab_size`."""

    kind: Literal["sweep"] = "sweep"
    tolerance: float = Field(0.015, ge=0)
    """BPB above the best size that still counts as flat."""


class Excess(_MultiArmAnalysis):
    """LM-BPB along the grid's `tokenizer.fit_bytes`, less that of the same arm's largest fit."""

    kind: Literal["excess_risk"] = "excess_risk"
    tolerance: float = Field(0.015, ge=0)
    """BPB within which two oracles, or two excess curves, count as agreeing."""


class Variance(_MultiArmAnalysis):
    """The variance of LM-BPB, split between the grid's `tokenizer.sample` and the seed."""

    kind: Literal["variance"] = "variance"


class Metrics(_MultiArmAnalysis):
    """How the metrics that need no language model rank the arms, against how LM-BPB does."""

    kind: Literal["disagreement"] = "disagreement"


class Mdl(_MultiArmAnalysis):
    """The description length along each condition's whole merge path."""

    kind: Literal["mdl"] = "mdl"


_Kinds = Paired | Sweep | Excess | Variance | Metrics | Mdl
Analysis = Annotated[_Kinds, Field(discriminator="kind")]

MAX_RUNS = 10_000
TUNING_SEED = 1_000_000
DECLARABLE_GROUPS: dict[str, type[Spec]] = {
    spec.group: spec for spec in (ModelSpec, OptimizerSpec, ProtocolSpec)
}
FIT_BYTES = "tokenizer.fit_bytes"
AXES = {"sweep": "tokenizer.vocab_size", "excess_risk": FIT_BYTES, "variance": "tokenizer.sample"}
"""The axis of the grid that an analysis runs along."""


class StudySpec(Spec):
    group = "study"

    name: str = "custom"
    question: str = ""
    """Shown under the report's title."""
    seeds: tuple[Whole, ...] = (0, 1, 2)
    resample: bool = False
    """Give each seed its own fitting sample, so that the intervals cover the sample too."""
    small_bytes: Positive = 100_000
    """What `tokenizer.fit_bytes: small` stands for."""
    large_bytes: Positive | None = None
    """What `tokenizer.fit_bytes: large` stands for. Null is 6 MB, or all of `tok_fit` if that is smaller."""
    settings: Settings = Field(default={})
    """For every run, unless the command line says otherwise."""
    arms: dict[str, Settings] = Field(default={})
    grid: dict[str, Any] = Field(default={})
    """A list of values for each setting. A value may be a mapping, which brings other settings with it."""
    analyses: dict[str, Analysis] = Field(default={})
    differences: tuple[str, ...] = ()
    """The settings or groups (model, optimizer, protocol) in which paired arms may differ."""
    tune: dict[str, Any] = Field(default={})
    """Like `grid`, for optimizer settings. Each condition gets the combination that is best on `tok_val`."""

    @field_validator("differences", mode="before")
    @classmethod
    def _wrap_difference(cls, names: Any) -> Any:
        return [names] if isinstance(names, str) else names

    @property
    def candidates(self) -> list[Settings]:
        """Every combination of the values in `tune`; none if it is empty."""
        axes = [
            [flatten_settings(value) if isinstance(value, Mapping) else {axis: value} for value in values]
            for axis, values in _list_axes(self.tune).items()
        ]
        combinations = itertools.product(*axes) if axes else ()
        return [{name: value for level in levels for name, value in level.items()} for levels in combinations]

    def _validate_ablations(self) -> None:
        fields = (
            f"{group}.{name}" for group, spec in DECLARABLE_GROUPS.items() for name in spec.model_fields
        )
        if unknown := sorted(set(self.differences) - {*DECLARABLE_GROUPS, *fields}):
            raise ValueError(
                f"study.differences lists {unknown[0]}. It takes {', '.join(DECLARABLE_GROUPS)}, or their "
                "settings, such as optimizer.lr."
            )
        if not self.tune:
            return
        if len(self.candidates) < 2 or len(set(map(str, self.candidates))) < len(self.candidates):
            raise ValueError("study.tune needs two or more values, each once: `optimizer.lr: [0.01, 0.02]`.")
        if others := [name for item in self.candidates for name in item if not name.startswith("optimizer.")]:
            raise ValueError(f"study.tune takes only optimizer settings, not {others[0]}.")
        if TUNING_SEED in self.seeds:
            raise ValueError(f"study.seeds cannot hold {TUNING_SEED}, which study.tune trains with.")

    @field_validator("seeds", mode="before")
    @classmethod
    def _wrap_seed(cls, seeds: Any) -> Any:
        return [seeds] if isinstance(seeds, int) else seeds

    @field_validator("settings", "grid", "analyses", "tune", mode="before")
    @classmethod
    def _replace_null_section(cls, section: Any) -> Any:
        return {} if section is None else section

    @field_validator("arms", mode="before")
    @classmethod
    def _validate_arms(cls, arms: Any) -> Any:
        if not isinstance(arms, Mapping):
            return arms
        for name, arm in arms.items():
            if isinstance(name, bool):
                raise ValueError(
                    "YAML reads an arm called yes, no, on or off as true or false. Put it in quotes."
                )
            if isinstance(arm, str):
                raise ValueError(f"study.arms.{name} must name its settings: `{name}: {{tokenizer: {arm}}}`.")
        return {name: arm or {} for name, arm in arms.items()}

    @field_validator("analyses", mode="before")
    @classmethod
    def _validate_analysis_kinds(cls, analyses: Any) -> Any:
        kinds = [kind.model_fields["kind"].default for kind in get_args(_Kinds)]
        for name, analysis in analyses.items() if isinstance(analyses, Mapping) else ():
            if isinstance(analysis, Mapping) and analysis.get("kind") not in kinds:
                raise ValueError(f"study.analyses.{name} needs a kind, one of: {', '.join(kinds)}.")
        return analyses

    @property
    def axes(self) -> dict[str, list[Any]]:
        return _list_axes(self.grid)

    @model_validator(mode="after")
    def _validate_design(self) -> Self:
        if not self.arms:
            raise ValueError("study.arms is empty. Name at least one arm, such as `raw: {tokenizer: raw}`.")
        if not self.seeds or len(set(self.seeds)) < len(self.seeds):
            raise ValueError(f"study.seeds={list(self.seeds)} must list one or more seeds, each once.")
        trial_count = math.prod(map(len, _list_axes(self.tune).values())) if self.tune else 0
        run_count = len(self.arms) * (len(self.seeds) + trial_count) * math.prod(map(len, self.axes.values()))
        if run_count > MAX_RUNS:
            raise ValueError(
                f"study.arms x study.grid x study.seeds is {run_count:,} runs, and the limit is "
                f"{MAX_RUNS:,}. Shorten study.grid."
            )
        self._validate_ablations()
        layers = map(flatten_settings, (self.settings, *self.arms.values()))
        sizes = [*(layer.get(FIT_BYTES) for layer in layers), *self.axes.get(FIT_BYTES, [])]
        large = self.large_bytes or DEFAULT_FIT_BYTES
        if "small" in sizes and "large" in sizes and large <= self.small_bytes:
            raise ValueError(f"study.large_bytes={large} must exceed study.small_bytes={self.small_bytes}.")
        for axis, values in self.axes.items():
            if not values:
                raise ValueError(f"study.grid.{axis} is empty. List at least one value.")
        if self.resample and AXES["variance"] in self.axes:
            raise ValueError("This study's grid already varies tokenizer.sample. Leave study.resample off.")
        for name, analysis in self.analyses.items():
            for arm in analysis.arms:
                if arm not in self.arms:
                    raise ValueError(
                        f"study.analyses.{name} names the arm '{arm}'. The arms are: {', '.join(self.arms)}."
                    )
            if len(set(analysis.arms)) < len(analysis.arms):
                raise ValueError(f"study.analyses.{name} compares an arm with itself. Name each arm once.")
            if analysis.kind in AXES and AXES[analysis.kind] not in self.axes:
                raise ValueError(f"study.analyses.{name} needs a list in study.grid.{AXES[analysis.kind]}.")
        return self


class RerunSpec(Spec):
    rerun: Location | None = None
    """The directory of a study or a comparison."""
    tolerance: float = Field(0.001, ge=0)
    """The difference in BPB within which two scores agree."""
    allow_classes: tuple[str, ...] = ()
    """The Python tokenizer classes that may be imported for the study."""

    @field_validator("allow_classes", mode="before")
    @classmethod
    def _wrap_class(cls, names: Any) -> Any:
        return [names] if isinstance(names, str) else names


class FinalTestSpec(Spec):
    folders: tuple[Location, ...] = ()
    """Report directories of studies and comparisons, which are frozen as they were run."""
    go: bool = False
    """False only shows the claims."""
    second_pass: bool = False
    """Score test text that was scored before, and label the result as a second pass."""
    allow_classes: tuple[str, ...] = ()
    """The Python tokenizer classes that may be imported for the runs in `folders`."""

    @field_validator("folders", "allow_classes", mode="before")
    @classmethod
    def _wrap_directory(cls, directories: Any) -> Any:
        return [directories] if isinstance(directories, str) else directories
