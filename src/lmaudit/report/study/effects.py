"""Paired effects as sentences, tables and figures."""

from collections.abc import Sequence
from functools import partial

from lmaudit.analysis.effects import Comparison
from lmaudit.analysis.variance import build_training_key
from lmaudit.comparison.arms import group_by
from lmaudit.comparison.design import Measured
from lmaudit.comparison.verdict import join_names
from lmaudit.progress import format_bytes
from lmaudit.report.study import figures
from lmaudit.report.study.runs import INTERVAL_COLUMNS
from lmaudit.report.study.section import (
    MAX_ROWS,
    Section,
    build_table,
    format_effect,
    format_subject,
    get_mean_and_interval,
)
from lmaudit.report.tables import Column, Table

NamedEffects = Sequence[tuple[str, Comparison]]
MAX_PAIRS_DESCRIBED = 3


def build_effects_section(named: NamedEffects, *, is_inferred: bool = False) -> Section:
    """Return all paired effects, and how each changes along the grid.

    `is_inferred` says that no study chose the pairs, so that many in one setting make a single finding.
    """
    columns = [Column("analysis"), Column("at"), Column("first"), Column("second")]
    columns += [
        Column("mean", format="+.4f", term="difference"),
        *INTERVAL_COLUMNS,
        Column("sd", "SD", ".4f"),
    ]
    columns += [
        Column("seeds", format="d"),
        Column("complete", format="+.4f"),
        Column("sigma_between", format=".4f"),
    ]
    rows = [
        [
            name,
            comparison.grid_label,
            comparison.first.arm,
            comparison.second.arm,
            *get_mean_and_interval(comparison.effect),
            comparison.effect.sd,
            len(comparison.effect.seeds),
            comparison.complete.mean,
            comparison.sigma_between,
        ]
        for name, comparison in named
    ]
    note = (
        "LM-BPB of the first arm minus that of the second, within each seed: a positive effect favours the "
        "second. SD is that of the differences. The intervals cover seeds and documents, with no correction "
        "for their number."
    )
    groups = group_by(named, lambda pair: pair[1].grid_label) if is_inferred else {}
    crowded = {label: pairs for label, pairs in groups.items() if len(pairs) > MAX_PAIRS_DESCRIBED}
    by_name = group_by((pair for pair in named if pair[1].grid_label not in crowded), lambda pair: pair[0])
    findings = [
        (format_subject("ranking", label), _describe_best([comparison for _, comparison in pairs]))
        for label, pairs in crowded.items()
    ]
    findings += [
        _describe_effects(name, [comparison for _, comparison in comparisons])
        for name, comparisons in by_name.items()
    ]
    table = build_table("effects", "Effects on LM-BPB", columns, rows, note, 2 * MAX_ROWS)
    charts = {
        "paired_differences": partial(figures.draw_paired_differences, named),
        "effects_along_training": partial(figures.draw_effects_along_training, named),
    }
    domains = [_build_domains_table(named)] if any(pair.domains for _, pair in named) else []
    return Section("Paired effects", findings, [table, *domains, _build_differences_table(named)], charts)


def _build_domains_table(named: NamedEffects) -> Table:
    values = [
        Column("weight", format=".1%"),
        Column("mean", format="+.4f", term="difference"),
        *INTERVAL_COLUMNS,
    ]
    rows = [
        [
            name,
            pair.grid_label,
            domain,
            *(effect[column.name] for column in values),
            effect["complete"]["mean"],
        ]
        for name, pair in named
        for domain, effect in pair.domains.items()
    ]
    columns = [Column("analysis"), Column("at"), Column("domain"), *values, Column("complete", format="+.4f")]
    note = "A positive effect favours the second arm. The total is the weighted sum of the domains."
    return build_table("domains", "Effects on LM-BPB, by domain", columns, rows, note)


def _build_differences_table(named: NamedEffects) -> Table:
    columns = [Column("analysis"), Column("at"), Column("seed", format="d")]
    columns += [
        Column("first", format=".4f", term="lm_bpb"),
        Column("second", format=".4f", term="lm_bpb"),
        Column("difference", format="+.4f"),
    ]
    rows = [
        [
            name,
            comparison.grid_label,
            seed,
            comparison.first.get_scores()[seed],
            comparison.second.get_scores()[seed],
            difference,
        ]
        for name, comparison in named
        for seed, difference in comparison.effect.by_seed.items()
    ]
    return build_table("differences", "LM-BPB of both arms, seed by seed", columns, rows, max_rows=MAX_ROWS)


def _describe_best(comparisons: Sequence[Comparison]) -> str:
    """Return which arm has the lowest LM-BPB, and which of the others it is shown to beat."""
    best = min((side for pair in comparisons for side in (pair.first, pair.second)), key=Measured.mean)
    beaten, undecided = [], []
    for pair in comparisons:
        if best.arm in (pair.first.arm, pair.second.arm):
            other = pair.second.arm if pair.first.arm == best.arm else pair.first.arm
            if pair.winner == best.arm:
                beaten.append(f"{other} ({abs(pair.effect.mean):.4f} behind)")
            else:
                undecided.append(other)
    text = f"{best.arm} has the lowest LM-BPB, {best.mean():.4f}."
    text += f" It beats {join_names(beaten)}." if beaten else ""
    return text + (f" It is not shown to beat {join_names(undecided)}." if undecided else "")


def _describe_effects(name: str, comparisons: Sequence[Comparison]) -> tuple[str, str]:
    if len(comparisons) == 1:
        return format_subject(name, comparisons[0].grid_label), _describe_effect(comparisons[0])
    along = "; ".join(
        f"{comparison.effect.mean:+.4f} at {comparison.grid_label}" for comparison in comparisons
    )
    first, last = comparisons[0].effect, comparisons[-1].effect
    trend = ""
    has_same_training = build_training_key(comparisons[0].first.records[0]) == build_training_key(
        comparisons[-1].first.records[0]
    )
    if has_same_training and comparisons[0].winner and comparisons[-1].winner:
        ratio = first.mean / last.mean
        trend = " It reverses." if ratio < 0 else f" The first is {ratio:.1f} times the last."
    return name, f"{along}.{trend} At {comparisons[-1].grid_label}: {_describe_effect(comparisons[-1])}"


def _describe_effect(comparison: Comparison) -> str:
    effect, first, second = comparison.effect, comparison.first.arm, comparison.second.arm
    better, worse = (second, first) if effect.mean > 0 else (first, second)
    text = f"{first} minus {second} is {format_effect(effect)}."
    if comparison.contradicted:
        text = f"No winner: lm_bpb_complete contradicts lm_bpb. {text}"
    elif comparison.winner:
        text = f"{better} beats {worse}. {text}"
    elif effect.sd is not None:
        text = f"These runs do not tell {first} from {second}. {text}"
    if effect.excludes_zero and not comparison.winner and not comparison.contradicted:
        text += f" In lm_bpb_complete it is {format_effect(comparison.complete)}."
    if effect.mean * comparison.complete.mean < 0:
        text += f" With every token charged the sign turns, to {comparison.complete.mean:+.4f}."
    if (sigma := comparison.sigma_between) is not None:
        assert comparison.sample_variance
        size = format_bytes(
            comparison.sample_variance.samples[0].tokenizer.numeric_fit_bytes
            or comparison.sample_variance.samples[0].fit_bytes
        )
        times = f"{abs(effect.mean) / sigma:.1f} times" if sigma else "to be set against"
        text += f" That is {times} the sigma_between of {sigma:.4f}, measured on samples of {size}."
    elif comparison.samples == 1:
        text += " It rests on one fitting sample, and sigma_between has not been measured on this corpus."
    return text
