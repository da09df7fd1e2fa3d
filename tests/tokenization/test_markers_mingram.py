"""Boundary markers and MinGram against their naive implementations."""

import json
import random
from pathlib import Path
from tempfile import TemporaryDirectory

import pytest
import regex
from tokenization import naive_markers as naive
from tokenization.texts import EDGE_CASES, build_overrides, generate_text, write_corpus

from lmaudit.corpus import Partition
from lmaudit.specs import TokenizerSpec
from lmaudit.specs.tokenizer import load_kind
from lmaudit.store import Store
from lmaudit.tokenization import round_trip
from lmaudit.tokenization.bpe.pretokenize import count_pretokens
from lmaudit.tokenization.character_bpe import select_characters
from lmaudit.tokenization.kinds import FitInput
from lmaudit.tokenization.patterns import PATTERNS

PARTS = [
    *("the", "The", "THE", "cat", "A", "WiFi", "Éa", "Кот", "КОТ", "ΣΣ", "ς", "İ", "ẞ", "कि", "中", "X" * 33),
    *(" ", " ", " ", " ", " ", "\n", ",", "(", "12", "\x01", "\x02", "\x03", "\x04", "\x10", "\x11", "\x12"),
]
VARIANTS = [
    ("boundary_markers", {}),
    ("boundary_markers", {"marked": "punctuation", "algorithm": "mingram"}),
    ("boundary_markers", {"marked": "digits", "case_codes": True, "max_digits": 3}),
    ("mingram", {}),
    ("mingram", {"pattern": "raw"}),
]


def generate_documents(seed, count=40):
    rng = random.Random(seed)
    return ["".join(rng.choices(PARTS, k=rng.randint(1, 12))) for _ in range(count)]


def fit_kind(preset, documents, **settings):
    sample = Partition.from_texts(documents)
    spec = TokenizerSpec.preset(preset, **settings)
    with TemporaryDirectory() as directory:
        return load_kind(spec.kind).fit(FitInput(spec, sample, None, Store(Path(directory))))


def list_pieces(tokenizer):
    vocabulary = tokenizer.compiled.get_vocabulary()
    return sorted(vocabulary, key=vocabulary.get)


@pytest.mark.both_tokenizers
@pytest.mark.parametrize("case_codes", [False, True])
@pytest.mark.parametrize("marked", naive.MARKED)
def test_exhaustive_fit_has_one_token_for_each_naive_pretoken(marked, case_codes):
    documents = generate_documents(0, 400)
    tokenizer, details = fit_kind("boundary_markers", documents, marked=marked, case_codes=case_codes)
    capitals, pieces = details.get("capitals", ""), list_pieces(tokenizer)
    assert capitals == ("AEFHTWXÉΣКОТ" if case_codes else "")
    for document, ids in zip(documents, tokenizer.encode(documents), strict=True):
        assert [pieces[index] for index in ids] == naive.split_marked(document, marked, capitals), document


@pytest.mark.both_tokenizers
def test_markers_on_bpe_equal_the_naive_fit():
    documents = generate_documents(1) * 3
    pretokens = [pretoken for document in documents for pretoken in naive.split_marked(document, "digits")]
    characters = sorted({character for character in "".join(documents) if not character.isascii()})
    pieces, ids = naive.fit_pieces(pretokens, characters, 120)
    tokenizer, _ = fit_kind("boundary_markers", documents, marked="digits", vocab_size=len(pieces))
    assert list_pieces(tokenizer) == pieces
    assert [index for row in tokenizer.encode(documents) for index in row] == ids


@pytest.mark.both_tokenizers
@pytest.mark.parametrize(("learned_count", "overshoot"), [(40, 1.15), (60, 3), (150, 1)])
def test_mingram_equals_the_naive_fit(paragraphs, learned_count, overshoot):
    documents = [text.encode("ascii", "ignore").decode()[:500] for text in paragraphs[:8]]
    pretokens = [regex.findall(PATTERNS["gpt4"], document) for document in documents]
    scores = naive.fit_mingram([part for row in pretokens[:6] for part in row], "", learned_count, overshoot)
    tokenizer, _ = fit_kind("mingram", documents[:6], vocab_size=257 + learned_count, overshoot=overshoot)
    pieces = list_pieces(tokenizer)
    assert (pieces, len(pieces)) == ([*scores, "<unk>"], 257 + learned_count)
    for row, ids in zip(pretokens, tokenizer.encode(documents), strict=True):
        expected = [piece for pretoken in row for piece in naive.segment_fewest(pretoken, scores)]
        assert [pieces[index] for index in ids] == expected


def test_characters_compete_with_merges_for_types():
    pretokens = count_pretokens(Partition.from_texts(["ab"] * 9 + ["é"] * 5 + ["cd"] * 3 + ["中"]), ".+")
    assert [select_characters(pretokens, count) for count in range(5)] == ["", "", "é", "é", "é中"]


@pytest.mark.both_tokenizers
@pytest.mark.parametrize(("preset", "settings"), VARIANTS)
def test_any_text_round_trips(preset, settings):
    rng = random.Random(2)
    reserved = ["<0x80>", "<0x41>", "<unk>", "<0xe4>"]
    tokenizer, _ = fit_kind(preset, generate_documents(2) + reserved * 9, vocab_size=350, **settings)
    texts = [
        "",
        *reserved,
        *EDGE_CASES,
        *generate_documents(3, 200),
        *(generate_text(rng) for _ in range(200)),
    ]
    assert tokenizer.vocab_size == len(tokenizer.token_bytes) == 350
    encoded = round_trip(tokenizer, Partition.from_texts(texts))
    assert encoded.mismatches == []
    assert tokenizer.unknown_id not in encoded.ids
    assert [tokenizer.compiled.decode(ids) for ids in tokenizer.encode(texts)] == texts


def test_a_million_punctuation_marks_round_trip():
    tokenizer, _ = fit_kind("boundary_markers", ["a ........ b"], marked="punctuation")
    assert not round_trip(tokenizer, Partition.from_texts([f"a {'.' * 1_100_000} b"])).mismatches


@pytest.mark.transformers
@pytest.mark.parametrize(("preset", "settings"), VARIANTS)
def test_transformers_gives_the_same_ids(preset, settings, tmp_path):
    transformers = pytest.importorskip("transformers")
    tokenizer, _ = fit_kind(preset, generate_documents(4), vocab_size=350, **settings)
    loaded = transformers.PreTrainedTokenizerFast(tokenizer_file=str(tokenizer.save(tmp_path)))
    texts = generate_documents(5) + EDGE_CASES
    ids = loaded(texts)["input_ids"]
    assert ids == [row.tolist() for row in tokenizer.encode(texts)]
    assert loaded.batch_decode(ids, clean_up_tokenization_spaces=False) == texts


@pytest.mark.parametrize("preset", ["boundary_markers", "mingram"])
def test_fit_on_all_text_equals_the_fit_in_memory(cli, preset, paragraphs, tmp_path):
    corpus_spec = write_corpus(tmp_path / "corpus", tok_fit=paragraphs[:20])
    arguments = ["fit", f"tokenizer={preset}", "tokenizer.vocab_size=400", *build_overrides(corpus_spec)]
    streamed = cli.json(*arguments, "tokenizer.fit_bytes=all", f"output_dir='{tmp_path / 'streamed'}'")
    assert streamed["sha256"] == cli.json(*arguments)["sha256"]


def test_settings_on_the_command_line(cli, tmp_path):
    corpus_spec = write_corpus(tmp_path / "corpus", tok_fit=["The cat, 12345 cats"])
    arguments = ["fit", "tokenizer=boundary_markers", *build_overrides(corpus_spec)]
    path = Path(cli.json(*arguments, "tokenizer.max_digits=3")["path"])
    vocab = json.loads(path.read_bytes())["model"]["vocab"]
    assert {"\x01The\x01", "123", "45"} <= vocab.keys()
    assert "12345" not in vocab
    assert "tokenizer.marked=all is not valid" in cli.error(*arguments, "tokenizer.marked=all")
    assert "Add tokenizer.algorithm=mingram" in cli.error(*arguments, "tokenizer.overshoot=2")
    assert "at least 257" in cli.error(*arguments, "tokenizer.algorithm=mingram", "tokenizer.vocab_size=256")
