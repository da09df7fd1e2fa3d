import json
import subprocess
import sys
from pathlib import Path

import pytest
from tokenization.texts import EDGE_CASES

from lmaudit.tokenization import load_tokenizer

FITTED = ["raw", "gpt2", "gpt4", "attach", "unigram", "superbpe", "shrinkage"]


@pytest.fixture
def small(toy_text):
    return [*toy_text, "tokenizer.vocab_size=400", "tokenizer.fit_bytes=20000"]


@pytest.mark.parametrize("preset", FITTED)
def test_each_preset_writes_a_file_of_format_1(cli, small, preset):
    result = cli.json("fit", *small, f"tokenizer={preset}")
    assert result["vocab_size"] == load_tokenizer(result["path"]).vocab_size == 400
    assert json.loads(Path(result["path"]).read_bytes())["version"] == "1.0"
    again = cli.json("fit", *small, "tokenizer=pretrained", f"tokenizer.source='{result['path']}'")
    assert (again["sha256"], again["fit_bytes"]) == (result["sha256"], 0)


@pytest.mark.transformers
@pytest.mark.parametrize("preset", FITTED)
def test_transformers_gives_the_same_ids(cli, small, preset, paragraphs):
    from transformers import PreTrainedTokenizerFast

    path = cli.json("fit", *small, f"tokenizer={preset}")["path"]
    texts = [*EDGE_CASES, *paragraphs[:20]]
    expected = PreTrainedTokenizerFast(tokenizer_file=path)(texts)["input_ids"]
    assert expected == [ids.tolist() for ids in load_tokenizer(path).encode(texts)]


def test_two_spellings_of_a_size_are_one_artifact(cli, toy_text):
    paths = {cli.json("fit", *toy_text, f"tokenizer.fit_bytes={size}")["path"] for size in ("6e4", "60_000")}
    assert len(paths) == 1


def test_a_stored_tokenizer_is_found_without_heavy_libraries(cli, small):
    expected = cli.json("fit", *small)["path"]
    heavy = "{'numba', 'tokenizers', 'sentencepiece', 'pyarrow', 'torch'}"
    script = "import sys; from lmaudit.cli.main import main; main(sys.argv[1:])"
    script += f"; print({heavy} & set(sys.modules))"
    command = [sys.executable, "-c", script, "fit", *small, f"output_dir='{cli.store.root}'"]
    assert subprocess.check_output(command, text=True).endswith(f"{expected}\nset()\n")


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ("tokenizer.vocab_size=255", "greater than or equal to 256"),
        ("tokenizer.vocab_size=3e6", "2000000"),
        ("tokenizer=raw tokenizer.fit_bytes=2e9", "1000000000"),
        ("tokenizer.fit_bytes=6e6", "bytes in tok_fit"),
        ("tokenizer.pattern=gtp2", "There is no pattern 'gtp2'"),
        ("tokenizer.pattern='(a'", "Correct tokenizer.pattern"),
        ("tokenizer.stop=never", "count_one"),
        ("tokenizer.source=x.json", "Add tokenizer=pretrained"),
        ("tokenizer.pattern=gpt-2", "There is no pattern 'gpt-2'"),
        ("tokenizer=bytes tokenizer.stop=count_one", "no effect on a bytes"),
        ("tokenizer=unigram tokenizer.stop=count_one", "no effect on a unigram"),
        ("tokenizer=superbpe tokenizer.transition_size=20000", "is above"),
        ("tokenizer=superbpe tokenizer.stop=mdl", "plain BPE"),
        ("tokenizer=shrinkage tokenizer.weight=0.33", "multiple of 0.05"),
        ("tokenizer=pretrained", "needs tokenizer.source"),
        ("tokenizer=pretrained tokenizer.source=gone.json", "does not exist"),
    ],
)
def test_invalid_settings_store_no_tokenizer(cli, toy_text, settings, message):
    assert message in cli.error("fit", *toy_text, *settings.split())
    assert not list(cli.store.root.glob("tokenizers/*"))


def test_the_bytes_preset_ignores_vocab_size(cli, small):
    result = cli.json("fit", *small, "tokenizer=bytes")
    assert (result["vocab_size"], result["fit_bytes"]) == (256, 0)
    assert "plain BPE" in cli.error("mdl", *small, "tokenizer=bytes")


def test_a_preset_with_another_pattern_shows_it_in_the_name(cli, small):
    for command in ("fit", "mdl"):
        assert cli.json(command, *small, "tokenizer.pattern=raw")["name"] == "gpt2 (pattern raw)"
    rows = cli.json("intrinsic", *small, "tokenizers=[gpt2,raw]", "tokenizer.pattern=raw")["rows"]
    assert [row["name"] for row in rows] == ["gpt2 (pattern raw)", "raw"]
