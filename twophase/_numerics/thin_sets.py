"""What a subject's large share of its risk sets does to a weighted partial likelihood.

The score is a sum over pairs of an event k and a member j of its risk set,

    sum e_k w_j r_j (x_k - x_j) / S_k,

with r the relative risks and S_k the weighted total of r. Let a be the weight that a subject would
have as a non-case. The sum has mean zero if, in each pair's denominator, both count with a, since
the two could then change places. The event does so already. A member's term must be multiplied by
f_j = 1 / (1 + (a_j - w_j) r_j / S_k), which differs from 1 for the later cases above all.

Each subject's r_j / S_k is averaged over its risk sets, so that nothing is done pair by pair.
"""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from twophase._numerics.arrays import Floats, Ints, group_sums
from twophase._numerics.partial_likelihood import PartialLikelihoodAt
from twophase._numerics.small_sample import MOST_LEVERAGE, TINY, RowCurvature

# Half of the pairs' correction is made in a risk set of this many non-cases. In large sets only an
# outlier has a large share, and there the correction would trade the median's bias for the mean's.
_THIN = 20.0
_ROUNDING = 1e-9
_MOST_GAIN = MOST_LEVERAGE / (1 - MOST_LEVERAGE)  # the most by which f exceeds 1


@dataclass(frozen=True)
class CoxCurvature(RowCurvature):
    """Takes a subject's covariates less their risk sets' means as constant over its follow-up."""

    expected: Floats | float = 0.0
    per_event: Floats | float = 0.0

    def times(self, directions: Floats) -> Floats:
        """Return the sum of I_j v_j, where the means move with the coefficients too."""
        projections, moves = np.zeros(len(self.second)), np.empty(len(self.x))
        for place, column in enumerate(directions.T):  # one at a time, to hold no further copy
            own = column.copy() if self.subjects is None else column.take(self.subjects)
            moves[place] = np.dot(own, self.expected)
            own *= self.x[place]
            projections += own
        return self.x @ (self.second * projections) - np.dot(self.per_event, moves)


class Shares:
    """The subjects' shares of the risk sets of others' events, at a point of a likelihood.

    Attributes
    ----------
    expected : each subject's unweighted expected number of events.
    served : the sum of each subject's shares.
    stretch : 1 / (1 - its typical share), which turns its linearised effect into the jackknife's.
    own : each event's share of its own risk set.
    """

    def __init__(self, at: PartialLikelihoodAt, subjects: Ints | None, count: int) -> None:
        """``subjects`` numbers each row's subject, of ``count``; None if the rows are the subjects."""
        self.at, self.subjects, self.count = at, subjects, count
        likelihood, events = at.likelihood, at.sets.events
        self.event_subjects = events if subjects is None else subjects[events]
        self._risks = likelihood.risk_weights * at.relative_risk
        inverse = likelihood.tie_means(1 / at.totals, overwrite=True)
        self._jumps = likelihood.event_weights * inverse
        self._kept = np.ones(len(events))  # Efron's share of an event in its own term
        if likelihood.fractions is not None:
            self._kept[at.sets.ties.events] -= likelihood.fractions
            likelihood.tie_means(self._kept, overwrite=True)
        self._own_ordinary = self._risks.take(events) * inverse * self._kept
        self.own = np.minimum(likelihood.own_weights * at.relative_risk.take(events) * inverse, 1.0)

        per_event = np.array([self._jumps, self._jumps * inverse])
        sums = at.integrate(per_event, exact=at.intervals.needs_exact(at.totals**2))
        per_event *= self._kept
        self.expected = self._sum(at.relative_risk * sums[0])
        whole = sums[0].take(events)
        others = whole - per_event[0]
        real = others > _ROUNDING * whole
        sums[0][events] = others * real
        sums[1][events] = np.maximum(sums[1].take(events) - per_event[1], 0.0) * real
        sums *= self._risks
        sums[1] *= at.relative_risk
        self._served, self._squares = sums
        self.served = self._sum(self._served) + TINY
        typical = self._average(likelihood.risk_weights * self._squares)
        self.stretch = 1 / (1 - np.minimum(typical, MOST_LEVERAGE))

    def _sum(self, by_row: Floats) -> Floats:
        return by_row if self.subjects is None else group_sums(self.subjects, by_row, self.count)

    def _average(self, by_row: Floats) -> Floats:
        return self._sum(by_row) / self.served

    def by_row(self, by_subject: Floats) -> Floats:
        """Give each row its subject's value."""
        return by_subject if self.subjects is None else by_subject[self.subjects]

    def event_factors(self, members: Floats, partners: Floats | float = 1.0) -> Floats:
        """Return the factor on each event's part of a statistic, given each subject's as a member.

        Half of the event's own share is left out, since the members' terms hold half of the pair's
        variance. The last term takes the event's own risk set back out of its part as a member.
        """
        return (
            partners * (1 - self.own / 2) + members.take(self.event_subjects) * self._own_ordinary
        )

    def curvature(self, risk_parts: Floats, weights: Floats) -> CoxCurvature:
        """Return the subjects' informations, given their p-by-n parts of the score as members."""
        at, second = self.at, 1 / (self.expected + TINY)
        per_event = at.information / at.likelihood.total_weight
        return CoxCurvature(
            risk_parts, second, -weights * second**2, None, self.expected, per_event
        )

    def balance(self, as_non_case: Floats) -> Balance:
        """Return the pairs' correction, given each row's weight a."""
        at, likelihood, events = self.at, self.at.likelihood, self.at.sets.events
        weights = likelihood.risk_weights
        sizes = 1 + (at.intervals.totals(weights) - weights.take(events)) / likelihood.own_weights
        thin = self._jumps / (1 + (sizes / _THIN) ** 2)
        thinness = at.integrate(thin)
        thinness[events] -= thin * self._kept
        excess = self._average((as_non_case - weights) * self._squares)
        lost = self._average(self._risks * thinness).clip(0.0, 1.0)
        lost *= excess / np.maximum(1 + excess, 1 - MOST_LEVERAGE)

        by_row = self.by_row(lost)
        terms = by_row * self._risks
        removed = at.member_totals(terms) - terms.take(events) * self._kept
        removed *= self._jumps
        terms = by_row * self._served
        terms[events] -= removed
        of_others = removed / (likelihood.event_weights * (1 + _ROUNDING**0.5 - self.own))
        return Balance(likelihood.x @ terms, 1 - lost, 1 - of_others.clip(-_MOST_GAIN, 1.0))


@dataclass(frozen=True)
class Balance:
    """What the pairs' correction adds to the ``score``; each subject's f, and each risk set's mean."""

    score: Floats
    members: Floats
    partners: Floats
