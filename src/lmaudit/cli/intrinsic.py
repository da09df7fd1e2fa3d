"""`lmaudit intrinsic`: measure one tokenizer, or several side by side, without a language model."""

from hydra.core.global_hydra import GlobalHydra

from lmaudit.cli.config import quote_override
from lmaudit.cli.job import Job, Result
from lmaudit.corpus.suite import load_suite
from lmaudit.errors import UserError
from lmaudit.intrinsic import IntrinsicSpec, measure_tokenizers
from lmaudit.report.intrinsic import build_corpus_tables, build_suite_tables, write_intrinsic
from lmaudit.specs import TokenizerSpec
from lmaudit.specs.intrinsic import IntrinsicInputs
from lmaudit.tokenization import open_corpus

_SAMPLE_SETTINGS = ("fit_bytes", "sample")


def run(job: Job) -> Result:
    inputs, settings = job.parse_spec(IntrinsicInputs), job.parse_spec(IntrinsicSpec)
    specs = resolve_tokenizers(job, inputs.tokenizers) or [job.parse_spec(TokenizerSpec)]
    specs = [spec.labelled() for spec in specs]
    suite = (
        None if inputs.suite is None else load_suite(inputs.suite, inputs.reading, "reading", store=job.store)
    )
    measured = measure_tokenizers(specs, open_corpus(job.corpus_spec, job.store), job.store, suite, settings)
    files = write_intrinsic(measured, job.store.root / "intrinsic" / measured.key)
    view = [
        item
        for table in build_corpus_tables(measured) + build_suite_tables(measured)
        for item in (*table.build_view(), "")
    ]
    paths = [f"Table: {files['csv']}", f"Report: {files['report']}", f"Passages: {files['passages']}"]
    return Result(measured.summary() | files, [*view, *paths])


def resolve_tokenizers(job: Job, entries: tuple[str, ...]) -> list[TokenizerSpec]:
    """Return a spec for each of `entries`. The job's `tokenizer.*` settings apply to each fitted one.

    One that is not fitted takes only the sample, on which its unigram is counted.
    """
    if entries and any(
        override.startswith(("tokenizer=", "tokenizer.source=")) for override in job.overrides
    ):
        raise UserError("tokenizer and tokenizers cannot be used together. Put them all in tokenizers=[...].")
    if len(set(entries)) < len(entries):
        raise UserError(f"tokenizers lists {max(entries, key=entries.count)} twice. List each once.")
    options = GlobalHydra.instance().config_loader().get_group_options(TokenizerSpec.group)
    sample = {name: job.config["tokenizer"][name] for name in _SAMPLE_SETTINGS}
    specs = []
    for entry in entries:
        if entry.startswith("custom:"):
            sizes = sample | {"vocab_size": job.config["tokenizer"]["vocab_size"]}
            specs.append(TokenizerSpec.from_entry(entry).replace(**sizes))
            continue
        is_user_preset = entry in options and entry not in TokenizerSpec.presets()
        spec = None if is_user_preset else TokenizerSpec.from_entry(entry)
        if spec is None or spec.is_fitted:
            overrides = [f"tokenizer={entry.partition(':')[0]}"]
            if spec and spec.source:
                settings = spec.model_dump(include={"source", "pattern"}, exclude_none=True)
                overrides += [quote_override(f"tokenizer.{name}", value) for name, value in settings.items()]
            spec = job.with_overrides(overrides).parse_spec(TokenizerSpec).replace(name=entry)
        else:
            spec = spec.replace(**sample)
        specs.append(spec)
    return specs
