"""Limits on the time and memory of a tokenizer, and signals during a fit."""

import signal
import subprocess
import sys
import time

import pytest
from tokenization.texts import build_overrides, write_corpus

from lmaudit.corpus import Partition
from lmaudit.errors import UserError
from lmaudit.tokenization import load_tokenizer, round_trip

BACKTRACKING_PATTERN = r"""tokenizer.pattern='(\w+\s?)+(?=\d\d\d\d\d)|.'"""


def build_replace_chain(count):
    step = {"type": "Replace", "pattern": {"String": "e"}, "content": "e" * 10}
    return {"normalizer": {"type": "Sequence", "normalizers": [step] * count}}


def test_a_backtracking_pattern_is_rejected_at_the_time_limit(cli, paragraphs, tmp_path):
    corpus = build_overrides(write_corpus(tmp_path / "corpus", tok_fit=paragraphs[:30]))
    assert "CPU time limit of 2 s plus 10 s per MB" in cli.error("fit", *corpus, BACKTRACKING_PATTERN)
    assert not list(cli.store.root.glob("tokenizers/*"))
    assert (
        cli.json("fit", *corpus, r"tokenizer.pattern='\S+'", "tokenizer.vocab_size=300")["vocab_size"] == 300
    )


def test_expanding_normalizers_are_rejected_at_a_limit(description, save):
    text = Partition.from_texts(["the end"])
    with pytest.raises(UserError, match=r"limit.* expands the text"):
        round_trip(load_tokenizer(save(description | build_replace_chain(9))), text)
    (mismatch,) = round_trip(load_tokenizer(save(description | build_replace_chain(1))), text).mismatches
    assert mismatch.decoded.startswith(b"e" * 9)


@pytest.mark.parametrize("signal_number", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_ends_a_fit_during_native_code(signal_number, toy_text, tmp_path):
    script = (
        "import signal, sys; signal.signal(signal.SIGINT, signal.default_int_handler); "
        "from lmaudit.cli.main import main; sys.exit(main(sys.argv[1:]))"
    )
    arguments = ["fit", *toy_text, BACKTRACKING_PATTERN, f"output_dir='{tmp_path}'"]
    with subprocess.Popen([sys.executable, "-c", script, *arguments], stderr=subprocess.PIPE) as process:
        assert any(b"Fitting" in line for line in process.stderr)
        time.sleep(2)
        process.send_signal(signal_number)
        assert process.wait(timeout=5) == 128 + signal_number
        assert b"Traceback" not in process.stderr.read()
