"""LM-BPB for the tokenizers of a cohort that already have comparable runs. It is never part of the score."""

from collections.abc import Collection, Iterable
from dataclasses import asdict, dataclass
from statistics import fmean

from lmaudit.comparison.arms import group_by, list_replicate_series
from lmaudit.comparison.ranking import rank_records
from lmaudit.runs import RunRecord


@dataclass(frozen=True)
class Trained:
    """Arms of one setting, with the same seeds."""

    runs: dict[str, list[RunRecord]]
    """By the SHA-256 of a submitted tokenizer: the replicates of its arm, in order of seed."""

    def mean(self, sha256: str | None, metric: str) -> float | None:
        return fmean(getattr(run, metric) for run in self.runs[sha256]) if sha256 in self.runs else None

    def summary(self) -> dict[str, object]:
        first = next(iter(self.runs.values()))
        seeds = [run.spec.seed for run in first]
        ranking, complete = rank_records(self.runs, "lm_bpb"), rank_records(self.runs, "lm_bpb_complete")
        return {
            "corpus": first[0].spec.corpus.name,
            "model": first[0].spec.model.name,
            "steps": first[0].spec.protocol.steps,
            "seeds": seeds,
            "tokenizers": len(self.runs),
            "still_improving": any(run.still_improving for runs in self.runs.values() for run in runs),
            "gaps": [
                {"first": sha256, "second": complete.leader}
                | asdict(ranking.measure_gap(sha256, complete.leader).to_effect(seeds))
                | {"complete": asdict(gap.to_effect(seeds))}
                for sha256, gap in complete.gaps_to_leader.items()
            ],
        }


def find_comparable_runs(records: Iterable[RunRecord], tokenizers: Collection[str]) -> Trained | None:
    """Return the paired runs that cover most of `tokenizers`; then the newest, the longest, the most seeds.

    A tokenizer that is one replicate of a resampled arm stands for that arm.
    """
    candidates = []
    for setting, runs in group_by(records, lambda record: record.setting).items():
        arms: dict[str, dict[int, RunRecord]] = {}
        for series in sorted(list_replicate_series(runs), key=len, reverse=True):
            hashes = {run.segmentation for run in series if run.segmentation in tokenizers}
            # Several submitted replicates of one arm are separate rows, so each keeps its own runs.
            if len(hashes) == 1:
                arms.setdefault(hashes.pop(), {run.spec.seed: run for run in series})
        for seed in {seed for arm in arms.values() for seed in arm}:
            covered = {sha256: arms[sha256] for sha256 in sorted(arms) if seed in arms[sha256]}
            seeds = sorted(set.intersection(*map(set, covered.values())))
            priority = (len(covered), runs[0].algorithm_version, runs[0].spec.protocol.steps, len(seeds))
            paired = {sha256: [arm[number] for number in seeds] for sha256, arm in covered.items()}
            candidates.append(((priority, setting, seed), Trained(paired)))
    return max(candidates, key=lambda candidate: candidate[0])[1] if candidates else None
