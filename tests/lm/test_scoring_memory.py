"""The memory of evaluation on a GPU, traced on torch's meta device, which takes the same code paths."""

import weakref
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from lmaudit.lm.cost_model import LOSS_BUFFER_BYTES
from lmaudit.lm.model import Decoder
from lmaudit.lm.scoring import compute_document_bits
from lmaudit.lm.windows import ScoringWindows
from lmaudit.specs import ModelSpec


class PeakMemory(TorchDispatchMode):
    """Counts the bytes of the live meta tensors that operations have allocated."""

    def __init__(self):
        super().__init__()
        self.sizes, self.peak_bytes = weakref.WeakKeyDictionary(), 0

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        if function is torch.ops.aten.index.Tensor:  # The mask of targets, which keeps every token here.
            result = args[0].new_empty(args[0].flatten(0, 1).shape)
        elif function is torch.ops.aten._to_copy.default and kwargs.get("device") == torch.device("cpu"):
            return torch.zeros(args[0].shape)
        else:
            result = function(*args, **kwargs or {})
        inputs = {leaf.untyped_storage() for leaf in tree_leaves((args, kwargs)) if torch.is_tensor(leaf)}
        for leaf in tree_leaves(result):
            if torch.is_tensor(leaf) and leaf.is_meta and leaf.untyped_storage() not in inputs:
                self.sizes[leaf.untyped_storage()] = leaf.untyped_storage().nbytes()
        self.peak_bytes = max(self.peak_bytes, sum(self.sizes.values()))
        return result


@pytest.mark.parametrize("use_triton", [True, False])
@pytest.mark.parametrize(
    ("name", "dtype"), [("544M", torch.bfloat16), ("544M", torch.float32), ("27M", torch.bfloat16)]
)
def test_evaluation_fits_the_budgeted_buffer(monkeypatch, name, dtype, use_triton):
    # The fused kernels allocate only their outputs.
    monkeypatch.setattr("lmaudit.lm.model.attend", lambda query, *_: torch.empty_like(query))
    monkeypatch.setattr("torch.nn.functional.rms_norm", lambda x, *_, **__: torch.empty_like(x))
    monkeypatch.setattr("lmaudit.lm.loss.OutputLayer._has_kernel", lambda *_: use_triton)
    monkeypatch.setattr(
        "lmaudit.lm.loss.compute_target_nats", lambda logits, *_: logits.new_empty(len(logits))
    )
    spec = ModelSpec.preset(name, layers=2)
    with torch.device("meta"):
        model = Decoder(spec, 32_768, spec.context)
    offsets = np.arange(0, 40_000, spec.context + 1)
    text = SimpleNamespace(ids=np.zeros(offsets[-1], int), offsets=offsets, document_bytes=np.diff(offsets))
    with PeakMemory() as memory:
        compute_document_bits(model, ScoringWindows.from_text(text, spec.context), dtype)
    assert LOSS_BUFFER_BYTES / 4 < memory.peak_bytes <= LOSS_BUFFER_BYTES
