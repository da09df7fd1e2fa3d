"""The BPE trainer: repeatedly merge the pair with the highest weighted count.

The text is an array of symbols. A token stores its id in its first and last symbol, so both neighbours are
found in O(1), and its first symbol also stores the pair that starts there. A pair gets all its occurrences
when the newer of its two tokens is created, and can only lose them afterwards. So its positions are one
sorted slice of a position buffer, written once and validated on use, and the heap is corrected lazily. For
the same reason a pair that starts below `min_count` is not indexed; `min_count` is lowered when none is left.

A replacement removes one token and adds at most two positions. For n tokens, time is O(n) plus the heap, and
memory is 8n bytes of symbols, at most 12n of positions, and 4n while an index of merged tokens is built.
"""

import mmap
from collections.abc import Sequence
from functools import partial, reduce
from heapq import heapify, heappop, heappush
from typing import NamedTuple

import numpy as np

from lmaudit.jit import PREFETCH_DISTANCE, Array, compile_kernel, prefetch
from lmaudit.progress import open_progress_bar
from lmaudit.tokenization.threads import call_interruptibly

SEPARATOR = -1
"""The token between pretokens, and the pair at a position where no indexed pair starts."""
TOKEN, PAIR = 0, 1
WEIGHTED_COUNT, KEY, START, END = 0, 1, 2, 3
WEIGHT, POSITION_COUNT, PAIR_INDEX = 0, 1, 2
INACTIVE = -1
"""The weighted count of a pair that was merged or can never be."""
MIN_COUNTS = (16, 2, 0)
BYTE_TYPES = (1,) * 256
MAX_TOKEN_BYTES = 65_535
"""tokenizers 1.x loads no longer token, so a pair that would create one is skipped."""
_HASH_BASE = 0x9E3779B97F4A7C15
_MAX_ALLOCATED_PAIRS = 1 << 26


class Streams(NamedTuple):
    """The weights of two streams in a pair's count. Only pairs in the first stream are candidates."""

    first_length: int
    first_weight: int = 1
    second_weight: int = 1


class Text(NamedTuple):
    symbols: Array
    counts: Array
    """The count of the pretoken at each position. The last entry applies to all later positions."""
    spans: Array
    """The number of symbols that each type covers. The last entry is that of SEPARATOR."""
    streams: Streams


class Index(NamedTuple):
    min_count: int
    position_buffer: Array
    pairs: Array
    """WEIGHTED_COUNT, KEY (left id << 32 | right id), and the START and END in `position_buffer`."""
    used: Array
    """The used lengths of `pairs` and `position_buffer`."""
    neighbour_counts: Array
    """A buffer, by neighbouring type: WEIGHT, POSITION_COUNT, and the allocated PAIR_INDEX."""
    neighbours: Array


class Types(NamedTuple):
    """Properties of each type's bytes. The hash is polynomial, so that of a concatenation takes O(1)."""

    lengths: Array
    hashes: Array
    powers: Array
    """`_HASH_BASE` to the power of each length."""
    reserved_hashes: Array
    """Sorted. No new type may have one of these."""


def learn_merges(
    tokens: Array,
    counts: Array,
    type_bytes: Sequence[int],
    limit: int,
    streams: Streams | None = None,
    *,
    existing_tokens: Sequence[bytes] = (),
) -> tuple[Array, Array]:
    """Return up to `limit` merges, as (left, right) rows, and their applied counts.

    `tokens` holds the pretokens, with a SEPARATOR before, between and after them. `type_bytes` has the
    length of each existing type, and new ids follow those. If `existing_tokens` has the bytes of each
    existing type, a pair that would create one of them again is skipped.
    """
    types, limit = len(type_bytes), min(limit, len(tokens))
    properties = _describe_types(type_bytes, existing_tokens, types + limit)
    streams = streams or Streams(len(tokens))
    symbols = np.empty((len(tokens), 2), np.int32)
    symbols[:, TOKEN] = tokens
    text = Text(symbols, counts, np.ones(types + limit + 1, np.int32), streams)
    merges = np.empty((limit, 3), np.int64)
    merge_count = 0
    with open_progress_bar("Merging", None, " merges") as bar:
        for min_count in MIN_COUNTS:
            if merge_count == limit:
                break
            index, stop = (
                call_interruptibly(partial(_build_index, text, min_count, types + merge_count)),
                merge_count,
            )
            # The kernel returns periodically, to update the progress bar.
            while merge_count == stop < limit:
                stop = min(limit, 4 * merge_count + 16)
                merge_count = call_interruptibly(
                    partial(_merge_pairs, text, index, properties, types, merges[:stop], merge_count)
                )
                bar.update(merge_count - bar.n)
            del index
    return merges[:merge_count, :2].astype(np.int32), merges[:merge_count, 2].copy()


def _describe_types(type_bytes: Sequence[int], existing_tokens: Sequence[bytes], capacity: int) -> Types:
    lengths, hashes, powers = np.zeros(capacity, np.int32), *np.zeros((2, capacity), np.uint64)
    lengths[: len(type_bytes)] = type_bytes
    for index, token in enumerate(existing_tokens):
        hashes[index] = reduce(lambda digest, byte: (digest * _HASH_BASE + byte + 1) % 2**64, token, 0)
        powers[index] = pow(_HASH_BASE, len(token), 2**64)
    return Types(lengths, hashes, powers, np.sort(hashes[: len(existing_tokens)]))


def _build_index(text: Text, min_count: int, types: int) -> Index:
    """Index the pairs that count at least `min_count` times the least count, in the heavier stream's units.

    NumPy allocates, because it asks for huge pages. Pages that are never written cost nothing, so the worst
    case is reserved.
    """
    type_counts = np.zeros(types + 1, np.int64)
    tokens = len(text.symbols) if types == 256 else _count_tokens(text, type_counts)
    unit = max(1, int(text.counts.min())) * max(text.streams.first_weight, text.streams.second_weight)
    index = Index(
        min_count=min_count * unit,
        position_buffer=np.empty(3 * tokens, np.int32),
        pairs=_reserve_pairs(3 * tokens // max(1, min_count // int(text.counts.max()))),
        used=np.zeros(2, np.int64),
        neighbour_counts=np.zeros((len(text.spans), 3), np.int64),
        neighbours=np.empty(len(text.spans), np.int64),
    )
    if types == 256:
        _index_bytes(text, index, np.zeros((256 * 256, 3), np.int64))
    else:
        _index_tokens(text, index, np.cumsum(type_counts) - type_counts, np.empty(tokens, np.int32))
    return index


def _reserve_pairs(pair_count: int) -> Array:
    """Linux refuses an ordinary allocation larger than its memory, even if little of it will be written."""
    if pair_count <= _MAX_ALLOCATED_PAIRS:
        return np.empty((pair_count, 4), np.int64)
    buffer = mmap.mmap(-1, 32 * pair_count, mmap.MAP_PRIVATE | mmap.MAP_NORESERVE)
    return np.frombuffer(buffer, np.int64).reshape(-1, 4)


@compile_kernel
def _merge_pairs(
    text: Text, index: Index, properties: Types, types: int, merges: Array, merge_count: int
) -> int:
    """Fill `merges` while the best pair reaches `index.min_count`. Return the new `merge_count`."""
    min_count, pairs = index.min_count, index.pairs
    heap = [
        (-pairs[pair, WEIGHTED_COUNT], pairs[pair, KEY], pair)
        for pair in range(index.used[0])
        if pairs[pair, WEIGHTED_COUNT] >= min_count
    ]
    heapify(heap)
    while heap and merge_count < len(merges):
        negated_count, key, pair = heappop(heap)
        weighted_count = pairs[pair, WEIGHTED_COUNT]
        if weighted_count != -negated_count:
            if weighted_count >= min_count:
                heappush(heap, (-weighted_count, key, pair))
            continue
        positions = index.position_buffer[pairs[pair, START] : pairs[pair, END]]
        pairs[pair, WEIGHTED_COUNT] = INACTIVE
        left, right, new = key >> 32, key & 0xFFFFFFFF, types + merge_count
        if not _define_type(properties, left, right, new) or not _is_candidate(text, pair, positions):
            continue
        text.spans[new] = text.spans[left] + text.spans[right]
        replaced, applied = _replace_pair(text, pairs, pair, positions, left, new)
        merges[merge_count, 0], merges[merge_count, 1], merges[merge_count, 2] = left, right, applied
        merge_count += 1
        first_new = index.used[0]
        for step in (-1, np.int64(text.spans[new])):
            _add_pairs(text, index, new, positions[:replaced], step)
        for pair in range(first_new, index.used[0]):
            heappush(heap, (-pairs[pair, WEIGHTED_COUNT], pairs[pair, KEY], pair))
    return merge_count


@compile_kernel
def _define_type(properties: Types, left: int, right: int, new: int) -> bool:
    """Set the properties of `new`, and return whether that type is allowed."""
    lengths, hashes, powers, reserved_hashes = properties
    lengths[new] = lengths[left] + lengths[right]
    hashes[new], powers[new] = hashes[left] * powers[right] + hashes[right], powers[left] * powers[right]
    low, high = 0, len(reserved_hashes)
    while low < high:
        middle = (low + high) // 2
        if reserved_hashes[middle] == hashes[new]:
            return False
        low, high = (middle + 1, high) if reserved_hashes[middle] < hashes[new] else (low, middle)
    return bool(lengths[new] <= MAX_TOKEN_BYTES)


@compile_kernel
def _count_tokens(text: Text, type_counts: Array) -> int:
    position = total = 0
    while position < len(text.symbols):
        token = text.symbols[position, TOKEN]
        type_counts[token] += 1
        total += 1
        position += text.spans[token]
    return total


@compile_kernel
def _index_bytes(text: Text, index: Index, neighbour_counts: Array) -> None:
    """Index pairs of bytes in two sequential passes; all of them fit in `neighbour_counts`."""
    symbols, counts, _, streams = text
    min_count, position_buffer, pairs, used, _, _ = index
    for position in range(len(symbols) - 1):
        byte_pair = symbols[position, TOKEN] << 8 | symbols[position + 1, TOKEN]
        if byte_pair >= 0:
            neighbour_counts[byte_pair, WEIGHT] += counts[
                min(position, len(counts) - 1)
            ] * _get_stream_weight(streams, position)
            neighbour_counts[byte_pair, POSITION_COUNT] += 1
    for byte_pair in range(len(neighbour_counts)):
        left, right, weighted_count, position_count = (
            byte_pair >> 8,
            byte_pair & 0xFF,
            neighbour_counts[byte_pair, WEIGHT],
            neighbour_counts[byte_pair, POSITION_COUNT],
        )
        is_indexed = position_count > 0 and weighted_count >= min_count
        neighbour_counts[byte_pair, PAIR_INDEX] = (
            _allocate_pair(pairs, used, left, right, weighted_count, position_count)
            if is_indexed
            else SEPARATOR
        )
    symbols[-1, PAIR] = SEPARATOR
    for position in range(len(symbols) - 1):
        byte_pair = symbols[position, TOKEN] << 8 | symbols[position + 1, TOKEN]
        pair = symbols[position, PAIR] = (
            neighbour_counts[byte_pair, PAIR_INDEX] if byte_pair >= 0 else SEPARATOR
        )
        if pair != SEPARATOR:
            position_buffer[pairs[pair, END]] = position
            pairs[pair, END] += 1


@compile_kernel
def _index_tokens(text: Text, index: Index, cursors: Array, by_type: Array) -> None:
    """Sort the tokens by type, starting each type at its cursor, and index the pair that each one begins."""
    symbols, spans = text.symbols, text.spans
    position = 0
    while position < len(symbols):
        token = symbols[position, TOKEN]
        by_type[cursors[token]] = position
        cursors[token] += 1
        symbols[position, PAIR] = SEPARATOR
        position += spans[token]
    start = 0
    for token, end in enumerate(cursors[:SEPARATOR]):
        _add_pairs(text, index, token, by_type[start:end], np.int64(spans[token]))
        start = end


@compile_kernel
def _add_pairs(text: Text, index: Index, token: int, positions: Array, step: int | np.int64) -> None:
    """Index the pairs of `token` at `positions` with the neighbour at offset `step`: -1, or its span."""
    symbols, counts, spans, streams = text
    min_count, position_buffer, pairs, used, neighbour_counts, neighbours = index
    on_left = step < 0
    # A token beside itself is one pair, so it is counted on the right only.
    skipped = token if on_left else SEPARATOR
    distinct = 0
    for offset, position in enumerate(positions):
        prefetch(symbols, positions[min(offset + PREFETCH_DISTANCE, len(positions) - 1)] + step)
        other = symbols[position + step, TOKEN]
        if other not in (SEPARATOR, skipped):
            if neighbour_counts[other, POSITION_COUNT] == 0:
                neighbours[distinct] = other
                distinct += 1
            neighbour_counts[other, WEIGHT] += counts[min(position, len(counts) - 1)] * _get_stream_weight(
                streams, position
            )
            neighbour_counts[other, POSITION_COUNT] += 1
    for other in neighbours[:distinct]:
        left, right = (other, token) if on_left else (token, other)
        weighted_count, position_count = (
            neighbour_counts[other, WEIGHT],
            neighbour_counts[other, POSITION_COUNT],
        )
        neighbour_counts[other, PAIR_INDEX] = (
            _allocate_pair(pairs, used, left, right, weighted_count, position_count)
            if weighted_count >= min_count
            else SEPARATOR
        )
        neighbour_counts[other, WEIGHT] = neighbour_counts[other, POSITION_COUNT] = 0
    for offset, position in enumerate(positions):
        prefetch(symbols, positions[min(offset + PREFETCH_DISTANCE, len(positions) - 1)] + step)
        other = symbols[position + step, TOKEN]
        if other not in (SEPARATOR, skipped) and neighbour_counts[other, PAIR_INDEX] != SEPARATOR:
            pair = neighbour_counts[other, PAIR_INDEX]
            start = position - spans[other] if on_left else position
            symbols[start, PAIR] = pair
            position_buffer[pairs[pair, END]] = start
            pairs[pair, END] += 1


@compile_kernel
def _allocate_pair(
    pairs: Array, used: Array, left: int, right: int, weighted_count: int, position_count: int
) -> int:
    """Return the index of a new pair, with capacity for `position_count` positions."""
    pair: int = used[0]
    pairs[pair, WEIGHTED_COUNT], pairs[pair, KEY] = weighted_count, left << 32 | right
    pairs[pair, START] = pairs[pair, END] = used[1]
    used[0] += 1
    used[1] += position_count
    return pair


@compile_kernel
def _replace_pair(
    text: Text, pairs: Array, pair: int, positions: Array, left: int, new: int
) -> tuple[int, int]:
    """Replace `pair` from left to right, and move the replaced positions to the front of `positions`.

    Returns the number of positions and the applied count.
    """
    symbols, counts, spans, streams = text
    replaced = applied = 0
    for offset, position in enumerate(positions):
        prefetch(symbols, positions[min(offset + PREFETCH_DISTANCE, len(positions) - 1)])
        if symbols[position, PAIR] != pair:
            continue
        occurrences = counts[min(position, len(counts) - 1)]
        for adjacent in (position - spans[symbols[position - 1, TOKEN]], position + spans[left]):
            if symbols[adjacent, PAIR] != SEPARATOR:
                pairs[symbols[adjacent, PAIR], WEIGHTED_COUNT] -= occurrences * _get_stream_weight(
                    streams, position
                )
                symbols[adjacent, PAIR] = SEPARATOR
        symbols[position, PAIR] = SEPARATOR
        symbols[position, TOKEN] = symbols[position + spans[new] - 1, TOKEN] = new
        positions[replaced] = position
        replaced += 1
        applied += occurrences
    return replaced, applied


@compile_kernel
def _is_candidate(text: Text, pair: int, positions: Array) -> bool:
    for position in positions:
        if text.symbols[position, PAIR] == pair:
            return bool(position < text.streams.first_length)
    return False


@compile_kernel
def _get_stream_weight(streams: Streams, position: int) -> int:
    return streams.first_weight if position < streams.first_length else streams.second_weight


@compile_kernel
def count_types(tokens: Array, counts: Array, types: int) -> Array:
    """Return the count of each of `types` ids in the input of `learn_merges`."""
    type_counts = np.zeros(types, np.int64)
    for position, token in enumerate(tokens):
        if token != SEPARATOR:
            type_counts[token] += counts[min(position, len(counts) - 1)]
    return type_counts
