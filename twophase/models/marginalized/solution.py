"""The marginalized model at its estimates, and what can be wrong with them."""

from __future__ import annotations

from functools import cached_property

import numpy as np

from twophase._numerics.arrays import Bools, Floats, quadratic_forms
from twophase._numerics.marginalized.estimation import (
    QUADRATURE_TOLERANCE,
    Estimate,
    orthonormalize,
)
from twophase._numerics.marginalized.likelihood import MAX_SIGMA
from twophase._numerics.small_sample import (
    DifferencedCurvature,
    bias_step,
    inflated_influence,
    within_reach,
)
from twophase._support.messages import some
from twophase._support.warnings import (
    BoundaryWarning,
    ConvergenceWarning,
    IdentificationWarning,
    warn,
)
from twophase.models.marginalized.data import MarginalizedData
from twophase.protocols.estimator import Solution


class MarginalizedSolution(Solution):
    """An estimate, with the parameters whose errors are withheld told apart by cause."""

    model: MarginalizedData

    def __init__(self, model: MarginalizedData, found: Estimate) -> None:
        super().__init__(model, found.params, found.loglike)
        self.found = found
        self.converged, self.iterations = found.converged, found.iterations
        _, transition, latent = model.regressors.parts
        self.unidentified = found.unidentified
        self.diverging = found.diverging | self.unidentified
        self.separated = self.diverging & ~self.unidentified
        self._at_limit = np.zeros_like(self.separated)
        self._at_limit[latent] = self.separated[latent]
        sigma = model.regressors.predictors(found.params).sigma
        self._largest_sigma = 0.0 if sigma is None else float(sigma.max())
        if self._at_limit.any() and self._largest_sigma > 0.99 * MAX_SIGMA:
            self._at_limit[transition] = self.separated[transition]
        self.separated &= ~self._at_limit

    @cached_property
    def inverse_information(self) -> Floats:
        """The model-based covariance."""
        return self.found.covariance

    @cached_property
    def influence(self) -> Floats:
        """Influence values whose sum, with the design's weights, is the estimate's error."""
        model = self.model
        return model.for_sample(self.found.influence * model.likelihood.selection[:, None])

    def _correction(self) -> Floats:
        model, found = self.model, self.found
        likelihood, weights = model.likelihood, model.sample.weights
        point = likelihood.evaluate(found.params, found.quadrature)
        # Powers of a year would otherwise pass for a flat direction.
        basis = orthonormalize(model.regressors)[1]
        inverse = np.linalg.solve(basis, np.linalg.solve(basis, found.covariance).T)

        def scores_at(step: Floats) -> Floats:
            moved = likelihood.evaluate(found.params + basis @ step, point.quadrature)
            return model.for_sample(likelihood.subject_scores(moved.derivatives)) @ basis

        scores = model.for_sample(likelihood.subject_scores(point.derivatives)) @ basis
        assert model.design is not None
        phase_two = model.design.phase_two_for_bias
        curvature = DifferencedCurvature(scores_at, scores, weights, inverse, phase_two)
        influence, _ = inflated_influence(scores, inverse, curvature, weights)
        step = basis @ bias_step(influence, inverse, curvature, phase_two)
        self.influence = influence @ basis.T
        # Near sigma = 0 the likelihood is far from quadratic in log sigma, and the step is no guide.
        latent = self.influence[:, model.regressors.parts[2]] * weights[:, None]
        variance = quadratic_forms(model.exog_latent.T, latent.T @ latent).max()
        step /= 1 + (4 * variance) ** 2  # the relative variance of sigma squared
        return np.append(
            within_reach(step[: model.widths[0]], model.exog.T), step[model.widths[0] :]
        )

    def covariance(self, cov_type: str) -> Floats:
        """Return the covariance; a true likelihood's sandwich has no weights in it."""
        if self.model.is_likelihood and cov_type != "nonrobust":
            return self.found.influence.T @ self.found.influence
        return super().covariance(cov_type)

    def report(self) -> None:
        """Warn of everything but separation and non-convergence, and add it to the notes."""
        if self.unidentified.any():
            self.notes.append(warn(IdentificationWarning, self._why_unidentified()))
        if self._at_limit.any():
            self.notes.append(warn(BoundaryWarning, self._where_sigma_is()))
        if self.found.quadrature_error > QUADRATURE_TOLERANCE:
            message = (
                "The integral over the random intercept did not settle: the last refinement moved "
                f"the estimates by {self.found.quadrature_error:.2g} standard errors. Raise "
                "grid_level."
            )
            self.notes.append(warn(ConvergenceWarning, message))
        sampling = self.model.likelihood.sampling
        if sampling is not None and (sampling == 0).any():
            self.notes.append(
                "A response pattern had no chance of selection, so the intercept, sigma and the "
                "effects of covariates that are constant in time rest on the form of the model."
            )
        if sampling is not None and (sampling != sampling[0]).any():
            self.notes.append(
                "The sampling probabilities vary by subject. Whatever they depend on is assumed to "
                "be in the model, or independent of the responses given its covariates."
            )

    def _names(self, chosen: Bools) -> str:
        return some([self.model.param_names[place] for place in np.flatnonzero(chosen)])

    def _why_unidentified(self) -> str:
        sampling = self.model.likelihood.sampling
        cause = "too few subjects have the visits that it needs"
        if sampling is not None and (sampling == 0).any():
            cause = "a response pattern had no chance of selection"
        return (
            f"The data cannot identify {self._names(self.unidentified)}: {cause}. Such an estimate "
            "is arbitrary, and its standard error, interval and p-value are withheld."
        )

    def _where_sigma_is(self) -> str:
        withheld = f"The standard errors of {self._names(self._at_limit)} are withheld"
        if self.found.on_boundary:
            return (
                "sigma is 0, on the boundary of its range, so this is the fit with latent=None; "
                f"log_sigma stands for minus infinity. {withheld}."
            )
        if self._largest_sigma > 0.99 * MAX_SIGMA:
            return (
                f"sigma reached its limit of {MAX_SIGMA:g} and was still rising: responses hardly "
                f"vary within subjects. {withheld}."
            )
        return f"sigma is 0 for some subjects, on the boundary of its range. {withheld}."
