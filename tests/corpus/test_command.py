import json
from pathlib import Path

import pytest


@pytest.fixture
def book(tmp_path, paragraphs):
    path = tmp_path / "книга 1.txt"
    lines = [f"{number}. {text}" for number, text in enumerate(paragraphs * 4)]
    path.write_text("\n\n".join(lines), "utf-8")
    return path


def test_json_has_counts_and_hashes_without_file_names(cli, toy_text, paragraphs):
    result = cli.json("corpus", *toy_text)
    lm_val = result["partitions"]["lm_val"]
    assert (lm_val["documents"], lm_val["bytes"]) == (20, len("".join(paragraphs[560:580]).encode()))
    assert (result["documents_read"], result["duplicates"], result["empty"]) == (600, 0, 0)
    assert "jsonl" not in json.dumps(result["partitions"])
    assert (
        json.loads(Path(result["manifest"]).read_text())["partitions"]["lm_val"]["sha256"] == lm_val["sha256"]
    )


def test_single_file_error_suggests_document_setting(cli, book):
    corpus = ["corpus=files", f"corpus.path='{book}'"]
    message = cli.error("corpus", *corpus)
    assert "1 distinct document" in message
    assert "corpus.document=paragraph" in message
    result = cli.json("corpus", *corpus, "corpus.document=paragraph")
    kept, removed = (
        sum(entry["documents"] for entry in result[key].values()) for key in ("partitions", "near_duplicates")
    )
    assert kept + removed == 2_400
    # Each paragraph is there four times, under different numbers.
    assert result["overlap"]["share"] < 0.01
    leaky = cli.json("corpus", *corpus, "corpus.document=paragraph", "corpus.keep_near_duplicates=true")
    assert leaky["overlap"]["share"] > 0.7


def test_output_reports_removed_documents_and_overlap(cli, tmp_path, paragraphs):
    notice = "All rights reserved. " * 10
    roles = {
        "tok_fit": ["a", "a", ""],
        "tok_val": ["b"],
        "test": ["c"],
        "lm_train": [f"<{notice}>{paragraphs[0]}"],
    }
    for role, texts in (
        roles | {"lm_val": [notice + paragraphs[1].encode("ascii", "ignore").decode().ljust(630)[:630]]}
    ).items():
        (tmp_path / f"{role}.jsonl").write_text("\n".join(map(json.dumps, texts)))
    out = cli("corpus", "corpus=presplit", f"corpus.path='{tmp_path}'").out
    assert "left out 1 empty and 1 duplicate" in out
    assert "25.00% of lm_val" in out


def test_protocol_caps_lm_train_unless_cap_is_set(cli):
    def get_lm_train(*overrides):
        return cli.json("corpus", *overrides)["partitions"]["lm_train"]

    explicit = get_lm_train("corpus.bytes.lm_train=1e6")
    assert (
        explicit
        == get_lm_train("corpus.bytes.lm_train=1_000_000")
        == get_lm_train("protocol.train_bytes=1e6")
    )
    assert 1e6 <= explicit["bytes"] < 1.3e6


def test_path_list_equals_glob(cli, toy_corpus):
    listed = ",".join(f"'{path}'" for path in toy_corpus.iterdir())
    by_list = cli.json("corpus", "corpus=files", f"corpus.path=[{listed},'{toy_corpus}']")
    by_glob = cli.json("corpus", "corpus=files", f"corpus.path='{toy_corpus}/*.jsonl'")
    assert (by_list["partitions"], by_list["duplicates"]) == (by_glob["partitions"], 600)


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        (["corpus=files"], "Add corpus.path="),
        (["corpus.path=a.txt"], "Add corpus=files"),
        (["corpus=files", "corpus.path=missing.txt"], "no file or directory at"),
        (["corpus=presplit", "corpus.path=missing"], "tok_fit.jsonl"),
        (["corpus.shares.lm_val=0.2"], "add up to 1.16"),
        (["corpus.encoding=klingon"], "corpus.encoding=klingon is not valid"),
        (["corpus.document=page"], "'paragraph'"),
        (["corpus.revision=main"], "corpus=hub only"),
        (["corpus.group_field=site"], "has no fields"),
    ],
)
def test_invalid_setting_error_names_the_fix(cli, overrides, message):
    assert message in cli.error("corpus", *overrides)
