"""A generalized linear model at its estimates."""

from __future__ import annotations

from functools import cached_property
from typing import TYPE_CHECKING

import numpy as np

from twophase._numerics.arrays import Floats
from twophase._numerics.glm import QuasiLikelihoodAt
from twophase._numerics.newton import invert_information
from twophase.models.base import Solution

if TYPE_CHECKING:
    from twophase.models.glm.model import GLM

_RIDGE = 1e-10


class GLMSolution(Solution):
    """``at`` is the objective at the estimates; ``scale`` is the estimated dispersion."""

    model: GLM

    def __init__(self, model: GLM, params: Floats, at: QuasiLikelihoodAt) -> None:
        super().__init__(model, params, model.loglike_at(at))
        self.at = at
        self.scale = model.dispersion(at.eta, len(params))

    @cached_property
    def _bread(self) -> Floats:
        """The matrix that turns a score in the standardized coefficients into a step in ``params``."""
        information = self.at.expected_information
        if self.diverging.any():  # or rounding in the flat direction would swamp the finite terms
            information = information + _RIDGE * information.trace() * np.eye(len(information))
        return self.model.standardized.to_params @ invert_information(information)

    @cached_property
    def inverse_information(self) -> Floats:
        """The model-based covariance."""
        standardized = self.model.standardized
        return self._bread @ standardized.to_params.T * (self.scale / standardized.dispersion)

    @cached_property
    def influence(self) -> Floats:
        """Unweighted influence values by subject."""
        model, sample = self.model, self.model.sample
        rows = self._bread @ self.at.likelihood.x
        rows *= self.at.row_scores * (model.emphasis / model.standardized.dispersion)
        if np.array_equal(sample.subjects, np.arange(sample.count)):
            return rows.T
        return sample.by_subject(rows.T)
