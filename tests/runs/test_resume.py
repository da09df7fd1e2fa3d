"""Resuming after signals, failed writes and damaged files, with real processes."""

import resource
import signal
from pathlib import Path

import pytest
from processes import read_json_output, start_command, wait_for_path

from lmaudit.runs import read_records, trajectory

LONG = ["protocol.steps=150", "protocol.eval_every=10"]


def are_bit_identical(first, second):
    curves = [[(point["lm_bpb"], point["train_loss"]) for point in run["curve"]] for run in (first, second)]
    return curves[0] == curves[1] and first["checkpoint_sha256"] == second["checkpoint_sha256"]


def test_repeatedly_interrupted_run_is_bit_identical(cli, toy_run, store, tmp_path):
    reached = 0
    for signal_number, status, pattern in [
        (signal.SIGINT, 130, "resume-{}"),
        (signal.SIGTERM, 143, "resume-{}"),
        (signal.SIGKILL, -9, "*resume-{}*"),  # usually during the checkpoint's write
    ]:
        process = start_command(
            "train",
            *toy_run,
            *LONG,
            f"output_dir={store.root}",
            preexec_fn=lambda: signal.signal(signal.SIGINT, signal.default_int_handler),
        )
        wait_for_path(store.root, "runs/*/" + pattern.format(reached + 20), process)
        process.send_signal(signal_number)
        out, err = process.communicate(timeout=120)
        assert (process.returncode, out) == (status, "")
        assert "Traceback" not in err
        reached = max(int(path.name.removeprefix("resume-")) for path in store.root.glob("runs/*/resume-*"))

    resumed = cli.json("train", *toy_run, *LONG)
    assert resumed["resumed_from_step"] == reached >= 50
    assert are_bit_identical(
        resumed, cli.json("train", *toy_run, *LONG, f"output_dir={tmp_path / 'uninterrupted'}")
    )
    assert sorted(path.name for path in Path(resumed["run_dir"]).parent.iterdir()) == [
        "resume-150",
        "steps-150",
    ]


def test_failed_write_preserves_previous_checkpoint(cli, toy_run, store, tmp_path):
    cli.json("train", *toy_run)
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (40_000, limits[1]))
    try:
        message = cli.error("train", *toy_run, "protocol.steps=16")
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert "File too large" in message
    assert not list(store.root.rglob("*.partial"))
    resumed = cli.json("train", *toy_run, "protocol.steps=16")
    assert resumed["resumed_from_step"] == 8
    assert are_bit_identical(
        resumed, cli.json("train", *toy_run, "protocol.steps=16", f"output_dir={tmp_path / 'b'}")
    )


def flip_last_byte(path):
    data = path.read_bytes()
    path.write_bytes(data[:-1] + bytes([data[-1] ^ 1]))


@pytest.mark.parametrize("name", ["state.safetensors", "history.npz"])
def test_damaged_checkpoint_is_reported(cli, toy_run, name):
    first = cli.json("train", *toy_run)
    directory = Path(first["run_dir"]).with_name("resume-8")
    flip_last_byte(directory / name)
    assert f"{directory} is damaged" in cli.error("train", *toy_run, "protocol.steps=12")
    assert cli.json("train", *toy_run) == first


def test_damaged_cache_entries_are_rebuilt(cli, toy_run, store, tmp_path):
    cli.json("train", *toy_run)
    for path in (store.root / "cache").rglob("*"):
        if path.is_file() and path.stat().st_size and path.name != "checksums.json":
            flip_last_byte(path)
    fresh = cli.json("train", *toy_run, "seed=1", f"output_dir={tmp_path / 'fresh'}")
    assert are_bit_identical(cli.json("train", *toy_run, "seed=1"), fresh)


def test_concurrently_replaced_checkpoint_is_reread(cli, toy_run, monkeypatch):
    directory = Path(cli.json("train", *toy_run)["run_dir"]).with_name("resume-8")
    is_intact = trajectory.is_intact

    def rename_then_verify(*args):
        if directory.exists():
            directory.rename(directory.with_name("resume-9"))
        return is_intact(*args)

    monkeypatch.setattr(trajectory, "is_intact", rename_then_verify)
    (point,) = trajectory.Trajectory(directory.parent).read_resume_points()
    assert point.directory.name == "resume-9"


def test_concurrent_jobs_train_once(toy_run, store):
    processes = [start_command("train", *toy_run, f"output_dir={store.root}") for _ in range(2)]
    first, second = map(read_json_output, processes)
    assert first == second
    assert len(read_records(store)) == len(list(store.root.glob("tokenizers/*"))) == 1
