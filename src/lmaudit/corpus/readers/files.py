"""Find the data files that a path names, and get their formats from their suffixes."""

import glob
import json
import os
import re
from collections.abc import Iterator, Sequence
from functools import cache
from pathlib import Path

from lmaudit.corpus.readers.limits import MAX_DIRECTORY_DEPTH
from lmaudit.errors import UserError
from lmaudit.specs.corpus import Format

FORMATS: dict[str, Format] = {
    **dict.fromkeys((".jsonl", ".ndjson", ".jsonlines"), "jsonl"),
    **dict.fromkeys((".csv", ".tsv"), "csv"),
    **dict.fromkeys((".parquet", ".pq"), "parquet"),
    **dict.fromkeys((".arrow", ".feather"), "arrow"),
    **dict.fromkeys((".wet", ".warc"), "warc"),
    ".json": "json",
}
COMPRESSIONS = {".gz": "gzip", ".xz": "xz", ".bz2": "bzip2", ".zst": "Zstandard", ".zstd": "Zstandard"}
UNSUPPORTED_SUFFIXES = {
    *(".zip", ".tar", ".tgz", ".7z", ".rar", ".pdf", ".doc", ".docx", ".xls", ".xlsx", ".ods", ".epub")
}
_SYSTEM_NAMES = {"__macosx", "__pycache__", "thumbs.db", "desktop.ini"}
_METADATA_STEMS = {"readme", "license", "licence"}
_DATASETS_METADATA = {"dataset_info.json", "dataset_infos.json", "dataset_dict.json", "state.json"}
_DATASETS_CACHE = re.compile(r"cache-[0-9a-f]{16}\w*\.arrow|tmp\w{8}")


def strip_compression_suffix(path: Path) -> Path:
    return path.with_suffix("") if path.suffix.lower() in COMPRESSIONS else path


def get_format_suffix(path: Path) -> str:
    return strip_compression_suffix(path).suffix.lower()


def get_file_format(path: Path) -> Format:
    return FORMATS.get(get_format_suffix(path), "text")


def escape_name(path: str | Path) -> str:
    """Return `path` with backslash escapes for any bytes that are not UTF-8, so that it can be stored."""
    return str(path).encode(errors="surrogateescape").decode(errors="backslashreplace")


def is_hidden(path: Path) -> bool:
    return path.name.startswith((".", "~$")) or path.name.lower() in _SYSTEM_NAMES


def is_metadata(path: Path) -> bool:
    """True for a README, a licence, the JSON files of `datasets`, and markers such as Spark's `_SUCCESS`."""
    is_marker = path.name.startswith("_") and not path.suffix
    return is_marker or path.stem.lower() in _METADATA_STEMS or path.name in _DATASETS_METADATA


def find_files(
    location: str | os.PathLike[str], output_directory: Path | None = None, keep_metadata: bool = False
) -> list[Path]:
    """Return the sorted files of the file, directory or glob `location`, except any in `output_directory`."""
    path = Path(location).expanduser()
    try:
        matches = [path] if path.exists() else sorted(map(Path, glob.glob(str(path), recursive=True)))  # noqa: PTH207
    except RecursionError:
        raise _build_depth_error(path) from None
    if not matches:
        raise UserError(f"There is no file or directory at {path.absolute()}. Check the path.")
    if path.resolve() == output_directory:
        raise UserError(
            f"{path} is also output_dir, so results would be read as text. Choose another output_dir."
        )
    if output_directory is not None and not path.resolve().is_relative_to(output_directory):
        matches = [match for match in matches if not match.resolve().is_relative_to(output_directory)]
    paths: list[Path] = []
    for match in matches:
        if match.is_dir():
            paths += _walk_directory(match, {output_directory})
        elif not match.is_file():
            raise UserError(f"{match} is not a regular file, so it cannot be hashed. Save it as one.")
        elif match == path or not is_hidden(match):
            paths.append(match)
    if paths != [path] and not keep_metadata:
        paths = _remove_metadata(remove_datasets_caches(paths))
    if not paths:
        raise UserError(f"{path.absolute()} holds no files, or only hidden or cache files. Check the path.")
    return sorted(set(paths))


def _walk_directory(directory: Path, visited: set[Path | None], depth: int = 0) -> Iterator[Path]:
    """Yield the files under `directory`, following symlinks. A broken one is yielded, and fails on open."""
    if depth > MAX_DIRECTORY_DEPTH:
        raise _build_depth_error(directory.parents[depth - 1])
    visited.add(directory.resolve())
    for path in sorted(directory.iterdir()):
        if is_hidden(path):
            continue
        if path.is_file() or not path.exists():
            yield path
        elif path.is_dir() and path.resolve() not in visited:
            yield from _walk_directory(path, visited, depth + 1)


def _build_depth_error(path: Path) -> UserError:
    return UserError(
        f"{path} has directories nested more than {MAX_DIRECTORY_DEPTH} deep, which is the limit. "
        "Move the files up, or remove those directories."
    )


def _remove_metadata(paths: list[Path]) -> list[Path]:
    """Return `paths` without metadata if all the others are record files, and otherwise unchanged."""
    data_paths = [path for path in paths if not is_metadata(path)]
    return data_paths if data_paths and all(get_format_suffix(p) in FORMATS for p in data_paths) else paths


def remove_datasets_caches(paths: Sequence[Path]) -> list[Path]:
    """Return `paths` without the caches and stale shards in directories that `datasets` wrote."""
    read_shard_names = cache(_read_shard_names)

    def is_cache(path: Path) -> bool:
        if _DATASETS_CACHE.fullmatch(path.name) and path.with_name("dataset_info.json").exists():
            return True
        shard_names = read_shard_names(path.parent) if path.suffix == ".arrow" else None
        return shard_names is not None and path.name not in shard_names

    return [path for path in paths if not is_cache(path)]


def _read_shard_names(directory: Path) -> set[str] | None:
    """Return the files that `save_to_disk` listed in `directory`; None if it did not write there."""
    try:
        state = json.loads((directory / "state.json").read_bytes())
        names = {entry["filename"] for entry in state["_data_files"]}
    except FileNotFoundError, ValueError, KeyError, TypeError, RecursionError:
        return None
    if missing := sorted(name for name in map(str, names) if not (directory / name).exists()):
        raise UserError(f"{directory / 'state.json'} lists {missing[0]}, which is missing. Copy it again.")
    return names
