"""Split documents into the pretokens of a pattern, and count the distinct ones.

The tokenizers library does the splitting, so fitting and encoding cannot disagree about a pattern or about
Unicode. It reports no offsets, so it is given a model in which the last byte of a pretoken has a separate id.
Under the named patterns a space after a non-whitespace character always starts a pretoken. For them, the
chunks between such spaces are counted first, and only the distinct chunks, about a tenth of English text, go
through the library. Chunks of text without spaces hardly repeat, so their table is emptied when it is full.
"""

import json
from collections.abc import Iterator
from itertools import pairwise
from typing import Any

import numpy as np

from lmaudit.corpus import Partition
from lmaudit.errors import UserError
from lmaudit.jit import Array, compile_kernel
from lmaudit.progress import format_bytes
from lmaudit.specs.tokenizer import MAX_FIT_BYTES
from lmaudit.tokenization.bpe.counting import PretokenCounter, Pretokens, add_counts, iter_group_counts
from lmaudit.tokenization.byte_level import BYTE_ALPHABET, serialize_bpe
from lmaudit.tokenization.hf_backend import Backend, LibraryError
from lmaudit.tokenization.isolation import compile_tokenizer
from lmaudit.tokenization.patterns import PATTERNS

_SPACE = 0x20
_JOINED_BYTES = 1 << 14
_MAX_CHUNK_BYTES = 1 << 26
_BOUNDARY_VOCAB = {
    token: index
    for index, token in enumerate([*BYTE_ALPHABET, *(f"{character}</w>" for character in BYTE_ALPHABET)])
}


def count_pretokens(partition: Partition, regex: str | None) -> Pretokens:
    """Return the distinct pretokens of `partition`, or its documents if `regex` is None."""
    partition = partition.select(partition.document_bytes > 0)
    if regex is None:
        if partition.text_bytes > MAX_FIT_BYTES + partition.document_bytes.max(initial=0):
            raise UserError(
                f"Without a pattern, a fit takes at most {format_bytes(MAX_FIT_BYTES)}, and this sample has "
                f"{format_bytes(partition.text_bytes)}. Lower tokenizer.fit_bytes."
            )
        return _read_documents(partition)
    try:
        boundary_tokenizer = _build_boundary_tokenizer(regex)
        if regex not in PATTERNS.values():
            return add_counts(
                iter_group_counts(
                    lambda rows: _apply_pattern(_read_documents(partition.select(rows)), boundary_tokenizer),
                    partition.document_bytes,
                )
            )
        return add_counts(
            counts
            for chunks in _iter_distinct_chunks(partition)
            for counts in _iter_chunk_pretokens(chunks, boundary_tokenizer)
        )
    except LibraryError as error:
        raise UserError(
            f"The pattern {regex} failed in the tokenizers library: {error}. Correct tokenizer.pattern; "
            f"the named patterns ({', '.join(PATTERNS)}) accept any text."
        ) from None


def count_pipeline_pretokens(partition: Partition, pipeline: dict[str, Any]) -> Pretokens:
    """Return the distinct pretokens that a `tokenizer.json` passes to its model, as bytes.

    `pipeline` has the file's `normalizer`, a `pre_tokenizer` that maps bytes to `BYTE_ALPHABET`, and
    `added_tokens`, whose matches are not counted.
    """
    # An added token that is one character of `BYTE_ALPHABET` would get the id of a byte.
    added_tokens = [
        token | {"id": len(_BOUNDARY_VOCAB) + index}
        for index, token in enumerate(
            row for row in pipeline["added_tokens"] if row["content"] not in _BOUNDARY_VOCAB
        )
    ]
    description = json.loads(_serialize_boundary_model(None)) | pipeline | {"added_tokens": added_tokens}
    boundary_tokenizer = compile_tokenizer(json.dumps(description), description)

    def split_rows(rows: slice) -> Pretokens:
        ids = np.concatenate(boundary_tokenizer.encode(list(partition.select(rows))))
        ids = ids[ids < len(_BOUNDARY_VOCAB)]
        return Pretokens.from_offsets(ids.astype(np.uint8), np.flatnonzero(np.append(True, ids >= 256)))

    return add_counts(iter_group_counts(split_rows, partition.document_bytes))


def _iter_distinct_chunks(partition: Partition) -> Iterator[Pretokens]:
    """Yield the chunks of `partition`, in tables of about `_MAX_CHUNK_BYTES` at most."""
    counter = PretokenCounter()
    for counts in iter_group_counts(
        lambda rows: _split_chunks(_read_documents(partition.select(rows))), partition.document_bytes
    ):
        counter.add(counts)
        if counter.distinct_bytes > _MAX_CHUNK_BYTES:
            chunks, counter = counter.to_pretokens(), PretokenCounter()
            yield chunks
    chunks = counter.to_pretokens()
    del counter
    yield chunks


def _iter_chunk_pretokens(chunks: Pretokens, boundary_tokenizer: Backend) -> Iterator[Pretokens]:
    return iter_group_counts(
        lambda rows: _apply_pattern(chunks.select(rows), boundary_tokenizer, rejoin=True),
        np.diff(chunks.offsets),
        "Splitting",
    )


def _read_documents(partition: Partition) -> Pretokens:
    text = np.frombuffer(bytearray().join(partition.iter_documents()), np.uint8)
    return Pretokens.from_offsets(text, np.concatenate(([0], np.cumsum(partition.document_bytes))))


def _split_chunks(documents: Pretokens) -> Pretokens:
    return _split_at_boundaries(documents, _find_chunk_boundaries(documents.text))


def _apply_pattern(segments: Pretokens, boundary_tokenizer: Backend, rejoin: bool = False) -> Pretokens:
    """Split each of `segments` by the pattern. With `rejoin`, chunks are encoded in longer texts."""
    offsets = _join_chunks(segments) if rejoin else segments.offsets
    texts = [str(segments.text[start:end].data, "utf-8") for start, end in pairwise(offsets.tolist())]
    return _split_at_boundaries(
        segments, np.concatenate([[True], *(ids >= 256 for ids in boundary_tokenizer.encode(texts))])
    )


def _split_at_boundaries(segments: Pretokens, is_boundary: Array) -> Pretokens:
    """Return the parts of `segments` between boundaries, each with the count of its segment."""
    is_boundary[segments.offsets] = True
    offsets = np.flatnonzero(is_boundary)
    part_counts = np.diff(np.searchsorted(offsets, segments.offsets))
    return Pretokens(segments.text, offsets, np.repeat(segments.counts, part_counts))


def _join_chunks(chunks: Pretokens) -> Array:
    """Return the offsets of longer texts, in which the pattern splits at every chunk boundary."""
    keep = ~_find_chunk_boundaries(chunks.text)[chunks.offsets]
    keep[1:] |= np.diff(chunks.offsets // _JOINED_BYTES) > 0
    return np.asarray(chunks.offsets[keep])


def _serialize_boundary_model(regex: str | None) -> str:
    return serialize_bpe(_BOUNDARY_VOCAB, [], regex, end_of_word_suffix="</w>")


def _build_boundary_tokenizer(regex: str) -> Backend:
    description = _serialize_boundary_model(regex)
    return compile_tokenizer(description, json.loads(description))


@compile_kernel
def _find_chunk_boundaries(text: Array) -> Array:
    """Mark the offsets, through the end, between a non-whitespace character and a space."""
    is_boundary = np.zeros(len(text) + 1, np.bool_)
    before, after, between = text[:-1], text[1:], is_boundary[1:]
    for index in range(len(after)):
        between[index] = (after[index] == _SPACE) & (before[index] > _SPACE)
    # Whitespace beyond ASCII has two bytes led by C2, or three led by E1 to E3.
    after_two_bytes, after_three_bytes = is_boundary[2:], is_boundary[3:]
    for index in range(len(after_two_bytes)):
        after_two_bytes[index] &= text[index] != 0xC2
    for index in range(len(after_three_bytes)):
        after_three_bytes[index] &= (text[index] < 0xE1) | (text[index] > 0xE3)
    return is_boundary
