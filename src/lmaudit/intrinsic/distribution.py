"""Dispersion statistics: the Rényi entropy of token counts and the Gini coefficient of costs."""

import math

import numpy as np
from numpy.typing import ArrayLike


def compute_renyi_entropy(counts: ArrayLike, order: float) -> float:
    """Return log2(sum of p^order) / (1 - order) for p = normalized `counts`; Shannon entropy at order 1."""
    counts = np.asarray(counts)
    probabilities = counts[counts > 0] / counts.sum()
    if math.isclose(order, 1, abs_tol=1e-8):
        return float(probabilities @ np.log2(1 / probabilities))
    # Factoring out the maximum prevents underflow at a high order.
    maximum = probabilities.max()
    return float(
        abs((order * np.log2(maximum) + np.log2(((probabilities / maximum) ** order).sum())) / (1 - order))
    )


def compute_gini(costs: ArrayLike) -> float:
    """Return the mean absolute difference over ordered pairs of `costs`, divided by twice their mean."""
    costs = np.sort(np.asarray(costs, np.float64))
    return float(np.arange(1 - len(costs), len(costs), 2) @ costs / (len(costs) * costs.sum()))
