"""Pretoken counts in the store. They are all that a fit with a pattern needs, and they add up.

One entry holds the counts of one partition under one `Splitter`. A shard of the fitting text has separate
counts for each domain, so that any weights of the domains can be applied without reading the text.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from lmaudit.corpus import Partition
from lmaudit.errors import UserError
from lmaudit.progress import format_bytes
from lmaudit.store import Store
lazy from lmaudit.tokenization.bpe.counting import Pretokens, add_counts
lazy from lmaudit.tokenization.bpe.pretokenize import count_pretokens

_VERSION = 1
_MIN_FACTOR = 5040
"""Rounding changes no factor by over 0.01%, and leaves the ratios of small integers exact."""
_MAX_SCALED_BYTES = 2**62


class Splitter(NamedTuple):
    """One way to split text into pretokens."""

    key: Any
    """JSON values that determine the result of `count`."""
    count: Callable[[Partition], Any]
    """Returns `Pretokens`."""

    @classmethod
    def from_regex(cls, regex: str) -> Splitter:
        return cls(regex, lambda partition: count_pretokens(partition, regex))


class ShardedText(NamedTuple):
    shards: Sequence[Partition]
    factors: Mapping[str, int] | None
    """The multiplier of each domain's counts; an unlisted domain is left out. None is 1 for all domains."""

    def build_key_fields(self, sample: Partition) -> dict[str, Any]:
        """Return what, beside the hash of `sample`, determines the counts. The sharding does not."""
        return {"factors": self.factors, "domains": sample.hash_domains()} if self.factors else {}


def compute_domain_factors(domain_bytes: Mapping[str, int], weights: Mapping[str, float]) -> dict[str, int]:
    """Return integers f such that `f[name] * domain_bytes[name]` is proportional to `weights[name]`."""
    densities = {name: weight / domain_bytes[name] for name, weight in weights.items()}
    lowest = min(densities, key=densities.__getitem__)
    if _MAX_SCALED_BYTES * densities[lowest] < _MIN_FACTOR:
        raise UserError(
            f"The weight {weights[lowest]:g} of the domain '{lowest}' is too small for its "
            f"{format_bytes(domain_bytes[lowest])}: scaled counts would overflow. Raise it, or set it to 0."
        )
    return {name: round(_MIN_FACTOR * density / densities[lowest]) for name, density in densities.items()}


def load_counts(
    sample: Partition, sharded: ShardedText | None, splitter: Splitter, store: Store
) -> Pretokens:
    """Return the counts of `sample`, as the sum over `sharded` if that is set. Count what is not stored."""
    if sharded is None:
        return _read_counts(_store_counts({"sample": sample.sha256}, [sample], splitter, store), 0, 1)

    def iter_parts() -> Iterator[Pretokens]:
        for shard in sharded.shards:
            directory = store_shard_counts(shard, splitter, store)
            for index, name in enumerate(shard.domain_bytes):
                if factor := sharded.factors.get(name) if sharded.factors else 1:
                    yield _read_counts(directory, index, factor)

    return add_counts(iter_parts())


def store_shard_counts(shard: Partition, splitter: Splitter, store: Store) -> Path:
    """Return the directory of the counts of `shard`, which has a file for each domain in order of name."""
    parts = [shard.select(shard.find_domain_rows(name)) for name in shard.domain_bytes]
    return _store_counts({"domains": [part.sha256 for part in parts]}, parts, splitter, store)


def _store_counts(
    text_key_fields: dict[str, Any], parts: Sequence[Partition], splitter: Splitter, store: Store
) -> Path:
    def write_entry(directory: Path) -> None:
        for index, part in enumerate(parts):
            np.savez(directory / f"{index}.npz", **vars(splitter.count(part.sort_by_offset())))
        # The store does not accept an entry without files, which an empty shard would be.
        (directory / "part_count").write_text(str(len(parts)))

    key_fields = text_key_fields | {"splitter": splitter.key, "version": _VERSION}
    return store.get_or_build("cache/counts", key_fields, write_entry)


def _read_counts(directory: Path, index: int, factor: int) -> Pretokens:
    with np.load(directory / f"{index}.npz") as stored:
        return Pretokens(stored["text"], stored["offsets"], stored["counts"] * factor)
