"""The seeded order of a stream, of which every prefix is spread over the data set.

A small role takes a short prefix and `lm_train` a long one, so in file order they would differ in crawl or
topic. Here the shards are shuffled and read `OPEN_SHARDS` at a time, each at a rate in proportion to its
size. The order depends on no cap, so a larger cap only adds documents.

Every constant and hash here determines the text of stored results.
"""

import heapq
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import batched
from operator import itemgetter

from lmaudit.corpus.readers.columnar import shuffle_indices
from lmaudit.corpus.readers.records import Document

OPEN_SHARDS = 64
BUFFER_CHARACTERS = 1_000_000
"""Consecutive documents of a shard are shuffled in buffers of this size."""


def interleave_shards(
    shards: Sequence[Iterable[Document]], get_size: Callable[[int], int], seed: int
) -> Iterator[tuple[int, Document]]:
    """Yield each document with the index of its shard. `get_size` gives the stored bytes of a shard."""
    for indices in batched(shuffle_indices(len(shards), f"shards {seed}"), OPEN_SHARDS, strict=False):
        streams = [
            _add_progress(_shuffle_buffers(shards[index], f"{seed} {index}"), index, get_size(index))
            for index in indices
        ]
        for _, index, document in heapq.merge(*streams, key=itemgetter(0)):
            yield index, document


def _add_progress(
    documents: Iterable[Document], index: int, size: int
) -> Iterator[tuple[float, int, Document]]:
    """Yield each document after the position of its middle, relative to the `size` of the shard `index`."""
    position = 0
    for document in documents:
        yield (position + len(document.text) / 2) / max(1, size), index, document
        position += len(document.text)


def _shuffle_buffers(documents: Iterable[Document], salt: str) -> Iterator[Document]:
    buffer: list[Document] = []
    character_count = 0
    for document in documents:
        buffer.append(document)
        # The constant bounds the number of short documents.
        character_count += len(document.text) + 100
        if character_count >= BUFFER_CHARACTERS:
            yield from (buffer[index] for index in shuffle_indices(len(buffer), f"documents {salt}"))
            buffer, character_count = [], 0
    yield from (buffer[index] for index in shuffle_indices(len(buffer), f"documents {salt}"))
