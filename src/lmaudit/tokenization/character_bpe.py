"""BPE over characters, with byte fallback.

tokenizers 1.x accepts a byte-level Unigram model in no form, and skips the decoder of a byte-level BPE. So
the kinds that need either have pieces of whole characters. Ids 0 to 255 are the bytes, the selected
multi-byte characters follow, and any other character is encoded as its bytes and takes part in no merge.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from lmaudit.jit import Array
from lmaudit.tokenization.bpe.counting import Pretokens
from lmaudit.tokenization.bpe.trainer import SEPARATOR, count_types, learn_merges
from lmaudit.tokenization.byte_level import build_split_step, serialize_tokenizer
from lmaudit.tokenization.tokenizer import JsonTokenizer

BYTE_PIECES = (*map(chr, range(128)), *(f"<0x{byte:02X}>" for byte in range(128, 256)))


@dataclass(frozen=True)
class CharacterBpe:
    pieces: list[str]
    """The base types, then one for each row of `pairs`."""
    pairs: Array
    applied_counts: Array
    counts: Array
    """The count of each type after all merges; 0 for the fallback bytes."""

    @property
    def base_size(self) -> int:
        return len(self.pieces) - len(self.pairs)

    def build_model(self) -> dict[str, Any]:
        vocab = {piece: index for index, piece in enumerate(self.pieces)}
        merges = [(self.pieces[left], self.pieces[right]) for left, right in self.pairs.tolist()]
        return {"type": "BPE", "byte_fallback": True, "vocab": vocab, "merges": merges}


def build_fallback_tokenizer(
    model: dict[str, Any], regex: str | None, normalizer: Any = None, decoder_steps: Sequence[Any] = ()
) -> JsonTokenizer:
    decoder = {"type": "Sequence", "decoders": [{"type": "ByteFallback"}, {"type": "Fuse"}, *decoder_steps]}
    content = serialize_tokenizer(model, build_split_step(regex) if regex else None, decoder, normalizer)
    return JsonTokenizer(content.encode(), vocab_size=len(model["vocab"]))


def select_characters(pretokens: Pretokens, type_count: int) -> str:
    """Return the multi-byte characters that get one of `type_count` types beyond the bytes.

    Characters and merges compete for the types. In a trial fit with every character, one is added before the
    first merge that uses it, or that saves no more tokens than the character does.
    """
    code_points, counts = _decode_pretokens(pretokens).to_symbols()
    characters = np.unique(code_points[code_points >= 128])
    if not len(characters):
        return ""
    trial = fit_character_bpe(pretokens, "".join(map(chr, characters.tolist())), type_count)
    utf8_lengths = np.searchsorted([0x80, 0x800, 0x10000], characters, "right") + 1
    savings = count_types(code_points, counts, int(characters[-1]) + 1)[characters] * (utf8_lengths - 1)
    first_use = np.full(len(trial.pieces), len(trial.pairs))
    np.minimum.at(first_use, trial.pairs.ravel(), np.arange(trial.pairs.size) // 2)
    preceding_merges = np.minimum(
        first_use[256 : trial.base_size],
        np.searchsorted(-np.minimum.accumulate(trial.applied_counts), -savings),
    )
    order = np.lexsort((-savings, preceding_merges))
    selected = order[preceding_merges[order] + np.arange(len(order)) < type_count]
    return "".join(map(chr, np.sort(characters[selected]).tolist()))


def fit_character_bpe(pretokens: Pretokens, characters: str, merge_limit: int) -> CharacterBpe:
    """Return up to `merge_limit` merges of ASCII and `characters`."""
    pieces = [*BYTE_PIECES, *characters]
    code_points, counts = _decode_pretokens(pretokens).to_symbols()
    # SEPARATOR indexes the last entry, which is beyond Unicode.
    ids = np.full(0x110001, SEPARATOR, np.int32)
    ids[:128] = np.arange(128)
    ids[list(map(ord, characters))] = np.arange(256, len(pieces))
    tokens, type_bytes = ids[code_points], [1] * 256 + [len(character.encode()) for character in characters]
    pairs, applied_counts = learn_merges(tokens, counts, type_bytes, merge_limit)
    type_counts = np.concatenate((count_types(tokens, counts, len(pieces)), applied_counts))
    np.subtract.at(type_counts, pairs.ravel(), np.repeat(applied_counts, 2))
    for left, right in pairs.tolist():
        pieces.append(pieces[left] + pieces[right])
    return CharacterBpe(pieces, pairs, applied_counts, type_counts)


def _decode_pretokens(pretokens: Pretokens) -> Pretokens:
    """Return `pretokens` with code points in place of UTF-8 bytes."""
    code_points = np.frombuffer(pretokens.text.tobytes().decode().encode("utf-32-le"), "<i4")
    continuation_offsets = np.flatnonzero(pretokens.text & 0xC0 == 0x80)
    offsets = pretokens.offsets - np.searchsorted(continuation_offsets, pretokens.offsets)
    return Pretokens(code_points, offsets, pretokens.counts)
