"""The unigram code length of a held-out text after every merge of a path, exactly.

The merges are applied to the text once, in order, which gives each its applied count there. From then on
the held-out counts are replayed as the fitting counts are.
"""

import math

import numpy as np
from numpy.typing import NDArray

from lmaudit.corpus import Partition
from lmaudit.jit import compile_kernel
from lmaudit.tokenization.bpe.merges import Merges
from lmaudit.tokenization.bpe.pretokenize import count_pretokens

NONE = -1


def compute_heldout_bits(merges: Merges, text: Partition) -> NDArray[np.float64]:
    """Return the bits of `text` under the fitting sample's add-one-half unigram, indexed by merge count."""
    pretokens = count_pretokens(text, merges.pattern)
    multiplicities = np.repeat(pretokens.counts, np.diff(pretokens.offsets))
    byte_counts = np.bincount(pretokens.text, multiplicities, 256).astype(np.int64)
    applied_counts = _apply_merges(
        merges.pairs, pretokens.text.astype(np.int32), pretokens.offsets, multiplicities
    )
    return np.asarray(
        _replay_bits(
            merges.pairs,
            np.concatenate([merges.byte_counts, merges.applied_counts], dtype=np.int64),
            np.concatenate([byte_counts, applied_counts]),
        )
    )


@compile_kernel
def _apply_merges(
    pairs: NDArray[np.integer],
    tokens: NDArray[np.int32],
    offsets: NDArray[np.int64],
    multiplicities: NDArray[np.int64],
) -> NDArray[np.int64]:
    """Return the applied count of each merge in `tokens`, which start as bytes and are merged in place.

    Tokens are a linked list. Each merge has a queue of the positions where its pair has appeared, some of
    them since taken by an earlier merge. A pair appears only while the later of its two types is being
    made, so a queue is in text order and complete before its turn. The work is O(bytes + merges).
    """
    types = 256 + len(pairs)
    ranks = {np.int64(pairs[rank, 0]) * types + pairs[rank, 1]: rank for rank in range(len(pairs))}
    following = np.arange(1, len(tokens) + 1)
    preceding = np.arange(-1, len(tokens) - 1)
    preceding[offsets[:-1]] = NONE
    following[offsets[1:] - 1] = NONE

    # Entry r is the head of merge r's queue. Every byte and each side of every replacement may add one.
    entry_next = np.full(len(pairs) + 3 * len(tokens), NONE)
    entry_position = np.empty(len(entry_next), np.int64)
    queue_tail = np.arange(len(pairs))

    def enqueue(position: int, entry: int) -> int:
        if position == NONE or following[position] == NONE:
            return entry
        pair = np.int64(tokens[position]) * types + tokens[following[position]]
        if pair not in ranks:
            return entry
        rank = ranks[pair]
        entry_position[entry] = position
        entry_next[queue_tail[rank]] = entry
        queue_tail[rank] = entry
        return entry + 1

    free_entry = len(pairs)
    for position in range(len(tokens)):
        free_entry = enqueue(position, free_entry)

    applied_counts = np.zeros(len(pairs), np.int64)
    for rank in range(len(pairs)):
        entry = entry_next[rank]
        while entry != NONE:
            left = entry_position[entry]
            right = following[left]
            if right != NONE and tokens[left] == pairs[rank, 0] and tokens[right] == pairs[rank, 1]:
                tokens[left], tokens[right] = 256 + rank, NONE
                following[left] = following[right]
                if following[left] != NONE:
                    preceding[following[left]] = left
                applied_counts[rank] += multiplicities[left]
                free_entry = enqueue(preceding[left], free_entry)
                free_entry = enqueue(left, free_entry)
            entry = entry_next[entry]
    return applied_counts


@compile_kernel
def _replay_bits(
    pairs: NDArray[np.integer], fitting: NDArray[np.int64], heldout: NDArray[np.int64]
) -> NDArray[np.float64]:
    """Return M log2(N + V/2) - sum of m_d log2(n_d + 1/2), for `fitting` counts n and `heldout` counts m.

    On entry each array holds every type's count at the moment the type is made.
    """
    fitting_total, heldout_total = sum(fitting[:256]), sum(heldout[:256])
    terms = heldout * np.log2(fitting + 0.5)
    total = sum(terms[:256])
    bits = np.empty(len(pairs) + 1)
    bits[0] = heldout_total * math.log2(fitting_total + 128) - total
    for k in range(len(pairs)):
        new = 256 + k
        total += terms[new]
        for part in pairs[k]:
            fitting[part] -= fitting[new]
            heldout[part] -= heldout[new]
            term = heldout[part] * math.log2(fitting[part] + 0.5)
            total += term - terms[part]
            terms[part] = term
        fitting_total -= fitting[new]
        heldout_total -= heldout[new]
        bits[k + 1] = heldout_total * math.log2(fitting_total + (new + 1) / 2) - total
    return bits
