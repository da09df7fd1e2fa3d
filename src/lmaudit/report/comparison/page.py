"""A comparison's report: the verdict and the next steps on the first screen, and the evidence below."""

import json
import re
import shlex
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from lmaudit.comparison.advice import list_advice
from lmaudit.comparison.arms import group_by
from lmaudit.comparison.fit_command import format_fit_command
from lmaudit.comparison.pipeline import Answer
from lmaudit.comparison.recommendation import describe_sizes, format_recommendation
from lmaudit.report.comparison import figures, tables
from lmaudit.report.comparison.forecast import build_forecast_table, draw_forecast
from lmaudit.report.figures import Chart
from lmaudit.report.intrinsic import build_corpus_tables
from lmaudit.report.page import describe_corpus, render_page
from lmaudit.report.study.runs import build_runs_table, describe_environments, describe_placeholders
from lmaudit.report.tables import Column, Table
from lmaudit.report.tokens import format_tokens
from lmaudit.report.writer import Report, copy_file, write_directory
from lmaudit.specs.redaction import redact_paths

_UNLOGGED_TABLES = ("parts", "domains", "fit_weights")
"""They are labelled with the corpus's file names, field values or domains."""


def write_comparison(
    answer: Answer, directory: str | Path, format_command: Callable[[Sequence[str]], str] | None = None
) -> Report:
    """Write `report.html` in `directory`, with every file that it links to.

    `format_command` returns the command line of `answer` with further overrides. Only `passages.html`
    quotes the corpus.
    """
    plan, verdict, format_command = answer.plan, answer.verdict, format_command or shlex.join
    forecast = answer.forecast
    headline = [format_recommendation(forecast), *describe_sizes(forecast)]
    fit_command = format_fit_command(answer)
    all_tables = [
        build_forecast_table(forecast),
        tables.build_ranking_table(answer),
        tables.build_budgets_table(answer),
        tables.build_pairs_table(answer),
        tables.build_scores_table(answer),
        tables.build_convergence_table(answer),
        tables.build_parts_table(answer),
        *(build_corpus_tables(plan.intrinsic, quote_text=False)[:1] if plan.intrinsic else []),
    ]
    charts: dict[str, Callable[[Answer], Chart]] = {
        "forecast": lambda answer: draw_forecast(answer.forecast),
        "standing": figures.draw_standing,
        "cost": figures.draw_cost,
        "gap_by_budget": figures.draw_gap_by_budget,
    }
    if forecast.size_groups:
        charts["sizes"] = figures.draw_sizes
    if answer.model_results[1:]:
        all_tables.append(tables.build_scale_table(answer))
        charts["gap_by_model"] = figures.draw_gap_by_model
    if answer.fit_weights:
        all_tables.append(tables.build_fit_weights_table(answer))
    if answer.ranking.domains:
        all_tables.append(tables.build_domains_table(answer))
        charts["gap_by_domain"] = figures.draw_gap_by_domain
    runs = _build_runs_table(answer)
    paths = {name: answer.paths[name] for name in forecast.contenders}
    # The parentheses in an exclusion's reason quote the document that did not round-trip.
    excluded = [replace(entry, reason=entry.reason.partition(" (")[0]) for entry in plan.excluded]
    shared_answer = replace(answer, plan=replace(plan, excluded=excluded))
    copies = _name_tokenizer_files(answer)
    subtitle = f"Corpus: {describe_corpus(plan.corpus.spec)}"
    files = render_page(
        "report.html",
        "compare.html",
        title="Which tokenizer should I train with?",
        subtitle=subtitle,
        answer=answer,
        headline=headline,
        fit_command=fit_command,
        files=copies,
        notes=list_advice(shared_answer),
        largest_part=tables.describe_largest_part(answer),
        environments=describe_environments(answer.conditions),
        tables={table.name: table for table in all_tables},
        command=format_command,
        placeholders=describe_placeholders(format_command([])),
        quoted=shlex.join,
    )
    if answer.passages:
        files |= render_page(
            "passages.html",
            "passages.html",
            title=f"Where {answer.ranking.leader} and {answer.ranking.competitors[0]} differ most",
            subtitle=subtitle,
            passages_by_winner=group_by(answer.passages, lambda passage: next(iter(passage.bpb))),
            format_tokens=format_tokens,
        )
    files |= runs.render_files(["csv"]) | {"summary.json": _render_results(shared_answer)}
    writers = {copy: partial(copy_file, answer.paths[name]) for name, copy in copies.items()}
    drawings = {name: partial(draw, answer) for name, draw in charts.items()}
    page = write_directory(directory, "report.html", {**files, **writers}, drawings)
    shown = ("forecast", "ranking", "scale", "fit_weights", "domains")
    view = [item for table in all_tables if table.name in shown for item in ("", *table.build_view())]
    view += ["", *headline, f"Measured on {answer.result.label}: {verdict.sentence}", ""]
    for advice in list_advice(answer):
        view.append(f"{advice.subject}: {advice.text}")
        view += [f"  {format_command(advice.overrides)}"] if advice.overrides else []
    view += ["", f"Command: {format_command([])}", f"Report: {page}"]
    view += [
        f"{'Winner' if forecast.winner else 'Candidate'}, {name}: {path}" for name, path in paths.items()
    ]
    view += [f"To fit {forecast.leader} on all your text:", f"  {fit_command}"] if fit_command else []
    logged = [table.redact_paths() for table in (runs, *all_tables) if table.name not in _UNLOGGED_TABLES]
    return Report(page, page.with_name("runs.csv"), logged, view)


def _build_runs_table(answer: Answer) -> Table:
    """Return the runs at their last update, each with its score at the verdict's budget."""
    budget, runs = answer.verdict.budget, build_runs_table(answer.conditions)
    scores = {}
    for result in answer.model_results:
        ranking = result.get_ranking(budget)
        for name, trials in result.trials.items():
            for trial, bpb in zip(trials, ranking.bits[name] @ ranking.documents.coefficients, strict=True):
                run = name, result.model.name, trial.plan.spec.seed
                scores[run] = [budget, trial.schedule.get_step(budget), float(bpb)]
    keys = [
        (item.arm, run.spec.model.name, run.spec.seed) for item in answer.conditions for run in item.records
    ]
    columns = [*runs.columns, *map(Column, ("budget", "budget_step", "budget_lm_bpb_complete"))]
    return replace(
        runs, columns=columns, rows=[[*row, *scores[key]] for row, key in zip(runs.rows, keys, strict=True)]
    )


def _name_tokenizer_files(answer: Answer) -> dict[str, str]:
    """Return a path in the report for each arm that the forecast leaves open, and for the measured winner."""
    paths: dict[str, str] = {}
    for name in dict.fromkeys([*answer.forecast.contenders, *filter(None, [answer.verdict.winner])]):
        suffix = answer.paths[name].suffix
        stem = re.sub(r"[^a-z0-9]+", "-", Path(name).name.removesuffix(suffix).lower()).strip("-")[:60]
        stem = stem or "tokenizer"
        while f"tokenizers/{stem}{suffix}" in paths.values():
            stem += "_"
        paths[name] = f"tokenizers/{stem}{suffix}"
    return paths


def _render_results(answer: Answer) -> str:
    """Return the JSON of `answer`, without its quotations, local paths and count of new runs."""
    omitted = ("passages", "paths", "winner_path", "trained")
    summary: dict[str, Any] = {key: value for key, value in answer.summary().items() if key not in omitted}
    return json.dumps(redact_paths(summary), indent=1) + "\n"
