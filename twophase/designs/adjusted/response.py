"""How the chance that a sampled subject's assay succeeds is estimated: by strata, or by a model.

Both work on the subjects who were sampled. An estimate is the sum of d u / rho over those observed,
with d the sampling weight. To first order it is the sum of d z over all the sampled, where z = L u
allows for rho being estimated. ``linearize`` applies L, and ``adjoint`` its transpose.
"""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property

import numpy as np
from scipy.special import expit
from statsmodels.genmod.families import Binomial

from twophase._inputs.columns import Groups
from twophase._numerics.arrays import Bools, Floats, Ints, group_sums, weighted_gram
from twophase._numerics.glm import QuasiLikelihood
from twophase._numerics.newton import maximize, solve_information
from twophase._storage.stored import Stored

NO_CHANCE = 1e-6
_MAX_STEP = 10.0  # in standard deviations of a covariate
_RIDGE = 1e-10  # a group in which no assay failed leaves the information singular


@dataclass(frozen=True, eq=False)
class ResponseStrata(Stored, tag="response strata"):
    """In each stratum, the observed subjects take up the weight of the others."""

    observed: Bools
    weights: Floats
    strata: Groups

    def _sums(self, values: Floats) -> Floats:
        return group_sums(self.strata.codes, values, len(self.strata))

    @cached_property
    def rates(self) -> Floats:
        """Each stratum's weighted share of observed subjects."""
        totals = self._sums(self.weights)
        return self._sums(self.weights * self.observed) / np.where(totals > 0, totals, np.nan)

    @property
    def chances(self) -> Floats:
        """Each sampled subject's estimated chance of being observed."""
        return self.rates[self.strata.codes]

    def unexplained(self, values: Floats) -> Floats:
        """Return n-by-q values less their stratum's mean."""
        sizes = np.maximum(self.strata.counts(), 1)[:, None]
        return np.asarray(values - (self._sums(values) / sizes)[self.strata.codes])

    def reweight(self, multiplicity: Floats, weights: Floats) -> Floats:
        """Return the observed subjects' weights in a replicate."""
        codes, kept = self._codes, weights[self.observed]
        count = len(self.strata)
        # Where no observed subject of a stratum was drawn again, all of them stand for it.
        kept = np.where(group_sums(codes, kept, count)[codes] > 0, kept, self._shares)
        return kept * self._sums(weights)[codes] / group_sums(codes, kept, count)[codes]

    @cached_property
    def _codes(self) -> Ints:
        return self.strata.codes[self.observed]

    @cached_property
    def _shares(self) -> Floats:
        weights = self.weights[self.observed]
        return weights / group_sums(self._codes, weights, len(self.strata))[self._codes]

    @cached_property
    def _stretch(self) -> Floats:
        """1 / rho, and a correction for the degree of freedom that a stratum's mean takes.

        With it, m observed of n sampled from a cell have exactly the variance of a sample of m.
        """
        sampled = self.strata.counts()[self._codes]
        seen = self.strata.counts(self.observed)[self._codes]
        ratio = np.where(
            seen < sampled, seen * (sampled - 1) / np.maximum(seen - 1, 1) / sampled, 1
        )
        return (np.sqrt(ratio) / self.rates[self._codes])[:, None]

    def linearize(self, values: Floats) -> Floats:
        """Give everyone their stratum's mean, and the observed their stretched residual too."""
        means = group_sums(self._codes, self._shares[:, None] * values, len(self.strata))
        every = means[self.strata.codes]
        every[self.observed] += self._stretch * (values - means[self._codes])
        return every

    def adjoint(self, values: Floats) -> Floats:
        """Apply the transpose of ``linearize``."""
        own = self._stretch * values[self.observed]
        rest = self._sums(values) - group_sums(self._codes, own, len(self.strata))
        return own + self._shares[:, None] * rest[self._codes]


@dataclass(frozen=True, eq=False)
class ResponseModel(Stored, tag="response model"):
    """An unweighted logistic regression among the sampled, on standardized q-by-n ``x``."""

    observed: Bools
    weights: Floats
    x: Floats

    def _fit(self, counts: Floats, start: Floats) -> Floats:
        likelihood = QuasiLikelihood(Binomial(), self.observed.astype(np.float64), self.x, counts)
        return maximize(likelihood, start, max_step=_MAX_STEP).params

    @cached_property
    def _params(self) -> Floats:
        return self._fit(np.ones(len(self.observed)), np.zeros(len(self.x)))

    @cached_property
    def chances(self) -> Floats:
        """Each sampled subject's estimated chance of being observed."""
        return expit(self._params @ self.x)

    def unexplained(self, values: Floats) -> Floats:
        """Return n-by-q values less what the model's terms explain of them."""
        weighted = self.x * (self.chances * (1 - self.chances))
        return values - self.x.T @ solve_information(weighted @ self.x.T, weighted @ values)

    def reweight(self, multiplicity: Floats, weights: Floats) -> Floats:
        """Return the observed subjects' weights in a replicate."""
        chances = expit(self._fit(multiplicity, np.zeros(len(self.x))) @ self.x)
        return (weights / np.maximum(chances, NO_CHANCE))[self.observed]

    @cached_property
    def _correction(self) -> tuple[Floats, Floats]:
        """Two factors whose product is what estimating the coefficients takes from z."""
        chances = self.chances
        information = weighted_gram(self.x, chances * (1 - chances))
        information += _RIDGE * len(chances) * np.eye(len(information))
        scores = self.x * ((self.observed - chances) / self.weights)
        slopes = (self.x * (self.weights * (1 - chances) / chances))[:, self.observed]
        return scores.T, solve_information(information, slopes)

    def linearize(self, values: Floats) -> Floats:
        """Inflate the observed values, and subtract the coefficients' influence on their total."""
        scores, slopes = self._correction
        every = -scores @ (slopes @ values)
        every[self.observed] += values / self.chances[self.observed, None]
        return every

    def adjoint(self, values: Floats) -> Floats:
        """Apply the transpose of ``linearize``."""
        scores, slopes = self._correction
        return (values / self.chances[:, None])[self.observed] - slopes.T @ (scores.T @ values)
