"""The figures of a study."""

from collections.abc import Sequence
from statistics import fmean

lazy from matplotlib.axes import Axes

from lmaudit.analysis.effects import Comparison
from lmaudit.analysis.excess import ExcessRisk
from lmaudit.analysis.sweep import VocabSweep
from lmaudit.analysis.variance import SampleVariance
from lmaudit.comparison.arms import group_by
from lmaudit.comparison.design import Measured
from lmaudit.comparison.intervals import PairedEffect
from lmaudit.progress import format_bytes
from lmaudit.report.figures import (
    COLORS,
    Chart,
    add_legend,
    create_figure,
    get_color,
    get_line_style,
    set_log_scale,
    shorten_label,
)

_BPB_LABEL = "held-out bits per byte (LM-BPB)"
_MAX_PANELS = 12
_MAX_ROWS, _MAX_LINES = 24, 24


def _get_half_width(effect: PairedEffect) -> float:
    return 0.0 if effect.high is None else effect.high - effect.mean


def _format_step_axis(axes: Axes) -> None:
    first, last = axes.dataLim.intervalx
    if last > 30 * first:
        set_log_scale(axes.xaxis)
    axes.set_xlabel("updates")


def _format_pair(comparison: Comparison, max_width: int) -> str:
    """Return the subtraction in words, on as many lines of `max_width` as it needs."""
    first, second = (shorten_label(side.arm, max_width - 6) for side in (comparison.first, comparison.second))
    lines = [first, f"minus {second}"]
    lines = [" ".join(lines)] if len(" ".join(lines)) <= max_width else lines
    return "\n".join([*lines, *filter(None, [shorten_label(comparison.grid_label, max_width)])])


def draw_learning_curves(conditions: Sequence[Measured]) -> Chart:
    """A panel for each setting, since only the runs within one can be compared."""
    all_settings = list(group_by(conditions, lambda condition: condition.records[0].setting).values())
    settings = sorted(all_settings, key=len, reverse=True)[:_MAX_PANELS]
    with create_figure(len(settings), columns=2) as (figure, panels):
        lines, indices, points = {}, dict[str, int](), []
        for axes, group in zip(panels, settings, strict=True):
            shared = {
                axis: label
                for axis, label in group[0].point.items()
                if all(condition.point[axis] == label for condition in group)
            }
            for condition in group:
                by_step = condition.get_curves()
                steps, values = list(by_step), [list(seeds.values()) for seeds in by_step.values()]
                label = ", ".join(
                    [condition.arm, *(value for axis, value in condition.point.items() if axis not in shared)]
                )
                style = get_line_style(indices.setdefault(label, len(indices)))
                marker = "o" if len(steps) < 12 else ""
                (lines[label],) = axes.plot(
                    steps, list(map(fmean, values)), marker=marker, markersize=3, **style
                )
                low, high = list(map(min, values)), list(map(max, values))
                axes.fill_between(steps, low, high, color=style["color"], alpha=0.2, linewidth=0)
                points += [
                    {"condition": condition.label, "step": step, "seed": seed, "lm_bpb": bpb}
                    for step, seeds in by_step.items()
                    for seed, bpb in seeds.items()
                ]
            _format_step_axis(axes)
            axes.set(ylabel=_BPB_LABEL, title=shorten_label(", ".join(shared.values())))
        add_legend(figure, dict(list(lines.items())[:_MAX_LINES]))
    caption = "Learning curves: the mean over seeds, with a band from the lowest seed to the highest."
    if len(all_settings) > len(settings):
        caption += f" These are the {len(settings)} of {len(all_settings)} settings with the most tokenizers."
    if len(lines) > _MAX_LINES:
        caption += f" The legend names the first {_MAX_LINES} of {len(lines)} lines."
    return Chart("learning_curves", figure, caption, points)


def draw_paired_differences(all_effects: Sequence[tuple[str, Comparison]]) -> Chart:
    named = all_effects[:_MAX_ROWS]
    labels = [_format_pair(comparison, 26) for _, comparison in named]
    row_height = 0.2 + 0.14 * (1 + max(label.count("\n") for label in labels))
    with create_figure(size=(6.0, 1.0 + row_height * len(named))) as (figure, (axes,)):
        axes.axvline(0, color="black", linewidth=0.8)
        for row, (_, comparison) in enumerate(named):
            if comparison.sigma_between is not None:
                half_width = 2 * comparison.sigma_between
                axes.fill_betweenx(
                    [row - 0.35, row + 0.35],
                    -half_width,
                    half_width,
                    color=COLORS[4],
                    alpha=0.25,
                    linewidth=0,
                )
            effect = comparison.effect
            axes.plot(effect.differences, [row + 0.2] * len(effect.seeds), "o", color=COLORS[7], markersize=3)
            axes.errorbar(
                effect.mean, row, xerr=_get_half_width(effect) or None, fmt="D", color=COLORS[0], capsize=3
            )
        axes.set_yticks(range(len(named)), labels, fontsize=8)
        axes.locator_params(axis="x", nbins=4)
        axes.set(ylim=(len(named) - 0.4, -0.6), xlabel="difference in bits per byte")
        axes.grid(axis="y", visible=False)
    caption = "Paired differences: the mean and its 95% interval, with a grey dot for each seed."
    caption += " To the right of zero, the arm after 'minus' is better."
    if any(comparison.sigma_between is not None for _, comparison in named):
        caption += " An orange band reaches twice sigma_between to each side."
    if len(all_effects) > len(named):
        caption += f" These are the first {len(named)} of {len(all_effects)}."
    points = [
        {"first": pair.first.arm, "second": pair.second.arm, "at": pair.grid_label}
        | {"mean": pair.effect.mean, "low": pair.effect.low, "high": pair.effect.high}
        | {"seed": seed, "difference": difference}
        for _, pair in named
        for seed, difference in pair.effect.by_seed.items()
    ]
    return Chart("paired_differences", figure, caption, points)


def draw_effects_along_training(named: Sequence[tuple[str, Comparison]]) -> Chart:
    """Budgets of one training share a line, that of the longest."""
    trainings = group_by(named, lambda pair: (pair[0], pair[1].first.records[0].key)).values()
    longest = [max(pairs, key=lambda pair: pair[1].first.mean("last_step")) for pairs in trainings]
    with create_figure(size=(6.0, 3.0)) as (figure, (axes,)):
        lines, points = {}, []
        for index, (_, comparison) in enumerate(longest[:_MAX_PANELS]):
            effects, style = comparison.compute_effects_by_step(), get_line_style(index)
            label = _format_pair(comparison, 52)
            label += f" ({index + 1})" * (label in lines)
            pair = {
                "first": comparison.first.arm,
                "second": comparison.second.arm,
                "at": comparison.grid_label,
            }
            points += [
                pair | {"step": step, "seed": seed, "difference": difference}
                for step, effect in effects.items()
                for seed, difference in effect.by_seed.items()
            ]
            means = [effect.mean for effect in effects.values()]
            (lines[label],) = axes.plot(list(effects), means, marker="o" * (len(means) < 12), **style)
            low, high = ([end(effect.differences) for effect in effects.values()] for end in (min, max))
            axes.fill_between(list(effects), low, high, color=style["color"], alpha=0.2, linewidth=0)
        _format_step_axis(axes)
        axes.axhline(0, color="black", linewidth=0.8)
        axes.set_ylabel("difference in bits per byte")
        add_legend(figure, lines)
    caption = (
        "Each effect along training, between the evaluations themselves and not the best checkpoints. "
        "The band runs from the lowest seed to the highest. Above zero, the arm after 'minus' is better."
    )
    if len(longest) > len(lines):
        caption += f" These are the first {len(lines)} of {len(longest)}."
    return Chart("effects_along_training", figure, caption, points)


def draw_sweep(name: str, sweeps: Sequence[VocabSweep]) -> Chart:
    with create_figure(len(sweeps), columns=2) as (figure, panels):
        for axes, sweep in zip(panels, sweeps, strict=True):
            sizes = [size.vocab_size for size in sweep.sizes]
            min_bpb = sweep.best.mean()
            axes.axhspan(min_bpb, min_bpb + sweep.tolerance, color=COLORS[2], alpha=0.15, linewidth=0)
            for size in sweep.sizes:
                axes.plot(
                    [size.vocab_size] * len(size.records),
                    list(size.get_scores().values()),
                    "o",
                    color=COLORS[7],
                    markersize=2.5,
                )
            axes.plot(sizes, [size.mean() for size in sweep.sizes], "-o", color=COLORS[0])
            if not sweep.contradicted:
                axes.plot(sweep.best.vocab_size, min_bpb, "*", color=COLORS[1], markersize=12)
            set_log_scale(axes.xaxis, base=2)
            if len(sizes) < 8:
                axes.set_xticks(sizes)
            axes.set(
                xlabel="vocabulary size, as realized",
                ylabel=_BPB_LABEL,
                title=shorten_label(sweep.grid_label),
            )
    caption = (
        "LM-BPB against the vocabulary size; lower is better. The star is the best size, if complete LM-BPB "
        "agrees, and the green band is what counts as flat. Grey dots are seeds."
    )
    points = [
        {"at": sweep.grid_label, "arm": size.arm, "vocab_size": size.vocab_size, "seed": seed, "lm_bpb": bpb}
        for sweep in sweeps
        for size in sweep.sizes
        for seed, bpb in size.get_scores().items()
    ]
    return Chart(name, figure, caption, points)


def draw_excess(name: str, risks: Sequence[ExcessRisk]) -> Chart:
    with create_figure(2 * len(risks), columns=2) as (figure, panels):
        lines, indices = {}, dict[str, int]()
        for levels, excess, risk in zip(panels[::2], panels[1::2], risks, strict=True):
            excess.axhline(0, color="black", linewidth=0.8)
            for curve in risk.curves:
                style = get_line_style(indices.setdefault(curve.method, len(indices)))
                sizes = [fit.fit_bytes for fit in curve.fits]
                (lines[curve.method],) = levels.plot(
                    sizes, [fit.mean() for fit in curve.fits], marker="o", **style
                )
                short = [fit for fit in curve.fits if fit.short]
                levels.plot(
                    [fit.fit_bytes for fit in short],
                    [fit.mean() for fit in short],
                    "o",
                    color=style["color"],
                    markerfacecolor="white",
                )
                points = [(size, effect) for size, effect in zip(sizes, curve.excess, strict=True) if effect]
                means, bars = (
                    [effect.mean for _, effect in points],
                    [_get_half_width(effect) for _, effect in points],
                )
                excess.errorbar([size for size, _ in points], means, bars, marker="o", capsize=2, **style)
            for axes in (levels, excess):
                set_log_scale(axes.xaxis, label=format_bytes)
                axes.set_xticks(sizes)
                axes.minorticks_off()
            excess.set_xlim(levels.get_xlim())
            levels.set(xlabel="fitting text", ylabel=_BPB_LABEL, title=shorten_label(risk.grid_label))
            excess.set(xlabel="fitting text", ylabel="excess bits per byte")
        add_legend(figure, lines)
    caption = (
        "LM-BPB against the amount of fitting text, and its excess over each method's own largest fit, with "
        "95% intervals. A hollow point fell short of its vocabulary, and is not compared."
    )
    rows = [
        {"at": risk.grid_label, "method": curve.method, "fit_bytes": fit.fit_bytes, "lm_bpb": fit.mean()}
        | {"excess": gap and gap.mean, "low": gap and gap.low, "high": gap and gap.high}
        for risk in risks
        for curve in risk.curves
        for fit, gap in zip(curve.fits, curve.excess, strict=True)
    ]
    return Chart(name, figure, caption, rows)


def draw_sample_variance(name: str, variances: Sequence[SampleVariance]) -> Chart:
    with create_figure(len(variances), columns=2) as (figure, panels):
        for axes, variance in zip(panels, variances, strict=True):
            for index, sample in enumerate(variance.samples):
                size, color = sample.fit_bytes / 1000, get_color(index)
                axes.plot(
                    [size] * len(sample.records),
                    list(sample.get_scores().values()),
                    "o",
                    color=color,
                    alpha=0.6,
                )
                axes.plot(size, sample.mean(), "_", color=color, markersize=16, markeredgewidth=1.5)
            axes.set(
                xlabel="realized size of the fitting sample, in KB",
                ylabel=_BPB_LABEL,
                title=shorten_label(variance.grid_label),
            )
    caption = (
        "LM-BPB by fitting sample: a colour for each sample, a dot for each seed, and a dash for their mean."
    )
    points = [
        {
            "at": variance.grid_label,
            "sample": index,
            "fit_bytes": sample.fit_bytes,
            "seed": seed,
            "lm_bpb": bpb,
        }
        for variance in variances
        for index, sample in enumerate(variance.samples)
        for seed, bpb in sample.get_scores().items()
    ]
    return Chart(name, figure, caption, points)
