"""How an estimator performed over the replicates, with Monte Carlo errors."""

from __future__ import annotations

import numpy as np
from scipy.special import ndtri

from twophase._numerics.arrays import Floats

MEASURES = ("mean", "bias", "sd", "rmse", "mean_se", "coverage", "power", "efficiency")
Figure = tuple[float, float]  # a value and its Monte Carlo error
_UNKNOWN = (np.nan, np.nan)


def mean(values: Floats) -> Figure:
    """Return a mean and its standard error."""
    if len(values) < 2:
        return (float(values[0]), np.nan) if len(values) else _UNKNOWN
    shifted = values - values[0]  # exact where the values are all equal
    return float(values[0] + shifted.mean()), float(shifted.std(ddof=1) / len(values) ** 0.5)


def _root(figure: Figure) -> Figure:
    value, error = figure
    return value**0.5, error / (2 * value**0.5) if value else error


def _share(flags: np.ndarray, known: Floats) -> Figure:
    if not len(flags) or np.isnan(known).any():
        return _UNKNOWN
    share = float(flags.mean())
    return share, (share * (1 - share) / len(flags)) ** 0.5


def squared_deviations(estimates: Floats) -> Floats:
    """Return values whose mean is the variance; NaN marks a failed replicate in both."""
    found = estimates[~np.isnan(estimates)]
    if len(found) < 2:
        return np.full(len(estimates), np.nan)
    return (estimates - mean(found)[0]) ** 2 * len(found) / (len(found) - 1)


def relative_efficiency(own: Floats, reference: Floats) -> Figure:
    """Return the reference's variance over this one's. The error allows for shared cohorts."""
    variances, contributions = [], []
    for estimates in (reference, own):
        squares = squared_deviations(estimates)
        found = ~np.isnan(squares)
        if not (found.any() and squares[found].mean() > 0):
            return _UNKNOWN
        variances.append(squares[found].mean())
        contributions.append(np.where(found, squares / variances[-1] - 1, 0.0) / found.sum())
    ratio = float(variances[0] / variances[1])
    return ratio, ratio * float(np.linalg.norm(contributions[0] - contributions[1]))


def performance(readings: Floats, truth: float, null: float, alpha: float) -> dict[str, Figure]:
    """Judge the replicates that succeeded: rows of an estimate, its error and its limits.

    A fifth column holds phase-two errors. They then replace the errors, and give the intervals
    for coverage, since the truth is the one cohort's own value.
    """
    estimate, se, lower, upper, *phase_two = readings.T
    average, error = mean(estimate)
    power = _share((lower > null) | (upper < null), lower)
    if phase_two:
        se = phase_two[0]
        margin = ndtri(1 - alpha / 2) * (se if se.any() else se * np.nan)
        lower, upper = estimate - margin, estimate + margin
    return {
        "mean": (average, error),
        "bias": (average - truth, error + 0 * truth),
        "sd": _root(mean(squared_deviations(estimate))),
        "rmse": _root(mean((estimate - truth) ** 2)),
        "mean_se": mean(se),
        "coverage": _share((lower <= truth) & (truth <= upper), lower + truth),
        "power": power,
    }
