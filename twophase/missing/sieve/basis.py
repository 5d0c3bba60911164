"""A sieve that the user gives: histograms and B-splines, crossed, with empty functions merged."""

from __future__ import annotations

import numpy as np
from scipy import sparse

from twophase._inputs.formulas.categories import Category
from twophase._inputs.formulas.factors import Factor, evaluate_factors
from twophase._inputs.formulas.formula import Formula
from twophase._inputs.rows import Rows
from twophase._numerics.arrays import Bools, Ints
from twophase._numerics.sieve.problem import Basis

MAX_FUNCTIONS = 400
_MAX_OVERLAP = 64  # the non-zero functions of one subject: three cubic splines, crossed
_EMPTY = 0.5  # in measured subjects
_ROUNDING = 1e-12


def read_sieve(formula: Formula, rows: Rows) -> dict[str, Factor]:
    """Evaluate the factors of a sieve's formula."""
    if formula.parsed.response is not None:
        raise ValueError(f"sieve={formula.text!r} must have nothing left of a ~.")
    return evaluate_factors(formula, rows, {})


def crossed_basis(factors: dict[str, Factor], measured: Bools) -> tuple[Basis, int]:
    """Return the tensor product of the factors, and how many of its functions had to be merged."""
    subjects = len(measured)
    functions, values = np.zeros((1, subjects), dtype=np.intp), np.ones((1, subjects))
    levels: Ints = np.zeros((1, 0), dtype=np.intp)  # each function's place in each factor
    for text, factor in factors.items():
        own = _as_basis(text, factor)
        if len(values) * len(own.values) > _MAX_OVERLAP:
            raise ValueError("The sieve crosses too many splines; the limit is three cubic ones.")
        values = (values[:, None] * own.values).reshape(-1, subjects)
        keys = (functions[:, None] * own.size + own.functions).reshape(-1, subjects)
        present, numbers = np.unique(keys[values > 0], return_inverse=True)
        if len(present) > MAX_FUNCTIONS:
            raise ValueError(
                f"With {text} the sieve has {len(present):,} functions; the limit is "
                f"{MAX_FUNCTIONS}. Use fewer bins or knots, or the default sieve."
            )
        functions = np.zeros_like(keys)
        functions[values > 0] = numbers
        levels = np.column_stack([levels[present // own.size], present % own.size])

    counts = np.bincount(functions[:, measured].ravel(), values[:, measured].ravel(), len(levels))
    kept = np.flatnonzero(counts >= min(_EMPTY, counts.max()))
    nearest = np.abs(levels[:, None] - levels[kept]).sum(axis=2).argmin(axis=1)
    subject = np.broadcast_to(np.arange(subjects), values.shape)
    merged = sparse.csr_array((values.ravel(), (subject.ravel(), nearest[functions].ravel())))
    return _from_sparse(merged), len(levels) - len(kept)


def _as_basis(text: str, factor: Factor) -> Basis:
    """Read a factor as functions that sum to one; ``bs()`` comes without its first."""
    if isinstance(factor, Category):
        return Basis.histogram(factor.groups.codes)
    complete = np.vstack([1 - factor.sum(axis=0), factor])
    if complete.min() < -1e-6:
        raise ValueError(
            f"{text} in the sieve is neither categories nor B-splines. Write C(bins) for a "
            "histogram, or bs(z, df=8) for a number."
        )
    complete[0, complete[0] < 1e-6] = 0.0
    complete[complete < _ROUNDING] = 0.0
    return _from_sparse(sparse.csr_array((complete / complete.sum(axis=0)).T))


def _from_sparse(matrix: sparse.csr_array) -> Basis:
    matrix.eliminate_zeros()
    lengths = np.diff(matrix.indptr)
    filled = np.arange(lengths.max()) < lengths[:, None]
    functions, values = np.full(filled.shape, -1), np.zeros(filled.shape)
    functions[filled], values[filled] = matrix.indices, matrix.data
    return Basis(functions.T, values.T)
