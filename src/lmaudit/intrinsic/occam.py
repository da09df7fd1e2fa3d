"""The Occam bound on a new document's bits per byte, for a tokenizer with a whole-bit unigram code.

    bound = R + l_max x sqrt((L(h) ln 2 + ln(1 / delta)) / (2m))

A token of a longer merge list is a tree of the tokens of any shorter one, so one encoding of the sample
gives the bits of each document at every smaller size.
"""

import math
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from lmaudit.jit import compile_kernel
from lmaudit.tokenization.bpe.merge_path import count_merges_before, replay_counts
from lmaudit.tokenization.bpe.merges import Merges
from lmaudit.tokenization.code_length import compute_unigram_bits
from lmaudit.tokenization.round_trip import RoundTrip

DELTA = 0.05
SIZES_PER_OCTAVE = 4
MAX_VOCABULARY_BYTES = 20_000_000


@dataclass(frozen=True)
class OccamBound:
    vocab_size: int
    mean_bpb: float
    """R: the mean of the fitting documents' rates. The bound is about documents, so each counts once."""
    worst_bpb: float
    hypothesis_bits: int
    documents: int

    @property
    def bpb(self) -> float:
        complexity = self.hypothesis_bits * math.log(2) + math.log(1 / DELTA)
        return self.mean_bpb + self.worst_bpb * math.sqrt(complexity / (2 * self.documents))

    @property
    def vacuous(self) -> bool:
        """True if `bpb` exceeds 8 bits per byte."""
        return self.bpb > 8


def compute_occam_limit(merges: Merges) -> int:
    """Return the largest merge count at which the bound is evaluated.

    Past count-one stopping, merges only memorise the sample, and l_max, which is measured on it, sinks
    towards 0. The formula then falls again, but bounds nothing. Long repeated passages end the grid sooner:
    they make tokens so long that the vocabulary would be many times the size of the text.
    """
    repeated = merges.pairs[: count_merges_before(merges, 1)]
    token_lengths = _extend_code(np.ones(256, np.int64), repeated)[256:]
    return int(np.searchsorted(np.cumsum(token_lengths), MAX_VOCABULARY_BYTES, "right"))


def build_occam_grid(last_k: int) -> list[int]:
    """Return merge counts from 0 to `last_k`, evenly spaced in log V."""
    steps = np.arange(0, math.log2(1 + last_k / 256), 1 / SIZES_PER_OCTAVE)
    return sorted({*(round(256 * 2**step) - 256 for step in steps.tolist()), last_k})


def compute_occam_bound(
    merges: Merges, k: int, encoded: RoundTrip, document_bytes: NDArray[np.int64]
) -> OccamBound:
    """Return the bound after `k` merges. `encoded` is the fitting sample under all of `merges`."""
    # A probability of exactly 1/32 takes 5 bits, though its logarithm may round to slightly above 5.
    code_bits = np.ceil(compute_unigram_bits(replay_counts(merges, k)) - 1e-12).astype(np.int64)
    is_nonempty = document_bytes > 0
    token_bits = _extend_code(code_bits, merges.pairs[k:])[encoded.ids]
    rates = np.add.reduceat(token_bits, encoded.offsets[:-1][is_nonempty]) / document_bytes[is_nonempty]
    merge_bits = 2 * int(np.ceil(np.log2(np.arange(256, 256 + k))).sum())
    table_bits = (256 + k) * int(code_bits.max()).bit_length()
    return OccamBound(256 + k, float(rates.mean()), float(rates.max()), merge_bits + table_bits, len(rates))


@compile_kernel
def _extend_code(code_bits: NDArray[np.int64], later_pairs: NDArray[np.integer]) -> NDArray[np.int64]:
    """Return `code_bits` extended to the types of `later_pairs`, each costing the sum of its two parts."""
    bits = np.concatenate((code_bits, np.zeros(len(later_pairs), np.int64)))
    for index in range(len(later_pairs)):
        bits[len(code_bits) + index] = bits[later_pairs[index, 0]] + bits[later_pairs[index, 1]]
    return bits
