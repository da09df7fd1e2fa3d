"""A tokenizer written in Python: a class named by `class_path`, or an object that was passed from Python."""

import hashlib
import inspect
import json
import re
from collections.abc import Iterable
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from pydantic import JsonValue, field_validator

from lmaudit.corpus import Partition
from lmaudit.errors import UserError
from lmaudit.specs import TokenizerSpec
from lmaudit.specs.tokenizer import KindSettings
from lmaudit.store import compute_cache_key, hash_file
from lmaudit.tokenization.custom.adapter import CustomTokenizer, copy_instance, read_custom_tokenizer
from lmaudit.tokenization.custom.classes import get_named_class, import_class, register_class, run_user_code
from lmaudit.tokenization.custom.fingerprint import (
    hash_arguments,
    hash_attribute_files,
    hash_code,
    hash_state,
)
from lmaudit.tokenization.custom.state import State, has_own_format, save_state
from lmaudit.tokenization.kinds import Details, FitInput, Kind
from lmaudit.tokenization.tokenizer import Tokenizer

_SEARCHED_DOCUMENTS, _PASSAGE_BYTES = 8, 200
_objects: dict[str, Any] = {}
"""Copies of the objects that were passed from Python, by `object_hash`."""


class CustomSettings(KindSettings):
    class_path: str | None = None
    """`module.Class`."""
    init_args: dict[str, JsonValue] = {}  # noqa: RUF012
    """Keyword arguments of the class."""
    object_hash: str | None = None
    """Set by lmaudit for an object that was passed from Python."""
    is_built: bool = False
    """Set by lmaudit if that object is a result of `fit_tokenizer`, which is not fitted again."""
    stored_file: str | None = None
    """Set by lmaudit when it reruns a study: the `custom.json` to use in place of a fit."""

    @field_validator("init_args", mode="before")
    @classmethod
    def _replace_null(cls, init_args: Any) -> Any:
        return {} if init_args is None else init_args


def get_settings(spec: TokenizerSpec) -> CustomSettings:
    return CustomSettings.parse(spec.model_extra or {})


def require_named_classes(specs: Iterable[TokenizerSpec], allow_classes: Iterable[str] = ()) -> None:
    """Import `allow_classes`, and raise UserError if one of the stored `specs` uses a class not named yet."""
    for class_path in allow_classes:
        import_class(class_path)
    for spec in specs:
        if spec.kind == "custom":
            get_named_class(str(get_settings(spec).class_path))


def _validate_spec(spec: TokenizerSpec) -> None:
    if not re.fullmatch(r"[\w.<>]+[.:][\w.]+", get_settings(spec).class_path or ""):
        raise ValueError(
            "tokenizer=custom needs tokenizer.class_path=module.Class. In a list of tokenizers, write "
            "custom:module.Class."
        )


def register_object(instance: Any) -> TokenizerSpec:
    """Return the spec of a snapshot of `instance`. lmaudit never changes the original."""
    if isinstance(instance, CustomTokenizer):
        class_path, digest = instance.description.class_path, instance.sha256[:20]
        _objects[digest] = instance
        settings = {"is_built": True, "init_args": dict(instance.init_args)}
        return TokenizerSpec.preset("custom", class_path=class_path, object_hash=digest, **settings)
    user_class = instance if isinstance(instance, type) else type(instance)
    class_path = f"{user_class.__module__}.{user_class.__qualname__}"
    register_class(user_class, class_path)
    with run_user_code(f"Hashing the state of {class_path}"):
        snapshot = user_class() if isinstance(instance, type) else copy_instance(instance)
        fields = {"code": hash_code(user_class), "state": _hash_object(snapshot)}
        digest = compute_cache_key(fields | {"files": hash_attribute_files(snapshot)})
    _objects[digest] = snapshot
    return TokenizerSpec.preset("custom", class_path=class_path, object_hash=digest)


def _hash_object(instance: Any) -> str:
    try:
        return hash_state(instance)
    except TypeError as error:
        if has_own_format(type(instance)):
            return hash_state(save_state(instance))
        raise UserError(
            f"The state of this {type(instance).__name__} cannot be hashed ({error}). Give the class "
            "save(directory) and load(directory), or name it by class_path and init_args."
        ) from None


def _load_class(settings: CustomSettings) -> type:
    class_path = str(settings.class_path)
    if settings.object_hash in _objects:
        return get_named_class(class_path)
    return import_class(class_path)


def _is_fitted(spec: TokenizerSpec) -> bool:
    settings = get_settings(spec)
    return not settings.is_built and callable(getattr(_load_class(settings), "fit", None))


def _get_fit_arguments(spec: TokenizerSpec) -> dict[str, int]:
    parameters = inspect.signature(_load_class(get_settings(spec)).fit).parameters  # type: ignore[attr-defined]
    return {"vocab_size": spec.vocab_size} if "vocab_size" in parameters else {}


def _create_instance(inputs: FitInput) -> Any:
    settings = get_settings(inputs.spec)
    if settings.object_hash and settings.object_hash not in _objects:
        raise UserError(
            f"This {settings.class_path} was passed as a Python object, and output_dir does not hold it. "
            "Repeat that call from Python."
        )
    with run_user_code(f"{settings.class_path}(**init_args)"):
        if settings.object_hash:
            instance = copy_instance(_objects[settings.object_hash])
        else:
            instance = _load_class(settings)(**json.loads(json.dumps(settings.init_args)))
    if inputs.spec.is_fitted:
        with run_user_code(f"{settings.class_path}.fit"):
            instance.fit(list(inputs.sample), **_get_fit_arguments(inputs.spec))
    return instance


def _holds_documents(state: State, sample: Partition) -> bool:
    """Such a state is not stored, since a tokenizer's file is shared with its study."""
    documents = sample.select(np.argsort(-sample.document_bytes)[:_SEARCHED_DOCUMENTS]).iter_documents()
    passages = [document[:_PASSAGE_BYTES] for document in documents if len(document) >= _PASSAGE_BYTES]
    return any(passage in content for passage in passages for content in state.values())


def fit_custom(inputs: FitInput) -> tuple[Tokenizer, Details]:
    settings = get_settings(inputs.spec)
    class_path = str(settings.class_path)
    if settings.stored_file:
        return read_custom_tokenizer(Path(settings.stored_file), settings.init_args), {}
    if settings.is_built and settings.object_hash in _objects:
        return _objects[settings.object_hash], {}
    instance, state, unstored_state = _create_instance(inputs), None, None
    if settings.object_hash or inputs.spec.is_fitted:
        with run_user_code(f"{class_path}.save"):
            state = save_state(instance)
        if state and _holds_documents(state, inputs.sample):
            state = None
        unstored_state = None if state is not None else compute_cache_key(build_custom_key_fields(inputs))
    tokenizer = CustomTokenizer.from_instance(instance, class_path, settings.init_args, state, unstored_state)
    return tokenizer, {}


def build_custom_key_fields(inputs: FitInput) -> dict[str, Any]:
    spec, settings = inputs.spec, get_settings(inputs.spec)
    fields: dict[str, Any] = {"kind": "custom", "version": 1}
    if settings.stored_file:
        return fields | {"file": hash_file(Path(settings.stored_file))}
    if spec.is_fitted:
        fields |= {"sample": inputs.sample.sha256, **_get_fit_arguments(spec)}
    if settings.object_hash:
        return fields | {"object": settings.object_hash}
    if not spec.is_fitted:
        # The content covers the vocabulary too, which the class may read from a file that no argument names.
        return fields | {"content": hashlib.sha256(fit_custom(inputs)[0].content).hexdigest()}
    with run_user_code(f"Hashing the code of {settings.class_path}"):
        code = hash_code(_load_class(settings))
    return fields | {"class": settings.class_path, "code": code, "args": hash_arguments(settings.init_args)}


def read_stored(inputs: FitInput, path: Path) -> Tokenizer:
    tokenizer = read_custom_tokenizer(path, get_settings(inputs.spec).init_args)
    tokenizer.recreate_instance = partial(_create_instance, inputs)
    return tokenizer


KIND = Kind(
    fit=fit_custom,
    build_key_fields=build_custom_key_fields,
    read_stored=read_stored,
    settings=CustomSettings,
    validate=_validate_spec,
    is_fitted=_is_fitted,
)
