"""The degrees of freedom of a variance that is a sum of squared influence values.

For a contrast with weighted influence values d, the estimated variance is matched to a chi-squared
variable on 2 (sum d^2)^2 / sum d^4 degrees of freedom. For q contrasts, scaled so that their d d' add
up to the identity, it is matched to a Wishart matrix on q (q + 1) / sum |d|^4, which gives the
denominator of an F test (Tipton and Pustejovsky, 2015). Hotelling's factor on the statistic uses the
number of subjects instead, since one large influence value inflates the estimate and its variance alike.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import ClassVar

import numpy as np
from scipy.special import stdtrit

from twophase._numerics.arrays import Floats
from twophase._numerics.small_sample import TINY
from twophase._storage.stored import Stored

FEWEST_DEGREES = 3.0
MOST_KEPT_PARAMETERS = 40  # the fourth moments of more would take over 5 MB
_CHUNK_CELLS = 2**18


def critical_value(alpha: float, degrees: Floats | float) -> Floats:
    """Return the two-sided quantile of Student's t; with infinite degrees, the normal one."""
    return np.asarray(-stdtrit(degrees, alpha / 2))


def column_degrees(weighted: Floats) -> Floats:
    """Return the degrees of freedom of each column of weighted influence values."""
    squares = weighted**2
    squares /= squares.sum(axis=0) + TINY
    return _from_fourth_powers(np.einsum("ij,ij->j", squares, squares))


def _from_fourth_powers(sums: Floats) -> Floats:
    return np.maximum(2 / np.maximum(sums, TINY), FEWEST_DEGREES)


@dataclass(frozen=True, eq=False)
class Degrees(Stored, tag="degrees of freedom"):
    """The degrees of freedom of any contrast of some estimates.

    The weighted influence values are ``rows @ root``, where ``rows`` has orthonormal columns. Once
    the subjects are dropped there are only the rows' fourth ``kept_moments``, which give the same
    answers. If those too are dropped, the tests of whole terms are in ``kept_terms``, and any other
    takes the fewest degrees among its parameters.
    """

    _renamed: ClassVar[dict[str, str]] = {"moments": "kept_moments", "term_tests": "kept_terms"}

    by_parameter: Floats
    subjects: int
    root: Floats
    rows: Floats | None
    kept_moments: Floats | None = None
    kept_terms: dict[tuple[int, ...], tuple[float, float]] = field(default_factory=dict)

    @classmethod
    def of(cls, influence: Floats, weights: Floats) -> Degrees:
        """Read unweighted influence values, with a row for each subject."""
        weighted = np.nan_to_num(influence * weights[:, None], copy=False)
        rows, root = np.linalg.qr(weighted)
        return cls(column_degrees(weighted), int(weighted.any(axis=1).sum()), root, rows)

    def without_subjects(self, terms: Iterable[list[int]] = ()) -> Degrees:
        """Return the same, holding nothing that is about single subjects."""
        if len(self.root) <= MOST_KEPT_PARAMETERS:
            return replace(self, rows=None, kept_moments=self._moments)
        identity = np.eye(len(self.by_parameter))
        tests = {tuple(own): self.hotelling(identity[own]) for own in terms if len(own) > 1}
        return replace(self, rows=None, kept_terms=tests)

    def degrees_of(self, contrasts: Floats) -> Floats:
        """Return the degrees of freedom of each row of contrasts."""
        if self.rows is None and self.kept_moments is None:
            return np.where(contrasts != 0, self.by_parameter, np.inf).min(axis=1)
        units = contrasts @ self.root.T
        units /= np.sqrt(np.vecdot(units, units) + TINY)[:, None]
        rows, size = self.rows, len(self.root)
        if rows is not None and len(rows) * len(units) <= (len(rows) + len(units)) * size**3 / 4:
            squares = ((some @ rows.T) ** 2 for some in _chunks(units, len(rows)))
            sums = [np.vecdot(own, own) for own in squares]
        else:
            products = (self._products(some) for some in _chunks(units, size**2))
            sums = [np.vecdot(own @ self._moments, own) for own in products]
        return _from_fourth_powers(np.concatenate([np.zeros(0), *sums]))

    def hotelling(self, contrasts: Floats) -> tuple[float, float]:
        """Return an F test's denominator degrees of freedom, and the factor on its statistic."""
        spanning = contrasts @ self.root.T
        spanning /= np.sqrt(np.vecdot(spanning, spanning) + TINY)[:, None]
        _, sizes, basis = np.linalg.svd(spanning, full_matrices=False)
        basis = basis[sizes > 1e-7]
        count = max(len(basis), 1)
        if self.rows is not None:
            lengths = ((self.rows @ basis.T) ** 2).sum(axis=1)
            wishart = count * (count + 1) / (lengths @ lengths + TINY)
        elif self.kept_moments is not None:
            projection = self._products(basis).sum(axis=0)
            wishart = count * (count + 1) / (projection @ self.kept_moments @ projection + TINY)
        else:
            used = tuple(np.flatnonzero(contrasts.any(axis=0)).tolist())
            if len(used) == count and used in self.kept_terms:
                return self.kept_terms[used]
            wishart = self.degrees_of(contrasts).min() + count - 1
        degrees = max(float(wishart) - count + 1, FEWEST_DEGREES)
        spare = max(self.subjects - count, FEWEST_DEGREES)
        return degrees, spare / (spare + count - 1)

    def _products(self, vectors: Floats) -> Floats:
        """Return each row's distinct products, scaled so that two rows' dot product is squared."""
        first, second = np.triu_indices(vectors.shape[1])
        return vectors[:, first] * vectors[:, second] * np.where(first == second, 1, np.sqrt(2))

    @cached_property
    def _moments(self) -> Floats:
        if self.rows is None:
            assert self.kept_moments is not None
            return self.kept_moments
        products = (self._products(some) for some in _chunks(self.rows, len(self.root) ** 2))
        return np.asarray(sum(own.T @ own for own in products))


def _chunks(rows: Floats, width: int) -> Iterator[Floats]:
    step = max(64, _CHUNK_CELLS // max(width, 1))
    return (rows[start : start + step] for start in range(0, len(rows), step))
