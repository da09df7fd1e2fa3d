import csv
import shutil
from dataclasses import replace
from itertools import pairwise
from pathlib import Path

import pytest
from browser import open_page, verify_copied_report
from latex import typeset_files

from lmaudit.intrinsic import heldout, mdl

SMALL = ["tokenizer=raw", "tokenizer.fit_bytes=20000"]


def read_curve(path):
    with Path(path).open() as file:
        return [{name: float(value) for name, value in row.items()} for row in csv.DictReader(file)]


def test_curve_contains_every_size_and_the_reported_optima(cli, toy_text):
    result = cli.json("mdl", *toy_text, *SMALL, "tokenizer.vocab_size=300")
    rows = read_curve(result["curve"])
    assert list(rows[0])[:4] == ["vocab_size", "tokens", "corpus_bits", "tokenizer_bits"]
    assert [row["vocab_size"] for row in rows] == list(range(256, result["path_vocab"] + 1))
    assert (rows[0]["tokens"], rows[-1]["tokens"]) == (result["fit_bytes"], result["documents"])

    shortest = min(rows, key=lambda row: row["corpus_bits"] + row["tokenizer_bits"])
    assert 300 < result["mdl_vocab"] == shortest["vocab_size"]
    assert result["mdl_bits"] == shortest["total_bits"]
    assert result["heldout_vocab"] == min(rows, key=lambda row: row["heldout_unigram_bpb"])["vocab_size"]
    frontier = next(a for a, b in pairwise(rows) if a["tokens"] - b["tokens"] <= 2)
    assert result["count_two_vocab"] == frontier["vocab_size"]
    assert (result["occam_vocab"], result["occam_vacuous"]) == (256, True)
    assert len(result["checked_vocabs"]) == 2
    assert Path(result["figure"]).read_bytes().startswith(b"\x89PNG")

    assert cli.json("fit", *toy_text, *SMALL, "tokenizer.stop=mdl")["vocab_size"] == result["mdl_vocab"]
    metrics = cli.json("intrinsic", *toy_text, *SMALL, f"tokenizer.vocab_size={result['heldout_vocab']}")
    assert metrics["unigram_bpb"] == pytest.approx(result["heldout_bpb"], abs=1e-9)


def test_study_writes_one_page_table_and_figure(cli, toy_text, tmp_path):
    outcome = cli("mdl", *toy_text, "study=mdl", "study.small_bytes=5000", "study.large_bytes=20000")
    assert outcome.status == 0, outcome.err
    (directory,) = (cli.store.root / "mdl").iterdir()
    small, large = (read_curve(directory / f"curve-{number}.csv")[0]["tokens"] for number in (1, 2))
    assert 5_000 <= small < 6_000
    assert 20_000 <= large < 21_000
    assert [path.name for path in directory.glob("*.png")] == ["mdl.png"]
    for words in ("not for a language model", "0.1 BPB", "grid", "vacuous"):
        assert words in outcome.out
    with open_page(directory / "mdl.html") as page:
        assert "Use the MDL argmin as a first guess" in page.inner_text("#advice")
        assert {"count-two frontier:", "Occam argmin:"} <= set(page.locator("dt").all_inner_texts())
        linked = verify_copied_report(page, directory / "mdl.html", tmp_path / "copy", "presplit")
    assert tmp_path / "copy" / "curve-2.csv" in linked
    typeset_files(linked, tmp_path)


def test_mdl_needs_no_heldout_text(cli, toy_corpus, tmp_path):
    (tmp_path / "text").mkdir()
    shutil.copy(toy_corpus / "tok_fit.jsonl", tmp_path / "text")
    result = cli.json(
        "mdl", "corpus=presplit", f"corpus.path='{tmp_path / 'text'}'", "tokenizer.fit_bytes=9000"
    )
    assert result["mdl_vocab"] > 256
    assert result["heldout_vocab"] is None


@pytest.mark.parametrize("text", ["a", "aaaa", "a" * 5000], ids=len)
def test_a_degenerate_sample_has_a_curve(cli, tmp_path, text):
    (tmp_path / "text").mkdir()
    (tmp_path / "text" / "tok_fit.txt").write_text(text)
    (tmp_path / "text" / "tok_val.txt").write_text("baaab")
    result = cli.json("mdl", "corpus=presplit", f"corpus.path='{tmp_path / 'text'}'", "tokenizer=raw")
    rows = read_curve(result["curve"])
    assert (rows[0]["tokens"], rows[-1]["tokens"]) == (len(text), 1)


def test_reencoding_detects_wrong_fitting_counts(cli, toy_text, monkeypatch):
    fit_merges = mdl.fit_merges

    def fit_with_wrong_count(*args):
        merges = fit_merges(*args)
        counts = merges.applied_counts.copy()
        counts[100] -= 1
        return replace(merges, applied_counts=counts)

    monkeypatch.setattr(mdl, "fit_merges", fit_with_wrong_count)
    assert "does not give the replayed counts" in cli.error("mdl", *toy_text, *SMALL)
    assert not (cli.store.root / "mdl").exists()


def test_reencoding_detects_wrong_heldout_bits(cli, toy_text, monkeypatch):
    heldout_bits = heldout.compute_heldout_bits
    monkeypatch.setattr(mdl, "compute_heldout_bits", lambda *args: heldout_bits(*args) + 1)
    assert "does not give the replayed counts" in cli.error("mdl", *toy_text, *SMALL)


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        (["tokenizer=unigram"], "Choose tokenizer=raw"),
        (["tokenizer=gpt2_pretrained"], "Choose tokenizer=raw"),
        (["study.small_bytes=5000"], "Add study=mdl"),
        (["study=mdl"], "bytes in tok_fit"),
    ],
)
def test_invalid_settings_are_refused_before_any_fit(cli, toy_text, overrides, message):
    assert message in cli.error("mdl", *toy_text, *overrides)
    assert not (cli.store.root / "cache" / "merges").exists()
