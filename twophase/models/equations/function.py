"""An estimator from one function of the user's."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from functools import cached_property, partial
from typing import Any, NoReturn, Self, cast

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike

from twophase._inputs.columns import Column, as_list, as_numbers
from twophase._inputs.formulas.formula import Formula
from twophase._inputs.formulas.probes import FAILURES
from twophase._inputs.own_code import OwnCode, changed_code
from twophase._inputs.rows import Rows
from twophase._numerics.arrays import Bools, Floats
from twophase._support.messages import some
from twophase.designs.base import Design
from twophase.designs.sample import Sample, allows_several_rows
from twophase.models.equations.base import EquationModel
from twophase.models.equations.results import EquationResults

EquationFunction = Callable[[pd.Series, pd.DataFrame], ArrayLike]


class _Params(pd.Series):
    """The parameters by name, and by position too."""

    def __getitem__(self, key: Any) -> Any:
        return self.iloc[key] if isinstance(key, (int, np.integer)) else super().__getitem__(key)


class EstimatingEquation(EquationModel, tag="estimating equation"):
    """Your own estimator: the parameters at which a weighted sum over the rows is zero.

    It gets the design's variance, the bootstrap, ``rake`` and statsmodels' results. The estimates
    solve sum(w_i * u_i(params)) = 0, and a subject's influence is inverse(A) u_i, where A is minus
    the derivative of that sum. Under a design the intervals use Student's t.

    Parameters
    ----------
    function : callable
        ``function(params, rows)`` returns the rows' unweighted values u_i: an array or frame of rows
        by parameters, or a list with a column for each parameter. ``params`` is a Series, and
        ``rows`` a frame of the sampled rows. A row's values must change smoothly with ``params``,
        and depend on no other subject's rows.
    data : DataFrame
        The cohort, or its sampled rows.
    design : design, optional
        How the measured subjects were chosen. None means that everyone was measured.
    start : mapping
        Each parameter's name and starting value.
    columns : str or list of str, optional
        The columns that the function reads. By default they are found by trying it without the others.
    id, subset
        As in ``GLM.from_formula``.

    Examples
    --------
    >>> def mean_age(params, rows):
    ...     return rows["age"] - params["mean"]
    >>> cohort = tp.datasets.wilms()
    >>> design = tp.CaseCohort(cohort, "event", "subcohort", id="id")
    >>> fit = tp.EstimatingEquation(mean_age, cohort, design, start={"mean": 0.0}).fit()
    >>> round(float(fit.params["mean"]), 1)
    3.7
    """

    title = "Estimating equations"
    _results_class = EquationResults
    function: EquationFunction | OwnCode

    def __init__(
        self,
        function: EquationFunction,
        data: pd.DataFrame,
        design: Design | None = None,
        start: Mapping[str, float] | pd.Series | None = None,
        *,
        columns: str | Sequence[str] | None = None,
        id: Column | None = None,
        subset: Column | None = None,
    ) -> None:
        if not callable(function):
            raise TypeError(
                f"function must be a function of (params, rows); got {some([function])}."
            )
        if not isinstance(start, (Mapping, pd.Series)) or not len(start):
            raise TypeError(
                "start must map each parameter's name to a number, as in {'mean': 0.0}."
            )
        given = pd.Series(start, name="start")
        self.function, self.start = function, as_numbers(given).copy()
        self.param_names = [str(name) for name in given.index]
        several_rows = allows_several_rows(design, id)
        sample = Sample.select(data, design, id=id, subset=subset, several_rows=several_rows)
        named = [str(name) for name in as_list(columns)]
        self.columns = named or self._columns_read(Rows(data, sample.rows))
        sample, rows = sample.complete_rows(data, self.column_formula)
        self._attach(
            np.zeros(len(rows)),
            np.empty((len(rows), 0)),
            sample,
            outcome="",
            names=self.param_names,
            frame=data,
            options={"id": id, "subset": subset},
        )
        sample.require_reach()
        self.fingerprint = None
        self._require_same_code()

    def _call(self, rows: pd.DataFrame, params: Floats) -> Floats:
        labelled = _Params(params, self._names, copy=True)
        return self._as_values(self._own_function(labelled, rows.copy()), rows.index)

    @cached_property
    def _names(self) -> pd.Index:
        return pd.Index(self.param_names)

    def _columns_read(self, rows: Rows) -> list[str]:
        """Find the columns without which the function fails or changes, by halving."""
        names = [
            name for name in rows.data.columns.drop_duplicates(keep=False) if isinstance(name, str)
        ]
        frame = _as_frame(rows, names)
        expected = self._near_start(partial(self._call, frame))

        def needed(tried: list[str], others: list[str]) -> list[str]:
            with suppress(Exception):  # whatever the function raises without a column
                found = self._near_start(partial(self._call, frame[others]))
                if np.array_equal(found, expected, equal_nan=True):
                    return []
            if len(tried) == 1:
                return tried
            first, second = tried[: len(tried) // 2], tried[len(tried) // 2 :]
            kept = needed(first, others + second)
            return kept + needed(second, others + kept)

        read = needed(names, []) if names else []
        if not read:
            raise ValueError("The function must compute its values from the columns of rows.")
        return read

    @cached_property
    def _rows(self) -> pd.DataFrame:
        return _as_frame(Rows(self.frame, self.sample.rows), self.columns)

    @property
    def _own_function(self) -> EquationFunction:
        """The function; in a reopened model, the user's of that name if it gives the same values."""
        if isinstance(self.function, OwnCode):
            found = self.function.find()
            try:
                self._replace(function=found)._require_same_code()
            except FAILURES as error:
                raise changed_code([self.function.name]) from error
            self.function = found
        return cast(EquationFunction, self.function)

    def row_values(self, params: Floats, among: Bools | None = None) -> Floats:
        """Return the unweighted values, rows by parameters, of the analysed rows or some alone."""
        return self._call(self._rows if among is None else self._rows[among], params)

    @property
    def _code_name(self) -> str:
        return self._named_function.name

    @property
    def column_formula(self) -> Formula:
        """A formula that reads the function's columns."""
        return Formula("~ " + " + ".join(f"`{name}`" for name in self.columns), self.columns, {})

    def matrices_of(self, data: pd.DataFrame) -> dict[str, Any]:
        """Return what other values in the same rows would change, by attribute."""
        return {"frame": data}

    def rebuild(self, data: pd.DataFrame | None = None, **changes: Any) -> Self:
        """Return the same model on other data, or with other arguments, such as ``design=``."""
        start = dict(zip(self.param_names, self.start, strict=True))
        options = {"design": self.design, "start": start, **self.options}
        if "function" not in changes:
            if self._sample is not None:
                self._require_same_code()
            options |= {"function": self._own_function, "columns": self.columns}
        return type(self)(data=self.frame if data is None else data, **options | changes)

    @classmethod
    def from_formula(cls, *arguments: Any, **options: Any) -> NoReturn:
        """Refuse: a model with a formula is a subclass of ``RegressionModel``."""
        raise TypeError("EstimatingEquation takes a function. For formulas, see RegressionModel.")

    def predict(self, params: ArrayLike, exog: ArrayLike | None = None) -> NoReturn:
        """Refuse: equations alone predict nothing."""
        raise ValueError("Estimating equations have no predictions; see RegressionModel.")

    def _fields(self) -> dict[str, Any]:
        return super()._fields() | {"function": self._named_function}

    @property
    def _named_function(self) -> OwnCode:
        own = self.function
        return own if isinstance(own, OwnCode) else OwnCode.of(None, own)

    def _facts(self) -> dict[str, Any]:
        return {"Function": self._named_function.name, "Columns": ", ".join(self.columns)}


def _as_frame(rows: Rows, names: list[str]) -> pd.DataFrame:
    """Return some columns as a formula reads them, so that no small integer overflows."""
    columns = {}
    for name in names:
        columns[name] = rows.column(name, "columns").array
        if columns[name].dtype.name != "int64":  # which can index an array
            with suppress(
                NotImplementedError, TypeError, ValueError
            ):  # it may be of no use to the function
                columns[name] = rows.cleaned(name).array
    return pd.DataFrame(columns, rows.index)
