"""Tables of the settings that differ between a study's arms, of their tuning, and of a rerun."""

from collections.abc import Sequence
from dataclasses import astuple
from typing import Any

from lmaudit.analysis.handover import Agreement
from lmaudit.analysis.tuning import format_candidate
from lmaudit.comparison.arms import group_by
from lmaudit.comparison.design import Study
from lmaudit.comparison.differences import find_differences, list_training_settings
from lmaudit.report.tables import Column, Table


def list_arm_differences(study: Study) -> list[str]:
    """Return the settings that differ between the arms at any point of the grid."""
    groups = group_by(study.conditions, lambda condition: condition.format_point()).values()
    names = (name for group in groups for name in find_differences(item.runs[0] for item in group))
    return list(dict.fromkeys(names)) if study.differences else []


def build_ablation_tables(study: Study) -> list[Table]:
    tables = []
    if names := list_arm_differences(study):
        rows = [
            [condition.label, *map(list_training_settings(condition.runs[0]).get, names)]
            for condition in study.conditions
        ]
        columns = [Column("condition"), *map(Column, names)]
        tables.append(Table("arm_settings", "Settings that differ between the arms", columns, rows))
    if study.selections:
        rows = [
            [selection.condition, format_candidate(candidate), score or "diverged", index == selection.best]
            for selection in study.selections
            for index, (candidate, score) in enumerate(zip(study.candidates, selection.scores, strict=True))
        ]
        columns = [Column("condition"), Column("candidate"), Column("tok_val_bpb", "BPB on tok_val", ".4f")]
        note = "Selected by lm_bpb_complete on tok_val, under a seed that no reported run has."
        tables.append(Table("tuning", "Tuning", [*columns, Column("selected")], rows, note))
    return tables


def list_ablation_cautions(study: Study) -> list[str]:
    cautions = []
    if names := list_arm_differences(study):
        cautions.append(
            f"As the study declares, the arms differ in {', '.join(names)}. Effects include that."
        )
    for selection in study.selections:
        selected = study.candidates[selection.best]
        values: dict[str, set[Any]] = {
            name: {candidate.get(name, value) for candidate in study.candidates}
            for name, value in selected.items()
        }
        at_edge = any(
            isinstance(value, float | int)
            and len(values[name]) > 1
            and value in (min(values[name]), max(values[name]))
            for name, value in selected.items()
        )
        note = ", at the edge of study.tune, so a better value may lie beyond" * at_edge
        cautions.append(f"Tuning gave {selection.condition} {format_candidate(selected)}{note}.")
    return cautions


def build_agreement_table(agreements: Sequence[Agreement], tolerance: float) -> Table:
    columns = [Column("condition"), Column("seed", format="d"), Column("saved_lm_bpb", "saved", ".6f")]
    columns += [Column("lm_bpb", "here", ".6f"), Column("status"), Column("changes", "what changed")]
    count = sum(item.status in ("identical", "agrees") for item in agreements)
    note = f"{count} of {len(agreements)} scores agree to within {tolerance:g} bits per byte."
    return Table("rerun", "Rerun", columns, [astuple(item) for item in agreements], note)
