"""`lmaudit fit` beside rustbpe and gigabpe, each as a whole process.

Before the clock starts, the manifest is built and Numba has compiled the fitter. Each time is the least of
the rounds, in which the tools take turns. Memory per byte is the peak above that of a fit on one document.

`--scaling` instead times each stage of `tokenizer.fit_bytes=all` on a corpus of each size. A text that is
too small for a size is repeated with its words in other orders.
"""

import argparse
import json
import pickle
import sys
import tempfile
from collections.abc import Iterator
from functools import partial
from itertools import count
from pathlib import Path

from benchmarks.texts import TEXT_HELP, build_presplit_overrides, iter_documents, take_megabytes, write_role
from benchmarks.timing import Cost, run_lmaudit, run_peer
from lmaudit.store import remove
from lmaudit.tokenization.byte_level import bytes_to_unicode
from lmaudit.tokenization.patterns import PATTERNS

VOCAB_SIZE = 16_384
MAX_TOOL_SECONDS = 10
"""A tool that has run for so long takes no more turns."""
MIN_TYPE_OVERLAP = 0.98
"""gigabpe reads lines and not documents, and the peers break ties in their own ways."""
RUSTBPE = """
import json, pickle, sys, rustbpe
_, text, size, output, pattern = sys.argv
tokenizer = rustbpe.Tokenizer()
documents = (json.loads(line)["text"] for line in open(text, "rb"))
tokenizer.train_from_iterator(documents, int(size), pattern=pattern)
with open(output, "wb") as file:
    pickle.dump(tokenizer.get_mergeable_ranks(), file)
"""
GIGABPE = """
import sys, gigabpe
_, text, size, output = sys.argv
gigabpe.train_tokenizer([text], vocab_size=int(size), output=output, pretokenizer="bytelevel")
"""


def main(argv: list[str]) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--text", type=Path, help=TEXT_HELP)
    parser.add_argument("--cases", nargs="*", default=["raw:12", "gpt2:120"], metavar="TOKENIZER:MB")
    parser.add_argument("--alone", nargs="*", default=["raw:50"], help="more cases, with no peers")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--scaling", nargs="+", type=float, metavar="MB", help="sizes of the corpus")
    args = parser.parse_args(argv)
    if args.scaling:
        for megabytes in args.scaling:
            _measure_scaling(args.text, megabytes)
        return
    for case in [*args.cases, *args.alone]:
        tokenizer, megabytes = case.split(":")
        with tempfile.TemporaryDirectory() as temporary_path:
            directory = Path(temporary_path)
            fit_bytes = write_role(
                directory / "corpus", "tok_fit", take_megabytes(_repeat_text(args.text), float(megabytes))
            )
            tools = {"lmaudit": partial(_time_fit, directory, tokenizer, fit_bytes)}
            if case in args.cases:
                tools |= _build_peer_commands(directory, tokenizer)
            idle_bytes = min(
                _time_fit(directory, tokenizer, 1).peak_bytes for _ in range(2)
            )  # The first may compile.
            costs: dict[str, list[Cost]] = {name: [] for name in tools}
            for name in list(tools) * args.rounds:
                if sum(cost.seconds for cost in costs[name]) < MAX_TOOL_SECONDS:
                    costs[name].append(tools[name]())
            best = {
                name: min(measurements, key=lambda cost: cost.seconds) for name, measurements in costs.items()
            }
            lmaudit_cost = best.pop("lmaudit")
            print(
                f"{tokenizer}, {fit_bytes / 1e6:.0f} MB: {_format_cost('lmaudit', lmaudit_cost)}, "
                f"{(lmaudit_cost.peak_bytes - idle_bytes) / fit_bytes:.1f} bytes of memory per byte"
            )
            types = _read_types(Path(json.loads(lmaudit_cost.output)["path"]))
            for name, cost in best.items():
                overlap = len(types & _read_types(directory / name)) / VOCAB_SIZE
                ratio = cost.seconds / lmaudit_cost.seconds
                print(
                    f"  {_format_cost(name, cost)}: {ratio:.2f}x, {overlap:.1%} of the same types", flush=True
                )
                if overlap < MIN_TYPE_OVERLAP:
                    sys.exit(f"{name} fitted another tokenizer.")


def _repeat_text(text: Path | None) -> Iterator[str]:
    """Yield the documents of `text` without end. Copy k takes every k-th word in turn, and is distinct."""
    for stride in count(1):
        for document in iter_documents(text):
            words = document.split(" ")
            parts = (" ".join(words[start::stride]) for start in range(min(stride, len(words))))
            yield " ".join(parts) + "\n" * (stride - 1)


def _measure_scaling(text: Path | None, megabytes: float) -> None:
    with tempfile.TemporaryDirectory() as temporary_path:
        directory = Path(temporary_path)
        documents = _repeat_text(text)
        for role, size in {"tok_val": 1, "lm_val": 0.5, "test": 1, "lm_train": 0.1}.items():
            write_role(directory / "corpus", role, take_megabytes(documents, size))
        write_role(directory / "corpus", "tok_fit", take_megabytes(documents, megabytes))
        overrides = build_presplit_overrides(directory / "corpus", directory / "outputs")
        overrides += ["corpus.bytes.tok_fit=1e6", "tokenizer.fit_bytes=all"]
        stages = {"reading": run_lmaudit("corpus", *overrides)}
        stages["search and counts"] = run_lmaudit("fit", *overrides, "shard=0", "shard_count=1")
        for vocab_size in (128_000, 256_000):
            stages[f"{vocab_size:,} types"] = run_lmaudit(
                "fit", *overrides, f"tokenizer.vocab_size={vocab_size}"
            )
            result = json.loads(stages[f"{vocab_size:,} types"].output)
        print(f"{result['fit_bytes'] / 1e6:.0f} MB, {result['vocab_size']:,} types at most")
        print("\n".join(f"  {_format_cost(name, cost)}" for name, cost in stages.items()), flush=True)


def _time_fit(directory: Path, tokenizer: str, fit_bytes: int) -> Cost:
    for cached in ("tokenizers", "cache/merges", "cache/counts"):
        remove(directory / "outputs" / cached)
    sizes = (f"tokenizer.vocab_size={VOCAB_SIZE}", f"tokenizer.fit_bytes={fit_bytes}")
    return run_lmaudit(
        "fit",
        *build_presplit_overrides(directory / "corpus", directory / "outputs"),
        f"tokenizer={tokenizer}",
        *sizes,
    )


def _build_peer_commands(directory: Path, tokenizer: str) -> dict[str, partial[Cost]]:
    rows, regex = directory / "corpus/tok_fit.jsonl", PATTERNS[tokenizer] or r"(?s).+"
    peers = {"rustbpe": partial(run_peer, RUSTBPE, rows, VOCAB_SIZE, directory / "rustbpe", regex)}
    if tokenizer == "gpt2":
        with (directory / "plain.txt").open("wb") as plain:
            plain.writelines(text.encode() + b"\n" for text in iter_documents(rows))
        peers["gigabpe"] = partial(
            run_peer, GIGABPE, directory / "plain.txt", VOCAB_SIZE, directory / "gigabpe"
        )
    return peers


def _read_types(path: Path) -> set[str]:
    if path.name == "rustbpe":
        return {bytes_to_unicode(bytes(token)) for token, _ in pickle.loads(path.read_bytes())}
    return set(json.loads(path.read_bytes())["model"]["vocab"])


def _format_cost(name: str, cost: Cost) -> str:
    return f"{name} {cost.seconds:.2f} s ({cost.cpu_seconds:.2f} s of CPU, {cost.peak_bytes / 1e6:.0f} MB)"
