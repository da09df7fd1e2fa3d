"""The settings of `check`."""

from typing import Annotated, Literal, get_args

from pydantic import BeforeValidator, Field

from lmaudit.specs.base import Location, Positive, Spec
from lmaudit.specs.corpus import ReadingSpec
from lmaudit.specs.target import TOKENS_PER_PARAMETER, TargetSpec

FindingName = Literal[
    "unreachable",
    "unseen",
    "missing_bytes",
    "round_trip",
    "special_in_text",
    "long",
    "private_data",
    "single_document",
    "irregular_digits",
    "split_indentation",
    "expensive_domains",
    "partial_characters",
    "invalid_utf8_bytes",
]
INFORMATIONAL: tuple[FindingName, ...] = ("partial_characters", "invalid_utf8_bytes")
"""Every sound byte-level tokenizer has these, so `fail_on=all` leaves them out."""
DEFAULT_TARGET_TOKENS = 10_000_000_000


class CheckSpec(Spec):
    fail_on: Annotated[
        tuple[Literal[FindingName, "all"], ...], BeforeValidator(lambda v: [v] if isinstance(v, str) else v)
    ] = ()
    """The findings that fail the command if their count is above 0."""
    target: TargetSpec = TargetSpec()
    """The run to which counts are projected. Only its `tokens`, or else its `parameters`, are read."""
    sample_bytes: Positive = 20_000_000
    """The most that is read of each role."""
    rare_below: Positive = 10
    """A type with fewer occurrences in the text that was read is `unseen`."""
    long_characters: Positive = 25
    """A type with at least this many characters is `long`."""
    max_cost_ratio: float = Field(default=2.0, ge=1)
    """A domain that costs more than this multiple of the cheapest is among `expensive_domains`."""
    suite: Location | None = None
    """A directory with a file for each domain. Null takes the corpus's domains, or else built-in ones."""
    reading: ReadingSpec = ReadingSpec()
    """How the suite's files are read."""

    @property
    def target_tokens(self) -> int:
        from_parameters = TOKENS_PER_PARAMETER * (self.target.parameters or 0)
        return self.target.tokens or from_parameters or DEFAULT_TARGET_TOKENS

    @property
    def failing_names(self) -> list[str]:
        return [
            name
            for name in get_args(FindingName)
            if name in self.fail_on or ("all" in self.fail_on and name not in INFORMATIONAL)
        ]
