"""Parameters that are infinite, as under separation or with no random intercept left.

Far along such a direction the score and the information are rounding errors. Dividing by them gives
steps, metrics and draws of any size and either sign, so the direction is held where it is.
"""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np
from scipy.linalg import null_space

from twophase._numerics.arrays import Bools, Floats
from twophase._numerics.newton import invert_information, solve_information

FLAT = 1e-4  # information about a standardized parameter: a standard error of 100
_INVOLVED = 1e-3


@dataclass(frozen=True)
class Held:
    """Orthonormal ``directions`` (p-by-k) in which the first p parameters do not move."""

    directions: Floats

    @classmethod
    def nothing(cls) -> Held:
        """Return the restriction that leaves every parameter free."""
        return cls(np.zeros((0, 0)))

    @classmethod
    def flat_among(cls, basis: Floats, may_be_infinite: Bools, information: Floats) -> Held:
        """Hold the combinations of some of the model's parameters that have no information left.

        The others are not examined, since nearly collinear terms have little information too.
        """
        span = np.linalg.qr(np.linalg.pinv(basis)[:, may_be_infinite])[0]
        values, vectors = np.linalg.eigh(span.T @ information @ span)
        return cls(span @ vectors[:, np.abs(values) < FLAT])

    def involves(self, basis: Floats) -> Bools:
        """Flag the model's parameters, ``basis @ params``, that these directions would move."""
        if not self.directions.size:
            return np.zeros(len(basis), dtype=bool)
        moved = np.linalg.norm(basis @ self.directions, axis=1)
        return np.asarray(moved > _INVOLVED * np.linalg.norm(basis, axis=1))

    def free(self, size: int) -> Floats:
        """Return orthonormal columns that span the other directions of ``size`` parameters."""
        if not self.directions.size:
            return np.eye(size)
        return null_space(np.pad(self.directions, [(0, size - len(self.directions)), (0, 0)]).T)

    def stiffened(self, information: Floats) -> Floats:
        """Add a unit of information in each direction, so that rounding there decides nothing."""
        added = self.directions @ self.directions.T
        return np.asarray(information + np.pad(added, (0, len(information) - len(added))))

    def solve(self, information: Floats, score: Floats) -> Floats:
        """Return Newton's step in the free directions."""
        if not self.directions.size:
            return solve_information(information, score)
        free = self.free(len(information))
        return free @ solve_information(free.T @ information @ free, free.T @ score)

    def invert(self, information: Floats) -> Floats:
        """Invert an information matrix in the free directions."""
        if not self.directions.size:
            return invert_information(information)
        free = self.free(len(information))
        return free @ invert_information(free.T @ information @ free) @ free.T

    def within(self, kept: Bools) -> Held:
        """Return the held directions that move only the ``kept`` parameters, in terms of those."""
        if not self.directions.size:
            return self
        outside = self.directions[~kept]
        values, vectors = np.linalg.eigh(outside.T @ outside)
        return Held(self.directions[kept] @ vectors[:, values < _INVOLVED**2])
