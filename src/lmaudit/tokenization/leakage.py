"""Detect a tokenizer that was fitted on held-out text: by its provenance, or else from its vocabulary.

The statistical test splits the rest of the corpus into blocks of the held-out text's size. If the vocabulary
does not depend on the held-out text, a type that occurs in no block is at most as likely to occur there as a
type that occurs in exactly one (the inequality behind Chao's estimate of unseen species). A fit reverses
that, since each of its types occurs somewhere in its text. Counting the exclusive types alone would miss a
fit on the whole corpus, which gives every block equally many.
"""

import json
import math
from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass
from itertools import pairwise
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from lmaudit.corpus import Corpus, Partition
from lmaudit.errors import UserError
from lmaudit.store import Store
from lmaudit.tokenization.custom.adapter import CustomTokenizer
from lmaudit.tokenization.hf_backend import Ids
from lmaudit.tokenization.provenance import compute_fitted_fraction, compute_passage_fraction
from lmaudit.tokenization.round_trip import round_trip_batches
from lmaudit.tokenization.tokenizer import Tokenizer

SIGNIFICANCE_LEVEL = 1e-6
MAX_FITTED_FRACTION = 0.01
"""Unrelated corpora can have a few short documents in common."""
MAX_PASSAGE_FRACTION = 0.5
"""Unrelated documents of one kind, such as source files, can share many passages."""
MIN_EXCLUSIVE_FRACTION = 0.05
"""The least effect that counts. Fisher's test takes types as independent, but a topic brings many at once."""
MAX_VERBATIM_FRACTION = 0.1
VERBATIM_BYTES = 100
"""A fit that runs out of pairs keeps whole passages as types, which are then too few for the test."""
MAX_REFERENCE_BYTES, MIN_REFERENCE_BLOCKS = 32_000_000, 4
"""The reference is subsampled to about the larger of these: bytes, or blocks of the held-out size."""
MAX_PYTHON_REFERENCE_BYTES = 4_000_000
"""The limit for a tokenizer written in Python, which encodes many times more slowly."""
_REFERENCE_ROLES = ("tok_fit", "tok_val", "lm_train", "lm_val")
_VERSION = 2


@dataclass(frozen=True)
class OccurrenceTable:
    """Types by the number of reference blocks that hold them, and by whether the held-out text does."""

    exclusive: int
    """In no block, and in the held-out text."""
    absent: int
    """In no block, and not in the held-out text."""
    singletons: int
    """In exactly one block."""
    recurring: int
    """The singletons that are in the held-out text too."""
    doubletons: int
    """In exactly two blocks."""
    block_count: float

    @classmethod
    def from_counts(
        cls, block_counts: NDArray[np.int64], is_held_out: NDArray[np.bool_], block_count: float
    ) -> OccurrenceTable:
        unseen, single = is_held_out[block_counts == 0], is_held_out[block_counts == 1]
        counts = unseen.sum(), (~unseen).sum(), len(single), single.sum(), (block_counts == 2).sum()
        exclusive, absent, singletons, recurring, doubletons = map(int, counts)
        return cls(exclusive, absent, singletons, recurring, doubletons, block_count)

    def compute_p_value(self) -> float:
        """Return the p-value of Fisher's one-sided exact test, or 1 below `MIN_EXCLUSIVE_FRACTION`.

        Each count is replaced by that of the mean reference block if that is weaker evidence. Otherwise
        held-out text in another language, with many exclusive types and no recurring ones, would look fitted.
        """
        exclusive = min(self.exclusive, round(self.singletons / self.block_count))
        recurring = min(self.singletons, max(self.recurring, round(2 * self.doubletons / self.block_count)))
        unseen, present = exclusive + self.absent, exclusive + recurring
        if exclusive <= MIN_EXCLUSIVE_FRACTION * unseen:
            return 1.0
        log_total = _compute_log_binomial(unseen + self.singletons, present)
        return sum(
            math.exp(
                _compute_log_binomial(unseen, k)
                + _compute_log_binomial(self.singletons, present - k)
                - log_total
            )
            for k in range(exclusive, min(unseen, present) + 1)
        )


def _compute_log_binomial(n: int, k: int) -> float:
    """Return ln C(n, k). Importing `scipy.stats` would take longer than most measurements do."""
    return math.lgamma(n + 1) - math.lgamma(k + 1) - math.lgamma(n - k + 1)


def require_unseen(tokenizer: Tokenizer, held_out: Partition, corpus: Corpus, store: Store) -> None:
    """Raise UserError if `tokenizer` was fitted on `held_out`, a role of `corpus` (`test` included)."""
    if evidence := find_leakage(tokenizer, held_out, corpus, store):
        raise UserError(
            f"The tokenizer {tokenizer.entry} was fitted on the text of {held_out.role}, so its score there "
            f"would be too good: {evidence}.\n"
            "Score it on text that it has not seen: set corpus.path to other text, or use corpus=presplit "
            "with new text as tok_val, lm_val and test. Or fit it again on tok_fit alone: `lmaudit fit` does "
            "that under the same corpus settings."
        )


def find_leakage(tokenizer: Tokenizer, held_out: Partition, corpus: Corpus, store: Store) -> str | None:
    """Return the evidence that `tokenizer` was fitted on `held_out`, or None if there is none."""
    if (fraction := compute_fitted_fraction(tokenizer, held_out, store)) > MAX_FITTED_FRACTION:
        return f"its fitting sample holds {fraction:.0%} of the bytes of {held_out.role}"
    if (fraction := compute_passage_fraction(tokenizer, held_out, corpus, store)) > MAX_PASSAGE_FRACTION:
        return f"its fitting sample holds {fraction:.0%} of the passages of {held_out.role}"
    reference = [
        corpus.partition(role)
        for role in _REFERENCE_ROLES
        if role != held_out.role and corpus.manifest.partitions[role].documents
    ]

    def write_entry(directory: Path) -> None:
        ids = np.concatenate(list(_encode_by_group(tokenizer, [held_out])))
        limit = MAX_PYTHON_REFERENCE_BYTES if isinstance(tokenizer, CustomTokenizer) else MAX_REFERENCE_BYTES
        sample = _sample_reference(reference, held_out.text_bytes, limit)
        block_counts = _count_blocks(tokenizer, sample, held_out.text_bytes)
        block_count = max(1, sum(text.text_bytes for text in sample) / held_out.text_bytes)
        tables = _build_tables(tokenizer, ids, block_counts, block_count)
        p_value = min(1, len(tables) * min(table.compute_p_value() for table in tables))  # Bonferroni
        unique_ids = np.flatnonzero(
            (np.bincount(ids, minlength=len(block_counts)) == 1) & (block_counts == 0)
        )
        lengths = [len(tokenizer.token_bytes[index]) for index in unique_ids.tolist()]
        verbatim_bytes = sum(length for length in lengths if length >= VERBATIM_BYTES)
        result = asdict(tables[0]) | {"p_value": p_value, "verbatim_bytes": verbatim_bytes}
        (directory / "test.json").write_text(json.dumps(result))

    hashes = [text.sha256 for text in (held_out, *reference)]
    key_fields = {"tokenizer": tokenizer.sha256, "texts": hashes, "version": _VERSION}
    result = json.loads(
        (store.get_or_build("cache/leakage", key_fields, write_entry) / "test.json").read_bytes()
    )
    if (fraction := result["verbatim_bytes"] / held_out.text_bytes) > MAX_VERBATIM_FRACTION:
        return f"its vocabulary holds {fraction:.0%} of {held_out.role} verbatim"
    if result["p_value"] >= SIGNIFICANCE_LEVEL:
        return None
    return (
        f"{result['exclusive']:,} of the {result['exclusive'] + result['absent']:,} types that occur nowhere "
        f"else in the corpus occur in {held_out.role} (p < {SIGNIFICANCE_LEVEL:g})"
    )


def _sample_reference(texts: Sequence[Partition], block_bytes: int, max_bytes: int) -> list[Partition]:
    """Return evenly spaced blocks of each of `texts`. Whole blocks keep related documents together."""
    limit = max(max_bytes, MIN_REFERENCE_BLOCKS * block_bytes)
    stride = math.ceil(sum(text.text_bytes for text in texts) / limit)
    samples = []
    for text in map(_sort_by_group, texts):
        blocks = (np.cumsum(text.document_bytes) - text.document_bytes) // block_bytes
        samples.append(text.select(blocks % stride == 0))
    return samples


def _sort_by_group(text: Partition) -> Partition:
    return text.select(np.argsort(text.split_hashes, kind="stable"))


def _build_tables(
    tokenizer: Tokenizer, ids: Ids, block_counts: NDArray[np.int64], block_count: float
) -> list[OccurrenceTable]:
    """Return the table of the held-out `ids`, then that of their second half against their first.

    The second covers the types that no block holds, and detects a fit on little else than `ids`.
    """
    is_maximal = find_maximal_types(tokenizer.token_bytes)
    blocks = block_counts[is_maximal]
    first, second = (np.isin(np.flatnonzero(is_maximal), half) for half in np.array_split(ids, 2))
    return [
        OccurrenceTable.from_counts(blocks, first | second, block_count),
        OccurrenceTable.from_counts(first[blocks == 0].astype(np.int64), second[blocks == 0], 1),
    ]


def find_maximal_types(token_bytes: Sequence[bytes]) -> NDArray[np.bool_]:
    """Mark the types that are no prefix or suffix of another. Longer types hide the others' occurrences."""
    is_maximal = np.array([len(token) > 1 for token in token_bytes])
    for tokens in (token_bytes, [token[::-1] for token in token_bytes]):
        for index, following in pairwise(sorted(range(len(tokens)), key=tokens.__getitem__)):
            if tokens[following].startswith(tokens[index]):
                is_maximal[index] = False
    return is_maximal


def _count_blocks(tokenizer: Tokenizer, texts: Sequence[Partition], block_bytes: int) -> NDArray[np.int64]:
    """Return for each type the number of blocks of `block_bytes` that hold it."""
    lengths = np.array(list(map(len, tokenizer.token_bytes)))
    counts, last_block = np.zeros(len(lengths), np.int64), np.full(len(lengths), -1)
    offset = 0
    for ids in _encode_by_group(tokenizer, texts):
        token_blocks = (offset + np.cumsum(lengths[ids])) // block_bytes
        blocks, types = np.divmod(np.unique(token_blocks * len(lengths) + ids), len(lengths))
        counts += np.bincount(types[blocks > last_block[types]], minlength=len(lengths))
        np.maximum.at(last_block, types, blocks)
        offset += int(lengths[ids].sum())
    return counts


def _encode_by_group(tokenizer: Tokenizer, texts: Sequence[Partition]) -> Iterator[Ids]:
    """Yield batches of ids, with the documents that were assigned their role together adjacent."""
    for text in texts:
        for batch in round_trip_batches(tokenizer, _sort_by_group(text)):
            yield batch.ids
