"""What the results of the sieve models share: likelihood-ratio tests and the weighted check."""

from __future__ import annotations

import warnings
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

import numpy as np
import pandas as pd
from scipy import stats

from twophase._support.messages import counted
from twophase._support.warnings import TwoPhaseWarning
from twophase.designs.base import Design
from twophase.diagnostics.findings import Finding
from twophase.missing.sieve.base import SieveModel, SieveSolution
from twophase.missing.sieve.weighted import compare_with_weighted
from twophase.models.results import NotValidError, Results


class SieveResults(Results):
    """The results of a fit by sieve maximum likelihood.

    ``llf`` includes the likelihood of the expensive covariates under the sieve, so it is comparable
    only between fits with the same sieve. ``lr_test`` and ``compare_lr_test`` see to that.
    """

    model: SieveModel
    solution: SieveSolution

    def __init__(self, model: SieveModel, solution: SieveSolution, *arguments: Any) -> None:
        super().__init__(model, solution, *arguments)
        self.is_default_sieve = model.conditions is not None
        if solution.added:
            self.notes.append(
                f"The sieve grew by {counted(solution.added, 'term')} for curves, products or "
                "changes of shape."
            )
        if any(own.is_concern for own in solution.findings):
            for table in self._beside_weighted():
                rows = table[model.columns.feature_of > 0].iterrows()
                given = (
                    f"{n} {r['weighted']:.4g} (std err {r['weighted_se']:.3g})" for n, r in rows
                )
                self.notes.append(
                    f"The weighted fit, which does not rest on this, gives {', '.join(given)}."
                )

    def _beside_weighted(self) -> list[pd.DataFrame]:
        """Return the comparison with the weighted fit, if there can be one."""
        with (
            suppress(ValueError),
            warnings.catch_warnings(action="ignore", category=TwoPhaseWarning),
        ):
            return [self.compare_with_weighted()]
        return []

    def _own_checks(self) -> tuple[list[Finding], list[pd.DataFrame]]:
        findings, tables = list(self.solution.findings), self._beside_weighted()
        for pvalues in (table["pvalue"].dropna() for table in tables):
            if len(pvalues):
                doubt = (
                    f"The sieve and the weighted fit differ in {pvalues.idxmin()}, so an assumption "
                    "of the sieve fails. The weighted fit is the safer one to report."
                )
                agree = "The sieve and the weighted fit agree."
                findings.append(
                    Finding.of_test("weighted fit", pvalues.min(), doubt, agree, len(pvalues))
                )
        return findings, tables

    def _variance_name(self) -> str:
        return "inverse profile information"

    def _require_likelihood(self, what: str) -> None:
        if what in ("AIC", "BIC") and self.is_default_sieve:
            raise NotValidError(
                f"{what} cannot compare fits with the default sieve, which changes with the model. "
                "Use lr_test or compare_lr_test, or give each fit the same sieve=."
            )

    def lr_test(self, terms: str | Sequence[str]) -> tuple[float, float, int]:
        """Test that some terms have no effect, by fitting again without them in the same sieve.

        Parameters
        ----------
        terms : str or list of str
            Terms of the formula, or names of single coefficients.

        Returns
        -------
        statistic, pvalue, df
        """
        names, places = self.model.param_names, set()
        for term in [terms] if isinstance(terms, str) else terms:
            if term in names:
                places.add(names.index(term))
            elif self.model.terms is None:
                raise ValueError(f"The model has no term {term!r}; it has {', '.join(names)}.")
            else:
                places.update(self.term_positions[self.model.terms.find(term)])
        held = sorted(places)
        if not held or (np.ptp(self.model.exog[:, held], axis=0) == 0).any():
            raise ValueError("Name at least one term to test, and not the intercept.")
        start = np.where(self.withheld, 0.0, self.params)
        start[held] = 0.0
        restricted = self.solution.profile(start, held)
        if not restricted.converged:
            raise ValueError("The fit without these terms did not converge. Use wald_test_terms.")
        statistic = max(2 * (self.solution.llf - restricted.log_likelihood), 0.0)
        return statistic, float(stats.chi2.sf(statistic, len(held))), len(held)

    def compare_lr_test(self, restricted: Results) -> tuple[float, float, int]:
        """Return the likelihood-ratio statistic, p-value and degrees of freedom.

        ``restricted`` is a sieve fit of a model nested in this one, on the same subjects. Where
        the two have the default sieve, it is fitted again in this one's.
        """
        if not self.is_default_sieve:
            return super().compare_lr_test(restricted)
        own, other = self.model, restricted.model
        shared = [name for name in own.param_names if name in other.param_names]
        nested = type(own) is type(other) and len(other.param_names) == len(shared) < len(
            self.params
        )
        if not (nested and isinstance(other, SieveModel) and own.agrees_with(other, shared)):
            raise ValueError(
                "A likelihood-ratio test needs a smaller model that is nested in this one, term "
                "by term, and fitted to the same subjects. To test terms directly, use lr_test."
            )
        return self.lr_test([name for name in own.param_names if name not in shared])

    def compare_with_weighted(self, design: Design | None = None) -> pd.DataFrame:
        """Set each estimate beside the weighted one, and test their difference.

        The weighted fit needs no model for the expensive covariates, nor censoring that is
        independent of them. A small p-value says that an assumption of the sieve fit fails.

        Parameters
        ----------
        design : design, optional
            The design that gives the weights, if not the fit's own: after failed assays, the one
            from ``adjust_for_nonresponse``.

        Returns
        -------
        DataFrame
            By term: ``sieve``, ``sieve_se``, ``weighted``, ``weighted_se``, and the
            ``difference``, with its ``se`` and ``pvalue``.
        """
        design = self.design if design is None else design
        if design is None:
            raise ValueError("The comparison needs weights, so give the design.")
        design.require_weights()
        return compare_with_weighted(self, self.model, design)
