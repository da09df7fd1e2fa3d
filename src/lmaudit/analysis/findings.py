"""Apply a study's analyses to its finished runs. A failed analysis does not affect the others."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from statistics import fmean
from typing import Any

from lmaudit.analysis.disagreement import Disagreement, disagreement
from lmaudit.analysis.effects import Comparison, compare
from lmaudit.analysis.excess import ExcessRisk, excess_risk
from lmaudit.analysis.sweep import VocabSweep, vocab_sweep
from lmaudit.analysis.variance import SampleVariance, list_sample_variances, sample_spread
from lmaudit.comparison.arms import group_by
from lmaudit.comparison.design import Condition, Measured, Study
from lmaudit.corpus import Corpus
from lmaudit.errors import UserError
from lmaudit.runs import RunRecord, read_records
from lmaudit.specs.study import Analysis, Excess, Mdl, Metrics, Paired, Sweep, Variance
from lmaudit.store import Store
lazy from lmaudit.intrinsic import MdlAnalysis, analyse_mdl, measure_code_lengths
lazy from lmaudit.tokenization import open_corpus

type Finding = Comparison | VocabSweep | ExcessRisk | SampleVariance | Disagreement | MdlAnalysis


@dataclass(frozen=True)
class Findings:
    name: str
    question: str
    conditions: Sequence[Measured]
    """Every finished run, including those of a condition that lacks a seed."""
    analyses: dict[str, list[Finding]]
    """By name, with one entry for each grid point at which the analysis could be made."""
    failures: Sequence[str] = field(default_factory=list)
    trained: int = 0
    """The number of models that were trained or continued. The budgets of one model count once."""
    study: Study | None = None
    """None for runs that no study describes."""

    def summary(self) -> dict[str, Any]:
        """Return each analysis with its `points`. One with a single point also has that point's fields."""
        points = {name: [finding.summary() for finding in items] for name, items in self.analyses.items()}
        return {name: ({} if items[1:] else items[0]) | {"points": items} for name, items in points.items()}


def analyse_study(study: Study, conditions: Sequence[Measured], store: Store) -> Findings:
    """`store` supplies the intrinsic metrics, and any sigma_between that other studies have measured."""
    finished = {item.label: item.model_copy(update={"differences": study.differences}) for item in conditions}
    needs_variances = any(isinstance(analysis, Paired | Excess) for analysis in study.analyses.values())
    variances = list_sample_variances(read_records(store)) if needs_variances else []
    analyses: dict[str, list[Finding]] = {}
    failures = []
    for name, analysis in study.analyses.items():
        for grid_label, group in study.group_conditions(analysis).items():
            try:
                if isinstance(analysis, Mdl):
                    finding = _analyse_description_length(group[0], store)
                else:
                    measured = _select_finished(analysis, group, finished)
                    finding = _apply_analysis(analysis, measured, grid_label, variances, store)
            except UserError as error:
                failures.append(f"Analysis '{name}'{f' ({grid_label})' if grid_label else ''}: {error}")
            else:
                analyses.setdefault(name, []).append(finding)
    return Findings(study.name, study.question, conditions, analyses, failures, study=study)


def _select_finished(
    analysis: Analysis, conditions: Sequence[Condition], finished: dict[str, Measured]
) -> list[Measured]:
    """Return the runs of `conditions`. Only a sweep may lack some of them."""
    missing = [
        condition.label
        for condition in conditions
        if condition.label not in finished or len(finished[condition.label].records) < len(condition.runs)
    ]
    if missing and not (isinstance(analysis, Sweep) and len(conditions) - len(missing) > 1):
        raise UserError(f"it lacks runs of {'; '.join(missing)}.")
    return [finished[condition.label] for condition in conditions if condition.label not in missing]


def _apply_analysis(
    analysis: Paired | Sweep | Excess | Variance | Metrics,
    conditions: list[Measured],
    grid_label: str,
    variances: Sequence[SampleVariance],
    store: Store,
) -> Finding:
    by_arm = group_by(conditions, lambda condition: condition.arm)
    match analysis:
        case Paired():
            return compare(by_arm[analysis.first][0], by_arm[analysis.second][0], variances)
        case Sweep():
            return vocab_sweep(conditions, analysis.tolerance, grid_label)
        case Excess():
            return excess_risk(by_arm, analysis.tolerance, grid_label, variances)
        case Variance():
            return sample_spread(conditions, grid_label)
        case Metrics():
            return disagreement(conditions, _measure_intrinsic(conditions, store), grid_label)


def _measure_intrinsic(conditions: Sequence[Measured], store: Store) -> dict[str, list[float]]:
    """Return the metrics that every condition has, as means over its tokenizers."""
    lengths = []
    for condition in conditions:
        corpus = _open_run_corpus(condition.records[0], store)
        specs = dict.fromkeys(record.spec.tokenizer for record in condition.records)
        lengths.append([measure_code_lengths(spec, corpus, store) for spec in specs])
    return {
        metric: [fmean(getattr(result, metric) for result in results) for results in lengths]
        for metric in ("tpb", "unigram_bpb", "bigram_bpb")
        if all(getattr(result, metric) is not None for results in lengths for result in results)
    }


def _open_run_corpus(record: RunRecord, store: Store) -> Corpus:
    """Runs of 0.1.0 and 0.2.0 kept near-duplicates, and their specs do not say so."""
    spec = record.spec.capped_corpus
    for candidate in (spec, spec.replace(keep_near_duplicates=True)):
        corpus = open_corpus(candidate, store)
        if all(corpus.hashes[role] == record.partitions[role] for role in ("tok_fit", "tok_val")):
            return corpus
    raise UserError(
        f"corpus '{spec.name}' no longer has the tok_fit and tok_val of the run {record.run_dir}."
    )


def _analyse_description_length(condition: Condition, store: Store) -> Finding:
    run = condition.runs[0]
    return analyse_mdl(
        run.tokenizer.replace(name=condition.arm), open_corpus(run.capped_corpus, store), store
    )
