"""The rate of encoding, verifying and storing, beside the tokenizers library's bare `encode_batch`.

The library gets its strings ready-made, and its results are thrown away. They are made afresh for each round,
since Python keeps the UTF-8 of a string that has been encoded once. lmaudit starts from the corpus on disk.
"""

import argparse
import sys
import tempfile
from pathlib import Path

import numpy as np
import tokenizers

from benchmarks.texts import TEXT_HELP, iter_documents, take_megabytes, write_role
from benchmarks.timing import time_interleaved
from lmaudit.corpus import Partition
from lmaudit.specs import CorpusSpec, TokenizerSpec
from lmaudit.store import Store
from lmaudit.tokenization import Tokenizer, build_tokenizer, encode, open_corpus


def main(argv: list[str]) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--text", type=Path, help=TEXT_HELP)
    parser.add_argument("--megabytes", type=float, default=30)
    parser.add_argument("--tokenizers", nargs="+", default=["gpt2", "raw"])
    parser.add_argument("--rounds", type=int, default=3)
    args = parser.parse_args(argv)
    with tempfile.TemporaryDirectory() as temporary_path:
        directory, store = Path(temporary_path, "corpus"), Store(Path(temporary_path, "outputs"))
        text_bytes = write_role(
            directory, "tok_fit", take_megabytes(iter_documents(args.text), args.megabytes)
        )
        corpus = open_corpus(CorpusSpec.preset("presplit", path=directory), store)
        print(f"{text_bytes / 1e6:.0f} MB, tokenizers {tokenizers.__version__}")
        for entry in args.tokenizers:
            tokenizer = build_tokenizer(TokenizerSpec.from_entry(entry), corpus, store).tokenizer
            seconds = _compare_timings(
                tokenizer, corpus.partition("tok_fit"), Path(temporary_path), args.rounds
            )
            rates = ", ".join(
                f"{name} {text_bytes / 1e6 / duration:.0f} MB/s" for name, duration in seconds.items()
            )
            print(f"{entry}: {rates}: {seconds['encode_batch'] / seconds['lmaudit']:.2f} of its rate")


def _compare_timings(
    tokenizer: Tokenizer, partition: Partition, temporary_path: Path, rounds: int
) -> dict[str, float]:
    library = tokenizers.Tokenizer.from_file(str(tokenizer.path))
    library = library.compile() if hasattr(library, "compile") else library
    texts = [list(partition) for _ in range(rounds + 1)]
    stores = [Store(temporary_path / str(number)) for number in range(rounds + 1)]
    unused_texts, unused_stores = iter(texts), iter(stores)
    sides = {
        "lmaudit": lambda: encode(tokenizer, partition, next(unused_stores)),
        "encode_batch": lambda: library.encode_batch(next(unused_texts), add_special_tokens=False),
    }
    seconds = time_interleaved(sides, rounds)
    expected = np.concatenate(
        [encoding.ids for encoding in library.encode_batch(texts[0], add_special_tokens=False)]
    )
    if not np.array_equal(encode(tokenizer, partition, stores[0]).ids, expected):
        sys.exit("The two sides give different ids.")
    return seconds
