"""Time whole processes, and interleave the timings of competing implementations."""

import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path

PEER_PYTHON = Path(__file__).parents[2] / ".venv-peers" / "bin" / "python"
OFFLINE = {"HF_HUB_OFFLINE": "1", "WANDB_MODE": "offline", "WANDB_ERROR_REPORTING": "false"}


@dataclass(frozen=True)
class Cost:
    seconds: float
    cpu_seconds: float
    peak_bytes: int
    output: str


def run_python(
    *arguments: object, status: int = 0, env: Mapping[str, str] = {}, executable: str = sys.executable
) -> Cost:
    """Run `executable` in a fresh process, which must end with `status`."""
    command = [executable, *map(str, arguments)]
    with tempfile.TemporaryFile("w+") as output, tempfile.TemporaryFile("w+") as errors:
        start = time.perf_counter()
        process = subprocess.Popen(
            command, stdout=output, stderr=errors, env={**os.environ, **OFFLINE, **env}
        )
        _, wait_status, usage = os.wait4(process.pid, 0)
        seconds = time.perf_counter() - start
        process.returncode = os.waitstatus_to_exitcode(wait_status)
        output.seek(0)
        errors.seek(0)
        if process.returncode != status:
            sys.exit(f"{errors.read()}Failed: {command}")
        peak_bytes = usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024)
        return Cost(seconds, usage.ru_utime + usage.ru_stime, peak_bytes, output.read())


def run_lmaudit(*arguments: object, status: int = 0, env: Mapping[str, str] = {}) -> Cost:
    return run_python("-m", "lmaudit.cli", *arguments, status=status, env=env)


def run_peer(script: str, *arguments: object) -> Cost:
    """Run `script` in the environment of the peers."""
    if not PEER_PYTHON.exists():
        sys.exit(f"{PEER_PYTHON} does not exist. Run `make peers` first.")
    return run_python("-c", script, *arguments, executable=str(PEER_PYTHON))


def time_interleaved(
    sides: Mapping[str, Callable[[], object]], rounds: int, warm_up: int = 1
) -> dict[str, float]:
    """Return the median seconds of each of `sides`, which alternate so that load affects them equally."""
    times: dict[str, list[float]] = {name: [] for name in sides}
    for _ in range(warm_up + rounds):
        for name, side in sides.items():
            start = time.perf_counter()
            side()
            times[name].append(time.perf_counter() - start)
    return {name: statistics.median(seconds[warm_up:]) for name, seconds in times.items()}
