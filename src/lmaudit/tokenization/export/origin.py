"""What is known of a tokenizer besides its file: transformers' settings, and the recipe of a fit."""

import json
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any

from lmaudit.errors import UserError
from lmaudit.store import Store
from lmaudit.tokenization.build import METADATA_FILE, BuiltTokenizer
from lmaudit.tokenization.byte_level import bytes_to_unicode
from lmaudit.tokenization.hf_backend import CompiledTokenizer
from lmaudit.tokenization.kinds.extend import BASE_SIZE_FIELD
from lmaudit.tokenization.sources import find_config_files
from lmaudit.tokenization.tokenizer import JsonTokenizer, Tokenizer
from lmaudit.tokenization.vocabulary import is_byte_level, list_merges

EXPORT_RECORD = "lmaudit_export.json"
GENERATION_CONFIG = "generation_config.json"
_TOKEN_NAMES = [f"{name}_token" for name in ("bos", "eos", "pad", "unk", "sep", "cls", "mask")]


@dataclass(frozen=True)
class Origin:
    config: dict[str, Any]
    """The source's `tokenizer_config.json`, with each token as a string and the text of `chat_template`."""
    generation_config: dict[str, Any]
    recipe: dict[str, Any]
    """The settings and hashes that determined the fit; empty if no record of one was found."""
    base_vocab_size: int | None
    """For an extended tokenizer, the first new id."""
    notes: list[str]

    def list_ids(self, role: str) -> list[int]:
        """Return the ids that the generation config gives `role`, such as `eos_token`."""
        ids = self.generation_config.get(f"{role}_id")
        return ids if isinstance(ids, list) else [] if ids is None else [ids]


def find_origin(built: BuiltTokenizer, store: Store) -> Origin:
    """Look beside the tokenizer's file. A copy of a file that `store` fitted is found by its content."""
    tokenizer = built.tokenizer
    directory = tokenizer.source_directory or tokenizer.path.parent
    paths = find_config_files(str(built.spec.source) if built.spec.kind == "pretrained" else tokenizer.path)
    metadata: dict[str, Any] = {"recipe": {}, "details": {}}
    if fit_path := _find_fit(tokenizer, directory, store):
        metadata = _read_object(fit_path.with_name(METADATA_FILE))
        paths = find_config_files(fit_path) + paths
    recipe, details = metadata["recipe"], metadata["details"]
    if "factors" in recipe:  # Its keys are the names of domains, which can be private.
        recipe["factors"] = sorted(recipe["factors"].values())
    base_vocab_size = details.get("base_vocab_size") or _read_base_vocab_size(tokenizer, directory)
    notes = [details["warning"]] if "warning" in details else []
    if base_vocab_size and not fit_path and not paths:
        notes.append(
            "This extension is a copy without the files that `fit` saved beside it, so its base's chat "
            "template, token roles and stop ids are unknown. Export the saved file to keep them."
        )
    return Origin(*_read_configs(paths), recipe, base_vocab_size, notes)


def _find_fit(tokenizer: Tokenizer, directory: Path, store: Store) -> Path | None:
    """Return the file that a fit saved with the content of `tokenizer`, in `directory` or in `store`."""
    stored_paths = sorted(store.root.glob(f"tokenizers/[!.]*/{METADATA_FILE}"))
    for metadata_path in (directory / METADATA_FILE, *stored_paths):
        path = metadata_path.with_name(tokenizer.file_name)
        if (
            metadata_path.is_file()
            and path.is_file()
            and path.stat().st_size == len(tokenizer.content)
            and path.read_bytes() == tokenizer.content
            and "kind" in _read_object(metadata_path).get("recipe", ())
        ):
            return path
    return None


def read_export_record(directory: Path) -> dict[str, Any]:
    path = directory / EXPORT_RECORD
    return _read_object(path) if path.is_file() else {}


def _read_base_vocab_size(tokenizer: Tokenizer, directory: Path) -> int | None:
    """A fit has it in its file. An export, whose file has only standard fields, has it in its record."""
    if not isinstance(tokenizer, JsonTokenizer):
        return None
    record = read_export_record(directory)
    fields = record if record.get("sha256") == tokenizer.sha256 else json.loads(tokenizer.content)["model"]
    return size if type(size := fields.get(BASE_SIZE_FIELD)) is int else None


def _read_configs(paths: list[Path]) -> tuple[dict[str, Any], dict[str, Any]]:
    """Return the tokenizer's config and the generation config. The last file of each name counts."""
    named_paths = {path.name: path for path in paths}
    documents = {
        name: {key: _parse_setting(path, key, value) for key, value in _read_object(path).items()}
        for name in (
            "special_tokens_map.json",
            "tokenizer_config.json",
            "chat_template.json",
            GENERATION_CONFIG,
        )
        if (path := named_paths.get(name))
    }
    generation_config = documents.pop(GENERATION_CONFIG, {})
    config = {key: value for document in documents.values() for key, value in document.items()}
    if path := named_paths.get("chat_template.jinja"):
        config["chat_template"] = path.read_text("utf-8", "replace")
    return config, generation_config


def _parse_setting(path: Path, name: str, value: Any) -> Any:
    """Return `value` in the one form that the export reads. Raise UserError if its type is invalid."""
    if value is None:
        return None
    if name in _TOKEN_NAMES:
        value = value.get("content", value) if isinstance(value, dict) else value
        is_valid, expected = isinstance(value, str), "a string"
    elif name in ("bos_token_id", "eos_token_id", "pad_token_id"):
        is_valid = all(type(index) is int for index in (value if isinstance(value, list) else [value]))
        expected = "an id or a list of ids"
    elif name in ("add_bos_token", "add_eos_token"):
        is_valid, expected = isinstance(value, bool), "true or false"
    elif name in ("padding_side", "truncation_side"):
        is_valid, expected = value in ("left", "right"), "left or right"
    elif name == "chat_template" and not isinstance(value, str):
        if isinstance(value, dict):
            value = [{"name": key, "template": template} for key, template in value.items()]
        is_valid = isinstance(value, list) and all(
            isinstance(row, dict) and type(row.get("name")) is type(row.get("template")) is str
            for row in value
        )
        expected = "a template, or templates by name"
    else:
        return value
    if not is_valid:
        raise UserError(f"{name} in {path} must be {expected}. Correct or remove that setting.")
    return value


def _read_object(path: Path) -> dict[str, Any]:
    try:
        document = json.loads(path.read_bytes())
    except ValueError as error:
        raise UserError(f"{path} is not valid JSON ({error}). Repair or remove it.") from None
    if not isinstance(document, dict):
        raise UserError(f"{path} is not a JSON object. Repair or remove it.")
    return document


def list_base_pieces(description: Mapping[str, Any], base_vocab_size: int) -> dict[int, list[int]]:
    """Return, for each id from `base_vocab_size` on, the earlier ids for the same text.

    These are the ids that its merges join. A character that the base lacks has no merge: its pieces are its
    bytes, or else the unknown token. Those of an added token are the pieces of its name.
    """
    model = description["model"]
    vocab = model["vocab"]
    merges = {left + right: (left, right) for left, right in reversed(list_merges(model))}

    @cache
    def expand_token(token: str) -> list[int]:
        if vocab[token] < base_vocab_size:
            return [vocab[token]]
        if token in merges:
            return [piece for part in merges[token] for piece in expand_token(part)]
        names = [f"<0x{byte:02X}>" for byte in token.encode()] if model.get("byte_fallback") else []
        return [vocab[name] for name in names or [model.get("unk_token", "")] if name in vocab]

    # In id order, so that the parts of a merge are cached before it.
    tokens = {index: token for token, index in sorted(vocab.items(), key=lambda item: item[1])}
    pieces = {index: expand_token(token) for index, token in tokens.items() if index >= base_vocab_size}
    added = {row["id"]: row["content"] for row in description["added_tokens"] if row["id"] >= base_vocab_size}
    names = [
        bytes_to_unicode(name.encode()) if is_byte_level(description) else name for name in added.values()
    ]
    plain_model = model | {"ignore_merges": False}
    backend = CompiledTokenizer(json.dumps({"version": "1.0", "added_tokens": [], "model": plain_model}))
    for index, ids in zip(added, backend.encode(names), strict=True):
        pieces[index] = [piece for part in ids.tolist() for piece in expand_token(tokens[part])]
    return pieces
