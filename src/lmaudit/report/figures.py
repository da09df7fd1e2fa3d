"""Figures in one style, saved as PDF and PNG or embedded in a page. A `$` in a label is only a `$`."""

import base64
import colorsys
import io
import logging
import math
import unicodedata
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from pathlib import Path
from typing import Any

lazy import matplotlib
lazy from matplotlib.axes import Axes
lazy from matplotlib.axis import Axis
lazy from matplotlib.figure import Figure
lazy from matplotlib.text import Text
lazy from matplotlib.ticker import FuncFormatter, NullFormatter

from lmaudit.report.fonts import (
    DEFAULT_FAMILY,
    escape_missing_glyphs,
    find_font_family,
    restore_missing_glyphs,
)
from lmaudit.report.latex import add_macros, format_caption
from lmaudit.report.tables import Column, Table
from lmaudit.report.terminal import escape_control_characters
from lmaudit.specs.redaction import redact_paths
from lmaudit.store import write_atomically, write_text

# Okabe and Ito's palette, which readers with any common colour blindness can tell apart.
COLORS = ("#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#000000", "#999999")
_DASHES, _MARKERS = ("-", "--", ":", "-."), "osD^vPX<>*p"
_GOLDEN_RATIO = (1 + 5**0.5) / 2
PHONE_WIDTH = 4.3
"""In inches. Scaled to a screen of 390 px, a figure of this width has text of over 9 px."""
_LEGEND_CHARACTER_WIDTH, _LEGEND_HANDLE_WIDTH, _LEGEND_ROW_HEIGHT = 0.07, 0.5, 0.17
_is_stacked = ContextVar("is_stacked", default=False)

_STYLE: dict[Any, Any] = {
    "font.size": 9,
    "font.sans-serif": [DEFAULT_FAMILY, "Verdana", "sans-serif"],
    "text.parse_math": False,
    "text.usetex": False,
    "axes.titlesize": 9.5,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.grid": True,
    "axes.axisbelow": True,
    "axes.formatter.useoffset": False,
    "axes.prop_cycle": f"cycler(color={list(COLORS)})",
    "grid.color": "#e6e6e6",
    "lines.linewidth": 1.4,
    "lines.markersize": 4.5,
    "legend.frameon": False,
    "savefig.dpi": 200,
    "pdf.fonttype": 42,  # Publishers refuse the default, Type 3.
    "svg.fonttype": "none",  # The browser draws the text, so every script has its glyphs.
    "svg.hashsalt": "lmaudit",
}
# Without dates, the same results give the same files.
_METADATA: dict[str, dict[str, None]] = {"pdf": {"CreationDate": None}, "svg": {"Date": None}, "png": {}}

# `dataclass` evaluates annotations, which would import Matplotlib. An alias is evaluated only on use.
type LazyFigure = Figure


@dataclass(frozen=True)
class Chart:
    name: str
    """The stem of its files, and its id in a page."""
    figure: LazyFigure
    caption: str
    """It names what is drawn, so that the figure can stand alone."""
    points: Sequence[Mapping[str, object]] = ()
    """The plotted values: a row of the CSV file for each, all with the same keys."""

    @property
    def file_names(self) -> dict[str, str]:
        """The files that `save` writes, by the label of their links."""
        suffixes = {"PDF": ".pdf", "PNG": ".png", "CSV": "-data.csv", "LaTeX": "-figure.tex"}
        return {label: self.name + suffix for label, suffix in suffixes.items()}

    def save(self, directory: Path) -> Path:
        """Write the figure, its data and a LaTeX float in `directory`, and return the PNG."""
        names = self.file_names
        for label in ("PDF", "PNG"):
            with write_atomically(directory / names[label]) as temporary_path:
                temporary_path.write_bytes(self._render(label.lower()))
        columns = [Column(key) for point in self.points[:1] for key in point]
        table = Table(self.name, "", columns, [list(point.values()) for point in self.points])
        write_text(directory / names["CSV"], table.redact_paths().to_csv())
        lines = [
            r"\begin{figure}",
            r"\centering",
            rf"\includegraphics[width=\linewidth,height=0.7\textheight,keepaspectratio]{{{names['PDF']}}}",
            format_caption(redact_paths(self.caption), f"fig:{self.name}"),
            r"\end{figure}",
        ]
        write_text(directory / names["LaTeX"], add_macros("\n".join(lines) + "\n"))
        return directory / names["PNG"]

    def to_data_uri(self) -> str:
        """Return the figure as an SVG data URI. Control characters are escaped, since XML forbids them."""
        svg = escape_control_characters(restore_missing_glyphs(self._render("svg").decode()))
        return f"data:image/svg+xml;base64,{base64.b64encode(svg.encode()).decode()}"

    def _render(self, suffix: str) -> bytes:
        buffer = io.BytesIO()
        with _apply_style():
            self.figure.savefig(buffer, format=suffix, metadata=_METADATA[suffix])
        # The layout is half the cost of drawing, and is the same in every format.
        self.figure.set_layout_engine(None)
        return buffer.getvalue()


@contextmanager
def create_figure(
    panels: int = 1, columns: int = 1, size: tuple[float, float] = (PHONE_WIDTH, 3.0), **options: Any
) -> Iterator[tuple[Figure, list[Axes]]]:
    """Yield a figure and its `panels` axes, each of `size` inches, to be drawn on inside the block.

    `options` go to `Figure.subplots`.
    """
    if _is_stacked.get():
        columns, size = min(columns, max(1, int(PHONE_WIDTH / size[0]))), (min(size[0], PHONE_WIDTH), size[1])
    columns = min(columns, panels)
    rows = -(-panels // columns)
    with _apply_style():
        figure = Figure(figsize=(size[0] * columns, size[1] * rows), layout="constrained")
        all_axes = list(figure.subplots(rows, columns, squeeze=False, **options).flat)
        for unused in all_axes[panels:]:
            unused.remove()
        yield figure, all_axes[:panels]
        for text in figure.findobj(Text):
            text.set_text("".join(escape_missing_glyphs(redact_paths(text.get_text()))))
            if fallbacks := set(map(find_font_family, text.get_text())) - {DEFAULT_FAMILY}:
                text.set_fontfamily(["sans-serif", *sorted(filter(None, fallbacks))])


def draw_stacked(draw: Callable[[], Chart]) -> Chart:
    """Return the chart of `draw` with its panels stacked, at most `PHONE_WIDTH` wide."""
    with _is_stacked.set(True):
        return draw()


def set_log_scale(axis: Axis, base: int = 10, label: Callable[[float], str] = "{:,.10g}".format) -> None:
    """Make `axes.xaxis` or `axes.yaxis` logarithmic. Matplotlib's own labels for one need mathtext."""
    getattr(axis.axes, f"set_{axis.axis_name}scale")("log", base=base)  # type: ignore[attr-defined]
    axis.set_major_formatter(FuncFormatter(lambda value, _: label(value)))
    axis.set_minor_formatter(NullFormatter())


def get_color(index: int) -> str:
    """Return a distinct colour for each `index`: first the palette, then hues a golden angle apart."""
    if index < len(COLORS):
        return COLORS[index]
    hue = 0.76 + (index - len(COLORS)) * _GOLDEN_RATIO
    channels = colorsys.hls_to_rgb(hue % 1, (0.42, 0.3, 0.6)[(index - len(COLORS)) // 2 % 3], 0.75)
    return "#" + bytes(round(255 * channel) for channel in channels).hex()


def get_marker_style(index: int) -> dict[str, Any]:
    return {"color": get_color(index), "marker": _MARKERS[index % len(_MARKERS)]}


def get_line_style(index: int) -> dict[str, Any]:
    return {"color": get_color(index), "linestyle": _DASHES[index // len(COLORS) % len(_DASHES)]}


def shorten_label(label: str, max_width: int = 44) -> str:
    """Return `label` ready to draw: paths redacted, and elided in the middle to `max_width` columns."""
    pieces = escape_missing_glyphs(redact_paths(label))
    if _measure_width("".join(pieces)) <= max_width:
        return "".join(pieces)
    count = min(len(pieces), max_width) // 2
    while _measure_width(text := "".join([*pieces[:count], "…", *pieces[len(pieces) - count :]])) > max_width:
        count -= 1
    return text


def add_legend(figure: Figure, lines: Mapping[str, Any]) -> None:
    """Add a legend below the panels, where it covers no data, and make the figure taller by its height."""
    labels = ["\n".join(shorten_label(line, 52) for line in label.split("\n")) for label in lines]
    longest = max(_measure_width(line) for label in labels for line in label.split("\n"))
    entry_width = _LEGEND_HANDLE_WIDTH + _LEGEND_CHARACTER_WIDTH * longest
    columns = max(1, min(len(labels), int(figure.get_figwidth() / entry_width)))
    row_count = math.ceil(len(labels) / columns) * (1 + max(label.count("\n") for label in labels))
    figure.set_figheight(figure.get_figheight() + _LEGEND_ROW_HEIGHT * row_count)
    figure.legend(
        lines.values(), labels, loc="outside lower center", ncols=columns, fontsize=8, columnspacing=1
    )


def _measure_width(text: str) -> int:
    return sum(1 + (unicodedata.east_asian_width(character) in "WF") for character in text)


@contextmanager
def _apply_style() -> Iterator[None]:
    """Apply `_STYLE`, and suppress Matplotlib's warnings about fonts and an unwritable cache directory."""
    log = logging.getLogger("matplotlib")
    level = log.level
    log.setLevel(logging.ERROR)
    try:
        with matplotlib.rc_context(_STYLE), warnings.catch_warnings():
            warnings.filterwarnings("ignore", "Glyph .* missing|Matplotlib currently does not support")
            yield
    finally:
        log.setLevel(level)
