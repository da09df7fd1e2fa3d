"""The permanent record of a pass over `test`. It is written before the first score is computed."""

from datetime import datetime
from functools import cached_property
from pathlib import Path
from typing import Any, Literal, Self

import numpy as np
from pydantic import BaseModel, ConfigDict, ValidationError, model_validator

from lmaudit.analysis.claims import Claim
from lmaudit.analysis.effects import summarize_domain_effects
from lmaudit.analysis.statistics import paired_effect
from lmaudit.comparison.documents import ScoredDocuments
from lmaudit.comparison.intervals import PairedEffect
from lmaudit.comparison.ranking import Metric, PairedRanking
from lmaudit.errors import UserError
from lmaudit.store import Store, write_text


class DocumentTable(BaseModel):
    """The arguments of `ScoredDocuments.create` for the test text."""

    sizes: list[int]
    groups: list[int]
    domains: list[str] | None
    weights: dict[str, float] | None

    @cached_property
    def scored(self) -> ScoredDocuments:
        return ScoredDocuments.create(self.sizes, self.groups, self.domains, self.weights)


class Receipt(BaseModel):
    model_config = ConfigDict(frozen=True)

    format_version: Literal[1] = 1
    key: str
    """From `compute_claims_key`."""
    claims: tuple[Claim, ...]
    started: datetime
    finished: datetime | None = None
    role_sha256: str
    """The hash of `test` in the corpus's manifest, which can be compared without opening the text."""
    test_bytes: int
    document_hashes: tuple[str, ...]
    """The SHA-256 of each document that the pass scores. No other claims may be tested on any of them."""
    scores: dict[str, dict[Metric, float]] = {}
    """By model id. Each is saved as soon as it is known, and is never recomputed."""
    versions: dict[str, str]
    second_pass: bool = False
    """True if the pass was requested as a repeat, so its text does not count as unseen."""
    earlier_passes: tuple[str, ...] = ()
    """For a second pass, each overlap with text that was scored before."""
    documents: DocumentTable | None = None
    """None in receipts of 0.1.0 and 0.2.0."""
    document_bits: dict[str, dict[Metric, list[float]]] = {}
    """The bits behind `scores`, in the order of `document_hashes`."""

    @model_validator(mode="after")
    def _verify_scores(self) -> Self:
        coefficients = self.documents.scored.coefficients if self.documents else ()
        for model, bits in self.document_bits.items():
            totals = {metric: np.dot(values, coefficients) for metric, values in bits.items()}
            scores = self.scores.get(model, {})
            if totals.keys() != scores.keys() or any(abs(totals[key] - scores[key]) > 1e-9 for key in scores):
                raise ValueError("its scores do not match the bits of its documents")
        return self

    def measure_effect(self, claim: Claim, metric: Metric = "lm_bpb") -> PairedEffect | None:
        """Return the effect on `test`; None if `claim` was not admitted or the pass is unfinished."""
        if claim.not_admitted or not self.finished:
            return None
        if ranking := self._build_ranking(claim, metric):
            return ranking.measure_gap("first", "second").to_effect(list(claim.models))
        first, second = (
            {seed: self.scores[pair[side]][metric] for seed, pair in claim.models.items()} for side in (0, 1)
        )
        return paired_effect(first, second)

    def summarize_domains(self, claim: Claim) -> dict[str, dict[str, Any]]:
        ranking, complete = (
            self._build_ranking(claim, "lm_bpb"),
            self._build_ranking(claim, "lm_bpb_complete"),
        )
        if not (self.finished and ranking and complete) or claim.not_admitted:
            return {}
        return summarize_domain_effects(ranking, complete, list(claim.models))

    def _build_ranking(self, claim: Claim, metric: Metric) -> PairedRanking | None:
        pairs = claim.models.values()
        if not self.documents or any(model not in self.document_bits for pair in pairs for model in pair):
            return None
        bits = {
            name: np.array([self.document_bits[pair[side]][metric] for pair in pairs])
            for side, name in enumerate(("first", "second"))
        }
        return PairedRanking(bits, self.documents.scored, metric)

    def count_agreeing_seeds(self, claim: Claim) -> int | None:
        """Count the seeds with the claim's sign on `test` in its metric and in `lm_bpb_complete`."""
        effect, complete = (
            self.measure_effect(claim, claim.metric),
            self.measure_effect(claim, "lm_bpb_complete"),
        )
        return claim.count_agreeing_seeds(effect, complete) if effect and complete else None

    def list_failed_checks(self, claim: Claim) -> list[str] | None:
        """Return which of `signs` and `interval` failed on `test`; None if `claim` is not scored."""
        if (effect := self.measure_effect(claim, claim.metric)) is None:
            return None
        checks = {
            "signs": self.count_agreeing_seeds(claim) == len(claim.models),
            "interval": effect.excludes_zero and claim.sign * effect.mean > 0,
        }
        return [name for name, has_passed in checks.items() if not has_passed]

    def is_confirmed(self, claim: Claim) -> bool | None:
        failed = self.list_failed_checks(claim)
        return None if failed is None else not failed

    def get_path(self, store: Store) -> Path:
        return store.root / "receipts" / f"{self.key}.json"

    def save(self, store: Store) -> None:
        write_text(self.get_path(store), self.model_dump_json(indent=1))


def read_receipts(store: Store) -> list[Receipt]:
    """An unreadable receipt is an error, since it may list consumed documents."""
    receipts = []
    for path in sorted(store.root.glob("receipts/[!.]*.json")):
        try:
            receipts.append(Receipt.model_validate_json(path.read_bytes()))
        except ValidationError as error:
            raise UserError(
                f"The receipt {path} is damaged or from a newer lmaudit ({error.errors()[0]['msg']}), so "
                "the test documents that it used are unknown. Upgrade lmaudit, or restore the file."
            ) from None
    return receipts
