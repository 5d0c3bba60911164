"""The likelihood as a function of the coefficients, with its score and information."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from twophase._numerics.arrays import Floats, Ints
from twophase._numerics.marginalized.intercepts import Predictors
from twophase._numerics.marginalized.series import Contributions, Series, response_patterns
from twophase._numerics.quadrature import Quadrature

MAX_SIGMA = 30.0
_MIN_LOG_SIGMA = -300.0
_DIFFERENCE_STEP = 2e-6
# NumPy copies broadcast rows into any buffer that holds several, which doubles their cost.
# Leaving errstate restores the size.
_BUFFER_SIZE = 256


@dataclass(frozen=True)
class Regressors:
    """The three design matrices, whose r rows are sorted by subject and then by time.

    eta = mean @ beta + offset, gamma = transition @ its coefficients, and log sigma = latent @
    its coefficients. A part that the model lacks has no columns. ``visits`` counts each
    subject's rows.
    """

    mean: Floats
    transition: Floats
    latent: Floats
    offset: Floats
    visits: Ints

    @property
    def matrices(self) -> tuple[Floats, Floats, Floats]:
        """The matrices in the order of their coefficients."""
        return self.mean, self.transition, self.latent

    @cached_property
    def parts(self) -> tuple[slice, slice, slice]:
        """Where each matrix's coefficients lie among the parameters."""
        first, second, third = np.cumsum([matrix.shape[1] for matrix in self.matrices]).tolist()
        return slice(0, first), slice(first, second), slice(second, third)

    @cached_property
    def _distinct_latent(self) -> Floats:
        return self.latent[:1] if (self.latent == self.latent[:1]).all() else self.latent

    def series(self) -> Series:
        """Lay the visits out for evaluation."""
        return Series(self.visits, latent=self.latent.shape[1] > 0)

    def predictors(self, params: Floats) -> Predictors:
        """Return eta, gamma and sigma; sigma stops rising at ``MAX_SIGMA``."""
        beta, transition, latent = (params[part] for part in self.parts)
        gamma = self.transition @ transition if transition.size else None
        sigma = None
        if latent.size:
            log_sigma = np.clip(self._distinct_latent @ latent, _MIN_LOG_SIGMA, np.log(MAX_SIGMA))
            sigma = np.exp(log_sigma)
        return Predictors(self.mean @ beta + self.offset, gamma, sigma)


@dataclass(frozen=True)
class Evaluation:
    """The weighted log-likelihood at ``params``, and what it was summed from.

    ``derivatives`` (3-by-r) are unweighted, in each row's eta, gamma and log sigma.
    ``quadrature`` is frozen at the grid that was used.
    """

    params: Floats
    quadrature: Quadrature
    predictors: Predictors
    contributions: Contributions
    derivatives: Floats
    value: float
    score: Floats


class Likelihood:
    """The sum over subjects of weight times log P(responses | sampled).

    ``weights`` has one value a subject. ``sampling`` (n-by-3) holds each subject's chance of
    selection had it responded at no, some and all visits; None leaves the correction out.
    """

    def __init__(
        self,
        response: Floats,
        regressors: Regressors,
        weights: Floats | None = None,
        sampling: Floats | None = None,
    ) -> None:
        self.response = response
        self.regressors = regressors
        self.weights = np.ones(len(regressors.visits)) if weights is None else weights
        self.sampling = sampling
        self.row_weights = np.repeat(self.weights, regressors.visits)
        self.selection = np.ones(len(regressors.visits))
        if sampling is not None:
            events = np.add.reduceat(response, np.cumsum(regressors.visits) - regressors.visits)
            pattern = response_patterns(events, regressors.visits)
            self.selection = sampling[np.arange(len(pattern)), pattern]

    @cached_property
    def series(self) -> Series:
        """The layout of the visits, which remembers the last Deltas."""
        return self.regressors.series()

    def subject_loglikes(self, terms: Contributions) -> Floats:
        """Return each subject's unweighted log P(responses | sampled)."""
        return np.asarray(terms.loglike + np.log(self.selection) - terms.log_ascertainment)

    def evaluate(self, params: Floats, quadrature: Quadrature) -> Evaluation:
        """Return the value and the score."""
        return self._evaluate(params, self.regressors.predictors(params), quadrature)

    def _evaluate(self, params: Floats, at: Predictors, quadrature: Quadrature) -> Evaluation:
        if at.sigma is not None and quadrature.sigma is None:
            quadrature = Quadrature(quadrature.level, sigma=float(at.sigma.max()))
        with np.errstate(all="ignore"):  # far nodes overflow and underflow, to no effect
            np.setbufsize(_BUFFER_SIZE)
            terms = self.series.contributions(self.response, at, quadrature, self.sampling)
        derivatives = terms.derivatives.copy()
        if at.sigma is not None:
            derivatives[2] *= at.sigma
            # At the limit only the way back down counts as a slope.
            capped = at.sigma > MAX_SIGMA * (1 - 1e-12)
            if capped.any() and self.row_weights @ (derivatives[2] * capped) > 0:
                derivatives[2] *= ~capped
        weighted = derivatives * self.row_weights
        score = np.concatenate(
            [row @ matrix for row, matrix in zip(weighted, self.regressors.matrices, strict=True)]
        )
        value = float(self.weights @ self.subject_loglikes(terms))
        return Evaluation(params, quadrature, at, terms, derivatives, value, score)

    def subject_scores(self, derivatives: Floats) -> Floats:
        """Turn derivatives by row (3-by-r) into each subject's unweighted score (n-by-p)."""
        return np.concatenate(
            [
                np.add.reduceat(matrix.T * row, self.series.starts, axis=1)
                for row, matrix in zip(derivatives, self.regressors.matrices, strict=True)
            ]
        ).T

    def score_products(self, point: Evaluation) -> Floats:
        """Return the weighted sum of the scores' outer products, which estimates information."""
        scores = self.subject_scores(point.derivatives)
        return np.asarray((scores.T * self.weights) @ scores)

    def information(self, point: Evaluation) -> Floats:
        """Return minus the Hessian, by differencing the score on the grid that gave ``point``.

        Columns should have about unit spread. Where series are shorter than beta, moving every
        subject's j-th eta at once gives all of beta's rows in fewer evaluations.
        """
        at, quadrature = point.predictors, point.quadrature
        regressors, size = self.regressors, len(point.params)
        beta = regressors.parts[0]
        hessian = np.zeros((size, size))
        by_visit = regressors.visits.max() < beta.stop
        for visit in range(regressors.visits.max() if by_visit else 0):
            seen = np.flatnonzero(regressors.visits > visit)
            rows = self.series.starts[seen] + visit
            eta = at.eta.copy()
            eta[rows] += _DIFFERENCE_STEP
            moved = self._evaluate(point.params, Predictors(eta, at.gamma, at.sigma), quadrature)
            change = self.subject_scores(moved.derivatives - point.derivatives)[seen]
            hessian[beta] += (regressors.mean[rows].T * self.weights[seen]) @ change
        for index in range(beta.stop if by_visit else 0, size):
            params = point.params.copy()
            params[index] += _DIFFERENCE_STEP
            hessian[index] = self.evaluate(params, quadrature).score - point.score
        return np.asarray((hessian + hessian.T) / (-2 * _DIFFERENCE_STEP))
