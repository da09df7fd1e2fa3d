"""All text of the role `tok_fit`, before its cap and its weights, in shards that separate jobs can process.

The candidates are divided into blocks of `BLOCK_BYTES`, and shard i of n has the blocks i, i + n, and so on.
Each block is searched for near-duplicates by itself, so the result does not depend on the number of shards.
"""

import os
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from numpy.typing import ArrayLike, NDArray

from lmaudit.corpus.near_duplicates import HeldOutIndex, NearDuplicateDetector, split_held_out
from lmaudit.corpus.partition import Partition, split_into_batches
from lmaudit.progress import open_progress_bar
from lmaudit.store import Store, compute_cache_key, write_text

BLOCK_BYTES = 1 << 18
_MAX_THREADS = 4
"""The search holds the GIL for part of its time, so more threads add nothing."""
_VERSION = 2

DocumentFilter = Callable[[Partition], ArrayLike]
"""Returns the indices of the documents to remove from a partition."""


@dataclass(frozen=True, eq=False)
class FittingText:
    candidates: Partition
    held_out: Sequence[Partition]
    """Near-duplicates of these are removed. Empty if `candidates` needs no search."""
    store: Store
    filters: tuple[DocumentFilter, ...] = ()

    def select_shard(self, shard: int, shard_count: int) -> Partition:
        """Return one shard, and record `shard_count`, so that `select_all` reuses the work done for it."""
        write_text(self._shard_count_path, str(shard_count))
        return self.candidates.select(self._find_rows(shard, shard_count))

    def select_all(self) -> tuple[Partition, list[Partition]]:
        """Return the whole text, and its shards under the last `shard_count` of `select_shard`."""
        shard_count = int(self._shard_count_path.read_text()) if self._shard_count_path.exists() else 1
        shard_rows = [self._find_rows(shard, shard_count) for shard in range(shard_count)]
        whole = self.candidates.select(np.sort(np.concatenate(shard_rows)))
        return whole, [self.candidates.select(rows) for rows in shard_rows]

    @property
    def _namespace(self) -> str:
        hashes = [partition.sha256 for partition in (self.candidates, *self.held_out)]
        return f"cache/shards/{compute_cache_key({'texts': hashes, 'version': _VERSION})}"

    @property
    def _shard_count_path(self) -> Path:
        return self.store.root / self._namespace / "shard_count"

    def _find_rows(self, shard: int, shard_count: int) -> NDArray[np.intp]:
        def write_entry(directory: Path) -> None:
            blocks = split_into_batches(self.candidates.document_bytes, BLOCK_BYTES)[shard::shard_count]
            np.save(directory / "rows.npy", self._remove_near_duplicates(blocks))

        key_fields = {"shard": shard, "shard_count": shard_count}
        rows: NDArray[np.intp] = np.load(
            self.store.get_or_build(self._namespace, key_fields, write_entry) / "rows.npy"
        )
        for find_removed in self.filters:
            if len(rows):
                rows = np.delete(rows, np.asarray(find_removed(self.candidates.select(rows)), np.intp))
        return rows

    def _remove_near_duplicates(self, blocks: Sequence[slice]) -> NDArray[np.intp]:
        """Return the rows in `blocks` that copy no held-out document."""
        is_kept = np.zeros(len(self.candidates), bool)
        for block in blocks:
            is_kept[block] = True
        for held_out in split_held_out(self.held_out) if self.held_out and blocks else ():
            detector = NearDuplicateDetector(HeldOutIndex(held_out), self.candidates)
            self._clear_near_duplicates(detector, blocks, is_kept)
        return np.flatnonzero(is_kept)

    def _clear_near_duplicates(
        self, detector: NearDuplicateDetector, blocks: Sequence[slice], is_kept: NDArray[np.bool_]
    ) -> None:
        def search_block(block: slice) -> int:
            part = self.candidates.select(block)
            is_kept[block] &= ~np.fromiter(detector.iter_flags(part), bool)
            return part.text_bytes

        thread_count = min(_MAX_THREADS, os.process_cpu_count() or 1)
        total_bytes = sum(int(self.candidates.document_bytes[block].sum()) for block in blocks)
        with (
            open_progress_bar("Searching for near-duplicates", total_bytes, "B") as bar,
            ThreadPoolExecutor(thread_count) as executor,
        ):
            for size in executor.map(search_block, blocks, buffersize=4 * thread_count):
                bar.update(size)
