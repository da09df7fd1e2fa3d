"""What was run: tables of the conditions, of every run, and of the hashes and versions behind them."""

import re
from collections.abc import Sequence
from operator import attrgetter
from statistics import stdev
from typing import Any

from lmaudit.analysis.dataframe import list_settings
from lmaudit.comparison.arms import group_by
from lmaudit.comparison.design import Measured
from lmaudit.progress import format_bytes
from lmaudit.report.study.section import MAX_ROWS
from lmaudit.report.tables import Column, Table
from lmaudit.runs.result_log import CORPUS_FIELDS
from lmaudit.specs import RunSpec
from lmaudit.specs.redaction import redact_paths
from lmaudit.store import compute_cache_key

INTERVAL_COLUMNS = [Column("low", "95% from", "+.4f"), Column("high", "to", "+.4f")]
# The columns of runs.csv after the condition, and the attribute of a record that holds each.
_RUN_FIELDS = {
    "seed": "spec.seed",
    **{name: name for name in ("lm_bpb", "lm_bpb_complete", "best_step", "last_step")},
    **{name: name for name in ("still_improving", "stopped_early", "epochs")},
    "tokenizer": "spec.tokenizer.name",
    **{name: f"spec.tokenizer.{name}" for name in ("kind", "pattern", "source", "stop")},
    "requested_vocab_size": "spec.tokenizer.vocab_size",
    "vocab_size": "vocab_size",
    "requested_fit_bytes": "spec.tokenizer.fit_bytes",
    "fit_bytes": "fit_bytes",
    "sample": "spec.tokenizer.sample",
    **{group: f"spec.{group}.name" for group in ("corpus", "model", "protocol", "optimizer")},
    "steps": "spec.protocol.steps",
    "context": "spec.context",
    "batch_size": "spec.batch_size",
    **{name: name for name in ("precision", "body_parameters", "embedding_parameters", "parameters")},
    **{name: name for name in ("train_bytes", "train_tokens", "val_bytes", "val_tokens", "scored_tokens")},
    **{name: name for name in ("setting", "tokenizer_sha256", "checkpoint_sha256", "hardware", "run_dir")},
    "algorithm_version": "algorithm_version",
    "kept_types": "spec.model.kept_types",
    "patience": "spec.protocol.patience",
}


def build_runs_table(conditions: Sequence[Measured]) -> Table:
    """Return one row for each run, with every setting that varies. `run_dir` is relative to `output_dir`."""
    roles = ("tok_fit", "lm_train", "lm_val")
    settings = {
        id(run): _list_shared_settings(run.spec) for condition in conditions for run in condition.records
    }
    varied = [
        name
        for name in dict.fromkeys(name for values in settings.values() for name in values)
        if f"spec.{name}" not in _RUN_FIELDS.values()
        and len({row.get(name) for row in settings.values()}) > 1
    ]
    names = [
        "condition",
        "arm",
        *_RUN_FIELDS,
        "train_seconds",
        *(f"{role}_sha256" for role in roles),
        *varied,
    ]
    rows = []
    for condition in conditions:
        for record in condition.records:
            fields = {name: attrgetter(path)(record) for name, path in _RUN_FIELDS.items()}
            run_directory = "/".join(record.run_dir.parts[-3:]).lstrip("/")
            fields |= {"requested_vocab_size": condition.requested_vocab_size, "run_dir": run_directory}
            hashes = (record.partitions[role] for role in roles)
            rows.append(
                [
                    condition.label,
                    condition.arm,
                    *fields.values(),
                    record.curve[-1].train_seconds,
                    *hashes,
                    *map(settings[id(record)].get, varied),
                ]
            )
    return Table("runs", "Runs", [Column(name) for name in names], rows)


def _list_shared_settings(spec: RunSpec) -> dict[str, Any]:
    """The table goes to wandb too, so corpus settings that can name fields or domains appear as one hash."""
    private = spec.corpus.model_dump(mode="json", exclude=CORPUS_FIELDS)
    settings = {
        name: value
        for name, value in list_settings(spec).items()
        if not name.startswith("corpus.") or name.split(".")[1] in CORPUS_FIELDS
    }
    return settings | {"corpus.other_settings_hash": compute_cache_key(private)[:8]}


def compute_level_sd(condition: Measured) -> float | None:
    values = condition.get_scores().values()
    return stdev(values) if len(values) > 1 else None


def build_conditions_table(conditions: Sequence[Measured]) -> Table:
    columns = [
        Column("condition"),
        Column("seeds", format="d"),
        Column("lm_bpb", "LM-BPB", ".4f"),
        Column("sd", "SD", ".4f"),
        Column("lm_bpb_complete", "complete", ".4f"),
        Column("vocab_size", "V", ","),
        Column("requested_vocab_size", "V requested", ","),
        Column("fit_bytes", "fitted on", format_bytes),
    ]
    rows = [
        [
            condition.label,
            len(condition.records),
            condition.mean(),
            compute_level_sd(condition),
            condition.mean("lm_bpb_complete"),
            condition.vocab_size,
            condition.requested_vocab_size,
            condition.fit_bytes or None,
        ]
        for condition in conditions
    ]
    note = (
        "Means over seeds, on the held-out lm_val at each run's best checkpoint. V and the fitting text "
        "are as realized. SD is that of the levels."
    )
    return Table("conditions", "Conditions", columns, rows, note)


def build_training_table(conditions: Sequence[Measured]) -> Table:
    means = [
        Column("body_parameters", "body parameters", ",.0f"),
        Column("embedding_parameters", "embedding parameters", ",.0f"),
        Column("last_step", "updates", ",.0f"),
        Column("best_step", "best at", ",.0f"),
        Column("epochs", format=".2f"),
    ]
    rows = [
        [condition.label, *(condition.mean(column.name) for column in means), _describe_ending(condition)]
        for condition in conditions
    ]
    columns = [Column("condition"), *means, Column("end", "at the end")]
    return Table("training", "Models and their training", columns, rows, "Means over seeds.", 2 * MAX_ROWS)


def _describe_ending(condition: Measured) -> str:
    if condition.still_improving:
        return "still improving"
    return "stopped by patience" if any(run.stopped_early for run in condition.records) else "past its best"


def build_hashes_table(conditions: Sequence[Measured]) -> Table:
    columns = [Column("condition"), Column("seed", format="d"), Column("lm_bpb", "LM-BPB", ".4f")]
    columns += [Column(name) for name in ("tokenizer", "checkpoint", "tok_fit", "lm_train", "lm_val")]
    rows = [
        [
            condition.label,
            run.spec.seed,
            run.lm_bpb,
            run.tokenizer_sha256[:12],
            (run.checkpoint_sha256 or "not kept")[:12],
            *(run.partitions[column.name][:12] for column in columns[-3:]),
        ]
        for condition in conditions
        for run in condition.records
    ]
    return Table(
        "hashes", "Each run", columns, rows, "The start of each SHA-256. runs.csv has them whole.", MAX_ROWS
    )


def describe_environments(conditions: Sequence[Measured]) -> list[str]:
    """Return a line for each distinct combination of text, training, hardware and versions."""
    models = {run.spec.model for condition in conditions for run in condition.records}
    labels = {model: model.label for model in models}
    lines = (
        f"corpus {run.spec.corpus.name} ({format_bytes(run.train_bytes)} of lm_train; {run.val_documents:,} "
        f"documents, {format_bytes(run.val_bytes)} of lm_val), model {labels[run.spec.model]}, "
        f"{run.spec.protocol.steps:,} updates of {run.spec.batch_size} x {run.spec.context} tokens, "
        f"{run.spec.optimizer.name}, {run.precision}, algorithm {run.algorithm_version}, on {run.hardware}, "
        "with " + ", ".join(f"{name} {number}" for name, number in run.versions.items())
        for condition in conditions
        for run in condition.records
    )
    return [
        f"{len(matches)} run{'s' * (len(matches) > 1)}: {line}."
        for line, matches in group_by(lines, str).items()
    ]


def describe_placeholders(command: str) -> str:
    """Return what a reader must fill in before running `command` as a page shows it, or an empty string."""
    placeholders = ", ".join(dict.fromkeys(re.findall(r"dir-[0-9a-f]{6}(?=/)", redact_paths(command))))
    return placeholders and (
        f"This page holds no absolute path. Before you run a command from it, replace {placeholders} with "
        "the directory that each stands for. The terminal shows the command in full."
    )
