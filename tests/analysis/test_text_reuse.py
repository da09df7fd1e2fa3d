import json
import random
import shutil
from datetime import UTC, datetime
from pathlib import Path

import pytest

from lmaudit.analysis.receipts import Receipt
from lmaudit.analysis.text_reuse import ReuseDetector, open_user_state, record_scored_text
from lmaudit.corpus import Partition, load_corpus
from lmaudit.corpus.test_split import open_test
from lmaudit.errors import UserError
from lmaudit.specs import CorpusSpec
from lmaudit.store import Store


def write_receipt(documents, store, directory):
    """A receipt without passage hashes, as 0.2.0 wrote them."""
    (directory / "text").mkdir()
    (directory / "text/test.jsonl").write_text("".join(json.dumps({"text": d}) + "\n" for d in documents))
    test = open_test(load_corpus(CorpusSpec(kind="presplit", path=str(directory / "text")), store))
    receipt = Receipt(
        key="key",
        claims=(),
        started=datetime.now(UTC),
        role_sha256=test.sha256,
        test_bytes=test.text_bytes,
        document_hashes=test.list_document_hashes(),
        versions={},
    )
    receipt.save(store)
    return receipt


def find_overlaps(documents, store):
    return ReuseDetector(Partition.from_texts(documents)).find_earlier_passes(store, open_user_state(), None)


def join_pairs(lines, separator):
    return [separator.join(lines[index : index + 2]) for index in range(0, len(lines), 2)]


@pytest.mark.parametrize("kind", ["paragraphs", "short", "chinese"])
def test_resegmented_text_is_detected_from_another_store(kind, paragraphs, store, tmp_path):
    generator = random.Random(0)
    words = " ".join(paragraphs[:40]).split()
    lines = {
        "paragraphs": paragraphs[:60],
        "short": [" ".join(words[index : index + 3]) for index in range(0, len(words), 3)],
        "chinese": ["".join(chr(0x4E00 + generator.randrange(2000)) for _ in range(7)) for _ in range(400)],
    }[kind]
    used, unrelated = lines[: len(lines) // 2], lines[len(lines) // 2 :]
    record_scored_text(write_receipt(used, store, tmp_path), store, open_user_state())
    other, text = Store(tmp_path / "other"), " ".join(used)
    variants = [join_pairs(used, separator) for separator in (" ", "", "\n", " | ")]
    variants += [[text], used[3:9], join_pairs(used[::-1], " ")]
    variants += [[text[index : index + 17] for index in range(0, len(text), 17)]]
    assert [index for index, variant in enumerate(variants) if not find_overlaps(variant, other)] == []
    assert not find_overlaps(unrelated, other)


def test_shared_boilerplate_is_not_reuse(paragraphs, store, tmp_path):
    documents = [f"{paragraphs[0]}\n{text}" for text in paragraphs[1:21]]
    write_receipt(documents[:10], store, tmp_path)
    assert not find_overlaps(documents[10:], store)
    assert find_overlaps(paragraphs[1:11], store)


def test_one_shared_footer_document_is_not_reuse(paragraphs, store, tmp_path):
    footer = paragraphs[0][:200]
    write_receipt([footer, *paragraphs[1:60]], store, tmp_path)
    assert not find_overlaps([footer, *paragraphs[60:120]], store)
    assert find_overlaps(paragraphs[57:120], store)


def test_old_receipt_without_cache_detects_joined_lines(paragraphs, store, tmp_path):
    write_receipt(paragraphs[:20], store, tmp_path)
    shutil.rmtree(store.root / "cache")
    assert find_overlaps(join_pairs(paragraphs[:20], " "), store)


def test_damaged_state_file_is_named(paragraphs, store, tmp_path):
    record_scored_text(write_receipt(paragraphs[:3], store, tmp_path), store, open_user_state())
    (path,) = open_user_state().root.glob("scored-test/*.npz")
    path.write_bytes(path.read_bytes()[:100])
    with pytest.raises(UserError, match="damaged"):
        find_overlaps(paragraphs[3:6], store)


@pytest.mark.parametrize("document", ["line", "paragraph"])
def test_changed_shares_cannot_move_used_text_into_test(document, cli, toy_run, paragraphs, tmp_path):
    path = tmp_path / "text.txt"
    path.write_text("\n\n".join(text.replace(". ", ".\n") for text in paragraphs))
    settings = [setting for setting in toy_run if not setting.startswith("corpus")]
    cli.json("train", *settings, "corpus=files", f"corpus.path='{path}'", "corpus.document=line")
    spec = CorpusSpec(kind="files", path=str(path), document=document)
    shares = dict.fromkeys(("test", "lm_val", "tok_val", "tok_fit", "lm_train"), 0.2)
    corpus = load_corpus(spec.replace(shares=shares), cli.store)
    with pytest.raises(UserError, match="by an earlier run"):
        ReuseDetector(open_test(corpus)).check_unused_by_runs(corpus, cli.store)


def test_another_output_dir_needs_second_pass(cli, toy_study, tmp_path):
    cli.json("study", *toy_study)
    other = Store(shutil.copytree(cli.store.root, tmp_path / "other"))
    assert cli.json("final-test", *toy_study, "go=true")["second_pass"] is False
    cli.store = other
    assert "second_pass=true" in cli.error("final-test", *toy_study, "go=true")
    result = cli.json("final-test", *toy_study, "go=true", "second_pass=true")
    assert result["second_pass"] is json.loads(Path(result["receipt"]).read_text())["second_pass"] is True
    assert len(result["earlier_passes"]) == 1
    assert "second_pass=true" in cli("final-test", *toy_study).out


@pytest.mark.parametrize(("command", "start", "role"), [("train", 560, "lm_val"), ("fit", 0, "tok_fit")])
def test_used_text_cannot_become_test(
    command, start, role, cli, toy_run, toy_text, toy_corpus, paragraphs, tmp_path
):
    cli.json(command, *(toy_run if command == "train" else [*toy_text, "tokenizer.vocab_size=300"]))
    lines = paragraphs[start : start + 20]
    for name, documents in (("same", lines), ("joined", join_pairs(lines, " "))):
        directory = Path(shutil.copytree(toy_corpus, tmp_path / name))
        (directory / f"{role}.jsonl").write_text(json.dumps({"text": "Replacement text."}) + "\n")
        (directory / "test.jsonl").write_text("".join(json.dumps({"text": d}) + "\n" for d in documents))
        corpus = load_corpus(CorpusSpec(kind="presplit", path=str(directory)), cli.store)
        with pytest.raises(UserError, match=f"used as {role}"):
            ReuseDetector(open_test(corpus)).check_unused_by_runs(corpus, cli.store)
