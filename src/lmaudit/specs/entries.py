"""Turn a list of tokenizers, as users give it, into specs with distinct names."""

import os
from collections.abc import Callable, Iterable
from typing import Any, Protocol

from lmaudit.errors import UserError
from lmaudit.specs.tokenizer import TokenizerSpec


class TokenizerObject(Protocol):
    """A tokenizer written in Python, or a result of `fit_tokenizer` or `load_tokenizer`."""

    def encode(self, text: Any, /) -> Any: ...
    def decode(self, ids: Any, /) -> Any: ...


type TokenizerLike = str | os.PathLike[str] | TokenizerSpec | TokenizerObject
type ObjectResolver = Callable[[Any], TokenizerSpec]


def is_tokenizer_object(entry: object) -> bool:
    return not isinstance(entry, str | bytes) and (hasattr(entry, "encode") or hasattr(entry, "decode"))


def resolve_tokenizer(entry: TokenizerLike, resolve_object: ObjectResolver | None = None) -> TokenizerSpec:
    """Return the spec of a preset's name, a path, a Hub id, a spec, or with `resolve_object` an object."""
    if resolve_object and is_tokenizer_object(entry):
        return resolve_object(entry).labelled()
    if isinstance(entry, os.PathLike):
        # Path("./gpt2") is the string "gpt2", which must not select the preset.
        path = os.fspath(entry)
        entry = f"./{path}" if path in TokenizerSpec.presets() else path
    if not isinstance(entry, str | TokenizerSpec):
        raise UserError(
            "tokenizer takes a preset's name or a TokenizerSpec, or an object with vocab_size, encode and "
            f"decode, not {type(entry).__name__}."
        )
    return TokenizerSpec.from_entry(entry) if isinstance(entry, str) else entry


def resolve_tokenizers(
    entries: TokenizerLike | Iterable[TokenizerLike], resolve_object: ObjectResolver | None = None
) -> list[TokenizerSpec]:
    """Return the labelled spec of each of `entries`. Results are keyed by name, so names must be distinct.

    Several objects of one class are numbered.
    """
    is_single = isinstance(entries, str | TokenizerSpec) or not isinstance(entries, Iterable)
    items: list[Any] = [entries] if is_single or is_tokenizer_object(entries) else list(entries)  # type: ignore[arg-type]
    specs = [resolve_tokenizer(item, resolve_object).labelled() for item in items]
    names = [spec.name for spec in specs]
    for index, (item, name) in enumerate(zip(items, names, strict=True)):
        if is_tokenizer_object(item) and names.count(name) > 1:
            specs[index] = specs[index].replace(name=f"{name}-{names[: index + 1].count(name)}")
    names = [spec.name for spec in specs]
    if not names:
        raise UserError("tokenizers is empty. List presets, files, Hub ids or specs.")
    if len(set(names)) < len(names):
        raise UserError(f"Two tokenizers are named {max(names, key=names.count)}. Give each spec a name=.")
    return specs
