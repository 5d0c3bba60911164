"""Refusals of a variable that restates an imputed one, and would decide its draws in place of the data."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import permutations, product

import numpy as np
from scipy.sparse import coo_array
from scipy.sparse.csgraph import connected_components
from scipy.stats import rankdata

from twophase._numerics.arrays import Floats, Ints
from twophase.designs.chance import BEYOND_CHANCE
from twophase.missing.conditioning import Variable
from twophase.missing.imputation.variables import ImputedVariable

_DETERMINED = 0.9  # a share of the variance
_FEW_TOGETHER = 0.05  # of the subjects; an effect shrinks by somewhat less than this share
_MOST_BANDS, _FEWEST_IN_BAND = 40, 10


def refuse_locked_pairs(variables: Sequence[ImputedVariable]) -> None:
    """Refuse a category that another variable determines, where subjects lack both.

    Each draw would then repeat the other's, so that the outcome and the covariates had no say.
    """
    for own, other in permutations(variables, 2):
        both, neither = own.known & other.known, ~(own.measured | other.measured)
        bands = min(both.sum() // _FEWEST_IN_BAND, _MOST_BANDS)
        if own.labels is None or bands < 2 or neither.mean() <= _FEW_TOGETHER:
            continue
        codes = other.values[both]
        if other.labels is None:
            codes = (rankdata(codes, "min") - 1) * bands // len(codes)
        if _explained(own.values[both], codes.astype(np.intp)) > _DETERMINED:
            raise ValueError(
                f"{other.name!r} all but determines {own.name!r}, or one of its levels, and "
                f"{neither.sum():,} subjects lack both, so they cannot be drawn in turn. Impute one "
                "column that holds both, and derive the other in the formula, as in "
                "'packyears + I(packyears > 0)'; or keep only one of them in the model."
            )


def refuse_strata_of_gaps(
    variables: Sequence[ImputedVariable], selection: Sequence[Variable], within_sample: bool
) -> None:
    """Refuse sampling strata that were made from a variable after its gaps arose.

    Such strata sort its known values exactly, and put all who lack one on one side or apart.
    """
    for strata, own in product(selection, variables):
        if strata.codes is None or own.measured.all():
            continue
        codes, lacking = strata.codes[own.known], strata.codes[~own.measured]
        sides = _sides(own, codes)
        # A stratum of one subject is on one side of anything, and so does not count.
        sizes = np.bincount(sides, 1 - 1 / np.bincount(codes)[codes])
        has_gaps = np.bincount(sides, np.isin(codes, lacking)) > 0
        is_large = sizes >= _FEWEST_IN_BAND
        spared = (is_large & ~has_gaps)[sides].mean()
        if is_large.sum() > 1 and (1 - spared) ** len(lacking) < BEYOND_CHANCE:
            remedy = (
                "keep the gaps as a category of their own, or impute in the whole cohort"
                if within_sample
                else f"pass independent={strata.name!r}, and name in impute= anything else behind it"
            )
            raise ValueError(
                f"Selection used {strata.name!r}, which seems to be made from {own.name!r}: it sorts "
                "the known values exactly, and only some of its levels have gaps. Everyone with a gap "
                f"would be given those levels' values. If it was, {remedy}. If it was recorded apart, "
                "say so by naming it on the right of a formula in impute=."
            )


def _sides(variable: ImputedVariable, codes: Ints) -> Ints:
    """Group the known subjects as finely as splits no stratum, no value and no range of a number."""
    places = np.unique(variable.values[variable.known], return_inverse=True)[1]
    size, lowest = places.max() + 1, np.full(codes.max() + 1, places.max())
    np.minimum.at(lowest, codes, places)
    if variable.labels is None:
        crossing = np.cumsum(np.bincount(lowest[codes], minlength=size) - np.bincount(places))
        return np.asarray(np.append(0, np.cumsum(crossing == 0))[places])
    links = coo_array((np.ones(len(places)), (lowest[codes], places)), (size, size))
    return np.asarray(connected_components(links, directed=False)[1][places])


def _explained(values: Floats, codes: Ints) -> float:
    """Return the most that some groups explain of the variance of any common level."""
    levels, counts = np.unique(values, return_counts=True)
    common = levels[np.minimum(counts, len(values) - counts) >= _FEWEST_IN_BAND]
    return max((_between(1.0 * (values == level), codes) for level in common), default=0.0)


def _between(values: Floats, codes: Ints) -> float:
    """Return an adjusted R-squared, since small groups explain much by chance."""
    sizes = np.bincount(codes)
    residuals = values - (np.bincount(codes, values) / np.maximum(sizes, 1))[codes]
    degrees = len(values) - np.count_nonzero(sizes)
    return float(1 - residuals @ residuals / degrees / values.var(ddof=1)) if degrees else 0.0
