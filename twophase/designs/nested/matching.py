"""The cohort's follow-up and the rules that say who may be whose control."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from numbers import Real
from typing import Any

import numpy as np

from twophase._inputs.columns import Column, Columns, Groups
from twophase._inputs.times import ROUNDING, FollowUp
from twophase._numerics.arrays import Bools, Floats, Ints
from twophase._numerics.eligibility import Condition, Eligibility
from twophase._storage.stored import Stored
from twophase.designs.cohort import CohortReader

MAX_CALIPERS = 5
MAX_LEVELS = 100


@dataclass(frozen=True, eq=False)
class Caliper(Stored, tag="caliper"):
    """Each subject's value of a column, and how far a control's may be from the case's."""

    name: str
    values: Floats
    half_width: float

    @cached_property
    def reach(self) -> float:
        """The half-width, widened by what rounding can do to a difference."""
        values = self.values
        with np.errstate(over="ignore"):
            single = (values.astype(np.float32) == values).all() and (values % 1).any()
        precision = np.finfo(np.float32).eps if single else 1e-14
        margin = float(precision) * np.abs(values).max() + ROUNDING * self.half_width
        return self.half_width + max(margin, 1e-300)


@dataclass(frozen=True, eq=False)
class MatchingRules(Stored, tag="matching rules"):
    """A set has one *pool* of eligible controls for each counter-matching level.

    Pool ``k * len(levels) + l`` is set k's at level l. With no counter-matching there is one level.

    Attributes
    ----------
    spells, owners : the rows of follow-up, and the subject of each.
    event_times : the time of each subject's first event; infinite for a non-case.
    strata, levels : each subject's matching stratum and counter-matching level.
    reuse, future_cases : whether an earlier set's control, and whether a case, may be a control.
    """

    spells: FollowUp
    owners: Ints
    event_times: Floats
    strata: Groups
    levels: Groups
    calipers: list[Caliper]
    reuse: bool = True
    future_cases: bool = True

    @classmethod
    def read(
        cls,
        reader: CohortReader,
        time: Column,
        event: Column,
        entry: Column | None,
        match: Columns | None,
        caliper: Mapping[str, float] | None,
        counter_match: Columns | None,
    ) -> MatchingRules:
        """Read the design's arguments, and record their columns in the reader."""
        subjects, data = reader.subjects, reader.data
        spells = FollowUp.read(
            None if entry is None else subjects.column(data, entry, "entry"),
            subjects.column(data, time, "time"),
            subjects.column(data, event, "event"),
        )
        if not subjects.one_row_each:
            spells.refuse_overlap(subjects.codes, subjects.ids)
        reader.last_time(time, "time")
        if entry is not None:
            reader.first_time(entry, "entry")
        if not reader.event(event, "event").any():
            raise ValueError(f"{reader.names['event']!r} marks no subject as a case.")
        event_times = subjects.reduce(np.where(spells.event, spells.exit, np.inf), np.minimum)
        strata, levels = (
            reader.groups(match, "match"),
            reader.groups(counter_match, "counter_match"),
        )
        if levels.names and not 2 <= len(levels) <= MAX_LEVELS:
            raise ValueError(
                f"counter_match needs 2 to {MAX_LEVELS} levels; {', '.join(levels.names)} has "
                f"{len(levels):,}. Group a continuous variable first."
            )
        calipers = _read_calipers(reader, caliper)
        return cls(spells, subjects.codes, event_times, strata, levels, calipers)

    def restricted(self, *, reuse: bool, future_cases: bool) -> MatchingRules:
        """Return these rules with the arguments that say who may serve as a control."""
        rules = replace(self, reuse=reuse, future_cases=future_cases)
        for name, allowed in rules.control_rules.items():
            if not isinstance(allowed, (bool, np.bool_)):
                raise TypeError(f"{name} must be True or False; got {allowed!r}.")
        return rules

    @cached_property
    def is_case(self) -> Bools:
        """Whether each subject has an event."""
        return np.isfinite(self.event_times)

    @property
    def control_rules(self) -> dict[str, bool]:
        """The arguments that say who may serve as a control."""
        return {"reuse": self.reuse, "future_cases": self.future_cases}

    @cached_property
    def may_serve(self) -> Bools:
        """Whether each subject may be a control at all."""
        return ~self.is_case | self.future_cases

    @property
    def is_matched(self) -> bool:
        """Whether a control must be anything more than at risk."""
        return bool(self.strata.names or self.calipers)

    @cached_property
    def entries(self) -> Floats:
        """Each subject's first entry time."""
        entries = np.zeros(len(self.event_times))
        if self.spells.entry is not None:
            entries[:] = np.inf
            np.minimum.at(entries, self.owners, self.spells.entry)
        return entries

    @property
    def has_late_entry(self) -> bool:
        """Whether anyone comes to be at risk after the first event, at entry or after a gap."""
        entry, exit = self.spells.entry, self.spells.exit
        if entry is None:
            return False
        order = np.lexsort((entry, self.owners))
        continues = (np.diff(self.owners[order]) == 0) & (entry[order[1:]] == exit[order[:-1]])
        return bool((entry[order][np.append(True, ~continues)] >= self.event_times.min()).any())

    def variables(self) -> dict[str, Any]:
        """Return each subject's value of every variable that was matched or counter-matched on."""
        near = {caliper.name: caliper.values for caliper in self.calipers}
        return self.strata.to_columns() | near | self.levels.to_columns()

    def unmatched(self) -> MatchingRules:
        """Return the rules under which everyone at risk is eligible."""
        everyone = Groups.single(len(self.event_times))
        return replace(self, strata=everyone, levels=everyone, calipers=[])

    def pools_of(self, sets: Ints, subjects: Ints) -> Ints:
        """Return the pool that each subject would be drawn from for the set beside it."""
        return sets * len(self.levels) + self.levels.codes[subjects]

    def count_eligible(
        self, eligibility: Eligibility, cases: Ints, case_pools: Ints, counts: Floats
    ) -> Floats:
        """For each pool, add up the ``counts`` of those who may be its controls."""
        counts = counts * self.may_serve
        totals = eligibility.totals(counts)
        return totals - np.bincount(case_pools, counts[cases], len(totals))

    def eligibility(self, cases: Ints, among: Ints | None = None) -> Eligibility:
        """Relate the subjects, or those ``among``, to the pools of a set for each of ``cases``.

        This is who is at risk and matched, a set's own case included. The last condition is time.
        """
        spells, subjects, owners = self.spells, self.owners, self.owners
        size, level_count = len(self.event_times), len(self.levels)
        if among is not None:
            places = np.full(size, -1)
            places[among] = np.arange(len(among))
            rows = np.flatnonzero(places[subjects] >= 0)
            spells, subjects, size = spells.take(rows), subjects[rows], len(among)
            owners = places[subjects]
        cells = self.pools_of(self.strata.codes[subjects], subjects)
        pool_cells = (self.strata.codes[cases, None] * level_count + np.arange(level_count)).ravel()
        cases = np.repeat(cases, level_count)
        ranges: list[tuple[Floats, Floats | None, Floats]] = [
            (c.values[cases], c.values[subjects] - c.reach, c.values[subjects] + c.reach)
            for c in self.calipers
        ]
        ranges.append((self.event_times[cases], spells.entry, spells.exit))
        conditions = [Condition.between(pool_cells, v, cells, low, high) for v, low, high in ranges]
        return Eligibility(conditions, owners, size, keep=among is not None)


def _read_calipers(reader: CohortReader, caliper: Mapping[str, float] | None) -> list[Caliper]:
    if caliper is None:
        return []
    if not isinstance(caliper, Mapping):
        raise TypeError("caliper must map each column to a half-width, as in {'age': 2}.")
    if len(caliper) > MAX_CALIPERS:
        raise ValueError(f"There are {len(caliper)} calipers; the limit is {MAX_CALIPERS}.")
    calipers: list[Caliper] = []
    for name, half_width in caliper.items():
        if not (isinstance(half_width, Real) and 0 <= float(half_width) < np.inf):
            raise ValueError(
                f"The caliper of {name!r} must be a half-width, 0 or more; got {half_width!r}."
            )
        values = reader.numbers(name, "caliper")
        if not np.isfinite(values).all():
            who = reader.subjects.describe(~np.isfinite(values))
            raise ValueError(
                f"{name!r} is missing or infinite for {who}. A caliper needs everyone's value."
            )
        calipers.append(Caliper(str(name), values, float(half_width)))
    return calipers
