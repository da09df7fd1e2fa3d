"""The documents that a gap is measured on: their sizes, groups, domains and weights."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from numpy.typing import ArrayLike, NDArray

from lmaudit.corpus import Partition
from lmaudit.corpus.domains import normalize_weights
from lmaudit.runs import RunRecord
from lmaudit.specs import CorpusSpec

type Bits = NDArray[np.float64]
"""The last axis has one entry for each document."""


@dataclass(frozen=True, eq=False)
class ScoredDocuments:
    sizes: NDArray[np.int64]
    """In bytes."""
    groups: NDArray[np.intp]
    """Numbered from 0. The documents of one group are related, so they count as one draw."""
    domains: NDArray[np.str_] | None = None
    """None for a corpus without domains."""
    weights: Mapping[str, float] | None = None
    """Each domain's weight in a total. None weights every byte equally."""

    @classmethod
    def create(
        cls,
        sizes: ArrayLike,
        groups: ArrayLike | None = None,
        domains: ArrayLike | None = None,
        weights: Mapping[str, float] | None = None,
    ) -> ScoredDocuments:
        """`groups` are arbitrary labels. If it is None, each document is a group."""
        sizes = np.asarray(sizes, np.int64)
        indices = np.arange(len(sizes)) if groups is None else np.unique(groups, return_inverse=True)[1]
        return cls(sizes, indices, None if domains is None else np.asarray(domains, np.str_), weights)

    @classmethod
    def from_partition(cls, partition: Partition, corpus: CorpusSpec) -> ScoredDocuments:
        domains = partition.domains if corpus.has_domains else None
        weights = partition.domain_weights if partition.weights else None
        return cls.create(partition.document_bytes, partition.groups, domains, weights)

    @classmethod
    def from_record(cls, record: RunRecord) -> ScoredDocuments:
        """Return the documents of the run's `lm_val`."""
        corpus = record.spec.corpus
        domains = record.document_domains() if corpus.has_domains else None
        weights = normalize_weights(corpus.weights)
        return cls.create(record.document_bytes(), record.document_groups(), domains, weights)

    @cached_property
    def domain_rows(self) -> dict[str, NDArray[np.intp]]:
        """The indices of each domain's documents, in order of name."""
        if self.domains is None:
            return {}
        return {name: np.flatnonzero(self.domains == name) for name in np.unique(self.domains).tolist()}

    @cached_property
    def domain_weights(self) -> dict[str, float]:
        """`weights`, or else each domain's fraction of the bytes."""
        return {
            name: self.weights[name] if self.weights else float(self.sizes[rows].sum() / self.sizes.sum())
            for name, rows in self.domain_rows.items()
        }

    @cached_property
    def strata(self) -> list[tuple[float, NDArray[np.intp]]]:
        """The weight and the indices of each part that was sampled separately."""
        if not self.weights:
            return [(1.0, np.arange(len(self.sizes)))]
        return [(self.domain_weights[name], rows) for name, rows in self.domain_rows.items()]

    @cached_property
    def coefficients(self) -> NDArray[np.float64]:
        """`bits @ coefficients` is the total in bits per byte: the weighted sum of the strata's rates."""
        coefficients = np.zeros(len(self.sizes))
        for weight, rows in self.strata:
            coefficients[rows] = weight / self.sizes[rows].sum()
        return coefficients

    def select(self, rows: NDArray[np.intp]) -> ScoredDocuments:
        """Return the documents at `rows`, without domains or weights."""
        return self.create(self.sizes[rows], self.groups[rows])

    def cross_fit(self, checkpoints: Bits) -> Bits:
        """Return each document's bits at the row of `checkpoints` that is best on the other half."""
        is_even = self.groups % 2 == 0
        for_even, for_odd = (
            (checkpoints @ (self.coefficients * half)).argmin() for half in (~is_even, is_even)
        )
        if is_even.all():
            for_even = for_odd
        return np.asarray(np.where(is_even, checkpoints[for_even], checkpoints[for_odd]))
