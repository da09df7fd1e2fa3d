"""A direct implementation of BPE, as the reference for the fast trainer."""

from collections import Counter
from fractions import Fraction
from itertools import pairwise

import regex


def pretokenize_documents(documents, pattern):
    """Return the pretokens by Python's `regex`: the matches, and whatever lies between them."""
    if pattern is not None:
        documents = [part for document in documents for part in regex.split(f"({pattern})", document)]
    return [list(part.encode()) for part in documents if part]


def replace_pair(pretoken, pair, new):
    result, index = [], 0
    while index < len(pretoken):
        is_match = tuple(pretoken[index : index + 2]) == tuple(pair)
        result.append(new if is_match else pretoken[index])
        index += 2 if is_match else 1
    return result


def replay_merges(pretokens, pairs):
    """Return the pretokens after the merges, and each merge's applied count."""
    applied = []
    for new, pair in enumerate(pairs, 256):
        before = sum(map(len, pretokens))
        pretokens = [replace_pair(pretoken, pair, new) for pretoken in pretokens]
        applied.append(before - sum(map(len, pretokens)))
    return pretokens, applied


def count_pairs(pretokens):
    return Counter(pair for pretoken in pretokens for pair in pairwise(pretoken))


def fit_merges(pretokens, limit, first_id=256, scoring=(), weights=(Fraction(1), Fraction(0))):
    """Return the merges. With `scoring`, each stream's count has its entry of `weights`."""
    pairs = []
    while len(pairs) < limit and (counts := count_pairs(pretokens)):
        scored = count_pairs(scoring)
        best = min(counts, key=lambda pair: (-weights[0] * counts[pair] - weights[1] * scored[pair], pair))
        pretokens, scoring = (
            [replace_pair(pretoken, best, first_id + len(pairs)) for pretoken in stream]
            for stream in (pretokens, scoring)
        )
        pairs.append(list(best))
    return pairs
