"""The results of a generalized linear model."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, cast

import numpy as np
import pandas as pd
from scipy import stats
from statsmodels.genmod import families

from twophase._inputs.formulas.terms import Covariates
from twophase._numerics.arrays import Floats
from twophase._numerics.glm import is_linear
from twophase._support.messages import check_choice
from twophase._support.report import Contents
from twophase.models.glm.data import GLMData
from twophase.models.glm.margins import MarginalEffects, marginal_effects
from twophase.models.glm.prediction import Prediction
from twophase.models.glm.solution import GLMSolution
from twophase.models.results import Results
from twophase.protocols.risk_model import Risks


class GLMResults(Results, tag="GLM fit"):
    """A fitted generalized linear model.

    Fitted values and predictions are the cohort's, under either estimator. Fitted values and
    residuals are unweighted and indexed like the data, and are NaN for rows that were not analysed.

    Attributes
    ----------
    scale : float
        Pearson's estimate of the dispersion; 1 for binomial, Poisson and negative binomial models.
    """

    model: GLMData

    def __init__(self, model: GLMData, solution: GLMSolution, *arguments: Any) -> None:
        super().__init__(model, solution, *arguments)
        self.scale = solution.scale
        self._restored()

    @property
    def ratio_name(self) -> str | None:  # type: ignore[override]
        """What the exponential of a coefficient is, if it is anything."""
        return self.model.kind.ratio_name

    @property
    def family(self) -> families.Family:
        """The family, as statsmodels has it."""
        return self.model.family

    def _contents(self, title: str | None, alpha: float, xname: list[str] | None) -> Contents:
        contents = super()._contents(title, alpha, xname)
        if not self.model.kind.has_scale:
            return contents
        return replace(contents, facts={**contents.facts, "Dispersion": self.scale})

    def linear_predictor(self, covariates: Covariates) -> Floats:
        """Return the linear predictor of some covariates, with their offset."""
        eta = covariates.exog @ self.params
        return eta if covariates.offset is None else eta + covariates.offset

    def predict(self, exog: Any = None, which: str = "mean") -> pd.Series:
        """Return the ``"mean"`` (a risk, for a binomial model) or the ``"linear"`` predictor.

        ``exog`` is new data; the default is the fitted rows. A row that lacks a covariate gives NaN.
        """
        check_choice("which", which, ("mean", "linear"))
        eta = super().predict(exog)
        if which == "linear":
            return eta
        return pd.Series(self.model.kind.mean(eta.to_numpy()), eta.index)

    def get_prediction(self, exog: Any = None, which: str = "mean") -> Prediction:
        """Return ``predict(exog, which)`` with standard errors and confidence intervals.

        Examples
        --------
        >>> fit.get_prediction(patients).summary_frame()  # doctest: +SKIP
        """
        check_choice("which", which, ("mean", "linear"))
        if exog is None:
            sample = self.model.sample
            covariates, index = Covariates(self.model.exog, self.model.offset), sample.index
            rows = sample.rows
        else:
            profiles = self.profiles(exog)
            covariates, index, rows = profiles.covariates, profiles.frame.index, profiles.complete
        eta, se, df = np.full((3, len(index)), np.nan)
        eta[rows] = self.linear_predictor(covariates)
        se[rows], df[rows] = self.combination_errors(covariates.exog)
        return Prediction(index, eta, se, df, self.model.kind if which == "mean" else None)

    def get_margeff(
        self,
        at: str = "overall",
        method: str = "dydx",
        *,
        dummy: bool = False,
        variables: Sequence[str] | None = None,
    ) -> MarginalEffects:
        """Return each variable's effect on the mean outcome, averaged over the cohort.

        Unlike statsmodels, this follows a variable through its interactions and transforms, and
        compares a category's levels with its first. Under ``cov_type="nonrobust"`` the covariates
        are taken as fixed; otherwise the variance also allows for averaging over a sample.

        Parameters
        ----------
        at, method : str
            Only ``"overall"`` and ``"dydx"``. For chosen covariates, use ``get_prediction``.
        dummy : bool
            For numbers that are all 0 or 1, give the change from 0 to 1 and not the derivative.
        variables : list of str, optional
            The columns whose effects are wanted. The default is all.
        """
        check_choice("at", at, ["overall"])
        check_choice("method", method, ["dydx"])
        return marginal_effects(self, self.model, variables, dummy)

    def risk_influence(self, risks: Risks, time: float | None) -> Callable[[Floats], Floats]:
        """Return what turns a measure's slopes in the fitted rows' risks into subjects' influence."""
        slopes = self.family.link.inverse_deriv(risks.score)
        return lambda on_risk: self.solution.influence @ ((on_risk * slopes) @ self.model.exog)

    def _residuals(self) -> pd.Series:
        return self.resid_response

    @property
    def _mean(self) -> Floats:
        self.model.sample  # noqa: B018 (refuses once the data is removed)
        return self.model.predict(self.params)

    @property
    def fittedvalues(self) -> pd.Series:
        """Each row's fitted mean."""
        return self.model.sample.like_data(self._mean, "fitted")

    @property
    def resid_response(self) -> pd.Series:
        """The outcome less its fitted mean."""
        return self.model.sample.like_data(self.model.endog - self._mean, "response")

    @property
    def resid_pearson(self) -> pd.Series:
        """The response residuals over the root of the variance function."""
        sd = self.model.sample.like_data(np.sqrt(self.family.variance(self._mean)))
        return (self.resid_response / sd).rename("pearson")

    @property
    def resid_working(self) -> pd.Series:
        """The response residuals on the scale of the linear predictor."""
        slope = self.model.sample.like_data(self.family.link.deriv(self._mean))
        return (self.resid_response * slope).rename("working")

    @property
    def resid_deviance(self) -> pd.Series:
        """The signed root of each row's deviance."""
        mean = self._mean
        return self.model.sample.like_data(
            self.family.resid_dev(self.model.endog, mean), "deviance"
        )

    @property
    def deviance(self) -> float:
        """The deviance, for a full cohort."""
        self._require_likelihood("The deviance")
        return float((self.resid_deviance**2).sum())

    def _lr_statistic(self, restricted: Results) -> float:
        """Hold an estimated dispersion at this model's; a linear model's is maximised out."""
        if self.model.kind.has_scale and not is_linear(self.family):
            return float((restricted.deviance - self.deviance) / self.scale)
        return super()._lr_statistic(restricted)

    @property
    def pearson_chi2(self) -> float:
        """Pearson's statistic, for a full cohort."""
        self._require_likelihood("Pearson's statistic")
        return float((self.resid_pearson**2).sum())

    def _null(self, what: str) -> GLMResults:
        self._require_likelihood(what)
        model = self.model
        ones = np.ones(len(model.sample.rows))
        null = type(model)(model.endog, ones, model.kind, offset=model.offset)
        return cast(GLMResults, null._fit_again("nonrobust"))

    @property
    def null_deviance(self) -> float:
        """The deviance of the model with an intercept and the offset alone, for a full cohort."""
        return self._null("The deviance").deviance

    @property
    def llnull(self) -> float:
        """The log-likelihood of that model, for a full cohort.

        The dispersion is this model's, except in a linear model, where each has its own maximum.
        """
        return self.llf - self.llr / 2

    @property
    def llr(self) -> float:
        """The likelihood-ratio statistic against that model, for a full cohort."""
        return self._lr_statistic(self._null("A likelihood-ratio test"))

    @property
    def llr_pvalue(self) -> float:
        """The p-value of ``llr``."""
        statistic = self.llr
        self._require_independent_rows()
        x = self.model.standardized.likelihood.x.T
        if not np.allclose(x @ np.linalg.lstsq(x, np.ones(len(x)))[0], 1):
            raise ValueError(
                "The model has no constant, so the model with an intercept alone is not nested in "
                "it. Use wald_test_terms."
            )
        return float(stats.chi2.sf(statistic, len(self.params) - 1))
