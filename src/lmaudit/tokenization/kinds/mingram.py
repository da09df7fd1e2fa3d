"""MinGram: a pruned BPE vocabulary that encodes each pretoken of `pattern` with the fewest tokens."""

from pydantic import Field

from lmaudit.specs.tokenizer import KindSettings
from lmaudit.tokenization.bpe.stored_counts import Splitter, load_counts
from lmaudit.tokenization.kinds import Details, FitInput, Kind
from lmaudit.tokenization.patterns import resolve_pattern
from lmaudit.tokenization.tokenizer import Tokenizer
lazy from lmaudit.tokenization.bpe.pretokenize import count_pretokens
lazy from lmaudit.tokenization.character_bpe import build_fallback_tokenizer
lazy from lmaudit.tokenization.mingram_trainer import fit_mingram_model


class MinGramSettings(KindSettings):
    overshoot: float = Field(default=1.15, ge=1, le=8)
    """The number of merges in the initial BPE, as a multiple of the number of learned types."""


def fit_mingram(inputs: FitInput) -> tuple[Tokenizer, Details]:
    spec = inputs.spec
    regex, settings = resolve_pattern(spec.pattern), MinGramSettings.parse(spec.model_extra or {})
    if regex is None:
        pretokens = count_pretokens(inputs.sample, None)
    else:
        pretokens = load_counts(inputs.sample, inputs.sharded, Splitter.from_regex(regex), inputs.store)
    model = fit_mingram_model(pretokens, spec.vocab_size, settings.overshoot)
    return build_fallback_tokenizer(model, regex), {}


KIND = Kind(
    fit=fit_mingram,
    settings=MinGramSettings,
    shared_settings={"pattern"},
    is_streamed=lambda spec: spec.pattern not in (None, "raw"),
    build_splitter=lambda spec, _: Splitter.from_regex(str(resolve_pattern(spec.pattern))),
)
