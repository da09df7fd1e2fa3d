"""A tokenizer object's state as files: from its own `save` and `load`, or else as a restricted pickle.

Unpickling can call any function, so only data types and the classes of the tokenizer's module are admitted.
"""

import inspect
import io
import pickle
import sys
import tempfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from lmaudit.errors import UserError
from lmaudit.tokenization.sentencepiece_backend import SentencePieceTokenizer
from lmaudit.tokenization.tokenizer import JsonTokenizer, Tokenizer

type State = dict[str, bytes]
"""File contents by relative path."""

_PICKLE_NAME = "<pickle>"
_TOKENIZER_CLASSES = {kind.file_name: kind for kind in (JsonTokenizer, SentencePieceTokenizer)}
_DATA_TYPES = {
    "builtins": {"bytearray", "bytes", "complex", "dict", "float", "int", "list", "range", "str", "tuple"},
    "collections": {"Counter", "OrderedDict", "defaultdict", "deque"},
    "numpy": {"dtype", "ndarray"},
    "numpy._core.multiarray": {"_reconstruct", "scalar"},
    "numpy._core.numeric": {"_frombuffer"},
    "random": {"Random"},
    "re": {"_compile"},
    "regex._regex": {"compile"},
    "sentencepiece": {"SentencePieceProcessor"},
    "tokenizers": {"Tokenizer"},
    "tokenizers.models": {"BPE", "Unigram", "WordLevel", "WordPiece"},
}


def has_own_format(user_class: type) -> bool:
    return all(callable(getattr(user_class, name, None)) for name in ("save", "load"))


def save_state(instance: Any) -> State | None:
    """Return the state of `instance`; None if it has no `save` and `load`, and no admissible pickle."""
    if has_own_format(type(instance)):
        with tempfile.TemporaryDirectory() as directory:
            instance.save(Path(directory))
            paths = sorted(path for path in Path(directory).rglob("*") if path.is_file())
            return {path.relative_to(directory).as_posix(): path.read_bytes() for path in paths}
    buffer = io.BytesIO()
    try:
        _StatePickler(buffer, type(instance)).dump(instance)
        _StateUnpickler(buffer.getvalue(), type(instance)).load()
    except Exception:  # A `__reduce__` or `__getstate__` can raise anything.
        return None
    return {_PICKLE_NAME: buffer.getvalue()}


def load_state(user_class: Any, init_args: Mapping[str, Any], state: State) -> Any:
    """Return an instance with `state`. `load` may be a class method, or a method that fills in `self`."""
    if not has_own_format(user_class):
        return _StateUnpickler(state[_PICKLE_NAME], user_class).load()
    with tempfile.TemporaryDirectory() as directory:
        for name, content in state.items():
            path = Path(directory, name).resolve()
            if not path.is_relative_to(Path(directory).resolve()):
                raise UserError(f"The stored tokenizer is damaged: the file name {name!r} is not relative.")
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_bytes(content)
        if isinstance(inspect.getattr_static(user_class, "load"), classmethod | staticmethod):
            return user_class.load(Path(directory))
        instance = user_class(**init_args)
        instance.load(Path(directory))
        return instance


class _StatePickler(pickle.Pickler):
    def __init__(self, buffer: io.BytesIO, user_class: type) -> None:
        super().__init__(buffer, protocol=5)
        self._user_class = user_class

    def persistent_id(self, value: Any) -> Any:
        if value is self._user_class:
            return ("class",)
        if type(value) in (set, frozenset):
            # The order of a set of strings differs between processes.
            return type(value).__name__, sorted(value, key=repr)
        if isinstance(value, Tokenizer) and type(value) in _TOKENIZER_CLASSES.values():
            return value.file_name, value.content
        return None


class _StateUnpickler(pickle.Unpickler):
    def __init__(self, content: bytes, user_class: type) -> None:
        super().__init__(io.BytesIO(content))
        self._user_class = user_class

    def persistent_load(self, reference: Any) -> Any:
        name, *arguments = reference
        constructors: dict[str, Any] = {"set": set, "frozenset": frozenset, **_TOKENIZER_CLASSES}
        return self._user_class if name == "class" else constructors[name](*arguments)

    def find_class(self, module: str, name: str) -> Any:
        if name in _DATA_TYPES.get(module, ()):
            return super().find_class(module, name)
        if module == self._user_class.__module__:
            member = vars(sys.modules[module]).get(name)
            if isinstance(member, type) and member.__module__ == module:
                return member
        raise pickle.UnpicklingError(f"{module}.{name} is not a data type")
