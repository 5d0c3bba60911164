"""One value for each subject from the laboratory's results, of which a subject may have several."""

from __future__ import annotations

from collections.abc import Collection, Hashable
from dataclasses import dataclass

import numpy as np
import pandas as pd

from twophase._inputs.columns import get_column, holds_numbers
from twophase._numerics.arrays import Ints
from twophase._support.messages import counted, some
from twophase._support.warnings import BatchWarning, warn
from twophase.models.conditional_logit.records import record_aliquots, record_name

_READING = r"[<>≤≥]|[-+−]?[.,]?\d"  # noqa: RUF001 (how "1,5" and "<LOD" begin)
_GOOD, _WORD, _EMPTY = range(3)
_USUAL = 0.8  # the share of one text that makes a column a flag, and not a date or an operator


@dataclass(frozen=True)
class _Assay:
    """A column of results, and whether each cell is a value, a word such as QNS, or empty.

    ``texts`` is None for a column of readings, which are numbers or the like.
    """

    values: pd.Series
    grades: Ints
    texts: pd.Series | None

    @classmethod
    def read(cls, column: pd.Series) -> _Assay:
        if holds_numbers(column):
            return cls(column, np.where(column.isna(), _EMPTY, _GOOD), None)
        texts = column.astype(object).where(column.notna(), "").astype(str).str.strip()
        filled, is_reading = texts != "", texts.str.match(_READING)
        if any(is_reading[among].mean() >= 0.5 for among in (filled, filled & ~texts.duplicated())):
            return cls(column, np.select([is_reading, filled], [_GOOD, _WORD], _EMPTY), None)
        return cls(column, np.where(filled, _GOOD, _EMPTY), texts)

    def take(self, rows: Ints) -> pd.Series:
        """Return some values, as numbers if only failures that are now gone had made them text."""
        values = self.values.take(rows)
        if self.texts is None and (self.values.notna() & (self.grades != _GOOD)).any():
            numbers = pd.to_numeric(values.astype(object), errors="coerce")
            if numbers.count() == (self.grades[rows] != _EMPTY).sum():
                return numbers
        return values


def by_subject(assays: pd.DataFrame, subjects: Ints) -> pd.DataFrame:
    """Return each subject's values, indexed by its number, from a row for each listed specimen.

    Column by column, a subject has the value of the first of its aliquots that did not fail there.
    If anyone has several aliquots, each column comes with a record of them all.
    """
    columns = {name: get_column(assays, name, "results") for name in assays.columns}
    if pd.Index(subjects).is_unique:
        return assays.set_axis(subjects)
    read = {name: _Assay.read(column) for name, column in columns.items()}
    preference = _preference(read.values(), len(subjects))
    distinct, counts = np.unique(subjects, return_counts=True)
    batches = assays["batch"].to_numpy()
    _report_flagged(read, subjects)
    chosen, records = {}, {}
    for name, assay in read.items():
        order = np.lexsort((preference, assay.grades, subjects))
        chosen[name] = assay.take(order[np.cumsum(counts) - counts]).array
        filled = assay.values.mask(assay.grades != _GOOD)
        records[record_name(name)] = record_aliquots(filled.take(order), batches[order], counts)
    return pd.DataFrame(chosen | records, distinct)


def _report_flagged(read: dict[Hashable, _Assay], subjects: Ints) -> None:
    """Warn of readings with an unusual flag, which the subject's other aliquot would hide."""
    readings = [
        own.grades == _GOOD for name, own in read.items() if own.texts is None and name != "batch"
    ]
    has_reading = np.logical_and.reduce(readings) if readings else False
    for name, assay in read.items():
        if assay.texts is not None:
            counts = assay.texts.value_counts()
            is_usual = (assay.texts == counts.index[0]).to_numpy()
            hidden = has_reading & ~is_usual & np.isin(subjects, subjects[is_usual])
            # An empty comment hides nothing, since any other is kept.
            if counts.index[0] and is_usual.mean() >= _USUAL and hidden.any():
                warn(
                    BatchWarning,
                    f"{counted(hidden.sum(), 'further aliquot')} with readings have {name!r} = "
                    f"{some(assay.texts[hidden].unique())}, where the merged data shows "
                    f"{counts.index[0]!r}. ConditionalLogit uses those readings in their own batches. "
                    "If they failed, empty them in the results and merge again.",
                )


def _preference(assays: Collection[_Assay], count: int) -> Ints:
    """Rank the specimens: the most readings first, then the most usual text, then as listed.

    A column counts by how often it is filled, so that an error number does not pass for a reading.
    The usual comment or flag, which is often none, is that of an assay that went well.
    """
    readings, usual = np.zeros((2, count))
    for assay in assays:
        if assay.texts is None:
            good = assay.grades == _GOOD
            readings += good * good.sum()
        else:
            codes = pd.factorize(assay.texts)[0]
            usual += np.bincount(codes)[codes]
    return np.argsort(np.lexsort((-usual, -readings)))
