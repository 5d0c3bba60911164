"""Risk sets from which the members of each event's own group are partly taken out."""

from __future__ import annotations

import numpy as np

from twophase._numerics.arrays import Floats, Ints
from twophase._numerics.intervals import Intervals
from twophase._numerics.risk_sets import RiskSets


class SwappedIntervals(Intervals):
    """The events for which each row is at risk, less a share of those in the row's own group."""

    def __init__(self, sets: RiskSets, groups: Ints, given_up: Floats) -> None:
        """Take each row's group, and the share that its members give up at each event."""
        whole = sets.event_intervals
        super().__init__(whole.first, whole.last, whole.count)
        stride = whole.count + 1
        keys = groups[sets.events] * stride + np.arange(whole.count)
        self._order = np.argsort(keys)
        first, last = (
            np.searchsorted(keys[self._order], groups * stride + end)
            for end in (whole.first, whole.last)
        )
        self._within, self._shares = Intervals(first, last, whole.count), given_up
        self._back = np.argsort(self._order)

    def totals(self, values: Floats, *, exact: bool = False) -> Floats:
        """For each event, sum the values of the rows at risk."""
        own = self._within.totals(values, exact=True).take(self._back, axis=-1)
        return super().totals(values, exact=exact) - own * self._shares

    def integrals(self, values: Floats, *, exact: bool = False) -> Floats:
        """For each row, sum the values of the events for which it is at risk."""
        own = (values * self._shares).take(self._order, axis=-1)
        return super().integrals(values, exact=exact) - self._within.integrals(own, exact=True)
