"""The sampled risk sets: drawn, declared member by member, or known only by their sizes."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from numbers import Real
from typing import Any

import numpy as np
import pandas as pd

from twophase._inputs.columns import Column
from twophase._inputs.not_a_column import NotAColumn
from twophase._numerics.arrays import Bools, Floats, Ints, group_representatives
from twophase._numerics.eligibility import Eligibility
from twophase._numerics.incidence_sampling import draw_controls, positions_in_runs
from twophase._numerics.successive_sampling import Depletion, Turns, deplete, draw_in_turn
from twophase._storage.stored import Stored
from twophase._support.messages import check_count, counted, some
from twophase.designs.cells import by_stratum
from twophase.designs.cohort import CohortReader
from twophase.designs.nested.matching import MatchingRules

MAX_MEMBERS = 20_000_000


@dataclass(frozen=True, eq=False)
class SampledRiskSets(Stored, NotAColumn, tag="risk sets"):
    """The sets, and the counts of their pools (see ``MatchingRules``).

    Attributes
    ----------
    labels : each set's label.
    cases, case_sets : the subjects for whom controls were drawn, and the set of each.
    available, drawn : the number of eligible controls in each pool, and of those chosen. Earlier
        sets' controls count as available, even if they may not be reused.
    short : whether each set has fewer controls than were wanted.
    controls, control_sets : each control's subject and set; None where they are not known.
    shortfall : how many more controls each pool would have given, had they not been used before.
    """

    rules: MatchingRules
    labels: pd.Index
    cases: Ints
    case_sets: Ints
    available: Ints
    drawn: Ints
    short: Bools
    controls: Ints | None = None
    control_sets: Ints | None = None
    shortfall: Ints | int = 0

    _as_column = "For the members of the sets, use design.sets."

    def __len__(self) -> int:
        return len(self.labels)

    @cached_property
    def leaders(self) -> Ints:
        """A case of each set."""
        return self.cases[group_representatives(self.case_sets, len(self))]

    @property
    def times(self) -> Floats:
        """Each set's time."""
        return self.rules.event_times[self.leaders]

    @cached_property
    def case_pools(self) -> Ints:
        """The pool at each case's own level."""
        return self.rules.pools_of(self.case_sets, self.cases)

    @cached_property
    def at_risk(self) -> Ints:
        """The number at risk in each pool, the set's own cases included."""
        return self.available + np.bincount(self.case_pools, minlength=len(self.available))

    @property
    def sizes(self) -> Ints:
        """The number of the set's members from each pool, its cases included."""
        return self.at_risk - self.available + self.drawn

    @property
    def planned(self) -> Ints:
        """The number that each pool gives unless it runs out."""
        return self.drawn + self.shortfall

    def by_set(self, values: Any) -> Any:
        """Arrange a value per pool as sets by levels."""
        return values.reshape(len(self), -1)

    def members(self) -> tuple[Ints, Ints, Bools]:
        """Return each member's set, subject and role, in order of set and with the cases first."""
        assert self.controls is not None
        assert self.control_sets is not None
        sets = np.concatenate([self.case_sets, self.control_sets])
        order = np.argsort(sets, kind="stable")
        subjects = np.concatenate([self.cases, self.controls])
        return sets[order], subjects[order], order < len(self.cases)

    def turns(
        self, eligibility: Eligibility, among: Ints | None = None, rows: Ints | None = None
    ) -> Turns:
        """Put the pools in the order of their times, with ties in that of the sets.

        ``eligibility`` is of the subjects ``among``, or of all. ``rows`` gives its rows an order.
        """
        own_pools, may_serve = np.full(len(self.rules.is_case), -1), self.rules.may_serve
        own_pools[self.cases] = self.case_pools
        if among is not None:
            own_pools, may_serve = own_pools[among], may_serve[among]
        if rows is None:
            rows = np.argsort(eligibility.owners, kind="stable")
        return Turns(eligibility, rows[may_serve[eligibility.owners[rows]]], own_pools)

    @cached_property
    def depletion(self) -> Depletion:
        """The chances of selection, where a control serves once."""
        return deplete(
            self.turns(self.rules.eligibility(self.leaders)), self.planned, self.available
        )

    def count_unused(self) -> Ints:
        """Count those whom each pool had to choose from at its turn."""
        return self.available if self.rules.reuse else self.available - self.count_used()

    def count_used(self) -> Ints:
        """Count the earlier sets' controls among each pool's available, where none serves twice."""
        assert self.controls is not None
        assert self.control_sets is not None
        rules = self.rules
        if not len(self.controls):
            return np.zeros_like(self.drawn)
        order = np.argsort(self.controls)
        controls = self.controls[order]
        at_risk = rules.eligibility(self.leaders, controls)
        *calipers, time = at_risk.conditions
        turns = np.full(len(rules.is_case), len(self.drawn))
        turns[controls] = time.places[rules.pools_of(self.control_sets[order], controls)]
        later = replace(time, first=np.maximum(time.first, turns[controls][at_risk.owners] + 1))
        used = Eligibility([*calipers, later], at_risk.owners, len(controls))
        own = self.case_pools[turns[self.cases] < time.places[self.case_pools]]
        totals = np.rint(used.totals(np.ones(len(controls)))).astype(np.intp)
        return totals - np.bincount(own, minlength=len(totals))


def plan_sets(
    rules: MatchingRules, cases: Ints, wanted: Ints
) -> tuple[SampledRiskSets, Eligibility]:
    """Give each case a set, with the ``wanted`` controls from each pool or as many as it has."""
    eligibility = rules.eligibility(cases)
    sets = np.arange(len(cases))
    available = count_available(rules, eligibility, cases, sets)
    short = np.asarray((available < wanted).reshape(len(cases), -1).any(axis=1))
    drawn, labels = np.minimum(wanted, available), pd.RangeIndex(1, len(cases) + 1)
    return SampledRiskSets(rules, labels, cases, sets, available, drawn, short), eligibility


def count_available(
    rules: MatchingRules, eligibility: Eligibility, cases: Ints, case_sets: Ints
) -> Ints:
    """Count the eligible controls of each pool."""
    pools, everyone = rules.pools_of(case_sets, cases), np.ones(eligibility.size)
    return np.rint(rules.count_eligible(eligibility, cases, pools, everyone)).astype(np.intp)


def fill_sets(
    plan: SampledRiskSets, eligibility: Eligibility, id_order: Ints, rng: np.random.Generator
) -> SampledRiskSets:
    """Draw the controls."""
    if plan.drawn.sum() > MAX_MEMBERS:
        raise ValueError(
            f"The sets would hold {plan.drawn.sum():,} controls; the limit is {MAX_MEMBERS:,}."
        )
    rules, levels = plan.rules, len(plan.rules.levels)
    row_order = id_order
    if len(rules.owners) > len(id_order):
        row_order = np.lexsort((rules.spells.exit, np.argsort(id_order)[rules.owners]))
    if rules.reuse:
        rows, cases = row_order[rules.may_serve[rules.owners[row_order]]], plan.cases.repeat(levels)
        pools, controls = draw_controls(eligibility, rows, cases, plan.drawn, plan.available, rng)
    else:
        pools, controls = draw_in_turn(plan.turns(eligibility, rows=row_order), plan.drawn, rng)
        drawn = np.bincount(pools, minlength=len(plan.drawn))
        ran_out = plan.by_set(drawn < plan.drawn).any(axis=1)
        plan = replace(plan, drawn=drawn, short=plan.short | ran_out, shortfall=plan.drawn - drawn)
    return replace(plan, controls=controls, control_sets=pools // levels)


def marked_cases(reader: CohortReader, rules: MatchingRules, cases: Column | None) -> Bools:
    """Read which cases are given a set."""
    if cases is None:
        return rules.is_case
    marked = reader.event(cases, "cases") & rules.is_case
    if not marked.any():
        raise ValueError(f"cases={reader.names['cases']!r} marks no subject with an event.")
    return marked


def number_of_cases(cases: Any, total: int) -> int:
    """Read how many cases are chosen at random, from a number or a fraction."""
    if isinstance(cases, (float, np.floating)) and 0 < cases <= 1:
        return max(1, round(float(cases) * total))
    if check_count("cases", cases) > total:
        raise ValueError(f"cases is {cases:,}, but the cohort has {counted(total, 'case')}.")
    return int(cases)


def wanted_controls(
    reader: CohortReader,
    rules: MatchingRules,
    cases: Ints,
    controls_per_case: int | Column | None,
    per_level: int | Mapping[Any, int] | None,
) -> Ints:
    """Read the number of controls that each pool is to give."""
    levels = rules.levels
    if per_level is not None:
        if not levels.names:
            raise ValueError("per_level is for counter-matching; give counter_match= too.")
        mapped = isinstance(per_level, (Mapping, pd.Series))
        given = by_stratum(per_level, levels, "per_level") if mapped else [per_level] * len(levels)
        members = np.tile([_bounded("per_level", count) for count in given], len(cases))
    else:
        sizes = _read_controls(reader, cases, controls_per_case) + 1
        if (sizes % len(levels)).any():
            raise ValueError(
                f"A set of {some(np.unique(sizes[sizes % len(levels) > 0]))} cannot be shared "
                f"equally among the {len(levels)} levels of {', '.join(levels.names)}. Use "
                f"controls_per_case={len(levels) - 1}, or give per_level=."
            )
        members = np.repeat(sizes // len(levels), len(levels))
    members[rules.pools_of(np.arange(len(cases)), cases)] -= 1
    return members


def _bounded(name: str, count: Any) -> int:
    return min(check_count(name, count), MAX_MEMBERS)


def _read_controls(reader: CohortReader, cases: Ints, spec: int | Column | None) -> Ints:
    if spec is None or isinstance(spec, (Real, int)):
        return np.full(len(cases), _bounded("controls_per_case", spec))
    counts = reader.numbers(spec, "controls_per_case")[cases]
    invalid = ~((counts >= 0) & (np.floor(counts) == counts))
    if invalid.any():
        raise ValueError(
            f"{reader.names['controls_per_case']!r} must be a whole number for each case, but is "
            f"{some(counts[invalid])} for {reader.subjects.describe(cases[invalid])}."
        )
    return np.minimum(counts, MAX_MEMBERS).astype(np.intp)


def rows_of(members: Ints, owners: Ints, size: int) -> tuple[Ints, Ints]:
    """Pair each member, by its position, with every row that its subject owns."""
    counts = np.bincount(owners, minlength=size)
    pairs = np.repeat(np.arange(len(members)), counts[members])
    starts = (np.cumsum(counts) - counts)[members][pairs]
    return pairs, np.argsort(owners, kind="stable")[starts + positions_in_runs(counts[members])]
