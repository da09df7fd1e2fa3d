"""Ranks from Slurm's variables. tests/slurm checks the same layouts on a real Slurm."""

import os

import pytest

from lmaudit.lm.distributed import RankInfo, find_launched_ranks, find_main_endpoint

STEP = {
    "JOB_ID": "123456",
    "NODELIST": "gpu[01-12]",
    "NTASKS_PER_NODE": "8",
    "STEP_ID": "0",
    "STEP_NODELIST": "gpu[07-08,12],cpu1",
    "STEP_NUM_TASKS": "7",
    "STEP_TASKS_PER_NODE": "2(x3),1",
    "PROCID": "6",
    "LOCALID": "0",
    "NODEID": "3",
}


@pytest.fixture(autouse=True)
def step_environment(monkeypatch):
    monkeypatch.setattr(os, "environ", {f"SLURM_{name}": value for name, value in STEP.items()})


def test_layout_is_that_of_the_step():
    assert find_launched_ranks() == RankInfo(6, 0, world_size=7, local_world_size=1, node_rank=3)
    assert find_main_endpoint()[0] == "gpu07"


def test_steps_of_neighbouring_jobs_have_distinct_ports():
    ports = set()
    for job_id in range(20):
        for step_id in range(20):
            os.environ |= {"SLURM_JOB_ID": str(job_id), "SLURM_STEP_ID": str(step_id)}
            ports.add(find_main_endpoint()[1])
    assert len(ports) == 400
    os.environ |= {"MASTER_ADDR": "head", "MASTER_PORT": "29400"}
    assert find_main_endpoint() == ("head", 29400)


def test_only_the_tasks_process_group_is_a_rank_under_a_terminal(monkeypatch):
    os.environ |= {"SLURM_PTY_PORT": "1", "SLURM_TASK_PID": str(os.getpid())}
    assert find_launched_ranks()
    monkeypatch.setattr(os, "getpgrp", lambda: -1)
    assert find_launched_ranks() is None
