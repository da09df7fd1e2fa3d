"""The model that a forecast is made for."""

from pydantic import Field

from lmaudit.specs.base import Positive, Spec

TOKENS_PER_PARAMETER = 20


class TargetSpec(Spec):
    parameters: Positive | None = Field(default=None, ge=1_000_000)
    """Without embeddings. Null takes the size of `target_model`."""
    tokens: Positive | None = Field(default=None, ge=1_000_000)
    """Of training. Null is 20 for each parameter."""
    width: Positive | None = None
    """Of the embeddings. Null infers it from `parameters`."""
    gpu_hour_price: float | None = Field(default=None, gt=0)
    """If set, savings are also given in money, in the same currency."""
