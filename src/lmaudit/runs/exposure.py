"""Whether the text that `evaluate` scores is sealed, or was seen by the run, by the stored manifests."""

import json
from pathlib import Path

import numpy as np

from lmaudit.corpus import Corpus, Partition
from lmaudit.corpus.manifest import MANIFEST
from lmaudit.corpus.passages import truncate_hashes
from lmaudit.errors import UserError
from lmaudit.runs.record import RunRecord
from lmaudit.store import Store

MAX_SHARED_FRACTION = 0.01
"""Unrelated corpora can have a few short documents in common."""


def check_exposure(corpus: Corpus, record: RunRecord | None, store: Store) -> list[str]:
    """Raise UserError if `lm_val` holds test text of any run. Return a warning if `record` has seen it."""
    text, roots = corpus.partition("lm_val"), {store.root}
    if record and (root := record.run_dir.parent.parent.parent).joinpath("manifests").is_dir():
        roots.add(root)
    records = (path for root in roots for path in root.glob("runs/*/steps-*/record.json"))
    sealed = {_read_test_hash(path) for path in records} | {record and record.partitions["test"]}
    role_files = {
        (role, summary["sha256"]): path.with_name(f"{role}.sha256")
        for root in roots
        for path in root.glob(f"manifests/*/[!.]*/{MANIFEST}")
        for role, summary in _read_json(path).get("partitions", {}).items()
    }
    for (role, sha256), path in role_files.items():
        if role == "test" and sha256 in sealed and (fraction := _measure_overlap(text, path)):
            raise UserError(
                f"{fraction:.1%} of this lm_val is the test text of a finished run "
                f"({path.with_name(MANIFEST)}), which only `lmaudit final-test` may score. Use the corpus "
                "settings of that run, or other text."
            )
    warnings = []
    for role, use in (("lm_train", "was trained on"), ("tok_fit", "drew its tokenizer's sample from")):
        if record and (role == "lm_train" or record.fit_bytes):
            hashes_path = role_files.get((role, record.partitions[role]))
            if hashes_path and (fraction := _measure_overlap(text, hashes_path)):
                warnings.append(
                    f"{fraction:.0%} of this text is in the {role} that the run {use}, so it is not held out."
                )
    return warnings


def _read_json(path: Path) -> dict[str, dict[str, dict[str, str]]]:
    try:
        return dict(json.loads(path.read_bytes()))
    except ValueError:
        raise UserError(f"{path} is damaged, so the text that it lists is unknown. Restore it.") from None


def _read_test_hash(record_path: Path) -> object:
    return _read_json(record_path).get("partitions", {}).get("test")


def _measure_overlap(text: Partition, hashes_path: Path) -> float:
    """Return the fraction of the bytes of `text` in the listed documents, or 0 if it is negligible."""
    with hashes_path.open() as file:
        listed = truncate_hashes(file)
    is_listed = np.isin(text.get_truncated_hashes(), listed)
    fraction = float(text.document_bytes[is_listed].sum() / text.text_bytes)
    # Other text can dilute a whole role, or a domain that is scored by itself.
    domains = (is_listed[text.find_domain_rows(name)] for name in text.domain_bytes)
    is_diluted = is_listed.sum() > len(listed) / 2 or any(rows.sum() > len(rows) / 2 for rows in domains)
    return fraction if fraction > MAX_SHARED_FRACTION or is_diluted else 0.0
