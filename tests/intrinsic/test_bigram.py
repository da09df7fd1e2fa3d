import math
from collections import Counter

import numpy as np
import pytest
from hypothesis import example, given
from hypothesis import strategies as st

from lmaudit.intrinsic import bigram
from lmaudit.intrinsic.bigram import BigramModel

V = 7
documents = st.lists(st.lists(st.integers(0, V - 2), max_size=30), min_size=1, max_size=5)


def concatenate_documents(documents):
    ids = np.array([token for document in documents for token in document], np.uint16)
    return ids, np.cumsum([0, *map(len, documents)])


def list_bigrams(documents):
    return [pair for document in documents for pair in zip(["start", *document], document, strict=False)]


def compute_reference_bits(train, test, vocab_size):
    counts = Counter(list_bigrams(train))
    ones, twos = (list(counts.values()).count(n) for n in (1, 2))
    discount = ones / (ones + 2 * twos) if ones and twos else 0.5
    bits = 0.0
    for context, token in list_bigrams(test):
        probability = (sum(w == token for _, w in counts) + 0.5) / (len(counts) + vocab_size / 2)
        if after := [count for (v, _), count in counts.items() if v == context]:
            kept = max(counts[context, token] - discount, 0)
            probability = (kept + discount * len(after) * probability) / sum(after)
        bits -= math.log2(probability)
    return bits


@given(documents)
@example([[]])
@example([[0] * 30])
@example([[0, 1, 2, 3]])
def test_probabilities_are_positive_and_normalized(train):
    model = BigramModel.fit(*concatenate_documents(train), V)
    for context in range(V + 1):
        probabilities = model.compute_probabilities(np.full(V, context), np.arange(V))
        assert probabilities.min() > 0
        assert probabilities.sum() == pytest.approx(1, abs=1e-12)


@given(documents, documents, st.sampled_from([1, 3, 1000]))
def test_bits_match_reference_for_any_chunk_size(train, test, chunk):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(bigram, "CHUNK_TOKENS", chunk)
        bits = BigramModel.fit(*concatenate_documents(train), V).compute_bits(*concatenate_documents(test))
    assert bits == pytest.approx(compute_reference_bits(train, test, V))


def test_pairs_of_a_large_vocabulary_do_not_overflow():
    train, test = [[65_535, 65_534, 65_535, 65_534, 0]], [[65_535, 65_534, 65_534, 0]]
    bits = BigramModel.fit(*concatenate_documents(train), 65_536).compute_bits(*concatenate_documents(test))
    assert bits == pytest.approx(compute_reference_bits(train, test, 65_536))
