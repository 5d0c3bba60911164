"""One replicate of a simulation: make a cohort, run each analysis, and keep what went wrong."""

from __future__ import annotations

import threading
import warnings
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

from twophase._inputs.columns import has_column
from twophase._inputs.subjects import Subjects
from twophase._numerics.arrays import Ints
from twophase._support.messages import check_count
from twophase._support.parallel import draw_entropy
from twophase.planning.estimates import read_outcome

Analysis = Callable[[Any, np.random.Generator], Any]
# By analysis: "parts" (see read_outcome) or "error", and any "warnings". It is plain data.
Record = dict[str, dict[str, Any]]

MAX_RESAMPLED_CELLS = 200_000_000


class _Listener(threading.local):
    heard: dict[str, str] | None = None


_listener = _Listener()


@dataclass(frozen=True)
class Study:
    """What each replicate does. ``phase_one`` is None unless the cohort is held fixed."""

    make_cohort: Callable[[np.random.Generator], Any]
    analyses: Mapping[str, Analysis]
    alpha: float
    phase_one: Mapping[str, float] | None = None

    def __call__(self, rng: np.random.Generator) -> Record:
        """Run a replicate."""
        seed = draw_entropy(rng)
        with _hearing() as heard:
            try:
                cohort = self.make_cohort(rng)
            except Exception as error:
                reason = f"Making the cohort: {_describe(error)}"
                return {name: {"error": reason} for name in self.analyses}
        return {name: self._attempt(name, cohort, seed, heard) for name in self.analyses}

    def replay(self, name: str, rng: np.random.Generator) -> Any:
        """Return what one analysis gave in a replicate, or raise what it raised."""
        seed = draw_entropy(rng)
        return self._analyse(name, self.make_cohort(rng), seed)

    def _analyse(self, name: str, cohort: Any, seed: int) -> Any:
        # Its own copy and its own stream: no analysis depends on which others are run.
        own = cohort.copy() if isinstance(cohort, pd.DataFrame) else cohort
        return self.analyses[name](own, np.random.default_rng(seed))

    def _attempt(
        self, name: str, cohort: Any, seed: int, earlier: dict[str, str]
    ) -> dict[str, Any]:
        entry: dict[str, Any] = {}
        with _hearing() as heard:
            try:
                outcome = self._analyse(name, cohort, seed)
                entry["parts"] = read_outcome(outcome, self.alpha, self.phase_one)
            except Exception as error:
                entry["error"] = _describe(error)
        if earlier or heard:
            entry["warnings"] = earlier | heard
        return entry


def _describe(error: Exception) -> str:
    return f"{type(error).__name__}: {error}"


@contextmanager
def _routed_warnings() -> Iterator[None]:
    """Send each warning to its own thread's listener, since a worker may have several threads."""
    with warnings.catch_warnings():
        show = warnings.showwarning

        def route(message: Warning | str, category: type[Warning], *place: Any) -> None:
            heard = _listener.heard
            if heard is None:
                show(message, category, *place)
            else:
                heard.setdefault(category.__name__, str(message))

        warnings.simplefilter("always")
        warnings.showwarning = route  # type: ignore[assignment]
        yield


class _Routing:
    """The filters belong to the whole process, so they are held while any thread is inside."""

    def __init__(self) -> None:
        self._lock, self._held, self._users = threading.Lock(), ExitStack(), 0

    def __enter__(self) -> None:
        with self._lock:
            if not self._users:
                self._held.enter_context(_routed_warnings())
            self._users += 1

    def __exit__(self, *error: object) -> None:
        with self._lock:
            self._users -= 1
            if not self._users:
                self._held.close()


_routing = _Routing()


@contextmanager
def _hearing() -> Iterator[dict[str, str]]:
    """Collect the first message of each class of warning, whatever the filters in force."""
    outer = _listener.heard
    _listener.heard = {}
    try:
        with _routing:
            yield _listener.heard
    finally:
        _listener.heard = outer


class Resampler:
    """Draws a real cohort's subjects with replacement, and gives each copy an id of its own."""

    def __init__(self, data: pd.DataFrame, id: str | None, size: int | None) -> None:
        self.id = (
            "id" if id is None and isinstance(data, pd.DataFrame) and has_column(data, "id") else id
        )
        subjects = Subjects.read(data, self.id)
        levels = [name for name in data.index.names if name is not None and name not in data]
        self.data = data.reset_index(levels) if levels else data
        # In the order of the ids, so that shuffling the rows does not change a replicate.
        ranks = np.argsort(subjects.id_order())[subjects.codes]
        self.rows: Ints = subjects.rows[np.argsort(ranks, kind="stable")]
        self.counts: Ints = np.bincount(ranks)
        self.size = len(subjects) if size is None else check_count("size", size)
        limit = MAX_RESAMPLED_CELLS // (self.data.shape[1] + 3)
        if self.size * self.counts.mean() > limit:
            raise ValueError(f"size is {self.size:,}; the limit is {limit:,} rows.")

    def __call__(self, rng: np.random.Generator) -> pd.DataFrame:
        """Draw a cohort."""
        drawn = rng.integers(len(self.counts), size=self.size)
        counts = self.counts[drawn]
        shifts = np.cumsum(self.counts)[drawn] - np.cumsum(counts)
        rows = self.rows[np.arange(counts.sum()) + np.repeat(shifts, counts)]
        cohort = self.data.take(rows).reset_index(drop=True)
        if self.id is not None:
            cohort[self.id] = np.repeat(np.arange(1, self.size + 1), counts)
        return cohort
