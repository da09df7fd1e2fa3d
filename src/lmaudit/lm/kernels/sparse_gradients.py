"""Sparsified gradients on a CPU, which replace two of the output layer's three matrix products.

Each row of logits is processed while it is in the core's cache: it is exponentiated, and reduced to a short
list of kept types with their gradients. Each entry adds one embedding row to the token's gradient, and the
token's hidden state to the type's gradient. That costs O(V + k x width) per token instead of O(V x width).
"""

import numpy as np
import torch
from numba import prange
from numpy.typing import NDArray
from torch import Tensor

from lmaudit.lm.kernels.softmax import (
    Floats,
    Logits,
    compile_parallel,
    compile_vectorized,
    compute_exp_logits,
    get_shard,
    match_thread_count,
    view_as_numpy,
)
from lmaudit.lm.sparsification import GOLDEN_RATIO, Sparsification

Types = NDArray[np.int32]
Spans = NDArray[np.int64]
"""For each token, the start and end of its entries in `kept_ids` and `logit_grads`."""


class SparseGradients:
    """Accumulates the loss and gradients of one batch from its chunks of logits."""

    def __init__(
        self,
        hidden: Tensor,
        embedding: Tensor,
        targets: Tensor,
        sparsification: Sparsification,
        chunk_tokens: int,
    ) -> None:
        self.hidden, self.table = hidden.detach().float().contiguous(), embedding.detach()
        self.targets, self.sparsification = targets.contiguous(), sparsification
        self.nats = torch.empty(len(hidden))
        self.hidden_grad, self.table_grad = torch.zeros_like(self.hidden), torch.zeros_like(self.table)
        self._exp_logits = np.empty((match_thread_count(), len(embedding)), np.float32)
        # Sized for every type of every token. Little is written, so NumPy's huge pages would waste memory.
        capacity = chunk_tokens * (len(embedding) + 1)
        self._kept_ids, self._logit_grads = (
            torch.empty(capacity, dtype=torch.int32).numpy(),
            torch.empty(capacity).numpy(),
        )

    def add_chunk(self, chunk: slice, logits: Tensor) -> None:
        spans = np.empty((len(logits), 2), np.int64)
        _accumulate_hidden_gradients(
            view_as_numpy(logits),
            self.targets[chunk].numpy(),
            self.sparsification.keys[chunk].numpy(),
            self.sparsification.kept_types,
            self.table.numpy(),
            self._exp_logits,
            self._kept_ids,
            self._logit_grads,
            spans,
            self.nats[chunk].numpy(),
            self.hidden_grad[chunk].numpy(),
        )
        hidden = self.hidden[chunk].numpy()
        _accumulate_embedding_gradients(
            self._kept_ids, self._logit_grads, spans, hidden, self.table_grad.numpy(), len(self._exp_logits)
        )


@compile_parallel
def _accumulate_hidden_gradients(
    logits: Logits,
    targets: NDArray[np.int64],
    keys: NDArray[np.int32],
    kept_types: int,
    table: Floats,
    exp_logits: Floats,
    kept_ids: Types,
    logit_grads: Floats,
    spans: Spans,
    nats: Floats,
    hidden_grad: Floats,
) -> None:
    """Fill `nats` and `hidden_grad`, and list each token's entries in `kept_ids` and `logit_grads`."""
    for thread in prange(len(exp_logits)):
        row, tokens = exp_logits[thread], get_shard(len(logits), thread, len(exp_logits))
        end = tokens.start * (len(row) + 1)
        for token in tokens:
            total, nats[token] = compute_exp_logits(logits[token], targets[token], row)
            start = end
            end += _sparsify_row(
                row, total, targets[token], keys[token], kept_types, kept_ids[start:], logit_grads[start:]
            )
            spans[token, 0], spans[token, 1] = start, end
            for i in range(start, end):
                _add_scaled_row(hidden_grad, token, logit_grads[i], table, kept_ids[i])


@compile_parallel
def _accumulate_embedding_gradients(
    kept_ids: Types, logit_grads: Floats, spans: Spans, hidden: Floats, table_grad: Floats, thread_count: int
) -> None:
    """Add to `table_grad`. One thread handles each type, so `thread_count` does not affect rounding."""
    for thread in prange(thread_count):
        for token in range(len(spans)):
            for i in range(spans[token, 0], spans[token, 1]):
                if np.uint32(kept_ids[i]) % np.uint32(thread_count) == thread:
                    _add_scaled_row(table_grad, kept_ids[i], logit_grads[i], hidden, token)


@compile_vectorized
def _sparsify_row(
    exp_logits: Floats,
    total: np.float32,
    target: int,
    key: np.int32,
    kept_types: int,
    kept_ids: Types,
    logit_grads: Floats,
) -> int:
    """Write the kept types to `kept_ids` and their gradients to `logit_grads`. Return their count."""
    half = np.float32(0.5 * total / kept_types)
    unit = half * np.float32(2.0**-31)
    words = np.zeros((len(exp_logits) + 7) // 8, np.uint64)
    flags = words.view(np.uint8)
    for type_id in range(len(exp_logits)):
        flags[type_id] = (
            np.float32(np.int32(key + type_id * GOLDEN_RATIO)) * unit + half < exp_logits[type_id]
        )
    flags[target] = 1
    count = 0
    for word in range(len(words)):
        if words[word]:
            for type_id in range(8 * word, 8 * word + 8):
                kept_ids[count] = type_id
                count += flags[type_id]
    for i in range(count):
        p = exp_logits[kept_ids[i]] / total
        logit_grads[i] = p - 1 if kept_ids[i] == target else max(p, 1 / kept_types)
    return count


@compile_vectorized
def _add_scaled_row(
    totals: Floats, total_index: int, scale: np.float32, rows: Floats, row_index: int
) -> None:
    for column in range(totals.shape[1]):
        totals[total_index, column] += scale * rows[row_index, column]
