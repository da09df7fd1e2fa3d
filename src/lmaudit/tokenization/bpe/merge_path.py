"""The two-part description length of a fitting sample at every point of its merge path.

A merge that is applied c times takes c from the counts of its two parts, gives c to the new type and
takes c from the total. So the counts after any number of merges follow from the list of merges alone,
and the whole curve costs O(1) a merge, with no text read.
"""

import math
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from lmaudit.jit import compile_kernel
from lmaudit.tokenization.bpe.merges import Merges


@dataclass(frozen=True)
class MdlCurve:
    """Entry k of each array describes the sample after k merges, with 256 + k types."""

    tokens: NDArray[np.int64]
    corpus_bits: NDArray[np.float64]
    """The Krichevsky-Trofimov code length of the tokens."""
    tokenizer_bits: NDArray[np.float64]
    """Two indices for each merge: the sum of 2 log2(256 + i) over i < k."""

    @property
    def vocab_sizes(self) -> NDArray[np.int64]:
        return np.arange(256, 256 + len(self.tokens))

    @property
    def total_bits(self) -> NDArray[np.float64]:
        return self.corpus_bits + self.tokenizer_bits

    @property
    def best_merge_count(self) -> int:
        return int(np.argmin(self.total_bits))


def compute_mdl_curve(merges: Merges) -> MdlCurve:
    index_bits = np.log2(np.arange(256, merges.vocab_size))
    return MdlCurve(
        tokens=merges.byte_counts.sum() - np.cumsum(np.append(0, merges.applied_counts)),
        corpus_bits=_replay_kt_bits(merges.pairs, merges.applied_counts, merges.byte_counts),
        tokenizer_bits=2 * np.cumsum(np.append(0.0, index_bits)),
    )


def count_mdl_merges(merges: Merges) -> int:
    """Return the smallest number of merges that minimizes the description length."""
    return compute_mdl_curve(merges).best_merge_count


def count_merges_before(merges: Merges, applied_count: int) -> int:
    """Return the number of merges before the first that was applied at most `applied_count` times."""
    return int(np.argmax(np.append(merges.applied_counts, 0) <= applied_count))


def replay_counts(merges: Merges, k: int) -> NDArray[np.int64]:
    """Return the count of each of the 256 + `k` types after `k` merges."""
    counts = np.concatenate([merges.byte_counts, merges.applied_counts[:k]])
    for parts in merges.pairs[:k].T:
        np.subtract.at(counts, parts, merges.applied_counts[:k])
    return counts


@compile_kernel
def _replay_kt_bits(
    pairs: NDArray[np.integer], applied_counts: NDArray[np.int64], byte_counts: NDArray[np.int64]
) -> NDArray[np.float64]:
    """Return -log2 [G(V/2) / G(N + V/2) x product of G(n_d + 1/2) / G(1/2)] by merge; G is Gamma."""
    unseen = math.lgamma(0.5)
    counts = np.zeros(256 + len(pairs), np.int64)
    log_factors = np.zeros(256 + len(pairs))
    tokens, log_product = 0, 0.0
    for byte in range(256):
        counts[byte] = byte_counts[byte]
        log_factors[byte] = math.lgamma(counts[byte] + 0.5) - unseen
        tokens += counts[byte]
        log_product += log_factors[byte]

    bits = np.empty(len(pairs) + 1)
    for k in range(len(pairs) + 1):
        half_vocab = (256 + k) / 2
        bits[k] = (math.lgamma(tokens + half_vocab) - math.lgamma(half_vocab) - log_product) / math.log(2)
        if k == len(pairs):
            break
        left, right, applied = np.int64(pairs[k, 0]), np.int64(pairs[k, 1]), applied_counts[k]
        tokens -= applied
        for token, change in ((left, -applied), (right, -applied), (256 + k, applied)):
            counts[token] += change
            log_factor = math.lgamma(counts[token] + 0.5) - unseen
            log_product += log_factor - log_factors[token]
            log_factors[token] = log_factor
    return bits
