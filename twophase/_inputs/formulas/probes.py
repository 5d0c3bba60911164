"""Trials that show whether a computation depends on other rows, or on how often rows occur."""

from __future__ import annotations

import zlib
from collections.abc import Callable, Collection, Iterator
from typing import Any

import numpy as np
import pandas as pd

from twophase._inputs.formulas.categories import Category
from twophase._inputs.rows import Rows
from twophase._numerics.arrays import Ints

Columns = dict[str, pd.Series]
Run = Callable[[Columns], Any]
FAILURES = (ArithmeticError, AttributeError, LookupError, TypeError, ValueError)
_PROBE_ROWS = 25


def columns_of(rows: Rows, names: Collection[str]) -> Columns:
    """Return some columns, indexed by position."""
    return {name: _by_position(rows.cleaned(name)) for name in names}


def sums_up(run: Run, columns: Columns, values: Any) -> bool:
    """Say whether a run, which gave ``values``, gives one or a few however many rows there are."""
    if pd.api.types.is_scalar(values):
        return True
    size = _size(columns)
    if not isinstance(values, (np.ndarray, pd.Series, pd.Index)) or size in values.shape:
        return False
    return np.shape(run(_of_rows(columns, np.tile(np.arange(size), 2)))) == values.shape


def depends_on_other_rows(run: Run, columns: Columns) -> bool:
    """Say whether a few rows alone get other values than they do among the rest."""
    every = tried(run, columns)
    if every is None or len(every) != _size(columns):
        return False  # it does not give a value for each row
    for positions in _probes(columns):
        some = tried(run, _of_rows(columns, positions))
        if some is not None and not nearly_equal(some, every[positions]):
            return True
    return False


def changes_with_weights(run: Run, columns: Columns) -> bool:
    """Say whether repeating rows changes a result, as it does a rank and not a maximum."""
    size, before = _size(columns), _comparable(run(columns))
    for positions in _probes(columns):
        after = tried(run, _of_rows(columns, np.r_[np.arange(size), np.resize(positions, size)]))
        if after is None or not nearly_equal(after[: len(before)], before):
            return True
    return False


def with_company(columns: Columns) -> Columns:
    """Add to some rows a copy with larger numbers, so that even one row has others to depend on."""
    more = _of_rows(columns, np.tile(np.arange(_size(columns)), 2))
    added = np.repeat([0.0, 1.0], _size(columns))
    return {name: own + added if own.dtype == np.float64 else own for name, own in more.items()}


def digest(columns: Columns) -> int:
    """Return a number that tells these rows from others."""
    hashes = (pd.util.hash_pandas_object(own, index=False).to_numpy() for own in columns.values())
    return zlib.crc32(np.concatenate(list(hashes)).tobytes())


def tried(run: Run, columns: Columns) -> np.ndarray | None:
    """Return the values of some rows, or None if they fail, as they then would in a prediction."""
    try:
        return _comparable(run(columns))
    except FAILURES:
        return None


def _probes(columns: Columns) -> Iterator[Ints]:
    """Yield rows from all over in reverse, and each column's lowest and highest."""
    size = _size(columns)
    yield np.arange(1, size)[:: -max(size // _PROBE_ROWS, 1)] if size > 1 else np.arange(size)
    for column in columns.values():
        values = column if column.dtype == np.float64 else pd.factorize(column, sort=True)[0]
        if size > 2:
            order = np.argpartition(np.asarray(values), [1, size - 2])
            yield from (order[:2], order[-2:])


def _size(columns: Columns) -> int:
    return len(next(iter(columns.values())))


def _by_position(column: pd.Series) -> pd.Series:
    return pd.Series(column.array, name=column.name, copy=False)


def _of_rows(columns: Columns, positions: Ints) -> Columns:
    return {name: _by_position(column.take(positions)) for name, column in columns.items()}


def _comparable(values: Any) -> np.ndarray:
    if isinstance(values, Category):
        values = pd.Index(values.groups.labels, tupleize_cols=False).take(values.groups.codes)
    return np.atleast_1d(np.asarray(values))


def nearly_equal(one: np.ndarray, other: np.ndarray) -> bool:
    """Say whether two results are equal up to rounding."""
    if one.shape != other.shape:
        return False
    if one.dtype.kind in "biuf" and other.dtype.kind in "biuf":
        one, other = one.astype(np.float64), other.astype(np.float64)
        rounding = 1e-9 * np.abs(other[np.isfinite(other)]).max(initial=0.0)
        return bool(np.allclose(one, other, rtol=0, atol=rounding, equal_nan=True))
    present = ~pd.isna(one)
    return bool((present == ~pd.isna(other)).all() and (one[present] == other[present]).all())
