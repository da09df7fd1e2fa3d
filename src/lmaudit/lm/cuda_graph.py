"""A whole training step as one CUDA graph.

A small model's step is hundreds of short kernels, and launching them one by one takes several times as long
as running them.
"""

import torch
from torch import Tensor

from lmaudit.lm.train_state import TrainState

MAX_PARAMETERS = 100_000_000
"""The limit on `body_parameters`. Above this, kernels are long enough to hide their launches."""
EAGER_STEPS = 2
"""Libraries compile kernels and allocate workspaces on first use, which a capture does not allow."""


class GraphedStep:
    """Runs steps eagerly until the learning rate is constant, then captures one and replays it."""

    def __init__(self, train_state: TrainState) -> None:
        self._train_state = train_state
        optimizer = train_state.optimizer
        self._last_eager_step = max(optimizer.step_count + EAGER_STEPS, optimizer.spec.warmup_steps)
        self._graph: torch.cuda.CUDAGraph | None = None

    def __call__(self, ids: Tensor, random_keys: Tensor) -> Tensor:
        """Train on one whole batch. Return its mean loss in nats, which the next call may overwrite."""
        optimizer = self._train_state.optimizer
        optimizer.advance_step()
        if optimizer.step_count <= self._last_eager_step:
            return self._run_step(ids, random_keys)
        if self._graph is None:
            self._ids, self._random_keys = torch.empty_like(ids), torch.empty_like(random_keys)
            self._graph = torch.cuda.CUDAGraph()
            with torch.cuda.graph(self._graph):
                self._loss = self._run_step(self._ids, self._random_keys)
        self._ids.copy_(ids)
        self._random_keys.copy_(random_keys)
        self._graph.replay()
        return self._loss

    def _run_step(self, ids: Tensor, random_keys: Tensor) -> Tensor:
        loss: Tensor = self._train_state(ids, random_keys) / random_keys.numel()
        loss.backward()
        self._train_state.optimizer.apply_gradients()
        self._train_state.optimizer.zero_grad()
        return loss.detach()
