"""`fit_bytes=all`: stored counts, shards, weights and the number of cores."""

import json
from pathlib import Path

import numpy as np
import pytest

from lmaudit.corpus import Partition, load_corpus
from lmaudit.errors import UserError
from lmaudit.specs import CorpusSpec, TokenizerSpec
from lmaudit.store import Store
from lmaudit.tokenization import build_tokenizer, draw_fitting_sample
from lmaudit.tokenization.bpe import counting, pretokenize, trainer
from lmaudit.tokenization.bpe.merges import fit_plain
from lmaudit.tokenization.patterns import PATTERNS

ALL = TokenizerSpec.preset("gpt2", vocab_size=600, fit_bytes="all")


@pytest.fixture(autouse=True)
def _use_small_blocks(monkeypatch):
    monkeypatch.setattr("lmaudit.corpus.fitting_text.BLOCK_BYTES", 5_000)


@pytest.fixture
def domains(paragraphs):
    """Two domains of equal size."""
    texts = [text.encode("ascii", "ignore").decode()[:390] for text in paragraphs[:120]]
    return {"lower": texts[:60], "upper": [text.upper() for text in texts[60:]]}


@pytest.fixture
def corpus_spec(tmp_path, domains, paragraphs):
    """`tok_fit` has a cap below its size, and a near-duplicate of the `test` document."""
    (tmp_path / "corpus").mkdir()
    roles = {"tok_fit": [(name, text) for name, texts in domains.items() for text in texts]}
    roles["tok_fit"].append(("lower", f"{paragraphs[300]} Thank you."))
    for role, rows in (roles | {"test": [("lower", paragraphs[300])]}).items():
        lines = (json.dumps({"text": text, "case": name}) + "\n" for name, text in rows)
        (tmp_path / "corpus" / f"{role}.jsonl").write_text("".join(lines))
    return CorpusSpec.preset(
        "presplit", path=tmp_path / "corpus", domain_by="case", bytes={"tok_fit": 30_000}
    )


@pytest.fixture
def overrides(corpus_spec):
    corpus = ["corpus=presplit", f"corpus.path='{corpus_spec.path}'", "corpus.domain_by=case"]
    return [*corpus, "tokenizer.fit_bytes=all", "tokenizer.vocab_size=600"]


def compute_expected_sha256(texts):
    return fit_plain(Partition.from_texts(texts), PATTERNS["gpt2"], 600 - 256).to_tokenizer().sha256


def forbid_second_pass(monkeypatch):
    monkeypatch.setattr("lmaudit.tokenization.bpe.stored_counts.count_pretokens", None)
    monkeypatch.setattr("lmaudit.corpus.fitting_text.NearDuplicateDetector", None)


def test_all_ignores_the_cap_and_omits_near_duplicates(corpus_spec, store, domains):
    built = build_tokenizer(ALL, load_corpus(corpus_spec, store), store)
    texts = domains["lower"] + domains["upper"]
    assert sorted(built.sample) == sorted(texts)
    assert built.tokenizer.sha256 == compute_expected_sha256(texts)


def test_all_omits_excluded_documents(corpus_spec, store, domains):
    corpus = load_corpus(corpus_spec, store).without(lambda part: part.find_domain_rows("upper"))
    assert build_tokenizer(ALL, corpus, store).tokenizer.sha256 == compute_expected_sha256(domains["lower"])


def test_other_weights_and_sizes_do_not_read_the_text(cli, overrides, domains, monkeypatch):
    cli.json("fit", *overrides)
    forbid_second_pass(monkeypatch)
    assert cli.json("fit", *overrides, "tokenizer.vocab_size=20000")["vocab_size"] > 600
    monkeypatch.setattr(Partition, "iter_documents", None)
    weighted = cli.json("fit", *overrides, "corpus.fit_weights={lower:1,upper:3}")
    single = cli.json("fit", *overrides, "corpus.fit_weights={upper:1}")
    assert "'title' has a weight but no" in cli.error("fit", *overrides, "corpus.fit_weights={title:1}")
    assert "overflow" in cli.error("fit", *overrides, "corpus.fit_weights={lower:1e-15,upper:1}")
    monkeypatch.undo()
    assert weighted["sha256"] == compute_expected_sha256(domains["lower"] + 3 * domains["upper"])
    assert (single["sha256"], single["fit_documents"]) == (compute_expected_sha256(domains["upper"]), 60)


def test_a_fit_that_needs_documents_gets_the_largest_weighted_sample(corpus_spec, store):
    corpus = load_corpus(corpus_spec.with_fit_weights({"lower": 1, "upper": 3}), store)
    sample = draw_fitting_sample(TokenizerSpec.preset("raw", fit_bytes="all"), corpus)
    assert sample.domain_bytes == {"lower": 20 * 390, "upper": 60 * 390}


def test_shards_add_up_to_the_unsharded_fit(cli, overrides, corpus_spec, tmp_path, monkeypatch):
    shard_count = 3
    other_store = Store(tmp_path / "unsharded")
    expected = build_tokenizer(ALL, load_corpus(corpus_spec, other_store), other_store)
    jobs = cli.json("fit", "-m", *overrides, f"shard=range({shard_count})", f"shard_count={shard_count}")[
        "jobs"
    ]
    assert sum(job["fit_bytes"] for job in jobs) == expected.fit_bytes > 2 * jobs[0]["fit_bytes"]
    forbid_second_pass(monkeypatch)
    result = cli.json("fit", *overrides)
    assert result["sha256"] == expected.tokenizer.sha256
    assert Path(result["path"]).parent.name == expected.tokenizer.path.parent.name


def test_missing_shards_are_counted_by_the_fit(cli, overrides, domains):
    assert cli.json("fit", *overrides, "shard=11", "shard_count=12")["fit_documents"] == 0
    assert cli.json("fit", *overrides)["sha256"] == compute_expected_sha256(
        domains["lower"] + domains["upper"]
    )


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ("shard=0", "needs a shard_count above it"),
        ("shard=2 shard_count=2", "needs a shard_count above it"),
        ("shard=0 shard_count=2 tokenizer=raw", "BPE with a pattern"),
        ("shard=0 shard_count=2 tokenizer.fit_bytes=1000", "needs tokenizer.fit_bytes=all"),
        ("tokenizer.fit_bytes=6MB", "tokenizer.fit_bytes=6MB is not valid: it must be a whole number"),
        ("tokenizer.fit_bytes=0", "greater than 0"),
        ("tokenizer.fit_bytes=5e10", "bytes in tok_fit"),
        ("tokenizer.fit_bytes=2e9 tokenizer=unigram", "holds its sample in memory"),
    ],
)
def test_invalid_settings_are_named(cli, overrides, settings, message):
    assert message in cli.error("fit", *overrides, *settings.split())


def test_the_limit_applies_to_distinct_pretokens(corpus_spec, store, monkeypatch):
    monkeypatch.setattr(counting, "MAX_FIT_BYTES", 100)
    monkeypatch.setattr("lmaudit.tokenization.sampling.MAX_FIT_BYTES", 100)
    repeated = Partition.from_texts(["red fox " * 1000])
    assert pretokenize.count_pretokens(repeated, PATTERNS["gpt2"]).counts.sum() == 2001
    corpus = load_corpus(corpus_spec, store)
    with pytest.raises(UserError, match="distinct pretokens of this text exceed 100 B"):
        build_tokenizer(ALL, corpus, store)
    with pytest.raises(UserError, match="holds its sample in memory"):
        build_tokenizer(ALL.replace(pattern="raw"), corpus, store)


@pytest.mark.parametrize("pattern", [PATTERNS["gpt2"], r"\p{L}+"])
def test_counts_do_not_depend_on_cores_or_table_sizes(paragraphs, monkeypatch, pattern):
    partition = Partition.from_texts(paragraphs[:100])
    expected = pretokenize.count_pretokens(partition, pattern)
    monkeypatch.setattr(counting, "_BATCH_BYTES", 2_000)
    monkeypatch.setattr(counting, "_MAX_GROUP_BYTES", 9_000)
    monkeypatch.setattr(pretokenize, "_MAX_CHUNK_BYTES", 5_000)
    for core_count in (1, 3, 16):
        monkeypatch.setattr("os.process_cpu_count", lambda core_count=core_count: core_count)
        np.testing.assert_equal(vars(pretokenize.count_pretokens(partition, pattern)), vars(expected))


def test_unreserved_memory_gives_the_same_merges(domains, monkeypatch):
    expected = compute_expected_sha256(domains["lower"])
    monkeypatch.setattr(trainer, "_MAX_ALLOCATED_PAIRS", 0)
    assert compute_expected_sha256(domains["lower"]) == expected
