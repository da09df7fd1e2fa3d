"""With boundary markers, tokens are aligned with the bytes of the original text."""

import numpy as np
import pytest
from tokenization.test_markers_mingram import fit_kind, generate_documents

from lmaudit.corpus import Partition
from lmaudit.tokenization import encode


@pytest.mark.parametrize("settings", [{}, {"marked": "digits", "case_codes": True, "algorithm": "mingram"}])
def test_token_lengths_add_up_to_each_document(settings, store):
    tokenizer, _ = fit_kind("boundary_markers", generate_documents(0), vocab_size=300, **settings)
    partition = Partition.from_texts(generate_documents(1, 200))
    encoded = encode(tokenizer, partition, store)
    indices = np.arange(len(encoded.ids))
    lengths = encoded.get_token_lengths(indices)
    assert np.add.reduceat(lengths, encoded.offsets[:-1]).tolist() == partition.document_bytes.tolist()
    covering_indices = encoded.find_token_indices(np.arange(partition.text_bytes))
    assert covering_indices.tolist() == np.repeat(indices, lengths).tolist()


def test_a_deleted_space_belongs_to_the_next_token(store):
    texts = ["the Cat, (sat", "ON \x01"]
    tokenizer, _ = fit_kind("boundary_markers", texts, marked="punctuation", case_codes=True)
    encoded = encode(tokenizer, Partition.from_texts(texts), store)
    assert encoded.get_token_lengths(np.arange(len(encoded.ids))).tolist() == [3, 4, 1, 2, 3, 2, 1, 1]
    expected = [b" the", b" Cat", b",", b" (", b" sat", b" ON", b" ", b"\x01"]
    assert [tokenizer.token_bytes[index] for index in encoded.ids] == expected
