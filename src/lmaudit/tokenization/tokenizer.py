"""The `Tokenizer` interface, and its implementation for a `tokenizer.json`."""

import hashlib
import json
import re
from abc import ABC, abstractmethod
from collections.abc import Sequence
from functools import cached_property
from pathlib import Path
from typing import Any, ClassVar, Literal, Self

import numpy as np

from lmaudit.errors import UserError
from lmaudit.store import write_atomically
from lmaudit.tokenization.byte_level import iter_steps, unicode_to_bytes
from lmaudit.tokenization.hf_backend import Backend, Ids, LibraryError
from lmaudit.tokenization.isolation import compile_tokenizer
from lmaudit.tokenization.markers import MarkedTypes, has_markers

MAX_FILE_BYTES = 250_000_000
_NFC_NOTE = "Its NFC normalizer is left out, so that it codes the same bytes as every other tokenizer."
_PREFIX_NOTE = "It prepends a space to each document: all tokens are counted, but that space is not a byte."


class Tokenizer(ABC):
    """The content of one self-contained file. Libraries are imported when it is first used."""

    file_name: ClassVar[str]
    _library_objects: ClassVar[tuple[str, ...]]
    has_exact_token_bytes = True
    """False if the lengths of `token_bytes` only approximate the text that each token covers."""

    def __init__(
        self,
        content: bytes,
        path: Path | None = None,
        *,
        vocab_size: int | None = None,
        format: str | None = None,
        caveat: str | None = None,
    ) -> None:
        self.content = content
        self.sha256 = hashlib.sha256(content).hexdigest()
        self.format = format or self.file_name
        """The format of the source file."""
        self.caveat = caveat
        """The reason why its ids can differ from those of the original tokenizer, or None."""
        self.entry = str(path or "in memory")
        """The item of `tokenizers=[...]` that selects it."""
        self.source_directory = path.parent if path else None
        """The directory of the user's file, where its provenance may be."""
        self._path, self._vocab_size = path, vocab_size

    @property
    def path(self) -> Path:
        """The file that it was read from."""
        if self._path is None:
            raise ValueError("This tokenizer exists only in memory. Call save().")
        return self._path

    @property
    def vocab_size(self) -> int:
        """The largest id plus one, added tokens included."""
        return self._vocab_size or len(self.token_bytes)

    @property
    def fidelity(self) -> Literal["exact", "core_only"]:
        return "core_only" if self.caveat else "exact"

    @property
    @abstractmethod
    def token_bytes(self) -> Sequence[bytes]:
        """The bytes of each id when it is not first in a text; empty for an unused id."""

    @property
    @abstractmethod
    def unknown_id(self) -> int | None: ...

    @property
    def concatenates(self) -> bool:
        """True if `decode` is the concatenation of `token_bytes`."""
        return False

    @cached_property
    def marked_types(self) -> MarkedTypes | None:
        """Set with boundary markers, where the bytes that a token covers depend on the previous token."""
        return None

    @abstractmethod
    def encode(self, texts: Sequence[str]) -> list[Ids]:
        """Return the library's ids for each of `texts`. Special tokens are encoded as ordinary text."""

    def encode_documents(self, texts: Sequence[str]) -> list[Ids]:
        """Return the ids on which each text is trained and scored: those of `encode`, but with no NFC."""
        return self.encode(texts)

    @abstractmethod
    def decode(self, ids: Ids | Sequence[int]) -> bytes: ...

    @property
    def adds_prefix_space(self) -> bool:
        """True if `encode` prepends a space that the file's decoder keeps. `decode` then removes it."""
        return False

    @cached_property
    def scoring_note(self) -> str | None:
        """How scoring departs from the file's pipeline so that every document round-trips, if it does."""
        return None

    @abstractmethod
    def as_tokenizer_json(self) -> str:
        """Return a format 1.0 `tokenizer.json` equivalent to `encode_documents`, or raise UserError."""

    def save(self, folder: Path) -> Path:
        """Write the tokenizer's file into the directory `folder`, and return the file's path."""
        with write_atomically(folder / self.file_name) as temporary_path:
            temporary_path.write_bytes(self.content)
        return folder / self.file_name

    def with_path(self, path: Path) -> Self:
        """Set `path` and `entry` to the saved file's final location, and return self."""
        self._path, self.entry = path, str(path)
        return self

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name not in self._library_objects}


class JsonTokenizer(Tokenizer):
    file_name = "tokenizer.json"
    _library_objects = ("compiled", "_compiled_without_nfc", "_description")

    @cached_property
    def compiled(self) -> Backend:
        return compile_tokenizer(self.content.decode(), self._description)

    @cached_property
    def _compiled_without_nfc(self) -> Backend:
        return compile_tokenizer(json.dumps(_remove_nfc(json.loads(self.content))), self._description)

    @cached_property
    def _description(self) -> dict[str, Any]:
        """The parsed file without the model's `vocab` and `merges`."""
        description: dict[str, Any] = json.loads(self.content)
        description["model"] |= {"vocab": None, "merges": None}
        return description

    def _get_steps(self, *parts: str) -> dict[str, dict[str, Any]]:
        return {step["type"]: step for part in parts for step in iter_steps(self._description.get(part))}

    @cached_property
    def _is_byte_level(self) -> bool:
        steps = self._get_steps("normalizer", "pre_tokenizer", "decoder")
        return "ByteLevel" in steps or bool(self._description["model"].get("byte_level"))

    @cached_property
    def marked_types(self) -> MarkedTypes | None:
        is_marked = has_markers(self._description.get("decoder"))
        return MarkedTypes.from_pieces(self._list_pieces()) if is_marked else None

    @cached_property
    def token_bytes(self) -> Sequence[bytes]:
        return self.marked_types.token_bytes if self.marked_types else self._list_pieces()

    def _list_pieces(self) -> list[bytes]:
        vocabulary = self.compiled.get_vocabulary()
        added = {token["content"] for token in self._description.get("added_tokens") or ()}
        table = [b""] * (max(vocabulary.values()) + 1)
        for token, index in vocabulary.items():
            if self._is_byte_level:
                # An added token such as "é" is matched as text, but one byte alone is still that byte.
                table[index] = (
                    token.encode() if token in added and len(token) > 1 else unicode_to_bytes(token)
                )
            else:
                table[index] = self._convert_piece(token)
        return table

    def _convert_piece(self, token: str) -> bytes:
        model = self._description["model"]
        if model.get("byte_fallback") and re.fullmatch(r"<0x[0-9A-F]{2}>", token):
            return bytes.fromhex(token[3:5])
        if prefix := model.get("continuing_subword_prefix"):
            token = token.removeprefix(prefix) if token.startswith(prefix) else f" {token}"
        for marker in self._space_markers:
            token = token.replace(marker, " ")
        return token.encode()

    @cached_property
    def _space_markers(self) -> list[str]:
        """The strings that represent a space inside a token."""
        steps = self._get_steps("pre_tokenizer", "piece_normalizer", "decoder")
        markers = [self._description["model"].get("end_of_word_suffix")]
        markers.append(steps.get("Metaspace", {}).get("replacement"))
        if steps.get("Replace", {}).get("content") == " ":
            markers.append(steps["Replace"]["pattern"].get("String"))
        return [marker for marker in markers if marker]

    @cached_property
    def unknown_id(self) -> int | None:
        model = self._description["model"]
        if model.get("unk_token") is None:
            return model.get("unk_id")  # type: ignore[no-any-return]
        return self.compiled.get_vocabulary().get(model["unk_token"])

    @property
    def concatenates(self) -> bool:
        return self._has_trivial_decoder and not self.adds_prefix_space

    @cached_property
    def adds_prefix_space(self) -> bool:
        try:
            return self._run_decoder(self.encode(["a"])[0]) == b" a"
        except LibraryError:  # A vocabulary with no unknown token can lack this character.
            return False

    @cached_property
    def scoring_note(self) -> str | None:
        notes = [_NFC_NOTE] * ("NFC" in self._get_steps("normalizer")) + [
            _PREFIX_NOTE
        ] * self.adds_prefix_space
        return " ".join(notes) or None

    @cached_property
    def _has_trivial_decoder(self) -> bool:
        # Without a decoder, the library would put a space between any two tokens.
        return self._get_steps("decoder").keys() <= {"ByteLevel", "ByteFallback", "Fuse"}

    def encode(self, texts: Sequence[str]) -> list[Ids]:
        return self.compiled.encode(texts)

    def encode_documents(self, texts: Sequence[str]) -> list[Ids]:
        has_nfc = "NFC" in self._get_steps("normalizer")
        return self._compiled_without_nfc.encode(texts) if has_nfc else self.encode(texts)

    def decode(self, ids: Ids | Sequence[int]) -> bytes:
        text = self._run_decoder(np.asarray(ids, np.int64))
        return text.removeprefix(b" ") if self.adds_prefix_space else text

    def _run_decoder(self, ids: Ids) -> bytes:
        if self._has_trivial_decoder:
            return b"".join(map(self.token_bytes.__getitem__, ids.tolist()))
        return self.compiled.decode(ids).encode()

    def as_tokenizer_json(self) -> str:
        description = json.loads(self.content)
        if description.get("version", "1.0") != "1.0":
            raise UserError(
                f"This tokenizer.json is in format {description['version']}, which transformers cannot load. "
                "Use the file as tokenizers 0.23 or transformers saves it."
            )
        return json.dumps(
            _remove_nfc(description) | {"truncation": None, "padding": None}, ensure_ascii=False
        )


def _remove_nfc(description: dict[str, Any]) -> dict[str, Any]:
    steps = list(iter_steps(description.get("normalizer")))
    remaining = [step for step in steps if step["type"] != "NFC"]
    if remaining == steps:
        return description
    return description | {"normalizer": {"type": "Sequence", "normalizers": remaining} if remaining else None}
