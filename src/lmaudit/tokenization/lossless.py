"""`corpus.exclude_lossy`: remove the documents that a listed tokenizer does not round-trip."""

from functools import partial
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from lmaudit.corpus import Corpus, Partition, load_corpus
from lmaudit.errors import UserError
from lmaudit.progress import format_bytes, log
from lmaudit.specs import CorpusSpec, TokenizerSpec
from lmaudit.store import Store
from lmaudit.tokenization.build import import_tokenizer
from lmaudit.tokenization.round_trip import round_trip_batches
from lmaudit.tokenization.tokenizer import Tokenizer


def open_corpus(spec: CorpusSpec, store: Store) -> Corpus:
    """Return the corpus with `spec.exclude_lossy` applied. `Corpus.excluded` has the removed documents."""
    corpus = load_corpus(spec, store)
    for entry in spec.exclude_lossy:
        tokenizer_spec = TokenizerSpec.from_entry(entry)
        if tokenizer_spec.kind == "custom":
            raise UserError(f"corpus.exclude_lossy cannot list {entry}: a Python class must be lossless.")
        # Fitted tokenizers are lossless.
        if tokenizer_spec.kind == "pretrained":
            tokenizer = import_tokenizer(tokenizer_spec, store)
            corpus = corpus.without(partial(find_lossy_documents, tokenizer, store=store))
    if spec.exclude_lossy:
        log.info("%s", _describe_excluded(corpus))
    return corpus


def _describe_excluded(corpus: Corpus) -> str:
    """Return a sentence with the fraction of each role that `exclude_lossy` removed."""
    descriptions = [
        f"{removed.documents:,} of {before.documents:,} documents of {role} "
        f"({format_bytes(removed.text_bytes)}, {removed.text_bytes / before.bytes:.2%})"
        for role, removed in corpus.excluded.items()
        if removed.documents and (before := corpus.manifest.partitions[role])
    ]
    return f"corpus.exclude_lossy removed {'; '.join(descriptions) or 'no document'}."


def find_lossy_documents(tokenizer: Tokenizer, partition: Partition, store: Store) -> NDArray[np.int64]:
    """Return the indices of the documents of `partition` that do not round-trip."""

    def write_entry(directory: Path) -> None:
        lossy_indices = [
            mismatch.document
            for batch in round_trip_batches(tokenizer, partition)
            for mismatch in batch.mismatches
        ]
        np.save(directory / "documents.npy", np.array(lossy_indices, np.int64))

    cache_key_fields = {"tokenizer": tokenizer.sha256, "partition": partition.sha256, "version": 2}
    return np.asarray(
        np.load(store.get_or_build("cache/lossy", cache_key_fields, write_entry) / "documents.npy")
    )
