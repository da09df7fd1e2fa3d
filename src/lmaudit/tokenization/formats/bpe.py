"""What the readers of byte-level BPE have in common: validation, and assembly into a `tokenizer.json`."""

import json
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from lmaudit.specs.tokenizer import MAX_VOCAB_SIZE
from lmaudit.tokenization.byte_level import BYTE_ALPHABET, iter_steps, serialize_bpe
from lmaudit.tokenization.patterns import PATTERNS, resolve_pattern
from lmaudit.tokenization.tokenizer import JsonTokenizer

NO_PATTERN = f"it does not say how text is split; give its pattern ({', '.join(PATTERNS)} or a regex)"
_ADDED_TOKEN_FLAGS = ("single_word", "lstrip", "rstrip", "normalized", "special")


@dataclass
class BpeDefinition:
    format: str
    vocab: dict[str, int]
    merges: Sequence[Sequence[str]]
    pattern: str | None
    options: dict[str, Any] = field(default_factory=dict)
    """Settings of the library's BPE model."""
    added_tokens: list[dict[str, Any]] = field(default_factory=list)
    leading_steps: list[dict[str, Any]] = field(default_factory=list)
    """Pretokenizers that run before `pattern`."""
    add_prefix_space: bool = False
    caveat: str | None = None

    def to_tokenizer(self, path: Path) -> JsonTokenizer:
        validate_vocab(self.vocab)
        regex = resolve_pattern(self.pattern, is_tiktoken=self.format in ("tiktoken", "tekken"))
        # The library renumbers an added token that is not in the model's vocabulary.
        vocab, tokens_by_id = dict(self.vocab), {index: token for token, index in self.vocab.items()}
        for token in self.added_tokens:
            content, index = token["content"], token["id"]
            if vocab.setdefault(content, index) != index or tokens_by_id.get(index, content) != content:
                raise ValueError(f"the added token {content!r} with id {index} conflicts with the vocabulary")
        validate_vocab(vocab)
        text = serialize_bpe(vocab, self.merges, regex, **self.options)
        if self.added_tokens or self.leading_steps or self.add_prefix_space:
            description = json.loads(text)
            steps = [*self.leading_steps, *iter_steps(description["pre_tokenizer"])]
            if self.add_prefix_space:
                if regex != PATTERNS["gpt2"]:
                    raise ValueError("add_prefix_space in tokenizer_config.json requires the pattern gpt2")
                steps = [steps[-1] | {"add_prefix_space": True, "use_regex": True}]
            description["pre_tokenizer"] = {"type": "Sequence", "pretokenizers": steps}
            description["added_tokens"] = sorted(self.added_tokens, key=lambda token: token["id"])
            text = json.dumps(description, ensure_ascii=False)
        caveat = self.caveat or (NO_PATTERN if self.pattern is None else None)
        return JsonTokenizer(text.encode(), path, format=self.format, caveat=caveat)


def build_added_token(content: Any, index: Any, /, **flags: Any) -> dict[str, Any]:
    """Return an entry of `added_tokens`. Unknown keys in `flags` are ignored."""
    if not isinstance(content, str) or not content or type(index) is not int:
        raise ValueError(f"expected an added token and its integer id, got {content!r} and {index!r}")
    return {"id": index, "content": content} | {name: bool(flags.get(name)) for name in _ADDED_TOKEN_FLAGS}


def is_byte_level(vocab: Iterable[str], merges: Iterable[Sequence[str]]) -> bool:
    """True if `vocab` has the byte-level space and no end-of-word suffix, and `merges` use only bytes."""
    tokens = set(vocab)
    suffixed_count = sum(f"{character}</w>" in tokens for character in BYTE_ALPHABET)
    characters = set(
        "".join(row.replace(" ", "", 1) if isinstance(row, str) else "".join(row) for row in merges)
    )
    return BYTE_ALPHABET[0x20] in tokens and suffixed_count < 10 and characters <= set(BYTE_ALPHABET)


def split_lines(content: bytes) -> list[str]:
    return [line.rstrip("\r") for line in content.decode("utf-8-sig").split("\n")]


def validate_vocab_size(vocab_size: int) -> None:
    if vocab_size > MAX_VOCAB_SIZE:
        raise ValueError(f"its ids reach {vocab_size - 1:,}, and the limit is {MAX_VOCAB_SIZE:,} types")


def validate_vocab(vocab: Any) -> None:
    """Must precede compilation, in which the library allocates tables by the largest id."""
    if not vocab or not isinstance(vocab, dict | list):
        raise ValueError("it has no vocabulary")
    if isinstance(vocab, list):
        return validate_vocab_size(len(vocab))
    if not all(type(index) is int and index >= 0 for index in vocab.values()):
        raise ValueError("its vocabulary does not map tokens to ids")
    if len(set(vocab.values())) < len(vocab):
        raise ValueError("two of its tokens have one id")
    return validate_vocab_size(max(vocab.values()) + 1)
