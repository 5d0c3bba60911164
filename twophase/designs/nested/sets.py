"""The sampled risk sets: drawn, declared member by member, or known only by their sizes."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from numbers import Real
from typing import Any

import numpy as np
import pandas as pd

from twophase._inputs.columns import Column, as_groups, as_indicator, check_frame
from twophase._inputs.subjects import Subjects, retyped_ids
from twophase._numerics.arrays import Bools, Floats, Ints, group_representatives
from twophase._numerics.eligibility import Eligibility
from twophase._numerics.incidence_sampling import draw_controls, positions_in_runs
from twophase._support.messages import check_count, counted, some
from twophase._support.storage import Stored
from twophase.designs.cells import by_stratum
from twophase.designs.cohort import CohortReader
from twophase.designs.nested.matching import MatchingRules

MAX_MEMBERS = 20_000_000


@dataclass(frozen=True, eq=False)
class SampledRiskSets(Stored):
    """The sets, and the counts of their pools (see ``MatchingRules``).

    Attributes
    ----------
    labels : each set's label.
    cases, case_sets : the subjects for whom controls were drawn, and the set of each.
    available, drawn : the number of eligible controls in each pool, and of those chosen.
    short : whether each set has fewer controls than were wanted.
    controls, control_sets : each control's subject and set; None where they are not known.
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


def plan_sets(
    rules: MatchingRules, cases: Ints, wanted: Ints
) -> tuple[SampledRiskSets, Eligibility]:
    """Give each case a set, with the ``wanted`` controls from each pool or as many as it has."""
    eligibility = rules.eligibility(cases)
    sets = np.arange(len(cases))
    available = _count_available(rules, eligibility, cases, sets)
    short = np.asarray((available < wanted).reshape(len(cases), -1).any(axis=1))
    drawn, labels = np.minimum(wanted, available), pd.RangeIndex(1, len(cases) + 1)
    return SampledRiskSets(rules, labels, cases, sets, available, drawn, short), eligibility


def _count_available(
    rules: MatchingRules, eligibility: Eligibility, cases: Ints, case_sets: Ints
) -> Ints:
    at_risk = np.rint(eligibility.totals(np.ones(eligibility.size))).astype(np.intp)
    return at_risk - np.bincount(rules.pools_of(case_sets, cases), minlength=len(at_risk))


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
    pools, controls = draw_controls(
        eligibility, row_order, np.repeat(plan.cases, levels), plan.drawn, plan.available, rng
    )
    return replace(plan, controls=controls, control_sets=pools // levels)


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


def read_sets(
    frame: pd.DataFrame, subjects: Subjects, rules: MatchingRules
) -> tuple[SampledRiskSets, Eligibility]:
    """Read declared sets, and refuse any that the rules could not have given."""
    labels, sets, members, is_case = _read_members(frame, subjects)

    def refuse(bad: Bools, problem: str) -> None:
        if bad.any():
            named = labels[np.unique(sets[bad])]
            who = subjects.describe(np.unique(members[bad]))
            raise ValueError(f"In {counted(len(named), 'set')} ({some(named)}), {who} {problem}.")

    doubled = pd.Index(sets * len(subjects) + members).duplicated()
    refuse(doubled, "appear twice. Remove the doubled rows")
    refuse(np.bincount(sets, is_case)[sets] == 0, "have no case. Remove such sets")
    refuse(is_case & ~rules.is_case[members], "are listed as cases but have no event in the data")
    repeated = np.bincount(members[is_case], minlength=len(subjects)) > 1
    refuse(is_case & repeated[members], "are the case of several sets. Merge those sets")
    cases, case_sets = members[is_case], sets[is_case]
    leaders = cases[group_representatives(case_sets, len(labels))]
    shared = (rules.event_times, rules.strata.codes, *(c.values for c in rules.calipers))
    differs = np.logical_or.reduce([values[members] != values[leaders[sets]] for values in shared])
    refuse(is_case & differs, "differ from the set's other cases in event time or matched values")

    lone = _cases_with_nobody_eligible(rules, cases)
    cases, leaders = np.append(cases, lone), np.append(leaders, lone)
    case_sets = np.append(case_sets, len(labels) + np.arange(len(lone)))
    eligibility = rules.eligibility(leaders)
    pools = rules.pools_of(sets, members)
    refuse(
        ~_is_eligible(eligibility, members, pools),
        "were not eligible as controls: a control is at risk at the case's time "
        "(entry < t <= exit), and meets match= and caliper=",
    )
    available = _count_available(rules, eligibility, cases, case_sets)
    drawn = np.bincount(pools[~is_case], minlength=len(available))
    totals = drawn.reshape(len(leaders), -1).sum(axis=1)
    short = totals < max(np.bincount(totals).argmax(), 1)
    controls = members[~is_case], sets[~is_case]
    labels = _with_new_labels(labels, subjects.ids[lone])
    found = SampledRiskSets(rules, labels, cases, case_sets, available, drawn, short, *controls)
    return found, eligibility


def _read_members(frame: pd.DataFrame, subjects: Subjects) -> tuple[pd.Index, Ints, Ints, Bools]:
    check_frame(frame, "sets")
    id_name: Any = "id" if "id" in frame.columns else subjects.id_name
    if not {"set", id_name, "case"} <= set(frame.columns):
        raise ValueError(f"sets needs the columns set, id and case; it has {some(frame.columns)}.")
    listed = Subjects.read(frame, id_name)
    numbers = subjects.ids.to_flat_index().get_indexer(listed.ids.to_flat_index())
    if (numbers < 0).any():
        advice = "" if subjects.id_name else " With no id=, the ids are the data's index."
        advice = retyped_ids(subjects.ids, listed.ids[numbers < 0]) or advice
        raise ValueError(f"sets lists {listed.describe(numbers < 0)} whom the data lacks.{advice}")
    groups = as_groups(listed.column(frame, "set", "sets"))
    is_case = as_indicator(listed.column(frame, "case", "sets"))
    return pd.Index(groups.labels), groups.codes, numbers[listed.codes], is_case


def _cases_with_nobody_eligible(rules: MatchingRules, listed: Ints) -> Ints:
    """Find the unlisted cases for whom no control could be drawn; other software drops them."""
    others = np.setdiff1d(np.flatnonzero(rules.is_case), listed, assume_unique=True)
    if not len(others):
        return others
    available = _count_available(rules, rules.eligibility(others), others, np.arange(len(others)))
    return others[~available.reshape(len(others), -1).any(axis=1)]


def _with_new_labels(labels: pd.Index, ids: pd.Index) -> pd.Index:
    if not len(ids):
        return labels
    if labels.dtype.kind == "i":
        return labels.append(pd.Index(labels.max() + 1 + np.arange(len(ids))))
    return labels.append(pd.Index([f"case {label}" for label in ids]))


def _is_eligible(eligibility: Eligibility, members: Ints, pools: Ints) -> Bools:
    pairs, rows = rows_of(members, eligibility.owners, eligibility.size)
    return np.bincount(pairs, eligibility.holds(rows, pools[pairs]), len(members)) > 0


def rows_of(members: Ints, owners: Ints, size: int) -> tuple[Ints, Ints]:
    """Pair each member, by its position, with every row that its subject owns."""
    counts = np.bincount(owners, minlength=size)
    pairs = np.repeat(np.arange(len(members)), counts[members])
    starts = (np.cumsum(counts) - counts)[members][pairs]
    return pairs, np.argsort(owners, kind="stable")[starts + positions_in_runs(counts[members])]
