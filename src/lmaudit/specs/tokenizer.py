"""How a tokenizer is fitted, or where an existing one is found."""

import pkgutil
import re
from collections.abc import Callable, Collection
from dataclasses import dataclass
from functools import cache
from importlib import import_module
from operator import not_
from typing import Any, Literal, Self

from pydantic import ConfigDict, Field, TypeAdapter, ValidationInfo, field_validator, model_validator

from lmaudit.errors import UserError
from lmaudit.specs.base import Location, Positive, Spec, Whole

MAX_VOCAB_SIZE = 2_000_000
MAX_FIT_BYTES = 1_000_000_000
"""What a fit may hold in memory: its sample, or if it is streamed only the distinct pretokens."""
DEFAULT_FIT_BYTES = 6_000_000

KINDS_PACKAGE = "lmaudit.tokenization.kinds"
"""Its modules are plugins: they are found by name, and this layer knows them only as `KindSpec`."""


class KindSettings(Spec):
    """Base class for the settings that one kind alone has. Users write them as `tokenizer.NAME`."""

    group = "tokenizer"


@dataclass(frozen=True, kw_only=True)
class KindSpec:
    """What `TokenizerSpec` needs to know of a kind."""

    shared_settings: Collection[str] = ()
    """The optional fields of `TokenizerSpec` that the kind reads. If `source` is one, it is required."""
    settings: type[KindSettings] = KindSettings
    validate: Callable[["TokenizerSpec"], None] = lambda _: None  # noqa: UP037
    """Raises ValueError for an invalid combination of settings."""
    is_fitted: Callable[["TokenizerSpec"], bool] = lambda _: True  # noqa: UP037
    is_streamed: Callable[["TokenizerSpec"], bool] = lambda _: False  # noqa: UP037
    """Whether the fit needs only the counts of pretokens, so that its sample can have any size."""
    supports_mdl: bool = False
    fixed_vocab_size: int | None = None


def list_kinds() -> list[str]:
    return sorted(module.name for module in pkgutil.iter_modules(import_module(KINDS_PACKAGE).__path__))


@cache
def load_kind(name: str) -> KindSpec:
    if name not in list_kinds():
        raise ValueError(f"it must be one of {', '.join(list_kinds())}")
    kind = getattr(import_module(f"{KINDS_PACKAGE}.{name}"), "KIND", None)
    if not isinstance(kind, KindSpec) or not callable(getattr(kind, "fit", None)):
        raise ValueError(f"the module {KINDS_PACKAGE}.{name} must define KIND = Kind(fit=...)")
    return kind


@cache
def _build_size_adapter() -> TypeAdapter[int]:
    return TypeAdapter(Positive)


class TokenizerSpec(Spec):
    """The settings that kinds share. Any other is validated by the kind's own `KindSettings`."""

    model_config = ConfigDict(extra="allow")
    group = "tokenizer"

    name: str = "custom"
    """A label; never part of a key."""
    kind: str = "bpe"
    """The name of a module in `KINDS_PACKAGE`."""
    vocab_size: int = Field(default=16_384, ge=256, le=MAX_VOCAB_SIZE)
    fit_bytes: int | Literal["all"] | None = None
    """Size of the fitting sample. Null is 6 MB, or all of `tok_fit` if that is smaller.

    `all` is all text of the role `tok_fit`, beyond its cap `corpus.bytes.tok_fit` too.
    """
    sample: Whole = 0
    """The index of the draw from `tok_fit`; independent of the language model's seed."""
    stop: Literal["count_one", "mdl"] | None = None
    """`count_one` may end the merge list before `vocab_size`; `mdl` chooses the size instead."""
    pattern: str | None = None
    """The pretokenization: a name such as gpt2 or o200k, raw (whole documents), or a regular expression."""
    source: Location | None = None
    """For `pretrained` and `extend`: a file, a directory, or a Hub id with an optional @revision."""
    transition_size: int | None = Field(default=None, ge=256)
    """For `superbpe`: the vocabulary size after which `pattern` is lifted. Null is 90% of `vocab_size`."""
    weight: float | None = Field(default=None, ge=0, le=1)
    """For `shrinkage`: the weight of the scoring stream, in steps of 0.05. Null chooses it on `tok_val`."""
    dropout: float | None = Field(default=None, ge=0, lt=1, exclude_if=not_)
    """BPE-dropout in training: the probability of skipping a merge. The fit and the scoring ignore it."""
    sampling_alpha: float | None = Field(default=None, gt=0, exclude_if=not_)
    """Unigram sampling in training: the power to which each segmentation's probability is raised."""

    @field_validator("kind")
    @classmethod
    def _validate_kind(cls, kind: str) -> str:
        load_kind(kind)
        return kind

    @field_validator("fit_bytes", mode="wrap")
    @classmethod
    def _parse_fit_bytes(cls, fit_bytes: Any, _: Any) -> Any:
        """Validating against the union would give one error for each of its members."""
        return fit_bytes if fit_bytes in (None, "all") else _build_size_adapter().validate_python(fit_bytes)

    @field_validator("vocab_size")
    @classmethod
    def _fix_vocab_size(cls, vocab_size: int, info: ValidationInfo) -> int:
        return load_kind(info.data.get("kind", "bpe")).fixed_vocab_size or vocab_size

    @model_validator(mode="after")
    def _validate_settings(self) -> Self:
        kind = load_kind(self.kind)
        if self.source is not None and "source" not in kind.shared_settings:
            raise ValueError(
                f"tokenizer.source is set, but the tokenizer is {self.name}. Add tokenizer=pretrained."
            )
        # Sizes are exempt, so that one vocab_size can be given to a list that holds existing tokenizers.
        for setting in ("stop", "pattern", "transition_size", "weight"):
            if getattr(self, setting) is not None and setting not in kind.shared_settings:
                kinds = " or ".join(
                    name for name in list_kinds() if setting in load_kind(name).shared_settings
                )
                raise ValueError(
                    f"tokenizer.{setting} has no effect on a {self.kind} tokenizer. "
                    f"Leave it out, or choose a tokenizer of the kind {kinds}."
                )
        if self.stop == "mdl" and not kind.supports_mdl:
            raise ValueError(f"tokenizer.stop=mdl is for plain BPE, not {self.kind}. Leave it out.")
        if "source" in kind.shared_settings and not self.source:
            raise ValueError(
                f"tokenizer={self.kind} needs tokenizer.source: a file, a directory or a Hub id."
                + f" In a list of tokenizers, write {self.kind}:SOURCE." * kind.is_fitted(self)
            )
        if self.sampling and (self.kind == "custom" or len(self.sampling) > 1):
            raise ValueError(
                "Set tokenizer.dropout for a BPE or tokenizer.sampling_alpha for a unigram model, not both. "
                "A Python class defines sample_ids(text, rng) instead."
            )
        # `is_fitted` imports a custom tokenizer's class, which validating a stored spec must never do.
        is_large = (self.numeric_fit_bytes or 0) > MAX_FIT_BYTES and not self.is_streamed
        if is_large and (self.kind == "custom" or kind.is_fitted(self)):
            raise ValueError(
                f"tokenizer.fit_bytes={self.fit_bytes} is too large. {self.explain_size_limit()}"
            )
        try:
            self.parse_kind_settings()
        except UserError as error:
            raise ValueError(str(error)) from None
        kind.validate(self)
        return self

    def parse_kind_settings(self) -> KindSettings:
        """Return the settings that only this kind has, with their defaults filled in."""
        return load_kind(self.kind).settings.parse(self.model_extra or {})

    @property
    def is_fitted(self) -> bool:
        """Whether the tokenizer depends on the corpus. Existing tokenizers and plain bytes do not."""
        return load_kind(self.kind).is_fitted(self)

    @property
    def sampling(self) -> dict[str, float]:
        """The settings of stochastic segmentation that are on. They belong to a run, not to the fit."""
        return self.model_dump(include={"dropout", "sampling_alpha"})

    @property
    def has_configured_size(self) -> bool:
        """False if a file, MDL or a Python class determines the vocabulary size."""
        return self.kind not in ("pretrained", "custom") and self.stop != "mdl"

    @property
    def is_streamed(self) -> bool:
        return load_kind(self.kind).is_streamed(self)

    @property
    def numeric_fit_bytes(self) -> int | None:
        """`fit_bytes`, or None if only the corpus determines the size."""
        return self.fit_bytes if isinstance(self.fit_bytes, int) else None

    def explain_size_limit(self) -> str:
        return (
            f"The tokenizer {self.name} holds its sample in memory, and takes tokenizer.fit_bytes up to "
            f"{MAX_FIT_BYTES}. BPE with a pattern, such as tokenizer=gpt2, takes any size."
        )

    @property
    def is_external(self) -> bool:
        """True if any of the vocabulary was fitted elsewhere, and so possibly on held-out text."""
        return self.source is not None or self.kind == "custom"

    def labelled(self) -> Self:
        """Return a copy whose name shows its source, or a pattern that differs from its preset's."""
        if self.kind == "pretrained":
            return self.replace(name=self.source) if self.name == "pretrained" else self
        if self.kind == "custom" and self.name == "custom":
            return self.replace(name=re.split("[.:]", (self.model_extra or {})["class_path"])[-1])
        if self.is_external or self.name == "custom":
            return self
        pattern = self.pattern or "raw"
        if self.name in self.presets() and pattern != (self.preset(self.name).pattern or "raw"):
            return self.replace(name=f"{self.name} (pattern {pattern})")
        return self

    @classmethod
    def from_entry(cls, entry: str) -> Self:
        """Parse an item of `tokenizers=[...]`: a preset's name, or else a file, a directory or a Hub id.

        A source that defines no pattern takes one after two colons: `ranks.tiktoken::gpt2`. A preset
        that is fitted from a source takes it after one colon: `extend:org/name`. So does a class:
        `custom:module.Class`.
        """
        if entry in cls.presets():
            return cls.preset(entry)
        source, _, pattern = entry.partition("::")
        preset, _, base = source.partition(":")
        if base and preset == "custom":
            return cls.preset(preset, class_path=base).labelled()
        if base and preset in cls.presets():
            return cls.preset(preset, name=entry, source=base, pattern=pattern or None)
        return cls.preset("pretrained", name=entry, source=source, pattern=pattern or None)
