"""Excess risk as sentences, tables and a figure."""

from collections.abc import Sequence
from functools import partial

from lmaudit.analysis.excess import ExcessRisk, ExcessRiskComparison
from lmaudit.progress import format_bytes
from lmaudit.report.study import figures
from lmaudit.report.study.runs import INTERVAL_COLUMNS
from lmaudit.report.study.section import (
    Section,
    build_table,
    format_effect,
    format_subject,
    get_mean_and_interval,
)
from lmaudit.report.tables import Column, Table


def build_excess_section(name: str, stem: str, risks: Sequence[ExcessRisk]) -> Section:
    findings = []
    for risk in risks:
        for result in risk.readings:
            findings.append(
                (
                    format_subject(f"{name}, {result.first} against {result.second}", risk.grid_label),
                    _describe_method_pair(result, risk.tolerance),
                )
            )
        for curve in risk.curves:
            points = [
                (fit, result) for fit, result in zip(curve.fits[:-1], curve.excess, strict=False) if result
            ]
            text = "Its fits fell short of the vocabulary, so they are not compared."
            if points:
                text = (
                    f"Its excess at {format_bytes(points[0][0].fit_bytes)} is {format_effect(points[0][1])}."
                )
            if points and curve.sigma_between is not None:
                text += f" On samples no larger, sigma_between is {curve.sigma_between:.4f}."
            if curve.done_by:
                text += (
                    f" From {format_bytes(curve.done_by)} on it is within {risk.tolerance:g} of its oracle."
                )
            findings.append((format_subject(f"{name}, {curve.method}", risk.grid_label), text))
    columns = [Column("at"), Column("method"), Column("fit_bytes", "fitted on", format_bytes)]
    columns += [Column("vocab_size", "V", ","), Column("lm_bpb", "LM-BPB", ".4f")]
    columns += [Column("excess", format="+.4f"), *INTERVAL_COLUMNS, Column("note")]
    rows = [
        [
            risk.grid_label,
            curve.method,
            fit.fit_bytes,
            fit.vocab_size,
            fit.mean(),
            *get_mean_and_interval(None if fit is curve.oracle else excess),
            f"short of V = {fit.requested_vocab_size:,}"
            if fit.short
            else "oracle"
            if fit is curve.oracle
            else "",
        ]
        for risk in risks
        for curve in risk.curves
        for fit, excess in zip(curve.fits, curve.excess, strict=True)
    ]
    note = (
        "The oracle is a method's own largest fit. A fit that fell short of its vocabulary is not compared."
    )
    tables = [build_table(stem, "Excess over the oracle", columns, rows, note)]
    if any(risk.readings for risk in risks):
        tables.append(_build_method_pairs_table(f"{stem}_readings", risks))
    return Section("Excess risk", findings, tables, {stem: partial(figures.draw_excess, stem, risks)})


def _build_method_pairs_table(stem: str, risks: Sequence[ExcessRisk]) -> Table:
    columns = [Column("at"), Column("first"), Column("second"), Column("oracle_gap", "oracle gap", "+.4f")]
    columns += [*INTERVAL_COLUMNS, Column("oracles"), Column("excess_gap", "widest excess gap", "+.4f")]
    columns += [Column("excess_gap_bytes", "at size", format_bytes, "fit_bytes"), Column("curves")]
    rows = [
        [
            risk.grid_label,
            pair.first,
            pair.second,
            *get_mean_and_interval(pair.oracle_gap),
            pair.oracles,
            get_mean_and_interval(pair.excess_gap)[0],
            pair.excess_gap_bytes,
            pair.curves,
        ]
        for risk in risks
        for pair in risk.readings
    ]
    note = (
        "First minus second. Oracles that differ mean a better class; curves that differ, a better estimator."
    )
    return build_table(stem, "Class or estimator", columns, rows, note)


def _describe_method_pair(pair: ExcessRiskComparison, tolerance: float) -> str:
    if pair.oracle_gap is None:
        return "Not compared, since an oracle fell short of its vocabulary."
    oracles = {
        "differ": f"{pair.better_class} has the better hypothesis class: the oracles differ by",
        "agree": f"The oracles agree within {tolerance:g}: their gap is",
        "unresolved": "These seeds leave open whether the oracles differ: their gap is",
    }
    text = f"{oracles[pair.oracles]} {format_effect(pair.oracle_gap)}. "
    if pair.excess_gap is None or pair.excess_gap_bytes is None:
        return f"{text}No smaller fit reached its vocabulary in both, so the curves are not compared."
    curves = {
        "differ": f"{pair.better_estimator} is the better estimator",
        "agree": "The excess curves agree, so neither is the better estimator",
        "unresolved": "These seeds neither show a better estimator nor rule one out",
    }
    gap = f"{abs(pair.excess_gap.mean):.4f} apart at {format_bytes(pair.excess_gap_bytes)}"
    return f"{text}{curves[pair.curves]}: the curves are {gap}."
