"""An existing SentencePiece model, run by its own library, and its conversion to a `tokenizer.json`."""

import base64
import json
import os
import re
from collections.abc import Sequence
from functools import cached_property
from itertools import islice, pairwise
from typing import Any, cast

import numpy as np
lazy import sentencepiece
lazy from sentencepiece import sentencepiece_model_pb2

from lmaudit.errors import UserError
from lmaudit.tokenization.byte_level import build_split_step, serialize_tokenizer
from lmaudit.tokenization.hf_backend import Ids
from lmaudit.tokenization.tokenizer import Tokenizer

SPACE_MARK = "\u2581"
"""SentencePiece's escape for a space."""
_USER_DEFINED_SCORE_PER_BYTE = 0.1
_RESERVED_SCORE = -1e4
"""Unlike SentencePiece, tokenizers matches `<s>` and `<0x41>` in text, unless every other path is better."""


class SentencePieceTokenizer(Tokenizer):
    file_name = "tokenizer.model"
    _library_objects = ("processor", "_proto")

    @cached_property
    def processor(self) -> Any:
        return sentencepiece.SentencePieceProcessor(model_proto=self.content)

    @cached_property
    def token_bytes(self) -> Sequence[bytes]:
        pieces = self.processor.id_to_piece(list(range(len(self.processor))))
        return [
            bytes.fromhex(piece[3:5])
            if self.processor.is_byte(index)
            else piece.replace(SPACE_MARK, " ").encode()
            for index, piece in enumerate(pieces)
        ]

    @property
    def unknown_id(self) -> int | None:
        return int(self.processor.unk_id())

    def encode(self, texts: Sequence[str]) -> list[Ids]:
        return list(self.processor.encode(list(texts), return_type="numpy", num_threads=os.cpu_count()))

    def decode(self, ids: Ids | Sequence[int]) -> bytes:
        return str(self.processor.decode(np.asarray(ids).tolist()) or "").encode()

    @cached_property
    def _proto(self) -> Any:
        return cast(Any, sentencepiece_model_pb2).ModelProto.FromString(self.content)

    @property
    def is_unigram(self) -> bool:
        return bool(self._proto.trainer_spec.model_type == self._proto.trainer_spec.UNIGRAM)

    def as_tokenizer_json(self) -> str:
        """SentencePiece sums unigram scores in float32 and tokenizers in float64, so ties can differ."""
        proto, trainer = self._proto, self._proto.trainer_spec
        if trainer.model_type not in (trainer.BPE, trainer.UNIGRAM) or trainer.treat_whitespace_as_suffix:
            raise UserError(
                f"{self.entry} has no equivalent tokenizer.json: expected a SentencePiece model of the type "
                "bpe or unigram, without treat_whitespace_as_suffix."
            )
        model = _convert_unigram(proto) if self.is_unigram else _convert_bpe(proto)
        pre_tokenizer = _build_reserved_split(proto) if self.is_unigram else _build_user_split(proto)
        if pre_tokenizer and not self.is_unigram:
            model["ignore_merges"] = True
        decoders = [_build_replace_step(SPACE_MARK, " "), {"type": "ByteFallback"}, {"type": "Fuse"}]
        if proto.normalizer_spec.add_dummy_prefix:
            decoders.append({"type": "Strip", "content": " ", "start": 1, "stop": 0})
        decoder = {"type": "Sequence", "decoders": decoders}
        flags = dict.fromkeys(("single_word", "lstrip", "rstrip", "normalized"), False) | {"special": True}
        description = json.loads(serialize_tokenizer(model, pre_tokenizer, decoder)) | {
            "normalizer": {"type": "Sequence", "normalizers": _convert_normalizer(proto.normalizer_spec)},
            "added_tokens": [
                {"id": index, "content": piece.piece} | flags
                for index, piece in enumerate(proto.pieces)
                if piece.type in (piece.CONTROL, piece.UNKNOWN)
            ],
        }
        return json.dumps(description, ensure_ascii=False)


def _convert_bpe(proto: Any) -> dict[str, Any]:
    """SentencePiece merges the adjacent pair whose concatenation has the highest score.

    It breaks ties from the left, which extends the run that it has begun: so longer left parts come first.
    """
    scores = {piece.piece: piece.score for piece in proto.pieces if piece.type == piece.NORMAL}
    merges = [
        (piece[:index], piece[index:])
        for piece in scores
        for index in range(1, len(piece))
        if piece[:index] in scores and piece[index:] in scores
    ]
    return {
        "type": "BPE",
        "unk_token": next(piece.piece for piece in proto.pieces if piece.type == piece.UNKNOWN),
        "fuse_unk": True,
        "byte_fallback": proto.trainer_spec.byte_fallback,
        "vocab": {piece.piece: index for index, piece in enumerate(proto.pieces)},
        "merges": sorted(merges, key=lambda pair: (-scores[pair[0] + pair[1]], -len(pair[0]))),
    }


def _convert_unigram(proto: Any) -> dict[str, Any]:
    def convert_score(piece: Any) -> float:
        if piece.type == piece.USER_DEFINED:
            return _USER_DEFINED_SCORE_PER_BYTE * (len(piece.piece.encode()) - 1)
        return float(piece.score if piece.type == piece.NORMAL else _RESERVED_SCORE)

    return {
        "type": "Unigram",
        "unk_id": next(index for index, piece in enumerate(proto.pieces) if piece.type == piece.UNKNOWN),
        "byte_fallback": proto.trainer_spec.byte_fallback,
        "vocab": [(piece.piece, convert_score(piece)) for piece in proto.pieces],
    }


def _build_user_split(proto: Any) -> dict[str, Any] | None:
    """BPE matches a user-defined piece before any merge, the longest first."""
    pieces = [piece.piece for piece in proto.pieces if piece.type == piece.USER_DEFINED]
    regex = "|".join(map(_escape_regex, sorted(pieces, key=len, reverse=True)))
    return build_split_step(regex) if pieces else None


def _build_reserved_split(proto: Any) -> dict[str, Any] | None:
    """A reserved name with an unknown character has no better path. Split it where no piece can cross."""
    pieces = {piece.piece for piece in proto.pieces if piece.type in (piece.NORMAL, piece.USER_DEFINED)}
    joined_pairs = {pair for piece in pieces for pair in pairwise(piece)}
    boundaries: set[tuple[str, str]] = set()
    for name in {piece.piece for piece in proto.pieces} - pieces:
        if not pieces.issuperset(name):
            # Without byte fallback, adjacent unknown characters are one token.
            pairs = (p for p in pairwise(name) if proto.trainer_spec.byte_fallback or pieces.intersection(p))
            boundaries.update(islice((pair for pair in pairs if pair not in joined_pairs), 1))
    regex = "|".join(f"{_escape_regex(left)}(?={_escape_regex(right)})" for left, right in sorted(boundaries))
    return build_split_step(regex, "MergedWithPrevious") if boundaries else None


def _escape_regex(text: str) -> str:
    return re.sub(r"[\\.^$|?*+()\[\]{}]", r"\\\g<0>", text)


def _convert_normalizer(spec: Any) -> list[dict[str, Any]]:
    steps: list[dict[str, Any]] = []
    if spec.precompiled_charsmap:
        charsmap = base64.b64encode(spec.precompiled_charsmap).decode()
        steps.append({"type": "Precompiled", "precompiled_charsmap": charsmap})
    if spec.remove_extra_whitespaces:
        steps.append(_build_replace_step(r"\A +| +\z|(?<= ) +", "", "Regex"))
    if spec.add_dummy_prefix:
        steps.append({"type": "Prepend", "prepend": SPACE_MARK})
    return [*steps, _build_replace_step(" ", SPACE_MARK)]


def _build_replace_step(pattern: str, content: str, syntax: str = "String") -> dict[str, Any]:
    return {"type": "Replace", "pattern": {syntax: pattern}, "content": content}
