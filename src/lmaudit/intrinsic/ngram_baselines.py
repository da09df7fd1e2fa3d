"""The unigram and bigram codes of a tokenizer, counted on the corpus and scored on other text."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
from numpy.typing import NDArray

from lmaudit.corpus import Corpus, Partition
from lmaudit.corpus.domains import DEFAULT_DOMAIN
from lmaudit.corpus.overlap import load_overlap
from lmaudit.intrinsic.bigram import BigramModel
from lmaudit.intrinsic.segmentation import NotApplicable
from lmaudit.specs import TokenizerSpec
from lmaudit.store import Store
from lmaudit.tokenization.build import BuiltTokenizer, build_tokenizer, draw_fitting_sample
from lmaudit.tokenization.code_length import compute_unigram_bits
from lmaudit.tokenization.encoded import Encoded, LossyError, encode
from lmaudit.tokenization.leakage import find_leakage, require_unseen
from lmaudit.tokenization.provenance import compute_fitted_fraction
from lmaudit.tokenization.round_trip import RoundTrip, RoundTripMismatch, round_trip

LOSSY = NotApplicable("the tokenizer is lossy, so its tokens are no code for the text")
MAX_OVERLAP = 0.05
_BATCH_BYTES = 1_000_000


@dataclass(frozen=True)
class CodeLengths:
    """The audit's three rates on `tok_val`, weighted by domain. A lossy tokenizer has no bits per byte."""

    tokens: int
    text_bytes: int
    unigram_bpb: float | None
    bigram_bpb: float | None
    tpb: float


class NgramBaselines:
    """The unigram is counted on the fitting sample, and the bigram on `lm_train`.

    That is the text that a language model learns from, and it is the same for every tokenizer.
    """

    def __init__(self, built: BuiltTokenizer, corpus: Corpus, store: Store) -> None:
        self.tokenizer, self._fitted_on, self._store = built.tokenizer, built.sample, store
        self.mismatch: RoundTripMismatch | None = None
        """The first round-trip mismatch in `tok_val`, the fitting sample or `lm_train`."""
        self.heldout = corpus.partition("tok_val")
        self.leakage = (
            find_leakage(self.tokenizer, self.heldout, corpus, store) if built.spec.is_external else None
        )
        """The evidence that the tokenizer was fitted on `tok_val`."""
        roles = corpus.manifest.partitions
        self._sample = draw_fitting_sample(built.spec, corpus) if roles["tok_fit"].documents else None
        self._train = corpus.partition("lm_train") if roles["lm_train"].documents else None
        stored = self._encode(self.heldout)
        self.heldout_ids = (
            RoundTrip(stored.ids, stored.offsets, stored.counts, [])
            if stored
            else round_trip(self.tokenizer, self.heldout)
        )
        self._sample_ids, self._train_ids = self._encode(self._sample), self._encode(self._train)

    @cached_property
    def heldout_domains(self) -> dict[str, tuple[Partition, RoundTrip]]:
        """The text and the encoding of each domain of `tok_val`. Empty if the corpus has no domains."""
        if list(self.heldout.domain_names) == [DEFAULT_DOMAIN]:
            return {}
        unweighted = self.heldout.with_weights(None)
        texts = {
            name: unweighted.select(unweighted.find_domain_rows(name)) for name in unweighted.domain_bytes
        }
        return {name: (text, round_trip(self.tokenizer, text)) for name, text in texts.items()}

    def split_weighted(self, text: Partition, encoded: RoundTrip) -> list[tuple[float, Partition, RoundTrip]]:
        """Return the parts of `text`, each with the factor that scales its bytes to its domain's weight."""
        if text is not self.heldout or text.weights is None or not self.heldout_domains:
            return [(1.0, text, encoded)]
        return [
            (float(text.document_weights[text.find_domain_rows(name)[0]]), *part)
            for name, part in self.heldout_domains.items()
        ]

    def count_types(self, text: Partition, encoded: RoundTrip) -> NDArray[np.float64]:
        """Return the count of each type in `text`, with every domain scaled to its weight."""
        return np.asarray(sum(factor * part.counts for factor, _, part in self.split_weighted(text, encoded)))

    def _is_heldout(self, text: Partition) -> bool:
        return text is self.heldout or any(text is domain for domain, _ in self.heldout_domains.values())

    def get_leakage_reason(self, text: Partition) -> NotApplicable | None:
        """Return why `text` is not held out from the tokenizer's fit, or None if it is."""
        if self._is_heldout(text):
            return (
                NotApplicable(f"the tokenizer was fitted on tok_val: {self.leakage}")
                if self.leakage
                else None
            )
        if self._fitted_on is None:
            fraction = compute_fitted_fraction(self.tokenizer, text, self._store)
        else:
            fraction = self._compute_overlap(text, self._fitted_on)
        if fraction > MAX_OVERLAP:
            return NotApplicable(f"over {MAX_OVERLAP:.0%} of the text is in the tokenizer's fitting sample")
        return None

    def compute_unigram_bpb(self, text: Partition, encoded: RoundTrip) -> float | NotApplicable:
        if reason := self._get_blank_reason("tok_fit", self._sample, text, encoded):
            return reason
        assert self._sample_ids is not None
        return float(
            compute_unigram_bits(self._sample_ids.counts) @ self.count_types(text, encoded) / text.text_bytes
        )

    def compute_bigram_bpb(self, text: Partition, encoded: RoundTrip) -> float | NotApplicable:
        if reason := self._get_blank_reason("lm_train", self._train, text, encoded):
            return reason
        parts = self.split_weighted(text, encoded)
        bits = sum(factor * self._bigram.compute_bits(part.ids, part.offsets) for factor, _, part in parts)
        return bits / text.text_bytes

    @cached_property
    def train_counts(self) -> NDArray[np.int64] | NotApplicable:
        """The count of each type in `lm_train`, which is defined for a lossy tokenizer too."""
        if self._train is None:
            return _report_missing_role("lm_train")
        if self._train_ids is not None:
            return self._train_ids.counts
        counts = np.zeros(self.tokenizer.vocab_size, np.int64)
        for batch in self._train.split_batches(_BATCH_BYTES):
            counts += np.bincount(
                np.concatenate(self.tokenizer.encode_documents(list(batch))), minlength=len(counts)
            )
        return counts

    @cached_property
    def _bigram(self) -> BigramModel:
        assert self._train_ids is not None
        return BigramModel.fit(self._train_ids.ids, self._train_ids.offsets, self.tokenizer.vocab_size)

    def _get_blank_reason(
        self, role: str, training_text: Partition | None, text: Partition, encoded: RoundTrip
    ) -> NotApplicable | None:
        if self.mismatch or encoded.mismatches:
            return LOSSY
        if training_text is None:
            return _report_missing_role(role)
        if not self._is_heldout(text) and self._compute_overlap(text, training_text) > MAX_OVERLAP:
            return NotApplicable(
                f"over {MAX_OVERLAP:.0%} of the text is also in {role}, so it is not held out"
            )
        return None

    def _compute_overlap(self, text: Partition, training_text: Partition) -> float:
        """Return the fraction of `text` that occurs in `training_text`, as long passages or documents."""
        training_hashes = set(training_text.list_document_hashes())
        repeated_bytes = text.document_bytes[
            [digest in training_hashes for digest in text.list_document_hashes()]
        ].sum()
        return max(
            load_overlap(text, training_text, self._store).share, float(repeated_bytes / text.text_bytes)
        )

    def _encode(self, text: Partition | None) -> Encoded | None:
        if text is None or self.mismatch:
            return None
        try:
            return encode(self.tokenizer, text, self._store)
        except LossyError as error:
            self.mismatch = error.mismatch
            return None


def _report_missing_role(role: str) -> NotApplicable:
    return NotApplicable(f"the corpus has no {role} to count tokens on")


def measure_code_lengths(spec: TokenizerSpec, corpus: Corpus, store: Store) -> CodeLengths:
    baselines = NgramBaselines(build_tokenizer(spec, corpus, store), corpus, store)
    if baselines.leakage:
        require_unseen(baselines.tokenizer, baselines.heldout, corpus, store)
    text, encoded = baselines.heldout, baselines.heldout_ids
    unigram_bpb, bigram_bpb = (
        None if isinstance(rate, NotApplicable) else rate
        for rate in (
            baselines.compute_unigram_bpb(text, encoded),
            baselines.compute_bigram_bpb(text, encoded),
        )
    )
    tpb = float(baselines.count_types(text, encoded).sum() / text.text_bytes)
    return CodeLengths(len(encoded.ids), text.text_bytes, unigram_bpb, bigram_bpb, tpb)
