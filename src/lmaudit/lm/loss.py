"""The output layer fused with its cross-entropy, computed in chunks of a few hundred tokens.

For `model=tiny` this layer is 80% of the FLOPs, and allocating a whole batch's logits would cost more in page
faults than in arithmetic. So one small buffer is reused: each chunk of logits is converted in place to
probabilities and then to their gradient, from which both input gradients are accumulated.
"""

from collections.abc import Callable, Iterator
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from lmaudit.lm.cost_model import LOSS_BUFFER_BYTES
from lmaudit.lm.kernels.softmax import compute_target_nats
from lmaudit.lm.kernels.sparse_gradients import SparseGradients
from lmaudit.lm.sparsification import Sparsification, sparsify
lazy from lmaudit.lm.kernels.cuda_softmax import compute_cross_entropy

# On a CPU the buffer should fit in the last-level cache, with room for the embedding if no product follows.
# A GPU is fastest with few, large kernels.
CPU_BUFFER_BYTES = 2**24
KERNEL_BUFFER_FRACTION = 1 / 4
GPU_BUFFER_BYTES = LOSS_BUFFER_BYTES
# In scoring, the hidden states and the converted table share that budget.
GPU_SCORING_FRACTION = 1 / 2
MIN_CHUNK_TOKENS = 128
ROW_ALIGNMENT = 64
# Temporary bytes for each logit in torch's built-in operations: `sparsify`, and the cross-entropy in fp32.
SPARSIFICATION_BYTES = 16
CROSS_ENTROPY_BYTES = 8

Gradients = tuple[Tensor, Tensor, Tensor]
"""The summed loss, and its gradients for the hidden states and for the embedding table."""


class OutputLayer:
    """Computes the loss, and keeps the CPU logit buffer between calls."""

    def __init__(self, use_triton: bool = True) -> None:
        """Without `use_triton`, CUDA runs torch's built-in operations, which need no C compiler."""
        self.use_triton = use_triton
        self._buffer = torch.empty(0)

    def compute_total_nats(
        self, hidden: Tensor, embedding: Tensor, targets: Tensor, sparsification: Sparsification | None = None
    ) -> Tensor:
        """Return the differentiable summed loss of `targets` (tokens) given `hidden` (tokens, width)."""
        use_sparse = sparsification and hidden.is_cpu and self._has_kernel(hidden)
        compute_gradients = self._compute_sparse_gradients if use_sparse else self._compute_dense_gradients
        total: Tensor = _FusedLoss.apply(hidden, embedding, targets, sparsification, compute_gradients)
        return total

    @torch.no_grad()
    def compute_token_nats(self, hidden: Tensor, embedding: Tensor, targets: Tensor) -> Tensor:
        """Return -ln p of each of `targets`, without gradients."""
        table, has_kernel, nats = _pad_embedding(embedding, hidden.dtype), self._has_kernel(hidden), []
        buffer_fraction = KERNEL_BUFFER_FRACTION if has_kernel else 1
        buffer_fraction = buffer_fraction if hidden.is_cpu else GPU_SCORING_FRACTION
        chunk_size = _choose_chunk_size(
            hidden, table, 0 if has_kernel else CROSS_ENTROPY_BYTES, buffer_fraction
        )
        for chunk, logits in self._iter_logit_chunks(hidden, table, len(embedding), chunk_size):
            if not has_kernel:
                wide_logits = logits.to(torch.promote_types(logits.dtype, torch.float32))
                nats.append(F.cross_entropy(wide_logits, targets[chunk], reduction="none"))
            elif logits.is_cuda:
                nats.append(compute_cross_entropy(logits, targets[chunk]))
            else:
                nats.append(compute_target_nats(logits, targets[chunk], len(embedding)))
        return torch.cat(nats)

    def _has_kernel(self, hidden: Tensor) -> bool:
        """True if a Numba or Triton kernel supports the device and dtype of `hidden`."""
        has_device = hidden.is_cpu or (hidden.is_cuda and self.use_triton)
        return has_device and hidden.dtype in (torch.float32, torch.bfloat16)

    def _iter_logit_chunks(
        self, hidden: Tensor, table: Tensor, vocab_size: int, chunk_size: int
    ) -> Iterator[tuple[slice, Tensor]]:
        """Yield (token slice, logits) from one reused buffer. Columns beyond `vocab_size` are -inf."""
        buffer, logit_count = self._buffer, chunk_size * len(table)
        if not hidden.is_cpu:
            # A GPU's allocator caches its blocks, and a CUDA graph must allocate those that it uses.
            buffer = hidden.new_empty(logit_count)
        elif buffer.numel() < logit_count or buffer.dtype != hidden.dtype:
            buffer = self._buffer = hidden.new_empty(logit_count)
        for start in range(0, len(hidden), chunk_size):
            rows = hidden[start : start + chunk_size]
            logits = buffer[: len(rows) * len(table)].view(len(rows), len(table))
            torch.mm(rows, table.T, out=logits)
            logits[:, vocab_size:] = -torch.inf
            yield slice(start, start + chunk_size), logits

    def _compute_dense_gradients(
        self, hidden: Tensor, embedding: Tensor, targets: Tensor, sparsification: Sparsification | None
    ) -> Gradients:
        table, use_triton = (
            _pad_embedding(embedding, hidden.dtype),
            hidden.is_cuda and self._has_kernel(hidden),
        )
        hidden_grad, table_grad = torch.empty_like(hidden), embedding.new_zeros(table.shape)
        nats = embedding.new_empty(len(hidden))
        chunk_size = _choose_chunk_size(
            hidden, table, SPARSIFICATION_BYTES if sparsification and not use_triton else 0
        )
        for chunk, logits in self._iter_logit_chunks(hidden, table, len(embedding), chunk_size):
            chunk_sparsification = sparsification and Sparsification(
                sparsification.kept_types, sparsification.keys[chunk]
            )
            if use_triton:
                nats[chunk] = compute_cross_entropy(logits, targets[chunk], True, chunk_sparsification)
                grad = logits
            else:
                nats[chunk], grad = _compute_logit_gradient(
                    logits, targets[chunk, None], chunk_sparsification
                )
            torch.mm(grad, table, out=hidden_grad[chunk])
            if grad.dtype == table_grad.dtype:
                table_grad.addmm_(grad.T, hidden[chunk])
            else:
                table_grad += grad.T @ hidden[chunk]
        return nats.sum(), hidden_grad, table_grad[: len(embedding)]

    def _compute_sparse_gradients(
        self, hidden: Tensor, embedding: Tensor, targets: Tensor, sparsification: Sparsification
    ) -> Gradients:
        """Return the result of `_compute_dense_gradients`, skipping the types that are dropped."""
        table = _pad_embedding(embedding, hidden.dtype)
        chunk_size = _choose_chunk_size(hidden, table, buffer_fraction=KERNEL_BUFFER_FRACTION)
        sparse = SparseGradients(hidden, embedding, targets, sparsification, chunk_size)
        for chunk, logits in self._iter_logit_chunks(hidden, table, len(embedding), chunk_size):
            sparse.add_chunk(chunk, logits)
        return sparse.nats.sum(), sparse.hidden_grad.to(hidden.dtype), sparse.table_grad


class _FusedLoss(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        hidden: Tensor,
        embedding: Tensor,
        targets: Tensor,
        sparsification: Sparsification | None,
        compute_gradients: Callable[..., Gradients],
    ) -> Tensor:
        nats, ctx.hidden_grad, ctx.table_grad = compute_gradients(hidden, embedding, targets, sparsification)
        return nats

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        # Scaled in place, since copying a large embedding gradient costs more than computing it.
        return (
            vars(ctx).pop("hidden_grad").mul_(grad),
            vars(ctx).pop("table_grad").mul_(grad),
            None,
            None,
            None,
        )


def _compute_logit_gradient(
    logits: Tensor, targets: Tensor, sparsification: Sparsification | None
) -> tuple[Tensor, Tensor]:
    """Return each token's loss, and softmax(`logits`) minus one-hot, for `targets` of shape (tokens, 1)."""
    grad = torch.softmax(logits, 1, out=logits if logits.is_cpu else None)
    target_probability = grad.gather(1, targets).to(torch.promote_types(grad.dtype, torch.float32))
    target_grad = target_probability - 1
    if grad.dtype == torch.bfloat16:
        # bf16 keeps few bits of p - 1 when p is near 1. The other types' sum, accumulated in fp32, keeps all.
        target_grad = -grad.scatter_(1, targets, 0).sum(1, keepdim=True)
    if sparsification:
        grad = sparsify(grad, sparsification.keys, sparsification.kept_types)
    # The clamp bounds the logged loss if the probability underflows. It affects no gradient or score.
    nats = -target_probability.clamp_min(torch.finfo(grad.dtype).tiny).log()
    return nats.flatten(), grad.scatter_(1, targets, target_grad)


def _choose_chunk_size(
    hidden: Tensor, table: Tensor, temporary_bytes: int = 0, buffer_fraction: float = 1
) -> int:
    """Return how many tokens fit in `buffer_fraction` of the buffer, with `temporary_bytes` per logit."""
    buffer_bytes = int(buffer_fraction * (CPU_BUFFER_BYTES if hidden.is_cpu else GPU_BUFFER_BYTES))
    token_bytes = len(table) * (hidden.element_size() + temporary_bytes)
    return min(len(hidden), max(MIN_CHUNK_TOKENS, buffer_bytes // token_bytes))


def _pad_embedding(embedding: Tensor, dtype: torch.dtype) -> Tensor:
    """Pad `embedding` to a multiple of `ROW_ALIGNMENT` rows: odd sizes multiply several times slower."""
    padding = -len(embedding) % ROW_ALIGNMENT
    return F.pad(embedding.to(dtype), (0, 0, 0, padding)) if padding else embedding.to(dtype)
