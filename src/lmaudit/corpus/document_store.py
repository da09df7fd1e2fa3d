"""One stored copy of a source's distinct documents, and the rule that assigns each a role.

A document's *split hash* is 63 bits of its SHA-256, or of its group's. `corpus.shares` divides the range of
split hashes among the roles, so one store of local files serves any shares and any caps.
"""

import hashlib
import json
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import asdict, dataclass, field
from functools import lru_cache
from itertools import accumulate
from pathlib import Path
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from lmaudit.corpus.documents import encode_document
from lmaudit.corpus.partition import INDEX, INDEX_ROW, Index, format_source_location
from lmaudit.corpus.readers.records import Document
from lmaudit.errors import UserError
from lmaudit.specs.corpus import Role, Shares

STORE_VERSION = 3
TEXT_FILE, INDEX_FILE, COUNTS_FILE = "text.bin", "index.npy", "counts.json"
# `test` comes first, so that no change to the other shares moves a document into it or out of it.
ROLE_ORDER: tuple[Role, ...] = ("test", "lm_val", "tok_val", "tok_fit", "lm_train")
_SPLIT_HASH_RANGE = 2**63


@dataclass
class SourceCounts:
    """Counts and names of what was read from a source."""

    documents: int = 0
    """Includes empty and duplicate documents."""
    empty: int = 0
    duplicates: int = 0
    bad_rows: int = 0
    revision: str | None = None
    sources: list[str] = field(default_factory=list)
    """The names of a stream's parts. Local files are named again on each load, since they can move."""
    domains: dict[str, int] = field(default_factory=dict)
    """The index of each domain, in order of first occurrence."""
    filled_quotas: list[tuple[str, str | None]] = field(default_factory=list)
    """The roles and domains of which a stream may have more documents than were kept."""

    def add_domain(self, name: str) -> int:
        return self.domains.setdefault(name, len(self.domains))


class DocumentEntry(NamedTuple):
    data: bytes
    digest: bytes
    split_hash: int
    line: int
    source: int
    group: int
    domain: int


def compute_role_bounds(shares: Shares) -> list[int]:
    """Return the end of the split hashes of each role in `ROLE_ORDER`. A fraction of 0 gets none."""
    totals = list(accumulate(round(getattr(shares, role) * 10**12) for role in ROLE_ORDER))
    return [_SPLIT_HASH_RANGE * total // totals[-1] for total in totals]


def find_role_rows(index: Index, shares: Shares, role: Role) -> NDArray[np.intp]:
    role_index = ROLE_ORDER.index(role)
    start, end = [0, *compute_role_bounds(shares)][role_index : role_index + 2]
    return np.flatnonzero((index["split_hash"] >= start) & (index["split_hash"] < end))


def get_first_split_hash(role: Role) -> int:
    """Return a split hash that has `role` under the default shares, for presplit text."""
    return [0, *compute_role_bounds(Shares())][ROLE_ORDER.index(role)]


def hash_documents(
    documents: Iterable[Document],
    name: str,
    source: int,
    counts: SourceCounts,
    domain: str,
    split_hash: int | None = None,
) -> Iterator[DocumentEntry]:
    """Yield an entry for each of `documents`, and count those with only white space as empty.

    `domain` applies to documents that have none. `split_hash` overrides the computed one.
    """
    for document in documents:
        counts.documents += 1
        if not document.text or document.text.isspace():
            counts.empty += 1
            continue
        data = encode_document(document, name)
        digest = hashlib.sha256(data).digest()
        group_digest = digest if document.group is None else _hash_group(document.group)
        # The order within a role uses the other end of the hash.
        group = int.from_bytes(group_digest[-8:]) >> 1
        domain_index = counts.add_domain(document.domain or domain)
        yield DocumentEntry(
            data,
            digest,
            group if split_hash is None else split_hash,
            document.line,
            source,
            group,
            domain_index,
        )


@lru_cache(maxsize=1)
def _hash_group(group: str) -> bytes:
    return hashlib.sha256(group.encode(errors="surrogatepass")).digest()


def write_text(directory: Path, entries: Iterable[DocumentEntry]) -> Index:
    """Write the text of `entries` to `directory`, and return its index in input order."""
    rows, start = bytearray(), 0
    with (directory / TEXT_FILE).open("wb", buffering=1 << 20) as text:
        for data, digest, split_hash, line, source, group, domain in entries:
            text.write(data)
            rows += INDEX_ROW.pack(digest, split_hash, start, line, len(data), source, group, domain)
            start += len(data)
    return np.frombuffer(rows, INDEX)


def find_distinct_rows(index: Index, presplit_sources: Sequence[str] | None = None) -> NDArray[np.intp]:
    """Return one row for each distinct document, in hash order.

    Of its copies, the one with the highest split hash is kept: file order has no effect, and text
    that is repeated in many groups goes to training, not to the held-out roles.

    With `presplit_sources`, copies with different split hashes are an error.
    """
    # Sorting bytes compares the hash, then the split hash's complement, then the order read.
    keys = np.empty((len(index), 5), ">u8")
    keys[:, :4], keys[:, 4] = index["sha256"], ~index["split_hash"]
    order = np.argsort(keys.view("S40").ravel(), kind="stable")
    del keys
    duplicates = np.ones(len(index), bool)
    duplicates[:1] = False
    for word in index["sha256"].T:
        ordered = word[order]
        duplicates[1:] &= ordered[1:] == ordered[:-1]
    if presplit_sources is not None:
        _reject_leaks(index, order, np.flatnonzero(duplicates), presplit_sources)
    return order[~duplicates]


def _reject_leaks(
    index: Index, order: NDArray[np.intp], duplicates: NDArray[np.intp], sources: Sequence[str]
) -> None:
    leaks = duplicates[index["split_hash"][order[duplicates]] != index["split_hash"][order[duplicates - 1]]]
    if len(leaks):
        pair = index[order[leaks[0] - 1 : leaks[0] + 1]]
        first, second = (format_source_location(sources[row["source"]], int(row["line"])) for row in pair)
        raise UserError(
            f"The same document is in two roles: {first} and {second} ({len(leaks):,} such pair(s) in all). "
            "Keep each document in one role, or let corpus=files do the split."
        )


def write_index(directory: Path, index: Index, counts: SourceCounts) -> None:
    np.save(directory / INDEX_FILE, index)
    (directory / COUNTS_FILE).write_text(json.dumps(asdict(counts)))


def read_index(directory: Path) -> tuple[Index, SourceCounts]:
    return np.load(directory / INDEX_FILE, mmap_mode="r"), SourceCounts(
        **json.loads((directory / COUNTS_FILE).read_bytes())
    )
