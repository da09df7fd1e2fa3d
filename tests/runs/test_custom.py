"""Tokenizers written in Python, from the manual's example on."""

import importlib
import json
import re
import shutil
import sys
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest

import lmaudit
from lmaudit.comparison.fit_command import format_fit_command
from lmaudit.specs import CorpusSpec, ModelSpec, ProtocolSpec, RunSpec, TokenizerSpec, TrainerSpec
from lmaudit.tokenization.custom import classes
from lmaudit.tokenization.custom.fingerprint import hash_code
from lmaudit.tokenization.custom.state import load_state

MANUAL = (Path(__file__).parents[2] / "docs" / "custom.md").read_text("utf-8")
BYTES = """
from pathlib import Path
Path("imported").touch()

class Bytes:
    vocab_size = 256
    def __init__(self, shift=0):
        self.shift = shift
    def encode(self, text):
        from helper import OFFSET
        return [(byte + self.shift + OFFSET) % 256 for byte in text.encode()]
    def decode(self, ids):
        from helper import OFFSET
        return bytes((index - self.shift - OFFSET) % 256 for index in ids).decode()
"""
BYTES_CLASS = ["tokenizer=custom", "tokenizer.class_path=mine.Bytes"]


def forget_modules():
    """Reset what a new process would not have."""
    for name in ("methods", "mine", "helper"):
        sys.modules.pop(name, None)
    classes._named_classes.clear()
    Path("imported").unlink(missing_ok=True)


@pytest.fixture(autouse=True)
def project(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    Path("methods.py").write_text(re.search(r"```python\n(.*?)```", MANUAL, re.S)[1])
    Path("mine.py").write_text(BYTES)
    Path("helper.py").write_text("OFFSET = 0\n")
    yield
    forget_modules()


@pytest.fixture
def settings(toy_corpus, store):
    return {
        "corpus": CorpusSpec.preset("presplit", path=toy_corpus),
        "model": ModelSpec(width=16, layers=1, mlp_width=32, heads=2, context=32, batch_size=4),
        "protocol": ProtocolSpec(steps=8, eval_every=4),
        "trainer": TrainerSpec(precision="32-true"),
        "logger": "none",
        "output_dir": store.root,
    }


class PlainBytes:
    vocab_size = 256

    def encode(self, text):
        return list(text.encode())

    def decode(self, ids):
        return bytes(ids).decode()


def test_manual_example_is_compared_and_rerun_under_another_path(cli, toy_run, toy_corpus, tmp_path):
    (entries,) = re.findall(r"lmaudit compare '(.*)'", MANUAL)
    result = cli.json("compare", entries, *toy_run, "replicates=1")
    assert set(result["paths"]) == {"gpt2", "bpe_dropout", "FewestTokens", "CaseFolding"}
    frame = lmaudit.to_dataframe(cli.store.root)
    assert set(frame["val_bytes"]) == {result["val_bytes"]}
    # Dropout reads fewer bytes in a step, so it takes more steps to reach an equal number of bytes.
    steps = result["budgets"]["bytes"]["updates"]
    assert steps["bpe_dropout"] > steps["gpt2"]

    copy = shutil.copytree(Path(result["report"]).parents[1], tmp_path / "copy")
    forget_modules()
    rerun = ["study", f"rerun={copy}", f"corpus.path={toy_corpus}", "logger=none", "output_dir=other"]
    assert "allow_classes=[methods.FewestTokens]" in cli.error(*rerun)
    assert "methods" not in sys.modules
    result = cli.json(*rerun, "allow_classes=[methods.FewestTokens,methods.CaseFolding]")
    assert result["trained"] == 4
    assert [row["status"] for row in result["rerun"]] == ["identical"] * 4


def test_class_of_bytes_scores_like_built_in_bytes(settings):
    assert lmaudit.train(PlainBytes(), **settings).lm_bpb == lmaudit.train("bytes", **settings).lm_bpb


def test_result_of_fit_tokenizer_is_accepted(settings):
    text = {name: settings[name] for name in ("corpus", "output_dir")}
    for spec in (
        TokenizerSpec.preset("gpt2", vocab_size=300),
        TokenizerSpec.preset("custom", class_path="methods.CaseFolding", vocab_size=300),
    ):
        fitted = lmaudit.fit_tokenizer(spec, **text)
        assert lmaudit.train(fitted, **settings).key == lmaudit.train(spec, **settings).key


def test_key_covers_arguments_and_imported_code(cli, toy_text):
    def fit(*overrides):
        forget_modules()
        return cli.json("fit", *toy_text, *BYTES_CLASS, *overrides)["sha256"]

    hashes = [fit(), fit("+tokenizer.init_args={shift:1}")]
    assert fit() == hashes[0]
    Path("helper.py").write_text("OFFSET = 0\nUNUSED = 1\n")
    hashes.append(fit())
    Path("mine.py").write_text(BYTES.replace("return [", "return [0][:0] + ["))
    assert len({*hashes, fit()}) == 4


def test_key_covers_object_state_and_closures(settings):
    def create_tokenizer(shift, state):
        class Shifted(PlainBytes):
            def encode(self, text):
                return [byte + shift * (text == "unseen") for byte in text.encode()]

        tokenizer = Shifted()
        tokenizer.state = state
        return lmaudit.fit_tokenizer(tokenizer, settings["corpus"], output_dir=settings["output_dir"]).sha256

    assert create_tokenizer(0, {"a", "b"}) == create_tokenizer(0, {"b", "a"})
    assert len({create_tokenizer(0, 1), create_tokenizer(1, 1), create_tokenizer(0, 2)}) == 3


def test_stored_run_imports_only_named_code(cli, toy_run, toy_text):
    run = cli.json("train", *toy_run, *BYTES_CLASS)
    forget_modules()
    evaluate = ["evaluate", f"run={run['run_dir']}", *toy_text]
    cli.json("report", "logger=none")
    assert "allow_classes=[mine.Bytes]" in cli.error(*evaluate)
    assert "imports no code" in cli.error(
        "fit", *toy_text, "tokenizer=pretrained", f"tokenizer.source={run['run_dir']}/tokenizer/custom.json"
    )
    assert not Path("imported").exists()
    assert cli.json(*evaluate, "allow_classes=mine.Bytes")["lm_bpb"] == pytest.approx(run["lm_bpb"])
    forget_modules()
    Path("helper.py").write_text("OFFSET = 1\n")
    assert "code of mine.Bytes differs" in cli.error(*evaluate, *BYTES_CLASS, "eval_stride=8")


class Lossy(PlainBytes):
    def encode(self, text):
        return list(text.lower().encode())


class Memorizing(PlainBytes):
    def encode(self, text):
        self.text = text
        return [0, 1]

    def decode(self, ids):
        return self.text


class OutOfRange(PlainBytes):
    vocab_size = 100


class Random(PlainBytes):
    def encode(self, text):
        return np.random.default_rng().integers(256, size=20)


class Failing(PlainBytes):
    def encode(self, text):
        raise KeyError("x")


@pytest.mark.parametrize(
    ("user_class", "message"),
    [
        (Lossy, "loses bytes"),
        (Memorizing, "loses bytes"),
        (OutOfRange, "vocab_size=100"),
        (Random, "deterministic"),
        (Failing, r"KeyError: 'x' \(.*test_custom.py, line"),
    ],
)
def test_invalid_class_gets_no_score(settings, user_class, message):
    with pytest.raises(lmaudit.UserError, match=message):
        lmaudit.train(user_class(), **settings)


def test_stored_pickle_cannot_call_functions():
    with pytest.raises(Exception, match=r"builtins\.print is not a data type"):
        load_state(PlainBytes, {}, {"<pickle>": b"cbuiltins\nprint\n(tR."})


class Saved(PlainBytes):
    def fit(self, texts):
        self.get_offset = lambda: len(texts)

    def encode(self, text):
        return [(byte + self.get_offset()) % 256 for byte in text.encode()]

    def decode(self, ids):
        return bytes((index - self.get_offset()) % 256 for index in ids).decode()

    def save(self, directory):
        (directory / "offset.json").write_text(json.dumps(self.get_offset()))

    def load(self, directory):
        self.fit([""] * json.loads((directory / "offset.json").read_text()))


class Unsaved(Saved):
    save = None


@pytest.mark.parametrize("user_class", [Saved, Unsaved])
def test_state_that_is_not_plain_data(settings, user_class):
    record = lmaudit.train(user_class(), **settings)
    evaluation = lmaudit.evaluate(record, settings["corpus"], output_dir=settings["output_dir"])
    assert evaluation.lm_bpb == pytest.approx(record.lm_bpb)


def test_objects_in_measure_study_and_rank(settings):
    text = {"output_dir": settings["output_dir"]}
    rows = lmaudit.measure([PlainBytes(), "bytes"], settings["corpus"], **text).rows
    assert rows[0].metrics.bigram_bpb == rows[1].metrics.bigram_bpb
    design = lmaudit.StudySpec(arms={"mine": {"tokenizer": PlainBytes()}}, seeds=(0,))
    overrides = {name: settings[name] for name in ("model", "protocol", "trainer")}
    findings = lmaudit.study(design, settings["corpus"], overrides=overrides, logger="none", **text)
    assert lmaudit.to_dataframe(findings)["tokenizer.name"].tolist() == ["PlainBytes"]
    cohort = {"tokenizers": ["gpt2", PlainBytes(), "custom:methods.CaseFolding"], "vocab_sizes": [300, 400]}
    board = lmaudit.rank(corpus=settings["corpus"], cohort=cohort, resamples=0, **text)
    assert {row.name for row in board.rows if row.rank} >= {
        "PlainBytes",
        "CaseFolding-300",
        "CaseFolding-400",
    }


SIZED = """
from pathlib import Path
SIZE = 256

class Sized:
    def __init__(self, path=None, rate=0.0):
        self.path, self.rate = path, rate
    def fit(self, texts):
        self.vocab_size = SIZE + (int(Path(self.path).read_text()) if self.path else 0)
    def encode(self, text):
        return list(text.encode())
    def decode(self, ids):
        return bytes(index % 256 for index in ids).decode()

class KeepsText(Sized):
    def fit(self, texts):
        self.vocab_size, self.texts = 256, texts

class DropsRate(Sized):
    def sample_ids(self, text, rng):
        return [byte + 256 * (rng.random() < self.rate) for byte in text.encode()]
    def save(self, directory):
        pass
    def load(self, directory):
        self.vocab_size = 512
"""


@pytest.fixture
def sized(settings):
    Path("mine.py").write_text(SIZED)
    sys.path.insert(0, str(Path.cwd()))
    module = importlib.import_module("mine")
    module.fit = lambda tokenizer: lmaudit.fit_tokenizer(tokenizer, settings["corpus"], output_dir="outputs")
    return module


def test_changed_constants_and_named_files_are_not_stale(sized):
    Path("extra.txt").write_text("1")
    assert sized.fit(sized.Sized("extra.txt")).vocab_size == 257
    Path("extra.txt").write_text("2")
    assert sized.fit(sized.Sized("extra.txt")).vocab_size == 258
    sized.SIZE = 300
    assert sized.fit(sized.Sized("extra.txt")).vocab_size == 302


def test_a_class_without_a_file_is_hashed_with_the_modules_that_it_calls(sized):
    namespace = {"__name__": "notebook", "mine": sized}
    exec("class Caller:\n    def fit(self):\n        return mine.SIZE", namespace)
    before = hash_code(namespace["Caller"])
    Path("mine.py").write_text("SIZE = 300")
    assert hash_code(namespace["Caller"]) != before


def test_load_that_loses_a_sampling_argument_is_an_error(sized):
    sized.SIZE = 512
    assert sized.fit(sized.DropsRate()).vocab_size == 512
    with pytest.raises(lmaudit.UserError, match="save and load must keep every attribute"):
        sized.fit(sized.DropsRate(rate=0.5))


def test_fitting_documents_are_not_stored_with_the_state(sized):
    assert sized.fit(sized.Sized()).description.state
    assert sized.fit(sized.KeepsText()).description.state is None


@pytest.mark.parametrize("entry", ["custom:mine.Sized", "extend:base.json"])
def test_fit_command_of_a_leader_that_has_no_complete_preset(sized, entry):
    run = RunSpec(tokenizer=TokenizerSpec.from_entry(entry))
    answer = SimpleNamespace(
        plan=SimpleNamespace(config=SimpleNamespace(arms={entry: run})),
        forecast=SimpleNamespace(leader=entry),
    )
    command = format_fit_command(answer)
    assert command is None if entry.startswith("custom") else "tokenizer.kind=extend" in command
