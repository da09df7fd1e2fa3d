"""A corpus: five partitions, of which `test` is sealed, and their manifest."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import NamedTuple

import numpy as np

from lmaudit.corpus import document_store
from lmaudit.corpus.domains import Weights, normalize_weights
from lmaudit.corpus.fitting_text import DocumentFilter, FittingText
from lmaudit.corpus.manifest import Manifest, RoleSummary, Size, store_manifest
from lmaudit.corpus.partition import Partition
from lmaudit.corpus.readers.tables import list_names
from lmaudit.corpus.selection import (
    HELD_OUT_ROLES,
    TRAINING_ROLES,
    Quota,
    Selection,
    TrainingSelector,
    compute_quotas,
    select_held_out,
)
from lmaudit.corpus.sources import DocumentSet, open_sources
from lmaudit.errors import UserError
from lmaudit.progress import format_bytes, log
from lmaudit.specs import ROLES, CorpusSpec, Role
from lmaudit.store import Store

STREAM_MARGIN = 1.1
"""A stream is read this far past a training role's cap, to replace near-duplicates."""
MIN_MIXTURE_FRACTION = 0.25
"""Weights may shrink `lm_train` to this fraction of its unweighted size, and no further."""


class ExcludedSize(NamedTuple):
    documents: int
    text_bytes: int


@dataclass(frozen=True, eq=False)
class Corpus:
    spec: CorpusSpec
    manifest: Manifest = field(repr=False)
    _partitions: Mapping[str, Partition] = field(repr=False)
    fitting_text: FittingText = field(repr=False)
    """What `tokenizer.fit_bytes=all` reads. A stream has no more than its `tok_fit`."""
    _filters: tuple[DocumentFilter, ...] = field(default=(), repr=False)

    @property
    def path(self) -> Path:
        """The path of the stored manifest."""
        return self.manifest.path

    @property
    def hashes(self) -> dict[str, str]:
        """The SHA-256 of each role. That of `test` ignores `without`, which applies when it is opened."""
        return {role: partition.sha256 for role, partition in self._partitions.items()}

    @property
    def weights(self) -> Weights | None:
        """`corpus.weights`, scaled to a sum of 1. None if it is not set."""
        return normalize_weights(self.spec.weights)

    @property
    def fit_weights(self) -> Weights | None:
        """The weights of `tok_fit`: `corpus.fit_weights`, or else `weights`."""
        return normalize_weights(self.spec.fit_weights) or self.weights

    @property
    def excluded(self) -> dict[str, ExcludedSize]:
        """The size that `without` removed from each role but `test`. The manifest has the original sizes."""
        summaries = self.manifest.partitions
        return {
            role: ExcludedSize(summaries[role].documents - len(kept), summaries[role].bytes - kept.text_bytes)
            for role, kept in self._partitions.items()
            if role != "test"
        }

    def partition(self, role: str) -> Partition:
        if role == "test":
            raise UserError("The test text is sealed: only `lmaudit final-test` reads it. Use lm_val.")
        if role not in ROLES:
            raise UserError(f"There is no role '{role}'. Choose from: {', '.join(ROLES[:-1])}.")
        self.require(role)
        return self._partitions[role]

    def require(self, *roles: str) -> None:
        """Raise `UserError` if one of `roles` is empty. No text is exposed, so `test` is allowed."""
        if empty := [role for role in roles if not len(self._partitions[role])]:
            raise UserError(
                f"The corpus has no documents for {', '.join(empty)}. {self._explain_empty_role(empty[0])}"
            )

    def without(self, find_rows: DocumentFilter) -> Corpus:
        """Return this corpus less the rows that `find_rows` returns. `test` is filtered when it is opened."""
        kept = {
            role: partition if role == "test" else remove_documents(partition, find_rows)
            for role, partition in self._partitions.items()
        }
        filters = (*self._filters, find_rows)
        fitting_text = replace(self.fitting_text, filters=filters)
        return replace(self, _partitions=kept, fitting_text=fitting_text, _filters=filters)

    def _explain_empty_role(self, role: str) -> str:
        spec, manifest = self.spec, self.manifest
        if manifest.partitions[role].documents:
            return "corpus.exclude_lossy removed them all. Leave out the tokenizer that loses this text."
        if removed := manifest.near_duplicates.get(role):
            return f"All {removed.documents:,} are near-duplicates of held-out documents. Add other text."
        if spec.kind == "presplit":
            return f"Put text in {role}.jsonl, {role}.txt or {role}/ in {manifest.source.location}."
        if not getattr(spec.shares, role):
            return f"Raise corpus.shares.{role} above 0."
        distinct = manifest.documents_read - manifest.empty - manifest.duplicates
        summary = (
            f"{manifest.source.location} gives {distinct:,} distinct document(s) "
            f"({manifest.empty:,} empty, {manifest.duplicates:,} repeated)"
        )
        if spec.group_field:
            return (
                f"{summary}, in too few groups. Choose a finer corpus.group_field, or change corpus.shares."
            )
        if spec.text_field in ("content", "value"):
            summary += " (a file of chat turns is one conversation, unless corpus.group_field names its id)"
        if spec.document in ("line", "paragraph"):
            line_advice = " If no blank lines separate the text, set corpus.document=line." * (
                spec.document != "line"
            )
            return (
                f"{summary}, kept in blocks of about 10 KB. Add text, or change corpus.shares.{line_advice}"
            )
        return (
            f"{summary}, too few for five roles. To split long texts, set corpus.document=paragraph or "
            "corpus.document=line, or name their marker in corpus.separator. Otherwise add text, or "
            "change corpus.shares."
        )


def remove_documents(partition: Partition, find_rows: DocumentFilter) -> Partition:
    if not len(partition):
        return partition
    return partition.select(np.delete(np.arange(len(partition)), np.asarray(find_rows(partition), np.intp)))


def load_corpus(spec: CorpusSpec, store: Store) -> Corpus:
    """Read the source unless its content is cached, split it into roles, and store the manifest.

    `corpus.exclude_lossy` needs tokenizers, so `lmaudit.tokenization.open_corpus` applies it.
    """
    margins = dict.fromkeys(HELD_OUT_ROLES, 1.0) | dict.fromkeys(TRAINING_ROLES, STREAM_MARGIN)
    while True:
        quotas = {role: _scale_quotas(compute_quotas(spec, role), margins[role]) for role in ROLES}
        documents = open_sources(spec, quotas, store)
        candidates = _split_roles(documents, spec)
        held_out = {role: select_held_out(candidates[role], spec, role) for role in HELD_OUT_ROLES}
        selector = TrainingSelector(list(held_out.values()), spec, store)
        training = {role: selector.select_documents(candidates[role], role) for role in TRAINING_ROLES}
        underfilled = [role for role in training if _needs_more_text(training[role], role, spec, documents)]
        if not underfilled:
            break
        margins |= {role: 2 * margins[role] for role in underfilled}
    for role, selection in training.items():
        _check_mixture_size(selection, candidates[role], spec)
    partitions: dict[str, Partition] = {
        role: training[role].partition if role in training else held_out[role] for role in ROLES
    }
    if spec.score_tok_val:
        partitions["lm_val"], candidates["lm_val"] = partitions["tok_val"], candidates["tok_val"]
    near_duplicates: dict[str, Size] = {
        role: Size(documents=len(removed), bytes=removed.text_bytes)
        for role, selection in training.items()
        if len(removed := selection.near_duplicates)
    }
    counts = documents.counts
    manifest = Manifest(
        source=documents.source,
        settings=spec.model_dump(mode="json", exclude={"name", "kind", "path", "exclude_lossy"}),
        documents_read=counts.documents,
        empty=counts.empty,
        bad_rows=counts.bad_rows,
        duplicates=counts.duplicates,
        partitions={
            role: RoleSummary(
                documents=len(partitions[role]),
                bytes=partitions[role].text_bytes,
                sha256=partitions[role].sha256,
                available_bytes=None if spec.is_streamed else candidates[role].text_bytes,
                domains=measure_domains(partitions[role]) if spec.has_domains else {},
            )
            for role in ROLES
        },
        near_duplicates=near_duplicates,
    )
    if spec.is_streamed:
        fitting_text = FittingText(partitions["tok_fit"].with_weights(None), [], store)
    else:
        searched = [] if spec.keep_near_duplicates else list(held_out.values())
        fitting_text = FittingText(candidates["tok_fit"], searched, store)
    return Corpus(spec, store_manifest(manifest, partitions, store), partitions, fitting_text)


def measure_domains(partition: Partition) -> dict[str, Size]:
    counts = np.bincount(partition.domain_indices, minlength=len(partition.domain_names))
    document_counts = dict(zip(partition.domain_names, counts.tolist(), strict=True))
    return {
        name: Size(documents=document_counts[name], bytes=size)
        for name, size in partition.domain_bytes.items()
    }


def _scale_quotas(quotas: Mapping[str | None, Quota], factor: float) -> dict[str | None, Quota]:
    return {name: quota._replace(text_bytes=quota.text_bytes * factor) for name, quota in quotas.items()}


def _split_roles(documents: DocumentSet, spec: CorpusSpec) -> dict[Role, Partition]:
    """Return every document of each role, before caps and weights."""
    text, index, counts, _ = documents
    for setting in ("weights", "fit_weights"):
        if unknown := [name for name in getattr(spec, setting) or () if name not in counts.domains]:
            raise UserError(
                f"corpus.{setting} names the domain '{unknown[0]}', which has no documents. "
                f"The domains are: {list_names(sorted(counts.domains))}."
            )
    rows = {
        role: np.asarray(index[document_store.find_role_rows(index, spec.shares, role)]) for role in ROLES
    }
    partitions = {
        role: Partition(role, text, rows[role], counts.sources, list(counts.domains)) for role in ROLES
    }
    if spec.sources and (
        spec.weights is None or any(spec.get_source_spec(name).domain_by for name in spec.sources)
    ):
        # In source order, a cap that several sources share would keep the first one only.
        return {role: partition.shuffle(-1) for role, partition in partitions.items()}
    return partitions


def _needs_more_text(selection: Selection, role: Role, spec: CorpusSpec, documents: DocumentSet) -> bool:
    """True if `role` is below its cap although the stream has more documents for it."""
    return selection.partition.text_bytes < (getattr(spec.bytes, role) or 0) and any(
        filled_role == role and (selection.limiting_domain is None or domain == selection.limiting_domain)
        for filled_role, domain in documents.counts.filled_quotas
    )


def _check_mixture_size(selection: Selection, candidates: Partition, spec: CorpusSpec) -> None:
    """Report a domain that was exhausted before the cap. It is an error if little of `lm_train` is left."""
    role, size = candidates.role, selection.partition.text_bytes
    if selection.limiting_domain is None:
        return
    available = sum(candidates.domain_bytes.get(name, 0) for name in selection.partition.weights or ())
    expected = min(getattr(spec.bytes, role) or available, available)
    message = (
        f"Domain '{selection.limiting_domain}' is too small for its weight to fill {role}: the weights allow "
        f"{format_bytes(size)} of {format_bytes(expected)}."
    )
    if role == "lm_train" and size < MIN_MIXTURE_FRACTION * expected:
        raise UserError(f"{message} Add text to it, lower its weight, or set corpus.bytes.lm_train={size}.")
    if size < 0.9 * expected:
        log.info("%s", message)
