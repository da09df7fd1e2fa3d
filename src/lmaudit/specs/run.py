"""Specs of the language model and its training, and `RunSpec`, which combines all specs of a run."""

import math
from operator import not_
from typing import Annotated, Literal, Self

from pydantic import ConfigDict, Field, field_validator, model_validator

from lmaudit.errors import UserError
from lmaudit.specs.base import Positive, Spec, Whole
from lmaudit.specs.corpus import CorpusSpec
from lmaudit.specs.tokenizer import TokenizerSpec


class ModelSpec(Spec):
    group = "model"

    name: str = "custom"
    width: Positive = 128
    layers: Positive = 2
    mlp_width: Positive = 384
    heads: Positive = 4
    context: Positive = 128
    """Tokens that the model reads in one window."""
    batch_size: Positive = 32
    """Windows in one step, over all devices."""
    kept_types: Positive | None = None
    """Sparsify each token's logit gradient, without bias, to about this many types. Null keeps all."""
    tie_embeddings: bool = Field(True, exclude_if=bool)
    """False gives the output layer a table of its own."""
    total_parameters: Positive | None = Field(None, exclude_if=not_)
    """Replaces `mlp_width` by the value that gives this many parameters in all, for each vocabulary."""

    @model_validator(mode="after")
    def _validate_head_count(self) -> Self:
        if self.width % (2 * self.heads):
            raise ValueError(f"model.width={self.width} must be a multiple of 2 x model.heads={self.heads}.")
        return self

    @property
    def label(self) -> str:
        """The name, with each setting that differs from the preset of that name."""
        preset = self.preset(self.name) if self.name in self.presets() else self
        fields = (item for item in self if not (self.total_parameters and item[0] == "mlp_width"))
        changes = [f"{field}={value}" for field, value in fields if value != getattr(preset, field)]
        return f"{self.name} ({', '.join(changes)})" if changes else self.name

    @property
    def body_parameters(self) -> int:
        """All weights but the embedding tables: the same for every tokenizer, without `total_parameters`."""
        gain_count = 2 * self.width + 2 * self.width // self.heads
        return self.layers * (4 * self.width**2 + 3 * self.width * self.mlp_width + gain_count) + self.width

    def count_embedding_parameters(self, vocab_size: int) -> int:
        return vocab_size * self.width * (1 if self.tie_embeddings else 2)

    def fit_total_parameters(self, vocab_size: int) -> Self:
        """Return a copy whose `mlp_width` comes closest to `total_parameters`, if that is set."""
        if self.total_parameters is None:
            return self
        unit_parameters = 3 * self.layers * self.width
        fixed = (
            self.body_parameters
            - unit_parameters * self.mlp_width
            + self.count_embedding_parameters(vocab_size)
        )
        if (mlp_width := round((self.total_parameters - fixed) / unit_parameters)) < 1:
            raise UserError(
                f"model.total_parameters={self.total_parameters} is too few: with {vocab_size:,} types, the "
                f"embeddings and the attention alone have {fixed:,}. Raise it, or lower model.width."
            )
        return self.replace(mlp_width=mlp_width)

    def flops_per_token(self, vocab_size: int, context: int) -> int:
        """Return training FLOPs: 6 per weight in a matrix product, plus 12 x layers x width x context."""
        weight_count = (
            self.layers * (4 * self.width**2 + 3 * self.width * self.mlp_width) + vocab_size * self.width
        )
        return 6 * weight_count + 12 * self.layers * self.width * context


class ProtocolSpec(Spec):
    group = "protocol"

    name: str = "custom"
    steps: Positive = 1_000
    """The budget, in optimizer steps. Only under a decaying schedule does the trajectory depend on it."""
    also_steps: tuple[Positive, ...] = ()
    """Budgets up to `steps` to keep a result and its checkpoint for. They change no other result."""
    train_bytes: Positive = 6_000_000
    """The cap on `lm_train`, unless `corpus.bytes.lm_train` is set."""
    eval_every: Positive | None = None
    """Steps between evaluations. Null is every 100 up to 2,000, then every 500."""
    eval_bytes: Positive | None = None
    """Evaluate this many bytes of `lm_val` in training, and all of it for the best checkpoint only."""
    patience: Positive | None = None
    """Stop after this many evaluations in a row without a new best."""
    context: Positive | None = None
    """Null uses `model.context`."""
    context_bytes: Positive | None = None
    """Replaces `context` by as many tokens as hold this many bytes of `lm_train`, for each tokenizer."""
    batch_size: Positive | None = None
    """Null uses `model.batch_size`."""
    stride: float = Field(4.0, gt=0)
    """Bytes between the starts of training windows, for each token of context; or `context_bytes`."""

    def on_grid(self, step: int) -> bool:
        """True if `step` is on the evaluation schedule, which is the same for every budget."""
        return step % (self.eval_every or (100 if step <= 2_000 else 500)) == 0


class OptimizerSpec(Spec):
    group = "optimizer"

    name: str = "custom"
    kind: Literal["muon", "adamw"] = "muon"
    """The optimizer of the body's matrices. The embedding table and the gains always get AdamW."""
    lr: float = Field(0.015, gt=0)
    """For the body's matrices, at width 128."""
    embedding_lr: float = Field(0.015, gt=0)
    """For the embedding table and the gains, at width 128."""
    weight_decay: float = Field(0.1, ge=0)
    warmup_steps: Whole = 20
    average: float = Field(8.0, ge=1)
    """At step t, the current weights enter their running average with the factor `average` / t."""
    schedule: Literal["constant", "cosine", "wsd"] = Field(
        "constant", exclude_if=lambda value: value == "constant"
    )
    """The rate from the warm-up to `protocol.steps`. `wsd` is constant and then decays linearly."""
    decay_fraction: float = Field(0.2, gt=0, le=1, exclude_if=lambda value: value == 0.2)
    """For `wsd`: the fraction of the steps that the decay takes."""
    final_lr_fraction: float = Field(0.0, ge=0, le=1, exclude_if=not_)
    """The rate at the end of a decay, as a fraction of the peak."""

    @model_validator(mode="after")
    def _reject_ignored_settings(self) -> Self:
        if self.schedule != "wsd" and "decay_fraction" in self.model_dump():
            raise ValueError("optimizer.decay_fraction needs optimizer.schedule=wsd.")
        if self.final_lr_fraction and not self.decays:
            raise ValueError("optimizer.final_lr_fraction needs optimizer.schedule=cosine or wsd.")
        return self

    @property
    def decays(self) -> bool:
        return self.schedule != "constant"

    def compute_lr_factor(self, step: int, total_steps: int) -> float:
        """Return the fraction of the peak rate at `step`, from 1. A decay ends just after the last step."""
        warmup_factor = min(1.0, step / max(1, self.warmup_steps))
        decay_steps = (
            total_steps * self.decay_fraction if self.schedule == "wsd" else total_steps - self.warmup_steps
        )
        if not self.decays or decay_steps <= 0:
            return warmup_factor
        remaining = min(1.0, (total_steps - step + 1) / decay_steps)
        shape = remaining if self.schedule == "wsd" else (1 - math.cos(math.pi * remaining)) / 2
        return warmup_factor * (self.final_lr_fraction + (1 - self.final_lr_fraction) * shape)


class TrainerSpec(Spec):
    group = "trainer"

    name: str = "custom"
    accelerator: Literal["auto", "cpu", "gpu", "cuda", "mps"] = "auto"
    devices: Positive | Literal["auto"] | tuple[Whole, ...] = 1
    """Devices on each node: a count, a list of GPU indices, or `auto` for all. Several train with DDP."""
    num_nodes: Positive = 1
    precision: Literal["auto", "32-true", "bf16-mixed", "64-true"] = "auto"
    """`auto` is `bf16-mixed` on hardware with native bf16, and `32-true` elsewhere."""
    micro_batch_size: Positive | None = None
    """The most windows on a device at once. It changes memory use and not the global batch."""
    compile: bool | None = None
    """Use `torch.compile`. Null does so on CUDA only."""

    @field_validator("precision", mode="before")
    @classmethod
    def _expand_precision_alias(cls, value: object) -> object:
        return {"32": "32-true", "64": "64-true", "bf16": "bf16-mixed"}.get(str(value), value)

    @model_validator(mode="after")
    def _validate_devices(self) -> Self:
        if self.devices == ():
            raise ValueError("trainer.devices lists no device.")
        return self


class LoggerSpec(Spec):
    model_config = ConfigDict(serialize_by_alias=True)
    group = "logger"

    kind: Literal["wandb", "none"] = "wandb"
    project: str | None = None
    """Null uses WANDB_PROJECT, or else `lmaudit`."""
    entity: str | None = None
    mode: Literal["auto", "offline"] = "auto"
    """`auto` is online for a user who is logged in and can reach wandb, and offline otherwise."""
    run_group: str | None = Field(None, alias="group")
    """Set as `logger.group`. Null is the study's name, or outside a study the run's condition."""
    tags: tuple[Annotated[str, Field(min_length=1, max_length=64)], ...] = ()

    @field_validator("tags", mode="before")
    @classmethod
    def _wrap_tag(cls, tags: object) -> object:
        return [tags] if isinstance(tags, str | int) else tags


class RunSpec(Spec):
    """All settings that determine one LM-BPB."""

    corpus: CorpusSpec = Field(default_factory=lambda: CorpusSpec.preset("sotu"))
    tokenizer: TokenizerSpec = Field(default_factory=lambda: TokenizerSpec.preset("gpt2"))
    model: ModelSpec = Field(default_factory=lambda: ModelSpec.preset("tiny"))
    protocol: ProtocolSpec = Field(default_factory=lambda: ProtocolSpec.preset("paper"))
    optimizer: OptimizerSpec = Field(default_factory=lambda: OptimizerSpec.preset("muon"))
    trainer: TrainerSpec = Field(default_factory=lambda: TrainerSpec.preset("auto"))
    seed: Whole = 0

    @model_validator(mode="after")
    def _reject_derived_budgets(self) -> Self:
        if self.optimizer.decays and any(step < self.protocol.steps for step in self.protocol.also_steps):
            raise ValueError(
                f"Under optimizer.schedule={self.optimizer.schedule}, a shorter budget is another run, so "
                "neither protocol.also_steps nor compare can take it from a longer one. Use `lmaudit study`, "
                "with the budgets in study.grid.protocol.steps."
            )
        return self

    @property
    def capped_corpus(self) -> CorpusSpec:
        return self.corpus.with_train_bytes(self.protocol.train_bytes)

    @property
    def context(self) -> int:
        return self.protocol.context or self.model.context

    @property
    def batch_size(self) -> int:
        return self.protocol.batch_size or self.model.batch_size
