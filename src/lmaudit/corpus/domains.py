"""Domain names, and the selection of documents that gives each domain its weight."""

import heapq
import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import islice
from pathlib import Path, PurePath
from typing import NamedTuple

from lmaudit.corpus.readers.files import escape_name, strip_compression_suffix
from lmaudit.errors import UserError

DEFAULT_DOMAIN = "all"
"""The domain of every document if `domain_by` is not set."""
MISSING_DOMAIN = "(none)"
"""The domain of a record whose `domain_by` field is null or empty."""
WEIGHT_TOLERANCE = 0.02
_LOOKAHEAD = 8

Weights = Mapping[str, float]


def name_file_domains(
    paths: Sequence[PurePath], domain_by: str | None, root: Path | None = None
) -> list[str]:
    """Return the domain of each of `paths`, for records that have no domain field.

    Names are relative to `root`, by default the deepest directory that contains all of `paths`.
    """
    if domain_by not in ("file", "directory") or not paths:
        return [MISSING_DOMAIN if domain_by else DEFAULT_DOMAIN] * len(paths)
    root = root or Path(os.path.commonpath([str(path.parent) for path in paths]))
    relative = [Path(str(path)).relative_to(root) for path in paths]
    if domain_by == "file":
        return [escape_name(strip_compression_suffix(path).with_suffix("")) for path in relative]
    return [escape_name(path.parts[0] if len(path.parts) > 1 else root.name) for path in relative]


def normalize_weights(weights: Weights | None) -> dict[str, float] | None:
    """Return the positive `weights`, in order of name and scaled to a sum of 1."""
    if weights is None:
        return None
    total = sum(weights.values())
    return {name: weight / total for name, weight in sorted(weights.items()) if weight}


class Candidate(NamedTuple):
    size: int
    row: int


class Mixer:
    """Interleaves domains so that every prefix of the result has nearly the byte fractions `weights`.

    The next document comes from the domain that is furthest below its weight. A document that would overshoot
    is deferred until the total is large enough. The order does not depend on where the caller stops.
    """

    def __init__(self, candidates: Mapping[str, Iterable[Candidate]], weights: Weights) -> None:
        self.weights = weights
        self.domain_bytes = dict.fromkeys(weights, 0)
        self.total_bytes = 0
        self.exhausted_domain: str | None = None
        self._candidates = {name: iter(candidates[name]) for name in weights}
        self._deferred: dict[str, list[Candidate]] = {name: [] for name in weights}

    def iter_rows(self, byte_limit: float, *, drain: bool = False) -> Iterator[int]:
        """Yield rows through the one that reaches `byte_limit`, or until a domain is exhausted.

        With `drain`, the other domains continue after one is exhausted.
        """
        queue = [(0.0, -weight, name) for name, weight in self.weights.items()]
        heapq.heapify(queue)
        while queue and self.total_bytes < byte_limit:
            name = heapq.heappop(queue)[2]
            if candidate := self._take_candidate(name):
                self.domain_bytes[name] += candidate.size
                self.total_bytes += candidate.size
                weight = self.weights[name]
                heapq.heappush(queue, (self.domain_bytes[name] / weight, -weight, name))
                yield candidate.row
            else:
                self.exhausted_domain = name
                if not drain:
                    return

    def _take_candidate(self, name: str) -> Candidate | None:
        deferred = self._deferred[name]
        if not deferred or not self._keeps_fractions(name, deferred[0].size):
            for candidate in islice(self._candidates[name], _LOOKAHEAD):
                if self._keeps_fractions(name, candidate.size):
                    return candidate
                heapq.heappush(deferred, candidate)
        return heapq.heappop(deferred) if deferred else None

    def _keeps_fractions(self, name: str, size: int) -> bool:
        """True if `size` more bytes of the domain `name` are negligible, or leave all within tolerance."""
        total = self.total_bytes + size
        return size <= 0.01 * WEIGHT_TOLERANCE * total or all(
            abs((self.domain_bytes[other] + size * (other == name)) / total - weight)
            <= 0.9 * WEIGHT_TOLERANCE
            for other, weight in self.weights.items()
        )

    def check_fractions(self, subject: str, advice: str) -> None:
        """Raise `UserError` if a domain is absent, or further than `WEIGHT_TOLERANCE` from its weight."""
        errors = {
            name: self.domain_bytes[name] / max(1, self.total_bytes) - weight
            for name, weight in self.weights.items()
        }
        if all(self.domain_bytes.values()) and max(map(abs, errors.values())) <= WEIGHT_TOLERANCE:
            return
        name = self.exhausted_domain or min(
            errors, key=lambda name: (self.domain_bytes[name] > 0, errors[name])
        )
        problem = "is too small" if self.exhausted_domain else "misses its weight"
        raise UserError(
            f"Domain '{name}' {problem} in {subject}: it has {self.domain_bytes[name]:,} of "
            f"{self.total_bytes:,} bytes for a weight of {self.weights[name]:.1%}, and whole documents "
            f"cannot meet all weights to within {WEIGHT_TOLERANCE:.0%}. {advice}, or split long "
            "documents with corpus.document=paragraph."
        )
