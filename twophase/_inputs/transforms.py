"""The functions that a formula may call with nothing imported."""

from __future__ import annotations

import zlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
import patsy
from formulaic.transforms import TRANSFORMS
from numpy.typing import ArrayLike
from scipy.interpolate import BSpline

from twophase._inputs.columns import Groups, as_groups, cross
from twophase._numerics.arrays import Floats
from twophase._support.messages import some

MAX_COLUMNS = 2_000


def check_width(columns: int, what: str = "The formula") -> None:
    """Refuse a model that is too wide to fit."""
    if columns > MAX_COLUMNS:
        raise ValueError(
            f"{what} expands to {columns:,} columns; the limit is {MAX_COLUMNS:,}. Look for an id "
            "or a measurement used as a category; in a Cox model, put such a factor in strata()."
        )


@dataclass(frozen=True)
class Category:
    """A factor that is coded by contrasts."""

    groups: Groups
    contrast: Any = None


def category(values: Any, contrast: Any = None, levels: Sequence[Any] | None = None) -> Category:
    """Mark a factor as categorical: ``C(x)``, ``C(x, Treatment("b"))``, ``C(x, levels=[...])``."""
    groups = as_groups(pd.Series(values))
    if levels is not None:
        places = Groups(groups.codes[:0], list(levels), groups.names).find(groups.labels)
        if (places < 0).any():
            raise ValueError(f"levels= does not list {groups.describe(places < 0)}")
        order = np.argsort(places)
        labels = [groups.labels[number] for number in order]
        groups = Groups(np.argsort(order)[groups.codes], labels, groups.names)
    return Category(groups, contrast)


def strata(*columns: Any) -> Category:
    """Give each combination of some columns its own baseline."""
    return Category(cross([as_groups(pd.Series(column)) for column in columns], len(columns[0])))


def b_spline(
    x: ArrayLike,
    df: int | None = None,
    knots: ArrayLike | None = None,
    degree: int = 3,
    include_intercept: bool = False,
    lower_bound: float | None = None,
    upper_bound: float | None = None,
    *,
    _state: dict[str, Any],
    _extrapolate: bool,
) -> Floats:
    """Return a B-spline basis, with inner knots at quantiles unless they are given."""
    values = np.asarray(x, dtype=np.float64)
    if not _state:
        if knots is None:
            if df is None or df < degree + include_intercept:
                raise ValueError(f"give knots, or a df of {degree + include_intercept} or more")
            shares = np.linspace(0, 1, df - degree - include_intercept + 2)[1:-1]
            knots = np.quantile(values, shares)
        low = values.min() if lower_bound is None else lower_bound
        high = values.max() if upper_bound is None else upper_bound
        _state["knots"] = np.sort(np.r_[[low, high] * (degree + 1), knots])
    every_knot = _state["knots"]
    outside = (values < every_knot[0]) | (values > every_knot[-1])
    if outside.any() and not _extrapolate:
        raise ValueError(
            f"the spline covers {every_knot[0]:g} to {every_knot[-1]:g}, not "
            f"{some(values[outside])}; give lower_bound= and upper_bound=, or use cr()"
        )
    # Beyond its range a cubic soon runs away, so the basis is held at its value at the edge.
    held = np.clip(values, every_knot[0], every_knot[-1])
    basis = BSpline.design_matrix(held, every_knot, degree).toarray()
    return basis if include_intercept else basis[:, 1:]


def _summary(value: Any, state: dict[str, Any]) -> Any:
    """Return a mean or the like as it was in the fitted rows."""
    return state.setdefault("value", value) if np.ndim(value) == 0 else value


def _quantiles(values: Any, state: dict[str, Any]) -> Any:
    return state.setdefault("value", values)


def _standing(values: Any, state: dict[str, Any]) -> Any:
    """Return ranks or the like, and refuse those of any rows but the fitted ones."""
    digest = zlib.crc32(pd.util.hash_pandas_object(pd.Series(values), index=False).to_numpy())
    if state.setdefault("digest", digest) != digest:
        raise ValueError(
            "it places each row among the others, so it means something else in new rows. Make it "
            "a column of the data, or use standardize() or pd.cut() with fixed edges"
        )
    return values


def _identity(values: Any) -> Any:
    return values


PLAIN: dict[str, Any] = {
    "np": np,
    "pd": pd,
    "C": category,
    "factor": category,
    "I": _identity,
    "offset": _identity,
    "strata": strata,
    "contr": TRANSFORMS["contr"],
    **{name: getattr(np, name) for name in ("exp", "log", "log2", "log10", "log1p", "sqrt")},
    **{name: getattr(patsy, name) for name in ("Treatment", "Sum", "Helmert", "Diff", "Poly")},
}
STATEFUL = ("bs", "cr", "cc", "poly", "center", "scale", "standardize")
REMEMBERED = {"_summary": _summary, "_quantiles": _quantiles, "_standing": _standing}


def stateful_functions(
    states: list[dict[str, Any]], extrapolate: bool
) -> dict[str, Callable[..., Any]]:
    """Return the transforms that learn from the data, for one evaluation of one expression.

    The n-th call made keeps what it learns in ``states[n]``, and uses it from then on.
    """
    calls = 0

    def bind(name: str) -> Callable[..., Any]:
        def transform(x: Any, *args: Any, **kwargs: Any) -> Any:
            nonlocal calls
            if calls == len(states):
                states.append({})
            state, calls = states[calls], calls + 1
            if name in REMEMBERED:
                return REMEMBERED[name](x, state)
            if name in ("bs", "cr", "cc", "poly"):
                size = kwargs.get("df", kwargs.get("degree", args[0] if args else 0))
                check_width(size or 0, name)
            if name == "bs":
                return b_spline(x, *args, **kwargs, _state=state, _extrapolate=extrapolate)
            values = TRANSFORMS[name](np.asarray(x, np.float64), *args, **kwargs, _state=state)
            values = getattr(values, "__wrapped__", values)
            return np.column_stack(list(values.values())) if isinstance(values, dict) else values

        return transform

    return {name: bind(name) for name in (*STATEFUL, *REMEMBERED)}
