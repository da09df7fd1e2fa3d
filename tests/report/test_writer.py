import errno
import os
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from lmaudit.errors import UserError
from lmaudit.report.figures import Chart
from lmaudit.report.page import render_page
from lmaudit.report.writer import write_directory
from lmaudit.specs.redaction import redact_paths


class TextFigure:
    """A figure whose files hold `text`, in place of a slow Matplotlib one."""

    def __init__(self, text):
        self.text = text

    def savefig(self, buffer, **_):
        buffer.write(self.text.encode())

    def get_figwidth(self):
        return 1

    def set_layout_engine(self, engine):
        pass


def write_version(directory, version, table="effects"):
    page = render_page("report.html", "base.html", title=version, subtitle="")["report.html"]
    page += f'<figure class="table" id="{table}"><figure class="chart" id="curve"><!--chart:curve-->'
    files = {"report.html": page, "runs.csv": f"condition,arm,seed,{version}", f"tables/{table}.csv": version}
    return write_directory(
        directory, "report.html", files, {"curve": lambda: Chart("curve", TextFigure(version), version)}
    )


def read_files(directory):
    paths = (path for path in directory.rglob("*") if path.is_file() and path.suffix != ".lock")
    return {str(path.relative_to(directory)): path.read_text() for path in paths}


@pytest.mark.parametrize("has_manifest", [True, False])
def test_only_lmaudit_files_are_replaced_or_deleted(tmp_path, has_manifest):
    write_version(tmp_path, "old", table="sweep")
    if not has_manifest:
        (tmp_path / ".report.html.json").unlink()
    user_files = dict.fromkeys(
        ["figures/mine.pdf", "tables/mine.csv", "tables/drafts/sweep.csv", "a.md"], "mine"
    )
    for name, text in user_files.items():
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text(text)
    write_version(tmp_path, "new")
    files = read_files(tmp_path)
    assert user_files.items() <= files.items()
    assert "tables/sweep.csv" not in files
    assert files["tables/effects.csv"] == "new"


def test_name_collision_with_user_file_writes_nothing(tmp_path):
    (tmp_path / "runs.csv").write_text("mine")
    with pytest.raises(UserError, match=r"would replace .*runs\.csv"):
        write_version(tmp_path, "new")
    assert read_files(tmp_path) == {"runs.csv": "mine"}


def test_deleted_and_edited_files_are_restored_and_the_edit_is_kept(tmp_path):
    write_version(tmp_path, "old")
    expected = read_files(tmp_path)
    (tmp_path / "figures/curve.png").unlink()
    (tmp_path / "tables/effects.csv").write_text("mine")
    write_version(tmp_path, "old")
    (copy,) = tmp_path.glob("tables/effects.edited-*.csv")
    assert read_files(tmp_path) == expected | {f"tables/{copy.name}": "mine"}


@pytest.mark.parametrize("operation", ["fsync", "replace"])
def test_failure_at_any_write_leaves_the_old_report(tmp_path, monkeypatch, operation):
    write_version(tmp_path, "old", table="sweep")
    expected, original = read_files(tmp_path), getattr(os, operation)
    remaining_calls = 0

    def fail_once(*arguments):
        nonlocal remaining_calls
        remaining_calls -= 1
        if remaining_calls == 0:
            raise OSError(errno.ENOSPC, "No space left on device")
        return original(*arguments)

    monkeypatch.setattr(os, operation, fail_once)
    for failing_call in range(1, 100):
        remaining_calls = failing_call
        try:
            write_version(tmp_path, "new")
            break
        except OSError:
            assert read_files(tmp_path) == expected
    assert failing_call > 6
    assert read_files(tmp_path)["figures/curve.pdf"] == "new"


def test_failed_redraw_leaves_the_old_report(tmp_path, monkeypatch):
    write_version(tmp_path, "old")
    expected = read_files(tmp_path)
    monkeypatch.setattr(TextFigure, "savefig", lambda *_, **__: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        write_version(tmp_path, "new")
    assert read_files(tmp_path) == expected


def test_concurrent_writers_all_succeed_and_leave_one_version(tmp_path):
    with ThreadPoolExecutor(4) as executor:
        list(executor.map(lambda version: write_version(tmp_path, version), "aabbcc"))
    files = read_files(tmp_path)
    assert files["runs.csv"][-1] == files["tables/effects.csv"] == files["figures/curve.png"]


def test_redaction_removes_directories_and_keeps_paths_distinct(tmp_path, monkeypatch):
    for name in ("secret, one", "secret (two)", "project"):
        (tmp_path / name).mkdir()
    monkeypatch.chdir(tmp_path / "project")
    first, second = (
        redact_paths(f"x=['{tmp_path}/{name}/t.json']") for name in ("secret, one", "secret (two)")
    )
    assert first != second
    assert "secret" not in first + second
    assert first.endswith("/t.json']")
    assert redact_paths({"path": [Path.cwd() / "a/b.json"]}) == {"path": ["./a/b.json"]}
    unchanged = r"MB/s, 1 / 2, org/model, https://example.org/a/b, [\r\n/]*, ./a/b, </td>"
    assert redact_paths(unchanged) == unchanged
