import os
import random
import string
import subprocess
import sys

import pytest
from tokenization.texts import build_overrides, fit_preset, write_corpus

from lmaudit.corpus import Partition
from lmaudit.errors import UserError
from lmaudit.tokenization import round_trip
from lmaudit.tokenization.kinds.unigram import fit_unigram, train_sentencepiece


@pytest.mark.parametrize(
    ("before", "after"),
    [("filler " * 700, ""), ("\u2585", ""), ("\0", ""), ("\u2581", ""), ("<unk>", "<0x41>")],
    ids=["long", "U+2585", "NUL", "U+2581", "reserved"],
)
def test_every_document_is_fitted(paragraphs, before, after):
    edge_cases = before + " zyxwq zyxwq. zyxwq, zyxwqs" * 30 + after
    tokenizer = fit_unigram(Partition.from_texts([*paragraphs[:30], edge_cases]), 700)
    assert b" zyxwq" in tokenizer.token_bytes


def test_final_line_breaks_are_fitted(paragraphs):
    tokenizer = fit_unigram(Partition.from_texts([f"{text}\r\n" for text in paragraphs[:60]]), 700)
    assert {b"\r", b"\n"} <= set(tokenizer.token_bytes[257:])


@pytest.mark.both_tokenizers
def test_segmentations_are_as_likely_as_those_of_sentencepiece(paragraphs):
    sample = Partition.from_texts(paragraphs[:80])
    native, tokenizer = train_sentencepiece(sample, 1000), fit_unigram(sample, 1000)
    texts = [*paragraphs[300:400], "two  spaces,   three\n\n and a tab\t "]
    actual, expected = [ids.tolist() for ids in tokenizer.encode(texts)], native.encode(texts)
    for first, second in zip(actual, expected, strict=True):
        assert sum(native.get_score(first)) == pytest.approx(sum(native.get_score(second)), abs=2e-3)
    assert sum(first == second for first, second in zip(actual, expected, strict=True)) >= 95


def test_rare_characters_fall_back_to_bytes():
    rng = random.Random(0)
    documents = ["".join(chr(0x4E00 + int(rng.expovariate(1 / 300))) for _ in range(500)) for _ in range(30)]
    sample = Partition.from_texts(documents)
    tokenizer = fit_unigram(sample, 400)
    assert len(set("".join(documents))) > 400 >= tokenizer.vocab_size > 300
    assert round_trip(tokenizer, sample).mismatches == []


@pytest.mark.parametrize("text", ["abab", "a", " x" * 3000, "\u2581\0a"])
def test_a_tiny_sample_reports_its_shortfall(tmp_path, store, text):
    built = fit_preset(write_corpus(tmp_path / "c", tok_fit=[text]), store, "unigram", vocab_size=1000)
    assert f"{len(built.tokenizer.token_bytes)} types, not 1,000" in built.shortfall
    assert round_trip(built.tokenizer, built.sample).mismatches == []


def test_a_vocab_size_below_the_reserved_types_is_rejected():
    with pytest.raises(UserError, match="at least 259"):
        fit_unigram(Partition.from_texts(["text"]), 256)


@pytest.mark.skipif(not hasattr(os, "sched_setaffinity"), reason="cannot limit the cores")
def test_one_core_gives_the_same_tokenizer(cli, paragraphs, tmp_path):
    settings = [*build_overrides(write_corpus(tmp_path / "c", tok_fit=paragraphs[:100])), "tokenizer=unigram"]
    settings.append("tokenizer.vocab_size=1000")
    one_core = (
        "import os, sys; os.sched_setaffinity(0, [min(os.sched_getaffinity(0))]); os.cpu_count = lambda: 1"
    )
    script = f"{one_core}; from lmaudit.cli.main import main; main(sys.argv[1:])"
    command = [sys.executable, "-c", script, "fit", *settings, f"output_dir='{tmp_path}/one'", "json=true"]
    assert cli.json("fit", *settings)["sha256"] in subprocess.check_output(command, text=True)


@pytest.mark.parametrize(
    ("alphabet", "length"), [(string.hexdigits[:16], 120_000), (string.ascii_letters, 135_000)]
)
def test_a_long_run_without_spaces_reaches_vocab_size(tmp_path, store, alphabet, length):
    text = "before " + "".join(random.Random(0).choices(alphabet, k=length)) + " after"
    built = fit_preset(write_corpus(tmp_path / "c", tok_fit=[text]), store, "unigram", vocab_size=600)
    assert built.tokenizer.vocab_size == 600
    # Release 0.2.0 stored its incomplete fit under a key without this field.
    assert "chunk_characters" in built.tokenizer.path.with_name("about.json").read_text()
