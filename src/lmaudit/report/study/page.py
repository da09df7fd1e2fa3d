"""A study's report: one page that leads with the findings, and each table and figure as a file."""

import json
import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from lmaudit.analysis.disagreement import Disagreement
from lmaudit.analysis.effects import Comparison
from lmaudit.analysis.excess import ExcessRisk
from lmaudit.analysis.findings import Findings
from lmaudit.analysis.sweep import VocabSweep
from lmaudit.analysis.variance import SampleVariance
from lmaudit.comparison.arms import group_by
from lmaudit.report.definitions import DEFINITIONS
from lmaudit.report.page import describe_corpus, render_page
from lmaudit.report.study.ablations import build_ablation_tables, list_ablation_cautions
from lmaudit.report.study.disagreement import build_disagreement_section
from lmaudit.report.study.effects import build_effects_section
from lmaudit.report.study.excess import build_excess_section
from lmaudit.report.study.figures import draw_learning_curves
from lmaudit.report.study.runs import (
    build_conditions_table,
    build_hashes_table,
    build_runs_table,
    build_training_table,
    describe_environments,
    describe_placeholders,
)
from lmaudit.report.study.section import Section
from lmaudit.report.study.sweep import build_sweep_section
from lmaudit.report.study.variance import build_variance_section
from lmaudit.report.tables import Table
from lmaudit.report.writer import Report, write_directory
from lmaudit.specs import CorpusSpec
from lmaudit.specs.redaction import redact_paths
lazy from lmaudit.intrinsic import MdlAnalysis
lazy from lmaudit.intrinsic.mdl import CAVEAT
lazy from lmaudit.report.mdl import (
    WHICH_SIZE,
    build_mdl_table,
    describe_mdl,
    draw_mdl_chart,
    format_mdl_label,
    write_curve,
)

MAX_INFERRED_FINDINGS = 6
"""Where no study chose the analyses, further findings are collapsed on the page."""
_RESERVED_STEMS = {"effects", "domains", "differences", "conditions", "training", "hashes", "runs"}
_RESERVED_STEMS |= {
    "learning_curves",
    "paired_differences",
    "effects_along_training",
    "arm_settings",
    "tuning",
    "rerun",
}
_SECTIONS: dict[type, Callable[[str, str, Any], Section]] = {
    VocabSweep: build_sweep_section,
    ExcessRisk: build_excess_section,
    SampleVariance: build_variance_section,
    Disagreement: build_disagreement_section,
}


def write_study(
    findings: Findings, directory: str | Path, command: str = "", checks: Sequence[Table] = ()
) -> Report:
    """Write `report.html`, with every file that it links to, in `directory`. `checks` come first."""
    conditions, sections = findings.conditions, list(_build_sections(findings))
    sections = [*(Section(table.title, [], [table]) for table in checks), *sections]
    runs, cautions = build_runs_table(conditions), _list_cautions(findings)
    tables = [table for section in sections for table in section.tables]
    leading = [finding for section in sections for finding in section.findings]
    corpora = dict.fromkeys(map(describe_corpus, _list_corpora(findings)))
    files = render_page(
        "report.html",
        "study.html",
        title=f"lmaudit: {findings.name}",
        subtitle=f"Corpus: {'; '.join(corpora) or 'none, since no run has finished'}",
        question=findings.question,
        definition=DEFINITIONS["lm_bpb"] if conditions else "",
        failures=findings.failures,
        findings=leading,
        max_findings=len(leading) if findings.study else MAX_INFERRED_FINDINGS,
        cautions=cautions,
        command=command,
        placeholders=describe_placeholders(command),
        environments=describe_environments(conditions),
        sections=sections,
    )
    files |= runs.render_files(["csv"])
    files["summary.json"] = json.dumps(redact_paths(findings.summary()), indent=1) + "\n"
    curves = {f"tables/{name}": write for section in sections for name, write in section.files.items()}
    drawings = {name: draw for section in sections for name, draw in section.charts.items()}
    page = write_directory(directory, "report.html", {**files, **curves}, drawings)
    levels = (
        [*replace(build_conditions_table(conditions), title="", note="").build_view(), ""]
        if conditions
        else []
    )
    view = [*levels, *(f"{subject}: {text}" for subject, text in leading), *cautions]
    view += [item for table in tables if table.name == "domains" for item in table.build_view()]
    view += [item for table in checks for item in ("", *table.build_view())]
    view += [f"Command: {command}"] if command else []
    logged = [table.redact_paths() for table in (runs, *tables) if table.name != "domains"]
    return Report(page, page.with_name("runs.csv"), logged, [*view, f"Report: {page}"])


def _list_corpora(findings: Findings) -> list[CorpusSpec]:
    if findings.study:
        return [condition.runs[0].corpus for condition in findings.study.conditions]
    return [condition.records[0].spec.corpus for condition in findings.conditions]


def _build_sections(findings: Findings) -> Iterator[Section]:
    analyses = findings.analyses.items()
    paired = [
        (name, finding) for name, items in analyses for finding in items if isinstance(finding, Comparison)
    ]
    used_stems = set(_RESERVED_STEMS)
    for name, items in analyses:
        if isinstance(items[0], Comparison):
            if name == paired[0][0]:
                yield build_effects_section(paired, is_inferred=findings.study is None)
            continue
        stem = re.sub(r"[^a-z0-9]+", "_", name.lower()).strip("_")[:40] or "analysis"
        while used_stems & {stem, f"{stem}_readings"}:
            stem += "_"
        used_stems |= {stem, f"{stem}_readings"}
        points: Any = items
        section = _SECTIONS.get(type(items[0]), _build_mdl_section)(name, stem, points)
        same_kind_count = sum(type(others[0]) is type(items[0]) for _, others in analyses)
        yield replace(section, title=f"{section.title}: {name}") if same_kind_count > 1 else section
    if findings.study and (tables := build_ablation_tables(findings.study)):
        yield Section("Settings of the arms", [], tables)
    if conditions := findings.conditions:
        yield Section(
            "Runs",
            [],
            [build_conditions_table(conditions), build_training_table(conditions)],
            {"learning_curves": partial(draw_learning_curves, conditions)},
        )
        yield Section("Hashes", [], [build_hashes_table(conditions)])


def _build_mdl_section(name: str, stem: str, analyses: Sequence[MdlAnalysis]) -> Section:
    findings = [(f"{name} ({format_mdl_label(item)})", describe_mdl(item)) for item in analyses]
    return Section(
        "Description length",
        [*findings, (name, f"{CAVEAT} {WHICH_SIZE}")],
        [replace(build_mdl_table(analyses), name=stem)],
        {stem: lambda: replace(draw_mdl_chart(analyses), name=stem)},
        {f"{stem}-curve-{n}.csv": partial(write_curve, analysis) for n, analysis in enumerate(analyses, 1)},
    )


def _list_cautions(findings: Findings) -> list[str]:
    """Return what a reader must know before quoting a number."""
    conditions = findings.conditions
    results = [record for condition in conditions for record in condition.records]
    # The results of one training at several budgets are one run, which ends with the longest.
    records = {record.key: record for record in sorted(results, key=lambda run: run.last_step)}.values()
    cautions = list_ablation_cautions(findings.study) if findings.study else []
    if improving := sum(record.still_improving for record in records):
        cautions.append(
            f"{improving} of {len(records)} runs were still improving when they ended. Short runs can "
            "make an effect look several times its converged size. A larger protocol.steps continues the "
            "same runs."
        )
    if stopped := sum(record.stopped_early for record in records):
        cautions.append(f"protocol.patience stopped {stopped} of {len(records)} runs before their budget.")
    effects = (
        item.effect for items in findings.analyses.values() for item in items if isinstance(item, Comparison)
    )
    if single := sum(len(condition.records) == 1 for condition in conditions):
        cautions.append(f"{single} of {len(conditions)} conditions have one seed, so they can win no effect.")
    cautions += dict.fromkeys(effect.limitation for effect in effects if effect.limitation)
    if short := [condition for condition in conditions if condition.short]:
        details = "; ".join(
            f"{condition.label} ({condition.vocab_size:,} of {condition.tokenizer.vocab_size:,})"
            for condition in short
        )
        cautions.append(f"The fitting text was too little for the whole vocabulary in: {details}.")
    duplicates = group_by(
        conditions, lambda condition: (condition.arm, *((run.key, run.setting) for run in condition.records))
    )
    if duplicate := next((group for group in duplicates.values() if len(group) > 1), None):
        cautions.append(
            f"Some conditions are the same runs, such as '{duplicate[0].label}' and '{duplicate[1].label}'."
        )
    if (settings := len({record.setting for record in results})) > 1 and not (
        findings.study and findings.study.differences
    ):
        cautions.append(
            f"The runs have {settings} settings of text, model and protocol. "
            "Tokenizers are paired only within one."
        )
    if len(versions := sorted({record.algorithm_version for record in records})) > 1:
        cautions.append(
            f"Some runs are from before training algorithm {versions[-1]}. "
            "Runs of two algorithms are never compared: train the older ones again to compare them."
        )
    return cautions
