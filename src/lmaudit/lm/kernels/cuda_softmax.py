"""Cross-entropy on CUDA, as one Triton kernel with all arithmetic in fp32.

Each program takes one row of logits. The first pass keeps a running maximum and sum. In training, a second
pass overwrites the row with its gradient, so no other tensor of the size of the logits exists.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from lmaudit.lm.sparsification import GOLDEN_RATIO, Sparsification

MAX_BLOCK_SIZE = 8_192
LOGITS_PER_WARP = 512


def compute_cross_entropy(
    logits: Tensor,
    targets: Tensor,
    write_gradient: bool = False,
    sparsification: Sparsification | None = None,
) -> Tensor:
    """Return -ln p of each row's target. `write_gradient` replaces `logits` by softmax minus one-hot.

    `logits` is contiguous, with -inf in the columns that are not types.
    """
    token_count, row_size = logits.shape
    nats = logits.new_empty(token_count, dtype=torch.float32)
    block_size = min(MAX_BLOCK_SIZE, triton.next_power_of_2(row_size))
    _compute_row[(token_count,)](
        logits,
        targets.contiguous(),
        sparsification.keys if sparsification else None,
        nats,
        row_size,
        write_gradient,
        sparsification.kept_types if sparsification else 0,
        GOLDEN_RATIO,
        block_size,
        num_warps=max(1, block_size // LOGITS_PER_WARP),
    )
    return nats


@triton.jit
def _compute_row(
    logits: tl.tensor,
    targets: tl.tensor,
    keys: tl.tensor,
    nats: tl.tensor,
    row_size: tl.tensor,
    write_gradient: tl.constexpr,
    kept_types: tl.constexpr,
    key_increment: tl.constexpr,
    block_size: tl.constexpr,
) -> None:
    token = tl.program_id(0).to(tl.int64)
    row, target = logits + token * row_size, tl.load(targets + token).to(tl.int32)
    maximum, total = float("-inf"), 0.0
    for start in range(0, row_size, block_size):
        columns = start + tl.arange(0, block_size)
        block = tl.load(row + columns, columns < row_size, float("-inf")).to(tl.float32)
        new_maximum = tl.maximum(maximum, tl.max(block))
        total = total * tl.exp(maximum - new_maximum) + tl.sum(tl.exp(block - new_maximum))
        maximum = new_maximum
    log_total = tl.log(total)
    tl.store(nats + token, log_total + (maximum - tl.load(row + target).to(tl.float32)))
    if write_gradient:
        # Every thread must have read the target's logit before one of them overwrites it.
        tl.debug_barrier()
        # Last block first, since it is the most likely to be in the cache.
        for index in range(tl.cdiv(row_size, block_size), 0, -1):
            columns = (index - 1) * block_size + tl.arange(0, block_size)
            block = tl.load(row + columns, columns < row_size, float("-inf")).to(tl.float32)
            probabilities = tl.exp(block - maximum - log_total)
            gradient = probabilities
            if kept_types:
                signed = (tl.load(keys + token) + columns * key_increment).to(tl.float32)
                thresholds = (signed * 2.0**-32 + 0.5) / kept_types
                gradient = tl.where(thresholds >= gradient, 0.0, tl.maximum(gradient, 1.0 / kept_types))
            gradient = tl.where(columns == target, probabilities - 1, gradient)
            tl.store(row + columns, gradient.to(logits.dtype.element_ty), columns < row_size)
