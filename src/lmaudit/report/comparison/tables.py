"""The tables of a comparison."""

from lmaudit.comparison.advice import MAX_FIT_FRACTION
from lmaudit.comparison.budgets import FRACTIONS
from lmaudit.comparison.pipeline import Answer
from lmaudit.comparison.ranking import PairedRanking
from lmaudit.comparison.results import ModelSizeResult
from lmaudit.comparison.verdict import BUDGET_LABELS, join_names
from lmaudit.progress import format_bytes
from lmaudit.report.study.runs import INTERVAL_COLUMNS
from lmaudit.report.tables import Column, Table
from lmaudit.specs.compare import BUDGETS, Budget

MAX_PARTS, MAX_PAIRS = 20, 18
_TOKENIZER, _BPB = Column("tokenizer"), Column("lm_bpb_complete", "bits per byte", ".4f")
_BEHIND = Column("behind", format="+.4f")


def describe_budget(result: ModelSizeResult, budget: Budget, fraction: float = 1.0) -> str:
    size = fraction * result.get_budget_size(budget)
    return {"bytes": format_bytes(size), "updates": f"{size:,.0f}", "flops": f"{size:.2e}"}[budget]


def get_displayed_margin(ranking: PairedRanking, competitor: str) -> float:
    """Return the corrected margin, or the plain half-width if there are too few replicates for one."""
    gap = ranking.gaps_to_leader[competitor]
    return gap.compute_margin(ranking.pair_count) or gap.compute_half_width()


def build_ranking_table(answer: Answer) -> Table:
    ranking, result, verdict = answer.ranking, answer.result, answer.verdict
    rows = []
    for name, bpb in ranking.bpb.items():
        gap = ranking.gaps_to_leader.get(name)
        standing = (
            "winner" if name == verdict.winner else "possible" if name in verdict.contenders else "beaten"
        )
        cost = result.get_inference_flops_per_byte(name) / result.get_inference_flops_per_byte(ranking.leader)
        behind = [gap.mean, get_displayed_margin(ranking, name)] if gap else [None, None]
        rows.append([name, standing, bpb, *behind, result.get_vocab_size(name), cost])
    columns = [_TOKENIZER, Column("standing"), _BPB, _BEHIND, Column("margin", "±", ".4f")]
    columns += [Column("vocab_size", "types", ","), Column("inference_cost", "cost to run", "{:.2f}x".format)]
    budget_size = describe_budget(result, verdict.budget)
    title = f"Measured at {BUDGET_LABELS[verdict.budget]} ({budget_size}), model {result.label}"
    fraction, gap = answer.plan.fit_fraction, ranking.gaps_to_leader[ranking.competitors[0]]
    samples = ", overlapping fitting samples" if fraction > MAX_FIT_FRACTION else ", fitting samples"
    coverage = (
        f"± covers seeds{samples if 0 < fraction < 1 else ''} and validation documents, corrected for "
        f"{ranking.pair_count} pair{'s' * (ranking.pair_count > 1)} and for adding replicates."
    )
    if gap.compute_margin(ranking.pair_count) is None:
        coverage = "± is an uncorrected 95% interval."
    cost_note = f"Cost is FLOPs per byte in the model {answer.plan.config.target.name}."
    note = " ".join(filter(None, ["Fewer bits per byte is better.", coverage, gap.limitation, cost_note]))
    return Table("ranking", title, columns, rows, note)


def build_budgets_table(answer: Answer) -> Table:
    result, columns = answer.result, [_TOKENIZER]
    rows: list[list[object]] = [[name] for name in answer.ranking.bpb]
    for budget in BUDGETS:
        columns += [
            Column(f"{budget}_lm_bpb_complete", BUDGET_LABELS[budget], ".4f", "lm_bpb_complete"),
            Column(f"{budget}_rank", "rank", "d", "budget_rank"),
            Column(f"{budget}_update", "at update", ",.0f", "step"),
        ]
        bpb = result.get_ranking(budget).bpb
        for row, name in zip(rows, answer.ranking.bpb, strict=True):
            row.extend([bpb[name], list(bpb).index(name) + 1, result.get_step(name, budget)])
    note = (
        f"The same runs, read at {describe_budget(result, 'bytes')} of text, "
        f"at {describe_budget(result, 'updates')} updates, and at {describe_budget(result, 'flops')} FLOPs "
        f"as counted at {answer.plan.config.target.name}."
    )
    return Table("budgets", "Bits per byte at each budget", columns, rows, note)


def build_pairs_table(answer: Answer) -> Table:
    columns = [
        Column("budget"),
        Column("first"),
        Column("second"),
        Column("mean", "difference", "+.4f", "difference"),
    ]
    columns += INTERVAL_COLUMNS
    columns += [Column("corrected_low", "corrected from", "+.4f"), Column("corrected_high", "to", "+.4f")]
    columns += [Column("replicate_se", "SE, replicates", ".4f"), Column("text_se", "SE, text", ".4f")]
    rows = [
        [budget, *(pair[column.name] for column in columns[1:])]
        for budget in sorted(BUDGETS, key=answer.verdict.budget.__ne__)
        for pair in sorted(
            answer.result.get_ranking(budget).summarize_pairs(),
            key=lambda pair: answer.ranking.leader not in (pair["first"], pair["second"]),
        )
    ]
    note = (
        "First minus second, so a positive difference favours the second. The plain interval is for one pair "
        "chosen in advance. The verdict uses the corrected one."
    )
    return Table("pairs", "Every pair", columns, rows, note, MAX_PAIRS)


def build_scores_table(answer: Answer) -> Table:
    """Return each replicate's score at the verdict's budget. Their means are those of the ranking."""
    ranking, budget = answer.ranking, answer.verdict.budget
    rows = [
        [name, trial.plan.spec.seed, trial.schedule.get_step(budget), float(bpb)]
        for name in ranking.bpb
        for trial, bpb in zip(
            answer.result.trials[name], ranking.bits[name] @ ranking.documents.coefficients, strict=True
        )
    ]
    columns = [_TOKENIZER, Column("seed", format="d"), Column("step", "at update", ",.1f"), _BPB]
    title = f"Each replicate at {BUDGET_LABELS[budget]}, model {answer.result.label}"
    return Table("scores", title, columns, rows, "The measured ranking has the means of these.", MAX_PAIRS)


def build_convergence_table(answer: Answer) -> Table:
    leader, rankings = answer.ranking.leader, answer.result.rankings[answer.verdict.budget]
    columns = [
        _TOKENIZER,
        *(Column(f"at_{part:g}", f"at {part:.0%}", "+.4f", "behind") for part in FRACTIONS),
    ]
    rows = [
        [
            name,
            *(rankings[fraction].measure_gap(name, leader).mean for fraction in FRACTIONS),
            answer.classify_training_trend(name),
        ]
        for name in answer.ranking.competitors
    ]
    title = f"Bits per byte behind {leader}, at parts of the budget"
    return Table("convergence", title, [*columns, Column("trend", "in the second half, the gap")], rows)


def build_scale_table(answer: Answer) -> Table:
    leader, budget = answer.ranking.leader, answer.verdict.budget
    columns = [
        _TOKENIZER,
        Column("model"),
        Column("budget", BUDGET_LABELS[budget]),
        _BEHIND,
        *INTERVAL_COLUMNS,
    ]
    rows = []
    for name in answer.ranking.competitors:
        for result in answer.model_results:
            gap = result.get_ranking(budget).measure_gap(name, leader)
            trend = answer.classify_scale_trend(name) if result is answer.result else None
            rows.append(
                [name, result.label, describe_budget(result, budget), gap.mean, gap.low, gap.high, trend]
            )
    title = f"Bits per byte behind {leader}, at each model size"
    return Table("scale", title, [*columns, Column("trend", "from the smallest, the gap")], rows)


def build_domains_table(answer: Answer) -> Table:
    leader, weights = answer.ranking.leader, answer.ranking.documents.domain_weights
    columns = [Column("domain"), Column("weight", format=".1%"), _TOKENIZER, _BPB, _BEHIND, *INTERVAL_COLUMNS]
    rows: list[list[object]] = []
    losses, single_groups = [], []
    for domain, ranking in answer.ranking.domains.items():
        rows.append([domain, weights[domain], leader, ranking.bpb[leader], None, None, None, None])
        for name in answer.ranking.competitors:
            gap = ranking.measure_gap(name, leader)
            better = (leader if gap.mean > 0 else name) if gap.is_significant and gap.covers_text else None
            rows.append(
                [domain, weights[domain], name, ranking.bpb[name], gap.mean, gap.low, gap.high, better]
            )
            losses += [f"{-gap.mean:.4f} on {domain} against {name}"] if better == name else []
        single_groups += [] if ranking.documents.groups.any() else [domain]
    note = f"Choosing {leader} costs {join_names(losses)}. " if losses else ""
    note += "The total is the weighted sum of the domains. These intervals are uncorrected."
    if single_groups:
        note += f" With one group of documents, those of {join_names(single_groups)} cover only the seeds."
    return Table(
        "domains", f"Bits per byte behind {leader}, by domain", [*columns, Column("better")], rows, note
    )


def build_fit_weights_table(answer: Answer) -> Table:
    domains = sorted({domain for weights in answer.fit_weights.values() for domain in weights})
    rows = [
        [name, *(weights.get(domain, 0) / sum(weights.values()) for domain in domains)]
        for name, weights in answer.fit_weights.items()
    ]
    columns = [_TOKENIZER, *(Column(domain, format=".1%", term="fit_weight") for domain in domains)]
    return Table("fit_weights", "The fitting text of each tokenizer", columns, rows)


def describe_largest_part(answer: Answer) -> str:
    """Return which part contributes most to the gap between the best two, or "" if there is one part."""
    ranking, fractions = answer.ranking, answer.gap_fractions
    label = max(fractions, key=lambda label: fractions[label] or 0)
    if len(fractions) == 1 or fractions[label] is None:
        return ""
    sizes = ranking.documents.sizes
    text_fraction = sizes[[item == label for item in answer.plan.validation.labels]].sum() / sizes.sum()
    sentence = (
        f"{label} accounts for {fractions[label]:.0%} of the gap between {ranking.leader} and "
        f"{ranking.competitors[0]}, with {text_fraction:.0%} of the held-out text."
    )
    return sentence + f" The rest, in sum, favours {ranking.competitors[0]}." * ((fractions[label] or 0) > 1)


def build_parts_table(answer: Answer) -> Table:
    leader, competitors, by = answer.ranking.leader, answer.ranking.competitors, answer.plan.validation.by
    columns = [Column("part", by), Column("gap_fraction", "share of the gap", "z.0%")]
    columns += [Column("documents", format=","), Column("bytes", "text", format_bytes), Column("best")]
    columns += [Column("leader_lm_bpb_complete", leader, ".4f", "lm_bpb_complete")]
    columns += [Column(f"{name}_behind", f"{name} behind", "+.4f", "behind") for name in competitors]
    rows = []
    for label, part in answer.rank_parts().items():
        sizes, gaps = part.documents.sizes, (part.bpb[name] - part.bpb[leader] for name in competitors)
        fraction = answer.gap_fractions[label]
        rows.append([label, fraction, len(sizes), int(sizes.sum()), part.leader, part.bpb[leader], *gaps])
    note = "A description of this text, not a verdict. by=file, by=folder or by=FIELD chooses the split."
    return Table("parts", f"Bits per byte, by {by}", columns, rows, note, MAX_PARTS)
