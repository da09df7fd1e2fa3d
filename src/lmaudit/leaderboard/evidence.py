"""The optional review of each author: five scores with a sum of at most 20. It does not affect ranks."""

import os
from contextlib import suppress
from pathlib import Path

from lmaudit.corpus.readers.tables import TableRow
from lmaudit.errors import UserError
from lmaudit.leaderboard.submissions import get_optional_cell, normalize_author, read_table_rows

CRITERIA = ("usability", "documentation", "evaluation_protocol", "reproducibility", "claims_discipline")
MAX_REVIEW_SCORE = 20


def read_evidence(path: str | os.PathLike[str], encoding: str = "utf-8") -> dict[str, float]:
    """Return each normalized author's review score: the sum of `CRITERIA`, or the `total` column."""
    path = Path(path).expanduser()
    totals: dict[str, float] = {}
    for row in read_table_rows(path, ["author"], encoding):
        source_location, author = f"{path} line {row.line}", normalize_author(row.cells["author"])
        if "total" not in row.cells and (absent := [name for name in CRITERIA if name not in row.cells]):
            raise UserError(f"{path} has no column {', '.join(absent)}. Add all five criteria, or a total.")
        total = _sum_review_scores(row, source_location)
        if total is None:
            continue
        if not author:
            raise UserError(f"{source_location} has scores and no author. Fill it in.")
        if totals.setdefault(author, total) != total:
            raise UserError(
                f"{source_location} is a second, different review of {row.cells['author']}. Keep one."
            )
    return totals


def _sum_review_scores(row: TableRow, source_location: str) -> float | None:
    review_scores = {
        name: _parse_review_score(text, name, source_location)
        for name in (*CRITERIA, "total")
        if (text := get_optional_cell(row, name))
    }
    stated = review_scores.pop("total", None)
    if not review_scores:
        return stated
    if blank := [name for name in CRITERIA if name not in review_scores]:
        raise UserError(
            f"{source_location} has no score for {', '.join(blank)}. Give all five, or none if unreviewed."
        )
    total = round(sum(review_scores.values()), 9)
    if total > MAX_REVIEW_SCORE or stated not in (None, total):
        expected = (
            f"the maximum is {MAX_REVIEW_SCORE}" if total > MAX_REVIEW_SCORE else f"its total says {stated:g}"
        )
        raise UserError(f"The scores on {source_location} add up to {total:g}, and {expected}. Correct them.")
    return total


def _parse_review_score(text: str, column: str, source_location: str) -> float:
    # Scores are below 1,000, so a comma is a decimal separator.
    with suppress(ValueError):
        if 0 <= (score := float(text.replace(",", "."))) <= MAX_REVIEW_SCORE:
            return score
    raise UserError(
        f"{source_location} has '{text}' under {column}. Write a number; the five add up to 20 at most."
    )
