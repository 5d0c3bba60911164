"""Each subject's log-likelihood and its derivatives in the predictors, and simulated responses."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
from scipy.special import expit

from twophase._numerics.arrays import Bools, Floats, Ints
from twophase._numerics.marginalized.intercepts import Intercepts, Predictors, Recursion
from twophase._numerics.quadrature import Quadrature

_BLOCK_SUBJECTS = 1000
_BLOCK_ROWS = 16_384
_SINGLE_NODE_FACTOR = 16
_RESCALE_EVERY = 8
# A chance of exp(-300) is nothing, and the odds at the outermost node still fit in a float.
_MAX_ETA = 300.0


def response_patterns(events: Floats, visits: Ints) -> Ints:
    """Return 0, 1 and 2 for subjects who responded at no, some and all of their visits."""
    return np.asarray((events > 0).astype(np.intp) + (events == visits))


@dataclass(frozen=True)
class Contributions:
    """What each of n subjects, with r rows in all, adds to the likelihood.

    ``loglike`` (n) is log P(responses), and ``log_ascertainment`` (n) is log P(sampled), or zero
    without sampling probabilities. ``derivatives`` (3-by-r) are those of their difference in each
    row's eta, gamma and sigma.
    """

    loglike: Floats
    log_ascertainment: Floats
    derivatives: Floats


@dataclass
class _Block:
    """Subjects with similar numbers of visits; ``rows`` (J-by-m) repeats a short series' last."""

    subjects: slice
    rows: Ints
    present: Bools
    nearby: Intercepts | None = None

    def gather(self, at: Predictors) -> Predictors:
        sigma = at.sigma
        if sigma is not None:
            sigma = sigma.reshape(1, 1) if sigma.size == 1 else sigma[self.rows]
            if (sigma == sigma[0]).all():
                sigma = sigma[:1]
        gamma = None if at.gamma is None else at.gamma[self.rows]
        return Predictors(np.clip(at.eta[self.rows], -_MAX_ETA, _MAX_ETA), gamma, sigma)


class Series:
    """The layout of n subjects' visits, whose rows are sorted by subject and then by time.

    Predictors have one value a row; a sigma that is the same for all may be a single value.
    Each call starts its search for Delta from the previous call's solution.
    """

    def __init__(self, visits: Ints, *, latent: bool) -> None:
        self.visits = visits
        self.starts = np.cumsum(visits) - visits
        self._order = np.argsort(-visits, kind="stable")
        self._blocks = list(self._cut(1 if latent else _SINGLE_NODE_FACTOR))

    def _cut(self, enlargement: int) -> Iterator[_Block]:
        """Make blocks that fit in the processor's cache and hold little padding."""
        lengths = self.visits[self._order]
        negated = -lengths
        first = 0
        while first < len(lengths):
            longest = int(lengths[first])
            similar = int(np.searchsorted(negated, -(longest // 2), side="left")) - first
            if len(lengths) - first - similar < _BLOCK_SUBJECTS // 8 and longest <= 32:
                similar = len(lengths) - first
            room = enlargement * max(1, min(_BLOCK_SUBJECTS, _BLOCK_ROWS // longest))
            pieces = -(-similar // room)
            subjects = slice(first, first + -(-similar // pieces))
            position = np.arange(longest)[:, None]
            last = lengths[subjects] - 1
            rows = self.starts[self._order[subjects]] + np.minimum(position, last)
            yield _Block(subjects, rows, position <= last)
            first = subjects.stop

    def _solve(self, at: Predictors, quadrature: Quadrature) -> Iterator[tuple[_Block, Recursion]]:
        sigma = 0.0 if at.sigma is None else float(at.sigma.max())
        for block in self._blocks:
            grid = quadrature.grid(sigma, len(block.rows))
            recursion = Recursion(block.gather(at), grid, block.nearby)
            block.nearby = recursion.intercepts
            yield block, recursion

    def intercepts(self, at: Predictors, quadrature: Quadrature) -> Floats:
        """Return each row's Delta."""
        delta = np.empty(len(at.eta))
        for block, recursion in self._solve(at, quadrature):
            delta[block.rows[block.present]] = recursion.intercepts.delta[block.present]
        return delta

    def contributions(
        self, response: Floats, at: Predictors, quadrature: Quadrature, sampling: Floats | None
    ) -> Contributions:
        """Evaluate the likelihood of 0/1 responses.

        ``sampling`` (n-by-3) holds each subject's chance of selection had it responded at no,
        some and all visits.
        """
        loglike, log_ascertainment = np.zeros((2, len(self.visits)))
        derivatives = np.empty((3, len(response) + 1))
        for block, recursion in self._solve(at, quadrature):
            subjects = self._order[block.subjects]
            loglike[subjects], direct = _path(recursion, response[block.rows], block.present)
            if sampling is not None:
                chance, slope = _ascertainment(recursion, sampling[subjects], block.present)
                log_ascertainment[subjects] = np.log(chance)
                direct -= slope / chance
            # Padding is written to a spare last column.
            derivatives[:, np.where(block.present, block.rows, -1)] = recursion.pull_back(direct)
        return Contributions(loglike, log_ascertainment, derivatives[:, :-1])

    def simulate(self, at: Predictors, rng: np.random.Generator) -> Floats:
        """Draw a 0/1 response for each row."""
        logit = self.intercepts(at, Quadrature())
        if at.sigma is not None:
            logit += at.sigma * np.repeat(rng.standard_normal(len(self.visits)), self.visits)
        uniform = rng.random(len(logit))
        response = uniform < expit(logit)
        if at.gamma is not None:
            after_response = uniform < expit(logit + at.gamma)
            rows, remaining = self.starts, self.visits
            while (going_on := remaining > 1).any():
                rows, remaining = rows[going_on] + 1, remaining[going_on] - 1
                response[rows] = np.where(response[rows - 1], after_response[rows], response[rows])
        return response.astype(np.float64)


def _path(recursion: Recursion, response: Floats, present: Bools) -> tuple[Floats, Floats]:
    """Return log P(responses), and its derivatives in Delta, gamma and sigma at fixed Deltas."""
    solved, moments = recursion.intercepts, recursion.grid.moments
    response = response * present
    logit = solved.delta.copy()
    if solved.at.gamma is not None:
        logit[1:] += solved.at.gamma[1:] * response[:-1]
    # Padding has no response and zero odds of one, so that it multiplies the likelihood by one.
    base_odds = np.exp(logit) * present
    no_response = 1 - response
    chances = []
    likelihood = np.ones((moments.shape[1], logit.shape[1]))
    log_scale = np.zeros(logit.shape[1])
    for visit, latent_odds in enumerate(recursion.latent_odds):
        odds = base_odds[visit] * latent_odds
        chance = odds * response[visit]
        chance += no_response[visit]
        odds += 1.0
        chance /= odds
        likelihood *= chance
        chances.append(chance)
        if visit % _RESCALE_EVERY == _RESCALE_EVERY - 1 or visit == len(logit) - 1:
            scale = np.maximum(moments[0] @ likelihood, np.finfo(np.float64).tiny)
            likelihood /= scale
            log_scale += np.log(scale)

    # The residual y - h is plus or minus (1 - chance); average it, and z times it, given the data.
    direct = np.zeros((3, *logit.shape))
    posterior_moments = moments @ likelihood
    for visit, chance in enumerate(chances):
        chance *= likelihood
        direct[::2, visit] = posterior_moments - moments @ chance
    direct *= response - no_response * present
    direct[1, 1:] = direct[0, 1:] * response[:-1]
    return log_scale, direct


def _ascertainment(recursion: Recursion, sampling: Floats, present: Bools) -> tuple[Floats, Floats]:
    """Return P(sampled), and its derivatives at fixed Deltas."""
    none, some, every = sampling.T
    chance, slope = some.copy(), np.zeros((3, *present.shape))
    for response, excess in ((0.0, none - some), (1.0, every - some)):
        log_path, direct = _path(recursion, np.full(present.shape, response), present)
        share = excess * np.exp(log_path)
        chance += share
        slope += share * direct
    return chance, slope
