"""The documents that a tokenizer was fitted on, as hashes in a file beside it.

They are not in `tokenizer.json`, whose SHA-256 is part of run keys. The file is named after that SHA-256, so
it also identifies a copy of the tokenizer.
"""

from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from lmaudit.corpus import Corpus, Partition, passages
from lmaudit.corpus.fingerprints import Hashes
from lmaudit.store import Store, write_atomically
from lmaudit.tokenization.tokenizer import Tokenizer

MAX_PASSAGE_BYTES = 50_000_000
"""The most of a fitting sample that is searched for passages."""
_EXPORTS_DIRECTORY = "cache/provenance"


def write_provenance(tokenizer: Tokenizer, sample: Partition, directory: Path) -> None:
    (directory / _get_file_name(tokenizer)).write_bytes(sample.get_truncated_hashes().astype(">u8").tobytes())


def inherit_provenance(tokenizer: Tokenizer, base: Tokenizer, directory: Path, store: Store) -> None:
    """Add the documents that `base` was fitted on, if known, to those of its extension `tokenizer`."""
    if paths := _find_paths(base, store):
        with (directory / _get_file_name(tokenizer)).open("ab") as file:
            file.write(min(map(Path.read_bytes, paths), key=len))


def find_fitted_documents(tokenizer: Tokenizer, text: Partition, store: Store) -> NDArray[np.bool_]:
    """Return a mask of the documents of `text` in the tokenizer's fitting sample; none with no provenance.

    If several samples gave this tokenizer, the smallest overlap counts: the other documents changed nothing.
    """
    hashes = text.get_truncated_hashes()
    masks = (np.isin(hashes, _read_hashes(path)) for path in _find_paths(tokenizer, store))
    return min(masks, key=lambda mask: text.document_bytes[mask].sum(), default=np.zeros(len(text), bool))


def compute_fitted_fraction(tokenizer: Tokenizer, text: Partition, store: Store) -> float:
    """Return the fraction of the bytes of `text` that `find_fitted_documents` selects."""
    fitted_bytes = text.document_bytes[find_fitted_documents(tokenizer, text, store)].sum()
    return float(fitted_bytes / max(1, text.text_bytes))


def link_provenance(copy: Tokenizer, source: Tokenizer, store: Store) -> None:
    """Let `store` recognize `copy`, an export of `source`. The export ships without the hashes."""
    if paths := _find_paths(source, store):
        with write_atomically(store.root / _EXPORTS_DIRECTORY / _get_file_name(copy)) as temporary_path:
            temporary_path.write_bytes(min(map(Path.read_bytes, paths), key=len))


def compute_passage_fraction(tokenizer: Tokenizer, text: Partition, corpus: Corpus, store: Store) -> float:
    """Return the fraction of the passages of `text` in the fitting sample, however either is cut.

    The sample's text is read from the corpus cache of `store`, or of the store that holds the provenance.
    Its documents that are in the `tok_fit` of `corpus` are known to be no copies, and are skipped.
    """
    if not (paths := _find_paths(tokenizer, store)):
        return 0.0
    path = min(paths, key=lambda path: path.stat().st_size)
    documents = _read_hashes(path)
    if corpus.manifest.partitions["tok_fit"].documents:
        documents = np.setdiff1d(documents, corpus.partition("tok_fit").get_truncated_hashes())
    partitions, missing = passages.find_cached_documents(documents, store.root)
    partitions += passages.find_cached_documents(missing, path.resolve().parent.parent.parent)[0]
    if not partitions:
        return 0.0

    def write_entry(directory: Path) -> None:
        hashes, counts = passages.count_passages(text)
        samples = (partition.take_prefix(MAX_PASSAGE_BYTES) for partition in partitions)
        is_shared = passages.find_shared_passages(hashes, samples)
        fraction = is_shared.sum() / max(1, int((is_shared | (counts <= passages.MAX_OCCURRENCES)).sum()))
        (directory / "fraction").write_text(str(fraction))

    key_fields = {"texts": [partition.sha256 for partition in (text, *partitions)], "version": 1}
    return float((store.get_or_build("cache/passages", key_fields, write_entry) / "fraction").read_text())


def _read_hashes(path: Path) -> Hashes:
    # `np.isin` fails on a big-endian array whose values lie close together, as a single one does.
    return np.fromfile(path, ">u8").astype(np.uint64)


def _find_paths(tokenizer: Tokenizer, store: Store) -> list[Path]:
    name = _get_file_name(tokenizer)
    paths = sorted(store.root.glob(f"tokenizers/[!.]*/{name}"))
    paths += (store.root / _EXPORTS_DIRECTORY).glob(name)
    if tokenizer.source_directory is not None:
        paths += tokenizer.source_directory.glob(name)
    return paths


def _get_file_name(tokenizer: Tokenizer) -> str:
    return f"{tokenizer.sha256[:20]}.provenance"
