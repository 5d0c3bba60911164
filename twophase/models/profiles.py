"""The rows that a fit is asked to predict for, in the forms that users give them."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

from twophase._inputs.columns import Groups, as_groups, as_numbers, check_frame
from twophase._inputs.formulas.categories import known_groups
from twophase._inputs.formulas.terms import Covariates, Terms
from twophase._inputs.rows import Rows
from twophase._numerics.arrays import Floats, Ints


@dataclass(frozen=True)
class Profiles:
    """Rows to predict for. ``covariates`` is of the ``complete`` ones, given by position."""

    frame: pd.DataFrame
    complete: Ints
    covariates: Covariates

    def for_every_row(self, values: Floats) -> Floats:
        """Give every row a value: the complete rows' own, and NaN for the others."""
        every = np.full((len(self.frame), *values.shape[1:]), np.nan)
        every[self.complete] = values
        return every


def as_frame(newdata: Any, terms: Terms | None, names: list[str]) -> pd.DataFrame:
    """Read a frame, a mapping or a Series; with no ``terms``, also an array with columns ``names``."""
    if isinstance(newdata, pd.DataFrame):
        return newdata
    if isinstance(newdata, pd.Series):
        is_column = terms and newdata.name in terms.formula.columns
        return newdata.to_frame() if is_column else newdata.to_frame().T.infer_objects()
    if isinstance(newdata, dict):
        one_row = all(np.ndim(value) == 0 for value in newdata.values())
        return pd.DataFrame([newdata] if one_row else newdata)
    if terms is not None:
        check_frame(newdata, "newdata")
    array = np.asarray(newdata)
    array = array[:, None] if array.ndim == 1 and len(names) == 1 else np.atleast_2d(array)
    if array.shape[1] != len(names):
        raise ValueError(f"newdata must have {len(names)} columns; its shape is {array.shape}.")
    return pd.DataFrame(array, columns=names)


def array_covariates(
    rows: Rows, names: list[str], has_offset: bool, known: Groups | None
) -> Covariates:
    """Read the covariates of a model that was made from arrays, whose strata are ``known``."""
    exog = np.array([as_numbers(rows.column(name, "newdata")) for name in names])
    offset = as_numbers(rows.column("offset", "newdata")) if has_offset else None
    strata = known and known_groups(as_groups(rows.column("strata", "newdata")), known)
    exog = exog.reshape(len(names), len(rows)).T
    return Covariates(exog, offset, strata)
