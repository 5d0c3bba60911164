"""Copies of what users hand over, which their later edits cannot reach."""

from __future__ import annotations

from typing import Any, TypeVar, cast
from weakref import WeakValueDictionary

import numpy as np
import pandas as pd

Value = TypeVar("Value")
Labelled = TypeVar("Labelled", bound=pd.DataFrame | pd.Series)

_ALWAYS_COPIES_ON_WRITE = int(pd.__version__.partition(".")[0]) >= 3
_WORTH_SHARING = 2**17  # cells
# The latest copy of each large frame, by the frame's id, for as long as some model holds it.
_copies: WeakValueDictionary[int, pd.DataFrame] = WeakValueDictionary()


def snapshot(value: Value) -> Value:
    """Copy a frame, a Series or an array, or those in a list, tuple or dict. Keep anything else."""
    return cast("Value", _copy(value))


def _copy(value: Any) -> Any:
    if isinstance(value, (pd.DataFrame, pd.Series)):
        if _ALWAYS_COPIES_ON_WRITE or pd.options.mode.copy_on_write is True:
            return _with_own_index(value.copy(deep=False))
        return _shared_copy(value) if value.ndim == 2 else _with_own_index(value.copy())
    if isinstance(value, (np.ndarray, pd.api.extensions.ExtensionArray)):
        return value.copy()
    if isinstance(value, dict):
        return {key: _copy(item) for key, item in value.items()}
    return type(value)(map(_copy, value)) if type(value) in (list, tuple) else value


def _with_own_index(copy: Labelled) -> Labelled:
    # Even a deep copy shares its index, which may be a view of a column or an array.
    copy.index = copy.index.copy(deep=True)
    return copy


def _shared_copy(frame: pd.DataFrame) -> pd.DataFrame:
    """Copy a frame once for all the models that are made from it, as in a loop over markers."""
    if frame.size < _WORTH_SHARING:
        return _with_own_index(frame.copy())
    copy = _copies.get(id(frame))
    if copy is None or not (copy is frame or _identical(copy, frame)):
        copy = _with_own_index(frame.copy())
        _copies[id(frame)] = _copies[id(copy)] = copy
    return copy


def _identical(first: pd.DataFrame, second: pd.DataFrame) -> bool:
    """Say whether frames are equal, also in their axes' names and the order of their categories."""
    return (
        first.index.identical(second.index)
        and first.columns.identical(second.columns)
        and first.equals(second)
        and all(
            one.categories.equals(other.categories)
            for one, other in zip(first.dtypes, second.dtypes, strict=True)
            if isinstance(one, pd.CategoricalDtype)
        )
    )
