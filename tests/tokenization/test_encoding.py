import pickle
import random
from importlib import import_module
from importlib.metadata import version

import numpy as np
import pytest
from tokenization.texts import EDGE_CASES, fit_preset, generate_text, write_corpus

from lmaudit.corpus import Partition
from lmaudit.errors import UserError
from lmaudit.store import Store
from lmaudit.tokenization import Merges, compute_unigram_bits, encode, fit_merges, load_tokenizer, round_trip
from lmaudit.tokenization.hf_backend import CompiledTokenizer
from lmaudit.tokenization.patterns import PATTERNS

pytestmark = pytest.mark.both_tokenizers

CONDITIONS = {
    **{name: (name, {}) for name in ("raw", "gpt2", "gpt4", "attach", "unigram", "superbpe", "shrinkage")},
    "bytes": ("bytes", {"vocab_size": 256}),
    "count_one": ("raw", {"stop": "count_one"}),
    "mdl": ("gpt2", {"stop": "mdl"}),
    "custom pattern": ("gpt2", {"pattern": r"\p{L}+|\d{2}"}),
}


@pytest.fixture(scope="module")
def corpus_spec(paragraphs, tmp_path_factory):
    rng = random.Random(1)
    edge_cases = dict.fromkeys(f"x{generate_text(rng)}" for _ in range(150))
    return write_corpus(tmp_path_factory.mktemp("corpus"), tok_fit=[*paragraphs[:40], *edge_cases])


@pytest.fixture(scope="module", params=CONDITIONS)
def tokenizer(request, corpus_spec, tmp_path_factory):
    preset, settings = CONDITIONS[request.param]
    store = Store(tmp_path_factory.mktemp("outputs"))
    return fit_preset(corpus_spec, store, preset, **{"vocab_size": 1200} | settings).tokenizer


def test_any_text_round_trips(tokenizer):
    rng = random.Random(2)
    texts = [*EDGE_CASES, "", *(generate_text(rng) for _ in range(400))]
    # The library's own decoder shares nothing with the table that lmaudit checks by.
    library = CompiledTokenizer(tokenizer.as_tokenizer_json())
    for text, ids in zip(texts, tokenizer.encode(texts), strict=True):
        assert library.decode(ids) == text
        assert tokenizer.decode(ids) == text.encode()
        assert tokenizer.unknown_id not in ids.tolist()
    assert round_trip(tokenizer, Partition.from_texts(texts)).mismatches == []


def test_a_saved_or_pickled_tokenizer_is_the_same(tokenizer, tmp_path):
    expected = [ids.tolist() for ids in tokenizer.encode(EDGE_CASES)]
    tokenizer.save(tmp_path)
    for copy in (load_tokenizer(tmp_path), pickle.loads(pickle.dumps(tokenizer))):
        assert (copy.sha256, copy.vocab_size) == (tokenizer.sha256, tokenizer.vocab_size)
        assert [ids.tolist() for ids in copy.encode(EDGE_CASES)] == expected


@pytest.mark.parametrize(("text", "size"), [("red fox ran", 11), ("é", 2), ("a @-@ b", 7)])
def test_bytes_are_counted_from_the_text(tokenizer, store, text, size):
    encoded = encode(tokenizer, Partition.from_texts([text]), store)
    assert encoded.text_bytes == size == sum(len(tokenizer.token_bytes[index]) for index in encoded.ids)


def test_each_half_of_a_character_is_one_byte():
    tokenizer = Merges.create_empty().to_tokenizer()
    assert [tokenizer.decode([index]) for index in tokenizer.encode(["é"])[0]] == [b"\xc3", b"\xa9"]


@pytest.mark.parametrize("pattern", PATTERNS)
def test_a_million_spaces_are_fitted_and_encoded(pattern, store):
    partition = Partition.from_texts([" " * 1_100_000 + "x"])
    tokenizer = fit_merges(partition, pattern, 1000, store).to_tokenizer()
    encoded = encode(tokenizer, partition, store)
    assert len(encoded.ids) < 300
    assert tokenizer.decode(encoded.ids) == partition.get_document(0)


@pytest.mark.skipif(version("tokenizers").startswith("0."), reason="the engine of 0.23 copes")
def test_a_pattern_that_overflows_is_a_clear_error(store):
    partition = Partition.from_texts(["fine", " " * 1_100_000 + "x"])
    pattern = r"\S+|\s+(?!\S)|\s"
    with pytest.raises(UserError, match=r"Correct tokenizer\.pattern"):
        fit_merges(partition, pattern, 270, store)
    tokenizer = fit_merges(partition.select([0]), pattern, 270, store).to_tokenizer()
    with pytest.raises(UserError, match="could not encode document 2"):
        encode(tokenizer, partition, store)


def test_stored_arrays_equal_direct_encoding(paragraphs, store, monkeypatch):
    monkeypatch.setattr(import_module("lmaudit.tokenization.round_trip"), "_BATCH_BYTES", 3000)
    texts = [*paragraphs[:20], "", "é", *paragraphs[20:40]]
    partition = Partition.from_texts(texts)
    tokenizer = fit_merges(partition, "gpt2", 600, store).to_tokenizer()
    encoded = pickle.loads(pickle.dumps(encode(tokenizer, partition, store)))
    document_ids = tokenizer.encode(texts)
    assert [ids.tolist() for ids in np.split(encoded.ids, encoded.offsets[1:-1])] == [
        ids.tolist() for ids in document_ids
    ]
    assert encoded.counts.tolist() == np.bincount(np.concatenate(document_ids), minlength=600).tolist()
    assert encoded.document_bytes.tolist() == [len(text.encode()) for text in texts]
    token_indices = [index for index, token in enumerate(encoded.ids) for _ in tokenizer.token_bytes[token]]
    assert encoded.find_token_indices(np.arange(encoded.text_bytes)).tolist() == token_indices
    assert len(pickle.dumps(encoded)) < 500


def test_ids_above_65535_are_kept(store):
    text = "".join(random.Random(0).choices([chr(point) for point in range(33, 127)], k=160_000))
    partition = Partition.from_texts([text])
    tokenizer = fit_merges(partition, None, 70_000, store).to_tokenizer()
    encoded = encode(tokenizer, partition, store)
    assert encoded.ids.max() == 69_999
    assert tokenizer.decode(encoded.ids) == text.encode()


def test_the_cache_is_keyed_by_content_and_rebuilds_corrupt_entries(store):
    tokenizer = Merges.create_empty().to_tokenizer()
    first = encode(tokenizer, Partition.from_texts(["abc"]), store)
    assert encode(tokenizer, Partition.from_texts(["abd"]), store).ids.tolist() == list(b"abd")
    (first.directory / "ids").write_bytes(bytes(6))
    assert encode(tokenizer, Partition.from_texts(["abc"]), store).ids.tolist() == list(b"abc")


def test_unigram_bits_add_one_half_to_each_count():
    assert compute_unigram_bits([3, 0, 1, 2]) == pytest.approx(-np.log2(np.array([3.5, 0.5, 1.5, 2.5]) / 8))
