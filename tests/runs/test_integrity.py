"""A damaged result is rebuilt or reported by file name, and its numbers are never used."""

import json
import shutil
from pathlib import Path

import pytest

import lmaudit
from lmaudit.errors import UserError


@pytest.fixture
def result(cli, toy_run):
    return cli.json("train", *toy_run)


def test_every_damaged_file_is_named(cli, toy_run, result):
    run_dir = Path(result["run_dir"])
    for name in ("record.json", "document_bits.npz", "tokenizer/tokenizer.json", "checksums.json"):
        path = run_dir / name
        content = path.read_bytes()
        path.write_bytes(content[: len(content) // 2])
        for command in (["train", *toy_run], ["report", "logger=none"], ["export", f"run='{run_dir}'"]):
            assert f"{path} is damaged" in cli.error(*command)
        path.write_bytes(content)
    assert cli.json("train", *toy_run) == result


def test_edited_field_is_rejected_and_deletion_rebuilds_the_result(cli, toy_run, result):
    path = Path(result["run_dir"], "record.json")
    fields = json.loads(path.read_bytes())
    for name in ("lm_bpb", "train_bytes"):
        path.write_text(json.dumps(fields | {name: 1}))
        with pytest.raises(UserError, match=r"record\.json is damaged"):
            lmaudit.read_records(cli.store.root)
    shutil.rmtree(path.parent)
    assert cli.json("train", *toy_run)["lm_bpb"] == result["lm_bpb"]


def test_result_without_record_is_not_omitted_from_a_report(cli, toy_run, result):
    cli.json("train", *toy_run, "seed=1")
    path = Path(result["run_dir"], "record.json")
    path.unlink()
    assert f"{path} is damaged" in cli.error("report", "logger=none")


def test_result_in_the_directory_of_another_budget_is_rejected(cli, toy_run, result):
    shutil.copytree(result["run_dir"], Path(result["run_dir"]).with_name("steps-12"))
    assert "steps-12/record.json is damaged" in cli.error("train", *toy_run, "protocol.steps=12")


def test_damaged_checkpoint_is_restored_or_named(cli, toy_run, result):
    path = Path(result["run_dir"], "best.safetensors")
    content = path.read_bytes()
    path.write_bytes(content[:-1])
    assert cli.json("train", *toy_run) == result
    assert path.read_bytes() == content

    path.write_bytes(content[:-1])
    shutil.rmtree(path.parent.with_name("resume-8"))
    assert str(path) in cli.error("train", *toy_run)
    assert cli.json("train", *toy_run, "protocol.also_steps=[8]")["lm_bpb"] == result["lm_bpb"]
    assert path.read_bytes() == content
