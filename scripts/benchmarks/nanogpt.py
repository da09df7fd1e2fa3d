"""The conventional setup to beat: a GPT-2-style model under nanoGPT's hyperparameters, written to be lean."""

import math
import time
from collections.abc import Callable

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from lmaudit.lm.hardware import Hardware
from lmaudit.lm.scoring import compute_document_bits
from lmaudit.runs import RunPlan
from lmaudit.specs import ModelSpec

WARMUP_FRACTION, FINAL_LR_FRACTION = 0.1, 0.1


class Block(nn.Module):
    def __init__(self, spec: ModelSpec) -> None:
        super().__init__()
        width, self.heads = spec.width, spec.heads
        self.norms = nn.ModuleList(nn.LayerNorm(width, bias=False) for _ in range(2))
        self.qkv, self.attention_out = nn.Linear(width, 3 * width, False), nn.Linear(width, width, False)
        self.up, self.mlp_out = nn.Linear(width, 4 * width, False), nn.Linear(4 * width, width, False)

    def forward(self, x: Tensor) -> Tensor:
        q, k, v = self.qkv(self.norms[0](x)).unflatten(-1, (3, self.heads, -1)).permute(2, 0, 3, 1, 4)
        mixed = F.scaled_dot_product_attention(q, k, v, is_causal=True)
        x = x + self.attention_out(mixed.transpose(1, 2).flatten(2))
        return x + self.mlp_out(F.gelu(self.up(self.norms[1](x))))


class GPT(nn.Module):
    """Like lmaudit's decoder, it returns hidden states, so that one piece of code scores both."""

    def __init__(self, spec: ModelSpec, vocab_size: int) -> None:
        super().__init__()
        self.embedding = nn.Parameter(torch.empty(vocab_size, spec.width))
        self.positions = nn.Parameter(torch.empty(spec.context, spec.width))
        self.blocks = nn.Sequential(*(Block(spec) for _ in range(spec.layers)))
        self.norm = nn.LayerNorm(spec.width, bias=False)
        for name, weight in self.named_parameters():
            if weight.ndim == 2:
                nn.init.normal_(weight, std=0.02 / math.sqrt(2 * spec.layers) if "_out" in name else 0.02)

    def forward(self, ids: Tensor, dtype: torch.dtype) -> Tensor:
        with torch.autocast(ids.device.type, torch.bfloat16, dtype == torch.bfloat16):
            x = F.embedding(ids, self.embedding) + self.positions[: ids.shape[1]]
            return self.norm(self.blocks(x)).to(dtype)


def train(plan: RunPlan, hardware: Hardware, lr: float) -> tuple[float, list[float]]:
    """Return the final LM-BPB and the seconds of each step, on the batches of lmaudit's run of `plan`."""
    torch.manual_seed(plan.spec.seed)
    steps, device = plan.spec.protocol.steps, hardware.device
    model = GPT(plan.spec.model, plan.cost_model.vocab_size).to(device)
    groups = [
        {"params": [weight for weight in model.parameters() if weight.ndim == ndim], "weight_decay": decay}
        for ndim, decay in [(2, 0.1), (1, 0.0)]
    ]
    optimizer = torch.optim.AdamW(groups, lr, betas=(0.9, 0.95), fused=True)
    schedule = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: _compute_lr_factor(step, steps))
    compute_loss = _compile_loss(model, hardware.dtype)
    seconds = []
    for step in range(steps):
        start = time.perf_counter()
        compute_loss(torch.from_numpy(plan.train_windows.get_batch(step)).to(device)).backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        schedule.step()
        hardware.synchronize()
        seconds.append(time.perf_counter() - start)
    return float(
        np.sum(compute_document_bits(model, plan.val_windows, hardware.dtype))
    ) / plan.val_windows.text.text_bytes, seconds


def _compute_lr_factor(step: int, steps: int) -> float:
    warmup_steps = WARMUP_FRACTION * steps
    cosine = (1 + math.cos(math.pi * (step - warmup_steps) / (steps - warmup_steps))) / 2
    return (
        (step + 1) / (warmup_steps + 1)
        if step < warmup_steps
        else FINAL_LR_FRACTION + (1 - FINAL_LR_FRACTION) * cosine
    )


def _compile_loss(model: GPT, dtype: torch.dtype) -> Callable[[Tensor], Tensor]:
    def compute_batch_loss(ids: Tensor) -> Tensor:
        logits = F.linear(model(ids[:, :-1], dtype), model.embedding.to(dtype))
        return F.cross_entropy(logits.flatten(0, 1).float(), ids[:, 1:].flatten())

    return torch.compile(compute_batch_loss, dynamic=False)
