"""The distribution of the imputed variables given the cheap ones, and candidates drawn from it.

It is a chain of regressions: first the categories, by multinomial logits, and then the continuous
variables, as normal on their own, a cube-root or a log scale. Each has the cheap predictors and the
variables before it. A continuous candidate is named by a standard normal score: of its residual, or, below a
detection limit, of its place among the values that are below.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from copy import copy
from dataclasses import dataclass, replace
from functools import reduce

import numpy as np
from scipy.linalg import block_diag
from scipy.special import log_ndtr, ndtri_exp

from twophase._numerics.arrays import Bools, Floats, Ints
from twophase._numerics.candidate_scores import Derivatives, Linear, ScorePart, expected_score
from twophase._numerics.newton import Quadratic, maximize
from twophase.missing.imputation.variables import ImputedVariable

# Of a coefficient, for an indicator or two standard deviations: it only keeps sparse levels finite.
_PRIOR_SD = 2.5
# What a scale must gain over the variable's own, in log-likelihood, to be preferred.
_HANDICAPS = {"linear": 0.0, "log": 2.0, "root": 4.0}
# Each scale's transform, its inverse, and the log of its derivative.
_TRANSFORMS: dict[str, tuple[Callable[[Floats], Floats], ...]] = {
    "linear": (lambda x: x, lambda w: w, np.zeros_like),
    "log": (lambda x: np.log(np.maximum(x, 0)), np.exp, lambda x: -np.log(x)),
    "root": (np.cbrt, lambda w: w * w * w, lambda x: -np.log(3 * np.cbrt(x) ** 2)),
}


class Categorical:
    """A category's regression. ``working`` holds each subject's level, NaN if unknown."""

    def __init__(self, variable: ImputedVariable, width: int) -> None:
        assert variable.labels is not None
        self.variable, self.working, self.known = variable, variable.values, variable.known
        self.reported, self.levels = self.working, len(variable.labels)
        self.size = (self.levels - 1) * width

    def values(self, working: Floats) -> Floats:
        """Return the variable's own values."""
        return working

    def features(self, working: Floats) -> list[Floats]:
        """Return the variable as predictors of later ones."""
        return [1.0 * (working == level) for level in range(1, self.levels)]

    def precision(self, of_predictors: Floats) -> Floats:
        """Return the prior precision of each parameter."""
        return np.tile(of_predictors, self.levels - 1)

    def _fit(self, linear: Linear, working: Floats, params: Floats) -> tuple[Floats, list[Floats]]:
        logits = [linear.predictor(own) for own in params.reshape(self.levels - 1, -1)]
        highest = reduce(np.maximum, logits, np.zeros(1))  # logaddexp is four times as slow
        total = highest + np.log(sum((np.exp(eta - highest) for eta in logits), np.exp(-highest)))
        own = sum(flag * eta for flag, eta in zip(self.features(working), logits, strict=True))
        return own - total, [eta - total for eta in logits]

    def loglike(self, linear: Linear, working: Floats, params: Floats) -> Floats:
        """Return the log probability of each candidate's level."""
        return self._fit(linear, working, params)[0]

    def derivatives(self, linear: Linear, working: Floats, params: Floats) -> Derivatives:
        """Return ``loglike`` with its derivatives."""
        loglike, log_chances = self._fit(linear, working, params)
        chances, parts = np.exp(log_chances), []
        for number, (flag, chance) in enumerate(zip(self.features(working), chances, strict=True)):
            parts += linear.parts(flag - chance, number * len(linear))

        def information(weights: Floats) -> Floats:
            pairs = list(enumerate(chances))
            return np.block(
                [[linear.gram(weights * p * ((a == b) - q)) for b, q in pairs] for a, p in pairs]
            )

        return Derivatives(loglike, parts, information)

    def start(self, linear: Linear, precision: Floats) -> Floats:
        """Fit the subjects whose level is known."""
        working = self.working[self.known][None]
        own, ones = _among(linear, self.known), np.ones(working.shape)

        def objective(params: Floats) -> Quadratic:
            at = self.derivatives(own, working, params)
            return Quadratic(
                float(at.loglike.sum() - precision @ params**2 / 2),
                expected_score(at.parts, ones, self.size) - precision * params,
                at.information(ones) + np.diag(precision),
            )

        return maximize(objective, np.zeros(self.size), tol=1.0, max_step=4.0).params


class Continuous:
    """A normal regression, whose last parameter is log sigma. ``working`` is standardized."""

    levels = 1

    def __init__(self, variable: ImputedVariable, width: int) -> None:
        self.variable, self.known, self.size = variable, variable.known, width + 1
        self.below = np.flatnonzero(variable.below)
        with np.errstate(divide="ignore"):
            values, limit = map(_TRANSFORMS[variable.scale][0], (variable.values, variable.limit))
        self.center, self.sd = values[self.known].mean(), values[self.known].std()
        self.working, self.limit = ((own - self.center) / self.sd for own in (values, limit))
        self.reported = np.where(variable.below, self.limit, self.working)

    def values(self, working: Floats) -> Floats:
        """Return the variable's own values; those that are known, to the last digit."""
        values = _TRANSFORMS[self.variable.scale][1](working * self.sd + self.center)
        return np.where(self.known, self.variable.values, values)

    def features(self, working: Floats) -> list[Floats]:
        """Return the variable as a predictor of later ones."""
        return [working / 2]

    def precision(self, of_predictors: Floats) -> Floats:
        """Return the prior precision of each parameter."""
        return np.append(of_predictors, 0.0)

    def place(self, linear: Linear, scores: Floats, params: Floats) -> tuple[Floats, Floats]:
        """Return the candidates at some scores, and the log density of what is known of each."""
        mean, sigma = linear.predictor(params[:-1]), np.exp(params[-1])
        working = np.where(self.known, self.working, mean + sigma * scores)
        evidence = np.where(self.known, -(((self.working - mean) / sigma) ** 2) / 2, 0.0)
        if self.below.size:
            own = mean[..., self.below]
            log_share = log_ndtr((self.limit[self.below] - own) / sigma)
            residuals = ndtri_exp(log_share + log_ndtr(scores[:, self.below]))
            working[:, self.below], evidence[..., self.below] = own + sigma * residuals, log_share
        return working, evidence

    def _residuals(self, linear: Linear, working: Floats, params: Floats) -> Floats:
        return np.asarray((working - linear.predictor(params[:-1])) * np.exp(-params[-1]))

    def loglike(self, linear: Linear, working: Floats, params: Floats) -> Floats:
        """Return the log density of each candidate."""
        return np.asarray(self._residuals(linear, working, params) ** 2 / -2 - params[-1])

    def derivatives(self, linear: Linear, working: Floats, params: Floats) -> Derivatives:
        """Return ``loglike`` with its derivatives."""
        residuals, inverse = self._residuals(linear, working, params), np.exp(-params[-1])
        squares, slopes, ones = residuals**2, residuals * inverse, np.ones((1, working.shape[1]))

        def information(weights: Floats) -> Floats:
            matrix = np.empty((self.size, self.size))
            matrix[:-1, :-1] = linear.gram(weights) * inverse**2
            matrix[-1, :-1] = matrix[:-1, -1] = 2 * linear.sums(weights * slopes).sum(axis=1)
            matrix[-1, -1] = 2 * np.vdot(weights, squares)
            return matrix

        parts = [*linear.parts(slopes), ScorePart(len(linear), squares - 1, ones)]
        return Derivatives(squares / -2 - params[-1], parts, information)

    def fit_measured(self, linear: Linear) -> tuple[Floats, float, Floats]:
        """Fit the measured subjects: the parameters, the log-likelihood and the residuals.

        In the coefficients over sigma and 1 / sigma, a censored normal likelihood is concave.
        """
        measured = self.variable.measured
        own, is_known = _among(linear, measured), self.known[measured]
        bound = np.where(self.known, self.working, self.limit)[measured]
        columns = np.vstack([-own.fixed, *(-v for v in own.varying), bound])
        count, ridge = int(is_known.sum()), np.append(np.full(len(own), 0.01), 0.0)

        def objective(params: Floats) -> Quadratic:
            at = params @ columns
            value, slope, bend = at**2 / -2, -at, np.ones(len(at))
            below = at[~is_known]
            value[~is_known] = log_ndtr(below)
            slope[~is_known] = np.exp(below**2 / -2 - value[~is_known]) / math.sqrt(2 * math.pi)
            bend[~is_known] = slope[~is_known] * (below + slope[~is_known])
            score, information = columns @ slope - ridge * params, (columns * bend) @ columns.T
            score[-1] += count / params[-1]
            information[-1, -1] += count / params[-1] ** 2
            total = value.sum() + count * np.log(params[-1]) - ridge @ params**2 / 2
            return Quadratic(float(total), score, information + np.diag(ridge))

        found = maximize(objective, np.append(np.zeros(len(own)), 1.0), tol=0.1)
        *slopes, inverse = found.params
        jacobian = count * np.log(self.sd)
        jacobian -= _TRANSFORMS[self.variable.scale][2](self.variable.values[self.known]).sum()
        params = np.append(np.divide(slopes, inverse), -np.log(inverse))
        return params, found.at.value - jacobian, found.params @ columns

    def start(self, linear: Linear, precision: Floats) -> Floats:
        """Fit the measured subjects."""
        return self.fit_measured(linear)[0]


def link_of(variable: ImputedVariable, width: int) -> Categorical | Continuous:
    """Return a variable's regression on ``width`` predictors."""
    return (Continuous if variable.labels is None else Categorical)(variable, width)


def _among(linear: Linear, kept: Bools) -> Linear:
    return Linear(linear.fixed[:, kept], [column[:, kept] for column in linear.varying])


def choose_scale(variable: ImputedVariable, linear: Linear) -> ImputedVariable:
    """Put a positive variable on the scale on which it is most nearly normal."""
    if np.append(variable.values[variable.known], variable.limit[variable.below]).min() <= 0:
        return replace(variable, scale="linear")
    return max(
        (replace(variable, scale=scale) for scale in _HANDICAPS),
        key=lambda own: (
            Continuous(own, len(linear)).fit_measured(linear)[1] - _HANDICAPS[own.scale]
        ),
    )


@dataclass(frozen=True)
class Placed:
    """Candidates: each variable's predictors and working values (J-by-n).

    ``log_mass`` is the log probability of their categories and of what is known of the rest.
    """

    linears: list[Linear]
    working: list[Floats]
    log_mass: Floats


class Markers:
    """The chain of regressions. A *cell* is a combination of the categories' levels."""

    def __init__(self, variables: Sequence[ImputedVariable], predictors: Floats) -> None:
        """``predictors`` (q-by-n) start with a constant, and have a spread of about a half."""
        self.predictors = predictors
        self.chain: list[Categorical | Continuous] = []
        self.slices: list[slice] = []
        precisions, width, start = [], len(predictors), 0
        for variable in sorted(variables, key=lambda variable: variable.labels is None):
            link = link_of(variable, width)
            precisions.append(link.precision((np.arange(width) > 0) / _PRIOR_SD**2))
            self.chain.append(link)
            self.slices.append(slice(start, start := start + link.size))
            width += max(link.levels - 1, 1)
        self.size, self.precision = start, np.concatenate(precisions)
        self.cells = math.prod(link.levels for link in self.chain)
        self.continuous = sum(isinstance(link, Continuous) for link in self.chain)
        # Counting each coefficient against the residuals takes the bias out of sigma.
        self.tilt = np.zeros(self.size)
        for link, own in zip(self.chain, self.slices, strict=True):
            if isinstance(link, Continuous):
                self.tilt[own.stop - 1] = link.size - 1

    def unmeasured(self) -> Markers:
        """Return the same regressions, with nothing known of any subject."""
        hidden = copy(self)
        hidden.chain = [copy(link) for link in self.chain]
        for link in hidden.chain:
            link.known = np.zeros_like(link.known)
            if isinstance(link, Continuous):
                link.below = link.below[:0]
        return hidden

    def agrees(self, placed: Placed) -> Bools:
        """Flag the candidates that have each subject's known values."""
        pairs = zip(self.chain, placed.working, strict=True)
        return np.asarray(
            np.logical_and.reduce([~link.known | (own == link.working) for link, own in pairs])
        )

    def start(self) -> Floats:
        """Fit each regression to its measured subjects, with earlier variables at their means."""
        earlier: list[Floats] = []
        params = []
        for link, own in zip(self.chain, self.slices, strict=True):
            params.append(link.start(Linear(self.predictors, earlier), self.precision[own]))
            features = link.features(link.working[None])
            earlier = earlier + [np.where(link.known, f, f[0, link.known].mean()) for f in features]
        return np.concatenate(params)

    def place(self, cells: Ints, scores: Floats, params: Floats) -> Placed:
        """Return the candidates in some cells (J-by-n, or J-by-1) at some scores (K-by-J-by-n)."""
        linears: list[Linear] = []
        working: list[Floats] = []
        earlier: list[Floats] = []
        log_mass, remaining = np.zeros(1), iter(scores)
        for link, own in zip(self.chain, self.slices, strict=True):
            linear = Linear(self.predictors, earlier)
            if isinstance(link, Continuous):
                values, evidence = link.place(linear, next(remaining), params[own])
            else:
                cells, level = np.divmod(cells, link.levels)
                values = np.where(link.known, link.working, level)
                evidence = link.loglike(linear, values, params[own])
            linears.append(linear)
            working.append(values)
            log_mass = log_mass + evidence
            if link is not self.chain[-1]:
                earlier = earlier + link.features(values)
        return Placed(linears, working, log_mass)

    def values(self, working: Sequence[Floats]) -> dict[str, Floats]:
        """Return the variables' own values, by name."""
        pairs = zip(self.chain, working, strict=True)
        return {link.variable.name: link.values(own) for link, own in pairs}

    def loglike(self, placed: Placed, params: Floats) -> Floats:
        """Return the log density of each candidate."""
        links = zip(self.chain, placed.linears, placed.working, self.slices, strict=True)
        return np.asarray(sum(link.loglike(x, own, params[at]) for link, x, own, at in links))

    def derivatives(self, placed: Placed, params: Floats, start: int) -> Derivatives:
        """Return ``loglike`` with its derivatives; these parameters are numbered from ``start``."""
        links = zip(self.chain, placed.linears, placed.working, self.slices, strict=True)
        each = [link.derivatives(x, own, params[at]) for link, x, own, at in links]
        parts = [
            replace(part, start=start + at.start + part.start)
            for own, at in zip(each, self.slices, strict=True)
            for part in own.parts
        ]
        return Derivatives(
            sum((own.loglike for own in each[1:]), each[0].loglike),
            parts,
            lambda weights: block_diag(*(own.information(weights) for own in each)),
        )
