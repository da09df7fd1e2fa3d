"""`lmaudit corpus`: build or verify the manifest, and print the size and hash of each role."""

from dataclasses import asdict
from typing import Any

from lmaudit.cli.job import Job, Result
from lmaudit.corpus import Corpus
from lmaudit.corpus.load import measure_domains
from lmaudit.corpus.overlap import PASSAGE_BYTES, Overlap, load_overlap
from lmaudit.corpus.selection import TRAINING_ROLES
from lmaudit.errors import UserError
from lmaudit.progress import format_bytes
from lmaudit.report.terminal import build_terminal_table
from lmaudit.specs import ROLES
from lmaudit.tokenization import open_corpus


def run(job: Job) -> Result:
    corpus = open_corpus(job.corpus_spec, job.store)
    manifest, roles = corpus.manifest, _summarize_roles(corpus)
    overlap = None
    if roles["lm_val"]["documents"] and roles["lm_train"]["documents"]:
        overlap = load_overlap(corpus.partition("lm_val"), corpus.partition("lm_train"), job.store)
    data = {
        "partitions": roles,
        "documents_read": manifest.documents_read,
        "bad_rows": manifest.bad_rows,
        "empty": manifest.empty,
        "duplicates": manifest.duplicates,
        "near_duplicates": {
            role: dict(manifest.near_duplicates.get(role, {"documents": 0, "bytes": 0}))
            for role in TRAINING_ROLES
        },
        "weights": corpus.weights,
        "fit_weights": corpus.fit_weights,
        "overlap": overlap and asdict(overlap) | {"share": overlap.share, "passage_bytes": PASSAGE_BYTES},
        "revision": manifest.source.revision,
        "changed_files": manifest.changed_files,
        "manifest": corpus.path,
    }
    rows = [
        (
            f"{role} (sealed)" if role == "test" else role,
            f"{entry['documents']:,}",
            f"{entry['bytes']:,}",
            None if entry["available_bytes"] is None else f"{entry['available_bytes']:,}",
            entry["sha256"][:12],
        )
        for role, entry in roles.items()
    ]
    failure = None
    try:
        corpus.require(*(role for role in ROLES if getattr(corpus.spec.shares, role)))
    except UserError as error:
        failure = str(error)
    header = ("role", "documents", "bytes", "before the cap", "sha256")
    tables = [build_terminal_table(header, rows)]
    if corpus.spec.has_domains:
        tables.append(build_terminal_table(("domain", "weight", *ROLES), _format_domain_rows(corpus, roles)))
    return Result(data, [*tables, *_format_notes(corpus, overlap)], failure)


def _format_domain_rows(corpus: Corpus, roles: dict[str, dict[str, Any]]) -> list[tuple[str | None, ...]]:
    """Return each domain's name, weight and bytes in each role."""
    return [
        (
            name,
            f"{corpus.weights.get(name, 0):.1%}" if corpus.weights else None,
            *(f"{entry['domains'].get(name, {'bytes': 0})['bytes']:,}" for entry in roles.values()),
        )
        for name in sorted({name for entry in roles.values() for name in entry["domains"]})
    ]


def _summarize_roles(corpus: Corpus) -> dict[str, dict[str, Any]]:
    """Return the summary of each role after `corpus.exclude_lossy`."""
    roles: dict[str, dict[str, Any]] = {
        role: {"domains": {}} | summary.model_dump() for role, summary in corpus.manifest.partitions.items()
    }
    for role, (documents, text_bytes) in corpus.excluded.items():
        roles[role] |= {
            "documents": roles[role]["documents"] - documents,
            "bytes": roles[role]["bytes"] - text_bytes,
            "sha256": corpus.hashes[role],
            "excluded_documents": documents,
            "excluded_bytes": text_bytes,
        }
        if documents and corpus.spec.has_domains:
            sizes = measure_domains(corpus.partition(role)) if roles[role]["documents"] else {}
            roles[role]["domains"] = {name: dict(size) for name, size in sizes.items()}
    return roles


def _format_notes(corpus: Corpus, overlap: Overlap | None) -> list[str]:
    manifest = corpus.manifest
    notes = [
        f"Documents read: {manifest.documents_read:,}; left out {manifest.empty:,} empty "
        f"and {manifest.duplicates:,} duplicate."
    ]
    if manifest.bad_rows:
        notes.append(f"Bad rows skipped: {manifest.bad_rows:,}.")
    notes += [
        f"Near-duplicates of held-out text left out of {role}: {size.documents:,} ({size.bytes:,} bytes)."
        for role, size in manifest.near_duplicates.items()
    ]
    if overlap:
        notes.append(
            f"{overlap.share:.2%} of lm_val ({overlap.shared_bytes:,} bytes in "
            f"{format_bytes(overlap.checked_bytes)} checked) also occurs in lm_train, "
            f"in passages of {PASSAGE_BYTES} bytes or more."
        )
        sizes = corpus.partition("lm_val").document_bytes
        if (short_fraction := sizes[sizes < PASSAGE_BYTES].sum() / sizes.sum()) >= 0.01:
            notes.append(f"{short_fraction:.0%} of lm_val is in documents too short for that measure.")
    if manifest.source.revision:
        notes.append(f"Revision: {manifest.source.revision}")
    return [*notes, f"Manifest: {corpus.path}"]
