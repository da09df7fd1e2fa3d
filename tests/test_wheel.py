"""The built wheel, installed outside the checkout, beside transformers and tokenizers 0.23.

Its environment borrows the libraries of this one, so nothing is downloaded.
"""

import ast
import json
import os
import re
import subprocess
import sys
import sysconfig
import venv
from importlib.metadata import Distribution, packages_distributions, version
from pathlib import Path

import pytest
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

pytestmark = pytest.mark.transformers

ROOT = Path(__file__).parents[1]


@pytest.fixture(scope="module")
def environment(tmp_path_factory):
    directory = tmp_path_factory.mktemp("wheel")
    subprocess.run(
        [sys.executable, "-m", "hatchling", "build", "-t", "wheel", "-d", directory], cwd=ROOT, check=True
    )
    venv.create(directory, symlinks=True)
    pip = [sys.executable, "-m", "pip", "--python", directory / "bin" / "python"]
    subprocess.run(
        [*pip, "install", "--no-index", "--no-deps", "--no-compile", *directory.glob("*.whl")], check=True
    )
    return directory


@pytest.fixture(scope="module")
def site(environment):
    site = Path(sysconfig.get_path("purelib", "venv", {"base": environment}))
    (site / "libraries.pth").write_text(
        "\n".join(path for path in sys.path if path.endswith("site-packages"))
    )
    return site


def list_files(directory):
    paths = (path.relative_to(directory) for path in directory.rglob("*") if path.is_file())
    return {path for path in paths if "__pycache__" not in path.parts}


def test_wheel_contains_package_and_presets(site):
    presets = {"conf" / path for path in list_files(ROOT / "conf")}
    assert list_files(site / "lmaudit") == list_files(ROOT / "src" / "lmaudit") | presets


def test_wheel_declares_its_imports_with_compatible_versions(site):
    (wheel,) = Distribution.discover(name="lmaudit", path=[str(site)])
    requirements = [
        requirement
        for requirement in map(Requirement, wheel.requires)
        if not requirement.marker or requirement.marker.evaluate({"extra": ""})
    ]
    assert not [
        str(requirement)
        for requirement in requirements
        if version(requirement.name) not in requirement.specifier
    ]

    nodes = [
        node for path in (site / "lmaudit").rglob("*.py") for node in ast.walk(ast.parse(path.read_bytes()))
    ]
    imported = [alias.name for node in nodes if isinstance(node, ast.Import) for alias in node.names]
    imported += [node.module for node in nodes if isinstance(node, ast.ImportFrom)]
    libraries = {name.partition(".")[0] for name in imported} - sys.stdlib_module_names - {"lmaudit"}
    # Only CUDA runs import it, and the CUDA builds of torch require it.
    libraries.discard("triton")
    # The extras `slurm` and `transformers` provide these, for the features that need them.
    libraries -= {"hydra_plugins", "submitit", "transformers"}
    declared, providers = (
        {canonicalize_name(requirement.name) for requirement in requirements},
        packages_distributions(),
    )
    used = (providers[name] for name in libraries)
    assert not [names for names in used if declared.isdisjoint(map(canonicalize_name, names))]


def test_read_only_install_trains_and_compares_without_warnings(environment, site, toy_run, tmp_path):
    # Permissions do not stop root, but a file at the directory's path does.
    for package in (site / "lmaudit").rglob("__init__.py"):
        package.with_name("__pycache__").touch()
    (directory := tmp_path / "empty").mkdir()
    variables = os.environ | {"XDG_CACHE_HOME": str(tmp_path / "cache")}
    for name in ("NUMBA_CACHE_DIR", "PYTHONPATH"):
        variables.pop(name, None)

    def run_lmaudit(*args):
        command = [environment / "bin" / "lmaudit", *args, *toy_run, "logger=wandb", "json=true"]
        process = subprocess.run(command, cwd=directory, env=variables, capture_output=True, text=True)
        assert process.returncode == 0, process.stderr
        assert not re.search(r"(?i)warning|deprecat|wandb|lightning|tip:|https?:|available", process.stderr)
        return json.loads(process.stdout)

    assert 0 < run_lmaudit("train")["lm_bpb"] < 8
    assert list((tmp_path / "cache").rglob("*.nbi"))
    assert Path(run_lmaudit("compare", "tokenizers=[gpt2,bytes]")["report"]).is_relative_to(directory)
    assert [path.name for path in directory.iterdir()] == ["outputs"]
