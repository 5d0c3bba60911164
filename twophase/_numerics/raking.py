"""Raking: the weights nearest to given ones, in entropy, that reproduce some totals."""

from __future__ import annotations

import numpy as np

from twophase._numerics.arrays import Floats, Ints, weighted_gram
from twophase._numerics.newton import Quadratic, maximize
from twophase._numerics.scaling import first_dependent

_MAX_STEP = 5.0  # in standard deviations of an auxiliary
_MET = 1e-7  # a total's shortfall, as a share of the sum of the weights


def independent_columns(gram: Floats) -> Ints:
    """Return the columns of a Gram matrix that the earlier ones do not determine."""
    kept = np.arange(len(gram))
    size = gram.diagonal().max(initial=0.0)
    while (found := first_dependent(gram[np.ix_(kept, kept)], size)) is not None:
        kept = np.delete(kept, found[0])
    return kept


def raking_factors(x: Floats, weights: Floats, totals: Floats) -> tuple[Floats, int | None]:
    """Find the factors g = exp(x' lambda) for which the sum of w g x is ``totals``.

    ``x`` is q-by-n and standardized. If no positive factors will do, the second value is the
    auxiliary that is most to blame; otherwise it is None.
    """

    def dual(multipliers: Floats) -> Quadratic:
        raked = weights * np.exp(multipliers @ x)
        value = float(multipliers @ totals - raked.sum())
        return Quadratic(value, totals - x @ raked, weighted_gram(x, raked))

    maximum = maximize(dual, np.zeros(len(x)), maxiter=60, max_step=_MAX_STEP)
    met = np.abs(maximum.at.score).max() <= _MET * weights.sum()
    if met and not maximum.diverging.any():
        return np.exp(maximum.params @ x), None
    varies = np.ptp(x, axis=1) > 0
    return np.ones(len(weights)), int(np.argmax(np.abs(maximum.params) * varies))
