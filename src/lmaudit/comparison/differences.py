"""The settings, other than the tokenizer and the seed, in which the runs of a study's arms differ."""

from collections.abc import Collection, Iterable
from typing import Any

from lmaudit.specs import RunSpec
from lmaudit.specs.study import DECLARABLE_GROUPS


def list_training_settings(spec: RunSpec) -> dict[str, Any]:
    """Return the settings of the model, the optimizer and the protocol, without labels and derived values."""
    settings = {
        f"{group}.{name}": value
        for group in DECLARABLE_GROUPS
        for name, value in getattr(spec, group)
        if name not in ("name", "also_steps")
    }
    derived = {
        "model.mlp_width": spec.model.total_parameters,
        "protocol.context": spec.protocol.context_bytes,
    }
    return settings | {name: None for name, source in derived.items() if source}


def find_differences(specs: Iterable[RunSpec]) -> list[str]:
    first, *others = map(list_training_settings, specs)
    return [name for name, value in first.items() if any(other[name] != value for other in others)]


def find_undeclared(differences: Iterable[str], declared: Collection[str]) -> list[str]:
    """Return those of `differences` that `declared` names neither in full nor by their group."""
    return [name for name in differences if name not in declared and name.partition(".")[0] not in declared]


def differ_as_declared(specs: Iterable[RunSpec], declared: Collection[str]) -> bool:
    """True if `specs` differ in some training setting, and only in those that are `declared`."""
    differences = find_differences(specs) if declared else []
    return bool(differences) and not find_undeclared(differences, declared)
