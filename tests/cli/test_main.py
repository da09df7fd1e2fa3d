import json
import shlex
import shutil

import pytest
import yaml

from lmaudit.cli.config import GROUPS
from lmaudit.cli.main import COMMANDS
from lmaudit.specs import RunSpec, StudySpec


@pytest.mark.parametrize("command", COMMANDS)
def test_every_command_has_help(cli, command):
    outcome = cli(command, "--help")
    assert outcome.status == 0
    assert f"lmaudit {command}" in outcome.out
    assert "output_dir" in outcome.out


@pytest.mark.parametrize(
    ("spec_class", "option"),
    [
        (spec_class, option)
        for spec_class in GROUPS
        if spec_class is not StudySpec
        for option in spec_class.presets()
    ],
    ids=lambda value: getattr(value, "group", value),
)
def test_preset_is_equal_in_cli_and_python(cli, spec_class, option):
    required_fields = (
        {"path": "somewhere"}
        if spec_class.group == "corpus" and option in ("files", "presplit", "hub")
        else {}
    )
    required_fields |= {"source": "somewhere"} if option in ("pretrained", "extend") else {}
    required_fields |= {"class_path": "module.Class"} if option == "custom" else {}
    required_fields |= {"sources": {"speeches": {"kind": "sotu"}}} if option == "mixture" else {}
    overrides = [
        f"{spec_class.group}={option}",
        *(f"++{spec_class.group}.{name}={value}".replace("'", "") for name, value in required_fields.items()),
    ]
    composed = yaml.safe_load(cli("train", *overrides, "--cfg", "job").out)
    assert spec_class.parse(composed[spec_class.group]) == spec_class.preset(option, **required_fields)


def test_defaults_are_equal_in_cli_and_python(cli):
    composed = yaml.safe_load(cli("train", "--cfg", "job").out)
    assert RunSpec.parse({name: composed[name] for name in RunSpec.model_fields}) == RunSpec()


@pytest.mark.parametrize("name", ["语料", "texts (2024)", "a,b", "it's"])
def test_suggested_quoting_is_accepted(cli, toy_corpus, tmp_path, name):
    shutil.copytree(toy_corpus, tmp_path / name)
    message = cli.error("corpus", "corpus=presplit", f"corpus.path={tmp_path / name}")
    (quoted,) = shlex.split(message.rpartition(" as: ")[2])
    assert cli.json("corpus", "corpus=presplit", quoted)["partitions"]["lm_val"]["documents"] == 20


def test_user_preset_is_loaded_unless_shadowed(cli, tmp_path):
    directory = tmp_path / "my conf"
    (directory / "model").mkdir(parents=True)
    (directory / "model" / "deep.yaml").write_text("layers: 9\n")
    deep, tiny = (
        cli.json("train", "--config-dir", directory, f"model={name}", "dry_run=true")
        for name in ("deep", "tiny")
    )
    assert deep["body_parameters"] > 4 * tiny["body_parameters"]
    (directory / "model" / "tiny.yaml").write_text("layers: 9\n")
    assert "Rename the file" in cli.error("train", "--config-dir", directory)


def test_job_failure_does_not_abort_sweep(cli):
    outcome = cli("train", "-m", "tokenizer.vocab_size=100,300", "dry_run=true", "json=true")
    failed, sized = json.loads(outcome.out)["jobs"]
    assert (outcome.status, sized["vocab_size"]) == (1, 300)
    assert "256" in failed["error"]
    assert "tokenizer.vocab_size=100" in outcome.err


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"arms: [raw, gpt2]\n", "arms takes `name: value` pairs and not a list, such as"),
        (b"arms: {raw: {tokenizer: raw}}\nseeds: {first: 0}\n", "seeds takes a list"),
        (b"- raw\n- gpt2\n", "`name: value` lines"),
        (b"arms: {raw\n", "line 1"),
        ("question: Café?\n".encode("cp1252"), "UTF-8"),
    ],
)
def test_malformed_preset_error_names_file(cli, tmp_path, content, message):
    (tmp_path / "study").mkdir()
    (tmp_path / "study" / "mine.yaml").write_bytes(content)
    error = cli.error("study", "--config-dir", tmp_path, "study=mine")
    assert message in error
    assert "mine.yaml" in error
    assert cli("study", "--config-dir", tmp_path, "study=headline", "--cfg", "job").status == 0


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("+vocab_size=1024", "Did you mean tokenizer.vocab_size?"),
        ("corpus.bytes=[5]", "corpus.bytes does not take a value of that form"),
        ("json=no", "true or false"),
        ("output_dir=", "output_dir is empty"),
        ("output_dir=null", """write it as: 'output_dir="null"'"""),
        ("output_dir=[a]", "output_dir takes one path"),
        ("seed=${nowhere}", "'nowhere' not found"),
    ],
)
def test_invalid_override_gives_one_line_error(cli, override, message):
    (line,) = cli.error("train", "dry_run=true", override).splitlines()
    assert message in line


def test_user_config_group_can_be_added(cli, tmp_path):
    (tmp_path / "experiment").mkdir()
    (tmp_path / "experiment" / "few.yaml").write_text("# @package _global_\ntokenizer: {vocab_size: 300}\n")
    assert cli.json("train", "--config-dir", tmp_path, "+experiment=few", "dry_run=true")["vocab_size"] == 300
