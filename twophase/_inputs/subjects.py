"""Which subject each row of a frame belongs to."""

from __future__ import annotations

from collections.abc import Hashable
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd

from twophase._inputs.columns import Column, blank_rows, check_frame, get_column, refuse_rows
from twophase._numerics.arrays import Bools, Floats, Ints, group_representatives
from twophase._storage.stored import Stored
from twophase._support.messages import counted, some


def column_name(data: pd.DataFrame, spec: Column) -> Hashable | None:
    """Return the name of the column that an argument is, or None if it was computed."""
    if isinstance(spec, pd.Series):
        is_column = spec.name in data.columns and spec.equals(data[spec.name])
        return spec.name if is_column else None
    return spec if isinstance(spec, Hashable) else None


@dataclass(frozen=True, eq=False)
class Subjects(Stored, tag="subjects"):
    """The subjects of a frame, numbered in order of appearance.

    Attributes
    ----------
    index : the frame's index.
    ids : each subject's id; the index labels where no id was given.
    of_row : each row's subject number, or -1 for a wholly empty row.
    id_name : the column that holds the ids, if one does.
    """

    index: pd.Index
    ids: pd.Index
    of_row: Ints
    id_name: Hashable | None

    @classmethod
    def read(cls, data: pd.DataFrame, id: Column | None) -> Subjects:
        """Read the subjects. With no ``id``, every row is one."""
        check_frame(data)
        blank = blank_rows(data)
        filled = ~blank if blank.any() else slice(None)
        # An index may share memory with a column or an array, which its owner can edit in place.
        index, name = data.index.copy(deep=True), None
        if id is None:
            ids = index[filled]
            numbers = np.arange(len(ids))
        else:
            name = column_name(data, id)
            numbers, ids = _number_ids(get_column(data, id, "id").iloc[filled])
        of_row = np.full(len(data), -1, dtype=np.intp)
        of_row[filled] = numbers
        return cls(index, ids, of_row, name)

    def __len__(self) -> int:
        return len(self.ids)

    @cached_property
    def rows(self) -> Ints:
        """The positions of the rows that are not wholly empty."""
        return np.flatnonzero(self.of_row >= 0)

    @cached_property
    def codes(self) -> Ints:
        """The subject number of each of ``rows``."""
        return self.of_row[self.rows]

    @property
    def one_row_each(self) -> bool:
        """Whether no subject has several rows."""
        return len(self.rows) == len(self)

    def column(self, data: pd.DataFrame, spec: Column, role: str) -> pd.Series:
        """Return a column without the wholly empty rows."""
        column = get_column(data, spec, role)
        return column if len(self.rows) == len(column) else column.take(self.rows)

    def constant(self, values: Any, name: Hashable) -> Any:
        """Return each subject's value of something that is the same in all its ``rows``."""
        if self.one_row_each:
            return values
        own = values[group_representatives(self.codes, len(self))]
        repeated = own[self.codes]
        varies = (repeated != values) & ~(pd.isna(repeated) & pd.isna(values))
        if varies.any():
            raise ValueError(
                f"{name!r} must be the same in all the rows of a subject, but varies for "
                f"{self.describe(np.unique(self.codes[varies]))}. {self.group_advice}"
            )
        return own

    @property
    def group_advice(self) -> str:
        """What to do if the ids are those of groups of subjects."""
        return (
            f"If {self.id_name or 'id'!r} is a family, clinic or other group, give each subject's "
            "own id instead; the standard errors then take subjects as independent."
        )

    def refuse_several_rows(self, data: pd.DataFrame, why: str) -> None:
        """Refuse a subject with several rows; ``why`` says what takes only one."""
        if self.one_row_each:
            return
        repeated = np.bincount(self.codes) > 1
        rows = data.take(self.rows[repeated[self.codes]])
        if len(rows.astype(str).drop_duplicates()) <= repeated.sum():
            advice = "They are copies: keep one of the rows that a merge has doubled."
        else:
            advice = (
                f"The rows differ. {self.group_advice} If they are one subject's repeated "
                "measurements, combine them into one row."
            )
        raise ValueError(
            f"The data has several rows for {self.describe(repeated)}, and {why}. {advice}"
        )

    def reduce(self, values: Any, how: np.ufunc) -> Any:
        """Combine each subject's ``rows`` by ``np.maximum`` or ``np.minimum``."""
        if self.one_row_each:
            return values
        combined = values[group_representatives(self.codes, len(self))]
        how.at(combined, self.codes, values)
        return combined

    def expand(self, values: Any, fill: Any, name: str) -> pd.Series:
        """Spread a value per subject over the frame's rows."""
        return pd.Series(np.append(values, fill)[self.of_row], index=self.index, name=name)

    def describe(self, chosen: Ints | Bools) -> str:
        """Count and name some subjects in a message."""
        ids = self.ids[chosen]
        return f"{counted(len(ids), 'subject')} ({self.id_name or 'index'} {some(ids)})"

    def id_order(self) -> Ints:
        """Return the subject numbers in the order of their ids, whatever the order of the rows."""
        if self.ids.is_monotonic_increasing:
            return np.arange(len(self))
        return np.argsort(self.ids.factorize(sort=True)[0])

    def uniforms(self, rng: np.random.Generator) -> Floats:
        """Draw a number for each subject, such that shuffling the rows does not change a sample."""
        numbers = np.empty(len(self))
        # A stream of its own, since simulated data may have come from the same seed.
        numbers[self.id_order()] = np.random.default_rng(rng.integers(2**63)).random(len(self))
        return numbers


def retyped_ids(known: pd.Index, unmatched: pd.Index) -> str:
    """Explain ids that are known ones but for leading zeros or their type; else return nothing."""
    if unmatched.empty or known.nlevels > 1 or unmatched.nlevels > 1:
        return ""
    by_digits = dict(zip(map(_digits, known), known, strict=True))
    for found in unmatched:
        if (meant := by_digits.get(_digits(found))) is not None:
            is_padded = any(str(each).startswith("0") for each in (found, meant))
            cause = "Leading zeros seem to have been lost" if is_padded else "The ids' types differ"
            return (
                f" {cause}: {some([found])} stands for {some([meant])}. Read the ids as text from "
                f"every file, as with dtype={{{known.name or 'id'!r}: str}}, and give them one "
                "spelling throughout."
            )
    return ""


def _digits(id: Hashable) -> str:
    return str(id).strip().removesuffix(".0").lstrip("0")


def _number_ids(column: pd.Series) -> tuple[Ints, pd.Index]:
    if isinstance(column.dtype, pd.CategoricalDtype):
        column = column.astype(object).infer_objects()
    if column.dtype.kind in "OU" and pd.api.types.infer_dtype(column) == "string":
        column = column.str.strip()
        column = column.mask(column == "")
    refuse_rows(column.isna().to_numpy(), column, "is missing", "Every row needs an id.")
    ids = pd.Index(column, copy=True)
    if ids.is_monotonic_increasing and ids.is_unique:  # spares a hash table
        return np.arange(len(ids)), ids
    numbers, ids = ids.factorize()
    return numbers, ids.rename(column.name)
