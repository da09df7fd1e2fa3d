"""Shrinkage: BPE whose pairs are ranked on two streams of the sample, mixed by `weight`."""

from typing import Any

import numpy as np

from lmaudit.corpus import Partition
from lmaudit.errors import UserError
from lmaudit.specs import TokenizerSpec
from lmaudit.tokenization.bpe.merges import Merges
from lmaudit.tokenization.code_length import compute_unigram_bits
from lmaudit.tokenization.kinds import Details, FitInput, Kind, build_key_fields
from lmaudit.tokenization.kinds.bpe import apply_stop
from lmaudit.tokenization.patterns import resolve_pattern
from lmaudit.tokenization.round_trip import round_trip
from lmaudit.tokenization.tokenizer import Tokenizer
lazy from lmaudit.tokenization.bpe.counting import Pretokens
lazy from lmaudit.tokenization.bpe.merge_path import replay_counts
lazy from lmaudit.tokenization.bpe.pretokenize import count_pretokens
lazy from lmaudit.tokenization.bpe.trainer import BYTE_TYPES, Streams, count_types, learn_merges

FITTING_FRACTION = 0.395
WEIGHTS = (0.0, 0.25, 0.5, 0.75, 1.0)


def validate_weight(spec: TokenizerSpec) -> None:
    if spec.weight is not None and abs(spec.weight * 20 - round(spec.weight * 20)) > 1e-9:
        raise ValueError(f"tokenizer.weight={spec.weight} is not valid: it must be a multiple of 0.05")


def build_shrinkage_key_fields(inputs: FitInput) -> dict[str, Any]:
    selection = {"tok_val": inputs.corpus.hashes["tok_val"]} if inputs.spec.weight is None else {}
    return build_key_fields(inputs) | selection


def fit_best_weight(inputs: FitInput) -> tuple[Tokenizer, Details]:
    """Fit at `spec.weight`, or if that is None at the one of `WEIGHTS` with the least BPB on `tok_val`."""
    spec = inputs.spec
    fitting, scoring = split_streams(inputs.sample)
    weights = WEIGHTS if spec.weight is None else (spec.weight,)
    held_out = inputs.corpus.partition("tok_val") if spec.weight is None else None
    regex = resolve_pattern(spec.pattern)
    fits = {weight: fit_shrinkage(fitting, scoring, weight, regex, spec.vocab_size) for weight in weights}
    details: dict[str, Any] = {"fitting_bytes": fitting.text_bytes, "scoring_bytes": scoring.text_bytes}
    weight = weights[0]
    if held_out is not None:
        bpb = {weight: _compute_unigram_bpb(merges, held_out) for weight, merges in fits.items()}
        weight = min(bpb, key=bpb.__getitem__)
        details["unigram_bpb_by_weight"] = bpb
    return apply_stop(fits[weight], spec, details | {"weight": weight})


def split_streams(sample: Partition) -> tuple[Partition, Partition]:
    """Return the fitting and scoring streams, split at the document boundary nearest `FITTING_FRACTION`."""
    if len(sample) < 2:
        raise UserError(
            "Shrinkage needs two documents, one for each stream, and the fitting sample is a single one. "
            "Raise tokenizer.fit_bytes, or set corpus.document=paragraph."
        )
    boundaries = np.cumsum(sample.document_bytes[:-1])
    boundary = int(np.abs(boundaries - FITTING_FRACTION * sample.text_bytes).argmin()) + 1
    return sample.select(slice(boundary)), sample.select(slice(boundary, None))


def fit_shrinkage(
    fitting: Partition, scoring: Partition, weight: float, regex: str | None, vocab_size: int
) -> Merges:
    """Rank the fitting stream's pairs by (1 - w) x count per byte there + w x count per byte in scoring."""
    first, second = (count_pretokens(stream, regex) for stream in (fitting, scoring))
    tokens, counts = Pretokens(
        np.concatenate((first.text, second.text)),
        np.concatenate((first.offsets[:-1], second.offsets + len(first.text))),
        np.concatenate((first.counts, second.counts)),
    ).to_symbols()
    # Scaled by 20 and by both sizes, weighted counts are integers, so ties are exact.
    twentieths = round(20 * weight)
    streams = Streams(
        len(first.text) + len(first.counts),
        (20 - twentieths) * scoring.text_bytes,
        twentieths * fitting.text_bytes,
    )
    learned = learn_merges(tokens, counts, BYTE_TYPES, vocab_size - 256, streams)
    return Merges(*learned, count_types(tokens, counts, 256), regex)


def _compute_unigram_bpb(merges: Merges, held_out: Partition) -> float:
    bits = compute_unigram_bits(replay_counts(merges, len(merges)))
    return float(bits[round_trip(merges.to_tokenizer(), held_out).ids].sum()) / held_out.text_bytes


KIND = Kind(
    fit=fit_best_weight,
    build_key_fields=build_shrinkage_key_fields,
    shared_settings={"pattern", "stop", "weight"},
    validate=validate_weight,
)
