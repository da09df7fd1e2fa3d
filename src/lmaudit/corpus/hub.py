"""Document stores of Hugging Face data sets, streamed until every role has reached its cap.

`datasets` reads the card and finds the split's files, and `readers` parses their bytes. The row iterator of
`datasets` rewrites line ends, converts value types and imports torch.
"""

from bisect import bisect_right
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, get_args

lazy from datasets import load_dataset_builder
lazy from huggingface_hub import HfApi, errors

from lmaudit.corpus import document_store
from lmaudit.corpus.documents import read_file_documents, split_records
from lmaudit.corpus.domains import name_file_domains
from lmaudit.corpus.hub_requests import RemoteFile, is_network_error, retry_requests
from lmaudit.corpus.local import describe_local_source
from lmaudit.corpus.manifest import Source, find_stored_revision
from lmaudit.corpus.readers.files import find_files, remove_datasets_caches
from lmaudit.corpus.readers.limits import ReadTotals
from lmaudit.corpus.readers.records import Document, get_source_name, read_records
from lmaudit.corpus.readers.tables import list_names
from lmaudit.corpus.selection import Quotas
from lmaudit.corpus.stream_order import interleave_shards
from lmaudit.errors import UserError
from lmaudit.progress import open_progress_bar
from lmaudit.specs import CorpusSpec
from lmaudit.specs.corpus import Format, ReadingSpec
from lmaudit.store import Store, compute_cache_key, remove, write_text

TIMEOUT_SECONDS = 10


def open_hub(spec: CorpusSpec, quotas: Quotas, store: Store) -> tuple[Path, Source]:
    """Return the document store's directory and its source. `spec.path` is a data set id or a directory.

    The cache key holds the revision as requested, so a cached store opens with no network.
    """
    if not isinstance(spec.path, str) or not spec.path:
        raise UserError("corpus=hub needs a data set. Add corpus.path=OWNER/NAME.")
    directory = Path(spec.path).expanduser().absolute()
    if is_local := directory.is_dir():
        paths = list(find_files(directory, store.root, keep_metadata=True))
        store.restrict_access(paths)
        hashes = {path: store.hash_content(path) for path in paths}
        source = describe_local_source("hub", str(directory), hashes)
        content: Any = {str(path.relative_to(directory)): digest for path, digest in hashes.items()}
    else:
        content = f"{spec.path}@{spec.revision}" if spec.revision else spec.path
        source = Source(kind="hub", location=content)

    download_name = f"cache/downloads/{compute_cache_key({'content': content})}"
    download_directory = store.root / download_name

    def build(output_directory: Path) -> None:
        counts, totals = document_store.SourceCounts(), ReadTotals()
        with store.lock(download_name), _translate_errors(spec), retry_requests():
            if not is_local:
                counts.revision = _resolve_commit(spec, source, store, download_directory / "commit")
            urls = _list_shards(str(directory if is_local else spec.path), counts.revision, spec)
            shards = [Path(url) if is_local else RemoteFile.from_url(url, download_directory) for url in urls]
            entries = _stream_entries(shards, str(directory if is_local else spec.path), spec, counts, totals)
            index = document_store.write_text(output_directory, _fill_quotas(entries, spec, quotas, counts))
            counts.bad_rows = totals.bad_row_count
            document_store.write_index(output_directory, index, counts)
            remove(download_directory)

    settings = spec.model_dump(
        include={*ReadingSpec.model_fields, "subset", "split", "shares", "stream_seed"}
    )
    settings["quotas"] = {role: list(by_domain.items()) for role, by_domain in quotas.items()}
    cache_key_fields = {"version": document_store.STORE_VERSION, "content": content, "settings": settings}
    return store.get_or_build("cache/corpus", cache_key_fields, build), source


def _resolve_commit(spec: CorpusSpec, source: Source, store: Store, commit_path: Path) -> str:
    """Return the commit that `store` has read, so that a larger cap only adds documents, or the newest.

    `commit_path` keeps it for a stream that is interrupted before it has a manifest.
    The request is sent in both cases: offline it fails at once, where `datasets` would retry for minutes.
    """
    interrupted_commit = commit_path.read_text() if commit_path.exists() else None
    revision = find_stored_revision(source, store) or interrupted_commit or spec.revision
    info = HfApi().dataset_info(str(spec.path), revision=revision, timeout=TIMEOUT_SECONDS, expand=["sha"])
    write_text(commit_path, str(info.sha))
    return str(info.sha)


@contextmanager
def _translate_errors(spec: CorpusSpec) -> Iterator[None]:
    try:
        yield
    except UserError:
        raise
    except errors.RevisionNotFoundError:
        revision = (
            f"revision '{spec.revision}'" if spec.revision else "longer the commit that was read before"
        )
        raise UserError(f"{spec.path} has no {revision}. Set corpus.revision to one that it has.") from None
    except errors.RepositoryNotFoundError, errors.HFValidationError:
        raise UserError(
            f"{spec.path} is neither a directory nor a data set that you can read on the Hub. Check "
            "corpus.path; for a private or gated data set, get access and run `hf auth login`; for a file, "
            "use corpus=files."
        ) from None
    # `datasets`, its file formats and the Hub's HTTP client have no narrower common base class.
    except Exception as error:
        if isinstance(error, errors.HfHubHTTPError):
            raise UserError(f"The Hub refused a request for {spec.path}: {error}") from None
        if isinstance(error, ConnectionError) or is_network_error(error):
            raise UserError(
                f"Cannot reach {spec.path} on the Hugging Face Hub ({error}). Check the network and "
                "HF_HUB_OFFLINE, or download the files elsewhere and use corpus=files."
            ) from None
        if isinstance(error, OSError) and error.errno:
            raise
        raise UserError(
            f"Cannot read {spec.path}: {error.__cause__ or error}\n"
            "Check corpus.path, and corpus.subset, which names the configuration."
        ) from None


def _list_shards(path: str, commit: str | None, spec: CorpusSpec) -> list[str]:
    """Return the URLs or local paths of the shards of `spec.split`, in order."""
    builder = load_dataset_builder(path, spec.subset, revision=commit)
    splits = {str(name): urls for name, urls in builder.config.data_files.items()}
    if spec.split not in splits:
        raise UserError(
            f"{path} has no split '{spec.split}'. Set corpus.split to one of: {list_names(splits)}."
        )
    if builder.info.builder_name not in get_args(Format) or getattr(builder.config, "filters", None):
        raise UserError(
            f"{path} is not plain text, JSON, CSV, Parquet or Arrow files, or its card filters their rows. "
            "Export its text with `datasets`, and use corpus=files."
        )
    urls = splits[spec.split]
    return list(map(str, urls if commit else remove_datasets_caches(list(map(Path, urls)))))


def _stream_entries(
    shards: Sequence[Path],
    location: str,
    spec: CorpusSpec,
    counts: document_store.SourceCounts,
    totals: ReadTotals,
) -> Iterator[document_store.DocumentEntry]:
    """Yield the documents of `shards` in the order of `spec.stream_seed`."""
    reading, seed = spec.reading, spec.stream_seed
    domains = name_file_domains([Path(str(shard)) for shard in shards], reading.domain_by)
    counts.sources = [get_source_name(shard, reading) for shard in shards]

    def read_shard(index: int) -> Iterator[Document]:
        # Lines and paragraphs get their role together with their neighbours, so they are read in order.
        if seed is not None and reading.document == "file":
            totals.row_group_salt = f"row groups {seed} {index}"
        yield from read_file_documents(shards[index], reading, totals)

    def get_size(index: int) -> int:
        shard = shards[index]
        return shard.size if isinstance(shard, RemoteFile) else shard.stat().st_size

    readers = list(map(read_shard, range(len(shards))))
    if reading.document == "wikitext" and len(set(domains)) == 1:
        # An article may continue in the next shard, so all are read as one, in order.
        rows = enumerate((record for shard in shards for record in read_records(shard, reading, totals)), 1)
        counts.sources = [f"{location} row"]
        readers = [
            split_records((record._replace(line=row) for row, record in rows), reading, counts.sources[0])
        ]
        seed = None
    documents = (
        ((index, document) for index, reader in enumerate(readers) for document in reader)
        if seed is None
        else interleave_shards(readers, get_size, seed)
    )
    for index, document in documents:
        yield from document_store.hash_documents(
            [document], counts.sources[index], index, counts, domains[index]
        )


def _fill_quotas(
    entries: Iterable[document_store.DocumentEntry],
    spec: CorpusSpec,
    quotas: Quotas,
    counts: document_store.SourceCounts,
) -> Iterator[document_store.DocumentEntry]:
    """Yield the first copy of each document while the quota of its role and domain is not met."""
    ends = document_store.compute_role_bounds(spec.shares)
    missing_bytes = {
        (role, domain): quota.text_bytes
        for role, by_domain in quotas.items()
        for domain, quota in by_domain.items()
        if getattr(spec.shares, role)
    }
    groups: dict[object, set[int]] = {key: set() for key in missing_bytes}
    total = sum(missing_bytes.values())
    seen_digests: set[bytes] = set()
    domain_names: list[str] = []
    with open_progress_bar(f"Streaming {spec.path}", total if total < float("inf") else None, "B") as bar:
        for entry in entries:
            if entry.digest in seen_digests:
                counts.duplicates += 1
                continue
            seen_digests.add(entry.digest)
            if entry.domain >= len(domain_names):
                domain_names = list(counts.domains)
            role = document_store.ROLE_ORDER[bisect_right(ends, entry.split_hash)]
            domain = None if None in quotas[role] else domain_names[entry.domain]
            if (key := (role, domain)) in missing_bytes:
                yield entry
                bar.update(max(0, min(len(entry.data), missing_bytes[key])))
                missing_bytes[key] -= len(entry.data)
                if len(groups[key]) < quotas[role][domain].group_count:
                    groups[key].add(entry.group)
                if missing_bytes[key] <= 0 and len(groups[key]) == quotas[role][domain].group_count:
                    del missing_bytes[key]
                    counts.filled_quotas.append((role, domain))
            if not missing_bytes:
                return
