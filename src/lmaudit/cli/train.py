"""`lmaudit train`: one run, from text to LM-BPB."""

from collections.abc import Mapping, Sequence
from dataclasses import asdict
from typing import Any

from rich.table import Table

from lmaudit import runs
from lmaudit.cli.job import Job, Result
from lmaudit.lm.cost_model import RunCostModel
from lmaudit.progress import format_bytes, format_duration
from lmaudit.report.terminal import build_terminal_table
from lmaudit.runs import RunRecord
from lmaudit.runs.record import DomainScore
from lmaudit.specs import LoggerSpec, RunSpec, Spec
from lmaudit.store import Store
from lmaudit.tokenization import build_tokenizer, load_tokenizer, open_corpus

# A dry run assumes one 80 GB GPU in bf16, on every machine.
DRY_RUN_MEMORY_BYTES, DRY_RUN_ELEMENT_BYTES = 80 * 10**9, 2
# English at 16,384 types; a dry run reads no text.
DRY_RUN_BYTES_PER_TOKEN = 4
MAX_DOMAIN_ROWS = 12


class Settings(Spec):
    dry_run: bool


def run(job: Job) -> Result:
    spec, logger = job.run_spec, job.parse_spec(LoggerSpec)
    if job.parse_spec(Settings).dry_run:
        return _estimate_cost(spec, job.store)
    record = runs.run(spec, job.store, logger)
    derived: dict[str, Any] = {
        "parameters": record.parameters,
        "epochs": record.epochs,
        "run_dir": str(record.run_dir),
    }
    domains = record.compute_domain_scores()
    derived["domains"] = {name: asdict(score) for name, score in domains.items()}
    return Result(record.model_dump(mode="json") | derived, _format_record(record, domains))


def summarize(results: Sequence[Result], labels: Sequence[str]) -> list[Table | str]:
    """Return a table with one row for each job of a sweep."""
    if "lm_bpb" not in results[0].data:
        return [item for result, label in zip(results, labels, strict=True) for item in (label, *result.view)]
    rows = [
        (
            label,
            f"{data['vocab_size']:,}",
            f"{data['lm_bpb']:.4f}",
            f"{data['lm_bpb_complete']:.4f}",
            f"{data['best_step']:,}",
            "yes" if data["still_improving"] else "no",
        )
        for data, label in zip((result.data for result in results), labels, strict=True)
    ]
    header = ["run", "types", "lm_bpb", "lm_bpb_complete", "best update", "still improving"]
    return [build_terminal_table(header, rows), "`lmaudit report` pairs these runs by seed and draws them."]


def _format_record(record: RunRecord, domains: Mapping[str, DomainScore]) -> list[Table | str]:
    spec = record.spec
    name = spec.tokenizer.labelled().name if spec.tokenizer.kind == "custom" else spec.tokenizer.name
    tokenizer = f"{name}, {record.vocab_size:,} types"
    if record.fit_bytes:
        shortfall = f" (of {spec.tokenizer.vocab_size:,} requested)" * (
            spec.tokenizer.kind != "custom" and record.vocab_size != spec.tokenizer.vocab_size
        )
        tokenizer += f"{shortfall}, fitted on {format_bytes(record.fit_bytes)}"
    tokenizer += "".join(f", {setting}={value:g}" for setting, value in spec.tokenizer.sampling.items())
    status = "still improving" if record.still_improving else "past its best"
    if record.stopped_early:
        status += f"; stopped by protocol.patience={spec.protocol.patience}"
    rows = [
        ("lm_bpb", f"{record.lm_bpb:.4f}"),
        ("lm_bpb_complete", f"{record.lm_bpb_complete:.4f}"),
        ("best update", f"{record.best_step:,} of {record.last_step:,}, {status}"),
        ("tokenizer", tokenizer),
        (
            "model",
            f"{spec.model.label}, {_format_parameters(record.body_parameters, record.embedding_parameters)}",
        ),
        (
            "trained on",
            f"{format_bytes(record.train_bytes)} of {spec.corpus.name}, {record.epochs:.3g} epochs, "
            f"{format_duration(record.curve[-1].train_seconds)}, {record.precision}, seed {spec.seed}",
        ),
        (
            "scored on",
            f"{format_bytes(record.val_bytes)}, "
            f"{record.val_documents:,} document{'s' * (record.val_documents > 1)}, "
            f"{record.val_tokens:,} tokens",
        ),
    ]
    return [build_terminal_table(None, rows, left=2), *_format_domains(domains), f"Saved in {record.run_dir}"]


def _format_domains(domains: Mapping[str, DomainScore]) -> list[Table | str]:
    """Return a table of the `MAX_DOMAIN_ROWS` domains with the largest weights; nothing if there is none."""
    if not domains:
        return []
    rows = [
        (
            name,
            f"{score.weight:.3g}",
            f"{score.lm_bpb:.4f}",
            f"{score.lm_bpb_complete:.4f}",
            format_bytes(score.val_bytes),
        )
        for name, score in sorted(domains.items(), key=lambda item: -item[1].weight)[:MAX_DOMAIN_ROWS]
    ]
    table = build_terminal_table(["domain", "weight", "lm_bpb", "lm_bpb_complete", "scored on"], rows)
    if len(rows) < len(domains):
        return [table, f"These are {len(rows)} of {len(domains):,} domains; json=true lists all."]
    return [table]


def _estimate_cost(spec: RunSpec, store: Store) -> Result:
    vocab_size = spec.tokenizer.vocab_size
    if spec.tokenizer.kind == "pretrained":
        vocab_size = load_tokenizer(str(spec.tokenizer.source), spec.tokenizer.pattern).vocab_size
    elif spec.tokenizer.kind == "custom":
        # Only the class knows its size, and possibly only after its fit.
        vocab_size = build_tokenizer(
            spec.tokenizer, open_corpus(spec.capped_corpus, store), store
        ).tokenizer.vocab_size
    spec = spec.replace(model=spec.model.fit_total_parameters(vocab_size))
    cost_model = RunCostModel(spec, vocab_size)
    micro_batch_size = cost_model.choose_micro_batch_size(DRY_RUN_MEMORY_BYTES, DRY_RUN_ELEMENT_BYTES)
    text_bytes = spec.capped_corpus.bytes.lm_train or spec.protocol.train_bytes
    id_bytes = 2 if cost_model.vocab_size <= 2**16 else 4
    data: dict[str, Any] = {
        "parameters": cost_model.parameters,
        "body_parameters": spec.model.body_parameters,
        "embedding_parameters": cost_model.embedding_parameters,
        "vocab_size": cost_model.vocab_size,
        "tokens": spec.protocol.steps * cost_model.tokens_per_step,
        "flops": spec.protocol.steps * cost_model.flops_per_step,
        "micro_batch_size": micro_batch_size,
        "memory_bytes": cost_model.state_bytes
        + micro_batch_size * cost_model.count_window_bytes(DRY_RUN_ELEMENT_BYTES),
        "disk_bytes": cost_model.disk_bytes + text_bytes + text_bytes * id_bytes // DRY_RUN_BYTES_PER_TOKEN,
    }
    breakdown = _format_parameters(spec.model.body_parameters, cost_model.embedding_parameters)
    rows = [
        (
            "parameters",
            f"{cost_model.parameters:,}: {breakdown}",
        ),
        ("types", f"{cost_model.vocab_size:,}"),
        ("tokens", f"{data['tokens']:,} in {spec.protocol.steps:,} updates"),
        ("FLOPs", f"{data['flops']:.3g}"),
        (
            "memory",
            f"about {format_bytes(data['memory_bytes'])} per device, at {micro_batch_size} windows in bf16",
        ),
        ("disk", f"about {format_bytes(data['disk_bytes'])} with the text, its tokens and the checkpoints"),
    ]
    return Result(data, [build_terminal_table(None, rows, left=2)])


def _format_parameters(body: int, embedding: int) -> str:
    return f"{body:,} body + {embedding:,} embedding parameters"
