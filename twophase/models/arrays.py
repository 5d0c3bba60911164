"""What the array constructors are given, read with the same checks as a frame's columns."""

from __future__ import annotations

from typing import Any

import numpy as np
import pandas as pd

from twophase._inputs.columns import as_groups, as_numbers, get_column, refuse_rows
from twophase._inputs.formulas.limits import check_cells
from twophase._inputs.formulas.terms import Covariates
from twophase._numerics.arrays import Floats
from twophase.designs.base import Design
from twophase.designs.sample import Sample


class ArrayInput:
    """The sampled, complete rows of ``endog``, ``exog`` and further one-dimensional arguments.

    Pandas arguments are aligned by the index of the first. ``columns`` holds each further
    argument that was given, and ``endog``, as a Series.
    """

    def __init__(
        self, endog: Any, exog: Any, design: Design | None, id: Any, **others: Any
    ) -> None:
        given = {"endog": endog} | {name: v for name, v in others.items() if v is not None}
        pandas = [
            v for v in (endog, exog, *given.values()) if isinstance(v, (pd.Series, pd.DataFrame))
        ]
        self.labelled = bool(pandas)
        index = pandas[0].index if pandas else pd.RangeIndex(len(endog))
        columns = {role: _as_series(values, index, role) for role, values in given.items()}
        x, self.names = _read_exog(exog, index)
        ids = None if id is None else _as_series(id, index, "id")
        outcome = columns.get("status", columns["endog"])
        sample = Sample.of_arrays(outcome, design, ids, self.labelled)
        if len(sample.rows) < len(index):
            x = x[sample.rows]
            columns = {role: column.take(sample.rows) for role, column in columns.items()}
        missing = {
            str(c.name): flags for c in columns.values() if (flags := pd.isna(c.array)).any()
        }
        if not np.isfinite(x.sum()):
            for name, values in zip(self.names, x.T, strict=True):
                refuse_rows(
                    np.isinf(values),
                    pd.Series(values, index[sample.rows], name=name),
                    "is infinite",
                )
                if np.isnan(values).any():
                    missing[name] = np.isnan(values)
        self.sample, kept = sample.complete(missing)
        self.columns = (
            {role: column[kept] for role, column in columns.items()} if missing else columns
        )
        self.exog = x[kept] if missing else x
        if not isinstance(exog, (pd.Series, pd.DataFrame)) and np.may_share_memory(self.exog, exog):
            self.exog = self.exog.copy(order="K")

    def covariates(self) -> Covariates:
        """Return ``exog`` with the arguments ``offset`` and ``strata``."""
        offset, strata = self.columns.get("offset"), self.columns.get("strata")
        values = None if offset is None else as_numbers(offset).copy()
        if values is not None:
            refuse_rows(np.isinf(values), offset, "is infinite")
        return Covariates(self.exog, values, None if strata is None else as_groups(strata))


def _as_series(values: Any, index: pd.Index, role: str) -> pd.Series:
    if isinstance(values, pd.Series):
        return get_column(pd.DataFrame(index=index), values, role)
    if np.shape(values) != (len(index),):
        raise ValueError(
            f"{role} must have one value for each of {len(index):,} rows; its shape is {np.shape(values)}."
        )
    return pd.Series(values, index, name=role, copy=False)


def _read_exog(exog: Any, index: pd.Index) -> tuple[Floats, list[str]]:
    if exog is None:
        return np.empty((len(index), 0)), []
    if isinstance(exog, (pd.Series, pd.DataFrame)):
        frame = pd.DataFrame(exog)
        check_cells(len(index), frame.shape[1])
        x = np.empty((len(index), frame.shape[1]), order="F")
        for place, (_, column) in enumerate(frame.items()):
            aligned = column if frame.index.equals(index) else _as_series(column, index, "exog")
            x[:, place] = as_numbers(aligned, allow_missing=True)
        return x, [str(name) for name in frame.columns]
    x = np.asarray(exog, dtype=np.float64)
    x = x[:, None] if x.ndim == 1 else x
    if x.ndim != 2 or len(x) != len(index):
        raise ValueError(
            f"exog must have {len(index):,} rows and two dimensions; its shape is {x.shape}."
        )
    check_cells(*x.shape)
    return x, [f"x{number + 1}" for number in range(x.shape[1])]
