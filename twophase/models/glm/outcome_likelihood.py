"""A generalized linear model's likelihood at candidate covariates, for imputation."""

from __future__ import annotations

from collections.abc import Iterable

import numpy as np
from scipy.special import digamma, gammaln, polygamma

from twophase._numerics.arrays import Floats, Ints
from twophase._numerics.candidate_scores import Derivatives, Linear, ScorePart
from twophase._numerics.glm import is_linear, is_logistic, row_terms
from twophase._numerics.spread import relative_precision
from twophase.models.glm.data import GLMData
from twophase.models.outcome_likelihood import LinearOutcomeLikelihood
from twophase.protocols.outcome_likelihood import Decoders

_LARGEST_ETA = 700.0


class GLMOutcomeLikelihood(LinearOutcomeLikelihood[GLMData]):
    """The log density of each outcome. A dispersion adds a last parameter, minus its log."""

    def __init__(self, model: GLMData, decoders: Decoders) -> None:
        if model.clustered:
            raise ValueError(
                "The data has several rows for a subject, and a GLM gives no likelihood for them "
                "together. If id= is a family or other group, give each subject's own id; of rows "
                "that are copies, keep one. For repeated binary responses use "
                "model=MarginalizedTransition, and otherwise weighting."
            )
        if model.kind.name == "Tweedie":
            raise ValueError("Imputation needs a likelihood, which the Tweedie family lacks here.")
        super().__init__(model, decoders)
        standardized = model.standardized
        basis, constant = standardized.to_params, standardized.intercept
        shift = np.zeros(len(basis))
        if constant is not None:
            shift = basis[constant] * model.exog[0, constant]
            shift[constant] = 0.0
        self._has_scale = model.kind.has_scale
        self._standardize(basis, basis.diagonal(), shift, int(self._has_scale))
        self.response, self.degrees = model.endog, len(model.endog)
        self._dispersion = 1.0
        self._relative: Floats | None = None  # each subject's precision, where they differ
        self._signs = 1 - 2 * model.endog if is_logistic(model.family) else None

    def start(self, params: Floats) -> Floats:
        """Return the standardized coefficients; the dispersion is relative to theirs."""
        model = self.model
        self._dispersion = model.dispersion(model.predict(params, which="linear"))
        start = model.standardized.from_params @ params
        return np.append(start, [0.0] * self._has_scale)

    def refresh(
        self, weighted: Iterable[tuple[Linear, Floats]], params: Floats, measured: Ints
    ) -> Floats:
        """Let a linear model's variance follow the covariates, since a noisy outcome tells less."""
        if not (is_linear(self.model.family) and self.covariates):
            return params
        squares = np.empty(len(self.response))
        for own, weights in weighted:
            errors = self.response[own.rows] - own.predictor(params, self.model.offset)
            squares[own.rows] = (weights * errors**2).sum(axis=0)
        self._relative = relative_precision(
            squares, np.array([*self.covariates.values()]), measured
        )
        return params

    def _terms(self, candidates: Linear, params: Floats) -> tuple[Floats, ...]:
        eta = candidates.predictor(params, self.model.offset)
        outcomes = np.tile(self.response[candidates.rows], len(eta))
        with np.errstate(all="ignore"):
            terms = row_terms(self.model.family, outcomes, eta.ravel())
        loss, scores, curvature = (own.reshape(eta.shape) for own in terms[:3])
        if self._relative is not None:
            own = self._relative[candidates.rows]
            loss, scores, curvature = loss * own, scores * own, curvature * own
        if not np.isfinite(loss.sum()):  # a link that leaves the mean's range at some candidates
            possible = np.isfinite(loss)
            loss = np.where(possible, loss, np.inf)
            scores, curvature = np.where(possible, scores, 0), np.where(possible, curvature, 0)
        return loss, scores, curvature

    def _precision(self, params: Floats) -> float:
        return float(np.exp(params[-1]) / self._dispersion) if self._has_scale else 1.0

    def loglike(self, candidates: Linear, params: Floats) -> Floats:
        """Return minus half of each candidate's scaled deviance."""
        if self._signs is not None:  # every draw needs this, and none of the derivatives
            against = candidates.predictor(params, self.model.offset)
            against *= self._signs[candidates.rows]
            return np.asarray(-np.log1p(np.exp(np.minimum(against, _LARGEST_ETA, out=against))))
        return self._terms(candidates, params)[0] * -self._precision(params)

    def _normalizer(self, precision: float) -> tuple[float, float, float]:
        """Return the density's term in the precision alone, and two derivatives in its log."""
        if self.model.kind.name != "Gamma":
            return np.log(precision) / 2, 0.5, 0.0
        slope = precision * (np.log(precision) - digamma(precision))
        bend = slope + precision - precision**2 * polygamma(1, precision)
        return precision * (np.log(precision) - 1) - gammaln(precision), slope, bend

    def derivatives(self, candidates: Linear, params: Floats) -> Derivatives:
        """Return each candidate's log-likelihood with its derivatives."""
        loss, scores, curvature = self._terms(candidates, params)
        if not self._has_scale:
            return Derivatives(
                -loss, candidates.parts(scores), lambda w: candidates.gram(w * curvature)
            )
        precision, size = self._precision(params), len(candidates)
        value, slope, bend = self._normalizer(precision)
        loss, scores = loss * precision, scores * precision
        finite = np.where(np.isinf(loss), 0.0, loss)

        def information(weights: Floats) -> Floats:
            gram = candidates.gram(weights * curvature) * precision
            cross = candidates.sums(weights * scores).sum(axis=1)
            own = np.vdot(weights, finite) - bend * weights.sum()
            return np.block([[gram, -cross[:, None]], [-cross, own]])

        of_scale = ScorePart(size, slope - finite, np.ones((1, len(candidates.rows))))
        return Derivatives(value - loss, [*candidates.parts(scores), of_scale], information)
