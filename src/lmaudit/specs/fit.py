"""The top-level settings of `fit`."""

from typing import Self

from pydantic import Field, model_validator

from lmaudit.specs.base import Positive, Spec, Whole

MAX_SHARDS = 10_000


class FitSpec(Spec):
    shard: Whole | None = None
    """The index of the shard of the fitting text to count, instead of fitting."""
    shard_count: Positive | None = Field(default=None, le=MAX_SHARDS)

    @model_validator(mode="after")
    def _check_shard(self) -> Self:
        if self.shard is not None and self.shard >= (self.shard_count or 0):
            raise ValueError(
                f"shard={self.shard} needs a shard_count above it, as in: -m 'shard=range(8)' shard_count=8"
            )
        return self
