"""Coefficients and matrices as users give them to a model, and the labels on what they get back."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

import numpy as np
import pandas as pd
from statsmodels.base.data import ModelData, PandasData

from twophase._numerics.arrays import Floats, Ints
from twophase._support.messages import counted, some


class Unlabelled(ModelData):
    """Hands out copies of the estimates, so that editing them leaves the fit as it was."""

    def wrap_output(self, obj: Any, how: str = "columns", names: Any = None) -> Any:
        """Return a copy, with any labels."""
        return super().wrap_output(obj.copy() if isinstance(obj, np.ndarray) else obj, how, names)


class Labelled(Unlabelled, PandasData):
    """The same, as Series and frames."""


def read_params(params: Any, names: list[str], role: str = "params") -> Floats:
    """Read a number for each of ``names``: in their order, or labelled by them."""
    values = np.asarray(params, dtype=np.float64)
    if values.shape != (len(names),):
        raise ValueError(
            f"{role} must be {counted(len(names), 'number')}, for {some(names)}; its shape is "
            f"{values.shape}."
        )
    return values[_order(params.index, names, role)] if isinstance(params, pd.Series) else values


def read_matrix(exog: Any, names: list[str]) -> Floats:
    """Read one row or several, with a column for each of ``names``."""
    matrix = np.asarray(exog, dtype=np.float64)
    if len(names) == 1 and matrix.ndim == 1:
        return matrix[:, None]
    if matrix.shape[-1:] != (len(names),):
        raise ValueError(
            f"exog must have the model's {counted(len(names), 'column')} ({some(names)}), any "
            f"constant included; its shape is {matrix.shape}. The fit's own predict takes a frame "
            "of the variables."
        )
    if isinstance(exog, (pd.Series, pd.DataFrame)):
        return matrix[..., _order(exog.axes[-1], names, "exog")]
    return matrix


def _order(labels: Iterable[Any], names: list[str], role: str) -> Ints:
    """Return where each name is. Other labels go by position, unless that contradicts one."""
    given = [str(label) for label in labels]
    places = {label: place for place, label in enumerate(given)}
    if len(places) == len(names) and places.keys() == set(names):
        return np.array([places[name] for name in names], dtype=np.intp)
    moved = [name for name, own in zip(names, given, strict=True) if name != own and name in places]
    if moved:
        raise ValueError(
            f"{role} has {some(moved)} in another place than the model has, and lacks "
            f"{some([name for name in names if name not in places])}. Give it the model's labels."
        )
    return np.arange(len(names))
