"""A Cox model at its estimates: the variances of coefficients and of cumulative hazards."""

from __future__ import annotations

from functools import cached_property
from typing import TYPE_CHECKING

import numpy as np

from twophase._numerics.arrays import Floats
from twophase._numerics.intervals import Intervals
from twophase._numerics.newton import invert_information, maximize
from twophase._numerics.partial_likelihood import PartialLikelihoodAt
from twophase._support.parallel import replicate_rng
from twophase.models.base import Bootstrap, Solution

if TYPE_CHECKING:
    from twophase.models.cox.model import CoxPH

MAX_STEP = 10.0  # in standard deviations of a covariate
_CHUNK_CELLS = 2**18


class CoxSolution(Solution):
    """The kernels work on standardized covariates; ``spread`` turns their results back.

    Attributes
    ----------
    at : the cohort's estimated likelihood at the estimates, for the baseline and the residuals.
    """

    model: CoxPH

    def __init__(self, model: CoxPH, beta: Floats, objective: PartialLikelihoodAt) -> None:
        self.spread = model.scaling.spread
        super().__init__(model, beta / self.spread, objective.value)
        self.beta, self.weighting = beta, model.weighting
        own = objective.likelihood is model.cohort_likelihood
        self.at = objective if own else model.cohort_likelihood(beta)
        self._is_maximum = own

    @cached_property
    def maximum(self) -> PartialLikelihoodAt:
        """The cohort's estimated likelihood at its own maximum, where variances are taken."""
        if self._is_maximum:
            return self.at
        return maximize(self.model.cohort_likelihood, self.beta, max_step=MAX_STEP).at

    @cached_property
    def scaled_inverse(self) -> Floats:
        """The inverse information of the standardized coefficients."""
        return invert_information(self.maximum.information)

    @cached_property
    def inverse_information(self) -> Floats:
        """The model-based covariance."""
        return self.scaled_inverse / np.outer(self.spread, self.spread)

    @cached_property
    def influence(self) -> Floats:
        """Unweighted influence values by subject."""
        scores = self.weighting.influence(*self.maximum.score_parts())
        return scores @ (self.scaled_inverse / self.spread)

    def covariance(self, cov_type: str) -> Floats:
        """Return the covariance of the coefficients."""
        covariance = self.inverse_information * self.weighting.is_model_based(cov_type)
        if cov_type == "nonrobust":
            return covariance
        scores = self.weighting.units(*self.maximum.score_parts(), cov_type)
        bread = self.scaled_inverse / self.spread
        return covariance + bread.T @ (scores.T @ self.weighting.spread(scores, cov_type)) @ bread

    def hazard_and_slope(self, windows: Intervals) -> tuple[Floats, Floats]:
        """Return each window's hazard at ``maximum``, and its log's m-by-p slope in ``params``."""
        at = self.maximum
        per_slot = at.sets.sum_events(np.vstack([at.jumps, at.means * at.jumps]))
        sums = windows.integrals(per_slot, exact=windows.subtracts)
        return sums[0], -(sums[1:] / sums[0]).T * self.spread

    def hazard_parts(self, first: np.ndarray, last: np.ndarray) -> tuple[Floats, Floats]:
        """Return the parts (see ``Weighting``) of some windows' hazards, at fixed coefficients."""
        slots = self.maximum.sets.event_slots
        covered = (first[:, None] <= slots) & (slots < last[:, None])
        return self.maximum.hazard_parts(covered.astype(np.float64))

    def hazard_influence(self, by_slot: Floats, by_params: Floats) -> Floats:
        """Return the subjects' influence on functions with these slopes in log jumps and params."""
        at = self.maximum
        per_event = at.sets.spread(by_slot / at.sets.sum_events(at.jumps))
        slope = by_params - (per_event * at.jumps) @ at.means.T * self.spread
        return self.weighting.influence(*at.hazard_parts(per_event)) + self.influence @ slope.T

    def window_moments(
        self, windows: Intervals, cov_type: str, covariance: Floats
    ) -> tuple[Floats, Floats]:
        """Return the variance of each window's log hazard, and its covariance with ``params``.

        The hazard's error is its own, at fixed coefficients, plus its slope times theirs.
        """
        at, weighting = self.maximum, self.weighting
        hazard, slope = self.hazard_and_slope(windows)
        own_variance, own_covariance = np.zeros(len(hazard)), np.zeros_like(slope)
        if weighting.is_model_based(cov_type):
            per_slot = at.sets.sum_events(at.jumps / at.totals)
            own_variance += windows.integrals(per_slot, exact=windows.subtracts)
        if cov_type != "nonrobust":
            scores = weighting.units(*at.score_parts(), cov_type)
            coefficients = weighting.spread(scores, cov_type) @ (self.scaled_inverse / self.spread)
            step = max(1, _CHUNK_CELLS // len(at.relative_risk))
            for start in range(0, len(hazard), step):
                chunk = slice(start, start + step)
                parts = self.hazard_parts(windows.first[chunk], windows.last[chunk])
                units = weighting.units(*parts, cov_type)
                own_variance[chunk] += np.einsum(
                    "ij,ij->j", units, weighting.spread(units, cov_type)
                )
                own_covariance[chunk] = units.T @ coefficients
        own_covariance /= hazard[:, None]
        with_params = own_covariance + slope @ covariance
        variance = own_variance / hazard**2 + ((own_covariance + with_params) * slope).sum(axis=1)
        return variance, with_params

    def bootstrap_moments(self, windows: Intervals, bootstrap: Bootstrap) -> tuple[Floats, Floats]:
        """Return the same moments over the fit's bootstrap replicates."""
        ratios = np.empty((len(bootstrap.numbers), len(windows.first)))
        hazard = windows.integrals(self.at.sets.sum_events(self.at.jumps), exact=windows.subtracts)
        for own, number, params in zip(ratios, bootstrap.numbers, bootstrap.params, strict=True):
            replicate = self.model.sample.replicate(replicate_rng(bootstrap.entropy, number))
            at = self.weighting.cohort_likelihood(replicate)(params * self.spread)
            jumps = at.sets.sum_events(at.jumps) * np.exp(self.at.shift - at.shift)
            own[:] = windows.integrals(jumps, exact=windows.subtracts) / hazard
        ratios -= ratios.mean(axis=0)
        return ratios.var(axis=0, ddof=1), ratios.T @ bootstrap.params / (len(ratios) - 1)
