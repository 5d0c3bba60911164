"""Covariates on a common scale, and the search for columns that say nothing new."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np
from scipy.linalg import lapack

from twophase._numerics.arrays import Floats, Ints

_BLOCK_ROWS = 2048
_CONSTANT = 1e-13  # spread, as a share of the size of the values
_DEPENDENT = 1e-11  # what a column adds to the earlier ones, as a share of its sum of squares
_NEARLY_DEPENDENT = 1e-4


@dataclass(frozen=True)
class Scaling:
    """Each covariate's centre and standard deviation."""

    center: Floats
    sd: Floats


def standardize(
    x: Floats, order: Ints | None = None, *, center: bool = True
) -> tuple[Floats, Scaling]:
    """Return a centred and scaled copy of p-by-n covariates, in ``order``; constants become 0."""
    scaled = np.array(x, order="C") if order is None else _reordered(x, order)
    size = scaled.shape[1]
    means = scaled.sum(axis=1) / size * center
    scaled -= means[:, None]
    sd = np.sqrt(np.einsum("ij,ij->i", scaled, scaled) / size)
    constant = sd <= _CONSTANT * np.abs(means)
    sd[constant] = 1.0
    scaled *= (~constant / sd)[:, None]
    return scaled, Scaling(means, sd)


def _reordered(x: Floats, order: Ints) -> Floats:
    if x.flags.c_contiguous:
        return x.take(order, axis=1)
    # Stored subject by subject, so it is fetched that way, and transposed a block at a time.
    by_row, result = np.ascontiguousarray(x.T), np.empty((len(x), len(order)))
    for start in range(0, len(order), _BLOCK_ROWS):
        block = slice(start, start + _BLOCK_ROWS)
        result[:, block] = by_row.take(order[block], axis=0).T
    return result


def set_apart(x: Floats) -> Floats:
    """Replace each row of p-by-n ``x`` that earlier ones nearly determine by what it adds to them.

    The span is the same. But a ridge would shrink away what the square of a year adds to the year.
    """
    scaled, kept, apart = standardize(x)[0], list[int](), x.copy()
    gram = scaled @ scaled.T / x.shape[1]
    for row in range(len(x)):
        slopes = np.linalg.solve(gram[np.ix_(kept, kept)], gram[kept, row])
        added = gram[row, row] - slopes @ gram[kept, row]
        if _DEPENDENT < added < _NEARLY_DEPENDENT:
            apart[row] = scaled[row] - slopes @ scaled[kept]
        kept += [row] * bool(added > _DEPENDENT)
    return apart


def first_dependent(information: Floats, size: float) -> tuple[int, Ints] | None:
    """Find the first column that earlier ones determine, and which those are.

    ``information`` is of standardized covariates, and ``size`` is the order of magnitude of its
    diagonal, such as the number of events. No earlier columns means that the column is constant.
    """
    if not information.size:
        return None
    factor, failed_at = lapack.dpotrf(information)
    pivots = np.diag(factor)[: failed_at - 1 if failed_at else None] ** 2
    small = np.flatnonzero(pivots < _DEPENDENT * size)
    if not (len(small) or failed_at):
        return None
    column = int(small[0]) if len(small) else failed_at - 1
    if information[column, column] < _DEPENDENT * size:
        return column, np.zeros(0, dtype=np.intp)
    slopes = np.linalg.solve(information[:column, :column], information[:column, column])
    return column, np.flatnonzero(np.abs(slopes) > 1e-5 * np.abs(slopes).max())
