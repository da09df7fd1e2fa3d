"""Open a file as decompressed bytes or as text, within the limits."""

import bz2
import gzip
import io
import lzma
import zlib
from collections.abc import Callable, Iterator
from compression import zstd
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any, BinaryIO, TextIO, cast

from lmaudit.corpus.readers import limits, signatures
from lmaudit.corpus.readers.files import COMPRESSIONS
from lmaudit.corpus.readers.limits import ReadTotals
from lmaudit.errors import UserError

_DECOMPRESSORS: dict[str, Callable[[BinaryIO], Any]] = {
    "gzip": gzip.open,
    "xz": lzma.open,
    "bzip2": bz2.open,
    # The default window rejects what `zstd --long=31` wrote.
    "Zstandard": partial(zstd.open, options={zstd.DecompressionParameter.window_log_max: 31}),
}


class _DecompressingReader(io.RawIOBase):
    """Buffers its output while the file is over the expansion ratio, so that a bomb is never parsed."""

    def __init__(self, path: Path, file: BinaryIO, compression: str, totals: ReadTotals) -> None:
        self.path, self.file, self.compression, self.totals = path, file, compression, totals
        self.stream = _DECOMPRESSORS[compression](file)
        self.expanded_bytes = 0
        self.pending = io.BytesIO()

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        if count := self.pending.readinto(buffer):
            return count
        self.pending = io.BytesIO()
        while count := self.pending.write(self._decompress_chunk()):
            self.expanded_bytes += count
            self.totals.check_expansion(self.path, self.expanded_bytes, self.file.tell())
            # A decompressor reads ahead of its output, which understates the ratio at first.
            if self.expanded_bytes <= limits.MAX_EXPANSION * (self.file.tell() - (1 << 18)):
                break
        self.pending.seek(0)
        return self.pending.readinto(buffer)

    def _decompress_chunk(self) -> bytes:
        try:
            return bytes(self.stream.read(1 << 20))
        except (OSError, EOFError, zlib.error, lzma.LZMAError, zstd.ZstdError) as error:
            raise UserError(
                f"{self.path} is not a complete {self.compression} file ({error}). "
                "Copy it again, or rename it."
            ) from None


@contextmanager
def open_bytes(path: Path, totals: ReadTotals) -> Iterator[BinaryIO]:
    """Yield the content of `path`, decompressed as its signature, or else its suffix, says."""
    with path.open("rb") as file:
        head = file.read(signatures.SIGNATURE_BYTES)
        file.seek(0)
        signatures.reject_lfs_pointer(path, head)
        if compression := signatures.detect_compression(head) or COMPRESSIONS.get(path.suffix.lower()):
            yield io.BufferedReader(_DecompressingReader(path, file, compression, totals), 1 << 16)
        else:
            yield file


@contextmanager
def open_text(
    path: Path,
    encoding: str,
    totals: ReadTotals,
    encoding_setting: str | None = "corpus.encoding",
    escape_errors: bool = False,
) -> Iterator[TextIO]:
    """Yield the text of `path` with its line ends unchanged and without a byte-order mark.

    Messages name `encoding_setting`. With `escape_errors`, undecodable bytes become lone surrogates.
    """
    byte_order_mark = "\ufeff".encode(encoding, "ignore")
    with (
        open_bytes(path, totals) as stream,
        io.BufferedReader(cast(io.RawIOBase, stream)) as file,
        io.TextIOWrapper(file, encoding, "surrogateescape" if escape_errors else "strict", "") as text,
    ):
        head = file.peek(signatures.SIGNATURE_BYTES)[: signatures.SIGNATURE_BYTES]
        signatures.reject_binary(path, head)
        if b"\0" not in "a".encode(encoding) and (codec := signatures.detect_wide_encoding(head)):
            advice = f", or set {encoding_setting}={codec}" if encoding_setting else ""
            raise UserError(f"{path} is {codec[:6].upper()}, not {encoding} text. Save it as UTF-8{advice}.")
        if head.startswith(byte_order_mark):
            file.read(len(byte_order_mark))
        try:
            yield text
        except UnicodeError as error:
            reason = str(error)
            if isinstance(error, UnicodeDecodeError):
                reason = f"it holds {error.object[max(0, error.start - 20) : error.end + 10]!r}"
            wide_codec = "utf-16" if head.startswith((b"\xff\xfe", b"\xfe\xff")) else "utf-16-le"
            advice = (
                f", or name its encoding, as in {encoding_setting}=cp1252 or, for UTF-16, "
                f"{encoding_setting}={wide_codec}"
            )
            raise TextDecodeError(
                f"{path} is not {encoding} text: {reason}. Save it as UTF-8{advice * bool(encoding_setting)}."
            ) from None


class TextDecodeError(UserError):
    """A file holds bytes that are invalid in its encoding."""


def read_lines(text: TextIO, path: Path) -> Iterator[str]:
    """Yield the lines of `text` with their ends: LF, CRLF or CR, but no other Unicode line separator."""
    line_number = 0
    while line := text.readline(limits.MAX_DOCUMENT_BYTES + 1):
        line_number += 1
        if len(line) > limits.MAX_DOCUMENT_BYTES:
            raise limits.build_size_error(f"{path} line {line_number}")
        yield line
