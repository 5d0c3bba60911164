"""Running an expression on some rows, so that new rows get the values that the fit gave.

When an expression is first run, each call that sums up its rows, as a mean does, is found by trying
it, is computed on the cohort, and is remembered. What still depends on other rows after that, as a
rank does, is computed on the cohort and refuses any other rows.
"""

from __future__ import annotations

import zlib
from collections.abc import Callable, Collection, Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cache, partial
from typing import Any

import numpy as np
import pandas as pd

from twophase._inputs.formulas.categories import OF_PANDAS, Category
from twophase._inputs.formulas.expression import Call, Expression, Piece
from twophase._inputs.formulas.functions import ROW_WISE
from twophase._inputs.formulas.memory import (
    ASK_FOR_NUMBERS,
    Memory,
    Population,
    Represented,
    State,
    Transform,
    finite_values,
)
from twophase._inputs.formulas.operators import OPERATORS
from twophase._inputs.formulas.statistics import with_weights
from twophase._inputs.rows import Rows
from twophase._numerics.arrays import Floats, Ints

Columns = dict[str, pd.Series]
FAILURES = (ArithmeticError, AttributeError, LookupError, TypeError, ValueError)
_ROW_WISE = frozenset(map(id, ROW_WISE.values()))
_PROBE_ROWS = 25
_OTHER_ROWS = (
    "its value in a row depends on the other rows, so it means something else in new ones. Make it "
    "a column of the data, or use scale(), cut(), pd.qcut() or C(), which remember the fitted rows"
)


@dataclass
class Evaluation:
    """One run of an expression.

    Attributes
    ----------
    names : the columns that it reads.
    values, functions : what its other names stand for.
    state : what it has learnt. A call's number gives that call's own state.
    supplied : the functions that a model has made for these rows, and that take no others.
    """

    expression: Expression
    rows: Rows
    names: list[str]
    values: dict[str, Any]
    functions: dict[str, Any]
    state: State
    supplied: Collection[str] = ()
    extrapolate: bool = False
    _population: Population | None = None  # given while learning
    _needs_test: bool = False

    def learn(self, population: Population) -> Any:
        """Evaluate for the first time, and fill the state."""
        self._population, self._needs_test = population, not self.expression.program.is_plain
        self.state["tested"] = True
        columns = self._columns(self.rows, self.names)
        values = self._run(columns)
        self._population = None
        if not (self._needs_test and self._depends_on_other_rows(columns)):
            return values
        whole = self._whole(population, self.names, self.expression.functions)
        if whole is None:
            if _changes_with_weights(lambda some: _comparable(self._run(some)), columns):
                raise ValueError(
                    "its value in a row depends on the other rows, and the sample is not like the "
                    f"cohort. {ASK_FOR_NUMBERS}"
                )
        elif len(whole.rows) > len(self.rows):
            self.state.clear()
            return _take(replace(self, rows=whole.rows).learn(population), self._among(whole.rows))
        self.state["rows"], self.state["digest"] = self.rows.positions, _digest(columns)
        return values

    def repeat(self) -> Any:
        """Evaluate with what was learnt."""
        columns = self._columns(self.rows, self.names)
        if "rows" not in self.state or _digest(columns) == self.state["digest"]:
            values = self._run(columns)
            if not self.state["tested"] and self._depends_on_other_rows(_with_company(columns)):
                raise ValueError(_OTHER_ROWS)
            return values
        fitted, data = self.state["rows"], self.rows.data
        if fitted.max() < len(data) and np.isin(self.rows.positions, fitted).all():
            columns = self._columns(Rows(data, fitted), self.names)
            if _digest(columns) == self.state["digest"]:
                return _take(self._run(columns), self._among(Rows(data, fitted)))
        raise ValueError(_OTHER_ROWS)

    def _among(self, rows: Rows) -> Ints:
        return pd.Index(rows.positions).get_indexer(self.rows.positions)

    @staticmethod
    def _columns(rows: Rows, names: Collection[str]) -> Columns:
        return {name: _by_position(rows.cleaned(name)) for name in names}

    def _run(self, columns: Columns) -> Any:
        return self._piece(self.expression.program.body, columns)

    def _piece(self, piece: Piece, columns: Columns) -> Any:
        program, known = self.expression.program, self.values | columns
        scope = {alias: known.get(name) for alias, name in program.values.items()}
        scope |= {alias: self.functions[name] for alias, name in program.functions.items()}
        scope |= {alias: self._call(call, columns) for alias, call in piece.calls.items()}
        return eval(piece.code, scope | OPERATORS)

    def _call(self, call: Call, columns: Columns) -> Any:
        is_new = self._population is not None and call.number not in self.state
        state = self.state.setdefault(call.number, {}) if is_new else self.state[call.number]
        if "value" in state:
            return state["value"]
        function, args, keywords = self._piece(call.parts, columns)
        if "digest" in state:  # format version 1 knows its rows by the call's result
            with suppress(*FAILURES):
                values = function(*args, **keywords)
                if _digest({call.name: pd.Series(values)}) == state["digest"]:
                    return values
            raise ValueError(_OTHER_ROWS)
        function = next((own for known, own in OF_PANDAS.items() if known is function), function)
        if isinstance(function, Transform):
            memory = Memory(state, cache(partial(self._first_argument, call)), self.extrapolate)
            return function.function(memory, *args, **keywords)
        values = function(*args, **keywords)
        is_row_wise = isinstance(function, np.ufunc) or id(function) in _ROW_WISE
        if is_new and not is_row_wise and call.values.intersection(self.names):
            if self._sums_up(call, values, columns):
                values = state["value"] = self._of_cohort(call, values, columns)
            else:
                self._needs_test = True
        return values

    def _afresh(self, call: Call, columns: Columns) -> Any:
        function, args, keywords = self._piece(call.parts, columns)
        return function(*args, **keywords)

    def _sums_up(self, call: Call, values: Any, columns: Columns) -> bool:
        """Say whether a call gives a value, or a few, however many rows there are."""
        if pd.api.types.is_scalar(values):
            return True
        size = len(self.rows)
        if not isinstance(values, (np.ndarray, pd.Series, pd.Index)) or size in values.shape:
            return False
        doubled = _of_rows(columns, np.tile(np.arange(size), 2))
        return np.shape(self._afresh(call, doubled)) == values.shape

    def _read_by(self, call: Call) -> list[str]:
        return [name for name in self.names if name in call.values]

    def _whole(
        self, population: Population, names: list[str], called: Collection[str]
    ) -> Represented | None:
        if any(name in self.supplied for name in called):
            own = population.analysed(self.rows, names)
            return own if own.weights is None else None
        whole = population.whole(self.rows, names)
        if whole is None or self.expression.handles_missing:
            return whole
        missing = whole.rows.missing(names)
        if not missing:
            return whole
        return replace(whole, rows=whole.rows.keep(~np.logical_or.reduce(list(missing.values()))))

    def _cohort(self, call: Call, *, weighted: bool) -> Represented | None:
        """Return the rows that stand for the cohort; those with weights only if ``weighted``."""
        population, names = self._population, self._read_by(call)
        assert population is not None
        found = self._whole(population, names, call.functions)
        if found is None and weighted:
            is_bound = any(name in self.supplied for name in call.functions)
            found = (population.analysed if is_bound else population.weighted)(self.rows, names)
        if found is not None and found.source:
            self.state.setdefault("sources", {})[call.number] = found.source
        return found

    def _first_argument(self, call: Call, weighted: bool) -> tuple[Floats, Floats | None]:
        cohort = self._cohort(call, weighted=weighted) or Represented(self.rows)
        _, args, keywords = self._piece(call.parts, self._columns(cohort.rows, self._read_by(call)))
        return finite_values(args[0] if args else keywords["x"], cohort.weights)

    def _of_cohort(self, call: Call, of_rows: Any, columns: Columns) -> Any:
        """Return the cohort's value of a call that gives ``of_rows`` on the analysed rows."""
        can_weigh = with_weights(*self._piece(call.parts, columns)) is not None
        cohort = self._cohort(call, weighted=can_weigh)
        if cohort is None:
            if _changes_with_weights(lambda some: _comparable(self._afresh(call, some)), columns):
                raise ValueError(
                    f"the sample is not like the cohort, and {call.text} cannot be computed with "
                    f"weights. {ASK_FOR_NUMBERS}"
                )
            return of_rows
        columns = self._columns(cohort.rows, self._read_by(call))
        if cohort.weights is None:
            return of_rows if cohort.rows is self.rows else self._afresh(call, columns)
        weighted = with_weights(*self._piece(call.parts, columns))
        assert weighted is not None
        values = weighted(cohort.weights)
        return pd.Series(values, of_rows.index) if isinstance(of_rows, pd.Series) else values

    def _depends_on_other_rows(self, columns: Columns) -> bool:
        """Say whether a few rows alone get other values than they do among the rest."""
        alone = replace(self, functions=self.functions | dict.fromkeys(self.supplied, np.asarray))
        alone.extrapolate = True
        every = _tried(alone._run, columns)
        if every is None or len(every) != _size(columns):
            return False  # its shape is refused later
        for positions in _probes(columns):
            some = _tried(alone._run, _of_rows(columns, positions))
            if some is not None and not _same(some, every[positions]):
                return True
        return False


def _tried(run: Callable[[Columns], Any], columns: Columns) -> np.ndarray | None:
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


def _changes_with_weights(run: Callable[[Columns], np.ndarray], columns: Columns) -> bool:
    """Say whether repeating rows changes a result, as it does a rank and not a maximum."""
    size, before = _size(columns), run(columns)
    for positions in _probes(columns):
        after = run(_of_rows(columns, np.r_[np.arange(size), np.resize(positions, size)]))
        if not _same(after[: len(before)], before):
            return True
    return False


def _size(columns: Columns) -> int:
    return len(next(iter(columns.values())))


def _with_company(columns: Columns) -> Columns:
    """Add to some rows a copy with larger numbers, so that even one row has others to depend on."""
    more = _of_rows(columns, np.tile(np.arange(_size(columns)), 2))
    added = np.repeat([0.0, 1.0], _size(columns))
    return {name: own + added if own.dtype == np.float64 else own for name, own in more.items()}


def _by_position(column: pd.Series) -> pd.Series:
    return pd.Series(column.array, name=column.name, copy=False)


def _of_rows(columns: Columns, positions: Ints) -> Columns:
    """Return some rows as a prediction would read them, with no unused categories."""
    taken = {name: _by_position(column.take(positions)) for name, column in columns.items()}
    return {
        name: column.cat.remove_unused_categories() if column.dtype == "category" else column
        for name, column in taken.items()
    }


def _take(values: Any, positions: Ints) -> Any:
    if isinstance(values, Category):
        return replace(values, groups=values.groups.take(positions))
    return values.take(positions, axis=0)


def _comparable(values: Any) -> np.ndarray:
    if isinstance(values, Category):
        values = pd.Index(values.groups.labels, tupleize_cols=False).take(values.groups.codes)
    return np.atleast_1d(np.asarray(values))


def _same(one: np.ndarray, other: np.ndarray) -> bool:
    if one.shape != other.shape:
        return False
    if one.dtype.kind in "biuf" and other.dtype.kind in "biuf":
        one, other = one.astype(np.float64), other.astype(np.float64)
        rounding = 1e-9 * np.abs(other[np.isfinite(other)]).max(initial=0.0)
        return bool(np.allclose(one, other, rtol=0, atol=rounding, equal_nan=True))
    present = ~pd.isna(one)
    return bool((present == ~pd.isna(other)).all() and (one[present] == other[present]).all())


def _digest(columns: Columns) -> int:
    hashes = (pd.util.hash_pandas_object(own, index=False).to_numpy() for own in columns.values())
    return zlib.crc32(np.concatenate(list(hashes)).tobytes())
