"""Muon for the body's matrices and AdamW for the rest, with a warm-up and then `spec.schedule`."""

from collections import defaultdict
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.optim.adamw import adamw

from lmaudit.lm.model import Decoder
from lmaudit.specs import OptimizerSpec

REFERENCE_WIDTH = 128
MUON_MOMENTUM = 0.9
ADAM_BETAS = (0.9, 0.99)
MAX_GRADIENT_NORM = 1.0
# The quintic of Jordan et al. (2024): five iterations bring every singular value near one.
NEWTON_SCHULZ_COEFFICIENTS = (3.4445, -4.7750, 2.0315)
NEWTON_SCHULZ_ITERATIONS = 5


def orthogonalize(matrices: Tensor) -> Tensor:
    """Return approximately U V^T for each matrix U S V^T in the stack `matrices`."""
    is_tall = matrices.shape[-2] > matrices.shape[-1]
    x = matrices.mT if is_tall else matrices
    x = x / x.norm(dim=(-2, -1), keepdim=True).clamp_min(1e-12)
    a, b, c = NEWTON_SCHULZ_COEFFICIENTS
    for _ in range(NEWTON_SCHULZ_ITERATIONS):
        gram = x @ x.mT
        x = torch.baddbmm(x, torch.baddbmm(gram, gram, gram, beta=b, alpha=c), x, beta=a)
    return x.mT if is_tall else x


class MuonAdamW(torch.optim.Optimizer):
    """`torch.optim.Muon` always works in bf16, which most CPUs emulate slowly, and one matrix at a time.

    This one works in the run's `dtype`, on all matrices of one shape at once.
    """

    def __init__(self, model: Decoder, spec: OptimizerSpec, dtype: torch.dtype, total_steps: int = 0) -> None:
        """Only a decaying schedule reads `total_steps`."""
        self.spec, self.dtype, self.step_count, self.total_steps = spec, dtype, 0, total_steps
        self._previous_step = torch.zeros((), device=model.embedding.device)
        scale = (REFERENCE_WIDTH / model.embedding.shape[1]) ** 0.5
        by_shape = defaultdict(list)
        for weight in model.blocks.parameters():
            if weight.ndim == 2:
                by_shape[weight.shape].append(weight)
        gains = [weight for weight in model.parameters() if weight.ndim == 1]
        tables = [table for table in (model.embedding, model.unembedding) if table is not None]
        groups: list[dict[str, Any]] = [
            {"params": tables, "lr": spec.embedding_lr * scale},
            {"params": gains, "lr": spec.embedding_lr * scale, "weight_decay": 0.0},
            *({"params": weights, "lr": spec.lr * scale, "kind": spec.kind} for weights in by_shape.values()),
        ]
        super().__init__(groups, {"kind": "adamw", "weight_decay": spec.weight_decay})
        for group in self.param_groups:
            for weight in group["params"]:
                moments = ("mean",) if group["kind"] == "muon" else ("mean", "square")
                self.state[weight] = {name: torch.zeros_like(weight) for name in moments}

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        loss = closure() if closure else None
        self.advance_step()
        self.apply_gradients()
        return loss

    def advance_step(self) -> None:
        """Count a step, on the host and on the device, where a captured `apply_gradients` reads it."""
        self._previous_step.fill_(self.step_count)
        self.step_count += 1

    @torch.no_grad()
    def apply_gradients(self) -> None:
        """Update the weights. While the rate is constant, this launches the same kernels at every step."""
        lr_factor = self.spec.compute_lr_factor(self.step_count, self.total_steps)
        torch.nn.utils.clip_grad_norm_(list(self.state), MAX_GRADIENT_NORM)
        for group in self.param_groups:
            apply_rule = self._apply_muon if group["kind"] == "muon" else self._apply_adamw
            apply_rule(group["params"], group["lr"] * lr_factor, group["weight_decay"])

    def _apply_muon(self, weights: list[Any], lr: float, weight_decay: float) -> None:
        grads, means = [w.grad for w in weights], [self.state[w]["mean"] for w in weights]
        torch._foreach_lerp_(means, grads, 1 - MUON_MOMENTUM)
        nesterov_momentum = torch.stack(torch._foreach_lerp(grads, means, MUON_MOMENTUM))
        directions = orthogonalize(nesterov_momentum.to(self.dtype)).to(nesterov_momentum.dtype).contiguous()
        rows, columns = weights[0].shape
        torch._foreach_mul_(weights, 1 - lr * weight_decay)
        torch._foreach_add_(weights, directions.unbind(), alpha=-lr * max(1, rows / columns) ** 0.5)

    def _apply_adamw(self, weights: list[Any], lr: float, weight_decay: float) -> None:
        adamw(
            weights,
            [w.grad for w in weights],
            [self.state[w]["mean"] for w in weights],
            [self.state[w]["square"] for w in weights],
            [],
            list(self._previous_step.repeat(len(weights)).unbind()),
            fused=True,
            amsgrad=False,
            beta1=ADAM_BETAS[0],
            beta2=ADAM_BETAS[1],
            lr=lr,
            weight_decay=weight_decay,
            eps=1e-10,
            maximize=False,
        )
