"""Maximum likelihood for the marginalized model, with the quadrature chosen and checked."""

from __future__ import annotations

from dataclasses import dataclass, replace

import numpy as np
from scipy.linalg import block_diag
from scipy.special import expit

from twophase._numerics.arrays import Bools, Floats
from twophase._numerics.marginalized.likelihood import MAX_SIGMA, Evaluation, Likelihood, Regressors
from twophase._numerics.newton import Quadratic, maximize, solve_information
from twophase._numerics.quadrature import Quadrature

_START_GAMMA = 1.0
_START_SIGMA = 1.5
_VANISHING_SIGMA = 0.1
_LOG_OF_ZERO = -20.0
_MAX_STEP = 1.0
_SAME_GRID = 0.02
_FAR_DECREMENT = 20.0
_SEARCH_DECREMENT = 1e-5
_FINAL_DECREMENT = 1e-9
_ROUNDS = 8
_EXTRA_LEVELS = 4
# Information per subject, with orthonormal columns, below which a direction counts as flat.
_FLAT = 1e-6
_SINGULAR = 1e-11
_INVOLVED = 1e-3
# The information is kept if the estimate then moves less than this, with orthonormal columns.
_NEAR = 1e-4
# A grid passes if the next moves the estimate by less than this many standard errors.
QUADRATURE_TOLERANCE = 2e-3


@dataclass(frozen=True)
class Estimate:
    """A fit to n subjects with p parameters.

    Attributes
    ----------
    covariance
        The inverse information (p-by-p), leaving out the directions in which it is flat.
    influence
        Each subject's unweighted score times ``covariance`` (n-by-p).
    unidentified, diverging
        The parameters that no data of this layout could determine, and those whose likelihood
        flattens as they run to plus or minus infinity.
    quadrature_error
        How far the last refinement of the grid moved the estimate, in standard errors. The
        estimate is the finer grid's, so its own error is far smaller.
    on_boundary
        Whether sigma is zero. The rest is then the fit with no random intercept, and log sigma is
        -20: finite, so that contrasts of the other parameters can be formed.
    """

    params: Floats
    loglike: float
    covariance: Floats
    influence: Floats
    converged: bool
    iterations: int
    unidentified: Bools
    diverging: Bools
    quadrature: Quadrature
    quadrature_error: float
    on_boundary: bool = False


def estimate(
    likelihood: Likelihood, start: Floats | None = None, *, maxiter: int = 200, level: int = 1
) -> Estimate:
    """Maximise a likelihood whose matrices have full rank, on a grid of at least ``level``.

    A quasi-Newton search on a rough grid is finished by Newton's method on a finer one. The size
    of that last step checks the rough grid, and the grids are refined until it is negligible.
    """
    found = _estimate(likelihood, start, maxiter, level)
    regressors = likelihood.regressors
    latent = regressors.parts[2]
    sigma = regressors.predictors(found.params).sigma
    if sigma is None or not found.diverging[latent].any():
        return found
    if sigma.max() > _VANISHING_SIGMA:
        diverging = found.diverging.copy()
        if sigma.max() > 0.99 * MAX_SIGMA:  # gamma is on the scale of a sigma that has no limit
            diverging[regressors.parts[1]] = True
        return replace(found, diverging=diverging & ~found.unidentified)
    without_latent = Likelihood(
        likelihood.response,
        replace(regressors, latent=regressors.latent[:, :0]),
        likelihood.weights,
        likelihood.sampling,
    )
    edge = _estimate(without_latent, found.params[: latent.start], maxiter, level)
    added = (0, regressors.latent.shape[1])
    at_zero = np.linalg.lstsq(regressors.latent, np.full(len(regressors.latent), _LOG_OF_ZERO))[0]
    return replace(
        edge,
        params=np.concatenate([edge.params, at_zero]),
        covariance=np.pad(edge.covariance, added),
        influence=np.pad(edge.influence, ((0, 0), added)),
        iterations=found.iterations + edge.iterations,
        unidentified=np.pad(edge.unidentified, added),
        diverging=np.pad(edge.diverging, added, constant_values=True),
        on_boundary=True,
    )


def _estimate(likelihood: Likelihood, start: Floats | None, maxiter: int, level: int) -> Estimate:
    regressors, basis = orthonormalize(likelihood.regressors)
    mean_weight = float(likelihood.weights.mean())
    scaled = Likelihood(
        likelihood.response, regressors, likelihood.weights / mean_weight, likelihood.sampling
    )
    search = _Search(scaled, maxiter)
    params = (
        _starting_values(scaled) if start is None else np.asarray(np.linalg.solve(basis, start))
    )
    sigma = regressors.predictors(params).sigma
    if sigma is not None and sigma.min() < _VANISHING_SIGMA:  # too flat a place to start from
        params[regressors.parts[2]] = regressors.latent.mean(axis=0) * np.log(_START_SIGMA)
    for rough in range(level - 1, level + _EXTRA_LEVELS):
        params, curvature, converged = search.converge(params, Quadrature(rough))
        point = scaled.evaluate(params, Quadrature(rough + 1))
        step = curvature.inverse @ point.score if converged else np.zeros_like(params)
        decrement = float(point.score @ step)
        params = params + step
        if decrement < QUADRATURE_TOLERANCE**2:
            break

    covariance = curvature.inverse / mean_weight
    flat = unidentified = _involved(curvature.flat, basis)
    if flat.any():
        unidentified = flat & _involved(_singular_directions(scaled), basis)
    return Estimate(
        params=basis @ params,
        loglike=(point.value + decrement / 2) * mean_weight,
        covariance=basis @ covariance @ basis.T,
        influence=scaled.subject_scores(point.derivatives) @ (covariance @ basis.T),
        converged=converged,
        iterations=search.iterations,
        unidentified=unidentified,
        diverging=flat & ~unidentified,
        quadrature=Quadrature(rough + 1),
        quadrature_error=float(np.sqrt(abs(decrement))),
    )


def information_at(likelihood: Likelihood, params: Floats, level: int) -> Floats:
    """Return minus the Hessian, whatever the scale of the columns."""
    regressors, basis = orthonormalize(likelihood.regressors)
    scaled = Likelihood(likelihood.response, regressors, likelihood.weights, likelihood.sampling)
    inverse = np.linalg.inv(basis)
    point = scaled.evaluate(inverse @ params, Quadrature(level))
    return np.asarray(inverse.T @ scaled.information(point) @ inverse)


class _Curvature:
    """An information matrix, split into the directions in which it is flat and the others."""

    def __init__(self, information: Floats, threshold: float) -> None:
        values, vectors = np.linalg.eigh(information)
        curved = np.abs(values) > threshold
        self.flat = vectors[:, ~curved]
        self.inverse = (vectors[:, curved] / np.abs(values[curved])) @ vectors[:, curved].T
        self.positive = (vectors * np.abs(values)) @ vectors.T
        self._concave = bool(values[0] >= -threshold)
        self._threshold = threshold

    def is_maximum(self, score: Floats) -> bool:
        return self._concave and bool(np.linalg.norm(score @ self.flat) < self._threshold)


class _Search:
    """Quasi-Newton ascent: outer products of the scores while far away, and then BFGS updates."""

    def __init__(self, likelihood: Likelihood, maxiter: int) -> None:
        self.likelihood = likelihood
        self.maxiter = maxiter
        self.iterations = 0
        self._information: Floats | None = None
        self._previous: Evaluation | None = None

    def converge(self, start: Floats, quadrature: Quadrature) -> tuple[Floats, _Curvature, bool]:
        """Climb until the true information confirms a maximum; return it and whether it did."""
        costly = self.likelihood.regressors.latent.size  # with one node, further steps are cheap
        tol = _SEARCH_DECREMENT if costly else _FINAL_DECREMENT
        point = self._climb(start, quadrature, tol, None)
        rounds = 0
        while True:
            information = self.likelihood.information(point)
            curvature = _Curvature(information, _FLAT * len(self.likelihood.weights))
            step = curvature.inverse @ point.score
            if np.abs(step).max() < _NEAR and curvature.is_maximum(point.score):
                return point.params + step, curvature, True
            rounds += 1
            if rounds == _ROUNDS or self.iterations >= self.maxiter:
                return point.params, curvature, False
            point = self._climb(point.params, quadrature, _FINAL_DECREMENT, curvature.positive)

    def _climb(
        self, start: Floats, quadrature: Quadrature, tol: float, information: Floats | None
    ) -> Evaluation:
        self._information, self._previous = information, None
        latent = self.likelihood.regressors.parts[2]

        def objective(params: Floats) -> _Trial:
            # The value jumps where the grid changes, and a jump can be more than a short step gains.
            last, grid = self._previous, quadrature
            if last is not None and np.abs(params - last.params)[latent].sum() < _SAME_GRID:
                grid = last.quadrature
            point = self.likelihood.evaluate(params, grid)
            return _Trial(point.value, point.score, point, self)

        maximum = maximize(
            objective, start, maxiter=self.maxiter - self.iterations, tol=tol, max_step=_MAX_STEP
        )
        self.iterations += maximum.iterations
        return maximum.at.point

    def step_from(self, point: Evaluation) -> Floats:
        """Take an accepted point into the approximate information, and propose the next step."""
        information, previous = self._information, self._previous
        if information is None:
            information = self.likelihood.score_products(point)
        if previous is not None:
            information = _bfgs(
                information, point.params - previous.params, previous.score - point.score
            )
        ridge = _SINGULAR * len(self.likelihood.weights) * np.eye(len(information))
        step = solve_information(information + ridge, point.score)
        self._information = None if point.score @ step > _FAR_DECREMENT else information
        self._previous = point
        return step


@dataclass(frozen=True)
class _Trial:
    value: float
    score: Floats
    point: Evaluation
    search: _Search

    @property
    def information(self) -> Floats:
        """What the step's limit needs of it: that the columns are orthonormal."""
        return np.eye(len(self.score))

    def step(self) -> Floats:
        return self.search.step_from(self.point)


def _bfgs(information: Floats, move: Floats, score_drop: Floats) -> Floats:
    """Update an information matrix, with Powell's damping to keep it positive definite."""
    expected_drop = information @ move
    expected, observed = move @ expected_drop, move @ score_drop
    if not expected > 0:
        return information
    if observed < 0.2 * expected:
        blend = 0.8 * expected / (expected - observed)
        score_drop = blend * score_drop + (1 - blend) * expected_drop
    gained = np.outer(score_drop, score_drop) / (move @ score_drop)
    return np.asarray(information + gained - np.outer(expected_drop, expected_drop) / expected)


def orthonormalize(regressors: Regressors) -> tuple[Regressors, Floats]:
    """Give each matrix orthogonal columns of mean square one; params = basis @ new params."""
    bases, matrices = [], []
    for matrix in regressors.matrices:
        basis = np.zeros((0, 0))
        if matrix.shape[1]:
            basis = np.linalg.inv(np.linalg.qr(matrix, mode="r")) * np.sqrt(len(matrix))
        bases.append(basis)
        matrices.append((basis.T @ matrix.T).T)
    mean, transition, latent = matrices
    return replace(regressors, mean=mean, transition=transition, latent=latent), block_diag(*bases)


def _starting_values(likelihood: Likelihood) -> Floats:
    """Take a few steps of a logistic fit weighted for the sampling, with moderate dependence."""
    regressors, response = likelihood.regressors, likelihood.response
    weights = likelihood.row_weights
    if likelihood.sampling is not None and (likelihood.sampling > 0).all():
        weights = weights / np.repeat(likelihood.selection, regressors.visits)
    columns = regressors.mean.T

    def logistic(beta: Floats) -> Quadratic:
        eta = beta @ columns + regressors.offset
        mean = expit(eta)
        value = weights @ (response * eta - np.maximum(eta, 0) + np.log(np.maximum(mean, 1 - mean)))
        information = (columns * (weights * mean * (1 - mean))) @ columns.T
        return Quadratic(float(value), columns @ (weights * (response - mean)), information)

    cancels_offset = -(columns @ regressors.offset) / len(response)
    return np.concatenate(
        [
            maximize(logistic, cancels_offset, maxiter=4, tol=0.1).params,
            regressors.transition.mean(axis=0) * _START_GAMMA,
            regressors.latent.mean(axis=0) * np.log(_START_SIGMA),
        ]
    )


def _singular_directions(likelihood: Likelihood) -> Floats:
    """Return the directions in which no subject's likelihood changes, at an ordinary point."""
    point = likelihood.evaluate(_starting_values(likelihood), Quadrature())
    return _Curvature(likelihood.score_products(point), _SINGULAR * len(likelihood.weights)).flat


def _involved(directions: Floats, basis: Floats) -> Bools:
    """Flag the original parameters that move along any of the orthonormal ``directions``."""
    cosines = np.linalg.norm(basis @ directions, axis=1) / np.linalg.norm(basis, axis=1)
    return np.asarray(cosines > _INVOLVED)
