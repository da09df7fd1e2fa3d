"""One training step beside plain PyTorch on a model of the same shape.

Set ONEDNN_MAX_CPU_ISA=AVX2 to see a machine with native bf16 without it. The fraction of the matmul rate
counts the arithmetic of the plain model, some of which sparsification saves, so it can pass 100%.
"""

import argparse
from collections.abc import Callable
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from benchmarks.timing import time_interleaved
from lmaudit.lm.cost_model import RunCostModel
from lmaudit.lm.cuda_graph import GraphedStep
from lmaudit.lm.hardware import Hardware, find_hardware
from lmaudit.lm.train_state import TrainState
from lmaudit.specs import ModelSpec, RunSpec


class PlainBlock(nn.Module):
    def __init__(self, spec: ModelSpec) -> None:
        super().__init__()
        self.heads = spec.heads
        self.norms = nn.ModuleList(nn.RMSNorm(spec.width) for _ in range(2))
        self.head_norms = nn.ModuleList(nn.RMSNorm(spec.width // spec.heads) for _ in range(2))
        self.qkv = nn.Linear(spec.width, 3 * spec.width, bias=False)
        self.output = nn.Linear(spec.width, spec.width, bias=False)
        self.gate_up = nn.Linear(spec.width, 2 * spec.mlp_width, bias=False)
        self.down = nn.Linear(spec.mlp_width, spec.width, bias=False)

    def forward(self, x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
        def rotate(heads: Tensor) -> Tensor:
            first, second = heads.chunk(2, -1)
            return torch.cat([first * cos - second * sin, second * cos + first * sin], -1)

        q, k, v = self.qkv(self.norms[0](x)).unflatten(-1, (3, self.heads, -1)).permute(2, 0, 3, 1, 4)
        q, k = rotate(self.head_norms[0](q.float())), rotate(self.head_norms[1](k.float()))
        mixed = F.scaled_dot_product_attention(q, k, v, is_causal=True)
        x = x + self.output(mixed.transpose(1, 2).flatten(2))
        gate, up = self.gate_up(self.norms[1](x)).chunk(2, -1)
        return x + self.down(F.silu(gate) * up)


class Plain(nn.Module):
    """The same decoder from torch's stock parts, with all its logits at once."""

    def __init__(self, spec: ModelSpec, vocab_size: int) -> None:
        super().__init__()
        self.embedding = nn.Embedding(vocab_size, spec.width)
        nn.init.normal_(self.embedding.weight, std=0.02)
        self.blocks = nn.ModuleList(PlainBlock(spec) for _ in range(spec.layers))
        self.norm = nn.RMSNorm(spec.width)
        half = spec.width // spec.heads // 2
        self.angles = nn.Buffer(torch.arange(spec.context)[:, None] * 1e4 ** (-torch.arange(half) / half))

    def forward(self, ids: Tensor) -> Tensor:
        x, cos, sin = self.embedding(ids[:, :-1]), self.angles.cos(), self.angles.sin()
        for block in self.blocks:
            x = block(x, cos, sin)
        return F.cross_entropy(
            F.linear(self.norm(x), self.embedding.weight).flatten(0, 1), ids[:, 1:].flatten()
        )


def build_plain_step(size: RunCostModel, hardware: Hardware, compiled: bool) -> Callable[[Tensor], None]:
    """Eager in fp32, or compiled in the precision that lmaudit uses here. Both use fused AdamW."""
    model = Plain(size.spec.model, size.vocab_size).to(hardware.device)
    optimizer = torch.optim.AdamW(model.parameters(), fused=True)
    compute_loss = torch.compile(model, dynamic=False) if compiled else model

    def run_step(ids: Tensor) -> None:
        with torch.autocast(
            hardware.accelerator, torch.bfloat16, compiled and hardware.dtype == torch.bfloat16
        ):
            loss = compute_loss(ids)
        loss.backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()

    return run_step


def build_lmaudit_step(size: RunCostModel, hardware: Hardware) -> Callable[[Tensor], None]:
    """With Muon and the running average, which the plain side does without."""
    train_state = TrainState(size.spec, size.vocab_size, hardware.dtype, hardware.device)
    graphed_step = GraphedStep(train_state) if hardware.accelerator == "cuda" else None

    def run_step(ids: Tensor) -> None:
        keys = torch.randint_like(ids[:, 1:], -(2**31), 2**31, dtype=torch.int32)
        if graphed_step:
            graphed_step(ids, keys)
        else:
            (train_state(ids, keys) / size.tokens_per_step).backward()
            train_state.optimizer.step()
            train_state.optimizer.zero_grad()
        train_state.update_average()

    return run_step


def main(argv: list[str]) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--vocab", type=int, nargs="+", default=[1_024, 16_384, 65_536])
    parser.add_argument("--rounds", type=int, default=5)
    args = parser.parse_args(argv)
    # A CUDA graph starts after the warm-up.
    spec = RunSpec().replace(optimizer={"warmup_steps": 0})
    hardware = find_hardware(spec.trainer)
    rate = hardware.measure_flops()
    print(f"{hardware.name}, {hardware.precision}; a large matrix product runs at {rate / 1e9:.0f} GFLOP/s")

    def run_on_new_batch(run_step: Callable[[Tensor], None], vocab_size: int) -> None:
        run_step(torch.randint(vocab_size, (spec.batch_size, spec.context + 1), device=hardware.device))
        hardware.synchronize()

    for vocab_size in args.vocab:
        size = RunCostModel(spec, vocab_size)
        step_functions = {
            "lmaudit": build_lmaudit_step(size, hardware),
            "dense": build_lmaudit_step(
                RunCostModel(spec.replace(model={"kept_types": None}), vocab_size), hardware
            ),
            "compiled": build_plain_step(size, hardware, compiled=True),
            "eager fp32": build_plain_step(size, hardware, compiled=False),
        }
        sides = {
            name: partial(run_on_new_batch, run_step, vocab_size) for name, run_step in step_functions.items()
        }
        seconds = time_interleaved(sides, args.rounds, warm_up=3)
        lmaudit_time, work = seconds["lmaudit"], size.flops_per_step / rate
        print(f"V = {vocab_size:,}")
        for name, duration in seconds.items():
            print(
                f"  {name:<11}{1e3 * duration:>6.0f} ms, "
                f"{work / duration:>4.0%} of that rate, {duration / lmaudit_time:.2f}x"
            )
