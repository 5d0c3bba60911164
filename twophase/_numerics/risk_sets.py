"""Who is at risk at each event time."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from twophase._numerics.arrays import Bools, Floats, Ints
from twophase._numerics.intervals import Intervals


@dataclass(frozen=True)
class Slots:
    """The distinct event times of each stratum, in order of stratum and then of time."""

    times: Floats
    strata: Ints

    def __len__(self) -> int:
        return len(self.times)

    def after(self, times: Floats, strata: Ints | None = None) -> Ints:
        """Return the first slot that is later than each time in its stratum, or the next stratum's."""
        if strata is None:
            return np.searchsorted(self.times, times, side="right")
        distinct, ranks = np.unique(self.times, return_inverse=True)
        stride = len(distinct) + 1
        wanted = strata * stride + np.searchsorted(distinct, times, side="right")
        return np.searchsorted(self.strata * stride + ranks, wanted)


@dataclass(frozen=True)
class Ties:
    """Tied events: their numbers among the events, their rows, and each group's start and size."""

    events: Ints
    rows: Ints
    starts: Ints
    sizes: Ints

    def totals(self, values: Floats) -> Floats:
        """Give each tied event (on the last axis) the sum of its group's values."""
        return np.add.reduceat(values, self.starts, -1).repeat(self.sizes, -1)


def _run_starts(values: Ints) -> Ints:
    opens = np.ones(len(values), dtype=bool)
    np.not_equal(values[1:], values[:-1], out=opens[1:])
    return opens.nonzero()[0]


@dataclass(frozen=True)
class RiskSets:
    """Rows sorted by stratum and exit time. A row is at risk at t when ``entry < t <= exit``.

    Attributes
    ----------
    order : the original position of each sorted row. Everything else refers to sorted rows.
    slots : the K event times.
    intervals : the slots at which each row is at risk.
    events : the D rows that end in an event, in order.
    event_slots : the slot of each event.
    tie_starts : the first event of each slot.
    """

    order: Ints
    slots: Slots
    intervals: Intervals
    events: Ints
    event_slots: Ints
    tie_starts: Ints

    @classmethod
    def build(
        cls, exit: Floats, event: Bools, entry: Floats | None = None, strata: Ints | None = None
    ) -> RiskSets:
        """Sort the rows. With no ``entry``, rows are at risk from time 0 inclusive."""
        order = np.argsort(exit)
        if strata is not None:
            # A stable sort of small integers is a radix sort.
            codes = strata.astype(np.min_scalar_type(strata.max()))[order]
            order = order[np.argsort(codes, kind="stable")]
            strata = strata[order]
        exit = exit[order]
        opens_run = np.ones(len(exit), dtype=bool)
        opens_run[1:] = exit[1:] != exit[:-1]
        if strata is not None:
            opens_run[1:] |= strata[1:] != strata[:-1]
        runs = opens_run.cumsum()
        events = event[order].nonzero()[0]
        has_event = np.zeros(runs[-1] + 1, dtype=bool)
        has_event[runs[events]] = True
        last = has_event.cumsum()[runs]
        event_slots = last[events] - 1
        tie_starts = _run_starts(event_slots)
        leaders = events[tie_starts]
        slots = Slots(exit[leaders], np.zeros_like(leaders) if strata is None else strata[leaders])
        if entry is not None:
            first = slots.after(entry[order], strata)
        elif strata is not None:
            first = np.searchsorted(slots.strata, np.arange(strata[-1] + 1))[strata]
        else:
            first = np.zeros_like(last)
        return cls(
            order, slots, Intervals(first, last, len(slots)), events, event_slots, tie_starts
        )

    @property
    def has_ties(self) -> bool:
        """Whether any slot has several events."""
        return len(self.events) > len(self.slots)

    @cached_property
    def event_intervals(self) -> Intervals:
        """The events, rather than the slots, for which each row is at risk."""
        if not self.has_ties:
            return self.intervals
        bounds = np.append(self.tie_starts, len(self.events))
        first = bounds[self.intervals.first] if self.intervals.subtracts else self.intervals.first
        return Intervals(first, bounds[self.intervals.last], len(self.events))

    @cached_property
    def ties(self) -> Ties:
        """The events that share their slot."""
        events = np.flatnonzero(np.bincount(self.event_slots)[self.event_slots] > 1)
        starts = _run_starts(self.event_slots[events])
        return Ties(events, self.events[events], starts, np.diff(starts, append=len(events)))

    def sum_events(self, values: Floats) -> Floats:
        """Add up a value per event (on the last axis) within each slot."""
        return np.add.reduceat(values, self.tie_starts, axis=-1) if self.has_ties else values

    def by_event(self, values: Floats) -> Floats:
        """Repeat a value per slot (on the last axis) for each of its events."""
        return values.take(self.event_slots, axis=-1) if self.has_ties else values
