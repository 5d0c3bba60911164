"""Follow-up times and events, with their checks."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike

from twophase._inputs.columns import as_indicator, as_numbers, refuse_rows
from twophase._numerics.arrays import Bools, Floats, Ints
from twophase._storage.stored import Stored
from twophase._support.messages import counted, some

ROUNDING = 1.5e-8


@dataclass(frozen=True, eq=False)
class FollowUp(Stored, tag="follow-up"):
    """Rows that are at risk at t when ``entry < t <= exit``; with no entry, from time 0 on."""

    entry: Floats | None
    exit: Floats
    event: Bools

    @classmethod
    def read(cls, entry: pd.Series | None, exit: pd.Series, event: pd.Series) -> FollowUp:
        """Read the columns, and merge times that are equal up to rounding."""
        stop = as_times(exit)
        if entry is None:
            return cls(None, merge_rounding(stop), as_indicator(event))
        start, stop = merge_rounding(np.concatenate([as_times(entry), stop])).reshape(2, -1)
        refuse_rows(
            start >= stop,
            entry,
            f"is not before {exit.name!r}",
            "A subject is at risk from just after entry, so correct or remove these rows.",
        )
        return cls(start, stop, as_indicator(event))

    def take(self, rows: Ints | Bools) -> FollowUp:
        """Keep some rows."""
        entry = None if self.entry is None else self.entry[rows]
        return FollowUp(entry, self.exit[rows], self.event[rows])

    def refuse_overlap(self, subjects: Ints, ids: pd.Index) -> None:
        """Refuse rows of one subject that cover the same time; ``ids`` is by subject number."""
        order = np.lexsort((self.exit, subjects))
        overlaps = subjects[order[1:]] == subjects[order[:-1]]
        if self.entry is not None:
            overlaps &= self.entry[order[1:]] < self.exit[order[:-1]]
        if overlaps.any():
            doubled = ids[np.unique(subjects[order[1:]][overlaps])]
            raise ValueError(
                f"The rows of {counted(len(doubled), 'subject')} ({ids.name or 'id'} "
                f"{some(doubled)}) overlap in time. If id= is a family, clinic or other group, "
                "give each subject's own id instead. A subject with several rows needs an entry "
                "time in each, and intervals that do not overlap; of rows that are copies, keep one."
            )


def as_times(column: pd.Series) -> Floats:
    """Read a complete column of finite times that are not negative."""
    times = as_numbers(column)
    if len(times) and not 0 <= times.min() <= times.max() < np.inf:
        refuse_rows(np.isinf(times), column, "is infinite", "Censor at the end of follow-up.")
        refuse_rows(times < -ROUNDING, column, "is negative", "Choose an earlier time origin.")
        return np.maximum(times, 0.0)
    return times


def requested_times(times: ArrayLike, name: str = "times") -> Floats:
    """Read the time or times at which an estimate is wanted."""
    return as_times(pd.Series(np.atleast_1d(times), name=name))


def rounding_margin(times: Floats, typical: float) -> Floats:
    """Return how far from each time another may be and still count as equal to it.

    The margin is relative for large times and absolute for small ones. It shrinks with the
    ``typical`` time, so that a choice of very large units does not merge distinct times.
    """
    return ROUNDING * np.maximum(times, min(1.0, typical))


def merge_rounding(times: Floats) -> Floats:
    """Return a copy in which each run of times that are equal up to rounding has its smallest."""
    ordered = np.sort(times)
    gaps = ordered[1:] - ordered[:-1]
    close = gaps <= rounding_margin(ordered[1:], ordered.sum() / max(len(ordered), 1))
    if not gaps[close].any():
        return times.copy()
    run_starts = np.maximum.accumulate(np.where(close, 0, np.arange(1, len(times))))
    merged = np.empty_like(times)
    merged[np.argsort(times)] = ordered[np.append(0, run_starts)]
    return merged
