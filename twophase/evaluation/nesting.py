"""The test that a marker adds nothing: that its coefficients are zero in the larger model."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np
from scipy.linalg import null_space

from twophase._numerics.scaling import standardize
from twophase._storage.stored import Stored
from twophase.evaluation.fits import Predictor

_SPANNED = 1e-12  # the share of a column's sum of squares that the other model may leave


@dataclass(frozen=True)
class AddedTermsTest(Stored, tag="test of added terms"):
    """The Wald test of what the larger of two nested models adds, with that fit's own variance."""

    statistic: float
    df: int
    pvalue: float
    distribution: str


def added_terms_test(first: Predictor, second: Predictor) -> AddedTermsTest | None:
    """Test one model within the other, whichever is the larger; None if they are not nested.

    Nesting is judged by the columns, so ``x`` is nested in ``bs(x, df=4)``.
    """
    small, large = sorted((first, second), key=lambda each: each.covariates.exog.shape[1])
    if not (same_values(small.risks.strata, large.risks.strata) and _same_offset(small, large)):
        return None
    inner, _ = standardize(small.covariates.exog.T)
    outer, scaling = standardize(large.covariates.exog.T)
    varies = outer.any(axis=1)
    outer = outer[varies]
    loadings = np.linalg.lstsq(outer.T, inner.T, rcond=1e-10)[0]
    if (((inner - loadings.T @ outer) ** 2).mean(axis=1) > _SPANNED).any():
        return None
    # Columns that add up to a constant, as a full set of dummies does, carry the intercept.
    constant = null_space(outer @ outer.T, rcond=1e-12)
    added = null_space(np.hstack([loadings, constant]).T, rcond=1e-8).T
    if not len(added):
        return AddedTermsTest(0.0, 0, np.nan, "chi2")
    added[np.abs(added) < 1e-8] = 0.0
    results = large.results
    restrictions = np.zeros((len(added), len(results.params)))
    restrictions[:, np.flatnonzero(varies)] = added * scaling.sd[varies]
    if restrictions[:, results.withheld].any():
        return AddedTermsTest(np.nan, len(added), np.nan, "chi2")
    test = results.wald_test(restrictions)
    return AddedTermsTest(float(test.statistic), len(added), float(test.pvalue), test.distribution)


def _same_offset(first: Predictor, second: Predictor) -> bool:
    return same_values(first.covariates.offset, second.covariates.offset)


def same_values(first: np.ndarray | None, second: np.ndarray | None) -> bool:
    """Say whether two arrays, either of which may be absent, are equal."""
    if first is None or second is None:
        return first is second
    return np.array_equal(first, second)
