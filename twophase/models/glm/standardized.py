"""A generalized linear model on a scale where one tolerance suits any outcome and covariates."""

from __future__ import annotations

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
from scipy.special import logsumexp
from statsmodels.genmod.families import links

from twophase._numerics.arrays import Bools, Floats
from twophase._numerics.glm import QuasiLikelihood, QuasiLikelihoodAt
from twophase._numerics.newton import Maximum, collapsed, maximize
from twophase._numerics.scaling import standardize
from twophase.models.glm.family import GLMFamily

_MAX_STEP = 10.0  # in standard deviations of a covariate


@dataclass(frozen=True)
class Standardized:
    """The objective in coefficients beta, where ``params = to_params @ beta``.

    Attributes
    ----------
    intercept : the position of the constant column, if there is one.
    level : the linear predictor, less the offset, that fits the outcome's mean.
    dispersion : the outcome's dispersion about its mean, which the weights are divided by.
    """

    likelihood: QuasiLikelihood
    to_params: Floats
    intercept: int | None
    level: float
    dispersion: float

    @classmethod
    def build(
        cls, kind: GLMFamily, y: Floats, exog: Floats, weights: Floats, offset: Floats | None
    ) -> Standardized:
        """Centre and scale the n-by-p covariates, and scale the objective."""
        family, total = kind.family, weights.sum()
        mean = np.array([weights @ y / total])
        dispersion, unit = 1.0, 1.0
        if kind.has_scale:
            dispersion = float(weights @ (y - mean) ** 2 / total / family.variance(mean)[0])
        if isinstance(family.link, links.Power):  # the coefficients then have the outcome's units
            unit = float(np.sqrt(dispersion / family.weights(mean)[0]))
        level = float(family.link(mean)[0])
        if offset is not None and kind.link == "Log":
            level -= logsumexp(offset, b=weights / total)
        elif offset is not None:
            level -= weights @ offset / total

        intercept = _constant_column(exog)
        x, scaling = standardize(exog.T, center=intercept is not None)
        to_params = np.diag(1 / scaling.sd)
        if intercept is not None:
            x[intercept] = 1.0
            to_params[intercept] = -scaling.center / scaling.sd
            to_params[intercept, intercept] = 1.0
            to_params[intercept] /= scaling.center[intercept]
        if unit != 1:
            x *= unit
        likelihood = QuasiLikelihood(family, y, x, weights / dispersion, offset)
        return cls(likelihood, to_params * unit, intercept, level, dispersion)

    @cached_property
    def from_params(self) -> Floats:
        """The inverse of ``to_params``."""
        inverse = np.diag(1 / self.to_params.diagonal())
        if self.intercept is not None:
            own = inverse[self.intercept, self.intercept]
            inverse[self.intercept] = -own * self.to_params[self.intercept] * inverse.diagonal()
            inverse[self.intercept, self.intercept] = own
        return inverse

    @cached_property
    def _flat(self) -> Floats:
        """The coefficients that come nearest to giving every row the outcome's mean."""
        x = self.likelihood.x
        if self.intercept is None:
            return np.linalg.lstsq(x @ x.T, x.sum(axis=1) * self.level)[0]
        return np.eye(len(x))[self.intercept] * self.level / x[self.intercept, 0]

    @cached_property
    def null_information(self) -> Floats:
        """The expected information at the default starting values."""
        return self._first.expected_information

    @cached_property
    def _first(self) -> QuasiLikelihoodAt:
        with np.errstate(all="ignore"):
            return self.likelihood(self._flat)

    def maximize(
        self, likelihood: QuasiLikelihood, start: Floats | None, maxiter: int = 100
    ) -> Maximum[QuasiLikelihoodAt]:
        """Maximise this objective, or the same with other weights, starting from some ``params``."""

        def objective(beta: Floats) -> QuasiLikelihoodAt:
            known = likelihood is self.likelihood and np.array_equal(beta, self._flat)
            return self._first if known else likelihood(beta)

        unbounded = isinstance(likelihood.family.link, links.Power)
        return maximize(
            objective,
            self._flat if start is None else self.from_params @ start,
            maxiter=maxiter,
            max_step=np.inf if unbounded else _MAX_STEP,
        )

    def diverging(self, maximum: Maximum[QuasiLikelihoodAt]) -> Bools:
        """Flag the coefficients that are infinite, or that the rows with weight do not identify."""
        now, before = maximum.at.expected_information, self.null_information
        flags = maximum.diverging | collapsed(now, before)
        place = self.intercept
        if place is None or not flags.any():
            return flags
        # Centring spreads a covariate's divergence to the intercept, so it is undone.
        shift = np.zeros_like(now)
        shift[place] = flags * self.to_params[place] / self.to_params[place, place]
        shift[place, place] = 0.0
        step, back = maximum.remaining_step, np.eye(len(now)) - shift
        own = replace(maximum, remaining_step=step + shift @ step).diverging
        flags[place] = (own | collapsed(back.T @ now @ back, back.T @ before @ back))[place]
        return flags


def _constant_column(exog: Floats) -> int | None:
    for place in np.flatnonzero((exog[0] == exog[-1]) & (exog[0] != 0)):
        if (exog[:, place] == exog[0, place]).all():
            return int(place)
    return None
