"""The exact conditional likelihood of matched sets.

With r = exp(eta), a set of N members and d cases contributes the product of its cases' r, over
e_d: the sum of that product over every choice of d members. Covariates are p-by-n, with each set's
rows next to each other.
"""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property

import numpy as np
from scipy.special import expit, log_expit

from twophase._numerics.arrays import Bools, Floats, Ints, weighted_gram
from twophase._numerics.newton import solve_information

_MAX_BISECTIONS = 100
_NEGLIGIBLE_DECAY = 60.0


@dataclass(frozen=True)
class Moments:
    """The distribution of the choice of cases.

    Attributes
    ----------
    log_totals : log e_d of each set.
    means : the expected sum of each set's cases' covariates, p-by-K.
    fitted : each row's probability of being a case.
    information : the covariance of that sum, added over the sets with their weights.
    """

    log_totals: Floats
    means: Floats
    fitted: Floats
    information: Floats


class _Batch:
    """Sets that are computed in the same way."""

    def __init__(self, x: Floats, sizes: Ints, cases: Ints, chosen: Bools) -> None:
        everyone = chosen.all()
        self.sets = slice(None) if everyone else np.flatnonzero(chosen)
        self.rows = slice(None) if everyone else np.flatnonzero(np.repeat(chosen, sizes))
        self.x = np.ascontiguousarray(x[:, self.rows])
        self.sizes, self.cases = sizes[self.sets], cases[self.sets]
        self.starts = np.cumsum(self.sizes) - self.sizes

    def reduce(self, values: np.ndarray, how: np.ufunc = np.add) -> np.ndarray:
        return how.reduceat(values, self.starts, axis=-1)

    def by_member(self, values: np.ndarray) -> np.ndarray:
        return np.repeat(values, self.sizes)

    def moments(self, eta: Floats, weights: Floats) -> Moments:
        raise NotImplementedError


class _NoChoice(_Batch):
    """Sets in which every member is a case, or none is."""

    def moments(self, eta: Floats, weights: Floats) -> Moments:
        fitted, size = self.by_member(1.0 * (self.cases > 0)), len(self.x)
        return Moments(
            self.reduce(eta * fitted), self.reduce(self.x * fitted), fitted, np.zeros((size, size))
        )


class _OneCase(_Batch):
    def moments(self, eta: Floats, weights: Floats) -> Moments:
        largest = self.reduce(eta, np.maximum)
        fitted = np.exp(eta - self.by_member(largest))
        totals = self.reduce(fitted)
        fitted /= self.by_member(totals)
        means = self.reduce(self.x * fitted)
        information = weighted_gram(self.x, fitted * self.by_member(weights))
        return Moments(
            largest + np.log(totals), means, fitted, information - weighted_gram(means, weights)
        )


class _SeveralCases(_Batch):
    """Independent trials with odds proportional to r, given that d of them succeed.

    The chance of d successes is a Fourier sum of the trials' characteristic function. With d near
    the expected number it is at least about 1 / N, so nothing overflows or cancels.
    """

    def _tilt(self, eta: Floats) -> Floats:
        """Find what to add to each set's eta for the expected number of successes to be near d."""
        even = np.log(self.cases / (self.sizes - self.cases))
        low, high = even - self.reduce(eta, np.maximum), even - self.reduce(eta, np.minimum)
        tilt = even - self.reduce(eta) / self.sizes
        for _ in range(_MAX_BISECTIONS):
            excess = self.reduce(expit(eta + self.by_member(tilt))) - self.cases
            far = np.abs(excess) > 0.25
            if not far.any():
                break
            low, high = np.where(excess < 0, tilt, low), np.where(excess > 0, tilt, high)
            tilt = np.where(far, (low + high) / 2, tilt)
        return tilt

    def moments(self, eta: Floats, weights: Floats) -> Moments:
        tilt = self._tilt(eta)
        log_odds = eta + self.by_member(tilt)
        success, failure = expit(log_odds), expit(-log_odds)
        count = int(_nodes(self.sizes, self.cases).max()) | 1  # odd, so that no factor is zero
        turns = np.exp(2j * np.pi * np.arange(count // 2 + 1) / count)
        # A term is at most exp(-variance (1 - cos)), so a large set needs only the first few.
        turns = turns[self.reduce(success * failure).min() * (1 - turns.real) < _NEGLIGIBLE_DECAY]
        terms = np.array(
            [self.reduce(failure + success * z, np.multiply) * z**-self.cases for z in turns]
        )
        terms[1:] *= 2  # the conjugate half of the circle
        chance = terms.real.sum(axis=0)
        terms /= chance
        # Centring keeps the second moment of a large set from swamping its variance.
        center = self.reduce(self.x * success)
        fitted, curvature = np.zeros((2, len(eta)))
        information = np.zeros((len(self.x), len(self.x)))
        for z, term in zip(turns, terms, strict=True):
            shares = success * z / (failure + success * z)
            own = self.by_member(term) * shares
            fitted += own.real
            curvature += (own * (1 - shares)).real
            sums = self.reduce(self.x * shares) - center
            information += ((sums * (term * weights)) @ sums.T).real
        means = self.reduce(self.x * fitted)
        information += weighted_gram(self.x, curvature * self.by_member(weights))
        information -= weighted_gram(means - center, weights)
        log_totals = np.log(chance / count) - self.reduce(log_expit(-log_odds)) - self.cases * tilt
        return Moments(log_totals, means, fitted, information)


def _nodes(sizes: Ints, cases: Ints) -> Floats:
    """Return how many Fourier terms are exact, or by Hoeffding's bound are exact to rounding."""
    return np.minimum(np.maximum(cases, sizes - cases) + 1, np.sqrt(22 * sizes) + 2)


class CaseChoices:
    """Sets of ``sizes`` members, from each of which ``cases`` are chosen."""

    def __init__(self, x: Floats, sizes: Ints, cases: Ints) -> None:
        self.x, self.count = x, len(sizes)
        classes = np.frexp(_nodes(sizes, cases))[1] + 2  # sets of like cost go together
        classes[cases == 1] = 1
        classes[(cases <= 0) | (cases == sizes)] = 0
        self.batches = [
            (_NoChoice, _OneCase, _SeveralCases)[min(kind, 2)](x, sizes, cases, classes == kind)
            for kind in np.flatnonzero(np.bincount(classes)).tolist()
        ]

    def moments(self, eta: Floats, weights: Floats) -> Moments:
        """Return the moments at a linear predictor, with a weight for each set."""
        size = len(self.x)
        whole = Moments(
            np.empty(self.count),
            np.empty((size, self.count)),
            np.empty(len(eta)),
            np.zeros((size, size)),
        )
        for batch in self.batches:
            part = batch.moments(eta[batch.rows], weights[batch.sets])
            whole.log_totals[batch.sets], whole.means[:, batch.sets] = part.log_totals, part.means
            whole.fitted[batch.rows] = part.fitted
            whole.information[:] += part.information
        return whole


class ConditionalLikelihood:
    """The likelihood as a function of the coefficients, and of a weight for each set."""

    def __init__(self, x: Floats, sizes: Ints, is_case: Bools, offset: Floats | None) -> None:
        self.starts, self.is_case, self.offset = np.cumsum(sizes) - sizes, is_case, offset
        self.x = x - np.repeat(x.take(self.starts, axis=1), sizes, axis=1)
        self.cases = np.add.reduceat(is_case.astype(np.intp), self.starts)
        self.choices = CaseChoices(self.x, sizes, self.cases)
        self.case_sums = np.add.reduceat(self.x * is_case, self.starts, axis=1)

    def __call__(self, beta: Floats, weights: Floats | None = None) -> ConditionalLikelihoodAt:
        weights = np.ones(len(self.starts)) if weights is None else weights
        return ConditionalLikelihoodAt(self, beta, weights)


class ConditionalLikelihoodAt:
    """The likelihood at one point."""

    def __init__(self, likelihood: ConditionalLikelihood, beta: Floats, weights: Floats) -> None:
        self.likelihood, self.weights = likelihood, weights
        eta = beta @ likelihood.x
        if likelihood.offset is not None:
            eta += likelihood.offset
        self.moments = likelihood.choices.moments(eta, weights)
        observed = np.add.reduceat(eta * likelihood.is_case, likelihood.starts)
        self.value = float(weights @ (observed - self.moments.log_totals))
        self.information = self.moments.information

    @cached_property
    def set_scores(self) -> Floats:
        """Each set's unweighted score, p-by-K."""
        return self.likelihood.case_sums - self.moments.means

    @cached_property
    def score(self) -> Floats:
        """The gradient."""
        return self.set_scores @ self.weights

    def step(self) -> Floats:
        """Return Newton's step."""
        return solve_information(self.information, self.score)
