"""Count equal byte strings in a stream.

Each distinct string is one record of 64-bit words: its count, its size, then its bytes. These take at least
two words, so that nearly all strings are compared without a branch. A hash table with linear probing, at most
2/3 full, points to the records. Each batch is hashed before it is looked up, so that slots and records can be
prefetched. Memory is proportional to the distinct strings, not to the stream.

On several cores, each thread counts a group of texts in a table of its own, and the sums are added in the
order of the groups. So the result is the same for any number of threads.
"""

import os
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass

import numpy as np

from lmaudit.corpus.partition import split_into_batches
from lmaudit.errors import UserError
from lmaudit.jit import PREFETCH_DISTANCE, Array, compile_kernel, prefetch
from lmaudit.progress import format_bytes, open_progress_bar
from lmaudit.specs.tokenizer import MAX_FIT_BYTES
from lmaudit.tokenization.bpe.trainer import SEPARATOR
from lmaudit.tokenization.threads import map_batches

_COUNT, _SIZE, _HEADER = 0, 1, 2
_LOW_MASK = 0xFFFFFFFF
"""A slot has the top half of a string's digest above, and the start of its record below. 0 is empty."""
_BATCH_BYTES = 1 << 20
_MAX_GROUP_BYTES = 1 << 25
_RESERVED_STRINGS = 1 << 16
"""Capacity is reserved for this many strings at a time, as if all were new."""


@dataclass(frozen=True)
class Pretokens:
    """Pretoken i is `text[offsets[i]:offsets[i + 1]]`, and occurs `counts[i]` times."""

    text: Array
    offsets: Array
    counts: Array

    @classmethod
    def from_offsets(cls, text: Array, offsets: Array) -> Pretokens:
        return cls(text, offsets, np.ones(len(offsets) - 1, np.int64))

    def select(self, rows: slice) -> Pretokens:
        offsets = self.offsets[rows.start : rows.stop + 1]
        return Pretokens(self.text[offsets[0] : offsets[-1]], offsets - offsets[0], self.counts[rows])

    def to_symbols(self) -> tuple[Array, Array]:
        """Return the arguments `tokens` and `counts` of `learn_merges`."""
        tokens = np.insert(self.text.astype(np.int32, copy=False), self.offsets, SEPARATOR)
        if (self.counts == 1).all():
            return tokens, np.ones(1, np.int64)
        return tokens, np.repeat(self.counts, np.diff(self.offsets) + 1)


class PretokenCounter:
    """The sum of the counts of the pretokens that were added."""

    def __init__(self) -> None:
        self._table, self._records = np.zeros(_RESERVED_STRINGS, np.int64), np.zeros(1, np.int64)
        self._string_count, self._used_words = 0, 1
        self.distinct_bytes = 0

    def add(self, batch: Pretokens) -> None:
        padded = np.concatenate((batch.text, np.zeros(16, np.uint8)))
        words: Array = np.ndarray(len(batch.text) + 9, "<i8", padded, strides=(1,))
        tags = _compute_tags(words, batch.offsets)
        for first in range(0, len(batch.counts), _RESERVED_STRINGS):
            offsets = batch.offsets[first:][: _RESERVED_STRINGS + 1]
            counts = batch.counts[first:][:_RESERVED_STRINGS]
            self._reserve(len(counts), offsets[-1] - offsets[0])
            added_count, added_bytes, self._used_words = _insert_strings(
                words, offsets, counts, tags[first:], self._table, self._records, self._used_words
            )
            self._string_count += added_count
            self.distinct_bytes += added_bytes
            if self.distinct_bytes > MAX_FIT_BYTES:
                raise UserError(
                    f"The distinct pretokens of this text exceed {format_bytes(MAX_FIT_BYTES)}, the limit "
                    "for one fit. Lower tokenizer.fit_bytes, or use a pattern with shorter pretokens."
                )

    def _reserve(self, string_count: int, byte_count: int) -> None:
        if 2 * len(self._table) < 3 * (self._string_count + string_count):
            # Untouched zeros would be read first, which makes the system split its huge pages.
            self._table = _rehash_table(self._table, np.full(2 * len(self._table), 0, np.int64))
        required_words = self._used_words + (_HEADER + 2) * string_count + byte_count // 8
        if len(self._records) < required_words:
            self._records, filled = np.empty(4 * required_words, np.int64), self._records[: self._used_words]
            self._records[: self._used_words] = filled

    def to_pretokens(self) -> Pretokens:
        """Return the distinct pretokens, in order of first occurrence."""
        text, offsets = np.empty(self.distinct_bytes, np.uint8), np.zeros(self._string_count + 1, np.int64)
        counts = _unpack_records(self._records, self._records.view(np.uint8), text, offsets)
        return Pretokens(text, offsets, counts)


def add_counts(parts: Iterable[Pretokens]) -> Pretokens:
    """Return the distinct pretokens of `parts` with their total counts, in order of first occurrence."""
    counter = PretokenCounter()
    for part in parts:
        counter.add(part)
    return counter.to_pretokens()


def iter_group_counts(
    split_rows: Callable[[slice], Pretokens], sizes: Array, description: str = "Counting"
) -> Iterator[Pretokens]:
    """Yield the counts of consecutive groups of texts of `sizes` bytes, computed on all cores.

    `split_rows` returns the pretokens of a slice of the texts.
    """

    def count_group(group: slice) -> tuple[Pretokens, int]:
        batches = split_into_batches(sizes[group], _BATCH_BYTES)
        parts = (split_rows(slice(group.start + rows.start, group.start + rows.stop)) for rows in batches)
        return add_counts(parts), int(sizes[group].sum())

    worker_count, total_bytes = os.process_cpu_count() or 1, int(sizes.sum())
    round_count = 1 + total_bytes // (worker_count * _MAX_GROUP_BYTES)
    group_bytes = max(_BATCH_BYTES, 1 + total_bytes // (worker_count * round_count))
    with open_progress_bar(description, total_bytes, "B") as bar:
        for counts, size in map_batches(count_group, sizes, group_bytes, worker_count):
            yield counts
            bar.update(size)


@compile_kernel
def _read_word(words: Array, offset: int, end: int) -> int:
    """Return up to 8 bytes from `offset`, with those from `end` on set to zero."""
    half = 4 * max(0, min(end - offset, 8))
    return words[np.uint64(offset)] & ~(-1 << half << half)  # type: ignore[no-any-return]


@compile_kernel
def _mix_hash(digest: int, word: int) -> int:
    digest = (digest ^ word) * 0x2545F4914F6CDD1D
    return digest ^ digest >> 29


@compile_kernel
def _compute_tags(words: Array, offsets: Array) -> Array:
    """Return the upper 32 bits of each string's hash, padded with zeros for prefetching."""
    tags = np.zeros(len(offsets) + 2 * PREFETCH_DISTANCE, np.int32)
    for string_index in range(len(offsets) - 1):
        start, end = offsets[string_index], offsets[string_index + 1]
        digest = _mix_hash(
            _mix_hash(end - start, _read_word(words, start, end)), _read_word(words, start + 8, end)
        )
        offset = start + 16
        while offset < end:
            digest, offset = _mix_hash(digest, _read_word(words, offset, end)), offset + 8
        tags[string_index] = _mix_hash(digest, 0) >> 32
    return tags


@compile_kernel
def _insert_strings(
    words: Array, offsets: Array, repeats: Array, tags: Array, table: Array, records: Array, used_words: int
) -> tuple[int, int, int]:
    """Return the number and the total size of the new strings, and the updated `used_words`."""
    mask, added_count, added_bytes = (len(table) - 1) & _LOW_MASK, 0, 0
    for string_index in range(len(repeats)):
        prefetch(table, tags[string_index + 2 * PREFETCH_DISTANCE] & mask)
        prefetch(records, table[tags[string_index + PREFETCH_DISTANCE] & mask] & _LOW_MASK)
        start, end, tag = offsets[string_index], offsets[string_index + 1], np.int64(tags[string_index])
        slot = tag & mask
        while table[slot]:
            record = table[slot] & _LOW_MASK
            if table[slot] >> 32 == tag and records[record + _SIZE] == end - start:
                body = record + _HEADER
                differs = records[body] ^ _read_word(words, start, end)
                differs |= records[body + 1] ^ _read_word(words, start + 8, end)
                offset, stored = start + 16, body + 2
                while offset < end and not differs:
                    differs = records[stored] ^ _read_word(words, offset, end)
                    offset, stored = offset + 8, stored + 1
                if not differs:
                    records[record + _COUNT] += repeats[string_index]
                    break
            slot = (slot + 1) & mask
        else:
            table[slot] = tag << 32 | used_words
            records[used_words + _COUNT], records[used_words + _SIZE] = repeats[string_index], end - start
            used_words += _HEADER
            offset = start
            while offset < max(end, start + 16):
                records[used_words] = _read_word(words, offset, end)
                offset, used_words = offset + 8, used_words + 1
            added_count, added_bytes = added_count + 1, added_bytes + end - start
    return added_count, added_bytes, used_words


@compile_kernel
def _rehash_table(table: Array, new_table: Array) -> Array:
    for entry in table:
        if entry:
            slot = (entry >> 32) & (len(new_table) - 1)
            while new_table[slot]:
                slot = (slot + 1) & (len(new_table) - 1)
            new_table[slot] = entry
    return new_table


@compile_kernel
def _unpack_records(records: Array, record_bytes: Array, text: Array, offsets: Array) -> Array:
    """Fill `text` and `offsets`, and return the count of each string."""
    repeats = np.empty(len(offsets) - 1, np.int64)
    record = 1
    for string_index in range(len(repeats)):
        repeats[string_index], size = records[record + _COUNT], records[record + _SIZE]
        start, body = offsets[string_index], record + _HEADER
        offsets[string_index + 1] = start + size
        for offset in range(size):
            text[np.uint64(start + offset)] = record_bytes[np.uint64(8 * body + offset)]
        record = body + max(2, (size + 7) // 8)
    return repeats
