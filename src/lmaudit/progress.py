"""Logging and progress bars, all on standard error."""

import logging
from typing import Any

lazy from tqdm import tqdm

log = logging.getLogger("lmaudit")

CONTROL_ESCAPES = {code: f"\\x{code:02x}" for code in (*range(32), *range(127, 160)) if chr(code) != "\n"}
"""For `str.translate`: the characters that a terminal would interpret."""


def open_progress_bar(description: str, total: float | None, unit: str, **options: Any) -> Any:
    """Return a tqdm bar that appears only on a terminal, after half a second."""
    defaults = {"unit_scale": unit == "B", "disable": None, "leave": False, "delay": 0.5}
    description = description.translate(CONTROL_ESCAPES)
    return tqdm(desc=description, total=total, unit=unit, dynamic_ncols=True, **(defaults | options))


def format_bytes(size: float) -> str:
    """Return `size` in decimal units: 1 KB is 1,000 bytes."""
    for unit, scale in (("TB", 1e12), ("GB", 1e9), ("MB", 1e6), ("KB", 1e3)):
        if size >= 0.9995 * scale:
            return f"{size / scale:.3g} {unit}"
    return f"{size:.0f} B"


def format_count(count: float) -> str:
    """Return `count` as model sizes are written, such as 544M or 20B."""
    for suffix, scale in (("T", 1e12), ("B", 1e9), ("M", 1e6)):
        if count >= 0.9995 * scale:
            return f"{count / scale:.3g}{suffix}"
    return f"{count:,.0f}"


def format_duration(seconds: float) -> str:
    for unit, scale in (("days", 86_400), ("h", 3_600), ("min", 60)):
        if seconds >= 2 * scale:
            return f"{seconds / scale:.1f} {unit}"
    return f"{seconds:.0f} s"
