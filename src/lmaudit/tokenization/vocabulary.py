"""What a tokenizer's file says about its types, apart from any text."""

import json
from collections.abc import Mapping
from typing import Any

from lmaudit.tokenization.byte_level import iter_steps
from lmaudit.tokenization.hf_backend import CompiledTokenizer
from lmaudit.tokenization.sentencepiece_backend import SentencePieceTokenizer
from lmaudit.tokenization.tokenizer import JsonTokenizer, Tokenizer

INVALID_UTF8_BYTES = bytes([0xC0, 0xC1, *range(0xF5, 0x100)])
"""No UTF-8 text contains these."""


def list_added_tokens(tokenizer: Tokenizer) -> dict[int, dict[str, Any]]:
    """Return the added tokens by the id that the library gives them, each with `content` and `special`.

    Those of a SentencePiece model are its control pieces and its unknown piece.
    """
    if isinstance(tokenizer, SentencePieceTokenizer):
        processor = tokenizer.processor
        return {
            index: {"content": processor.id_to_piece(index), "special": True}
            for index in range(len(processor))
            if processor.is_control(index) or processor.is_unknown(index)
        }
    if not isinstance(tokenizer, JsonTokenizer):
        return {}
    tokens = json.loads(tokenizer.content).get("added_tokens") or []
    vocabulary = tokenizer.compiled.get_vocabulary() if tokens else {}
    return {vocabulary[token["content"]]: {"special": False} | token for token in tokens}


def is_byte_level(description: Mapping[str, Any]) -> bool:
    """True if the tokens of the parsed `tokenizer.json` are written in the byte alphabet."""
    parts = (description.get(name) for name in ("normalizer", "pre_tokenizer", "decoder"))
    return any(step["type"] == "ByteLevel" for part in parts for step in iter_steps(part))


def list_merges(model: Mapping[str, Any]) -> list[list[str]]:
    """Return the merges of a BPE model as pairs; older files hold each as one string."""
    return [merge.split(" ") if isinstance(merge, str) else merge for merge in model["merges"]]


def find_unmergeable_types(model: Mapping[str, Any]) -> dict[int, list[int]]:
    """Return each type that the merges of `model` do not build from its own characters, with what they build.

    The merges inside a token's span do not depend on its context, so no text merges into such a type.
    The result is empty unless `model` is BPE with no word prefix or suffix.
    """
    if "merges" not in model or model.get("continuing_subword_prefix") or model.get("end_of_word_suffix"):
        return {}
    vocab = model["vocab"]
    plain_model = {"type": "BPE", "vocab": vocab, "merges": list_merges(model)}
    backend = CompiledTokenizer(json.dumps({"version": "1.0", "added_tokens": [], "model": plain_model}))
    # Byte fallback emits pieces such as `<0x41>` without merging.
    tokens = [token for token in vocab if not (model.get("byte_fallback") and token.startswith("<0x"))]
    return {
        vocab[token]: ids.tolist()
        for token, ids in zip(tokens, backend.encode(tokens), strict=True)
        if len(ids) != 1 or ids[0] != vocab[token]
    }
