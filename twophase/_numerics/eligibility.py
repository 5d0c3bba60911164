"""Which subjects are eligible for which pools of controls, without a subjects-by-pools matrix.

Each condition (being at risk, being within a caliper) makes a row eligible for a run of pools in
that condition's own order. One condition is one ``Intervals``. With more, each run is cut into
aligned blocks whose sizes are powers of two, and the next condition is a run within each block.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from twophase._numerics.arrays import Bools, Floats, Ints, group_sums
from twophase._numerics.intervals import Intervals
from twophase._numerics.risk_sets import Slots


@dataclass(frozen=True)
class Condition:
    """A row meets it for the pools with ``first <= places < last``."""

    places: Ints
    first: Ints
    last: Ints

    @classmethod
    def between(
        cls, pool_cells: Ints, values: Floats, cells: Ints, low: Floats | None, high: Floats
    ) -> Condition:
        """Give each row the pools of its own cell whose values are in ``(low, high]``."""
        order = np.lexsort((values, pool_cells))
        slots = Slots(values[order], pool_cells[order])
        strata = cells if cells.any() or pool_cells.any() else None
        if low is None:
            first = np.searchsorted(slots.strata, np.arange(cells.max() + 1))[cells]
        else:
            first = slots.after(low, strata)
        return cls(_inverse(order), first, slots.after(high, strata))

    def holds(self, rows: Ints, pools: Ints) -> Bools:
        """Say whether each row meets the condition for the pool beside it."""
        places = self.places[pools]
        return (self.first[rows] <= places) & (places < self.last[rows])


@dataclass(frozen=True)
class _Piece:
    """Rows, each of a subject in ``owners``, that cover runs of the pools in ``order``."""

    owners: Ints
    order: Ints
    runs: Intervals


class Eligibility:
    """Rows of ``size`` subjects, of which no two of one subject are eligible for the same pool.

    Values have the subjects, or the pools, on their last axis. ``keep`` holds the blocks in
    memory between calls, which suits a sample but not a cohort.
    """

    def __init__(
        self, conditions: Sequence[Condition], owners: Ints, size: int, *, keep: bool = False
    ) -> None:
        self.conditions, self.owners, self.size = conditions, owners, size
        self.pool_count = len(conditions[0].places)
        self._kept: list[_Piece] | None = None
        if keep or len(conditions) == 1:
            self._kept = list(self._pieces())

    def holds(self, rows: Ints, pools: Ints) -> Bools:
        """Say whether each row is eligible for the pool beside it."""
        return np.logical_and.reduce([each.holds(rows, pools) for each in self.conditions])

    def totals(self, values: Floats) -> Floats:
        """For each pool, sum the values of the subjects who are eligible for it."""
        totals = np.zeros((*values.shape[:-1], self.pool_count))
        for piece in self._pieces():
            totals[..., piece.order] += piece.runs.totals(values.take(piece.owners, axis=-1))
        return totals

    def integrals(self, values: Floats) -> Floats:
        """For each subject, sum the values of the pools that the subject is eligible for."""
        sums = np.zeros((*values.shape[:-1], self.size))
        for piece in self._pieces():
            by_row = piece.runs.integrals(values.take(piece.order, axis=-1))
            sums += group_sums(piece.owners, by_row.T, self.size).T
        return sums

    def choose_pools(self, chances: Floats, rng: np.random.Generator) -> Ints:
        """Choose one of each subject's pools in proportion to ``chances``; -1 if there is none."""
        chosen, earliest = np.full(self.size, -1), np.full(self.size, np.inf)
        for piece in self._pieces():
            running = np.append(0.0, np.cumsum(chances[piece.order]))
            low, high = running[piece.runs.first], running[piece.runs.last]
            live = np.flatnonzero(high > low)
            owners, low, mass = piece.owners[live], low[live], (high - low)[live]
            # Of exponential clocks, each rings first in proportion to its rate.
            clocks = rng.standard_exponential(len(live)) / mass
            np.minimum.at(earliest, owners, clocks)
            won = clocks == earliest[owners]
            slots = np.searchsorted(running, low + mass * rng.random(len(live)), side="right") - 1
            chosen[owners[won]] = piece.order[np.minimum(slots[won], self.pool_count - 1)]
        return chosen

    def _pieces(self) -> Iterable[_Piece]:
        if self._kept is not None:
            return self._kept
        condition = self.conditions[0]
        rows = np.arange(len(self.owners))
        return self._split(1, rows, condition.places, condition.first, condition.last)

    def _split(
        self, done: int, rows: Ints, places: Ints, first: Ints, last: Ints
    ) -> Iterator[_Piece]:
        """Cut up runs that meet the first ``done`` conditions, by the remaining ones."""
        count = self.pool_count
        while (live := first < last).any():
            rows, first, last = rows[live], first[live], last[live]
            if done == len(self.conditions):
                yield _Piece(self.owners[rows], _inverse(places), Intervals(first, last, count))
                return
            left, right = first & 1 == 1, last & 1 == 1
            ends = np.concatenate([rows[left], rows[right]])
            blocks = np.concatenate([first[left], last[right] - 1]) * count
            condition = self.conditions[done]
            keys = places * count + condition.places
            order = np.argsort(keys)
            inner = (
                np.searchsorted(keys[order], blocks + bound[ends])
                for bound in (condition.first, condition.last)
            )
            yield from self._split(done + 1, ends, _inverse(order), *inner)
            places, first, last = places >> 1, (first + 1) >> 1, last >> 1


def _inverse(order: Ints) -> Ints:
    places = np.empty_like(order)
    places[order] = np.arange(len(order))
    return places
