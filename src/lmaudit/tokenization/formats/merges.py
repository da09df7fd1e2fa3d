"""`vocab.json` with `merges.txt`, and merge lists in JSON."""

from typing import Any

from lmaudit.tokenization.byte_level import BYTE_ALPHABET
from lmaudit.tokenization.formats.bpe import (
    BpeDefinition,
    build_added_token,
    is_byte_level,
    validate_vocab_size,
)

_MAX_TOTAL_BYTES = 100_000_000
_PIPELINE_SETTINGS = (
    *("normalizer", "pre_tokenizer", "added_tokens", "ignore_merges"),
    *("continuing_subword_prefix", "end_of_word_suffix"),
)
"""The settings of a `tokenizer.json` that change the ids of ordinary text."""


def read_vocab_and_merges(vocab: Any, lines: list[str], pattern: str | None) -> BpeDefinition:
    merges = []
    for line_number, line in enumerate(lines, 1):
        if line.strip() and not line.startswith("#version"):
            merges.append(line.strip(" \t").split(" "))
            if len(merges[-1]) != 2:
                raise ValueError(f"line {line_number} is not two tokens")
    if not isinstance(vocab, dict):
        raise ValueError("its vocabulary does not map tokens to ids")
    if not is_byte_level(vocab, merges):
        raise ValueError(
            "its vocabulary is not byte-level, and these files do not define how it encodes spaces; "
            "save the tokenizer as a tokenizer.json"
        )
    return BpeDefinition("vocab_merges", vocab, merges, pattern)


def read_merge_list(document: Any, pattern: str | None) -> BpeDefinition:
    """Read rows `[left, right]` or `[left, right, new id]`, at the top level or under "merges"."""
    settings = document if isinstance(document, dict) else {"merges": document}
    rows = settings.get("merges")
    if not isinstance(rows, list):
        raise ValueError('it has neither "model" nor "merges" (a vocab.json needs its merges.txt beside it)')
    if pattern is None and "pattern" in settings:
        pattern = str(settings["pattern"] or "raw")
    validate_vocab_size(256 + len(rows))
    vocab, merges = _parse_rows(rows)
    if isinstance(settings.get("vocab"), dict) and vocab.keys() <= settings["vocab"].keys():
        vocab = settings["vocab"]
    definition = BpeDefinition("merge_list", vocab, merges, pattern)
    if isinstance(special_tokens := settings.get("special_tokens"), dict):
        definition.added_tokens = [
            build_added_token(token, index, special=True)
            for token, index in special_tokens.items()
            if type(index) is int
        ]
    if ignored := [name for name in _PIPELINE_SETTINGS if settings.get(name)]:
        definition.caveat = f"a merge list cannot apply its {', '.join(ignored)}; save it as a tokenizer.json"
    return definition


def _parse_rows(rows: list[Any]) -> tuple[dict[str, int], list[tuple[str, str]]]:
    """Return the vocabulary and the merges. Ids 0 to 255 are the bytes, and new ids are consecutive."""
    tokens = dict(enumerate(BYTE_ALPHABET))
    vocab = {token: index for index, token in tokens.items()}
    merges, total_bytes, new_id = [], 0, 256
    for number, row in enumerate(rows, 1):
        parts = row.split(" ") if isinstance(row, str) else row
        if isinstance(parts, list) and len(parts) == 3 and type(parts[2]) is int:
            new_id = max(256, parts[2]) if number == 1 else new_id
            parts = parts[:2] if parts[2] == new_id else parts
        if not isinstance(parts, list) or len(parts) != 2:
            raise ValueError(f"merge {number} is not a pair, or a pair followed by the new id {new_id}")
        left, right = (tokens.get(part) if type(part) is int else part for part in parts)
        if not (isinstance(left, str) and isinstance(right, str) and left in vocab and right in vocab):
            raise ValueError(f"merge {number} uses a token that no earlier merge made")
        if left + right in vocab:
            raise ValueError(f"merge {number} makes the same bytes as an earlier one, so ids are ambiguous")
        total_bytes += len(left) + len(right)
        if total_bytes > _MAX_TOTAL_BYTES:
            raise ValueError(f"its tokens hold more than the limit of {_MAX_TOTAL_BYTES:,} bytes")
        vocab[left + right], tokens[new_id] = new_id, left + right
        merges.append((left, right))
        new_id += 1
    return vocab, merges
