"""Encode documents in batches, and check that each decodes to its own bytes."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray
lazy import pyarrow as pa

from lmaudit.corpus import Partition
from lmaudit.errors import UserError
from lmaudit.progress import open_progress_bar
from lmaudit.tokenization.hf_backend import Ids, LibraryError
from lmaudit.tokenization.isolation import LimitError
from lmaudit.tokenization.threads import map_batches
from lmaudit.tokenization.tokenizer import Tokenizer

_BATCH_BYTES = 1_000_000
_DOCUMENT_BYTES = 100
"""The fixed overhead of a document in a batch."""
_EXCERPT_BYTES = 24


@dataclass(frozen=True)
class RoundTripMismatch:
    """A document that does not round-trip, with both versions from the first differing character."""

    document: int
    origin: str
    byte: int
    """The zero-based offset of the first difference."""
    expected: bytes
    decoded: bytes

    def __str__(self) -> str:
        expected, decoded = (ascii(part.decode(errors="replace")) for part in (self.expected, self.decoded))
        return f"{self.origin}: from byte {self.byte}, {expected} decodes as {decoded}"


@dataclass(frozen=True)
class RoundTrip:
    """The ids of a partition, and the documents that do not round-trip."""

    ids: Ids
    """The ids of all documents, concatenated."""
    offsets: NDArray[np.int64]
    """Document i is `ids[offsets[i]:offsets[i + 1]]`."""
    counts: NDArray[np.int64]
    """The count of each type."""
    mismatches: list[RoundTripMismatch]


@dataclass(frozen=True)
class Batch(RoundTrip):
    token_starts: NDArray[np.int64]
    """The running total of the bytes that the tokens cover, from 0 through the last id."""


def get_id_dtype(vocab_size: int) -> type[np.unsignedinteger[Any]]:
    return np.uint16 if vocab_size <= 1 << 16 else np.uint32


def round_trip(tokenizer: Tokenizer, partition: Partition) -> RoundTrip:
    """Encode `partition` in memory. Lossy documents are listed in `mismatches` and raise no error."""
    ids, sizes, mismatches = [np.empty(0, get_id_dtype(tokenizer.vocab_size))], [np.zeros(1, np.int64)], []
    counts = np.zeros(tokenizer.vocab_size, np.int64)
    for batch in round_trip_batches(tokenizer, partition):
        ids.append(batch.ids)
        counts += batch.counts
        sizes.append(np.diff(batch.offsets))
        mismatches += batch.mismatches
    return RoundTrip(np.concatenate(ids), np.cumsum(np.concatenate(sizes)), counts, mismatches)


def round_trip_batches(tokenizer: Tokenizer, partition: Partition) -> Iterator[Batch]:
    """Yield the ids of `partition` in order, in batches of about `_BATCH_BYTES` of text."""
    tokens = tokenizer.token_bytes
    table = np.cumsum([0, *map(len, tokens)]), b"".join(tokens)

    # If every document starts with a space, a tokenizer that adds one only where it is missing adds none.
    keeps_space = (
        tokenizer.adds_prefix_space
        and np.array_equal(tokenizer.encode(["a"])[0], tokenizer.encode([" a"])[0])
        and all(document.startswith(b" ") for document in partition.iter_documents())
    )

    def decode_document(ids: Ids) -> bytes:
        return b" " * keeps_space + tokenizer.decode(ids)

    def encode_batch(rows: slice) -> Batch:
        part = partition.select(rows)
        documents = list(part.iter_documents())
        document_ids = _encode_documents(tokenizer, part, documents)
        ids = np.concatenate(document_ids, dtype=get_id_dtype(len(tokens)), casting="unsafe")
        offsets = np.cumsum([0, *map(len, document_ids)])
        token_starts, joined = _concatenate_tokens(ids, *table)
        if tokenizer.marked_types:
            token_starts = np.append(0, np.cumsum(tokenizer.marked_types.measure_tokens(ids, offsets)))
        is_lossless = (
            tokenizer.concatenates
            and np.array_equal(np.diff(token_starts[offsets]), part.document_bytes)
            and joined == b"".join(documents)
        )
        mismatches = [
            _locate_mismatch(partition, rows.start + index, documents[index], decoded)
            for index, decoded in enumerate(() if is_lossless else map(decode_document, document_ids))
            if decoded != documents[index]
        ]
        bar.update(part.text_bytes)
        return Batch(ids, offsets, np.bincount(ids, minlength=len(tokens)), mismatches, token_starts)

    with open_progress_bar(f"Encoding {partition.role}", partition.text_bytes, "B") as bar:
        yield from map_batches(encode_batch, partition.document_bytes + _DOCUMENT_BYTES, _BATCH_BYTES)


def _concatenate_tokens(ids: Ids, starts: NDArray[np.int64], text: bytes) -> tuple[NDArray[np.int64], bytes]:
    """Return the offsets and the concatenated bytes of `ids`. Type i is `text[starts[i]:starts[i + 1]]`."""
    types = pa.Array.from_buffers(
        pa.large_binary(), len(starts) - 1, [None, *map(pa.py_buffer, (starts, text))]
    )
    _, token_starts, joined = types.take(to_arrow_array(ids)).buffers()
    return np.frombuffer(token_starts, np.int64, len(ids) + 1), joined.to_pybytes()


def to_arrow_array(values: NDArray[Any]) -> Any:
    """Return `pyarrow.array(values)` without importing pandas."""
    return pa.Array.from_buffers(pa.from_numpy_dtype(values.dtype), len(values), [None, pa.py_buffer(values)])


def _encode_documents(tokenizer: Tokenizer, part: Partition, documents: list[bytes]) -> list[Ids]:
    try:
        return tokenizer.encode_documents([document.decode() for document in documents])
    except LimitError as error:
        raise UserError(f"{tokenizer.entry} could not encode {part.role}. {error}") from None
    except LibraryError as error:
        if len(part) == 1:
            raise UserError(
                f"The tokenizers library could not encode {part.get_origin(0)}: {error}. "
                "Remove that document, or use a tokenizer with another pattern."
            ) from None
    # One at a time, to name the document.
    return [
        _encode_documents(tokenizer, part.select([index]), [document])[0]
        for index, document in enumerate(documents)
    ]


def _locate_mismatch(partition: Partition, index: int, document: bytes, decoded: bytes) -> RoundTripMismatch:
    common_length = min(len(document), len(decoded))
    differs = np.frombuffer(document, np.uint8, common_length) != np.frombuffer(
        decoded, np.uint8, common_length
    )
    byte = int(differs.argmax()) if differs.any() else common_length
    # Show whole characters: go back over UTF-8 continuation bytes.
    start = byte
    while 0 < start < len(document) and document[start] & 0xC0 == 0x80:
        start -= 1
    excerpt = slice(start, start + _EXCERPT_BYTES)
    return RoundTripMismatch(index, partition.get_origin(index), byte, document[excerpt], decoded[excerpt])
