"""Neyman's allocation of a budget over strata, on influence values."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd

from twophase._inputs.columns import Column, Columns, Groups, as_list, as_numbers, refuse_rows
from twophase._inputs.subjects import retyped_ids
from twophase._numerics.arrays import Floats, Ints, group_sums
from twophase._support.messages import check_choice, check_count, counted, some
from twophase.designs.cells import allocate
from twophase.designs.cohort import CohortReader
from twophase.models.results import Results
from twophase.models.wrapper import ResultsWrapper
from twophase.protocols.risk_model import is_fit, unwrapped

_ROUNDING = 1e-20


def optimal_allocation(
    data: pd.DataFrame,
    influence: ResultsWrapper | Column | pd.DataFrame,
    size: int,
    strata: Columns,
    *,
    term: str | Sequence[str] | None = None,
    id: Column | None = None,
) -> pd.Series:
    """Share a budget among strata so that a weighted estimate has the least variance.

    With S the standard deviation of the influence values in a stratum of N subjects, the sizes n
    are the whole numbers that minimise the sum of N^2 S^2 / n, with at least two in each stratum.

    Parameters
    ----------
    data : DataFrame
        The whole cohort.
    influence : results, str, Series or DataFrame
        A fit whose influence values stand in for those of the planned one: to the whole cohort
        with a proxy for the marker, or to a pilot sample under its design. Or the values
        themselves, for every row.
    size : int
        The number of assays.
    strata : str, Series or list of them
        The sampling strata. The outcome is usually one of them.
    term : str or list of str, optional
        The coefficients of interest, where there are several. For more than one, the sum of
        their variances is minimised, each relative to the full cohort's.
    id : str, optional
        The column of subjects' ids. A fit brings its own.

    Returns
    -------
    Series
        The sizes by stratum, for ``Stratified.draw(data, sizes, strata)``.
    """
    fit = _own_fit(influence) if is_fit(influence) else None
    reader = CohortReader(data, id if fit is None else _id_of(fit), check_order=False)
    groups = reader.groups(strata, "strata")
    available = groups.counts()
    if check_count("size", size) > available.sum():
        raise ValueError(f"size is {size:,}, but the cohort has {available.sum():,} subjects.")
    values, weights = (
        _of_columns(reader, influence, term) if fit is None else _of_fit(reader, fit, term)
    )
    variances = stratum_variances(values, weights, groups)
    scales = weights @ values**2
    if (available @ variances <= _ROUNDING * scales).any():
        raise ValueError(
            "The influence values do not vary within strata, so any allocation will do."
        )
    sizes = neyman_sizes(int(size), np.sqrt(variances @ (1 / scales)), available)
    return pd.Series(sizes, groups.to_index(), name="size")


def neyman_sizes(total: int, deviations: Floats, available: Ints) -> Ints:
    """Return the whole numbers that minimise the variance, given each stratum's SD."""
    shares = available * deviations
    sizes = allocate(total, shares, available)
    # Rounding is not quite optimal. The variance is convex, so single moves reach the minimum.
    while True:
        gain = np.where(sizes < available, shares**2 / np.maximum(sizes * (sizes + 1.0), 1), -1)
        loss = np.where(sizes > 2, shares**2 / np.maximum(sizes * (sizes - 1.0), 1), np.inf)
        if gain.max() <= loss.min():
            return sizes
        sizes[gain.argmax()] += 1
        sizes[loss.argmin()] -= 1


def stratum_variances(values: Floats, weights: Floats, strata: Groups) -> Floats:
    """Estimate each column's variance in each stratum, from the subjects that have a weight."""
    known = strata.counts(weights > 0)
    unknown = known < np.minimum(strata.counts(), 2)
    if unknown.any():
        raise ValueError(
            f"The fit has fewer than two subjects with {strata.describe(unknown)}, so the spread "
            "of influence there is unknown. Merge such a stratum with a similar one."
        )
    shares = (weights / group_sums(strata.codes, weights, len(strata))[strata.codes])[:, None]
    deviations = values - group_sums(strata.codes, shares * values, len(strata))[strata.codes]
    squares = group_sums(strata.codes, shares * deviations**2, len(strata))
    return squares * (known / np.maximum(known - 1, 1))[:, None]


def _own_fit(fit: object) -> Results:
    results = unwrapped(fit)
    if not (isinstance(results, Results) and results.has_influence):
        raise TypeError(
            "influence must be a twophase fit that has influence values, or the values."
        )
    return results


def _id_of(fit: Results) -> Column | None:
    return fit.model.options.get("id") if fit.design is None else fit.design.subjects.id_name


def _chosen(table: pd.DataFrame, term: str | Sequence[str] | None) -> pd.DataFrame:
    if term is None and table.shape[1] > 1:
        raise ValueError(f"Say with term= which to optimise for, of {some(table.columns)}.")
    for name in as_list(term):
        check_choice("term", name, table.columns)
    return table if term is None else table[as_list(term)]


def _of_fit(reader: CohortReader, fit: Results, term: Any) -> tuple[Floats, Floats]:
    table, ids = _chosen(fit.influence, term), reader.subjects.ids
    if fit.df[table.columns].isna().any():
        raise ValueError(
            "The fit has no finite estimate of that term, so it has no influence values."
        )
    places = ids.get_indexer(table.index) if ids.is_unique else np.full(len(table), -1)
    if (places < 0).any():
        raise ValueError(
            f"The fit has {counted((places < 0).sum(), 'subject')} ({some(table.index[places < 0])}) "
            "whom the data lacks, or does not identify. Fit it to this data."
            + retyped_ids(ids, table.index[places < 0])
        )
    # Those whom a fit to the cohort left out have no influence; those outside a pilot are unknown.
    values, weights = (
        np.zeros((len(ids), table.shape[1])),
        np.full(len(ids), float(fit.design is None)),
    )
    values[places], weights[places] = table.to_numpy(), fit.model.sample.weights
    return values, weights


def _of_columns(
    reader: CohortReader, influence: Column | pd.DataFrame, term: Any
) -> tuple[Floats, Floats]:
    specs = [influence]
    if isinstance(influence, pd.DataFrame):
        specs = [column for _, column in _chosen(influence, term).items()]
    subjects, rows = reader.subjects, []
    for spec in specs:
        column = subjects.column(reader.data, spec, "influence")
        rows.append(as_numbers(column))
        refuse_rows(np.isinf(rows[-1]), column, "is infinite")
    return group_sums(subjects.codes, np.column_stack(rows), len(subjects)), np.ones(len(subjects))
