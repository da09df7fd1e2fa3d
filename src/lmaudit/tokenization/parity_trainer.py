"""The trainer of parity-aware BPE: each merge is the most frequent pair of the worst-compressed domain.

The text is a doubly linked list of tokens. An entry is one pair in one domain, with its count and a chain of
the positions where it was created. Chains are validated on use, and each domain's heap is corrected lazily.
A replacement adds at most two positions, so for n tokens time is O(n log n) and memory is O(n).
"""

from collections.abc import Sequence
from functools import partial
from heapq import heappop, heappush
from typing import Any, NamedTuple

import numpy as np

from lmaudit.jit import Array, compile_kernel
from lmaudit.tokenization.bpe.counting import Pretokens
from lmaudit.tokenization.bpe.merges import Merges
from lmaudit.tokenization.bpe.trainer import MAX_TOKEN_BYTES, SEPARATOR, count_types
from lmaudit.tokenization.threads import call_interruptibly

_ID_BITS = 21
"""Enough for `MAX_VOCAB_SIZE`. An entry's key is its domain, its left id and its right id."""
_ID_MASK = (1 << _ID_BITS) - 1
_TOKEN, _PREVIOUS, _NEXT, _DOMAIN, _ENTRY = range(5)
_KEY, _COUNT, _LAST_LINK = range(3)
_NONE = -1


class PairIndex(NamedTuple):
    symbols: Array
    """By position: _TOKEN, _PREVIOUS, _NEXT, _DOMAIN, and the _ENTRY of the pair that starts there."""
    counts: Array
    """The count of the pretoken at each position."""
    entries: Array
    """_KEY, _COUNT, and the _LAST_LINK of the chain."""
    links: Array
    """A position, and the previous link of its chain."""
    link_count: Array


def learn_parity_merges(
    domains: Sequence[Pretokens], sizes: Sequence[int], initial: Merges, limit: int
) -> tuple[Merges, Array, Array]:
    """Extend `initial` to `limit` merges. The worst domain has the most tokens per unit of `sizes`.

    Also returns, by domain, the number of merges that it chose and its final number of tokens.
    """
    tokens = np.concatenate([domain.to_symbols()[0] for domain in domains])
    counts = np.concatenate(
        [np.repeat(np.append(0, domain.counts), np.diff(domain.offsets, prepend=0) + 1) for domain in domains]
    )
    positions = np.arange(len(tokens), dtype=np.int32)
    lengths = [len(domain.text) + len(domain.offsets) for domain in domains]
    domain_indices = np.repeat(np.arange(len(domains), dtype=np.int32), lengths)
    symbols = np.stack((tokens, positions - 1, positions + 1, domain_indices, np.full_like(tokens, _NONE)), 1)
    # Pages that are never written cost nothing, so the worst case is reserved.
    entries, links = (np.empty((3 * len(tokens), width), np.int64) for width in (3, 2))
    index = PairIndex(symbols, counts, entries, links, np.zeros(1, np.int64))
    token_counts = np.array([domain.counts @ np.diff(domain.offsets) for domain in domains])
    merges = np.full((min(limit, len(tokens)), 4), _NONE, np.int64)
    merges[: len(initial), :2] = initial.pairs
    merge_count = call_interruptibly(partial(_merge_pairs, index, merges, token_counts, np.array(sizes)))
    pairs, applied_counts, choosing_domains = np.split(merges[:merge_count], [2, 3], axis=1)
    result = Merges(
        pairs.astype(np.int32), applied_counts.ravel(), count_types(tokens, counts, 256), initial.pattern
    )
    return (
        result,
        np.bincount(choosing_domains[choosing_domains != _NONE], minlength=len(domains)),
        token_counts,
    )


@compile_kernel
def _merge_pairs(index: PairIndex, merges: Array, token_counts: Array, sizes: Array) -> int:
    """Fill the rows of `merges`: left id, right id, applied count, choosing domain. Given ids are kept."""
    entries, type_lengths = index.entries, np.ones(256 + len(merges), np.int64)
    entry_by_key = {np.int64(0): np.int64(0) for _ in range(0)}
    heaps = [[(0, 0, 0) for _ in range(0)] for _ in range(len(sizes))]
    for position in range(len(index.symbols) - 1):
        _add_pair(index, entry_by_key, position)
    queued_count = 0
    for step in range(len(merges)):
        for entry in range(queued_count, len(entry_by_key)):
            key = entries[entry, _KEY]
            length = type_lengths[key >> _ID_BITS & _ID_MASK] + type_lengths[key & _ID_MASK]
            if entries[entry, _COUNT] and length <= MAX_TOKEN_BYTES:
                heappush(heaps[key >> 2 * _ID_BITS], (-entries[entry, _COUNT], key, entry))
        queued_count = len(entry_by_key)
        while merges[step, 0] == _NONE:
            worst = _NONE
            for domain in range(len(sizes)):
                ratio = token_counts[domain] / sizes[domain]
                if len(heaps[domain]) and (worst == _NONE or ratio > token_counts[worst] / sizes[worst]):
                    worst = domain
            if worst == _NONE:
                return step
            negated_count, key, entry = heappop(heaps[worst])
            if entries[entry, _COUNT] == -negated_count:
                merges[step, 0], merges[step, 1] = key >> _ID_BITS & _ID_MASK, key & _ID_MASK
                merges[step, 3] = worst
            elif entries[entry, _COUNT]:
                heappush(heaps[worst], (-entries[entry, _COUNT], key, entry))
        left, right = merges[step, 0], merges[step, 1]
        type_lengths[256 + step], merges[step, 2] = type_lengths[left] + type_lengths[right], 0
        for domain in range(len(sizes)):
            key = (domain << _ID_BITS | left) << _ID_BITS | right
            if key in entry_by_key:
                applied_count = _replace_pair(index, entry_by_key, entry_by_key[key], 256 + step)
                token_counts[domain] -= applied_count
                merges[step, 2] += applied_count
    return len(merges)


@compile_kernel
def _add_pair(index: PairIndex, entry_by_key: Any, position: int | np.int64) -> None:
    """Count the pair that starts at `position`, if there is one."""
    symbols, counts, entries, links, link_count = index
    left, right = symbols[position, _TOKEN], symbols[symbols[position, _NEXT], _TOKEN]
    if left == SEPARATOR or right == SEPARATOR:
        return
    key = (np.int64(symbols[position, _DOMAIN]) << _ID_BITS | left) << _ID_BITS | right
    if key not in entry_by_key:
        entry = len(entry_by_key)
        entry_by_key[key] = entry
        entries[entry, _KEY], entries[entry, _COUNT], entries[entry, _LAST_LINK] = key, 0, _NONE
    entry, link = entry_by_key[key], link_count[0]
    links[link, 0], links[link, 1] = position, entries[entry, _LAST_LINK]
    symbols[position, _ENTRY], entries[entry, _LAST_LINK] = entry, link
    entries[entry, _COUNT] += counts[position]
    link_count[0] += 1


@compile_kernel
def _replace_pair(index: PairIndex, entry_by_key: Any, entry: int | np.int64, new: int) -> int:
    """Replace the pair of `entry` from left to right, and return the applied count."""
    symbols, counts, entries, links, _ = index
    positions, link, applied_count = [], entries[entry, _LAST_LINK], 0
    while link != _NONE:
        positions.append(links[link, 0])
        link = links[link, 1]
    # A chain is written during one merge, from left to right.
    for position in positions[::-1]:
        if symbols[position, _ENTRY] != entry:
            continue
        previous, second = np.int64(symbols[position, _PREVIOUS]), np.int64(symbols[position, _NEXT])
        for start in (previous, position, second):
            if symbols[start, _ENTRY] != _NONE:
                entries[symbols[start, _ENTRY], _COUNT] -= counts[start]
                symbols[start, _ENTRY] = _NONE
        following = symbols[second, _NEXT]
        symbols[position, _TOKEN], symbols[position, _NEXT] = new, following
        symbols[following, _PREVIOUS] = position
        _add_pair(index, entry_by_key, previous)
        _add_pair(index, entry_by_key, position)
        applied_count += counts[position]
    return applied_count
