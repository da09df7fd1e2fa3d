"""`lmaudit evaluate`."""

import csv
import json
import math
import shutil
from pathlib import Path

import numpy as np
import pytest

import lmaudit
from lmaudit.lm.sliding import iter_windows
from lmaudit.runs.token_table import find_token_ends
from lmaudit.tokenization.custom.adapter import CustomTokenizer
from lmaudit.tokenization.custom.classes import register_class


@pytest.fixture
def trained(cli, toy_run):
    return cli.json("train", *toy_run)


@pytest.fixture
def other_text(tmp_path):
    (tmp_path / "other" / "lm_val").mkdir(parents=True)
    (tmp_path / "other" / "lm_val" / "zh.txt").write_text("天下大势，分久必合，合久必分。" * 3, "utf-8")
    (tmp_path / "other" / "lm_val" / "code.txt").write_text("def add(a, b):\n    return a + b\n" * 3)
    return ["corpus=presplit", f"corpus.path={tmp_path / 'other'}", "corpus.domain_by=file"]


@pytest.mark.parametrize("stride", [1, 3, 4])
@pytest.mark.parametrize("token_count", range(12))
def test_sliding_windows_score_each_token_once(token_count, stride):
    windows = list(iter_windows(token_count, 4, stride))
    assert [index for _, end, count in windows for index in range(end - count, end)] == [
        *range(1, token_count)
    ]
    assert all(end - start == min(5, token_count) for start, end, _ in windows)


def test_own_lm_val_gives_stored_score(cli, trained, toy_text):
    result = cli.json("evaluate", f"run={trained['run_dir']}", *toy_text)
    for name in ("lm_bpb", "lm_bpb_complete", "val_bytes", "scored_tokens"):
        assert result[name] == pytest.approx(trained[name], rel=1e-6)
    assert result["warnings"] == []


def test_domains_and_tokens_add_up(cli, trained, other_text):
    result = cli.json(
        "evaluate", f"run={trained['run_dir']}", *other_text, "eval_stride=8", "token_bits=true"
    )
    assert sorted(row["val_bytes"] for row in result["domains"].values()) == [96, 135]
    assert sum(row["weight"] * row["lm_bpb"] for row in result["domains"].values()) == pytest.approx(
        result["lm_bpb"]
    )
    rows = list(csv.DictReader(Path(result["token_bits"]).read_text().splitlines()))
    assert sum(int(row["end"]) - int(row["start"]) for row in rows) == result["val_bytes"] == 231
    assert sum(float(row["bits"]) for row in rows) / 231 == pytest.approx(result["lm_bpb_complete"])
    assert [row["start"] for row in rows if row["scored"] == "False"] == ["0", "0"]
    assert len(lmaudit.read_records(cli.store.root)) == 1


def test_test_text_is_refused_and_training_text_is_flagged(cli, trained, toy_corpus, tmp_path):
    def build_command(role):
        (tmp_path / role).mkdir()
        shutil.copy(toy_corpus / f"{role}.jsonl", tmp_path / role / "lm_val.jsonl")
        return "evaluate", f"run={trained['run_dir']}", "corpus=presplit", f"corpus.path={tmp_path / role}"

    assert "final-test" in cli.error(*(command := build_command("test")))
    filler = [json.dumps({"text": f"{number} " * 50_000}) for number in range(100, 110)]
    with (tmp_path / "test" / "lm_val.jsonl").open("a") as file:
        file.write("\n".join(filler))
    assert "0.6% of this lm_val" in cli.error(*command)
    assert "100% of this text is in the lm_train" in cli.json(*build_command("lm_train"))["warnings"][0]


def test_invalid_settings(cli, trained, toy_text):
    assert "run=RUN_DIR" in cli.error("evaluate", *toy_text)
    assert "eval_stride=33" in cli.error("evaluate", f"run={trained['run_dir']}", *toy_text, "eval_stride=33")


class Marked:
    vocab_size = 257

    def encode(self, text):
        return [index for c in text for index in [256] * c.isupper() + list(c.lower().encode())]

    def decode(self, ids):
        parts = b"".join(b"\0" if index == 256 else bytes([index]) for index in ids).decode().split("\0")
        return parts[0] + "".join(part[0].upper() + part[1:] for part in parts[1:])


def test_marker_covers_no_bytes():
    register_class(Marked, "tests.Marked")
    tokenizer = CustomTokenizer.from_instance(Marked(), "tests.Marked", {})
    ids = Marked().encode("aBé!")
    lengths = np.array([len(tokenizer.token_bytes[index]) for index in ids])
    assert find_token_ends(tokenizer, "aBé!".encode(), ids, lengths).tolist() == [1, 1, 2, 3, 4, 5]


@pytest.mark.transformers
def test_exported_model_scores_like_its_run(cli, toy_run, other_text, tmp_path):
    transformers, torch = pytest.importorskip("transformers"), pytest.importorskip("torch")
    run_dir = cli.json("train", *toy_run, "model.tie_embeddings=false")["run_dir"]
    cli.json("export", f"run={run_dir}", f"to={tmp_path / 'model'}")
    model = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "model")
    tokenizer = lmaudit.load_tokenizer(tmp_path / "model")
    nats = 0.0
    for path in (tmp_path / "other" / "lm_val").iterdir():
        for window in torch.tensor(tokenizer.encode([path.read_text("utf-8")])[0].tolist()).split(33):
            if len(window) > 1:
                nats += model(window[None], labels=window[None]).loss.item() * (len(window) - 1)
    result = cli.json(
        "evaluate", f"run={run_dir}", f"pretrained_model={tmp_path / 'model'}", "add_bos=false", *other_text
    )
    assert result["reference"]["lm_bpb"] == pytest.approx(nats / math.log(2) / 231, rel=1e-5)
    # The export's special tokens take a little probability.
    assert result["reference"]["lm_bpb"] == pytest.approx(result["lm_bpb"], rel=0.01)
