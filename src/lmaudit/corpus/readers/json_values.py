"""Parse JSON and JSON Lines incrementally. Numbers keep their source text."""

import json
import re
from collections.abc import Iterable, Iterator
from itertools import chain, islice
from pathlib import Path
from typing import Any, TextIO

from lmaudit.corpus.readers import limits
from lmaudit.corpus.readers.conversations import has_chat_speaker, parse_turns
from lmaudit.corpus.readers.limits import BadRowError, ReadTotals
from lmaudit.corpus.readers.streams import open_text, read_lines
from lmaudit.corpus.readers.tables import FENCE, normalize_column_name
from lmaudit.errors import UserError
from lmaudit.specs.corpus import ReadingSpec

_DECODER = json.JSONDecoder(parse_int=str, parse_float=str)
_NOT_SPACE = re.compile(r"[^ \t\r\n]")
_CHUNK_CHARACTERS = 1 << 16


def parse_jsonl(path: Path, reading: ReadingSpec, totals: ReadTotals) -> Iterator[tuple[Any, int]]:
    """Yield the value of each line of `path`, or its `BadRowError`, with its line number."""
    with open_text(path, reading.encoding, totals, escape_errors=reading.skip_bad_rows) as text:
        for line_number, line in enumerate(read_lines(text, path), 1):
            if line.isspace():
                continue
            try:
                # Files joined with `cat` keep their byte-order marks.
                value = _DECODER.decode(line.removeprefix("\ufeff"))
            except (json.JSONDecodeError, RecursionError) as error:
                if line_number == 1 and line.strip() == "{":
                    raise UserError(f"{path} has records that span lines. Set corpus.format=json.") from None
                advice = (
                    "Remove the Markdown fence." if FENCE.fullmatch(line.strip()) else "Correct that line."
                )
                value = BadRowError(_format_syntax_error(path, line_number, error, advice))
            if line_number == 1 and line.startswith("[") and not parse_turns(value):
                yield from parse_json(path, reading, totals)
                return
            yield value, line_number


def parse_json(path: Path, reading: ReadingSpec, totals: ReadTotals) -> Iterator[tuple[Any, int]]:
    """Yield each record of `path` with the line on which its top-level value or array item starts."""
    with open_text(path, reading.encoding, totals, escape_errors=reading.skip_bad_rows) as text:
        stream = _JsonStream(text, path)
        is_array = stream.peek_character() == "["
        values = stream.iter_array_items() if is_array else stream.iter_top_level_values()
        first_values = list(islice(values, 2))
        is_whole_file = not is_array and len(first_values) == 1
        if is_whole_file and (rows := _transpose(first_values[0][0], reading)):
            first_values = [(row, first_values[0][1]) for row in rows]
        for value, line_number in chain(first_values, values):
            for record in _unwrap_records(value, reading, is_whole_file):
                yield record, line_number


def _transpose(value: Any, reading: ReadingSpec) -> list[dict[str, Any]] | None:
    """Return the rows of a table that is stored by column, as by pandas; None for any other `value`."""
    if not isinstance(value, dict) or not _has_text_field(value, reading) or "." in reading.text_field:
        return None
    columns = list(value.values())
    if all(isinstance(column, dict) and column.keys() == columns[0].keys() for column in columns):
        if len(columns) == 1 and not all(map(str.isdigit, columns[0])):
            return None
        columns = [[column[key] for key in columns[0]] for column in columns]
    if not all(isinstance(column, list) and len(column) == len(columns[0]) for column in columns):
        return None
    if any(map(parse_turns, columns)):
        return None
    return [dict(zip(value, row, strict=True)) for row in zip(*columns, strict=True)]


def _has_text_field(record: dict[str, Any], reading: ReadingSpec) -> bool:
    expected = normalize_column_name(reading.text_field.partition(".")[0])
    return reading.text_field in record or expected in map(normalize_column_name, record)


def _unwrap_records(value: Any, reading: ReadingSpec, is_whole_file: bool) -> Iterable[Any]:
    """Return the records in `{"data": [record, ...]}`. Any other `value`, a conversation too, is a record."""
    if isinstance(value, dict) and not _has_text_field(value, reading):
        lists = [item for item in value.values() if isinstance(item, list)]
        if len(lists) == 1 and lists[0] and isinstance(lists[0][0], dict):
            items = lists[0]
            is_conversation = parse_turns(items) and (not is_whole_file or any(map(has_chat_speaker, items)))
            if not is_conversation or reading.group_field in items[0] or reading.domain_field in items[0]:
                return items
    return [value]


def _format_syntax_error(path: Path, line_number: int, error: Exception, advice: str = "Correct it.") -> str:
    reason = error.msg.removesuffix(" at") if isinstance(error, json.JSONDecodeError) else "Nested too deeply"
    return f"{path} line {line_number} is not valid JSON ({reason}). {advice}"


class _JsonStream:
    """JSON values from a file, each with its line number. Only one is in memory at a time."""

    def __init__(self, text: TextIO, path: Path) -> None:
        self.text, self.path = text, path
        self.buffer, self.position, self.line_number = "", 0, 1

    def iter_top_level_values(self) -> Iterator[tuple[Any, int]]:
        while self.peek_character():
            yield self._read_value()

    def iter_array_items(self) -> Iterator[tuple[Any, int]]:
        self.position += 1
        while self.peek_character() != "]":
            yield self._read_value()
            if self.peek_character() not in (",", "]"):
                raise self._build_error(json.JSONDecodeError("Expecting , or ]", "", 0))
            self.position += self.peek_character() == ","
        self.position += 1
        if self.peek_character():
            raise UserError(
                f"{self.path} line {self.line_number} continues after the end of an array. "
                "Write one array of records, or one record on each line with corpus.format=jsonl."
            )

    def peek_character(self) -> str:
        """Skip white space, and return the next character; an empty string at the end of the file."""
        while not (match := _NOT_SPACE.search(self.buffer, self.position)):
            self._advance_to(len(self.buffer))
            if not self._extend_buffer():
                return ""
        self._advance_to(match.start())
        return match[0]

    def _build_error(self, error: Exception) -> UserError:
        advice = "Correct it. If each line is a record, corpus.format=jsonl can skip the invalid ones."
        if self.buffer.startswith("```", self.position):
            advice = "Remove the Markdown fence."
        return UserError(_format_syntax_error(self.path, self.line_number, error, advice))

    def _extend_buffer(self) -> bool:
        rest = self.buffer[self.position :]
        if len(rest) > limits.MAX_DOCUMENT_BYTES:
            raise limits.build_size_error(f"The JSON value at {self.path} line {self.line_number}")
        size = min(max(_CHUNK_CHARACTERS, len(rest)), limits.MAX_DOCUMENT_BYTES + 1 - len(rest))
        if chunk := self.text.read(size):
            self.buffer, self.position = rest + chunk, 0
        return bool(chunk)

    def _advance_to(self, position: int) -> None:
        self.line_number += self.buffer.count("\n", self.position, position)
        self.position = position

    def _read_value(self) -> tuple[Any, int]:
        line_number = self.line_number
        while True:
            try:
                value, end = _DECODER.raw_decode(self.buffer, self.position)
            except json.JSONDecodeError as error:
                is_truncated = error.msg.startswith("Unterminated") or error.pos + 16 > len(self.buffer)
                if is_truncated and self._extend_buffer():
                    continue
                self._advance_to(error.pos)
                raise self._build_error(error) from None
            except RecursionError as error:
                raise self._build_error(error) from None
            # A number may continue in the next chunk.
            if end + 2 < len(self.buffer) or not self._extend_buffer():
                self._advance_to(end)
                return value, line_number
