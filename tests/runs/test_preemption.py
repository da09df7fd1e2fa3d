"""A request to stop, and submitit's local executor. tests/slurm sends the signals."""

import os
from dataclasses import replace
from functools import partial

import pytest
from hydra_plugins.hydra_submitit_launcher.submitit_launcher import LocalLauncher

from lmaudit.cli.submission import SubmititLauncher
from lmaudit.lm.preemption import STOP_FILE_VARIABLE


@pytest.mark.parametrize("settings", [[], ["protocol.eval_bytes=3000", "protocol.patience=1"]])
def test_run_stopped_after_every_step_has_the_same_result(cli, toy_run, tmp_path, monkeypatch, settings):
    expected = cli.json("train", *toy_run, *settings, f"output_dir={tmp_path / 'uninterrupted'}")
    monkeypatch.setenv(STOP_FILE_VARIABLE, str(tmp_path))
    assert [cli("train", *toy_run, *settings).status for _ in range(8)] == [143] * 7 + [0]
    result = cli.json("train", *toy_run, *settings)
    for curve in (result["curve"], expected["curve"]):
        for point in curve:
            del point["train_seconds"]
    names = ("lm_bpb", "curve", "best_step", "still_improving", "checkpoint_sha256")
    assert [result[name] for name in names] == [expected[name] for name in names]


def test_local_job_sees_the_gpus_of_its_submitter(tmp_path, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "2,3")
    plugin = LocalLauncher(submitit_folder=str(tmp_path / "%j"), timeout_min=5)
    launcher = SubmititLauncher(plugin, lambda error: error)
    launcher.task = replace(launcher.task, run_job=partial(os.getenv, "CUDA_VISIBLE_DEVICES"))
    (job,) = launcher._submit_jobs([("unset",)])
    assert job.result() == "2,3"
