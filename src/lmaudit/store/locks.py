"""File locks. Where they would not exclude other hosts, a lock directory is restricted to one host."""

import errno
import fcntl
import os
import platform
import re
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import cache
from itertools import count
from pathlib import Path

from filelock import FileLock, SoftFileLock, Timeout

from lmaudit.errors import UserError
from lmaudit.progress import log

MOUNT_TABLE = Path("/proc/self/mounts")
_LOCAL_LOCK_OPTIONS = {"localflock", "nolock", "local_lock=flock", "local_lock=all"}
"""The mount options of Lustre and NFS under which `flock` succeeds without asking the server."""


@contextmanager
def acquire_first_lock(directory: Path, names: Sequence[str]) -> Iterator[int]:
    """Acquire the first of `names` in `directory` that no other process holds, and yield its index."""
    directory.mkdir(parents=True, exist_ok=True)
    has_flock = _has_flock(directory)
    if reason := _find_local_lock_option(directory) if has_flock else "does not support flock":
        _restrict_to_host(directory, reason)
    # A soft lock is a marker file. That of a killed process is removed only by another on the same host.
    lock_class = FileLock if has_flock else SoftFileLock
    locks = [lock_class(directory / f"{name.replace('/', '-')}.lock") for name in names]
    for attempt in count():
        for index, lock in enumerate(locks):
            try:
                acquired_lock = lock.acquire(blocking=False)
            except Timeout:
                continue
            with acquired_lock:
                yield index
            return
        if attempt == 20:
            log.info("Waiting for another job that holds %s", names[0])
        time.sleep(0.05)


@cache
def _has_flock(directory: Path) -> bool:
    with os.fdopen(os.open(directory / "probe", os.O_RDONLY | os.O_CREAT, 0o666), "rb") as file:
        try:
            fcntl.flock(file, fcntl.LOCK_SH)
        except OSError as error:
            if error.errno in (errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP):
                return False
            raise
    return True


@cache
def _find_local_lock_option(directory: Path) -> str | None:
    """Return a phrase that names the mount option that makes locks in `directory` local, or None."""
    options_by_mount: dict[Path, set[str]] = {}
    with suppress(FileNotFoundError):
        for line in MOUNT_TABLE.read_text(errors="surrogateescape").splitlines():
            _, mount_point, _, options, *_ = line.split(" ")
            unescaped = re.sub(r"\\([0-7]{3})", lambda match: chr(int(match[1], 8)), mount_point)
            options_by_mount[Path(unescaped)] = set(options.split(","))
    resolved = directory.resolve()
    mounts = (options_by_mount[path] for path in (resolved, *resolved.parents) if path in options_by_mount)
    matches = next(mounts, set()) & _LOCAL_LOCK_OPTIONS
    return f"is mounted with {min(matches)}" if matches else None


def _restrict_to_host(directory: Path, reason: str) -> None:
    # A symbolic link is created atomically with its content, also on a network file system.
    link, host = directory / "host", platform.node()
    with suppress(FileExistsError):
        link.symlink_to(host)
    if (owner := str(link.readlink())) != host:
        raise UserError(
            f"The file system of {directory.parent} {reason}, so its locks do not exclude other hosts. It is "
            f"used by the host {owner}, and this is {host}. Use a file system with flock across hosts, or "
            f"delete {directory} once no job on {owner} uses it."
        )
