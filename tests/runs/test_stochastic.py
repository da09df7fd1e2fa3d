"""BPE-dropout, unigram sampling and a class's own sampling."""

import json
from collections import Counter

import numpy as np
import pytest

from lmaudit.runs import plan_run, run
from lmaudit.specs import CorpusSpec, ModelSpec, ProtocolSpec, RunSpec, TokenizerSpec, TrainerSpec
from lmaudit.store import Store
from lmaudit.tokenization.byte_level import BYTE_ALPHABET, serialize_bpe, serialize_tokenizer
from lmaudit.tokenization.kinds.custom import register_object
from lmaudit.tokenization.stochastic import SegmentationDraw
from lmaudit.tokenization.tokenizer import JsonTokenizer


def measure_frequencies(tokenizer, spec, word, count=20_000):
    (ids,) = SegmentationDraw(tokenizer, spec, 0, 0).encode([f"{word} " * count])
    segmentations = b"|".join(tokenizer.token_bytes[index] for index in ids).decode().split("| ")[:-1]
    return {key: value / count for key, value in Counter(item.strip("|") for item in segmentations).items()}


def test_dropout_has_exact_probabilities():
    vocab = {token: index for index, token in enumerate([*BYTE_ALPHABET, "ab", "bc", "abc"])}
    tokenizer = JsonTokenizer(serialize_bpe(vocab, [["a", "b"], ["b", "c"], ["ab", "c"]], r"\S+|\s").encode())
    expected = {"abc": 0.7 * 0.7, "ab|c": 0.7 * 0.3, "a|bc": 0.3 * 0.7, "a|b|c": 0.3 * 0.3}
    assert measure_frequencies(tokenizer, TokenizerSpec(dropout=0.3), "abc") == pytest.approx(
        expected, abs=0.012
    )


def test_unigram_sampling_has_exact_probabilities():
    scores = {"<unk>": 0, " ": -1, "a": -2, "b": -2, "c": -1, "ab": -3, "bc": -4, "abc": -7}
    model = {
        "type": "Unigram",
        "unk_id": 0,
        "vocab": [[piece, float(score)] for piece, score in scores.items()],
    }
    tokenizer = JsonTokenizer(serialize_tokenizer(model, None, {"type": "Fuse"}).encode())
    weights = {
        key: np.exp(0.5 * sum(map(scores.get, key.split("|")))) for key in ("abc", "ab|c", "a|bc", "a|b|c")
    }
    expected = {key: weight / sum(weights.values()) for key, weight in weights.items()}
    spec = TokenizerSpec(kind="unigram", sampling_alpha=0.5)
    assert measure_frequencies(tokenizer, spec, "abc") == pytest.approx(expected, abs=0.012)


@pytest.fixture
def base_spec(paragraphs, tmp_path):
    """A pass over its `lm_train` takes about three steps."""
    roles = {
        "tok_fit": paragraphs[:100],
        "lm_train": [*paragraphs[100:102], "€ ☃"],
        "lm_val": paragraphs[102:105],
    }
    (tmp_path / "text").mkdir()
    for role, texts in roles.items():
        (tmp_path / "text" / f"{role}.jsonl").write_text(
            "".join(json.dumps({"text": t}) + "\n" for t in texts)
        )
    return RunSpec(
        corpus=CorpusSpec.preset("presplit", path=tmp_path / "text"),
        model=ModelSpec(width=16, layers=1, mlp_width=32, heads=2, context=32, batch_size=4),
        protocol=ProtocolSpec(steps=8, eval_every=4),
        trainer=TrainerSpec(precision="32-true"),
    )


def test_negligible_dropout_gives_library_ids(base_spec, store):
    plan = plan_run(base_spec.replace(tokenizer={"vocab_size": 600, "dropout": 1e-12}), store)
    assert plan.train_windows.text.directory != plan.train_text.directory
    assert np.array_equal(plan.train_windows.text.ids, plan.train_text.ids)


class TwoIdsPerByte:
    vocab_size = 512

    def encode(self, text):
        return list(text.encode())

    def sample_ids(self, text, rng):
        return [byte + 256 * rng.randrange(2) for byte in text.encode()]

    def decode(self, ids):
        return bytes(index % 256 for index in ids).decode()


@pytest.mark.parametrize("name", ["bpe_dropout", "unigram_sampling", "custom"])
def test_sampling_is_seeded_resumes_and_is_off_in_scoring(base_spec, store, tmp_path, name):
    tokenizer = (
        register_object(TwoIdsPerByte()) if name == "custom" else TokenizerSpec.preset(name, vocab_size=400)
    )
    spec = base_spec.model_copy(update={"tokenizer": tokenizer})
    run(spec.replace(protocol={"steps": 4}), store)
    resumed, uninterrupted = run(spec, store), run(spec, Store(tmp_path / "other"))
    assert (resumed.resumed_from_step, resumed.lm_bpb) == (4, uninterrupted.lm_bpb)

    plan, other_seed = plan_run(spec, store), plan_run(spec.replace(seed=1), store)
    draws = [plan.train_text, *map(plan.train_windows._get_epoch_text, (0, 1)), other_seed.train_windows.text]
    assert len({draw.ids.tobytes() for draw in draws}) == 4
    texts = list(plan.corpus.partition("lm_val"))
    assert np.array_equal(plan.val_windows.text.ids, np.concatenate(plan.tokenizer.tokenizer.encode(texts)))


def test_dropout_needs_bpe(cli, toy_run):
    assert "sampling_alpha" in cli.error("train", *toy_run, "tokenizer=unigram", "tokenizer.dropout=0.1")
