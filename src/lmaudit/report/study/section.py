"""A section of a study's page, and the helpers that every kind of analysis builds one with."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from lmaudit.comparison.intervals import PairedEffect
from lmaudit.report.tables import Column, Table
from lmaudit.report.writer import Drawings

MAX_ROWS = 20
"""Of a table that lists every run or every pair. Its CSV file has all."""
_OPTIONAL = ("at", "sigma_between")


@dataclass(frozen=True)
class Section:
    title: str
    findings: Sequence[tuple[str, str]]
    """What the page leads with: a subject and its sentences."""
    tables: Sequence[Table]
    charts: Drawings = field(default_factory=dict)
    files: Mapping[str, Callable[[Path], object]] = field(default_factory=dict)
    """The function that writes each further file of `tables/`, by its name."""


def build_table(
    name: str,
    title: str,
    columns: Sequence[Column],
    rows: Sequence[Sequence[object]],
    note: str = "",
    max_rows: int | None = None,
) -> Table:
    """Return a table without those of the optional columns that are blank throughout."""
    kept = [
        index
        for index, column in enumerate(columns)
        if column.name not in _OPTIONAL or any(row[index] not in (None, "") for row in rows)
    ]
    return Table(
        name, title, [columns[i] for i in kept], [[row[i] for i in kept] for row in rows], note, max_rows
    )


def get_mean_and_interval(effect: PairedEffect | None) -> tuple[float | None, float | None, float | None]:
    return (effect.mean, effect.low, effect.high) if effect else (None, None, None)


def format_effect(effect: PairedEffect) -> str:
    if effect.low is None:
        return f"{effect.mean:+.4f} BPB (one seed, so no error bar)"
    seeds = "one seed" if effect.sd is None else f"SD {effect.sd:.4f} over {len(effect.seeds)} seeds"
    return f"{effect.mean:+.4f} BPB ({seeds}; 95% interval {effect.low:+.4f} to {effect.high:+.4f})"


def format_subject(name: str, grid_label: str) -> str:
    return f"{name} ({grid_label})" if grid_label else name
