"""Byte-level BPE as a `tokenizer.json` in format 1.0, which every release of the library loads."""

import codecs
import json
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

# The format maps a byte to its Latin-1 character, or, if that is not printable, to one from U+0100 on.
_UNPRINTABLE = (*range(0x21), *range(0x7F, 0xA1), 0xAD)
BYTE_ALPHABET = "".join(
    chr(0x100 + _UNPRINTABLE.index(byte) if byte in _UNPRINTABLE else byte) for byte in range(256)
)
_CHARACTER_TO_BYTE = codecs.charmap_build(BYTE_ALPHABET)


def bytes_to_unicode(token: bytes) -> str:
    return codecs.charmap_decode(token, "strict", BYTE_ALPHABET)[0]


def unicode_to_bytes(token: str) -> bytes:
    """Return the bytes of `token`, or its UTF-8 encoding if it has characters outside `BYTE_ALPHABET`."""
    try:
        return codecs.charmap_encode(token, "strict", _CHARACTER_TO_BYTE)[0]
    except UnicodeEncodeError:
        return token.encode()


def build_split_step(regex: str, behavior: str = "Isolated") -> dict[str, Any]:
    return {"type": "Split", "pattern": {"Regex": regex}, "behavior": behavior, "invert": False}


def build_replace_step(regex: str, content: str) -> dict[str, Any]:
    return {"type": "Replace", "pattern": {"Regex": regex}, "content": content}


def iter_steps(component: Any) -> Iterator[dict[str, Any]]:
    """Yield the steps of a normalizer, pretokenizer or decoder, with nested `Sequence`s flattened."""
    if isinstance(component, dict) and component.get("type") == "Sequence":
        for inner in next((value for value in component.values() if isinstance(value, list)), []):
            yield from iter_steps(inner)
    elif isinstance(component, dict):
        yield component


def serialize_tokenizer(
    model: Mapping[str, Any], pre_tokenizer: Any, decoder: Any, normalizer: Any = None
) -> str:
    """Return the text of a `tokenizer.json` with no added tokens."""
    unused = dict.fromkeys(("truncation", "padding", "normalizer", "post_processor"))
    parts = {"normalizer": normalizer, "pre_tokenizer": pre_tokenizer, "decoder": decoder, "model": model}
    return json.dumps({"version": "1.0", "added_tokens": []} | unused | parts, ensure_ascii=False)


def serialize_bpe(
    vocab: Mapping[str, int], merges: Sequence[Sequence[str]], regex: str | None, **options: Any
) -> str:
    """Return the text of a byte-level `tokenizer.json`. Tokens use `BYTE_ALPHABET`; `options` are BPE's."""
    to_bytes = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": False, "use_regex": False}
    steps = {"type": "Sequence", "pretokenizers": [build_split_step(regex), to_bytes]} if regex else to_bytes
    return serialize_tokenizer({"type": "BPE", **options, "vocab": vocab, "merges": merges}, steps, to_bytes)
