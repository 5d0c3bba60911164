"""A generalized linear model's likelihood at candidate covariates, for imputation."""

from __future__ import annotations

from collections.abc import Iterable

import numpy as np
from scipy.special import digamma, gammaln, polygamma

from twophase._numerics.arrays import Bools, Floats
from twophase._numerics.candidate_scores import Derivatives, Linear, ScorePart, normalize
from twophase._numerics.error_density import ErrorDensity, normality_pvalue, selection_pvalue
from twophase._numerics.glm import is_linear, is_logistic, row_terms
from twophase._numerics.small_sample import TINY
from twophase.designs.chance import BEYOND_CHANCE
from twophase.models.glm.data import GLMData
from twophase.models.outcome_likelihood import LinearOutcomeLikelihood
from twophase.protocols.outcome_likelihood import Decoders, OutcomeLikelihood

_LARGEST_ETA = 700.0
_MOST_ERRORS = 20_000
_REFRESHES = 4
_FEWEST_UNMEASURED = 0.2  # a share of the cohort, under which the errors' shape does little
_MOST_BLUR = 0.2  # past it, effects came out about a tenth too large
_OWN_ERRORS = (
    "The measured were chosen on the outcome, whose errors are not normal. So the imputations use "
    "the errors' own distribution, as the cohort shows it."
)
_TOO_SHARP = (
    "The measured were chosen on the outcome, and its errors are too far from normal for an effect of "
    "this size to be carried to the outcomes that were seldom sampled. Transform the outcome (its "
    "logarithm often serves), choose another family, or use weighting if the design has weights."
)
_NOT_NORMAL = 0.01  # a p-value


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
        self._signs = 1 - 2 * model.endog if is_logistic(model.family) else None

    def start(self, params: Floats) -> Floats:
        """Return the standardized coefficients; the dispersion is relative to theirs."""
        model = self.model
        self._dispersion = model.dispersion(model.predict(params, which="linear"))
        start = model.standardized.from_params @ params
        return np.append(start, [0.0] * self._has_scale)

    def for_measured(self, measured: Bools, params: Floats) -> OutcomeLikelihood[GLMData]:
        """Let a linear model's errors have their own shape, if the measured were chosen on them."""
        model = self.model
        if not is_linear(model.family) or 1 - measured.mean() < _FEWEST_UNMEASURED:
            return self
        errors = model.endog - model.predict(self.basis @ params)
        if selection_pvalue(errors, measured) > BEYOND_CHANCE:
            return self
        free = FreeErrorsLikelihood.__new__(FreeErrorsLikelihood)
        vars(free).update(vars(self), unmeasured=1 - measured.mean())
        return free

    def _terms(self, candidates: Linear, params: Floats) -> tuple[Floats, ...]:
        eta = candidates.predictor(params, self.model.offset)
        outcomes = np.tile(self.response[candidates.rows], len(eta))
        with np.errstate(all="ignore"):
            terms = row_terms(self.model.family, outcomes, eta.ravel())
        loss, scores, curvature = (own.reshape(eta.shape) for own in terms[:3])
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
            return _with_scale(gram, cross, np.vdot(weights, finite) - bend * weights.sum())

        of_scale = ScorePart(size, slope - finite, np.ones((1, len(candidates.rows))))
        return Derivatives(value - loss, [*candidates.parts(scores), of_scale], information)


class FreeErrorsLikelihood(GLMOutcomeLikelihood):
    """A linear model whose errors are normal until the cohort shows them to have another shape."""

    density: ErrorDensity | None = None
    unmeasured: float

    def _errors(self, candidates: Linear, params: Floats) -> Floats:
        errors = self.response[candidates.rows] - candidates.predictor(params, self.model.offset)
        return np.asarray(errors * np.sqrt(self._precision(params)))

    def refresh(self, weighted: Iterable[tuple[Linear, Floats]], params: Floats) -> Floats:
        """Estimate the errors' density again, at these coefficients."""
        step = -(-len(self.response) // _MOST_ERRORS)
        pairs = [
            (self._errors(own, params)[:, ::step], weights[:, ::step]) for own, weights in weighted
        ]
        errors, weights = (np.hstack(own) for own in zip(*pairs, strict=True))
        if self.density is None and normality_pvalue(errors.ravel(), weights.ravel()) > _NOT_NORMAL:
            return params
        before = errors**2 / 2 if self.density is None else self.density.terms(errors)[0]
        log_prior = np.log(np.maximum(weights, TINY)) + before
        self.density = ErrorDensity.fit(errors.ravel(), weights.ravel()).refined(errors, log_prior)
        self.fewest_refreshes, self.notes = _REFRESHES, (_OWN_ERRORS,)
        blur = self.density.blur(errors, weights, normalize(log_prior)[0])
        self.obstacle = _TOO_SHARP if blur * self.unmeasured > _MOST_BLUR else None
        return params

    def loglike(self, candidates: Linear, params: Floats) -> Floats:
        """Return each candidate's log density, less a constant."""
        if self.density is None:
            return super().loglike(candidates, params)
        return -self.density.terms(self._errors(candidates, params))[0]

    def derivatives(self, candidates: Linear, params: Floats) -> Derivatives:
        """Return ``loglike`` with the derivatives of the whole log-likelihood."""
        if self.density is None:
            return super().derivatives(candidates, params)
        errors, root = self._errors(candidates, params), np.sqrt(self._precision(params))
        loss, scores, bends = self.density.terms(errors)
        mixed = (bends * errors + scores) / 2

        def information(weights: Floats) -> Floats:
            gram = candidates.gram(weights * bends) * root**2
            cross = candidates.sums(weights * mixed).sum(axis=1) * root
            return _with_scale(gram, cross, np.vdot(weights, mixed * errors) / 2)

        of_scale = ScorePart(
            len(candidates), (1 - scores * errors) / 2, np.ones((1, len(errors.T)))
        )
        return Derivatives(-loss, [*candidates.parts(scores * root), of_scale], information)


def _with_scale(gram: Floats, cross: Floats, own: float) -> Floats:
    """Add the row and column of the log precision to the coefficients' information."""
    return np.block([[gram, -cross[:, None]], [-cross, own]])
