"""A measure with its interval, and tables of them."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, ClassVar, Literal, TypeAlias

import numpy as np
import pandas as pd
from scipy.special import expit, logit

from twophase._numerics.arrays import Floats
from twophase._numerics.degrees import critical_value
from twophase._storage.stored import Stored
from twophase._support.messages import check_alpha
from twophase._support.report import Contents, Report
from twophase.designs.base import Design

Scale: TypeAlias = Literal["linear", "log", "logit"]


@dataclass(frozen=True, eq=False)
class MeasureHeading(Stored, tag="heading"):
    """What a summary says above and below its table."""

    facts: dict[str, Any]
    notes: list[str]

    def report(self, title: str, frames: list[pd.DataFrame], alpha: float) -> Report:
        """Return a summary of frames that have columns named as in ``Measures.to_frame``."""
        names = {"se": "std err", "pvalue": "p-value"}
        names |= {"lower": f"[{alpha / 2:g}", "upper": f"{1 - alpha / 2:g}]"}
        shown = [frame.rename(columns=names) for frame in frames]
        return Report(Contents(title, self.facts, shown, self.notes))


@dataclass(frozen=True, eq=False, repr=False)
class Measure(Stored, tag="measure"):
    """An estimate of what the whole cohort would have shown.

    Attributes
    ----------
    estimate, bse : float
        The estimate, and its standard error over both phases.
    scale : {"linear", "log", "logit"}
        The scale on which the interval is symmetric.
    influence : ndarray
        Each sampled subject's unweighted influence, as ``design.covariance`` takes it.
    df : float
        The interval's degrees of freedom; infinite for a normal interval.
    """

    _renamed: ClassVar[dict[str, str]] = {"se": "bse"}

    name: str
    estimate: float
    bse: float
    scale: Scale
    influence: Floats
    design: Design | None
    heading: MeasureHeading
    df: float = np.inf

    def __float__(self) -> float:
        return self.estimate

    def __repr__(self) -> str:
        lower, upper = self.conf_int()
        return f"<{self.name}: {self.estimate:.4g} (95% interval {lower:.4g} to {upper:.4g})>"

    def conf_int(self, alpha: float = 0.05) -> Floats:
        """Return the lower and upper confidence limits, at level ``1 - alpha``."""
        value = self.estimate
        steps = np.array([-1.0, 1.0]) * critical_value(check_alpha(alpha), self.df) * self.bse
        if self.scale == "linear":
            return value + steps
        if self.scale == "log":
            return value * np.exp(steps / value) if value > 0 else np.maximum(steps, 0.0)
        if 1e-9 < value < 1 - 1e-9:
            return expit(logit(value) + steps / (value * (1 - value)))
        return np.clip(value + steps, 0.0, 1.0)

    def summary(self, alpha: float = 0.05) -> Report:
        """Return the estimate with its interval, and what it was estimated from."""
        return Measures([self], self.heading).summary(alpha)


def tabulate(measures: list[Measure], alpha: float) -> pd.DataFrame:
    """Return a row for each measure, with its ``estimate``, ``se``, ``lower`` and ``upper``."""
    rows = [[measure.estimate, measure.bse, *measure.conf_int(alpha)] for measure in measures]
    names = pd.Index([measure.name for measure in measures], name="measure")
    return pd.DataFrame(rows, names, ["estimate", "se", "lower", "upper"])


class Measures(Stored, tag="measures"):
    """Several measures. ``measures[name]`` is one of them, by its label in ``to_frame()``."""

    title = "Predictive performance"

    def __init__(self, measures: list[Measure], heading: MeasureHeading) -> None:
        self.measures, self.heading = {measure.name: measure for measure in measures}, heading

    def __getitem__(self, name: str) -> Measure:
        if name not in self.measures:
            raise KeyError(f"There is no measure {name!r}; there are {', '.join(self.measures)}.")
        return self.measures[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self.measures)

    def __repr__(self) -> str:
        return str(self.summary())

    @property
    def estimate(self) -> pd.Series:
        """The estimates."""
        return self.to_frame()["estimate"]

    @property
    def bse(self) -> pd.Series:
        """Their standard errors."""
        return self.to_frame()["se"]

    def conf_int(self, alpha: float = 0.05) -> pd.DataFrame:
        """Return their confidence limits, at level ``1 - alpha``."""
        return self.to_frame(alpha)[["lower", "upper"]]

    @property
    def notes(self) -> list[str]:
        """The warnings and assumptions that the summary ends with."""
        return self.heading.notes

    def to_frame(self, alpha: float = 0.05) -> pd.DataFrame:
        """Return a row for each measure, with its ``estimate``, ``se``, ``lower`` and ``upper``."""
        return tabulate(list(self.measures.values()), alpha)

    def summary(self, alpha: float = 0.05) -> Report:
        """Return the summary, which prints as text and has ``as_html``, ``as_latex`` and ``as_csv``."""
        return self.heading.report(self.title, [self.to_frame(alpha)], alpha)


def label(name: str, at: float | None) -> str:
    """Return a measure's label at a time, or for a binary outcome."""
    return name if at is None else f"{name} at {at:.10g}"
