"""One table value, written as CSV, Markdown, LaTeX or for a terminal. Users' text stays text in each."""

import csv
import io
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from rich.table import Table as TerminalTable

from lmaudit.report import terminal
from lmaudit.report.definitions import DEFINITIONS
from lmaudit.report.latex import add_macros, escape_latex, format_caption, join_lines
from lmaudit.specs.redaction import redact_paths
from lmaudit.store import write_text

_MAX_LISTED_HEADINGS = 3
LATEX_ROWS = 40
"""A float cannot break across pages, so a longer table becomes several."""
# Shrinks a table that is wider than the line, if the document has loaded graphicx.
_FIT_WIDTH = [
    r"\providecommand{\resizebox}[3]{#3}%",
    r"\resizebox{\ifdim\width>\linewidth\linewidth\else\width\fi}{!}{%",
]


@dataclass(frozen=True)
class Column:
    name: str
    """The heading in a CSV file, for programs."""
    label: str = ""
    """The heading everywhere else, for people; `name` if empty."""
    format: str | Callable[[Any], str] = ""
    """A format spec such as `.4f`, or a function. A column that has one is numeric, and aligned right."""
    term: str = ""
    """The key of its definition in `DEFINITIONS`; `name` if empty."""

    @property
    def definition(self) -> str | None:
        return DEFINITIONS[self.term] if self.term else DEFINITIONS.get(self.name)

    @property
    def heading(self) -> str:
        return self.label or self.name

    def format_value(self, value: Any) -> str:
        """Return `value` as text: empty for None, and unchanged for a string."""
        if value is None:
            return ""
        if isinstance(value, str):
            return value
        if callable(self.format):
            return self.format(value)
        if isinstance(value, bool):
            return "yes" if value else "no"
        return format(value, self.format)


@dataclass(frozen=True)
class Table:
    name: str
    """The stem of its files, and its id in a page."""
    title: str
    columns: Sequence[Column]
    rows: Sequence[Sequence[Any]]
    """Unrounded values, in the order of `columns`."""
    note: str = ""
    max_rows: int | None = None
    """Only the CSV file has the rows after these."""
    is_verbatim: bool = False
    """True if cells hold tokens, so that one such as `/usr` must not be redacted as a path."""

    @property
    def displayed_rows(self) -> Sequence[Sequence[Any]]:
        return self.rows[: self.max_rows]

    @property
    def full_note(self) -> str:
        if len(self.displayed_rows) == len(self.rows):
            return self.note
        truncation = f"These are the first {self.max_rows} of {len(self.rows):,} rows; the CSV file has all."
        return f"{self.note} {truncation}".strip()

    def list_definitions(self) -> dict[str, str]:
        """Return each definition that applies to a column, mapped to the headings of its columns."""
        headings: dict[str, dict[str, None]] = {}
        for column in self.columns:
            if column.definition:
                headings.setdefault(column.definition, {})[column.heading] = None
        return {
            text: ", ".join([first, *rest] if len(rest) < _MAX_LISTED_HEADINGS else [first, "…", rest[-1]])
            for text, (first, *rest) in headings.items()
        }

    def format_rows(self) -> list[list[str]]:
        return [
            [column.format_value(value) for column, value in zip(self.columns, row, strict=True)]
            for row in self.displayed_rows
        ]

    def to_csv(self) -> str:
        """Return unrounded values as CSV. Text that a spreadsheet would evaluate gets an apostrophe."""
        buffer = io.StringIO()
        lines = [[column.name for column in self.columns], *self.rows]
        csv.writer(buffer).writerows([_escape_formula(value) for value in line] for line in lines)
        return buffer.getvalue()

    def to_markdown(self) -> str:
        header, *body = (" | ".join(map(escape_markdown, line)) for line in self._format_lines())
        rule = " | ".join("---:" if column.format else ":---" for column in self.columns)
        table_text = "\n".join(f"| {line} |" for line in (header, rule, *body))
        parts = (
            self.title and f"**{escape_markdown(self.title)}**",
            table_text,
            escape_markdown(self.full_note),
        )
        return "\n\n".join(part for part in parts if part) + "\n"

    def to_latex(self) -> str:
        """Return a `table` float with the label `tab:NAME`. It needs the booktabs package."""
        header, *body = (
            " & ".join(map(_format_latex_cell, self.columns, line, strict=True)) + r" \\"
            for line in self._format_lines()
        )
        alignment = "".join("r" if column.format else "l" for column in self.columns)
        title = self.title.rstrip(".")
        heading = format_caption(". ".join(filter(None, [title, self.full_note])), f"tab:{self.name}")
        floats = []
        for start in range(0, len(body) or 1, LATEX_ROWS):
            table_lines = [
                r"\toprule",
                header,
                r"\midrule",
                *body[start : start + LATEX_ROWS],
                r"\bottomrule",
            ]
            tabular = [*_FIT_WIDTH, rf"\begin{{tabular}}{{{alignment}}}", *table_lines, r"\end{tabular}}"]
            floats.append("\n".join([r"\begin{table}", r"\centering", heading, *tabular, r"\end{table}", ""]))
            heading = rf"\addtocounter{{table}}{{-1}}\caption[]{{{escape_latex(title)} (continued)}}"
        return add_macros("\\clearpage\n".join(floats))

    def build_view(self) -> list[TerminalTable | str]:
        """Return the title, the table and the note as items for `Result.view`."""
        header, *body = self._format_lines()
        terminal_table = terminal.build_terminal_table(header, body)
        for terminal_column, column in zip(terminal_table.columns, self.columns, strict=True):
            terminal_column.justify = "right" if column.format else "left"
        return [*([self.title] if self.title else []), terminal_table, *filter(None, [self.full_note])]

    def redact_paths(self) -> Table:
        """Return a copy with no absolute path in any cell, heading, title or note."""
        columns = [
            replace(column, name=redact_paths(column.name), label=redact_paths(column.label))
            for column in self.columns
        ]
        rows = self.rows if self.is_verbatim else redact_paths(self.rows)
        return replace(
            self, title=redact_paths(self.title), columns=columns, rows=rows, note=redact_paths(self.note)
        )

    def render_files(self, suffixes: Sequence[str] = ("csv", "md", "tex")) -> dict[str, str]:
        """Return the text of NAME.SUFFIX for each of `suffixes`, with absolute paths redacted."""
        table = self.redact_paths()
        definitions = [f"{headings}: {text}" for text, headings in table.list_definitions().items()]
        items = "".join(f"\n- {escape_markdown(line)}" for line in definitions)
        comments = "".join(f"% {escape_latex(line)}\n" for line in definitions)
        renderers: dict[str, Callable[[], str]] = {
            "csv": table.to_csv,
            "md": lambda: table.to_markdown() + (items and f"{items}\n"),
            "tex": lambda: table.to_latex() + comments,
        }
        return {f"{self.name}.{suffix}": renderers[suffix]() for suffix in suffixes}

    def save(self, directory: Path, suffixes: Sequence[str] = ("csv", "md", "tex")) -> Path:
        """Write NAME.SUFFIX in `directory` for each suffix, and return the first of those files."""
        for name, text in self.render_files(suffixes).items():
            write_text(directory / name, text)
        return directory / f"{self.name}.{suffixes[0]}"

    def _format_lines(self) -> list[list[str]]:
        return [[column.heading for column in self.columns], *self.format_rows()]


def escape_markdown(text: str) -> str:
    return re.sub(r"[\\`*\[\]<>|&~$#]|(?<![^\W_])_|_(?![^\W_])", r"\\\g<0>", join_lines(text))


def _format_latex_cell(column: Column, text: str) -> str:
    """Return `text` escaped, with a minus sign for the leading hyphen of a number."""
    return escape_latex(re.sub(r"^-(?=\d)", "\N{MINUS SIGN}", text) if column.format else text)


def _escape_formula(value: Any) -> Any:
    return f"'{value}" if isinstance(value, str) and re.match(r"[\t\r\n]|\s*[=+\-@]", value) else value
