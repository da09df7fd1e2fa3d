"""Hashes of a class's code and of an object's state. They are equal across processes and directories.

Code is hashed twice. The source files cover the module and the user's modules that it imports. The bytecode
covers a class without a file, as in a notebook, and one whose file was edited after it was imported.
"""

import ast
import dis
import hashlib
import io
import pickle
import re
import sys
import sysconfig
from collections.abc import Iterator, Mapping
from functools import cache, cached_property
from importlib.machinery import PathFinder
from importlib.util import resolve_name
from pathlib import Path
from types import CodeType, FunctionType, ModuleType, NoneType
from typing import Any

from lmaudit.store import compute_cache_key, hash_file
from lmaudit.tokenization.tokenizer import Tokenizer

_INSTALLED_DIRECTORIES = (
    *(sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib")),
    str(Path(__file__).parents[2]),
)
_SCRIPT_MODULES = ("__main__", "__mp_main__")
"""A spawned rank imports the script under the second name."""
_IGNORED_ATTRIBUTES = {"_abc_impl"}
_CONSTANT_TYPES = (int, float, str, bytes, tuple, frozenset, re.Pattern, NoneType)


def hash_code(user_class: type, *, with_data: bool = True) -> str:
    """Return a hash of `user_class`, its base classes and the user's code that they can call.

    `with_data` adds the closures and the script's variables that this code reads, which it may also change.
    """
    bytecode = hash_state(user_class, with_data=with_data)
    return compute_cache_key({"sources": _hash_sources(user_class), "bytecode": bytecode})


def hash_state(value: Any, *, with_data: bool = True) -> str:
    """Return a hash of `value` and all that it refers to. Raises what `pickle.dumps` would."""
    buffer = io.BytesIO()
    _CanonicalPickler(buffer, with_data).dump(value)
    return hashlib.sha256(buffer.getbuffer()).hexdigest()


def hash_arguments(value: Any) -> Any:
    """Return `value` with each string that names a file replaced by the file's hash."""
    if isinstance(value, Mapping):
        return {name: hash_arguments(item) for name, item in value.items()}
    if isinstance(value, list):
        return list(map(hash_arguments, value))
    if isinstance(value, str) and (path := Path(value)).name not in ("", "..") and path.exists():
        files = sorted(path.rglob("*")) if path.is_dir() else [path]
        return [
            "" if path.is_absolute() else value,
            {file.relative_to(path).as_posix(): hash_file(file) for file in files if file.is_file()},
        ]
    return value


def hash_attribute_files(instance: Any) -> list[str]:
    """Return the hash of each file that an attribute of `instance` names."""
    values = (value for value in getattr(instance, "__dict__", {}).values() if isinstance(value, str | Path))
    return [hash_file(Path(value)) for value in values if Path(value).is_file()]


def _is_installed(path: str) -> bool:
    return path.startswith(_INSTALLED_DIRECTORIES) or "site-packages" in Path(path).parts


def _get_module_file(name: str) -> str | None:
    return getattr(sys.modules.get(name), "__file__", None)


def _is_user_module(name: str) -> bool:
    if path := _get_module_file(name):
        return name in _SCRIPT_MODULES or not _is_installed(path)
    return name.partition(".")[0] not in sys.stdlib_module_names


def _hash_user_module(name: str) -> list[str]:
    return _hash_module_sources([name]) if _is_user_module(name) else []


@cache
def _hash_sources(user_class: type) -> list[str]:
    return _hash_module_sources([base.__module__ for base in user_class.__mro__])


def _hash_module_sources(modules: list[str]) -> list[str]:
    """A script's own file is left out, so that editing its other lines keeps the cached runs."""
    package = modules[0].partition(".")[0]
    pending, hashes = list(modules), dict[str, str | None]()
    while pending:
        if (name := pending.pop()) in hashes:
            continue
        hashes[name], path = None, _find_module_file(name)
        if path is None or (_is_installed(path) and name.partition(".")[0] != package):
            continue
        if name not in _SCRIPT_MODULES:
            hashes[name] = hash_file(Path(path))
        if path.endswith(".py"):
            pending += _iter_imports(Path(path), name)
    return sorted(filter(None, hashes.values()))


def _find_module_file(name: str) -> str | None:
    """Return the file of the module `name` without importing it or its parents."""
    path = _get_module_file(name)
    if name not in sys.modules:
        locations: Any = None
        for part in name.split("."):
            if (spec := PathFinder.find_spec(part, locations)) is None:
                return None
            path, locations = spec.origin, list(spec.submodule_search_locations or ())
    return path if path and Path(path).is_file() else None


def _iter_imports(path: Path, module: str) -> Iterator[str]:
    """Yield every name that an import statement in `path` can refer to, inside functions too."""
    package = module if path.name == "__init__.py" else module.rpartition(".")[0]
    for node in ast.walk(ast.parse(path.read_bytes())):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom) and (package or not node.level):
            parent = resolve_name("." * node.level + (node.module or ""), package)
            yield from (parent, *(f"{parent}.{alias.name}" for alias in node.names))


class _CanonicalPickler(pickle.Pickler):
    """Writes the user's functions and classes by value, and sets in order. The result is never loaded."""

    def __init__(self, buffer: io.BytesIO, with_data: bool) -> None:
        super().__init__(buffer, protocol=5)
        self._with_data = with_data
        self._visited: set[int] = set()

    def persistent_id(self, value: Any) -> Any:
        match value:
            case str() | bytes():
                # Pickle's memo would make the output depend on which equal strings are one object.
                return None if len(value) > 1000 else int.from_bytes(ascii(value).encode())
            case int() | float() | None | tuple() | list() | dict():
                return None
            case set() | frozenset():
                return "set", sorted(map(hash_state, value))
            case Tokenizer():
                return "tokenizer", value.sha256
            case ModuleType():
                return "module", value.__name__, _hash_user_module(value.__name__)
            case CodeType():
                return value.co_code, value.co_consts, value.co_names, value.co_exceptiontable
            case classmethod() | staticmethod():
                return (value.__func__,)
            case property():
                return (value.fget,)
            case cached_property():
                return (value.func,)
            case FunctionType() | type():
                return self._describe_definition(value)
        return (value.__wrapped__,) if hasattr(type(value), "cache_info") else None

    def _describe_definition(self, value: Any) -> Any:
        name = value.__qualname__
        if id(value) in self._visited or not _is_user_module(value.__module__ or "builtins"):
            return (name,)
        self._visited.add(id(value))
        # Mutable module-level data is covered by the source file where that is hashed, and may be a cache.
        has_source = value.__module__ not in _SCRIPT_MODULES and _get_module_file(value.__module__)
        data_types = (_CONSTANT_TYPES if has_source else (object,)) if self._with_data else ()
        if isinstance(value, type):
            members = {key: item for key, item in vars(value).items() if key not in _IGNORED_ATTRIBUTES}
            return name, value.__bases__, _select_members(members, data_types)
        names = sorted(set(_iter_global_names(value.__code__)) & value.__globals__.keys())
        referenced = _select_members({key: value.__globals__[key] for key in names}, data_types)
        closure = [cell.cell_contents for cell in value.__closure__ or ()]
        data = (value.__defaults__, value.__kwdefaults__, closure) if self._with_data else None
        return name, value.__code__, data, referenced


def _select_members(members: Mapping[str, Any], data_types: tuple[type, ...]) -> list[tuple[str, Any]]:
    """Return the functions and classes in `members`, and the values of `data_types` but dunder names."""
    code_types = FunctionType, type, classmethod, staticmethod, property, cached_property
    return [
        (name, member)
        for name, member in members.items()
        if (isinstance(member, code_types) and not name.startswith("__annotate"))
        or (
            not name.startswith("__")
            and (isinstance(member, data_types) or hasattr(type(member), "cache_info"))
        )
    ]


def _iter_global_names(code: CodeType) -> Iterator[str]:
    yield from (step.argval for step in dis.get_instructions(code) if step.opname == "LOAD_GLOBAL")
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _iter_global_names(constant)
