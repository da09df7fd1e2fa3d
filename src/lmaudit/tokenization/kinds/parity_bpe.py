"""Parity-aware BPE: each merge comes from the domain of the sample that is compressed worst so far."""

from dataclasses import replace
from typing import Any, Literal

from lmaudit.corpus import Partition
from lmaudit.progress import log
from lmaudit.specs import TokenizerSpec
from lmaudit.specs.base import Whole
from lmaudit.specs.tokenizer import KindSettings
from lmaudit.tokenization.bpe.merges import Merges, fit_merges
from lmaudit.tokenization.kinds import Details, FitInput, Kind, build_key_fields
from lmaudit.tokenization.patterns import resolve_pattern
from lmaudit.tokenization.tokenizer import Tokenizer
lazy from lmaudit.tokenization.bpe.pretokenize import count_pretokens
lazy from lmaudit.tokenization.parity_trainer import learn_parity_merges

Unit = Literal["byte", "character", "document"]


class ParitySettings(KindSettings):
    unit: Unit = "byte"
    """The worst domain has the most tokens per unit. `document` is for parallel text."""
    global_merges: Whole = 0
    """The number of initial merges that are plain BPE on the whole sample."""


def validate_global_merges(spec: TokenizerSpec) -> None:
    if (count := ParitySettings.parse(spec.model_extra or {}).global_merges) > spec.vocab_size - 256:
        raise ValueError(
            f"tokenizer.global_merges={count} is above the {spec.vocab_size - 256} merges of "
            f"tokenizer.vocab_size={spec.vocab_size}. Lower the first or raise the second."
        )


def build_parity_key_fields(inputs: FitInput) -> dict[str, Any]:
    return build_key_fields(inputs) | {"domains": inputs.sample.hash_domains()}


def fit_parity_bpe(inputs: FitInput) -> tuple[Tokenizer, Details]:
    spec, sample = inputs.spec, inputs.sample
    regex, settings = resolve_pattern(spec.pattern), ParitySettings.parse(spec.model_extra or {})
    domains = {name: sample.select(sample.find_domain_rows(name)) for name in sample.domain_bytes}
    if len(domains) == 1:
        log.warning("The fitting sample has one domain, so parity_bpe is plain BPE. Set corpus.domain_by.")
    initial = replace(Merges.create_empty(), pattern=regex)
    if settings.global_merges:
        initial = fit_merges(sample, spec.pattern, 256 + settings.global_merges, inputs.store)
    sizes = [_count_units(text, settings.unit) for text in domains.values()]
    pretokens = [count_pretokens(text, regex) for text in domains.values()]
    merges, merge_counts, token_counts = learn_parity_merges(pretokens, sizes, initial, spec.vocab_size - 256)
    return merges.to_tokenizer(), {
        "merges_by_domain": dict(zip(domains, merge_counts.tolist(), strict=True)),
        "tokens_per_unit": dict(zip(domains, (token_counts / sizes).tolist(), strict=True)),
    }


def _count_units(text: Partition, unit: Unit) -> int:
    if unit == "character":
        return sum(map(len, text))
    return text.text_bytes if unit == "byte" else len(text)


KIND = Kind(
    fit=fit_parity_bpe,
    build_key_fields=build_parity_key_fields,
    settings=ParitySettings,
    shared_settings={"pattern"},
    validate=validate_global_merges,
)
