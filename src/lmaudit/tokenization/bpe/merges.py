"""A byte-level BPE merge list, and the cached plain fit."""

from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from lmaudit.corpus import Partition
from lmaudit.store import Store, compute_cache_key, is_intact
from lmaudit.tokenization.bpe.stored_counts import ShardedText, Splitter, load_counts
from lmaudit.tokenization.byte_level import BYTE_ALPHABET, serialize_bpe
from lmaudit.tokenization.patterns import resolve_pattern
from lmaudit.tokenization.tokenizer import JsonTokenizer
lazy from lmaudit.tokenization.bpe.counting import Pretokens
lazy from lmaudit.tokenization.bpe.pretokenize import count_pretokens
lazy from lmaudit.tokenization.bpe.trainer import BYTE_TYPES, count_types, learn_merges

FITTER_VERSION = 2
_MIN_MERGE_LIMIT = 16_384 - 256
"""The first merges take most of the time, so a small fit continues to this limit for later reuse."""
_UNLIMITED = 2**31 - 1


@dataclass(frozen=True, eq=False)
class Merges:
    """Ids 0 to 255 are the bytes, and merge i joins `pairs[i]` into id 256 + i."""

    pairs: NDArray[np.int32]
    applied_counts: NDArray[np.int64]
    """How many replacements each merge made in the fitting sample."""
    byte_counts: NDArray[np.int64]
    pattern: str | None
    """The pretokenization regex, or None for whole documents."""

    @classmethod
    def create_empty(cls) -> Merges:
        """Return the list with no merges, whose types are the 256 bytes."""
        return cls(np.empty((0, 2), np.int32), np.empty(0, np.int64), np.zeros(256, np.int64), None)

    def __len__(self) -> int:
        return len(self.pairs)

    @property
    def vocab_size(self) -> int:
        return 256 + len(self)

    def take_prefix(self, count: int) -> Merges:
        """Return the first `count` merges, which are the fit at a vocabulary of 256 + `count`."""
        return replace(self, pairs=self.pairs[:count], applied_counts=self.applied_counts[:count])

    def to_tokenizer(self) -> JsonTokenizer:
        """Return an in-memory tokenizer that replays these merges."""
        pairs = self.pairs.tolist()
        tokens = list(BYTE_ALPHABET)
        for left, right in pairs:
            tokens.append(tokens[left] + tokens[right])
        vocab = {token: index for index, token in enumerate(tokens)}
        # The library gives equal tokens one id, and would then not replay the list.
        assert len(vocab) == len(tokens)
        merges = [(tokens[left], tokens[right]) for left, right in pairs]
        return JsonTokenizer(serialize_bpe(vocab, merges, self.pattern).encode(), vocab_size=len(tokens))


def fit_merges(
    sample: Partition,
    pattern: str | None,
    vocab_size: int | None,
    store: Store,
    sharded: ShardedText | None = None,
) -> Merges:
    """Return plain BPE on `sample`, up to `vocab_size` types or, for None, until no pair is left.

    With `sharded`, the counts are the sum over its shards, which together hold `sample`.
    """
    regex = resolve_pattern(pattern)
    requested = _UNLIMITED if vocab_size is None else vocab_size - 256
    key_fields = {"sample": sample.sha256, "regex": regex, "version": FITTER_VERSION}
    key = compute_cache_key(key_fields | (sharded.build_key_fields(sample) if sharded else {}))
    namespace = f"cache/merges/{key}"
    for directory in sorted((store.root / namespace).glob("[!.]*")):
        if is_intact(directory):
            merges, limit = _read_merges(directory, regex)
            if len(merges) >= requested or len(merges) < limit:
                return merges.take_prefix(requested)
    limit = max(requested, _MIN_MERGE_LIMIT)

    def write_entry(directory: Path) -> None:
        if regex is None:
            merges = fit_plain(sample, regex, limit)
        else:
            merges = _fit_counts(
                load_counts(sample, sharded, Splitter.from_regex(regex), store), regex, limit
            )
        arrays = {name: getattr(merges, name) for name in ("pairs", "applied_counts", "byte_counts")}
        np.savez(directory / "merges.npz", limit=limit, **arrays)

    return _read_merges(store.get_or_build(namespace, {"limit": limit}, write_entry), regex)[0].take_prefix(
        requested
    )


def fit_plain(sample: Partition, regex: str | None, limit: int) -> Merges:
    """Return up to `limit` merges, bypassing the cache."""
    return _fit_counts(count_pretokens(sample, regex), regex, limit)


def _fit_counts(pretokens: Pretokens, regex: str | None, limit: int) -> Merges:
    tokens, counts = pretokens.to_symbols()
    del pretokens
    return Merges(*learn_merges(tokens, counts, BYTE_TYPES, limit), count_types(tokens, counts, 256), regex)


def _read_merges(directory: Path, regex: str | None) -> tuple[Merges, int]:
    with np.load(directory / "merges.npz") as stored:
        merges = Merges(stored["pairs"], stored["applied_counts"], stored["byte_counts"], regex)
        return merges, int(stored["limit"])
