"""The power of a Wald test, from a few replicates' estimates and standard errors.

With the standardized error e = (estimate - effect) / se, the Wald statistic is effect / se + e. A
valid interval makes e standard normal, so only the standard errors need simulating, and they vary
little. They do move with e, most of all for a rare marker: writing 1 / se = a + b e, with a
independent of e, the statistic is normal with the mean effect * a and the SD |1 + effect * b|.

A small sample also biases the estimate away from 0 by a few percent, which adds as much as 0.04 to
the power. That is too little to see in the estimates themselves, but it shows in what is left of them
after their first-order error. It is taken as proportional to the effect up to the one simulated, and
as constant beyond, so that its noise is never magnified.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import Self

import numpy as np
from scipy.optimize import brentq
from scipy.special import ndtr

from twophase._numerics.arrays import Floats
from twophase.planning.performance import Figure

_FEWEST_FOR_SLOPE = 8
_JACKKNIFE_GROUPS = 50
_FURTHEST = 50.0  # standard errors, beyond which no detectable effect is sought


@dataclass(frozen=True)
class PowerCurve:
    """Power as a function of the effect, with the standard errors held at those that were found."""

    precisions: Floats  # a, in each replicate that succeeded
    slope: float  # b
    critical: Floats
    analysed: float  # the share that succeeded: a study that cannot be analysed detects nothing
    effect: float
    bias: float  # at that effect, in standard errors

    @classmethod
    def of(cls, readings: Floats, effect: float) -> Self:
        """Learn the curve from a row for each replicate, which is NaN if it failed.

        The columns are the estimate, its error, its limits, the full cohort's estimate, and the
        first-order difference between the two estimates. The last is NaN where it is unknown.
        """
        estimate, se, lower, upper, full, linear = readings[~np.isnan(readings[:, 0])].T
        precisions, slope, bias = 1 / se, 0.0, 0.0
        errors = (estimate - effect) / se
        if len(se) >= _FEWEST_FOR_SLOPE and np.ptp(errors) > 0:
            errors -= errors.mean()
            # A surrogate fixes part of e in one cohort, but over cohorts its variance is still 1.
            slope = float(errors @ precisions / max(errors @ errors, len(se) - 1))
            precisions -= slope * errors
            bias = _standardized_bias((estimate - full) / se, linear)
        return cls(
            precisions, slope, (upper - lower) / (2 * se), len(se) / len(readings), effect, bias
        )

    def __call__(self, effect: float) -> float:
        """Return the chance that the interval excludes 0."""
        if not self.analysed:
            return 0.0
        means, sd = effect * self.precisions, abs(1 + effect * self.slope)
        if self.effect:
            means = means + self.bias * np.clip(effect / self.effect, -1, 1)
        chances = ndtr((means - self.critical) / sd) + ndtr((-means - self.critical) / sd)
        return self.analysed * float(chances.mean())

    def detectable(self, power: float, direction: float) -> float:
        """Return the size of the effect, of one sign, that has some power; NaN if none has."""
        if not self.analysed:
            return np.nan
        furthest = np.copysign(_FURTHEST / self.precisions.mean(), direction)
        if self(furthest) < power:
            return np.nan
        share = brentq(lambda share: self(share * furthest) - power, 0.0, 1.0)
        return float(abs(share * furthest))


def _standardized_bias(errors: Floats, linear: Floats) -> float:
    """Return the mean standardized error, using that ``linear`` has a mean of 0.

    It is shrunk by the share of its square that its own Monte Carlo variance accounts for.
    """
    known = ~np.isnan(errors + linear)
    errors, linear, count = errors[known], linear[known], known.sum()
    if count < _FEWEST_FOR_SLOPE or not np.ptp(linear) > 0:
        return 0.0
    left = errors - linear * np.cov(errors, linear)[0, 1] / linear.var(ddof=1)
    mean, noise = float(left.mean()), float(left.var(ddof=2) / count)
    return mean - noise / mean if mean**2 > noise else 0.0


def wald_power(readings: Floats, effect: float) -> Figure:
    """Return the power at the simulated effect, and its jackknife Monte Carlo error."""
    count = min(len(readings), _JACKKNIFE_GROUPS)
    groups = np.arange(len(readings)) % count
    without = [PowerCurve.of(readings[groups != group], effect)(effect) for group in range(count)]
    return PowerCurve.of(readings, effect)(effect), float(np.std(without) * (count - 1) ** 0.5)
