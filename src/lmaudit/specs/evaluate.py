"""The settings of `evaluate`: which models to score, and in which windows."""

from typing import Any, Self

from pydantic import field_validator, model_validator

from lmaudit.specs.base import Location, Positive, Spec


class EvaluateSpec(Spec):
    run: Location | None = None
    """The directory of a finished run."""
    pretrained_model: Location | None = None
    """A Hugging Face causal model: a directory, or a Hub id with an optional @revision."""
    eval_stride: Positive | None = None
    """Tokens between the starts of sliding windows, up to the context. Null is disjoint windows."""
    eval_context: Positive | None = None
    """The tokens that a model reads in one window. Null is each model's own context."""
    add_bos: bool | None = None
    """Start each document with the pretrained model's BOS token. Null does so if its tokenizer does."""
    token_bits: bool = False
    """Write a CSV file with the byte offsets and the bits of each token."""
    allow_classes: tuple[str, ...] = ()
    """The Python tokenizer classes that may be imported for `run`."""

    @field_validator("allow_classes", mode="before")
    @classmethod
    def _wrap_in_list(cls, value: Any) -> Any:
        return [value] if isinstance(value, str) else value

    @model_validator(mode="after")
    def _require_model(self) -> Self:
        if not self.run and not self.pretrained_model:
            raise ValueError("evaluate needs run=RUN_DIR, pretrained_model=ID, or both.")
        if self.add_bos is not None and not self.pretrained_model:
            raise ValueError("add_bos is for pretrained_model, since a run has no BOS token. Leave it out.")
        return self
