"""Each set's own batch's values, for subjects who were assayed in several batches."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

from twophase._inputs.columns import SINGLE_PRECISION, as_groups, as_numbers, refuse_rows
from twophase._inputs.formulas.categories import known_groups
from twophase._inputs.formulas.terms import Terms
from twophase._inputs.rows import Rows
from twophase._numerics.arrays import Bools, Floats, Ints, group_representatives
from twophase._storage.stored import Stored
from twophase._support.messages import counted, some
from twophase._support.warnings import MissingDataWarning, warn
from twophase.models.conditional_logit.computed import check_computed
from twophase.models.conditional_logit.records import (
    COMPUTE_FIRST,
    first_values,
    read_records,
    record_name,
    recorded_columns,
)
from twophase.models.conditional_logit.sets import MatchedRows


@dataclass(frozen=True, eq=False)
class OtherAliquots(Stored, tag="other aliquots"):
    """The members whose set's batch holds another aliquot than their row's, and its covariates."""

    members: Ints
    exog: Floats
    offset: Floats | None


@dataclass(frozen=True)
class OwnBatches:
    """The sets less the ``failed`` members, who have no value from their set's batch."""

    matched: MatchedRows
    others: OtherAliquots | None
    failed: int
    notes: list[str]


def own_batches(terms: Terms, rows: Rows, matched: MatchedRows) -> OwnBatches:
    """Give the members of each set the values of the batch that holds them all."""
    recorded = recorded_columns(rows.data)
    if not recorded:
        return OwnBatches(matched, None, 0, [])
    formula = terms.formula
    used = formula.columns_of(formula.parsed.factors)
    assayed = [name for name in used if name in recorded]
    notes = check_computed(
        [n for n in used if any(n in f.own_values for f in formula.parsed.factors)], recorded, rows
    )
    if not assayed:
        return OwnBatches(matched, None, 0, notes)
    columns = {name: rows.cleaned(name).take(matched.rows) for name in used}
    moved, failed, mixed = np.zeros((3, len(matched.rows)), dtype=bool)
    for name in assayed:
        records = read_records(rows.column(record_name(name), "data"))
        _refuse_edited(name, rows, records)
        values, apart = _choose([records[row] for row in matched.rows], matched)
        mixed |= apart
        if values:
            places = np.arange(len(moved))
            places[list(values)], moved[list(values)] = len(moved) + np.arange(len(values)), True
            both = pd.concat([columns[name], _like(name, rows, list(values.values()))])
            columns[name] = both.take(places)
    frame = pd.DataFrame({n: c.array for n, c in columns.items()}, rows.index.take(matched.rows))
    for flags in formula.missing(Rows(frame), response=False).values():
        failed |= flags
    notes.append(f"Each set has its own batch's values of {some(assayed)}, and of no other column.")
    if mixed.any():
        notes[-1] += (
            f" The exceptions are {counted(mixed.sum(), 'set')} that no batch held "
            "whole, where batch effects do not cancel."
        )
    if failed.any():
        sets = matched.labels[np.logical_or.reduceat(failed, matched.starts)]
        message = (
            f"Left out {counted(failed.sum(), 'member')} of {counted(len(sets), 'set')} "
            f"({some(sets)}), whose assay of {some(assayed)} failed in that set's batch. Their "
            "values from other batches would bring in the batch effect."
        )
        notes.append(warn(MissingDataWarning, message))
    matched, kept = matched.without(failed)
    members, others = np.flatnonzero(moved[kept]), None
    if len(members):
        try:
            found = terms.covariates(Rows(frame, kept[members]), extrapolate=True)
        except ValueError as error:
            raise ValueError(
                f"A term cannot be applied to the further aliquots of {some(assayed)}, so compute "
                f"it in the laboratory's results before PullList.merge. {error}"
            ) from error
        others = OtherAliquots(members, found.exog, found.offset)
    return OwnBatches(matched, others, int(failed.sum()), notes)


def _choose(records: list[dict[int, Any]], matched: MatchedRows) -> tuple[dict[int, Any], Bools]:
    """Return the members' values that are not their rows'; flag the sets with no common batch."""
    values = {}
    apart = np.zeros(len(records), dtype=bool)  # by member: a set's flag is on its first
    for start, size in zip(matched.starts.tolist(), matched.sizes.tolist(), strict=True):
        own = records[start : start + size]
        shared = set(own[0]).intersection(*own[1:])
        if not shared:
            apart[start] = True
            continue
        # Where two batches hold the set: one in which the case has a value, and the most others.
        *_, batch = min(
            (own[0][b] is None, sum(record[b] is None for record in own), b) for b in shared
        )
        for member, record in enumerate(own, start):
            if batch != next(iter(record)):
                values[member] = record[batch]
    return values, apart


def _like(name: str, rows: Rows, values: list[Any]) -> pd.Series:
    """Return recorded values as the column holds its own: as numbers, or as its labels."""
    given, column = pd.Series(values, name=record_name(name), dtype=object), rows.cleaned(name)
    try:
        if rows.numbers(name) is not None:
            return pd.Series(as_numbers(given, allow_missing=True))
        known = as_groups(column, allow_missing=True)
        codes = known_groups(as_groups(given.dropna()), known).codes
    except ValueError as error:
        raise ValueError(
            f"Cannot use the other aliquots of {name!r}: {error} Make any change in the "
            "laboratory's results, with a failed assay left empty, and merge them again."
        ) from None
    examples = np.full(len(given), -1)
    examples[given.notna()] = group_representatives(known.codes + 1, len(known) + 1)[codes + 1]
    return column.reset_index(drop=True).reindex(examples)


def _refuse_edited(name: str, rows: Rows, records: list[dict[int, Any]]) -> None:
    several, values = first_values(records)
    column = rows.cleaned(name).take(several)
    merged = _like(name, rows, values).set_axis(column.index)
    if rows.numbers(name) is None:
        same = (merged == column).fillna(False) | (merged.isna() & column.isna())
    else:
        same = np.isclose(merged, column, rtol=SINGLE_PRECISION, atol=0, equal_nan=True)
    refuse_rows(
        ~np.asarray(same, dtype=bool),
        column,
        f"has changed since it was merged, and no longer agrees with {record_name(name)!r},",
        COMPUTE_FIRST,
    )
