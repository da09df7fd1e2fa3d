"""Tables for a terminal, in which users' text stays text."""

from collections.abc import Iterable, Sequence
from io import TextIOWrapper
from typing import TextIO

from rich import box
from rich.console import Console
from rich.table import Table

from lmaudit.progress import CONTROL_ESCAPES


def escape_control_characters(text: object) -> str:
    """Return `text` with every control character except the newline escaped."""
    return str(text).translate(CONTROL_ESCAPES)


def build_terminal_table(
    header: Sequence[str] | None, rows: Iterable[Sequence[object]], left: int = 1
) -> Table:
    """Return a table with its first `left` columns aligned left and the others right. None is blank."""
    cells = [["" if cell is None else escape_control_characters(cell) for cell in row] for row in rows]
    result = Table(box=box.SIMPLE_HEAD if header else None, show_header=bool(header), show_edge=False)
    for index, name in enumerate(header or [""] * len(cells[0])):
        result.add_column(
            escape_control_characters(name), justify="left" if index < left else "right", overflow="fold"
        )
    for row in cells:
        result.add_row(*row)
    return result


def print_view(view: Iterable[Table | str], file: TextIO) -> None:
    """Print tables and lines. Lines are never wrapped, so a path or a command can be copied."""
    if isinstance(file, TextIOWrapper):
        file.reconfigure(errors="backslashreplace")
    console = Console(
        file=file, markup=False, emoji=False, highlight=False, width=None if file.isatty() else 250
    )
    for item in view:
        if isinstance(item, str):
            console.print(escape_control_characters(item), soft_wrap=True)
        else:
            console.print(item)
