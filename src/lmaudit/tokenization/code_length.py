"""The add-one-half unigram code."""

import numpy as np
from numpy.typing import ArrayLike, NDArray


def compute_unigram_bits(counts: ArrayLike) -> NDArray[np.float64]:
    """Return the bits of each type, -log2 (n + 1/2) / (N + V/2), from the `counts` n of all V types."""
    smoothed = np.asarray(counts, np.float64) + 0.5
    return np.asarray(np.log2(smoothed.sum()) - np.log2(smoothed))
