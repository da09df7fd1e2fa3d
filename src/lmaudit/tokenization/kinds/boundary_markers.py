"""Word-boundary markers, with optional case codes, on BPE or MinGram."""

import json
from collections import Counter
from typing import Any, Literal, Self

import numpy as np
from pydantic import Field, model_validator
lazy import regex

from lmaudit.corpus import Partition
from lmaudit.progress import open_progress_bar
from lmaudit.specs import TokenizerSpec
from lmaudit.specs.base import Positive
from lmaudit.tokenization.bpe.merges import Merges
from lmaudit.tokenization.bpe.stored_counts import Splitter, load_counts
from lmaudit.tokenization.hf_backend import CompiledTokenizer
from lmaudit.tokenization.kinds import Details, FitInput, Kind
from lmaudit.tokenization.kinds.mingram import MinGramSettings
from lmaudit.tokenization.markers import MarkedUnits, build_decoder_steps, build_normalizer, build_pattern
from lmaudit.tokenization.threads import map_batches
from lmaudit.tokenization.tokenizer import Tokenizer
lazy from lmaudit.tokenization.bpe.pretokenize import count_pretokens
lazy from lmaudit.tokenization.character_bpe import (
    build_fallback_tokenizer,
    fit_character_bpe,
    select_characters,
)
lazy from lmaudit.tokenization.mingram_trainer import fit_mingram_model

MAX_CAPITALS = 64
"""Each capital with a case code adds one pass over the text to the normalizer and to the decoder."""
MIN_CAPITAL_FRACTION = 1e-4
_CAPITAL = r"(?V1)[\p{Lu}&&[\p{Latin}\p{Cyrillic}\p{Greek}\p{Armenian}]&&[\x00-\u1fff]]"
_BATCH_BYTES = 1_000_000


class MarkerSettings(MinGramSettings):
    marked: MarkedUnits = "words"
    """`punctuation` marks words and punctuation; `digits` marks digits as well."""
    case_codes: bool = False
    algorithm: Literal["bpe", "mingram"] = "bpe"
    max_digits: Positive | None = Field(default=None, le=100)
    """The length of a group of digits, from the left. Null keeps a number in one pretoken."""

    @model_validator(mode="after")
    def _validate_overshoot(self) -> Self:
        if self.algorithm == "bpe" and self.overshoot != MinGramSettings().overshoot:
            raise ValueError("tokenizer.overshoot has no effect on BPE. Add tokenizer.algorithm=mingram.")
        return self


def parse_settings(spec: TokenizerSpec) -> MarkerSettings:
    return MarkerSettings.parse(spec.model_extra or {})


def build_splitter(settings: MarkerSettings, capitals: str = "") -> Splitter:
    normalizer, pattern = build_normalizer(settings.marked, capitals), build_pattern(settings.max_digits)
    return Splitter(
        [normalizer, pattern], lambda text: count_pretokens(normalize_documents(text, normalizer), pattern)
    )


def fit_boundary_markers(inputs: FitInput) -> tuple[Tokenizer, Details]:
    settings, vocab_size = parse_settings(inputs.spec), inputs.spec.vocab_size
    capitals = select_capitals(inputs.sample) if settings.case_codes else ""
    splitter = build_splitter(settings, capitals)
    normalizer, pattern = splitter.key
    pretokens = load_counts(inputs.sample, inputs.sharded, splitter, inputs.store)
    if settings.algorithm == "mingram":
        model = fit_mingram_model(pretokens, vocab_size, settings.overshoot)
    else:
        characters = select_characters(pretokens, vocab_size - 256)
        model = fit_character_bpe(pretokens, characters, vocab_size - 256 - len(characters)).build_model()
    tokenizer = build_fallback_tokenizer(model, pattern, normalizer, build_decoder_steps(capitals))
    return tokenizer, {"capitals": capitals} if capitals else {}


def select_capitals(sample: Partition) -> str:
    """Return the most frequent capitals whose lowercasing is invertible and keeps their length in UTF-8."""
    counts: Counter[str] = Counter()
    for document in sample:
        counts.update(regex.findall(_CAPITAL, document))
    min_count = MIN_CAPITAL_FRACTION * counts.total()
    capitals = [
        capital
        for capital, count in counts.most_common()
        if count >= min_count
        and capital.lower() != capital == capital.lower().upper()
        and len(capital.lower().encode()) == len(capital.encode())
    ]
    return "".join(sorted(capitals[:MAX_CAPITALS]))


def normalize_documents(sample: Partition, normalizer: dict[str, Any]) -> Partition:
    """tokenizers 1.x cannot run a normalizer alone, but with no merges the ids are the normalized bytes."""
    description = json.loads(Merges.create_empty().to_tokenizer().content) | {"normalizer": normalizer}
    backend = CompiledTokenizer(json.dumps(description))

    def normalize_batch(rows: slice) -> list[str]:
        batch = sample.select(rows)
        texts = [ids.astype(np.uint8).tobytes().decode() for ids in backend.encode(list(batch))]
        bar.update(batch.text_bytes)
        return texts

    with open_progress_bar("Marking", sample.text_bytes, "B") as bar:
        batches = map_batches(normalize_batch, sample.document_bytes, _BATCH_BYTES)
        return Partition.from_texts(text for texts in batches for text in texts)


KIND = Kind(
    fit=fit_boundary_markers,
    settings=MarkerSettings,
    # The capitals are selected on the whole sample, before any shard could be counted.
    is_streamed=lambda spec: not parse_settings(spec).case_codes,
    build_splitter=lambda spec, _: build_splitter(parse_settings(spec)),
)
