import re
import subprocess
import sys
from pathlib import Path

import pytest

import lmaudit
from lmaudit import ModelSpec, ProtocolSpec, TokenizerSpec

FIRST_EXAMPLE, *SCRIPT = re.findall(
    r"```python\n(.*?)```", (Path(__file__).parents[1] / "docs" / "python.md").read_text("utf-8"), re.S
)


@pytest.fixture
def spec(cli, toy_run):
    """The spec of the toy run, which the command has trained."""
    return lmaudit.read_record(cli.json("train", *toy_run)["run_dir"]).spec


def test_the_manuals_script_runs(users_folder, capsys):
    names = {}
    exec("\n".join(SCRIPT), names)
    assert f"gpt2 0 {names['record'].lm_bpb_complete}" in capsys.readouterr().out
    assert list(Path("my_report/tables").glob("*.tex"))
    for name in ("measured", "path", "board"):
        assert lmaudit.write_report(names[name], name).stat().st_size > 1000


def test_the_manuals_first_example_runs(users_folder, monkeypatch, capsys):
    toy = {
        "model": ModelSpec(width=16, layers=1, mlp_width=32, heads=2, context=32, batch_size=4),
        "protocol": ProtocolSpec(steps=8),
        "logger": "none",
        "vocab_sizes": [400],
    }
    compare = lmaudit.compare
    monkeypatch.setattr(lmaudit.api, "compare", lambda *args: compare(*args, **toy))
    exec(FIRST_EXAMPLE, {})
    assert str(users_folder / "comparison" / "report.html") in capsys.readouterr().out
    assert len({record.tokenizer_sha256 for record in lmaudit.read_records()}) >= 3


def test_python_finds_the_run_that_the_command_made(spec, store):
    (record,) = lmaudit.read_records(store.root)
    path = lmaudit.fit_tokenizer(spec.tokenizer, spec.corpus, output_dir=store.root).path
    specs = {"model": spec.model, "protocol": spec.protocol, "trainer": spec.trainer}
    assert lmaudit.train(path, spec.corpus, **specs, output_dir=store.root).run_dir == record.run_dir


def test_python_measures_what_the_commands_do(cli, toy_text, toy_corpus, store):
    text, raw = (
        lmaudit.CorpusSpec.preset("presplit", path=toy_corpus),
        TokenizerSpec.preset("raw", vocab_size=300),
    )
    printed = cli.json("intrinsic", *toy_text, "tokenizer=raw", "tokenizer.vocab_size=300", "renyi_order=3")
    assert (
        lmaudit.measure(raw, text, renyi_order=3, output_dir=store.root).summary()["rows"] == printed["rows"]
    )
    printed = cli.json("mdl", *toy_text)
    assert lmaudit.mdl(corpus=text, output_dir=store.root).summary().items() <= printed.items()


def test_the_command_trains_nothing_after_pythons_comparison(cli, toy_run, spec, store):
    tokenizers = [TokenizerSpec.preset(name, vocab_size=300) for name in ("gpt2", "raw")]
    specs = {"model": spec.model, "protocol": spec.protocol, "trainer": spec.trainer, "logger": "none"}
    answer = lmaudit.compare(tokenizers, spec.corpus, **specs, budget="flops", output_dir=store.root)
    printed = cli.json("compare", *toy_run, "tokenizers=[gpt2,raw]", "budget=flops")
    assert (printed["trained"], printed["pairs"]) == (0, answer.summary()["pairs"])


def test_a_study_with_a_failed_arm_is_an_error_and_keeps_its_runs(spec, store):
    arms = {"raw": {"tokenizer": "raw"}, "gone": {"tokenizer": "./nowhere.json"}}
    design = lmaudit.StudySpec.parse({"arms": arms, "seeds": [0]})
    small = {"model": spec.model.model_dump(), "protocol.steps": 2, "tokenizer.vocab_size": 300}
    with pytest.raises(lmaudit.UserError, match=r"(?s)gone.*kept"):
        lmaudit.study(design, spec.corpus, overrides=small, logger="none", output_dir=store.root)
    (raw,) = (record for record in lmaudit.read_records(store.root) if record.spec.tokenizer.name == "raw")
    assert raw.spec.corpus == spec.corpus


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: lmaudit.train(model="huge"), "Choose from: 27M"),
        (lambda: lmaudit.train(corpus=["some text"]), "CorpusSpec, not list"),
        (lambda: lmaudit.load_corpus("nowhere/"), "no file or directory"),
        (lambda: lmaudit.fit_tokenizer(Path("gpt2")), r"\./gpt2"),
        (lambda: lmaudit.measure(["gpt2", TokenizerSpec.preset("gpt2", vocab_size=300)]), "named gpt2"),
        (lambda: lmaudit.measure([]), "empty"),
        (lambda: lmaudit.compare(["gpt2", "raw"], replicate=5), "replicate is not a setting"),
        (lambda: lmaudit.compare(["gpt2", "raw"], model="27M", models=["tiny", "small"]), "together"),
        (lambda: lmaudit.study(corpus="sotu", overrides={"corpus": "files"}), "twice"),
        (lambda: lmaudit.write_report(lmaudit.read_records(), "report"), "analyse_records"),
    ],
)
def test_invalid_argument_raises_user_error(call, message, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(lmaudit.UserError, match=message):
        call()


def test_importing_every_name_loads_no_heavy_library():
    script = "import sys, lmaudit; print('numpy' in sys.modules); from lmaudit import *; print(*sys.modules)"
    before, *loaded = subprocess.check_output([sys.executable, "-c", script], text=True).split()
    assert before == "False"
    assert "lmaudit.api" in loaded
    assert not {"torch", "numba", "scipy", "matplotlib", "datasets", "wandb", "hydra"}.intersection(loaded)
