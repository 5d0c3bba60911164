"""Results of the marginalized model: marginal predictions, tests and simulation."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd
from scipy import stats
from scipy.special import expit

from twophase._support.messages import check_choice
from twophase._support.parallel import Seed
from twophase._support.report import Contents
from twophase.models.base import Bootstrap
from twophase.models.glm.family import GLMFamily
from twophase.models.glm.prediction import Prediction
from twophase.models.marginalized.data import MarginalizedData
from twophase.models.marginalized.formulas import DEPENDENCE, dependence_names
from twophase.models.marginalized.solution import MarginalizedSolution
from twophase.models.results import NotValidError, Results


class MarginalizedTransitionResults(Results, tag="marginalized fit"):
    """A fit of ``MarginalizedTransition``.

    Attributes
    ----------
    on_boundary : bool
        Whether sigma was estimated as zero.
    grid_level : int
        The level of the grid that gave the estimates.
    quadrature_error : float
        How far the last refinement of the grid moved the estimates, in standard errors.
    """

    model: MarginalizedData

    def __init__(
        self,
        model: MarginalizedData,
        solution: MarginalizedSolution,
        covariance: np.ndarray,
        cov_type: str,
        bootstrap: Bootstrap | None = None,
    ) -> None:
        super().__init__(model, solution, covariance, cov_type, bootstrap)
        found = solution.found
        self.on_boundary, self.identified = found.on_boundary, not solution.unidentified.any()
        self.grid_level, self.quadrature_error = found.quadrature.level, found.quadrature_error
        self.gaps = model.visits.describe_gaps()

    def predict(self, exog: Any = None, which: str = "mean") -> pd.Series:
        """Return marginal probabilities, or log odds with ``which="linear"``.

        ``exog`` is new data; by default, the fitted rows. A row that lacks a covariate gives NaN.
        ``within(x)`` and ``between(x)`` use the rows that each id has in the new data.
        """
        check_choice("which", which, ("mean", "linear"))
        eta = super().predict(exog)
        return expit(eta) if which == "mean" else eta

    def get_prediction(self, exog: Any = None, which: str = "mean") -> Prediction:
        """Return ``predict(exog, which)`` with intervals; see its ``summary_frame()``."""
        check_choice("which", which, ("mean", "linear"))
        eta = self.predict(exog, "linear")
        x = self.model.exog if exog is None else self.profiles(exog).covariates.exog
        errors, df = np.full((2, len(eta)), np.nan)
        errors[eta.notna()], df[eta.notna()] = self.combination_errors(x)
        kind = GLMFamily.read("binomial") if which == "mean" else None
        return Prediction(eta.index, eta.to_numpy(), errors, df, kind)

    def simulate(self, *, rng: Seed = None) -> pd.Series:
        """Draw responses for the fitted rows at the estimates; see the model's ``simulate``."""
        return self.model.simulate(self.params, rng=rng)

    def compare_lr_test(self, restricted: Results) -> tuple[float, float, int]:
        """Return the likelihood-ratio statistic, p-value and degrees of freedom.

        ``restricted`` is the fit of a model nested in this one, on the same rows. If it lacks the
        random intercept, sigma = 0 is on the boundary, and the p-value is that of an equal mixture
        of chi-squared distributions with these degrees of freedom and with one fewer.
        """
        statistic, pvalue, degrees = super().compare_lr_test(restricted)
        own, theirs = self.model.widths, restricted.model.widths
        if any(np.greater(theirs, own)):
            raise ValueError("A likelihood-ratio test needs a model that is nested in this one.")
        drops_latent = own[2] and not theirs[2]
        if not self.identified or (drops_latent and own[2] > 1):
            raise NotValidError(
                "The likelihood ratio has no chi-squared distribution where a parameter is not "
                "identified, as sigma's covariates are not when sigma is 0. Compare smaller models."
            )
        if drops_latent:
            fewer = stats.chi2.sf(statistic, degrees - 1) if degrees > 1 else statistic < 1e-6
            pvalue = (pvalue + float(fewer)) / 2
        return statistic, pvalue, degrees

    @property
    def term_positions(self) -> dict[str, list[int]]:
        """The positions in ``params`` of each term's coefficients, in all three formulas."""
        model = self.model
        if model.terms is None:
            return super().term_positions
        positions, start = dict(model.terms.positions), model.widths[0]
        for prefix, terms in zip(DEPENDENCE, model.dependence_terms, strict=True):
            if terms is not None:
                labels = dependence_names(prefix, list(terms.positions))
                for label, own in zip(labels, terms.positions.values(), strict=True):
                    positions[label] = [start + place for place in own]
                start += len(terms.names)
        return positions

    def _contents(self, title: str | None, alpha: float, xname: list[str] | None) -> Contents:
        # These are not among ``facts``, which nested fits must share.
        contents = super()._contents(title, alpha, xname)
        names = self.model.param_names
        extra: dict[str, Any] = {"Gaps": self.gaps}
        if self.on_boundary:
            extra["sigma"] = "0 (on the boundary)"
        elif self.model.widths[2]:
            if self.model.widths[2] == 1 and names[-1] == "log_sigma" and not self.withheld[-1]:
                extra["sigma"] = float(np.exp(self.params[-1]))
            moved = max(self.quadrature_error, 1e-4)
            extra["Quadrature"] = f"level {self.grid_level}, checked to {moved:.1g} standard errors"
        facts = {**contents.facts, **{name: value for name, value in extra.items() if value}}
        return replace(contents, facts=facts)
