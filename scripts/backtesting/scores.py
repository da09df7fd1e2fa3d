"""Score out-of-sample forecasts against the published gaps, as a table and a figure."""

import math
from collections import Counter
from collections.abc import Mapping, Sequence
from pathlib import Path
from statistics import fmean, median

from matplotlib.figure import Figure
from scipy.stats import spearmanr

from backtesting.published import RESERVED_SET, TRAINING_TEXTS, Pair
from lmaudit.forecast.gaps import ForecastGap

LARGE_GAP = 0.01
type Results = Sequence[tuple[Pair, ForecastGap]]


def format_table(results_by_method: Mapping[str, Results]) -> str:
    """Return a Markdown table with a column for each method. The first method must have intervals."""
    columns = {method: _compute_scores(results) for method, results in results_by_method.items()}
    lines = [["Out of sample", *columns], ["---", *["---:"] * len(columns)]]
    for row in next(iter(columns.values())):
        lines.append([row, *(scores.get(row, "") for scores in columns.values())])
    return "".join(f"| {' | '.join(cells)} |\n" for cells in lines)


def _compute_scores(results: Results) -> dict[str, str]:
    scores = {
        f"Spearman, TokEval's {label}": f"{_correlate_ranks(results, f'tokeval-{text}'):.2f}"
        for text, label in (("mixture", "mixture"), ("flores", "FLORES"), ("code", "code"))
    }
    subsets = {
        "Training text": [(pair, gap) for pair, gap in results if pair.is_fitted],
        "Markers and MinGram": [(pair, gap) for pair, gap in results if pair.set_name == RESERVED_SET],
        "FLORES and code": [(pair, gap) for pair, gap in results if pair.text not in TRAINING_TEXTS],
    }
    for label, subset in subsets.items():
        signs = [gap.mean * pair.gap > 0 for pair, gap in subset if not pair.is_tie]
        scores[f"{label}: right sign, ties aside"] = _format_rate(signs)
        if math.isinf(subset[0][1].high):
            continue
        scores |= {
            f"{label}: interval covers": _format_rate(
                [gap.low <= pair.gap <= gap.high for pair, gap in subset]
            ),
            f"{label}: median half-width": f"{median(gap.high - gap.mean for _, gap in subset):.4f}",
            f"{label}: named winner is wrong": _format_rate(
                [gap.mean * pair.gap <= 0 for pair, gap in subset if gap.excludes_zero]
            ),
        }
        if named := [gap.excludes_zero for pair, gap in subset if abs(pair.gap) >= LARGE_GAP]:
            scores[f"{label}: winner named, gap of {LARGE_GAP} or more"] = _format_rate(named)
    return scores


def _format_rate(outcomes: Sequence[bool]) -> str:
    return f"{fmean(outcomes):.0%} of {len(outcomes)}" if outcomes else "none named"


def _correlate_ranks(results: Results, set_name: str) -> float:
    """A tokenizer's score is the sum of its gaps to the others."""
    forecasts, truths = Counter(), Counter()
    for pair, gap in results:
        for name, sign in zip(pair.names, (1, -1), strict=True) if pair.set_name == set_name else ():
            forecasts[name] += sign * gap.mean
            truths[name] += sign * pair.gap
    return spearmanr(list(forecasts.values()), [round(truth, 6) for truth in truths.values()]).statistic


def draw_figure(results: Results, path: Path) -> None:
    """Plot the forecast of each tokenizer's gap to the first of its set against the published one."""
    panels = {
        "TokEval's mixture": ["tokeval-mixture"],
        "English": ["convextok-d12", "meta-1e20", "audit-544m"],
        "Markers and MinGram": [RESERVED_SET],
    }
    figure = Figure(figsize=(13, 6), layout="constrained")
    for axes, (title, set_names) in zip(figure.subplots(1, 3), panels.items(), strict=True):
        for set_name in set_names:
            in_set = [(pair, gap) for pair, gap in results if pair.set_name == set_name]
            reference = in_set[0][0].names[0]
            points = sorted(
                (-pair.gap, pair.names[1], -gap) for pair, gap in in_set if pair.names[0] == reference
            )
            truths, _, gaps = zip(*points, strict=True)
            axes.errorbar(
                truths,
                [gap.mean for gap in gaps],
                [gap.high - gap.mean for gap in gaps],
                fmt="o",
                elinewidth=0.6,
                label=f"{set_name}, minus {reference}",
            )
            for index, (truth, name, gap) in enumerate(points):
                offset, alignment = ((3, 6), "bottom") if index % 2 else ((3, -6), "top")
                style = {"textcoords": "offset points", "fontsize": 8, "rotation": 90, "va": alignment}
                axes.annotate(name, (truth, gap.mean), offset, **style)
        axes.axline((0, 0), slope=1, color="grey", linewidth=0.8)
        axes.set(title=title, xlabel="published gap (BPB)", ylabel="forecast gap, with 95% interval (BPB)")
        axes.legend(loc="upper center", bbox_to_anchor=(0.5, -0.12), fontsize=8)
    figure.savefig(path, dpi=90)
