"""Running an expression on some rows, so that new rows get the values that the fit gave.

When an expression is first run, each call that sums up its rows, as a mean does, is found by trying
it, is computed on the cohort, and is remembered. What still depends on other rows after that, as a
rank does, is computed on the cohort and refuses any other rows.
"""

from __future__ import annotations

from collections.abc import Collection
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import numpy as np
import pandas as pd

from twophase._inputs.formulas import probes
from twophase._inputs.formulas.categories import OF_PANDAS, Category, as_fitted, kind_of
from twophase._inputs.formulas.expression import Call, Expression, Piece
from twophase._inputs.formulas.functions import ROW_WISE
from twophase._inputs.formulas.memory import (
    ASK_FOR_NUMBERS,
    Memory,
    OwnRows,
    Population,
    Represented,
    State,
    Transform,
)
from twophase._inputs.formulas.operators import OPERATORS
from twophase._inputs.formulas.probes import FAILURES, Columns, Run, columns_of
from twophase._inputs.formulas.statistics import with_weights
from twophase._inputs.rows import Rows
from twophase._numerics.arrays import Floats

_ROW_WISE = frozenset(map(id, ROW_WISE.values()))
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
    _population: Population | None = field(default=None, init=False)  # given while learning
    _dependent: list[Run] = field(default_factory=list, init=False)

    def learn(self, population: Population) -> Any:
        """Evaluate for the first time, and fill the state."""
        columns = columns_of(self.rows, self.names)
        self.state.update(tested=True, kinds={n: kind_of(own) for n, own in columns.items()})
        self._population, failure = population, None
        try:
            values = self._run(columns)
        except FAILURES as error:  # perhaps because the sample's ranks met the cohort's cut points
            failure = error
        self._population = None
        if not (failure or self._dependent or self.expression.program.is_plain):
            self._test(Evaluation._run, columns)
        if self._dependent and not isinstance(population, OwnRows):
            whole = self._whole(population, self.names, self.expression.functions)
            if whole is not None:
                self.state.clear()
                return self._among(whole.rows, replace(self, rows=whole.rows).learn(OwnRows()))
            if any(probes.changes_with_weights(run, columns) for run in self._dependent):
                raise ValueError(
                    "its value in a row depends on the other rows, and the sample is not like the "
                    f"cohort. {ASK_FOR_NUMBERS}"
                )
        if failure:
            raise failure
        if self._dependent:
            self.state["rows"], self.state["digest"] = self.rows.positions, probes.digest(columns)
        return values

    def repeat(self) -> Any:
        """Evaluate with what was learnt."""
        columns = self._as_fitted(self.rows)
        if "rows" not in self.state or probes.digest(columns) == self.state["digest"]:
            values = self._run(columns)
            if not self.state["tested"] and self._test(
                Evaluation._run, probes.with_company(columns)
            ):
                raise ValueError(_OTHER_ROWS)
            return values
        positions, data = self.state["rows"], self.rows.data
        if positions.max() < len(data) and np.isin(self.rows.positions, positions).all():
            fitted = Rows(data, positions)
            columns = self._as_fitted(fitted)
            if probes.digest(columns) == self.state["digest"]:
                return self._among(fitted, self._run(columns))
        raise ValueError(_OTHER_ROWS)

    def tried(self) -> np.ndarray | None:
        """Return the values as they come, with what was learnt, or None if the run fails."""
        return probes.tried(self._run, columns_of(self.rows, self.names))

    def _as_fitted(self, rows: Rows) -> Columns:
        columns, kinds = columns_of(rows, self.names), self.state["kinds"]
        return {name: as_fitted(own, kinds.get(name)) for name, own in columns.items()}

    def _among(self, rows: Rows, values: Any) -> Any:
        """Pick the analysed rows' values from those of more ``rows``."""
        places = pd.Index(rows.positions).get_indexer(self.rows.positions)
        if isinstance(values, Category):
            return replace(values, groups=values.groups.take(places))
        return values.take(places, axis=0)

    def _test(self, method: Any, columns: Columns) -> bool:
        """Say whether a method's result depends on other rows, and keep it if so."""
        alone = self.functions | dict.fromkeys(self.supplied, np.asarray)
        run = partial(method, replace(self, functions=alone, extrapolate=True))
        self._dependent += [run] * probes.depends_on_other_rows(run, columns)
        return bool(self._dependent)

    def _run(self, columns: Columns) -> Any:
        return self._piece(self.expression.program.body, columns)

    def _piece(self, piece: Piece, columns: Columns) -> Any:
        program, known = self.expression.program, self.values | columns
        scope = {alias: known.get(name) for alias, name in program.values.items()}
        scope |= {alias: self.functions[name] for alias, name in program.functions.items()}
        scope |= {alias: self._call(call, columns) for alias, call in piece.calls.items()}
        return eval(piece.code, scope | OPERATORS)

    def _call(self, call: Call, columns: Columns) -> Any:
        is_new = call.number not in self.state
        state = self.state.setdefault(call.number, {})
        if "value" in state:
            return state["value"]
        function, args, keywords = self._piece(call.parts, columns)
        if "digest" in state:  # format version 1 knows its rows by the call's result
            with suppress(*FAILURES):
                values = function(*args, **keywords)
                if probes.digest({call.name: pd.Series(values)}) == state["digest"]:
                    return values
            raise ValueError(_OTHER_ROWS)
        function = next((own for known, own in OF_PANDAS.items() if known is function), function)
        if isinstance(function, Transform):
            memory = Memory(state, partial(self._first_argument, call), self.extrapolate)
            return function.function(memory, *args, **keywords)
        if isinstance(function, np.ufunc) or id(function) in _ROW_WISE:
            return function(*args, **keywords)
        values = _on_copies(function, args, keywords)
        if is_new and self._read_by(call):
            if probes.sums_up(partial(self._afresh, call=call), columns, values):
                values = state["value"] = self._of_cohort(call, values, columns)
            else:
                self._test(partial(Evaluation._afresh, call=call), columns)
        return values

    def _afresh(self, columns: Columns, call: Call) -> Any:
        return _on_copies(*self._piece(call.parts, columns))

    def _read_by(self, call: Call) -> list[str]:
        return [name for name in self.names if name in call.values]

    def _is_bound(self, called: Collection[str]) -> bool:
        return any(name in self.supplied for name in called)

    def _whole(
        self, population: Population, names: list[str], called: Collection[str]
    ) -> Represented | None:
        if self._is_bound(called):
            own = population.analysed(self.rows, names)
            return own if own.weights is None else None
        whole = population.whole(self.rows, names)
        if whole is None or self.expression.handles_missing or self.expression.program.guards:
            return whole
        missing = whole.rows.missing(names)
        return whole.keep(~np.logical_or.reduce(list(missing.values()))) if missing else whole

    def _cohort(self, call: Call, *, weighted: bool) -> Represented:
        """Return the rows that stand for the cohort; unless ``weighted``, they may be a sample."""
        population, names = self._population, self._read_by(call)
        assert population is not None
        is_bound = self._is_bound(call.functions)
        found = self._whole(population, names, call.functions)
        if found is None and weighted:
            found = (population.analysed if is_bound else population.weighted)(self.rows, names)
        elif found is None:
            rows = self.rows if is_bound else population.measured(self.rows, names)
            found = Represented(rows, source="the measured subjects", is_sample=True)
        if found.source:
            self.state.setdefault("sources", {})[call.number] = found.source
        return found if is_bound else population.once_each(found, names)

    def _first_argument(self, call: Call, weighted: bool) -> tuple[Any, Floats | None]:
        cohort = self._cohort(call, weighted=weighted)
        _, args, keywords = self._piece(call.parts, columns_of(cohort.rows, self._read_by(call)))
        return args[0] if args else keywords["x"], cohort.weights

    def _of_cohort(self, call: Call, of_rows: Any, columns: Columns) -> Any:
        """Return the cohort's value of a call that gives ``of_rows`` on the analysed rows."""
        can_weigh = with_weights(*self._piece(call.parts, columns)) is not None
        cohort, run = self._cohort(call, weighted=can_weigh), partial(self._afresh, call=call)
        columns = columns_of(cohort.rows, self._read_by(call))
        if cohort.is_sample and probes.changes_with_weights(run, columns):
            raise ValueError(
                f"the sample is not like the cohort, and {call.name}() cannot be computed with "
                f"weights. {ASK_FOR_NUMBERS}"
            )
        if cohort.weights is None:
            return of_rows if cohort.rows is self.rows else run(columns)
        weighted = with_weights(*self._piece(call.parts, columns))
        assert weighted is not None
        values = weighted(cohort.weights)
        return pd.Series(values, of_rows.index) if isinstance(of_rows, pd.Series) else values


def _on_copies(function: Any, args: tuple[Any, ...], keywords: dict[str, Any]) -> Any:
    """Call a function that may write into its arguments, which may be the user's own columns."""

    def copied(value: Any) -> Any:
        return value.copy() if isinstance(value, (pd.Series, np.ndarray)) else value

    return function(*map(copied, args), **{key: copied(own) for key, own in keywords.items()})
