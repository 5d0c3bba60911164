"""A Cox model at its estimates: the variances of coefficients and of cumulative hazards."""

from __future__ import annotations

from collections.abc import Iterator
from functools import cached_property

import numpy as np

from twophase._numerics.arrays import Floats
from twophase._numerics.degrees import column_degrees
from twophase._numerics.intervals import Intervals
from twophase._numerics.newton import invert_information, maximize
from twophase._numerics.partial_likelihood import PartialLikelihoodAt
from twophase.models.cox.data import CoxData
from twophase.models.cox.weighting import Weighting
from twophase.protocols.estimator import Solution

MAX_STEP = 10.0  # in standard deviations of a covariate
_CHUNK_CELLS = 2**18


class CoxSolution(Solution):
    """The kernels work on standardized covariates; ``sd`` turns their results back."""

    model: CoxData

    def __init__(self, model: CoxData, beta: Floats, objective: PartialLikelihoodAt) -> None:
        self.sd = model.scaling.sd
        super().__init__(model, beta / self.sd, objective.value)
        self.beta = beta
        if objective.likelihood is model.cohort_likelihood:
            self.at = self.maximum = objective

    @cached_property
    def at(self) -> PartialLikelihoodAt:
        """The cohort's estimated likelihood at the estimates, for the baseline and the residuals."""
        return self.model.cohort_likelihood(self.beta)

    @cached_property
    def weighting(self) -> Weighting:
        """Turns any statistic's parts into influence values."""
        return self.model.weighting

    def under(self, cov_type: str) -> CoxSolution:
        """Return the solution from which a kind of variance is taken."""
        return self._sandwich if cov_type == "robust" else self

    @cached_property
    def _sandwich(self) -> CoxSolution:
        weighting = self.model.weighting.for_sandwich()
        if weighting is self.model.weighting:
            return self
        at = weighting.cohort_likelihood()(self.beta)
        other = CoxSolution(self.model, self.beta, at)
        other.weighting, other.maximum, other.diverging = weighting, at, self.diverging
        return other

    @cached_property
    def maximum(self) -> PartialLikelihoodAt:
        """The cohort's estimated likelihood at its own maximum, where variances are taken."""
        return maximize(self.model.cohort_likelihood, self.beta, max_step=MAX_STEP).at

    @cached_property
    def scaled_inverse(self) -> Floats:
        """The inverse information of the standardized coefficients."""
        return invert_information(self.maximum.information)

    @cached_property
    def inverse_information(self) -> Floats:
        """The model-based covariance."""
        return self.scaled_inverse / np.outer(self.sd, self.sd)

    @cached_property
    def influence(self) -> Floats:
        """Unweighted influence values by subject."""
        scores = self.weighting.influence(*self.maximum.score_parts())
        return scores @ (self.scaled_inverse / self.sd)

    def units(self, cov_type: str) -> Floats:
        """Return the values by subject that the standardized coefficients' variance is made of."""
        scores = self.weighting.units(*self.maximum.score_parts(), cov_type)
        return (self.scaled_inverse @ scores.T).T

    def auxiliaries(self) -> dict[str, Floats]:
        """Return each row's events and expected events: every risk rests on their ratio."""
        at, expected = self.at, np.empty(len(self.model.status))
        expected[at.sets.order] = at.relative_risk * at.integrate(at.jumps)
        return {"events": self.model.status.astype(np.float64), "expected events": expected}

    def covariance(self, cov_type: str) -> Floats:
        """Return the covariance of the coefficients."""
        if cov_type == "nonrobust":
            return self.inverse_information
        weighting, own = self.model.weighting, self.under(cov_type)
        units = own.units(cov_type)
        scaled = units.T @ weighting.apply_variance(units, cov_type)
        if weighting.is_model_based(cov_type):
            scaled += own.scaled_inverse
        return scaled / np.outer(self.sd, self.sd)

    def hazard_and_slope(self, windows: Intervals) -> tuple[Floats, Floats]:
        """Return each window's hazard at ``maximum``, and its log's m-by-p slope in ``params``."""
        at = self.maximum
        per_slot = at.sets.sum_events(np.vstack([at.jumps, at.means * at.jumps]))
        sums = windows.integrals(per_slot, exact=windows.subtracts)
        return sums[0], -(sums[1:] / sums[0]).T * self.sd

    def _hazard_parts(self, windows: Intervals) -> Iterator[tuple[slice, tuple[Floats, Floats]]]:
        """Yield a few windows at a time, and their hazards' parts at fixed coefficients."""
        at = self.maximum
        slots, step = at.sets.event_slots, max(1, _CHUNK_CELLS // len(at.relative_risk))
        for start in range(0, len(windows.first), step):
            chunk = slice(start, start + step)
            covered = (windows.first[chunk, None] <= slots) & (slots < windows.last[chunk, None])
            yield chunk, at.hazard_parts(covered.astype(np.float64))

    def window_degrees(self, windows: Intervals) -> tuple[Floats, Floats]:
        """Return the sandwich variance of each window's log hazard, and its degrees of freedom."""
        (hazard, slope), weighting = self.hazard_and_slope(windows), self.weighting
        variance, degrees = np.empty((2, len(hazard)))
        for chunk, parts in self._hazard_parts(windows):
            influence = weighting.influence(*parts) / hazard[chunk]
            influence += self.influence @ slope[chunk].T
            influence *= weighting.weights[:, None]
            variance[chunk], degrees[chunk] = (influence**2).sum(axis=0), column_degrees(influence)
        return variance, degrees

    def hazard_influence(self, by_slot: Floats, by_params: Floats) -> Floats:
        """Return the subjects' influence on functions with these slopes in log jumps and params."""
        at = self.maximum
        per_event = at.sets.by_event(by_slot / at.sets.sum_events(at.jumps))
        slope = by_params - (per_event * at.jumps) @ at.means.T * self.sd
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
            coefficients = weighting.apply_variance(self.units(cov_type), cov_type) / self.sd
            for chunk, parts in self._hazard_parts(windows):
                units = weighting.units(*parts, cov_type)
                own_variance[chunk] += np.einsum(
                    "ij,ij->j", units, weighting.apply_variance(units, cov_type)
                )
                own_covariance[chunk] = units.T @ coefficients
        own_covariance /= hazard[:, None]
        with_params = own_covariance + slope @ covariance
        variance = own_variance / hazard**2 + ((own_covariance + with_params) * slope).sum(axis=1)
        return variance, with_params
