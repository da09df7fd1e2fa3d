"""Count what a tokenizer makes of a partition, in one streamed pass."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from lmaudit.corpus import Partition
from lmaudit.store import Store
from lmaudit.tokenization.round_trip import round_trip_batches
from lmaudit.tokenization.tokenizer import Tokenizer

_VERSION = 1


@dataclass(frozen=True)
class Usage:
    partition: Partition
    counts: NDArray[np.int64]
    """The occurrences of each type."""
    document_counts: NDArray[np.int64]
    """The number of documents in which each type occurs."""
    document_tokens: NDArray[np.int64]
    mismatches: NDArray[np.int64]
    """For each document that does not round-trip: its index, and the offset of the first differing byte."""


def measure_usage(tokenizer: Tokenizer, partition: Partition, store: Store) -> Usage:
    def write_entry(directory: Path) -> None:
        vocab_size = tokenizer.vocab_size
        counts, document_counts = np.zeros((2, vocab_size), np.int64)
        document_tokens, mismatches = [], []
        for batch in round_trip_batches(tokenizer, partition):
            lengths = np.diff(batch.offsets)
            pairs = np.unique(np.repeat(np.arange(len(lengths)) * vocab_size, lengths) + batch.ids)
            counts += batch.counts
            document_counts += np.bincount(pairs % vocab_size, minlength=vocab_size)
            document_tokens.append(lengths)
            mismatches += [(mismatch.document, mismatch.byte) for mismatch in batch.mismatches]
        np.savez(
            directory / "usage.npz",
            counts=counts,
            document_counts=document_counts,
            document_tokens=np.concatenate(document_tokens),
            mismatches=np.array(mismatches, np.int64).reshape(-1, 2),
        )

    cache_key_fields = {"tokenizer": tokenizer.sha256, "partition": partition.sha256, "version": _VERSION}
    with np.load(store.get_or_build("cache/usage", cache_key_fields, write_entry) / "usage.npz") as arrays:
        return Usage(partition, **arrays)
