"""The variables to impute: what is known of each, subject by subject."""

from __future__ import annotations

import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from numbers import Real
from typing import Any

import numpy as np
import pandas as pd

from twophase._inputs.columns import (
    SINGLE_PRECISION,
    as_groups,
    as_indicator,
    as_numbers,
    holds_numbers,
    refuse_dates,
    refuse_numbers_as_text,
    refuse_rows,
)
from twophase._inputs.formulas.expression import Expression
from twophase._inputs.rows import Rows
from twophase._inputs.subjects import Subjects
from twophase._numerics.arrays import Bools, Floats, Ints
from twophase._storage.stored import Stored
from twophase._support.messages import counted, some

FEWEST_MEASURED = 10
_MOST_VALUES = 5  # numbers that take no more values than this are categories
_SCALES = {"C": "category", "factor": "category", "I": "linear"}
SHAPES = {
    "linear": "normal",
    "root": "normal in its cube root",
    "log": "log-normal",
}


@dataclass(frozen=True, eq=False)
class ImputedVariable(Stored, tag="imputed variable"):
    """One variable, with a value for each subject.

    Attributes
    ----------
    values : numbers, or positions in ``labels``; NaN where unmeasured or below the limit.
    labels : the categories, or None for a continuous variable.
    is_number, is_ordered : whether the data holds it as numbers, or as ordered categories.
    scale : "category"; or "linear", "root" or "log", on which a number is normal below its limit;
        or "auto" until one of those three is chosen.
    limit, below : each subject's detection limit (or minus infinity), and who is below it.
    """

    name: str
    values: Floats
    labels: list[Any] | None
    is_number: bool
    scale: str
    limit: Floats
    below: Bools
    is_ordered: bool = False

    @property
    def known(self) -> Bools:
        """Flag the subjects who have a value."""
        return ~np.isnan(self.values)

    @property
    def measured(self) -> Bools:
        """Flag the subjects who have a value, or are below the limit."""
        return self.known | self.below

    @property
    def shape(self) -> str:
        """The distribution that it is given, in words."""
        return "a free distribution" if self.labels is None else "categories"

    def take(self, subjects: Ints) -> ImputedVariable:
        """Keep some subjects."""
        return replace(
            self,
            values=self.values[subjects],
            limit=self.limit[subjects],
            below=self.below[subjects],
        )

    def decode(self, values: Floats) -> Any:
        """Return values of the variable as a column of a frame."""
        if self.labels is None:
            return values
        gaps = np.isnan(values)
        codes = np.where(gaps, -1, values).astype(np.intp)
        if self.is_number:
            return np.append(self.labels, np.nan)[codes]
        if self.labels[0] is False:
            flags = codes == 1
            return pd.arrays.BooleanArray(flags, gaps) if gaps.any() else flags
        return pd.Categorical.from_codes(codes, self.labels, self.is_ordered)

    def stand_ins(self, order: Ints) -> Floats:
        """Fill the gaps with the known values, in turn; ``order`` sorts the subjects by id."""
        filled, known = self.values.copy(), self.known[order]
        filled[order[~known]] = np.resize(filled[order[known]], len(order) - known.sum())
        return filled


def read_target(response: Expression | None, text: str) -> tuple[str, str | None]:
    """Return the variable left of the ~, and the scale that is asked for there."""
    if response is not None and response.is_name:
        return response.text, None
    if response is not None:
        scale = next((s for call, s in _SCALES.items() if response.is_call_of(call)), None)
        name = response.values[-1] if response.values else ""
        if _is_log_of(name, response):
            return name, "log"
        if scale and response.arguments() == {0: Expression(name, is_name=True)}:
            return name, scale
    raise ValueError(
        f"impute={text!r} must have a column left of the ~, as in 'x ~ z': plain, or as log(x), "
        "C(x) or I(x)."
    )


def _is_log_of(name: str, expression: Expression) -> bool:
    return bool(re.fullmatch(rf"(np\.)?log(2|10)?\(`?{re.escape(name)}`?\)", expression.text))


def scale_in_model(name: str, factors: Sequence[Expression], has_limit: bool) -> str | None:
    """Return the scale that the analysis needs: a category in C(x), and positive in log(x)."""
    for factor in factors:
        if name not in factor.values:
            continue
        if factor.is_call_of("strata") or factor.is_call_of("offset"):
            raise ValueError(
                f"{factor.text} cannot use the imputed variable {name!r}. Make it a covariate, or "
                "leave out the rows that lack it with subset=."
            )
        if factor.categorized == name:
            return "category"
    calls = "log|log2|log10" + "|sqrt" * has_limit  # a measured zero has a root
    positive = re.compile(rf"\b({calls})\(`?{re.escape(name)}`?\)")
    return "log" if any(positive.search(factor.text) for factor in factors) else None


def by_variable(given: Any, role: str, names: list[str]) -> dict[str, Any]:
    """Read an argument that maps variables to values; with one variable, the value will do."""
    if given is None:
        return {}
    if not isinstance(given, Mapping):
        if len(names) > 1:
            raise TypeError(f"With several imputed variables, {role} must be a mapping by name.")
        return {names[0]: given}
    if unknown := [name for name in given if name not in names]:
        raise ValueError(
            f"{role} names {some(unknown)}, which impute= does not; it has {some(names)}."
        )
    return dict(given)


def read_variable(
    name: str, scale: str | None, rows: Rows, subjects: Subjects, limit: Any, below: Any
) -> ImputedVariable:
    """Read a variable from the ``rows`` that may hold it. One row of a subject is enough."""
    column, codes = rows.column(name, "impute"), subjects.of_row[rows.positions]
    refuse_dates(column)
    limits, censored = np.full(len(subjects), -np.inf), np.zeros(len(subjects), dtype=bool)
    labels, is_number = None, limit is not None or holds_numbers(column)
    if limit is not None:
        if scale == "category":
            raise ValueError(f"{name!r} is a category, and cannot have a detection limit.")
        values, row_limits, flags = _read_censored(column, rows, limit, below)
        limits[codes[~np.isnan(row_limits)]] = row_limits[~np.isnan(row_limits)]
        censored[codes[flags]] = True
        values = np.where(flags, row_limits, values)
    elif below is not None:
        raise ValueError(f"below_limit needs a detection_limit for {name!r}.")
    elif is_number or scale in ("linear", "log"):
        values, is_number = _read_numbers(column), True
    if not is_number or (limit is None and _is_category(values, scale)):
        groups = as_groups(column, allow_missing=True)
        if scale is None and pd.api.types.is_string_dtype(column.dtype):
            with _advice_on_limits(column):
                refuse_numbers_as_text(name, groups)
        labels, values = groups.labels, np.where(groups.codes < 0, np.nan, groups.codes)
    own = _one_value_each(values, codes, subjects, name)
    own[censored] = np.nan
    scale = "category" if labels is not None else scale or "auto"
    is_ordered = isinstance(column.dtype, pd.CategoricalDtype) and bool(column.dtype.ordered)
    return ImputedVariable(name, own, labels, is_number, scale, limits, censored, is_ordered)


def check_known(variable: ImputedVariable) -> None:
    """Refuse a variable whose measurements cannot support a model."""
    name, known = variable.name, variable.values[variable.known]
    if len(known) < FEWEST_MEASURED:
        raise ValueError(
            f"{name!r} has a value for {counted(len(known), 'sampled subject')}; imputation needs "
            f"{FEWEST_MEASURED} or more. Merge the measurements into the data before fitting."
        )
    if known.min() == known.max():
        raise ValueError(f"{name!r} has the same value for every measured subject.")
    lowest = np.append(known, variable.limit[variable.below])
    if variable.scale == "log" and lowest.min() <= 0:
        raise ValueError(
            f"{name!r} is used on a log scale, but is not positive for "
            f"{counted((lowest <= 0).sum(), 'subject')}. If they were below a limit, give "
            "detection_limit=."
        )


def _is_category(values: Floats, scale: str | None) -> bool:
    if scale in ("category", "linear"):
        return scale == "category"
    known = values[~np.isnan(values)]
    return len(set(known[:200])) <= _MOST_VALUES and len(np.unique(known)) <= _MOST_VALUES


def _marked_below(column: pd.Series) -> Bools:
    """Flag the values that a laboratory wrote as "<0.5" or "<LOD"."""
    if holds_numbers(column):
        return np.zeros(len(column), dtype=bool)
    groups = as_groups(column, allow_missing=True)
    marked = [str(label).startswith(("<", "≤")) for label in groups.labels]
    return np.array([*marked, False])[groups.codes]


@contextmanager
def _advice_on_limits(column: pd.Series) -> Iterator[None]:
    try:
        yield
    except ValueError as error:
        if not _marked_below(column).any():
            raise
        raise ValueError(f"{error} To impute them as censored, give detection_limit=.") from None


def _read_numbers(column: pd.Series) -> Floats:
    with _advice_on_limits(column):
        values = as_numbers(column, allow_missing=True)
    refuse_rows(np.isinf(values), column, "is infinite")
    return values


def _read_censored(
    column: pd.Series, rows: Rows, limit: Any, below: Any
) -> tuple[Floats, Floats, Bools]:
    """Return each row's value and limit, and whether it is below that limit."""
    if isinstance(limit, (Real, float)):
        if isinstance(limit, bool) or not np.isfinite(float(limit)):
            raise ValueError(f"detection_limit must be a finite number or a column; got {limit!r}.")
        limits = np.full(len(column), float(limit))
    else:
        limits = _read_numbers(rows.column(limit, "detection_limit"))
    flags = _marked_below(column)
    if flags.any():
        _check_stated_limits(column[flags], limits[flags])
    if below is not None:
        given = rows.column(below, "below_limit")
        filled = as_groups(given, allow_missing=True).codes >= 0
        flags[filled] |= as_indicator(given[filled])
    values = np.full(len(column), np.nan)
    values[~flags] = _read_numbers(column[~flags])
    lacking = np.isnan(limits) & (flags | ~np.isnan(values))
    refuse_rows(lacking, column, "has no detection limit", "Give one for every measurement.")
    if below is None:
        flags |= values <= limits + SINGLE_PRECISION * np.abs(limits)
    return values, limits, flags


def _check_stated_limits(marked: pd.Series, limits: Floats) -> None:
    stated = pd.to_numeric(marked.astype(str).str.strip("<≤= "), errors="coerce")
    stated = stated.to_numpy(np.float64, na_value=np.nan)
    differs = np.abs(stated - limits) > SINGLE_PRECISION * np.abs(limits)
    problem = f"states another limit than detection_limit ({some(marked[differs].unique())})"
    refuse_rows(differs, marked, problem, "If the limit varies, give it as a column.")


def _one_value_each(values: Floats, codes: Ints, subjects: Subjects, name: str) -> Floats:
    filled = ~np.isnan(values)
    values, codes = values[filled], codes[filled]
    own = np.full(len(subjects), np.nan)
    own[codes] = values
    varies = own[codes] != values
    if varies.any():
        raise ValueError(
            f"{name!r} is imputed once for each subject, but varies between the rows of "
            f"{subjects.describe(np.unique(codes[varies]))}."
        )
    return own
