"""Real `lmaudit` processes, for tests of signals and ranks."""

import json
import subprocess
import sys
import time

LMAUDIT = [sys.executable, "-m", "lmaudit.cli"]


def start_command(*args, launcher=LMAUDIT, **options):
    command = [*launcher, *map(str, args), "json=true"]
    return subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True, **options)


def read_json_output(process):
    """Wait until `process` succeeds, and return the JSON object that it printed."""
    out, err = process.communicate(timeout=400)
    assert process.returncode == 0, err
    assert "Warning" not in err
    return json.loads(out)


def wait_for_path(directory, pattern, process):
    deadline = time.monotonic() + 300
    while not any(directory.glob(pattern)):
        assert process.poll() is None, process.communicate()[1]
        assert time.monotonic() < deadline
        time.sleep(0.002)
