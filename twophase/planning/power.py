"""The power of a Wald test, from a few replicates' estimates and standard errors.

With the standardized error e = (estimate - effect) / se, the Wald statistic is effect / se + e. A
valid interval makes e standard normal, so only the standard errors need simulating, and they vary
little. They do move with e, most of all for a rare marker: writing 1 / se = a + b e, with a
independent of e, the statistic is normal with the mean effect * a and the SD |1 + effect * b|.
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

    @classmethod
    def of(cls, readings: Floats, effect: float) -> Self:
        """Learn the curve from rows of an estimate, its error and its limits; NaN is a failure."""
        estimate, se, lower, upper = readings[~np.isnan(readings[:, 0])].T
        precisions, slope = 1 / se, 0.0
        errors = (estimate - effect) / se
        if len(se) >= _FEWEST_FOR_SLOPE and np.ptp(errors) > 0:
            errors -= errors.mean()
            slope = float(errors @ precisions / (errors @ errors))
            precisions -= slope * errors
        return cls(precisions, slope, (upper - lower) / (2 * se), len(se) / len(readings))

    def __call__(self, effect: float) -> float:
        """Return the chance that the interval excludes 0."""
        if not self.analysed:
            return 0.0
        means, sd = effect * self.precisions, abs(1 + effect * self.slope)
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


def wald_power(readings: Floats, effect: float) -> Figure:
    """Return the power at the simulated effect, and its jackknife Monte Carlo error."""
    count = min(len(readings), _JACKKNIFE_GROUPS)
    groups = np.arange(len(readings)) % count
    without = [PowerCurve.of(readings[groups != group], effect)(effect) for group in range(count)]
    return PowerCurve.of(readings, effect)(effect), float(np.std(without) * (count - 1) ** 0.5)
