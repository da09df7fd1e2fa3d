"""Successive halving: each round adds a replicate, and keeps the better half of the candidates.

Every run has the full length, since a ranking after fewer steps often differs from the final one.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace

from lmaudit.comparison.design import Condition
from lmaudit.comparison.documents import ScoredDocuments
from lmaudit.comparison.planning import ComparisonConfig, plan_trials
from lmaudit.comparison.ranking import PairedRanking
from lmaudit.comparison.results import read_model_result
from lmaudit.design_search.space import BASELINE_NAME
from lmaudit.progress import log
from lmaudit.runs import Planner

type Trainer = Callable[[Sequence[Condition]], object]
"""Trains the runs of the conditions that the store lacks, and raises if one fails."""


@dataclass(frozen=True)
class Round:
    ranking: PairedRanking
    """Of the baseline and the remaining candidates."""
    order: Sequence[str]
    """The candidates, best first. Those that violate `max_domain_loss` come last."""

    def get_gain(self, name: str) -> float:
        return self.ranking.bpb[BASELINE_NAME] - self.ranking.bpb[name]


def list_round_sizes(candidate_count: int) -> list[int]:
    """Return the number of candidates in each round. A single candidate needs none."""
    return [candidate_count, *list_round_sizes(-(-candidate_count // 2))] if candidate_count > 1 else []


def count_selection_runs(candidate_count: int) -> int:
    return sum(size + 1 for size in list_round_sizes(candidate_count))


def list_losing_domains(ranking: PairedRanking, name: str, max_loss: float | None) -> list[str]:
    """Return the domains in which the mean BPB of `name` exceeds the baseline's by more than `max_loss`."""
    return [
        domain
        for domain, part in ranking.domains.items()
        if max_loss is not None and part.bpb[name] - part.bpb[BASELINE_NAME] > max_loss
    ]


def run_rounds(
    config: ComparisonConfig, max_domain_loss: float | None, planner: Planner, train: Trainer
) -> Iterator[Round]:
    """Yield the rounds among the arms of `config`. The baseline is trained in each, and never dropped."""
    order = [name for name in config.arms if name != BASELINE_NAME]
    sizes = list_round_sizes(len(order))
    if not sizes:
        return
    # All arms determine the equal budget in every round, so that a later round reuses the earlier runs.
    config = replace(config, spec=config.spec.replace(replicates=len(sizes)))
    all_trials = plan_trials(config, list(config.arms), config.models[0], planner)
    reference = all_trials[BASELINE_NAME][0].plan
    documents = ScoredDocuments.from_partition(reference.eval_partition, reference.spec.corpus)
    for number, size in enumerate(sizes, 1):
        log.info("Round %d of %d: %d candidates and the baseline.", number, len(sizes), size)
        trials = {name: all_trials[name][:number] for name in (BASELINE_NAME, *order[:size])}
        train([Condition(arm=name, runs=tuple(item.plan.spec for item in trials[name])) for name in trials])
        ranking = read_model_result(trials, documents, config.spec.checkpoint).get_ranking(config.spec.budget)
        order = order_candidates(ranking, max_domain_loss)
        yield Round(ranking, order)


def order_candidates(ranking: PairedRanking, max_domain_loss: float | None) -> list[str]:
    names = (name for name in ranking.bpb if name != BASELINE_NAME)
    return sorted(names, key=lambda name: bool(list_losing_domains(ranking, name, max_domain_loss)))
