"""A string setting keeps the characters typed, or is refused with the quoted form."""

import shutil

import pytest
import yaml

from lmaudit.cli.main import COMMANDS, build_schema
from lmaudit.cli.string_settings import quote_strings

TEXTS = ["2027_01_05", "1e3", "1.10", "true", "+5", "INF"]


@pytest.mark.parametrize("text", TEXTS)
@pytest.mark.parametrize(
    ("command", "template"),
    [
        ("train", "output_dir=X"),
        ("train", "corpus.path=[a,X,X]"),
        ("train", "corpus.text_field=X,a"),
        ("train", "corpus.revision=choice(X,a)"),
        ("train", "corpus={path:X,bytes:{lm_val:1e3}}"),
        ("train", "model=X"),
        ("compare", "tokenizers=[X,gpt2]"),
        ("export", "run=X"),
        ("export", "to=X"),
        ("final-test", "folders=[X]"),
        ("intrinsic", "reading.text_field=X"),
        ("leaderboard", "cohort.tokenizers=[X]"),
        ("study", "+study.arms.a.tokenizer.source=X"),
        ("study", "+study.grid.protocol=[{protocol:quick,corpus.path:X,protocol.steps:1_000}]"),
        ("study", "study.analyses.data.first=X"),
    ],
)
def test_string_is_quoted(command, template, text):
    quoted = quote_strings(template.replace("X", text), build_schema(command))
    assert quoted == template.replace("X", f'"{text}"')


@pytest.mark.parametrize(
    "override",
    [
        *("tokenizer.fit_bytes=6e6", "seed=range(0,3)", "trainer.precision=32", "trainer.devices=[0,1]"),
        *("corpus.group_field=null", "json=true", "corpus.path='007'", "~corpus.path", "corpus.path=007"),
    ],
)
def test_other_value_is_unchanged(override):
    assert quote_strings(override, build_schema("train")) == override


@pytest.mark.parametrize("command", COMMANDS)
def test_schema_has_every_top_level_setting(cli, command):
    names = yaml.safe_load(cli(command, "--cfg", "job").out).keys() - {"seed", "json"}
    assert [name for name in names if not build_schema(command).get_types((name,))] == []


def test_numeric_paths_are_used_as_typed_in_a_sweep(cli, toy_corpus, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name in ("2024_01", "1.10"):
        shutil.copytree(toy_corpus, name)
    sweep = cli.json("corpus", "-m", "corpus=presplit", "corpus.path=2024_01,1.10", "output_dir=2027_01_05")
    assert len(sweep["jobs"]) == 2
    assert {path.name for path in tmp_path.iterdir()} == {"2024_01", "1.10", "2027_01_05"}


def test_numeric_dictionary_key_is_refused(cli):
    assert "++study.arms.2024_01=VALUE" in cli.error("study", "+study.arms={2024_01:{tokenizer:raw}}")


@pytest.mark.parametrize(
    ("name", "content", "text"),
    [
        ("corpus/mine", "path: 2024_01", "2024_01"),
        ("corpus/mine", "path: [a, 007]", "007"),
        ("corpus/mine", "text_field: no", "no"),
        ("corpus/mine", "text_field: null", "null"),
        ("experiment/mine", "# @package _global_\noutput_dir: 1e3", "1e3"),
        ("study/mine", "arms: {a: {corpus.path: 1.10}}", "1.10"),
        ("study/mine", "arms: {1.10: {tokenizer: raw}}", "1.10"),
        ("study/mine", "grid: {corpus: {path: [a, 12:30]}}", "12:30"),
        ("study/mine", "settings: {corpus: indirect}", "010"),
    ],
)
def test_yaml_value_is_refused_with_its_quoted_form(cli, tmp_path, name, content, text):
    for path, file_text in {"corpus/indirect": "path: 010", name: content}.items():
        (tmp_path / path).parent.mkdir(exist_ok=True)
        (tmp_path / f"{path}.yaml").write_text(file_text)
    override = name.replace("/", "=").replace("experiment", "+experiment")
    arguments = ["study", "--config-dir", tmp_path, override, "--cfg", "job"]
    assert f'Put it in quotes: "{text}"' in cli.error(*arguments)
    for path in tmp_path.glob("*/*.yaml"):
        path.write_text(path.read_text().replace(text, f'"{text}"'))
    assert cli(*arguments).status == 0
