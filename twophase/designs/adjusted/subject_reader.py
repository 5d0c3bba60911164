"""A frame's columns and formulas, read as one value for each of a design's subjects."""

from __future__ import annotations

from typing import Any

import numpy as np
import pandas as pd

from twophase._inputs.columns import Column, Groups, as_groups
from twophase._inputs.formulas.formula import Formula
from twophase._inputs.formulas.terms import Terms
from twophase._inputs.rows import Rows
from twophase._inputs.subjects import column_name
from twophase._numerics.arrays import Bools, Floats, Ints, group_representatives
from twophase._support.messages import some
from twophase.designs.base import Design

_IMPLAUSIBLE = np.log(1e-9)


class SubjectReader:
    """Reads the ``wanted`` subjects of a design, in its order. Other rows are not looked at.

    Where a subject has several rows, the design's event is any row's and the rest must be constant.
    """

    def __init__(self, design: Design, data: pd.DataFrame, wanted: Bools) -> None:
        found, numbers = design.cohort.locate(data, wanted)
        if design.subjects.one_row_each:
            found.refuse_several_rows(data, "the design has one a subject")
        self.design, self.data, self.members = design, data, np.flatnonzero(wanted)
        kept = wanted[numbers[found.codes]]
        self.rows = Rows(data, found.rows[kept])
        self.places = (np.cumsum(wanted) - 1)[numbers[found.codes[kept]]]
        self.first = group_representatives(self.places, len(self.members))

    def describe(self, chosen: Bools) -> str:
        """Count and name some of the wanted subjects."""
        return self.design.subjects.describe(self.members[chosen])

    def column(self, spec: Column, role: str) -> pd.Series:
        """Return a column with a row for each subject."""
        column = self.rows.column(spec, role)
        own = column.take(self.first)
        if len(own) == len(column):
            return own
        kind, events = self.design.cohort.recorded.get(column_name(self.data, spec), ("", ()))
        if kind == "event":
            return pd.Series(events[self.members].astype(np.intp), own.index, name=own.name)
        codes = as_groups(column, allow_missing=True).codes
        varies = np.bincount(self.places, codes != codes[self.first][self.places]) > 0
        if varies.any():
            raise ValueError(
                f"{column.name!r} must be the same in all the rows of a subject, but varies for "
                f"{self.describe(varies)}."
            )
        return own

    def labels(self, spec: Column, role: str) -> Groups:
        """Read a complete column of labels."""
        return as_groups(self.column(spec, role))

    def matrix(self, text: Any, whom: str) -> tuple[Floats, list[str], list[str]]:
        """Evaluate ``~ a + b``; return the q-by-n matrix, its names and the columns that it read."""
        formula = Formula.read(text, self.data)
        if formula.outcome:
            raise ValueError(f"The formula {formula.text!r} must have nothing left of the ~.")
        if len(self.first) == len(self.rows):
            rows = Rows(self.data, self.rows.positions[self.first])
        else:
            columns = {name: self.column(name, "formula").array for name in formula.columns}
            rows = Rows(pd.DataFrame(columns, self.design.subjects.ids[self.members]))
        for name, lacking in formula.missing(rows).items():
            raise ValueError(
                f"{name!r} is missing for {self.describe(lacking)}, and must be known for {whom}. "
                "Leave it out, or fill it in and add an indicator that it was missing."
            )
        terms, covariates = Terms.learn(formula, rows)
        if covariates.offset is not None or not terms.names:
            raise ValueError(f"The formula {some([formula.text])} needs terms, and no offset().")
        return covariates.exog.T, terms.names, formula.columns


def refuse_placeholder(design: Design, column: pd.Series, subjects: Ints, advice: str) -> None:
    """Refuse a column with one value outside the sample, where chance cannot explain that.

    Such a column is empty there or has a code for "not measured", and its totals are not the
    cohort's.
    """
    outside = ~design.unadjusted.is_sampled[subjects]
    values = column.array[outside]
    shown, why = some(values[:1]), ", which must be a code for 'not measured'"
    if len(values) and values.isna().all():
        column, shown, why = column.isna(), "missing", ""
        values = column.array[outside]
    if not len(values) or values.isna().any() or len(values[:16].unique()) > 1:
        return
    differs = (column != values[0]).fillna(False).to_numpy(bool)
    if differs[outside].any():
        return
    # The chance that everyone with another value would have been sampled.
    if np.log(design.unadjusted.inclusion[np.unique(subjects[differs])]).sum() < _IMPLAUSIBLE:
        raise ValueError(
            f"{column.name!r} is {shown} for everyone outside the sample{why}. {advice}"
        )
