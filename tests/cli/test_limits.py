"""Each case runs the command in a child process with limits on memory and CPU time."""

import json
import os
import resource
import signal
import subprocess
import sys
import time

import pytest

from lmaudit.cli.messages import log_to_stderr
from lmaudit.cli.watchdog import GRACE_SECONDS
from lmaudit.progress import log

ALIAS_BOMB = "a0: &a0 [x, x]\n" + "".join(
    f"a{level}: &a{level} [{', '.join([f'*a{level - 1}'] * 10)}]\n" for level in range(1, 11)
)


def set_limits():
    resource.setrlimit(resource.RLIMIT_DATA, (2 * 10**9, 2 * 10**9))
    resource.setrlimit(resource.RLIMIT_CPU, (20, 20))


def run_limited(directory, *arguments):
    command = [sys.executable, "-m", "lmaudit.cli", *arguments]
    process = subprocess.run(command, cwd=directory, preexec_fn=set_limits, capture_output=True, text=True)
    assert "Traceback" not in process.stderr
    return process


@pytest.mark.parametrize(
    ("group", "content", "message"),
    [
        ("study", ALIAS_BOMB, "10,000 keys and values"),
        ("experiment", ALIAS_BOMB, "10,000 keys and values"),
        ("study", "a: " + "[" * 2000 + "]" * 2000, "32 levels"),
        ("experiment", "a: &a [*a]", "32 levels"),
    ],
    ids=["aliases", "aliases-in-user-group", "depth", "cycle"],
)
def test_oversized_yaml_is_refused(tmp_path, group, content, message):
    (tmp_path / group).mkdir()
    (tmp_path / group / "mine.yaml").write_text(content)
    process = run_limited(tmp_path, "study", "-cd", ".", f"{'+' * (group != 'study')}{group}=mine")
    assert process.returncode == 1
    assert message in process.stderr
    assert "mine.yaml" in process.stderr


def test_deep_author_directory_fails_only_that_author(tmp_path):
    (tmp_path / "entries/bo").mkdir(parents=True)
    directories = [tmp_path / "entries/ada"]
    directories += [directories[0] / ("d/" * depth) for depth in range(1, 1101)]
    for directory in directories:
        directory.mkdir()
    try:
        process = run_limited(tmp_path, "leaderboard", "submissions=entries", "json=true")
    finally:
        for directory in reversed(directories):
            directory.rmdir()
    ada, bo = json.loads(process.stdout)["rows"]
    assert "more than 32 levels" in ada["reason"]
    assert "holds no tokenizer" in bo["reason"]


def test_fence_null_path_and_latin1_suite_name_do_not_abort_leaderboard(tmp_path):
    (tmp_path / "suite").mkdir()
    (tmp_path / "suite" / os.fsdecode(b"caf\xe9.txt")).write_text("aa bb")
    (tmp_path / "merges.json").write_text("[[97, 97]]")
    rows = "name,author,path,pattern\ngood,Ada,merges.json,raw\nnull,Bo,a\0b.json,"
    (tmp_path / "s.csv").write_text(f"```csv\n{rows}\n```\n")
    process = run_limited(tmp_path, "leaderboard", "submissions=s.csv", "suite=suite", "json=true")
    assert process.returncode == 0, process.stderr
    rows = json.loads(process.stdout)["rows"]
    assert [(row["name"], row["eligible"]) for row in rows] == [("good", True), ("null", False)]


def test_log_lines_escape_control_characters(capsys):
    with log_to_stderr():
        log.warning("Skipped %s", "a\x1b[2J.txt")
    assert capsys.readouterr().err == "Skipped a\\x1b[2J.txt\n"


def test_signal_ends_a_command_that_holds_the_gil(tmp_path):
    script = (
        "import itertools, sys; import lmaudit.cli.mdl as command; from lmaudit.cli.main import main; "
        "command.run = lambda job: print('started', flush=True) or sum(itertools.repeat(0)); sys.exit(main())"
    )
    processes = {
        number: subprocess.Popen(
            [sys.executable, "-c", script, "mdl"],
            cwd=tmp_path,
            preexec_fn=lambda: (set_limits(), signal.signal(signal.SIGINT, signal.SIG_DFL)),
            stderr=subprocess.PIPE,
            text=True,
            start_new_session=True,
        )
        for number in (signal.SIGINT, signal.SIGTERM)
    }
    for process in processes.values():
        assert process.stderr.readline() == "started\n"
    time.sleep(0.5)
    for number, process in processes.items():
        os.killpg(process.pid, number)
    for process in processes.values():
        assert "Killed 5 s after the interrupt" in process.communicate(timeout=GRACE_SECONDS + 5)[1]
        assert process.returncode == -signal.SIGKILL
