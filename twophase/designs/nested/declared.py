"""Reading the sets of an existing study, and checking them against its rules."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd

from twophase._inputs.columns import as_groups, as_indicator, check_frame
from twophase._inputs.subjects import Subjects, retyped_ids
from twophase._numerics.arrays import Bools, Ints, group_representatives
from twophase._numerics.eligibility import Eligibility
from twophase._support.messages import counted, some
from twophase.designs.nested.matching import MatchingRules
from twophase.designs.nested.sets import SampledRiskSets, count_available, rows_of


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

    advice = "Correct the sets, or leave that argument out"
    if not rules.reuse:
        reused = np.bincount(members[~is_case], minlength=len(subjects))[members] > 1
        refuse(~is_case & reused, f"are controls more than once, against reuse=False. {advice}")
    barred = ~is_case & ~rules.may_serve[members]
    refuse(barred, f"are controls who have an event, against future_cases=False. {advice}")

    def with_empty_sets(others: Ints) -> tuple[SampledRiskSets, Eligibility]:
        """Add a set with no control for each of some unlisted cases."""
        eligibility = rules.eligibility(np.append(leaders, others))
        numbers = np.append(case_sets, len(labels) + np.arange(len(others)))
        every = np.append(cases, others), numbers
        available = count_available(rules, eligibility, *every)
        drawn = np.bincount(pools[~is_case], minlength=len(available))
        totals = drawn.reshape(-1, len(rules.levels)).sum(axis=1)
        short = totals < max(np.bincount(totals).argmax(), 1)
        controls = members[~is_case], sets[~is_case]
        names = _with_new_labels(labels, subjects.ids[others])
        found = SampledRiskSets(rules, names, *every, available, drawn, short, *controls)
        return found, eligibility

    pools = rules.pools_of(sets, members)
    unlisted = np.setdiff1d(np.flatnonzero(rules.is_case), cases, assume_unique=True)
    found, eligibility = with_empty_sets(unlisted)
    refuse(
        ~_is_eligible(eligibility, members, pools),
        "were not eligible as controls: a control is at risk at the case's time "
        "(entry < t <= exit), and meets match= and caliper=",
    )
    if len(unlisted):  # other software drops the cases for whom no control could be drawn
        has_unused = found.by_set(found.count_unused())[len(labels) :].any(axis=1)
        found, eligibility = with_empty_sets(unlisted[~has_unused])
    return (found if rules.reuse else replace(found, shortfall=_shortfall(found))), eligibility


def _shortfall(sets: SampledRiskSets) -> Ints:
    """Take a pool that ran out to have wanted as many members a case as is usual at its level."""
    ran_out, sizes = sets.by_set(sets.count_unused() == sets.drawn), sets.by_set(sets.sizes)
    cases = np.bincount(sets.case_sets)[:, None]
    usual = [
        each.max() if out.all() else np.median(each[~out])
        for each, out in zip((sizes / cases).T, ran_out.T, strict=True)
    ]
    missing = (ran_out * (np.rint(cases * usual) - sizes)).ravel().astype(np.intp)
    return missing.clip(0, sets.available - sets.drawn)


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


def _with_new_labels(labels: pd.Index, ids: pd.Index) -> pd.Index:
    if not len(ids):
        return labels
    if labels.dtype.kind == "i":
        return labels.append(pd.Index(labels.max() + 1 + np.arange(len(ids))))
    return labels.append(pd.Index([f"case {label}" for label in ids]))


def _is_eligible(eligibility: Eligibility, members: Ints, pools: Ints) -> Bools:
    pairs, rows = rows_of(members, eligibility.owners, eligibility.size)
    return np.bincount(pairs, eligibility.holds(rows, pools[pairs]), len(members)) > 0
