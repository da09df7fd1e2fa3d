"""Arms in order of one score, with their paired gaps in total and for each domain."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import combinations
from math import comb
from statistics import fmean
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

from lmaudit.comparison.documents import Bits, ScoredDocuments
from lmaudit.comparison.intervals import Gap, measure_gap
from lmaudit.runs import RunRecord

Metric = Literal["lm_bpb", "lm_bpb_complete"]
Trend = Literal["holds", "grows", "shrinks", "reverses", "changes sign", "unclear"]
SHRINK_RATIO = 0.8
"""A significant gap that falls below this fraction of itself shrinks, even if the fall is not significant."""


@dataclass(frozen=True, eq=False)
class PairedRanking:
    bits: Mapping[str, Bits]
    """By arm: a row for each replicate, and a column for each document."""
    documents: ScoredDocuments
    metric: Metric = "lm_bpb_complete"

    @cached_property
    def bpb(self) -> dict[str, float]:
        """The mean over the replicates, best first."""
        rates = {name: float((bits @ self.documents.coefficients).mean()) for name, bits in self.bits.items()}
        return dict(sorted(rates.items(), key=lambda item: item[1]))

    @property
    def leader(self) -> str:
        return next(iter(self.bpb))

    @property
    def competitors(self) -> list[str]:
        return list(self.bpb)[1:]

    @property
    def pair_count(self) -> int:
        return comb(len(self.bits), 2)

    def measure_gap(self, first: str, second: str) -> Gap:
        """Return `first` minus `second`, which is positive if `second` is better."""
        gap = measure_gap(self.bits[first] - self.bits[second], self.documents)
        return replace(gap, arm_count=len(self.bits), pooled_variance=self._pooled_variance)

    @cached_property
    def _pooled_variance(self) -> float:
        rates = [bits @ self.documents.coefficients for bits in self.bits.values()]
        return fmean(
            Gap(tuple(first - second)).replicate_variance for first, second in combinations(rates, 2)
        )

    @cached_property
    def gaps_to_leader(self) -> dict[str, Gap]:
        return {name: self.measure_gap(name, self.leader) for name in self.competitors}

    @cached_property
    def not_significantly_worse(self) -> list[str]:
        """The competitors whose corrected interval includes zero, or that have no corrected interval."""
        return [
            name
            for name, gap in self.gaps_to_leader.items()
            if (margin := gap.compute_margin(self.pair_count)) is None or gap.mean <= margin
        ]

    def list_better_arms(self, name: str) -> list[str]:
        """Return the arms that beat `name` by uncorrected intervals, which may only withhold a verdict."""
        gaps = {other: self.measure_gap(name, other) for other in self.bpb if other != name}
        return [other for other, gap in gaps.items() if gap.mean > 0 and gap.is_significant]

    def select_documents(self, rows: NDArray[np.intp]) -> PairedRanking:
        bits = {name: arm_bits[:, rows] for name, arm_bits in self.bits.items()}
        return PairedRanking(bits, self.documents.select(rows), self.metric)

    @cached_property
    def domains(self) -> dict[str, PairedRanking]:
        """The ranking within each domain. Empty for a corpus without domains."""
        return {name: self.select_documents(rows) for name, rows in self.documents.domain_rows.items()}

    def summarize_pairs(self) -> list[dict[str, Any]]:
        pairs = []
        for first, second in combinations(self.bits, 2):
            gap = self.measure_gap(first, second)
            margin = gap.compute_margin(self.pair_count)
            pairs.append(
                {
                    "first": first,
                    "second": second,
                    "mean": gap.mean,
                    "low": gap.low,
                    "high": gap.high,
                    "corrected_low": None if margin is None else gap.mean - margin,
                    "corrected_high": None if margin is None else gap.mean + margin,
                    "replicate_se": gap.replicate_variance**0.5 if gap.replicate_count > 1 else None,
                    "text_se": gap.text_variance**0.5,
                    "limitation": gap.limitation,
                }
            )
        return pairs

    def summarize(self) -> dict[str, Any]:
        summary = {"ranking": list(self.bpb), self.metric: self.bpb, "pairs": self.summarize_pairs()}
        domains = {
            name: {"weight": self.documents.domain_weights[name], "bytes": int(ranking.documents.sizes.sum())}
            | ranking.summarize()
            for name, ranking in self.domains.items()
        }
        return summary | ({"domains": domains} if domains else {})


def rank_records(arms: Mapping[str, Sequence[RunRecord]], metric: Metric) -> PairedRanking:
    """Rank the best checkpoints of runs on one `lm_val`. Each arm lists the same seeds in the same order."""
    documents = ScoredDocuments.from_record(next(iter(arms.values()))[0])
    bits = {
        name: np.array([record.document_bits(complete=metric == "lm_bpb_complete") for record in records])
        for name, records in arms.items()
    }
    return PairedRanking(bits, documents, metric)


def classify_trend(earlier: PairedRanking, later: PairedRanking, first: str, second: str) -> Trend:
    """Return how the gap between `first` and `second` changes. The change is paired too."""
    before, after = earlier.measure_gap(first, second), later.measure_gap(first, second)
    if before.is_significant and before.mean * after.mean < 0:
        return "reverses" if after.is_significant else "changes sign"
    change = (later.bits[first] - later.bits[second]) - (earlier.bits[first] - earlier.bits[second])
    has_changed = measure_gap(change, later.documents).is_significant
    if before.is_significant and after.mean / before.mean < (1 if has_changed else SHRINK_RATIO):
        return "shrinks"
    if after.is_significant and has_changed and abs(after.mean) > before.mean * np.sign(after.mean):
        return "grows"
    return "holds" if before.is_significant and after.is_significant else "unclear"
