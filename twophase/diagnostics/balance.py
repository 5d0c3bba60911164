"""Whether some columns differ between two groups that should be alike."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import pandas as pd
from scipy.special import stdtr

from twophase._inputs.columns import holds_numbers
from twophase._numerics.arrays import Bools, Floats, Ints
from twophase._numerics.degrees import column_degrees
from twophase._support.messages import some
from twophase.diagnostics.findings import DOUBTFUL, Finding

_MOST_LEVELS = 20
_FEWEST_EXPECTED = 20  # sampled subjects in a level, for a normal approximation


def as_scores(column: pd.Series, fraction: float) -> Floats:
    """Return a complete column as n-by-q scores: its ranks, or indicators of its common levels.

    ``fraction`` is the share of the rows that a test will see. Any other column gives no scores.
    """
    nothing = np.empty((len(column), 0))
    try:
        codes, levels = pd.factorize(column, sort=True)
    except (NotImplementedError, TypeError):  # as for lists
        return nothing
    if (codes < 0).any() or len(levels) < 2:
        return nothing
    counts = np.bincount(codes)
    if (len(codes) - counts.max()) * fraction < _FEWEST_EXPECTED:
        return nothing
    if len(levels) == 2 or holds_numbers(column) or column.dtype.kind in "mM":
        return ((np.cumsum(counts) - counts / 2) / len(codes))[codes, None]
    common = np.flatnonzero(counts * fraction >= _FEWEST_EXPECTED)[:_MOST_LEVELS]
    return (codes[:, None] == common).astype(np.float64)


def compare_columns(
    check: str,
    scores: Mapping[Any, Floats],
    pvalues: Callable[[Floats], Floats],
    doubt: str,
    otherwise: str,
) -> list[Finding]:
    """Test every column's scores. ``doubt`` has a place for the names of those that differ."""
    found = {name: pvalues(own) for name, own in scores.items() if own.size}
    if not found:
        return []
    tests = sum(map(len, found.values()))
    doubted = some([name for name, own in found.items() if own.min() * tests < DOUBTFUL])
    smallest = min(own.min() for own in found.values())
    return [
        Finding.of_test(
            check, smallest, doubt.format(doubted), otherwise.format(some(found)), tests
        )
    ]


def check_balance(
    values: pd.DataFrame,
    reached: Bools,
    sample: Ints,
    weights: Floats,
    phase_two: Callable[[Floats], Floats],
    fraction: float,
) -> list[Finding]:
    """Compare a weighted sample with the subjects whom its draw could have ``reached``."""

    def pvalues(scores: Floats) -> Floats:
        means = weights @ scores[sample] / weights.sum()
        influence = (scores[sample] - means) / weights.sum()
        variances = np.einsum("ij,ij->j", influence, phase_two(influence))
        degrees = column_degrees(influence * weights[:, None])
        return two_sided(means - scores[reached].mean(axis=0), variances, degrees)

    return compare_columns(
        "balance",
        {name: as_scores(column, fraction) for name, column in values.items()},
        pvalues,
        "The weighted sample differs from the cohort in {}. If that was known before the draw, "
        "selection may have used it: declare it, or check the probabilities.",
        "The weighted sample is like the cohort in {}.",
    )


def two_sided(differences: Floats, variances: Floats, degrees: Floats | float = np.inf) -> Floats:
    """Return p-values for means of scores from 0 to 1. A difference within rounding is none."""
    errors = np.sqrt(np.maximum(variances, 0.0)) + 1e-7
    return np.asarray(2 * stdtr(degrees, -np.abs(differences) / errors))
