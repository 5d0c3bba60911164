"""The names that a formula may use with nothing imported."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial, reduce
from typing import Any

import numpy as np
import pandas as pd
import patsy
from formulaic.transforms import TRANSFORMS
from scipy import special, stats

from twophase._inputs.formulas import categories
from twophase._inputs.formulas.memory import Memory, Transform
from twophase._inputs.formulas.operators import number, truth, undefined_where
from twophase._inputs.formulas.splines import SPLINES
from twophase._inputs.formulas.statistics import SCALINGS, STATISTICS
from twophase._support.messages import check_count

_LONGEST = 1_000_000


def _identity(values: Any) -> Any:
    return values


def _of_numbers(function: Callable[[Any], Any]) -> Callable[[Any], Any]:
    return lambda x: function(number(x))


def _log(x: Any, base: float | None = None) -> Any:
    return np.log(number(x)) if base is None else np.log(number(x)) / np.log(base)


def _if_else(test: Any, yes: Any, no: Any) -> Any:
    test = np.asarray(truth(test))
    return pd.Series(np.where(test == 1, yes, no)).mask(np.isnan(test)).to_numpy()


def _pairwise(function: np.ufunc, *values: Any) -> Any:
    return reduce(function, map(number, values))


def _extreme(function: Callable[..., Any], *values: Any, na_rm: bool = True, **options: Any) -> Any:
    """Return R's ``min`` or ``max`` of all the values, which of numbers is Python's too."""
    if options or not any(isinstance(each, (pd.Series, np.ndarray)) for each in values):
        return function(*values, **options)
    return function(pd.Series(_combine(*values)).dropna())


def _combine(*values: Any) -> np.ndarray:
    return np.concatenate([np.ravel(each) for each in values])


def _sequence(from_: float, to: float, by: float | None = None, length_out: Any = None) -> Any:
    if length_out is not None:
        return np.linspace(from_, to, check_count("length.out", length_out, 1, _LONGEST))
    by = (1 if to >= from_ else -1) if by is None else by
    steps = check_count("the number of steps", np.floor((to - from_) / by + 1e-10), 0, _LONGEST)
    return np.clip(from_ + by * np.arange(steps + 1), min(from_, to), max(from_, to))


def _as_logical(x: Any) -> Any:
    truths = truth(x)
    return undefined_where(np.isnan(truths), truths == 1)


def _as_integer(memory: Memory, x: Any) -> Any:
    return np.trunc(categories.as_numeric(memory, x))


def _as_character(x: Any) -> Any:
    groups = categories.groups_of(x)
    return pd.Series(np.array([*map(str, groups.labels), None], dtype=object)[groups.codes])


_MATHEMATICS: dict[str, Any] = {
    **{own.__name__: own for own in (np.exp, np.expm1, np.exp2, np.log2, np.log10, np.log1p)},
    **{own.__name__: own for own in (np.sqrt, np.sign, np.floor, np.trunc)},
    "abs": np.abs,
    **{own.__name__: own for own in (np.sin, np.cos, np.tan, np.tanh)},
    "ceiling": np.ceil,
    "asin": np.arcsin,
    "atan": np.arctan,
    "asinh": np.arcsinh,
    "plogis": special.expit,
    "qlogis": special.logit,
    "pnorm": special.ndtr,
    "qnorm": special.ndtri,
}
# These treat each row alone, once the transforms among them have learnt what they need.
ROW_WISE: dict[str, Any] = {
    **{name: _of_numbers(function) for name, function in _MATHEMATICS.items()},
    **SCALINGS,
    **SPLINES,
    "I": _identity,
    "offset": _identity,
    "log": _log,
    "round": lambda x, digits=0: np.round(number(x), digits),
    "ifelse": _if_else,
    "pmin": partial(_pairwise, np.minimum),
    "pmax": partial(_pairwise, np.maximum),
    "cbind": lambda *columns: np.column_stack([number(column) for column in columns]),
    "is.na": pd.isna,
    "%in%": categories.is_in,
    "C": categories.category,
    "as.factor": categories.factor,
    "strata": categories.strata,
    "interaction": categories.interaction,
    "relevel": Transform(categories.relevel),
    "cut": Transform(categories.cut),
    "as.numeric": Transform(categories.as_numeric),
    "as.double": Transform(categories.as_numeric),
    "as.integer": Transform(_as_integer),
    "as.logical": _as_logical,
    "as.character": _as_character,
    "factor": Transform(categories.remembered_factor),
    "ordered": Transform(partial(categories.remembered_factor, ordered=True)),
}
BUILT_IN: dict[str, Any] = {
    **ROW_WISE,
    **STATISTICS,
    **{name: getattr(patsy, name) for name in ("Treatment", "Sum", "Helmert", "Diff", "Poly")},
    "np": np,
    "pd": pd,
    "contr": TRANSFORMS["contr"],
    "c": _combine,
    "seq": _sequence,
    ":": _sequence,
    "min": partial(_extreme, min),
    "max": partial(_extreme, max),
    "length": len,
    "rank": stats.rankdata,
    "TRUE": True,
    "T": True,
    "FALSE": False,
    "F": False,
    "NULL": None,
    "NA": np.nan,
    "Inf": np.inf,
    "pi": np.pi,
}
