"""Detect whether torchrun or srun started this process as one of several ranks.

Of Slurm's variables, only those of the step are read: a step can use any part of its job's nodes and tasks.
"""

import os
import re
from dataclasses import dataclass

# Below Linux's ephemeral ports. The steps of consecutive jobs are `_PORTS_PER_JOB` apart.
_STEP_PORTS, _PORTS_PER_JOB = range(15_000, 32_000), 101


@dataclass(frozen=True)
class RankInfo:
    global_rank: int
    local_rank: int
    world_size: int
    local_world_size: int
    node_rank: int


def find_launched_ranks() -> RankInfo | None:
    """Return this process's rank from the launcher's environment variables; None for a single process."""
    env = os.environ
    if "RANK" in env and "LOCAL_WORLD_SIZE" in env:
        names = ("RANK", "LOCAL_RANK", "WORLD_SIZE", "LOCAL_WORLD_SIZE")
        values = [*(int(env[name]) for name in names), int(env.get("GROUP_RANK", 0))]
    elif "SLURM_STEP_NUM_TASKS" in env and not _is_in_interactive_shell():
        world_size, node_rank = int(env["SLURM_STEP_NUM_TASKS"]), int(env.get("SLURM_NODEID", 0))
        # `2(x3),1` is three nodes with two tasks, and one node with one.
        groups = re.findall(r"(\d+)(?:\(x(\d+)\))?", env.get("SLURM_STEP_TASKS_PER_NODE", str(world_size)))
        task_counts = [
            int(task_count) for task_count, node_count in groups for _ in range(int(node_count or 1))
        ]
        values = [
            int(env["SLURM_PROCID"]),
            int(env["SLURM_LOCALID"]),
            world_size,
            task_counts[node_rank],
            node_rank,
        ]
    else:
        return None
    ranks = RankInfo(*values)
    return ranks if ranks.world_size > 1 else None


def _is_in_interactive_shell() -> bool:
    """True for a command that was typed into the shell of `srun --pty bash`: no other task runs it.

    Such a shell gives each command its own process group. A task, and what its script starts, share one.
    """
    if "SLURM_PTY_PORT" not in os.environ:
        return False
    try:
        return os.getpgid(int(os.environ["SLURM_TASK_PID"])) != os.getpgrp()
    except KeyError, ProcessLookupError:
        return True


def find_main_endpoint() -> tuple[str, int]:
    """Return the host and port of rank 0: MASTER_ADDR and MASTER_PORT, or else those of the Slurm step."""
    env = os.environ
    # The first host of `gpu[07-09,12],cpu1` is gpu07.
    hosts = re.sub(r"\[(\d+)[^]]*\]", r"\1", env.get("SLURM_STEP_NODELIST", "127.0.0.1"))
    index = int(env.get("SLURM_JOB_ID", 0)) * _PORTS_PER_JOB + int(env.get("SLURM_STEP_ID", 0))
    port = int(env.get("MASTER_PORT") or _STEP_PORTS[index % len(_STEP_PORTS)])
    return env.get("MASTER_ADDR") or hosts.partition(",")[0], port


def is_main_process() -> bool:
    """True for rank 0, the only rank that writes records and logs and that prints."""
    ranks = find_launched_ranks()
    return ranks is None or ranks.global_rank == 0
