"""Means, standard deviations and quantiles, as R, NumPy and pandas write them, and with weights."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from functools import partial
from typing import Any

import numpy as np
import pandas as pd

from twophase._inputs.formulas.expression import Expression
from twophase._inputs.formulas.memory import Memory, State, Transform, finite_values
from twophase._numerics.arrays import Floats
from twophase._numerics.measures.ranks import weighted_quantiles

_QUARTILES = (0.0, 0.25, 0.5, 0.75, 1.0)
_LEARNT = {"center": "centre", "scale": "scale", "edges": "cut points", "value": "value"}
_MOST_SHOWN = 11


def _mean(x: Floats, weights: Floats | None) -> Any:
    return np.average(x, axis=0, weights=weights)


def _variance(x: Floats, weights: Floats | None, ddof: float = 1) -> Any:
    size = len(x) if weights is None else weights.sum()
    return _mean((x - _mean(x, weights)) ** 2, weights) * size / (size - ddof)


def _deviation(x: Floats, weights: Floats | None, ddof: float = 1) -> Any:
    return np.sqrt(_variance(x, weights, ddof))


def quantiles(x: Floats, weights: Floats | None, q: Any = 0.5) -> Any:
    """Return quantiles: R's default ones, or with weights those of the weighted distribution."""
    return np.quantile(x, q) if weights is None else weighted_quantiles(x, weights, q)


def _percentiles(x: Floats, weights: Floats | None, q: Any) -> Any:
    return quantiles(x, weights, np.asarray(q) / 100)


def _quantiles_of_r(x: Floats, weights: Floats | None, probs: Any = _QUARTILES) -> Any:
    return quantiles(x, weights, probs)


def _interquartile_range(x: Floats, weights: Floats | None) -> Any:
    return np.ptp(quantiles(x, weights, [0.25, 0.75]))


def _of_r(statistic: Callable[..., Any]) -> Callable[..., Any]:
    def unweighted(x: Any, *args: Any, na_rm: bool = True, **keywords: Any) -> Any:
        if (args or keywords) and statistic is not _quantiles_of_r:
            raise TypeError("a summary takes one column, and na.rm= by name")
        return statistic(*finite_values(x, None), *args, **keywords)

    _WEIGHTED[unweighted] = statistic
    return unweighted


_OF_SERIES: dict[str, Callable[..., Any]] = {
    "mean": _mean,
    "var": _variance,
    "std": _deviation,
    "median": quantiles,
    "quantile": quantiles,
}
_OF_ARRAYS: dict[str, Callable[..., Any]] = {
    **_OF_SERIES,
    "var": partial(_variance, ddof=0),
    "std": partial(_deviation, ddof=0),
    "percentile": _percentiles,
}
_WEIGHTED: dict[Any, Callable[..., Any]] = {
    getattr(np, prefix + name): statistic
    for name, statistic in _OF_ARRAYS.items()
    for prefix in ("", "nan")
} | {np.average: _mean}
STATISTICS = {
    "mean": _of_r(_mean),
    "var": _of_r(_variance),
    "sd": _of_r(_deviation),
    "median": _of_r(quantiles),
    "quantile": _of_r(_quantiles_of_r),
    "IQR": _of_r(_interquartile_range),
}


def with_weights(
    function: Any, args: tuple[Any, ...], keywords: dict[str, Any]
) -> Callable[[Floats], Any] | None:
    """Return a call as a function of the rows' weights, or None if it has no such form."""
    owner = getattr(function, "__self__", None)
    if isinstance(owner, (pd.Series, np.ndarray)):
        methods = _OF_SERIES if isinstance(owner, pd.Series) else _OF_ARRAYS
        statistic, args = methods.get(function.__name__), (owner, *args)
    else:
        statistic = next((own for known, own in _WEIGHTED.items() if known is function), None)
    options = {k: v for k, v in keywords.items() if k not in ("axis", "skipna", "na_rm")}
    if "x" in options or "a" in options:
        args = (options.pop("x", options.pop("a", None)), *args)
    if statistic is None or np.ndim(args[0]) != 1 or options.keys() - {"ddof", "q", "probs"}:
        return None
    if len(args) > 1 and statistic not in (quantiles, _percentiles, _quantiles_of_r):
        return None
    return lambda weights: statistic(*finite_values(args[0], weights), *args[1:], **options)


def _scale(
    memory: Memory, x: Any, center: Any = True, scale: Any = True, ddof: float = 1
) -> Floats:
    """Subtract a centre and divide by a scale: the cohort's, given numbers, or with False none."""
    state = memory.state
    if not state:
        if center is True:
            center = _mean(*memory.distribution)
        if scale is True:  # about the centre, as in R
            values, weights = memory.distribution
            size = len(values) if weights is None else weights.sum()
            scale = np.sqrt(_mean((values - center) ** 2, weights) * size / (size - ddof))
        state["center"] = None if center is False else center
        state["scale"] = None if scale is False else scale
    values = np.asarray(x, dtype=np.float64)
    values = values if state["center"] is None else values - state["center"]
    return values if state["scale"] is None else values / state["scale"]


def _standardize(
    memory: Memory, x: Any, center: Any = True, rescale: Any = True, ddof: float = 0
) -> Floats:
    return _scale(memory, x, center, rescale, ddof)


SCALINGS = {
    "scale": Transform(_scale),
    "center": Transform(partial(_scale, scale=False)),
    "standardize": Transform(_standardize),
}


def describe_learnt(factors: Iterable[Expression], states: dict[str, State]) -> list[str]:
    """Say which centres, scales and cut points were used, where a sample's would have differed."""
    notes = []
    for factor in factors:
        state = states.get(factor.text, {})
        for number, source in state.get("sources", {}).items():
            own = state[number]
            shown = [
                f"{word} {', '.join(f'{value:.5g}' for value in np.ravel(own[key]))}"
                for key, word in _LEARNT.items()
                if np.asarray(own.get(key)).dtype.kind in "iuf" and np.size(own[key]) <= _MOST_SHOWN
            ]
            if shown:
                call = factor.program.calls[number].name
                said = f"In {factor.text}, {call}() has the {' and '.join(shown)}"
                notes.append(f"{said}, from {source}, taken as fixed.")
    return list(dict.fromkeys(notes))
