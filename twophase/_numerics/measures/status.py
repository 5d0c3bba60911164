"""The share of the cohort that each row stands for, among those whose outcome is known.

A survival outcome at time t is known for a *case*, who has an event by t, and a *survivor*, who is
under observation just after t. With Y the weight at risk and S the weighted product-limit estimate,
a case at T has the mass w S(T-) / Y(T), and a survivor w S(t) / Y(t+). This undoes both censoring
and delayed entry. Without delayed entry it is weighting by the inverse Kaplan-Meier probability of
not being censored.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import Protocol

import numpy as np

from twophase._numerics.arrays import Bools, Floats, Ints, group_sums
from twophase._numerics.intervals import Intervals
from twophase._numerics.measures.linearized import Linearized

_NOBODY = 1e-9  # a share of the risk set that is left over from rounding


class Status:
    """Known outcomes, with each row's ``mass``: its weight times its ``unit``.

    This class is for an outcome that is known in every row.
    """

    def __init__(self, is_case: Bools, weights: Floats, unit: Floats | None = None) -> None:
        self.is_case, self.weights = is_case, weights
        self.unit = np.full(len(weights), 1 / weights.sum()) if unit is None else unit
        self.mass = weights * self.unit

    def through_unit(self, on_log_unit: Floats) -> Floats:
        """Turn a statistic's derivatives in the log of each ``unit`` into those in the weights."""
        return -on_log_unit.sum() * self.unit

    def influence(self, on_mass: Floats) -> Floats:
        """Turn a statistic's derivatives in the masses into those in the weights."""
        return on_mass * self.unit + self.through_unit(on_mass * self.mass)

    def mean(self, values: Floats | Bools) -> Linearized:
        """Estimate the cohort's mean of something that is known wherever the outcome is."""
        return Linearized(float(self.mass @ values), self.influence(values.astype(np.float64)))


@dataclass(frozen=True)
class Window:
    """Rows in the period ``(start, stop]``, whose K event times are followed by a slot for its end.

    Attributes
    ----------
    times : the event times.
    cover : the slots at which each row is at risk.
    slot : a case's own slot, K for a survivor, and K + 1 for a row whose outcome is not known.
    ends_follow_up : whether nobody is followed past ``stop``. Those censored there are then the
        survivors.
    """

    start: float
    stop: float
    times: Floats
    cover: Intervals
    slot: Ints
    ends_follow_up: bool

    @property
    def is_case(self) -> Bools:
        """Whether each row ends in an event in the period."""
        return self.slot < len(self.times)


class Windows:
    """The periods that open at ``start``. A negative ``start`` lets an event at time 0 count."""

    def __init__(self, entry: Floats | None, exit: Floats, event: Bools, start: float) -> None:
        self.entry, self.exit, self.event, self.start = entry, exit, event & (exit > start), start
        self.times = np.unique(exit[self.event])
        self.by_exit = np.searchsorted(self.times, exit, side="right")
        self.by_entry = None if entry is None else np.searchsorted(self.times, entry, side="right")

    def until(self, stop: float) -> Window:
        """Place the rows in the period that ends at ``stop``."""
        exit, count = self.exit, int(np.searchsorted(self.times, stop, side="right"))
        ends_follow_up = bool(exit.max() <= stop)
        outlasts = (exit == stop) & ~self.event if ends_follow_up else exit > stop
        last = np.minimum(self.by_exit, count) + outlasts
        first = np.zeros_like(last)
        if self.entry is not None and self.by_entry is not None:
            first = np.minimum(self.by_entry, count) + (self.entry > stop)
        known = (self.event & (exit <= stop)) | (outlasts & (first <= count))
        slot, cover = np.where(known, last - 1, count + 1), Intervals(first, last, count + 1)
        return Window(self.start, stop, self.times[:count], cover, slot, ends_follow_up)


class Cover(Protocol):
    """Sums over the rows at risk at each slot, and over the slots of each row."""

    def totals(self, values: Floats) -> Floats:
        """For each slot, sum the values of the rows that cover it."""

    def integrals(self, values: Floats) -> Floats:
        """For each row, sum the values of the slots that it covers."""


class ProductLimit(Status):
    """Masses from the weighted product-limit estimate.

    Where rows count for more as time passes, ``cover`` sums them so, and ``growth`` is each row's
    factor at its own slot.

    Attributes
    ----------
    exhausted : the slots at which everyone at risk has an event.
    """

    def __init__(
        self,
        window: Window,
        weights: Floats,
        cover: Cover | None = None,
        growth: Floats | float = 1.0,
    ) -> None:
        self.window, self.cover, self.growth = window, cover or window.cover, growth
        known = self._by_slot(weights * growth)
        self.at_risk = np.where(known > 0, self.cover.totals(weights), np.inf)
        self.hazard = np.minimum(known / self.at_risk, 1.0)
        self.exhausted = np.flatnonzero(self.hazard[:-1] > 1 - _NOBODY)
        survival = np.cumprod(np.append(1.0, 1 - self.hazard[:-1]))
        unit = np.append(survival / self.at_risk, 0.0)[window.slot] * growth
        super().__init__(window.is_case, weights, unit)

    def _by_slot(self, values: Floats) -> Floats:
        return group_sums(self.window.slot, values, len(self.window.times) + 2)[:-1]

    def through_counts(self, on_log_unit: Floats) -> tuple[Floats, Floats]:
        """Return the derivatives in the weight of each row's own event, and in each slot's total."""
        own = self._by_slot(on_log_unit)
        later = np.append(np.cumsum(own[:0:-1])[::-1], 0.0)
        on_events = -later / (self.at_risk * np.maximum(1 - self.hazard, _NOBODY))
        on_totals = -on_events * self.hazard - own / self.at_risk
        return np.append(on_events, 0.0)[self.window.slot] * self.growth, on_totals

    def through_unit(self, on_log_unit: Floats) -> Floats:
        """Turn a statistic's derivatives in the log of each ``unit`` into those in the weights."""
        on_events, on_totals = self.through_counts(on_log_unit)
        return on_events + self.cover.integrals(on_totals)
