import json
import random

import numpy as np
import pytest

from lmaudit.corpus import load_corpus
from lmaudit.corpus.suite import load_suite
from lmaudit.errors import UserError
from lmaudit.specs import CorpusSpec
from lmaudit.specs.corpus import ReadingSpec

WEIGHTS = {"code": 0.29, "en": 0.7, "zh": 0.01}
CAPS = {"tok_fit": 60_000, "tok_val": 5_000, "lm_train": 100_000, "lm_val": 8_000, "test": 5_000}


@pytest.fixture(scope="module")
def directory(tmp_path_factory):
    """Three domains of random text. Each document starts with the name of its domain."""
    root, rng = tmp_path_factory.mktemp("mixture"), random.Random(0)
    for name in WEIGHTS:
        (root / name).mkdir()
        texts = [f"{name} {rng.randbytes(rng.randrange(20, 400)).hex()}" for _ in range(800)]
        (root / name / "train.jsonl").write_text(
            "\n".join(json.dumps({"text": t, "lang": name}) for t in texts)
        )
    return root


def measure_fractions(texts):
    total = sum(map(len, texts))
    return {name: sum(len(text) for text in texts if text.startswith(name)) / total for name in WEIGHTS}


@pytest.mark.parametrize(
    ("kind", "domain_by"), [("files", "directory"), ("files", "lang"), ("hub", "lang"), ("hub", "directory")]
)
def test_weights_are_met_and_every_domain_is_validated(directory, store, kind, domain_by):
    spec = CorpusSpec(kind=kind, path=directory, domain_by=domain_by, weights=WEIGHTS, bytes=CAPS)
    corpus = load_corpus(spec, store)
    for role in ("tok_fit", "lm_train"):
        partition = corpus.partition(role)
        assert partition.text_bytes >= CAPS[role]
        assert measure_fractions(list(partition)) == pytest.approx(WEIGHTS, abs=0.02)
    validation = corpus.partition("lm_val")
    assert validation.domains == [text.split()[0] for text in validation]
    assert validation.domains.count("zh") >= 10
    rates = {"code": 1.0, "en": 2.0, "zh": 7.0}
    bits = np.array([rates[name] for name in validation.domains]) * validation.document_bytes
    total = validation.document_weights @ bits / validation.text_bytes
    assert total == pytest.approx(sum(WEIGHTS[name] * rates[name] for name in WEIGHTS))


def test_domains_without_weights_change_no_hash(directory, store):
    plain, labelled = (load_corpus(CorpusSpec(path=directory, domain_by=by), store) for by in (None, "file"))
    assert plain.hashes == labelled.hashes
    assert set(labelled.partition("lm_val").domains) == {f"{name}/train" for name in WEIGHTS}
    assert not {"domain_by", "weights", "sources"} & plain.spec.model_dump().keys()


def test_fit_weights_change_only_tok_fit_and_samples_nest(directory, store):
    spec = CorpusSpec(path=directory, domain_by="lang", weights=WEIGHTS, bytes=CAPS)
    base, other = load_corpus(spec, store), load_corpus(spec.with_fit_weights({"zh": 3, "en": 1}), store)
    assert [role for role in base.hashes if base.hashes[role] != other.hashes[role]] == ["tok_fit"]
    small, large, second = (
        list(other.partition("tok_fit").sample(*args)) for args in [(20_000, 0), (40_000, 0), (20_000, 1)]
    )
    assert large[: len(small)] == small != second
    for sample in (small, large, second):
        assert measure_fractions(sample) == pytest.approx({"code": 0, "en": 0.25, "zh": 0.75}, abs=0.02)


def test_yaml_mixture_of_local_and_hub_sources(cli, directory, tmp_path):
    sources = {name: {"path": str(directory / name)} for name in WEIGHTS}
    sources["zh"]["kind"] = "hub"
    (tmp_path / "conf/corpus").mkdir(parents=True)
    (tmp_path / "conf/corpus/mine.yaml").write_text(
        json.dumps({"kind": "mixture", "sources": sources, "bytes": CAPS})
    )
    arguments = ["--config-dir", tmp_path / "conf", "corpus=mine", "corpus.weights={en:2,zh:1,code:1}"]
    train = cli.json("corpus", *arguments)["partitions"]["lm_train"]
    fractions = {name: size["bytes"] / train["bytes"] for name, size in train["domains"].items()}
    assert fractions == pytest.approx({"en": 0.5, "zh": 0.25, "code": 0.25}, abs=0.02)
    assert "50.0%" in cli("corpus", *arguments).out
    partition = load_corpus(CorpusSpec(kind="mixture", sources=sources, bytes=CAPS), cli.store).partition(
        "lm_train"
    )
    assert partition.domains == [text.split()[0] for text in partition]
    assert set(partition.domains) == set(WEIGHTS)


@pytest.mark.parametrize(
    ("weights", "message"),
    [
        ({"en": 1, "fr": 1}, "'fr', which has no documents.*'en', 'tiny'"),
        ({"en": 1, "tiny": 1}, "'tiny' is too small"),
    ],
)
def test_unusable_domain_is_named(directory, tmp_path, store, weights, message):
    (tmp_path / "tiny.jsonl").write_text("\n".join(f'"word {number}"' for number in range(200)))
    sources = {"en": {"path": directory / "en"}, "tiny": {"path": tmp_path / "tiny.jsonl"}}
    with pytest.raises(UserError, match=message):
        load_corpus(CorpusSpec(kind="mixture", sources=sources, weights=weights), store)


def test_presplit_lines_have_groups_and_domains(tmp_path, store, paragraphs):
    for name, lines in (("a", paragraphs[:100]), ("b", paragraphs[100:200])):
        (tmp_path / "in/lm_val" / name).mkdir(parents=True)
        (tmp_path / "in/lm_val" / name / "x.txt").write_text("\n".join(lines), "utf-8")
    spec = CorpusSpec(kind="presplit", path=tmp_path / "in", document="line", domain_by="directory")
    validation = load_corpus(spec, store).partition("lm_val")
    assert validation.domains == ["a" if text in paragraphs[:100] else "b" for text in validation]
    assert 4 < len(set(validation.groups)) < 30


def test_suite_domains_can_come_from_a_field(directory):
    by_field, by_entry = load_suite(directory, ReadingSpec(domain_by="lang")), load_suite(directory)
    assert [(name, text.sha256) for name, text in by_field.items()] == [
        (name, by_entry[name].sha256) for name in WEIGHTS
    ]
