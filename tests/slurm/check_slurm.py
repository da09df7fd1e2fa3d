"""lmaudit on a real Slurm. `make test-slurm` starts one and runs this file, which `make test` skips."""

import json
import os
import pty
import re
import shlex
import signal
import subprocess
import time
from pathlib import Path

import pytest
from processes import LMAUDIT, start_command, wait_for_path

from lmaudit.runs import read_records
from lmaudit.store import Store

SLURM = ["hydra/launcher=submitit_slurm"]
# While the file `slow` exists, a job sleeps between steps. So its run outlasts any time limit.
# The file `builds` gets the job id of each process that fills a cache.
SITECUSTOMIZE = """
import os, pathlib, sys, time
directory = pathlib.Path(__file__).parent

def observe_call(event, args):
    if event == "os.mkdir" and str(args[0]).endswith(".partial"):
        with (directory / "builds").open("a") as file:
            print(os.environ.get("SLURM_JOB_ID"), pathlib.Path(args[0]).parent.name, file=file)

def check_existence(path, exists=pathlib.Path.exists):
    if path.name.endswith("stop-requested") and "SLURM_JOB_ID" in os.environ:
        while exists(directory / "slow") and not exists(path):
            (directory / f"training-{os.environ['SLURM_JOB_ID']}").touch()
            time.sleep(0.2)
    return exists(path)

sys.addaudithook(observe_call)
pathlib.Path.exists = check_existence
"""


@pytest.fixture(autouse=True)
def private_slurm(monkeypatch):
    assert "ClusterName=local\n" in Path(os.environ["SLURM_CONF"]).read_text(), "Run `make test-slurm`."
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    yield
    subprocess.run(["scancel", "--me"], check=True)


@pytest.fixture
def hooks(tmp_path, monkeypatch):
    directory = tmp_path / "hooks"
    directory.mkdir()
    (directory / "sitecustomize.py").write_text(SITECUSTOMIZE)
    (directory / "slow").touch()
    monkeypatch.setenv("PYTHONPATH", str(directory), prepend=os.pathsep)
    return directory


@pytest.fixture
def study(toy_run, tmp_path):
    """The arguments of a study with two runs, and `trainer.precision=auto`."""
    (tmp_path / "conf" / "study").mkdir(parents=True)
    (tmp_path / "conf" / "study" / "pair.yaml").write_text(
        "name: pair\nseeds: [0]\narms:\n  raw: {tokenizer: raw}\n  gpt2: {tokenizer: gpt2}\n"
    )
    settings = [item for item in toy_run if not item.startswith("trainer.precision")]
    return ["study", "study=pair", "--config-dir", str(tmp_path / "conf"), *settings]


def read_result(process):
    out, err = process.communicate(timeout=1200)
    assert process.returncode == 0, err
    return json.loads(out)


def run_slurm_command(*command):
    return subprocess.run(command, capture_output=True, text=True, check=True).stdout


def wait_until(is_ready, process):
    deadline = time.monotonic() + 900
    while not is_ready():
        assert process.poll() is None, process.communicate()[1]
        assert time.monotonic() < deadline
        time.sleep(0.5)


def list_training_jobs(hooks):
    return sorted(path.name.removeprefix("training-") for path in hooks.glob("training-*"))


def count_restarts(job_id):
    return int(re.search(r"Restarts=(\d+)", run_slurm_command("scontrol", "show", "job", job_id))[1])


def read_logs(store):
    return "".join(path.read_text() for path in store.root.glob("cache/sweeps/*/.submitit/*/*_log.*"))


def summarize_runs(store):
    return {
        record.key: (
            record.checkpoint_sha256,
            record.document_bits().tolist(),
            [(point.step, point.lm_bpb, point.train_loss) for point in record.curve],
        )
        for record in read_records(store)
    }


def test_study_longer_than_its_time_limit_gives_the_bits_of_a_local_one(cli, study, store, hooks, tmp_path):
    process = start_command(*study, *SLURM, "hydra.launcher.timeout_min=2", f"output_dir={store.root}")
    wait_until(lambda: len(list_training_jobs(hooks)) == 2, process)
    wait_until(lambda: all(map(count_restarts, list_training_jobs(hooks))), process)
    (hooks / "slow").unlink()
    result = read_result(process)
    assert (result["trained"], result["failures"]) == (2, [])
    assert all(record.resumed_from_step % 4 for record in read_records(store))
    assert "Traceback" not in read_logs(store)
    cli.json(*study, f"output_dir={tmp_path / 'local'}")
    assert summarize_runs(store) == summarize_runs(Store(tmp_path / "local"))

    builds = [line.split() for line in (hooks / "builds").read_text().splitlines()]
    builders = {job_id for job_id, kind in builds if kind in ("corpus", "tokenizers", "encoded")}
    assert len(builders) == 1
    assert not builders & {"None", *list_training_jobs(hooks)}
    out, err = start_command(*study, *SLURM, f"output_dir={store.root}").communicate(timeout=600)
    assert (json.loads(out)["trained"], "Submitted" in err) == (0, False)


def test_killed_job_fails_only_its_run(study, store, hooks):
    process = start_command(*study, *SLURM, f"output_dir={store.root}")
    wait_until(lambda: len(list_training_jobs(hooks)) == 2, process)
    run_slurm_command("scancel", "--signal=KILL", run_slurm_command("squeue", "-hr", "-o", "%i").split()[0])
    time.sleep(3)
    (hooks / "slow").unlink()
    out, err = process.communicate(timeout=600)
    result = json.loads(out)
    assert (process.returncode, result["trained"], "Traceback" in err) == (1, 1, False)
    assert "ended without a result" in result["failures"][0]
    assert Path(result["report"]).exists()


@pytest.mark.parametrize("partition", ["main", "no_requeue"])
def test_preempted_sweep_finishes(cli, toy_run, store, hooks, tmp_path, partition):
    settings = [*SLURM, f"hydra.launcher.partition={partition}", f"output_dir={store.root}"]
    process = start_command("train", "-m", *toy_run, *settings)
    wait_until(lambda: list_training_jobs(hooks), process)
    run_slurm_command("srun", "--partition=urgent", "--nodes=2", "--ntasks-per-node=8", "true")
    (hooks / "slow").unlink()
    (job,) = read_result(process)["jobs"]
    assert job["lm_bpb"] == cli.json("train", *toy_run, f"output_dir={tmp_path / 'local'}")["lm_bpb"]
    assert read_logs(store).count("Training tiny") == 2
    assert "Traceback" not in read_logs(store)


@pytest.mark.parametrize("ranks", ["trainer.devices=2", "hydra.launcher.tasks_per_node=2"])
def test_two_ranks_stop_together_and_resume(toy_run, store, hooks, ranks):
    process = start_command("train", "-m", *toy_run, ranks, *SLURM, f"output_dir={store.root}")
    wait_until(lambda: list_training_jobs(hooks), process)
    run_slurm_command("scancel", "--signal=USR2", *list_training_jobs(hooks))
    wait_for_path(store.root, "runs/*/resume-1", process)
    (hooks / "slow").unlink()
    (job,) = read_result(process)["jobs"]
    assert (job["resumed_from_step"], job["last_step"], job["hardware"][:4]) == (1, 8, "2 x ")


@pytest.mark.parametrize(
    ("allocation", "steps"),
    [
        ("", ["-n 2"]),
        ("", ["--nodes=2 --ntasks=3"]),
        # Two concurrent steps in a job with eight tasks on each node. Neither is on the job's first node.
        ("salloc --nodes=2 --ntasks-per-node=8", ["--exact --nodes=1 --ntasks=2 --nodelist=127.0.0.2"] * 2),
    ],
    ids=["two-tasks", "uneven-nodes", "concurrent-steps"],
)
def test_srun_step_trains_as_one_run(cli, toy_run, store, tmp_path, allocation, steps):
    command = shlex.join([*LMAUDIT, "train", *toy_run, f"output_dir={store.root}"])
    script = "".join(f"srun {step} {command} seed={seed} & " for seed, step in enumerate(steps)) + "wait"
    outcome = subprocess.run(
        [*allocation.split(), "sh", "-c", script], capture_output=True, text=True, timeout=900
    )
    records = sorted(read_records(store), key=lambda record: record.spec.seed)
    assert len(records) == len(set(re.findall(r"ranks through (\S+)", outcome.stderr))) == len(steps), (
        outcome.stderr
    )
    for seed, (record, step) in enumerate(zip(records, steps, strict=True)):
        single = cli.json("train", *toy_run, f"seed={seed}", f"output_dir={tmp_path / 'single'}")
        assert record.hardware.startswith("3 x " if "=3" in step else "2 x ")
        assert record.lm_bpb == pytest.approx(single["lm_bpb"], abs=2e-3)


def test_command_in_an_interactive_shell_trains_alone(toy_run, store):
    controller, terminal = pty.openpty()
    shell = ["srun", "--nodes=1", "--ntasks-per-node=2", "--pty", "bash", "--norc"]
    with subprocess.Popen(shell, stdin=terminal, stdout=terminal, stderr=terminal) as process:
        os.close(terminal)
        output = b""
        while b"bash-" not in output:
            output += os.read(controller, 1024)
        command = shlex.join([*LMAUDIT, "train", *toy_run, f"output_dir={store.root}"])
        os.write(controller, f"timeout 600 {command} > /dev/null 2>&1; exit\n".encode())
        assert process.wait(timeout=700) == 0
    os.close(controller)
    (record,) = read_records(store)
    assert " x " not in record.hardware


def test_rejected_submission_is_one_message(cli, toy_run):
    message = cli.error("train", "-m", *toy_run, *SLURM, "hydra.launcher.partition=missing")
    assert "not submitted" in message
    assert "nvalid partition" in message


def test_local_job_is_requeued_on_a_warning_and_reported_when_killed(toy_run, store):
    def signal_job(signal_number):
        (directory,) = store.root.glob("cache/sweeps/*/.submitit/[0-9]*")
        os.kill(
            int(Path(f"/proc/{directory.name}/task/{directory.name}/children").read_text()), signal_number
        )

    overrides = ["protocol.steps=1000000", "protocol.eval_every=1000000", "hydra/launcher=submitit_local"]
    process = start_command("train", "-m", *toy_run, *overrides, f"output_dir={store.root}")
    wait_for_path(store.root, "locks/runs-*", process)
    signal_job(signal.SIGUSR2)
    wait_for_path(store.root, "runs/*/resume-*", process)
    (log_path,) = store.root.glob("cache/sweeps/*/.submitit/*/*_log.err")
    while log_path.read_text().count("Training tiny") < 2:
        assert process.poll() is None
        time.sleep(0.1)
    signal_job(signal.SIGKILL)
    out, err = process.communicate(timeout=300)
    assert "ended without a result" in json.loads(out)["jobs"][0]["error"]
    assert (process.returncode, "Traceback" in err + log_path.read_text()) == (1, False)
