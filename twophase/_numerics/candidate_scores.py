"""Likelihoods of subjects whose covariates are one of several candidates.

Each of n subjects has J candidates. Summing over them gives the likelihood of what was observed,
and Louis's formula gives its information: the complete data's, less the variance of the score.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from twophase._numerics.arrays import Floats, Ints, group_sums


@dataclass(frozen=True)
class ScorePart:
    """``residuals`` (J-by-n) times ``columns`` (k-by-n) is part of the score, from ``start`` on.

    Keeping the two apart spares a J-by-n-by-k array. Residuals that are the same for every
    candidate have one dimension.
    """

    start: int
    residuals: Floats
    columns: Floats

    @property
    def positions(self) -> slice:
        """The parameters that this part is the score of."""
        return slice(self.start, self.start + len(self.columns))


@dataclass(frozen=True)
class Derivatives:
    """Each candidate's log-likelihood (J-by-n) and score.

    ``information(weights)`` is minus the Hessian of the weighted sum of the log-likelihoods.
    """

    loglike: Floats
    parts: list[ScorePart]
    information: Callable[[Floats], Floats]


@dataclass(frozen=True)
class Linear:
    """Covariates that are ``fixed`` (k-by-n), and then those ``varying`` by candidate (J-by-n)."""

    fixed: Floats
    varying: Sequence[Floats] = ()

    def __len__(self) -> int:
        return len(self.fixed) + len(self.varying)

    def predictor(self, params: Floats, offset: Floats | None = None) -> Floats:
        """Return the linear predictor: J-by-n, or n where nothing varies."""
        eta = params[: len(self.fixed)] @ self.fixed
        if offset is not None:
            eta += offset
        for slope, column in zip(params[len(self.fixed) :], self.varying, strict=False):
            eta = eta + slope * column
        return np.asarray(eta)

    def varying_parts(self, residuals: Floats, start: int = 0) -> list[ScorePart]:
        """Return the score of the varying covariates, given its derivatives in the predictor."""
        ones = np.ones((1, self.fixed.shape[1]))
        return [
            ScorePart(place, residuals * column, ones)
            for place, column in enumerate(self.varying, start + len(self.fixed))
        ]

    def parts(self, residuals: Floats, start: int = 0) -> list[ScorePart]:
        """Return the score of every covariate, given its derivatives in the predictor."""
        return [ScorePart(start, residuals, self.fixed), *self.varying_parts(residuals, start)]

    def sums(self, weights: Floats) -> Floats:
        """Return each covariate's weighted sum over the candidates: p-by-n."""
        varying = [_dot(weights, column) for column in self.varying]
        return np.vstack([self.fixed * weights.sum(axis=0), *varying])

    def gram(self, weights: Floats) -> Floats:
        """Return the weighted sum of x x' over candidates and subjects."""
        count = len(self.fixed)
        gram = np.empty((len(self), len(self)))
        gram[:, :count] = self.sums(weights) @ self.fixed.T
        gram[:count, count:] = gram[count:, :count].T
        for first, column in enumerate(self.varying, count):
            weighted = weights * column
            for second, other in enumerate(self.varying[first - count :], first):
                gram[first, second] = gram[second, first] = np.vdot(weighted, other)
        return gram


def _dot(first: Floats, second: Floats) -> Floats:
    return np.asarray(np.einsum("jn,jn->n", first, second))


def normalize(log_weights: Floats) -> tuple[Floats, float]:
    """Return weights that sum to one over each subject's candidates, and the summed log totals."""
    highest = log_weights.max(axis=0)
    weights = np.exp(log_weights - highest)
    totals = weights.sum(axis=0)
    weights /= totals
    return weights, float(highest.sum() + np.log(totals).sum())


def choose(weights: Floats, uniforms: Floats) -> Ints:
    """Draw a candidate of each subject for each row of ``uniforms``."""
    chosen = np.zeros(uniforms.shape, dtype=np.intp)
    for below in np.cumsum(weights[:-1], axis=0):
        chosen += below < uniforms
    return chosen


def expected_score(parts: Sequence[ScorePart], weights: Floats, size: int) -> Floats:
    """Return the score of the observed data."""
    score = np.zeros(size)
    for part in parts:
        own = part.residuals
        score[part.positions] += part.columns @ (own if own.ndim == 1 else _dot(weights, own))
    return score


def missing_information(parts: Sequence[ScorePart], weights: Floats, size: int) -> Floats:
    """Return the sum over subjects of the score's variance over their candidates."""
    parts = [part for part in parts if part.residuals.ndim > 1]
    missing = np.zeros((size, size))
    for number, first in enumerate(parts):
        centred = first.residuals - _dot(weights, first.residuals)
        centred *= weights
        for second in parts[number:]:
            covariance = _dot(centred, second.residuals)
            if len(first.columns) <= len(second.columns):
                block = (first.columns * covariance) @ second.columns.T
            else:
                block = first.columns @ (second.columns * covariance).T
            missing[first.positions, second.positions] += block
            if second is not first:
                missing[second.positions, first.positions] += block.T
    return missing


def dense_parts(scores: Floats) -> list[ScorePart]:
    """Return scores that are given in full (p-by-J-by-n) as parts."""
    ones = np.ones((1, scores.shape[2]))
    return [ScorePart(place, own, ones) for place, own in enumerate(scores)]


def sum_rows(rows: Derivatives, subjects: Ints, count: int, size: int) -> Derivatives:
    """Turn the derivatives of rows into those of their ``count`` subjects."""
    scores = np.zeros((size, len(rows.loglike), count))
    for part in rows.parts:
        for total, column in zip(scores[part.positions], part.columns, strict=True):
            total += group_sums(subjects, (part.residuals * column).T, count).T
    return Derivatives(
        group_sums(subjects, rows.loglike.T, count).T,
        dense_parts(scores),
        lambda weights: rows.information(weights[:, subjects]),
    )
