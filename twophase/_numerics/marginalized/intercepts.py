"""The conditional intercepts Delta, solved forward in time and differentiated backward.

Arrays cover a block of m subjects with J visits, on Q nodes. The subjects are always the last
axis, and an array that does not vary along an axis may have length one there.
"""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from twophase._numerics.arrays import Floats
from twophase._numerics.quadrature import Grid

_TOLERANCE = 1e-11
_UNGUARDED_STEPS = 3
_MAX_STEPS = 200
_LOGISTIC_TO_NORMAL_VARIANCE = 0.346


@dataclass(frozen=True)
class Predictors:
    """The values of eta, gamma and sigma, or derivatives in them, at each visit.

    ``gamma`` is None without a transition term, and ``sigma`` without a random intercept.
    """

    eta: Floats
    gamma: Floats | None
    sigma: Floats | None


@dataclass(frozen=True)
class Intercepts:
    """Delta (J-by-m) at the predictors ``at``, and its slopes in the same visit's predictors."""

    delta: Floats
    at: Predictors
    slopes: Floats

    def extrapolate(self, target: Predictors) -> Floats:
        """Guess Delta at nearby predictors."""
        delta = self.delta + self.slopes[0] * (target.eta - self.at.eta)
        if target.gamma is not None and self.at.gamma is not None:
            delta += self.slopes[1] * (target.gamma - self.at.gamma)
        if target.sigma is not None and self.at.sigma is not None:
            delta += self.slopes[2] * (target.sigma - self.at.sigma)
        return delta


@dataclass(frozen=True)
class _Visit:
    """One visit's solution. The first axis, of length 1 or 2, is the previous response.

    With h the chance of a response given the previous one and z, ``variance`` is h (1 - h) times
    the chance of that previous response, ``total_variance`` its mean over z summed over the
    first axis, and ``persistence`` is h given a previous 1 less h given a previous 0.
    """

    variance: Floats
    total_variance: Floats
    persistence: Floats | None


class Recursion:
    """Solve for every Delta of a block, keeping what is needed to differentiate through it."""

    def __init__(self, at: Predictors, grid: Grid, nearby: Intercepts | None) -> None:
        self.grid = grid
        visits, subjects = at.eta.shape
        sigma = np.zeros((1, 1)) if at.sigma is None else at.sigma
        gamma = np.zeros((1, 1)) if at.gamma is None else at.gamma
        latent_odds = np.exp(sigma[:, None, :] * grid.nodes[:, None])
        self.latent_odds = np.broadcast_to(latent_odds, (visits, *latent_odds.shape[1:]))

        reach = sigma * grid.nodes[-1]
        self._lower = at.eta - reach - np.maximum(gamma, 0)
        self._upper = at.eta + reach - np.minimum(gamma, 0)
        guess = _first_guess(at, sigma) if nearby is None else nearby.extrapolate(at)
        delta = np.fmin(np.fmax(guess, self._lower), self._upper)
        self.intercepts = Intercepts(delta, at, np.zeros((3, visits, subjects)))

        # One allocation: many smaller ones are handed back to the system and faulted in again.
        planes = np.empty((3 * visits + 8, len(grid.nodes), subjects))
        self._kept, self._scratch = planes[8:].reshape(visits, 3, -1, subjects), planes[:8]
        self._visits: list[_Visit] = []
        previous = None
        for visit in range(visits):
            previous = self._solve(visit, previous)

    def _solve(self, visit: int, previous: Floats | None) -> Floats | None:
        """Find one visit's Delta by Halley's method on the logit of the marginal mean.

        ``previous`` (2-by-Q-by-m) holds the chances that the previous response was 0 and 1, and
        the same is returned for this visit. Neither is found by subtraction from one, which
        would lose the rare outcome.
        """
        at, moments = self.intercepts.at, self.grid.moments
        eta, delta = at.eta[visit], self.intercepts.delta[visit]
        lower, upper = self._lower[visit], self._upper[visit]
        shifts = np.zeros((1 if previous is None else 2, 1, len(eta)))
        if previous is not None and at.gamma is not None:
            shifts[1] = at.gamma[visit]
        states = len(shifts)
        variance, no_response = self._kept[visit, :states], self._scratch[4 : 4 + states]
        joint = self._scratch[: 2 * states].reshape(2, *variance.shape)
        weights = np.concatenate([moments[0]] * states)
        for attempt in range(_MAX_STEPS):
            odds = np.multiply(np.exp(delta + shifts), self.latent_odds[visit], out=joint[1])
            np.divide(1.0, np.add(odds, 1.0, out=no_response), out=no_response)
            np.multiply(no_response, 1.0 if previous is None else previous, out=joint[0])
            odds *= joint[0]
            np.multiply(joint[1], no_response, out=variance)
            complement, mean = weights @ joint.reshape(2, len(weights), -1)
            variances = moments[0] @ variance
            total = variances.sum(axis=0)
            slope = total / (mean * complement)
            miss = np.log(mean / complement) - eta
            if not np.abs(miss).max() > _TOLERANCE:
                break
            variance *= no_response
            skew = weights @ variance.reshape(len(weights), -1)
            bend = skew / total - 0.5 - slope * (0.5 - mean)
            newton = miss / slope
            proposal = delta - newton / np.minimum(np.maximum(1 - newton * bend, 0.5), 2.0)
            if attempt < _UNGUARDED_STEPS:
                np.fmin(np.fmax(proposal, lower), upper, out=delta)
                continue
            # A large gamma puts a plateau in the curve, on which Halley's steps can cycle.
            np.copyto(upper, delta, where=miss > 0)
            np.copyto(lower, delta, where=miss < 0)
            trusted = (proposal > lower) & (proposal < upper) & (attempt % 4 != 2)
            moving = np.abs(miss) > _TOLERANCE / 10
            np.copyto(delta, np.where(trusted, proposal, (lower + upper) / 2), where=moving)
        else:
            delta[:] = np.nan

        slopes = self.intercepts.slopes[:, visit]
        slopes[0] = 1 / slope
        slopes[2] = -(moments[1] @ variance).sum(axis=0) / total
        persistence = None
        if previous is not None:
            slopes[1] = -variances[1] / total
            persistence = np.subtract(no_response[0], no_response[1], out=self._kept[visit, 2])
        self._visits.append(_Visit(variance, total, persistence))
        if at.gamma is None or visit + 1 == len(at.eta):
            return None
        return np.add(joint[:, 0], joint[:, 1] if states == 2 else 0.0, out=self._scratch[6:])

    def pull_back(self, direct: Floats) -> Floats:
        """Turn derivatives that hold every Delta fixed into total derivatives.

        ``direct`` (3-by-J-by-m) is in Delta, gamma and sigma, and the result in eta, gamma and
        sigma. Going backward, ``carried`` is the derivative, through all later Deltas, in the
        chance of a response at this visit given z.
        """
        slopes, moments = self.intercepts.slopes, self.grid.moments
        total = direct.copy()
        carried = None
        for visit in reversed(range(len(self._visits))):
            solved = self._visits[visit]
            if carried is not None:
                through = np.multiply(
                    solved.variance, carried, out=self._scratch[: len(solved.variance)]
                )
                by_previous = moments[0] @ through
                total[0, visit] += by_previous.sum(axis=0)
                total[1, visit] += by_previous[1:].sum(axis=0)
                total[2, visit] += (moments[1] @ through).sum(axis=0)
            if solved.persistence is not None:
                multiplier = total[0, visit] / solved.total_variance
                carried = (-multiplier if carried is None else carried - multiplier) * (
                    solved.persistence
                )
        total[1:] += total[0] * slopes[1:]
        total[0] *= slopes[0]
        return total


def _first_guess(at: Predictors, sigma: Floats) -> Floats:
    """Undo the attenuation that a normal intercept causes, and the transition's mean effect."""
    variance = sigma**2 + np.zeros_like(at.eta)
    shift = np.zeros_like(at.eta)
    if at.gamma is not None:
        previous_mean = 1 / (1 + np.exp(-at.eta[:-1]))
        shift[1:] = at.gamma[1:] * previous_mean
        variance[1:] += at.gamma[1:] * shift[1:] * (1 - previous_mean)
    return np.asarray(at.eta * np.sqrt(1 + _LOGISTIC_TO_NORMAL_VARIANCE * variance) - shift)
