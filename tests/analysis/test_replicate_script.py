import os
import shlex
import subprocess
from pathlib import Path

import pytest

from lmaudit.cli import final_test, study
from lmaudit.errors import UserError
from lmaudit.specs import StudySpec

SCRIPT = Path(__file__).parents[2] / "scripts" / "replicate.sh"


@pytest.fixture
def commands(tmp_path):
    """What the script would run, taken down by a stand-in for `lmaudit`."""
    stand_in = tmp_path / "lmaudit"
    stand_in.write_text('#!/usr/bin/env bash\nprintf "%q " "$@"; echo\n')
    stand_in.chmod(0o755)

    def listed(*arguments):
        env = {"PATH": f"{tmp_path}{os.pathsep}{os.environ['PATH']}"}
        done = subprocess.run([SCRIPT, *arguments], env=env, capture_output=True, text=True, check=True)
        return list(map(shlex.split, done.stdout.splitlines()))

    return listed


def test_it_runs_every_study_and_freezes_every_claim_with_the_users_overrides(commands, cli, monkeypatch):
    seen = {"study": [], "final-test": []}

    def stop(command, studies):
        seen[command] += studies
        raise UserError("composed")

    monkeypatch.setattr(study, "execute_study", lambda one, *_, **__: stop("study", [one]))
    monkeypatch.setattr(final_test, "execute_final_test", lambda studies, *_: stop("final-test", studies))
    for command in commands("trainer.devices=[0, 1]"):
        assert "composed" in cli.error(*command)

    assert {item.name for item in seen["study"]} == set(StudySpec.presets())
    runs = [run for item in seen["study"] for condition in item.conditions for run in condition.runs]
    assert {run.trainer.devices for run in runs} == {(0, 1)}
    assert {run.corpus.name for run in runs} == {"wikitext103", "wikipedia_zh", "fineweb_edu"}
    claiming = [item for item in seen["study"] if any(getattr(a, "claim", 0) for a in item.analyses.values())]
    assert seen["final-test"] == claiming


def test_only_an_explicit_go_spends_the_test_text(commands):
    assert not any("go=true" in command for command in commands())
    assert [command[0] for command in commands("go=true") if "go=true" in command] == ["final-test"] * 3
    assert {command[0] for command in commands("go=true", "dry_run=true")} == {"study"}
