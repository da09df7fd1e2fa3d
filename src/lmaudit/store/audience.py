"""File permissions: nothing in a store is more readable than the text that it was derived from.

`restrict_store` records the audience in the store, and `write_atomically` applies it in every process.
"""

import json
import os
import stat
from collections.abc import Iterable, Sequence
from contextlib import AbstractContextManager, suppress
from dataclasses import asdict, dataclass
from functools import reduce
from itertools import takewhile
from pathlib import Path

from lmaudit.errors import UserError

AUDIENCE_FILE = ".lmaudit-audience.json"
# An `output_dir` may also hold the user's directories, whose modes must not change.
_STORE_DIRECTORIES = (
    *("cache", "manifests", "tokenizers", "runs", "receipts", "studies", "report"),
    *("check", "exports", "intrinsic", "mdl", "leaderboard", "wandb", "logged"),
)
# The stores that this process has opened, and whether it has read a user's text into each.
_opened_stores: dict[Path, bool] = {}


@dataclass(frozen=True)
class Audience:
    """Who may read a file besides its owner: everyone, the group `gid`, or nobody."""

    is_public: bool = False
    gid: int | None = None

    def intersect(self, other: Audience) -> Audience:
        if self.is_public or other.is_public:
            return other if self.is_public else self
        return self if self == other else Audience()

    def restrict_path(self, path: Path) -> None:
        """Remove the permissions of `path` that reach beyond this audience. A symlink is left alone."""
        if self.is_public or stat.S_ISLNK((status := path.lstat()).st_mode):
            return
        if self.gid not in (None, status.st_gid):
            with suppress(PermissionError):
                os.chown(path, -1, self.gid)
        mode = stat.S_IMODE(status.st_mode) & ~(0o007 if path.stat().st_gid == self.gid else 0o077)
        if mode != stat.S_IMODE(status.st_mode):
            path.chmod(mode)


def compute_audience(sources: Iterable[Path], destination: Path) -> Audience:
    """Return who can read all of `sources`, given their modes and those of their parent directories.

    A directory that also contains `destination` protects a copy as it does the source, so it does not count.
    """
    audience, destination = Audience(is_public=True), destination.resolve()
    visited = {destination, *destination.parents}
    for source in map(Path.resolve, sources):
        for path in takewhile(lambda path: path not in visited, (source, *source.parents)):
            visited.add(path)
            audience = audience.intersect(_read_path_audience(path))
    return audience


def _read_path_audience(path: Path) -> Audience:
    status = path.stat()
    group_bit, other_bit = (stat.S_IXGRP, stat.S_IXOTH) if path.is_dir() else (stat.S_IRGRP, stat.S_IROTH)
    if not status.st_mode & group_bit:
        return Audience()
    if status.st_mode & other_bit:
        return Audience(is_public=True)
    # With an access control list, the group bits are its mask, and not the group's permissions.
    with suppress(OSError):
        if "system.posix_acl_access" in os.listxattr(path):
            return Audience()
    return Audience(gid=status.st_gid)


def _read_store_audience(root: Path) -> Audience:
    try:
        return Audience(**json.loads((root / AUDIENCE_FILE).read_bytes()))
    except FileNotFoundError:
        return Audience(is_public=True)
    except ValueError, TypeError, PermissionError:
        return Audience()


def _compute_external_audience(path: Path) -> Audience:
    """Return the audience of `path` outside a store, where it may quote any text this process has read."""
    if any(parent in _opened_stores for parent in path.resolve().parents):
        return Audience(is_public=True)
    roots = [root for root, has_text in list(_opened_stores.items()) if has_text and root.exists()]
    return reduce(Audience.intersect, map(_read_store_audience, roots), compute_audience(roots, path.parent))


def create_parents(path: Path) -> Audience:
    """Create the parent directories of `path`, and return the audience of the store that contains it."""
    parents = Path(os.path.normpath(path.absolute())).parents
    root = next((parent for parent in parents if (parent / AUDIENCE_FILE).exists()), None)
    if root is None:
        path.parent.mkdir(parents=True, exist_ok=True)
        return _compute_external_audience(path)
    audience = _read_store_audience(root)
    for parent in reversed(parents[: parents.index(root)]):
        with suppress(FileExistsError):
            parent.mkdir()
            audience.restrict_path(parent)
    return audience


def build_temporary_path(path: Path) -> Path:
    return path.with_name(f".{path.name}.{os.urandom(4).hex()}.partial")


def register_store(root: Path) -> None:
    _opened_stores.setdefault(root, False)


def restrict_store(root: Path, sources: Iterable[Path], lock: AbstractContextManager[object]) -> None:
    """Narrow the audience of the store `root` to that of `sources`. `lock` guards `AUDIENCE_FILE`."""
    _opened_stores[root] = True
    required, stored = compute_audience(sources, root), _read_store_audience(root)
    if required.intersect(stored).is_public:
        return
    directories = [root / name for name in _STORE_DIRECTORIES if (root / name).is_dir()]
    if required.intersect(stored) != stored:
        with lock:
            _write_store_audience(root, required.intersect(_read_store_audience(root)), directories)
    audience = _read_store_audience(root)
    # A directory is restricted after its contents, so one that is too open marks unfinished work.
    for directory in directories:
        if audience != stored or not _is_within_audience(directory, audience):
            _restrict_tree(directory.resolve(), audience)


def _write_store_audience(root: Path, audience: Audience, directories: Sequence[Path]) -> None:
    foreign = [path for path in directories if os.geteuid() not in (0, path.stat().st_uid)]
    if foreign and audience.gid is None:
        raise UserError(
            f"{foreign[0]} belongs to another user, who may not read this text. "
            "Choose an output_dir of your own, or make the text readable by your team's group."
        )
    temporary_path = build_temporary_path(root / AUDIENCE_FILE)
    temporary_path.write_text(json.dumps(asdict(audience)))
    temporary_path.chmod(0o644)
    temporary_path.replace(root / AUDIENCE_FILE)


def _is_within_audience(path: Path, audience: Audience) -> bool:
    status = path.stat()
    return not status.st_mode & (0o007 if status.st_gid == audience.gid else 0o077)


def _restrict_tree(directory: Path, audience: Audience) -> None:
    """Restrict every path under `directory` that this user owns, and then `directory` itself."""
    for parent, _, names in directory.walk(top_down=False):
        for path in (*(parent / name for name in names), parent):
            with suppress(FileNotFoundError, PermissionError):
                audience.restrict_path(path)
    if not _is_within_audience(directory, audience):
        raise UserError(
            f"{directory} is more readable than the text, and only its owner can change that. "
            "Ask the owner to run this command once, or choose another output_dir."
        )
