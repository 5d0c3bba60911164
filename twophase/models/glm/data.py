"""A generalized linear model's data, weights and likelihood."""

from __future__ import annotations

from functools import cached_property

import numpy as np
from numpy.typing import ArrayLike
from scipy.special import gammaln
from statsmodels.genmod import families

from twophase._numerics.arrays import Floats
from twophase._numerics.glm import (
    QuasiLikelihood,
    QuasiLikelihoodAt,
    is_linear,
    is_log_linear,
    is_logistic,
)
from twophase._support.messages import check_choice, counted
from twophase.models.base import Model
from twophase.models.glm.family import GLMFamily
from twophase.models.glm.standardized import Standardized
from twophase.models.labels import read_params


class GLMData(Model):
    """What a generalized linear model holds, and its objective. ``GLM`` reads it and fits it."""

    is_weighted = True
    clustered: bool

    kind: GLMFamily

    @property
    def can_be_raked(self) -> bool:
        """Whether the estimator rests on the weights alone, and not on the sampling fractions."""
        return self.estimator != "offset"

    @property
    def df_model(self) -> int:
        """The number of parameters, less any constant."""
        return len(self.param_names) - (self.standardized.intercept is not None)

    @property
    def family(self) -> families.Family:
        """The family, as statsmodels has it."""
        return self.kind.family

    @cached_property
    def _fractions(self) -> Floats:
        """Each row's chance of being sampled as a control and as a case, n-by-2."""
        who, sample = "estimator='offset'", self.sample
        if not is_logistic(self.family):
            raise ValueError(
                f"{who} is for the binomial family with the logit link. Use estimator='weighted'."
            )
        if sample.design is None:
            raise ValueError(f"{who} needs a design, such as CaseControl; with none, leave it out.")
        if self.clustered:
            raise ValueError(f"{who} takes one row a subject. Use estimator='weighted'.")
        return sample.design.require_outcome_fractions(who, sample.subjects, self.endog == 1)

    @cached_property
    def emphasis(self) -> Floats | float:
        """What each row counts for in the cohort's estimating equation.

        The offset fit weights a row by its sampling fraction, which cancels its design weight.
        """
        if self.estimator != "offset":
            return 1.0
        return np.where(self.endog == 1, self._fractions[:, 1], self._fractions[:, 0])

    @cached_property
    def standardized(self) -> Standardized:
        """The model on the scale that it is fitted on."""
        offset = self.offset
        if self.estimator == "offset":
            log_ratio = np.log(self._fractions[:, 1] / self._fractions[:, 0])
            offset = log_ratio if offset is None else offset + log_ratio
        weights = self.row_weights * self.emphasis
        return Standardized.build(self.kind, self.endog, self.exog, weights, offset)

    @property
    def likelihood(self) -> QuasiLikelihood:
        """The objective, in the standardized coefficients."""
        return self.standardized.likelihood

    def predict(
        self, params: ArrayLike, exog: ArrayLike | None = None, which: str = "mean"
    ) -> Floats:
        """Return the ``"mean"`` or ``"linear"`` predictor; only the fitted rows have an offset."""
        check_choice("which", which, ("mean", "linear"))
        eta = super().predict(params, exog)
        if exog is None and self.offset is not None:
            eta += self.offset
        return eta if which == "linear" else self.kind.mean(eta)

    def dispersion(self, eta: Floats, lost: int = 0) -> float:
        """Return Pearson's estimate of the dispersion, less ``lost`` degrees of freedom, or 1."""
        if not self.kind.has_scale:
            return 1.0
        mean, size = self.kind.mean(eta), len(eta)
        if size <= lost:
            raise ValueError(
                f"{counted(size, 'row')} cannot give {lost} coefficients and a variance."
            )
        squares = (self.endog - mean) ** 2 / self.family.variance(mean)
        return float(squares @ self.row_weights / self.row_weights.sum() * size / (size - lost))

    def _at(self, params: ArrayLike) -> tuple[QuasiLikelihoodAt, float]:
        """Return the objective, and what turns its derivatives into the log-likelihood's."""
        at = self.likelihood(self.standardized.from_params @ read_params(params, self.param_names))
        return at, self.standardized.dispersion / self._likelihood_scale(at.eta)

    def _likelihood_scale(self, eta: Floats) -> float:
        """Return the dispersion in the log-likelihood, as statsmodels chooses it."""
        return self.dispersion(eta, 0 if is_linear(self.family) else len(self.param_names))

    def loglike_at(self, at: QuasiLikelihoodAt) -> float:
        """Return the log-likelihood at a point of the objective."""
        if self.kind.name == "Binomial":
            return at.value
        if is_log_linear(self.family):
            some = np.flatnonzero((self.endog != 0) & (self.endog != 1))
            return at.value - float(gammaln(self.endog[some] + 1) @ self.row_weights[some])
        with np.errstate(all="ignore"):
            if is_linear(self.family):
                total = self.row_weights.sum()
                variance = -2 * at.value * self.standardized.dispersion / total
                return float(-total / 2 * (np.log(2 * np.pi * variance) + 1))
            rows = self.family.loglike_obs(
                self.endog, self.kind.mean(at.eta), scale=self._likelihood_scale(at.eta)
            )
        return float(np.sum(rows * self.row_weights))

    def loglike(self, params: ArrayLike) -> float:
        """Return the log-likelihood, weighted under a design; a dispersion is estimated."""
        return self.loglike_at(self._at(params)[0])

    def score(self, params: ArrayLike) -> Floats:
        """Return the gradient of ``loglike``, at a fixed dispersion."""
        return self.score_obs(params).sum(axis=0)

    def score_obs(self, params: ArrayLike) -> Floats:
        """Return each analysed row's weighted contribution to the score."""
        at, factor = self._at(params)
        return self.exog * (factor * at.row_scores * at.likelihood.weights)[:, None]

    def hessian(self, params: ArrayLike) -> Floats:
        """Return the Hessian of ``loglike``, at a fixed dispersion."""
        at, factor = self._at(params)
        change = self.standardized.from_params
        return -factor * change.T @ at.information @ change
