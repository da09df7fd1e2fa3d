"""Identify the format of an existing tokenizer's files, and call its reader in `formats`."""

import json
import re
from collections.abc import Sequence
from pathlib import Path

from lmaudit.errors import UserError
from lmaudit.specs.tokenizer import TokenizerSpec
from lmaudit.tokenization.formats.bpe import BpeDefinition, split_lines, validate_vocab_size
from lmaudit.tokenization.formats.gguf import is_gguf, read_gguf
from lmaudit.tokenization.formats.merges import read_merge_list, read_vocab_and_merges
from lmaudit.tokenization.formats.ranks import read_rank_file, read_tekken
from lmaudit.tokenization.formats.sidecars import SIDECAR_NAMES, Sidecars
from lmaudit.tokenization.formats.tokenizer_json import read_tokenizer_json, reject_pattern, reject_sampling
from lmaudit.tokenization.hf_backend import LibraryError
from lmaudit.tokenization.sentencepiece_backend import SentencePieceTokenizer
from lmaudit.tokenization.sources import find_files
from lmaudit.tokenization.tokenizer import Tokenizer

FORMATS = (
    "tokenizer.json, a SentencePiece .model, vocab.json with merges.txt, .tiktoken, tekken.json, .gguf "
    "or a JSON merge list"
)
_RANK_LINE = re.compile(rb"(\xef\xbb\xbf)?\s*[A-Za-z0-9+/=]+[ \t]+\d+\s*\n")


def load_tokenizer(source: str | Path, pattern: str | None = None) -> Tokenizer:
    """Return the tokenizer in a file, a directory or a Hub repository (`org/name`, or `org/name@revision`).

    Rank files and merge lists do not define how text is split, so they need `pattern`. Without it they load
    with no pretokenization and a `fidelity` of `core_only`.
    """
    tokenizer = read_tokenizer(find_files(source), pattern)
    tokenizer.entry = format_entry(source, pattern)
    return tokenizer


def format_entry(source: str | Path, pattern: str | None) -> str:
    """Return the string that `TokenizerSpec.from_entry` parses into `source` and `pattern`."""
    if str(source) in TokenizerSpec.presets() and Path(source).exists():
        source = f"./{source}"
    return f"{source}::{pattern}" if pattern else str(source)


def read_tokenizer(files: Sequence[Path], pattern: str | None) -> Tokenizer:
    """Parse `files`, the result of `find_files`, and verify that the tokenizer's library accepts them."""
    try:
        tokenizer = _parse_files(files, pattern)
        validate_vocab_size(tokenizer.vocab_size)
    except (ValueError, RuntimeError, LibraryError, LookupError, TypeError, AttributeError) as error:
        cause = f"the field {error} is missing" if isinstance(error, KeyError) else error
        raise UserError(f"{files[0]} cannot be read as a tokenizer: {cause}. It must be {FORMATS}.") from None
    return tokenizer


def _parse_files(files: Sequence[Path], pattern: str | None) -> Tokenizer:
    path = files[0]
    if is_gguf(path):
        return read_gguf(path, pattern)
    content = path.read_bytes()
    sidecar_paths = [file for file in files[1:] if file.name in SIDECAR_NAMES]
    if content.startswith(b"version https://git-lfs"):
        raise ValueError("it is a Git LFS pointer, so run `git lfs pull`")
    if len(files) - len(sidecar_paths) == 2:
        definition = read_vocab_and_merges(json.loads(files[1].read_bytes()), split_lines(content), pattern)
    elif content.startswith(b"#version"):
        raise ValueError("a merges.txt needs its vocab.json beside it")
    elif _RANK_LINE.match(content):
        definition = read_rank_file(split_lines(content), pattern)
    elif path.suffix.lower() == ".json" or (
        content[:1] != b"\n" and path.suffix != ".model" and b"\0" not in content
    ):
        document = json.loads(content.decode("utf-8-sig"))
        if isinstance(document, dict) and "lmaudit_custom_tokenizer" in document:
            raise UserError(
                f"{path} is the state of a Python class, and lmaudit imports no code that a file names. "
                "Use tokenizer=custom tokenizer.class_path=module.Class."
            )
        reject_sampling(path, document)
        if isinstance(document, dict) and isinstance(document.get("model"), dict):
            return read_tokenizer_json(path, content.removeprefix(b"\xef\xbb\xbf"), document, pattern)
        if isinstance(document, dict) and "config" in document and isinstance(document.get("vocab"), list):
            reject_pattern(path, pattern)
            return read_tekken(document).to_tokenizer(path)
        definition = read_merge_list(document, pattern)
    else:
        reject_pattern(path, pattern)
        if not content or not len(SentencePieceTokenizer(content).processor):
            raise ValueError("it is empty")
        content = Sidecars.from_files(sidecar_paths).apply_to_sentencepiece(content)
        return SentencePieceTokenizer(content, path, format="sentencepiece")
    return _apply_sidecars(definition, Sidecars.from_files(sidecar_paths)).to_tokenizer(path)


def _apply_sidecars(definition: BpeDefinition, sidecars: Sidecars) -> BpeDefinition:
    """A special token that is already in the vocabulary changes no id, so it is left out."""
    known = definition.vocab | {token["content"]: token["id"] for token in definition.added_tokens}
    definition.added_tokens += [
        token
        for token in sidecars.added_tokens
        if not (token["special"] and known.get(token["content"]) == token["id"])
    ]
    definition.add_prefix_space = bool(sidecars.add_prefix_space) and definition.pattern is not None
    return definition
