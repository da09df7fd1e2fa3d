"""The preset `extend`, alone and in a list of tokenizers."""

from pathlib import Path

import pytest


@pytest.fixture
def base(save):
    return save([[116, 104], [256, 101]], "merges.json")


def test_fit_reports_the_size_of_the_base(cli, toy_text, base):
    source = ["tokenizer=extend", f"tokenizer.source='{base}'", "tokenizer.pattern=gpt2"]
    result = cli.json("fit", *toy_text, *source, "tokenizer.vocab_size=300")
    assert (result["name"], result["base_vocab_size"], result["vocab_size"]) == ("extend", 258, 300)
    assert "write extend:SOURCE" in cli.error("intrinsic", *toy_text, "tokenizers=[gpt2,extend]")


def test_compare_takes_a_base_and_its_extensions(cli, toy_run, base):
    entries = f"tokenizers=['{base}::gpt2','extend:{base}::gpt2']"
    result = cli.json("compare", *toy_run, entries, "vocab_sizes=[280,300]", "replicates=1")
    names = {pair[side] for pair in result["pairs"] for side in ("first", "second")}
    assert names == {f"{base}::gpt2", f"extend:{base}::gpt2@280", f"extend:{base}::gpt2@300"}
    assert str(base.parent) not in Path(result["report"]).read_text("utf-8")
