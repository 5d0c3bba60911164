"""Splines and polynomials. Their knots are those of the analysed rows, with no weights."""

from __future__ import annotations

from functools import partial
from typing import Any

import numpy as np
from formulaic.transforms import TRANSFORMS
from scipy.interpolate import BSpline

from twophase._inputs.formulas.limits import check_width
from twophase._inputs.formulas.memory import Memory, Transform
from twophase._numerics.arrays import Floats
from twophase._support.messages import some

_HEAP = 0.05  # the share of values at an extreme from which R's rms moves its knots


def _of_formulaic(name: str, memory: Memory, x: Any, *args: Any, **keywords: Any) -> Floats:
    check_width(keywords.get("df", keywords.get("degree", args[0] if args else 0)) or 0, name)
    state = memory.state
    found = TRANSFORMS[name](np.asarray(x, np.float64), *args, **keywords, _state=state)
    values = getattr(found, "__wrapped__", found)
    if isinstance(values, dict):
        state["fields"] = list(values)
        return np.column_stack(list(values.values()))
    if values is not found:
        state["fields"] = list(found.__formulaic_metadata__.column_names)
    return values


def _b_spline(
    memory: Memory,
    x: Any,
    df: int | None = None,
    knots: Any = None,
    degree: int = 3,
    include_intercept: bool = False,
    lower_bound: float | None = None,
    upper_bound: float | None = None,
    extrapolation: str = "raise",
    *,
    intercept: bool = False,
    Boundary_knots: Any = None,
) -> Floats:
    """Call formulaic's ``bs``, which also takes R's names for its arguments here."""
    if df is None and knots is None:
        df = degree + (include_intercept or intercept)
    bounds = (lower_bound, upper_bound) if Boundary_knots is None else sorted(Boundary_knots)
    refuses = extrapolation == "raise"
    basis = _of_formulaic(
        "bs",
        memory,
        x,
        df if knots is None else None,
        None if knots is None else np.sort(np.ravel(knots)),
        degree,
        include_intercept or intercept,
        *bounds,
        "clip" if refuses else extrapolation,  # beyond its range a cubic soon runs away
    )
    low, high, values = memory.state["lower_bound"], memory.state["upper_bound"], np.asarray(x)
    outside = (values < low) | (values > high)
    if refuses and not memory.extrapolate and outside.any():
        raise ValueError(
            f"the spline covers {low:g} to {high:g}, not {some(values[outside])}; give "
            "lower_bound= and upper_bound=, or use ns()"
        )
    return basis


def _natural_spline(
    memory: Memory,
    x: Any,
    df: int | None = None,
    knots: Any = None,
    intercept: bool = False,
    Boundary_knots: Any = None,
) -> Floats:
    """Return R's ``ns``: the cubic B-splines' combinations that are straight beyond the ends."""
    values, state = np.asarray(x, dtype=np.float64), memory.state
    if not state:
        check_width(df or 0, "ns")
        low, high = (values.min(), values.max()) if Boundary_knots is None else Boundary_knots
        if knots is None:
            inner = 0 if df is None else df - 1 - intercept
            if inner < 0:
                raise ValueError(f"df must be {1 + intercept} or more")
            inside = values[(values >= low) & (values <= high)]
            knots = np.quantile(inside, np.linspace(0, 1, inner + 2)[1:-1])
        state["knots"] = _distinct(np.r_[low, np.sort(np.ravel(knots)), high])
        state["fields"] = list(range(1, len(state["knots"]) + intercept))
    ends = state["knots"][[0, -1]]
    count = len(state["knots"]) + 2
    cubics = BSpline(np.pad(state["knots"], 3, "edge"), np.eye(count)[:, 1 - intercept :], 3)
    straight = np.linalg.qr(cubics(ends, 2).T, mode="complete").Q[:, 2:]
    spline = BSpline(cubics.t, cubics.c @ straight, 3)
    held = np.clip(values, *ends)
    return spline(held) + (values - held)[:, None] * spline(ends, 1)[(values > ends[1]) * 1]


def _restricted_spline(memory: Memory, x: Any, parms: Any = 5) -> Floats:
    """Return Harrell's restricted cubic spline, given its knots or their number.

    The columns are x and, for each knot but the last two, a truncated cubic that is straight
    beyond the last knot, divided by the squared distance between the outer knots.
    """
    values, state = np.asarray(x, dtype=np.float64), memory.state
    if not state:
        knots = _usual_knots(values, int(parms)) if np.size(parms) == 1 else np.sort(parms)
        if len(knots) < 3:
            raise ValueError("it needs three knots or more")
        state["knots"], state["fields"] = _distinct(knots), list(range(1, len(knots)))
    knots = state["knots"]
    cubes = np.maximum(values[:, None] - knots, 0) ** 3 / np.ptp(knots) ** 2
    share = (knots[-1] - knots[:-2]) / (knots[-1] - knots[-2])
    bends = cubes[:, :-2] - cubes[:, -2:-1] * share + cubes[:, -1:] * (share - 1)
    return np.column_stack([values, bends])


def _usual_knots(values: Floats, count: int) -> Floats:
    check_width(count, "rcs")
    counts = np.unique(values, return_counts=True)[1]
    if len(counts) <= count + 2 or counts[[0, -1]].max() >= _HEAP * len(values) > 1:
        raise ValueError(
            "so many values are tied that the knots must be given, as rcs(x, c(1, 2, 5))"
        )
    outer = 0.1 if count <= 3 else 0.05 if count <= 6 else 0.025
    knots = np.quantile(values, np.linspace(outer, 1 - outer, count))
    if len(values) < 100:
        knots[[0, -1]] = np.sort(values)[[4, -5]]
    return knots


def _distinct(knots: Floats) -> Floats:
    if not (np.diff(knots) > 0).all():
        raise ValueError(
            f"its knots and ends ({some(knots)}) are not distinct and in order. Give the knots, or "
            "ask for fewer"
        )
    return np.asarray(knots, dtype=np.float64)


SPLINES = {
    **{name: Transform(partial(_of_formulaic, name)) for name in ("cr", "cs", "cc", "poly")},
    "bs": Transform(_b_spline),
    "ns": Transform(_natural_spline),
    "rcs": Transform(_restricted_spline),
}
