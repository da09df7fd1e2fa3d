"""The figures of a comparison. An arm has the same colour in all of them."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from lmaudit.comparison.pipeline import Answer
from lmaudit.comparison.ranking import PairedRanking
from lmaudit.comparison.recommendation import describe_target
from lmaudit.comparison.verdict import BUDGET_LABELS
from lmaudit.report.comparison.tables import describe_budget, get_displayed_margin
from lmaudit.report.figures import (
    PHONE_WIDTH,
    Chart,
    add_legend,
    create_figure,
    get_line_style,
    get_marker_style,
    set_log_scale,
    shorten_label,
)

_MAX_DOMAINS, _MAX_AXIS_CHARACTERS = 20, 42


def draw_standing(answer: Answer) -> Chart:
    ranking, styles = answer.ranking, _get_styles(answer)
    with create_figure(size=(PHONE_WIDTH, 1.0 + 0.26 * len(styles))) as (figure, (axes,)):
        points = []
        axes.axvline(0, color="black", linewidth=0.8)
        for row, (name, bpb) in enumerate(ranking.bpb.items()):
            margin = get_displayed_margin(ranking, name) if row else None
            gap = bpb - ranking.bpb[ranking.leader]
            axes.errorbar(gap, row, xerr=margin, fmt="o", capsize=3, color=styles[name]["color"])
            points.append({"tokenizer": name, "behind": gap, "margin": margin})
        axes.set_yticks(range(len(styles)), [shorten_label(name, 24) for name in ranking.bpb])
        axes.set_ylim(len(styles) - 0.5, -0.5)
        axes.locator_params(axis="x", nbins=5)
        axes.set_xlabel(f"measured bits per byte\nbehind {shorten_label(ranking.leader, 30)}")
    caption = (
        f"Bits per byte behind {ranking.leader}, {_describe_measurement(answer)}. With three or more "
        "replicates, a tokenizer is beaten if its bar does not cross the line."
    )
    return Chart("standing", figure, caption, points)


def draw_sizes(answer: Answer) -> Chart:
    forecast, ranking = answer.forecast, answer.ranking
    with create_figure(2, 2) as (figure, (predicted, measured)):
        lines, points = {}, []
        for index, (group, names) in enumerate(forecast.size_groups.items()):
            sizes, style = list(map(answer.result.get_vocab_size, names)), get_marker_style(index)
            behind = [forecast.get_gap(name, forecast.leader).mean for name in names]
            bpb = [ranking.bpb[name] for name in names]
            margins = [0 if name == ranking.leader else get_displayed_margin(ranking, name) for name in names]
            (lines[group],) = predicted.plot(sizes, behind, **style)
            measured.errorbar(sizes, bpb, margins, capsize=3, **style)
            keys = ("tokenizer", "vocab_size", "forecast_behind", "lm_bpb_complete", "margin")
            values = zip(names, sizes, behind, bpb, margins, strict=True)
            points += [dict(zip(keys, row, strict=True)) for row in values]
        for axes in (predicted, measured):
            set_log_scale(axes.xaxis, base=2)
            axes.set_xlabel("vocabulary size")
        predicted.set(title="Forecast for the target", ylabel="bits per byte behind the best")
        measured.set(title="Measured on the small models", ylabel="bits per byte")
        add_legend(figure, lines)
    caption = (
        f"Bits per byte against vocabulary size: forecast for {describe_target(forecast)}, and "
        f"{_describe_measurement(answer)}. Lower is better. A bar is the margin of the gap to "
        f"{ranking.leader}."
    )
    return Chart("sizes", figure, caption, points)


def draw_cost(answer: Answer) -> Chart:
    result, target = answer.result, answer.plan.config.target.name
    with create_figure(2, 2) as (figure, (training, inference)):
        lines, points = {}, []
        for index, name in enumerate(result.trials):
            for trial, curve in zip(result.trials[name], result.curves[name], strict=True):
                flops = curve.steps * trial.schedule.cost_per_step["flops"]
                bpb = curve.bits @ answer.ranking.documents.coefficients
                training.plot(flops, bpb, linewidth=1, alpha=0.8, **get_line_style(index))
                run = {"panel": "training", "tokenizer": name, "seed": trial.plan.spec.seed}
                points += [run | {"flops": x, "lm_bpb_complete": y} for x, y in zip(flops, bpb, strict=True)]
            cost, score = result.get_inference_flops_per_byte(name), answer.ranking.bpb[name]
            (lines[name],) = inference.plot(cost / 1e6, score, markersize=6, **get_marker_style(index))
            points.append(run | {"panel": "inference", "seed": None, "flops": cost, "lm_bpb_complete": score})
        training.axvline(result.get_budget_size("flops"), color="black", linewidth=0.8, linestyle=":")
        set_log_scale(training.xaxis, base=2, label="{:.1e}".format)
        training.locator_params(axis="x", numticks=5)
        training.set(title="Training", xlabel=f"FLOPs at {target}", ylabel="bits per byte")
        inference.set(title="Inference", xlabel=f"MFLOPs per byte at {target}")
        inference.set_ylabel(f"bits per byte at {BUDGET_LABELS[answer.verdict.budget]}")
        inference.margins(0.1)
        add_legend(figure, lines)
    caption = (
        f"Bits per byte of the model {result.label} against compute, as counted at {target}. Training has a "
        "line for each run, and a dotted line at equal FLOPs. Lower and further left is better."
    )
    return Chart("cost", figure, caption, points)


def draw_gap_by_budget(answer: Answer) -> Chart:
    budget = answer.verdict.budget
    rankings = answer.result.rankings[budget]
    labels = [describe_budget(answer.result, budget, fraction) for fraction in rankings]
    axis_label = f"budget, at {BUDGET_LABELS[budget]}"
    return _draw_gaps(answer, "budget", list(zip(labels, rankings.values(), strict=True)), axis_label)


def draw_gap_by_model(answer: Answer) -> Chart:
    points = [(result.label, result.get_ranking(answer.verdict.budget)) for result in answer.model_results]
    return _draw_gaps(answer, "model", points, "model")


def draw_gap_by_domain(answer: Answer) -> Chart:
    domains, weights = answer.ranking.domains, answer.ranking.documents.domain_weights
    names = sorted(domains, key=lambda name: -weights[name])[:_MAX_DOMAINS]
    points = [(name, domains[name]) for name in names]
    return _draw_gaps(answer, "domain", points, f"the {len(names)} domains with the largest weights")


def _draw_gaps(
    answer: Answer, variable: str, points: list[tuple[str, PairedRanking]], axis_label: str
) -> Chart:
    leader, competitors, styles = answer.ranking.leader, answer.ranking.competitors, _get_styles(answer)
    with create_figure() as (figure, (axes,)):
        lines, rows = {}, []
        for index, name in enumerate(competitors):
            gaps = [ranking.measure_gap(name, leader) for _, ranking in points]
            positions = np.arange(len(gaps)) + 0.1 * (index - (len(competitors) - 1) / 2) / len(competitors)
            means, errors = [gap.mean for gap in gaps], [gap.compute_half_width() for gap in gaps]
            style = {**styles[name], "linestyle": "none"} if variable == "domain" else styles[name]
            lines[name] = axes.errorbar(positions, means, errors, marker="o", capsize=3, **style)
            rows += [
                {"tokenizer": name, variable: label, "behind": gap.mean, "low": gap.low, "high": gap.high}
                for (label, _), gap in zip(points, gaps, strict=True)
            ]
        axes.axhline(0, color="black", linewidth=0.8)
        labels = [shorten_label(label, 18) for label, _ in points]
        is_crowded = len(labels) * max(map(len, labels)) > _MAX_AXIS_CHARACTERS
        axes.set_xticks(range(len(points)), labels, rotation=90 * is_crowded)
        figure.set_figheight(figure.get_figheight() + 0.8 * is_crowded)
        axes.set(xlabel=axis_label, ylabel=f"bits per byte\nbehind {shorten_label(leader, 28)}")
        add_legend(figure, lines)
    caption = (
        f"Bits per byte behind {leader}, by {variable}, with uncorrected 95% intervals. Above 0 is worse."
    )
    return Chart(f"gap_by_{variable}", figure, caption, rows)


def _describe_measurement(answer: Answer) -> str:
    return f"measured with the model {answer.result.label} at {BUDGET_LABELS[answer.verdict.budget]}"


def _get_styles(answer: Answer) -> Mapping[str, dict[str, Any]]:
    return {name: get_line_style(index) for index, name in enumerate(answer.result.trials)}
