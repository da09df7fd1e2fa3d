"""Hashes that identify text independently of its document boundaries.

Documents are reduced to case-folded letters and digits and concatenated in source order. The passage hashes
are a content-defined sample of that stream's `WINDOW_BYTES` windows, plus one hash for each short line.
They are stored, so a change to `hash_passages` needs a new file format.
"""

import hashlib
import re
import unicodedata
from collections.abc import Iterable, Iterator
from pathlib import Path

import numpy as np
import xxhash
from numpy.typing import NDArray

from lmaudit.corpus import document_store
from lmaudit.corpus.fingerprints import Hashes, view_words
from lmaudit.corpus.partition import Partition, TextFile

WINDOW_BYTES = 32
MAX_OCCURRENCES = 2
"""A passage that occurs more often in one text is boilerplate, and does not identify that text."""
_BATCH_BYTES = 1 << 20
_JOIN_SAMPLE_BYTES = 200_000
_NON_ALPHANUMERIC = re.compile(r"[\W_]+")
_BOUNDARY = re.compile(r"[A-Za-z0-9]+|.")


def truncate_hashes(hex_digests: Iterable[str]) -> Hashes:
    """Return the first 64 bits of each SHA-256 in `hex_digests`."""
    return np.fromiter((int(digest[:16], 16) for digest in hex_digests), np.uint64)


def hash_passages(partition: Partition) -> Iterator[Hashes]:
    """Yield the passage hashes of `partition`, with duplicates, in batches of bounded size."""
    tail = b""
    for batch in partition.sort_by_offset().split_batches(_BATCH_BYTES):
        lines = [_normalize_line(line) for document in batch for line in document.splitlines()]
        short_lines = (xxhash.xxh3_64_intdigest(line) for line in lines if 0 < len(line) < 2 * WINDOW_BYTES)
        yield np.fromiter(short_lines, np.uint64)
        stream = tail + b"".join(lines)
        for start in range(0, len(stream) - WINDOW_BYTES + 1, _BATCH_BYTES):
            yield _sample_windows(stream[start : start + _BATCH_BYTES + WINDOW_BYTES - 1])
        tail = stream[1 - WINDOW_BYTES :]


def count_passages(partition: Partition) -> tuple[Hashes, NDArray[np.intp]]:
    """Return the sorted distinct passage hashes of `partition`, and the count of each."""
    return np.unique(np.concatenate([np.empty(0, np.uint64), *hash_passages(partition)]), return_counts=True)


def find_shared_passages(passages: Hashes, partitions: Iterable[Partition]) -> NDArray[np.bool_]:
    """Mark the sorted `passages` that occur in `partitions`, and too seldom to be their boilerplate."""
    counts = np.zeros(len(passages), np.int64)
    for partition in partitions if len(passages) else ():
        for hashes in hash_passages(partition):
            indices = np.searchsorted(passages, hashes).clip(max=len(counts) - 1)
            np.add.at(counts, indices[passages[indices] == hashes], 1)
    return (counts > 0) & (counts <= MAX_OCCURRENCES)


def _normalize_line(line: str) -> bytes:
    folded = unicodedata.normalize("NFKC", line).casefold()
    return _NON_ALPHANUMERIC.sub("", folded).encode()


def _sample_windows(stream: bytes) -> Hashes:
    """Return the hashes of one window in eight, selected by value and so independently of offsets.

    Unlike `hash_windows`, which only fills caches, this hash function is part of the receipt format.
    """
    words = view_words(stream)
    hashes = np.zeros(len(stream) - WINDOW_BYTES + 1, np.uint64)
    for offset in range(0, WINDOW_BYTES, 8):
        hashes = (hashes ^ words[offset : offset + len(hashes)]) * np.uint64(0x9E3779B97F4A7C15)
        hashes ^= hashes >> np.uint64(29)
    return hashes.compress(hashes >> np.uint64(61) == 0)


def measure_joined_fraction(partition: Partition, document_hashes: Hashes) -> float:
    """Return the fraction of a sample of `partition` in lines made of whole documents of `document_hashes`.

    It needs no passage hashes, and does not depend on the order in which the documents were joined.
    """
    known_hashes = set(document_hashes.tolist())
    text = "\n".join(partition.take_prefix(_JOIN_SAMPLE_BYTES))[:_JOIN_SAMPLE_BYTES]
    lines = [line for line in dict.fromkeys(text.splitlines()) if line.strip()]
    return sum(len(line) for line in lines if _is_joined(line, known_hashes)) / max(1, sum(map(len, lines)))


def _is_joined(line: str, known_hashes: set[int]) -> bool:
    if int.from_bytes(hashlib.sha256(line.encode()).digest()[:8]) in known_hashes:
        return True
    digest, is_pending, match_count = hashlib.sha256(), False, 0
    for part in _BOUNDARY.findall(line):
        if match_count and not is_pending and not part.isalnum():
            continue
        digest.update(part.encode())
        is_pending = int.from_bytes(digest.digest()[:8]) not in known_hashes
        if not is_pending:
            digest, match_count = hashlib.sha256(), match_count + 1
    return match_count > 0 and not is_pending


def find_cached_documents(document_hashes: Hashes, root: Path) -> tuple[list[Partition], Hashes]:
    """Return the documents of `document_hashes` in the store at `root`, and the hashes that it lacks."""
    partitions = []
    for path in sorted(root.glob(f"cache/corpus/[!.]*/{document_store.INDEX_FILE}")):
        if not len(document_hashes):
            break
        index = np.load(path, mmap_mode="r")
        rows = np.asarray(index[np.isin(index["sha256"][:, 0].astype(np.uint64), document_hashes)])
        if len(rows):
            partitions.append(
                Partition("cached", TextFile(path.with_name(document_store.TEXT_FILE)), rows, [])
            )
            document_hashes = np.setdiff1d(document_hashes, partitions[-1].get_truncated_hashes())
    return partitions, document_hashes


def find_fitting_sample(hex_digests: list[str], sample_hashes: set[str], number: int) -> Hashes:
    """Return the hashes of the largest sample `number` of `hex_digests` whose hash is in `sample_hashes`."""
    shuffled = Partition.from_hashes(hex_digests).shuffle(number).list_document_hashes()
    digest, length = hashlib.sha256(), 0
    for count, document in enumerate(shuffled, 1):
        digest.update(bytes.fromhex(document))
        if digest.hexdigest() in sample_hashes:
            length = count
    return truncate_hashes(shuffled[:length])
