"""A Board as CSV, JSON, a static page and a few lines for the terminal."""

import json
import math
from collections.abc import Callable, Sequence
from dataclasses import fields, replace
from functools import partial
from operator import attrgetter
from pathlib import Path
from typing import Any

from rich.table import Table as TerminalTable

from lmaudit.leaderboard.board import STATEMENT, Board
from lmaudit.leaderboard.rows import BEST_OF_N_LABEL, BoardRow, DomainResult
from lmaudit.progress import format_bytes
from lmaudit.report.leaderboard_figure import draw_lines_chart, label_rows
from lmaudit.report.page import render_page
from lmaudit.report.tables import Column, Table
from lmaudit.report.writer import write_directory

Field = tuple[Column, Callable[[BoardRow], Any]]


def _build_field(name: str, label: str = "", format: str = "", term: str = "") -> Field:
    return Column(name, label, format, term), attrgetter(name)


def _format_interval(row: BoardRow) -> str | None:
    return None if row.rank_low is None else f"{row.rank_low}\N{EN DASH}{row.rank_high}"


def _format_labels(row: BoardRow) -> str:
    return "; ".join(row.labels) + (f" (N = {row.author_rows})" if BEST_OF_N_LABEL in row.labels else "")


def _format_fidelity(row: BoardRow) -> str | None:
    return (
        f"{row.fidelity} ids, but lossy" if row.fidelity == "exact" and row.lossy_documents else row.fidelity
    )


_NAME, _AUTHOR, _VOCAB = (
    _build_field("name", "tokenizer"),
    _build_field("author"),
    _build_field("vocab_size", "V", ","),
)
_LM_BPB = _build_field("lm_bpb_complete", "complete LM-BPB", ".4f")
_SCORING_NOTE = _build_field("scoring_note", "scoring note")
_LABELS: Field = Column("labels"), lambda row: "; ".join(row.labels)
_RANKING: list[Field] = [
    _build_field("rank", format="d"),
    (Column("interval", "95% interval", "s", "rank_interval"), _format_interval),
    _NAME,
    _AUTHOR,
    _VOCAB,
    _build_field("quality_shown", "quality", ".1f"),
    _build_field("adjusted_compression_index", "adjusted index", ".3f"),
]
_UNSCORED = [
    _NAME,
    _AUTHOR,
    _build_field("format"),
    (Column("fidelity"), _format_fidelity),
    _build_field("lossy_documents", "lossy documents", ","),
    _build_field("eligible"),
    _build_field("readiness", format="d"),
    _build_field("evidence_package_score", "evidence", "g"),
    _build_field("traceability_score", "traceability", "d"),
    _build_field("unknown_token_rate", "unknown tokens", ".3%", "unknown_rate"),
    _build_field("encode_mb_per_second_info_only", "encode MB/s", ".1f", "throughput"),
    _build_field("decode_mb_per_second_info_only", "decode MB/s", ".1f", "throughput"),
]


def write_leaderboard(board: Board, directory: Path) -> dict[str, Path]:
    """Write the CSV, the JSON and the page in `directory`, with the page's figure beside them."""
    files = render_page(
        "leaderboard.html",
        "leaderboard.html",
        title="Tokenizer leaderboard",
        subtitle=(subtitle := _describe_suite(board)),
        table_prefix="leaderboard_tables/",
        results=build_results_table(board),
        statement=STATEMENT,
        board=board,
        ranking=build_ranking_table(board),
        unranked=build_unranked_table(board),
        percentiles=build_percentile_table(board),
        domains=build_domain_table(board),
        unscored=_build_table("apart", "How each file loads and runs", _UNSCORED, board.rows),
    )
    summary = json.dumps(board.summary(), indent=1, allow_nan=False) + "\n"
    files |= {"leaderboard.json": summary} | build_full_table(board).render_files(["csv"])
    if board.quotations:
        files |= render_page(
            "passages.html",
            "mismatches.html",
            title="Round-trip mismatches",
            subtitle=subtitle,
            quotations=board.quotations,
        )
    drawings = {"lines": partial(draw_lines_chart, board)} if board.ranked else {}
    path = write_directory(directory, "leaderboard.html", files, drawings, figure_directory=".")
    return {"csv": path.with_suffix(".csv"), "json": path.with_suffix(".json"), "report": path}


def _describe_suite(board: Board) -> str:
    size, count = format_bytes(sum(domain.bytes for domain in board.domains)), len(board.domains)
    return f"Suite: {board.suite} ({count:,} domain{'s' * (count > 1)}, {size})"


def build_terminal_view(board: Board) -> list[TerminalTable | str]:
    view = [*replace(build_ranking_table(board), title="").build_view(), ""] if board.ranked else []
    view += [f"Not ranked: {row.name} ({row.author}). {row.reason}" for row in board.rows if row.reason]
    return [*view, *board.notes, STATEMENT, ""]


def _build_table(
    name: str, title: str, table_fields: Sequence[Field], rows: Sequence[BoardRow], note: str = ""
) -> Table:
    return Table(
        name,
        title,
        [column for column, _ in table_fields],
        [[get(row) for _, get in table_fields] for row in rows],
        note,
    )


def _make_domain_getter(domain: str, measure: str) -> Callable[[BoardRow], Any]:
    return lambda row: getattr(row.domains.get(domain), measure, None)


def build_full_table(board: Board) -> Table:
    """Return every field of every row, with a `MEASURE:DOMAIN` column for each per-domain result."""
    table_fields = [
        _LABELS if attribute.name == "labels" else _build_field(attribute.name)
        for attribute in fields(BoardRow)
        if attribute.name != "domains"
    ]
    table_fields += [
        (Column(f"{measure.name}:{domain.name}"), _make_domain_getter(domain.name, measure.name))
        for measure in fields(DomainResult)
        for domain in board.domains
    ]
    return _build_table("leaderboard", "", table_fields, board.rows)


def build_ranking_table(board: Board) -> Table:
    optional = [_LM_BPB] if any(row.lm_bpb is not None for row in board.ranked) else []
    notes = [_SCORING_NOTE] if any(row.scoring_note for row in board.ranked) else []
    return _build_table(
        "ranking",
        "Tokenizers by quality",
        [*_RANKING, *optional, (Column("labels"), _format_labels), *notes],
        board.ranked,
        _format_lm_note(board),
    )


def _format_lm_note(board: Board) -> str:
    runs = board.lm_comparison
    if runs is None:
        return ""
    note = (
        f"LM-BPB is no part of the score. It is the mean over {len(runs['seeds'])} seed(s) of the "
        f"{runs['model']} model on {runs['corpus']}, within {runs['steps']:,} steps"
        f"{', and some runs were still improving' if runs['still_improving'] else ''}. "
    )
    if runs["rank_correlation"] is None:
        return note + "A rank correlation needs three ranked tokenizers with runs, which do not all tie."
    return note + (
        f"Spearman's correlation between higher quality and lower complete LM-BPB is "
        f"{runs['rank_correlation']:+.2f} "
        f"over {runs['pairs']} tokenizers."
    )


def build_unranked_table(board: Board) -> Table:
    rows = [row for row in board.rows if row.rank is None]
    return _build_table(
        "unranked",
        "Tokenizers without a rank",
        [_NAME, _AUTHOR, _VOCAB, _build_field("reason"), _LABELS],
        rows,
    )


def build_percentile_table(board: Board) -> Table:
    by_domain: list[Field] = [
        (
            Column(f"percentile:{domain.name}", domain.name, ".0f", "percentile"),
            _make_domain_getter(domain.name, "percentile"),
        )
        for domain in board.domains
    ]
    return _build_table(
        "percentiles", "Percentile in each domain", [_RANKING[0], _NAME, *by_domain], board.ranked
    )


def build_domain_table(board: Board) -> Table:
    columns = [
        Column("name", "domain"),
        Column("documents", format=","),
        Column("bytes", "size", format_bytes),
        Column("words", format=","),
        Column("intercept", format=".4f", term="line"),
        Column("slope", format="z.4f", term="line"),
    ]
    rows = [[getattr(domain, column.name) for column in columns] for domain in board.domains]
    return Table("domains", "The domains of the suite", columns, rows)


def build_results_table(board: Board) -> Table:
    columns = [Column("tokenizer"), Column("domain"), Column("percentile", format=".0f")]
    columns += [Column("above_line", "against the line", "+z.1%"), Column("tokens", format=",")]
    columns += [
        Column("tokens_per_word", "tokens per word", ".3f", "fertility"),
        Column("bytes_per_token", "bytes per token", ".3f"),
    ]
    rows = []
    for label, row in label_rows(board.ranked).items():
        for domain in board.domains:
            result = row.domains[domain.name]
            rates = [result.tokens_per_word, domain.bytes / max(1, result.tokens)]
            rows.append(
                [
                    label,
                    domain.name,
                    result.percentile,
                    math.expm1(result.residual or 0),
                    result.tokens,
                    *rates,
                ]
            )
    return Table("results", "Results on each text", columns, rows)
