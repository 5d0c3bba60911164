"""Refusals of a variable that restates an imputed one, and would decide its draws in place of the data."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import permutations

import numpy as np
from scipy.stats import rankdata

from twophase._numerics.arrays import Bools, Floats, Ints
from twophase.designs.chance import BEYOND_CHANCE
from twophase.missing.conditioning import Variable
from twophase.missing.imputation.variables import ImputedVariable

_DETERMINED, _BANDED = 0.9, 0.5  # shares of a variance; two bands of a normal variable have 0.64
_FEW_TOGETHER = 0.02  # of the subjects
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
        if _explained(own, both, codes.astype(np.intp)) > _DETERMINED:
            raise ValueError(
                f"{other.name!r} all but determines {own.name!r}, or one of its levels, and "
                f"{neither.sum():,} subjects lack both, so they cannot be drawn in turn. Impute one "
                "column that holds both, and derive the other in the formula, as in "
                "'packyears + I(packyears > 0)'."
            )


def refuse_strata_of_gaps(
    variables: Sequence[ImputedVariable], selection: Sequence[Variable], within_sample: bool
) -> None:
    """Refuse sampling strata that were made from a variable after its gaps arose.

    Such strata tell its value where it is known, and put the others in levels of their own choosing.
    """
    for strata, own in ((strata, own) for strata in selection for own in variables):
        if strata.codes is None or own.measured.all():
            continue
        share = np.isin(strata.codes, strata.codes[~own.measured]).mean()
        is_confined = share ** np.count_nonzero(~own.measured) < BEYOND_CHANCE
        if is_confined and _explained(own, own.known, strata.codes[own.known]) > _BANDED:
            remedy = (
                "Impute in the whole cohort, or keep the gaps as a category of their own."
                if within_sample
                else f"If it was made from the model's covariates alone, pass independent="
                f"{strata.name!r}; name any other variable behind it in impute=."
            )
            raise ValueError(
                f"Selection used {strata.name!r}, which seems to be made from {own.name!r}: it tells "
                "that variable where it is known, and only some of its levels have gaps. Everyone "
                f"with a gap would be given those levels' values. {remedy}"
            )


def _explained(variable: ImputedVariable, among: Bools, codes: Ints) -> float:
    """Return the share of variance between some groups: of a number, or the most of any common level."""
    values = variable.values[among]
    if variable.labels is None:
        return _between(rankdata(values), codes)
    levels, counts = np.unique(values, return_counts=True)
    common = levels[np.minimum(counts, len(values) - counts) >= _FEWEST_IN_BAND]
    return max((_between(1.0 * (values == level), codes) for level in common), default=0.0)


def _between(values: Floats, codes: Ints) -> float:
    """Return an adjusted R-squared, since small groups explain much by chance."""
    sizes = np.bincount(codes)
    residuals = values - (np.bincount(codes, values) / np.maximum(sizes, 1))[codes]
    degrees = len(values) - np.count_nonzero(sizes)
    return float(1 - residuals @ residuals / degrees / values.var(ddof=1)) if degrees else 0.0
