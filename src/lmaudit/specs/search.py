"""The settings of `search`: its size, its constraints, and the comparison that confirms its result."""

from pydantic import Field

from lmaudit.specs.base import Positive, Spec
from lmaudit.specs.compare import MAX_REPLICATES, MIN_VERDICT_REPLICATES, Budget, CompareSpec
from lmaudit.specs.target import TargetSpec


class SearchSpec(Spec):
    candidates: Positive = Field(default=6, le=16)
    """The most designs that get language-model runs."""
    max_minutes: float | None = Field(default=None, gt=0)
    """Lowers `candidates` until the estimated training time, one run after another, is within it."""
    max_extra_tokens: float | None = Field(default=None, gt=-1)
    """How far tokens per byte may exceed the baseline's, as a fraction. It can be negative."""
    max_domain_loss: float | None = Field(default=None, ge=0)
    """The most BPB that any domain may lose against the baseline."""
    require_tiktoken: bool = False
    replicates: Positive = Field(default=MIN_VERDICT_REPLICATES, ge=MIN_VERDICT_REPLICATES, le=MAX_REPLICATES)
    """Of the confirmation."""
    confirmation_model: str | None = None
    """The preset that the confirmation trains. Null takes `model`."""
    budget: Budget = "bytes"
    """What the runs hold equal, here and at the target."""
    target: TargetSpec = TargetSpec()

    def allows_token_ratio(self, ratio: float) -> bool:
        return self.max_extra_tokens is None or ratio <= 1 + self.max_extra_tokens

    @property
    def comparison(self) -> CompareSpec:
        return CompareSpec(replicates=self.replicates, budget=self.budget, target=self.target)
