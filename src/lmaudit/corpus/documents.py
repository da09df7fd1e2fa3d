"""Apply `corpus.document`: records become lines, paragraphs or WikiText articles."""

import hashlib
import io
import os
import re
from collections.abc import Iterable, Iterator
from functools import partial
from itertools import chain
from pathlib import Path

from lmaudit.corpus.partition import format_source_location
from lmaudit.corpus.readers import files, limits
from lmaudit.corpus.readers.limits import ReadTotals
from lmaudit.corpus.readers.records import Document, get_format, get_source_name, read_records
from lmaudit.errors import UserError
from lmaudit.specs.corpus import ReadingSpec

BLOCK_BYTES = 10_000
_TITLE = re.compile(r" ?= [^=].* = ?[\r\n]*")


def read_documents(path: str | os.PathLike[str], **settings: object) -> Iterator[tuple[str, Document]]:
    """Yield every document of the file, directory or glob `path` in order, empty and duplicate ones too.

    `settings` are those of `ReadingSpec`. Each document comes with the prefix of its line number in messages,
    such as `notes.jsonl line`.
    """
    reading, totals = ReadingSpec.parse(settings), ReadTotals()
    for file in files.find_files(path):
        source = get_source_name(file, reading)
        for document in read_file_documents(file, reading, totals):
            encode_document(document, source)
            yield source, document


def read_file_documents(
    path: Path, reading: ReadingSpec, totals: ReadTotals | None = None
) -> Iterator[Document]:
    are_lines = get_format(path, reading) == "text"
    return split_records(
        read_records(path, reading, totals), reading, get_source_name(path, reading), are_lines
    )


def split_records(
    records: Iterator[Document], reading: ReadingSpec, source: str, are_lines: bool = False
) -> Iterator[Document]:
    """Return the documents of `records`. If `are_lines`, and under `wikitext`, they are lines of one text."""
    if reading.separator:
        texts = [records] if are_lines else ([record] for record in records)
        split = partial(_split_at_separator, separator=reading.separator, source=source)
        records, are_lines = chain.from_iterable(map(split, texts)), False
    if reading.document == "file":
        return records
    if reading.document == "wikitext":
        return _join_articles(records, source)
    lines = records if are_lines else _split_lines(records, add_blank_line=reading.document == "paragraph")
    if reading.document == "line":
        return _assign_blocks(
            Document(text.rstrip("\r\n"), line, group, domain) for text, line, group, domain in lines
        )
    return _assign_blocks(_join_paragraphs(lines, source))


def encode_document(document: Document, source: str) -> bytes:
    """Return the UTF-8 of `document`, which every metric counts."""
    try:
        data = document.text.encode()
    except UnicodeEncodeError as error:
        raise UserError(
            f"{format_source_location(source, document.line)} holds {document.text[error.start]!a}, "
            "half of a surrogate pair, which has no UTF-8 form. Correct or remove that record."
        ) from None
    if len(data) > limits.MAX_DOCUMENT_BYTES:
        raise limits.build_size_error(format_source_location(source, document.line))
    return data


def _split_lines(records: Iterable[Document], add_blank_line: bool) -> Iterator[Document]:
    """Yield the lines of `records`. `add_blank_line` ends each with one, so no paragraph spans two."""
    for text, line, group, domain in records:
        for part in chain(io.StringIO(text, newline=""), [""] * (add_blank_line or not text)):
            yield Document(part, line, group, domain)


class _LineBuffer:
    """Consecutive lines that will be one document."""

    def __init__(self, first: Document, source: str) -> None:
        self.first, self.source = first, source
        self.text = io.StringIO(newline="")

    def add_line(self, line: Document) -> None:
        self.text.write(line.text)
        if self.text.tell() > limits.MAX_DOCUMENT_BYTES:
            raise limits.build_size_error(
                f"The document at {format_source_location(self.source, self.first.line)}"
            )

    def to_document(self, strip: str = "") -> Document:
        return self.first._replace(text=self.text.getvalue().rstrip(strip))


def _split_at_separator(lines: Iterable[Document], separator: str, source: str) -> Iterator[Document]:
    """Yield the non-blank texts of `lines` between separators, without the line ends next to those."""
    pattern = re.compile(rf"{re.escape(separator)}(?:\r\n?|\n)?")
    buffer = None
    for line in lines:
        for index, part in enumerate(pattern.split(line.text)):
            if index and buffer:
                document, buffer = buffer.to_document(), None
                if document.text.strip():
                    yield document._replace(text=document.text.removesuffix("\n").removesuffix("\r"))
            if part:
                buffer = buffer or _LineBuffer(line, source)
                buffer.add_line(line._replace(text=part))
    if buffer and (document := buffer.to_document()).text.strip():
        yield document


def _join_paragraphs(lines: Iterable[Document], source: str) -> Iterator[Document]:
    """Yield each sequence of non-blank `lines` as a document, without its last line end."""
    buffer = None
    for line in chain(lines, [Document("", 0)]):
        if line.text.strip():
            buffer = buffer or _LineBuffer(line, source)
            buffer.add_line(line)
        elif buffer:
            yield buffer.to_document(strip="\r\n")
            buffer = None


def _join_articles(lines: Iterator[Document], source: str) -> Iterator[Document]:
    """Yield the articles of `lines`, which concatenate to the input.

    An article starts with a blank line, ` = Title = ` and a blank line; a formula lacks the blank lines.
    """
    buffer = None
    blank, title = next(lines, None), next(lines, None)
    while blank is not None:
        after = next(lines, None)
        is_between_blanks = title and after and not blank.text.strip() and not after.text.strip()
        if buffer and is_between_blanks and title and _TITLE.fullmatch(title.text):
            yield buffer.to_document()
            buffer = None
        buffer = buffer or _LineBuffer(blank, source)
        buffer.add_line(blank)
        blank, title = title, after
    if buffer:
        yield buffer.to_document()


def _assign_blocks(documents: Iterable[Document]) -> Iterator[Document]:
    """Group adjacent `documents` that have no group into blocks of about `BLOCK_BYTES`.

    A block is named by its content. Past half the size, each document's hash decides whether the block ends
    with it, so an edit changes the blocks around it and not every later block.
    """
    block: list[Document] = []
    size, block_hash = 0, hashlib.sha256()
    for document in documents:
        if document.group is not None or not document.text.strip():
            yield document
            continue
        data = document.text.encode(errors="surrogatepass")
        digest = hashlib.sha256(data).digest()
        block.append(document)
        block_hash.update(digest)
        size += len(data)
        is_boundary = int.from_bytes(digest[16:20]) % (BLOCK_BYTES // 2) < len(data)
        if size >= 3 * BLOCK_BYTES or (size >= BLOCK_BYTES // 2 and is_boundary):
            yield from _assign_group(block, block_hash.hexdigest())
            block, size, block_hash = [], 0, hashlib.sha256()
    yield from _assign_group(block, block_hash.hexdigest())


def _assign_group(block: Iterable[Document], group: str) -> Iterator[Document]:
    return (Document(text, line, group, domain) for text, line, _, domain in block)
