"""A store that several processes and hosts use: locks on file systems that lack them, and cached digests."""

import errno
import multiprocessing
import os
import time

import pytest

from lmaudit import store as store_module
from lmaudit.corpus import load_corpus
from lmaudit.errors import UserError
from lmaudit.specs import CorpusSpec
from lmaudit.store import locks

OTHER_MOUNTS = "/dev/a / ext4 rw 0 0\nnas:/ /elsewhere nfs rw,nolock 0 0\n"


@pytest.fixture
def set_mount_options(store, tmp_path, monkeypatch):
    def write_table(options):
        store.root = tmp_path / "with space"
        mount_point = str(store.root).replace(" ", r"\040")
        (tmp_path / "mounts").write_text(f"{OTHER_MOUNTS}mds:/fs {mount_point} lustre rw,{options} 0 0\n")
        monkeypatch.setattr(locks, "MOUNT_TABLE", tmp_path / "mounts")

    return write_table


def lock_as_host(store, host, monkeypatch):
    monkeypatch.setattr("platform.node", lambda: host)
    with store.lock("run") as index:
        return index


@pytest.mark.parametrize("option", ["localflock", "local_lock=all"])
def test_local_locks_restrict_the_store_to_one_host(store, set_mount_options, monkeypatch, option):
    set_mount_options(option)
    assert [lock_as_host(store, "node1", monkeypatch) for _ in range(2)] == [0, 0]
    with pytest.raises(UserError, match=f"mounted with {option}.*host node1, and this is node2"):
        lock_as_host(store, "node2", monkeypatch)
    store_module.remove(store.root / "locks")
    assert lock_as_host(store, "node2", monkeypatch) == 0


def test_shared_locks_allow_every_host(store, set_mount_options, monkeypatch):
    set_mount_options("flock,local_lock=none")
    assert [lock_as_host(store, host, monkeypatch) for host in ("node1", "node2")] == [0, 0]


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
@pytest.mark.parametrize("error_number", [errno.ENOSYS, errno.ENOLCK])
def test_killed_holder_without_flock_blocks_no_host(store, monkeypatch, error_number):
    def reject_flock(*_):
        raise OSError(error_number, os.strerror(error_number))

    def exit_with_lock():
        with store.lock("run"):
            os._exit(0)

    monkeypatch.setattr("fcntl.flock", reject_flock)
    monkeypatch.setattr("platform.node", lambda: "node1")
    process = multiprocessing.get_context("fork").Process(target=exit_with_lock)
    process.start()
    process.join()
    assert (store.root / "locks" / "run.lock").exists()
    with pytest.raises(UserError, match="does not support flock"):
        lock_as_host(store, "node2", monkeypatch)
    assert lock_as_host(store, "node1", monkeypatch) == 0
    with store.lock("run"), store.lock("run", "other") as index:
        assert index == 1


def test_large_files_are_hashed_once_until_they_change(store, tmp_path, paragraphs, monkeypatch):
    hashed_names, hash_file, get_time = [], store_module.hash_file, time.time

    def record_hash(path, algorithm):
        hashed_names.append(path.name)
        return hash_file(path, algorithm)

    def overwrite_keeping_mtime(path):
        status = path.stat()
        time.sleep(0.02)
        with path.open("rb+") as file:
            file.write(b"#")
        os.utime(path, ns=(status.st_atime_ns, status.st_mtime_ns))

    monkeypatch.setattr(store_module, "MIN_CACHED_DIGEST_BYTES", 100_000)
    monkeypatch.setattr(store_module, "hash_file", record_hash)
    monkeypatch.setattr(store_module.time, "time", lambda: get_time() + 60)
    source = tmp_path / "source.txt"
    source.write_text("\n".join(paragraphs))
    spec = CorpusSpec(path=source, document="line")
    hashes = load_corpus(spec, store).hashes
    assert load_corpus(spec, store).hashes == hashes
    assert (hashed_names.count("source.txt"), hashed_names.count("text.bin")) == (1, 1)

    (text,) = store.root.glob("cache/corpus/*/text.bin")
    overwrite_keeping_mtime(text)
    load_corpus(spec, store)
    assert not text.read_bytes().startswith(b"#")
    overwrite_keeping_mtime(source)
    assert load_corpus(spec, store).hashes != hashes
