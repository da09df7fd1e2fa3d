"""What to rank, on which text, and within which limits."""

from typing import Self

from pydantic import Field, InstanceOf, ValidationError, field_validator, model_validator

from lmaudit.specs.base import Location, Positive, Spec, Whole
from lmaudit.specs.corpus import ReadingSpec
from lmaudit.specs.tokenizer import TokenizerSpec


class CohortSpec(Spec):
    """The cohort that is fitted from the corpus when there are no submissions."""

    tokenizers: tuple[Location | InstanceOf[TokenizerSpec], ...] = Field(
        default=("gpt2", "gpt4", "attach", "raw"), min_length=1
    )
    """Presets, each fitted at every size; or existing tokenizers."""
    vocab_sizes: tuple[Positive, ...] = Field(default=(1024, 4096, 16_384), min_length=1)
    fit_bytes: Positive | None = None


class LeaderboardSpec(Spec):
    submissions: Location | None = None
    """A CSV file, or a directory with one subdirectory per author."""
    evidence: Location | None = None
    """A CSV file with a review of each author."""
    encoding: str = "utf-8"
    """The encoding of `submissions` and `evidence`."""
    suite: Location | None = None
    """A directory with one file per domain. Null is the built-in synthetic suite."""
    reading: ReadingSpec = ReadingSpec()
    """How the suite's files become documents."""
    cohort: CohortSpec = CohortSpec()
    resamples: Whole = Field(default=1000, le=100_000)
    """The number of bootstrap resamples for the rank intervals; 0 disables them."""
    seed: Whole = 0
    timeout_seconds: float | None = Field(default=None, ge=0.001, le=1e6)
    """CPU time for each tokenizer. Null is 30, and 10 more for each MB of the suite."""
    memory_bytes: Positive = 4_000_000_000
    """The memory limit for each tokenizer."""

    @field_validator("encoding")
    @classmethod
    def _validate_encoding(cls, name: str) -> str:
        try:
            return ReadingSpec(encoding=name).encoding
        except ValidationError as error:
            raise ValueError(error.errors()[0]["msg"].removeprefix("Value error, ")) from None

    @model_validator(mode="after")
    def _reject_ignored_settings(self) -> Self:
        if self.submissions is not None and self.cohort != CohortSpec():
            raise ValueError("cohort is what is ranked when there are no submissions. Leave one of them out.")
        if self.suite is None and self.reading != ReadingSpec():
            raise ValueError("reading says how to read your own suite. Add suite=DIR, or leave it out.")
        if "" in (self.submissions, self.evidence, self.suite):
            raise ValueError("submissions, evidence or suite is empty. Give a path, or leave it out.")
        if 0 < self.resamples < 100:
            raise ValueError("A 95% interval needs resamples=100 or more. resamples=0 leaves intervals out.")
        return self
