"""The bits of every token of a text, in disjoint or sliding windows, under any causal model."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from itertools import batched, groupby, pairwise

import numpy as np
from numpy.typing import NDArray

from lmaudit.errors import UserError
from lmaudit.lm.windows import Indices
from lmaudit.progress import open_progress_bar


@dataclass(frozen=True)
class CausalModel:
    compute_nats: Callable[[Indices, int], NDArray[np.float64]]
    """For ids of shape (windows, length) and a count n: -ln p of the last n tokens of each window."""
    batch_tokens: int


def iter_windows(token_count: int, context: int, stride: int | None) -> Iterator[tuple[int, int, int]]:
    """Yield (start, end, number of final tokens that are scored) for each window of one document.

    Disjoint windows leave out their first tokens. Sliding windows leave out only the document's first, and
    the last one extends backwards to the full context.
    """
    if stride is None:
        for start in range(0, token_count - 1, context + 1):
            end = min(start + context + 1, token_count)
            yield start, end, end - start - 1
    elif token_count > 1:
        for previous_end, end in pairwise([1, *range(context + 1, token_count, stride), token_count]):
            yield max(0, end - context - 1), end, end - previous_end


def compute_token_bits(
    model: CausalModel, ids: Indices, offsets: Indices, context: int, stride: int | None
) -> NDArray[np.float64]:
    """Return the bits of each of `ids`, or NaN if no window predicts it. `offsets` delimit the documents."""
    windows = sorted(
        (end - start, target_count, offset + start)
        for offset, next_offset in pairwise(offsets.tolist())
        for start, end, target_count in iter_windows(next_offset - offset, context, stride)
    )
    bits = np.full(len(ids), np.nan)
    with open_progress_bar("Scoring", len(windows), "window") as bar:
        for (length, target_count), group in groupby(windows, lambda window: window[:2]):
            for batch in batched(group, max(1, model.batch_tokens // length), strict=False):
                indices = np.array([start for *_, start in batch])[:, None] + np.arange(length)
                nats = model.compute_nats(ids[indices].astype(np.int64), target_count)
                if not np.isfinite(nats).all():
                    raise UserError("The model gave a loss that is NaN or infinite, so there is no score.")
                bits[indices[:, -target_count:]] = nats / math.log(2)
                bar.update(len(batch))
    return bits
