"""Open a corpus's sources, one or several, as one set of distinct documents."""

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from lmaudit.corpus import document_store
from lmaudit.corpus.hub import open_hub
from lmaudit.corpus.local import open_local
from lmaudit.corpus.manifest import Source
from lmaudit.corpus.partition import ConcatenatedText, Index, TextFile
from lmaudit.corpus.selection import Quota, Quotas
from lmaudit.specs import CorpusSpec, Role
from lmaudit.store import Store


class DocumentSet(NamedTuple):
    text: TextFile | ConcatenatedText
    rows: Index
    counts: document_store.SourceCounts
    source: Source


def open_sources(spec: CorpusSpec, quotas: Quotas, store: Store) -> DocumentSet:
    """Read all of a local source, and as much of a stream as `quotas` require."""
    if spec.sources:
        parts = {name: spec.get_source_spec(name) for name in spec.sources}
        opened = {
            name: open_sources(part, _compute_source_quotas(quotas, name, parts), store)
            for name, part in parts.items()
        }
        return _concatenate(opened, parts)
    if spec.kind == "hub":
        (directory, source), names = open_hub(spec, quotas, store), None
    else:
        directory, source, names = open_local(spec, store)
    index, counts = document_store.read_index(directory)
    counts.sources = names or counts.sources
    source = source.model_copy(update={"revision": counts.revision})
    return DocumentSet(TextFile(directory / document_store.TEXT_FILE), index, counts, source)


def _compute_source_quotas(quotas: Quotas, name: str, specs: Mapping[str, CorpusSpec]) -> Quotas:
    """Return the quotas that the source `name` can fill. Without `domain_by`, it is the one domain `name`."""
    source_domains = {other for other, spec in specs.items() if not spec.domain_by}
    result: dict[Role, dict[str | None, Quota]] = {role: {} for role in quotas}
    for role, by_domain in quotas.items():
        for domain, quota in by_domain.items():
            if specs[name].domain_by and domain not in source_domains:
                result[role][domain] = quota
            elif not specs[name].domain_by and domain in (name, None):
                result[role][None] = quota
    return result


def _concatenate(parts: Mapping[str, DocumentSet], specs: Mapping[str, CorpusSpec]) -> DocumentSet:
    counts, indices, offsets, offset = document_store.SourceCounts(), [], [], 0
    for name, part in parts.items():
        index = np.array(part.rows)
        domains = list(part.counts.domains) if specs[name].domain_by else [name]
        index["domain"] = np.array([counts.add_domain(domain) for domain in domains], int)[index["domain"]]
        index["source"] += len(counts.sources)
        index["start"] += offset
        indices.append(index)
        offsets.append(offset)
        offset = int((index["start"] + index["size"]).max(initial=offset))
        counts.sources += part.counts.sources
        counts.documents += part.counts.documents
        counts.bad_rows += part.counts.bad_rows
        counts.empty += part.counts.empty
        counts.duplicates += part.counts.duplicates
        source_domain = None if specs[name].domain_by else name
        counts.filled_quotas += [
            (role, domain or source_domain) for role, domain in part.counts.filled_quotas
        ]
    index = np.concatenate(indices, dtype=indices[0].dtype)
    distinct = index[np.sort(document_store.find_distinct_rows(index))]
    counts.duplicates += len(index) - len(distinct)
    sources = {name: part.source for name, part in parts.items()}
    source = Source(
        kind="mixture",
        location=" ".join(part.location for part in sources.values()),
        files={path: digest for part in sources.values() for path, digest in part.files.items()},
        revisions={part.location: part.revision for part in sources.values() if part.revision},
    )
    return DocumentSet(
        ConcatenatedText([part.text for part in parts.values()], offsets), distinct, counts, source
    )
