"""The cohort as a design remembers it, and the check that a later frame still lines up."""

from __future__ import annotations

from collections.abc import Hashable, Iterable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pandas as pd

from twophase._inputs.columns import (
    SINGLE_PRECISION,
    Column,
    Columns,
    Groups,
    as_groups,
    as_indicator,
    as_list,
    as_numbers,
    cross,
    has_column,
)
from twophase._inputs.subjects import Subjects, column_name, retyped_ids
from twophase._inputs.times import as_times
from twophase._numerics.arrays import Bools, Floats, Ints, group_representatives
from twophase._storage.stored import Stored
from twophase._support.messages import counted, some

_ORDER_CHECKS = 2


@dataclass(frozen=True, eq=False)
class Cohort(Stored, tag="cohort"):
    """The subjects, and the columns that the design was made from.

    Attributes
    ----------
    recorded : for each such column, the ``CohortReader`` method that read it, and its values.
    order_checks : where the index serves as the id, columns that show if rows were relabelled. They
        are not saved, since the design did not name them.
    """

    subjects: Subjects
    recorded: dict[Hashable, tuple[str, Any]]
    order_checks: dict[Hashable, Floats]

    def _restored(self) -> None:
        vars(self).setdefault("order_checks", {})

    def locate(self, data: pd.DataFrame, required: Bools) -> tuple[Subjects, Ints]:
        """Return a frame's own subjects, and the number that each has in this cohort.

        Refuses a frame that has strangers, lacks a ``required`` subject, or whose copy of a
        recorded column has changed.
        """
        known = self.subjects
        if known.id_name is not None and not has_column(data, known.id_name):
            raise ValueError(
                f"The design knows subjects by {known.id_name!r}, which the data lacks."
            )
        reader = CohortReader(data, known.id_name, check_order=False)
        found = reader.subjects
        if known.id_name is not None:
            numbers = _positions(known.ids, found.ids)
        else:
            labels = _positions(known.index, found.ids)
            numbers = np.where(labels < 0, -1, known.of_row[labels])
        advice = "" if known.id_name else " If the index was reset, declare the design with id=."
        if (numbers < 0).any():
            hint = retyped_ids(known.ids if known.id_name else known.index, found.ids[numbers < 0])
            raise ValueError(
                f"The data has {found.describe(numbers < 0)} whom the design does not know."
                f"{hint or advice}"
            )
        lost = required.copy()
        lost[numbers] = False
        if lost.any():
            raise ValueError(
                f"The data lacks {known.describe(lost)} of the design. Keep every row when merging "
                "(how='left'). For failed assays use design.adjust_for_nonresponse, and for a "
                f"subgroup use subset=.{advice}"
            )
        self._check_order(data, found, numbers)
        for name, (kind, values) in self.recorded.items():
            # A design whose id is not a column cannot tell here which rows are one subject's.
            if has_column(data, name) and (known.id_name or known.one_row_each):
                changed = _differs(values, numbers, getattr(reader, kind)(name, str(name)))
                if changed.any():
                    raise ValueError(
                        f"{name!r} is not what the design was made from, for "
                        f"{found.describe(changed)}. Keep that column as it was, and put any "
                        f"update in a new one.{advice}"
                    )
        return found, numbers

    def by_subject(self, data: pd.DataFrame, required: Bools, specs: list[Column]) -> pd.DataFrame:
        """Return columns with the first row of each subject, and gaps for those whom the data lacks."""
        found, numbers = self.locate(data, required)
        firsts = group_representatives(found.codes, len(found))
        columns = (found.column(data, spec, "columns").take(firsts) for spec in specs)
        values = pd.DataFrame({own.name: own.array for own in columns}, numbers)
        return values[~values.index.duplicated()].reindex(range(len(self.subjects)))

    def refuse_draw_flag(self, names: Iterable[Hashable]) -> None:
        """Refuse to analyse a column that the design read as the flag of who was drawn."""
        for name in names:
            if name in self.recorded and self.recorded[name][0] == "indicator":
                raise ValueError(
                    f"The analysis uses {name!r}, which the design takes as the flag of who was "
                    "drawn. Check that the design's arguments are not swapped: it needs the outcome "
                    "and that flag each in its own place."
                )

    def by_index(self) -> Cohort:
        """Return the cohort for matching rows that come with nothing but their index."""
        return Cohort(replace(self.subjects, id_name=None), {}, {})

    def _check_order(self, data: pd.DataFrame, found: Subjects, numbers: Ints) -> None:
        """Refuse rows that were reordered and then relabelled. Columns may change in other ways."""
        moved = None
        for name, values in self.order_checks.items():
            if name in data.columns and data[name].dtype.kind in "iuf":
                now = as_numbers(found.column(data, name, "data"), allow_missing=True)
                if np.array_equal(now, values[numbers]):
                    return
                if np.isin(now, values).all():
                    moved = name, now != values[numbers]
        if moved is not None:
            raise ValueError(
                f"The data no longer lines up with the design: {moved[0]!r} has moved for "
                f"{found.describe(moved[1])}, as after sorting or merging and a reset index. "
                "Declare the design with id=."
            )


def _positions(known: pd.Index, wanted: pd.Index) -> Ints:
    if known.equals(wanted):
        return np.arange(len(known))
    for labels in (known, wanted):
        refuse_repeated_labels(labels)
    if known.nlevels != wanted.nlevels:
        return np.full(len(wanted), -1)
    return known.get_indexer(wanted)


def refuse_repeated_labels(labels: pd.Index) -> None:
    """Refuse an index that cannot stand in for ids."""
    if not labels.is_unique:
        repeated = labels[labels.duplicated()].unique()
        raise ValueError(
            f"The index has {counted(len(repeated), 'repeated label')} ({some(repeated)}), so it "
            "cannot identify subjects. Remove doubled rows, or declare the design with id=."
        )


def _differs(recorded: Any, numbers: Ints, now: Any) -> Bools:
    if isinstance(recorded, Groups):
        return np.asarray(recorded.find(now.labels)[now.codes] != recorded.codes[numbers])
    before = recorded[numbers]
    differs = before != now
    if recorded.dtype != bool and differs.any():
        return ~np.isclose(before, now, rtol=SINGLE_PRECISION, atol=1e-8, equal_nan=True)
    return np.asarray(differs)


class CohortReader:
    """Reads a design's arguments as one value per subject, and records those that are columns."""

    def __init__(self, data: pd.DataFrame, id: Column | None, *, check_order: bool = True) -> None:
        self.data, self.has_id = data, id is not None
        self.subjects = Subjects.read(data, id)
        self.names: dict[str, str] = {}
        self.cohort = Cohort(self.subjects, {}, {})
        if check_order and self.subjects.id_name is None:
            refuse_repeated_labels(data.index[self.subjects.rows])
            if self.subjects.one_row_each:
                self.cohort.order_checks.update(self._choose_order_checks())

    def indicator(self, spec: Column, role: str) -> Bools:
        """Read the flag of who was drawn, which is the same in all of a subject's rows."""
        column = self._column(spec, role)
        flags = self.subjects.constant(as_indicator(column), column.name)
        return self._record(spec, "indicator", flags)

    def event(self, spec: Column, role: str) -> Bools:
        """Read an indicator that holds for a subject if it holds in any row."""
        flags = self.subjects.reduce(as_indicator(self._column(spec, role)), np.maximum)
        return self._record(spec, "event", flags)

    def numbers(self, spec: Column, role: str) -> Floats:
        """Read numbers, which may be missing, that are the same in all of a subject's rows."""
        column = self._column(spec, role)
        values = as_numbers(column, allow_missing=True).copy()
        return self._record(spec, "numbers", self.subjects.constant(values, column.name))

    def first_time(self, spec: Column, role: str) -> Floats:
        """Read each subject's earliest time."""
        times = as_times(self._column(spec, role)).copy()
        return self._record(spec, "first_time", self.subjects.reduce(times, np.minimum))

    def last_time(self, spec: Column, role: str) -> Floats:
        """Read each subject's latest time."""
        times = as_times(self._column(spec, role)).copy()
        return self._record(spec, "last_time", self.subjects.reduce(times, np.maximum))

    def labels(self, spec: Column, role: str) -> Groups:
        """Read labels that are the same in all of a subject's rows."""
        column = self._column(spec, role)
        rows = as_groups(column)
        groups = Groups(self.subjects.constant(rows.codes, column.name), rows.labels, rows.names)
        return self._record(spec, "labels", groups)

    def groups(self, specs: Columns | None, role: str) -> Groups:
        """Read the combinations of any number of columns of labels."""
        return cross([self.labels(spec, role) for spec in as_list(specs)], len(self.subjects))

    def _column(self, spec: Column, role: str) -> pd.Series:
        column = self.subjects.column(self.data, spec, role)
        self.names[role] = str(column.name)
        return column

    def _record(self, spec: Column, kind: str, values: Any) -> Any:
        name = column_name(self.data, spec)
        if name is not None:
            self.cohort.recorded[name] = kind, values
        return values

    def _choose_order_checks(self) -> dict[Hashable, Floats]:
        """Pick the complete numeric columns that best tell the first rows apart."""
        rows = self.subjects.rows
        candidates = {
            name: column.to_numpy()
            for name, column in self.data.iloc[:, :50].items()
            if isinstance(column.dtype, np.dtype) and column.dtype.kind in "iuf"
        }
        variety = {name: len(set(v[rows[:64]].tolist())) for name, v in candidates.items()}
        order_checks = {}
        for name in sorted(candidates, key=lambda name: -variety[name]):
            values = candidates[name][rows].astype(np.float64, copy=False)
            if variety[name] > 1 and not np.isnan(values).any():
                order_checks[name] = values
            if len(order_checks) == _ORDER_CHECKS:
                break
        return order_checks
