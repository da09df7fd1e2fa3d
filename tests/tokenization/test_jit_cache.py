"""Numba's cache, wherever lmaudit is installed."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import lmaudit

PROGRAM = """
import json, sys
from lmaudit.tokenization import Merges
from lmaudit.tokenization.bpe import merge_path
bits = merge_path.compute_mdl_curve(Merges.create_empty()).total_bits.tolist()
stats = merge_path._replay_kt_bits.stats
print(json.dumps([bits, stats.cache_path, bool(stats.cache_hits), "scipy.linalg" in sys.modules]))
"""


@pytest.fixture
def run_read_only(tmp_path):
    """A file instead of a directory stops root too, which permissions do not."""
    package = tmp_path / "site" / "lmaudit"
    shutil.copytree(Path(lmaudit.__file__).parent, package, ignore=shutil.ignore_patterns("__pycache__"))
    for module in list(package.rglob("__init__.py")):
        module.with_name("__pycache__").touch()
    (tmp_path / "tmp").mkdir()

    def run_program(home):
        env = {name: value for name, value in os.environ.items() if "CACHE" not in name}
        env |= {"PYTHONPATH": str(package.parent), "HOME": str(home), "TMPDIR": str(tmp_path / "tmp")}
        process = subprocess.run([sys.executable, "-c", PROGRAM], env=env, capture_output=True, text=True)
        assert (process.returncode, process.stderr) == (0, "")
        bits, *cache = json.loads(process.stdout)
        assert bits == [0]
        return cache

    return run_program


@pytest.mark.parametrize("has_home", [True, False])
def test_a_read_only_install_compiles_once(run_read_only, tmp_path, has_home):
    home = tmp_path / "home" if has_home else os.devnull
    path, was_cached, _ = run_read_only(home)
    assert Path(path).is_relative_to(tmp_path / ("home" if has_home else "tmp"))
    assert not was_cached
    assert run_read_only(home) == [path, True, False]


def test_a_world_writable_temporary_directory_is_not_used(run_read_only, tmp_path):
    directory = tmp_path / "tmp" / f"lmaudit-numba-{os.getuid()}"
    directory.mkdir()
    directory.chmod(0o777)
    assert run_read_only(os.devnull)[0] is None
    assert not list(directory.iterdir())
