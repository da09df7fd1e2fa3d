"""Remove absolute local paths from values that go into shared files."""

import hashlib
import os
import re
from pathlib import Path
from typing import Any

_PATH_START = re.compile(r"""(?:^|(?<=[\s='"`(\[{,;:])|(?<=file://))/(?=[\w.])""")
_PATH_REST = re.compile(r"""[^\s'"`()\[\]{},;:]*""")


def redact_paths(value: Any) -> Any:
    """Return `value` with no absolute path in its strings, including those in lists and dictionaries.

    A path below the working directory becomes relative. Any other keeps its last component, and its
    directory becomes `dir-HASH`, so that two different paths stay different.
    """
    match value:
        case str() | Path():
            return _redact_text(str(value))
        case list() | tuple():
            return [redact_paths(item) for item in value]
        case dict():
            return {redact_paths(key): redact_paths(item) for key, item in value.items()}
    return value


def _redact_text(text: str) -> str:
    parts, position = [], 0
    while match := _PATH_START.search(text, position):
        end = _find_path_end(text, match.start())
        parts += [text[position : match.start()], _shorten_path(text[match.start() : end])]
        position = end
    return "".join([*parts, text[position:]])


def _find_path_end(text: str, start: int) -> int:
    """Spaces and punctuation end a path, except within the name of an existing directory."""
    end = start
    while (separator := text.find("/", end + 1)) > 0 and os.path.isdir(text[start:separator]):  # noqa: PTH112
        end = separator
    rest = _PATH_REST.match(text, end)
    assert rest
    return rest.end()


def _shorten_path(text: str) -> str:
    path, working_directory = Path(text), Path.cwd()
    if working_directory.name and path.is_relative_to(working_directory):
        return f".{text.removeprefix(str(working_directory))}"
    if len(path.parts) <= 2 and not os.path.lexists(text):
        return text
    digest = hashlib.sha256(str(path.parent).encode(errors="backslashreplace")).hexdigest()
    return f"dir-{digest[:6]}/{path.name}"
