"""Detect copies of held-out documents that have too few words for the windows of `near_duplicates`.

A line of `MIN_WORDS` to `MAX_WORDS` words has one key for each word: a hash of the other words and their
positions. So two lines have a common key if they differ in at most one word.
"""

from array import array
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray
from xxhash import xxh3_64_intdigest

from lmaudit.corpus.fingerprints import Hashes, HashTable, Indices
from lmaudit.corpus.partition import Partition

MIN_WORDS, MAX_WORDS = 5, 11
MAX_DOCUMENT_BYTES = 300
"""A longer training document is not a copy of one short line."""
MIN_EDITED_BYTES = 16
"""The least that the unchanged words of an edited line must hold."""
MAX_SAMPLE_MATCHES = 8
"""A key that more of the sampled training documents have belongs to a template."""
_SAMPLE_BYTES = 1_000_000


class ShortDuplicateDetector:
    """Finds short training documents with a line that equals a held-out document, up to one word."""

    def __init__(self, held_out: Sequence[Partition], training: Partition) -> None:
        keys = [_compute_keys(partition, is_held_out=True)[1] for partition in held_out]
        distinct, counts = np.unique(np.concatenate(keys), return_counts=True)
        # Held-out documents that differ from each other in one word are instances of a template.
        self.table = HashTable(distinct[counts == 1])
        sample = training.shuffle(0).take_prefix(_SAMPLE_BYTES)
        match_counts = np.bincount(self._find_matches(sample)[1], minlength=len(self.table.hashes))
        self.table = HashTable(self.table.hashes[match_counts <= MAX_SAMPLE_MATCHES])

    def compute_flags(self, partition: Partition) -> NDArray[np.bool_]:
        """Return, for each document of `partition`, whether it is a copy."""
        flags = np.zeros(len(partition), bool)
        flags[self._find_matches(partition)[0]] = True
        return flags

    def _find_matches(self, partition: Partition) -> tuple[Indices, Indices]:
        """Return the row in `partition` and the slot in `table` of every matching key."""
        if not len(self.table.hashes):
            return np.empty(0, np.intp), np.empty(0, np.intp)
        rows, keys = _compute_keys(partition, is_held_out=False)
        indices, slots = self.table.find_matches(keys)
        return rows[indices], slots


def _compute_keys(partition: Partition, is_held_out: bool) -> tuple[Indices, Hashes]:
    """Return rows of `partition` and their keys. A held-out document is one line, whatever its line ends."""
    short_rows = np.flatnonzero(partition.document_bytes <= MAX_DOCUMENT_BYTES)
    rows, keys = array("q"), array("Q")
    for row, document in zip(short_rows.tolist(), partition.select(short_rows).iter_documents(), strict=True):
        for line in [document] if is_held_out else document.splitlines():
            if not MIN_WORDS <= len(words := line.lower().split()) <= MAX_WORDS:
                continue
            hashes = list(map(xxh3_64_intdigest, words, range(len(words)), strict=True))
            total, spare_bytes = sum(hashes), sum(map(len, words)) - MIN_EDITED_BYTES
            omitted = [value for value, word in zip(hashes, words, strict=True) if len(word) <= spare_bytes]
            keys.extend((total - value) % 2**64 for value in (0, *omitted))
            rows.extend([row] * (1 + len(omitted)))
    return np.asarray(rows, np.intp), np.asarray(keys, np.uint64)
