"""`lmaudit fit`: fit or import a tokenizer, and print the path of its file; or count one shard."""

from dataclasses import replace
from typing import Any

from lmaudit.cli.job import Job, Result
from lmaudit.corpus import Corpus
from lmaudit.progress import format_bytes
from lmaudit.report.terminal import build_terminal_table
from lmaudit.specs import TokenizerSpec
from lmaudit.specs.fit import FitSpec
from lmaudit.tokenization import build_tokenizer, open_corpus
from lmaudit.tokenization.build import count_shard

_SHOWN_DETAILS = ("base_vocab_size", "transition_size", "weight")


def run(job: Job) -> Result:
    spec, sharding = job.parse_spec(TokenizerSpec).labelled(), job.parse_spec(FitSpec)
    corpus = _open_fitting_corpus(job, spec)
    if sharding.shard is not None and sharding.shard_count:
        return _run_shard(job, spec, corpus, sharding.shard, sharding.shard_count)
    built = build_tokenizer(spec, corpus, job.store)
    tokenizer, document_count = built.tokenizer, len(built.sample or ())
    data: dict[str, Any] = {
        "name": spec.name,
        "path": tokenizer.path,
        "sha256": tokenizer.sha256,
        "vocab_size": tokenizer.vocab_size,
        "requested_vocab_size": spec.vocab_size if spec.is_fitted and spec.has_configured_size else None,
        "fit_bytes": built.fit_bytes,
        "fit_documents": document_count,
        "note": tokenizer.scoring_note if spec.kind == "pretrained" else built.shortfall,
    }
    label = f"{spec.name} of {spec.source}" if spec.source and spec.is_fitted else spec.source or spec.name
    rows = [("tokenizer", label), ("vocabulary", f"{tokenizer.vocab_size:,} types")]
    if spec.is_fitted:
        rows.append(("fitted on", f"{format_bytes(built.fit_bytes)} in {document_count:,} documents"))
    rows += [(name, f"{built.details[name]:,}") for name in _SHOWN_DETAILS if name in built.details]
    notes = [data["note"]] if data["note"] else []
    if spec.fit_bytes == "all" and corpus.spec.is_streamed and corpus.spec.bytes.tok_fit:
        notes.append(
            f"A stream is read up to corpus.bytes.tok_fit={corpus.spec.bytes.tok_fit}. "
            "Raise that, or set it to null for the whole stream."
        )
    return Result(
        data | built.details, [build_terminal_table(None, rows, left=2), *notes, f"Saved as {tokenizer.path}"]
    )


def _open_fitting_corpus(job: Job, spec: TokenizerSpec) -> Corpus:
    corpus_spec = job.corpus_spec
    if spec.fit_bytes != "all" or corpus_spec.is_streamed:
        return open_corpus(corpus_spec, job.store)
    # This fit does not read the capped `tok_fit`, whose selection would be repeated for each `fit_weights`.
    return replace(open_corpus(corpus_spec.with_fit_weights(None), job.store), spec=corpus_spec)


def _run_shard(job: Job, spec: TokenizerSpec, corpus: Corpus, shard: int, shard_count: int) -> Result:
    documents, path = count_shard(spec, corpus, job.store, shard, shard_count)
    data = {
        "shard": shard,
        "shard_count": shard_count,
        "fit_bytes": documents.text_bytes,
        "fit_documents": len(documents),
        "counts_path": path,
    }
    size = f"{format_bytes(documents.text_bytes)} in {len(documents):,} documents"
    return Result(data, [f"Counted {size}. The same command without shard adds up the shards and fits."])
