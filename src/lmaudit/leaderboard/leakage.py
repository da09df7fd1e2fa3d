"""Detect a tokenizer that was fitted on the suite: by its provenance, or else from its vocabulary.

The suite has no reference text, so its tokens are divided into two halves in alternating blocks. For a
vocabulary that is independent of the suite, a type that is absent from one half is less likely to occur in
the other than a type that is present. A fit on the suite reverses that, since each of its types occurs there.
"""

from collections.abc import Mapping

import numpy as np

from lmaudit.corpus import Partition
from lmaudit.store import Store
from lmaudit.tokenization.hf_backend import Ids
from lmaudit.tokenization.leakage import (
    MAX_FITTED_FRACTION,
    MAX_VERBATIM_FRACTION,
    SIGNIFICANCE_LEVEL,
    VERBATIM_BYTES,
    OccurrenceTable,
    find_maximal_types,
)
from lmaudit.tokenization.provenance import compute_fitted_fraction
from lmaudit.tokenization.tokenizer import Tokenizer

BLOCK_TOKENS = 32


class SuiteOccurrences:
    """The count of each type of `tokenizer` in each half of the suite."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        self.tokenizer = tokenizer
        self.counts = np.zeros((2, len(tokenizer.token_bytes)), np.int64)

    def add_tokens(self, ids: Ids) -> None:
        halves = (self.counts.sum() + np.arange(len(ids))) // BLOCK_TOKENS % 2
        for half, counts in enumerate(self.counts):
            counts += np.bincount(ids[halves == half], minlength=len(counts))

    def find_leakage(self, suite: Mapping[str, Partition], store: Store) -> str | None:
        """Return the evidence that the tokenizer was fitted on `suite`, or None if there is none."""
        for name, text in suite.items():
            if (fraction := compute_fitted_fraction(self.tokenizer, text, store)) > MAX_FITTED_FRACTION:
                return f"its fitting sample holds {fraction:.0%} of the domain {name}"
        lengths = np.array(list(map(len, self.tokenizer.token_bytes)))
        verbatim_bytes = lengths[(self.counts.sum(axis=0) == 1) & (lengths >= VERBATIM_BYTES)].sum()
        if (
            fraction := verbatim_bytes / sum(text.text_bytes for text in suite.values())
        ) > MAX_VERBATIM_FRACTION:
            return f"its vocabulary holds {fraction:.0%} of the suite verbatim"
        first, second = self.counts[:, find_maximal_types(self.tokenizer.token_bytes)] > 0
        table = OccurrenceTable.from_counts(first.astype(np.int64), second, 1)
        if table.compute_p_value() >= SIGNIFICANCE_LEVEL:
            return None
        return (
            f"{table.exclusive:,} of the {table.exclusive + table.absent:,} types that are absent from one "
            f"half of the suite occur in the other (p < {SIGNIFICANCE_LEVEL:g})"
        )
