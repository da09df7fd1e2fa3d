"""Byte-level BPE within the pretokens of `pattern`."""

from lmaudit.specs import TokenizerSpec
from lmaudit.tokenization.bpe.merges import Merges, fit_merges
from lmaudit.tokenization.bpe.stored_counts import Splitter
from lmaudit.tokenization.kinds import Details, FitInput, Kind
from lmaudit.tokenization.patterns import resolve_pattern
from lmaudit.tokenization.tokenizer import Tokenizer
lazy from lmaudit.tokenization.bpe.merge_path import count_mdl_merges, count_merges_before


def fit_bpe(inputs: FitInput) -> tuple[Tokenizer, Details]:
    spec = inputs.spec
    if not spec.is_fitted:
        return Merges.create_empty().to_tokenizer(), {}
    vocab_size = None if spec.stop == "mdl" else spec.vocab_size
    merges = fit_merges(inputs.sample, spec.pattern, vocab_size, inputs.store, inputs.sharded)
    return apply_stop(merges, spec, {})


def apply_stop(merges: Merges, spec: TokenizerSpec, details: Details) -> tuple[Tokenizer, Details]:
    """Truncate `merges` by the rule `spec.stop`, and add to `details` whether that removed any."""
    if spec.stop is None:
        return merges.to_tokenizer(), details
    count = count_mdl_merges(merges) if spec.stop == "mdl" else count_merges_before(merges, 1)
    return merges.take_prefix(count).to_tokenizer(), details | {"stopped": count < len(merges)}


KIND = Kind(
    fit=fit_bpe,
    shared_settings={"pattern", "stop"},
    supports_mdl=True,
    is_fitted=lambda spec: spec.vocab_size > 256 or spec.stop is not None,
    is_streamed=lambda spec: spec.pattern not in (None, "raw"),
    build_splitter=lambda spec, _: Splitter.from_regex(str(resolve_pattern(spec.pattern))),
)
