"""The tokenizer in the metadata of a GGUF file. The tensors are never read."""

from pathlib import Path
from typing import Any, cast

import numpy as np
lazy import gguf
lazy from sentencepiece import sentencepiece_model_pb2

from lmaudit.progress import format_bytes
from lmaudit.tokenization.formats.bpe import BpeDefinition, build_added_token
from lmaudit.tokenization.formats.tokenizer_json import reject_pattern
from lmaudit.tokenization.sentencepiece_backend import SentencePieceTokenizer
from lmaudit.tokenization.tokenizer import MAX_FILE_BYTES, Tokenizer

_PREFIX = "tokenizer.ggml."
# Token types, which GGUF and SentencePiece number alike.
_NORMAL, _CONTROL, _USER_DEFINED, _BYTE = 1, 3, 4, 6
_SPLITS_DIGITS = ("smollm", "starcoder", "refact", "command-r")
_IGNORES_MERGES = ("llama-bpe", "llama3", "llama-v3", "tekken")
_PATTERN_BY_PRE = {
    **dict.fromkeys(("gpt-2", "phi-2", "mpt", "olmo", *_SPLITS_DIGITS), "gpt2"),
    **dict.fromkeys(("llama-bpe", "llama3", "llama-v3", "dbrx", "smaug-bpe"), "llama3"),
    **dict.fromkeys(("qwen2", "deepseek-r1-qwen", "stablelm2"), "qwen"),
    **dict.fromkeys(("gpt-4o", "llama4"), "o200k"),
    "tekken": "tekken",
}


def is_gguf(path: Path) -> bool:
    with path.open("rb") as file:
        return file.read(4) == b"GGUF"


def read_gguf(path: Path, pattern: str | None) -> Tokenizer:
    metadata = _read_metadata(path)
    model = metadata.get("model")
    if model not in ("gpt2", "llama") or "tokens" not in metadata:
        raise ValueError(f"expected tokens and {_PREFIX}model gpt2 or llama in the GGUF file, got {model}")
    tokens = metadata["tokens"]
    types = metadata.get("token_type") or [_NORMAL] * len(tokens)
    if model == "llama":
        reject_pattern(path, pattern)
        return SentencePieceTokenizer(_build_sentencepiece_model(metadata, types), path, format="gguf")
    pre = str(metadata.get("pre"))
    if pre in _PATTERN_BY_PRE and pattern != _PATTERN_BY_PRE[pre]:
        reject_pattern(path, pattern)
    vocab = {token: index for index, token in enumerate(tokens)}
    merges = [merge.split(" ") for merge in metadata.get("merges", ())]
    options = {"ignore_merges": True} if pre in _IGNORES_MERGES else {}
    definition = BpeDefinition("gguf", vocab, merges, _PATTERN_BY_PRE.get(pre, pattern), options)
    definition.added_tokens = [
        build_added_token(token, vocab[token], special=token_type == _CONTROL)
        for token, token_type in zip(tokens, types, strict=True)
        if token_type in (_CONTROL, _USER_DEFINED)
    ]
    if pre in _SPLITS_DIGITS:
        definition.leading_steps = [{"type": "Digits", "individual_digits": True}]
    definition.add_prefix_space = bool(metadata.get("add_space_prefix"))
    return definition.to_tokenizer(path)


def _read_metadata(path: Path) -> dict[str, Any]:
    """Return the values of the keys that start with `_PREFIX`, without that prefix."""

    class MetadataReader(gguf.GGUFReader):
        def _get(self, offset: int, dtype: Any, count: Any = 1, override_order: Any = None) -> Any:
            # The base class reads empty arrays past the end of the file, for any declared length.
            if offset > MAX_FILE_BYTES:
                raise ValueError(f"its GGUF metadata exceeds the limit of {format_bytes(MAX_FILE_BYTES)}")
            self.data = cast(Any, np.asarray(self.data))  # Slicing a `memmap` is several times slower.
            if offset + int(count) * np.dtype(dtype).itemsize > len(self.data):
                raise ValueError("its GGUF metadata is truncated")
            return super()._get(offset, dtype, count, override_order)

        def _build_tensors(self, start_offs: int, fields: Any) -> None:
            """Skip the tensors, whose quantization types the library may not know."""

    fields = MetadataReader(path).fields
    return {
        name.removeprefix(_PREFIX): fields[name].contents() for name in fields if name.startswith(_PREFIX)
    }


def _build_sentencepiece_model(metadata: dict[str, Any], types: list[int]) -> bytes:
    model = cast(Any, sentencepiece_model_pb2).ModelProto()
    model.trainer_spec.model_type = model.trainer_spec.BPE
    model.trainer_spec.byte_fallback = _BYTE in types
    model.normalizer_spec.add_dummy_prefix = metadata.get("add_space_prefix", True)
    model.normalizer_spec.remove_extra_whitespaces = False
    for token, score, token_type in zip(metadata["tokens"], metadata["scores"], types, strict=True):
        model.pieces.add(piece=token, score=score, type=token_type)
    return bytes(model.SerializeToString())
