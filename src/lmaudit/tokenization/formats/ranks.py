"""tiktoken's rank files, and Mistral's Tekken files, which hold ranks as JSON."""

import base64
from typing import Any

from lmaudit.tokenization.byte_level import bytes_to_unicode
from lmaudit.tokenization.formats.bpe import BpeDefinition, build_added_token, validate_vocab_size


def read_rank_file(lines: list[str], pattern: str | None) -> BpeDefinition:
    validate_vocab_size(len(lines) - 1)
    vocab: dict[str, int] = {}
    for line_number, line in enumerate(lines, 1):
        if not line.strip():
            continue
        try:
            encoded, rank = line.split()
            if vocab.setdefault(_decode_token(encoded), int(rank)) != int(rank):
                raise ValueError
        except ValueError:
            raise ValueError(f"line {line_number} is not a new token in base 64 and its rank") from None
    return _convert_ranks("tiktoken", vocab, pattern)


def read_tekken(document: dict[str, Any]) -> BpeDefinition:
    """Special tokens take the first ids, and ranks that would exceed `default_vocab_size` are unused."""
    config = document["config"]
    vocab_size, special_count = config["default_vocab_size"], config["default_num_special_tokens"]
    validate_vocab_size(vocab_size)
    rank_count = vocab_size - special_count
    vocab = {
        _decode_token(row["token_bytes"]): special_count + row["rank"]
        for row in document["vocab"]
        if row["rank"] < rank_count
    }
    if len(vocab) != rank_count:
        raise ValueError(f"default_vocab_size={vocab_size} needs {rank_count} ranks, but it has {len(vocab)}")
    definition = _convert_ranks("tekken", vocab, config["pattern"])
    names = {row["rank"]: row["token_str"] for row in document.get("special_tokens") or ()}
    definition.added_tokens = [
        build_added_token(names.get(index, f"<SPECIAL_{index}>"), index, special=True)
        for index in range(special_count)
    ]
    return definition


def _decode_token(encoded: str) -> str:
    return bytes_to_unicode(base64.b64decode(encoded))


def _convert_ranks(format: str, vocab: dict[str, int], pattern: str | None) -> BpeDefinition:
    """tiktoken merges any adjacent tokens whose concatenation has a rank, and looks up whole pretokens."""
    vocab = dict(sorted(vocab.items(), key=lambda item: item[1]))
    lengths = set(map(len, vocab))
    merges = [
        (token[:index], token[index:])
        for token in vocab
        for index in range(1, len(token))
        if index in lengths and token[:index] in vocab and token[index:] in vocab
    ]
    return BpeDefinition(format, vocab, merges, pattern, {"ignore_merges": True})
