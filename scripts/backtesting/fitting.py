"""Fit the forecast to published pairs, and cross-validate the whole procedure.

A fit chooses its features and estimates its errors by an inner cross-validation. So the outer one, which
leaves out every tokenizer of a pair's families, covers those choices too.
"""

from collections.abc import Callable, Sequence
from functools import cache
from itertools import combinations

import numpy as np
from scipy.optimize import minimize
from scipy.special import stdtrit

from backtesting.published import Pair
from lmaudit.forecast.calibration import Fit
from lmaudit.forecast.evidence import FEATURES, Feature
from lmaudit.forecast.gaps import ForecastGap, compute_budget_effect, compute_error_terms, forecast_gap

type Form = tuple[Feature, ...]
FORMS: list[Form] = [form for count in (1, 2) for form in combinations(FEATURES, count)]


def fit_forecast(pairs: Sequence[Pair]) -> Fit:
    """Return the fit of the form with the least cross-validated error."""
    pairs = [pair for pair in pairs if pair.is_fitted]
    weights = np.array([pair.weight for pair in pairs])
    truths = np.array([_compute_relative_gap(pair) for pair in pairs])
    predictions = {form: _predict_out_of_sample(pairs, form) for form in FORMS}
    form = min(FORMS, key=lambda form: weights @ (predictions[form] - truths) ** 2)
    coefficients = dict(zip(form, _fit_coefficients(pairs, form).tolist(), strict=True))
    return Fit(coefficients=coefficients, margins=_fit_margins(pairs, predictions[form] - truths, weights))


def cross_validate(pairs: Sequence[Pair]) -> list[ForecastGap]:
    """Return the forecast of each pair from a fit that saw no tokenizer of its families."""
    fit_without = _fit_folds(pairs, fit_forecast)
    return [
        forecast_gap(*pair.candidates, pair.target, pair.budget, fit_without(pair.families)) for pair in pairs
    ]


def _fit_folds[T](pairs: Sequence[Pair], fit: Callable[[list[Pair]], T]) -> Callable[[frozenset[str]], T]:
    return cache(lambda families: fit([pair for pair in pairs if not pair.families & families]))


def _predict_out_of_sample(pairs: Sequence[Pair], form: Form) -> np.ndarray:
    fit_without = _fit_folds(pairs, lambda training: _fit_coefficients(training, form))
    return np.array([_subtract_features(pair, form) @ fit_without(pair.families) for pair in pairs])


def _fit_coefficients(pairs: Sequence[Pair], form: Form) -> np.ndarray:
    scales = np.sqrt([pair.weight for pair in pairs])
    features = np.array([_subtract_features(pair, form) for pair in pairs]).reshape(-1, len(form))
    truths = np.array([_compute_relative_gap(pair) for pair in pairs])
    return np.linalg.lstsq(features * scales[:, None], truths * scales)[0]


def _fit_margins(pairs: Sequence[Pair], residuals: np.ndarray, weights: np.ndarray) -> tuple[float, float]:
    """Return `Fit.margins`: the maximum-likelihood SDs times Student's t.

    Errors within a family are related, so the degrees of freedom count families and not pairs.
    """
    terms = np.array([compute_error_terms(*pair.candidates) for pair in pairs])

    def compute_loss(log_sds: np.ndarray) -> float:
        variances = terms**2 @ np.exp(2 * log_sds)
        return weights @ (np.log(variances) + residuals**2 / variances)

    sds = np.exp(minimize(compute_loss, np.log([0.01, 0.1]), bounds=[(-9, 1)] * 2).x)
    family_count = len({family for pair in pairs for family in pair.families})
    return tuple((stdtrit(family_count - 1, 0.975) * sds).tolist())


def _subtract_features(pair: Pair, form: Form) -> np.ndarray:
    first, second = pair.candidates
    return np.array([first.rates[name] - second.rates[name] for name in form])


def _compute_relative_gap(pair: Pair) -> float:
    """Return the published gap at equal tokens, per unit of reducible loss."""
    budget_effect = compute_budget_effect(*pair.candidates, pair.target, pair.budget)
    return (pair.gap - budget_effect) / pair.target.reducible_bpb
