"""Import the classes that the user named. Stored files can refer only to those."""

import pkgutil
import sys
import threading
import traceback
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stdout
from importlib import invalidate_caches
from pathlib import Path

from lmaudit.errors import UserError

_named_classes: dict[str, type] = {}
# Documents are encoded in several threads, and a user's class need not be thread-safe.
_lock = threading.RLock()


@contextmanager
def run_user_code(description: str) -> Iterator[None]:
    """Convert any exception to a UserError with its source location. Printed text goes to standard error."""
    try:
        with _lock, redirect_stdout(sys.stderr):
            yield
    except UserError:
        raise
    except (Exception, SystemExit) as error:
        stack = traceback.extract_tb(error.__traceback__)
        frames = [frame for frame in stack if not frame.filename.startswith(("<", *_LIBRARY_DIRECTORIES))]
        location = f" ({frames[-1].filename}, line {frames[-1].lineno})" if frames else ""
        raise UserError(f"{description} raised {type(error).__name__}: {error}{location}") from error


_LIBRARY_DIRECTORIES = (str(Path(__file__).parents[2]), str(Path(traceback.__file__).parent))


def import_class(class_path: str) -> type:
    """Import `module.Class`, also from the working directory. The user must have named `class_path`."""
    if class_path in _named_classes and ("<locals>" in class_path or class_path.startswith("__main__.")):
        return _named_classes[class_path]
    if str(Path.cwd()) not in sys.path:
        sys.path.append(str(Path.cwd()))
    invalidate_caches()
    with run_user_code(f"Importing the tokenizer class {class_path}"):
        try:
            imported = pkgutil.resolve_name(class_path)
        except (ModuleNotFoundError, AttributeError) as error:
            raise UserError(
                f"The tokenizer class {class_path} cannot be imported: {error}. Write module.Class, with the "
                "module in the working directory or on PYTHONPATH."
            ) from None
    if not isinstance(imported, type):
        raise UserError(f"{class_path} is a {type(imported).__name__}, not a class. Write module.Class.")
    return register_class(imported, class_path)


def register_class(user_class: type, class_path: str) -> type:
    if missing := [name for name in ("encode", "decode") if not callable(getattr(user_class, name, None))]:
        raise UserError(
            f"{class_path} has no method {missing[0]}. A tokenizer needs vocab_size, encode(text) and "
            "decode(ids)."
        )
    _named_classes[class_path] = user_class
    return user_class


def get_named_class(class_path: str) -> type:
    """Return a class that the user has named in this process. Import nothing."""
    if class_path not in _named_classes:
        raise UserError(
            f"These results use the tokenizer class {class_path}. lmaudit imports no code that a stored file "
            f"names. If you trust it, add 'allow_classes=[{class_path}]'."
        )
    return _named_classes[class_path]
