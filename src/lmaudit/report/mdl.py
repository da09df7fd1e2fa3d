"""The MDL curve as a page, a table, a figure and a CSV file."""

from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
lazy import pyarrow as pa
lazy from pyarrow import csv

from lmaudit.intrinsic.mdl import CAVEAT, MdlAnalysis
from lmaudit.progress import format_bytes
from lmaudit.report.figures import Chart, add_legend, create_figure, get_color, set_log_scale
from lmaudit.report.page import describe_corpus, render_page
from lmaudit.report.tables import Column, Table
from lmaudit.report.writer import write_directory
from lmaudit.store import write_atomically
from lmaudit.tokenization.round_trip import to_arrow_array

_COLUMNS = (
    Column("name", "tokenizer"),
    Column("fit_bytes", "fitted on", format_bytes),
    Column("mdl_vocab", "MDL argmin", ","),
    Column("mdl_bpb", "MDL bits per byte", ".4f"),
    Column("count_two_vocab", "count-two frontier", ","),
    Column("heldout_vocab", "held-out optimum", ","),
    Column("occam_vocab", "Occam argmin", ","),
    Column("occam_bound", "Occam bound", ".1f"),
    Column("occam_vacuous", "vacuous"),
)
_MARKER_STYLES: dict[str, dict[str, Any]] = {
    "MDL argmin": {"marker": "o", "markersize": 5.5},
    "count-two frontier": {"marker": "|", "markersize": 13, "markeredgewidth": 1.3},
    "held-out optimum": {"marker": "D", "markerfacecolor": "white"},
    "Occam argmin": {"marker": "s", "markerfacecolor": "white"},
}
_DRAWN_POINTS = 500
WHICH_SIZE = (
    "Use the MDL argmin as a first guess, and train models to decide: lmaudit compare with vocab_sizes=[...] "
    "around it. The count-two frontier and the held-out optimum are cross-checks, and the Occam argmin is no "
    "recommendation."
)


def build_mdl_table(analyses: Sequence[MdlAnalysis]) -> Table:
    summaries = [analysis.summary() for analysis in analyses]
    notes = [
        CAVEAT,
        "The Occam bound is in bits per byte, and vacuous above 8. It is taken on a grid of four sizes an "
        "octave, which ends by count-one stopping; the other three points are exact.",
    ]
    if any(analysis.heldout_vocab is None for analysis in analyses):
        notes.append("The held-out optimum is blank because the corpus has no tok_val.")
    rows = [[summary[column.name] for column in _COLUMNS] for summary in summaries]
    return Table("mdl", "Vocabulary size by minimum description length", _COLUMNS, rows, "\n".join(notes))


def describe_mdl(analysis: MdlAnalysis) -> str:
    text = f"MDL picks V = {analysis.mdl_vocab:,}. The count-two frontier is {analysis.count_two_vocab:,}"
    return text + (
        f", and the held-out optimum {analysis.heldout_vocab:,}." if analysis.heldout_vocab else "."
    )


def format_mdl_label(analysis: MdlAnalysis) -> str:
    return f"{analysis.name} on {format_bytes(analysis.fit_bytes)}"


def write_mdl(analyses: Sequence[MdlAnalysis], directory: Path) -> dict[str, Any]:
    """Write the `report` page, the `table`, the `figure`, and the `curves`, one for each analysis."""
    names = ["curve"] if len(analyses) == 1 else [f"curve-{n}" for n in range(1, len(analyses) + 1)]
    curves = {
        f"{name}.csv": partial(write_curve, analysis) for analysis, name in zip(analyses, names, strict=True)
    }
    page = render_page(
        "mdl.html",
        "mdl.html",
        title="Which vocabulary size describes the text in the fewest bits?",
        subtitle=f"Corpus: {', '.join(dict.fromkeys(describe_corpus(item.corpus) for item in analyses))}",
        table_prefix="",
        findings=[(format_mdl_label(analysis), describe_mdl(analysis)) for analysis in analyses],
        advice=WHICH_SIZE,
        table=build_mdl_table(analyses),
        curves=dict(zip(curves, map(format_mdl_label, analyses), strict=True)),
    )
    figure = write_directory(
        directory,
        "mdl.png",
        {**page, **curves},
        {"mdl": partial(draw_mdl_chart, analyses)},
        figure_directory=".",
        figure_data=[[analysis.key, analysis.summary()] for analysis in analyses],
    )
    return {
        "curves": list(map(figure.with_name, curves)),
        "table": figure.with_name("mdl.csv"),
        "figure": figure,
        "report": figure.with_name("mdl.html"),
    }


def write_curve(analysis: MdlAnalysis, path: Path) -> Path:
    """Write a CSV row for every vocabulary size to `path`. Arrow is used since there can be millions."""
    curve = analysis.curve
    columns = {
        "vocab_size": curve.vocab_sizes,
        "tokens": curve.tokens,
        "corpus_bits": curve.corpus_bits,
        "tokenizer_bits": curve.tokenizer_bits,
        "total_bits": curve.total_bits,
    }
    if analysis.heldout_bpb is not None:
        columns["heldout_unigram_bpb"] = analysis.heldout_bpb
    table = pa.Table.from_arrays(list(map(to_arrow_array, columns.values())), list(columns))
    with write_atomically(path) as temporary_path, temporary_path.open("wb") as file:
        file.write(",".join(columns).encode() + b"\n")
        csv.write_csv(table, file, csv.WriteOptions(include_header=False))
    return path


def draw_mdl_chart(analyses: Sequence[MdlAnalysis]) -> Chart:
    """Return a chart of description length and held-out unigram BPB along each merge path."""
    panels = 2 if any(analysis.heldout_bpb is not None for analysis in analyses) else 1
    with create_figure(panels, columns=2, sharex=True) as (figure, axes):
        lines: dict[str, Any] = {}
        points = []
        for index, analysis in enumerate(analyses):
            curve, color, label = analysis.curve, get_color(index), format_mdl_label(analysis)
            label += f" ({index + 1})" * (label in lines)
            merge_counts, heldout = _sample_merge_counts(analysis), analysis.heldout_bpb
            lines[label] = _draw_curve(axes[0], analysis, curve.total_bits / analysis.fit_bytes, color)
            if heldout is not None:
                _draw_curve(axes[1], analysis, heldout, color)
            terms = {"text": curve.corpus_bits, "merges": curve.tokenizer_bits}
            for number, (term, bits) in enumerate(terms.items() if len(analyses) == 1 else (), 1):
                bpb = bits[merge_counts] / analysis.fit_bytes
                (lines[f"bits of the {term}"],) = axes[0].plot(
                    256 + merge_counts, bpb, "--", c=get_color(number)
                )
            points += [
                {
                    "tokenizer": label,
                    "vocab_size": 256 + count,
                    "total_bpb": curve.total_bits[count] / analysis.fit_bytes,
                    "corpus_bpb": curve.corpus_bits[count] / analysis.fit_bytes,
                    "tokenizer_bpb": curve.tokenizer_bits[count] / analysis.fit_bytes,
                    "heldout_unigram_bpb": None if heldout is None else heldout[count],
                }
                for count in merge_counts.tolist()
            ]
        titles = ("Two-part description length of the fitting sample", "Unigram code length of held-out text")
        for panel, title in zip(axes, titles, strict=False):
            set_log_scale(panel.xaxis, base=4, label=_format_binary_size)
            panel.set(title=title, xlabel="vocabulary size (1K = 1,024)", ylabel="bits per byte")
        for name, marker_style in _MARKER_STYLES.items():
            (lines[name],) = axes[0].plot([], [], ls="", c="#333333", **marker_style)
        add_legend(figure, lines)
    return Chart("mdl", figure, f"Code lengths at every vocabulary size. Lower is better. {CAVEAT}", points)


def _draw_curve(panel: Any, analysis: MdlAnalysis, bpb: NDArray[np.float64], color: str) -> Any:
    merge_counts = _sample_merge_counts(analysis)
    (line,) = panel.plot(256 + merge_counts, bpb[merge_counts], color=color)
    for vocab_size, marker_style in zip(_list_marked_sizes(analysis), _MARKER_STYLES.values(), strict=True):
        if vocab_size is not None:
            panel.plot(vocab_size, bpb[vocab_size - 256], color=color, zorder=3, **marker_style)
    return line


def _format_binary_size(types: float) -> str:
    for suffix, scale in (("M", 2**20), ("K", 2**10)):
        if types >= scale:
            return f"{types / scale:.3g}{suffix}"
    return f"{types:g}"


def _list_marked_sizes(analysis: MdlAnalysis) -> list[int | None]:
    return [analysis.mdl_vocab, analysis.count_two_vocab, analysis.heldout_vocab, analysis.occam.vocab_size]


def _sample_merge_counts(analysis: MdlAnalysis) -> NDArray[np.int64]:
    vocab_sizes = np.geomspace(256, 255 + len(analysis.curve.tokens), _DRAWN_POINTS).round().astype(np.int64)
    return np.union1d(vocab_sizes, list(filter(None, _list_marked_sizes(analysis)))) - 256
