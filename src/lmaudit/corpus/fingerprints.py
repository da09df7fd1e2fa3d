"""64-bit hashes of byte windows, and a lookup table for them."""

import numpy as np
from numpy.typing import NDArray

Hashes = NDArray[np.uint64]
Indices = NDArray[np.intp]


def view_words(text: bytes) -> Hashes:
    """Return `text[i : i + 8]` as an integer for every i, without a copy."""
    return np.ndarray(len(text) - 7, "<u8", text, strides=1)


def hash_windows(text: bytes, width: int) -> Hashes:
    """Return the hash of `text[i : i + width]` for every i. `width` is at least 8.

    Each round combines two windows into one of up to twice the width.
    """
    if len(text) < width:
        return np.empty(0, np.uint64)
    hashes = view_words(text).copy()
    covered = 8
    while covered < width:
        offset = min(covered, width - covered)
        combined = hashes[:-offset] * np.uint64(0x9E3779B97F4A7C15)
        combined ^= combined >> np.uint64(29)
        combined += hashes[offset:]
        combined *= np.uint64(0xBF58476D1CE4E5B9)
        hashes, covered = combined, covered + offset
    return hashes


class HashTable:
    """Sorted distinct hashes. A bitmap of their top bits rejects most queries without a binary search."""

    def __init__(self, sorted_hashes: Hashes) -> None:
        self.hashes = sorted_hashes
        bit_count = (16 * len(sorted_hashes) + 1).bit_length()
        self._shift = np.uint64(64 - bit_count)
        self._bitmap = np.zeros(1 << bit_count, bool)
        self._bitmap[sorted_hashes >> self._shift] = True

    def find_matches(self, queries: Hashes) -> tuple[Indices, Indices]:
        """Return the indices into `queries` and into `hashes` of every query that is in the table."""
        candidates = np.flatnonzero(self._bitmap.take((queries >> self._shift).view(np.int64)))
        candidates = candidates[np.argsort(queries[candidates])]
        values = queries[candidates]
        slots = np.searchsorted(self.hashes, values).clip(max=len(self.hashes) - 1)
        is_match = self.hashes[slots] == values
        return candidates[is_match], slots[is_match]
