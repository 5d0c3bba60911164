"""A generalized linear model at its estimates."""

from __future__ import annotations

from functools import cached_property

import numpy as np
from statsmodels.genmod.families import links

from twophase._numerics.arrays import Floats, Ints, quadratic_forms, weighted_gram
from twophase._numerics.glm import QuasiLikelihoodAt
from twophase._numerics.newton import invert_information
from twophase._numerics.small_sample import (
    RowCurvature,
    bias_step,
    inflated_influence,
    inflation_for,
    within_reach,
)
from twophase.models.glm.data import GLMData
from twophase.protocols.estimator import Solution

_RIDGE = 1e-10


class GLMSolution(Solution):
    """``at`` is the objective at its maximum; ``scale`` is the estimated dispersion."""

    model: GLMData

    def __init__(self, model: GLMData, params: Floats, at: QuasiLikelihoodAt) -> None:
        super().__init__(model, params, model.loglike_at(at))
        self.at = at
        self.scale = model.dispersion(at.eta, len(params))

    @cached_property
    def _inverse(self) -> Floats:
        """The inverse information of the standardized coefficients."""
        return self._invert(self.at.expected_information)

    def _invert(self, information: Floats) -> Floats:
        if self.diverging.any():  # or rounding in the flat direction would swamp the finite terms
            information = information + _RIDGE * information.trace() * np.eye(len(information))
        return invert_information(information)

    @cached_property
    def inverse_information(self) -> Floats:
        """The model-based covariance."""
        standardized = self.model.standardized
        change = standardized.to_params
        return change @ self._inverse @ change.T * (self.scale / standardized.dispersion)

    @cached_property
    def _subjects(self) -> Ints | None:
        """Each row's subject; None if the rows are the subjects, in order."""
        sample = self.model.sample
        return None if np.array_equal(sample.subjects, np.arange(sample.count)) else sample.subjects

    def _by_subject(self, x: Floats, emphasis: Floats | float) -> Floats:
        """Sum p-by-n values times the rows' unweighted scores by subject. This overwrites them."""
        model = self.model
        x *= self.at.row_scores * (emphasis / model.standardized.dispersion)
        return x.T if self._subjects is None else model.sample.by_subject(x.T)

    @cached_property
    def _scaled_influence(self) -> Floats:
        """The subjects' influence on the standardized coefficients."""
        return self._by_subject(self._inverse @ self.at.likelihood.x, self.model.emphasis)

    @cached_property
    def influence(self) -> Floats:
        """Unweighted influence values by subject."""
        return (self.model.standardized.to_params @ self._scaled_influence.T).T

    def covariance(self, cov_type: str) -> Floats:
        """Return the covariance of the estimates."""
        if cov_type == "nonrobust":
            return self.inverse_information
        change = self.model.standardized.to_params
        return change @ self.sandwich(self._scaled_influence, cov_type) @ change.T

    def _correction(self) -> Floats:
        model, likelihood, inverse = self.model, self.at.likelihood, self._inverse
        standardized, sample, x = model.standardized, model.sample, likelihood.x
        assert sample.design is not None
        second, third = self.at.curvatures()
        second, third = second / standardized.dispersion, third * likelihood.weights
        step, emphasis = np.zeros(len(x)), np.ones(1)
        if not model.kind.has_scale:
            emphasis = self._bounding_emphasis(second)
            second *= emphasis
            third *= emphasis
            inverse = self._invert(weighted_gram(x, second * likelihood.weights))
            step += inverse @ (x @ (self.at.row_scores * emphasis * likelihood.weights))
        curvature = RowCurvature(x, second, third, self._subjects)
        if model.kind.name == "Binomial":  # its curvature is bounded, so the emphasis is enough
            influence = self._by_subject(inverse @ x, emphasis)
        elif model.clustered:
            scores = self._by_subject(x.copy(), emphasis)
            influence, _ = inflated_influence(scores, inverse, curvature, sample.weights)
        else:
            rows = inverse @ x
            leverage = np.einsum("ij,ij->j", rows, x) * second * model.row_weights
            influence = self._by_subject(rows, emphasis * inflation_for(leverage))
        self._scaled_influence = influence
        step += bias_step(influence, inverse, curvature, sample.design.phase_two_for_bias)
        if not isinstance(model.family.link, links.Power):
            step = within_reach(step, x)
        beta = standardized.from_params @ self.params
        return standardized.to_params @ likelihood.possible_step(beta, step)

    def _bounding_emphasis(self, curvature: Floats) -> Floats:
        """Return 1 / (1 + h / 2), where h is the leverage that a typical weight would add to a row.

        The sample has the cases whose covariates are extreme, and seldom the non-cases to set
        against them. A factor that ignores the outcome leaves the score's mean at zero.
        """
        weights = self.model.row_weights
        added = max(weights @ weights / weights.sum() - 1, 0.0)
        return 1 / (
            1 + added / 2 * curvature * quadratic_forms(self.at.likelihood.x, self._inverse)
        )
