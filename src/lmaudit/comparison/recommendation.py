"""The forecast in sentences, for a reader who did not run the comparison."""

from lmaudit.comparison.forecast import NEGLIGIBLE_BPB, Forecast
from lmaudit.comparison.verdict import BUDGET_LABELS, join_names
from lmaudit.progress import format_count

TARGET_BUDGET_LABELS = BUDGET_LABELS | {"updates": "equal tokens"}
MAX_IMMATERIAL_BPB = 0.005
"""Tokenizers are too close to matter if the whole interval of their gap lies within this."""


def describe_target(forecast: Forecast) -> str:
    target = forecast.target
    return (
        f"{format_count(target.parameters)} parameters and {format_count(target.tokens)} tokens, "
        f"at {TARGET_BUDGET_LABELS[forecast.budget]}"
    )


def format_recommendation(forecast: Forecast) -> str:
    """Return what to use, how much better it is, how sure that is, and what it saves."""
    leader, runner_up = forecast.leader, (forecast.contenders[1:] or forecast.ranking[1:])[0]
    gap, target = forecast.get_gap(runner_up, leader), describe_target(forecast)
    interval = f"95% interval {gap.low:+.4f} to {gap.high:+.4f}"
    lead = f"{gap.mean:.4f} fewer bits per byte than {runner_up} ({interval})"
    if forecast.winner:
        worth = _describe_worth(forecast, runner_up)
        return f"Train with {leader}. For {target}, it is forecast to need {lead}. That {worth}"
    contenders = forecast.contenders
    cheapest, dearest = (choose(contenders, key=forecast.count_serving_flops) for choose in (min, max))
    saving = 1 - forecast.count_serving_flops(cheapest) / forecast.count_serving_flops(dearest)
    serving = f"{cheapest} is the cheapest to serve, with {saving:.1%} fewer FLOPs per byte than {dearest}."
    bounds = [forecast.get_gap(name, leader).high for name in contenders]
    if forecast.has_sufficient_runs and max(bounds) < MAX_IMMATERIAL_BPB:
        return (
            f"{join_names(contenders)} are too close to matter for {target}: {leader} is forecast to need "
            f"{lead}. {serving}"
        )
    return (
        f"Cannot tell which is best for {target}. The forecast favours {leader}, with {lead}. "
        f"If it holds, that {_describe_worth(forecast, runner_up)} {serving}"
    )


def _describe_worth(forecast: Forecast, competitor: str) -> str:
    pair = forecast.summarize_pair(competitor, forecast.leader)
    money = "" if pair["money_saved"] is None else f" (about {pair['money_saved']:,.0f} at your price)"
    change = pair["token_ratio"] - 1
    return (
        f"saves {pair['compute_saved']:.0%} of the training compute{money}, and the same text takes "
        f"{abs(change):.1%} {'more' if change > 0 else 'fewer'} tokens to serve."
    )


def describe_sizes(forecast: Forecast) -> list[str]:
    """Return a sentence for each tokenizer that was fitted at several sizes."""
    sentences = []
    for name, sizes in forecast.summarize_sizes().items():
        (low, high), (smallest, largest) = sizes["as_good"], sizes["tried"]
        as_good = f"{low:,} to {high:,} are within" if low < high else "no other size is within"
        untried = [
            side for side, is_edge in (("smaller", low == smallest), ("larger", high == largest)) if is_edge
        ]
        edge = f" A {' or '.join(untried)} size than those tried may be better." if untried else ""
        sentences.append(
            f"The best forecast size of {name} is {sizes['best']:,} types, and {as_good} {NEGLIGIBLE_BPB} "
            f"bits per byte. Its embeddings take {sizes['embedding_fraction']:.1%} of the parameters and of "
            f"the compute.{edge}"
        )
    return sentences
