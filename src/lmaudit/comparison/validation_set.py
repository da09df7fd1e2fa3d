"""The text that `compare` scores, and the label of each document in the breakdown."""

import os
from dataclasses import dataclass
from pathlib import Path

from lmaudit.comparison.documents import ScoredDocuments
from lmaudit.corpus import Corpus, Partition
from lmaudit.errors import UserError
from lmaudit.runs.plan import select_eval_documents
from lmaudit.specs import ProtocolSpec
from lmaudit.store import Store
from lmaudit.tokenization import open_corpus


@dataclass(frozen=True)
class ValidationSet:
    text: Partition
    documents: ScoredDocuments
    by: str
    labels: list[str]
    """Each document's file, directory or value of the field `by`."""


def build_validation_set(
    corpus: Corpus, protocol: ProtocolSpec, by: str | None, store: Store
) -> ValidationSet:
    """Return all of `lm_val`, or the prefix that `protocol.eval_bytes` evaluates at every budget."""
    partition = corpus.partition("lm_val")
    text = select_eval_documents(partition, protocol.eval_bytes)
    documents = ScoredDocuments.from_partition(text, corpus.spec)
    if not documents.groups.any():
        subject, remedy = "The evaluated part of lm_val", "Raise protocol.eval_bytes."
        if len(text) == len(partition):
            subject = "lm_val"
            remedy = (
                "Add text, raise corpus.shares.lm_val or corpus.bytes.lm_val, or split long texts with "
                "corpus.document=paragraph."
            )
        raise UserError(
            f"{subject} holds one document, or one group of related ones, so no interval can cover the "
            f"choice of text. {remedy}"
        )
    files = [text.get_source(index) for index in range(len(text))]
    directories = [str(Path(file).parent) for file in files]
    by = by or ("folder" if len(set(directories)) > 1 else "file")
    if by in ("file", "folder"):
        labels = _remove_common_directory(files if by == "file" else directories)
    else:
        labels = _get_field_values(corpus, text, by, store)
    return ValidationSet(text, documents, by, labels)


def _remove_common_directory(paths: list[str]) -> list[str]:
    """The sources of a mixture can be both absolute paths and Hub ids."""
    parents = {str(Path(path).parent) for path in paths if Path(path).is_absolute()}
    common = os.path.commonpath(parents or {str(Path(path).parent) for path in paths})
    return [path.removeprefix(common).lstrip("/") for path in paths]


def _get_field_values(corpus: Corpus, text: Partition, field: str, store: Store) -> list[str]:
    """Without weights, `domain_by` changes no hash, so it labels the same documents."""
    spec = corpus.spec
    if field == spec.domain_by:
        return text.domains
    if spec.weights or spec.sources:
        raise UserError(
            f"by={field} is not available for a mixture, which is broken down by its domains. "
            "Use by=file or by=folder."
        )
    try:
        labelled = open_corpus(spec.with_fit_weights(None).replace(domain_by=field), store)
    except UserError as error:
        raise UserError(str(error).replace("corpus.domain_by", "by")) from None
    return labelled.partition("lm_val").domains[: len(text)]
