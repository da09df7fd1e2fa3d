"""Multi-process training, by DDP and by Hydra's launchers, matches single-process training."""

import math
import os
import signal
import sys
from types import SimpleNamespace

import pytest
from processes import read_json_output, start_command, wait_for_path

from lmaudit.errors import UserError
from lmaudit.runs import read_records

# Five windows leave the second rank without one for its third micro-batch.
UNEVEN = ["protocol.batch_size=5", "trainer.micro_batch_size=1"]
TWO_RANKS = ["trainer=ddp", "trainer.devices=2"]
LAUNCHERS = [["hydra/launcher=joblib", "hydra.launcher.n_jobs=2"], ["hydra/launcher=submitit_local"]]


@pytest.fixture(autouse=True)
def loopback_interface(monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo" if sys.platform == "linux" else "lo0")


@pytest.fixture
def train_single_process(cli, toy_run, tmp_path):
    return lambda *overrides: cli.json("train", *toy_run, *overrides, f"output_dir={tmp_path / 'single'}")


def assert_results_match(ranks, single):
    assert ranks["hardware"].startswith("2 x ")
    assert (ranks["key"], ranks["scored_tokens"]) == (single["key"], single["scored_tokens"])
    for name in ("lm_bpb", "train_loss"):
        assert ranks["curve"][-1][name] == pytest.approx(single["curve"][-1][name], abs=2e-3)


def test_two_rank_sweep_in_joblib_workers_matches_single_process(cli, toy_run, store, train_single_process):
    cli.json("train", *toy_run, *UNEVEN, "protocol.steps=4")
    sweep = ["-m", "protocol.steps=8,12", "logger=wandb", f"output_dir={store.root}", *LAUNCHERS[0]]
    overrides = [item for item in toy_run if not item.startswith(("protocol.steps", "logger"))]
    first, second = read_json_output(start_command("train", *overrides, *UNEVEN, *TWO_RANKS, *sweep))["jobs"]
    assert_results_match(first, train_single_process(*UNEVEN))
    assert_results_match(second, train_single_process(*UNEVEN, "protocol.steps=12"))
    assert second["resumed_from_step"] >= 4
    assert len(list(store.root.glob("wandb/offline-run-*"))) == 2


def test_error_in_a_spawned_rank_has_no_traceback(toy_run, store):
    process = start_command("train", *toy_run, *TWO_RANKS, "optimizer.lr=1e30", f"output_dir={store.root}")
    _, err = process.communicate(timeout=300)
    assert (process.returncode, err.count("Training diverged")) == (1, 1)
    assert "Traceback" not in err


@pytest.mark.parametrize(("world_size", "batch_size"), [(2, 5), (3, 32)])
def test_micro_batch_size_holds_when_ranks_do_not_divide_the_batch(
    cli, toy_run, monkeypatch, world_size, batch_size
):
    """Each rank's Trainer is replaced by one that only iterates over that rank's data loader."""
    sizes = []

    def collect_sizes(trainer, module):
        for rank in range(world_size):
            module.trainer = SimpleNamespace(global_rank=rank, world_size=world_size)
            sizes.append([len(ids) for ids, _ in module.train_dataloader()])
        raise UserError("collected")

    monkeypatch.setattr("lmaudit.lm.training.spawn_ranks", lambda function, _: function())
    monkeypatch.setattr("lightning.pytorch.Trainer.fit", collect_sizes)
    settings = [f"trainer.devices={world_size}", f"protocol.batch_size={batch_size}", "protocol.steps=1"]
    assert "collected" in cli.error("train", *toy_run, *settings, "trainer.micro_batch_size=1")
    assert sizes == [[1] * math.ceil(batch_size / world_size)] * world_size


def test_torchrun_matches_single_process(toy_run, store, train_single_process):
    torchrun = [
        sys.executable,
        "-m",
        "torch.distributed.run",
        "--nproc-per-node=2",
        "--master-addr=127.0.0.1",
    ]
    launcher = [*torchrun, f"--master-port={20_000 + os.getpid() % 10_000}", "-m", "lmaudit.cli"]
    result = read_json_output(
        start_command("train", *toy_run, *UNEVEN, *TWO_RANKS, f"output_dir={store.root}", launcher=launcher)
    )
    assert_results_match(result, train_single_process(*UNEVEN))


@pytest.mark.parametrize(("signal_number", "status"), [(signal.SIGTERM, 143), (signal.SIGKILL, -9)])
def test_signal_terminates_all_ranks_and_single_process_resumes(cli, toy_run, store, signal_number, status):
    # A shell's background jobs ignore SIGINT, which is how torch tells ranks that their parent has died.
    ignore_sigint = {"preexec_fn": lambda: signal.signal(signal.SIGINT, signal.SIG_IGN)}
    process = start_command(
        "train", *toy_run, *TWO_RANKS, "protocol.steps=100000", f"output_dir={store.root}", **ignore_sigint
    )
    wait_for_path(store.root, "runs/*/resume-*", process)
    process.send_signal(signal_number)
    # The pipes close only when the last rank has exited.
    _, err = process.communicate(timeout=120)
    assert process.returncode == status
    assert "Traceback" not in err
    reached = max(int(path.name.removeprefix("resume-")) for path in store.root.glob("runs/*/resume-*"))
    assert cli.json("train", *toy_run, f"protocol.steps={reached + 4}")["resumed_from_step"] == reached


@pytest.mark.parametrize("launcher", LAUNCHERS, ids=["joblib", "submitit"])
def test_launched_sweep_matches_single_process(toy_run, store, train_single_process, launcher):
    jobs = read_json_output(
        start_command("train", "-m", *toy_run, "seed=0,1", *launcher, f"output_dir={store.root}")
    )["jobs"]
    assert [job["lm_bpb"] for job in jobs] == [
        train_single_process(f"seed={seed}")["lm_bpb"] for seed in (0, 1)
    ]
    assert len(list(store.root.glob("tokenizers/*"))) == 1


@pytest.mark.parametrize("launcher", LAUNCHERS, ids=["joblib", "submitit"])
def test_launched_study_matches_single_process(toy_run, store, train_single_process, tmp_path, launcher):
    (tmp_path / "conf" / "study").mkdir(parents=True)
    (tmp_path / "conf" / "study" / "pair.yaml").write_text(
        "name: pair\nseeds: [0]\narms:\n  raw: {tokenizer: raw}\n  gpt2: {tokenizer: gpt2}\n"
    )
    study = ["study", "study=pair", "--config-dir", tmp_path / "conf"]
    assert (
        read_json_output(start_command(*study, *toy_run, *launcher, f"output_dir={store.root}"))["trained"]
        == 2
    )
    scores = {record.spec.tokenizer.name: record.lm_bpb for record in read_records(store)}
    assert scores == {name: train_single_process(f"tokenizer={name}")["lm_bpb"] for name in ("raw", "gpt2")}
    assert list(store.root.glob("cache/sweeps/*/1"))


@pytest.mark.parametrize(
    ("override", "expected"),
    [("seed=41", "seed is 0 on rank 0 and 41 on rank 1"), ("corpus.bytes.lm_train=9000", "and lm_train is")],
)
def test_ranks_with_different_settings_stop_before_training(toy_run, store, override, expected):
    shared = {"WORLD_SIZE": "2", "LOCAL_WORLD_SIZE": "2", "MASTER_ADDR": "127.0.0.1"}
    shared |= {"MASTER_PORT": str(20_000 + os.getpid() % 10_000)}
    processes = [
        start_command(
            *("train", *toy_run, *TWO_RANKS, f"output_dir={store.root}", *overrides),
            env=os.environ | shared | {"RANK": str(rank), "LOCAL_RANK": str(rank)},
        )
        for rank, overrides in enumerate([[], [override]])
    ]
    messages = [process.communicate(timeout=300)[1] for process in processes]
    assert [process.returncode for process in processes] == [1, 1]
    assert expected in messages[0]
    assert "Traceback" not in "".join(messages)
    assert not list(store.root.glob("runs/*/*"))
