"""The Triton kernel with no GPU: run by Triton's interpreter, and compiled for an H100."""

import os
import subprocess
import sys
from importlib.util import find_spec

import pytest

COMPARE_WITH_FLOAT64 = """
import torch
import torch.nn.functional as F
from lmaudit.lm.kernels import cuda_softmax
from lmaudit.lm.sparsification import Sparsification, sparsify

torch.manual_seed(0)
cuda_softmax.MAX_BLOCK_SIZE = 128
logits, targets = 4 * torch.randn(6, 320), torch.randint(300, (6,))
logits[:, 300:] = -torch.inf
logits[0, targets[0]] = -400
keys = torch.randint(-(2**31), 2**31, (6,), dtype=torch.int32)
expected_nats = F.cross_entropy(logits.double(), targets, reduction="none")
probabilities = logits.double().softmax(1)
target_gradient = probabilities.gather(1, targets[:, None]) - 1
sparse = sparsify(probabilities, keys, 16)

for write_gradient, sparsification, expected in [
    (False, None, logits.double()),
    (True, None, probabilities.scatter(1, targets[:, None], target_gradient)),
    (True, Sparsification(16, keys), sparse.scatter(1, targets[:, None], target_gradient)),
]:
    buffer = logits.clone()
    nats = cuda_softmax.compute_cross_entropy(buffer, targets, write_gradient, sparsification)
    torch.testing.assert_close(nats.double(), expected_nats, atol=1e-5, rtol=1e-6)
    torch.testing.assert_close(buffer.double(), expected, atol=1e-6, rtol=1e-5)
"""
COMPILE = """
import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource
from lmaudit.lm.kernels.cuda_softmax import GOLDEN_RATIO, _compute_row

constants = dict(write_gradient=True, kept_types=64, key_increment=GOLDEN_RATIO, block_size=1024)
types = dict(logits="*bf16", targets="*i64", keys="*i32", nats="*fp32", row_size="i32")
source = ASTSource(_compute_row, types | dict.fromkeys(constants, "constexpr"), constants)
assert triton.compile(source, target=GPUTarget("cuda", 90, 32)).asm["cubin"]
"""


@pytest.mark.skipif(not find_spec("triton"), reason="needs a CUDA build of torch")
@pytest.mark.parametrize(
    ("script", "interpret"),
    [(COMPARE_WITH_FLOAT64, "1"), (COMPILE, "0")],
    ids=["matches_float64", "compiles"],
)
def test_kernel(script, interpret, tmp_path):
    # Triton reads TRITON_INTERPRET on import.
    environment = os.environ | {"TRITON_INTERPRET": interpret, "TRITON_CACHE_DIR": str(tmp_path)}
    process = subprocess.run([sys.executable, "-c", script], env=environment, capture_output=True, text=True)
    assert process.returncode == 0, process.stderr
