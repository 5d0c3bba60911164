"""Ranks and quantiles of scores."""

from __future__ import annotations

import numpy as np
from numpy.typing import ArrayLike

from twophase._numerics.arrays import Floats, Ints

_SAME = 1e-14  # a matrix product can round two equal rows differently


def dense_ranks(scores: Floats, groups: Ints | None = None) -> Ints:
    """Rank the distinct scores from 0 upwards; with ``groups``, one group after another."""
    order = np.argsort(scores)
    ordered = scores[order]
    ranks = np.zeros(len(scores), dtype=np.intp)
    ranks[order[1:]] = np.cumsum(ordered[1:] - ordered[:-1] > _SAME * np.abs(ordered[1:]))
    if groups is None:
        return ranks
    return np.unique(groups * len(scores) + ranks, return_inverse=True)[1]


def weighted_quantiles(values: Floats, weights: Floats, shares: ArrayLike) -> Floats:
    """Invert the weighted distribution function, taking the midpoint where it is flat."""
    order = np.argsort(values)
    order = order[weights[order] > 0]
    reached = np.cumsum(weights[order])
    wanted = np.asarray(shares) * reached[-1]
    sides = np.searchsorted(reached, [wanted * (1 - 1e-12), wanted * (1 + 1e-12)])
    return values[order[np.minimum(sides, len(order) - 1)]].mean(axis=0)
