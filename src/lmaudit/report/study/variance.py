"""The variance of fitting samples and seeds as sentences, a table and a figure."""

from collections.abc import Sequence
from functools import partial

from lmaudit.analysis.variance import SampleVariance
from lmaudit.progress import format_bytes
from lmaudit.report.study import figures
from lmaudit.report.study.section import (
    Section,
    build_table,
    format_subject,
)
from lmaudit.report.tables import Column


def build_variance_section(name: str, stem: str, variances: Sequence[SampleVariance]) -> Section:
    findings, rows = [], []
    for variance in variances:
        between, within = variance.components.sigma_between, variance.components.sigma_within
        sizes, seeds = [sample.fit_bytes for sample in variance.samples], len(variance.samples[0].records)
        ratio = between / within if within else None
        text = f"The fitting sample moves LM-BPB by sigma_between = {between:.4f}, "
        text += f"and the seed by sigma_within = {within:.4f}" + (
            f", a ratio of {ratio:.1f}" if ratio else ""
        )
        text += f" ({len(sizes)} samples x {seeds} seeds). "
        text += f"The samples hold {format_bytes(min(sizes))} to {format_bytes(max(sizes))}."
        if variance.size_r_squared is not None:
            text += f" Size accounts for {variance.size_r_squared:.0%} of the variance of their means."
        findings.append((format_subject(name, variance.grid_label), text))
        rows.append(
            [
                variance.grid_label,
                len(sizes),
                seeds,
                between,
                within,
                ratio,
                variance.components.ms_between,
                variance.components.ms_within,
            ]
        )
    columns = [Column("at"), Column("samples", format="d"), Column("seeds", format="d")]
    columns += [
        Column("sigma_between", format=".4f"),
        Column("sigma_within", format=".4f"),
        Column("ratio", format=".1f", term="sigma_ratio"),
    ]
    columns += [
        Column("ms_between", "MS between", ".2e", "mean_square"),
        Column("ms_within", "MS within", ".2e", "mean_square"),
    ]
    note = (
        "A sigma_between of 0 means that the samples differ no more than their seeds alone would make them."
    )
    table = build_table(stem, "Variance components", columns, rows, note)
    return Section(
        "Sample and seed", findings, [table], {stem: partial(figures.draw_sample_variance, stem, variances)}
    )
