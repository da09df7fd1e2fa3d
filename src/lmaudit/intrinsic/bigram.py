"""An interpolated Kneser-Ney bigram model, whose probabilities sum to one after every context.

    p(w | v) = (max(c(v w) - D, 0) + D x followers(v) x q(w)) / c(v),   or q(w) if v was never seen
    q(w)     = (contexts(w) + 1/2) / (distinct pairs + V/2)

`followers` and `contexts` count distinct types. A document's first token has a context of its own, V.
A pair is the one integer v x V + w, so counting is a sort and looking up is a binary search.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

CHUNK_TOKENS = 1 << 23

PairCounts = tuple[NDArray[np.int64], NDArray[np.int64]]


@dataclass(frozen=True)
class BigramModel:
    vocab_size: int
    pairs: NDArray[np.int64]
    """Sorted, and terminated by a sentinel, so that every binary search returns a valid index."""
    discounted_counts: NDArray[np.float64]
    context_counts: NDArray[np.float64]
    """c(v), or 1 for a context that was never seen."""
    backoff_counts: NDArray[np.float64]
    """D x followers(v), or 1 for a context that was never seen."""
    continuation: NDArray[np.float64]

    @classmethod
    def fit(cls, ids: NDArray[np.integer], offsets: NDArray[np.int64], vocab_size: int) -> Self:
        """Return the model of the concatenated documents in `ids`; document i starts at `offsets[i]`."""
        pairs, counts = _count_pairs(ids, offsets, vocab_size)
        singleton_count, doubleton_count = np.count_nonzero(counts == 1), np.count_nonzero(counts == 2)
        # Ney's estimate. It is 0 or 1 on a text too small or too regular to have both counts.
        discount = (
            singleton_count / (singleton_count + 2 * doubleton_count)
            if singleton_count and doubleton_count
            else 0.5
        )
        contexts, tokens = np.divmod(pairs, vocab_size)
        followers = np.bincount(contexts, minlength=vocab_size + 1)
        return cls(
            vocab_size,
            pairs=np.append(pairs, (vocab_size + 1) * vocab_size),
            discounted_counts=np.append(counts - discount, 0),
            context_counts=np.where(followers, np.bincount(contexts, counts, vocab_size + 1), 1.0),
            backoff_counts=np.where(followers, discount * followers, 1.0),
            continuation=(np.bincount(tokens, minlength=vocab_size) + 0.5) / (len(pairs) + vocab_size / 2),
        )

    def compute_probabilities(
        self, contexts: NDArray[np.int64], tokens: NDArray[np.int64]
    ) -> NDArray[np.float64]:
        pairs = contexts * self.vocab_size + tokens
        indices = np.searchsorted(self.pairs, pairs)
        discounted = np.where(self.pairs[indices] == pairs, self.discounted_counts[indices], 0)
        backoff = self.backoff_counts[contexts] * self.continuation[tokens]
        return np.asarray((discounted + backoff) / self.context_counts[contexts])

    def compute_bits(self, ids: NDArray[np.integer], offsets: NDArray[np.int64]) -> float:
        """Return the total code length of `ids` in bits, including each document's first token."""
        pairs, counts = _count_pairs(ids, offsets, self.vocab_size)
        return float(
            -(counts * np.log2(self.compute_probabilities(*np.divmod(pairs, self.vocab_size)))).sum()
        )


def _count_pairs(ids: NDArray[np.integer], offsets: NDArray[np.int64], vocab_size: int) -> PairCounts:
    """Return the sorted distinct pairs and their counts, in memory proportional to the number of pairs."""
    partial_counts: list[PairCounts] = []
    for chunk in _iter_pair_chunks(ids, offsets, vocab_size):
        pairs, counts = np.unique(chunk, return_counts=True)
        partial_counts.append((pairs.astype(np.int64), counts))
        # Merging only when the new counts outnumber the merged ones keeps the total work near-linear.
        if sum(len(pairs) for pairs, _ in partial_counts[1:]) > len(partial_counts[0][0]):
            partial_counts = [_merge_counts(partial_counts)]
    return _merge_counts(partial_counts or [(np.empty(0, np.int64), np.empty(0, np.int64))])


def _merge_counts(partial_counts: list[PairCounts]) -> PairCounts:
    if len(partial_counts) == 1:
        return partial_counts[0]
    pairs, counts = map(np.concatenate, zip(*partial_counts, strict=True))
    order = np.argsort(pairs, kind="stable")
    pairs = pairs[order]
    run_starts = np.flatnonzero(np.diff(pairs, prepend=-1))
    return pairs[run_starts], np.add.reduceat(counts[order], run_starts)


def _iter_pair_chunks(
    ids: NDArray[np.integer], offsets: NDArray[np.int64], vocab_size: int
) -> Iterator[NDArray[np.integer]]:
    # Narrow integers sort twice as fast.
    dtype = np.uint32 if (vocab_size + 1) * vocab_size < 2**32 else np.int64
    for start in range(0, len(ids), CHUNK_TOKENS):
        tokens = ids[start : start + CHUNK_TOKENS]
        pairs: NDArray[Any] = np.empty(len(tokens), dtype)
        pairs[0], pairs[1:] = ids[start - 1], tokens[:-1]
        first, last = np.searchsorted(offsets, [start, start + len(tokens)])
        pairs[offsets[first:last] - start] = vocab_size
        pairs *= vocab_size
        pairs += tokens.astype(dtype)
        yield pairs
