"""Array types and the small array operations that several kernels share."""

from __future__ import annotations

import numpy as np
from numpy.typing import NDArray

Floats = NDArray[np.float64]
Ints = NDArray[np.intp]
Bools = NDArray[np.bool_]


def group_sums(groups: Ints, values: Floats, count: int) -> Floats:
    """Sum the rows of ``values`` (n or n-by-q) within ``count`` groups numbered from zero."""
    if values.ndim == 1:
        return np.bincount(groups, values, count).astype(np.float64, copy=False)
    sums = np.empty((values.shape[1], count))
    for column, total in zip(values.T, sums, strict=True):
        total[:] = np.bincount(groups, column, count)
    return sums.T


def group_representatives(groups: Ints, count: int) -> Ints:
    """Return the position of the first member of each of ``count`` non-empty groups."""
    first = np.full(count, len(groups), dtype=np.intp)
    np.minimum.at(first, groups, np.arange(len(groups)))
    return first
