"""The real wandb client, offline, with its run files read back."""

import csv
import json
import os
import re
import socket
import subprocess
import sys
from collections import defaultdict
from pathlib import Path
from types import SimpleNamespace

import pytest
from processes import read_json_output, start_command
from torch.optim.optimizer import register_optimizer_step_post_hook

from lmaudit.runs import read_records


def list_run_files(store):
    return sorted(store.root.glob("wandb/offline-run-*/*.wandb"))


def inspect_run_file(path, *options):
    return subprocess.check_output(
        [sys.executable, "-m", "wandb", "leet", "inspect", "--json", *options, path]
    )


def read_overview(path):
    return json.loads(inspect_run_file(path, "--summary"))


def read_history(path):
    records = map(json.loads, inspect_run_file(path).splitlines())
    return [record["history"]["item"] for record in records if "history" in record]


def test_run_logs_config_curves_and_summary_but_no_text(cli, toy_run, store, paragraphs):
    cli.json("train", *toy_run, "seed=3")
    result = cli.json("train", *toy_run, "seed=3", "protocol.steps=12", "logger=wandb")
    (path,) = list_run_files(store)
    run = read_overview(path)
    assert re.fullmatch("gpt2-300-[0-9a-f]{8}", run["config"]["condition"])
    assert (run["config"]["seed"], run["config"]["study"]) == (3, None)
    assert run["summary"]["lm_bpb"] == result["lm_bpb"]

    rows = read_history(path)
    curve = [(row["updates"], row["tokens"], row["val/lm_bpb"]) for row in rows if "val/lm_bpb" in row]
    assert curve == [(point["step"], point["step"] * 4 * 32, point["lm_bpb"]) for point in result["curve"]]
    assert rows[-1]["bytes"] == round(12 * 4 * 32 * result["train_bytes"] / result["train_tokens"])
    speed = next(row for row in rows if "train/mfu" in row)
    assert min(speed["train/mfu"], speed["train/tokens_per_second"]) > 0

    logged = b"".join(file.read_bytes() for file in path.parent.rglob("*") if file.is_file())
    assert not any(text[:30].encode() in logged for text in paragraphs)


def test_sweep_logs_each_job_once(cli, toy_run, store):
    overrides = [item for item in toy_run if not item.startswith(("tokenizer.vocab_size", "logger"))]
    sweep = ["train", "-m", *overrides, "tokenizer.vocab_size=260,300,400", "seed=0,1,2"]
    jobs = cli.json(*sweep)["jobs"]
    assert len({job["lm_bpb"] for job in jobs}) == len(read_records(store)) == len(list_run_files(store)) == 9
    assert read_overview(list_run_files(store)[-1])["summary"]["lm_bpb"] in {job["lm_bpb"] for job in jobs}
    assert "tokenizer.vocab_size=400 seed=2" in cli(*sweep).out
    assert len(list_run_files(store)) == 9


@pytest.fixture
def logged_runs(monkeypatch):
    """Replace `wandb.init`, and collect the config and summary of each run of job type `train`."""
    collected = []

    def init(config, job_type, **_):
        def ignore(*_, **__):
            pass

        run = SimpleNamespace(config=config, summary={}, disabled=False, offline=True)
        run.define_metric = run.log = run.finish = ignore
        if job_type == "train":
            collected.append(run)
        return run

    monkeypatch.setattr("wandb.init", init)
    return collected


def test_documented_grouping_reproduces_runs_csv(cli, toy_run, tmp_path, logged_runs):
    (tmp_path / "study").mkdir()
    (tmp_path / "study" / "toy.yaml").write_text("arms: {raw: {tokenizer: raw}, gpt2: {tokenizer: gpt2}}")
    study = ["study", "--config-dir", tmp_path, "study=toy", *toy_run]
    cli.json(*study, "study.seeds=[0]")
    cli.json(*study, "study.seeds=[0,1]", "logger=wandb")
    # One more seed, and a replay to step 6 of the trajectories that exist.
    extended = cli.json(*study, "study.seeds=[0,1,2]", "protocol.also_steps=[6]", "logger=wandb")
    shorter = cli.json(*study, "study.seeds=[0]", "protocol.steps=4", "logger=wandb")

    groups = defaultdict(list)
    for run in logged_runs:
        config = run.config
        assert config["protocol"]["steps"] == run.summary["last_step"]
        groups[config["study"]].append((config["condition"], config["seed"], run.summary["lm_bpb"]))
    for result, logged_rows in zip((extended, shorter), groups.values(), strict=True):
        with Path(result["runs_csv"]).open(encoding="utf-8-sig") as file:
            rows = [
                (row["condition"], int(row["seed"]), float(row["lm_bpb"])) for row in csv.DictReader(file)
            ]
        assert sorted(logged_rows) == sorted(rows)


def test_each_budget_is_logged_as_a_separate_run(cli, toy_run, logged_runs):
    train = ["train", *toy_run, "logger=wandb"]
    cli.json(*train, "protocol.steps=20")
    cli.json(*train, "protocol.steps=8")
    cli.json(*train, "protocol.steps=20", "protocol.also_steps=[8,10]")
    budgets = [(run.config["protocol"]["steps"], run.summary["last_step"]) for run in logged_runs]
    assert budgets == [(20, 20), (8, 8), (10, 10)]
    assert len({run.config["condition"] for run in logged_runs}) == 3


def test_sweep_conditions_differ_in_everything_but_the_seed(cli, toy_run, logged_runs):
    sweep = ["optimizer.lr=0.01,0.02", "tokenizer.fit_bytes=2000,20000", "seed=0,1"]
    cli.json("train", "-m", *toy_run, "logger=wandb", *sweep)
    seeds = defaultdict(list)
    for run in logged_runs:
        seeds[run.config["condition"]].append(run.config["seed"])
    assert list(seeds.values()) == [[0, 1]] * 4


def test_run_files_contain_no_file_name_domain_or_metadata(cli, toy_run, store, paragraphs, tmp_path):
    (tmp_path / "text").mkdir()
    rows = (
        {"secret_body": text, "secret_id": f"secret_{index}", "secret_kind": f"secret_{index % 2}"}
        for index, text in enumerate(paragraphs)
    )
    (tmp_path / "text" / "secret_file.jsonl").write_text("\n".join(map(json.dumps, rows)))
    corpus = ["corpus=files", f"corpus.path='{tmp_path / 'text'}'"]
    fields = ["corpus.text_field=secret_body", "corpus.group_field=secret_id", "corpus.domain_by=secret_kind"]
    fields.append("corpus.weights={secret_0:2,secret_1:1}")
    shares = ["corpus.shares.lm_val=0.2", "corpus.shares.lm_train=0.38"]
    cli.json("train", *toy_run, *corpus, *fields, *shares, "logger=wandb")
    (path,) = list_run_files(store)
    assert read_overview(path)["config"]["corpus"]["path"] == str(tmp_path / "text")
    files = [file for file in (store.root / "wandb").rglob("*") if file.is_file()]
    assert [file for file in files if b"secret_" in file.read_bytes()] == []


@pytest.mark.parametrize("failing_function", ["wandb.init", "wandb.Run.log", "wandb.Run.finish"])
def test_wandb_failure_preserves_result(cli, toy_run, store, monkeypatch, failing_function):
    def raise_error(*_, **__):
        raise RuntimeError("no service")

    monkeypatch.setattr(failing_function, raise_error)
    outcome = cli("train", *toy_run, "logger=wandb")
    assert (outcome.status, outcome.err.count("wandb failed (no service)")) == (0, 1)
    assert len(read_records(store)) == 1


@pytest.fixture
def mock_server(tmp_path):
    """A loopback socket as wandb's server and as the HTTP proxy, and an environment with no login."""
    with socket.create_server(("127.0.0.1", 0)) as server:
        address = f"http://127.0.0.1:{server.getsockname()[1]}"
        hidden = {"WANDB_MODE", "WANDB_API_KEY", "WANDB_IDENTITY_TOKEN_FILE", "NO_PROXY", "no_proxy"}
        env = {name: value for name, value in os.environ.items() if name not in hidden}
        env |= dict.fromkeys(
            ["WANDB_BASE_URL", "HTTP_PROXY", "HTTPS_PROXY", "http_proxy", "https_proxy"], address
        )
        yield server, env | {"NETRC": str(tmp_path / "netrc"), "WANDB_CONFIG_DIR": str(tmp_path)}


def test_run_without_login_is_offline_and_opens_no_connection(toy_run, store, mock_server):
    server, env = mock_server
    read_json_output(
        start_command(
            "train", *toy_run, "logger=wandb", f"output_dir={store.root}", env=env, stdin=subprocess.DEVNULL
        )
    )
    assert len(list_run_files(store)) == 1
    server.setblocking(False)
    with pytest.raises(BlockingIOError):
        server.accept()


def test_interrupted_run_resumes_offline_without_repeating_the_curve(cli, toy_run, store):
    def interrupt(optimizer, *_):
        if optimizer.step_count == 6:
            raise KeyboardInterrupt

    with register_optimizer_step_post_hook(interrupt):
        assert cli("train", *toy_run, "logger=wandb").status == 130
    cli.json("train", *toy_run, "logger=wandb")
    first, second = list_run_files(store)
    assert first.name == second.name
    assert [[row["updates"] for row in read_history(path)] for path in (first, second)] == [[4], [8]]
