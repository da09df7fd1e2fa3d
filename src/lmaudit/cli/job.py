"""The input and the output of a command."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from hydra import compose
from omegaconf import DictConfig, OmegaConf
from rich.table import Table

from lmaudit.errors import UserError
from lmaudit.specs import CorpusSpec, ProtocolSpec, RunSpec, Spec
from lmaudit.store import Store


@dataclass(frozen=True)
class Result:
    data: dict[str, Any]
    """Printed under `json=true`: unrounded numbers and absolute paths."""
    view: Sequence[Table | str] = field(default_factory=list)
    """Printed for a person."""
    failure: str | None = None
    """Set when part of the work failed. The result is still printed, and the exit is non-zero."""


@dataclass(frozen=True)
class Job:
    """One composed configuration of a command."""

    command: str
    config: dict[str, Any]
    overrides: tuple[str, ...]

    @classmethod
    def from_config(cls, command: str, config: DictConfig, overrides: Sequence[str]) -> Job:
        values: Any = OmegaConf.to_container(config, resolve=True, throw_on_missing=True)
        if not isinstance(values["json"], int):
            raise UserError(f"json={values['json']} is not valid: it must be true or false.")
        if values["output_dir"] in (None, ""):
            raise UserError("output_dir is empty. Give a directory, or leave it out for outputs/.")
        if isinstance(values["output_dir"], list | dict):
            raise UserError("output_dir takes one path. Quote a name with brackets: 'output_dir=\"[a]\"'")
        return cls(command, values, tuple(overrides))

    def with_overrides(self, overrides: Sequence[str]) -> Job:
        """Return this job with `overrides` appended to its command line."""
        combined = [*self.overrides, *overrides]
        return Job.from_config(self.command, compose(self.command, combined), combined)

    @property
    def store(self) -> Store:
        return Store(str(self.config["output_dir"]))

    def parse_spec[S: Spec](self, spec_class: type[S]) -> S:
        """Return `spec_class` parsed from its group, or from the top-level settings if it has none."""
        if spec_class.group:
            return spec_class.parse(self.config[spec_class.group])
        return spec_class.parse(
            {name: self.config[name] for name in spec_class.model_fields if name in self.config}
        )

    @property
    def run_spec(self) -> RunSpec:
        return self.parse_spec(RunSpec)

    @property
    def corpus_spec(self) -> CorpusSpec:
        """The corpus as a run under this job's protocol would see it."""
        return self.parse_spec(CorpusSpec).with_train_bytes(self.parse_spec(ProtocolSpec).train_bytes)
