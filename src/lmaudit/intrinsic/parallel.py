"""Detect a suite of translations, and choose its reference language."""

import re
from collections.abc import Mapping, Sequence
from statistics import mode

import numpy as np

from lmaudit.corpus import Partition
from lmaudit.errors import UserError

MIN_SEGMENTS = 10
MIN_CORRELATION = 0.7


def is_parallel(suite: Mapping[str, Partition]) -> bool:
    """Return True if the texts of `suite` have equally many documents or lines, with correlated sizes."""
    if len(suite) < 2:
        return False
    return _are_aligned([text.document_bytes.tolist() for text in suite.values()]) or _are_aligned(
        [_list_line_sizes(text) for text in suite.values()]
    )


def require_equal_lengths(suite: Mapping[str, Partition]) -> None:
    """Raise UserError unless the texts of `suite` have equally many lines, or documents if several."""
    document_counts = set(map(len, suite.values()))
    if len(document_counts) == 1 and document_counts != {1}:
        return
    line_counts = {name: len(_list_line_sizes(text)) for name, text in suite.items()}
    expected = mode(line_counts.values())
    if mismatches := [f"{name} has {count:,}" for name, count in line_counts.items() if count != expected]:
        example = next(name for name, count in line_counts.items() if count == expected)
        raise UserError(
            f"parallel=true needs equally many non-blank lines in every file of the suite: {example} has "
            f"{expected:,}, but {', '.join(mismatches)}. Align the files, or set parallel=false."
        )


def choose_reference_language(names: Sequence[str], requested: str | None) -> str:
    """Return the reference for parity: `requested`, else the English one of `names`, else the first."""
    if requested is None:
        english = (name for name in names if re.match(r"(en|eng|english)($|[-_.])", name, re.IGNORECASE))
        return next(english, names[0])
    if requested not in names:
        raise UserError(f"reference={requested} is not in the suite. Choose from: {', '.join(names)}.")
    return requested


def _list_line_sizes(text: Partition) -> list[int]:
    lines = (line for index in range(len(text)) for line in text.get_document(index).splitlines())
    return [len(line) for line in lines if line.strip()]


def _are_aligned(sizes: Sequence[Sequence[int]]) -> bool:
    if len(set(map(len, sizes))) > 1 or len(sizes[0]) < MIN_SEGMENTS:
        return False
    log_sizes = np.log1p(sizes)
    if not np.ptp(log_sizes, axis=1).all():
        return False
    return bool(np.corrcoef(log_sizes)[0].min() >= MIN_CORRELATION)
