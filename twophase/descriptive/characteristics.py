"""The table of baseline characteristics, weighted up to the cohort."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

from twophase._inputs.columns import (
    Column,
    Columns,
    Groups,
    as_groups,
    as_list,
    as_numbers,
    holds_numbers,
    refuse_dates,
    refuse_numbers_as_text,
    refuse_rows,
    truth_of,
)
from twophase._inputs.rows import Rows
from twophase._numerics.arrays import Bools, Floats
from twophase._numerics.measures.linearized import weighted_mean
from twophase._numerics.measures.ranks import weighted_quantiles
from twophase._storage.stored import Stored
from twophase._support.report import Contents, Report
from twophase.designs.base import Design
from twophase.designs.sample import Sample

MAX_LEVELS = 100
OVERALL = "Overall"
_MISSING = "(missing)"
_STATISTICS = ["subjects", "count", "estimate", "se", "sd", "q1", "median", "q3"]


@dataclass(frozen=True, eq=False, repr=False)
class BaselineTable(Stored, tag="baseline table"):
    """The cohort's characteristics, as estimated from the sample."""

    table: pd.DataFrame
    sizes: pd.DataFrame
    facts: dict[str, Any]
    notes: list[str]

    def __repr__(self) -> str:
        return str(self.summary())

    def to_frame(self) -> pd.DataFrame:
        """Return unrounded numbers, indexed by ``variable``, ``level`` and ``group``.

        ``subjects`` is the number in the sample, and ``count`` the number they stand for.
        ``estimate`` is a mean or a share, with the design's ``se``. A variable that is a number
        also has ``sd``, ``q1``, ``median`` and ``q3``.
        """
        return self.table.copy()

    def summary(self) -> Report:
        """Return the table for a paper; it has ``as_html``, ``as_latex`` and ``as_csv``."""
        lines = {name: [f"{size:,.0f}" for size in row] for name, row in self.sizes.iterrows()}
        for (variable, level, _), row in self.table.iterrows():
            for name, text in _cells(variable, level, row):
                lines.setdefault(name, []).append(text)
        frame = pd.DataFrame(list(lines.values()), list(lines), self.sizes.columns)
        return Report(Contents("Baseline characteristics", self.facts, [frame], self.notes))


def _cells(variable: str, level: str, row: pd.Series) -> Iterator[tuple[str, str]]:
    if level:
        share = "-" if np.isnan(row["estimate"]) else f"{100 * row['estimate']:.1f}"
        yield f"{variable}: {level}, n (%)", f"{row['count']:,.0f} ({share})"
        return
    size = next((abs(x) for x in (row["sd"], row["estimate"]) if abs(x) > 0), 1.0)
    decimals = max(0, 2 - int(np.floor(np.log10(size))))
    mean, sd, q1, median, q3 = (
        "-" if np.isnan(value) else f"{value:,.{decimals}f}"
        for value in row[["estimate", "sd", "q1", "median", "q3"]]
    )
    yield f"{variable}, mean (SD)", f"{mean} ({sd})"
    yield f"{variable}, median (quartiles)", f"{median} ({q1}, {q3})"


def baseline_table(
    data: pd.DataFrame,
    columns: Columns,
    design: Design | None = None,
    *,
    by: Column | None = None,
    categorical: str | Sequence[str] | None = None,
    subset: Column | None = None,
) -> BaselineTable:
    """Describe the cohort from its sample, with the design's weights.

    Parameters
    ----------
    data : DataFrame
        The cohort, or its sampled rows, with one row a subject.
    columns : str, Series or list of them
        Numbers get a mean, SD and quartiles. Indicators, text and categories get counts and
        percentages of those who have a value. Missing values get a line of their own.
    design : design, optional
        How the measured subjects were chosen. None means that everyone was measured.
    by : str or Series, optional
        Groups, such as the outcome, that each get a column beside the overall one.
    categorical : str or list of str, optional
        Those of ``columns`` whose numbers are codes, such as a stage.
    subset : str or Series, optional
        An indicator of the rows to describe.
    """
    sample = Sample.select(data, design, subset=subset)
    rows = Rows(data, sample.rows)
    series = [rows.column(spec, "columns") for spec in as_list(columns)]
    names, coded = [column.name for column in series], as_list(categorical)
    if not names or len(set(names)) < len(names):
        raise ValueError("columns must list one or more columns, each with a name of its own.")
    if design is not None:
        design.cohort.refuse_draw_flag(names)
    for name in coded:
        if name not in names:
            raise ValueError(f"categorical lists {name!r}, which is not among the columns.")
    groups = {OVERALL: np.ones(len(rows), dtype=bool)}
    if by is not None:
        split = _levels(rows.column(by, "by"))
        for _, flags in _members(split):
            sample.require_trait(flags, "by=")
        groups = {f"{split.names[0]} = {name}": flags for name, flags in _members(split)} | groups
    sample.require_reach()
    weights = sample.weights[sample.subjects]
    table = {}
    for column in series:
        for level, values in _describe(column, column.name in coded):
            for group, within in groups.items():
                row = _statistics(sample, values, weights * within, is_number=not level)
                table[str(column.name), level, group] = row
    index = pd.MultiIndex.from_tuples(table, names=["variable", "level", "group"])
    sizes = {"Subjects": [weights @ within for within in groups.values()]}
    facts: dict[str, Any] = {"Design": "none (full cohort)"}
    notes = []
    if design is not None:
        sizes = {"Sampled": [within.sum() for within in groups.values()], **sizes}
        facts = {"Design": design.description, "Cohort": design.cohort_size}
        notes = [*design.notes, "All but the first line are weighted estimates for the cohort."]
    return BaselineTable(
        pd.DataFrame(list(table.values()), index, _STATISTICS),
        pd.DataFrame(list(sizes.values()), list(sizes), list(groups)),
        facts,
        notes,
    )


def _levels(column: pd.Series) -> Groups:
    groups = as_groups(column, allow_missing=True)
    if len(groups) > MAX_LEVELS:
        raise ValueError(
            f"{column.name!r} has {len(groups):,} categories; the limit is {MAX_LEVELS}. Cut it "
            "into bands, or leave it out."
        )
    return groups


def _members(groups: Groups) -> Iterator[tuple[str, Bools]]:
    for code, name in enumerate(groups.labels):
        yield str(name), groups.codes == code
    if (groups.codes < 0).any():
        yield _MISSING, groups.codes < 0


def _describe(column: pd.Series, is_coded: bool) -> Iterator[tuple[str, Floats]]:
    """Yield each line's level, or "" for a number, and the values to average; NaN is left out."""
    refuse_dates(column)
    groups = as_groups(column, allow_missing=True)
    missing = groups.codes < 0
    truths = [truth_of(name) for name in groups.labels[:MAX_LEVELS]]
    if truths and None not in truths and not is_coded:
        yield "yes", np.append(np.array(truths, dtype=np.float64), np.nan)[groups.codes]
    elif holds_numbers(column) and not is_coded:
        numbers = as_numbers(column, allow_missing=True)
        refuse_rows(np.isinf(numbers), column, "is infinite")
        yield "", numbers
    else:
        if not (is_coded or isinstance(column.dtype, pd.CategoricalDtype)):
            refuse_numbers_as_text(column.name, groups, "list it in categorical=")
        for code, name in enumerate(_levels(column).labels):
            yield str(name), np.where(missing, np.nan, groups.codes == code)
    if missing.any():
        yield _MISSING, missing.astype(np.float64)


def _statistics(sample: Sample, values: Floats, weights: Floats, is_number: bool) -> list[float]:
    weights = weights * ~np.isnan(values)
    values, used, total = np.nan_to_num(values), weights > 0, weights.sum()
    if not used.any():
        return [0, 0.0, *[np.nan] * 6]
    mean = weighted_mean(values, weights)
    error = sample.standard_error(sample.by_subject((mean.influence * used)[:, None]))
    if not is_number:
        return [int(used @ values), float(weights @ values), mean.value, error, *[np.nan] * 4]
    size = int(used.sum())
    squares = weights @ (values - mean.value) ** 2 / total
    sd = np.sqrt(squares * size / (size - 1)) if size > 1 else np.nan
    quartiles = weighted_quantiles(values, weights, [0.25, 0.5, 0.75])
    return [size, total, mean.value, error, sd, *quartiles]
