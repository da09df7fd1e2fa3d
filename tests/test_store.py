import subprocess
import sys

import pytest

from lmaudit.store import Store, write_atomically, write_text


def test_artifact_is_built_once_and_rebuilt_if_damaged(store):
    built = []

    def get_artifact():
        return store.get_or_build(
            "cache/x", {"a": 1}, lambda directory: built.append((directory / "file").write_text("whole"))
        )

    assert get_artifact() == get_artifact()
    assert len(built) == 1
    (get_artifact() / "file").write_text("wHole")
    assert (get_artifact() / "file").read_text() == "whole"
    assert len(built) == 2


def test_interrupted_write_keeps_previous_file(tmp_path):
    def write_and_interrupt():
        with write_atomically(tmp_path / "file") as temporary_path:
            temporary_path.write_text("half")
            raise KeyboardInterrupt

    (tmp_path / "file").write_text("old")
    with pytest.raises(KeyboardInterrupt):
        write_and_interrupt()
    assert [path.read_text() for path in tmp_path.iterdir()] == ["old"]


def test_lock_acquires_first_free_name(store):
    with store.lock("gpu-0", "gpu-1") as first, store.lock("gpu-0", "gpu-1") as second:
        assert (first, second) == (0, 1)
    with store.lock("gpu-0", "gpu-1") as again:
        assert again == 0


def collect_permission_bits(store):
    """Return the union of the group and other bits of all that the store holds."""
    paths = [path for path in store.root.glob("[!.]*/**/") for path in (path, *path.iterdir())]
    modes = {path.stat().st_mode & 0o077 for path in paths if "locks" not in path.parts}
    return sum(bit for bit in (0o40, 0o20, 0o10, 4, 2, 1) if any(mode & bit for mode in modes))


@pytest.mark.parametrize(
    ("directory_mode", "file_mode", "expected"),
    [(0o755, 0o644, 0o55), (0o755, 0o600, 0), (0o700, 0o644, 0), (0o755, 0o640, 0o50), (0o750, 0o644, 0o50)],
)
def test_store_is_no_more_readable_than_the_text(
    cli, tmp_path, paragraphs, directory_mode, file_mode, expected
):
    source = tmp_path / "text" / "book.txt"
    source.parent.mkdir()
    source.write_text("\n".join(paragraphs), "utf-8")
    (tmp_path / "link.txt").symlink_to(source)
    arguments = [
        "corpus=files",
        f"corpus.path='{tmp_path}/link.txt'",
        "corpus.document=line",
        "tokenizer.vocab_size=260",
    ]
    cli.json("fit", *arguments)
    write_text(cli.store.root / "mine" / "notes.txt", "not written by a command")
    source.chmod(file_mode)
    source.parent.chmod(directory_mode)
    cli.json("fit", *arguments, "tokenizer.vocab_size=270")
    assert (cli.store.root / "mine" / "notes.txt").stat().st_mode & 0o077 == 0o44
    (cli.store.root / "mine").rename(tmp_path / "mine")
    assert collect_permission_bits(cli.store) == expected


def test_other_processes_and_copies_inherit_the_audience(tmp_path, store, monkeypatch):
    source = tmp_path / "private.txt"
    source.touch(0o600)
    store.restrict_access([source])
    Store(store.root).restrict_access([])
    code = "import sys, pathlib, lmaudit.store as s; s.write_text(pathlib.Path(sys.argv[1]), 'quote')"
    subprocess.run([sys.executable, "-c", code, store.root / "new" / "page.html"], check=True)
    assert (store.root / "new" / "page.html").read_text() == "quote"
    assert collect_permission_bits(store) == 0
    write_text(tmp_path / "elsewhere" / "page.html", "quote")
    assert (tmp_path / "elsewhere" / "page.html").stat().st_mode & 0o077 == 0
    write_text(public_page := Store(tmp_path / "public").root / "page.html", "no quote")
    assert public_page.stat().st_mode & 0o077 == 0o44
    monkeypatch.setattr("lmaudit.store.audience._opened_stores", {})
    with write_atomically(tmp_path / "export", [store.root / "new" / "page.html"]) as temporary_path:
        temporary_path.write_text("quote")
    assert (tmp_path / "export").stat().st_mode & 0o077 == 0
