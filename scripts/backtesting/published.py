"""The published results in `published.csv`, as pairs of tokenizers with our evidence for each.

docs/forecast.md credits the sources, and says which sizes and budgets are inferred.
"""

import csv
from dataclasses import dataclass
from itertools import combinations, groupby
from pathlib import Path

from backtesting.designs import DESIGNS, Design
from backtesting.measurements import Measurements
from lmaudit.forecast.gaps import Candidate
from lmaudit.forecast.scaling import Target
from lmaudit.specs.compare import Budget

PUBLISHED_PATH = Path(__file__).with_name("published.csv")
TRAINING_TEXTS = ("mixture", "english")
"""Scored texts that are samples of the model's training text, which is what `compare` forecasts."""
RESERVED_SET = "script_tok-d12"
"""Never fitted on. It was measured after the form of the forecast was fixed."""


@dataclass(frozen=True)
class Pair:
    set_name: str
    text: str
    names: tuple[str, str]
    candidates: tuple[Candidate, Candidate]
    families: frozenset[str]
    target: Target
    budget: Budget
    gap: float
    """As published: first minus second."""
    is_tie: bool
    weight: float
    """1 / the number of tokenizers in the set, so that a set counts by its tokenizers and not its pairs."""

    @property
    def is_fitted(self) -> bool:
        return self.text in TRAINING_TEXTS and self.set_name != RESERVED_SET


def read_pairs(measurements: Measurements, counted_bytes: int) -> list[Pair]:
    """Return every pair of results within one set."""
    designs = {name: design for by_name in DESIGNS.values() for name, design in by_name.items()}
    with PUBLISHED_PATH.open() as file:
        sets = [list(rows) for _, rows in groupby(csv.DictReader(file), lambda row: row["set"])]
    pairs = []
    for rows in sets:
        for first, second in combinations(rows, 2):
            gap = float(first["bpb"]) - float(second["bpb"])
            first_candidate, second_candidate = (
                Candidate(measurements[row["design"], row["text"], counted_bytes], int(row["vocab_size"]))
                for row in (first, second)
            )
            families = frozenset(_get_family(designs[row["design"]]) for row in (first, second))
            pairs.append(
                Pair(
                    set_name=first["set"],
                    text=first["text"],
                    names=(first["design"], second["design"]),
                    candidates=(first_candidate, second_candidate),
                    families=frozenset() if first["set"] == RESERVED_SET else families,
                    target=Target(int(first["parameters"]), int(first["tokens"]), int(first["width"])),
                    budget=first["budget"],
                    gap=gap,
                    is_tie=round(abs(gap), 6) < float(first["tie"]),
                    weight=1 / len(rows),
                )
            )
    return pairs


def _get_family(design: Design) -> str:
    """Return the group of related tokenizers that cross-validation leaves out together."""
    if design.kind.endswith(".tiktoken"):
        return "pretrained"
    if design.kind.endswith("unigram"):
        return "unigram"
    if design.fit_corpus or design.fit_bytes == 100_000:
        return "fitting text"
    if design.kind == "superbpe" or design.pattern in ("raw", "whitespace"):
        return "across words"
    return "vocabulary size" if design.pattern == "nanochat" else "pattern"
