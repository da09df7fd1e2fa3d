"""Write any report: files and figures in, directory out.

A manifest beside the report lists its files with their checksums. It decides whether the report is up to
date, and which files may be replaced or deleted.
"""

import json
import shutil
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from importlib.metadata import version
from pathlib import Path

import xxhash
from filelock import FileLock
from rich.table import Table as TerminalTable

from lmaudit.errors import UserError
from lmaudit.progress import log
from lmaudit.report.figures import PHONE_WIDTH, Chart, draw_stacked
from lmaudit.report.legacy import find_legacy_files
from lmaudit.report.page import EmbeddedChart, embed_charts
from lmaudit.report.tables import Table
from lmaudit.store import compute_cache_key, hash_file, remove, write_atomically, write_text

type Drawings = Mapping[str, Callable[[], Chart]]
"""The function that draws each figure, by the figure's name."""
type Files = Mapping[str, str | Callable[[Path], object]]
"""By relative path: the text of each file, or a function that writes the file with `write_atomically`."""

DRAWING_CODE = Path(__file__).parent


@dataclass(frozen=True)
class Report:
    page: Path
    runs_csv: Path
    tables: Sequence[Table]
    """The tables that may go to a logger: no absolute path, and no file name, field or text of the corpus."""
    view: Sequence[TerminalTable | str]
    """The findings for a terminal."""


def copy_file(source: Path, target: Path) -> None:
    """Copy `source` into a report, where it is no more readable than it was."""
    with write_atomically(target, [source]) as temporary_path:
        shutil.copyfile(source, temporary_path)


def write_directory(
    directory: str | Path,
    main_file: str,
    files: Files,
    drawings: Drawings | None = None,
    *,
    figure_directory: str = "figures",
    figure_data: object = None,
) -> Path:
    """Replace the report in `directory` that `main_file` identifies, and return the path of `main_file`.

    Either all files are replaced or none is. Drawing is slow, so an intact report is kept while the text in
    `files` and `figure_data` are unchanged. `figure_data` is JSON for all else that determines the report.
    """
    directory = Path(directory).expanduser().resolve()
    directory.mkdir(parents=True, exist_ok=True)
    manifest_name, staging = f".{main_file}.json", directory / ".report.partial"
    key = _compute_key(files, [figure_data, list(drawings or {})])
    with FileLock(directory / ".report.lock"):
        stored_key, stored_checksums = _read_manifest(directory / manifest_name, main_file)
        remove(staging)
        if stored_key == key and all(
            _get_checksum(directory / name) == stored_checksums[name] for name in stored_checksums
        ):
            return directory / main_file
        try:
            checksums = _stage_files(staging / "new", files, drawings or {}, figure_directory)
            write_text(
                staging / "new" / manifest_name, json.dumps({"key": key, "files": checksums}, indent=1)
            )
            obsolete = [
                name
                for name in stored_checksums.keys() - checksums.keys()
                if _get_checksum(directory / name) == stored_checksums[name]
            ]
            edited = _stage_edited_files(directory, staging / "new", stored_checksums, checksums)
            _commit_files(directory, staging, [*edited, *checksums, *obsolete, manifest_name])
        finally:
            remove(staging)
    for name in edited:
        log.warning("A report file was edited or damaged. That version is kept as %s", directory / name)
    return directory / main_file


def _compute_key(files: Files, figure_data: object) -> str:
    """Return a hash of the content and the drawing code, which can change within one version."""
    texts = {name: content if isinstance(content, str) else None for name, content in files.items()}
    code = [
        _get_checksum(path) for path in sorted(DRAWING_CODE.rglob("*")) if path.suffix in (".py", ".html")
    ]
    return compute_cache_key(
        {"content": json.dumps([texts, figure_data, code, version("lmaudit")], default=str)}
    )


def _get_checksum(path: Path) -> str | None:
    return hash_file(path, xxhash.xxh3_128) if path.is_file() else None


def _read_manifest(path: Path, main_file: str) -> tuple[str | None, dict[str, str | None]]:
    """Return the key of the existing report, and the checksum of each file that lmaudit wrote for it."""
    try:
        manifest = json.loads(path.read_bytes())
        return manifest["key"], dict(manifest["files"])
    except FileNotFoundError, ValueError, KeyError, TypeError:
        names = find_legacy_files(path.parent, main_file)
        return None, {name: checksum or _get_checksum(path.parent / name) for name, checksum in names.items()}


def _stage_files(
    staged: Path, files: Files, drawings: Drawings, figure_directory: str
) -> dict[str, str | None]:
    """Write the complete report in `staged`, and return the checksum of each file."""
    charts = {}
    for name, draw in drawings.items():
        chart = draw()
        chart.save(staged / figure_directory)
        is_wide = chart.figure.get_figwidth() > PHONE_WIDTH
        charts[name] = EmbeddedChart(chart, draw_stacked(draw) if is_wide else None)
    for name, content in files.items():
        if isinstance(content, str):
            is_page = name.endswith(".html")
            write_text(staged / name, embed_charts(content, charts, figure_directory) if is_page else content)
        else:
            content(staged / name)
    paths = sorted(path for path in staged.rglob("*") if path.is_file())
    return {path.relative_to(staged).as_posix(): _get_checksum(path) for path in paths}


def _stage_edited_files(
    directory: Path,
    staged: Path,
    stored_checksums: Mapping[str, str | None],
    checksums: Mapping[str, str | None],
) -> list[str]:
    """Stage a copy of each report file that changed after lmaudit wrote it, and return the copies' names.

    Raise UserError if the report would overwrite a file that lmaudit never wrote.
    """
    copies = []
    for name, checksum in checksums.items():
        path = directory / name
        current = _get_checksum(path)
        if not path.exists() or (current and current in (checksum, stored_checksums.get(name))):
            continue
        if not current or name not in stored_checksums:
            raise UserError(
                f"The report would replace {path}, which lmaudit did not write. "
                "Move it, or write the report to another directory."
            )
        copies.append(str(Path(name).with_stem(f"{path.stem}.edited-{current[:8]}")))
        with write_atomically(staged / copies[-1]) as temporary_path:
            shutil.copy2(path, temporary_path)
    return copies


def _commit_files(directory: Path, staging: Path, names: Sequence[str]) -> None:
    """Move each of `names` from `staging/new` into `directory`, or delete it there if it is not staged.

    Backups and directories are created first, so both the commit and its rollback need no disk space.
    """
    backups = {name: staging / str(index) for index, name in enumerate(names)}
    for name, backup in backups.items():
        (directory / name).parent.mkdir(exist_ok=True)
        if (directory / name).exists():
            with write_atomically(backup) as temporary_path:
                shutil.copy2(directory / name, temporary_path)
    with ExitStack() as rollback:
        for name, backup in backups.items():
            rollback.callback(_replace_or_delete, backup, directory / name)
            _replace_or_delete(staging / "new" / name, directory / name)
        rollback.pop_all()


def _replace_or_delete(source: Path, target: Path) -> None:
    if source.exists():
        source.replace(target)
    else:
        target.unlink(missing_ok=True)
