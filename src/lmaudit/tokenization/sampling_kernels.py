"""Draw one segmentation of a document, pretoken by pretoken.

`symbols` has one value for each byte: the byte, plus 256 if it ends a pretoken. 512 + i stands for the added
token `added_ids[i]`. In a kernel, `random` is Numba's own generator, with one state for each thread.
"""

import heapq
import math
import random
from collections.abc import Mapping

import numpy as np

from lmaudit.jit import Array, compile_kernel

_LAST_BYTE, _ADDED_TOKEN = 256, 512
_FALLBACK = -1


def build_lookup_table(values: Mapping[int, int]) -> Array:
    """Return the sorted keys of `values` in row 0, and their values in row 1."""
    return np.ascontiguousarray(np.array(sorted(values.items()), np.int64).reshape(-1, 2).T)


@compile_kernel
def _look_up(table: Array, key: int) -> int:
    """Return the value of `key` by binary search, or -1."""
    low, high = 0, table.shape[1]
    while low < high:
        middle = (low + high) // 2
        low, high = (middle + 1, high) if table[0, middle] < key else (low, middle)
    return table[1, low] if low < table.shape[1] and table[0, low] == key else -1


@compile_kernel
def _find_pretoken_end(symbols: Array, start: int) -> int:
    end = start + 1
    while end < len(symbols) and symbols[end - 1] < _LAST_BYTE:
        end += 1
    return end


@compile_kernel
def _push_candidate(heap: list[int], ranks: Array, ids: Array, left: int, right: int) -> None:
    rank = _look_up(ranks, ids[left] << 32 | ids[right])
    if rank >= 0:
        heapq.heappush(heap, rank << 32 | left)


@compile_kernel
def sample_bpe(
    symbols: Array, added_ids: Array, seed: int, byte_ids: Array, ranks: Array, results: Array, dropout: float
) -> Array:
    """BPE-dropout: before each merge, every candidate is dropped with probability `dropout`.

    A pretoken is finished when all of its candidates are dropped at once. Its tokens are a linked list, and
    its candidates a heap of `rank << 32 | index`, so a pretoken of n bytes costs O(n log n).
    """
    random.seed(seed)
    ids = np.empty(len(symbols), np.int64)
    following, preceding = np.arange(1, len(symbols) + 1), np.arange(-1, len(symbols) - 1)
    heap, dropped = [0][:0], [0][:0]
    start = 0
    while start < len(symbols):
        end = _find_pretoken_end(symbols, start)
        for index in range(start, end):
            symbol = symbols[index]
            ids[index] = (
                added_ids[symbol - _ADDED_TOKEN] if symbol >= _ADDED_TOKEN else byte_ids[symbol & 255]
            )
            if index > start:
                _push_candidate(heap, ranks, ids, index - 1, index)
        while heap:
            candidate = heapq.heappop(heap)
            rank, left = candidate >> 32, candidate & 0xFFFFFFFF
            right = following[left]
            if ids[left] < 0 or right == end or _look_up(ranks, ids[left] << 32 | ids[right]) != rank:
                continue
            if random.random() < dropout:
                dropped.append(candidate)
                continue
            while dropped:
                heapq.heappush(heap, dropped.pop())
            ids[left], ids[right], following[left] = results[rank], -1, following[right]
            if following[left] < end:
                preceding[following[left]] = left
            for index in (preceding[left], left):
                if index >= start and following[index] < end:
                    _push_candidate(heap, ranks, ids, index, following[index])
        dropped.clear()
        start = end
    return ids[ids >= 0]


@compile_kernel
def sample_unigram(
    symbols: Array,
    added_ids: Array,
    seed: int,
    byte_ids: Array,
    edges: Array,
    node_pieces: Array,
    log_weights: Array,
    fallback_log_weight: float,
) -> Array:
    """Draw each segmentation with a probability proportional to the product of its pieces' weights.

    A backward pass sums the weights of all segmentations of each suffix, and draws each position's first
    piece in proportion to its term of that sum. A forward pass follows those choices.
    """
    random.seed(seed)
    suffix_log_weights = np.zeros(len(symbols) + 1)
    choices, choice_ends = np.full(len(symbols), _FALLBACK), np.arange(1, len(symbols) + 1)
    for start in range(len(symbols) - 1, -1, -1):
        total, node, end = suffix_log_weights[start + 1] + fallback_log_weight, 0, start
        while end < len(symbols) and symbols[end] < _ADDED_TOKEN:
            node = _look_up(edges, node << 8 | symbols[end] & 255)
            if node < 0:
                break
            end, piece = end + 1, node_pieces[node]
            if piece >= 0:
                term = log_weights[piece] + suffix_log_weights[end]
                total = max(total, term) + math.log1p(math.exp(-abs(total - term)))
                if random.random() < math.exp(term - total):
                    choices[start], choice_ends[start] = piece, end
            if symbols[end - 1] >= _LAST_BYTE:
                break
        suffix_log_weights[start] = total
    ids, count, start = np.empty(len(symbols), np.int64), 0, 0
    while start < len(symbols):
        if symbols[start] >= _ADDED_TOKEN:
            ids[count] = added_ids[symbols[start] - _ADDED_TOKEN]
        else:
            ids[count] = byte_ids[symbols[start] & 255] if choices[start] == _FALLBACK else choices[start]
        count, start = count + 1, choice_ends[start]
    return ids[:count]
