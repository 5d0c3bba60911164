"""A formula's factors, evaluated as numbers or as categories."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

import numpy as np
import pandas as pd

from twophase._inputs.columns import (
    Groups,
    as_groups,
    as_numbers,
    cross,
    holds_numbers,
    refuse_dates,
    refuse_numbers_as_text,
    refuse_rows,
)
from twophase._inputs.formulas.categories import Category, known_groups
from twophase._inputs.formulas.expression import Expression
from twophase._inputs.formulas.formula import Formula, Functions
from twophase._inputs.formulas.memory import State
from twophase._inputs.formulas.parsing import Term
from twophase._inputs.rows import Rows
from twophase._numerics.arrays import Floats

Factor = Category | Floats  # numbers are columns-by-rows


def factor_values(factor: Factor) -> np.ndarray:
    """Return what tells rows apart, with rows on the last axis: a category's codes, or numbers."""
    return factor.groups.codes if isinstance(factor, Category) else factor


def evaluate_factors(
    formula: Formula,
    rows: Rows,
    states: dict[str, State],
    functions: Functions | None = None,
    extrapolate: bool = False,
    levels: dict[str, Groups] | None = None,
    only: Iterable[Expression] | None = None,
) -> dict[str, Factor]:
    """Evaluate the formula's factors, or ``only`` some of them, on complete rows."""
    factors: dict[str, Factor] = {}
    for expression in formula.parsed.factors if only is None else only:
        text = expression.text
        if expression.is_name:
            values = rows.numbers(text)
            values = rows.cleaned(text) if values is None else values
        else:
            own = states.setdefault(text, {})
            values = formula.evaluate(expression, rows, own, functions, extrapolate)
            if levels is None and isinstance(values, pd.DataFrame):
                own["fields"] = list(map(str, values.columns))
        categorical = None if levels is None else text in levels
        factor = _as_factor(values, expression, rows, categorical)
        if levels is not None and isinstance(factor, Category):
            factor = Category(known_groups(factor.groups, levels[text]))
        factors[text] = factor
    return factors


def _as_factor(values: Any, expression: Expression, rows: Rows, categorical: bool | None) -> Factor:
    """Read a factor as numbers or categories: as in the fit if ``categorical`` says, else by type."""
    if isinstance(values, Category):
        return values
    text = expression.text
    if np.shape(values)[:1] != (len(rows),):
        raise ValueError(f"{text} does not give one value for each row.")
    if np.ndim(values) == 1 and (categorical or getattr(values, "dtype", None) != np.float64):
        column = pd.Series(values, copy=False).set_axis(rows.index).rename(text)
        if categorical is None and not (holds_numbers(column) or expression.is_call_of("offset")):
            refuse_dates(column)
            groups = as_groups(column)
            if expression.is_name and pd.api.types.is_string_dtype(column.dtype):
                refuse_numbers_as_text(text, groups)
            if column.dtype.kind == "b":
                flags = column.to_numpy(bool).astype(np.intp)
                groups = Groups(flags, [False, True], groups.names)
            return Category(groups)
        if categorical:
            return Category(as_groups(column))
        values = as_numbers(column, allow_missing=True)
    numbers = np.atleast_2d(np.asarray(values, dtype=np.float64).T)
    if not np.isfinite(numbers).all():
        named = pd.Series(index=rows.index, name=text, dtype=float)
        refuse_rows(
            np.asarray(~np.isfinite(numbers).all(axis=0)), named, "is infinite or undefined"
        )
    return numbers


def crossed_strata(terms: Iterable[Term], factors: dict[str, Factor], size: int) -> Groups | None:
    """Return the combinations of the ``strata()`` terms, if there are any."""
    texts = dict.fromkeys(f.text for term in terms for f in term if f.is_call_of("strata"))
    parts = [factor.groups for text in texts if isinstance(factor := factors[text], Category)]
    return cross(parts, size) if parts else None
