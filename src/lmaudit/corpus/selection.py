"""Select each role's documents from its candidates: caps, domain weights and near-duplicate removal."""

import json
import math
from array import array
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from lmaudit.corpus.domains import Candidate, Mixer, normalize_weights
from lmaudit.corpus.near_duplicates import HeldOutIndex, NearDuplicateDetector, split_held_out
from lmaudit.corpus.partition import Partition, count_prefix_documents
from lmaudit.errors import UserError
from lmaudit.progress import log, open_progress_bar
from lmaudit.specs import CorpusSpec, Role
from lmaudit.store import Store

HELD_OUT_ROLES: tuple[Role, ...] = ("tok_val", "lm_val", "test")
TRAINING_ROLES: tuple[Role, ...] = ("tok_fit", "lm_train")
MIN_HELD_OUT_FRACTION = 0.1
"""Of a held-out role's cap, the least that a weighted domain gets."""
MIN_HELD_OUT_GROUPS = 10
_VERSION = 3


class Quota(NamedTuple):
    """How much text a role needs from one domain."""

    text_bytes: float
    group_count: int = 0


Quotas = Mapping[Role, Mapping[str | None, Quota]]


class Selection(NamedTuple):
    partition: Partition
    near_duplicates: Partition
    """The documents that were skipped because they copy held-out text."""
    limiting_domain: str | None
    """The weighted domain that was exhausted before the cap."""


def get_role_weights(spec: CorpusSpec, role: Role) -> dict[str, float] | None:
    return normalize_weights((spec.fit_weights if role == "tok_fit" else None) or spec.weights)


def compute_quotas(spec: CorpusSpec, role: Role) -> dict[str | None, Quota]:
    """Return the quota of each domain. The key None stands for all domains of a role without weights."""
    cap, weights = getattr(spec.bytes, role) or math.inf, get_role_weights(spec, role)
    if weights is None:
        return {None: Quota(cap)}
    if role in TRAINING_ROLES:
        return {name: Quota(cap * weight) for name, weight in weights.items()}
    return {
        name: Quota(cap * max(weight, MIN_HELD_OUT_FRACTION), MIN_HELD_OUT_GROUPS)
        for name, weight in weights.items()
    }


def select_held_out(candidates: Partition, spec: CorpusSpec, role: Role) -> Partition:
    """Return a prefix of each domain, interleaved so that a prefix of the result has every domain."""
    if spec.weights is None or not len(candidates):
        return candidates.take_prefix(getattr(spec.bytes, role) or candidates.text_bytes)
    selected, progress = [], []
    for name, quota in compute_quotas(spec, role).items():
        rows = candidates.find_domain_rows(str(name))
        group_starts = np.sort(np.unique(candidates.groups[rows], return_index=True)[1])
        if len(group_starts) < (required := 2 if role == "lm_val" else 1):
            raise UserError(
                f"Domain '{name}' is too small: {role} has {len(group_starts)} unrelated document(s) of it, "
                f"and needs {required}. Add text to it, raise its part of {role} (corpus.shares.{role}), or "
                "split long documents with corpus.document=paragraph."
            )
        sizes = candidates.document_bytes[rows]
        count = count_prefix_documents(sizes, math.ceil(min(quota.text_bytes, int(sizes.sum()))))
        count = max(count, int(group_starts[: quota.group_count][-1]) + 1)
        selected.append(rows[:count])
        progress.append((np.cumsum(sizes[:count]) - sizes[:count]) / sizes[:count].sum())
    order = np.argsort(np.concatenate(progress), kind="stable")
    return candidates.select(np.concatenate(selected)[order]).with_weights(get_role_weights(spec, role))


class TrainingSelector:
    """Fills `tok_fit` and `lm_train` to their caps with documents that copy nothing in `held_out`."""

    def __init__(self, held_out: Sequence[Partition], spec: CorpusSpec, store: Store) -> None:
        self.held_out, self.spec, self.store = held_out, spec, store

    @cached_property
    def _index(self) -> HeldOutIndex:
        return HeldOutIndex(self.held_out)

    def _build_flagger(self, candidates: Partition) -> Callable[[NDArray[np.intp]], Iterable[bool]]:
        """Return a function from rows of `candidates` to whether each is a near-duplicate."""
        flags = np.zeros(len(candidates), bool)
        shards = [] if self.spec.keep_near_duplicates else split_held_out(self.held_out)
        if len(shards) == 1:
            # Evaluated lazily, so documents beyond the cap are not read.
            detector = NearDuplicateDetector(self._index, candidates)
            return lambda rows: detector.iter_flags(candidates.select(rows))
        for number, shard in enumerate(shards, 1):
            log.info("Searching %s for near-duplicates, pass %d of %d.", candidates.role, number, len(shards))
            flags |= np.fromiter(
                NearDuplicateDetector(HeldOutIndex(shard), candidates).iter_flags(candidates), bool
            )
        return lambda rows: flags[rows]

    def select_documents(self, candidates: Partition, role: Role) -> Selection:
        weights, cap = get_role_weights(self.spec, role), getattr(self.spec.bytes, role)
        if not len(candidates):
            return Selection(candidates, candidates, None)
        cache_key_fields = {
            "version": _VERSION,
            "candidates": candidates.sha256,
            "held_out": None if self.spec.keep_near_duplicates else [part.sha256 for part in self.held_out],
            "cap": cap,
            "weights": weights and [weights, candidates.hash_domains()],
        }
        directory = self.store.get_or_build(
            "cache/selection",
            cache_key_fields,
            lambda output_directory: self._write_selection(candidates, role, output_directory),
        )
        return Selection(
            candidates.select(np.load(directory / "selected.npy")).with_weights(weights),
            candidates.select(np.load(directory / "near_duplicates.npy")),
            json.loads((directory / "limiting_domain.json").read_bytes()),
        )

    def _write_selection(self, candidates: Partition, role: Role, directory: Path) -> None:
        weights, cap = get_role_weights(self.spec, role), getattr(self.spec.bytes, role) or math.inf
        flag_rows = self._build_flagger(candidates)
        sizes, selected, removed = candidates.document_bytes, array("q"), array("q")

        def iter_candidates(rows: NDArray[np.intp]) -> Iterator[Candidate]:
            for row, is_near_duplicate in zip(map(int, rows), flag_rows(rows), strict=True):
                if is_near_duplicate:
                    removed.append(row)
                else:
                    yield Candidate(int(sizes[row]), row)

        def iter_selected(limit: float) -> Iterator[int]:
            if weights:
                yield from mixer.iter_rows(limit)
                return
            for size, row in iter_candidates(np.arange(len(candidates))):
                yield row
                if (limit := limit - size) <= 0:
                    return

        domains: Mapping[str, Iterator[Candidate]] = {
            name: iter_candidates(candidates.find_domain_rows(name)) for name in weights or ()
        }
        mixer = Mixer(domains, weights or {})
        with open_progress_bar(f"Selecting {role}", min(cap, candidates.text_bytes), "B") as bar:
            for row in iter_selected(cap):
                selected.append(row)
                bar.update(int(sizes[row]))
        if weights:
            mixer.check_fractions(role, f"Add text to it, change the weights, raise corpus.bytes.{role}")
        np.save(directory / "selected.npy", selected)
        np.save(directory / "near_duplicates.npy", np.array(removed, np.intp))
        (directory / "limiting_domain.json").write_text(json.dumps(mixer.exhausted_domain))
