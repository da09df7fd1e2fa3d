"""Parse WET files: WARC files whose `conversion` records hold extracted text."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

lazy from warcio.archiveiterator import WARCIterator
lazy from warcio.exceptions import ArchiveLoadFailed

from lmaudit.corpus.readers import limits
from lmaudit.corpus.readers.limits import BadRowError, ReadTotals
from lmaudit.corpus.readers.streams import open_bytes
from lmaudit.errors import UserError
from lmaudit.specs.corpus import ReadingSpec


def parse_warc(path: Path, reading: ReadingSpec, totals: ReadTotals) -> Iterator[tuple[Any, int]]:
    """Yield each `conversion` record of `path`, as its headers and the field `text`, with its number."""
    row_number = 0
    with open_bytes(path, totals) as stream:
        records = WARCIterator(stream, no_record_parse=True)
        try:
            for record in records:
                if record.rec_type in ("response", "resource"):
                    raise UserError(
                        f"{path} is a WARC file of `{record.rec_type}` records, which hold web pages and not "
                        "text. Use the crawl's WET files, or extract the text first."
                    )
                if record.rec_type != "conversion":
                    continue
                row_number += 1
                content = record.raw_stream.read(limits.MAX_DOCUMENT_BYTES + 1)
                if len(content) > limits.MAX_DOCUMENT_BYTES:
                    raise limits.build_size_error(f"{path} row {row_number}")
                if len(content) != record.length:
                    yield BadRowError(f"{path} row {row_number} is a truncated WARC record."), row_number
                else:
                    yield dict(record.rec_headers.headers) | {"text": content}, row_number
                records.read_to_end()
                if records.err_count:
                    raise ArchiveLoadFailed("a record does not end at its Content-Length")
        except ArchiveLoadFailed as error:
            raise UserError(
                f"{path} cannot be read as WARC after row {row_number} ({str(error)[:100]!r}). "
                "Copy it again, or name its actual format with corpus.format."
            ) from None
