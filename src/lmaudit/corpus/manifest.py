"""The stored description of a corpus: its source, its split settings, and the hash of every document."""

from collections.abc import Iterator, Mapping
from operator import not_
from pathlib import Path
from typing import Any, Literal

from pydantic import BaseModel, ConfigDict, Field, ValidationError

from lmaudit.corpus.partition import Partition
from lmaudit.corpus.readers.tables import list_names
from lmaudit.progress import log
from lmaudit.store import Store, compute_cache_key

MANIFEST = "manifest.json"


class _FrozenModel(BaseModel):
    model_config = ConfigDict(frozen=True, defer_build=True)


class Source(_FrozenModel):
    kind: str
    location: str
    """An absolute path or glob, or a Hub id."""
    revision: str | None = None
    """The commit of a Hub data set that was read."""
    files: Mapping[str, str] = {}
    """The XXH3-128 of each local file, by path."""
    revisions: Mapping[str, str] = Field({}, exclude_if=not_)
    """The commit of each Hub data set of a mixture, by location."""


class Size(_FrozenModel):
    documents: int
    bytes: int


class RoleSummary(_FrozenModel):
    documents: int
    bytes: int
    sha256: str
    available_bytes: int | None
    """Before the cap; unknown for a stream."""
    domains: dict[str, Size] = Field({}, exclude_if=not_)
    """Empty if the corpus has no domains."""


class Manifest(_FrozenModel):
    format_version: Literal[1] = 1
    path: Path = Field(exclude=True, default=Path())
    """This file. `ROLE.sha256` beside it lists the role's documents in order. It is not stored."""
    changed_files: list[str] = Field(exclude=True, default=[])
    """Edited, added or removed since the last manifest of this location. Set only when this one is new."""

    source: Source
    settings: dict[str, Any]
    documents_read: int
    empty: int
    duplicates: int
    bad_rows: int = Field(0, exclude_if=not_)
    """Rows that `skip_bad_rows` skipped. They are not in `documents_read`."""
    partitions: dict[str, RoleSummary]
    near_duplicates: dict[str, Size] = Field({}, exclude_if=not_)
    """What was removed from each training role, for the roles that lost any document."""


def store_manifest(manifest: Manifest, partitions: Mapping[str, Partition], store: Store) -> Manifest:
    """Store `manifest` if it is new, and warn if its files differ from the previous manifest's."""
    changed: list[str] = []

    def build(directory: Path) -> None:
        previous = find_latest_manifest(manifest.source, store)
        if previous and (differences := previous.source.files.items() ^ manifest.source.files.items()):
            changed.extend(sorted({name for name, _ in differences}))
            log.warning(
                "%d file(s) changed since %s was made: %s. This is a new corpus, and results on the old "
                "text are not reused for roles that differ.",
                *(len(changed), previous.path, list_names(Path(name).name for name in changed)),
            )
        if manifest.empty or manifest.duplicates:
            log.info(
                "Leaving out %d empty and %d duplicate document(s).", manifest.empty, manifest.duplicates
            )
        for role, size in manifest.near_duplicates.items():
            log.info("Leaving %d near-duplicate(s) of held-out text out of %s.", size.documents, role)
        (directory / MANIFEST).write_text(manifest.model_dump_json(indent=1), "utf-8")
        for role, partition in partitions.items():
            with (directory / f"{role}.sha256").open("w") as file:
                for start in range(0, len(partition), 10_000):
                    hashes = partition.select(slice(start, start + 10_000)).list_document_hashes()
                    file.write("\n".join(hashes) + "\n")

    directory = store.get_or_build(
        _get_manifest_directory(manifest.source), manifest.model_dump(mode="json"), build
    )
    return manifest.model_copy(update={"path": directory / MANIFEST, "changed_files": changed})


def find_latest_manifest(source: Source, store: Store) -> Manifest | None:
    """Return the newest readable manifest of the same location."""
    return next(_iter_manifests(store, _get_manifest_directory(source)), None)


def find_stored_revision(source: Source, store: Store) -> str | None:
    """Return the commit at which `store` has read a Hub data set, alone or in a mixture."""
    if previous := find_latest_manifest(source, store):
        return previous.source.revision
    mixtures = (manifest.source.revisions for manifest in _iter_manifests(store, "manifests/mixture-*"))
    return next((revisions[source.location] for revisions in mixtures if source.location in revisions), None)


def _iter_manifests(store: Store, directory_pattern: str) -> Iterator[Manifest]:
    """Yield the readable manifests, newest first."""
    paths = store.root.glob(f"{directory_pattern}/[!.]*/{MANIFEST}")
    for path in sorted(paths, key=lambda path: -path.stat().st_mtime_ns):
        try:
            yield Manifest.model_validate_json(path.read_bytes()).model_copy(update={"path": path})
        except ValidationError:
            continue


def _get_manifest_directory(source: Source) -> str:
    return f"manifests/{source.kind}-{compute_cache_key({'location': source.location})[:8]}"
