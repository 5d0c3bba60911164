"""Decision curves: the net benefit of acting on a predicted risk."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd

from twophase._inputs.columns import Column
from twophase._numerics.arrays import Floats
from twophase._numerics.measures.ranks import weighted_quantiles
from twophase._numerics.measures.risks import Risk, net_benefit
from twophase._numerics.measures.status import Status
from twophase._storage.stored import Stored
from twophase._support.report import Report
from twophase.designs.base import Design
from twophase.evaluation.arguments import as_risk, read_shares, read_study
from twophase.evaluation.plots import decision_plot
from twophase.evaluation.results import Measure, label, tabulate
from twophase.evaluation.study import EvaluatedStudy

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_STEPS = (0.0001, 0.0002, 0.0005, 0.001, 0.002, 0.005, 0.01, 0.02)
_MOST_THRESHOLDS = 50


@dataclass(frozen=True, eq=False, repr=False)
class DecisionCurve(Stored, tag="decision curve"):
    """The net benefit of treating those whose risk reaches a threshold, at each threshold."""

    study: EvaluatedStudy
    name: str
    risk: Floats
    at: float | None
    thresholds: Floats

    @classmethod
    def build(
        cls, study: EvaluatedStudy, name: str, risk: Floats, at: float | None, thresholds: Any
    ) -> DecisionCurve:
        """Read the thresholds, or choose round ones that reach the 99th percentile of risk."""
        if thresholds is not None:
            return cls(study, name, risk, at, read_shares(thresholds, "thresholds"))
        top = min(float(weighted_quantiles(risk, study.weights, 0.99)), 0.98)
        step = next(step for step in _STEPS if step * _MOST_THRESHOLDS >= top)
        multiples = range(1, int(top // step) + 2)
        return cls(study, name, risk, at, np.array([round(step * k, 4) for k in multiples]))

    def __repr__(self) -> str:
        return str(self.summary())

    @cached_property
    def _status(self) -> Status:
        return self.study.status(self.at)

    def net_benefit(self, threshold: float) -> Measure:
        """Return the true positives per subject, less the false ones times the threshold's odds."""
        (cut,) = read_shares(float(threshold), "threshold")
        benefit = net_benefit(self._status, Risk(self.risk), cut)
        return self.study.measure(label(f"net_benefit({cut:g})", self.at), benefit)

    @property
    def curve(self) -> pd.DataFrame:
        """``to_frame()``, with 95% intervals."""
        return self.to_frame()

    def to_frame(self, alpha: float = 0.05) -> pd.DataFrame:
        """Return ``net_benefit``, ``se``, ``lower``, ``upper`` and ``treat_all``, by threshold."""
        rows = (tabulate([self.net_benefit(cut)], alpha) for cut in self.thresholds)
        table = pd.concat(rows).set_axis(pd.Index(self.thresholds, name="threshold"))
        controls, cases = np.bincount(self._status.is_case, self._status.mass, 2)
        table["treat_all"] = cases - controls * self.thresholds / (1 - self.thresholds)
        return table.rename(columns={"estimate": "net_benefit"})

    def summary(self, alpha: float = 0.05) -> Report:
        """Return the curve as a table."""
        title, table = label("Decision curve", self.at), self.to_frame(alpha)
        return self.study.heading({"Risk": self.name}).report(title, [table], alpha)

    def plot(self, ax: Axes | None = None, *, label: Any = None, alpha: float = 0.05) -> Axes:
        """Draw the curve beside treating everyone and nobody. Pass the same ``ax`` to add another."""
        return decision_plot(self.to_frame(alpha), self.name if label is None else label, ax)


def decision_curve(
    data: pd.DataFrame,
    time: Column | None = None,
    event: Column | None = None,
    risk: Column | None = None,
    at: float | None = None,
    design: Design | None = None,
    *,
    outcome: Column | None = None,
    thresholds: float | Sequence[float] | None = None,
    entry: Column | None = None,
    start: float | None = None,
    censoring: str = "km",
    id: Column | None = None,
    subset: Column | None = None,
) -> DecisionCurve:
    """Estimate the net benefit, in the whole cohort, of acting on a predicted risk.

    Parameters
    ----------
    data, time, event, risk, at, design, outcome, entry, start, censoring, id, subset
        As in ``brier_score``, for one time.
    thresholds : list of float, optional
        The risks from which one would treat. The default covers the range of the predictions.
    """
    if risk is None:
        raise TypeError("Give risk=, the predicted probability of the event.")
    study, (column,) = read_study(
        data,
        [("risk", risk)],
        design,
        outcome=outcome,
        time=time,
        event=event,
        entry=entry,
        start=start,
        censoring=censoring,
        id=id,
        subset=subset,
    )
    curve = DecisionCurve.build(
        study, str(column.name), as_risk(column, study), study.read_time(at), thresholds
    )
    curve._status  # noqa: B018 (refuses a time at which nobody is followed)
    return curve
