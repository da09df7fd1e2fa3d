"""The variance of LM-BPB across fitting samples, and across seeds."""

from collections.abc import Iterable, Sequence
from dataclasses import asdict, dataclass
from typing import Any

import numpy as np

from lmaudit.analysis.statistics import VarianceComponents, variance_components
from lmaudit.comparison.arms import build_arm_key, group_by
from lmaudit.comparison.design import Measured, check_comparable, restrict_to_shared_seeds
from lmaudit.errors import UserError
from lmaudit.runs import RunRecord


@dataclass(frozen=True)
class SampleVariance:
    grid_label: str
    samples: Sequence[Measured]
    components: VarianceComponents
    size_r_squared: float | None
    """Of the samples' mean BPB on the log of their realized sizes. None for fewer than three samples."""

    def summary(self) -> dict[str, Any]:
        samples = [sample.summary() for sample in self.samples]
        fields = {"size_share": self.size_r_squared, "samples": samples}
        return {"at": self.grid_label, **asdict(self.components), **fields}


def sample_spread(samples: Sequence[Measured], at: str = "") -> SampleVariance:
    """Return the variance components of one arm, from a condition for each fitting sample."""
    check_comparable(samples)
    if len({sample.records[0].tokenizer_sha256 for sample in samples}) < len(samples):
        raise UserError(
            "Two fitting samples gave one tokenizer, so they are not independent. "
            "Lower tokenizer.fit_bytes, or use a larger corpus."
        )
    components = variance_components([list(sample.get_scores().values()) for sample in samples])
    sizes, means = np.log([sample.fit_bytes for sample in samples]), [sample.mean() for sample in samples]
    has_variation = len(samples) > 2 and np.ptp(sizes) > 0 and np.ptp(means) > 0
    r_squared = float(np.corrcoef(sizes, means)[0, 1] ** 2) if has_variation else None
    return SampleVariance(at, samples, components, r_squared)


def list_sample_variances(records: Iterable[RunRecord]) -> list[SampleVariance]:
    """Return one for each arm of `records` that has two or more samples with two or more shared seeds."""
    variances = []
    fitted = (record for record in records if record.fit_bytes)
    for arm in group_by(fitted, lambda record: (record.setting, build_arm_key(record))).values():
        by_tokenizer = group_by(arm, lambda record: record.tokenizer_sha256).values()
        by_seed = ({record.spec.seed: record for record in runs} for runs in by_tokenizer)
        samples = restrict_to_shared_seeds(
            Measured(arm=arm[0].spec.tokenizer.name, records=tuple(runs.values()))
            for runs in by_seed
            if len(runs) > 1
        )
        if len(samples) > 1 and len(samples[0].records) > 1:
            variances.append(sample_spread(samples))
    return variances


def build_training_key(record: RunRecord) -> tuple[int, str, str]:
    """Return a key for how a run was trained, regardless of its model, text and budget."""
    return record.algorithm_version, record.precision, record.spec.optimizer.model_dump_json(exclude={"name"})


def find_sample_variance(record: RunRecord, variances: Iterable[SampleVariance]) -> SampleVariance | None:
    """Return the one of `variances` that applies to the fitting sample of `record`.

    It must have the same text and training key, and samples no larger than this one, since larger samples
    vary less. One with the same setting and arm is preferred, and then the largest.
    """

    def get_size(run: RunRecord) -> int:
        return run.spec.tokenizer.numeric_fit_bytes or run.fit_bytes

    def is_applicable(variance: SampleVariance) -> bool:
        run = variance.samples[0].records[0]
        return (
            all(run.partitions[role] == record.partitions[role] for role in ("tok_fit", "lm_val"))
            and build_training_key(run) == build_training_key(record)
            and get_size(run) <= get_size(record)
        )

    def get_priority(variance: SampleVariance) -> tuple[bool, float]:
        run = variance.samples[0].records[0]
        is_same_arm = (run.setting, build_arm_key(run)) == (record.setting, build_arm_key(record))
        return is_same_arm, variance.components.sigma_between

    return max(filter(is_applicable, variances), key=get_priority, default=None)
