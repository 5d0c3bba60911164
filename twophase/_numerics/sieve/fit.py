"""Maximise the sieve likelihood, on covariates that are centred and scaled."""

from __future__ import annotations

from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from twophase._numerics.arrays import Bools, Floats, Ints
from twophase._numerics.newton import Maximum, maximize
from twophase._numerics.sieve.hazard import HazardEstimate
from twophase._numerics.sieve.likelihood import SieveLikelihood
from twophase._numerics.sieve.outcomes import Linear, ProportionalHazards
from twophase._numerics.sieve.problem import Products, SieveProblem
from twophase._numerics.sieve.step import SievePoint

ROUGH_ACCURACY, _ROUGH_DECREMENT = 1e-4, 20.0
_ACCURACY, _DECREMENT = 1e-7, 1e-6
_PROFILE_STEPS = 200
_DIVERGING_PREDICTOR = 0.01


@dataclass(frozen=True)
class SieveFit:
    """A maximum of the sieve likelihood, on the scale of the problem's columns."""

    params: Floats
    covariance: Floats
    log_likelihood: float
    iterations: int
    converged: bool
    diverging: Bools
    sigma: float  # the residual standard deviation of a linear outcome, and otherwise 1
    centre: Floats  # the columns' values at which the baseline hazard holds
    hazard: HazardEstimate | None
    score: Floats  # of the profile likelihood
    sieve: StandardisedSieve
    maximum: Maximum[SievePoint]


class StandardisedSieve:
    """A problem in the coordinates in which it is maximised."""

    def __init__(self, problem: SieveProblem) -> None:
        columns, outcome = problem.columns, problem.outcome
        measured = np.flatnonzero(problem.point >= 0)
        values = columns.at(measured, problem.point[measured])
        is_cheap = (np.ptp(columns.features, axis=1) == 0)[columns.feature_of]
        cheap = columns.cheap * columns.features[columns.feature_of, :1]
        mean = np.where(is_cheap, cheap.mean(axis=1), values.mean(axis=1))
        sd = np.where(is_cheap, cheap.std(axis=1), values.std(axis=1))
        constant = sd <= 1e-12 * np.abs(mean)
        has_level = isinstance(outcome, ProportionalHazards) or bool(constant.any())
        self.centre = np.where(constant, 0.0, mean) if has_level else np.zeros(len(mean))
        scale = np.hypot(sd, mean - self.centre)
        self._constant = constant

        self._unit = 1.0
        if isinstance(outcome, Linear):
            self._unit = float(np.std(outcome.response - problem.offset))
            outcome = Linear(outcome.response / self._unit)
        offset = problem.offset / self._unit
        self.to_params = np.diag(self._unit / scale)
        self.to_params[constant] -= np.outer(1 / mean[constant], self._unit * self.centre / scale)
        terms, self.to_terms = _centred_terms(columns, self.centre, scale)
        self.problem = replace(problem, outcome=outcome, columns=terms, offset=offset)
        self.likelihood = SieveLikelihood(self.problem, self.to_terms)

    def start(self, params: Floats | None = None) -> Floats:
        """Return starting values: no tilt, and by default no effects."""
        likelihood, problem = self.likelihood, self.problem
        start = np.zeros(likelihood.log_masses.stop)
        start[likelihood.log_masses] = np.log(likelihood.cells.counts)
        response = problem.outcome.response
        if params is not None:
            start[likelihood.coefficients] = np.linalg.solve(self.to_params, params)
        elif likelihood.grid is None and self._constant.any():
            level = response.mean()
            if not likelihood.has_sigma:
                level = np.log(level / (1 - level))
            column = int(self._constant.argmax())
            sign = np.sign(self.to_terms[:, column] @ problem.columns.cheap[:, 0])
            start[column] = sign * (level - problem.offset.mean())
        if likelihood.grid is not None:
            risk = np.exp(likelihood.state(start).slopes[0])
            start[likelihood.hazard] = np.log(
                likelihood.grid.events / likelihood.grid.at_risk(risk)
            )
        return start

    def approach(self, start: Floats, maxiter: int) -> tuple[Floats, int]:
        """Return a point near the maximum, found on few nodes, and the steps that it took."""
        objective = partial(self.likelihood.evaluate, accuracy=ROUGH_ACCURACY)
        near = maximize(objective, start, maxiter=maxiter, tol=_ROUGH_DECREMENT)
        if not near.converged or near.iterations == maxiter:
            return near.params, near.iterations
        return near.params + near.remaining_step, near.iterations + 1

    def finish(
        self, start: Floats, maxiter: int, held: tuple[int, ...] = ()
    ) -> Maximum[SievePoint]:
        """Reach the maximum over everything but the coefficients that are ``held``."""

        def objective(params: Floats) -> SievePoint:
            return replace(self.likelihood.evaluate(params, _ACCURACY), held=held)

        maximum = maximize(objective, start, maxiter=maxiter, tol=_DECREMENT)
        if maximum.converged or maximum.iterations == maxiter:
            return maximum
        # A change of nodes moves the value a little, which can defeat the line search.
        left = maxiter - maximum.iterations
        again = maximize(objective, maximum.params, maxiter=left, tol=_DECREMENT)
        return replace(again, iterations=again.iterations + maximum.iterations)

    def with_tilt(self, tilt: Products, params: Floats) -> Floats:
        """Replace the tilt by one that extends it, and extend the parameters with zeros."""
        place, added = self.likelihood.tilt.stop, len(tilt) - len(self.problem.tilt)
        self.problem = replace(self.problem, tilt=tilt)
        self.likelihood = SieveLikelihood(self.problem, self.to_terms)
        return np.insert(params, place, np.zeros(added))

    def summarise(self, maximum: Maximum[SievePoint]) -> SieveFit:
        """Return the estimates and their covariance on the scale of the original columns."""
        likelihood, point = self.likelihood, maximum.at
        dense, cumulative, _ = point.covariance_root()
        loadings = self.to_params @ dense[likelihood.coefficients]
        log_sigma = maximum.params[likelihood.dense.stop - 1] if likelihood.has_sigma else 0.0
        hazard = None
        if point.hazard is not None and likelihood.grid is not None:
            opens = likelihood.grid.opens_stratum
            hazard = HazardEstimate(point.jumps, opens, point.hazard, cumulative, loadings)
        return SieveFit(
            params=self.to_params @ maximum.params[likelihood.coefficients],
            covariance=loadings @ loadings.T,
            log_likelihood=float(point.value - len(self.problem.point) * np.log(self._unit)),
            iterations=maximum.iterations,
            converged=maximum.converged and bool(point.held or np.isfinite(loadings).all()),
            diverging=self._diverging(maximum),
            sigma=float(self._unit * np.exp(log_sigma)),
            centre=self.centre,
            hazard=hazard,
            score=np.linalg.solve(self.to_params.T, point.score[likelihood.coefficients]),
            sieve=self,
            maximum=maximum,
        )

    def profile(self, near: Floats, params: Floats, held: tuple[int, ...]) -> SieveFit:
        """Maximise again from a fit's parameters, with the coefficients ``held`` at ``params``."""
        start = self.start(params)
        for part in (self.likelihood.tilt, self.likelihood.log_masses):
            start[part] = near[part]
        return self.summarise(self.finish(start, _PROFILE_STEPS, held))

    def _diverging(self, maximum: Maximum[SievePoint]) -> Bools:
        """Flag the infinite coefficients. Centring makes the intercept move with any of them."""
        own = self.likelihood.coefficients
        columns = self.problem.columns
        slopes = columns.slopes(self.to_terms @ maximum.remaining_step[own])
        # Nearly collinear columns also leave long steps, but those cancel in the predictor.
        moves = (np.abs(columns.features).max(axis=1) @ np.abs(slopes)).max() > _DIVERGING_PREDICTOR
        flags = maximum.diverging[own] & moves
        step = self.to_params @ (maximum.remaining_step[own] * flags) / self.to_params.diagonal()
        return flags & replace(maximum, params=maximum.params[own], remaining_step=step).diverging


def fit_sieve(problem: SieveProblem, start: Floats | None = None, maxiter: int = 100) -> SieveFit:
    """Maximise the likelihood of a problem whose sieve is given."""
    sieve = StandardisedSieve(problem)
    return sieve.summarise(sieve.finish(sieve.start(start), maxiter))


def _centred_terms(columns: Products, centre: Floats, scale: Floats) -> tuple[Products, Floats]:
    """Write each standardised column as a sum of terms on standardised features.

    Returns the terms, whose first feature is the constant, and the matrix that gives each term its
    column's coefficient.
    """
    features, feature_of = columns.features, columns.feature_of
    varies = np.ptp(features, axis=1) > 0
    mean = np.where(varies, features.mean(axis=1), features[:, 0])
    sd = features.std(axis=1)
    standardised = (features[varies] - mean[varies, None]) / sd[varies, None]
    on_constant = (columns.cheap * mean[feature_of, None] - centre[:, None]) / scale[:, None]
    on_feature = columns.cheap * (sd[feature_of] / scale)[:, None]
    first: Ints = np.flatnonzero(np.abs(on_constant).max(axis=1) > 0)
    second: Ints = np.flatnonzero(varies[feature_of])
    terms = Products(
        np.vstack([on_constant[first], on_feature[second]]),
        np.vstack([np.ones(features.shape[1]), standardised]),
        np.concatenate([np.zeros_like(first), np.cumsum(varies)[feature_of[second]]]),
    )
    return terms, np.eye(len(columns))[np.concatenate([first, second])]
