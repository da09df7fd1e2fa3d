"""The settings of `compare`: the tokenizers, the budget and the number of replicates."""

from typing import Any, Literal, Self, get_args

from pydantic import Field, field_validator, model_validator

from lmaudit.specs.base import Location, Positive, Spec
from lmaudit.specs.corpus import DomainWeights
from lmaudit.specs.target import TargetSpec

Budget = Literal["bytes", "updates", "flops"]
Checkpoint = Literal["cross_fitted", "best"]
BUDGETS: tuple[Budget, ...] = get_args(Budget)
MIN_VERDICT_REPLICATES, MAX_REPLICATES = 3, 1_000


class CompareSpec(Spec):
    tokenizers: tuple[Location, ...] = ()
    """Presets, files or Hub ids."""
    vocab_sizes: tuple[Positive, ...] = ()
    """Each fitted entry is fitted at each of these. Empty takes `tokenizer.vocab_size`."""
    fit_weights: tuple[DomainWeights, ...] = ()
    """Each fitted entry is fitted under each of these values of `corpus.fit_weights`."""
    models: tuple[str, ...] = ()
    """Presets to repeat the comparison at. The verdict is that of the largest. Empty takes `model`."""
    replicates: Positive = Field(default=MIN_VERDICT_REPLICATES, le=MAX_REPLICATES)
    """Each has its own seed and its own fitting sample. One or two give gaps but no winner."""
    budget: Budget = "bytes"
    """What the runs hold equal, here and at the target. For the target, `updates` means tokens."""
    checkpoint: Checkpoint = "cross_fitted"
    """`best` selects each run's checkpoint on all of `lm_val`, as a study does."""
    target_model: str = "544M"
    """The preset at whose size the runs' FLOPs are counted, and the default size of `target`."""
    target: TargetSpec = TargetSpec()
    by: str | None = None
    """`file`, `folder` or a field of the records. Null is `folder` if there are several, and else `file`."""

    @field_validator("tokenizers", "vocab_sizes", "fit_weights", "models", mode="before")
    @classmethod
    def _wrap_in_list(cls, value: Any) -> Any:
        return [value] if isinstance(value, str | int | dict) else value

    @model_validator(mode="after")
    def _reject_duplicates(self) -> Self:
        for name in ("tokenizers", "vocab_sizes", "fit_weights", "models"):
            values = getattr(self, name)
            if len(set(map(str, values))) < len(values):
                raise ValueError(f"{name} lists {max(values, key=values.count)} twice. List each once.")
        return self
