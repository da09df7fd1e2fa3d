"""Expand a study's YAML into plain data: the spec of every run, and the analyses to apply.

A run's settings come in layers, and a later layer wins: the study's `settings`, the grid point, the caller's
overrides, the arm. As in Hydra, each group's preset is selected first, and single fields are applied to it.
An override that names a grid axis narrows the axis to that value, and one that an arm would hide is refused.
"""

import itertools
from collections.abc import Callable, Collection, Mapping
from functools import cache
from typing import Any

from lmaudit.analysis.tuning import apply_candidate
from lmaudit.comparison.arms import build_replicate
from lmaudit.comparison.design import Condition, Study
from lmaudit.comparison.differences import find_differences, find_undeclared
from lmaudit.errors import UserError
from lmaudit.progress import format_bytes
from lmaudit.specs import CorpusSpec, ModelSpec, OptimizerSpec, ProtocolSpec, RunSpec, Spec, TrainerSpec
from lmaudit.specs.study import AXES, FIT_BYTES, Analysis, Settings, StudySpec, flatten_settings
from lmaudit.specs.tokenizer import DEFAULT_FIT_BYTES, TokenizerSpec

GROUPS: dict[str, type[Spec]] = {
    kind.group: kind
    for kind in (CorpusSpec, TokenizerSpec, ModelSpec, ProtocolSpec, OptimizerSpec, TrainerSpec)
}
_METHOD_KEYS = ("tokenizer.kind", "tokenizer.pattern", "tokenizer.source", "tokenizer.class_path")
"""The settings that an arm determines by naming a tokenizer."""

Presets = Callable[[str, str], Spec]
"""Returns the spec that `group=option` selects."""


def load_preset(group: str, option: str) -> Spec:
    """Return a preset from lmaudit's own `conf/`. A tokenizer may also be a path or a Hub id."""
    if group == TokenizerSpec.group and ("/" in option or "." in option):
        return TokenizerSpec.from_entry(option)
    return GROUPS[group].preset(option)


def expand_study(
    spec: StudySpec, overrides: Mapping[str, Any] | None = None, presets: Presets = load_preset
) -> Study:
    """Return the study with every run. `overrides` are named as on the command line."""
    overrides = flatten_settings(overrides or {})
    arms = {name: flatten_settings(settings) for name, settings in spec.arms.items()}
    axes = {axis: _list_levels(spec, axis, overrides) for axis in spec.axes}
    _check_hidden_overrides(arms, overrides, axes)
    tuned = [name for candidate in spec.candidates for name in candidate]
    presets, default = cache(presets), RunSpec()
    conditions = []
    for levels in itertools.product(*axes.values()):
        point = {
            axis: _format_level(axis, level, flatten_settings(spec.settings), overrides)
            for axis, level in zip(axes, levels, strict=True)
        }
        for arm, arm_settings in arms.items():
            layers = [flatten_settings(spec.settings), *levels, overrides, arm_settings]
            settings = {
                key: _resolve_size(spec, key, value) for layer in layers for key, value in layer.items()
            }
            if name := next(filter(settings.__contains__, tuned), None):
                raise UserError(
                    f"study.tune selects {name}, so it cannot also be set. Leave one of them out."
                )
            if settings.get("tokenizer") == "bytes":
                # With more types it would be raw BPE under another name.
                settings.pop("tokenizer.vocab_size", None)
            try:
                run = _build_run_spec(default, settings, presets)
                for candidate in spec.candidates:
                    apply_candidate(run, candidate)
            except UserError as error:
                raise UserError(f"Arm '{arm}' of study '{spec.name}': {error}") from None
            runs = tuple(build_replicate(run, seed, resample=spec.resample) for seed in spec.seeds)
            conditions.append(Condition(arm=arm, point=point, runs=runs))
    study = Study(
        name=spec.name,
        question=spec.question,
        conditions=tuple(conditions),
        analyses=spec.analyses,
        differences=tuple(dict.fromkeys([*spec.differences, *tuned])),
        candidates=tuple(spec.candidates),
    )
    for name, analysis in study.analyses.items():
        for group in study.group_conditions(analysis).values():
            _check_conditions(f"study.analyses.{name}", analysis, group, study.differences)
    return study


def _format_level(axis: str, level: Settings, settings: Settings, overrides: Settings) -> str:
    """Return the label of `level` with the overrides that change it, as in `converged with steps 200`."""
    changed = {key: value for key, value in overrides.items() if level.get(key, value) != value}
    if axis == "protocol":
        inherited = {key: value for key, value in settings.items() if key not in level} | overrides
        changed |= {key: value for key, value in inherited.items() if key == "protocol.steps"}
    notes = " and ".join(f"{key.rpartition('.')[2]} {value}" for key, value in changed.items() if key != axis)
    return format_value(axis, level[axis]) + (notes and f" with {notes}")


def _check_conditions(
    name: str, analysis: Analysis, conditions: list[Condition], declared: Collection[str]
) -> None:
    """Raise before training if `analysis` cannot be applied to `conditions`."""
    if analysis.kind in ("variance", "excess_risk", "disagreement"):
        varied = {
            condition.point[AXES[analysis.kind]] if analysis.kind in AXES else condition.arm
            for condition in conditions
        }
        if len(varied) < 2:
            raise UserError(f"{name} needs two or more values of {AXES.get(analysis.kind, 'study.arms')}.")
    if analysis.kind == "variance" and len(conditions[0].runs) < 2:
        raise UserError(f"{name} needs two or more seeds. List them in study.seeds.")
    if undeclared := find_undeclared(find_differences(item.runs[0] for item in conditions), declared):
        raise UserError(
            f"The arms of {name} differ in {', '.join(undeclared)}, so their runs cannot be paired. Let arms "
            "differ in the tokenizer alone and put the rest in study.grid, or list it in study.differences."
        )


def _list_levels(spec: StudySpec, axis: str, overrides: Settings) -> list[Settings]:
    """Return the settings of each value on `axis`."""
    levels = [
        flatten_settings(value) if isinstance(value, Mapping) else {axis: value} for value in spec.axes[axis]
    ]
    if any(axis not in level for level in levels):
        raise UserError(f"Each mapping in study.grid.{axis} must give a value for {axis}.")
    if axis in overrides:
        return [level for level in levels if level[axis] == overrides[axis]][:1] or [{axis: overrides[axis]}]
    values = [level[axis] for level in levels]
    if axis == FIT_BYTES:
        # `small` and `large` are the ends of the axis, so moving them drops the sizes beyond.
        low = spec.small_bytes if "small" in values else 0
        high = (spec.large_bytes or DEFAULT_FIT_BYTES) if "large" in values else float("inf")
        levels = [
            level | {axis: _resolve_size(spec, axis, value)}
            for level, value in zip(levels, values, strict=True)
            if not isinstance(value, int | float) or low < value < high
        ]
    if len({format_value(axis, level[axis]) for level in levels}) < len(levels):
        raise UserError(f"study.grid.{axis} lists a value twice. List each once.")
    return levels


def _check_hidden_overrides(
    arms: Mapping[str, Settings], overrides: Settings, axes: Mapping[str, list[Settings]]
) -> None:
    in_grid = {key for levels in axes.values() for level in levels for key in level}
    for arm, arm_settings in arms.items():
        if "tokenizer" in arm_settings and (key := next(filter(overrides.__contains__, _METHOD_KEYS), None)):
            raise UserError(
                f"{key} would turn the arm '{arm}' into another tokenizer under the same name. "
                "Change the study's arms instead."
            )
        for key, value in arm_settings.items():
            if key in in_grid:
                raise UserError(f"Both the grid and the arm '{arm}' set {key}. Set it in one of them.")
            if key in overrides:
                sizes = key == FIT_BYTES and value in ("small", "large")
                fix = "Use study.small_bytes and study.large_bytes" if sizes else "Change the study's arms"
                raise UserError(f"{key} defines the arm '{arm}', so it cannot be set for all. {fix} instead.")


def _resolve_size(spec: StudySpec, key: str, value: Any) -> Any:
    if key == FIT_BYTES and value in ("small", "large"):
        return spec.small_bytes if value == "small" else spec.large_bytes
    return value


def _build_run_spec(default: RunSpec, settings: Settings, presets: Presets) -> RunSpec:
    changes: dict[str, dict[str, Any]] = {group: {} for group in GROUPS}
    for key, value in settings.items():
        group, *path = key.split(".")
        if group not in GROUPS:
            raise UserError(f"{key} is not a setting of a run. {_suggest_setting(group)}")
        if path:
            node = changes[group]
            for part in path[:-1]:
                if not isinstance(node := node.setdefault(part, {}), dict):
                    raise UserError(f"{key} is not a setting. --help lists the settings.")
            node[path[-1]] = value

    def build_spec(group: str) -> Spec:
        option, group_changes = settings.get(group, getattr(default, group)), changes[group]
        if (group, option) == ("tokenizer", "custom") and "class_path" in group_changes:
            # The preset is not valid without a class.
            return TokenizerSpec.preset("custom", **group_changes)
        return (option if isinstance(option, Spec) else presets(group, str(option))).replace(**group_changes)

    return RunSpec.parse({group: build_spec(group) for group in GROUPS})


def _suggest_setting(name: str) -> str:
    if name == "seed":
        return "List seeds in study.seeds."
    candidates = [f"{group}.{name}" for group, kind in GROUPS.items() if name in kind.model_fields]
    return f"Write {' or '.join(candidates)}." if candidates else f"The groups are: {', '.join(GROUPS)}."


def format_value(axis: str, value: Any) -> str:
    if axis in GROUPS:
        return str(getattr(value, "name", value))
    if axis == FIT_BYTES and value is None:
        return "fit large"
    if axis == FIT_BYTES and isinstance(value, int | float):
        return f"fit {format_bytes(value)}"
    if axis == "tokenizer.vocab_size" and isinstance(value, int):
        return f"V {value:,}"
    return f"{axis.rpartition('.')[2]} {'unset' if value is None else value}"
