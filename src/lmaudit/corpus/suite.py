"""A suite: texts from several domains that are measured whole, with no roles and nothing deduplicated."""

import os
import re
from collections import defaultdict
from collections.abc import Mapping, Sequence
from pathlib import Path

from lmaudit.corpus.documents import encode_document, read_file_documents
from lmaudit.corpus.domains import name_file_domains
from lmaudit.corpus.partition import Partition
from lmaudit.corpus.readers.files import escape_name, find_files, strip_compression_suffix
from lmaudit.corpus.readers.limits import ReadTotals
from lmaudit.corpus.readers.records import Document, get_source_name
from lmaudit.errors import UserError
from lmaudit.progress import format_bytes
from lmaudit.specs.corpus import ReadingSpec
from lmaudit.store import Store

MAX_SUITE_BYTES = 200_000_000
_PACKAGE_DIRECTORY = Path(__file__).resolve().parents[1]
_METADATA_NAMES = re.compile(r"readme.*|(licen[cs]e|copying|notice)(\.(md|txt|rst))?", re.IGNORECASE)


def load_suite(
    path: str | os.PathLike[str],
    reading: ReadingSpec | None = None,
    settings: str = "corpus",
    store: Store | None = None,
) -> dict[str, Partition]:
    """Return each domain of `path`, in order of name, with its documents in the order written.

    A domain is a file or subdirectory of `path`, unless `reading.domain_by` is set. A README or a licence is
    no domain. `settings` is where the user finds the fields of `reading`. `store` will receive what is
    derived from the suite, so it is restricted to the suite's readers.
    """
    path, reading = Path(path).expanduser(), reading or ReadingSpec()
    try:
        domains = _name_domains(path, reading)
        if store and not path.resolve().is_relative_to(_PACKAGE_DIRECTORY):
            store.restrict_access(domains)
        return _read_domains(domains, reading)
    except UserError as error:
        fields = "|".join(ReadingSpec.model_fields)
        raise UserError(re.sub(rf"(?<= )corpus(?=\.({fields})\b)", settings, str(error))) from None


def _name_domains(path: Path, reading: ReadingSpec) -> dict[Path, str]:
    """Return the domain of each file of the suite."""
    files = [
        file for file in find_files(path) if not (path.is_dir() and _METADATA_NAMES.fullmatch(file.name))
    ]
    if not files:
        raise UserError(f"{path} holds no domains. Put one file of text in it for each.")
    root = path if path.is_dir() else None
    if reading.domain_by:
        return dict(zip(files, name_file_domains(files, reading.domain_by, root), strict=True))
    domains, entries = {}, dict[str, Path]()
    for file in files:
        entry = root / file.relative_to(root).parts[0] if root else file
        name = domains[file] = escape_name(
            entry.name if entry.is_dir() else strip_compression_suffix(entry).stem
        )
        if entries.setdefault(name, entry) != entry:
            raise UserError(f"{entries[name]} and {entry} would both be the domain '{name}'. Rename one.")
    return domains


def _read_domains(file_domains: Mapping[Path, str], reading: ReadingSpec) -> dict[str, Partition]:
    documents, files, total_bytes = (
        defaultdict[str, list[Document]](list),
        defaultdict[str, set[Path]](set),
        0,
    )
    totals = ReadTotals()
    for file, file_domain in file_domains.items():
        source = get_source_name(file, reading)
        for document in read_file_documents(file, reading, totals):
            total_bytes += len(encode_document(document, source))
            if total_bytes > MAX_SUITE_BYTES:
                raise UserError(
                    f"With {file} the suite is over {format_bytes(MAX_SUITE_BYTES)}, which is the limit. "
                    "Use a sample of each domain: 1 MB is enough."
                )
            if document.text:
                documents[document.domain or file_domain].append(document)
                files[document.domain or file_domain].add(file)
    for file, name in file_domains.items():
        if not documents or (name not in documents and not reading.domain_field):
            raise UserError(f"{file} holds no text, so the domain '{name}' is empty. Fill it or remove it.")
    return {name: _build_partition(name, documents[name], files[name], reading) for name in sorted(documents)}


def _build_partition(
    name: str, documents: Sequence[Document], files: set[Path], reading: ReadingSpec
) -> Partition:
    texts, lines = [document.text for document in documents], [document.line for document in documents]
    if len(files) > 1:
        return Partition.from_texts(texts, name, source=f"{name} document")
    return Partition.from_texts(
        texts, name, source=get_source_name(Path(min(files).name), reading), lines=lines
    )
