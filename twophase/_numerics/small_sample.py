"""The small-sample corrections of any weighted estimator: leverage, and the bias that sampling adds.

With U_j a subject's unweighted score, I_j minus its derivative, I = sum w_j I_j and d_j = I^-1 U_j,

    h_j = w_j d_j' I_j d_j / d_j' U_j

is the subject's leverage, which for one row a subject is tr(I^-1 w_j I_j). The bias is removed by one
Newton step on the objective less tr(I^-1 J) / 2, where J is the phase-two variance of the score. That
is Kosmidis and Lunardon's empirical penalty on phase two alone, so it is zero in a census.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Protocol

import numpy as np

from twophase._numerics.arrays import Floats, Ints, column_blocks, quadratic_forms
from twophase._numerics.newton import solve_information

MOST_LEVERAGE = 0.95
_FURTHEST = 2.0
TINY = 1e-100  # keeps 0 / 0 at 0, and its square is still a number


class Curvature(Protocol):
    """The subjects' unweighted informations I_j. ``directions`` has a row for each subject."""

    def along(self, directions: Floats) -> Floats:
        """Return each subject's v_j' I_j v_j."""

    def times(self, directions: Floats) -> Floats:
        """Return the sum of I_j v_j."""

    def slope(self, covariance: Floats) -> Floats:
        """Return the gradient of tr(covariance I) in the parameters."""


@dataclass(frozen=True)
class RowCurvature:
    """An information that is a sum of c x x' over the columns of a p-by-m array.

    Attributes
    ----------
    second : each c, unweighted.
    third : the derivative of each weighted c in its linear predictor.
    subjects : each column's subject; None if the columns are the subjects, in order.
    """

    x: Floats
    second: Floats
    third: Floats
    subjects: Ints | None = None

    def _project(self, directions: Floats) -> Floats:
        own = directions.T if self.subjects is None else directions.T.take(self.subjects, axis=1)
        return np.einsum("ij,ij->j", self.x, own)

    def along(self, directions: Floats) -> Floats:
        """Return each subject's v_j' I_j v_j."""
        terms = self._project(directions)
        terms *= terms * self.second
        if self.subjects is None:
            return terms
        return np.asarray(np.bincount(self.subjects, terms, len(directions)))

    def times(self, directions: Floats) -> Floats:
        """Return the sum of I_j v_j."""
        return self.x @ (self.second * self._project(directions))

    def slope(self, covariance: Floats) -> Floats:
        """Return the gradient of tr(covariance I) in the parameters."""
        if not self.third.any():
            return np.zeros(len(covariance))
        return self.x @ (self.third * quadratic_forms(self.x, covariance))


class DifferencedCurvature:
    """The same from any function that gives the subjects' n-by-p scores at a step from the estimate.

    It takes central differences along axes that whiten the information and make the phase-two
    variance diagonal, so 2 p evaluations serve for ``slope`` too. Flat directions are left out.
    """

    _STEP = 0.02  # in standard errors
    _FLAT = 1e-12

    def __init__(
        self,
        scores_at: Callable[[Floats], Floats],
        scores: Floats,
        weights: Floats,
        inverse: Floats,
        phase_two: Callable[[Floats], Floats],
    ) -> None:
        scale = np.sqrt(inverse.diagonal()) + TINY
        sizes, turns = np.linalg.eigh(inverse / np.outer(scale, scale))
        roots, turns = np.sqrt(sizes[sizes > self._FLAT]), turns[:, sizes > self._FLAT]
        axes = scale[:, None] * turns * roots
        along_axes = scores @ axes
        rotation = np.linalg.eigh(along_axes.T @ phase_two(along_axes))[1]
        self._coordinates = (turns / roots @ rotation).T * (inverse.diagonal() > 0) / scale
        self._slopes = np.empty((len(roots), *scores.shape))
        self._bends = np.empty((len(roots), len(inverse)))
        for place, step in enumerate(self._STEP * (axes @ rotation).T):
            below, above = scores_at(-step), scores_at(step)
            self._slopes[place] = (below - above) / (2 * self._STEP)
            self._bends[place] = weights @ (2 * scores - below - above) / self._STEP**2

    def _apply(self, directions: Floats) -> Floats:
        return np.einsum("kj,kjp->jp", self._coordinates @ directions.T, self._slopes)

    def along(self, directions: Floats) -> Floats:
        """Return each subject's v_j' I_j v_j."""
        return np.asarray(np.vecdot(self._apply(directions), directions))

    def times(self, directions: Floats) -> Floats:
        """Return the sum of I_j v_j."""
        return self._apply(directions).sum(axis=0)

    def slope(self, covariance: Floats) -> Floats:
        """Return the gradient of tr(covariance I) in the parameters."""
        return quadratic_forms(self._coordinates.T, covariance) @ self._bends


def inflation_for(leverage: Floats) -> Floats:
    """Return 1 / sqrt(1 - h), which gives a squared influence value its right mean."""
    return 1 / np.sqrt(1 - leverage.clip(0.0, MOST_LEVERAGE))


def inflated_influence(
    scores: Floats, inverse: Floats, curvature: Curvature, weights: Floats
) -> tuple[Floats, Floats]:
    """Return the influence values of unweighted n-by-p scores, inflated, and each subject's factor.

    This overwrites the scores.
    """
    influence, sizes = scores, np.empty(len(scores))
    for block in column_blocks(scores.T):
        own = inverse @ scores[block].T
        np.einsum("ij,ij->j", scores[block].T, own, out=sizes[block])
        influence[block] = own.T
    inflation = inflation_for(weights * curvature.along(influence) / (sizes + TINY))
    influence *= inflation[:, None]
    return influence, inflation


def bias_step(
    influence: Floats, inverse: Floats, curvature: Curvature, phase_two: Callable[[Floats], Floats]
) -> Floats:
    """Return what to add to an estimate, given its inverse information and its design's variance."""
    applied = phase_two(influence)
    covariance = influence.T @ applied
    step = inverse @ (curvature.times(applied) + curvature.slope(covariance) / 2)
    # The expansion behind the step fails where it exceeds a standard error for each parameter.
    length = step @ solve_information(covariance + inverse, step)
    return step * np.sqrt(len(step) / length) if length > len(step) else step


def within_reach(step: Floats, x: Floats) -> Floats:
    """Shorten a step that would move the log ratio of any column of ``x`` too far for an expansion."""
    return step * (_FURTHEST / max(np.abs(step @ x).max(), _FURTHEST))
