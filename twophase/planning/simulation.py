"""The results of a simulation: a tidy frame, a summary and a plot."""

from __future__ import annotations

from collections.abc import Sequence
from functools import cached_property
from typing import TYPE_CHECKING, Any, ClassVar

import numpy as np
import pandas as pd

from twophase._numerics.arrays import Floats
from twophase._storage.stored import Stored
from twophase._support.messages import check_choice, check_count, counted, some
from twophase._support.parallel import replicate_rng
from twophase._support.report import Contents, Report, format_number
from twophase.planning.estimates import FIELDS
from twophase.planning.performance import MEASURES, performance, relative_efficiency
from twophase.planning.plots import dot_plot
from twophase.planning.replicate import Study

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_NAMES = {"sd": "empirical SD", "rmse": "RMSE", "mean_se": "mean standard error"}


class Simulation(Stored, tag="simulation"):
    """What ``simulate`` found.

    Attributes
    ----------
    replicates : int
        The number run, failures included.
    reference : str
        The analysis that efficiency is relative to.
    """

    _renamed: ClassVar[dict[str, str]] = {"problems": "problem_rows"}

    _transient = ("study",)

    def __init__(
        self,
        study: Study,
        entropy: int,
        readings: dict[tuple[str, str], Floats],
        problems: list[tuple[int, str, str, str]],
        *,
        truth: dict[tuple[str, str], float],
        null: dict[tuple[str, str], float],
        reference: str | None,
        source: str,
    ) -> None:
        self.study: Study | None = study
        self.entropy, self.alpha, self.source = entropy, study.alpha, source
        self.is_fixed = study.phase_one is not None
        self.readings, self.truth, self.null = readings, truth, null
        self.problem_rows = problems
        self.replicates = len(next(iter(readings.values())))
        self.reference = reference or self._first_that_varies()

    def _restored(self) -> None:
        self.study = None

    def __repr__(self) -> str:
        return f"<Simulation: {counted(self.replicates, 'replicate')} of {some(self.analyses)}>"

    @property
    def analyses(self) -> list[str]:
        """The analyses' names; the fits of one that returns a mapping are "analysis: key"."""
        return list(dict.fromkeys(label for label, _ in self.readings))

    def _first_that_varies(self) -> str:
        varying = (
            label for (label, _), x in self.readings.items() if pd.Series(x[:, 0]).nunique() > 1
        )
        return next(varying, self.analyses[0])

    def to_frame(self, reference: str | None = None) -> pd.DataFrame:
        """Return a row per analysis and term.

        The columns are ``analysis``, ``term``, ``truth``, ``replicates`` (those that succeeded),
        ``failed``, and then ``mean``, ``bias``, ``sd``, ``rmse``, ``mean_se``, ``coverage``,
        ``power`` and ``efficiency``, each followed by its Monte Carlo error, as ``bias_mcse``.
        Efficiency is the variance of ``reference`` over this analysis's.
        """
        reference = self.reference if reference is None else reference
        check_choice("reference", reference, self.analyses)
        rows = []
        for (label, term), table in self.readings.items():
            found = table[~np.isnan(table[:, 0])]
            truth = self.truth.get((label, term), np.nan)
            figures = performance(found, truth, self.null.get((label, term), 0.0), self.alpha)
            base = self.readings.get((reference, term), table * np.nan)
            figures["efficiency"] = relative_efficiency(table[:, 0], base[:, 0])
            counts = [len(found), self.replicates - len(found)]
            rows.append([label, term, truth, *counts, *(x for m in MEASURES for x in figures[m])])
        names = [name + suffix for name in MEASURES for suffix in ("", "_mcse")]
        return pd.DataFrame(
            rows, columns=["analysis", "term", "truth", "replicates", "failed", *names]
        )

    @cached_property
    def estimates(self) -> pd.DataFrame:
        """A row per replicate, analysis and term: ``estimate``, ``se``, ``lower`` and ``upper``.

        They are NaN where the replicate failed. A fixed cohort also has ``phase_two_se``.
        """
        names = [*FIELDS, "phase_two_se"] if self.is_fixed else list(FIELDS)
        frame = pd.DataFrame(np.concatenate(list(self.readings.values())), columns=names)
        frame.insert(0, "replicate", np.tile(np.arange(self.replicates), len(self.readings)))
        labels = zip(*self.readings, strict=True)
        for place, (name, values) in enumerate(zip(("analysis", "term"), labels, strict=True), 1):
            frame.insert(place, name, np.repeat(np.array(values, dtype=object), self.replicates))
        return frame

    @property
    def failures(self) -> pd.DataFrame:
        """A row for each failure: ``replicate``, ``analysis`` and ``message``."""
        return self._problems("failure")

    @property
    def warnings(self) -> pd.DataFrame:
        """A row for each class of warning in each replicate, like ``failures``."""
        return self._problems("warning")

    def _problems(self, kind: str) -> pd.DataFrame:
        rows = [
            (number, name, text) for number, name, own, text in self.problem_rows if own == kind
        ]
        return pd.DataFrame(rows, columns=["replicate", "analysis", "message"])

    def describe_problems(self, kind: str) -> list[str]:
        """Return a sentence for each analysis and class of "failure" or "warning"."""
        frame = self._problems(kind)
        classes = frame["message"].map(lambda text: text.partition(":")[0])
        verb = "failed" if kind == "failure" else "warned"
        return [
            f"{name!r} {verb} in {len(rows):,} of {self.replicates:,} replicates, first in number "
            f"{rows['replicate'].iloc[0]}: {rows['message'].iloc[0]}"
            for (name, _), rows in frame.groupby([frame["analysis"], classes], sort=False)
        ]

    def replay(self, replicate: int, analysis: str) -> Any:
        """Run one analysis of one replicate again: return what it gave, or raise what it raised."""
        if self.study is None:
            raise ValueError(
                "The analyses' code is not saved with a simulation, so it cannot be replayed."
            )
        check_choice("analysis", analysis, self.study.analyses)
        return self.study.replay(
            analysis, replicate_rng(self.entropy, check_count("replicate", replicate, 0))
        )

    def _of_terms(self, terms: str | Sequence[str] | None) -> pd.DataFrame:
        frame = self.to_frame()
        if terms is None:
            return frame
        terms = [terms] if isinstance(terms, str) else list(terms)
        for term in terms:
            check_choice("term", term, frame["term"].unique())
        return frame[frame["term"].isin(terms)]

    def summary(self, terms: str | Sequence[str] | None = None) -> Report:
        """Return a table for each term, or for some, with Monte Carlo errors in brackets."""
        tables = []
        for term, rows in self._of_terms(terms).groupby("term", sort=False):
            centre = "mean" if rows["truth"].isna().any() else "bias"
            shown = [
                m
                for m in (centre, "sd", "mean_se", "coverage", "power", "efficiency")
                if rows[m].notna().any()
            ]
            cells = {
                m: [with_error(*pair) for pair in rows[[m, f"{m}_mcse"]].to_numpy()] for m in shown
            }
            index = pd.Index(rows["analysis"], name=term)
            tables.append(pd.DataFrame(cells | {"failed": rows["failed"].tolist()}, index))
        facts = {
            "Replicates": self.replicates,
            "Cohort": self.source,
            "Intervals": f"{100 * (1 - self.alpha):g}%",
            "Efficiency against": self.reference,
        }
        notes = ["Monte Carlo errors are in brackets. Each row leaves out its failed replicates."]
        if self.is_fixed:
            notes.append(
                "The cohort is fixed, so sd, mean_se, coverage and efficiency are of phase two "
                "alone. Power is that of the usual test, in this one cohort."
            )
        notes += self.describe_problems("failure") + self.describe_problems("warning")
        return Report(Contents("Simulation", facts, tables, notes))

    def plot(
        self,
        measure: str = "coverage",
        terms: str | Sequence[str] | None = None,
        ax: Axes | None = None,
    ) -> Axes:
        """Draw one measure by analysis and term, with 95% Monte Carlo intervals."""
        check_choice("measure", measure, MEASURES)
        frame = self._of_terms(terms).set_index(["analysis", "term"])
        target = {"bias": 0.0, "coverage": 1 - self.alpha, "efficiency": 1.0}.get(measure)
        name = _NAMES.get(measure, measure)
        return dot_plot(
            frame[measure], frame[f"{measure}_mcse"], name[0].upper() + name[1:], target, ax
        )


def with_error(value: float, error: float) -> str:
    """Write a figure and its Monte Carlo error, to the error's second significant digit."""
    if not (np.isfinite(value) and error > 0):
        return format_number(value)
    digits = 1 - int(np.floor(np.log10(error)))
    if not 0 <= digits <= 6:
        return f"{format_number(value)} ({format_number(error)})"
    return f"{value:z.{digits}f} ({error:.{digits}f})"
