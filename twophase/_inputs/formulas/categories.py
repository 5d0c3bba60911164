"""The functions of a formula that make categories, or turn them into numbers."""

from __future__ import annotations

import re
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

import numpy as np
import pandas as pd

from twophase._inputs.columns import Groups, as_groups, as_numbers, cross, label_key
from twophase._inputs.formulas.memory import Memory, Transform, finite_values
from twophase._inputs.formulas.operators import number
from twophase._inputs.formulas.statistics import quantiles
from twophase._numerics.arrays import Ints
from twophase._support.messages import check_count, counted, some

_MAX_BINS = 100_000
_SORTED = "sorted"  # marks a column whose levels were put in order here, and not by the user


@dataclass(frozen=True)
class Category:
    """A factor that is coded by contrasts."""

    groups: Groups
    contrast: Any = None


def known_groups(groups: Groups, known: Groups) -> Groups:
    """Renumber groups as those of a fit, and refuse one that the fit did not see."""
    numbers = known.find(groups.labels)
    unseen = (numbers < 0) & (groups.counts() > 0)
    if unseen.any():
        raise ValueError(
            f"The fit did not see {groups.describe(unseen)} "
            f"({counted(groups.counts()[unseen].sum(), 'row')}); "
            f"it knows {known.describe(np.ones(len(known), dtype=bool))}."
        )
    return Groups(numbers[groups.codes], known.labels, known.names)


def kind_of(column: pd.Series) -> dict[str, Any] | None:
    """Describe a column's categories, if it has any, for ``as_fitted``."""
    if column.dtype != "category":
        return {} if column.dtype == np.float64 else None
    return {"levels": list(column.cat.categories), "ordered": bool(column.cat.ordered)}


def as_fitted(column: pd.Series, kind: dict[str, Any] | None) -> pd.Series:
    """Give new rows' column the categories of the fitted one, or its numbers."""
    if kind is None or kind == kind_of(column):
        return column
    if not kind:
        return column.astype(np.float64) if column.dtype == "category" else column
    groups = groups_of(column)
    known = known_groups(groups, Groups(groups.codes[:0], kind["levels"], groups.names))
    codes = np.where(groups.codes < 0, -1, known.codes)
    values = pd.Categorical.from_codes(codes, kind["levels"], kind["ordered"])
    return pd.Series(values, name=column.name)


def groups_of(values: Any) -> Groups:
    """Read what a formula computed as labels, of which some may be missing."""
    if isinstance(values, Category):
        return values.groups
    return as_groups(pd.Series(values), allow_missing=True)


def _places(labels: Sequence[Any], among: Any) -> Ints:
    """Find each label among some values, or give -1. As in R, 2 and "2" are one label."""

    def key(label: Any) -> Any:
        label = label_key(label)
        is_number = isinstance(label, (int, float, np.number, np.bool_))
        return f"{float(label):.15g}" if is_number else label

    numbers = {key(value): place for place, value in enumerate(np.ravel(np.array(among, object)))}
    return np.array([numbers.get(key(label), -1) for label in labels], dtype=np.intp)


def _as_column(codes: Ints, labels: Sequence[Any], like: Any) -> pd.Series:
    """Make a categorical column, in which labels that are the same are one level."""
    merged, distinct = pd.factorize(pd.Index(labels, tupleize_cols=False))
    values = pd.Categorical.from_codes(np.append(merged, -1)[codes], distinct)
    if isinstance(like, pd.Series):
        return pd.Series(values, like.index, name=like.name)
    return pd.Series(values)


def factor(x: Any, levels: Any = None, labels: Any = None, ordered: bool = False) -> pd.Series:
    """Return a column as categories, with its ``levels`` in some order and under other ``labels``."""
    groups = groups_of(x)
    codes, names = groups.codes, groups.labels
    if levels is not None:
        if np.ndim(levels) != 1:
            raise TypeError("levels must list the categories; for a contrast, write C(x, contrast)")
        places = _places(names, levels)
        if (places < 0).any():
            raise ValueError(f"levels= does not list {groups.describe(places < 0)}")
        own = dict(zip(places, names, strict=True))
        codes = np.append(places, -1)[codes]
        names = [own.get(place, level) for place, level in enumerate(np.array(levels, object))]
    if labels is not None:
        if np.size(labels) != len(names):
            raise ValueError(f"it needs a label for each of {some(names)}")
        names = np.ravel(np.array(labels, object)).tolist()
    column = _as_column(codes, names, x)
    column = column.cat.as_ordered() if ordered else column
    if levels is None:
        column.attrs[_SORTED] = not _is_categorical(x) or _categorical(x).attrs.get(_SORTED)
    return column


def _cohorts_levels(memory: Memory) -> list[Any]:
    """Return the levels of a transform's argument in their order, used or not, as R numbers them."""
    if "levels" not in memory.state:
        column = _categorical(memory.column)
        levels = list(column.cat.categories)
        if column.attrs.get(_SORTED) and all(isinstance(level, str) for level in levels):
            by_letters = sorted(levels, key=lambda level: re.sub(r"[\W_]", "", level.casefold()))
            if levels != by_letters or levels != sorted(levels, key=str.casefold):
                raise ValueError(
                    f"the order of {some(levels)} depends on the computer's language in R. State it, "
                    "as factor(x, levels=c(...))"
                )
        memory.state["levels"] = levels
    return list(memory.state["levels"])


def remembered_factor(
    memory: Memory, x: Any, levels: Any = None, labels: Any = None, ordered: bool = False
) -> pd.Series:
    """Return ``factor``, whose labels go with the same levels in new rows."""
    if levels is None and labels is not None:
        levels = _cohorts_levels(memory)
    return factor(x, levels, labels, ordered)


def category(values: Any, contrast: Any = None, levels: Any = None, **others: Any) -> Category:
    """Mark a factor as categorical: ``C(x)``, ``C(x, Treatment("b"))``, ``C(x, levels=[...])``."""
    contrast = others.pop("contrasts", others.pop("contr", contrast))
    if others:
        raise TypeError(f"C() takes no {some(others)}")
    if levels is not None:
        values = factor(values, list(levels))
    groups = values.groups if isinstance(values, Category) else as_groups(pd.Series(values))
    return Category(groups, contrast() if isinstance(contrast, type) else contrast)


def relevel(memory: Memory, x: Any, ref: Any) -> pd.Series:
    """Put one level first. As in R, a number is the level's place, from 1, and text its label."""
    column = _categorical(x)
    state = memory.state
    if not state:
        levels = list(column.cat.categories) if isinstance(ref, str) else _cohorts_levels(memory)
        places = _places(levels, [ref])
        named = np.flatnonzero(places == 0)
        if not isinstance(ref, str):
            place = check_count("ref", ref, 1) - 1
            if place >= len(levels) or (len(named) and named[0] != place):
                raise ValueError(
                    f"R takes ref={ref} as a place among the levels ({some(levels)}), and not as "
                    "a label. Put the label in quotes"
                )
            named = np.array([place])
        if not len(named) or levels[named[0]] not in set(column.unique()):
            raise ValueError(f"no row has the level {ref!r}; there are {some(column.unique())}")
        state["reference"] = levels[named[0]]
    levels = list(column.cat.categories)
    first = [level for level in levels if level == state["reference"]]
    return column.cat.reorder_categories(first + [own for own in levels if own not in first])


def _categorical(x: Any) -> pd.Series:
    x = pd.Series(x) if isinstance(x, pd.Categorical) else x
    return x if _is_categorical(x) else factor(x)


def _is_categorical(x: Any) -> bool:
    return isinstance(x, (pd.Series, pd.Categorical)) and x.dtype == "category"


def as_numeric(memory: Memory, x: Any) -> Any:
    """Return numbers; as in R, those of a categorical column are its levels' places, from 1."""
    if not (isinstance(x, Category) or _is_categorical(x)):
        return as_numbers(pd.Series(number(x)), allow_missing=True)
    column = _categorical(x)
    own = Groups(column.cat.codes.to_numpy(np.intp), list(column.cat.categories), ["the level"])
    known = Groups(own.codes[:0], _cohorts_levels(memory), own.names)
    return np.where(own.codes < 0, np.nan, known_groups(own, known).codes + 1.0)


def is_in(x: Any, values: Any) -> np.ndarray:
    """Return R's ``x %in% values``."""
    groups = groups_of(x)
    return np.append(_places(groups.labels, values) >= 0, False)[groups.codes]


def strata(*columns: Any) -> Category:
    """Give each combination of some columns its own baseline."""
    parts = [category(column).groups for column in columns]
    return Category(cross(parts, len(parts[0].codes)))


def interaction(*columns: Any, drop: bool = True, sep: str = ".") -> pd.Series:
    """Return the combinations of some columns that occur, the first changing fastest."""
    groups = strata(*columns[::-1]).groups
    labels = [sep.join(map(str, own[::-1])) if len(columns) > 1 else own for own in groups.labels]
    return _as_column(groups.codes, labels, columns[0])


def cut(
    memory: Memory,
    x: Any,
    breaks: Any,
    labels: Any = None,
    include_lowest: bool = False,
    right: bool = True,
    dig_lab: int = 3,
    ordered_result: bool = False,
) -> Any:
    """Return R's ``cut``: the interval between ``breaks``, or of so many equal ones, that holds x."""
    values, state = np.asarray(x, dtype=np.float64), memory.state
    is_count = np.size(breaks) == 1
    if not state:
        if is_count:
            known = finite_values(memory.column, None)[0]
            breaks = np.linspace(known.min(), known.max(), _bins(breaks) + 1)
            breaks[[0, -1]] += np.ptp(known) * np.array([-1e-3, 1e-3])
        state["edges"] = np.sort(np.asarray(breaks, dtype=np.float64))
    edges = state["edges"]
    if not (np.diff(edges) > 0).all():
        raise ValueError(f"its breaks ({some(edges)}) are not distinct")
    codes = np.searchsorted(edges, values, "left" if right else "right") - 1
    if is_count:
        codes = np.clip(codes, 0, len(edges) - 2)
    elif include_lowest:
        codes[values == edges[0 if right else -1]] = 0 if right else len(edges) - 2
    outside = ((codes < 0) | (codes > len(edges) - 2)) & ~np.isnan(values)
    if outside.any():
        raise ValueError(
            f"no interval holds the value in {counted(outside.sum(), 'row')} "
            f"({some(np.unique(values[outside]))}). Widen the breaks, as with -Inf and Inf, or "
            "give include.lowest=TRUE"
        )
    codes[np.isnan(values)] = -1
    if labels is False:
        return np.where(codes < 0, np.nan, codes + 1.0)
    if labels is None:
        labels = _interval_labels(edges, include_lowest, right, dig_lab)
    if len(labels) != len(edges) - 1:
        raise ValueError(f"it needs a label for each of {counted(len(edges) - 1, 'interval')}")
    column = _as_column(codes, np.array(labels, object).tolist(), x)
    return column.cat.as_ordered() if ordered_result else column


def _bins(count: Any) -> int:
    return check_count("the number of intervals", np.ravel(count)[0].item(), 1, _MAX_BINS)


def _interval_labels(edges: Any, include_lowest: bool, right: bool, digits: int) -> list[str]:
    for shown in range(digits, 18):
        written = [f"{edge + 0.0:.{shown}g}".replace("inf", "Inf") for edge in edges]
        if len(set(written)) == len(written):
            break
    labels = [("({},{}]" if right else "[{},{})").format(*pair) for pair in pairwise(written)]
    if include_lowest:
        closed = 0 if right else -1
        labels[closed] = f"[{labels[closed][1:-1]}]"
    return labels


def _pandas_cut(memory: Memory, x: Any, bins: Any, right: bool = True, **options: Any) -> Any:
    """Return ``pd.cut``. Equal intervals span the cohort, and the outer ones hold what is beyond."""
    if not np.isscalar(bins):
        return pd.cut(x, bins, right, **options)
    if not memory.state:
        known = finite_values(memory.column, None)[0]
        memory.state["edges"] = pd.cut(known, _bins(bins), right, retbins=True)[1]
    edges = memory.state["edges"]
    inside = np.nextafter(edges[[0, -1]], edges[[-1, 0]])
    return pd.cut(np.clip(x, *inside), edges, right, **options)


def _pandas_qcut(memory: Memory, x: Any, q: Any, labels: Any = None, **options: Any) -> Any:
    """Return ``pd.qcut`` at the cohort's quantiles. The outer groups hold what is beyond it."""
    shares = np.linspace(0, 1, _bins(q) + 1) if np.isscalar(q) else np.asarray(q)
    if not memory.state:
        values, weights = memory.distribution
        if weights is None:  # pandas rounds its quantiles in its own way
            edges = pd.qcut(values, q, retbins=True, duplicates=options.get("duplicates", "raise"))[
                1
            ]
        else:
            edges = quantiles(values, weights, shares)
        memory.state["edges"] = edges
    edges = memory.state["edges"]
    ends = np.where(shares[[0, -1]] == [0, 1], edges[[0, -1]], [-np.inf, np.inf])
    return pd.cut(np.clip(x, *ends), edges, labels=labels, include_lowest=True, **options)


OF_PANDAS = {pd.cut: Transform(_pandas_cut), pd.qcut: Transform(_pandas_qcut)}
