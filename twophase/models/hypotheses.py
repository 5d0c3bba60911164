"""Wald tests that are right whatever the scale of the covariates and the formula engine."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import combinations
from typing import Any, Self

import numpy as np
import pandas as pd
import patsy
from statsmodels.base.model import LikelihoodModelResults
from statsmodels.stats.contrast import (
    ContrastResults,
    MultiCompResult,
    WaldTestResults,
    t_test_multi,
)

from twophase._numerics.arrays import Floats
from twophase._numerics.degrees import Degrees
from twophase._support.messages import check_alpha


class WaldTests(LikelihoodModelResults):
    """statsmodels' tests, on this package's record of the terms."""

    @property
    def degrees(self) -> Degrees | None:
        """What gives contrasts their ``degrees_of`` freedom and joint tests their ``hotelling``."""
        return None

    def _with_degrees(self, degrees: Floats | float) -> Self:
        """Return these results as statsmodels must see them for one test."""
        view = object.__new__(type(self))
        view.__dict__ = vars(self) | {"df_resid_inference": degrees}
        return view

    def cov_params(
        self,
        r_matrix: Any = None,
        column: Any = None,
        scale: float | None = None,
        cov_p: Any = None,
        other: Any = None,
    ) -> Floats:
        """Return the covariance of the estimates, or of ``r_matrix @ params``."""
        if scale is not None:
            raise ValueError(
                "scale= is not available: the covariance is that of the fit's cov_type, and has "
                "any dispersion in it. To allow for overdispersion, use fit(cov_type='robust')."
            )
        covariance = self.cov_params_default if cov_p is None else np.asarray(cov_p)
        withheld = np.isnan(covariance.diagonal())
        if r_matrix is None or not withheld.any():
            return super().cov_params(r_matrix, column, scale, covariance, other)
        # A withheld term spoils only the contrasts that use it.
        result = super().cov_params(r_matrix, column, scale, np.nan_to_num(covariance), other)
        left, right = (
            np.asarray(side)[..., withheld].any(axis=-1)
            for side in (r_matrix, r_matrix if other is None else other)
        )
        return np.where(np.logical_or.outer(left, right), np.nan, result)

    def _constraints(self, r_matrix: Any) -> tuple[Floats, Floats]:
        if isinstance(r_matrix, str):
            r_matrix = (
                r_matrix
                if any("`" in n for n in self.model.param_names)
                else r_matrix.replace("`", "")
            )
        try:
            constraint = patsy.DesignInfo(self.model.param_names).linear_constraint(r_matrix)
        except patsy.PatsyError as error:
            names = ", ".join(self.model.param_names)
            raise ValueError(
                f"Cannot read the hypothesis: {error}\nThe terms are {names}."
            ) from error
        return constraint.coefs, constraint.constants

    def t_test(
        self, r_matrix: Any, cov_p: Any = None, use_t: bool | None = None
    ) -> ContrastResults:
        """Test linear hypotheses one at a time, as in ``t_test("x1 + x2 = 0")``."""
        matrix, values = self._constraints(r_matrix)
        view = self
        if self.degrees is not None:
            view = self._with_degrees(self.degrees.degrees_of(matrix).squeeze()[()])
        return LikelihoodModelResults.t_test(view, (matrix, values), cov_p, use_t)

    def wald_test(
        self,
        r_matrix: Any,
        cov_p: Any = None,
        invcov: Any = None,
        use_f: bool | None = None,
        df_constraints: int | None = None,
        scalar: bool = True,
    ) -> ContrastResults:
        """Test linear hypotheses jointly, as in ``wald_test("x1 = 0, x2 = 0")``."""
        if cov_p is not None and invcov is not None:
            raise ValueError("Give cov_p= or invcov=, not both: the second replaces the first.")
        matrix, values = self._constraints(r_matrix)
        if invcov is None:
            # statsmodels takes a numerical rank, which drops a covariate on a much larger scale.
            errors = np.sqrt(self.cov_params(matrix, cov_p=cov_p).diagonal())[:, None]
            if np.isnan(errors).any():
                raise ValueError("The hypothesis uses a term whose standard error is withheld.")
            errors[errors == 0] = 1.0
            matrix, values = matrix / errors, values / errors
        view = self
        if self.degrees is not None and (use_f is None or use_f):
            degrees, factor = self.degrees.hotelling(matrix)
            view = self._with_degrees(degrees)
            cov_p = np.asarray(self.cov_params_default if cov_p is None else cov_p) / factor
            invcov = None if invcov is None else factor * np.asarray(invcov)
        return LikelihoodModelResults.wald_test(
            view, (matrix, values), cov_p, invcov, use_f, df_constraints, scalar
        )

    @property
    def term_positions(self) -> dict[str, list[int]]:
        """The positions in ``params`` of each term's coefficients, and of each other parameter."""
        terms, names = self.model.terms, self.model.param_names
        positions = {} if terms is None else terms.positions
        start = 0 if terms is None else len(terms.names)
        return positions | {names[place]: [place] for place in range(start, len(names))}

    def wald_test_terms(
        self,
        skip_single: bool = False,
        extra_constraints: Sequence[tuple[str, Any]] | None = None,
        combine_terms: Sequence[str] | None = None,
        scalar: bool = True,
    ) -> WaldTestResults:
        """Test each term's coefficients jointly.

        Parameters
        ----------
        skip_single : bool
            Leave out the terms of one column.
        extra_constraints : list of (name, hypothesis), optional
            Further tests.
        combine_terms : list of str, optional
            For each, also test all the terms whose names contain it.
        """
        identity, positions = np.eye(len(self.params)), self.term_positions
        tests = [(name, identity[own]) for name, own in positions.items() if len(own) > skip_single]
        for part in [combine_terms] if isinstance(combine_terms, str) else combine_terms or ():
            places = [place for name, own in positions.items() if part in name for place in own]
            if not places:
                raise ValueError(f"No term's name contains {part!r}.")
            tests.append((part, identity[places]))
        tests += extra_constraints or ()
        columns = ["statistic", "pvalue", "df_constraint", *["df_denom"] * self.use_t]
        rows = [self._test_row(hypothesis, scalar)[: len(columns)] for _, hypothesis in tests]
        table = pd.DataFrame(rows, [name for name, _ in tests], columns)
        return WaldTestResults(None, "F" if self.use_t else "chi2", None, table=table)

    def _test_row(self, hypothesis: Any, scalar: bool) -> list[Any]:
        matrix, _ = self._constraints(hypothesis)
        if np.isnan(self.cov_params(matrix)).any():
            return [np.nan, np.nan, len(matrix), np.nan]
        test = self.wald_test(hypothesis, scalar=scalar)
        degrees = test.df_num if self.use_t else test.df_denom
        return [test.statistic, float(test.pvalue), int(degrees), test.df_denom]

    def t_test_pairwise(
        self,
        term_name: str,
        method: str | list[str] = "hs",
        alpha: float = 0.05,
        factor_labels: Sequence[str] | None = None,
    ) -> MultiCompResult:
        """Compare every pair of a categorical term's levels, correcting the p-values by ``method``."""
        if self.model.terms is None:
            raise ValueError("t_test_pairwise needs a model that was made by from_formula.")
        levels, coding = self.model.terms.contrast_of(term_name)
        if factor_labels is not None and len(factor_labels) != len(levels):
            raise ValueError(f"factor_labels must name the {len(levels)} levels of {term_name}.")
        levels = levels if factor_labels is None else list(factor_labels)
        coding = np.pad(coding, [(0, 0), (0, len(self.params) - coding.shape[1])])
        pairs = list(combinations(range(len(levels)), 2))
        contrasts = np.array([coding[second] - coding[first] for first, second in pairs])
        labels = [f"{levels[second]}-{levels[first]}" for first, second in pairs]
        frame = t_test_multi(self, contrasts, method=method, alpha=alpha, contrast_names=labels)
        limits = self.t_test(contrasts).conf_int(check_alpha(alpha))  # statsmodels' are at 95%
        frame[["Conf. Int. Low", "Conf. Int. Upp."]] = limits
        return MultiCompResult(
            result_frame=frame,
            contrasts=contrasts,
            term=term_name,
            contrast_labels=labels,
            term_encoding_matrix=coding,
        )
