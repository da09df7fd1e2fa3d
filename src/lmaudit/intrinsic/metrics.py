"""Every intrinsic metric of one tokenizer on one text."""

import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np
from numpy.typing import NDArray

from lmaudit.corpus import Partition
from lmaudit.intrinsic.distribution import compute_renyi_entropy
from lmaudit.intrinsic.ngram_baselines import NgramBaselines
from lmaudit.intrinsic.segmentation import (
    Groups,
    NotApplicable,
    compute_digits_per_token,
    count_words,
    describe_digit_grouping,
    is_partial_character,
    segment_numbers,
)
from lmaudit.specs.intrinsic import IntrinsicSpec
from lmaudit.tokenization.round_trip import RoundTrip

_HELD_OUT_SCORES = (
    *("tpb", "bytes_per_token", "fertility", "unigram_bpb", "bigram_bpb"),
    *("renyi_efficiency", "renyi_efficiency_vocab"),
)
"""The metrics that a fit on the measured text would bias."""
_WORD_COUNTS = WeakKeyDictionary[Partition, int | NotApplicable]()
"""A cache: the count is the same for every tokenizer."""


@dataclass(frozen=True)
class Metrics:
    """A metric is None where it is undefined, and `blank` then gives the reason under its name."""

    tokens: int
    bytes: int
    tpb: float | None
    bytes_per_token: float | None
    unigram_bpb: float | None
    bigram_bpb: float | None
    renyi_efficiency: float | None
    """Rényi entropy over log2 of the types that occur, as tokenization-scorer has it."""
    renyi_efficiency_vocab: float | None
    """The same entropy over log2 V."""
    used_types: int
    vocab_use: float
    rare_types: int | None
    rare_type_rate: float | None
    """The fraction of the vocabulary that is rare in `lm_train`."""
    rare_token_rate: float | None
    """The fraction of this text's tokens that are of a rare type."""
    fertility: float | None
    split_character_rate: float | None
    """The fraction of tokens that start or end inside a UTF-8 character."""
    digits_per_token: float | None
    digit_grouping: str | None
    unknown_rate: float | None
    round_trip_rate: float
    """The fraction of documents that decode to their own bytes."""
    lossy: bool
    loss: str | None
    """The location of the first round-trip mismatch, with the text there."""
    loss_location: str | None
    """`loss` without the text."""
    blank: dict[str, str]


def compute_metrics(
    baselines: NgramBaselines, text: Partition, encoded: RoundTrip, settings: IntrinsicSpec
) -> Metrics:
    """Return the metrics of `text`. In every rate, each domain of a mixture is scaled to its weight."""
    tokenizer, parts = baselines.tokenizer, baselines.split_weighted(text, encoded)
    counts = baselines.count_types(text, encoded)
    tokens, words = float(counts.sum()), _count_weighted_words(parts)
    used = np.flatnonzero(counts).tolist()
    numbers = defaultdict[Groups, float](float)
    for factor, _, part in parts:
        for groups, count in segment_numbers(part, tokenizer.token_bytes).items():
            numbers[groups] += factor * count
    partial_character_ids = [index for index in used if is_partial_character(tokenizer.token_bytes[index])]
    # The row for `tok_val` also reports mismatches in the fitting sample and `lm_train`.
    loss = baselines.mismatch if text is baselines.heldout else next(iter(encoded.mismatches), None)
    values: dict[str, Any] = {
        "tokens": len(encoded.ids),
        "bytes": text.text_bytes,
        "tpb": tokens / text.text_bytes,
        "bytes_per_token": _divide_by_tokens(text.text_bytes, counts),
        "unigram_bpb": baselines.compute_unigram_bpb(text, encoded),
        "bigram_bpb": baselines.compute_bigram_bpb(text, encoded),
        "renyi_efficiency": _compute_efficiency(counts, settings.renyi_order, len(used)),
        "renyi_efficiency_vocab": _compute_efficiency(counts, settings.renyi_order, len(counts)),
        "used_types": len(used),
        "vocab_use": len(used) / len(counts),
        **_compute_rarity(baselines, counts, settings.rare_below),
        "fertility": words if isinstance(words, NotApplicable) else tokens / words,
        "split_character_rate": _divide_by_tokens(counts[partial_character_ids].sum(), counts),
        "digits_per_token": compute_digits_per_token(numbers),
        "digit_grouping": describe_digit_grouping(numbers),
        "unknown_rate": _divide_by_tokens(
            0 if tokenizer.unknown_id is None else counts[tokenizer.unknown_id], counts
        ),
        "round_trip_rate": 1 - len(encoded.mismatches) / len(text),
        "lossy": loss is not None,
        "loss": loss and str(loss),
        "loss_location": loss and f"{loss.origin}: from byte {loss.byte}",
    }
    if reason := baselines.get_leakage_reason(text):
        values |= {name: reason for name in _HELD_OUT_SCORES if not isinstance(values[name], NotApplicable)}
    blank = {name: value.reason for name, value in values.items() if isinstance(value, NotApplicable)}
    values.update(dict.fromkeys(blank))
    return Metrics(**values, blank=blank)


def _count_weighted_words(parts: Sequence[tuple[float, Partition, RoundTrip]]) -> float | NotApplicable:
    total = 0.0
    for factor, text, _ in parts:
        if text not in _WORD_COUNTS:
            _WORD_COUNTS[text] = count_words(text)
        if isinstance(words := _WORD_COUNTS[text], NotApplicable):
            return words
        total += factor * words
    return total


def _divide_by_tokens(amount: float, counts: NDArray[np.float64]) -> float | NotApplicable:
    return (
        float(amount / counts.sum()) if counts.any() else NotApplicable("the tokenizer drops the whole text")
    )


def _compute_efficiency(counts: NDArray[np.float64], order: float, types: int) -> float | NotApplicable:
    if types < 2 or not counts.any():
        return NotApplicable("fewer than two types occur")
    return compute_renyi_entropy(counts, order) / math.log2(types)


def _compute_rarity(
    baselines: NgramBaselines, counts: NDArray[np.float64], rare_below: int
) -> dict[str, Any]:
    names = ("rare_types", "rare_type_rate", "rare_token_rate")
    if isinstance(baselines.train_counts, NotApplicable):
        return dict.fromkeys(names, baselines.train_counts)
    rare = baselines.train_counts < rare_below
    rates = (int(rare.sum()), float(rare.mean()), _divide_by_tokens(counts[rare].sum(), counts))
    return dict(zip(names, rates, strict=True))
