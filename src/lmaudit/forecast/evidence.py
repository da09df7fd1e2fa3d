"""What each held-out document costs under a tokenizer: in tokens, and in bits of two n-gram models."""

from pathlib import Path
from typing import Literal, get_args

import numpy as np
from numpy.typing import NDArray

from lmaudit.corpus import Partition
from lmaudit.intrinsic.bigram import BigramModel
from lmaudit.store import Store
from lmaudit.tokenization import Tokenizer, encode
from lmaudit.tokenization.code_length import compute_unigram_bits
from lmaudit.tokenization.round_trip import round_trip

Feature = Literal["tokens", "unigram", "bigram"]
FEATURES: tuple[Feature, ...] = get_args(Feature)
MAX_COUNTED_BYTES = 30_000_000
"""The most text that the n-grams are counted on: the largest size in the backtest."""
_VERSION = 1


def measure_evidence(
    tokenizer: Tokenizer, counted: Partition, held_out: Partition, store: Store
) -> dict[Feature, NDArray[np.float64]]:
    """Return each feature's total for each document of `held_out`, with n-grams counted on `counted`."""

    def build(directory: Path) -> None:
        # Only the scored text must round-trip for its bits to be a code length.
        training, scored = round_trip(tokenizer, counted), encode(tokenizer, held_out, store)
        ids, starts = scored.ids.astype(np.int64), scored.offsets[:-1]
        contexts = np.roll(ids, 1)
        contexts[starts] = tokenizer.vocab_size
        bigram = BigramModel.fit(training.ids, training.offsets, tokenizer.vocab_size)
        by_token = [
            np.ones(len(ids)),
            compute_unigram_bits(training.counts)[ids],
            -np.log2(bigram.compute_probabilities(contexts, ids)),
        ]
        np.save(directory / "evidence.npy", np.add.reduceat(by_token, starts, axis=1))

    key_fields = {
        "tokenizer": tokenizer.sha256,
        "texts": [counted.sha256, held_out.sha256],
        "version": _VERSION,
    }
    directory = store.get_or_build("cache/evidence", key_fields, build)
    return dict(zip(FEATURES, np.load(directory / "evidence.npy"), strict=True))
