"""How the spread of a linear model's errors changes with its covariates."""

from __future__ import annotations

import numpy as np
from scipy.special import chdtrc, ndtri

from twophase._numerics.arrays import Floats, Ints
from twophase._numerics.newton import Quadratic, maximize
from twophase._numerics.tilt.terms import independent_rows, standardise

_UNEQUAL = 1e-3  # a p-value
_SLIGHT = 0.05  # a share of the variance, and about that of the effect which it would cost
_WIDEST = 2.5  # of a log variance from the typical one, so that no subject outweighs the rest


def relative_precision(squares: Floats, covariates: Floats, measured: Ints) -> Floats | None:
    """Fit a log-linear model to the errors' ``squares``, or return None if one variance serves.

    It does if Koenker's test finds no difference, or if the ``measured`` are as noisy as the rest. It
    is then the safer choice, since it gives the least squares slope even where the mean is curved.
    """
    columns = standardise(covariates[independent_rows(covariates)])
    if not len(columns):
        return None
    count, gram, scaled = len(squares), columns @ columns.T, squares / squares.mean()
    score = columns @ scaled
    if chdtrc(len(columns), score @ np.linalg.solve(gram, score) / scaled.var()) > _UNEQUAL:
        return None

    def objective(slopes: Floats) -> Quadratic:  # a normal likelihood, with the level profiled out
        shares = scaled * np.exp(-slopes @ columns)
        mean = columns @ shares / shares.sum()
        bend = (columns * shares) @ columns.T / shares.sum() - np.outer(mean, mean)
        return Quadratic(-count * np.log(shares.mean()), count * mean, count * bend)

    logs = maximize(objective, np.zeros(len(columns)), maxiter=20, tol=1e-4).params @ columns
    variance = np.exp(logs.clip(-_WIDEST, _WIDEST))
    gap = abs(variance[measured].mean() - variance.mean())
    error = variance.std() * np.sqrt(1 / len(measured) - 1 / count)
    if gap <= max(_SLIGHT * variance.mean(), -ndtri(_UNEQUAL / 2) * error):
        return None
    return np.asarray(1 / (variance * np.mean(scaled / variance)))
