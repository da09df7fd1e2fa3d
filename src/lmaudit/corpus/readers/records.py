"""Convert parsed values to records. Text is never retyped, trimmed or normalized."""

import hashlib
from collections.abc import Callable, Iterator, Mapping
from functools import cached_property, partial
from pathlib import Path
from typing import Any, NamedTuple

from lmaudit.corpus.readers import conversations, files, limits, signatures
from lmaudit.corpus.readers.columnar import parse_columnar
from lmaudit.corpus.readers.conversations import Turn
from lmaudit.corpus.readers.json_values import parse_json, parse_jsonl
from lmaudit.corpus.readers.limits import BadRowError, ReadTotals
from lmaudit.corpus.readers.streams import TextDecodeError, open_text, read_lines
from lmaudit.corpus.readers.tables import list_names, match_field, normalize_column_name, parse_csv
from lmaudit.corpus.readers.warc import parse_warc
from lmaudit.errors import UserError
from lmaudit.progress import log
from lmaudit.specs.corpus import Format, ReadingSpec
from lmaudit.store import hash_file

_SKIP_ADVICE = "Set corpus.skip_bad_rows=true to skip and count such rows."
_PARSERS: dict[Format, Callable[[Path, ReadingSpec, ReadTotals], Iterator[tuple[Any, int]]]] = {
    "jsonl": parse_jsonl,
    "json": parse_json,
    "csv": parse_csv,
    "parquet": partial(parse_columnar, "parquet"),
    "arrow": partial(parse_columnar, "arrow"),
    "warc": parse_warc,
}


class Document(NamedTuple):
    """A record as it was read, or a document made from records."""

    text: str
    line: int
    """The line or row where it starts, from 1; 0 for a whole file."""
    group: str | None = None
    """Documents of one group get one role."""
    domain: str | None = None
    """The value of the `domain_by` field, if that names a field."""


def get_format(path: Path, reading: ReadingSpec) -> Format:
    return reading.format or files.get_file_format(path)


def get_source_name(path: Path, reading: ReadingSpec) -> str:
    """Return the prefix of a line number in messages about `path`."""
    unit = "row" if get_format(path, reading) in ("parquet", "arrow", "warc") else "line"
    return f"{files.escape_name(path)} {unit}"


def read_records(path: Path, reading: ReadingSpec, totals: ReadTotals | None = None) -> Iterator[Document]:
    """Return the records of `path`. A text file is one record, or one per line if it will be split.

    `totals` is shared by the files of one source.
    """
    read = _read_text if get_format(path, reading) == "text" else _read_rows
    return read(path, reading, totals or ReadTotals())


def _read_text(path: Path, reading: ReadingSpec, totals: ReadTotals) -> Iterator[Document]:
    with open_text(path, reading.encoding, totals) as text:
        sample = text.read(signatures.SAMPLE_CHARACTERS)
        if reading.format is None:
            signatures.reject_unsupported_suffix(path)
            signatures.reject_structured_text(path, sample, reading)
        if reading.group_field is not None:
            raise UserError(f"{path} is plain text, which has no fields. Remove corpus.group_field.")
        if reading.domain_field is not None:
            raise UserError(
                f"{path} is plain text, which has no field '{reading.domain_field}'. "
                "Set corpus.domain_by=file or corpus.domain_by=directory."
            )
        if reading.document == "file" and not reading.separator:
            chunks, length = [sample], len(sample)
            while length <= limits.MAX_DOCUMENT_BYTES and (chunk := text.read(1 << 16)):
                chunks.append(chunk)
                length += len(chunk)
            if length > limits.MAX_DOCUMENT_BYTES:
                raise limits.build_size_error(str(path))
            yield Document("".join(chunks), 0)
            return
    del sample
    with open_text(path, reading.encoding, totals) as text:
        yield from (Document(line, number) for number, line in enumerate(read_lines(text, path), 1))


def _read_rows(path: Path, reading: ReadingSpec, totals: ReadTotals) -> Iterator[Document]:
    converter, file_format = _RowConverter(path, reading), get_format(path, reading)
    first_error, bad_row_count, has_valid_row = None, 0, False
    try:
        for value, line in _PARSERS[file_format](path, reading, totals):
            try:
                records = converter.convert_row(value, line)
            except BadRowError as error:
                if not reading.skip_bad_rows:
                    raise UserError(f"{error} {_SKIP_ADVICE}") from None
                first_error = first_error or error
                bad_row_count += 1
                totals.bad_row_count += 1
                continue
            has_valid_row = True
            yield from records
    except TextDecodeError as error:
        advice = "" if reading.skip_bad_rows else f" If only a few rows are damaged: {_SKIP_ADVICE}"
        raise UserError(f"{error}{advice}") from None
    if first_error and not has_valid_row and bad_row_count > 1:
        raise UserError(f"All {bad_row_count:,} rows of {path} are invalid. {first_error}")
    if first_error:
        log.warning("Skipped %d bad row(s). The first: %s", bad_row_count, first_error)


class _RowConverter:
    """Selects the text, group and domain of each parsed row of the file `path`."""

    def __init__(self, path: Path, reading: ReadingSpec) -> None:
        self.path, self.reading, self.source = path, reading, get_source_name(path, reading)
        self.text_field, self.has_labels = reading.text_field, len(reading.get_field_names()) > 1
        self.line = 0

    @property
    def source_location(self) -> str:
        return f"{self.source} {self.line}"

    @cached_property
    def file_group(self) -> str:
        return hash_file(self.path)

    def convert_row(self, value: Any, line: int) -> list[Document]:
        """Return the records of `value`. A null text is an empty document, and a null group is no group."""
        self.line = line
        if isinstance(value, BadRowError):
            raise value
        if not isinstance(value, dict):
            if self.has_labels or not (isinstance(value, str) or conversations.parse_turns(value)):
                raise BadRowError(
                    f'{self.source_location} is not a record. Write each as {{"{self.text_field}": "..."}}.'
                )
            value = {self.text_field: value}
        texts, group = self._extract_texts(value)
        if not self.has_labels:
            return [Document(text, line, group) for text in texts]
        group = self._get_label(value, self.reading.group_field, "group_field") or group
        domain = self._get_label(value, self.reading.domain_field, "domain_by")
        return [Document(text, line, group, domain) for text in texts]

    def _extract_texts(self, record: Mapping[str, Any]) -> tuple[list[str], str | None]:
        """Return the texts of `record`, and the group that keeps a conversation in one role."""
        if self.text_field not in record and (turns := self._find_turns_with_text_field(record)):
            texts = self._decode_turns(turns, record)
            return texts, _hash_texts(texts)
        value = self._get_field(record, self.text_field, "text_field")
        if isinstance(value, str):
            # A field with the default name is text, whatever it resembles.
            turns = None if self.text_field == "text" else conversations.deserialize_turns(value)
        else:
            turns = conversations.parse_turns(value)
        if turns is not None:
            texts = self._decode_turns(turns, record)
            return [conversations.TURN_SEPARATOR.join(filter(None, texts))], _hash_texts(texts)
        if conversations.is_standalone_turn(record, self.text_field):
            return self._decode_turns([record], record), None if self.reading.group_field else self.file_group
        return [self._decode_text(value, record)], None

    def _find_turns_with_text_field(self, record: Mapping[str, Any]) -> list[Turn] | None:
        """Return the one conversation of `record` if `text_field` names a field of its turns."""
        if normalize_column_name(self.text_field) in map(normalize_column_name, record):
            return None
        candidates = {name: turns for name in record if (turns := conversations.parse_turns(record[name]))}
        if len(candidates) != 1:
            return None
        ((name, turns),) = candidates.items()
        if self.text_field in conversations.TEXT_KEYS and any(self.text_field in turn for turn in turns):
            return turns
        raise BadRowError(
            f"{self.source_location} has no field '{self.text_field}'. It has: {list_names(record)}. "
            f"Set corpus.text_field={name} to read its conversation."
        )

    def _decode_turns(self, turns: list[Turn], record: Mapping[str, Any]) -> list[str]:
        return [self._decode_text(conversations.get_turn_text(turn), record) for turn in turns]

    def _decode_text(self, value: Any, record: Mapping[str, Any]) -> str:
        try:
            if isinstance(value, str):
                value.encode()
                return value
            if isinstance(value, bytes) and "\0" not in (text := value.decode(self.reading.encoding)):
                return text
        except UnicodeEncodeError as error:
            raise BadRowError(
                f"{self.source_location} holds {error.object[error.start]!a}, an undecodable byte or half of "
                "a surrogate pair, which has no UTF-8 form. Correct or remove that record."
            ) from None
        except UnicodeDecodeError:
            pass
        if value is None:
            return ""
        if isinstance(value, bytes):
            raise BadRowError(
                f"{self.source_location}: '{self.text_field}' holds bytes that are not "
                f"{self.reading.encoding} text. Check corpus.text_field and corpus.encoding."
            )
        raise BadRowError(
            f"{self.source_location}: '{self.text_field}' holds a value of type {type(value).__name__}, not "
            f"text. Correct the record, or set corpus.text_field to another of: {list_names(record)}."
        )

    def _get_label(self, record: Mapping[str, Any], name: str | None, setting: str) -> str | None:
        value = name and self._get_field(record, name, setting)
        return None if value in (None, "") else str(value)

    def _get_field(self, record: Mapping[str, Any], name: str, setting: str) -> Any:
        if name in record:
            return record[name]
        outer, dot, inner = name.partition(".")
        if dot and isinstance(record.get(outer), dict):
            return self._get_field(record[outer], inner, setting)
        try:
            return record[match_field(record, name, setting, self.source_location)]
        except UserError as error:
            is_pandas = {"columns", "data"} <= record.keys() or "0" in record
            advice = ' Save a pandas table with orient="records".' if is_pandas else ""
            raise BadRowError(f"{error}{advice}") from None


def _hash_texts(texts: list[str]) -> str:
    return hashlib.sha256("\0".join(texts).encode()).hexdigest()
