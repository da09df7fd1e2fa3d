"""Rebuild the published tokenizers on the stand-in corpora, at their published sizes.

The patterns are those that TokEval (swiss-ai/apertus-tokenizer-development), nanochat and SuperBPE publish.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

lazy import tokenizers

import lmaudit
from lmaudit.store import write_text

_UPPER, _LOWER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
_NOT_ALPHANUMERIC, _SYMBOLS = r"[^\r\n\p{L}\p{N}]?", r" ?[^\s\p{L}\p{N}]+"
_SPACES = r"\s*[\r\n]+|\s+(?!\S)|\s+"
_CONTRACTION = "(?i:'s|'t|'re|'ve|'m|'ll|'d)"
_ANY_CONTRACTION = _CONTRACTION.replace("'", "['\u2019]")
_PUNCTUATION = r"\p{P}!-/:-@\[-`{-~"


def _match_words(prefix: str, suffix: str = "") -> str:
    return f"{prefix}{_UPPER}*{_LOWER}+{suffix}|{prefix}{_UPPER}+{_LOWER}*{suffix}"


def _build_o200k_pattern(digits: str, suffix: str = f"{_CONTRACTION}?") -> str:
    return rf"{_match_words(_NOT_ALPHANUMERIC, suffix)}|{digits}|{_SYMBOLS}[\r\n/]*|{_SPACES}"


PATTERNS = {
    "gpt2": "gpt2",
    "raw": "raw",
    "whitespace": "attach",
    "llama3": "gpt4",
    "gpt4o": _build_o200k_pattern(r"\p{N}{1,3}"),
    "rightalign": _build_o200k_pattern(r"\p{N}{1,3}(?=(?:\p{N}{3})*(?:\P{N}|$))"),
    "apertus": _build_o200k_pattern(r"\p{N}", suffix=""),
    "superbpe": "superbpe",
    "script": "script",
    "claude": (
        f"{_ANY_CONTRACTION}|{_match_words('[ ]?', f'{_ANY_CONTRACTION}?')}"
        rf"|\p{{N}}{{1,3}}|{_SYMBOLS}|[ ]+|[\t]+|[\n]+|[\r]+|\s+|\S"
    ),
    "clean": rf"{_match_words('[ ]?')}|\p{{N}}|{_SYMBOLS}|{_SPACES}",
    # Each punctuation mark alone, and GPT-2's pattern between them.
    "punct": (
        rf"[{_PUNCTUATION}]| ?\p{{L}}+| ?\p{{N}}+| ?[^\s\p{{L}}\p{{N}}{_PUNCTUATION}]+"
        rf"|\s+(?![^\s{_PUNCTUATION}])|\s+"
    ),
    "nanochat": (
        rf"{_CONTRACTION}|{_NOT_ALPHANUMERIC}\p{{L}}+|\p{{N}}{{1,2}}|{_SYMBOLS}[\r\n]*|\s*[\r\n]|\s+(?!\S)|\s+"
    ),
}


@dataclass(frozen=True)
class Design:
    """How one published tokenizer is rebuilt."""

    kind: str
    """A kind of lmaudit's; `hf_unigram` for the trainer of tokenizers 0.23; or the name of a rank file."""
    pattern: str | None
    """A key of `PATTERNS`."""
    vocab_size: int
    fit_corpus: str | None = None
    """None is the corpus that the tokenizer is compared on."""
    fit_bytes: int | None = None
    """None is all of `tok_fit`."""
    settings: Mapping[str, Any] = field(default_factory=dict)
    """Further settings of the tokenizer."""


_SUPERBPE = {"second_pattern": "superbpe"}
_MARKERS = {
    "bnd_w": {"marked": "words"},
    "bnd_wpd": {"marked": "digits"},
    "bnd_wpd_caps": {"marked": "digits", "case_codes": True},
}
_TOKEVAL_SIZE = 128_256
_TOKEVAL_PATTERNS = ("gpt4o", "claude", "rightalign", "punct", "gpt2", "whitespace", "clean")
DESIGNS: dict[str, dict[str, Design]] = {
    "mixture": {
        **{f"{name}-bpe": Design("bpe", name, _TOKEVAL_SIZE) for name in _TOKEVAL_PATTERNS},
        **{
            f"{name}-english-bpe": Design("bpe", name, _TOKEVAL_SIZE, "fit-english")
            for name in ("gpt4o", "claude", "punct")
        },
        "gpt4o-code-bpe": Design("bpe", "gpt4o", _TOKEVAL_SIZE, "fit-code"),
        **{f"{name}-unigram": Design("hf_unigram", name, _TOKEVAL_SIZE) for name in _TOKEVAL_PATTERNS[:3]},
        "gpt4o-superbpe": Design(
            "superbpe", "gpt4o", 128_004, settings=_SUPERBPE | {"transition_size": 90_000}
        ),
        "llama3": Design("llama3.tiktoken", "llama3", 128_000),
        "apertus": Design("mistral-nemo.tiktoken", "apertus", 130_072),
    },
    "english": {
        **{f"nanochat-{2**power}": Design("bpe", "nanochat", 2**power) for power in range(13, 19)},
        "raw-100kb-16384": Design("bpe", "raw", 16_384, fit_bytes=100_000),
        **{
            f"{name}-{size}": Design("bpe", name, size, fit_bytes=6_000_000)
            for name in ("raw", "gpt2")
            for size in (16_384, 32_768)
        },
        "unigram-32768": Design("unigram", None, 32_768, fit_bytes=6_000_000),
        "gpt2-34685": Design("bpe", "gpt2", 34_685, fit_bytes=16_000_000),
        "unigram-34685": Design("unigram", None, 34_685, fit_bytes=16_000_000),
        **{f"llama3-{size}": Design("llama3.tiktoken", "llama3", size) for size in (12_800, 32_000, 128_000)},
        "bpe-200000": Design("bpe", "superbpe", 200_000),
        "superbpe-200000": Design(
            "superbpe", "superbpe", 200_000, settings=_SUPERBPE | {"transition_size": 180_000}
        ),
        "script-bpe": Design("bpe", "script", 34_685, fit_bytes=16_000_000),
        "script-mingram": Design("mingram", "script", 34_685, fit_bytes=16_000_000),
        **{
            f"{name}-{algorithm}": Design(
                "boundary_markers",
                None,
                34_685,
                fit_bytes=16_000_000,
                settings=marks | {"algorithm": algorithm},
            )
            for name, marks in _MARKERS.items()
            for algorithm in ("bpe", "mingram")
        },
    },
}
"""By the corpus that they are compared on, and by name."""


def build_tokenizer_file(corpus: str, name: str, data_directory: Path, work_directory: Path) -> Path:
    """Return the `tokenizer.json` of `DESIGNS[corpus][name]`, which is made unless it exists."""
    design, path = DESIGNS[corpus][name], work_directory / "tokenizers" / f"{name}.json"
    if path.exists():
        return path
    pattern, output_dir = PATTERNS.get(design.pattern or ""), work_directory / "outputs"
    text = lmaudit.CorpusSpec.preset("presplit", path=work_directory / (design.fit_corpus or corpus))
    fit_partition = lmaudit.load_corpus(text, output_dir=output_dir).partition("tok_fit")
    if design.kind == "hf_unigram":
        content = _fit_hf_unigram(list(fit_partition), str(pattern), design.vocab_size)
    elif design.kind.endswith(".tiktoken"):
        ranks = (data_directory / "tokenizers" / design.kind).read_text().splitlines(keepends=True)
        write_text(path.with_suffix(".tiktoken"), "".join(ranks[: design.vocab_size]))
        content = lmaudit.load_tokenizer(path.with_suffix(".tiktoken"), pattern).as_tokenizer_json()
    else:
        settings: dict[str, Any] = {"kind": design.kind, "pattern": pattern, "vocab_size": design.vocab_size}
        settings |= {"fit_bytes": design.fit_bytes or fit_partition.text_bytes}
        spec = lmaudit.TokenizerSpec.parse(settings | dict(design.settings))
        content = lmaudit.fit_tokenizer(spec, text, output_dir=output_dir).as_tokenizer_json()
    write_text(path, content)
    return path


def _fit_hf_unigram(texts: list[str], pattern: str, vocab_size: int) -> str:
    """Unlike TokEval's fit, this one is given all 256 bytes, so that any text round-trips."""
    steps = tokenizers.pre_tokenizers
    tokenizer = tokenizers.Tokenizer(tokenizers.models.Unigram())
    split = steps.Split(tokenizers.Regex(pattern), "isolated")
    tokenizer.pre_tokenizer = steps.Sequence(
        [split, steps.ByteLevel(add_prefix_space=False, use_regex=False)]
    )
    tokenizer.decoder = tokenizers.decoders.ByteLevel()
    trainer = tokenizers.trainers.UnigramTrainer(
        vocab_size=vocab_size, initial_alphabet=steps.ByteLevel.alphabet(), show_progress=False
    )
    tokenizer.train_from_iterator(texts, trainer)
    return str(tokenizer.to_str())
