"""`lmaudit export`: a tokenizer, or a run's best checkpoint, as a Hugging Face directory."""

from lmaudit.cli.job import Job, Result
from lmaudit.cli.source import build_source_tokenizer, selects_tokenizer
from lmaudit.errors import UserError
from lmaudit.report.terminal import build_terminal_table
from lmaudit.runs import read_record
from lmaudit.runs.export import export_model
from lmaudit.specs import CorpusSpec, Spec
from lmaudit.specs.check import INFORMATIONAL, CheckSpec
from lmaudit.specs.export import ExportSpec
from lmaudit.tokenization import open_corpus
lazy from lmaudit.exporting import export_built_tokenizer


class Settings(Spec):
    source: str | None
    run: str | None
    to: str | None


def run(job: Job) -> Result:
    settings, spec = job.parse_spec(Settings), job.parse_spec(ExportSpec)
    has_source = bool(settings.source) or selects_tokenizer(job)
    if has_source == bool(settings.run):
        raise UserError(
            "Set one of source and run: source=TOKENIZER for a tokenizer's file, directory or Hub id, or "
            "run=DIR for the directory that `lmaudit train` printed."
        )
    return _export_run(job, settings, spec) if settings.run else _export_tokenizer(job, settings, spec)


def _export_run(job: Job, settings: Settings, spec: ExportSpec) -> Result:
    if unused := list(spec.model_dump(exclude_defaults=True)):
        raise UserError(f"{unused[0]} applies to source=TOKENIZER. A run's model was trained without it.")
    record = read_record(str(settings.run))
    path, notes = export_model(
        record, settings.to or job.store.root / "exports" / f"{record.key}-{record.run_dir.name}"
    )
    data = {"path": str(path), "tiktoken_path": None, "pattern": None, "notes": notes}
    return Result(data, [*notes, f"Exported update {record.best_step:,} to {path}"])


def _export_tokenizer(job: Job, settings: Settings, spec: ExportSpec) -> Result:
    corpus = open_corpus(job.parse_spec(CorpusSpec).with_train_bytes(CheckSpec().sample_bytes), job.store)
    built = build_source_tokenizer(job, settings.source or None, corpus)
    export = export_built_tokenizer(built, corpus, spec, settings.to, job.store)
    findings = (
        f"{name} inconclusive"
        if name == "unseen" and not export.check.is_unseen_conclusive
        else f"{name} {finding.count:,}"
        for name, finding in export.check.findings.items()
        if finding.count and name not in INFORMATIONAL
    )
    rows = [
        ("ids", f"{export.vocab_size:,}, of which {len(export.special_tokens):,} are special"),
        *((role, f"{token} ({export.special_tokens[token]})") for role, token in export.roles.items()),
        ("findings", ", ".join(findings) or "none"),
        *(
            (name, path.name)
            for name, path in [("tiktoken", export.tiktoken_path), ("base pieces", export.base_pieces_path)]
            if path
        ),
    ]
    untrusted = (
        "Text can spell a special token or a chat marker. README.md says how to encode untrusted text."
    )
    caveats = export.check.list_caveats()
    counted = [" ".join([f"The check counted {export.check.token_count:,} tokens.", *caveats])] * bool(
        caveats
    )
    lines = [export.verification, *export.notes, *counted, untrusted, f"Exported to {export.path}"]
    return Result(export.summary(), [build_terminal_table(None, rows, left=2), *lines])
