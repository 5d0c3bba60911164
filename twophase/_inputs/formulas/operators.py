"""R's operators: flags add as numbers, and a comparison with an undefined value is undefined."""

from __future__ import annotations

import operator
from typing import Any

import numpy as np
import pandas as pd

from twophase._inputs.columns import as_indicator


def number(value: Any) -> Any:
    """Return flags as 0 and 1, and anything else as it is."""
    if not isinstance(value, (pd.Series, np.ndarray, np.generic)):
        return value
    kind = value.dtype.kind
    is_objects = kind == "O" and not isinstance(value.dtype, pd.CategoricalDtype)
    if kind == "b" or (is_objects and pd.api.types.infer_dtype(value) == "boolean"):
        return value.astype(np.float64)
    return value


def truth(value: Any) -> Any:
    """Return 1 where a value counts as true, 0 where it is false, and NaN where it is missing."""
    value = number(value)
    if isinstance(value, pd.Series) and value.dtype.kind not in "iuf":
        known = value.notna().to_numpy()
        truths = np.full(len(value), np.nan)
        truths[known] = as_indicator(value[known])
        return pd.Series(truths, value.index)
    return np.abs(np.sign(value * 1.0))


def undefined_where(undefined: Any, values: Any) -> Any:
    """Return values with NaN in some places; flags stay flags if there are none."""
    return number(values) * np.where(undefined, np.nan, 1.0) if np.any(undefined) else values


def both(left: Any, right: Any) -> Any:
    """Return ``left & right``, which is false if either is, whatever the other."""
    left, right = truth(left), truth(right)
    possible = (left != 0) & (right != 0)
    return undefined_where(possible & np.isnan(left + right), possible)


def negation(value: Any) -> Any:
    """Return ``!value``."""
    value = truth(value)
    return undefined_where(np.isnan(value), value == 0)


def either(left: Any, right: Any) -> Any:
    """Return ``left | right``, which is true if either is, whatever the other."""
    return negation(both(negation(left), negation(right)))


def compare(name: str, left: Any, right: Any, strict: bool) -> Any:
    """Apply the comparison of that name. If ``strict``, it is undefined where an operand is."""
    for one, other in ((left, right), (right, left)):
        if isinstance(one, pd.Series) and isinstance(other, (str, int, float)):
            dtype = one.cat.categories.dtype if one.dtype == "category" else one.dtype
            is_text = pd.api.types.is_string_dtype(dtype) and dtype != np.dtype(object)
            if dtype.kind in "biuf" if isinstance(other, str) else is_text:
                raise TypeError(f"it compares numbers with text, so nothing can equal {other!r}")
    flags = getattr(operator, name)(left, right)
    return undefined_where(pd.isna(left) | pd.isna(right), flags) if strict else flags


OPERATORS = {f"_{each.__name__}": each for each in (number, both, either, negation, compare)}
