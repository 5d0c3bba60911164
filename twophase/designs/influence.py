"""Influence values as users give them, matched to a design's sampled subjects."""

from __future__ import annotations

from typing import Any

import numpy as np
import pandas as pd

from twophase._inputs.subjects import Subjects, retyped_ids
from twophase._numerics.arrays import Floats, Ints, group_sums
from twophase._support.messages import counted


def per_sampled_subject(influence: Any, subjects: Subjects, sample: Ints) -> Floats:
    """Return a row for each of ``sample``, from values by row, by subject or by sampled subject."""
    by_index = isinstance(influence, (pd.Series, pd.DataFrame))
    by_id = by_index and subjects.id_name and influence.index.name == subjects.id_name
    hint = ""
    if by_id and influence.index.is_unique:
        hint = retyped_ids(subjects.ids, influence.index[~influence.index.isin(subjects.ids)])
        influence = influence.reindex(subjects.ids[sample])
    elif by_index and not influence.index.equals(subjects.index):
        influence = influence.reindex(subjects.index)
    values = np.asarray(influence, dtype=np.float64)
    values = values.reshape(len(values), -1)
    if len(values) == len(subjects.index):
        values = group_sums(subjects.codes, values[subjects.rows], len(subjects))
    if len(values) == len(subjects):
        values = values[sample]
    if len(values) != len(sample):
        raise ValueError(
            f"influence has {counted(len(values), 'row')}; the design has "
            f"{counted(len(subjects), 'subject')}, of whom {len(sample):,} are sampled."
        )
    unknown = ~np.isfinite(values).all(axis=1)
    if unknown.any():
        who = subjects.describe(sample[unknown])
        raise ValueError(f"influence is missing or infinite for the sampled {who}.{hint}")
    return values
