"""Choose a vocabulary size by two-part description length, beside three other points on the merge path."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from lmaudit.corpus import Corpus, Partition
from lmaudit.errors import UserError
from lmaudit.progress import format_bytes, log
from lmaudit.specs import CorpusSpec, TokenizerSpec
from lmaudit.store import Store, compute_cache_key
from lmaudit.tokenization.bpe.merges import Merges, fit_merges
from lmaudit.tokenization.build import draw_fitting_sample
from lmaudit.tokenization.code_length import compute_unigram_bits
from lmaudit.tokenization.round_trip import RoundTrip, round_trip
lazy from lmaudit.intrinsic.heldout import compute_heldout_bits
lazy from lmaudit.intrinsic.occam import (
    OccamBound,
    build_occam_grid,
    compute_occam_bound,
    compute_occam_limit,
)
lazy from lmaudit.tokenization.bpe.merge_path import (
    MdlCurve,
    compute_mdl_curve,
    count_merges_before,
    replay_counts,
)

# `dataclass` evaluates annotations, which would resolve the lazy imports and load Numba. Aliases defer that.
type _Curve = MdlCurve
type _Bound = OccamBound

CAVEAT = (
    "MDL picks a size for the fitting text, not for a language model. In the published audit, a tiny model "
    "was about 0.1 BPB worse at MDL's pick than at its own best size."
)


@dataclass(frozen=True, eq=False)
class MdlAnalysis:
    name: str
    corpus: CorpusSpec
    key: str
    """A hash of the pattern, the fitting sample and `tok_val`."""
    fit_bytes: int
    curve: _Curve
    count_two_vocab: int
    heldout_bpb: NDArray[np.float64] | None
    """Unigram BPB on `tok_val` after each number of merges; None if the corpus has no `tok_val`."""
    occam_grid: tuple[_Bound, ...]
    checked_vocabs: tuple[int, ...]
    """The sizes at which encoding the text again gave the replayed counts."""

    @property
    def mdl_vocab(self) -> int:
        return 256 + self.curve.best_merge_count

    @property
    def heldout_vocab(self) -> int | None:
        return None if self.heldout_bpb is None else 256 + int(np.argmin(self.heldout_bpb))

    @property
    def occam(self) -> OccamBound:
        """The smallest bound in `occam_grid`."""
        return min(self.occam_grid, key=lambda bound: bound.bpb)

    @property
    def occam_at_mdl(self) -> OccamBound:
        mdl_vocab = self.mdl_vocab
        return next(bound for bound in self.occam_grid if bound.vocab_size == mdl_vocab)

    def summary(self) -> dict[str, Any]:
        """Return every result except `curve`, as JSON values."""
        best = self.curve.best_merge_count
        return {
            "name": self.name,
            "fit_bytes": self.fit_bytes,
            "documents": self.occam.documents,
            "path_vocab": 255 + len(self.curve.tokens),
            "mdl_vocab": self.mdl_vocab,
            "mdl_tokens": int(self.curve.tokens[best]),
            "mdl_bits": float(self.curve.total_bits[best]),
            "mdl_bpb": float(self.curve.total_bits[best] / self.fit_bytes),
            "count_two_vocab": self.count_two_vocab,
            "heldout_vocab": self.heldout_vocab,
            "heldout_bpb": None if self.heldout_bpb is None else float(self.heldout_bpb.min()),
            "occam_vocab": self.occam.vocab_size,
            "occam_bound": self.occam.bpb,
            "occam_vacuous": self.occam.vacuous,
            "occam_bound_at_mdl": self.occam_at_mdl.bpb,
            "occam_grid": [{"vocab_size": bound.vocab_size, "bound": bound.bpb} for bound in self.occam_grid],
            "checked_vocabs": list(self.checked_vocabs),
            "caveat": CAVEAT,
        }


def require_merge_path(spec: TokenizerSpec) -> None:
    if spec.kind != "bpe":
        raise UserError(
            f"MDL follows the merges of plain BPE fitted here, and {spec.name} is of the kind {spec.kind}. "
            "Choose tokenizer=raw, gpt2, gpt4 or attach, or set tokenizer.pattern on one of them."
        )


def analyse_mdl(spec: TokenizerSpec, corpus: Corpus, store: Store) -> MdlAnalysis:
    """Return the analysis of the complete merge path; `spec.vocab_size` and `spec.stop` are ignored."""
    require_merge_path(spec)
    sample = draw_fitting_sample(spec, corpus)
    log.info("Following the merge path of %s on %s", spec.name, format_bytes(sample.text_bytes))
    merges = fit_merges(sample, spec.pattern, None, store)

    # These three load Numba, which the other metrics do without.
    curve = compute_mdl_curve(merges)
    heldout = corpus.partition("tok_val") if corpus.manifest.partitions["tok_val"].documents else None
    heldout_bpb = None if heldout is None else compute_heldout_bits(merges, heldout) / heldout.text_bytes
    max_merges = max(compute_occam_limit(merges), curve.best_merge_count)
    # The counts at `max_merges` determine all earlier applied counts, so they verify smaller sizes too.
    verified_merge_counts = sorted({curve.best_merge_count, max_merges})
    for k in verified_merge_counts:
        encoded = _verify_replay(merges.take_prefix(k), sample, int(curve.tokens[k]), heldout, heldout_bpb)
    merge_counts = sorted({*build_occam_grid(max_merges), curve.best_merge_count})
    return MdlAnalysis(
        name=spec.name,
        corpus=corpus.spec,
        key=compute_cache_key(
            {"regex": merges.pattern, "sample": sample.sha256, "val": corpus.hashes["tok_val"]}
        ),
        fit_bytes=sample.text_bytes,
        curve=curve,
        count_two_vocab=256 + count_merges_before(merges, 2),
        heldout_bpb=heldout_bpb,
        occam_grid=tuple(
            compute_occam_bound(merges.take_prefix(max_merges), k, encoded, sample.document_bytes)
            for k in merge_counts
        ),
        checked_vocabs=tuple(256 + k for k in verified_merge_counts),
    )


def _verify_replay(
    merges: Merges,
    sample: Partition,
    tokens: int,
    heldout: Partition | None,
    heldout_bpb: NDArray[np.float64] | None,
) -> RoundTrip:
    """Return `sample` encoded without a cache. Raise UserError if it contradicts the replayed counts."""
    tokenizer, counts = merges.to_tokenizer(), replay_counts(merges, len(merges))
    encoded = round_trip(tokenizer, sample)
    agrees = not encoded.mismatches and len(encoded.ids) == tokens and np.array_equal(encoded.counts, counts)
    if agrees and heldout is not None and heldout_bpb is not None:
        heldout_encoded = round_trip(tokenizer, heldout)
        bpb = compute_unigram_bits(counts)[heldout_encoded.ids].sum() / heldout.text_bytes
        agrees = not heldout_encoded.mismatches and abs(bpb - heldout_bpb[len(merges)]) < 1e-8
    if not agrees:
        raise UserError(
            f"At {merges.vocab_size:,} types, encoding the text again does not give the replayed counts, so "
            "no curve is reported. This is a fault in lmaudit or in the tokenizers library; please report it."
        )
    return encoded
