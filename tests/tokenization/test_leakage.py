"""A tokenizer that was fitted on held-out text gets no score on it."""

import json
import shutil

import numpy as np
import pytest
from tokenization.texts import fit_preset, write_corpus

import lmaudit
from lmaudit.corpus import Partition
from lmaudit.errors import UserError
from lmaudit.intrinsic import measure_code_lengths, measure_tokenizers
from lmaudit.runs import read_records
from lmaudit.specs import CorpusSpec, TokenizerSpec
from lmaudit.store import Store
from lmaudit.tokenization import import_tokenizer, open_corpus, require_unseen
from lmaudit.tokenization.bpe.merges import fit_plain
from lmaudit.tokenization.kinds.unigram import fit_unigram
from lmaudit.tokenization.leakage import OccurrenceTable, find_leakage
from lmaudit.tokenization.patterns import PATTERNS
from lmaudit.tokenization.round_trip import round_trip_batches

FITS = {
    "raw": lambda sample: fit_plain(sample, None, 16_000).to_tokenizer(),
    "gpt2": lambda sample: fit_plain(sample, PATTERNS["gpt2"], 8_000).to_tokenizer(),
    "unigram": lambda sample: fit_unigram(sample, 8_000),
}


@pytest.fixture
def corpus(toy_corpus, store):
    return open_corpus(CorpusSpec.preset("presplit", path=toy_corpus), store)


@pytest.fixture
def leaked_path(paragraphs, tmp_path):
    return FITS["raw"](Partition.from_texts(paragraphs)).save(tmp_path / "mine")


@pytest.mark.parametrize("method", FITS)
def test_the_vocabulary_reveals_a_fit_on_the_whole_corpus(method, paragraphs, store, tmp_path):
    roles = {"tok_fit": paragraphs[:250], "lm_train": paragraphs[250:530], "lm_val": paragraphs[530:580]}
    corpus = open_corpus(write_corpus(tmp_path / "corpus", **roles, test=paragraphs[580:]), store)
    validation = corpus.partition("lm_val")
    leaked = FITS[method](Partition.from_texts(paragraphs))
    assert "nowhere else" in find_leakage(leaked, validation, corpus, store)
    for texts in (paragraphs[:530] + paragraphs[580:], paragraphs[:250]):
        assert find_leakage(FITS[method](Partition.from_texts(texts)), validation, corpus, store) is None


@pytest.mark.parametrize("method", ["raw", "gpt2"])
def test_a_fit_on_the_validation_text_alone_is_detected(method, corpus, store):
    validation = corpus.partition("lm_val")
    assert find_leakage(FITS[method](validation), validation, corpus, store)


def test_validation_text_in_another_script_is_not_a_false_positive(paragraphs, tmp_path, store):
    to_cyrillic = {code: code - ord("a") + 0x430 for code in range(ord("a"), ord("z") + 1)}
    foreign = [text.translate(to_cyrillic) for text in paragraphs]
    tokenizer = FITS["gpt2"](Partition.from_texts(paragraphs[:200] + foreign[:200]))
    spec = write_corpus(tmp_path / "corpus", lm_train=paragraphs[200:550], lm_val=foreign[550:])
    corpus = open_corpus(spec, store)
    assert find_leakage(tokenizer, corpus.partition("lm_val"), corpus, store) is None


def test_the_reference_text_is_bounded(paragraphs, store, tmp_path, monkeypatch):
    roles = {"tok_fit": paragraphs[:250], "lm_train": paragraphs[250:530], "lm_val": paragraphs[530:580]}
    corpus = open_corpus(write_corpus(tmp_path / "corpus", **roles), store)
    validation, encoded_bytes = corpus.partition("lm_val"), []

    def record_batches(tokenizer, text):
        encoded_bytes.append(text.text_bytes)
        return round_trip_batches(tokenizer, text)

    monkeypatch.setattr("lmaudit.tokenization.leakage.MAX_REFERENCE_BYTES", 0)
    monkeypatch.setattr("lmaudit.tokenization.leakage.round_trip_batches", record_batches)
    assert (
        find_leakage(FITS["raw"](Partition.from_texts(paragraphs[:530])), validation, corpus, store) is None
    )
    assert sum(encoded_bytes) < 6 * validation.text_bytes < corpus.partition("lm_train").text_bytes * 2
    assert find_leakage(FITS["raw"](Partition.from_texts(paragraphs)), validation, corpus, store)


def test_p_values_are_conservative_for_independent_types():
    generator = np.random.default_rng(0)
    p_values = []
    for _ in range(300):
        # Equal rates are the boundary of the null hypothesis.
        is_present = generator.random((2_000, 4)) < 0.2
        table = OccurrenceTable.from_counts(is_present[:, 1:].sum(axis=1), is_present[:, 0], 3)
        p_values.append(table.compute_p_value())
    assert np.mean(np.array(p_values) < 0.05) <= 0.05 < np.mean(np.array(p_values) < 0.5)


@pytest.mark.parametrize("location", ["same store", "beside the file"])
def test_provenance_identifies_a_fit_too_small_for_the_test(location, paragraphs, corpus, store, tmp_path):
    fit_store = store if location == "same store" else Store(tmp_path / "other")
    spec = write_corpus(tmp_path / "all", tok_fit=paragraphs)
    path = fit_preset(spec, fit_store, "gpt2", vocab_size=400).tokenizer.path
    if location == "same store":
        path = shutil.copy(path, tmp_path / "renamed.json")
    tokenizer = import_tokenizer(TokenizerSpec.from_entry(str(path)), store)
    with pytest.raises(UserError, match="100% of the bytes of lm_val"):
        require_unseen(tokenizer, corpus.partition("lm_val"), corpus, store)


@pytest.mark.parametrize("location", ["same store", "other store"])
def test_provenance_identifies_text_that_is_cut_differently(location, paragraphs, corpus, store, tmp_path):
    fit_store = store if location == "same store" else Store(tmp_path / "other")
    documents = [" ".join(paragraphs[start : start + 5]) for start in range(0, 600, 5)]
    for texts, expected in ((documents, "of the passages of lm_val"), (documents[:100], "None")):
        spec = write_corpus(tmp_path / str(len(texts)), tok_fit=texts)
        path = fit_preset(spec, fit_store, "gpt2", vocab_size=400).tokenizer.path
        tokenizer = import_tokenizer(TokenizerSpec.from_entry(str(path)), store)
        assert expected in str(find_leakage(tokenizer, corpus.partition("lm_val"), corpus, store))


def test_an_export_is_recognized_but_ships_no_document_hash(paragraphs, corpus, store, tmp_path):
    spec = write_corpus(tmp_path / "all", tok_fit=paragraphs[1:], tok_val=paragraphs[:1])
    source = TokenizerSpec.preset("gpt2", vocab_size=400)
    path = lmaudit.export_tokenizer(source, tmp_path / "export", spec, output_dir=store.root).path
    assert not list(path.glob("*.provenance"))
    tokenizer = import_tokenizer(TokenizerSpec.from_entry(str(path)), store)
    assert "100% of the bytes" in find_leakage(tokenizer, corpus.partition("lm_val"), corpus, store)


def test_train_and_compare_refuse_before_training(cli, toy_run, leaked_path):
    for arguments in (
        ["train", "tokenizer=pretrained", f"tokenizer.source='{leaked_path}'"],
        ["compare", f"tokenizers=[gpt2,'{leaked_path}']"],
    ):
        message = cli.error(*arguments, *toy_run)
        assert "was fitted on the text of lm_val" in message
        assert "corpus=presplit" in message
    assert not read_records(cli.store)


def test_intrinsic_scores_are_blank(cli, toy_text, leaked_path, corpus):
    listing = f"tokenizers=[bytes,'{leaked_path}']"
    honest, leaked = cli.json("intrinsic", *toy_text, listing)["rows"]
    for metric in ("tpb", "bytes_per_token", "unigram_bpb", "bigram_bpb"):
        assert honest[metric] > 0
        assert leaked[metric] is None
        assert "fitted on tok_val" in leaked["blank"][metric]
    with pytest.raises(UserError, match="fitted on the text of tok_val"):
        measure_code_lengths(TokenizerSpec.from_entry(str(leaked_path)), corpus, cli.store)


def test_a_suite_text_in_the_fitting_sample_gets_no_compression_score(paragraphs, corpus, store):
    suite = {
        "fitted": Partition.from_texts(["\n".join(paragraphs[:40])]),
        "unseen": Partition.from_texts(paragraphs[560:580]),
    }
    (row,) = measure_tokenizers([TokenizerSpec.preset("gpt2", vocab_size=400)], corpus, store, suite).rows
    assert row.domains["fitted"].bytes_per_token is None
    assert row.domains["unseen"].bytes_per_token > 1


def test_different_files_with_identical_ids_are_reported_as_identical(cli, toy_run, toy_corpus, tmp_path):
    spec = CorpusSpec.preset("presplit", path=toy_corpus)
    original = fit_preset(spec, cli.store, "gpt2", vocab_size=300).tokenizer.path
    reformatted = tmp_path / "indented.json"
    reformatted.write_text(json.dumps(json.loads(original.read_bytes()), indent=1))
    assert "are identical" in cli.error("compare", *toy_run, f"tokenizers=['{original}','{reformatted}']")
    assert not read_records(cli.store)
