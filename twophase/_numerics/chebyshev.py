"""Interpolation of functions of a few log relative hazards, such as risks and their variances."""

from __future__ import annotations

import math

import numpy as np
from numpy.polynomial.chebyshev import chebpts1, chebvander

from twophase._numerics.arrays import Floats

_STRIP = np.pi / 2  # exp(-H exp(x)) is bounded this far from the real line, whatever H is
_LOG_ACCURACY = np.log(1e-10)
_NARROWEST = 1e-4  # a half-width that keeps the nodes of a constant coordinate finite


class ChebyshevBox:
    """A tensor grid that covers some points, which are dimensions-by-n."""

    def __init__(self, points: Floats) -> None:
        low, high = points.min(axis=1), points.max(axis=1)
        self.middle, self.half_widths = (low + high) / 2, np.maximum((high - low) / 2, _NARROWEST)
        # The error falls by a factor of exp(arcsinh(strip / half-width)) with each node.
        rates = np.arcsinh(_STRIP / self.half_widths)
        self.counts = [math.ceil(-_LOG_ACCURACY / rate) for rate in rates]
        self.size = math.prod(self.counts)

    def nodes(self) -> Floats:
        """Return the grid, dimensions-by-size."""
        axes = np.meshgrid(*map(chebpts1, self.counts), indexing="ij")
        return self.middle[:, None] + self.half_widths[:, None] * np.reshape(axes, (-1, self.size))

    def weights(self, points: Floats) -> Floats:
        """Return the n-by-size matrix that turns values at the nodes into values at ``points``."""
        weights = np.ones((points.shape[1], 1))
        scaled = (points - self.middle[:, None]) / self.half_widths[:, None]
        for x, count in zip(scaled, self.counts, strict=True):
            at_nodes = chebvander(chebpts1(count), count - 1)
            own = chebvander(x, count - 1) @ (at_nodes / (at_nodes**2).sum(axis=0)).T
            weights = (weights[:, :, None] * own[:, None, :]).reshape(len(x), -1)
        return weights
