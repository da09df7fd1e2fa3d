"""The README's commands run, and the manual's links lead somewhere."""

import json
import re
import shlex
from pathlib import Path

import pytest
import yaml

from lmaudit.cli.main import main
from lmaudit.specs.study import flatten_settings

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted(ROOT.glob("docs/**/*.md"))]
FENCED = re.compile(r"^```(\w*)\n(.*?)^```", re.S | re.M)
# For the commands that print every row's result: its JSON keys, and its format.
PRINTED_RESULTS = {
    "intrinsic": ({"tpb", "bigram_bpb"}, ".4f"),
    "mdl": ({"mdl_bpb"}, ".4f"),
    "leaderboard": ({"adjusted_compression_index"}, ".3f"),
}
SMALL = {
    "study": ["study.small_bytes=4000", "study.large_bytes=40000", "study.seeds=[0,1]"],
    "leaderboard": ["cohort.tokenizers=[gpt2,raw]", "cohort.vocab_sizes=[300]"],
}


def list_readme_examples():
    """The lines of the README's shell blocks. Those with no blank line between them are one example."""
    blocks = (code for kind, code in FENCED.findall(PAGES[0].read_text("utf-8")) if kind == "sh")
    examples = (example.splitlines() for code in blocks for example in code.split("\n\n"))
    return [[words for line in lines if (words := shlex.split(line, comments=True))] for lines in examples]


EXAMPLES = [commands for commands in list_readme_examples() if commands[0][0] == "lmaudit"]


@pytest.fixture
def run_small(users_folder, toy_run, capsys):
    """Runs a command, with toy sizes for the settings that it has and does not name."""

    def run(command, *arguments):
        capsys.readouterr()
        assert main([command, "--cfg", "job"]) == 0
        settings = yaml.safe_load(capsys.readouterr().out)
        unset_names = (settings.keys() | flatten_settings(settings).keys()) - {
            override.partition("=")[0] for override in arguments
        }
        toy_overrides = [override for override in toy_run if override.partition("=")[0] in unset_names]
        assert main([command, *arguments, *toy_overrides, *SMALL.get(command, [])]) == 0, (
            capsys.readouterr().err
        )
        return capsys.readouterr().out

    return run


def iter_floats(value, keys):
    """Yield the floats in the JSON `value` that are under one of `keys`, at any depth."""
    for key, item in value.items() if isinstance(value, dict) else enumerate(value):
        if isinstance(item, dict | list):
            yield from iter_floats(item, keys)
        elif key in keys and isinstance(item, float):
            yield item


@pytest.mark.parametrize("commands", EXAMPLES, ids=lambda commands: commands[0][1])
def test_readme_example_prints_its_results(run_small, commands):
    for program, *words in commands:
        assert program == "lmaudit"
        output, result = run_small(*words), json.loads(run_small(*words, "json=true"))
        keys, format_spec = PRINTED_RESULTS.get(words[0], ({"lm_bpb", "lm_bpb_complete", "mean"}, ".4f"))
        expected = {format(abs(value), format_spec) for value in iter_floats(result, keys) if value}
        printed = set(re.findall(r"\d+\.\d+", output))
        assert expected & printed
        assert words[0] not in PRINTED_RESULTS or expected <= printed


def test_make_run_output_matches_readme(run_small):
    makefile, readme = (ROOT / "Makefile").read_text(), PAGES[0].read_text("utf-8")
    targets = [words[1] for commands in list_readme_examples() for words in commands if words[0] == "make"]
    assert targets == ["run", "test"]
    assert all(f"\n{target}:" in makefile for target in targets)
    (overrides,) = re.findall(r"python train\.py (.*)", makefile)
    assert f"python train.py {overrides}\n" in readme

    (shown,) = (code for kind, code in FENCED.findall(readme) if kind == "text")
    labels = re.compile(r"^ (\w+(?: \w+)*)  ", re.M)
    assert labels.findall(run_small("train", *overrides.split())) == labels.findall(shown) != []


def read_prose(page):
    return FENCED.sub("", page.read_text("utf-8"))


def list_anchors(page):
    headings = re.findall(r"^#+ (.*)", read_prose(page), re.M)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def list_links(page):
    return [link for link in re.findall(r"\]\(([^)\s]+)\)", read_prose(page)) if "://" not in link]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_resolve(page):
    def is_resolvable(link):
        name, _, anchor = link.partition("#")
        target = page.parent / name if name else page
        return target.exists() and (not anchor or anchor in list_anchors(target))

    assert not [link for link in list_links(page) if not is_resolvable(link)]


def test_readme_links_every_page():
    assert {f"docs/{page.name}" for page in ROOT.glob("docs/*.md")} <= set(list_links(PAGES[0]))
