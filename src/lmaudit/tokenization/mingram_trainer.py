"""The MinGram trainer: hard EM over the pieces of a larger BPE, with fewest-token segmentation.

The model is a Unigram whose scores are a large negative constant plus the log probability. The tokenizers
library runs the E step, so fitting and encoding cannot disagree.
"""

import re
from collections import defaultdict
from itertools import batched, count, pairwise
from typing import Any

import numpy as np

from lmaudit.errors import UserError
from lmaudit.jit import Array
from lmaudit.progress import open_progress_bar
from lmaudit.tokenization.bpe.counting import Pretokens
from lmaudit.tokenization.character_bpe import build_fallback_tokenizer, fit_character_bpe, select_characters
from lmaudit.tokenization.threads import map_batches

EM_ITERATIONS = 2
"""Before the pruning step, and again after it."""
TOKEN_COST, UNITS_PER_NAT = 2**23, 64
"""Scores are integers, so sums are exact and every release of the library breaks ties alike."""
_UNKNOWN = "<unk>"
"""The library requires this last type, and never emits it."""
_RESERVED_SCORE = -7.0 * TOKEN_COST
"""Text that spells a reserved piece, such as `<0x80>`, costs less as its six characters."""
_RESERVED_NAME = re.compile(f"<0x..>|{_UNKNOWN}")
_JOINED_PRETOKENS, _BATCH_CHARACTERS = 256, 500_000


def fit_mingram_model(pretokens: Pretokens, vocab_size: int, overshoot: float) -> dict[str, Any]:
    """Return the `model` of a `tokenizer.json`, from a BPE with `overshoot` times as many learned types."""
    if vocab_size < 257:
        raise UserError("MinGram reserves 257 types. Set tokenizer.vocab_size to at least 257.")
    characters = select_characters(pretokens, vocab_size - 257)
    learned_count = vocab_size - 257 - len(characters)
    seed = fit_character_bpe(pretokens, characters, int(overshoot * learned_count))
    pieces, counts = np.array(seed.pieces, object), seed.counts
    is_kept = np.array([not _RESERVED_NAME.fullmatch(piece) for piece in seed.pieces])
    is_kept[: seed.base_size] = True
    texts, repeats = _join_pretokens(pretokens, characters)
    with open_progress_bar("Pruning", 2 * EM_ITERATIONS, " iterations") as bar:
        for iteration in range(1, 2 * EM_ITERATIONS + 1):
            pieces, counts = pieces[is_kept], counts[is_kept]
            counts = _count_pieces(_build_model(pieces, counts), texts, repeats)
            # Unused pieces are dropped, but only down to `vocab_size`. Ties favour the earlier merge.
            is_kept = (counts > 0) & (iteration < EM_ITERATIONS)
            is_kept[: seed.base_size] = True
            ranking = np.argsort(-counts[seed.base_size :], kind="stable")
            is_kept[seed.base_size + ranking[:learned_count]] = True
            bar.update(1)
    return _build_model(pieces, counts)


def _build_model(pieces: Array, counts: Array) -> dict[str, Any]:
    floored = np.maximum(counts, 1)
    scores = np.round(UNITS_PER_NAT * np.log(floored / floored.sum())) - TOKEN_COST
    scores[128:256] = _RESERVED_SCORE
    vocab = [*zip(pieces.tolist(), scores.tolist(), strict=True), (_UNKNOWN, _RESERVED_SCORE)]
    return {"type": "Unigram", "unk_id": len(pieces), "byte_fallback": True, "vocab": vocab}


def _join_pretokens(pretokens: Pretokens, characters: str) -> tuple[list[str], Array]:
    """Return texts of equally frequent pretokens, and their counts. No piece has the separator."""
    separator = next(chr(point) for point in count(0x80) if chr(point) not in characters)
    text, by_count = pretokens.text.tobytes(), defaultdict(list)
    spans = pairwise(pretokens.offsets.tolist())
    for (start, end), repeats in zip(spans, pretokens.counts.tolist(), strict=True):
        by_count[repeats].append(text[start:end].decode())
    rows = [
        (separator.join(batch), repeats)
        for repeats, group in by_count.items()
        for batch in batched(group, _JOINED_PRETOKENS, strict=False)
    ]
    return [joined for joined, _ in rows], np.array([repeats for _, repeats in rows])


def _count_pieces(model: dict[str, Any], texts: list[str], repeats: Array) -> Array:
    """Return the count of each piece in the encodings of `texts`; 0 for the fallback bytes."""
    backend, piece_count = build_fallback_tokenizer(model, None).compiled, model["unk_id"]

    def count_batch(rows: slice) -> Array:
        ids = backend.encode(texts[rows])
        return np.bincount(np.concatenate(ids), np.repeat(repeats[rows], list(map(len, ids))), piece_count)

    sizes = np.array(list(map(len, texts)), np.int64)
    counts = sum(map_batches(count_batch, sizes, _BATCH_CHARACTERS), np.zeros(piece_count))
    counts[128:256] = 0
    return counts
