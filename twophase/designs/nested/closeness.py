"""Whether the members of a set are more alike, or less, than the declared rules make them."""

from __future__ import annotations

from dataclasses import dataclass, replace

import numpy as np
import pandas as pd

from twophase._inputs.columns import holds_numbers
from twophase._numerics.arrays import Bools, Floats, Ints
from twophase._support.messages import some
from twophase.designs.nested.sets import SampledRiskSets, fill_sets
from twophase.diagnostics.findings import Finding

_COMPARED_SETS = 500
_UNLIKE_SETS = 25  # redrawn sets unlike every declared one; by chance, about 2**-25


@dataclass(frozen=True)
class Closeness:
    """The members of some sets, and of sets drawn again by the same rules, and where each set starts."""

    declared: tuple[Ints, Ints]
    by_chance: tuple[Ints, Ints]

    @classmethod
    def of(cls, sets: SampledRiskSets) -> Closeness | None:
        """Draw the sets again; None if they are not known, or too few to judge."""
        filled = sets.by_set(sets.drawn).any(axis=1)
        compared = filled & (np.cumsum(filled) <= _COMPARED_SETS)
        if sets.controls is None or compared.sum() < _UNLIKE_SETS:
            return None
        plan = replace(sets, drawn=sets.drawn * np.repeat(compared, len(sets.rules.levels)))
        plan = replace(plan, cases=sets.leaders, case_sets=np.arange(len(sets)))
        plan = replace(plan, rules=replace(sets.rules, reuse=True))  # so that no pool runs out
        eligibility, everyone = plan.rules.eligibility(sets.leaders), len(sets.rules.is_case)
        redrawn = fill_sets(plan, eligibility, np.arange(everyone), np.random.default_rng(0))
        return cls(_members_of(sets, compared), _members_of(redrawn, compared))

    def check(self, values: pd.DataFrame) -> list[Finding]:
        """Look for matching and counter-matching in columns that have a row for each subject."""
        tried, alike, unlike = [], [], []
        for name, column in values.take(np.append(self.declared[0], self.by_chance[0])).items():
            found, expected = np.split(_comparable(column), 2)
            # A column that is empty or filled in outside the sample was not known at the draw.
            if not np.mean((found.min() <= expected) & (expected <= found.max())) > 0.9:
                continue
            tried.append(name)
            found, expected = _ranges(found, self.declared[1]), _ranges(expected, self.by_chance[1])
            if (expected > found.max()).sum() >= _UNLIKE_SETS:
                alike.append(name)
            elif found.min() > 0 and (expected == 0).sum() >= _UNLIKE_SETS:
                unlike.append(name)
        doubts = {
            f"are closer in {some(alike)} than chance allows. If they were matched, give match= or "
            "caliper=": alike,
            f"always differ in {some(unlike)}. If they were counter-matched, give counter_match=": unlike,
        }
        findings = [
            Finding(
                "matching",
                f"The members of a set {doubt}; the estimates can be badly biased without it.",
                is_concern=True,
            )
            for doubt, names in doubts.items()
            if names
        ]
        if findings or not tried:
            return findings
        return [Finding("matching", f"The sets show no undeclared matching on {some(tried)}.")]


def _members_of(sets: SampledRiskSets, chosen: Bools) -> tuple[Ints, Ints]:
    """Return a case and the controls of each chosen set, and where each set starts among them."""
    numbers, members, is_case = sets.members()
    kept = chosen[numbers] & (~is_case | (members == sets.leaders[numbers]))
    return members[kept], np.flatnonzero(np.diff(numbers[kept], prepend=-1))


def _comparable(column: pd.Series) -> Floats:
    """Return numbers and dates as numbers, and anything else as the codes of its labels."""
    if column.isna().any():
        return np.full(len(column), np.nan)
    if column.dtype.kind in "mM":
        column = (column - column.min()).dt.total_seconds()
    if holds_numbers(column):
        return np.nan_to_num(column.to_numpy(np.float64), posinf=np.nan, neginf=np.nan)
    try:
        return pd.factorize(column)[0].astype(np.float64)
    except (NotImplementedError, TypeError):  # as for lists
        return np.full(len(column), np.nan)


def _ranges(values: Floats, starts: Ints) -> Floats:
    return np.maximum.reduceat(values, starts) - np.minimum.reduceat(values, starts)
