"""Grids for integrating over a standard normal random intercept.

The nodes are equally spaced. Gauss-Hermite nodes spread out as they multiply, and so miss the
narrow peak that a large sigma and many visits give the integrand.
"""

from __future__ import annotations

import math
from dataclasses import dataclass
from functools import lru_cache

import numpy as np

from twophase._numerics.arrays import Floats

MAX_LEVEL = 8
_REACH = 5.2
_WIDENING = 0.8
_MAX_REACH = 9.0
_SPACING = 1.1
_REFINEMENT = 1.4


@dataclass(frozen=True)
class Grid:
    """Nodes z (Q), and ``moments`` (2-by-Q): the weights w, which sum to one, above w z."""

    nodes: Floats
    moments: Floats


@dataclass(frozen=True)
class Quadrature:
    """A rule that chooses a grid for each sigma and number of visits.

    Each ``level`` is finer and wider than the last. Level 0 is for searching: it is typically
    right to 1e-4 standard errors, and level 1 to 1e-6. A fixed ``sigma`` freezes the grid.
    """

    level: int = 1
    sigma: float | None = None

    def grid(self, sigma: float, visits: int) -> Grid:
        """Return the grid for series of up to ``visits`` responses."""
        sigma = sigma if self.sigma is None else self.sigma
        if sigma == 0:
            return _equally_spaced(0, 0.0)
        peak_width = 1 / math.sqrt(1 + sigma**2 * max(1.0, visits / 8 + 0.5))
        reach = min(_REACH + _WIDENING * self.level, _MAX_REACH)
        steps = math.ceil(reach * _REFINEMENT**self.level / (_SPACING * peak_width))
        return _equally_spaced(steps, reach)


@lru_cache(maxsize=256)
def _equally_spaced(steps: int, reach: float) -> Grid:
    nodes = np.linspace(-reach, reach, 2 * steps + 1)
    weights = np.exp(-(nodes**2) / 2)
    weights /= weights.sum()
    return Grid(nodes, np.stack([weights, weights * nodes]))
