"""Softmax on a CPU, in one pass over each row of fp32 or bf16 logits, with all arithmetic in fp32.

torch would first copy bf16 logits to fp32 and then make three passes, which takes longer than their product.
"""

from collections.abc import Callable
from typing import Any

import numba
import numpy as np
import torch
from numba import prange
from numpy.typing import NDArray
from torch import Tensor

from lmaudit.jit import compile_kernel

Floats = NDArray[np.float32]
Logits = NDArray[np.float32 | np.int16]
"""NumPy has no bf16, so bf16 logits are viewed as int16."""

MAX_EXPONENT = 60.0


def compile_parallel[Function: Callable[..., Any]](function: Function) -> Function:
    return compile_kernel(function, parallel=True)


def compile_vectorized[Function: Callable[..., Any]](function: Function) -> Function:
    """Compile `function` with only the fast-math flags that preserve NaN and infinity."""
    return compile_kernel(
        function, fastmath={"reassoc", "contract", "nsz"}, error_model="numpy", forceinline=True
    )


def match_thread_count() -> int:
    """Set Numba's thread count to torch's, as far as its limit allows, and return it."""
    thread_count = torch.get_num_threads()
    numba.set_num_threads(min(thread_count, numba.config.NUMBA_NUM_THREADS))  # type: ignore[attr-defined]
    # Numba shares torch's OpenMP pool, and resizes it when it first starts.
    if torch.get_num_threads() != thread_count:
        torch.set_num_threads(thread_count)
    return int(numba.get_num_threads())


def view_as_numpy(logits: Tensor) -> Logits:
    return (logits.view(torch.int16) if logits.dtype == torch.bfloat16 else logits).numpy()


def compute_target_nats(logits: Tensor, targets: Tensor, vocab_size: int) -> Tensor:
    """Return -ln p of each row's target, with the softmax over the first `vocab_size` columns."""
    nats, exp_logits = torch.empty(len(logits)), np.empty((match_thread_count(), vocab_size), np.float32)
    _fill_target_nats(view_as_numpy(logits), targets.contiguous().numpy(), exp_logits, nats.numpy())
    return nats


@compile_parallel
def _fill_target_nats(logits: Logits, targets: NDArray[np.int64], exp_logits: Floats, nats: Floats) -> None:
    for thread in prange(len(exp_logits)):
        for token in get_shard(len(logits), thread, len(exp_logits)):
            nats[token] = compute_exp_logits(logits[token], targets[token], exp_logits[thread])[1]


@compile_kernel
def get_shard(count: int, thread: int, thread_count: int) -> range:
    """Return the indices in `range(count)` that `thread` processes."""
    return range(count * np.int64(thread) // thread_count, count * np.int64(thread + 1) // thread_count)


@compile_vectorized
def compute_exp_logits(row: Logits, target: int, exp_logits: Floats) -> tuple[np.float32, np.float32]:
    """Fill `exp_logits` with unnormalized softmax(`row`). Return their sum, and -ln p of `target`.

    Subtracting the target's logit avoids a pass to find the maximum, unless the sum approaches overflow.
    """
    reference = target_logit = _convert_to_float32(row[target])
    total = _fill_exp_logits(row, reference, exp_logits)
    if total > np.exp(MAX_EXPONENT - 1):
        for type_id in range(len(exp_logits)):
            reference = max(reference, _convert_to_float32(row[type_id]))
        total = _fill_exp_logits(row, reference, exp_logits)
    return total, np.log(total) + (reference - target_logit)


@compile_vectorized
def _fill_exp_logits(row: Logits, reference: np.float32, exp_logits: Floats) -> np.float32:
    total, bound = np.float32(0), np.float32(MAX_EXPONENT)
    for type_id in range(len(exp_logits)):
        x = _convert_to_float32(row[type_id]) - reference
        x = -bound if x < -bound else x
        exp_logits[type_id] = value = _approximate_exp(bound if x > bound else x)
        total += value
    return total


@compile_vectorized
def _convert_to_float32(logit: np.float32 | np.int16) -> np.float32:
    if isinstance(logit, np.float32):
        return logit
    widened: np.float32 = np.int32(np.int32(logit) << 16).view(np.float32)
    return widened


@compile_vectorized
def _approximate_exp(x: np.float32) -> np.float32:
    """Return exp(`x`) to a few parts in a million. Unlike the C library's, this form is vectorized."""
    exponent = np.floor(x * np.float32(1 / np.log(2)) + np.float32(0.5))
    remainder = x - exponent * np.float32(np.log(2))
    series = np.float32(1 / 120)
    for factorial in (24, 6, 2, 1, 1):
        series = series * remainder + np.float32(1 / factorial)
    power: np.float32 = np.int32((np.int32(exponent) + 127) << 23).view(np.float32)
    return series * power
