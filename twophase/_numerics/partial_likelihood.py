"""Cox's weighted partial likelihood, its derivatives, and each row's part in them.

For the j-th of d tied events, with f = j / d under Efron's method and 0 under Breslow's,

    S0_j = sum over the risk set of r exp(eta) - f * sum over the tied events of r exp(eta),

Z_j is the mean of x under the same weights, and m_j is the tied events' mean weight. Then the
log-likelihood is sum(e eta) - sum(m log S0), where e is a row's weight as an event and r its weight
as a member of risk sets. Covariates are p-by-n, with the rows in the order of the risk sets.
"""

from __future__ import annotations

from functools import cached_property

import numpy as np

from twophase._numerics.arrays import Floats
from twophase._numerics.newton import solve_information
from twophase._numerics.risk_sets import RiskSets

_BLOCK_CELLS = 2**16  # a block of covariates that stays in the processor's cache
_LARGEST_ETA = 250.0
_SMALLEST_TOTAL = 1e-140


class PartialLikelihood:
    """The likelihood as a function of the coefficients.

    Parameters
    ----------
    risk_weights : each row's weight in the risk sets of its follow-up.
    event_weights : each event's weight; by default its row's ``risk_weights``.
    own_weights : each event's weight in its own risk set, where that is not ``risk_weights``.
    """

    def __init__(
        self,
        risk_sets: RiskSets,
        x: Floats,
        risk_weights: Floats,
        *,
        efron: bool,
        offset: Floats | None = None,
        event_weights: Floats | None = None,
        own_weights: Floats | None = None,
    ) -> None:
        self.risk_sets, self.x, self.offset, self.risk_weights = risk_sets, x, offset, risk_weights
        events = risk_sets.events
        ordinary = risk_weights[events]
        self.event_weights = ordinary if event_weights is None else event_weights
        self.own_weights = ordinary if own_weights is None else own_weights
        self.extra_weights = None if own_weights is None else own_weights - ordinary
        self.event_x = x.take(events, axis=1)
        # An event of weight zero, as in a bootstrap replicate, is not one of the tied events.
        self.present = (self.event_weights > 0).astype(np.float64)
        self.tied = np.maximum(risk_sets.spread(risk_sets.sum_events(self.present)), 1)
        self.mean_weights = self.event_weights
        self.fractions = None
        if risk_sets.has_ties:
            slot_weights = risk_sets.spread(risk_sets.sum_events(self.event_weights))
            self.mean_weights = self.present * slot_weights / self.tied
        if risk_sets.has_ties and efron:
            before = np.cumsum(self.present) - self.present
            ranks = before - risk_sets.spread(before[risk_sets.tie_starts])
            self.fractions = self.present * ranks / self.tied

    def __call__(self, beta: Floats) -> PartialLikelihoodAt:
        return PartialLikelihoodAt(self, beta)


class PartialLikelihoodAt:
    """The likelihood at one point. Hazards are for a row whose linear predictor is ``shift``."""

    def __init__(self, likelihood: PartialLikelihood, beta: Floats) -> None:
        self.likelihood = likelihood
        self.sets = sets = likelihood.risk_sets
        eta = beta @ likelihood.x
        if likelihood.offset is not None:
            eta += likelihood.offset
        # Half-way between the extremes, so that exp(eta) and its inverse square both stay finite;
        # but a row far below all others may underflow, which does no harm.
        highest = eta.max()
        self.shift = max((highest + eta.min()) / 2, highest - _LARGEST_ETA)
        eta -= self.shift
        event_term = likelihood.event_weights @ eta[sets.events]
        self.relative_risk = np.exp(eta, out=eta)
        self.event_risk = self.relative_risk[sets.events]
        self.weighted_risk = self.relative_risk * likelihood.risk_weights
        at_risk = sets.intervals.totals(self.weighted_risk)
        self.exact = sets.intervals.needs_exact(at_risk)
        if self.exact:
            at_risk = sets.intervals.totals(self.weighted_risk, exact=True)
        self.totals = self._per_event(at_risk, self.event_risk)
        self.totals[likelihood.present == 0] = 1.0
        self.jumps = likelihood.mean_weights / self.totals
        self.value = float(event_term - likelihood.mean_weights @ np.log(self.totals))
        if not self.totals.min() > _SMALLEST_TOTAL:
            self.value = -np.inf

    def _per_event(self, slot_totals: Floats, event_values: Floats) -> Floats:
        """Turn sums over each slot's risk set into each event's, with the corrections for ties."""
        likelihood, sets = self.likelihood, self.sets
        if likelihood.extra_weights is not None:
            slot_totals = slot_totals + sets.sum_events(likelihood.extra_weights * event_values)
        totals = sets.spread(slot_totals)
        if likelihood.fractions is None:
            return totals
        tied_totals = sets.sum_events(likelihood.own_weights * event_values)
        return totals - likelihood.fractions * sets.spread(tied_totals)

    def _tie_discount(self, per_event: Floats) -> Floats | float:
        """Return the part of a slot's sum that Efron's method spares each of its own events."""
        fractions = self.likelihood.fractions
        if fractions is None:
            return 0.0
        return self.sets.spread(self.sets.sum_events(per_event * fractions))

    def integrate(self, per_event: Floats) -> Floats:
        """Sum a value per event over each row's follow-up, with Efron's share of its own slot."""
        sums = self.sets.intervals.integrals(self.sets.sum_events(per_event), exact=self.exact)
        if self.likelihood.fractions is not None:
            sums[..., self.sets.events] -= self._tie_discount(per_event)
        return sums

    def exposure(self, jumps: Floats) -> Floats:
        """Return each row's weighted expected number of events, given a hazard jump per event."""
        exposure = self.weighted_risk * self.integrate(jumps)
        extra = self.likelihood.extra_weights
        if extra is not None:
            own = self.sets.spread(self.sets.sum_events(jumps)) - self._tie_discount(jumps)
            exposure[self.sets.events] += extra * self.event_risk * own
        return exposure

    @cached_property
    def means(self) -> Floats:
        """The mean of the covariates in each event's risk set: p-by-D."""
        x = self.likelihood.x
        step = max(1, _BLOCK_CELLS // x.shape[1])
        sums = np.empty((len(x), len(self.sets.slots)))
        for start in range(0, len(x), step):
            block = x[start : start + step] * self.weighted_risk
            sums[start : start + step] = self.sets.intervals.totals(block, exact=self.exact)
        return self._per_event(sums, self.likelihood.event_x * self.event_risk) / self.totals

    @cached_property
    def score(self) -> Floats:
        """The gradient."""
        likelihood = self.likelihood
        return likelihood.event_x @ likelihood.event_weights - self.means @ likelihood.mean_weights

    @cached_property
    def information(self) -> Floats:
        """Minus the Hessian."""
        return self.weighted_information(1.0)

    def weighted_information(self, emphasis: Floats | float) -> Floats:
        """Return the information with each event's term multiplied by its ``emphasis``."""
        x = self.likelihood.x
        exposure = self.exposure(self.jumps * emphasis)
        information = -(self.means * (self.likelihood.mean_weights * emphasis)) @ self.means.T
        step = max(1024, _BLOCK_CELLS // max(len(x), 1))
        for start in range(0, x.shape[1], step):
            block = x[:, start : start + step]
            information += (block * exposure[start : start + step]) @ block.T
        return information

    def step(self) -> Floats:
        """Return Newton's step."""
        return solve_information(self.information, self.score)

    def schoenfeld(self) -> Floats:
        """Return each event's covariates less their mean in its risk set: p-by-D."""
        present = self.likelihood.present
        means = self.sets.spread(self.sets.sum_events(self.means * present)) / self.likelihood.tied
        return self.likelihood.event_x - means

    def score_parts(self, emphasis: Floats | float = 1.0) -> tuple[Floats, Floats]:
        """Return the score's derivatives in the event weights (p-by-D) and risk weights (p-by-n)."""
        x = self.likelihood.x
        jumps = self.jumps * emphasis
        hazard = self.integrate(jumps)
        at_risk = self.integrate(self.means * jumps)
        for own, covariate in zip(at_risk, x, strict=True):
            own -= covariate * hazard
            own *= self.relative_risk
        return self.schoenfeld() * emphasis, at_risk

    def hazard_parts(self, covered: Floats) -> tuple[Floats, Floats]:
        """Return the same derivatives, at fixed coefficients, of m sums of hazard jumps.

        ``covered`` is m-by-D, and is 1 where the event's slot is in the sum.
        """
        present = self.likelihood.present
        own = self.sets.spread(self.sets.sum_events(present / self.totals)) / self.likelihood.tied
        at_risk = self.integrate(covered * (self.jumps / self.totals))
        at_risk *= -self.relative_risk
        return covered * own, at_risk
