"""The bits of each token as a CSV file, with the token's byte offsets in its document."""

import csv
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from lmaudit.corpus import Partition
from lmaudit.store import write_atomically
from lmaudit.tokenization import Encoded, Tokenizer
from lmaudit.tokenization.custom.adapter import CustomTokenizer

MAX_GROUP_TOKENS = 32
"""The most consecutive tokens of a Python class that are decoded together to find their text."""


def write_token_table(
    path: Path,
    tokenizer: Tokenizer,
    text: Partition,
    encoded: Encoded,
    bits: NDArray[np.float64],
    is_scored: NDArray[np.bool_],
) -> None:
    """The file holds no text: `document` is the line of `lm_val.sha256` in the manifest, counted from 0."""
    with write_atomically(path) as temporary_path, temporary_path.open("w", newline="") as file:
        writer = csv.writer(file)
        writer.writerow(["document", "start", "end", "id", "bits", "scored"])
        for index, document in enumerate(text.iter_documents()):
            indices = np.arange(encoded.offsets[index], encoded.offsets[index + 1])
            ids = encoded.ids[indices].tolist()
            ends = find_token_ends(tokenizer, document, ids, encoded.get_token_lengths(indices)).tolist()
            columns = [0, *ends[:-1]], ends, ids, bits[indices].tolist(), is_scored[indices].tolist()
            writer.writerows((index, *row) for row in zip(*columns, strict=True))


def find_token_ends(
    tokenizer: Tokenizer, document: bytes, ids: list[int], lengths: NDArray[np.int64]
) -> NDArray[np.int64]:
    """Return the byte offset at which each token ends. The tokens tile `document`."""
    if not isinstance(tokenizer, CustomTokenizer):
        # Counted from the end, since a space that is put before the document is no byte of it.
        return np.asarray(np.maximum(0, len(document) - lengths.sum() + lengths.cumsum()))
    ends, start, position = np.zeros(len(ids), np.int64), 0, 0
    while start < len(ids):
        # If no short group decodes to the text here, as under a stateful decoder, interpolate the rest.
        stop, size = len(ids), len(document) - position
        for candidate in range(start + 1, min(start + MAX_GROUP_TOKENS, len(ids))):
            decoded = tokenizer.decode_part(ids[start:candidate]) or b""
            if decoded and document[position : position + len(decoded)].lower() == decoded.lower():
                stop, size = candidate, len(decoded)
                break
        totals = lengths[start:stop].cumsum()
        ends[start:stop] = position + totals * size // max(1, totals[-1])
        ends[stop - 1] = position + size
        start, position = stop, position + size
    return ends
