"""Recognize, from a file's first bytes, content that would be misread under the file's name."""

import json
import re
from pathlib import Path
lazy import tarfile

from lmaudit.corpus.readers.files import UNSUPPORTED_SUFFIXES, get_format_suffix
from lmaudit.errors import UserError
from lmaudit.specs.corpus import SEPARATOR_NAMES, ReadingSpec

SIGNATURE_BYTES = 1 << 12
SAMPLE_CHARACTERS = 1 << 19

_COMPRESSION_SIGNATURES = {
    "gzip": re.compile(rb"\x1f\x8b\x08"),
    "xz": re.compile(rb"\xfd7zXZ\0"),
    "bzip2": re.compile(rb"BZh[1-9]1AY&SY"),
    "Zstandard": re.compile(rb"\x28\xb5\x2f\xfd"),
}
_UNSUPPORTED_SIGNATURES = _COMPRESSION_SIGNATURES | {
    "ZIP": re.compile(rb"PK\x03\x04"),
    "7z": re.compile(rb"7z\xbc\xaf"),
    "RAR": re.compile(rb"Rar!\x1a\x07"),
    "LZ4": re.compile(rb"\x04\x22\x4d\x18"),
    "PDF": re.compile(rb"%PDF-\d\.\d[\r\n]"),
    "SQLite": re.compile(rb"SQLite format 3\0"),
    "Microsoft Office": re.compile(rb"\xd0\xcf\x11\xe0"),
}
_COLUMNAR_SIGNATURES = {
    "parquet": re.compile(rb"PAR1\x15"),
    "arrow": re.compile(rb"ARROW1\0\0|\xff{4}..\0\0", re.DOTALL),
}
_LFS_POINTER = re.compile(
    rb"version https://git-lfs\S+\s+(ext-\S+ \S+\s+)*oid sha256:[0-9a-f]{64}\s+size \d+\s*"
)
_WARC_HEADER = re.compile(r"WARC/\d\.\d+\r?\n([\w-]+:.*\n)+\r?\n")
_JSON_START = re.compile(r"\s*(\[\s*)?(?=\{)")
_PROSE_SUFFIXES = {".txt", ".text", ".md", ".rst", ".log"}
_CONTROL_BYTES = bytes(range(0x20))


def detect_compression(head: bytes) -> str | None:
    return next((name for name, pattern in _COMPRESSION_SIGNATURES.items() if pattern.match(head)), None)


def reject_lfs_pointer(path: Path, head: bytes) -> None:
    if _LFS_POINTER.fullmatch(head):
        raise UserError(f"{path} is a Git LFS pointer, not the data. Run `git lfs pull` in its repository.")


def reject_binary(path: Path, head: bytes) -> None:
    """Raise `UserError` if `head`, the first decompressed bytes of `path`, starts a binary format."""
    for name, pattern in _COLUMNAR_SIGNATURES.items():
        if pattern.match(head):
            raise UserError(f"{path} is in the {name.title()} format. Set corpus.format={name} to read it.")
    names = [name for name, pattern in _UNSUPPORTED_SIGNATURES.items() if pattern.match(head)]
    if names or _is_tar_header(head[:512]):
        raise _build_unsupported_error(path, names[0] if names else "tar archive")


def reject_unsupported_suffix(path: Path) -> None:
    if (suffix := get_format_suffix(path)) in UNSUPPORTED_SUFFIXES:
        raise _build_unsupported_error(path, suffix)


def _build_unsupported_error(path: Path, format_name: str) -> UserError:
    return UserError(
        f"{path} is a {format_name} file, which lmaudit does not read. Unpack it or save it as text, "
        "JSON Lines, JSON, CSV, Parquet or Arrow; or name only the other files with a glob."
    )


def _is_tar_header(block: bytes) -> bool:
    if b"\0" not in block:
        return False
    try:
        tarfile.TarInfo.frombuf(block, "utf-8", "surrogateescape")
    except tarfile.HeaderError:
        return False
    return True


def detect_wide_encoding(head: bytes) -> str | None:
    """Return the UTF-16 or UTF-32 codec of `head` if it would also decode, wrongly, as an 8-bit encoding.

    In most alphabets, the high byte of a code unit is a control character.
    """
    if len(head) < 8:
        return None
    for width in (4, 2):
        for order, low_offset in (("le", 0), ("be", width - 1)):
            low, high = head[low_offset::width], head[width - 1 - low_offset :: width]
            other_count = len(high.translate(None, _CONTROL_BYTES))
            if width == 4:
                is_wide = not any(high) and not any(head[2 - low_offset // 3 :: 4])
            else:
                is_wide = (
                    other_count <= 0.3 * len(high) and len(high.translate(None, b"\t\n\r")) > other_count
                )
            if is_wide and low.count(0) <= 0.25 * len(low):
                return f"utf-{8 * width}-{order}"
    return None


def reject_structured_text(path: Path, sample: str, reading: ReadingSpec) -> None:
    """Raise `UserError` if `sample`, the start of a file that is text by default, consists of records."""
    if _WARC_HEADER.match(sample) and "WARC-Record-ID:" in sample:
        problem, setting = "holds WARC or WET records", "format=warc"
    elif json_format := _detect_json_format(path, sample, reading.text_field):
        problem, setting = "holds JSON records", f"format={json_format}"
    elif not reading.separator and (name := _detect_separator(sample)):
        problem, setting = f"holds documents separated by {SEPARATOR_NAMES[name]}", f"separator={name}"
    else:
        return
    raise UserError(
        f"{path} {problem}. Set corpus.{setting} to read them as documents, or corpus.format=text to count "
        "that syntax as text."
    )


def _detect_json_format(path: Path, sample: str, text_field: str) -> str | None:
    if not (start := _JSON_START.match(sample)):
        return None
    is_truncated = len(sample) == SAMPLE_CHARACTERS
    try:
        first_record, end = json.JSONDecoder().raw_decode(sample, start.end())
    except ValueError, RecursionError:
        # The first record may be longer than the sample.
        return "json" if is_truncated and f'"{text_field}":' in sample[:SIGNATURE_BYTES] else None
    has_text_field = text_field.partition(".")[0].casefold() in map(str.casefold, first_record)
    if start[1]:
        return "json" if has_text_field and (is_truncated or sample.rstrip().endswith("]")) else None
    if "\n" in sample[start.end() : end]:
        return "json" if has_text_field and sample[end:].lstrip()[:1] in ("", "{") else None
    lines = [stripped for line in sample.split("\n") if (stripped := line.strip())]
    # The last line may be truncated, and a few others may be bad rows.
    record_count = sum(line.startswith("{") for line in lines)
    has_many_records = len(lines) >= (10 if get_format_suffix(path) in _PROSE_SUFFIXES else 2)
    return "jsonl" if record_count >= 0.95 * len(lines) and (has_text_field or has_many_records) else None


def _detect_separator(sample: str) -> str | None:
    """Return the name of a marker that occurs twice between texts, and not as a quoted or inline word."""
    for name, marker in SEPARATOR_NAMES.items():
        if marker not in sample:
            continue
        escaped = re.escape(marker)
        pattern = rf"(?m)^ *{escaped}\s*$"
        # The shorter markers are also HTML tags and common in prose, so they count only as a whole line.
        if marker.startswith("<|"):
            pattern += rf"""|^{escaped}(?=\w)|(?<=[^\s"'`(\[]){escaped}(?=\w|\s*$)|(?<=[.!?] ){escaped}\s"""
        if len(re.findall(pattern, sample)) >= 2:
            return name
    return None
