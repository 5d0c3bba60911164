"""Follow-up cut into episodes, for effects that change with time."""

from __future__ import annotations

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike

from twophase._inputs.subjects import Subjects
from twophase._inputs.times import FollowUp, merge_rounding, requested_times
from twophase._support.messages import some

MAX_EPISODE_CELLS = 400_000_000
_ADDED_COLUMNS = 5  # what the entry, the period and the working arrays take


def split_follow_up(
    data: pd.DataFrame, time: str, event: str, at: ArrayLike, entry: str | None = None
) -> pd.DataFrame:
    """Cut each row's follow-up at some times, so that an effect can differ between the periods.

    Parameters
    ----------
    data : DataFrame
        It needs a column of ids, by which the model will know a subject's rows.
    time, event : str
        The columns of exit times and events. Only a row's last episode keeps its event.
    at : float or list of float
        Where to cut.
    entry : str, optional
        The column of entry times. Without one, a column ``entry`` is added.

    Returns
    -------
    DataFrame
        A row per episode, with ``period`` numbered from 1. Fit it with
        ``"Surv(entry, time, event) ~ x:C(period)"``.
    """
    subjects = Subjects.read(data, None)
    taken = [name for name in ["period", *["entry"] * (entry is None)] if name in data.columns]
    if taken:
        raise ValueError(f"The data has a column {some(taken)} already; rename it.")
    stop = subjects.column(data, time, "time")
    start = (
        pd.Series(0.0, stop.index, name="entry")
        if entry is None
        else subjects.column(data, entry, "entry")
    )
    rows = FollowUp.read(start, stop, subjects.column(data, event, "event"))
    assert rows.entry is not None
    size = len(rows.exit)
    merged = merge_rounding(np.concatenate([rows.entry, rows.exit, requested_times(at, "at")]))
    begins, ends, cuts = merged[:size], merged[size : 2 * size], np.unique(merged[2 * size :])
    cuts = cuts[cuts > 0]
    first, last = np.searchsorted(cuts, begins, "right"), np.searchsorted(cuts, ends, "left")
    counts = last - first + 1
    limit = MAX_EPISODE_CELLS // (data.shape[1] + _ADDED_COLUMNS)
    if counts.sum() > limit:
        raise ValueError(
            f"That makes {counts.sum():,} rows; the limit for {data.shape[1]:,} columns is "
            f"{limit:,}. Cut at fewer times, or pass only the columns that the model needs."
        )
    source = np.repeat(np.arange(size), counts)
    period = np.arange(len(source)) - (counts.cumsum() - counts - first)[source]
    edges = np.concatenate([[0.0], cuts, [np.inf]])
    episodes = data.reset_index(drop=_index_is_spare(data)).take(subjects.rows[source])
    episodes.index = pd.RangeIndex(len(source))
    episodes[entry or "entry"] = np.maximum(begins[source], edges[period])
    episodes[time] = np.minimum(ends[source], edges[period + 1])
    episodes[event] = (rows.event[source] & (period == last[source])).astype(np.int64)
    episodes["period"] = period + 1
    return episodes


def _index_is_spare(data: pd.DataFrame) -> bool:
    """Say whether the index can go: it is unnamed, or is among the columns too."""
    return any(name is None or name in data.columns for name in data.index.names)
