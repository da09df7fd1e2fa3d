"""Each metric's choice of tokenizer as sentences and a table."""

from collections.abc import Sequence

from lmaudit.analysis.disagreement import Disagreement
from lmaudit.comparison.arms import group_by
from lmaudit.report.definitions import DEFINITIONS
from lmaudit.report.study.section import (
    Section,
    build_table,
    format_subject,
)
from lmaudit.report.tables import Column

_METRICS = {
    "tpb": "tokens per byte",
    "unigram_bpb": "unigram BPB",
    "bigram_bpb": "bigram BPB",
    "lm_bpb": "LM-BPB",
    "lm_bpb_complete": "complete LM-BPB",
}


def build_disagreement_section(name: str, stem: str, results: Sequence[Disagreement]) -> Section:
    findings = []
    for result in results:
        decided = [metric for metric, ranking in result.metrics.items() if ranking.winners]
        picks = group_by(decided, lambda metric: " and ".join(result.metrics[metric].winners))  # noqa: B023
        text = "; ".join(
            f"{arm} {'tie' if result.metrics[metrics[0]].winners[1:] else 'wins'} on "
            f"{', '.join(_METRICS.get(metric_name, metric_name) for metric_name in metrics)}"
            for arm, metrics in picks.items()
        )
        contradicted = len(decided) < len(result.metrics)
        if contradicted:
            text += "; LM-BPB has no winner, since complete LM-BPB contradicts it"
        findings.append(
            (
                format_subject(name, result.grid_label),
                f"The metrics {'dis' * (len(picks) > 1 or contradicted)}agree: {text}.",
            )
        )
    arms = [arm.arm for arm in results[0].arms]
    columns = [
        Column("at"),
        Column("metric"),
        *(Column(arm, format=".4f", term="metric_value") for arm in arms),
    ]
    columns += [Column("winner"), Column("spearman", "rank correlation with LM-BPB", "+.2f")]
    rows = [
        [
            result.grid_label,
            _METRICS.get(metric, metric),
            *(ranking.values[arm] for arm in arms),
            " and ".join(ranking.winners),
            ranking.spearman,
        ]
        for result in results
        for metric, ranking in result.metrics.items()
    ]
    note = f"Lower is better. Spearman's correlation over {len(arms)} tokenizers describes these alone."
    note += "".join(
        f"\n{_METRICS[name]}: {DEFINITIONS[name]}" for name in results[0].metrics if name in _METRICS
    )
    return Section("Metrics", findings, [build_table(stem, "Each metric's choice", columns, rows, note)])
