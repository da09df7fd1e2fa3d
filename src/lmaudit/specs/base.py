"""The base class of all specs: presets, validated copies and error messages."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any, ClassVar, Self

from omegaconf import OmegaConf
from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, ValidationError

from lmaudit.errors import UserError

# A wheel carries conf/ inside the package; a checkout has it beside src/.
_PACKAGE = Path(__file__).resolve().parents[1]
CONF_DIR = _PACKAGE / "conf" if (_PACKAGE / "conf").is_dir() else _PACKAGE.parents[1] / "conf"


def _refuse_bool(value: Any) -> Any:
    if isinstance(value, bool):
        raise ValueError("must be a number")
    return value


Whole = Annotated[int, Field(ge=0, lt=2**63), BeforeValidator(_refuse_bool)]
Positive = Annotated[int, Field(gt=0, lt=2**63), BeforeValidator(_refuse_bool)]
Location = Annotated[str, BeforeValidator(lambda v: os.fspath(v) if isinstance(v, os.PathLike) else v)]


class Spec(BaseModel):
    """Validated, immutable settings. `6e6` and `6_000_000` parse to one integer, so they give one key."""

    model_config = ConfigDict(
        frozen=True, extra="forbid", coerce_numbers_to_str=True, allow_inf_nan=False, defer_build=True
    )

    group: ClassVar[str] = ""
    """The config group, which is also the directory of presets in `conf/`."""

    @classmethod
    def parse(cls, values: Mapping[str, Any]) -> Self:
        """Return the spec of `values`. Raise UserError that names each invalid setting as an override."""
        try:
            return cls.model_validate(values)
        except ValidationError as error:
            raise UserError(
                "\n".join(_format_problem(cls.group, problem) for problem in error.errors())
            ) from None

    @classmethod
    def defaults(cls) -> dict[str, Any]:
        """Return the default of every field as JSON values, even if a nested spec's dump omits it."""
        values = cls.model_construct().model_dump(mode="json")
        for name, field in cls.model_fields.items():
            if isinstance(field.default, Spec) and name in values:
                values[name] = field.default.defaults() | values[name]
        return values | {name: field.default for name, field in cls.model_fields.items() if field.exclude_if}

    @classmethod
    def presets(cls) -> list[str]:
        return sorted(path.stem for path in (CONF_DIR / cls.group).glob("*.yaml"))

    @classmethod
    def preset(cls, option: str, /, **changes: Any) -> Self:
        """Return the spec that `GROUP=option` selects on the command line, with `changes` applied."""
        if option not in cls.presets():
            raise UserError(f"There is no {cls.group} '{option}'. Choose from: {', '.join(cls.presets())}.")
        values = OmegaConf.to_container(OmegaConf.load(CONF_DIR / cls.group / f"{option}.yaml"))
        assert isinstance(values, dict)
        return cls.parse(_merge_values(_merge_values(cls.defaults(), values), changes))

    def replace(self, **changes: Any) -> Self:
        """Return a validated copy with `changes`. A dict changes only the nested fields that it names."""
        return self.parse(_merge_values(self.model_dump(), changes))


def _merge_values(base: Mapping[str, Any], changes: Mapping[Any, Any]) -> dict[str, Any]:
    merged = dict(base)
    for key, value in changes.items():
        nested = isinstance(value, dict) and isinstance(merged.get(key), dict)
        merged[key] = _merge_values(merged[key], value) if nested else value
    return merged


def _format_problem(group: str, problem: Mapping[str, Any]) -> str:
    setting = ".".join(str(part) for part in (group, *problem["loc"]) if part != "")
    reason = problem["msg"].removeprefix("Value error, ").replace("Input should", "it must", 1)
    if problem["type"] == "int_parsing":
        reason = "it must be a whole number with no unit, such as 16384, or 6e6 for 6 MB"
    if problem["type"] == "extra_forbidden":
        return f"{setting} is not a setting. --help lists the settings."
    if isinstance(problem["input"], Mapping | BaseModel):
        return reason if problem["type"] == "value_error" else f"{setting}: {reason}"
    return f"{setting}={problem['input']} is not valid: {reason}"
