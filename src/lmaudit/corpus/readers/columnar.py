"""Parse Parquet and Arrow files. Declared sizes are checked before anything is decompressed."""

import io
from collections.abc import Iterator
from itertools import accumulate
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
import xxhash
lazy import pyarrow
lazy from pyarrow import ipc
lazy from pyarrow.parquet import ParquetFile

from lmaudit.corpus.readers.conversations import TEXT_KEYS
from lmaudit.corpus.readers.limits import BadRowError, ReadTotals
from lmaudit.corpus.readers.streams import open_bytes
from lmaudit.corpus.readers.tables import match_field, normalize_column_name
from lmaudit.errors import UserError
from lmaudit.specs.corpus import Format, ReadingSpec

# Small, because a batch is decoded before its size is known.
_BATCH_ROWS = 16
_ZSTANDARD_MAGIC, _LZ4_MAGIC = 0xFD2FB528, 0x184D2204

type _Batches = Iterator[tuple[int | None, Any]]
"""Each batch after the number of rows that precede it in the file; None if it follows the previous batch."""


def parse_columnar(
    file_format: Format, path: Path, reading: ReadingSpec, totals: ReadTotals
) -> Iterator[tuple[Any, int]]:
    """Yield each row of `path`, or its `BadRowError`, with its number."""
    row_number, expanded_bytes = 0, 0
    with path.open("rb") as stored_file:
        stored_bytes = stored_file.seek(0, io.SEEK_END)
    with open_bytes(path, totals) as stream:
        # Both formats need to seek, which a compressed stream cannot.
        file = stream if stream.seekable() else io.BytesIO(stream.read())
        try:
            if file_format == "parquet":
                declared_bytes, batches = _open_parquet(file, path, reading, totals.row_group_salt)
            else:
                declared_bytes, batches = _open_arrow(file, path, reading)
            totals.check_expansion(path, declared_bytes, stored_bytes)
            for first_row, batch in batches:
                row_number = row_number if first_row is None else first_row
                for value in _decode_rows(batch, f"{path} row", row_number):
                    row_number += 1
                    # Dictionary encoding expands beyond the declared size.
                    expanded_bytes += _measure_value(value)
                    totals.check_expansion(path, expanded_bytes, stored_bytes)
                    yield value, row_number
        except (pyarrow.ArrowException, OSError, UnicodeDecodeError) as error:
            raise UserError(
                f"{path} cannot be read as {file_format} after row {row_number} ({error}). "
                "Copy it again, or name its actual format with corpus.format."
            ) from None


def _decode_rows(batch: Any, source: str, previous_count: int) -> list[Any]:
    try:
        return list(batch.to_pylist())
    except UnicodeDecodeError:
        if len(batch) == 1:
            return [BadRowError(f"{source} {previous_count + 1} holds a string that is not UTF-8.")]
        return [_decode_rows(batch.slice(i, 1), source, previous_count + i)[0] for i in range(len(batch))]


def _measure_value(value: Any) -> int:
    if isinstance(value, str | bytes):
        return len(value)
    if isinstance(value, dict | list):
        return 1 + sum(map(_measure_value, value.values() if isinstance(value, dict) else value))
    return 0


def _select_columns(schema: Any, path: Path, reading: ReadingSpec) -> list[str]:
    """Return the columns to decode. The field `a.b` is in the column `a`, and a turn's in a nested one."""
    names, columns = schema.names, set()
    nested = [field.name for field in schema if pyarrow.types.is_nested(field.type)]
    for setting, name in reading.get_field_names().items():
        outer = name.partition(".")[0]
        is_absent = normalize_column_name(name) not in map(normalize_column_name, names)
        if outer in names and name not in names:
            columns.add(outer)
        elif setting == "text_field" and name in TEXT_KEYS and is_absent and nested:
            columns.update(names)
        else:
            columns.add(match_field(names, name, setting, str(path)))
    return sorted(columns)


def _open_parquet(file: BinaryIO, path: Path, reading: ReadingSpec, salt: str | None) -> tuple[int, _Batches]:
    """Return the uncompressed size that `file` declares, and its batches. `salt` shuffles the row groups."""
    parquet = ParquetFile(file, buffer_size=1 << 20, pre_buffer=False)
    columns = _select_columns(parquet.schema_arrow, path, reading)
    row_groups = list(map(parquet.metadata.row_group, range(parquet.num_row_groups)))
    first_rows = [0, *accumulate(row_group.num_rows for row_group in row_groups)]

    def iter_batches() -> _Batches:
        for index in range(len(row_groups)) if salt is None else shuffle_indices(len(row_groups), salt):
            first_row = first_rows[index]
            for batch in parquet.iter_batches(_BATCH_ROWS, [index], columns, use_threads=False):
                yield first_row, batch
                first_row += len(batch)

    return sum(row_group.total_byte_size for row_group in row_groups), iter_batches()


def shuffle_indices(count: int, salt: str) -> list[int]:
    """Return a permutation of `range(count)`. It uses no random stream, so no release changes it."""
    seed = xxhash.xxh3_64_intdigest(salt.encode())
    return sorted(range(count), key=lambda index: xxhash.xxh3_64_intdigest(index.to_bytes(8), seed))


def _open_arrow(file: BinaryIO, path: Path, reading: ReadingSpec) -> tuple[int, _Batches]:
    """Return the uncompressed size that `file` declares, and its batches."""
    is_random_access = file.read(6) == b"ARROW1"

    def iter_batches() -> _Batches:
        file.seek(0)
        reader = ipc.open_file(file) if is_random_access else ipc.open_stream(file)
        columns = _select_columns(reader.schema, path, reading)
        for batch in map(reader.get_batch, range(reader.num_record_batches)) if is_random_access else reader:
            for start in range(0, len(batch), _BATCH_ROWS):
                yield None, batch.select(columns).slice(start, _BATCH_ROWS)

    return _sum_uncompressed_sizes(file), iter_batches()


def _sum_uncompressed_sizes(file: BinaryIO) -> int:
    """Return the total size of the compressed buffers of an Arrow file, which pyarrow does not expose.

    Such a buffer is aligned to 8 bytes, and is its uncompressed size followed by a Zstandard or LZ4 frame.
    """
    file.seek(0)
    total_bytes, previous_word = 0, b""
    while chunk := file.read(1 << 20):
        data = previous_word + chunk
        words = np.frombuffer(data, "<u8", len(data) // 8)
        sizes = words[:-1][np.isin(words[1:] & 0xFFFFFFFF, (_ZSTANDARD_MAGIC, _LZ4_MAGIC))]
        # A larger value is data that precedes the same four bytes by chance.
        total_bytes += int(sizes[sizes < 1 << 40].sum())
        previous_word = chunk[-8:]
    return total_bytes
