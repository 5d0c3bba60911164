"""The weighted Aalen-Johansen estimate of a cumulative incidence, and its influence values.

At each event time let a be the weighted share of those at risk who have the event of interest, and
h the share who have any event. The risk grows by a times the product of the earlier 1 - h. With no
competing event it is one minus the Kaplan-Meier estimate.
"""

from __future__ import annotations

import numpy as np

from twophase._numerics.arrays import Bools, Floats, Ints
from twophase._numerics.intervals import Intervals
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
        values[:, sets.events] += sets.by_event(gain) * self.of_interest - sets.by_event(loss)
        return values

    def sums_of_squares(self) -> Floats:
        """Return the sum over the rows of the squared ``influence`` on every ``risk``, in O(n).

        A row's influence on ``risk[k]`` is ``a + b risk[k]``. The pair (a, b) follows one running
        sum from the row's entry, and is fixed once the row has left.
        """
        sets, risk, count = self.sets, self.risk, len(self.risk)
        first, last = sets.intervals.first, sets.intervals.last
        gain = self.survival[:-1] / self.at_risk
        loss = np.array([-risk[1:], np.ones(count - 1)])
        loss /= self.at_risk * np.where(self.staying > 0, self.staying, np.inf)
        steps = loss * (1 - self.staying)
        steps[0] -= gain * self.own
        running = np.cumsum(np.pad(steps, ((0, 0), (1, 0))), axis=1)
        entered = running[:, first]
        final = running[:, last] - entered
        final[:, sets.events] -= sets.by_event(loss)
        final[0, sets.events] += sets.by_event(gain) * self.of_interest

        def squares(rows: Intervals, a: Floats, b: Floats) -> Floats:
            sums = rows.totals(np.array([a * a, 2 * a * b, b * b]))
            return sums[0] + risk * (sums[1] + risk * sums[2])

        present, gone = Intervals(first, last, count), Intervals(last, 0 * last + count, count)
        number, a, b = present.totals(np.array([np.ones(len(first)), *entered]))
        now = running[0] + risk * running[1]
        total = now * (number * now - 2 * (a + risk * b)) + squares(present, *entered)
        return np.where((risk > 0) & (risk < 1), total + squares(gone, *final), 0.0)
