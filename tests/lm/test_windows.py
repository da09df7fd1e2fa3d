import math

import numpy as np
import pytest
import torch

from lmaudit.corpus import Partition
from lmaudit.lm import scoring
from lmaudit.lm.model import Decoder
from lmaudit.lm.scoring import compute_document_bits
from lmaudit.lm.windows import ScoringWindows, TrainingWindows
from lmaudit.specs import CorpusSpec, ModelSpec, TokenizerSpec
from lmaudit.tokenization import build_tokenizer, encode, open_corpus

SPEC = ModelSpec(width=16, layers=1, mlp_width=32, heads=2)


@pytest.fixture
def get_tokenizer(toy_corpus, store):
    corpus = open_corpus(CorpusSpec.preset("presplit", path=toy_corpus), store)
    return lambda name, **changes: (
        build_tokenizer(TokenizerSpec.preset(name, **changes), corpus, store).tokenizer
    )


@pytest.fixture
def encode_bytes(get_tokenizer, store):
    return lambda texts: encode(get_tokenizer("bytes"), Partition.from_texts(texts), store)


def test_uniform_model_needs_56_bits_for_ten_bytes(encode_bytes):
    windows = ScoringWindows.from_text(encode_bytes(["0123456789"]), context=3)
    assert windows.scored_tokens == 7
    assert compute_document_bits(Decoder(SPEC, 256, 3), windows, torch.float32) == pytest.approx(
        [56], rel=1e-6
    )


def test_padding_rows_get_no_probability(get_tokenizer, store, paragraphs):
    text = encode(get_tokenizer("gpt2", vocab_size=301), Partition.from_texts(paragraphs[:5]), store)
    tokens = np.diff(text.offsets)
    expected = (tokens - np.ceil(tokens / 9)) * math.log2(301)
    assert compute_document_bits(
        Decoder(SPEC, 301, 8), ScoringWindows.from_text(text, 8), torch.float32
    ) == pytest.approx(expected)


@pytest.mark.parametrize("world_size", [1, 2, 5])
def test_batched_sharded_scoring_matches_per_window_scoring(encode_bytes, monkeypatch, world_size):
    texts = ["a", "é", "red fox", "12345678", "123456789", "the quick brown fox\r\njumps over the dog"]
    torch.manual_seed(0)
    model = Decoder(SPEC, 256, 7).double().requires_grad_(False)
    for weight in model.parameters():
        weight.normal_(std=0.4)

    def compute_window_bits(window):
        ids = torch.tensor(list(window))
        log_p = (model(ids[None, :7], torch.float64)[0] @ model.embedding.T).log_softmax(-1)
        return -sum(float(log_p[index, token]) for index, token in enumerate(ids[1:])) / math.log(2)

    expected = [
        sum(compute_window_bits(data[start : start + 8]) for start in range(0, len(data), 8))
        for data in map(str.encode, texts)
    ]
    monkeypatch.setattr(scoring, "CPU_BATCH_TOKENS", 20)
    windows = ScoringWindows.from_text(encode_bytes(texts), 7)
    bits_by_rank = [
        compute_document_bits(model, windows, torch.float64, rank, world_size) for rank in range(world_size)
    ]
    assert sum(bits_by_rank) == pytest.approx(expected, rel=1e-12)


def test_first_token_bits_use_training_unigram(encode_bytes):
    counts = encode_bytes(["aaab"]).counts
    a, other = -math.log2(3.5 / 132), -math.log2(0.5 / 132)
    bits = ScoringWindows.from_text(encode_bytes(["a...z...a", "z"]), 3).compute_first_token_bits(counts)
    assert bits == pytest.approx([2 * a + other, other])


def test_window_byte_positions_are_independent_of_tokenizer(get_tokenizer, store, paragraphs):
    partition, text = Partition.from_texts(paragraphs[:20]), "".join(paragraphs[:20]).encode()
    starts = []
    for tokenizer in (get_tokenizer("bytes"), get_tokenizer("raw", vocab_size=900)):
        windows = TrainingWindows(encode(tokenizer, partition, store), 16, 8, 64, seed=0)
        starts.append([windows.get_byte_positions(step).tolist() for step in range(40)])
        for position, ids in zip(windows.get_byte_positions(3), windows.get_batch(3), strict=True):
            token_bytes = [tokenizer.token_bytes[token] for token in ids]
            assert any(
                (text * 3).startswith(b"".join(token_bytes), len(text) + position - offset)
                for offset in range(len(token_bytes[0]))
            )
    assert starts[0] == starts[1]


def test_epochs_cover_the_text_once_in_different_orders(encode_bytes):
    windows = TrainingWindows(encode_bytes(["x" * 6400]), 16, 10, 64, seed=0)
    first, second = np.concatenate([windows.get_byte_positions(step) for step in range(20)]).reshape(2, 100)
    for positions in (first, second):
        assert set(np.diff(np.sort(positions))) == {64}
    assert (np.argsort(first) != np.argsort(second)).any()
    assert (windows.get_byte_positions(0) == first[:10]).all()
