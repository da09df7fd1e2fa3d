"""Unbiased gradient sparsification for the output layer.

A token's gradient on its logits is p - onehot, and nearly all of p is nearly zero. Sparsification keeps type
v with probability min(1, k p_v), and gives it max(p_v, 1/k). The mean is still p, and at most k types remain
on average. The added variance, summed over types, is below 1/k for any vocabulary, while that of the one-hot
is near 1. The target's entry, the loss and all scores stay exact.

Type v is kept if (key + v x the golden ratio) mod 1 < k p_v, with a random key for each token. These
thresholds do not depend on p, so a rounding error in p changes only a proportional fraction of the choices.
"""

from dataclasses import dataclass

import torch
from torch import Tensor

# 1 minus the golden ratio's fractional part, in units of 2^-32.
GOLDEN_RATIO = 0x61C88647


@dataclass(frozen=True)
class Sparsification:
    kept_types: int
    """k, the bound on the expected number of nonzero entries per token."""
    keys: Tensor
    """A uniformly random int32 for each token."""


def sparsify(p: Tensor, keys: Tensor, kept_types: int) -> Tensor:
    """Return the probabilities `p` (tokens, types) after sparsification, with zeros for dropped types."""
    offsets = torch.arange(p.shape[1], device=p.device) * GOLDEN_RATIO
    thresholds = ((keys[:, None].long() + 2**31 + offsets) & (2**32 - 1)) * (2.0**-32 / kept_types)
    return torch.where(thresholds >= p, 0, p.clamp_min(1 / kept_types))
