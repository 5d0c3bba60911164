"""Where each subject's continuous candidates lie: normal scores, for integration and proposals."""

from __future__ import annotations

from dataclasses import dataclass
from itertools import product

import numpy as np
from numpy.polynomial.hermite_e import hermegauss

from twophase._numerics.arrays import Floats, Ints

# Nodes a variable, by the number of variables. Three are exact for the information of a normal.
_SMOOTH = {1: 5, 2: 5, 3: 4}
_ROUGH = {1: 16, 2: 12, 3: 8, 4: 4}
_FEWEST_NODES = 3
_FEWEST_SPACED = 8
_REACH = 4.4
_KEPT_VARIANCE = 0.04  # so that weight on a single node does not collapse the next nodes


def nodes_per_variable(variables: int, smooth: bool) -> int:
    """Return how many nodes each continuous variable gets."""
    return (_SMOOTH if smooth else _ROUGH).get(variables, _FEWEST_NODES)


def standard_nodes(variables: int, count: int, ranks: Ints) -> tuple[Floats, Floats]:
    """Return nodes for a standard normal (K-by-Q-by-n), and log(weight / density) (Q-by-1).

    Few nodes are Gauss-Hermite's. More are equally spaced and shifted differently for each subject,
    so that the errors at a step or a knot cancel over the cohort.
    """
    which = np.array(list(product(range(count), repeat=variables)), dtype=np.intp).T
    if count < _FEWEST_SPACED:
        points, weights = hermegauss(count)
        return points[which][..., None], (np.log(weights) + points**2 / 2)[which].sum(0)[:, None]
    shifts = np.outer(np.sqrt([2.0, 3.0, 5.0])[:variables], ranks) % 1
    nodes = (which[..., None] + shifts[:, None]) * (2 * _REACH / count) - _REACH
    return nodes, np.zeros((which.shape[1], 1))


@dataclass(frozen=True)
class Location:
    """A normal distribution of the K scores for each of C cells and n subjects.

    ``mean`` is K-by-C-by-n, and ``root``, K-by-K-by-C-by-n, is the covariance's Cholesky factor.
    """

    mean: Floats
    root: Floats

    @classmethod
    def standard(cls, variables: int, cells: int, subjects: int) -> Location:
        """Return the scores' distribution before the outcome is known."""
        root = np.eye(variables)[..., None, None] * np.ones((cells, subjects))
        return cls(np.zeros((variables, cells, subjects)), root)

    def take(self, cells: Ints) -> Location:
        """Return the distribution in the given cell (J-by-n, or J-by-1) of each subject."""
        if self.mean.shape[1] == 1:
            return self
        subjects = np.arange(self.mean.shape[2])
        return Location(self.mean[..., cells, subjects], self.root[..., cells, subjects])

    def scores(self, standard: Floats) -> tuple[Floats, Floats]:
        """Move standard points here; also return their log normal density plus the log Jacobian."""
        scores = np.empty(
            (len(standard), *np.broadcast_shapes(standard.shape, self.mean.shape)[1:])
        )
        log_density = np.zeros(scores.shape[1:])
        for row, (own, mean, root) in enumerate(zip(scores, self.mean, self.root, strict=True)):
            own[:] = mean
            for column in range(row + 1):
                own += root[column] * standard[column]
            log_density += np.log(root[row]) - own**2 / 2
        return scores, log_density

    def _by_cell(self, scores: Floats, weights: Floats) -> tuple[Floats, Floats]:
        """Split the J candidates by cell, with weights that sum to one in each."""
        _, cells, subjects = self.mean.shape
        weights = weights.reshape(cells, -1, subjects) + np.finfo(np.float64).tiny
        weights /= weights.sum(axis=1, keepdims=True)
        return scores.reshape(len(scores), *weights.shape), weights

    def covariances(self, scores: Floats, weights: Floats, others: list[Floats]) -> list[Floats]:
        """Return the covariance of the scores that have this mean with each of ``others`` (J-by-n)."""
        scores, weights = self._by_cell(scores, weights)
        centred = (scores - self.mean[:, :, None]) * weights
        return [np.einsum("kcqn,cqn->kcn", centred, own.reshape(weights.shape)) for own in others]

    def updated(self, scores: Floats, weights: Floats) -> Location:
        """Return the moments of scores (K-by-J-by-n) whose J candidates are in order of cell."""
        variables = len(self.mean)
        if not variables:
            return self
        scores, weights = self._by_cell(scores, weights)
        mean = np.einsum("kcqn,cqn->kcn", scores, weights)
        centred = scores - mean[:, :, None]
        covariance = np.einsum("kcqn,lcqn->klcn", centred * weights, centred)
        covariance += _KEPT_VARIANCE * np.einsum("kmcn,lmcn->klcn", self.root, self.root)
        root = np.zeros_like(covariance)
        for row in range(variables):
            for column in range(row + 1):
                left = covariance[row, column] - (root[row] * root[column]).sum(axis=0)
                root[row, column] = np.sqrt(left) if row == column else left / root[column, column]
        return Location(mean, root)

    def is_near(self, other: Location) -> bool:
        """Say whether nodes for this distribution serve the other, for nearly every subject."""
        own, theirs = (np.einsum("kkcn->kcn", each.root) for each in (self, other))
        far = (np.abs(other.mean - self.mean) > 1.5 * own) | (np.abs(np.log(theirs / own)) > 0.4)
        return bool(far.sum() <= 0.01 * far.size)
