"""Detect test text that an earlier pass scored, or that an earlier run trained, fitted or selected on."""

import json
import os
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from zipfile import BadZipFile

import numpy as np

from lmaudit.analysis.receipts import Receipt, read_receipts
from lmaudit.corpus import Corpus, Partition, passages
from lmaudit.corpus.manifest import MANIFEST, Manifest
from lmaudit.corpus.passages import MAX_OCCURRENCES, Hashes
from lmaudit.errors import UserError
from lmaudit.runs.record import read_records
from lmaudit.store import Store, write_atomically

MAX_SHARED_FRACTION = 0.1
"""Of the test text's passages. Unrelated texts share stock phrases, so the limit cannot be 0."""
MIN_DOCUMENT_BYTES = 128
"""Shorter documents, such as headings, recur by chance."""
MIN_REUSED_BYTES, MIN_REUSED_FRACTION = 1_000, 0.01
"""Identical documents are reuse if they reach either. Less can be a footer that two corpora share."""
_SAMPLE_NUMBERS = range(8)


@dataclass(frozen=True)
class ScoredText:
    """The hashes of one pass's test text."""

    description: str
    documents: Hashes
    passages: Hashes
    """Without boilerplate."""

    def save(self, path: Path) -> None:
        with write_atomically(path) as temporary_path, temporary_path.open("wb") as file:
            np.savez(file, **vars(self))

    @classmethod
    def load(cls, path: Path) -> ScoredText:
        try:
            with path.open("rb") as file, np.load(file) as arrays:
                return cls(str(arrays["description"]), arrays["documents"], arrays["passages"])
        except BadZipFile, EOFError, KeyError, ValueError:
            raise UserError(
                f"{path} is damaged, so the test text that it records is unknown. Restore the file."
            ) from None


def open_user_state() -> Store:
    """The per-user directory that records scored test text for every `output_dir`."""
    base = Path(os.environ.get("XDG_STATE_HOME", ""))
    state = Store((base if base.is_absolute() else Path.home() / ".local" / "state") / "lmaudit")
    state.root.mkdir(mode=0o700, parents=True, exist_ok=True)
    return state


def _get_state_path(receipt: Receipt, state: Store) -> Path:
    return state.root / "scored-test" / f"{receipt.started:%Y%m%dT%H%M%S%f}-{receipt.key}.npz"


def record_scored_text(receipt: Receipt, store: Store, state: Store) -> None:
    """Store the text's hashes beside `receipt` and in `state`, unless they are there already."""
    local_path, state_path = receipt.get_path(store).with_suffix(".npz"), _get_state_path(receipt, state)
    if local_path.exists():
        scored = ScoredText.load(local_path)
    else:
        documents = passages.truncate_hashes(receipt.document_hashes)
        partitions, missing = passages.find_cached_documents(documents, store.root)
        counted = map(passages.count_passages, partitions)
        identifying = [hashes[counts <= MAX_OCCURRENCES] for hashes, counts in counted]
        scored = ScoredText(
            f"on {receipt.started:%Y-%m-%d} (receipt: {receipt.get_path(store)})",
            documents,
            np.unique(np.concatenate([np.empty(0, np.uint64), *identifying])),
        )
        if len(missing) and state_path.exists():
            return
        if not len(missing):
            scored.save(local_path)
            scored.save(state_path)
    if not state_path.exists():
        scored.save(state_path)


class ReuseDetector:
    """Compares one test partition with text that was used before."""

    def __init__(self, test: Partition) -> None:
        self.test = test
        self.documents = test.get_truncated_hashes()
        self.passages, counts = passages.count_passages(test)
        self.identifying = counts <= MAX_OCCURRENCES

    def find_earlier_passes(self, store: Store, state: Store, current: Receipt | None) -> list[str]:
        """A description of each overlap with a pass other than `current`, in any `output_dir`."""
        for receipt in read_receipts(store):
            record_scored_text(receipt, store, state)
        overlaps = []
        for path in sorted(state.root.glob("scored-test/[!.]*.npz")):
            if current and path == _get_state_path(current, state):
                continue
            scored = ScoredText.load(path)
            shared = np.isin(self.passages, scored.passages)
            fraction = max(
                self._get_passage_fraction(shared),
                passages.measure_joined_fraction(self.test, scored.documents),
            )
            # A small earlier text can be a negligible fraction of a large new one that contains it.
            contained = shared.sum() > max(len(scored.passages) / 2, MIN_DOCUMENT_BYTES / 8)
            overlap = self._describe_documents(scored.documents, MIN_DOCUMENT_BYTES)
            if not overlap and (contained or fraction >= MAX_SHARED_FRACTION):
                overlap = f"{fraction:.1%} of this test text was"
            if overlap:
                overlaps.append(f"{overlap} scored {scored.description}")
        return overlaps

    def check_unused_by_runs(self, corpus: Corpus, store: Store) -> None:
        """Raise if a run or a tokenizer in `store` used this text under another split."""
        # The corpus's own roles are already disjoint from `test`.
        roles = [role for role in corpus.hashes if role != "test"]
        role_paths = [corpus.path.with_name(f"{role}.sha256") for role in roles]
        checked = np.concatenate([_read_hashes(path) for path in role_paths])
        for manifest, role, used in _find_used_roles(store, corpus):
            documents = np.setdiff1d(used, checked)
            same_source = manifest.source.location == corpus.manifest.source.location
            overlap = self._describe_documents(documents, 0 if same_source else MIN_DOCUMENT_BYTES)
            if not overlap and (fraction := self._measure_used(documents, store)) >= MAX_SHARED_FRACTION:
                overlap = f"{fraction:.1%} of this test text was"
            if overlap:
                raise UserError(
                    f"Refused: {overlap} used as {role} by an earlier run or fit in this output_dir "
                    f"(manifest: {manifest.path}). Restore the corpus.shares and corpus.document of that "
                    "manifest, or provide new test text."
                )

    def _measure_used(self, documents: Hashes, store: Store) -> float:
        partitions, missing = passages.find_cached_documents(documents, store.root)
        fraction = self._get_passage_fraction(passages.find_shared_passages(self.passages, partitions))
        return max(fraction, passages.measure_joined_fraction(self.test, missing) if len(missing) else 0)

    def _get_passage_fraction(self, shared: np.ndarray) -> float:
        return float(shared.sum() / max(1, (shared | self.identifying).sum()))

    def _describe_documents(self, documents: Hashes, min_bytes: int) -> str | None:
        sizes = self.test.document_bytes[np.isin(self.documents, documents)]
        limit = min(MIN_REUSED_BYTES, MIN_REUSED_FRACTION * self.test.text_bytes) if min_bytes else 0
        if (
            sizes[sizes >= min_bytes].sum() > limit
            or sizes.sum() >= MAX_SHARED_FRACTION * self.test.text_bytes
        ):
            return f"{len(sizes):,} of these test documents were"
        return None


def _read_hashes(path: Path) -> Hashes:
    with path.open() as file:
        return passages.truncate_hashes(file)


def _read_key_fields(path: Path) -> dict[str, Any]:
    try:
        return dict(json.loads(path.read_bytes())["recipe"])
    except ValueError, KeyError, TypeError:
        raise UserError(f"{path} is damaged, so the text of its fit is unknown. Restore it.") from None


def _find_used_roles(store: Store, corpus: Corpus) -> Iterator[tuple[Manifest, str, Hashes]]:
    """The documents of each stored role, other than those of `corpus`, that a run or a fit has read."""
    records = read_records(store)
    used = {pair for record in records for pair in record.partitions.items()}
    # Under exclude_lossy, a record's role hashes are not those of its manifest.
    filtered = [
        record.spec.capped_corpus.model_dump(mode="json")
        for record in records
        if record.spec.corpus.exclude_lossy
    ]
    key_fields = map(_read_key_fields, store.root.glob("tokenizers/[!.]*/about.json"))
    sample_hashes = {fields["sample"] for fields in key_fields if "sample" in fields}
    visited = {
        (role, summary.sha256) for role, summary in corpus.manifest.partitions.items() if role != "test"
    }
    for path in sorted(store.root.glob(f"manifests/*/[!.]*/{MANIFEST}")):
        try:
            manifest = Manifest.model_validate_json(path.read_bytes()).model_copy(update={"path": path})
        except ValueError:
            raise UserError(f"{path} is damaged, so the text that it lists is unknown. Restore it.") from None
        was_filtered = any(manifest.settings.items() <= settings.items() for settings in filtered)
        for role, summary in manifest.partitions.items():
            if role == "test" or (role, summary.sha256) in visited:
                continue
            hashes_path = path.with_name(f"{role}.sha256")
            if was_filtered or (role, summary.sha256) in used:
                visited.add((role, summary.sha256))
                yield manifest, role, _read_hashes(hashes_path)
            elif role == "tok_fit" and sample_hashes:
                digests = hashes_path.read_text().split()
                samples = [passages.find_fitting_sample(digests, sample_hashes, n) for n in _SAMPLE_NUMBERS]
                yield manifest, role, np.concatenate(samples)
