"""The rankings of one model size at every budget, derived from the finished runs."""

from collections import Counter
from dataclasses import dataclass, replace
from statistics import fmean

import numpy as np
from numpy.typing import NDArray

from lmaudit.comparison.budgets import FRACTIONS
from lmaudit.comparison.documents import Bits, ScoredDocuments
from lmaudit.comparison.planning import Trial, Trials
from lmaudit.comparison.ranking import PairedRanking
from lmaudit.errors import UserError
from lmaudit.runs import RunRecord
from lmaudit.specs import ModelSpec
from lmaudit.specs.compare import BUDGETS, Budget, Checkpoint


@dataclass(frozen=True)
class Curve:
    """The bits of `lm_bpb_complete` for each document, at every evaluation of one run."""

    steps: NDArray[np.int64]
    bits: Bits
    is_scheduled: NDArray[np.bool_]
    """True for the steps of the protocol's evaluation schedule."""

    def interpolate_bits(self, step: float) -> Bits:
        """Interpolate in log(step). The run was evaluated at most half a step from `step`."""
        if len(self.steps) == 1:
            return np.asarray(self.bits[0])
        right = int(np.clip(np.searchsorted(self.steps, step), 1, len(self.steps) - 1))
        start, end = self.steps[right - 1 : right + 1]
        weight = np.log(step / start) / np.log(end / start)
        return np.asarray((1 - weight) * self.bits[right - 1] + weight * self.bits[right])

    def select_best_bits(
        self, step: float, documents: ScoredDocuments, checkpoint: Checkpoint = "cross_fitted"
    ) -> Bits:
        """Select the checkpoint among the scheduled evaluations before `step`, and `step` itself."""
        earlier = self.bits[self.is_scheduled & (self.steps < round(step))]
        candidates = np.vstack([earlier, self.interpolate_bits(step)])
        if checkpoint == "best":
            return np.asarray(candidates[(candidates @ documents.coefficients).argmin()])
        return documents.cross_fit(candidates)


def read_trial_record(trial: Trial, step: float) -> RunRecord:
    """Return the result of `trial` at the budget nearest to `step`."""
    record = replace(trial.plan, spec=trial.plan.spec.replace(protocol={"steps": round(step)})).record
    if record is None:
        raise UserError("The text or a tokenizer changed while the runs were trained. Run the command again.")
    return record


def read_curve(trial: Trial) -> Curve:
    protocol = trial.plan.spec.protocol
    final = read_trial_record(trial, protocol.steps)
    records = {step: read_trial_record(trial, step) for step in trial.schedule.eval_steps}
    records |= {point.step: final for point in final.curve}
    steps = sorted(records)
    bits = [records[step].document_bits(step, complete=True) for step in steps]
    return Curve(np.array(steps), np.array(bits), np.array([protocol.on_grid(step) for step in steps]))


@dataclass(frozen=True)
class ModelSizeResult:
    model: ModelSpec
    trials: Trials
    curves: dict[str, list[Curve]]
    rankings: dict[Budget, dict[float, PairedRanking]]
    """At each of FRACTIONS of each budget."""

    @property
    def label(self) -> str:
        """The model's name, marked if it differs from the preset of that name."""
        name = self.model.name
        return name if self.model.label == name else f"{name} (modified)"

    def get_ranking(self, budget: Budget) -> PairedRanking:
        return self.rankings[budget][1.0]

    def get_step(self, arm: str, budget: Budget) -> float:
        """Return the mean step at which the replicates of `arm` reach `budget`."""
        return fmean(trial.schedule.get_step(budget) for trial in self.trials[arm])

    def get_budget_size(self, budget: Budget) -> float:
        """Return `budget` in steps, bytes or FLOPs, as a mean over the replicates."""
        schedules = (trial.schedule for trial in next(iter(self.trials.values())))
        return fmean(schedule.budget_steps[budget] * schedule.cost_per_step[budget] for schedule in schedules)

    def get_inference_flops_per_byte(self, arm: str) -> float:
        return fmean(trial.schedule.inference_flops_per_byte for trial in self.trials[arm])

    def get_vocab_size(self, arm: str) -> int:
        return round(fmean(trial.plan.cost_model.vocab_size for trial in self.trials[arm]))

    def read_records(self, arm: str, budget: Budget) -> list[RunRecord]:
        return [read_trial_record(trial, trial.schedule.get_step(budget)) for trial in self.trials[arm]]

    def count_improving_runs(self, budget: Budget) -> Counter[str]:
        """Return, by arm, the number of runs whose best evaluation within `budget` was their last."""
        return Counter(
            arm for arm in self.trials for run in self.read_records(arm, budget) if run.still_improving
        )


def read_model_result(trials: Trials, documents: ScoredDocuments, checkpoint: Checkpoint) -> ModelSizeResult:
    curves = {arm: list(map(read_curve, replicates)) for arm, replicates in trials.items()}

    def build_ranking(budget: Budget, fraction: float) -> PairedRanking:
        bits = {}
        for arm, replicates in trials.items():
            steps = (trial.schedule.get_step(budget, fraction) for trial in replicates)
            pairs = zip(curves[arm], steps, strict=True)
            bits[arm] = np.array(
                [curve.select_best_bits(step, documents, checkpoint) for curve, step in pairs]
            )
        return PairedRanking(bits, documents)

    rankings = {budget: {part: build_ranking(budget, part) for part in FRACTIONS} for budget in BUDGETS}
    return ModelSizeResult(next(iter(trials.values()))[0].plan.spec.model, trials, curves, rankings)
