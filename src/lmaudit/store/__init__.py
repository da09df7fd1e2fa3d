"""The output directory: artifacts under their cache keys, each built once and published atomically.

Any number of processes may share a store. An artifact is built under a lock in a temporary directory and
then renamed, so a reader finds all of it or none of it, whenever the builder was interrupted.
"""

import hashlib
import json
import os
import re
import shutil
import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, suppress
from pathlib import Path
from typing import Any

import xxhash

from lmaudit.progress import log
from lmaudit.store.audience import (
    build_temporary_path,
    compute_audience,
    create_parents,
    register_store,
    restrict_store,
)
from lmaudit.store.locks import acquire_first_lock

CHECKSUMS = "checksums.json"
MIN_CACHED_DIGEST_BYTES = 10_000_000


def compute_cache_key(cache_key_fields: Mapping[str, Any]) -> str:
    """Return 20 hex digits of the SHA-256 of `cache_key_fields`, which are plain JSON values."""
    return hashlib.sha256(json.dumps(cache_key_fields, sort_keys=True).encode()).hexdigest()[:20]


def hash_file(path: Path, algorithm: Any = "sha256") -> str:
    with path.open("rb") as file:
        return str(hashlib.file_digest(file, algorithm).hexdigest())


def _hash_content(path: Path) -> str:
    return hash_file(path, xxhash.xxh3_128)


@contextmanager
def write_atomically(path: Path, sources: Iterable[Path] = ()) -> Iterator[Path]:
    """Yield a temporary path; the file or directory made there replaces `path` if the block succeeds.

    The result is no more readable than the store that contains `path` allows, nor than any of `sources`.
    Outside a store, it is no more readable than any text that this process has read.
    """
    audience = create_parents(path).intersect(compute_audience(sources, path.parent))
    staging_directory = build_temporary_path(path)
    staging_directory.mkdir()
    temporary_path = staging_directory / path.name
    try:
        audience.restrict_path(staging_directory)
        yield temporary_path
        for written in [temporary_path, *temporary_path.rglob("*")]:
            audience.restrict_path(written)
            if written.is_file():
                with written.open("rb+") as file:
                    os.fsync(file.fileno())
        if temporary_path.is_dir() and path.exists():
            discard(path)
        temporary_path.replace(path)
    finally:
        remove(staging_directory)


def write_text(path: Path, text: str) -> None:
    """Replace the UTF-8 file `path` atomically."""
    with write_atomically(path) as temporary_path:
        temporary_path.write_bytes(text.encode())


def discard(directory: Path) -> None:
    """Delete `directory`. It is renamed first, so no reader finds it partly deleted."""
    remove(directory.rename(build_temporary_path(directory)))


def remove(path: Path) -> None:
    if path.is_dir():
        shutil.rmtree(path)
    else:
        path.unlink(missing_ok=True)


class Store:
    """Everything under one `output_dir`. The contents of its `cache/` can be rebuilt."""

    def __init__(self, root: str | os.PathLike[str] = "outputs") -> None:
        self.root = Path(root).expanduser().resolve()
        register_store(self.root)

    def restrict_access(self, sources: Iterable[Path]) -> None:
        """Make all that the store holds, and will hold, no more readable than any of `sources`.

        Call it before anything derived from `sources` is written. The audience never widens.
        """
        restrict_store(self.root, sources, self.lock("audience"))

    def lock(self, *names: str) -> AbstractContextManager[int]:
        """Acquire the first of `names` that no other process holds, and yield its index.

        A lock is released when its holder exits.
        """
        return acquire_first_lock(self.root / "locks", names)

    def hash_content(self, path: Path) -> str:
        """Return the XXH3-128 of `path`. A large file is read once, and again only if it changes."""
        digest_path = self._find_digest_path(path)
        # A second write within the resolution of the timestamps would not change them.
        if digest_path is None or (not digest_path.exists() and time.time() - path.stat().st_ctime < 2):
            return _hash_content(path)
        # The store may be read-only.
        with suppress(OSError):
            if not digest_path.exists():
                with self.lock(f"digests/{digest_path.name[:2]}"):
                    if not digest_path.exists():
                        write_text(digest_path, _hash_content(path))
            if re.fullmatch("[0-9a-f]{32}", digest := digest_path.read_text(errors="replace")):
                return digest
        return _hash_content(path)

    def _find_digest_path(self, path: Path) -> Path | None:
        """Return where the digest of this version of `path` is cached; None if `path` is small."""
        status = path.stat()
        if status.st_size < MIN_CACHED_DIGEST_BYTES:
            return None
        # Every write advances st_ctime, and no program can set it.
        version = [status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns]
        return self.root / "cache" / "digests" / compute_cache_key({"path": str(path), "version": version})

    def get_or_build(
        self, kind: str, cache_key_fields: Mapping[str, Any], build: Callable[[Path], object]
    ) -> Path:
        """Return the directory `kind/KEY`, which `build` fills if it is missing or damaged.

        `cache_key_fields` must determine the content: settings, hashes of the inputs, and an algorithm
        version that is raised whenever results change.
        """
        name = f"{kind}/{compute_cache_key(cache_key_fields)}"
        directory = self.root / name
        if is_intact(directory, hash_content=self.hash_content):
            return directory
        with self.lock(name):
            if is_intact(directory, hash_content=self.hash_content):
                return directory
            if directory.exists():
                log.info("Rebuilding %s, which is damaged", directory)
            for stale_path in directory.parent.glob(f".{directory.name}.*.partial"):
                remove(stale_path)
            with write_atomically(directory) as temporary_path:
                temporary_path.mkdir()
                build(temporary_path)
                checksums = write_checksums(temporary_path)
            for file_name, digest in checksums.items():
                if digest_path := self._find_digest_path(directory / file_name):
                    write_text(digest_path, digest)
        return directory


def write_checksums(directory: Path) -> dict[str, str]:
    files = [path.relative_to(directory) for path in sorted(directory.rglob("*")) if path.is_file()]
    checksums = {path.as_posix(): _hash_content(directory / path) for path in files}
    (directory / CHECKSUMS).write_text(json.dumps(checksums, indent=1))
    return checksums


def is_intact(
    directory: Path, names: Sequence[str] = (), hash_content: Callable[[Path], str] = _hash_content
) -> bool:
    """True if the files `names`, by default all that were published in `directory`, match their checksums."""
    try:
        checksums = json.loads((directory / CHECKSUMS).read_bytes())
        return bool(checksums) and all(
            hash_content(directory / name) == checksums[name] for name in names or checksums
        )
    except FileNotFoundError, KeyError, ValueError:
        return False
