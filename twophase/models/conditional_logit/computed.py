"""Columns that were computed from a subject's one laboratory value, and so would mix batches."""

from __future__ import annotations

import numpy as np
import pandas as pd
from scipy.special import gammaln

from twophase._inputs.rows import Rows
from twophase._numerics.arrays import Bools, Floats, Ints
from twophase._support.messages import some
from twophase._support.warnings import BatchWarning, warn
from twophase.designs.chance import BEYOND_CHANCE
from twophase.models.conditional_logit.records import (
    COMPUTE_FIRST,
    first_values,
    read_records,
    record_name,
)

_FEW_READINGS = 10
_SCREENED_ROWS = 64  # enough to clear nearly all of a panel of thousands at once


def check_computed(used: list[str], recorded: list[str], rows: Rows) -> list[str]:
    """Refuse a ``used`` column that is clearly computed from a ``recorded`` one; return any notes."""
    record = rows.data[record_name(recorded[0])]
    unlisted = Rows(rows.data, np.flatnonzero(record.isna() | record.isin([""])))
    # A column that varies among those who were not assayed did not come from the assays.
    names = [n for n in used if n not in recorded and unlisted.column(n, "formula").nunique() < 2]
    if not names:
        return []
    sources = _merged_values(recorded, rows)
    for name in names:
        codes = pd.factorize(rows.cleaned(name), sort=True)[0]
        first = np.flatnonzero(codes >= 0)[:_SCREENED_ROWS]
        for source in np.flatnonzero(_follows(codes[first], sources[first])):
            if _chance(codes, sources[:, source]) * len(names) * len(recorded) < BEYOND_CHANCE:
                raise ValueError(
                    f"{name!r} follows {recorded[source]!r} exactly, but has one value a subject, "
                    f"so sets would mix batches. {COMPUTE_FIRST} If it did not come from these "
                    "assays, add it to the results all the same."
                )
    if not len(unlisted):
        return []
    message = (
        f"{some(names)} varies only among the assayed subjects, and has one value for each. If it "
        f"came from these assays, sets mix batches. {COMPUTE_FIRST}"
    )
    return [warn(BatchWarning, message)]


def _merged_values(recorded: list[str], rows: Rows) -> Floats:
    """Return the laboratory's numbers, rows by columns, with NaN for anything else."""
    data = rows.data.loc[:, ~rows.data.columns.duplicated()]
    frame = data.reindex(columns=recorded).take(rows.positions).reset_index(drop=True)
    for name in set(recorded).difference(data.columns.tolist()):  # it was renamed or dropped
        several, values = first_values(read_records(rows.column(record_name(name), "data")))
        frame[name] = pd.Series(values, several, dtype=object)
    for name in frame.select_dtypes(exclude="number"):
        frame[name] = pd.to_numeric(frame[name].astype(object), errors="coerce")
    return frame.to_numpy(np.float64, na_value=np.nan)


def _follows(codes: Ints, sources: Floats) -> Bools:
    """Flag the columns in whose order the codes only rise, only fall, or keep each class together."""
    order = np.argsort(sources, axis=0)
    known = ~np.isnan(np.take_along_axis(sources, order, axis=0))
    steps, classes = np.diff(codes[order], axis=0) * known[1:], len(np.unique(codes))
    in_runs = (np.count_nonzero(steps, axis=0) < classes) & (classes < len(codes))
    return np.asarray((steps >= 0).all(axis=0) | (steps <= 0).all(axis=0) | in_runs)


def _chance(codes: Ints, source: Floats) -> float:
    """Return the chance that unrelated codes follow a column as these do, or 1 if they do not."""
    known = (codes >= 0) & ~np.isnan(source)
    # A subject's rows, or any with the same reading, count once.
    values, first, which = np.unique(source[known], return_index=True, return_inverse=True)
    own = codes[known][first]
    if (own[which] != codes[known]).any() or not _follows(own, values[:, None])[0]:
        return 1.0
    steps = np.diff(own)
    own = codes[known] if len(values) <= _FEW_READINGS else own  # a score's ties are no repeats
    counts = np.unique(own, return_counts=True)[1]
    is_monotone = (steps >= 0).all() or (steps <= 0).all()
    orders = np.log(2) if is_monotone else gammaln(len(counts) + 1)
    return float(np.exp(orders + gammaln(counts + 1).sum() - gammaln(len(own) + 1)))
