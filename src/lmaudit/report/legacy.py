"""Identify lmaudit's files in a report directory that has no manifest, as those of 0.1.0 and 0.2.0."""

import json
import re
from contextlib import suppress
from pathlib import Path

_CURVE_HEADER = b"vocab_size,tokens,corpus_bits,"
_PAGE_PREFIX = (
    b'<!doctype html>\n<html lang="en">\n<head>\n<meta charset="utf-8">\n'
    b'<meta name="viewport" content="width=device-width, initial-scale=1">\n<link rel="icon" href="data:,">'
)
# For each main file: the names that its report can have, and the first bytes of each.
_PREFIXES = {
    "report.html": {
        "report.html": _PAGE_PREFIX,
        "runs.csv": b"condition,arm,seed,",
        "metrics.csv": b"name,text,vocab_size,",
    },
    "leaderboard.html": {
        "leaderboard.html": _PAGE_PREFIX,
        "leaderboard.csv": b"name,author,rank,",
        "leaderboard.json": b'{\n "format_version": 1,\n "lmaudit"',
    },
    "mdl.png": {"mdl.csv": b"name,fit_bytes,mdl_vocab,", "curve.csv": _CURVE_HEADER},
}


def find_legacy_files(directory: Path, main_file: str) -> dict[str, str | None]:
    """Return the relative paths of the report of `main_file`, each with its checksum if one was stored."""
    names = [
        name for name, prefix in _PREFIXES.get(main_file, {}).items() if _has_prefix(directory / name, prefix)
    ]
    page_name = "mdl.html" if main_file == "mdl.png" else main_file
    if _has_prefix(directory / page_name, _PAGE_PREFIX):
        # A copy of a report can lack the hidden manifest. Its page links to each of its files.
        page = (directory / page_name).read_text("utf-8", "replace")
        names += [page_name, *re.findall(r'<a href="(?:\./)?((?:\w+/)?\w[\w.-]*)"', page)]
    checksums = {}
    if "mdl.csv" in names:
        names += ["mdl.md", "mdl.tex", "mdl.pdf", "mdl.png", *_find_curves(directory, "curve")]
    if "leaderboard.html" in names and 'id="lines"' in (directory / main_file).read_text("utf-8", "replace"):
        names += ["lines.pdf", "lines.png"]
    if "report.html" in names and "metrics.csv" not in names:
        page = (directory / main_file).read_text("utf-8", "replace")
        for stem in re.findall(r'<figure class="table" id="(\w+)"', page):
            names += [f"tables/{stem}.{suffix}" for suffix in ("csv", "md", "tex")]
            names += _find_curves(directory, f"tables/{stem}-curve")
        for stem in re.findall(r'<figure class="chart" id="(\w+)"', page):
            names += [f"figures/{stem}.pdf", f"figures/{stem}.png"]
    if "runs.csv" in names and not (directory / main_file).exists():
        # Without the page, a table is recognized by its three formats.
        for path in directory.glob("tables/*.tex"):
            formats = [f"tables/{path.stem}.{suffix}" for suffix in ("csv", "md", "tex")]
            names += formats if all((directory / name).is_file() for name in formats) else []
    if "runs.csv" in names:
        with suppress(FileNotFoundError, ValueError, TypeError):
            stored = dict(json.loads((directory / "figures/checksums.json").read_bytes()))
            checksums = {f"figures/{Path(name).name}": checksum for name, checksum in stored.items()}
            names.append("figures/checksums.json")
    return dict.fromkeys(names) | checksums


def _find_curves(directory: Path, stem: str) -> list[str]:
    names = (path.relative_to(directory).as_posix() for path in directory.glob(f"{stem}-*.csv"))
    numbered = (name for name in names if re.fullmatch(rf"{stem}-\d+\.csv", name))
    return [name for name in numbered if _has_prefix(directory / name, _CURVE_HEADER)]


def _has_prefix(path: Path, prefix: bytes) -> bool:
    if not path.is_file():
        return False
    with path.open("rb") as file:
        return file.read(len(prefix)) == prefix
