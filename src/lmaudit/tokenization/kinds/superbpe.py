"""SuperBPE: BPE within `pattern` up to `transition_size` types, and then within `second_pattern`."""

from dataclasses import replace
from itertools import pairwise

import numpy as np

from lmaudit.corpus import Partition
from lmaudit.specs import TokenizerSpec
from lmaudit.specs.tokenizer import KindSettings
from lmaudit.tokenization.bpe.merges import Merges, fit_merges
from lmaudit.tokenization.kinds import Details, FitInput, Kind
from lmaudit.tokenization.kinds.bpe import apply_stop
from lmaudit.tokenization.patterns import SECOND_STAGE_PATTERNS, resolve_pattern
from lmaudit.tokenization.round_trip import round_trip
from lmaudit.tokenization.tokenizer import Tokenizer
lazy from lmaudit.tokenization.bpe.counting import Pretokens
lazy from lmaudit.tokenization.bpe.pretokenize import count_pretokens
lazy from lmaudit.tokenization.bpe.trainer import count_types, learn_merges


class SuperBpeSettings(KindSettings):
    second_pattern: str | None = None
    """The pretokenization after the transition and when encoding: a name or a regex. Null is `raw`."""


def validate_transition(spec: TokenizerSpec) -> None:
    if spec.transition_size is not None and spec.transition_size > spec.vocab_size:
        raise ValueError(
            f"tokenizer.transition_size={spec.transition_size} is above "
            f"tokenizer.vocab_size={spec.vocab_size}. Lower the first or raise the second."
        )


def fit_superbpe(inputs: FitInput) -> tuple[Tokenizer, Details]:
    spec = inputs.spec
    second_pattern = SuperBpeSettings.parse(spec.model_extra or {}).second_pattern
    regex = SECOND_STAGE_PATTERNS.get(second_pattern or "") or resolve_pattern(second_pattern)
    transition_size = spec.transition_size or max(256, spec.vocab_size * 9 // 10)
    first_stage = fit_merges(inputs.sample, spec.pattern, transition_size, inputs.store)
    merges = continue_unsplit(first_stage, inputs.sample, spec.vocab_size, regex)
    return apply_stop(merges, spec, {"transition_size": first_stage.vocab_size})


def continue_unsplit(
    first_stage: Merges, sample: Partition, vocab_size: int, regex: str | None = None
) -> Merges:
    """Return `first_stage` extended to `vocab_size` by merges within the pretokens of `regex`.

    The result has only that pattern, so the second stage starts from the first stage's encoding of those
    pretokens, or of whole documents for None. That keeps encoding equal to replaying the list.
    """
    unsplit = replace(first_stage, pattern=None).to_tokenizer()
    repeats = np.ones(len(sample), np.int64)
    if regex is not None:
        pretokens = count_pretokens(sample, regex)
        spans, repeats = pairwise(pretokens.offsets.tolist()), pretokens.counts
        sample = Partition.from_texts(str(pretokens.text[start:end].data, "utf-8") for start, end in spans)
    encoded = round_trip(unsplit, sample)
    tokens, counts = Pretokens(encoded.ids, encoded.offsets, repeats).to_symbols()
    # A type was created once for each remaining occurrence and each use in a later merge.
    creation_counts = count_types(tokens, counts, first_stage.vocab_size).tolist()
    for new, (left, right) in reversed(list(enumerate(first_stage.pairs.tolist(), 256))):
        creation_counts[left] += creation_counts[new]
        creation_counts[right] += creation_counts[new]
    type_bytes = list(map(len, unsplit.token_bytes))
    pairs, applied_counts = learn_merges(tokens, counts, type_bytes, vocab_size - first_stage.vocab_size)
    applied_counts = np.concatenate((np.array(creation_counts[256:], np.int64), applied_counts))
    return Merges(np.concatenate((first_stage.pairs, pairs)), applied_counts, first_stage.byte_counts, regex)


KIND = Kind(
    fit=fit_superbpe,
    settings=SuperBpeSettings,
    shared_settings={"pattern", "stop", "transition_size"},
    validate=validate_transition,
)
