"""Hold the forecast against published results of large models. With no option, it takes seconds.

    python scripts/backtest.py                 score the stored measurements
    python scripts/backtest.py --write         also replace the shipped calibration and the manual's figure
    python scripts/backtest.py --data DIR      first rebuild and measure the tokenizers

`--data` needs tokenizers 0.23, for its Unigram trainer, and the text that `backtesting/texts.py` describes.
"""

import argparse
import math
from pathlib import Path

from backtesting.fitting import cross_validate, fit_forecast
from backtesting.measurements import COUNTED_BYTES, measure_designs, read_measurements
from backtesting.published import Pair, read_pairs
from backtesting.scores import draw_figure, format_table

from lmaudit.forecast.calibration import CALIBRATION_PATH, Calibration
from lmaudit.forecast.evidence import Feature
from lmaudit.forecast.gaps import ForecastGap

FIGURE_PATH = Path(__file__).parents[1] / "docs" / "images" / "backtest.png"


def fit_calibration(pairs_by_size: dict[int, list[Pair]]) -> Calibration:
    pairs = pairs_by_size[max(pairs_by_size)]
    values = {
        "parameters": [pair.target.parameters for pair in pairs],
        "tokens": [pair.target.tokens for pair in pairs],
        "vocab_size": [candidate.vocab_size for pair in pairs for candidate in pair.candidates],
    }
    return Calibration(
        fits={size: fit_forecast(pairs) for size, pairs in pairs_by_size.items()},
        ranges={name: (min(column), max(column)) for name, column in values.items()},
    )


def subtract_feature(pair: Pair, feature: Feature) -> ForecastGap:
    """Return a baseline's gap, which has a sign and an order but no interval."""
    first, second = pair.candidates
    return ForecastGap(first.rates[feature] - second.rates[feature], -math.inf, math.inf)


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--data", type=Path, metavar="DIR")
    parser.add_argument("--work", type=Path, default=Path("outputs/backtest"), metavar="DIR")
    parser.add_argument("--designs", nargs="*", default=[], help="measure only these")
    parser.add_argument("--write", action="store_true")
    args = parser.parse_args()
    if args.data:
        measure_designs(args.designs, args.data, args.work.resolve())
    measurements = read_measurements()
    pairs_by_size = {size: read_pairs(measurements, size) for size in COUNTED_BYTES}
    results = {
        f"Forecast, {size / 1e6:g} MB": list(zip(pairs, cross_validate(pairs), strict=True))
        for size, pairs in reversed(pairs_by_size.items())
    }
    for name, feature in (("Tokens per byte", "tokens"), ("Bigram, 30 MB", "bigram")):
        results[name] = [
            (pair, subtract_feature(pair, feature)) for pair in pairs_by_size[max(COUNTED_BYTES)]
        ]
    calibration = fit_calibration(pairs_by_size)
    print(format_table(results))
    for size, fit in calibration.fits.items():
        print(f"{size / 1e6:g} MB: {fit}")
    if args.write:
        CALIBRATION_PATH.write_text(calibration.model_dump_json(indent=1) + "\n")
        draw_figure(next(iter(results.values())), FIGURE_PATH)


if __name__ == "__main__":
    main()
