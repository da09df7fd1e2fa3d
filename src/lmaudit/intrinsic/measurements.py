"""Tokenizers side by side: on `tok_val`, on each text of a suite, and on one passage."""

from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass
from typing import Any

from lmaudit.corpus import Corpus, Partition
from lmaudit.errors import UserError
from lmaudit.intrinsic.distribution import compute_gini
from lmaudit.intrinsic.metrics import Metrics, compute_metrics
from lmaudit.intrinsic.ngram_baselines import NgramBaselines
from lmaudit.intrinsic.parallel import choose_reference_language, is_parallel, require_equal_lengths
from lmaudit.specs import CorpusSpec, TokenizerSpec
from lmaudit.specs.intrinsic import IntrinsicSpec
from lmaudit.store import Store, compute_cache_key
from lmaudit.tokenization.build import BuiltTokenizer, build_tokenizer
from lmaudit.tokenization.round_trip import round_trip
from lmaudit.tokenization.tokenizer import Tokenizer

PASSAGE_CHARACTERS = 400
SUITE_PASSAGE_CHARACTERS = 160


@dataclass(frozen=True)
class Segmentation:
    """The tokens of a passage under one tokenizer, and whether they round-trip."""

    tokens: list[bytes]
    exact: bool


@dataclass(frozen=True)
class MetricsRow:
    built: BuiltTokenizer
    metrics: Metrics
    """On `tok_val`."""
    segmentation: Segmentation
    domains: dict[str, Metrics]
    """On each domain of `tok_val`, and then on each text of the suite."""
    weights: dict[str, float]
    """The weight in `metrics` of each domain of `tok_val`."""
    domain_segmentations: dict[str, Segmentation]
    parity: dict[str, float]
    """A language's tokens over the reference's, where both round-trip. Empty unless the suite is parallel."""

    @property
    def name(self) -> str:
        return self.built.spec.name

    @property
    def gini(self) -> float | None:
        """The Gini coefficient of the suite's token counts; None if any text fails the round trip."""
        if not self.parity or len(self.parity) < len(self.domains) - len(self.weights):
            return None
        return compute_gini([self.domains[name].tokens for name in self.parity])

    def summary(self) -> dict[str, Any]:
        return {
            "name": self.name,
            "path": str(self.built.tokenizer.path),
            "vocab_size": self.built.tokenizer.vocab_size,
            "fit_bytes": self.built.fit_bytes,
            **asdict(self.metrics),
            "gini": self.gini,
            "domains": {
                name: asdict(metrics) | {"parity": self.parity.get(name), "weight": self.weights.get(name)}
                for name, metrics in self.domains.items()
            },
        }


@dataclass(frozen=True)
class Measurements:
    key: str
    """A hash of the tokenizers, the texts and the settings."""
    settings: IntrinsicSpec
    rows: list[MetricsRow]
    reference: str | None
    """The language that parity is relative to; None unless the suite is parallel."""
    corpus: CorpusSpec

    def summary(self) -> dict[str, Any]:
        """Return JSON values. With one row, its metrics are also at the top level."""
        rows = [row.summary() for row in self.rows]
        return (rows[0] if len(rows) == 1 else {}) | {
            "renyi_order": self.settings.renyi_order,
            "renyi_normalization": "log2 of the types that occur; renyi_efficiency_vocab: log2 of vocab_size",
            "rare_below": self.settings.rare_below,
            "parallel": self.reference is not None,
            "reference": self.reference,
            "rows": rows,
        }


def measure_tokenizers(
    specs: Sequence[TokenizerSpec],
    corpus: Corpus,
    store: Store,
    suite: Mapping[str, Partition] | None = None,
    settings: IntrinsicSpec | None = None,
) -> Measurements:
    """Return one row of metrics for each of `specs`. A lossy tokenizer's row has no code lengths."""
    suite, settings = suite or {}, settings or IntrinsicSpec()
    heldout = corpus.partition("tok_val")
    reference = _resolve_reference(suite, settings)
    # Load external tokenizers first, so that a wrong path or Hub id fails before any fit.
    order = sorted(specs, key=lambda spec: spec.is_fitted)
    builds = {spec: build_tokenizer(spec, corpus, store) for spec in order}
    prefix = "tok_val/" if suite else ""  # A corpus and a suite can use the same domain names.
    weights = {prefix + name: weight for name, weight in heldout.domain_weights.items()}
    passage = settings.passage or _extract_passage(heldout, PASSAGE_CHARACTERS)
    passages = {name: _extract_passage(text, SUITE_PASSAGE_CHARACTERS) for name, text in suite.items()}

    def measure_row(built: BuiltTokenizer) -> MetricsRow:
        baselines, tokenizer = NgramBaselines(built, corpus, store), built.tokenizer
        domains = {
            name: compute_metrics(baselines, text, round_trip(tokenizer, text), settings)
            for name, text in suite.items()
        }
        corpus_domains = {
            prefix + name: compute_metrics(baselines, text, encoded, settings)
            for name, (text, encoded) in baselines.heldout_domains.items()
        }
        return MetricsRow(
            built,
            metrics=compute_metrics(baselines, baselines.heldout, baselines.heldout_ids, settings),
            segmentation=_segment_passage(tokenizer, passage),
            domains=corpus_domains | domains,
            weights={name: weights.get(name, 0.0) for name in corpus_domains},
            domain_segmentations={name: _segment_passage(tokenizer, text) for name, text in passages.items()},
            parity=_compute_parity(domains, reference),
        )

    cache_key_fields = {
        "tokenizers": [[spec.model_dump(mode="json"), builds[spec].tokenizer.sha256] for spec in specs],
        "texts": [corpus.hashes, {name: text.sha256 for name, text in suite.items()}],
        "domains": [heldout.hash_domains(), weights],
        "settings": settings.model_dump(mode="json"),
    }
    return Measurements(
        compute_cache_key(cache_key_fields),
        settings,
        [measure_row(builds[spec]) for spec in specs],
        reference,
        corpus.spec,
    )


def _resolve_reference(suite: Mapping[str, Partition], settings: IntrinsicSpec) -> str | None:
    if empty := [name for name, text in suite.items() if not text.text_bytes]:
        raise UserError(f"The suite has no text for {', '.join(empty)}. Fill or remove that file.")
    if settings.parallel is False:
        return None
    if (settings.parallel or settings.reference) and len(suite) < 2:
        raise UserError("Parity needs suite=DIR, with the same text in two or more files, one a language.")
    if settings.parallel:
        require_equal_lengths(suite)
    if settings.parallel or is_parallel(suite):
        return choose_reference_language(list(suite), settings.reference)
    if settings.reference:
        raise UserError(
            "reference needs a parallel suite, and these files do not line up. "
            "If they are translations of one text, add parallel=true."
        )
    return None


def _compute_parity(domains: Mapping[str, Metrics], reference: str | None) -> dict[str, float]:
    if reference is None or domains[reference].lossy:
        return {}
    return {
        name: metrics.tokens / domains[reference].tokens
        for name, metrics in domains.items()
        if not metrics.lossy
    }


def _extract_passage(text: Partition, characters: int) -> str:
    """Return at most `characters` of the first non-blank document, ending at a word boundary if possible."""
    document = next((document for document in text if document.strip()), text[0])
    end = document.rfind(" ", characters * 3 // 4, characters) if len(document) > characters else -1
    return document[: characters if end < 0 else end]


def _segment_passage(tokenizer: Tokenizer, passage: str) -> Segmentation:
    encoded = round_trip(tokenizer, Partition.from_texts([passage], source="passage"))
    return Segmentation(
        [tokenizer.token_bytes[index] for index in encoded.ids.tolist()], not encoded.mismatches
    )
