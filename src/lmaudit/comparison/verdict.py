"""Name a winner, or state why there is none."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Literal, Self

from pydantic import BaseModel, ValidationError

from lmaudit.comparison.design import Condition, read_shared_json, write_shared_json
from lmaudit.comparison.intervals import PairedEffect, RequiredSampleSize, find_required_sample_size
from lmaudit.comparison.ranking import PairedRanking
from lmaudit.errors import UserError
from lmaudit.specs.compare import MAX_REPLICATES, MIN_VERDICT_REPLICATES, Budget

BUDGET_LABELS: dict[Budget, str] = {
    "bytes": "equal bytes",
    "updates": "equal updates",
    "flops": "equal FLOPs",
}
VERDICT_SUFFIX = ".verdict.json"


@dataclass(frozen=True)
class Verdict:
    budget: Budget
    winner: str | None
    contenders: Sequence[str]
    """The leader, and every arm that might be preferred to it."""
    reversals: dict[Budget, str]
    """The other budgets at which the leader is significantly worse, with the better arm."""
    required_size: RequiredSampleSize | None
    """Set if some competitors are not significantly worse, and a larger comparison could decide."""
    sentence: str


def decide_verdict(rankings: Mapping[Budget, PairedRanking], budget: Budget) -> Verdict:
    """The leader wins if it beats every competitor after correction, and no other budget reverses that."""
    ranking, label = rankings[budget], BUDGET_LABELS[budget]
    leader, undecided = ranking.leader, ranking.not_significantly_worse
    better = {other: rankings[other].list_better_arms(leader) for other in rankings if other != budget}
    reversals = {other: names[0] for other, names in better.items() if names}
    contenders = list(dict.fromkeys([leader, *undecided, *reversals.values()]))
    runner_up = (undecided or ranking.competitors)[0]
    gap, required = ranking.gaps_to_leader[runner_up], None
    margin = gap.compute_margin(ranking.pair_count)
    half_width, kind = (gap.compute_half_width(), "95%") if margin is None else (margin, "corrected 95%")
    lead = (
        f"leads {runner_up} by {gap.mean:.4f} bits per byte ({gap.mean / ranking.bpb[runner_up]:.1%}; "
        f"{kind} interval {gap.mean - half_width:.4f} to {gap.mean + half_width:.4f})"
    )
    reversal = " and ".join(
        f"{name} is better at {BUDGET_LABELS[other]}" for other, name in reversals.items()
    )
    if margin is None:
        sentence = (
            f"No winner is named with fewer than {MIN_VERDICT_REPLICATES} replicates. "
            f"At {label}, {leader} {lead}. {gap.limitation}"
        )
    elif undecided:
        gaps = [ranking.gaps_to_leader[name] for name in undecided]
        required = find_required_sample_size(gaps, ranking.pair_count)
        sentence = f"Cannot tell these apart at {label}: {join_names([leader, *undecided])}. {leader} {lead}."
        sentence += f" It also depends on the budget: {reversal}." if reversals else ""
        sentence += f" {_describe_required_size(required, gap.replicate_count)}"
    elif reversals:
        sentence = f"No winner, as it depends on the budget: at {label} {leader} {lead}, but {reversal}."
    else:
        sentence = f"{leader} wins at {label}: it {lead}."
    return Verdict(budget, None if contenders[1:] else leader, contenders, reversals, required, sentence)


def _describe_required_size(size: RequiredSampleSize | None, replicate_count: int) -> str:
    if size is None:
        return (
            f"A gap this small would take more than {MAX_REPLICATES:,} replicates or far more text to settle."
        )
    if size.replicate_count == replicate_count:
        return f"If the gap is real, {size.text_factor:,.0f} times the validation text would settle it."
    text = f", with {size.text_factor:,.0f} times the validation text," if size.text_factor > 1 else ""
    return f"If the gap is real, about {size.replicate_count:,} replicates{text} would settle it."


def join_names(names: Sequence[str]) -> str:
    return f"{', '.join(names[:-1])} and {names[-1]}" if names[1:] else names[0]


class SavedVerdict(BaseModel):
    """What the final test needs of a comparison. It is stored beside the report."""

    format_version: Literal[1] = 1
    budget: Budget
    leader: str
    conditions: tuple[Condition, ...]
    """The runs of each arm, with `protocol.steps` set to the step at which they reach `budget`."""
    effects: dict[str, PairedEffect]
    """Each competitor minus the leader, in `lm_bpb_complete`."""

    def save(self, report_directory: Path) -> None:
        write_shared_json(Path(f"{report_directory}{VERDICT_SUFFIX}"), self)

    @classmethod
    def find(cls, directory: str | Path) -> Self | None:
        """Return the verdict of a comparison's report directory or its parent; None for other directories."""
        directory = Path(directory).expanduser().resolve()
        sibling = Path(f"{directory}{VERDICT_SUFFIX}")
        paths = [sibling] if sibling.exists() else sorted(directory.glob(f"*{VERDICT_SUFFIX}"))
        if paths[1:]:
            names = ", ".join(path.name.removesuffix(VERDICT_SUFFIX) for path in paths)
            raise UserError(f"{directory} holds several verdicts. Give one of its subdirectories: {names}.")
        try:
            return cls.model_validate_json(read_shared_json(paths[0])) if paths else None
        except ValidationError:
            raise UserError(
                f"{paths[0]} is damaged or from a newer lmaudit. Repeat that comparison."
            ) from None
