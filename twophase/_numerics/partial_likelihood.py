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
from twophase._numerics.intervals import Intervals
from twophase._numerics.newton import solve_information
from twophase._numerics.risk_sets import RiskSets

_BLOCK_CELLS = 2**15
_FEW = 12
_LARGEST_ETA = 250.0
_SMALLEST_TOTAL = 1e-140


class PartialLikelihood:
    """The likelihood as a function of the coefficients.

    Parameters
    ----------
    risk_weights : each row's weight in the risk sets of its follow-up.
    event_weights : each event's weight; by default its row's ``risk_weights``.
    own_weights : each event's weight in its own risk set, where that is not ``risk_weights``.
    alone : whether an event has that weight in its own term alone, and not in those of tied events.
        Each tied event then has a term of its own, with the mean of Efron's fractions.
    linked : whether an event's derivatives take its extra weight to scale with its event weight.
    intervals : the events for which each row is at risk, where those are not the risk sets' own.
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
        alone: bool = False,
        linked: bool = False,
        intervals: Intervals | None = None,
    ) -> None:
        self.alone, self.linked = alone, linked
        self.intervals = intervals or risk_sets.event_intervals
        self.risk_sets, self.x, self.offset, self.risk_weights = risk_sets, x, offset, risk_weights
        events = risk_sets.events
        ordinary = risk_weights[events]
        self.event_weights = ordinary if event_weights is None else event_weights
        self.own_weights = ordinary if own_weights is None else own_weights
        self.extra_weights = None if own_weights is None else own_weights - ordinary
        self.tied_weights = ordinary if alone else self.own_weights
        weights = np.zeros(len(risk_weights))
        weights[events] = self.event_weights
        self.event_total = x @ weights
        self.event_offset = 0.0 if offset is None else offset @ weights
        self.total_weight = self.event_weights.sum()
        # An event of weight zero, as in a bootstrap replicate, is not one of the tied events.
        self.absent = (self.event_weights == 0).nonzero()[0]
        self.mean_weights = self.event_weights
        self.fractions = None
        if risk_sets.has_ties:
            ties = risk_sets.ties
            present = (self.event_weights[ties.events] > 0).astype(np.float64)
            self.shares = present / np.maximum(ties.totals(present), 1)
            if not alone:
                self.mean_weights = self.event_weights.copy()
                self.mean_weights[ties.events] = self.shares * ties.totals(
                    self.event_weights[ties.events]
                )
            if efron and alone:
                self.fractions = (present - self.shares) / 2
                if self.extra_weights is not None:  # so that no own weight falls below zero
                    extra = self.extra_weights[ties.events]
                    self.extra_weights[ties.events] -= np.minimum(extra, 0.0) * self.fractions
            elif efron:
                before = present.cumsum() - present
                self.fractions = self.shares * (before - before[ties.starts].repeat(ties.sizes))

    @cached_property
    def event_x(self) -> Floats:
        """The events' covariates."""
        return self.x.take(self.risk_sets.events, -1)

    def events_of(self, block: slice) -> Floats:
        """Return some covariates of the events; they are kept only where every step needs them."""
        if self.extra_weights is None:
            return self.x[block].take(self.risk_sets.events, -1)
        return self.event_x[block]

    def in_own_terms(self, per_event: Floats) -> Floats:
        """Add up a value per event over the terms that hold its own weight."""
        sets = self.risk_sets
        return per_event if self.alone else sets.by_event(sets.sum_events(per_event))

    def tie_means(self, per_event: Floats, *, overwrite: bool = False) -> Floats:
        """Return a copy in which tied events that share their terms have the mean of their values."""
        means = per_event if overwrite else per_event.copy()
        if self.risk_sets.has_ties and not self.alone:
            ties = self.risk_sets.ties
            means[..., ties.events] = ties.totals(per_event[..., ties.events] * self.shares)
        return means

    def risk_set_noise(self) -> float:
        """Return the mean squared relative error with which the weights estimate a risk set's size.

        It is also about the share by which weighting overstates a coefficient.
        """
        weights = self.risk_weights
        terms = np.vstack([weights > 0, weights, np.maximum(weights * (weights - 1), 0)])
        members, sizes, variances = self.risk_sets.event_intervals.totals(terms)
        informative = members > 1.5
        return float(
            (variances[informative] / sizes[informative] ** 2).sum() / max(informative.sum(), 1)
        )

    def __call__(self, beta: Floats) -> PartialLikelihoodAt:
        """Evaluate the likelihood."""
        return PartialLikelihoodAt(self, beta)


class PartialLikelihoodAt:
    """The likelihood at one point. Hazards are for a row whose linear predictor is ``shift``."""

    def __init__(self, likelihood: PartialLikelihood, beta: Floats) -> None:
        self.likelihood = likelihood
        self.sets = likelihood.risk_sets
        self.intervals = likelihood.intervals
        eta = beta @ likelihood.x
        if likelihood.offset is not None:
            eta += likelihood.offset
        # Half-way between the extremes, so that exp(eta) and its inverse square both stay finite;
        # but a row far below all others may underflow, which does no harm.
        highest = eta.max()
        self.shift = max((highest + eta.min()) / 2, highest - _LARGEST_ETA)
        eta -= self.shift
        self.relative_risk = np.exp(eta, out=eta)
        weighted = self.relative_risk * likelihood.risk_weights
        totals = self.intervals.totals(weighted)
        self.exact = self.intervals.needs_exact(totals)
        if self.exact:
            totals = self.intervals.totals(weighted, exact=True)
        self._correct_for_events(totals, None)
        totals[likelihood.absent] = 1.0
        self.totals = totals
        self.jumps = likelihood.mean_weights / totals
        if totals.min() > _SMALLEST_TOTAL:
            events = beta @ likelihood.event_total + likelihood.event_offset
            events -= self.shift * likelihood.total_weight
            self.value = float(events - likelihood.mean_weights @ np.log(totals))
            self.means = self._means(weighted)
            self.score = likelihood.event_total - self.means @ likelihood.mean_weights
        else:
            self.value, self.score = -np.inf, np.full(len(beta), np.nan)
            self.means = np.full((len(beta), len(totals)), np.nan)

    def _correct_for_events(self, sums: Floats, block: slice | None) -> None:
        """Turn sums of exp(eta), or of some covariates times it, into each event's own."""
        likelihood = self.likelihood
        if likelihood.extra_weights is not None:
            x = 1.0 if block is None else likelihood.event_x[block]
            sums += likelihood.in_own_terms(x * self._extra_risks)
        if likelihood.fractions is not None:
            ties = self.sets.ties
            tied = self.relative_risk[ties.rows] * likelihood.tied_weights[ties.events]
            if block is not None:
                tied = likelihood.x[block].take(ties.rows, -1) * tied
            sums[..., ties.events] -= likelihood.fractions * ties.totals(tied)

    def _means(self, weighted: Floats) -> Floats:
        """Return the mean of the covariates in each event's risk set: p-by-D."""
        x = self.likelihood.x
        means = np.empty((len(x), len(self.totals)))
        for block in _blocks(*x.shape):
            sums = self.intervals.totals(x[block] * weighted, exact=self.exact)
            self._correct_for_events(sums, block)
            np.divide(sums, self.totals, out=means[block])
        return means

    def integrate(self, per_event: Floats, *, exact: bool = False) -> Floats:
        """Sum a value per event over each row's follow-up, with Efron's share of its own slot."""
        sums = self.intervals.integrals(per_event, exact=exact or self.exact)
        if self.likelihood.fractions is not None:
            sums[..., self.sets.ties.rows] -= self._tie_discount(per_event)
        return sums

    def member_totals(self, by_row: Floats) -> Floats:
        """Sum a value per row over each event's risk set, with Efron's share of the tied events."""
        sums, fractions = self.intervals.totals(by_row, exact=self.exact), self.likelihood.fractions
        if fractions is not None:
            ties = self.sets.ties
            sums[ties.events] -= fractions * ties.totals(by_row[ties.rows])
        return sums

    def _tie_discount(self, per_event: Floats) -> Floats:
        """Return the part of a slot's sum that Efron's method spares each of its tied events."""
        ties, fractions = self.sets.ties, self.likelihood.fractions
        assert fractions is not None
        return ties.totals(per_event.take(ties.events, -1) * fractions)

    def _integrate_own(self, per_event: Floats) -> Floats:
        """Sum a value per event over the terms in which each event has its extra weight."""
        likelihood = self.likelihood
        sums = likelihood.in_own_terms(per_event.copy())
        if likelihood.fractions is not None and not likelihood.alone:
            sums[..., self.sets.ties.events] -= self._tie_discount(per_event)
        return sums

    def _through_own_weights(self, sums: Floats) -> Floats:
        """Turn ``_integrate_own`` of a statistic's terms into their part in each event's derivative."""
        return sums * self._extra_risks / self.likelihood.event_weights

    @cached_property
    def _extra_risks(self) -> Floats:
        return self.relative_risk.take(self.sets.events) * self.likelihood.extra_weights

    def exposure(self, jumps: Floats) -> Floats:
        """Return each row's weighted expected number of events, given a hazard jump per event."""
        likelihood, sets = self.likelihood, self.sets
        exposure = self.integrate(jumps)
        exposure *= likelihood.risk_weights
        if likelihood.extra_weights is not None:
            exposure[sets.events] += likelihood.extra_weights * self._integrate_own(jumps)
        exposure *= self.relative_risk
        return exposure

    @cached_property
    def information(self) -> Floats:
        """Minus the Hessian."""
        return self._information(self.jumps, self.likelihood.mean_weights)

    def weighted_information(self, emphasis: Floats | float) -> Floats:
        """Return the information with each event's term multiplied by its ``emphasis``."""
        return self._information(self.jumps * emphasis, self.likelihood.mean_weights * emphasis)

    def _information(self, jumps: Floats, weights: Floats) -> Floats:
        return _gram(self.likelihood.x, self.exposure(jumps)) - _gram(self.means, weights)

    def step(self) -> Floats:
        """Return Newton's step."""
        return solve_information(self.information, self.score)

    def schoenfeld(self) -> Floats:
        """Return each event's covariates less their mean in its risk set: p-by-D."""
        residuals = self.likelihood.tie_means(self.means)
        for block in _blocks(*residuals.shape):
            own = self.likelihood.events_of(block)
            np.subtract(own, residuals[block], out=residuals[block])
        return residuals

    def score_parts(self, emphasis: Floats | None = None) -> tuple[Floats, Floats]:
        """Return the score's derivatives in the event weights (p-by-D) and risk weights (p-by-n)."""
        x = self.likelihood.x
        jumps = self.jumps if emphasis is None else self.jumps * emphasis
        hazard = self.integrate(jumps)
        at_risk = np.empty_like(x)
        for block in _blocks(*x.shape):
            sums = self.integrate(self.means[block] * jumps)
            sums -= x[block] * hazard
            np.multiply(sums, self.relative_risk, out=at_risk[block])
        at_event = self.schoenfeld() if emphasis is None else self.schoenfeld() * emphasis
        if self.likelihood.linked:
            own = self._integrate_own(self.means * jumps)
            own -= self.likelihood.event_x * self._integrate_own(jumps)
            at_event += self._through_own_weights(own)
        return at_event, at_risk

    def hazard_parts(self, covered: Floats) -> tuple[Floats, Floats]:
        """Return the same derivatives, at fixed coefficients, of m sums of hazard jumps.

        ``covered`` is m-by-D, and is 1 where the event's slot is in the sum.
        """
        terms = covered * (self.jumps / self.totals)
        at_risk = self.integrate(terms)
        at_risk *= -self.relative_risk
        at_event = covered * self.likelihood.tie_means(1 / self.totals)
        if self.likelihood.linked:
            at_event -= self._through_own_weights(self._integrate_own(terms))
        return at_event, at_risk


def _blocks(count: int, length: int, fewest: int = 1) -> list[slice]:
    """Split ``count`` vectors of some length into blocks that stay in the processor's cache."""
    step = max(fewest, _BLOCK_CELLS // max(length, 1))
    return [slice(start, start + step) for start in range(0, count, step)]


def _gram(x: Floats, weights: Floats) -> Floats:
    """Return x diag(weights) x'."""
    total = np.zeros((len(x), len(x)))
    for block in _blocks(x.shape[1], len(x), fewest=1024):
        own = x[:, block]
        scaled = own * weights[block]
        # A matrix product spends longer packing a few long rows than multiplying them.
        total += np.vecdot(own[:, None], scaled) if len(x) <= _FEW else scaled @ own.T
    return total
