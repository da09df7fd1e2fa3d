"""The text of one fit: a sample of `tok_fit`, or under `fit_bytes=all` all text of that role."""

import numpy as np

from lmaudit.corpus import Corpus, Partition
from lmaudit.errors import UserError
from lmaudit.progress import format_bytes
from lmaudit.specs import TokenizerSpec
from lmaudit.specs.tokenizer import DEFAULT_FIT_BYTES, MAX_FIT_BYTES
from lmaudit.tokenization.bpe.stored_counts import ShardedText, compute_domain_factors


def draw_fitting_sample(spec: TokenizerSpec, corpus: Corpus) -> Partition:
    """Return whole documents of `tok_fit`, through the one that reaches `spec.fit_bytes`.

    For `all`, that is the largest sample whose domains have the fractions `corpus.fit_weights`.
    """
    if spec.fit_bytes == "all":
        text, weights = _select_all(corpus)[0], corpus.fit_weights
        sizes = [text.domain_bytes[name] / weight for name, weight in (weights or {}).items()]
        byte_count = round(min(sizes, default=text.text_bytes))
        if byte_count > MAX_FIT_BYTES and not spec.is_streamed:
            raise UserError(
                f"tokenizer.fit_bytes=all is {format_bytes(byte_count)} here. {spec.explain_size_limit()}"
            )
        return text.with_weights(weights).sample(byte_count, spec.sample)
    fit_partition = corpus.partition("tok_fit")
    if spec.fit_bytes is not None and spec.fit_bytes > fit_partition.text_bytes:
        raise UserError(
            f"tokenizer.fit_bytes={spec.fit_bytes} is more than the {fit_partition.text_bytes:,} bytes "
            "in tok_fit. Lower it, set it to all, add text, or raise corpus.bytes.tok_fit or "
            "corpus.shares.tok_fit."
        )
    return fit_partition.sample(
        spec.fit_bytes or min(DEFAULT_FIT_BYTES, fit_partition.text_bytes), spec.sample
    )


def uses_shards(spec: TokenizerSpec, corpus: Corpus) -> bool:
    """True if the fit adds up the counts of all text. A `stop` rule needs counts that are not scaled."""
    return spec.fit_bytes == "all" and spec.is_streamed and not (spec.stop and corpus.fit_weights)


def select_fitting_text(spec: TokenizerSpec, corpus: Corpus) -> tuple[Partition, ShardedText | None]:
    """Return the documents that the fit reads, and their shards if `uses_shards`."""
    if not uses_shards(spec, corpus):
        return draw_fitting_sample(spec, corpus), None
    text, shards = _select_all(corpus)
    if (weights := corpus.fit_weights) is None:
        return text.shuffle(0), ShardedText(shards, None)
    is_weighted = np.array([name in weights for name in text.domain_names])[text.domain_indices]
    factors = compute_domain_factors(text.domain_bytes, weights)
    return text.select(is_weighted).shuffle(0).with_weights(weights), ShardedText(shards, factors)


def _select_all(corpus: Corpus) -> tuple[Partition, list[Partition]]:
    corpus.require("tok_fit")
    text, shards = corpus.fitting_text.select_all()
    if missing := [name for name in corpus.fit_weights or () if name not in text.domain_bytes]:
        raise UserError(
            f"The domain '{missing[0]}' has a weight but no document in tok_fit. "
            f"The domains there are: {', '.join(text.domain_bytes)}."
        )
    return text, shards
