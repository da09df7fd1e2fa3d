"""Whether the metrics that need no language model rank tokenizers as LM-BPB does."""

from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, replace
from typing import Any

from lmaudit.analysis.statistics import rank_correlation
from lmaudit.comparison.design import Measured, check_comparable
from lmaudit.errors import UserError


@dataclass(frozen=True)
class MetricRanking:
    values: Mapping[str, float]
    """By arm; lower is better."""
    winners: Sequence[str]
    """More than one only in an exact tie. Empty for `lm_bpb` if `lm_bpb_complete` prefers another arm."""
    spearman: float | None
    """Rank correlation with LM-BPB."""


@dataclass(frozen=True)
class Disagreement:
    grid_label: str
    arms: Sequence[Measured]
    metrics: Mapping[str, MetricRanking]

    def summary(self) -> dict[str, Any]:
        return {
            "at": self.grid_label,
            "metrics": {name: asdict(ranking) for name, ranking in self.metrics.items()},
        }


def disagreement(
    arms: Sequence[Measured], intrinsic: Mapping[str, Sequence[float]], at: str = ""
) -> Disagreement:
    """Rank `arms` by every metric. `intrinsic` has each metric's values in the order of `arms`."""
    if len(arms) < 2:
        raise UserError(f"disagreement needs two or more arms, got {len(arms)}.")
    check_comparable(arms)
    lm_metrics = {name: [arm.mean(name) for arm in arms] for name in ("lm_bpb", "lm_bpb_complete")}
    metrics = {}
    for name, values in {**intrinsic, **lm_metrics}.items():
        by_arm = {arm.arm: value for arm, value in zip(arms, values, strict=True)}
        winners = [arm for arm, value in by_arm.items() if value == min(values)]
        metrics[name] = MetricRanking(by_arm, winners, rank_correlation(values, lm_metrics["lm_bpb"]))
    winners = [arm for arm in metrics["lm_bpb"].winners if arm in metrics["lm_bpb_complete"].winners]
    metrics["lm_bpb"] = replace(metrics["lm_bpb"], winners=winners)
    return Disagreement(at, arms, metrics)
