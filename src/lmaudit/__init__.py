"""Choose a tokenizer by the bits per byte that a language model needs with it.

The names of `lmaudit.api` are available here. They load on first use, so that the command starts quickly.
"""

from importlib import import_module
from importlib.util import find_spec
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from lmaudit.api import *  # noqa: F403
else:

    def __getattr__(name: str) -> Any:
        # `from lmaudit import runs` also comes through here, before Python looks for the submodule.
        is_own = name.startswith("_") or find_spec(f"lmaudit.{name}")
        if name == "__all__" or (not is_own and name in __dir__()):
            return getattr(import_module("lmaudit.api"), name)
        raise AttributeError(f"module 'lmaudit' has no attribute '{name}'")

    def __dir__() -> list[str]:
        return import_module("lmaudit.api").__all__
