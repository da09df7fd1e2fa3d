"""LM-BPB against the size of the vocabulary."""

from collections.abc import Sequence
from dataclasses import asdict, dataclass
from typing import Any

from lmaudit.analysis.effects import measure_effect
from lmaudit.analysis.statistics import flat_region
from lmaudit.comparison.design import Measured, check_comparable
from lmaudit.comparison.intervals import PairedEffect


@dataclass(frozen=True)
class VocabSweep:
    grid_label: str
    sizes: Sequence[Measured]
    """From the smallest vocabulary up."""
    best: Measured
    """The size with the lowest `lm_bpb`. It is only the reference for gaps if `contradicted`."""
    above_best: Sequence[PairedEffect]
    flat: range
    """Indices of the sizes next to the best that stay within `tolerance` of it."""
    tolerance: float

    @property
    def best_complete(self) -> Measured:
        return min(self.sizes, key=lambda size: size.mean("lm_bpb_complete"))

    @property
    def contradicted(self) -> bool:
        """True if another size has a lower `lm_bpb_complete` than `best`."""
        return self.best_complete.mean("lm_bpb_complete") < self.best.mean("lm_bpb_complete")

    @property
    def flat_sizes(self) -> tuple[int, int]:
        return self.sizes[self.flat[0]].vocab_size, self.sizes[self.flat[-1]].vocab_size

    @property
    def best_at_edge(self) -> bool:
        """True if `best` is the smallest or the largest size, so one outside the sweep may be better."""
        return self.best.vocab_size in (self.sizes[0].vocab_size, self.sizes[-1].vocab_size)

    @property
    def open_edges(self) -> dict[str, Measured]:
        """The end sizes that lead or tie, under `smaller` and `larger`: a size beyond them may be better.

        A size ties if it is in the flat region, or if its interval against `best` includes zero. A largest
        fit that fell short of its vocabulary is no edge, since a larger request gives the same tokenizer.
        """
        edges = {}
        for side, index in (("smaller", 0), ("larger", len(self.sizes) - 1)):
            size, gap = self.sizes[index], self.above_best[index]
            is_tied = index in self.flat or (gap.low is not None and gap.low <= 0)
            if (is_tied or size is self.best_complete) and not (side == "larger" and size.short):
                edges[side] = size
        return edges

    def summary(self) -> dict[str, Any]:
        sizes = zip(self.sizes, self.above_best, strict=True)
        return {
            "at": self.grid_label,
            "best_vocab": None if self.contradicted else self.best.vocab_size,
            "best_vocab_complete": self.best_complete.vocab_size,
            "contradicted": self.contradicted,
            "best_at_edge": self.best_at_edge,
            "may_be_better": list(self.open_edges),
            "flat": None if self.contradicted else list(self.flat_sizes),
            "tolerance": self.tolerance,
            "sizes": [size.summary() | {"above_best": asdict(gap)} for size, gap in sizes],
        }


def vocab_sweep(conditions: Sequence[Measured], tolerance: float, at: str = "") -> VocabSweep:
    """Return the sweep over `conditions`, which has one for each vocabulary size."""
    check_comparable(conditions)
    sizes = sorted(conditions, key=lambda size: size.vocab_size)
    best = min(sizes, key=Measured.mean)
    flat = flat_region([size.mean() for size in sizes], tolerance)
    flat_complete = flat_region([size.mean("lm_bpb_complete") for size in sizes], tolerance)
    if sizes.index(best) in flat_complete:
        flat = range(max(flat.start, flat_complete.start), min(flat.stop, flat_complete.stop))
    return VocabSweep(at, sizes, best, [measure_effect(size, best) for size in sizes], flat, tolerance)
