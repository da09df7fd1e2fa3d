"""The kinds of tokenizer. Each module here is one, named as `tokenizer.kind`, and defines `KIND`.

`TokenizerSpec` imports a kind's module to validate its settings, so import slow libraries lazily.
"""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from lmaudit.corpus import Corpus, Partition
from lmaudit.specs import TokenizerSpec
from lmaudit.specs.tokenizer import KindSpec
from lmaudit.store import Store
from lmaudit.tokenization.bpe.merges import FITTER_VERSION
from lmaudit.tokenization.bpe.stored_counts import ShardedText, Splitter
from lmaudit.tokenization.patterns import resolve_pattern
from lmaudit.tokenization.sources import find_files, hash_source_file
from lmaudit.tokenization.tokenizer import Tokenizer

Details = dict[str, Any]
"""What a fit determined, such as the `weight` of shrinkage, as JSON values."""

# Stored keys hold these fields for every kind, so the set is fixed.
_KEY_FIELDS = {"kind", "vocab_size", "stop", "transition_size", "weight"}


@dataclass(frozen=True)
class FitInput:
    spec: TokenizerSpec
    sample: Partition
    """Empty unless `spec.is_fitted`."""
    corpus: Corpus
    store: Store
    sharded: ShardedText | None = None
    """Set under `fit_bytes=all` if `spec.is_streamed`. The fit must then use `load_counts`."""


def build_key_fields(inputs: FitInput) -> dict[str, Any]:
    """Return the settings and hashes that determine a fit. A kind's own settings count unless at default."""
    spec = inputs.spec
    fields = spec.model_dump(include=_KEY_FIELDS)
    fields |= {
        "pattern": resolve_pattern(spec.pattern),
        "sample": inputs.sample.sha256,
        "version": FITTER_VERSION,
    }
    if inputs.sharded:
        fields |= inputs.sharded.build_key_fields(inputs.sample)
    if settings := spec.parse_kind_settings().model_dump(mode="json", exclude_defaults=True):
        fields["settings"] = settings
    if spec.source is not None:
        fields["source"] = [hash_source_file(path) for path in find_files(spec.source)]
    return fields


@dataclass(frozen=True, kw_only=True)
class Kind(KindSpec):
    fit: Callable[[FitInput], tuple[Tokenizer, Details]]
    build_key_fields: Callable[[FitInput], dict[str, Any]] = build_key_fields
    """Must cover everything that `fit` reads."""
    build_splitter: Callable[[TokenizerSpec, Store], Splitter] | None = None
    """Required with `is_streamed`: how the text of a shard is counted."""
    read_stored: Callable[[FitInput, Path], Tokenizer] | None = None
    """Required if the stored file is neither a `tokenizer.json` nor a SentencePiece model."""
    write_files: Callable[[FitInput, Tokenizer, Path], None] = lambda *_: None
    """Adds files to the directory of the stored tokenizer."""
