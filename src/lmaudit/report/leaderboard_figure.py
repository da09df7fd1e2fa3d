"""The leaderboard's figure: each tokenizer against the fitted line of each domain."""

import math
from collections import Counter
from collections.abc import Sequence
from typing import Any

lazy from matplotlib.ticker import LogLocator, MaxNLocator, NullLocator

from lmaudit.leaderboard.board import Board
from lmaudit.leaderboard.rows import BoardRow
from lmaudit.report.figures import (
    PHONE_WIDTH,
    Chart,
    add_legend,
    create_figure,
    get_marker_style,
    set_log_scale,
    shorten_label,
)

MAX_NAMED_TOKENIZERS = 24
MAX_PANELS = 40


def label_rows(rows: Sequence[BoardRow]) -> dict[str, BoardRow]:
    """Return `rows` by unique labels: the name, with the author and a number where they are needed."""
    name_counts, labelled = Counter(row.name for row in rows), {}
    for number, row in enumerate(rows, 1):
        label = row.name if name_counts[row.name] == 1 else f"{row.name} ({row.author})"
        labelled[f"{label} #{number}" if label in labelled else label] = row
    return labelled


def draw_lines_chart(board: Board) -> Chart:
    domains, rows = board.domains[:MAX_PANELS], label_rows(board.ranked)
    series = {
        label: ([row], get_marker_style(index))
        for index, (label, row) in enumerate(list(rows.items())[:MAX_NAMED_TOKENIZERS])
    }
    if others := board.ranked[MAX_NAMED_TOKENIZERS:]:
        series[f"the other {len(others):,} rows"] = others, {"color": "#cccccc", "marker": ".", "zorder": 1}
    sizes = [row.vocab_size for row in board.ranked if row.vocab_size]
    # Half an octave each side, so that the axis holds a power of two even if all sizes are equal.
    ends = [min(sizes) / 1.42, max(sizes) * 1.42]
    columns = 4 if len(domains) in (7, 8, 11, 12) else 5
    size = (PHONE_WIDTH / 2, 2.1) if len(domains) > 2 else (PHONE_WIDTH, 3.0)
    with create_figure(len(domains), columns, size) as (figure, panels):
        lines = {}
        for axes, domain in zip(panels, domains, strict=True):
            assert domain.intercept is not None
            assert domain.slope is not None
            fitted = [math.exp(domain.intercept + domain.slope * math.log2(end)) for end in ends]
            axes.plot(ends, fitted, color="#444444", linewidth=1)
            for label, (members, style) in series.items():
                rates = [row.domains[domain.name].tokens_per_word for row in members]
                (lines[label],) = axes.plot(
                    [row.vocab_size or 0 for row in members], rates, ls="", alpha=0.85, **style
                )
            axes.set_title(shorten_label(domain.name, round(10.5 * size[0])))
            axes.set_xlabel("vocabulary size")
            set_log_scale(
                axes.xaxis, 2, lambda types: f"{types / 1024:g}K" if types >= 1024 else f"{types:g}"
            )
            set_log_scale(axes.yaxis, 10, "{:,.4g}".format)
            _set_tick_locators(axes)
        figure.supylabel("tokens per word", fontsize=9.5)
        add_legend(figure, lines)
    caption = (
        "Tokens per word against vocabulary size (K = 1,024) in each domain, both on log scales. The line is "
        "fitted to these tokenizers, and below it is better."
    )
    if len(board.domains) > MAX_PANELS:
        caption += f" Only the first {MAX_PANELS} of {len(board.domains):,} domains are drawn."
    points = [
        {
            "domain": domain.name,
            "tokenizer": label,
            "vocab_size": row.vocab_size,
            "tokens_per_word": row.domains[domain.name].tokens_per_word,
        }
        for domain in domains
        for label, row in rows.items()
    ]
    return Chart("lines", figure, caption, points)


def _set_tick_locators(axes: Any) -> None:
    """Place ticks on `axes` even if its range is under a power of ten, as that of rates usually is."""
    axes.xaxis.set_major_locator(LogLocator(2, numticks=4))
    axes.yaxis.set_major_locator(MaxNLocator(6, steps=[1, 2, 5, 10]))
    axes.yaxis.set_minor_locator(NullLocator())
    axes.xaxis.set_minor_locator(NullLocator())
