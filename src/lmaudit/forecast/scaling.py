"""The target model under the scaling law L = E + A / N^alpha + B / D^beta.

The constants are the refit of Chinchilla's law by Besiroglu et al. (2024, arXiv:2404.10102). Its loss is in
nats per token, which `_BPB_PER_NAT` converts. E is a property of the text, so a tokenizer can only change the
other two terms, the reducible loss.
"""

import math
from dataclasses import dataclass
from typing import Self

from lmaudit.specs import ModelSpec
from lmaudit.specs.target import TOKENS_PER_PARAMETER, TargetSpec

_A, _ALPHA, _B, _BETA = 482.01, 0.3478, 2085.43, 0.3658
_BPB_PER_NAT = 1 / (4.4 * math.log(2))
"""At 4.4 bytes per token, which is typical of English under a vocabulary of 32,000 types."""
WIDTH_PER_LAYER = 64
GPU_FLOPS = 400e12
"""The sustained rate of one GPU, for costs: an H100 at about 40% of its peak."""


@dataclass(frozen=True)
class Target:
    parameters: float
    """Without embeddings."""
    tokens: float
    width: int
    gpu_hour_price: float | None = None

    @classmethod
    def from_spec(cls, spec: TargetSpec, default_model: ModelSpec) -> Self:
        """Fill what `spec` leaves unset: the size from `default_model`, and the rest from the size."""
        parameters = spec.parameters or default_model.body_parameters
        # N = 12 x layers x width^2.
        inferred_width = 64 * max(1, round((parameters * WIDTH_PER_LAYER / 12) ** (1 / 3) / 64))
        width = spec.width or (inferred_width if spec.parameters else default_model.width)
        return cls(parameters, spec.tokens or TOKENS_PER_PARAMETER * parameters, width, spec.gpu_hour_price)

    @property
    def reducible_bpb(self) -> float:
        return float(_BPB_PER_NAT * (_A / self.parameters**_ALPHA + _B / self.tokens**_BETA))

    @property
    def bpb_per_log_tokens(self) -> float:
        """-dL / d ln D: what the model gains from more training tokens."""
        return float(_BPB_PER_NAT * _BETA * _B / self.tokens**_BETA)

    def count_flops_per_token(self, vocab_size: float) -> float:
        """Return the training FLOPs of the body's matrices and the output layer."""
        return 6 * (self.parameters + vocab_size * self.width)

    def compute_embedding_fraction(self, vocab_size: float) -> float:
        """Return the fraction of the parameters, and of the FLOPs, that a tied embedding table takes."""
        return vocab_size * self.width / (self.parameters + vocab_size * self.width)

    def compute_saved_fraction(self, gain_bpb: float) -> float:
        """Return the fraction of training compute that `gain_bpb` replaces at the same loss.

        With compute split optimally, the reducible loss falls as C^(-alpha beta / (alpha + beta)).
        """
        exponent = _ALPHA * _BETA / (_ALPHA + _BETA)
        return float(1 - max(1 + gain_bpb / self.reducible_bpb, 0.1) ** (-1 / exponent))

    def compute_training_cost(self, vocab_size: float) -> float | None:
        """Return the price of the whole training run, or None without `gpu_hour_price`."""
        gpu_hours = self.count_flops_per_token(vocab_size) * self.tokens / GPU_FLOPS / 3_600
        return self.gpu_hour_price and gpu_hours * self.gpu_hour_price
