"""The mutable state of training: the weights, their running average and the optimizer's moments."""

import copy
from collections.abc import Mapping
from pathlib import Path

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor, nn

from lmaudit.lm.hardware import keep_freed_memory
from lmaudit.lm.history import AVERAGE, BEST, STATE
from lmaudit.lm.loss import OutputLayer
from lmaudit.lm.model import Decoder
from lmaudit.lm.optimizer import MuonAdamW
from lmaudit.lm.sparsification import Sparsification
from lmaudit.specs import RunSpec

MIN_COMPILED_PARAMETERS = 10_000_000
"""The threshold on `body_parameters`. Below it, compiling takes longer than a whole run in a CUDA graph."""


class TrainState(nn.Module):
    recent_loss: Tensor
    """The summed loss of the steps since the last scheduled evaluation, and their count."""

    def __init__(self, spec: RunSpec, vocab_size: int, dtype: torch.dtype, device: torch.device) -> None:
        super().__init__()
        if device.type == "cpu":
            keep_freed_memory()
        self.dtype, self.kept_types = dtype, spec.model.kept_types
        self.output = OutputLayer(use_triton=spec.trainer.compile is not False)
        self.model = Decoder(spec.model, vocab_size, spec.context)
        self.model.initialize(spec.seed)
        self.model.to(device, torch.promote_types(dtype, torch.float32))
        self.average = copy.deepcopy(self.model).requires_grad_(False)
        self.optimizer = MuonAdamW(self.model, spec.optimizer, dtype, spec.protocol.steps)
        self.recent_loss = torch.zeros(2, device=device)
        self.best: dict[str, Tensor] = {}
        is_large = spec.model.body_parameters >= MIN_COMPILED_PARAMETERS
        if device.type == "cuda" and is_large if spec.trainer.compile is None else spec.trainer.compile:
            # A sweep recompiles for each shape, and past its limit torch would silently run eagerly.
            torch.compiler.reset()
            # All blocks share one compiled graph, which does not depend on the vocabulary.
            for block in self.model.blocks:
                block.compile(dynamic=False)

    def forward(self, ids: Tensor, random_keys: Tensor) -> Tensor:
        """Return the summed loss, in nats, of `ids` with shape (windows, context + 1)."""
        hidden = self.model(ids[:, :-1].contiguous(), self.dtype)
        sparsification = Sparsification(self.kept_types, random_keys.flatten()) if self.kept_types else None
        targets = ids[:, 1:].flatten()
        return self.output.compute_total_nats(
            hidden.flatten(0, 1), self.model.output_table, targets, sparsification
        )

    @torch.no_grad()
    def update_average(self) -> None:
        """Update the running average, which replaces learning-rate decay and needs no step budget."""
        fraction = min(1.0, self.optimizer.spec.average / self.optimizer.step_count)
        torch._foreach_lerp_(list(self.average.parameters()), list(self.model.parameters()), fraction)

    def store_best_weights(self) -> None:
        self.best = {name: weight.to("cpu", copy=True) for name, weight in self.average.state_dict().items()}

    def save_checkpoint(self, directory: Path) -> None:
        for name, tensors in self._get_tensors_by_file().items():
            write_tensors(directory / name, tensors)

    @torch.no_grad()
    def load_checkpoint(self, directory: Path, step_count: int) -> None:
        self.optimizer.step_count = step_count
        if (directory / BEST).exists():
            self.store_best_weights()
        for name, tensors in self._get_tensors_by_file().items():
            with safe_open(directory / name, "pt") as stored:
                for key, tensor in tensors.items():
                    tensor.copy_(stored.get_tensor(key))

    def _get_tensors_by_file(self) -> dict[str, Mapping[str, Tensor]]:
        state = {"recent_loss": self.recent_loss}
        for name, weight in self.model.named_parameters():
            state[name] = weight.detach()
            state |= {f"{name}.{moment}": value for moment, value in self.optimizer.state[weight].items()}
        return {STATE: state, AVERAGE: self.average.state_dict()} | ({BEST: self.best} if self.best else {})


def write_tensors(path: Path, tensors: Mapping[str, Tensor]) -> None:
    # safetensors makes a file that only its owner can read, whatever the umask.
    path.touch()
    mode = path.stat().st_mode
    try:
        save_file(dict(tensors), path, {"format": "pt"})
    except SafetensorError as error:
        raise OSError(0, str(error), str(path)) from None
    path.chmod(mode)
