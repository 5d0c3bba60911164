"""Replace sums over the whole support by sums over a few of its points.

Every subject's integrand is a smooth function of the expensive covariates, so the matrix of them
all has a low numerical rank. A pivoted QR decomposition of some of its rows picks the support
points, or *nodes*, whose values determine the rest. This holds for any transforms, interactions
and number of covariates; where the rank is not low, every point is a node.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
from scipy.linalg import lapack, solve_triangular
from scipy.special import expit

from twophase._numerics.arrays import Floats, Ints

MAX_NODES = 1500
_FEW_POINTS = 24
_FIRST_PROBES = 36
_MARGIN = 1e-2  # new nodes are this much better than needed, so that they last


@dataclass(frozen=True)
class Nodes:
    """Support points such that a function's values are ``interpolation @ its values at them``."""

    points: Ints
    interpolation: Floats | None  # support by nodes; None when every point is a node
    probes: int = _FIRST_PROBES

    def interpolation_at(self, points: Ints) -> Floats:
        """Return the rows of the interpolation matrix for some support points."""
        if self.interpolation is not None:
            return self.interpolation[points]
        return (points[:, None] == self.points).astype(np.float64)


def choose_nodes(
    integrands: Callable[[int], Floats], masses: Floats, accuracy: float, previous: Nodes | None
) -> Nodes:
    """Keep the previous nodes if they are still accurate, and otherwise choose again.

    ``integrands(count)`` gives at least that many representative integrands as rows, and errors are judged
    on their integrals against ``masses``.
    """
    if previous is not None and previous.interpolation is None:
        return previous
    size = len(masses)
    probes = _FIRST_PROBES if previous is None else previous.probes
    while size > _FEW_POINTS:
        rows = integrands(probes)
        rows /= (np.abs(rows) @ masses)[:, None]
        if previous is not None and previous.interpolation is not None:
            error = np.abs(rows - rows[:, previous.points] @ previous.interpolation.T) @ masses
            if not error.max() > accuracy:  # an overflowed trial point is rejected anyway
                return previous
            previous = None
        triangle, order, *_ = lapack.dgeqp3(rows * masses, overwrite_a=True)
        order -= 1
        pivots = np.abs(np.diagonal(triangle))
        rank = int(np.count_nonzero(pivots > _MARGIN * accuracy * pivots[0]))
        if rank > MAX_NODES:
            raise ValueError(
                f"The expensive covariates need more than {MAX_NODES:,} points to integrate over, "
                "which is the limit. Use fewer of them, or combine them into a score."
            )
        if 2 * rank > size:
            break
        if 3 * rank <= 2 * len(rows):  # the spare rows show that other subjects add no rank
            points = order[:rank].astype(np.intp)
            weights = solve_triangular(
                triangle[:rank, :rank], np.triu(triangle[:rank]), check_finite=False
            )
            interpolation = np.empty((size, rank))
            interpolation[order] = weights.T
            return Nodes(points, interpolation * (masses[points] / masses[:, None]), probes)
        probes *= 2
    return Nodes(np.arange(size), None)


def spread_subjects(traits: Floats, count: int) -> Ints:
    """Pick subjects across the range of each trait (a row), most densely in its tails."""
    subjects = traits.shape[1]
    each = -(-count // len(traits))
    reach = np.log(2 * subjects)
    ranks = (subjects * expit(np.linspace(-reach, reach, each))).astype(np.intp)
    return np.argsort(traits, axis=1)[:, ranks].ravel()
