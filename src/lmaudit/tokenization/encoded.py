"""A partition as token ids on disk. An entry exists only if every document round-trips."""

import shlex
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from lmaudit.corpus import Partition
from lmaudit.errors import UserError
from lmaudit.specs.overrides import quote_value
from lmaudit.store import Store
from lmaudit.tokenization.round_trip import RoundTripMismatch, get_id_dtype, round_trip_batches
from lmaudit.tokenization.tokenizer import Tokenizer

_VERSION = 1
_STRIDE = 128
"""The interval, in tokens, at which the byte offset is stored."""
_MAPPED_BYTES = 1_000_000
_APPROXIMATE = "approximate_lengths"
"""This file exists if token lengths must be scaled to the size of each document."""
_CORRECTIONS = "length_corrections"


class LossyError(UserError):
    """A document does not round-trip."""

    def __init__(self, message: str, mismatch: RoundTripMismatch | None = None) -> None:
        super().__init__(message)
        self.mismatch = mismatch


class Encoded:
    """Large arrays are memory-mapped, so their size does not matter. It is pickled as its path."""

    def __init__(self, directory: Path) -> None:
        self.directory = directory
        self.counts: NDArray[np.int64] = self._load_array("counts")
        self.vocab_size = len(self.counts)
        self.ids = self._load_array("ids", get_id_dtype(self.vocab_size))
        """The ids of all documents, concatenated."""
        self.offsets: NDArray[np.int64] = self._load_array("offsets")
        """Document i is `ids[offsets[i]:offsets[i + 1]]`."""
        self.document_bytes: NDArray[np.int64] = self._load_array("document_bytes")
        self._text_starts = self._load_array("text_starts")
        self.text_bytes = int(self._text_starts[-1])
        # These count the bytes of tokens, which exceed the text's where a space is put before a document.
        self.token_lengths = self._load_array("token_lengths")
        self._document_starts = self._load_array("document_starts")
        self._stride_starts = self._load_array("stride_starts")
        self._is_approximate = (directory / _APPROXIMATE).exists()
        # With boundary markers, this is each token's length less its entry of `token_lengths`.
        has_corrections = (directory / _CORRECTIONS).exists()
        self._corrections = self._load_array(_CORRECTIONS, np.int8) if has_corrections else None

    def _load_array(self, name: str, dtype: Any = np.int64) -> NDArray[Any]:
        """A small array is read, since each map holds a file open."""
        path = self.directory / name
        is_small = path.stat().st_size < _MAPPED_BYTES
        return np.fromfile(path, dtype) if is_small else np.asarray(np.memmap(path, dtype, "r"))

    def __reduce__(self) -> tuple[Any, ...]:
        return Encoded, (self.directory,)

    def get_token_lengths(self, indices: NDArray[np.integer[Any]]) -> NDArray[Any]:
        """Return the bytes that the tokens at `indices` of `ids` cover. Indices wrap around."""
        lengths = self._get_stored_lengths(indices)
        return lengths * (self.text_bytes / self._document_starts[-1]) if self._is_approximate else lengths

    def _get_stored_lengths(self, indices: NDArray[np.integer[Any]]) -> NDArray[np.int64]:
        lengths = self.token_lengths[self.ids.take(indices % len(self.ids))]
        if self._corrections is not None:
            lengths += self._corrections.take(indices % len(self.ids))
        return np.asarray(lengths)

    def find_token_indices(self, byte_positions: NDArray[np.integer[Any]]) -> NDArray[np.int64]:
        """Return the index in `ids` of the token that covers each of `byte_positions`."""
        positions = np.asarray(byte_positions, np.int64)
        following = np.searchsorted(self._text_starts, positions, "right")
        # Measured from the end of the document, text and tokens agree.
        targets = self._document_starts[following] - (self._text_starts[following] - positions)
        starts, text_starts = self._document_starts[following - 1], self._text_starts[following - 1]
        if self._is_approximate:
            scale = (self._document_starts[following] - starts) / (self._text_starts[following] - text_starts)
            targets = starts + ((positions - text_starts) * scale).astype(np.int64)
        targets = np.maximum(targets, starts)
        strides = np.searchsorted(self._stride_starts, targets, "right") - 1
        ends = self._get_stored_lengths(strides[..., None] * _STRIDE + np.arange(_STRIDE)).cumsum(axis=-1)
        preceding_counts = (ends <= (targets - self._stride_starts[strides])[..., None]).sum(axis=-1)
        return np.asarray(strides * _STRIDE + preceding_counts, np.int64)


def encode(tokenizer: Tokenizer, partition: Partition, store: Store) -> Encoded:
    """Return the cached ids of `partition`. Raises LossyError if a document does not round-trip."""
    cache_key_fields = {"tokenizer": tokenizer.sha256, "partition": partition.sha256, "version": _VERSION}
    return Encoded(
        store.get_or_build("cache/encoded", cache_key_fields, partial(_write_arrays, tokenizer, partition))
    )


def _write_arrays(tokenizer: Tokenizer, partition: Partition, directory: Path) -> None:
    counts = np.zeros(tokenizer.vocab_size, np.int64)
    token_lengths = np.array(list(map(len, tokenizer.token_bytes)))
    token_count = token_bytes = 0
    with ExitStack() as stack:
        ids, offsets, document_starts, stride_starts = (
            stack.enter_context((directory / name).open("wb"))
            for name in ("ids", "offsets", "document_starts", "stride_starts")
        )
        offsets.write(np.int64(0).tobytes())
        document_starts.write(np.int64(0).tobytes())
        for batch in round_trip_batches(tokenizer, partition):
            if batch.mismatches:
                raise LossyError(
                    _format_lossy_message(tokenizer, partition, batch.mismatches[0]), batch.mismatches[0]
                )
            ids.write(batch.ids.data)
            offsets.write((token_count + batch.offsets[1:]).data)
            document_starts.write((token_bytes + batch.token_starts[batch.offsets[1:]]).data)
            stride_starts.write(
                (token_bytes + batch.token_starts[-token_count % _STRIDE : -1 : _STRIDE]).data
            )
            if tokenizer.marked_types:
                with (directory / _CORRECTIONS).open("ab") as file:
                    file.write((np.diff(batch.token_starts) - token_lengths[batch.ids]).astype(np.int8).data)
            counts += batch.counts
            token_count += len(batch.ids)
            token_bytes += int(batch.token_starts[-1])
    arrays = {
        "counts": counts,
        "token_lengths": token_lengths,
        "document_bytes": partition.document_bytes,
        "text_starts": np.concatenate(([0], np.cumsum(partition.document_bytes))),
    }
    if not tokenizer.has_exact_token_bytes:
        (directory / _APPROXIMATE).touch()
    for name, values in arrays.items():
        (directory / name).write_bytes(np.asarray(values, np.int64).data)


def _format_lossy_message(tokenizer: Tokenizer, partition: Partition, mismatch: RoundTripMismatch) -> str:
    message = (
        f"The tokenizer {tokenizer.entry} loses bytes of {partition.role}, so it gets no bits per byte.\n"
        f"{mismatch}\n"
    )
    if not tokenizer.has_exact_token_bytes:
        return message + "decode(encode(text)) must return every document exactly."
    override = shlex.quote(f"corpus.exclude_lossy=[{quote_value(tokenizer.entry)}]")
    return message + (
        f"If only a few documents are affected, add {override} to every run that you will compare. "
        "It removes them for all tokenizers and reports their fraction. The list can name several tokenizers."
    )
