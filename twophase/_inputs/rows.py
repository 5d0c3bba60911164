"""The rows of a frame that enter an analysis, read column by column."""

from __future__ import annotations

from collections.abc import Iterable

import numpy as np
import pandas as pd

from twophase._inputs.columns import (
    Column,
    as_groups,
    as_numbers,
    get_column,
    holds_numbers,
    text_only_elsewhere,
)
from twophase._numerics.arrays import Bools, Floats, Ints


class Rows:
    """Some rows of a frame. Nothing outside them is looked at, so it may be empty or wrong."""

    def __init__(self, data: pd.DataFrame, positions: Ints | None = None) -> None:
        self.data = data
        self.positions = np.arange(len(data)) if positions is None else positions
        self._whole = positions is None or (
            len(positions) == len(data) and bool((positions[1:] > positions[:-1]).all())
        )
        self.index = data.index if self._whole else data.index.take(self.positions)
        self._numbers: dict[str, Floats | None] = {}
        self._cleaned: dict[str, pd.Series] = {}

    def __len__(self) -> int:
        return len(self.positions)

    def keep(self, kept: Bools) -> Rows:
        """Keep some of these rows."""
        return self if kept.all() else Rows(self.data, self.positions[kept])

    def column(self, spec: Column, role: str) -> pd.Series:
        """Return these rows of the column that an argument stands for, as the user gave them."""
        column = get_column(self.data, spec, role)
        if self._whole:
            return column
        return pd.Series(
            column.array.take(self.positions), index=self.index, name=column.name, copy=False
        )

    def numbers(self, name: str) -> Floats | None:
        """Return a column as doubles, or None if it does not hold numbers."""
        if name not in self._numbers:
            column = get_column(self.data, name, "formula")
            if isinstance(column.dtype, np.dtype) and column.dtype.kind in "iuf":
                values = column.to_numpy() if self._whole else column.to_numpy()[self.positions]
                self._numbers[name] = values.astype(np.float64, copy=False)
            else:
                part = self.column(name, "formula")
                numeric = holds_numbers(part) or text_only_elsewhere(part, column)
                self._numbers[name] = as_numbers(part, allow_missing=True) if numeric else None
        return self._numbers[name]

    def cleaned(self, name: str) -> pd.Series:
        """Return a column to compute with: doubles, which do not overflow, or tidied labels."""
        if name not in self._cleaned:
            numbers = self.numbers(name)
            if numbers is None:
                self._cleaned[name] = _tidied(self.column(name, "formula"))
            else:
                self._cleaned[name] = pd.Series(numbers, index=self.index, name=name, copy=False)
        return self._cleaned[name]

    def missing(self, names: Iterable[str]) -> dict[str, Bools]:
        """Flag the missing rows of each of the named columns that has any."""
        flags = {}
        for name in names:
            numbers = self.numbers(name)
            flags[name] = (
                self.cleaned(name).isna().to_numpy() if numbers is None else np.isnan(numbers)
            )
        return {name: flag for name, flag in flags.items() if flag.any()}


def any_missing(*gaps: dict[str, Bools]) -> dict[str, Bools]:
    """Join flags of missing rows by column: a row lacks a column if any of them says so."""
    joined: dict[str, Bools] = {}
    for own in gaps:
        for name, flags in own.items():
            joined[name] = flags | joined.get(name, False)
    return joined


def _tidied(column: pd.Series) -> pd.Series:
    if column.dtype == bool or column.dtype.kind in "mM":
        return column
    if isinstance(column.dtype, pd.CategoricalDtype):
        # Unused levels keep their places in the order.
        declared = pd.Categorical.from_codes(
            np.arange(len(column.cat.categories)), dtype=column.dtype
        )
        levels = as_groups(pd.Series(declared, name=column.name), allow_missing=True)
        codes = np.append(levels.codes, -1)[column.cat.codes]
        values = pd.Categorical.from_codes(codes, levels.labels, column.dtype.ordered)
    else:
        groups = as_groups(column, allow_missing=True)
        values = pd.Index(groups.labels).array.take(groups.codes, allow_fill=True)
    return pd.Series(values, index=column.index, name=column.name, copy=False)
