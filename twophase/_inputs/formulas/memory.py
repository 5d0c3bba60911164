"""What a call in a formula learns from the data, and from which rows."""

from __future__ import annotations

from collections.abc import Callable, Collection
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd

from twophase._inputs.columns import Column, blank_rows
from twophase._inputs.rows import Rows
from twophase._inputs.subjects import Subjects
from twophase._numerics.arrays import Bools, Floats, Ints

State = dict[Any, Any]
FITTED = "the fitted distribution"
ASK_FOR_NUMBERS = (
    "Give the numbers, as in scale(x, center=1.5, scale=0.4) or cut(x, c(-Inf, 1, 2, Inf)), or "
    "make the term a column of the data"
)


@dataclass(frozen=True)
class Represented:
    """Rows that stand for the cohort, and how the summary describes them.

    They have ``weights`` if those are unequal. ``is_sample`` says that they need weights and lack them.
    """

    rows: Rows
    weights: Floats | None = None
    source: str = ""
    is_sample: bool = False

    def keep(self, kept: Bools) -> Represented:
        """Keep some of the rows."""
        weights = None if self.weights is None else self.weights[kept]
        return replace(self, rows=self.rows.keep(kept), weights=weights)


class Population:
    """The cohort whose centres, scales and quantiles a formula uses. Here it is the whole frame.

    As in R, that includes the rows that ``subset=`` or a gap in another column leaves out.
    """

    def __init__(self, source: str = "", id: Column | None = None) -> None:
        self.source, self.id = source, id

    def subjects(self, data: pd.DataFrame) -> Ints | None:
        """Return the subject of each row of a frame, unless each has one row."""
        found = None if self.id is None else Subjects.read(data, self.id)
        return None if found is None or found.one_row_each else found.of_row

    def once_each(self, cohort: Represented, names: Collection[str]) -> Represented:
        """Keep a row of each subject if the columns are the same in all, as in split follow-up."""
        rows = cohort.rows
        subjects = None if cohort.source == FITTED else self.subjects(rows.data)
        if subjects is None:
            return cohort
        _, first, which = np.unique(
            subjects[rows.positions], return_index=True, return_inverse=True
        )
        codes = (pd.factorize(rows.cleaned(name))[0] for name in names)
        if any((own != own[first][which]).any() for own in codes):
            return cohort
        return cohort.keep(first[which] == np.arange(len(rows)))

    def measured(self, rows: Rows, names: Collection[str]) -> Rows:
        """Return the rows that have some columns, where ``whole`` has nothing."""
        return rows

    def whole(self, rows: Rows, names: Collection[str]) -> Represented | None:
        """Return the whole cohort, if some columns of the analysed ``rows`` are known for it."""
        if len(rows) == len(rows.data):
            return Represented(rows, source=self.source)
        every = Rows(rows.data).keep(~blank_rows(rows.data))
        return Represented(every if reads_alike(rows, every, names) else rows, source=self.source)

    def weighted(self, rows: Rows, names: Collection[str]) -> Represented:
        """Return what stands for the cohort where ``whole`` has nothing."""
        raise NotImplementedError

    def analysed(self, rows: Rows, names: Collection[str]) -> Represented:
        """Return the analysed rows themselves, for what cannot be computed on any others."""
        return Represented(rows)


class OwnRows(Population):
    """The analysed rows themselves, for a model that only makes weights or a basis."""

    def whole(self, rows: Rows, names: Collection[str]) -> Represented:
        """Return the rows."""
        return Represented(rows)


def reads_alike(rows: Rows, others: Rows, names: Collection[str]) -> bool:
    """Say whether the columns that are numbers in some rows are so in others too."""
    return all(others.numbers(n) is not None for n in names if rows.numbers(n) is not None)


@dataclass(frozen=True)
class Memory:
    """What a transform is given beside its arguments.

    Attributes
    ----------
    state : what it learnt, which is empty when it is first called.
    argument : gives its first argument in the cohort, and the weights or None. It is told whether
        weights matter, which for a range or a list of levels they do not.
    extrapolate : whether a B-spline is held at its edge beyond its range, instead of refusing.
    """

    state: State
    argument: Callable[[bool], tuple[Any, Floats | None]]
    extrapolate: bool = False

    @cached_property
    def distribution(self) -> tuple[Floats, Floats | None]:
        """The argument's finite values in the cohort, and their weights or None."""
        return finite_values(*self.argument(True))

    @property
    def column(self) -> Any:
        """The argument, for everyone who has it."""
        return self.argument(False)[0]


@dataclass(frozen=True)
class Transform:
    """A function that learns from the data. It takes a ``Memory`` before its own arguments."""

    function: Callable[..., Any]

    def __call__(self, x: Any, *args: Any, **keywords: Any) -> Any:
        """Learn from ``x`` alone, as inside a lambda."""
        memory = Memory({}, lambda _: (x, None))
        return self.function(memory, x, *args, **keywords)


def finite_values(x: Any, weights: Floats | None) -> tuple[Floats, Floats | None]:
    """Return the finite values of a column, or of a selection from one, and their weights."""
    values = np.asarray(x, dtype=np.float64)
    if weights is not None and isinstance(x, pd.Series):
        weights = weights[x.index]  # the columns are indexed by position
    elif weights is not None and len(weights) != len(values):
        raise ValueError(f"its values cannot be matched to the weights. {ASK_FOR_NUMBERS}")
    finite = np.isfinite(values).reshape(len(values), -1).all(axis=1)
    if not finite.any():
        raise ValueError("it has no finite values")
    return values[finite], None if weights is None else weights[finite]
