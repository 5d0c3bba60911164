"""Array types and the small array operations that several kernels share."""

from __future__ import annotations

import numpy as np
from numpy.typing import NDArray

Floats = NDArray[np.float64]
Ints = NDArray[np.intp]
Bools = NDArray[np.bool_]

_BLOCK_CELLS = 2**16


def column_blocks(x: Floats) -> list[slice]:
    """Split the columns of a p-by-n array into blocks that stay in the cache."""
    step = max(256, _BLOCK_CELLS // max(len(x), 1))
    return [slice(start, start + step) for start in range(0, x.shape[1], step)]


def weighted_gram(x: Floats, weights: Floats) -> Floats:
    """Return the sum of w x x' over the columns of a p-by-n array."""
    gram = np.zeros((len(x), len(x)))
    for block in column_blocks(x):
        gram += (x[:, block] * weights[block]) @ x[:, block].T
    return gram


def quadratic_forms(x: Floats, matrix: Floats) -> Floats:
    """Return x' matrix x for each column of a p-by-n array."""
    forms = np.empty(x.shape[1])
    for block in column_blocks(x):
        np.einsum("ij,ij->j", x[:, block], matrix @ x[:, block], out=forms[block])
    return forms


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
