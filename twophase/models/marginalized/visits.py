"""Each subject's visits in order, the gaps between them, and terms that split a covariate."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd

from twophase._inputs.columns import as_groups, as_indicator, as_numbers, refuse_rows, truth_of
from twophase._inputs.formulas.formula import Formula, Functions
from twophase._inputs.times import merge_rounding
from twophase._numerics.arrays import Floats, Ints, group_representatives, group_sums
from twophase._storage.stored import Stored
from twophase._support.messages import counted, some
from twophase.designs.sample import Sample

MAX_VISITS = 2_000
SUBJECT_FUNCTIONS = ("within", "between")
_LONG_INTERVAL = 1.5


@dataclass(frozen=True, eq=False)
class VisitOrder(Stored, tag="visits"):
    """The analysed rows, sorted by subject and then by time.

    Attributes
    ----------
    order : the positions among the analysed rows, in that order.
    counts : the number of visits of each subject that has any.
    times : each sorted row's time from the earliest; None if the visits were given none.
    """

    order: Ints
    counts: Ints
    times: Floats | None

    @classmethod
    def read(cls, visit: pd.Series | None, sample: Sample, dependent: bool) -> VisitOrder:
        """Sort the rows, and refuse a doubled visit, or no repeats where the model is ``dependent``."""
        subjects = sample.subjects
        counts = np.bincount(subjects)
        if counts.max() > MAX_VISITS:
            raise ValueError(
                f"id {some(sample.ids[np.flatnonzero(counts > MAX_VISITS)])} has up to "
                f"{counts.max():,} visits; the limit is {MAX_VISITS:,} a subject."
            )
        if dependent and counts.max() == 1:
            raise ValueError(
                "Every subject has one visit, so no dependence between visits can be estimated. "
                "Check id=, or fit a logistic regression with GLM."
            )
        if visit is None:
            return cls(np.argsort(subjects, kind="stable"), counts[counts > 0], None)
        times = _as_visit_times(visit)
        order = np.lexsort((times, subjects))
        repeated = (np.diff(subjects[order]) == 0) & (np.diff(times[order]) == 0)
        if repeated.any():
            doubled = sample.ids[np.unique(subjects[order[1:]][repeated])]
            raise ValueError(
                f"{visit.name!r} repeats a visit for {counted(len(doubled), 'subject')} (id "
                f"{some(doubled)}). If id= is a family or other group, give each subject's own id; "
                "of rows that are copies, keep one."
            )
        return cls(order, counts[counts > 0], times[order])

    @cached_property
    def starts(self) -> Ints:
        """Where each subject's first visit is among the sorted rows."""
        return np.cumsum(self.counts) - self.counts

    @cached_property
    def later(self) -> Ints:
        """Where the other visits are among the sorted rows."""
        return np.delete(np.arange(len(self.order)), self.starts)

    def gaps(self) -> Floats:
        """Return the time from the previous observed visit to each of the ``later`` ones."""
        assert self.times is not None
        return merge_rounding(self.times[self.later] - self.times[self.later - 1])

    def describe_gaps(self) -> str | None:
        """Count the intervals that skip a scheduled visit, or with no schedule the long ones."""
        if self.times is None or not len(self.later):
            return None
        schedule = np.unique(self.times)
        if len(schedule) <= 2 * self.counts.max():
            place = np.searchsorted(schedule, self.times)
            long, what = place[self.later] - place[self.later - 1] > 1, "skip a visit"
        else:
            gaps = self.gaps()
            long = gaps > _LONG_INTERVAL * np.median(gaps)
            what = f"exceed {_LONG_INTERVAL} times the median"
        return f"{long.sum():,} of {counted(len(long), 'interval')} {what}"


def _as_visit_times(visit: pd.Series) -> Floats:
    try:
        times = as_numbers(visit)
    except (TypeError, ValueError) as error:
        if isinstance(visit.dtype, pd.CategoricalDtype) and visit.dtype.ordered:
            return visit.cat.codes.to_numpy(np.float64)
        raise type(error)(f"{error} Visits are numbers, or an ordered Categorical.") from error
    refuse_rows(np.isinf(times), visit, "is infinite")
    return merge_rounding(times - times.min())


def splits_by_subject(formula: Formula) -> bool:
    """Say whether a formula calls ``within`` or ``between``."""
    called = {name for factor in formula.parsed.factors for name in factor.functions}
    return not called.isdisjoint(SUBJECT_FUNCTIONS)


def subject_functions(subjects: Ints) -> Functions:
    """Return ``between(x)``, the subject's mean of x, and ``within(x)``, x less that mean."""

    def between(values: Any) -> Floats:
        numbers = _as_exposure(values)
        present, own = np.unique(subjects, return_inverse=True)
        # Measured from the subject's first value, a constant has exactly no part within.
        first = numbers[group_representatives(own, len(present))][own]
        return first + (group_sums(own, numbers - first, len(present)) / np.bincount(own))[own]

    def within(values: Any) -> Floats:
        return _as_exposure(values) - between(values)

    return {"within": within, "between": between}


def _as_exposure(values: Any) -> Floats:
    column = pd.Series(values, copy=False)
    if column.dtype.kind not in "biuf" and None not in map(truth_of, as_groups(column).labels):
        return as_indicator(column).astype(np.float64)
    return as_numbers(column, allow_missing=True)
