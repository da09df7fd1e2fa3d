"""One decoder for every size: pre-RMSNorm, RoPE, QK-norm, SwiGLU, no biases.

It computes what Hugging Face's Qwen3 does, so a checkpoint exports with no custom code.
"""

from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from lmaudit.specs import ModelSpec

NORM_EPS = 1e-6
ROPE_BASE = 10_000.0
EMBEDDING_STD = 0.02
# Up to this context, a CPU does plain products faster than its fused attention kernel.
PLAIN_ATTENTION_CONTEXT = 256


class _Normalize(torch.autograd.Function):
    """x / rms(x). torch composes this from small operations on the CPU, with twice the memory traffic."""

    @staticmethod
    def forward(ctx: Any, x: Tensor) -> Tensor:
        exact = torch.promote_types(x.dtype, torch.float32)
        norm = torch.linalg.vector_norm(x, dim=-1, keepdim=True, dtype=exact)
        scale = (norm.square() / x.shape[-1] + NORM_EPS).rsqrt().to(x.dtype)
        y: Tensor = x * scale
        ctx.save_for_backward(y, scale)
        return y

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Tensor:
        y, scale = ctx.saved_tensors
        return torch.addcmul(grad, y, (grad * y).mean(-1, keepdim=True), value=-1).mul_(scale)


def normalize(x: Tensor) -> Tensor:
    if x.is_cpu and not torch.compiler.is_compiling():
        normalized: Tensor = _Normalize.apply(x)
        return normalized
    return F.rms_norm(x, x.shape[-1:], eps=NORM_EPS)


def attend(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    """Causal attention over (windows, heads, positions, head width)."""
    length = q.shape[-2]
    if not q.is_cpu or length > PLAIN_ATTENTION_CONTEXT:
        return F.scaled_dot_product_attention(q, k, v, is_causal=True)
    future = q.new_full((length, length), -torch.inf).triu_(1)
    scores = torch.baddbmm(future, q.flatten(0, 1), k.flatten(0, 1).mT, alpha=q.shape[-1] ** -0.5)
    return torch.bmm(scores.softmax(-1), v.flatten(0, 1)).view(q.shape)


class Block(nn.Module):
    """Gains are folded into the matrix or the rotation that follows them, which are smaller than a batch."""

    def __init__(self, spec: ModelSpec) -> None:
        super().__init__()
        width, self.heads = spec.width, spec.heads
        self.query, self.key, self.value, self.output = (_create_matrix(width, width) for _ in range(4))
        self.gate, self.up = (_create_matrix(spec.mlp_width, width) for _ in range(2))
        self.down = _create_matrix(width, spec.mlp_width)
        self.attention_gain, self.mlp_gain = (nn.Parameter(torch.ones(width)) for _ in range(2))
        self.query_gain, self.key_gain = (nn.Parameter(torch.ones(width // self.heads)) for _ in range(2))

    def forward(self, x: Tensor, cos: Tensor, sin: Tensor, dtype: torch.dtype) -> Tensor:
        h = normalize(x).to(dtype)
        q, k, v = (
            F.linear(h, (weight * self.attention_gain).to(dtype)).unflatten(-1, (self.heads, -1))
            for weight in (self.query, self.key, self.value)
        )
        q = _rotate(normalize(q), self.query_gain, cos, sin)
        k = _rotate(normalize(k), self.key_gain, cos, sin)
        mixed = attend(q.transpose(1, 2), k.transpose(1, 2), v.transpose(1, 2))
        x = x + F.linear(mixed.transpose(1, 2).flatten(2), self.output.to(dtype))
        h = normalize(x).to(dtype)
        gate, up = (F.linear(h, (weight * self.mlp_gain).to(dtype)) for weight in (self.gate, self.up))
        return x + F.linear(F.silu(gate) * up, self.down.to(dtype))


class Decoder(nn.Module):
    """Token ids to final hidden states. `lm.loss` applies the output layer, `output_table`."""

    cos: Tensor
    sin: Tensor

    def __init__(self, spec: ModelSpec, vocab_size: int, context: int) -> None:
        super().__init__()
        self.embedding = _create_matrix(vocab_size, spec.width)
        self.unembedding = None if spec.tie_embeddings else _create_matrix(vocab_size, spec.width)
        self.blocks = nn.ModuleList(Block(spec) for _ in range(spec.layers))
        self.final_gain = nn.Parameter(torch.ones(spec.width))
        head_width = spec.width // spec.heads
        angles = np.outer(np.arange(context), ROPE_BASE ** (-np.arange(0, head_width, 2) / head_width))
        for name, halves in {"cos": [np.cos(angles)] * 2, "sin": [-np.sin(angles), np.sin(angles)]}.items():
            table = torch.tensor(np.hstack(halves), dtype=torch.float32)
            self.register_buffer(name, table[:, None].repeat(1, spec.heads, 1), persistent=False)

    @property
    def output_table(self) -> Tensor:
        return self.embedding if self.unembedding is None else self.unembedding

    def forward(self, ids: Tensor, dtype: torch.dtype) -> Tensor:
        """Matrix products run in `dtype`; the residual stream keeps the weights' own precision."""
        x = F.embedding(ids, self.embedding)
        cos, sin = self.cos[: ids.shape[1]], self.sin[: ids.shape[1]]
        for block in self.blocks:
            x = block(x, cos, sin, dtype)
        return (normalize(x) * self.final_gain).to(dtype)

    @torch.no_grad()
    def initialize(self, seed: int) -> None:
        """The body has a random stream of its own, so it starts the same for every vocabulary."""
        body, table = np.random.default_rng(seed).spawn(2)
        self.embedding.copy_(_draw_normal(table, self.embedding, EMBEDDING_STD))
        if self.unembedding is not None:
            self.unembedding.copy_(_draw_normal(table, self.unembedding, EMBEDDING_STD))
        # `output` and `down` stay at zero: each block starts as the identity.
        for name, weight in self.blocks.named_parameters():
            if name.endswith(("query", "key", "value", "gate", "up")):
                weight.copy_(_draw_normal(body, weight, weight.shape[1] ** -0.5))


def _rotate(x: Tensor, gain: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    """RoPE of x * gain, pairing each coordinate with the one half a head away."""
    half = x.shape[-1] // 2
    return torch.addcmul(x * (cos * gain).to(x.dtype), x.roll(half, -1), (sin * gain.roll(half)).to(x.dtype))


def _create_matrix(rows: int, columns: int) -> nn.Parameter:
    return nn.Parameter(torch.zeros(rows, columns))


def _draw_normal(rng: np.random.Generator, like: Tensor, std: float) -> Tensor:
    # NumPy's stream is the same on every processor and device; torch's is not.
    return torch.from_numpy(rng.standard_normal(like.shape, dtype=np.float32)) * std
