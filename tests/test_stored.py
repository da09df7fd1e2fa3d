"""Every artifact of every release still opens. `stored/make.sh` writes a release's archive."""

import csv
import json
import tarfile
from functools import reduce
from operator import getitem
from pathlib import Path

import numpy as np
import pytest
from safetensors.numpy import load_file

import lmaudit
from lmaudit import runs
from lmaudit.analysis.receipts import read_receipts
from lmaudit.analysis.study import Study
from lmaudit.corpus import Partition
from lmaudit.corpus.manifest import Manifest
from lmaudit.errors import UserError
from lmaudit.runs.trajectory import Trajectory

TOY = ["--config-dir", "conf", "study=toy", "logger=none"]
TEXT = ["corpus=presplit", "corpus.path=text"]


def select_release(version):
    return pytest.mark.parametrize("release", [version], indirect=True)


@pytest.fixture(autouse=True, params=["0.1.0", "0.2.0"])
def release(request, tmp_path, monkeypatch):
    """Unpacks `conf/`, `text/` and the `outputs/` that `store` and `cli` use."""
    with tarfile.open(Path(__file__).parent / "stored" / f"{request.param}.tar.xz") as archive:
        archive.extractall(tmp_path, filter="data")
    monkeypatch.chdir(tmp_path)


def read_stored_json(pattern):
    paths = sorted(Path("outputs").glob(pattern))
    assert paths
    return {path: json.loads(path.read_bytes()) for path in paths}


def read_partition(role):
    lines = Path("text", f"{role}.jsonl").read_text("utf-8").splitlines()
    return Partition.from_texts([json.loads(line)["text"] for line in lines])


def select_written_fields(read, written):
    """Return `read` with only the fields that `written` has."""
    if isinstance(written, dict):
        return {name: select_written_fields(read[name], value) for name, value in written.items()}
    if isinstance(written, list):
        return [select_written_fields(*pair) for pair in zip(read, written, strict=True)]
    return read


@pytest.mark.parametrize(
    ("pattern", "read"),
    [
        ("manifests/*/*/manifest.json", lambda path, store: Manifest.model_validate_json(path.read_bytes())),
        ("runs/*/steps-*/record.json", lambda path, store: lmaudit.read_record(path.parent)),
        ("studies/*/study.json", lambda path, store: Study.load(path.parent)),
        ("receipts/*.json", lambda path, store: read_receipts(store)[0]),
    ],
    ids=["manifest", "record", "study", "receipt"],
)
def test_every_field_is_read_as_it_was_written(store, pattern, read):
    for path, written in read_stored_json(pattern).items():
        assert select_written_fields(read(path, store).model_dump(mode="json"), written) == written


def test_corpus_hashes_and_tokenizer_keys_are_stable(cli):
    (manifest,) = read_stored_json("manifests/*/*/manifest.json").values()
    roles = manifest["partitions"]
    assert select_written_fields(cli.json("corpus", *TEXT)["partitions"], roles) == roles
    stored_paths = {
        (path.parent / about["file"]).resolve()
        for path, about in read_stored_json("tokenizers/*/about.json").items()
    }
    fits = (
        cli.json("fit", *TEXT, f"tokenizer={name}", "tokenizer.vocab_size=320")
        for name in ("gpt2", "unigram")
    )
    assert {Path(fit["path"]) for fit in fits} <= stored_paths


def test_checkpoint_reproduces_record_and_receipt_scores(store):
    (receipt,), records = read_receipts(store), runs.read_records(store)
    records = [record for record in records if record.last_step == 40]
    assert len(records) == len(receipt.scores) == 4
    for record in records:
        texts = lmaudit.load_corpus(record.spec.corpus).partition("lm_val"), read_partition("test")
        val, test = (runs.score_run(record, text, store) for text in texts)
        assert val.document_bits == pytest.approx(record.document_bits(), rel=1e-5)
        assert (record.document_groups(), record.document_domains()) == (None, None)
        assert record.document_weights().tolist() == [1] * record.val_documents
        assert val.lm_bpb_complete == pytest.approx(record.lm_bpb_complete, abs=1e-5)
        scores = receipt.scores[f"{record.checkpoint_sha256}:{record.tokenizer_sha256}"]
        assert test.lm_bpb == pytest.approx(scores["lm_bpb"], abs=1e-5)


def test_resume_history_matches_record_curve(store):
    (directory,) = store.root.glob("runs/*/resume-40")
    (point,), (record,) = (
        Trajectory(directory.parent).read_resume_points(),
        Trajectory(directory.parent).read_results(),
    )
    curve = {entry.step: entry.bits / record.val_bytes for entry in point.history}
    assert curve == pytest.approx({entry.step: entry.lm_bpb for entry in record.curve})


def test_stored_run_is_exported(cli):
    for record in {record.tokenizer_sha256: record for record in runs.read_records(cli.store)}.values():
        directory = Path(cli.json("export", f"run='{record.run_dir}'")["path"])
        embedding = load_file(directory / "model.safetensors")["model.embed_tokens.weight"]
        assert np.array_equal(embedding, load_file(record.checkpoint)["embedding"])
        ids = lmaudit.load_tokenizer(directory / "tokenizer.json").encode(list(read_partition("lm_val")))
        assert sum(map(len, ids)) == record.val_tokens


@select_release("0.1.0")
def test_old_runs_are_reported_with_new_ones_and_test_split_stays_consumed(cli):
    old = [record["lm_bpb"] for record in read_stored_json("runs/*/steps-*/record.json").values()]
    receipts = read_stored_json("receipts/*.json")
    assert cli.json("study", *TOY, "study.seeds=[2,3]")["trained"] == 4

    with Path(cli.json("report", "logger=none")["runs_csv"]).open(encoding="utf-8-sig") as file:
        reported = [float(row["lm_bpb"]) for row in csv.DictReader(file)]
    assert len(reported) == len(old) + 4
    assert set(old) < set(reported)

    assert "Refused: 2 of these" in cli.error("final-test", *TOY, "study.seeds=[2,3]", "go=true")
    assert read_stored_json("receipts/*.json") == receipts


@select_release("0.1.0")
def test_upgrade_override_reuses_old_runs_and_receipt(cli):
    assert cli.json("study", *TOY, "model.kept_types=null")["trained"] == 0
    result = cli.json("final-test", *TOY, "model.kept_types=null")
    assert (result["state"], Path(result["receipt"])) == ("finished", *cli.store.root.glob("receipts/*.json"))


def read_arguments(name):
    return Path("commands", f"{name}.args").read_text().splitlines()


def get_file_states():
    patterns = ("runs/**/*", "tokenizers/**/*", "receipts/*.json")
    paths = (path for pattern in patterns for path in Path("outputs").glob(pattern))
    return {path: (path.stat().st_ino, path.read_bytes()) for path in paths if path.is_file()}


def collect_values(data, names):
    """Return the values of the keys in `names`, at any depth of a command's JSON output."""
    if isinstance(data, list):
        return [value for item in data for value in collect_values(item, names)]
    if isinstance(data, dict):
        return [data[name] for name in names if name in data] + collect_values(
            [data[name] for name in sorted(data)], names
        )
    return []


@select_release("0.2.0")
@pytest.mark.parametrize(
    ("command", "names"),
    [
        ("fit", ["sha256"]),
        ("pretrained", ["sha256"]),
        ("study", ["lm_bpb", "differences"]),
        ("final-test", ["state"]),
        ("compare", ["winner", "val_bytes"]),
        ("leaderboard", ["author", "rank"]),
    ],
)
def test_command_repeats_its_output_without_fitting_or_training(cli, command, names):
    expected = collect_values(json.loads(Path("commands", f"{command}.json").read_bytes()), names)
    file_states = get_file_states()
    assert expected
    output = cli.json(*read_arguments(command))
    if command == "compare":
        del output["forecast"]  # It has a winner of its own, and 0.2.0 had no forecast.
    assert collect_values(output, names) == expected
    assert get_file_states() == file_states


@select_release("0.2.0")
def test_interrupted_run_resumes(cli):
    (directory,) = (path for path in cli.store.root.glob("runs/*") if not any(path.glob("steps-*")))
    point = Trajectory(directory).read_resume_points()[0]
    result = cli.json(*read_arguments("interrupted"))
    assert (Path(result["run_dir"]).parent, result["resumed_from_step"]) == (directory, point.step)
    uninterrupted = cli.json(*read_arguments("interrupted"), "output_dir=uninterrupted")
    assert result["last_step"] == 200 > point.step
    assert result["lm_bpb"] == pytest.approx(uninterrupted["lm_bpb"], abs=1e-3)


@pytest.mark.parametrize(
    "path",
    [
        *("lm_bpb", "lm_bpb_complete", "best_step", "val_bytes", "vocab_size", "train_tokens"),
        *("body_parameters", "spec.seed", "spec.optimizer.lr", "spec.protocol.steps"),
        *("curve.0.lm_bpb", "curve.0.lm_bpb_complete", "curve.0.step"),
    ],
)
def test_edited_record_is_rejected_without_checksums(path):
    record_path, fields = next(iter(read_stored_json("runs/*/steps-40/record.json").items()))
    *parent_keys, name = (int(key) if key.isdigit() else key for key in path.split("."))
    reduce(getitem, parent_keys, fields)[name] += 1
    record_path.write_text(json.dumps(fields))
    with pytest.raises(UserError, match=f"{record_path} is damaged"):
        lmaudit.read_records()


@pytest.mark.parametrize("name", ["document_bits.npz", "tokenizer/tokenizer.json"])
@pytest.mark.parametrize("size", [0, 500])
def test_truncated_file_is_rejected_without_checksums(name, size):
    path = next(Path("outputs").glob(f"runs/*/steps-40/{name}"))
    path.write_bytes(path.read_bytes()[:size])
    with pytest.raises(UserError, match=f"{name.partition('/')[0]} is damaged"):
        lmaudit.read_records()
