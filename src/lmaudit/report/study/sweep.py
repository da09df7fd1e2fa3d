"""A vocabulary sweep as sentences, a table and a figure."""

from collections.abc import Sequence
from functools import partial

from lmaudit.analysis.sweep import VocabSweep
from lmaudit.report.study import figures
from lmaudit.report.study.runs import INTERVAL_COLUMNS, compute_level_sd
from lmaudit.report.study.section import (
    Section,
    build_table,
    format_subject,
    get_mean_and_interval,
)
from lmaudit.report.tables import Column


def build_sweep_section(name: str, stem: str, sweeps: Sequence[VocabSweep]) -> Section:
    findings = []
    for sweep in sweeps:
        low, high = sweep.flat_sizes
        text = f"V = {sweep.best.vocab_size:,} is best, at {sweep.best.mean():.4f} BPB. "
        if low < high:
            text += f"The curve is flat, within {sweep.tolerance:g}, from {low:,} to {high:,}."
        else:
            text += f"No neighbouring size is within {sweep.tolerance:g} of it."
        if sweep.contradicted:
            text = (
                f"No size is named best: lm_bpb is lowest at V = {sweep.best.vocab_size:,}, but "
                f"lm_bpb_complete, which scores every token, at V = {sweep.best_complete.vocab_size:,}."
            )
        for side, size in sweep.open_edges.items():
            is_best = size is sweep.best and not sweep.contradicted
            subject = "The best is" if is_best else f"V = {size.vocab_size:,} may be as good, and is"
            text += f" {subject} at the edge of the sweep, so a {side} size may be better."
        if sweep.sizes[0].vocab_size == sweep.sizes[-1].vocab_size:
            text = f"Every run has V = {low:,}, so there is no size to choose."
        findings.append((format_subject(name, sweep.grid_label), text))
    columns = [
        Column("at"),
        Column("requested_vocab_size", "V requested", ","),
        Column("vocab_size", "V", ","),
    ]
    columns += [Column("seeds", format="d"), Column("lm_bpb", "LM-BPB", ".4f"), Column("sd", "SD", ".4f")]
    columns += [Column("above_best", "above best", "+.4f"), *INTERVAL_COLUMNS]
    columns += [Column("lm_bpb_complete", "complete", ".4f"), Column("region")]
    rows = [
        [
            sweep.grid_label,
            size.requested_vocab_size,
            size.vocab_size,
            len(size.records),
            size.mean(),
            compute_level_sd(size),
            *get_mean_and_interval(None if size is sweep.best else gap),
            size.mean("lm_bpb_complete"),
            ""
            if sweep.contradicted
            else "best"
            if size is sweep.best
            else "flat"
            if index in sweep.flat
            else "",
        ]
        for sweep in sweeps
        for index, (size, gap) in enumerate(zip(sweep.sizes, sweep.above_best, strict=True))
    ]
    note = "Gaps are paired by seed. The result holds for this amount of training text and this model."
    table = build_table(stem, "LM-BPB by vocabulary size", columns, rows, note)
    return Section("Vocabulary sweep", findings, [table], {stem: partial(figures.draw_sweep, stem, sweeps)})
