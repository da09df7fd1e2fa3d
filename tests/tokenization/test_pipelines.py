"""Pipelines that tokenizers 1.x rejects, NFC normalizers, prefix spaces, and combining marks."""

import json
import random
from importlib.metadata import version

import pytest
from tokenization.texts import build_overrides, encode_to_lists, fit_preset, write_corpus

from lmaudit.corpus import Partition
from lmaudit.specs import TokenizerSpec
from lmaudit.tokenization import encode, load_tokenizer, open_corpus, propose_marks_preset, round_trip
from lmaudit.tokenization.byte_level import build_split_step
from lmaudit.tokenization.hf_backend import CompiledTokenizer
from lmaudit.tokenization.staged_backend import StagedTokenizer

pytestmark = pytest.mark.both_tokenizers

BYTE_LEVEL = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": True, "use_regex": True}
DIGITS = {"type": "Digits", "individual_digits": True}
METASPACE = {"type": "Metaspace", "replacement": "\u2581", "prepend_scheme": "never", "split": True}
CHARACTERS = build_split_step("") | {"pattern": {"String": ""}}
BEHAVIORS = ("Removed", "Isolated", "MergedWithPrevious", "MergedWithNext", "Contiguous")
PIPELINES = [
    [BYTE_LEVEL | {"add_prefix_space": True}],
    [{"type": "Punctuation", "behavior": "Contiguous"}, BYTE_LEVEL, DIGITS | {"individual_digits": False}],
    [CHARACTERS, BYTE_LEVEL],
    *(
        [DIGITS, METASPACE | {"prepend_scheme": scheme}, BYTE_LEVEL]
        for scheme in ("never", "first", "always")
    ),
    [{"type": "WhitespaceSplit"}, METASPACE | {"prepend_scheme": "always", "split": False}, BYTE_LEVEL],
    [{"type": "CharDelimiterSplit", "delimiter": "e"}, BYTE_LEVEL],
    *(
        [build_split_step("[eh ]", behavior) | {"invert": invert}, BYTE_LEVEL | {"use_regex": False}]
        for behavior in BEHAVIORS
        for invert in (False, True)
    ),
]


def build_pipeline(description, steps):
    flags = dict.fromkeys(("single_word", "lstrip", "rstrip", "normalized", "special"), False)
    added_tokens = [
        flags | {"id": 956, "content": "<unk>", "lstrip": True, "rstrip": True},
        flags | {"id": 957, "content": "PEOPLE", "normalized": True},
    ]
    pre_tokenizer = {"type": "Sequence", "pretokenizers": steps}
    parts = {"added_tokens": added_tokens, "normalizer": {"type": "Lowercase"}}
    return description | parts | {"pre_tokenizer": pre_tokenizer}


@pytest.mark.parametrize("steps", PIPELINES if version("tokenizers").startswith("0.") else PIPELINES[:1])
def test_staged_encoding_equals_the_library(steps, description, texts):
    pipeline = build_pipeline(description, steps)
    expected = encode_to_lists(CompiledTokenizer(json.dumps(pipeline)), texts)
    assert encode_to_lists(StagedTokenizer(pipeline), texts) == expected


@pytest.mark.parametrize(
    ("model_type", "steps", "decoder", "tokens"),
    [
        ("Unigram", [BYTE_LEVEL], BYTE_LEVEL, ["ab", "Ġ12"]),
        ("WordPiece", [BYTE_LEVEL], BYTE_LEVEL, ["ab", "Ġ12"]),
        ("Unigram", [DIGITS, METASPACE], METASPACE, ["ab", "\u2581", "1", "2"]),
        ("WordLevel", [CHARACTERS], {"type": "Fuse"}, ["a", "b", " ", "1", "2"]),
    ],
)
def test_pipelines_of_release_0_23_load_and_round_trip(model_type, steps, decoder, tokens, save):
    types = ["[UNK]", *"ab12 Ġ\u2581", "ab", "Ġ12", "12"]
    model = {"unk_id": 0, "vocab": [[token, -1.0] for token in types]}
    if model_type != "Unigram":
        model = {"unk_token": "[UNK]", "vocab": {token: index for index, token in enumerate(types)}}
    if model_type == "WordPiece":
        model |= {"continuing_subword_prefix": "", "max_input_chars_per_word": 100}
    parts = {"pre_tokenizer": {"type": "Sequence", "pretokenizers": steps}, "decoder": decoder}
    loaded = load_tokenizer(
        save({"version": "1.0", "added_tokens": [], "model": {"type": model_type, **model}, **parts})
    )
    result = round_trip(loaded, Partition.from_texts(["ab 12"]))
    assert (result.ids.tolist(), result.mismatches) == (list(map(types.index, tokens)), [])
    assert loaded.fidelity == "exact"


def test_scoring_leaves_out_nfc_and_says_so(description, merges, save, cli, tmp_path):
    texts = ["A cafe\u0301 stood by the bridge.", "The ferry left."]
    path = save(description | {"normalizer": {"type": "Sequence", "normalizers": [{"type": "NFC"}]}})
    loaded = load_tokenizer(path)
    assert loaded.decode(loaded.encode(texts)[0]).decode() == "A caf\xe9 stood by the bridge."
    encoded = encode(loaded, Partition.from_texts(texts), cli.store)
    assert encoded.ids.tolist() == round_trip(merges.to_tokenizer(), Partition.from_texts(texts)).ids.tolist()
    assert json.loads(loaded.as_tokenizer_json())["normalizer"] is None
    corpus = build_overrides(write_corpus(tmp_path / "corpus", tok_val=texts))
    outcome = cli("intrinsic", *corpus, f"tokenizers=['{path}']", "json=true")
    assert json.loads(outcome.out)["rows"][0]["unigram_bpb"] > 0
    assert "NFC normalizer is left out" in outcome.err


def test_a_prefix_space_is_counted_as_tokens_but_not_as_a_byte(description, merges, save, store):
    loaded = load_tokenizer(save(description | {"pre_tokenizer": BYTE_LEVEL | {"add_prefix_space": True}}))
    encoded = encode(loaded, Partition.from_texts(["the end", "\nx"]), store)
    expected = round_trip(merges.to_tokenizer(), Partition.from_texts([" the end", " \nx"])).ids
    assert (encoded.ids.tolist(), encoded.text_bytes) == (expected.tolist(), 9)
    assert "prepends a space" in loaded.scoring_note
    (mismatch,) = round_trip(loaded, Partition.from_texts(["the end", " the end"])).mismatches
    assert mismatch.document == 1
    assert round_trip(loaded, Partition.from_texts([" the end", " x"])).mismatches == []


def test_splitting_at_combining_marks_is_named_and_the_marks_preset_avoids_it(tmp_path, store, paragraphs):
    generator = random.Random(0)
    syllables = [chr(letter) + chr(mark) for letter in range(0x915, 0x925) for mark in range(0x93E, 0x942)]
    words = ["".join(generator.choices(syllables, k=3)) for _ in range(400)]
    documents = [" ".join(generator.choices(words, k=100)) for _ in range(20)]
    corpus_spec = write_corpus(tmp_path / "marks", tok_fit=documents)
    assert "combining marks" in fit_preset(corpus_spec, store, "gpt2", vocab_size=800).shortfall
    assert fit_preset(corpus_spec, store, "gpt2_marks", vocab_size=800).shortfall is None

    gpt2, marks, raw = map(TokenizerSpec.preset, ("gpt2", "gpt2_marks", "raw"))
    corpus = open_corpus(corpus_spec, store)
    assert "Add gpt2_marks" in propose_marks_preset([raw, gpt2], corpus)
    assert propose_marks_preset([gpt2, marks], corpus) is propose_marks_preset([raw], corpus) is None
    english = open_corpus(write_corpus(tmp_path / "english", tok_fit=paragraphs[:20]), store)
    assert propose_marks_preset([raw, gpt2], english) is None
