"""The weighted Aalen-Johansen estimate of a cumulative incidence, and its influence values.

At each event time let a be the weighted share of those at risk who have the event of interest, and
h the share who have any event. The risk grows by a times the product of the earlier 1 - h. With no
competing event it is one minus the Kaplan-Meier estimate.
"""

from __future__ import annotations

import numpy as np

from twophase._numerics.arrays import Bools, Floats, Ints
from twophase._numerics.risk_sets import RiskSets

_EVERYONE = 1e-10  # a share that is left over by rounding alone


class Incidence:
    """The curve of some rows. ``risk[k]`` is the risk after the first k event times."""

    def __init__(
        self, entry: Floats | None, exit: Floats, event: Bools, competing: Bools, weights: Floats
    ) -> None:
        self.sets = sets = RiskSets.build(exit, event | competing, entry)
        self.times = sets.slots.times
        weights = weights[sets.order]
        self.of_interest = event[sets.order[sets.events]]
        self.at_risk = sets.intervals.totals(weights, exact=sets.intervals.subtracts)
        ending = weights[sets.events]
        self.own = sets.sum_events(ending * self.of_interest) / self.at_risk
        self.staying = 1 - sets.sum_events(ending) / self.at_risk
        self.staying[self.staying < _EVERYONE] = 0.0
        self.survival = np.cumprod(np.append(1.0, self.staying))
        self.risk = np.cumsum(np.append(0.0, self.survival[:-1] * self.own))
        self.risk[self.risk > 1 - _EVERYONE] = 1.0

    def influence(self, counts: Ints) -> Floats:
        """Return the derivative of each ``risk[counts]`` in each sorted row's weight: m-by-n."""
        sets = self.sets
        reached = (np.arange(len(self.times)) < counts[:, None]) / self.at_risk
        gain = reached * self.survival[:-1]
        later = self.risk[counts][:, None] - self.risk[1:]
        loss = reached * later / np.where(self.staying > 0, self.staying, np.inf)
        values = sets.intervals.integrals(loss * (1 - self.staying) - gain * self.own)
        values[:, sets.events] += sets.spread(gain) * self.of_interest - sets.spread(loss)
        return values
