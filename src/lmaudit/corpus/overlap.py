"""How much of the validation text a model could have memorized from its training text.

A byte of `lm_val` is *shared* if it lies in a run of `PASSAGE_BYTES` bytes, inside one document, that also
occurs inside a document of `lm_train`. Every such run of both is hashed to 64 bits. Those of `lm_val` are
sorted once; `lm_train` is looked up in chunks, so memory does not depend on its size.
"""

import json
from collections.abc import Iterator
from dataclasses import asdict, dataclass
from pathlib import Path

import numpy as np

from lmaudit.corpus.fingerprints import HashTable, hash_windows
from lmaudit.corpus.partition import Partition
from lmaudit.progress import open_progress_bar
from lmaudit.store import Store

PASSAGE_BYTES = 128
MAX_CHECKED_BYTES = 10_000_000
_VERSION = 1
_CHUNK_BYTES = 1 << 16
# Neither occurs in UTF-8, so no run that spans two documents can match.
_VALIDATION_SEPARATOR, _TRAINING_SEPARATOR = b"\xfe", b"\xff"


@dataclass(frozen=True)
class Overlap:
    shared_bytes: int
    checked_bytes: int
    """All of `lm_val`, or its first `MAX_CHECKED_BYTES`."""

    @property
    def share(self) -> float:
        return self.shared_bytes / self.checked_bytes


def load_overlap(validation: Partition, training: Partition, store: Store) -> Overlap:
    def build(directory: Path) -> None:
        (directory / "overlap.json").write_text(json.dumps(asdict(measure_overlap(validation, training))))

    cache_key_fields = {"version": _VERSION, "validation": validation.sha256, "training": training.sha256}
    directory = store.get_or_build("cache/overlap", cache_key_fields, build)
    return Overlap(**json.loads((directory / "overlap.json").read_bytes()))


def measure_overlap(validation: Partition, training: Partition) -> Overlap:
    checked = validation.take_prefix(MAX_CHECKED_BYTES)
    checked_bytes = min(checked.text_bytes, MAX_CHECKED_BYTES)
    text = _VALIDATION_SEPARATOR.join(checked.iter_documents())[: checked_bytes + len(checked) - 1]
    if len(text) < PASSAGE_BYTES:
        return Overlap(0, checked_bytes)
    hashes, slots = np.unique(hash_windows(text, PASSAGE_BYTES), return_inverse=True)
    table, is_shared = HashTable(hashes), np.zeros(len(hashes), bool)
    for chunk in _iter_chunks(training):
        is_shared[table.find_matches(hash_windows(chunk, PASSAGE_BYTES))[1]] = True
    starts = np.flatnonzero(is_shared[slots])
    return Overlap(int(np.diff(starts, append=2 * len(text)).clip(max=PASSAGE_BYTES).sum()), checked_bytes)


def _iter_chunks(training: Partition) -> Iterator[bytes]:
    """Yield overlapping chunks of `training` that together contain each of its passages."""
    pending = bytearray()
    with open_progress_bar("Looking for shared passages", training.text_bytes, "B") as bar:
        for document in training.iter_documents():
            pending += document
            pending += _TRAINING_SEPARATOR
            while len(pending) >= _CHUNK_BYTES:
                yield bytes(pending[:_CHUNK_BYTES])
                del pending[: _CHUNK_BYTES - PASSAGE_BYTES + 1]
            bar.update(len(document))
    if len(pending) >= PASSAGE_BYTES:
        yield bytes(pending)
