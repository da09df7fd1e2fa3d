"""Parse CSV and TSV in the dialects that people and spreadsheets write. Cells are never converted."""

import csv
import re
from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass
from itertools import chain, islice
from pathlib import Path
from typing import Any, NamedTuple, TextIO

from lmaudit.corpus.readers import limits
from lmaudit.corpus.readers.limits import BadRowError, ReadTotals
from lmaudit.corpus.readers.streams import open_text, read_lines
from lmaudit.errors import UserError
from lmaudit.specs.corpus import ReadingSpec

HEADER_LINES = 50
FENCE = re.compile(r"(`{3,}|~{3,}) ?\w*[,;\t]*")
_DELIMITERS = ",\t;|"
# A table of one column has no delimiter, and its cells may contain any of these unquoted.
_NO_DELIMITER = "\ud800"


class TableRow(NamedTuple):
    line: int
    """Where the row starts in the file, from 1."""
    cells: dict[str, str]
    """By `normalize_column_name` of the header."""


class _Header(NamedTuple):
    line: int
    delimiter: str
    names: list[str]
    is_fenced: bool = False
    """True if a Markdown code fence opens above it."""


def normalize_column_name(name: str) -> str:
    """Return a key that is equal for `Source URL`, `source-url` and `source_url`."""
    return re.sub(r"[\s_-]+", "_", name.strip().casefold())


def list_names(names: Iterable[str]) -> str:
    quoted_names = [repr(name if len(name) <= 40 else f"{name[:37]}...") for name in islice(names, 31)]
    return ", ".join(quoted_names[:30] + ["..."] * len(quoted_names[30:])) or "none"


def match_field(names: Collection[str], name: str, setting: str, source_location: str) -> str:
    """Return `name` if it is in `names`, or else the only one of them that normalizes to the same."""
    if name in names:
        return name
    matches = [other for other in names if normalize_column_name(other) == normalize_column_name(name)]
    if len(matches) != 1:
        raise UserError(
            f"{source_location} has no field '{name}'. It has: {list_names(names)}. "
            f"Choose with corpus.{setting}=NAME."
        )
    return matches[0]


def read_table(
    path: str | Path,
    required: Collection[str],
    *,
    encoding: str = "utf-8",
    encoding_setting: str | None = None,
) -> Iterator[TableRow]:
    """Yield the non-blank rows below the first line that names all `required` columns.

    A row may omit its last cells. Messages name `encoding_setting`.
    """
    with open_text(Path(path), encoding, ReadTotals(), encoding_setting) as text:
        for row in _parse_rows(text, Path(path), required, "Add the column, or correct the header.", None):
            if isinstance(row, BadRowError):
                raise row
            yield row


def parse_csv(path: Path, reading: ReadingSpec, totals: ReadTotals) -> Iterator[tuple[Any, int]]:
    """Yield the fields that `reading` names of each row of `path`, or its `BadRowError`, with its line."""
    fields = reading.get_field_names()
    keys = {name: normalize_column_name(name) for name in fields.values()}
    advice = f"Choose with {' and '.join(f'corpus.{setting}=NAME' for setting in fields)}."
    with open_text(path, reading.encoding, totals, escape_errors=reading.skip_bad_rows) as text:
        for row in _parse_rows(text, path, keys, advice, reading):
            if isinstance(row, BadRowError):
                yield row, 0
            else:
                yield row.cells | {name: row.cells[key] for name, key in keys.items()}, row.line


def _parse_rows(
    text: TextIO, path: Path, required: Collection[str], advice: str, reading: ReadingSpec | None
) -> Iterator[TableRow | BadRowError]:
    """Yield the rows of `text`. `advice` ends the message about a missing column.

    `reading` is None for a table other than a corpus: it always uses quoting, and may have short rows.
    """
    csv.field_size_limit(limits.MAX_DOCUMENT_BYTES)
    lines = read_lines(text, path)
    header = _find_header(path, lines, required, advice)
    if header.delimiter == _NO_DELIMITER:
        header, lines = _skip_title(header, lines, required)
    keys = [normalize_column_name(name) for name in header.names]
    width = max(index for index, key in enumerate(keys, 1) if key)
    uses_quoting = reading is None or reading.quoting
    row_lines: list[str] = []
    reader = csv.reader(
        _record_lines(lines, row_lines),
        delimiter=header.delimiter,
        quoting=csv.QUOTE_MINIMAL if uses_quoting else csv.QUOTE_NONE,
        skipinitialspace=len(keys) > 1 and all(name.startswith(" ") for name in header.names[1:]),
        strict=True,
    )
    quote_usage = _QuoteUsage(path) if reading and uses_quoting and header.delimiter == "\t" else None
    while True:
        line = header.line + reader.line_num + 1
        row_lines.clear()
        try:
            cells = next(reader)
        except StopIteration:
            return
        except csv.Error as error:
            message = (
                f'{path} line {line} is not valid CSV ({error}). Close the quote, and write " as "" inside a '
                f"quoted cell.{' If the file uses no quoting, set corpus.quoting=false.' * bool(reading)}"
            )
            # An unclosed quote consumes the following rows, whose number is then unknown.
            if len(row_lines) > 1:
                raise UserError(message) from None
            yield BadRowError(message)
            continue
        if (header.is_fenced or width > 1) and FENCE.fullmatch(row_lines[0].strip()):
            _check_text_after_fence(path, line, lines, header)
            return
        if not any(map(str.strip, cells)) or (width > 1 and _is_repeated_header(cells, header)):
            continue
        if quote_usage:
            quote_usage.check_row(cells, "".join(row_lines), line)
        if any(map(str.strip, cells[width:])) or (len(cells) < width and reading):
            yield BadRowError(
                f"{path} line {line} has {len(cells)} cell(s), and the header has {width}. "
                f"Put quotes around a cell that holds {header.delimiter!r} or a line break, "
                "and remove any line that is not a row."
            )
        else:
            yield TableRow(line, dict(zip(keys, chain(cells, [""] * width), strict=False)))


def _record_lines(lines: Iterable[str], consumed: list[str]) -> Iterator[str]:
    for line in lines:
        consumed.append(line)
        yield line


def _check_text_after_fence(path: Path, fence_line: int, lines: Iterable[str], header: _Header) -> None:
    """Raise `UserError` if rows could follow a Markdown fence. Prose after a fenced table is ignored."""
    for line in filter(None, map(str.strip, lines)):
        is_row = len(header.names) > 1 and line.count(header.delimiter) > line.count(f"{header.delimiter} ")
        if is_row or FENCE.fullmatch(line) or not header.is_fenced:
            raise UserError(
                f"{path} line {fence_line} is a Markdown fence, and more rows follow. Remove the fences."
            )


@dataclass
class _QuoteUsage:
    """Detects a TSV file that has quotation marks as text, where parsing them as quoting would drop them."""

    path: Path
    literal_line: int = 0
    """A line with `"` inside an unquoted cell, which no writer that quotes produces."""
    stripped_line: int = 0
    """A line with a cell that lost its quotation marks and did not need them."""

    def check_row(self, cells: list[str], raw_text: str, line: int) -> None:
        offset = 0
        for cell in cells if '"' in raw_text else ():
            if raw_text.startswith('"', offset):
                offset += cell.count('"') + 2
                is_merged_rows = "\t" in cell and "\n" in cell
                if is_merged_rows or not re.search(r'["\t\r\n]', cell):
                    self.stripped_line = self.stripped_line or line
            elif '"' in cell:
                self.literal_line = self.literal_line or line
            offset += len(cell) + 1
        if self.literal_line and self.stripped_line:
            raise UserError(
                f'{self.path} line {self.literal_line} has " inside an unquoted cell, so the file seems not '
                f"to use quoting, and line {self.stripped_line} would lose its quotation marks. Set "
                f"corpus.quoting=false to keep them, or quote the cell on line {self.literal_line}."
            )


def _find_header(path: Path, lines: Iterator[str], required: Collection[str], advice: str) -> _Header:
    expected_keys = [normalize_column_name(name) for name in required]
    candidates: list[_Header] = []
    for line_number, line in enumerate(islice(lines, HEADER_LINES), 1):
        header = _parse_header(line_number, line, required)
        # Below a line with as many filled cells, a cell that says `text` is a value and not a column's name.
        is_row = any(
            (above.line + 1, above.delimiter) == (line_number, header.delimiter)
            and 1 < _count_filled(header) == _count_filled(above)
            for above in candidates[-1:]
        )
        if _has_columns(header, required) and _count_filled(header) and not is_row:
            keys = [normalize_column_name(name) for name in header.names]
            if duplicates := [key for key in expected_keys if keys.count(key) > 1]:
                raise UserError(
                    f"{path} line {line_number} has two columns named '{duplicates[0]}'. Rename one."
                )
            fence_count = sum(bool(FENCE.fullmatch(above.names[0].strip())) for above in candidates)
            header = header._replace(is_fenced=fence_count % 2 == 1)
            return header if len(keys) > 1 else header._replace(delimiter=_NO_DELIMITER)
        if _count_filled(header):
            candidates.append(header)
    if not candidates:
        raise UserError(f"{path} is empty. It needs a header with {list_names(required)}, then the rows.")
    widths = [len(header.names) for header in candidates]
    best_candidate = next(
        (h for h in candidates if _count_filled(h) >= max(widths, key=widths.count)), candidates[0]
    )
    missing = [
        name
        for name in required
        if normalize_column_name(name) not in map(normalize_column_name, best_candidate.names)
    ]
    if not missing:
        raise UserError(
            f"{path} line {best_candidate.line} could be a row or the header. Remove the lines above it."
        )
    raise UserError(
        f"{path} has no column {list_names(missing)}. Line {best_candidate.line} has: "
        f"{list_names(best_candidate.names)}. {advice}"
    )


def _skip_title(
    header: _Header, lines: Iterator[str], required: Collection[str]
) -> tuple[_Header, Iterator[str]]:
    """Return the header and the lines after it. A lone `Reviews` is a title if `id,reviews` follows."""
    lookahead = []
    for line_number, line in enumerate(islice(lines, HEADER_LINES), header.line + 1):
        lookahead.append(line)
        below = _parse_header(line_number, line, required)
        # Commas in a sentence have spaces after them.
        if len(below.names) > 1 and _has_columns(below, required) and ", " not in line:
            return below._replace(is_fenced=header.is_fenced), lines
        if _count_filled(below):
            break
    return header, chain(lookahead, lines)


def _parse_header(line_number: int, line: str, required: Collection[str]) -> _Header:
    """Return `line` split at the delimiter that gives the `required` names, or else the most cells."""
    candidates = [
        _Header(line_number, delimiter, next(csv.reader([line], delimiter=delimiter), []))
        for delimiter in _DELIMITERS
    ]
    return max(candidates, key=lambda header: (_has_columns(header, required), len(header.names)))


def _has_columns(header: _Header, required: Collection[str]) -> bool:
    return set(map(normalize_column_name, required)) <= set(map(normalize_column_name, header.names))


def _is_repeated_header(cells: list[str], header: _Header) -> bool:
    """True if `cells` repeat `header`, as in tables joined with `cat`, where a byte-order mark may lead."""
    first = header.names[0]
    return cells[1:] == header.names[1:] and cells[0] in (first, f"\ufeff{first}", f'\ufeff"{first}"')


def _count_filled(header: _Header) -> int:
    return sum(bool(name.strip()) for name in header.names)
