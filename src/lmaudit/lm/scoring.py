"""Compute a model's code length, in bits, for each document."""

import math
from pathlib import Path

import numpy as np
import torch
from numpy.typing import NDArray
from safetensors.torch import load_file

from lmaudit.lm.cost_model import LOSS_BUFFER_BYTES
from lmaudit.lm.hardware import Hardware
from lmaudit.lm.loss import OutputLayer
from lmaudit.lm.model import Decoder
from lmaudit.lm.sliding import CausalModel
from lmaudit.lm.windows import Indices, ScoringWindows
from lmaudit.specs import RunSpec

CPU_BATCH_TOKENS = 4_096
GPU_BATCH_TOKENS = 32_768
ACTIVATION_FRACTION = 3 / 4
"""The rest of the budget is for the weights of a block, converted to the dtype of its products."""


@torch.no_grad()
def compute_document_bits(
    model: Decoder,
    windows: ScoringWindows,
    dtype: torch.dtype,
    rank: int = 0,
    world_size: int = 1,
    use_triton: bool = True,
) -> NDArray[np.float64]:
    """Return each document's bits from `rank`'s shard of `windows`. The sum over ranks is the total."""
    device, output = model.embedding.device, OutputLayer(use_triton)
    nats = np.zeros(windows.document_count)
    for batch in windows.split_batches(_choose_batch_tokens(model, dtype))[rank::world_size]:
        padded, is_target = windows.pad_windows(batch)
        ids, mask = torch.from_numpy(padded).to(device), torch.from_numpy(is_target).to(device)
        token_nats = output.compute_token_nats(
            model(ids[:, :-1], dtype)[mask], model.output_table, ids[:, 1:][mask]
        )
        np.add.at(
            nats, windows.document_indices[batch].repeat(is_target.sum(1)), token_nats.cpu().double().numpy()
        )
    return nats / math.log(2)


def score_checkpoint(
    path: Path, spec: RunSpec, windows: ScoringWindows, hardware: Hardware
) -> NDArray[np.float64]:
    model = _load_decoder(path, spec, hardware)
    return compute_document_bits(model, windows, hardware.dtype, use_triton=spec.trainer.compile is not False)


def load_causal_model(path: Path, spec: RunSpec, hardware: Hardware) -> CausalModel:
    model, output = _load_decoder(path, spec, hardware), OutputLayer(spec.trainer.compile is not False)

    @torch.no_grad()
    def compute_nats(windows: Indices, target_count: int) -> NDArray[np.float64]:
        ids = torch.from_numpy(windows).to(hardware.device)
        hidden = model(ids[:, :-1], hardware.dtype)[:, -target_count:].flatten(0, 1).contiguous()
        nats = output.compute_token_nats(
            hidden, model.output_table, ids[:, -target_count:].flatten().contiguous()
        )
        return nats.view(len(ids), target_count).cpu().double().numpy()

    return CausalModel(compute_nats, _choose_batch_tokens(model, hardware.dtype))


def _choose_batch_tokens(model: Decoder, dtype: torch.dtype) -> int:
    """Return the tokens of one batch. On a GPU, a block's activations must fit in `LOSS_BUFFER_BYTES`."""
    if model.embedding.is_cpu:
        return CPU_BATCH_TOKENS
    mlp_width, width = model.get_parameter("blocks.0.up").shape
    # The MLP's four intermediates and the attention's five, and the residual stream in at least fp32.
    token_bytes = dtype.itemsize * (4 * mlp_width + 5 * width) + model.embedding.itemsize * 4 * width
    return min(GPU_BATCH_TOKENS, int(ACTIVATION_FRACTION * LOSS_BUFFER_BYTES) // token_bytes)


def _load_decoder(path: Path, spec: RunSpec, hardware: Hardware) -> Decoder:
    weights = load_file(path)
    model = Decoder(spec.model, len(weights["embedding"]), spec.context).to(weights["embedding"].dtype)
    model.load_state_dict(weights)
    return model.to(hardware.device)
