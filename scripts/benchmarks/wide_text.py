"""`corpus`, `fit`, `intrinsic`, `mdl` and the Python API on unusual text, at one size and at ten times that.

Each job is a whole process. It finds what earlier jobs of its case stored, but no merge list. Times are of
the processor. A job that grows more than tenfold, in time or memory, grows faster than its input.
"""

import argparse
import json
import random
import re
import sysconfig
import tempfile
from collections.abc import Iterator
from itertools import accumulate, islice
from pathlib import Path

from benchmarks.texts import TEXT_HELP, build_presplit_overrides, iter_documents, take_megabytes, write_role
from benchmarks.timing import Cost, run_lmaudit, run_python
from lmaudit.specs.overrides import quote_value
from lmaudit.store import remove

KINDS = ("gpt2", "gpt4", "attach", "raw", "superbpe", "shrinkage", "unigram")
JOBS = ("corpus", *(f"fit:{kind}" for kind in KINDS), "intrinsic:gpt2", "mdl:gpt2", "mdl:raw", "api:gpt2")
CASES = {
    "chinese": ("0.6 and 6 MB", "corpus fit:gpt2 fit:unigram intrinsic:gpt2"),
    "code": ("0.6 and 6 MB", "fit:gpt4 fit:superbpe fit:shrinkage mdl:raw"),
    "short": ("10,000 and 100,000 documents", "corpus fit:attach fit:raw api:gpt2"),
    "long": ("one document of 5 and of 50 MB", "corpus fit:gpt2 intrinsic:gpt2"),
    "vocabulary": ("25,000 and 250,000 types, on 6 MB", "fit:pretrained intrinsic:pretrained"),
}
API = """
import sys, lmaudit
_, directory, output_dir, name, fit_bytes = sys.argv
corpus = lmaudit.CorpusSpec.preset("presplit", path=directory)
spec = lmaudit.TokenizerSpec.preset(name, fit_bytes=fit_bytes)
lmaudit.fit_tokenizer(spec, corpus, output_dir=output_dir)
lmaudit.measure(spec, corpus, output_dir=output_dir)
lmaudit.mdl(spec, corpus, output_dir=output_dir)
"""


def main(argv: list[str]) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--text", type=Path, help=TEXT_HELP)
    parser.add_argument("--chinese", type=Path, help="by default, generated text")
    parser.add_argument("--pretrained", nargs=2, help="a small and a large tokenizer; by default fitted here")
    parser.add_argument("--cases", nargs="+", choices=CASES, default=CASES)
    parser.add_argument("--jobs", nargs="+", help=f"in place of each case's own; from {' '.join(JOBS)}")
    parser.add_argument("--keep", type=Path, help="work in this new directory, and leave it for profiling")
    args = parser.parse_args(argv)
    with tempfile.TemporaryDirectory() as temporary_path:
        for case in args.cases:
            sizes, jobs = CASES[case]
            print(f"{case}: {sizes}")
            directories = [
                (args.keep or Path(temporary_path)).absolute() / f"{case}-{scale}" for scale in (1, 10)
            ]
            settings = [_prepare_case(case, *pair, args) for pair in zip((1, 10), directories, strict=True)]
            for job in args.jobs or jobs.split():
                small, large = (_time_job(job, *pair) for pair in zip(directories, settings, strict=True))
                time, memory = large.cpu_seconds / small.cpu_seconds, large.peak_bytes / small.peak_bytes
                costs = (
                    f"{cost.cpu_seconds:5.1f} s {cost.peak_bytes / 1e6:4.0f} MB" for cost in (small, large)
                )
                print(f"  {job:<21}{' ->'.join(costs)}: time {time:.1f}x, memory {memory:.1f}x", flush=True)


def _prepare_case(case: str, scale: int, directory: Path, args: argparse.Namespace) -> dict[str, object]:
    """Write a case's corpus, and return its tokenizer settings."""
    corpus, texts = directory / "corpus", iter_documents(args.text)
    megabytes = 6 if case == "vocabulary" else 0.6 * scale
    if case == "chinese":
        texts = iter_documents(args.chinese) if args.chinese else _generate_chinese()
    elif case == "code":
        paths = sorted(Path(sysconfig.get_path("purelib"), "torch").rglob("*.py"))
        texts = (f"# {number}\n{path.read_text('utf-8')}" for number, path in enumerate(paths))
    elif case == "short":
        parts = (part for text in texts for part in re.findall(r"\S[^\n]{0,80}\S*", text))
        texts = (f"{number}: {part}" for number, part in enumerate(parts))
    held_out = [
        write_role(corpus, role, take_megabytes(texts, megabytes / 12))
        for role in ("tok_val", "lm_val", "test")
    ]
    assert all(held_out)
    if case == "long":
        # One document is in one role only, so each gets a copy with another first word.
        for role in ("lm_train", "tok_fit"):
            fit_bytes = _write_long_document(
                corpus, role, take_megabytes(iter_documents(args.text), 5 * scale)
            )
    else:
        write_role(corpus, "lm_train", take_megabytes(texts, megabytes / 2))
        sample = islice(texts, 10_000 * scale) if case == "short" else take_megabytes(texts, megabytes)
        fit_bytes = write_role(corpus, "tok_fit", sample)
    settings: dict[str, object] = {"fit_bytes": fit_bytes}
    if case == "vocabulary" and args.pretrained:
        settings["source"] = quote_value(args.pretrained[scale > 1])
    elif case == "vocabulary":
        size = f"tokenizer.vocab_size={25_000 * scale}"
        fitted = run_lmaudit(
            "fit", *build_presplit_overrides(corpus, directory / "fitted"), "tokenizer=raw", size
        )
        settings["source"] = quote_value(json.loads(fitted.output)["path"])
    return settings


def _write_long_document(corpus: Path, role: str, parts: Iterator[str]) -> int:
    with (corpus / f"{role}.txt").open("wb") as file:
        return file.write(role.encode()) + sum(file.write(f"\n{part}".encode()) for part in parts)


def _generate_chinese() -> Iterator[str]:
    """Sentences of synthetic words in Han characters, with Zipf's frequencies."""
    rng = random.Random(0)
    zipf = list(accumulate(1 / rank for rank in range(1, 50_001)))
    characters = [chr(0x4E00 + offset) for offset in range(5000)]
    words = ["".join(rng.choices(characters, cum_weights=zipf[:5000], k=rng.randint(1, 3))) for _ in zipf]
    while True:
        yield "。".join(
            "".join(rng.choices(words, cum_weights=zipf, k=rng.randint(3, 15))) for _ in range(150)
        )


def _time_job(job: str, directory: Path, settings: dict[str, object]) -> Cost:
    command, _, tokenizer = job.partition(":")
    corpus, output_dir = directory / "corpus", directory / "outputs"
    for cached in ("cache/merges", "cache/counts"):
        remove(output_dir / cached)
    if command == "api":
        return run_python("-c", API, corpus, output_dir, tokenizer, settings["fit_bytes"])
    chosen = [f"tokenizer={tokenizer}", *(f"tokenizer.{name}={value}" for name, value in settings.items())]
    return run_lmaudit(command, *build_presplit_overrides(corpus, output_dir), *(chosen if tokenizer else []))
