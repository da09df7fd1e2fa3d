"""The choices that the intrinsic metrics leave open."""

from typing import Annotated

from pydantic import BeforeValidator, Field

from lmaudit.specs.base import Location, Positive, Spec
from lmaudit.specs.corpus import ReadingSpec


class IntrinsicInputs(Spec):
    tokenizers: Annotated[tuple[str, ...], BeforeValidator(lambda v: [v] if isinstance(v, str) else v)] = ()
    """Presets, files or Hub ids. Empty measures `tokenizer`."""
    suite: Location | None = None
    """A directory with one file or subdirectory for each domain."""
    reading: ReadingSpec = ReadingSpec()
    """How the suite's files are read."""


class IntrinsicSpec(Spec):
    renyi_order: float = Field(default=2.5, ge=0)
    rare_below: Positive = 10
    """A type with fewer occurrences in `lm_train` counts as too rare to be learned."""
    parallel: bool | None = None
    """Whether the suite's files are translations of one text. Null decides by how they line up."""
    reference: str | None = None
    """The suite file that parity is relative to. Null is English, or else the first."""
    passage: str | None = Field(default=None, min_length=1, max_length=10_000)
    """The text whose segmentation is shown. Null is the start of `tok_val`."""
