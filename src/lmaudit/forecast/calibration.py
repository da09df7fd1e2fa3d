"""The constants of the forecast. `scripts/backtest.py` fits them and writes `calibration.json`."""

import math
from collections.abc import Sequence
from functools import cache
from pathlib import Path

import numpy as np
from pydantic import BaseModel, ConfigDict

from lmaudit.forecast.evidence import FEATURES, Feature
from lmaudit.forecast.scaling import Target

CALIBRATION_PATH = Path(__file__).with_name("calibration.json")
WIDENING_PER_OCTAVE = 0.25
"""An assumption, since nothing outside the backtest's range can be checked."""


class _Frozen(BaseModel):
    model_config = ConfigDict(frozen=True, defer_build=True)


class Fit(_Frozen):
    """Coefficients and errors, each per unit of the target's reducible loss."""

    coefficients: dict[Feature, float]
    """Of the gap in each feature, per byte."""
    margins: tuple[float, float]
    """The 95% half-width of a forecast is the norm of these times (1, |log ratio of the token counts|)."""


class Calibration(_Frozen):
    fits: dict[int, Fit]
    """By the bytes that the n-grams were counted on, in increasing order."""
    ranges: dict[str, tuple[float, float]]
    """The least and the greatest `parameters`, `tokens` and `vocab_size` in the backtest."""

    def interpolate_fit(self, counted_bytes: int) -> Fit:
        """Return the fit for `counted_bytes`, linear in its logarithm and constant beyond the ends."""

        def interpolate(values: list[float]) -> float:
            return float(np.interp(math.log(counted_bytes), np.log(list(self.fits)), values))

        fits = self.fits.values()
        coefficients = {
            name: interpolate([fit.coefficients.get(name, 0) for fit in fits]) for name in FEATURES
        }
        margins = [interpolate([fit.margins[index] for fit in fits]) for index in range(2)]
        return Fit.model_validate({"coefficients": coefficients, "margins": margins})

    def measure_extrapolation(
        self, target: Target, vocab_sizes: Sequence[float], counted_bytes: int
    ) -> dict[str, float]:
        """Return, for each quantity outside the backtest's range, its distance from that range in octaves."""
        values = {"parameters": [target.parameters], "tokens": [target.tokens], "vocab_size": vocab_sizes}
        ratios = {
            name: max(low / min(values[name]), max(values[name]) / high)
            for name, (low, high) in self.ranges.items()
        }
        ratios["counted_bytes"] = min(self.fits) / counted_bytes
        return {name: math.log2(ratio) for name, ratio in ratios.items() if ratio > 1}


@cache
def load_calibration() -> Calibration:
    return Calibration.model_validate_json(CALIBRATION_PATH.read_bytes())
