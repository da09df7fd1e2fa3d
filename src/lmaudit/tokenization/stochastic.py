"""Stochastic segmentation for training: BPE-dropout, unigram sampling, or a class's own `sample_ids`.

One draw is a deterministic tokenizer, since each document's random stream is seeded by the draw and the
document's text. So it is verified, cached and shared between ranks like any other.
"""

import json
from collections.abc import Callable, Sequence
from functools import cached_property
from typing import Any

import numpy as np
import xxhash

from lmaudit.errors import UserError
from lmaudit.specs import TokenizerSpec
from lmaudit.tokenization.byte_level import BYTE_ALPHABET, iter_steps, unicode_to_bytes
from lmaudit.tokenization.custom.adapter import CustomTokenizer
from lmaudit.tokenization.hf_backend import Ids
from lmaudit.tokenization.isolation import compile_tokenizer
from lmaudit.tokenization.tokenizer import Tokenizer
lazy from lmaudit.tokenization.sampling_kernels import build_lookup_table, sample_bpe, sample_unigram

_VERSION = 1
_BOUNDARY_TOKENS = [*BYTE_ALPHABET, *(f"{character}</w>" for character in BYTE_ALPHABET)]
"""A model with these tokens gives bytes, plus 256 for the last byte of a pretoken."""
_TO_BYTES = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": False, "use_regex": False}

type Sampler = Callable[[str, int], Ids]
"""Returns the ids of a text under a seed."""


def is_stochastic(tokenizer: Tokenizer, spec: TokenizerSpec) -> bool:
    return bool(spec.sampling) or (
        isinstance(tokenizer, CustomTokenizer) and tokenizer.description.is_stochastic
    )


class SegmentationDraw(Tokenizer):
    """The segmentation of every text in the draw `index` of a run with `seed`."""

    file_name = "draw"
    _library_objects = ("_sampler",)

    def __init__(self, base: Tokenizer, spec: TokenizerSpec, seed: int, index: int) -> None:
        super().__init__(json.dumps([base.sha256, spec.sampling, seed, index, _VERSION]).encode())
        self.base, self.spec, self.entry = base, spec, f"{base.entry} (with stochastic segmentation)"
        self.has_exact_token_bytes = base.has_exact_token_bytes
        self._seed = xxhash.xxh3_64_intdigest(json.dumps([seed, index]).encode())

    @cached_property
    def _sampler(self) -> Sampler:
        if isinstance(self.base, CustomTokenizer):
            return self.base.sample_ids
        return _build_sampler(json.loads(self.base.as_tokenizer_json()), self.spec)

    def encode(self, texts: Sequence[str]) -> list[Ids]:
        return [self._sampler(text, xxhash.xxh3_64_intdigest(text.encode(), self._seed)) for text in texts]

    @property
    def token_bytes(self) -> Sequence[bytes]:
        return self.base.token_bytes

    @property
    def unknown_id(self) -> int | None:
        return self.base.unknown_id

    @property
    def concatenates(self) -> bool:
        return self.base.concatenates

    def decode(self, ids: Ids | Sequence[int]) -> bytes:
        return self.base.decode(ids)

    def as_tokenizer_json(self) -> str:
        return self.base.as_tokenizer_json()


def _build_sampler(description: dict[str, Any], spec: TokenizerSpec) -> Sampler:
    """Return a sampler that keeps the normalizer, the pretokenizer and the added tokens of `description`."""
    model, steps = description["model"], list(iter_steps(description.get("pre_tokenizer")))
    is_byte_level = any(step["type"] == "ByteLevel" for step in steps)
    if spec.dropout and not ("merges" in model and is_byte_level):
        raise UserError(
            f"tokenizer.dropout needs a byte-level BPE, and {spec.name} is not one. For a unigram model, set "
            "tokenizer.sampling_alpha."
        )
    if spec.sampling_alpha and not isinstance(model["vocab"], list):
        raise UserError(
            f"tokenizer.sampling_alpha needs a unigram model, and {spec.name} is not one. For a BPE, set "
            "tokenizer.dropout."
        )
    added = [
        token
        for token in description.get("added_tokens") or ()
        if not token.get("special") and token["content"] not in _BOUNDARY_TOKENS
    ]
    vocab = {token: index for index, token in enumerate(_BOUNDARY_TOKENS)}
    splitting = description | {
        "model": {"type": "BPE", "vocab": vocab, "merges": [], "end_of_word_suffix": "</w>"},
        "pre_tokenizer": {"type": "Sequence", "pretokenizers": steps + [_TO_BYTES] * (not is_byte_level)},
        "added_tokens": [token | {"id": index} for index, token in enumerate(added, len(vocab))],
        "post_processor": None,
    }
    splitter = compile_tokenizer(json.dumps(splitting), splitting)
    added_ids = np.array([token["id"] for token in added], np.int64)
    kernel, tables = (
        (sample_bpe, _build_merge_tables(model, spec.dropout))
        if spec.dropout
        else (sample_unigram, _build_piece_tables(model, spec.sampling_alpha or 0, is_byte_level))
    )

    def sample_ids(text: str, seed: int) -> Ids:
        symbols = splitter.encode([text])[0].astype(np.int64)
        return kernel(symbols, added_ids, seed % 2**32, *tables)

    return sample_ids


def _build_merge_tables(model: dict[str, Any], dropout: float) -> tuple[Any, ...]:
    vocab = model["vocab"]
    merges = [row.split(" ") if isinstance(row, str) else row for row in model["merges"]]
    ranks = {vocab[left] << 32 | vocab[right]: rank for rank, (left, right) in enumerate(merges)}
    results = np.array([vocab[left + right] for left, right in merges], np.int64)
    byte_ids = np.array([vocab.get(character, 0) for character in BYTE_ALPHABET], np.int64)
    return byte_ids, build_lookup_table(ranks), results, dropout


def _build_piece_tables(model: dict[str, Any], alpha: float, is_byte_level: bool) -> tuple[Any, ...]:
    """Return the ids of the fallback bytes, a trie of the pieces, each node's piece, and the log weights."""
    fallback_bytes = {f"<0x{byte:02X}>": byte for byte in range(256)} if model.get("byte_fallback") else {}
    byte_ids, edges, node_pieces = np.zeros(256, np.int64), dict[int, int](), [-1]
    for index, (piece, _) in enumerate(model["vocab"]):
        if piece in fallback_bytes:
            byte_ids[fallback_bytes[piece]] = index
        elif index != model.get("unk_id"):
            node = 0
            for byte in unicode_to_bytes(piece) if is_byte_level else piece.encode():
                node = edges.setdefault(node << 8 | byte, len(node_pieces))
                node_pieces += [-1] * (node == len(node_pieces))
            node_pieces[node] = index
    log_weights = alpha * np.array([score for _, score in model["vocab"]], np.float64)
    # Byte fallback is only for a character that no piece covers.
    fallback_log_weight = float(log_weights.min()) - 50
    return byte_ids, build_lookup_table(edges), np.array(node_pieces), log_weights, fallback_log_weight
