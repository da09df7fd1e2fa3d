"""Where the text comes from, and how it is split into roles."""

import codecs
import math
import os
from operator import not_
from typing import Annotated, Any, Literal, Self, get_args

from pydantic import Field, field_validator, model_validator

from lmaudit.specs.base import Location, Positive, Spec, Whole

Role = Literal["tok_fit", "tok_val", "lm_train", "lm_val", "test"]
ROLES: tuple[Role, ...] = get_args(Role)
Format = Literal["text", "jsonl", "json", "csv", "parquet", "arrow", "warc"]
RoleFraction = Annotated[float, Field(ge=0, le=1)]
DomainWeights = dict[str, Annotated[float, Field(ge=0)]]
SEPARATOR_NAMES = {
    "endoftext": "<|endoftext|>",
    "end_of_text": "<|end_of_text|>",
    "eos": "<eos>",
    "/s": "</s>",
}
"""Values of `separator` that need no quoting on the command line, and the markers that they name."""


class Shares(Spec):
    """The fraction of the documents that goes to each role."""

    tok_fit: RoleFraction = 0.35
    tok_val: RoleFraction = 0.03
    lm_train: RoleFraction = 0.54
    lm_val: RoleFraction = 0.04
    test: RoleFraction = 0.04

    @model_validator(mode="after")
    def _check_sum(self) -> Self:
        total = sum(fraction for _, fraction in self)
        if not math.isclose(total, 1, abs_tol=1e-6):
            overrides = " ".join(f"corpus.shares.{role}={fraction:g}" for role, fraction in self)
            raise ValueError(f"The shares add up to {total:.7g}. Change them to add up to 1: {overrides}")
        return self


class Caps(Spec):
    """Bytes kept of each role, through the document that reaches the cap. Null keeps all."""

    tok_fit: Positive | None = 50_000_000
    tok_val: Positive | None = 1_000_000
    lm_train: Positive | None = None
    """Null takes the protocol's `train_bytes`."""
    lm_val: Positive | None = 500_000
    test: Positive | None = 1_000_000


class ReadingSpec(Spec):
    """How files or rows become documents."""

    group = "corpus"

    format: Format | None = None
    """Null selects by each file's suffix, and reads an unknown suffix as text."""
    encoding: str = "utf-8"
    document: Literal["file", "line", "paragraph", "wikitext"] = "file"
    """`file` is a whole text file, or one whole record of any other format."""
    text_field: str = "text"
    group_field: str | None = None
    """Records with the same value in this field get the same role."""
    quoting: bool = True
    """False reads `"` as an ordinary character in CSV and TSV."""
    # Settings with `exclude_if` are left out of dumps while unset, which keeps the keys of stored results.
    domain_by: str | None = Field(None, exclude_if=not_)
    """`directory`, `file`, or the field that names each record's domain."""
    separator: str | None = Field(None, exclude_if=not_, pattern=r"^[^\r\n]+$")
    """A marker between documents, which is not counted as text. `endoftext` names `<|endoftext|>`."""
    skip_bad_rows: bool = Field(False, exclude_if=not_)
    """True skips and counts invalid rows of record files, which are otherwise an error."""

    @property
    def domain_field(self) -> str | None:
        return None if self.domain_by in ("directory", "file") else self.domain_by

    def get_field_names(self) -> dict[str, str]:
        """Return the fields to read, by the setting that names each."""
        names = {"group_field": self.group_field, "domain_by": self.domain_field}
        return {"text_field": self.text_field} | {setting: name for setting, name in names.items() if name}

    @field_validator("separator")
    @classmethod
    def _resolve_separator(cls, separator: str | None) -> str | None:
        return separator and SEPARATOR_NAMES.get(separator, separator)

    @field_validator("encoding")
    @classmethod
    def _normalize_encoding(cls, name: str) -> str:
        try:
            "a".encode(name)
        except LookupError:
            raise ValueError("it must be a text encoding, such as utf-8, utf-16, cp1252 or gb18030") from None
        return codecs.lookup(name).name


class SourceSpec(ReadingSpec):
    """One source of a mixture. Reading settings that it leaves at their defaults come from the corpus."""

    kind: Literal["sotu", "files", "hub"] = "files"
    path: Location | tuple[Location, ...] | None = None
    subset: str | None = None
    split: str = "train"
    revision: str | None = None


class CorpusSpec(ReadingSpec):
    name: str = "custom"
    """A label; never part of a key."""
    kind: Literal["sotu", "files", "presplit", "hub", "mixture"] = "files"
    path: Location | tuple[Location, ...] | None = None
    """A file, directory or glob, or a list of them; the directory of `presplit`; the data set id of `hub`."""
    subset: str | None = None
    """The configuration of a Hub data set."""
    split: str = "train"
    """The split of a Hub data set."""
    revision: str | None = None
    """A branch, tag or commit of a Hub data set. Null is the newest when `output_dir` first reads it."""
    stream_seed: Whole | None = Field(0, exclude_if=lambda seed: seed is None)
    """Seeds the order in which Hub data sets are read. Null reads them in file order."""
    shares: Shares = Shares()
    bytes: Caps = Caps()
    exclude_lossy: tuple[Location, ...] = ()
    """Tokenizers (presets, files or Hub ids) whose lossy documents are removed from every role."""
    keep_near_duplicates: bool = Field(False, exclude_if=not_)
    """True leaves near-duplicates of held-out text in `tok_fit` and `lm_train`."""
    score_tok_val: bool = Field(False, exclude_if=not_)
    """True gives `lm_val` the documents of `tok_val`, so that runs can select without scoring its own."""
    sources: dict[str, SourceSpec] | None = Field(None, exclude_if=not_)
    """The sources of `kind=mixture`. Each name is a domain, unless the source has a `domain_by`."""
    weights: DomainWeights | None = Field(None, exclude_if=not_)
    """Each domain's fraction of the bytes for training and scoring. An unlisted domain is left out."""
    fit_weights: DomainWeights | None = Field(None, exclude_if=not_)
    """The same for `tok_fit` and its samples. Null takes `weights`."""

    def __hash__(self) -> int:
        return hash(self.model_dump_json())

    @field_validator("sources", "weights", "fit_weights")
    @classmethod
    def _sort_by_name(cls, values: dict[str, Any] | None) -> dict[str, Any] | None:
        return dict(sorted(values.items())) if values else None

    @model_validator(mode="after")
    def _check_mixture(self) -> Self:
        if (self.kind == "mixture") != bool(self.sources) or (self.sources and self.path is not None):
            raise ValueError(
                "corpus=mixture needs corpus.sources and no corpus.path; other kinds take no sources."
            )
        for setting, weights in (("weights", self.weights), ("fit_weights", self.fit_weights)):
            if weights and not self.has_domains:
                raise ValueError(
                    f"corpus.{setting} needs domains. Set corpus.domain_by to directory, file or a field."
                )
            if weights and not sum(weights.values()):
                raise ValueError(f"corpus.{setting} needs at least one weight above 0.")
        return self

    @field_validator("exclude_lossy", mode="before")
    @classmethod
    def _wrap_in_list(cls, entries: Any) -> Any:
        return [entries] if isinstance(entries, str | os.PathLike) else entries

    @model_validator(mode="before")
    @classmethod
    def _remove_presplit_caps(cls, values: Any) -> Any:
        if isinstance(values, dict) and values.get("kind") == "presplit":
            caps = values.get("bytes", {})
            if isinstance(caps, dict):
                return values | {"bytes": dict.fromkeys(ROLES) | caps}
        return values

    @model_validator(mode="before")
    @classmethod
    def _resolve_stream_seed(cls, values: Any) -> Any:
        """Set `stream_seed` to None without a stream, and in a dump that omits it, such as one of 0.2.0."""
        if not isinstance(values, dict):
            return values
        sources = values["sources"].values() if isinstance(values.get("sources"), dict) else ()
        kinds = [
            item.get("kind") if isinstance(item, dict) else getattr(item, "kind", None)
            for item in (values, *sources)
        ]
        dumped_fields = {name for name, field in cls.model_fields.items() if not field.exclude_if}
        is_omitted = values.keys() >= dumped_fields and "stream_seed" not in values
        return values | {"stream_seed": None} if is_omitted or "hub" not in kinds else values

    @model_validator(mode="after")
    def _reject_ignored_settings(self) -> Self:
        if self.kind == "sotu" and self.path is not None:
            raise ValueError("corpus.path is set, but the corpus is the built-in sotu. Add corpus=files.")
        if self.kind != "hub" and (self.subset, self.split, self.revision) != (None, "train", None):
            raise ValueError("corpus.subset, corpus.split and corpus.revision are for corpus=hub only.")
        if self.kind == "presplit" and (self.shares != Shares() or self.group_field):
            raise ValueError(
                "Under corpus=presplit your files decide the roles. "
                "Leave out corpus.shares and corpus.group_field, or use corpus=files."
            )
        if self.kind in ("presplit", "hub") and isinstance(self.path, tuple):
            raise ValueError(f"corpus={self.kind} takes one corpus.path, not a list.")
        return self

    @property
    def reading(self) -> ReadingSpec:
        return ReadingSpec.parse({name: getattr(self, name) for name in ReadingSpec.model_fields})

    @property
    def has_domains(self) -> bool:
        return bool(self.domain_by or self.sources)

    @property
    def is_streamed(self) -> bool:
        return "hub" in (self.kind, *(source.kind for source in (self.sources or {}).values()))

    def replace(self, **changes: Any) -> Self:
        """As `Spec.replace`. A corpus that becomes a stream gets the default `stream_seed`."""
        return super().replace(**{"stream_seed": self.stream_seed if self.is_streamed else 0} | changes)

    def get_source_spec(self, name: str) -> CorpusSpec:
        """Return the source `name` of a mixture as a corpus with the mixture's shares."""
        source = (self.sources or {})[name].model_dump(exclude_defaults=True)
        return CorpusSpec.parse(
            self.reading.model_dump() | source | {"shares": self.shares, "stream_seed": self.stream_seed}
        )

    def with_fit_weights(self, fit_weights: DomainWeights | None) -> Self:
        """Return a copy with `fit_weights` replaced, not merged. Only its `tok_fit` differs."""
        return self.parse(self.model_dump() | {"fit_weights": fit_weights})

    def with_train_bytes(self, train_bytes: int) -> Self:
        """Return a copy with `lm_train` capped at `train_bytes`, unless it has a cap or is presplit."""
        if self.kind == "presplit" or self.bytes.lm_train is not None:
            return self
        return self.replace(bytes={"lm_train": train_bytes})
