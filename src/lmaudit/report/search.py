"""The tables and the page of `lmaudit search`."""

from collections.abc import Mapping
from functools import partial
from pathlib import Path

from rich.table import Table as TerminalTable

from lmaudit.comparison.recommendation import describe_target
from lmaudit.comparison.verdict import BUDGET_LABELS
from lmaudit.design_search.pipeline import SearchResult
from lmaudit.design_search.space import BASELINE_NAME
from lmaudit.report.check import describe_finding
from lmaudit.report.figures import COLORS, Chart, add_legend, create_figure
from lmaudit.report.page import describe_corpus, render_page
from lmaudit.report.tables import Column, Table
from lmaudit.report.writer import copy_file, write_directory

_DESIGN = Column("design")
_EXTRA_TOKENS = Column("extra_tokens", "tokens against the baseline", "+.1%")


def describe_result(result: SearchResult) -> list[str]:
    """Return the verdict and its limits, a sentence or two each."""
    size = f"{result.plan.baseline.tokenizer.vocab_size:,} types"
    answer = result.confirmation
    if result.rejection or not answer:
        return [
            "No design was confirmed to beat the baseline within the constraints, so this is BPE with "
            f"{BASELINE_NAME}'s pattern at {size}. {result.rejection}"
        ]
    gain = result.summarize_gain(result.winner)
    forecast, change = gain["forecast"], gain["forecast"]["token_ratio"] - 1
    sentences = [
        f"{result.winner} beat BPE with {BASELINE_NAME}'s pattern by {gain['mean']:.4f} bits per byte (95% "
        f"interval {gain['low']:.4f} to {gain['high']:.4f}), at {size} and "
        f"{BUDGET_LABELS[answer.verdict.budget]}. That was measured with {answer.result.label} after "
        f"{result.plan.baseline.protocol.steps:,} updates, on seeds and text that the selection did not use.",
        f"For {describe_target(answer.forecast)}, the forecast gain is {forecast['mean']:+.4f} (95% interval "
        f"{forecast['low']:+.4f} to {forecast['high']:+.4f})"
        f"{'' if forecast['low'] > 0 else ', so a gain at that size is not established'}. "
        f"The same text takes {abs(change):.1%} {'more' if change > 0 else 'fewer'} tokens to serve.",
    ]
    if not answer.forecast.has_sufficient_runs:
        sentences.append("These runs are too small to say anything about a real model.")
    return sentences


def _build_confirmation_tables(result: SearchResult) -> list[Table]:
    if not result.finalist:
        return []
    gain = result.summarize_gain(result.finalist)
    gains = {"all text": gain} | {f"domain {name}": item for name, item in gain["domains"].items()}
    columns = [
        Column("text"),
        Column("gain", "gain in bits per byte", "+.4f"),
        Column("low", "95% low", "+.4f"),
        Column("high", "95% high", "+.4f"),
    ]
    rows = [[name, item["mean"], item["low"], item["high"]] for name, item in gains.items()]
    note = "A gain is the baseline's BPB minus the design's, on lm_val. Higher is better."
    return [Table("confirmation", f"Confirmation of {result.finalist}", columns, rows, note)]


def _build_rounds_tables(result: SearchResult) -> list[Table]:
    if not result.rounds:
        return []
    numbers = range(1, len(result.rounds) + 1)
    columns = [_DESIGN, *(Column(f"gain_{number}", f"round {number}", "+.4f", "gain") for number in numbers)]
    names = dict.fromkeys(name for item in reversed(result.rounds) for name in item.order)
    rows = [
        [name, *(item.get_gain(name) if name in item.order else None for item in result.rounds)]
        for name in names
    ]
    note = (
        "Gains of trained models on tok_val, with one more replicate in each round. They chose the finalist, "
        "so they overstate its gain."
    )
    return [Table("rounds", "Selection by language models", columns, rows, note)]


def _build_screening_table(result: SearchResult) -> Table:
    columns = [_DESIGN, Column("forecast_gain", "forecast gain", "+.4f"), _EXTRA_TOKENS, Column("note")]
    rows = [
        [item.design.name, item.forecast_gain, item.token_ratio and item.token_ratio - 1, item.rejection]
        for item in result.plan.screened
    ]
    note = (
        "Each choice alone, and then the combinations, against the baseline on tok_val. The forecast is in "
        "bits per byte at the target, comes from n-gram counts, and is no guide to whether markers help."
    )
    return Table("designs", "What each choice contributes", columns, rows, note)


def _build_size_tables(result: SearchResult) -> list[Table]:
    columns = [
        Column("vocab_size", "types", ",d"),
        Column("forecast_loss", "forecast BPB above the best", ".4f"),
    ]
    note = "The baseline at equal FLOPs of the target. Larger sizes would need more fitting text."
    rows = list(result.plan.size_losses.items())
    return [Table("vocab_sizes", "Vocabulary size", columns, rows, note)] if rows else []


def _build_check_table(result: SearchResult) -> Table:
    check = result.check
    rows = [
        [name, item.count, describe_finding(check, name)]
        for name, item in check.findings.items()
        if item.count
    ]
    columns = [Column("finding"), Column("count", format=",d"), Column("meaning")]
    return Table("check", f"Check of {result.winner}", columns, rows, "lmaudit check gives examples.")


def _draw_trade_off(result: SearchResult) -> Chart:
    screened = {item.design.name: item for item in result.plan.screened if item.token_ratio}
    series = {"forecast at the target": {name: item.forecast_gain or 0.0 for name, item in screened.items()}}
    if result.rounds:
        first = result.rounds[0]
        series["trained, round 1"] = {name: first.get_gain(name) for name in first.order}
    with create_figure() as (figure, (axes,)):
        lines = {"baseline": axes.plot(0, 0, "*", color="black", markersize=10)[0]}
        for (label, gains), color, marker in zip(series.items(), COLORS, "os", strict=False):
            changes = [100 * ((screened[name].token_ratio or 1) - 1) for name in gains]
            lines[label] = axes.plot(changes, list(gains.values()), marker, color=color)[0]
        axes.set(xlabel="tokens to serve, % above the baseline", ylabel="gain in bits per byte")
        add_legend(figure, lines)
    points = [
        {"series": label, "design": name, "token_ratio": screened[name].token_ratio, "gain": gain}
        for label, gains in series.items()
        for name, gain in gains.items()
    ]
    caption = (
        f"Each point is a tokenizer design, against BPE with {BASELINE_NAME}'s pattern. Higher and further "
        "left is better."
    )
    return Chart("trade_off", figure, caption, points)


def write_search(result: SearchResult, directory: Path) -> Path:
    """Write the page, its tables and the winner's file, and return the page's path."""
    tables = [
        *_build_confirmation_tables(result),
        *_build_rounds_tables(result),
        _build_screening_table(result),
    ]
    tables += [*_build_size_tables(result), _build_check_table(result)]
    files = render_page(
        "report.html",
        "search.html",
        title="Tokenizer search",
        subtitle=f"Corpus: {describe_corpus(result.plan.baseline.corpus)}",
        sentences=describe_result(result),
        tables=tables,
        commands=[result.format_command(name) for name in ("fit", "export")],
    )
    return write_directory(
        directory,
        "report.html",
        {**files, "tokenizer.json": partial(copy_file, result.path)},
        {"trade_off": lambda: _draw_trade_off(result)},
        figure_data=result.check.tokenizer.sha256,
    )


def build_search_view(result: SearchResult, paths: Mapping[str, Path]) -> list[TerminalTable | str]:
    tables = [*_build_rounds_tables(result), *_build_confirmation_tables(result)]
    return [
        *(item for table in tables for item in (*table.build_view(), "")),
        *describe_result(result),
        f"Tokenizer: {result.path}",
        f"Report: {paths['report']}",
        "To fit it on all your text, and to export that:",
        *(result.format_command(name) for name in ("fit", "export")),
    ]
