"""The files in which transformers stores added tokens and settings beside a vocabulary."""

import json
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, cast

lazy from sentencepiece import sentencepiece_model_pb2

from lmaudit.tokenization.formats.bpe import build_added_token

SIDECAR_NAMES = ("added_tokens.json", "tokenizer_config.json", "special_tokens_map.json")
_UNSUPPORTED_SETTINGS = ("do_lower_case", "sp_model_kwargs")


@dataclass(frozen=True)
class Sidecars:
    added_tokens: list[dict[str, Any]]
    add_prefix_space: bool | None
    file_names: str

    @classmethod
    def from_files(cls, paths: Sequence[Path]) -> Sidecars:
        documents = {path.name: _read_object(path) for path in paths}
        token_ids, config, special_map = (documents.get(name, {}) for name in SIDECAR_NAMES)
        if unsupported := next(filter(config.get, _UNSUPPORTED_SETTINGS), None):
            raise ValueError(f"tokenizer_config.json sets {unsupported}; save it as a tokenizer.json")
        special = [
            token.get("content") if isinstance(token, dict) else token
            for name, value in (config | special_map).items()
            if name.endswith(("_token", "_special_tokens"))
            for token in (value if isinstance(value, list) else [value])
        ]
        tokens = {
            content: build_added_token(content, index, special=content in special)
            for content, index in token_ids.items()
        }
        for index, token in (config.get("added_tokens_decoder") or {}).items():
            flags = token | {"special": token.get("special") or token["content"] in special}
            tokens[token["content"]] = build_added_token(token["content"], int(index), **flags)
        added_tokens = sorted(tokens.values(), key=lambda token: token["id"])
        return cls(added_tokens, config.get("add_prefix_space"), " or ".join(documents))

    def apply_to_sentencepiece(self, content: bytes) -> bytes:
        """Return the model `content` with special tokens appended; unchanged if no setting affects it."""
        if not self.added_tokens and self.add_prefix_space is None:
            return content
        model = cast(Any, sentencepiece_model_pb2).ModelProto.FromString(content)
        original = model.SerializeToString()
        for token in self.added_tokens:
            index, text, piece_count = token["id"], token["content"], len(model.pieces)
            is_piece = 0 <= index < piece_count and model.pieces[index].piece == text
            if is_piece and (token["special"] or model.pieces[index].type != model.SentencePiece.NORMAL):
                continue
            if not token["special"] or index != piece_count:
                raise ValueError(
                    f"{self.file_names} adds the token {text!r} with id {index}, which SentencePiece cannot "
                    "apply; save it as a tokenizer.json, or copy the model to a directory without that file"
                )
            model.pieces.add(piece=text, type=model.SentencePiece.CONTROL)
        if self.add_prefix_space not in (None, model.normalizer_spec.add_dummy_prefix):
            model.normalizer_spec.add_dummy_prefix = self.add_prefix_space
        modified = bytes(model.SerializeToString())
        return content if modified == original else modified


def _read_object(path: Path) -> dict[str, Any]:
    try:
        document = json.loads(path.read_bytes())
    except ValueError as error:
        raise ValueError(f"{path.name} is not valid JSON ({error})") from None
    if not isinstance(document, dict):
        raise ValueError(f"{path.name} is not a JSON object")
    return document
