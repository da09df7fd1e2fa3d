"""Build the tokenizer of a `TokenizerSpec`, through the store.

A stored tokenizer is a directory under `tokenizers/` with the tokenizer's file and `about.json`. A cache hit
imports no fitting or encoding library.
"""

import json
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache, partial
from pathlib import Path
from typing import Any, cast

from lmaudit.corpus import Corpus, Partition
from lmaudit.errors import UserError
from lmaudit.progress import format_bytes, log
from lmaudit.specs import TokenizerSpec
from lmaudit.specs.tokenizer import load_kind
from lmaudit.store import Store
from lmaudit.tokenization.bpe.stored_counts import store_shard_counts
from lmaudit.tokenization.combining_marks import explain_mark_splitting
from lmaudit.tokenization.kinds import Details, FitInput, Kind
from lmaudit.tokenization.kinds.pretrained import READER_VERSION, build_source_key_fields, read_source
from lmaudit.tokenization.pretrained import format_entry
from lmaudit.tokenization.provenance import write_provenance
from lmaudit.tokenization.sampling import draw_fitting_sample as draw_fitting_sample
from lmaudit.tokenization.sampling import select_fitting_text, uses_shards
from lmaudit.tokenization.sentencepiece_backend import SentencePieceTokenizer
from lmaudit.tokenization.sources import find_files
from lmaudit.tokenization.tokenizer import MAX_FILE_BYTES, JsonTokenizer, Tokenizer

METADATA_FILE = "about.json"
FORMAT_VERSION = 1


@dataclass(frozen=True)
class BuiltTokenizer:
    spec: TokenizerSpec
    tokenizer: Tokenizer
    sample: Partition | None
    """The fitting sample; None for an existing tokenizer and for plain bytes."""
    fit_bytes: int
    """The sample's realized size, or 0."""
    details: Details
    """The values that the fit determined, such as the `weight` of shrinkage."""

    @property
    def shortfall(self) -> str | None:
        """The reason why the vocabulary size differs from `spec.vocab_size`, or None."""
        requested, realized = self.spec.vocab_size, self.tokenizer.vocab_size
        if self.spec.stop == "mdl":
            return f"tokenizer.stop=mdl chose {realized:,} types, instead of tokenizer.vocab_size."
        if not self.spec.is_fitted or realized == requested or self.spec.kind == "custom":
            return None
        cause = f"the sample of {format_bytes(self.fit_bytes)} holds no more"
        if self.details.get("stopped"):
            cause = f"tokenizer.stop={self.spec.stop} ended the list"
        elif self.sample:
            cause = explain_mark_splitting(self.spec, self.sample) or cause
        return f"The vocabulary has {realized:,} types, not {requested:,}: {cause}."


def build_tokenizer(spec: TokenizerSpec, corpus: Corpus, store: Store) -> BuiltTokenizer:
    """Fit or load the tokenizer that `spec` describes, or find it in the store."""
    if spec.kind == "pretrained":
        return BuiltTokenizer(spec, import_tokenizer(spec, store), None, 0, {})
    kind = cast(Kind, load_kind(spec.kind))
    sample, sharded = select_fitting_text(spec, corpus) if spec.is_fitted else (None, None)
    inputs = FitInput(spec, sample or Partition.from_texts([]), corpus, store, sharded)

    def fit_tokenizer() -> tuple[Tokenizer, Details]:
        if sample:
            log.info("Fitting %s on %s", spec.name, format_bytes(sample.text_bytes))
        return kind.fit(inputs)

    def write_files(tokenizer: Tokenizer, directory: Path) -> None:
        if sample:
            write_provenance(tokenizer, sample, directory)
        kind.write_files(inputs, tokenizer, directory)

    key_fields, read_file = (
        kind.build_key_fields(inputs),
        kind.read_stored and partial(kind.read_stored, inputs),
    )
    tokenizer, details = _get_or_build_tokenizer(key_fields, fit_tokenizer, store, write_files, read_file)
    return BuiltTokenizer(spec, tokenizer, sample, inputs.sample.text_bytes, details)


def count_shard(
    spec: TokenizerSpec, corpus: Corpus, store: Store, shard: int, shard_count: int
) -> tuple[Partition, Path]:
    """Store the counts of one shard of the fitting text, and return its documents and their directory.

    `build_tokenizer` adds up the stored shards, and counts any that are missing.
    """
    kind = cast(Kind, load_kind(spec.kind))
    if not uses_shards(spec, corpus) or kind.build_splitter is None:
        raise UserError(
            f"shard={shard} needs tokenizer.fit_bytes=all and a tokenizer that is fitted on counts: BPE with "
            "a pattern, or extend. With weights, tokenizer.stop must not be set."
        )
    corpus.require("tok_fit")
    splitter = kind.build_splitter(spec, store)
    documents = corpus.fitting_text.select_shard(shard, shard_count)
    return documents, store_shard_counts(documents, splitter, store)


def import_tokenizer(spec: TokenizerSpec, store: Store) -> Tokenizer:
    """Build a tokenizer of the kind `pretrained`, which needs no corpus and keeps its source's name."""
    source, key_fields = str(spec.source), build_source_key_fields(spec)
    tokenizer, details = _get_or_build_tokenizer(key_fields, lambda: read_source(spec), store)
    if details.get("reader_version") != READER_VERSION:
        # An earlier release stored this copy, and may have misread the source.
        current, details = read_source(spec)
        if current.sha256 != tokenizer.sha256:
            key_fields["version"] = READER_VERSION
            tokenizer, _ = _get_or_build_tokenizer(key_fields, lambda: (current, details), store)
    tokenizer.scoring_note = details["scoring_note"]
    if tokenizer.scoring_note:
        _log_note_once(store.root, f"{source}: {tokenizer.scoring_note}")
    tokenizer.entry = format_entry(source, spec.pattern)
    tokenizer.source_directory = find_files(source)[0].parent
    return tokenizer


@cache
def _log_note_once(_output_directory: Path, note: str) -> None:
    log.warning("%s", note)


def _get_or_build_tokenizer(
    cache_key_fields: dict[str, Any],
    create_tokenizer: Callable[[], tuple[Tokenizer, Details]],
    store: Store,
    write_files: Callable[[Tokenizer, Path], None] = lambda *_: None,
    read_file: Callable[[Path], Tokenizer] | None = None,
) -> tuple[Tokenizer, Details]:
    created: list[Tokenizer] = []

    def write_entry(directory: Path) -> None:
        tokenizer, details = create_tokenizer()
        created.append(tokenizer)
        if len(tokenizer.content) > MAX_FILE_BYTES:
            raise UserError(
                f"This tokenizer's file would have {format_bytes(len(tokenizer.content))}, and the limit is "
                f"{format_bytes(MAX_FILE_BYTES)}. Use a smaller vocabulary."
            )
        write_files(tokenizer, directory)
        metadata = {
            "format_version": FORMAT_VERSION,
            "file": tokenizer.save(directory).name,
            "format": tokenizer.format,
            "vocab_size": tokenizer.vocab_size,
            "recipe": cache_key_fields,
            "details": details,
        }
        (directory / METADATA_FILE).write_text(json.dumps(metadata, indent=1))

    directory = store.get_or_build("tokenizers", cache_key_fields, write_entry)
    metadata = json.loads((directory / METADATA_FILE).read_bytes())
    if metadata["format_version"] > FORMAT_VERSION:
        raise UserError(f"{directory} is from a newer lmaudit. Upgrade, or delete that directory.")
    path = directory / metadata["file"]
    if read_file:
        return read_file(path), metadata["details"]
    if created:
        return created[0].with_path(path), metadata["details"]
    tokenizer_class = JsonTokenizer if path.name == JsonTokenizer.file_name else SentencePieceTokenizer
    tokenizer = tokenizer_class(
        path.read_bytes(), path, vocab_size=metadata["vocab_size"], format=metadata["format"]
    )
    return tokenizer, metadata["details"]
