"""An ordered set of documents whose text is read from disk on demand."""

import hashlib
import os
import re
import struct
import weakref
from bisect import bisect_right
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import pairwise
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from lmaudit.corpus.domains import DEFAULT_DOMAIN, Candidate, Mixer, Weights
from lmaudit.errors import UserError

# One row for each document. `sha256` is four big-endian words, so it sorts as its hex form does.
# `split_hash` decides the role, `source` indexes the file names, and `line` is 0 for a whole file.
# `group` is equal for related documents, and `domain` indexes the names of the domains.
INDEX = np.dtype(
    [
        ("sha256", ">u8", 4),
        ("split_hash", "<u8"),
        ("start", "<i8"),
        ("line", "<i8"),
        ("size", "<u4"),
        ("source", "<u4"),
        ("group", "<u8"),
        ("domain", "<u4"),
    ]
)
INDEX_ROW = struct.Struct("<32sQqqIIQI")
Index = NDArray[np.void]


class TextFile:
    """Slices of a file, read on demand. A memory map would count all it touched as the process's memory."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self._descriptor = os.open(path, os.O_RDONLY)
        weakref.finalize(self, os.close, self._descriptor)

    def __getitem__(self, span: slice) -> bytes:
        return os.pread(self._descriptor, span.stop - span.start, span.start)

    def __reduce__(self) -> tuple[Any, ...]:
        return TextFile, (self.path,)


class ConcatenatedText:
    """Several texts in one address space. `offsets` has the start of each, and no slice spans two."""

    def __init__(self, texts: Sequence[TextFile | ConcatenatedText], offsets: Sequence[int]) -> None:
        self.texts, self.offsets = texts, offsets

    def __getitem__(self, span: slice) -> bytes:
        index = bisect_right(self.offsets, span.start) - 1
        return self.texts[index][span.start - self.offsets[index] : span.stop - self.offsets[index]]


@dataclass(frozen=True, eq=False, repr=False)
class Partition:
    role: str
    _text: TextFile | ConcatenatedText | bytes
    _index: Index
    _sources: Sequence[str]
    """For each source, the words before a line number: `notes.jsonl line`, `notes.parquet row`."""
    domain_names: Sequence[str] = (DEFAULT_DOMAIN,)
    """Every domain of the corpus, also those without a document here."""
    weights: Weights | None = None
    """The target fraction of the bytes for each domain, with a sum of 1. None if no weights were set."""

    @classmethod
    def from_texts(
        cls,
        texts: Iterable[str],
        role: str = "text",
        *,
        source: str = "document",
        lines: Sequence[int] | None = None,
    ) -> Partition:
        """Return an in-memory partition of `texts`, in order. An origin is `source` and one of `lines`."""
        documents = [text.encode() for text in texts]
        index = np.zeros(len(documents), INDEX)
        digests = b"".join(hashlib.sha256(document).digest() for document in documents)
        index["sha256"] = np.frombuffer(digests, ">u8").reshape(-1, 4)
        index["split_hash"] = index["group"] = np.arange(len(documents))
        index["size"] = [len(document) for document in documents]
        index["start"] = np.cumsum(index["size"]) - index["size"]
        index["line"] = np.arange(1, len(documents) + 1) if lines is None else lines
        return cls(role, b"".join(documents), index, [source])

    @classmethod
    def from_hashes(cls, hex_digests: Sequence[str]) -> Partition:
        """Return a partition with these document hashes and no text, to reproduce an order."""
        index = np.zeros(len(hex_digests), INDEX)
        index["sha256"] = np.frombuffer(bytes.fromhex("".join(hex_digests)), ">u8").reshape(-1, 4)
        return cls("hashes", b"", index, [])

    @cached_property
    def sha256(self) -> str:
        """The SHA-256 of the concatenated document digests: it depends on content and order only."""
        return hashlib.sha256(self._index["sha256"].tobytes()).hexdigest()

    @cached_property
    def document_bytes(self) -> NDArray[np.int64]:
        return self._index["size"].astype(np.int64)

    @cached_property
    def text_bytes(self) -> int:
        return int(self.document_bytes.sum())

    @property
    def split_hashes(self) -> NDArray[np.uint64]:
        """The split hashes, which are equal within a group, a block, or a role of `presplit`."""
        return self._index["split_hash"]

    @property
    def groups(self) -> NDArray[np.uint64]:
        """Equal for related documents: one value of `group_field`, or one block of lines or paragraphs."""
        return self._index["group"]

    @property
    def domain_indices(self) -> NDArray[np.uint32]:
        """The index in `domain_names` of each document's domain."""
        return self._index["domain"]

    @cached_property
    def domains(self) -> list[str]:
        """The domain of each document."""
        return [self.domain_names[index] for index in self.domain_indices.tolist()]

    @cached_property
    def domain_bytes(self) -> dict[str, int]:
        """The size of each domain that has documents here, in order of name."""
        sizes = np.bincount(self.domain_indices, self.document_bytes, len(self.domain_names))
        return {name: int(size) for name, size in sorted(zip(self.domain_names, sizes, strict=True)) if size}

    @cached_property
    def domain_weights(self) -> dict[str, float]:
        """Each domain's weight in a total score: `weights`, or else its fraction of the bytes."""
        if self.weights is None:
            return {name: size / self.text_bytes for name, size in self.domain_bytes.items()}
        if missing := sorted(self.weights.keys() - self.domain_bytes.keys()):
            raise UserError(
                f"Domain '{missing[0]}' has a weight but no document in the selected part of {self.role}. "
                "Raise protocol.eval_bytes, or check what corpus.exclude_lossy removed."
            )
        return dict(self.weights)

    @cached_property
    def document_weights(self) -> NDArray[np.float64]:
        """Factors f such that `f @ bits / text_bytes` is the sum of weight times BPB over the domains.

        `f @ document_bytes` equals `text_bytes`. Without `weights`, every factor is 1.
        """
        if self.weights is None:
            return np.ones(len(self))
        factors = [
            self.domain_weights.get(name, 0) * self.text_bytes / self.domain_bytes.get(name, 1)
            for name in self.domain_names
        ]
        return np.array(factors)[self.domain_indices]

    def find_domain_rows(self, name: str) -> NDArray[np.intp]:
        """Return the indices of the documents of the domain `name`."""
        if name not in self.domain_names:
            return np.empty(0, np.intp)
        return np.flatnonzero(self.domain_indices == self.domain_names.index(name))

    def hash_domains(self) -> str:
        """Return a hash of the assignment of documents to domains, which `sha256` does not cover."""
        return hashlib.sha256(
            repr(list(self.domain_names)).encode() + self.domain_indices.tobytes()
        ).hexdigest()

    def with_weights(self, weights: Weights | None) -> Partition:
        return replace(self, weights=weights)

    def get_truncated_hashes(self) -> NDArray[np.uint64]:
        """Return the first 64 bits of each document's SHA-256."""
        return self._index["sha256"][:, 0].astype(np.uint64)

    def sort_by_offset(self) -> Partition:
        """Return the documents in the order in which they were read from their sources."""
        return self.select(np.argsort(self._index["start"]))

    def list_document_hashes(self) -> list[str]:
        return self._index["sha256"].tobytes().hex(" ", 32).split()

    def __len__(self) -> int:
        return len(self._index)

    def __getitem__(self, index: int) -> str:
        return self.get_document(index).decode()

    def __iter__(self) -> Iterator[str]:
        return map(bytes.decode, self.iter_documents())

    def __repr__(self) -> str:
        return f"<Partition {self.role}: {len(self):,} documents, {self.text_bytes:,} bytes>"

    def get_document(self, index: int) -> bytes:
        start = int(self._index["start"][index])
        return self._text[start : start + int(self._index["size"][index])]

    def iter_documents(self) -> Iterator[bytes]:
        for start, size in zip(map(int, self._index["start"]), map(int, self._index["size"]), strict=True):
            yield self._text[start : start + size]

    def get_source(self, index: int) -> str:
        """Return the name of the file that contains the document `index`."""
        return re.sub(r" (line|row)$", "", self._sources[self._index["source"][index]])

    def get_origin(self, index: int) -> str:
        """Return the file and line of the document `index`, for messages."""
        row = self._index[index]
        return format_source_location(self._sources[row["source"]], int(row["line"]))

    def select(self, indices: ArrayLike | slice) -> Partition:
        """Return the documents at `indices`, in that order."""
        rows = indices if isinstance(indices, slice) else np.asarray(indices)
        if isinstance(rows, np.ndarray) and not rows.size:
            rows = slice(0)
        return replace(self, _index=self._index[rows])

    def split_batches(self, byte_count: int) -> list[Partition]:
        return [self.select(rows) for rows in split_into_batches(self.document_bytes, byte_count)]

    def take_prefix(self, byte_count: int) -> Partition:
        """Return the first documents, through the one that reaches `byte_count`; all if none does."""
        return self.select(slice(count_prefix_documents(self.document_bytes, byte_count)))

    def sample(self, byte_count: int, number: int) -> Partition:
        """Return a prefix of the shuffle `number`, so a smaller sample is a prefix of a larger one.

        With `weights`, the domains are interleaved so that the sample has those fractions of the bytes.
        """
        shuffled = self.shuffle(number)
        if self.weights is None:
            return shuffled.take_prefix(byte_count)
        sizes, rows = (
            shuffled.document_bytes,
            {name: shuffled.find_domain_rows(name) for name in self.weights},
        )
        candidates = {
            name: map(Candidate, sizes[rows[name]].tolist(), rows[name].tolist(), strict=True)
            for name in rows
        }
        mixer = Mixer(candidates, self.weights)
        sample = shuffled.select(list(mixer.iter_rows(byte_count, drain=True)))
        mixer.check_fractions("the fitting sample", "Raise tokenizer.fit_bytes")
        return sample

    def shuffle(self, number: int) -> Partition:
        """Return the documents in the pseudorandom order that `number` names.

        Documents are ranked by SplitMix64's finalizer over their hash and the number's. No library's
        random stream is involved, so the sample is the same in every release.
        """
        salt = int.from_bytes(hashlib.sha256(f"sample {number}".encode()).digest()[:8])
        rank = self._index["sha256"][:, 1] ^ np.uint64(salt)
        for shift, factor in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB), (31, 1)):
            rank = (rank ^ (rank >> np.uint64(shift))) * np.uint64(factor)
        return self.select(np.argsort(rank, kind="stable"))


def count_prefix_documents(sizes: NDArray[np.integer[Any]], byte_count: int) -> int:
    """Return how many documents of `sizes` start before the offset `byte_count`."""
    return int(np.searchsorted(np.cumsum(sizes, dtype=np.int64) - sizes, byte_count))


def split_into_batches(sizes: NDArray[np.integer[Any]], byte_count: int) -> list[slice]:
    """Return consecutive slices of about `byte_count` bytes. A larger document ends its batch."""
    starts = np.cumsum(sizes, dtype=np.int64) - sizes
    firsts = np.flatnonzero(np.diff(starts // byte_count, prepend=-1)).tolist()
    return [slice(first, end) for first, end in pairwise([*firsts, len(sizes)])]


def format_source_location(source: str, line: int) -> str:
    """Return `notes.jsonl line 12`, or only the file name if `line` is 0, which means a whole file."""
    return f"{source} {line}" if line else source.removesuffix(" line")
