"""What the final test freezes: the sign of each paired effect, and the checkpoints behind it."""

from collections.abc import Iterable
from typing import Literal

from pydantic import BaseModel, ConfigDict

from lmaudit.analysis.effects import Comparison
from lmaudit.comparison.design import Measured
from lmaudit.comparison.intervals import PairedEffect
from lmaudit.comparison.ranking import Metric
from lmaudit.runs import RunRecord
from lmaudit.store import compute_cache_key

ADMISSION_ADVICE = (
    "To have a claim about fitting text admitted, run its study with study.resample=true, "
    "or measure sigma_between with study=sample_variance."
)


class Claim(BaseModel):
    """That `metric` of `first` minus that of `second` has `sign`, as it had on `lm_val`."""

    model_config = ConfigDict(frozen=True)

    name: str
    first: str
    second: str
    sign: Literal[-1, 0, 1]
    metric: Metric = "lm_bpb"
    """`lm_bpb` for a study, and `lm_bpb_complete` for a comparison."""
    validation: PairedEffect
    val_bytes: int
    models: dict[int, tuple[str, str]]
    """For each seed, the model id of both sides."""
    not_admitted: str | None
    """The reason. Such a claim is listed, but not scored."""

    @classmethod
    def create(
        cls, name: str, first: Measured, second: Measured, effect: PairedEffect, metric: Metric
    ) -> Claim:
        ids = [{run.spec.seed: get_model_id(run) for run in side.records} for side in (first, second)]
        return cls(
            name=name,
            first=first.arm,
            second=second.arm,
            sign=1 if effect.mean > 0 else -1 if effect.mean < 0 else 0,
            metric=metric,
            validation=effect,
            val_bytes=first.records[0].val_bytes,
            models={seed: (ids[0][seed], ids[1][seed]) for seed in effect.seeds},
            not_admitted=None if effect.mean else "the effect has no sign",
        )

    @property
    def statement(self) -> str:
        if not self.sign:
            return f"{self.first} equals {self.second}"
        return f"{self.second} beats {self.first}" if self.sign > 0 else f"{self.first} beats {self.second}"

    def count_agreeing_seeds(self, *effects: PairedEffect) -> int:
        """Return the number of seeds that have `sign` in all `effects`."""
        by_seed = zip(*(effect.differences for effect in effects), strict=True)
        return sum(all(self.sign * difference > 0 for difference in values) for values in by_seed)


def get_model_id(record: RunRecord) -> str:
    """Return the SHA-256 of the best checkpoint and of the tokenizer, which together determine a score."""
    return f"{record.checkpoint_sha256}:{record.tokenizer_sha256}"


def build_claim(name: str, comparison: Comparison) -> Claim:
    name = ", ".join(filter(None, [name, comparison.grid_label]))
    claim = Claim.create(name, comparison.first, comparison.second, comparison.effect, "lm_bpb")
    return claim.model_copy(update={"not_admitted": claim.not_admitted or get_rejection_reason(comparison)})


def get_rejection_reason(comparison: Comparison) -> str | None:
    """Return why `comparison` is not admitted as a claim, or None."""
    sigma = comparison.sigma_between
    if comparison.contradicted:
        return (
            f"lm_bpb_complete ({comparison.complete.mean:+.4f}) contradicts lm_bpb "
            f"({comparison.effect.mean:+.4f}), so the effect comes from the tokens that lm_bpb does not score"
        )
    if comparison.samples != 1:
        return None
    if sigma is None:
        return "it rests on one fitting sample, and sigma_between has not been measured on this corpus"
    if abs(comparison.effect.mean) < 2 * sigma:
        return f"it rests on one fitting sample, and is less than twice sigma_between ({sigma:.4f})"
    return None


def compute_claims_key(claims: Iterable[Claim], test_sha256: str) -> str:
    """Return a key of `claims` and the text that ignores their names, order and admission."""
    # Each claim becomes its (worse, better) pairs, so swapping both the sides and the sign keeps the key.
    ordered = {
        tuple(sorted(pair if claim.sign > 0 else pair[::-1] for pair in claim.models.values()))
        for claim in claims
    }
    return compute_cache_key({"claims": sorted(ordered), "test": test_sha256})
