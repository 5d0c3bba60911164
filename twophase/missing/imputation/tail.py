"""A marker below its detection limit, where nothing was seen and a shape must be assumed."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np
from scipy.special import log_ndtr, ndtri_exp

from twophase._numerics.arrays import Floats
from twophase._numerics.newton import Quadratic, invert_information, maximize
from twophase.missing.imputation.variables import ImputedVariable

_VALUES = 400
_COVERED = 0.9  # of the censored subjects' limits, so that one diluted sample does not set the tail
# What a scale must gain over the variable's own, in log-likelihood, to be preferred.
_HANDICAPS = {"linear": 0.0, "log": 2.0, "root": 4.0}
# Each scale's transform, its inverse, and the log of its derivative.
TRANSFORMS: dict[str, tuple[Callable[[Floats], Floats], ...]] = {
    "linear": (lambda x: x, lambda w: w, np.zeros_like),
    "log": (np.log, np.exp, lambda x: -np.log(x)),
    "root": (np.cbrt, lambda w: w * w * w, lambda x: -np.log(3 * np.cbrt(x) ** 2)),
}


@dataclass(frozen=True)
class CensoredNormal:
    """A normal regression of a variable on its scale; ``error`` is that of log ``sigma``."""

    fitted: Floats
    sigma: float
    error: float
    loglike: float

    @classmethod
    def fit(cls, variable: ImputedVariable, predictors: Floats) -> CensoredNormal:
        """Fit the measured subjects. The likelihood is concave in slopes / sigma and 1 / sigma."""
        transform, _, log_slope = TRANSFORMS[variable.scale]
        measured, known = variable.measured, variable.known
        reported = transform(np.where(known, variable.values, variable.limit)[measured])
        center, sd, below = reported.mean(), reported.std(), ~known[measured]
        predictors = np.vstack([np.ones(len(known)), predictors])
        columns = np.vstack([-predictors[:, measured], (reported - center) / sd])
        count, ridge = int(known.sum()), np.append(np.full(len(predictors), 0.01), 0.0)

        def objective(params: Floats) -> Quadratic:
            at = params @ columns
            value, slope, bend = at**2 / -2, -at, np.ones(len(at))
            value[below] = log_ndtr(at[below])
            slope[below] = np.exp(at[below] ** 2 / -2 - value[below]) / math.sqrt(2 * math.pi)
            bend[below] = slope[below] * (at[below] + slope[below])
            score, information = columns @ slope - ridge * params, (columns * bend) @ columns.T
            score[-1] += count / params[-1]
            information[-1, -1] += count / params[-1] ** 2
            total = value.sum() + count * np.log(params[-1]) - ridge @ params**2 / 2
            return Quadratic(float(total), score, information + np.diag(ridge))

        found = maximize(objective, np.append(np.zeros(len(predictors)), 1.0), tol=0.1)
        slopes, inverse = found.params[:-1], found.params[-1]
        return cls(
            center + sd / inverse * slopes @ predictors,
            sd / inverse,
            np.sqrt(invert_information(found.at.information)[-1, -1]) / inverse,
            found.at.value - count * np.log(sd) + log_slope(variable.values[known]).sum(),
        )


def choose_scale(variable: ImputedVariable, predictors: Floats) -> ImputedVariable:
    """Put a positive variable with values below a limit on the scale that is most nearly normal."""
    reported = np.append(variable.values[variable.known], variable.limit[variable.below])
    if not variable.below.any() or reported.min() <= 0:
        return replace(variable, scale="linear")
    return max(
        (replace(variable, scale=scale) for scale in _HANDICAPS),
        key=lambda own: CensoredNormal.fit(own, predictors).loglike - _HANDICAPS[own.scale],
    )


@dataclass(frozen=True)
class Tail:
    """Rising ``values`` that stand for everything under ``limit``.

    Attributes
    ----------
    masses : their relative masses, for a subject whose conditions are at their means.
    error : the standard error of the log of their depth.
    """

    scale: str
    limit: float
    values: Floats
    masses: Floats
    error: float

    @classmethod
    def fit(cls, variable: ImputedVariable, conditions: Floats, response: Floats) -> Tail:
        """Continue below the limit the normal distribution that the measured subjects suggest."""
        transform, inverse, _ = TRANSFORMS[variable.scale]
        normal = CensoredNormal.fit(variable, np.vstack([conditions, response]))
        limits, fitted = variable.limit[variable.below], normal.fitted
        limit = np.quantile(limits, [_COVERED], method="higher")
        mean, sd = fitted.mean(), np.hypot(fitted.std(), normal.sigma)
        shares = log_ndtr((transform(limit) - mean) / sd) + np.log(
            np.arange(0.5, _VALUES) / _VALUES
        )
        values = mean + sd * ndtri_exp(shares)
        values[0] = min(values[0], transform(limits.min()) - normal.sigma / 4)

        columns = np.vstack([np.ones(len(fitted)), conditions]).T
        slopes = np.linalg.lstsq(columns, fitted)[0]
        spread = np.hypot((fitted - columns @ slopes).std(), normal.sigma)
        log_masses = (((values - mean) / sd) ** 2 - ((values - slopes[0]) / spread) ** 2) / 2
        masses = np.exp(np.maximum(log_masses - log_masses.max(), -600))
        return cls(variable.scale, limit.item(), inverse(values), masses, normal.error)

    def stretch(self, values: Floats, limits: Floats, deviate: float) -> Floats:
        """Move drawn values to the depth that another estimate of the spread would give."""
        transform, inverse, _ = TRANSFORMS[self.scale]
        low, values = values < self.limit, values.copy()
        tops = transform(np.minimum(limits, self.limit)[low])
        values[low] = inverse(tops - (tops - transform(values[low])) * np.exp(self.error * deviate))
        return values
