"""Detect training documents that are near-duplicates of held-out documents.

Text is normalized to about one byte per character, without white space or ASCII case; lengths here are in
those bytes. The index holds hashes of `WINDOW`-byte windows of the held-out documents, and no text. Every
window of a training document is looked up. Matches at nearly equal offsets between two documents form an
*alignment*; short ones are chance and are discarded. `_classify_pairs` has the thresholds on what remains.

Time is linear in the training text, and memory is independent of it. `split_held_out` bounds the index.
"""

import re
from collections.abc import Iterator, Sequence
from itertools import chain
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from lmaudit.corpus.fingerprints import HashTable, Indices, hash_windows
from lmaudit.corpus.partition import Partition
from lmaudit.corpus.short_duplicates import ShortDuplicateDetector

WINDOW = 12
MIN_SHARED = 18
"""A shorter match is never evidence of copying."""
MIN_EMBEDDED = 60
"""The shortest match that counts between documents of very different lengths."""
PASSAGE_FRACTION, PASSAGE_RANGE = 0.2, (1_000, 10_000)
"""One alignment counts by itself if it is this fraction of the held-out document, clipped to this range."""
MAX_EDITED_WORDS = 2
"""A copy of a short document may lack this many of its words, or a quarter of them."""
MAX_RARE_DOCUMENTS = 8
"""A window that occurs in more of the sampled documents is common, such as a site's footer."""
TEMPLATE_FRACTION = 0.25
"""A window in a larger fraction of both held-out and training documents is a template, and is ignored."""
MAX_FINGERPRINTS = 3_000_000
"""The size of one index, which then takes about 400 MB at its peak."""

_STRIDE_BYTES = 128
_MIN_ALIGNMENT = 36
_MAX_OFFSET_GAP = 16
_SAMPLE_BYTES = 3_000_000
_BATCH_BYTES = 1 << 16
_IGNORED_BYTES = b" \t\n\r\v\f" + bytes(range(0xC0, 0x100))
_LOWERCASE = bytes(range(256)).lower()
# The alphabets from Devanagari to Georgian have two bytes that only select the script.
_SCRIPT_PREFIX = re.compile(rb"[\xe0\xe1].")

Mask = NDArray[np.bool_]


def normalize_text(text: bytes) -> bytes:
    if b"\xe0" in text or b"\xe1" in text:
        text = _SCRIPT_PREFIX.sub(b"", text)
    return text.translate(_LOWERCASE, _IGNORED_BYTES)


def _hash_words(document: str) -> set[int]:
    return set(map(hash, re.findall(r"\w+", document.lower())))


class _Batch:
    """Normalized documents, concatenated."""

    def __init__(self, partition: Partition) -> None:
        documents = [normalize_text(document) for document in partition.iter_documents()]
        self.text = b"".join(documents)
        self.lengths = np.fromiter(map(len, documents), np.intp, len(documents))
        self.ends = np.cumsum(self.lengths)

    def iter_hashes(self) -> Iterator[tuple[int, NDArray[np.uint64]]]:
        """Yield the window hashes in chunks of bounded size, each with its start position."""
        for start in range(0, len(self.text), 4 * _BATCH_BYTES):
            yield start, hash_windows(self.text[start : start + 4 * _BATCH_BYTES + WINDOW - 1], WINDOW)

    def iter_matches(self, table: HashTable) -> Iterator[tuple[Indices, Indices, Indices]]:
        """Yield the document, position and slot in `table` of the windows that are in `table`."""
        for start, hashes in self.iter_hashes():
            positions, slots = table.find_matches(hashes)
            positions += start
            documents = np.searchsorted(self.ends, positions, "right")
            is_inside = positions + WINDOW <= self.ends[documents]
            yield documents[is_inside], positions[is_inside], slots[is_inside]


def split_held_out(partitions: Sequence[Partition]) -> list[list[Partition]]:
    """Return interleaved shards of `partitions`, each with about `MAX_FINGERPRINTS` windows at most."""
    sizes = np.concatenate([partition.document_bytes for partition in partitions])
    fingerprint_count = int((sizes // np.minimum(1 + sizes // _STRIDE_BYTES, WINDOW)).sum())
    shard_count = 1 + fingerprint_count // MAX_FINGERPRINTS
    return [
        [partition.select(slice(index, None, shard_count)) for partition in partitions]
        for index in range(shard_count)
    ]


class HeldOutIndex:
    """Fingerprints of the held-out documents, in order of document and position."""

    def __init__(self, partitions: Sequence[Partition]) -> None:
        self.partitions = partitions
        hashes, lengths, positions = [np.empty(0, np.uint64)], [], [np.empty(0, np.intp)]
        for document in chain.from_iterable(partition.iter_documents() for partition in partitions):
            text = normalize_text(document)
            stride = min(1 + len(text) // _STRIDE_BYTES, WINDOW)
            distinct, first = np.unique(hash_windows(text, WINDOW)[::stride], return_index=True)
            order = np.argsort(first)
            hashes.append(distinct[order])
            positions.append(first[order] * stride)
            lengths.append(len(text))
        self.lengths = np.array(lengths, np.intp)
        self.documents = np.repeat(np.arange(len(lengths), dtype=np.int32), list(map(len, hashes[1:])))
        self.positions = np.concatenate(positions, dtype=np.int32)
        all_hashes = np.concatenate(hashes)
        del hashes, positions
        self.postings = np.argsort(all_hashes, kind="stable").astype(np.int32)
        all_hashes.sort()
        self.posting_starts = np.flatnonzero(_mark_run_starts(all_hashes))
        self.posting_counts = np.diff(self.posting_starts, append=len(all_hashes))
        self.table = HashTable(all_hashes[self.posting_starts])
        self.frequencies, self.sample_size = self.count_documents(partitions)

    def count_documents(self, partitions: Sequence[Partition]) -> tuple[NDArray[np.int32], int]:
        """Return how many sampled documents contain each hash of `table`, and the size of the sample."""
        frequencies, sample_size = np.zeros(len(self.table.hashes), np.int32), 0
        for partition in partitions:
            sample = partition.shuffle(0)
            sample = sample.select(slice(max(16, len(sample.take_prefix(_SAMPLE_BYTES // len(partitions))))))
            sample_size += len(sample)
            for part in sample.split_batches(_BATCH_BYTES):
                matches = _Batch(part).iter_matches(self.table)
                keys = _merge_keys([_pack(documents, slots) for documents, _, slots in matches])
                np.add.at(frequencies, keys & 0xFFFFFFFF, np.int32(1))
        return frequencies, sample_size

    def hash_words(self, document: int) -> set[int]:
        for partition in self.partitions:
            if document < len(partition):
                break
            document -= len(partition)
        return _hash_words(partition[document])

    def expand_to_fingerprints(self, slot_mask: Mask) -> Mask:
        mask = np.empty(len(self.postings), bool)
        mask[self.postings] = np.repeat(slot_mask, self.posting_counts)
        return mask

    def measure_coverage(self, mask: Mask) -> NDArray[np.float64]:
        """Return the bytes of each held-out document that the fingerprints in `mask` cover."""
        documents = self.documents[mask]
        covered = _count_new_bytes(documents, self.positions[mask])
        return np.bincount(documents, covered, len(self.lengths)).astype(np.float64)


class _Pairs(NamedTuple):
    """One row for each training document and held-out document that have an alignment."""

    training: Indices
    held_out: Indices
    shared_bytes: NDArray[np.float64]


class NearDuplicateDetector:
    """Compares documents with `index`. A sample of `training` decides which windows are common."""

    def __init__(self, index: HeldOutIndex, training: Partition) -> None:
        self.index, self.short_detector = index, ShortDuplicateDetector(index.partitions, training)
        frequencies, sample_size = index.count_documents([training])
        is_template = (frequencies > max(1, TEMPLATE_FRACTION * sample_size)) & (
            index.frequencies > max(1, TEMPLATE_FRACTION * index.sample_size)
        )
        is_common = is_template | (frequencies + index.frequencies > MAX_RARE_DOCUMENTS)
        is_common |= index.posting_counts > MAX_RARE_DOCUMENTS
        self.is_rare = index.expand_to_fingerprints(~is_common)
        self.rare_bytes = index.measure_coverage(self.is_rare)
        is_specific = index.expand_to_fingerprints(~is_template)
        self.specific_bytes = index.measure_coverage(is_specific)
        # A document with many copies has few rare windows, so its common windows are matched too. If many
        # documents are like that, they are instances of templates.
        is_popular = (self.rare_bytes < 0.5 * self.specific_bytes) & (self.specific_bytes >= MIN_EMBEDDED)
        self.is_popular = is_popular & (is_popular.sum() <= max(1, TEMPLATE_FRACTION * len(is_popular)))
        is_searched = self.is_rare | (is_specific & self.is_popular[index.documents])
        # Bounded posting lists keep the time linear.
        slots = np.repeat(np.arange(len(is_common), dtype=np.int32), index.posting_counts)
        slots, self.postings = slots[is_searched[index.postings]], index.postings[is_searched[index.postings]]
        self.posting_starts = np.flatnonzero(_mark_run_starts(slots))
        self.posting_counts = np.diff(self.posting_starts, append=len(slots)).clip(max=MAX_RARE_DOCUMENTS)
        self.table = HashTable(index.table.hashes[slots[self.posting_starts]])

    def iter_flags(self, partition: Partition) -> Iterator[bool]:
        """Yield, for each document of `partition` in order, whether it is a near-duplicate."""
        for part in partition.split_batches(_BATCH_BYTES):
            batch = _Batch(part)
            flags = self.short_detector.compute_flags(part)
            aligned = [self._align(*matches, flags) for matches in batch.iter_matches(self.table)]
            self._classify_pairs(_merge_keys(aligned), part, batch.lengths, flags)
            yield from flags.tolist()

    def _align(self, documents: Indices, positions: Indices, slots: Indices, flags: Mask) -> Indices:
        """Return the (document, fingerprint) keys in long alignments. Set `flags` for a whole passage."""
        index, counts = self.index, self.posting_counts[slots]
        ranks = np.arange(counts.sum()) - np.repeat(np.cumsum(counts) - counts, counts)
        fingerprints = self.postings[np.repeat(self.posting_starts[slots], counts) + ranks]
        pairs = _pack(np.repeat(documents, counts), index.documents[fingerprints])
        offsets = np.repeat(positions, counts) - index.positions[fingerprints]
        order = np.lexsort((offsets, pairs))
        pairs, offsets, fingerprints = pairs[order], offsets[order], fingerprints[order]
        is_start = _mark_run_starts(pairs)
        is_start[1:] |= np.diff(offsets) > _MAX_OFFSET_GAP
        keys = _merge_keys([_pack(np.cumsum(is_start) - 1, fingerprints)])
        alignments, fingerprints, pairs = keys >> 32, keys & 0xFFFFFFFF, pairs[is_start]
        new_bytes = _count_new_bytes(alignments, index.positions[fingerprints])
        rare_bytes = np.bincount(alignments, new_bytes * self.is_rare[fingerprints], len(pairs))
        passage_bytes = (PASSAGE_FRACTION * index.lengths[pairs & 0xFFFFFFFF]).clip(*PASSAGE_RANGE)
        flags[pairs[rare_bytes >= passage_bytes] >> 32] = True
        minimum = np.minimum(_MIN_ALIGNMENT, 0.2 * self.specific_bytes[pairs & 0xFFFFFFFF])
        is_kept = (np.bincount(alignments, new_bytes, len(pairs)) >= minimum)[alignments]
        return _pack(pairs[alignments[is_kept]] >> 32, fingerprints[is_kept])

    def _sum_pairs(self, keys: Indices) -> _Pairs:
        fingerprints = keys & 0xFFFFFFFF
        pairs = _pack(keys >> 32, self.index.documents[fingerprints])
        is_start = _mark_run_starts(pairs)
        new_bytes = _count_new_bytes(pairs, self.index.positions[fingerprints])
        shared_bytes = np.bincount(np.cumsum(is_start) - 1, new_bytes).astype(np.float64)
        return _Pairs(pairs[is_start] >> 32, pairs[is_start] & 0xFFFFFFFF, shared_bytes)

    def _classify_pairs(self, keys: Indices, part: Partition, lengths: Indices, flags: Mask) -> None:
        """Set `flags` for the training documents that share enough with one held-out document."""
        training, held_out, shared = self._sum_pairs(keys[self.is_rare[keys & 0xFFFFFFFF]])
        length, held_out_length = lengths[training], self.index.lengths[held_out]
        is_half = shared >= 0.5 * self.rare_bytes[held_out]
        # Two edits can break half of the windows of a short document.
        fraction = np.where(held_out_length < 2 * MIN_EMBEDDED, 0.4, 0.5)
        is_copy = (shared >= MIN_SHARED) & (shared >= fraction * self.specific_bytes[held_out])
        is_copy &= length <= held_out_length + 4 * shared
        # A stock phrase can share as many windows, but not the other words.
        is_doubtful = is_copy & (shared < np.minimum(MIN_EMBEDDED, 0.75 * self.specific_bytes[held_out]))
        for pair in np.flatnonzero(is_doubtful).tolist():
            words, training_words = self.index.hash_words(held_out[pair]), _hash_words(part[training[pair]])
            is_copy[pair] = len(words - training_words) <= max(MAX_EDITED_WORDS, len(words) / 4)
        is_embedded = (shared >= MIN_EMBEDDED) & (is_half | (shared >= 0.5 * length))
        flags[training[is_copy | is_embedded]] = True

        training, held_out, shared = self._sum_pairs(keys)
        is_copy = self.is_popular[held_out] & (shared >= 0.75 * self.specific_bytes[held_out])
        template_bytes = self.index.lengths[held_out] - self.specific_bytes[held_out]
        flags[training[is_copy & (shared >= 0.5 * (lengths[training] - template_bytes))]] = True


def _pack(high: NDArray[Any], low: NDArray[Any]) -> Indices:
    """Return keys that sort by `high`, then by `low`, which is below 2**32."""
    return np.asarray(high.astype(np.intp) << 32 | low)


def _merge_keys(parts: Sequence[Indices]) -> Indices:
    """Return the sorted distinct values of `parts`."""
    keys = np.sort(np.concatenate([np.empty(0, np.intp), *parts]))
    return keys[_mark_run_starts(keys)]


def _mark_run_starts(values: NDArray[Any]) -> Mask:
    is_start = np.ones(len(values), bool)
    is_start[1:] = values[1:] != values[:-1]
    return is_start


def _count_new_bytes(groups: NDArray[Any], positions: NDArray[Any]) -> NDArray[Any]:
    """Return the bytes that each window adds to its group's coverage. `positions` ascend within a group."""
    return np.where(_mark_run_starts(groups), WINDOW, np.diff(positions, prepend=0).clip(max=WINDOW))
