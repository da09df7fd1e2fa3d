"""The table and the figure of a comparison's forecast."""

from lmaudit.comparison.forecast import Forecast
from lmaudit.comparison.recommendation import describe_target
from lmaudit.progress import format_bytes
from lmaudit.report.figures import PHONE_WIDTH, Chart, create_figure, shorten_label
from lmaudit.report.study.runs import INTERVAL_COLUMNS
from lmaudit.report.tables import Column, Table


def build_forecast_table(forecast: Forecast) -> Table:
    columns = [
        Column("tokenizer"),
        Column("behind", format="+.4f"),
        *INTERVAL_COLUMNS,
        Column("compute_saved", "compute saved", ".0%"),
        Column("token_ratio", "tokens", "{:.2f}x".format),
        Column("vocab_size", "types", ","),
        Column("embedding_fraction", "embeddings", ".1%"),
    ]
    rows = []
    for name in forecast.ranking:
        pair, size = (
            forecast.summarize_pair(name, forecast.leader),
            round(forecast.candidates[name].vocab_size),
        )
        gap = [
            None if name == forecast.leader else pair[key] for key in ("mean", "low", "high", "compute_saved")
        ]
        token_ratio = forecast.compute_token_ratio(name, forecast.leader)
        rows.append([name, *gap, token_ratio, size, forecast.target.compute_embedding_fraction(size)])
    note = (
        f"The leader is {forecast.leader}. The forecast comes from counts on "
        f"{format_bytes(forecast.counted_bytes)} of text, and its intervals include its errors on "
        "published models."
    )
    return Table("forecast", f"Forecast for {describe_target(forecast)}", columns, rows, note)


def draw_forecast(forecast: Forecast) -> Chart:
    gaps = [forecast.get_gap(name, forecast.leader) for name in forecast.ranking]
    errors = [[gap.mean - gap.low for gap in gaps], [gap.high - gap.mean for gap in gaps]]
    with create_figure(size=(PHONE_WIDTH, 1.0 + 0.26 * len(gaps))) as (figure, (axes,)):
        axes.axvline(0, color="black", linewidth=0.8)
        axes.errorbar([gap.mean for gap in gaps], range(len(gaps)), xerr=errors, fmt="o", capsize=3)
        axes.set_yticks(range(len(gaps)), [shorten_label(name, 24) for name in forecast.ranking])
        axes.set_ylim(len(gaps) - 0.5, -0.5)
        axes.locator_params(axis="x", nbins=5)
        axes.set_xlabel(f"forecast bits per byte\nbehind {shorten_label(forecast.leader, 30)}")
    caption = (
        f"Forecast bits per byte behind {forecast.leader}, for {describe_target(forecast)}, with 95% "
        "intervals. Further right is worse."
    )
    points = [
        {"tokenizer": name, "behind": gap.mean, "low": gap.low, "high": gap.high}
        for name, gap in zip(forecast.ranking, gaps, strict=True)
    ]
    return Chart("forecast", figure, caption, points)
