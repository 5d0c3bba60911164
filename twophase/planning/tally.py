"""The replicates of a simulation, gathered into arrays as they arrive."""

from __future__ import annotations

import math
from array import array
from collections.abc import Iterable
from typing import Any

import numpy as np

from twophase._numerics.arrays import Floats
from twophase.planning.replicate import Record

NOT_FINITE = "An estimate or its standard error is not finite."


class Tally:
    """Readings by analysis, fit and term, and what went wrong.

    Attributes
    ----------
    problems : rows of a replicate, an analysis, "failure" or "warning", and the message.
    """

    def __init__(self, analyses: Iterable[str], width: int) -> None:
        self.width, self.count = width, 0
        self.problems: list[tuple[int, str, str, str]] = []
        self._found: dict[str, dict[tuple[str, str], array[float]]] = {
            name: {} for name in analyses
        }

    def add(self, record: Record) -> None:
        """Take the next replicate."""
        for name, found in self._found.items():
            entry = record[name]
            failure = entry.get("error")
            for part, rows in entry.get("parts", {}).items():
                for term, row in rows.items():
                    values = found.setdefault((part, term), array("d"))
                    if _succeeded(row):
                        values.append(self.count)
                        values.extend(math.nan if x is None else x for x in row)
                    else:
                        failure = NOT_FINITE
            if failure:
                self.problems.append((self.count, name, "failure", failure))
            for category, message in entry.get("warnings", {}).items():
                self.problems.append((self.count, name, "warning", f"{category}: {message}"))
        self.count += 1

    def readings(self, default_terms: list[str]) -> dict[tuple[str, str], Floats]:
        """Return a row per replicate, NaN where it failed, by analysis label and term."""
        tables = {}
        for name, found in self._found.items():
            # An analysis that always failed still has its rows.
            for part, term in found or [("", term) for term in default_terms]:
                rows = np.array(found.get((part, term), ())).reshape(-1, 1 + self.width)
                table = np.full((self.count, self.width), np.nan)
                table[rows[:, 0].astype(np.intp)] = rows[:, 1:]
                label = f"{name}: {part}" if part else name
                if (label, term) in tables:
                    raise ValueError(f"Two analyses are called {label!r}; rename one.")
                tables[label, term] = table
        return tables

    def terms(self) -> list[str]:
        """Return every term that some analysis gave."""
        return list(dict.fromkeys(term for found in self._found.values() for _, term in found))


def _succeeded(row: list[Any]) -> bool:
    estimate, se, *limits = row
    known = (x is None or not math.isnan(x) for x in limits)
    return math.isfinite(estimate) and (se is None or math.isfinite(se)) and all(known)
