"""The weighted quasi-likelihood of a generalized linear model."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property

import numpy as np
from statsmodels.genmod import families
from statsmodels.genmod.families import links

from twophase._numerics.arrays import Floats, weighted_gram
from twophase._numerics.newton import solve_information

_MAX_HALVINGS = 20


def _is(family: families.Family, kind: type, link: type) -> bool:
    return (type(family), type(family.link)) == (kind, link)


def is_logistic(family: families.Family) -> bool:
    """Say whether a family is the binomial with the logit link."""
    return _is(family, families.Binomial, links.Logit)


def is_linear(family: families.Family) -> bool:
    """Say whether a family is the Gaussian with the identity link."""
    return _is(family, families.Gaussian, links.Identity)


def is_log_linear(family: families.Family) -> bool:
    """Say whether a family is the Poisson with the log link."""
    return _is(family, families.Poisson, links.Log)


def row_terms(family: families.Family, y: Floats, eta: Floats) -> tuple[Floats, ...]:
    """Return each row's half deviance, and its score, curvature and expected curvature in eta.

    The Poisson's half deviance omits a constant. It is not finite where the mean is impossible.
    """
    if is_logistic(family):
        sign = 1 - 2 * y
        against = sign * eta  # the log odds of the outcome that did not happen
        small = np.exp(-np.abs(eta))
        large = 1 / (1 + small)
        loss = np.maximum(against, 0) + np.log1p(small)
        small *= large
        curvature = small * large
        return loss, -sign * np.where(against > 0, large, small), curvature, curvature
    if is_linear(family):
        residuals, ones = y - eta, np.ones(len(y))
        return residuals**2 / 2, residuals, ones, ones
    if is_log_linear(family):
        mean = np.exp(eta)
        return mean - y * eta, y - mean, mean, mean
    link = family.link
    mean, slope = link.inverse(eta), link.inverse_deriv(eta)
    variance = family.variance(mean)
    possible = np.isfinite(mean) & ((mean >= 0) | isinstance(family, families.Gaussian))
    if isinstance(family, families.Binomial):
        possible &= mean <= 1
    loss = np.where(possible, family.resid_dev(y, mean) ** 2 / 2, np.inf)
    expected = slope**2 / variance
    bend = link.inverse_deriv2(eta) - expected * family.variance.deriv(mean)
    pull = (y - mean) / variance
    return loss, pull * slope, expected - pull * bend, expected


@dataclass(frozen=True)
class QuasiLikelihood:
    """Minus half the weighted deviance of outcomes ``y`` given p-by-n covariates ``x``."""

    family: families.Family
    y: Floats
    x: Floats
    weights: Floats
    offset: Floats | None = None

    def __call__(self, beta: Floats) -> QuasiLikelihoodAt:
        """Evaluate at some coefficients."""
        return QuasiLikelihoodAt(self, beta)

    def possible_step(self, beta: Floats, step: Floats) -> Floats:
        """Return a step from ``beta``, halved until it gives no row an impossible mean."""
        if is_logistic(self.family) or is_linear(self.family) or is_log_linear(self.family):
            return step
        with np.errstate(all="ignore"):
            steps = (step / 2**halvings for halvings in range(_MAX_HALVINGS))
            return next(
                (s for s in steps if np.isfinite(self(beta + s).value)), np.zeros_like(step)
            )

    @cached_property
    def gram(self) -> Floats:
        """The sum of w x x', which is a linear model's information at any coefficients."""
        return weighted_gram(self.x, self.weights)


class QuasiLikelihoodAt:
    """The quasi-likelihood at one point. ``row_scores`` are unweighted derivatives in ``eta``."""

    def __init__(self, likelihood: QuasiLikelihood, beta: Floats) -> None:
        self.likelihood = likelihood
        self.eta = beta @ likelihood.x
        if likelihood.offset is not None:
            self.eta += likelihood.offset
        loss, self.row_scores, self._observed, self._expected = row_terms(
            likelihood.family, likelihood.y, self.eta
        )
        self.value = -float(loss @ likelihood.weights)
        self.score = likelihood.x @ (self.row_scores * likelihood.weights)

    @cached_property
    def information(self) -> Floats:
        """Minus the Hessian."""
        if is_linear(self.likelihood.family):
            return self.likelihood.gram
        return weighted_gram(self.likelihood.x, self._observed * self.likelihood.weights)

    @cached_property
    def expected_information(self) -> Floats:
        """Fisher's information, which is ``information`` under a canonical link."""
        if self._expected is self._observed:
            return self.information
        return weighted_gram(self.likelihood.x, self._expected * self.likelihood.weights)

    def curvatures(self) -> tuple[Floats, Floats]:
        """Return each row's expected curvature in eta, and minus its score's expected second derivative."""
        family, second = self.likelihood.family, self._expected
        if is_logistic(family):
            return second, second * (1 - 2 * (self.likelihood.y - self.row_scores))
        if is_linear(family) or is_log_linear(family):
            return second, second * is_log_linear(family)
        link = family.link
        mean = link.inverse(self.eta)
        bend = 3 * link.inverse_deriv2(self.eta) - 2 * second * family.variance.deriv(mean)
        return second, bend * link.inverse_deriv(self.eta) / family.variance(mean)

    def step(self) -> Floats:
        """Return Newton's step."""
        return solve_information(self.information, self.score)
