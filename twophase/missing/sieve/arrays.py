"""What the sieve models' array constructors are given."""

from __future__ import annotations

from typing import Any

import numpy as np
import pandas as pd

from twophase._inputs.columns import as_groups, as_list, as_numbers, get_column, refuse_rows
from twophase._inputs.formulas.categories import Category
from twophase._inputs.formulas.factors import Factor
from twophase._inputs.formulas.terms import Covariates
from twophase._numerics.arrays import Floats
from twophase._support.messages import refuse_unused, some
from twophase.designs.base import Design
from twophase.designs.sample import Sample
from twophase.missing.conditioning import Variable
from twophase.missing.sieve.formulas import SieveInput
from twophase.missing.sieve.members import Members, SplitColumns, require_measured


def read_arrays(
    endog: Any, exog: Any, expensive: Any, sieve: Any, design: Design | None, **others: Any
) -> tuple[SieveInput, dict[str, pd.Series], dict[str, Any]]:
    """Return the input, the one-dimensional arguments as Series, and the labels for the model."""
    pandas = [each for each in (endog, exog) if isinstance(each, (pd.Series, pd.DataFrame))]
    index = pandas[0].index if pandas else pd.RangeIndex(len(endog))
    if not pandas and design is not None and len(index) == len(design.subjects.index):
        index = design.subjects.index
    if design is None or design.subjects.id_name is None:
        refuse_unused("a design that was declared with id=", id=others["id"])
    rows = pd.DataFrame(index=index)
    covariates = _columns(exog, rows, "exog")
    names = list(covariates)
    given = {"endog": endog, **others}
    vectors = {k: get_column(rows, v, k) for k, v in given.items() if v is not None}
    if design is not None and "id" not in vectors and len(index) == len(design.subjects.index):
        outcome = vectors.get("status", vectors["endog"])
        Sample.of_arrays(outcome, design, None, bool(pandas))  # refuses rows that were re-sorted
    bins = {} if sieve is None else _columns(sieve, rows, "sieve")
    expensive = [_name_of(column, names) for column in as_list(expensive)]

    # A prefix keeps the names from clashing with each other or with the columns of the design.
    every = {("exog", k): v for k, v in covariates.items()} | {
        ("sieve", k): v for k, v in bins.items()
    }
    every |= {(k, k): v for k, v in vectors.items()}
    frame = pd.DataFrame({f"{role} {k}": v.array for (role, k), v in every.items()}, index)
    if design is not None and design.subjects.id_name is not None:
        known = design.subjects
        ids = vectors.get("id")
        if ids is None:
            ids = (
                known.expand(known.ids.to_numpy(object), None, "id").reindex(index).infer_objects()
            )
        frame[known.id_name] = ids.array
    costly = [f"exog {name}" for name in expensive]
    cheap = [name for name in frame.columns if name not in costly]
    members, measured = Members.of_frame(frame, design).read(
        frame, lambda rows: rows.missing(cheap), costly
    )
    require_measured(measured, expensive)

    kept = members.sample.rows
    vectors = {role: column.take(kept) for role, column in vectors.items()}
    is_costly = np.isin(names, expensive)
    values = [
        _finite(covariates[n].take(kept[measured] if n in expensive else kept)) for n in names
    ]
    split = SplitColumns.build(
        np.array([np.ones(len(kept)) if c else v for c, v in zip(is_costly, values, strict=True)]),
        np.vstack([np.ones(measured.sum()), *(values[a] for a in np.flatnonzero(is_costly))]),
        np.where(is_costly, np.cumsum(is_costly), 0),
        measured,
    )
    variables = [
        Variable(n, (n,), v[None]) for n, v in zip(names, values, strict=True) if n not in expensive
    ]
    offset = _finite(vectors["offset"]) if "offset" in vectors else None
    strata = as_groups(vectors["strata"]) if "strata" in vectors else None
    if offset is not None:
        variables.append(Variable("offset", ("offset",), offset[None]))
    if strata is not None:
        variables.append(Variable("strata", ("strata",), codes=strata.codes))
    factors: dict[str, Factor] | None = None
    if len(bins) == 1:
        factors = {"bins": Category(as_groups(next(iter(bins.values())).take(kept)))}
    elif bins:
        factors = {"basis": np.array([_finite(column.take(kept)) for column in bins.values()])}
    columns = Covariates(split.matrix(), offset, strata)
    labels = {"outcome": str(vectors["endog"].name), "names": names, "labelled": bool(pandas)}
    return (
        SieveInput(members, split, columns, expensive, variables, None, [], factors, []),
        vectors,
        labels,
    )


def _columns(values: Any, rows: pd.DataFrame, role: str) -> dict[str, pd.Series]:
    if isinstance(values, (pd.Series, pd.DataFrame)):
        items = pd.DataFrame(values).items()
        return {str(name): get_column(rows, column, role) for name, column in items}
    array = np.asarray(values)
    columns = array.reshape(len(array), -1).T
    names = [f"x{number + 1}" for number in range(len(columns))]
    return {n: get_column(rows, c, role).rename(n) for n, c in zip(names, columns, strict=True)}


def _name_of(column: Any, names: list[str]) -> str:
    if isinstance(column, (int, np.integer)) and 0 <= column < len(names):
        return names[column]
    if column not in names:
        raise ValueError(
            f"expensive lists {column!r}, which is neither the name nor the position of a column "
            f"of exog ({some(names)})."
        )
    return str(column)


def _finite(column: pd.Series) -> Floats:
    values = as_numbers(column)
    refuse_rows(np.isinf(values), column, "is infinite")
    return values.copy()
