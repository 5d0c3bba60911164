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
    candidate have one dimension, and those that are the same for every subject are J-by-1.
    """

    start: int
    residuals: Floats
    columns: Floats

    @property
    def positions(self) -> slice:
        """The parameters that this part is the score of."""
        return slice(self.start, self.start + len(self.columns))

    def mean(self, weights: Floats) -> Floats:
        """Return each subject's mean of the residuals."""
        return self.residuals if self.residuals.ndim == 1 else _dot(weights, self.residuals)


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
    """The covariates of J candidates in n rows: ``fixed`` (p-by-n) plus some that are ``varying``.

    Those are J-by-n or J-by-1, by their place, and are zero in ``fixed``.

    Attributes
    ----------
    rows : which of the model's rows these are.
    subjects : each one's subject, numbered from zero; None if each subject has one.
    """

    fixed: Floats
    varying: dict[int, Floats]
    count: int
    rows: Ints
    subjects: Ints | None

    def __len__(self) -> int:
        return len(self.fixed)

    def predictor(self, params: Floats, offset: Floats | None = None) -> Floats:
        """Return the linear predictor, J-by-n. The ``offset`` is of all the model's rows."""
        fixed = params[: len(self)] @ self.fixed
        if offset is not None:
            fixed += offset[self.rows]
        moving = np.zeros((self.count, 1))
        for place, column in self.varying.items():
            moving = moving + params[place] * column
        return np.asarray(moving + fixed)

    def varying_parts(self, residuals: Floats) -> list[ScorePart]:
        """Return the score of the varying covariates, given its derivatives in the predictor."""
        ones = np.ones((1, len(self.rows)))
        return [ScorePart(place, residuals * own, ones) for place, own in self.varying.items()]

    def parts(self, residuals: Floats) -> list[ScorePart]:
        """Return the score of every covariate, given its derivatives in the predictor."""
        return [ScorePart(0, residuals, self.fixed), *self.varying_parts(residuals)]

    def sums(self, weights: Floats) -> Floats:
        """Return each covariate's weighted sum over the candidates: p-by-n."""
        sums = self.fixed * weights.sum(axis=0)
        for place, column in self.varying.items():
            sums[place] = _dot(weights, column)
        return np.asarray(sums)

    def gram(self, weights: Floats) -> Floats:
        """Return the weighted sum of x x' over candidates and rows."""
        gram, places = self.sums(weights) @ self.fixed.T, list(self.varying)
        gram[:, places] = gram[places].T
        for number, first in enumerate(places):
            weighted = weights * self.varying[first]
            for second in places[number:]:
                gram[first, second] = gram[second, first] = _dot(
                    weighted, self.varying[second]
                ).sum()
        return gram


def _dot(weights: Floats, values: Floats) -> Floats:
    if values.shape[1] == 1:
        return np.asarray(values[:, 0] @ weights)
    return np.asarray(np.einsum("jn,jn->n", weights, values))


def normalize(log_weights: Floats) -> tuple[Floats, Floats]:
    """Return weights that sum to one over each subject's candidates, and the log of each total."""
    highest = log_weights.max(axis=0)
    weights = log_weights - highest
    np.exp(weights, out=weights)
    totals = weights.sum(axis=0)
    weights /= totals
    return weights, highest + np.log(totals)


def choose(weights: Floats, uniforms: Floats) -> tuple[Ints, Floats]:
    """Draw a candidate of each subject; also return how far into its weight the uniform fell."""
    reach = uniforms * (1 - 1e-12)  # so that rounding cannot lead on to a candidate of no weight
    totals, passed = np.empty_like(weights), np.zeros(len(uniforms))
    for own, total in zip(weights, totals, strict=True):  # three times as fast as cumsum
        passed = np.add(passed, own, out=total)
    chosen = (totals[:-1] <= reach).sum(axis=0)
    subjects = np.arange(len(uniforms))
    return chosen, 1 - (totals[chosen, subjects] - reach) / weights[chosen, subjects]


def total_score(parts: Sequence[ScorePart], residuals: Sequence[Floats], size: int) -> Floats:
    """Return the score, given one value of each part's residuals for each subject."""
    score = np.zeros(size)
    for part, own in zip(parts, residuals, strict=True):
        score[part.positions] += part.columns @ own
    return score


def missing_information(
    parts: Sequence[ScorePart], weights: Floats, size: int, emphasis: Floats | None = None
) -> Floats:
    """Return the sum over subjects, with any ``emphasis``, of the variance over their candidates.

    After the ``size`` parameters of the parts, each candidate has a constant of its own.
    """
    parts = [part for part in parts if part.residuals.ndim > 1]
    counted = weights if emphasis is None else weights * emphasis
    missing = np.zeros((size + len(weights),) * 2)
    missing[size:, size:] = np.diag(counted.sum(axis=1)) - counted @ weights.T
    for number, first in enumerate(parts):
        centred = first.residuals - first.mean(weights)
        centred *= counted
        missing[size:, first.positions] += centred @ first.columns.T
        for second in parts[number:]:
            covariance = second.mean(centred)
            if len(first.columns) <= len(second.columns):
                block = (first.columns * covariance) @ second.columns.T
            else:
                block = first.columns @ (second.columns * covariance).T
            missing[first.positions, second.positions] += block
            if second is not first:
                missing[second.positions, first.positions] += block.T
    missing[:size, size:] = missing[size:, :size].T
    return missing


def dense_parts(scores: Floats) -> list[ScorePart]:
    """Return scores that are given in full (p-by-J-by-n) as parts."""
    ones = np.ones((1, scores.shape[2]))
    return [ScorePart(place, own, ones) for place, own in enumerate(scores)]


def sum_rows(rows: Derivatives, subjects: Ints, size: int) -> Derivatives:
    """Turn the derivatives of rows into those of their subjects."""
    count = int(subjects.max()) + 1
    scores = np.zeros((size, len(rows.loglike), count))
    for part in rows.parts:
        for total, column in zip(scores[part.positions], part.columns, strict=True):
            total += group_sums(subjects, (part.residuals * column).T, count).T
    return Derivatives(
        group_sums(subjects, rows.loglike.T, count).T,
        dense_parts(scores),
        lambda weights: rows.information(weights[:, subjects]),
    )
