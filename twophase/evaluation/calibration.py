"""How well predicted risks agree with observed ones."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd
from scipy.special import logit

from twophase._inputs.columns import Column
from twophase._numerics.arrays import Bools, Floats, Ints
from twophase._numerics.measures.linearized import Linearized
from twophase._numerics.measures.ranks import weighted_quantiles
from twophase._numerics.measures.status import ProductLimit, Status
from twophase._storage.stored import Stored
from twophase._support.messages import check_count, counted
from twophase._support.report import Report
from twophase.designs.base import Design
from twophase.evaluation import estimators
from twophase.evaluation.arguments import as_risk, read_study
from twophase.evaluation.plots import calibration_plot
from twophase.evaluation.results import Measure, label, tabulate
from twophase.evaluation.study import EvaluatedStudy

if TYPE_CHECKING:
    from matplotlib.axes import Axes

MAX_GROUPS = 1000
OWN_DATA = (
    "On the data that a model was fitted to, its calibration slope and observed-to-expected ratio "
    "are 1 by construction, so they are not shown. Give evaluate cv=5, or other data."
)


@dataclass(frozen=True, eq=False, repr=False)
class CalibrationCurve(Stored, tag="calibration curve"):
    """Observed against predicted risk: overall, as a slope, and in groups of predicted risk."""

    study: EvaluatedStudy
    name: str
    risk: Floats
    at: float | None
    groups: int
    folds: Ints | None = None
    on_own_data: bool = False

    def __post_init__(self) -> None:
        check_count("groups", self.groups, limit=MAX_GROUPS)

    def __repr__(self) -> str:
        return str(self.summary())

    @cached_property
    def _status(self) -> Status:
        return self.study.status(self.at)

    @property
    def observed(self) -> Measure:
        """The cohort's risk."""
        risk = estimators.observed_risk(self._status)
        return self.study.measure(label("observed", self.at), risk, "logit")

    @property
    def expected(self) -> Measure:
        """The cohort's mean predicted risk."""
        risk = estimators.expected_risk(self.study, self._status, self.risk)
        return self.study.measure(label("expected", self.at), risk, "logit")

    @property
    def observed_to_expected(self) -> Measure:
        """The ratio of the two; above 1 if the predictions are too low."""
        self._refuse_own_data()
        return observed_to_expected(self.study, self._status, self.risk, self.at)

    @property
    def slope(self) -> Measure:
        """The calibration slope of the log odds, or of the log cumulative hazard up to the time."""
        slope = estimators.slope(self.study, self._linear(), None, self.folds, self.at)
        return self.study.score_measure(label("calibration_slope", self.at), slope, "linear")

    @property
    def intercept(self) -> Measure:
        """For a binary outcome, what to add to the log odds to make the mean risk right."""
        if self.at is not None:
            raise ValueError("The intercept is for binary outcomes; use observed_to_expected.")
        intercept = estimators.calibration_intercept(self.study, self._linear())
        return self.study.measure("calibration_intercept", intercept)

    def _refuse_own_data(self) -> None:
        if self.on_own_data:
            raise ValueError(OWN_DATA)

    @property
    def _certain(self) -> str | None:
        count = int(((self.risk <= 0) | (self.risk >= 1)).sum())
        message = f"{self.name} is exactly 0 or 1 in {counted(count, 'row')}, so there is no slope."
        return message if count else None

    def _linear(self) -> Floats:
        self._refuse_own_data()
        if self._certain:
            raise ValueError(self._certain)
        return logit(self.risk) if self.at is None else np.log(-np.log1p(-self.risk))

    @property
    def curve(self) -> pd.DataFrame:
        """``to_frame()``, with 95% intervals."""
        return self.to_frame()

    def to_frame(self, alpha: float = 0.05) -> pd.DataFrame:
        """Return a row for each group of predicted risk, of equal size in the cohort.

        The columns are the ``subjects`` analysed, the cohort's ``share``, the mean ``predicted``
        risk, and the ``observed`` risk with its ``se``, ``lower`` and ``upper``. The observed risk
        is NaN for a group in which nobody is followed to the time.
        """
        study = self.study
        mass = self._status.mass if study.at_origin is None else study.weights * study.at_origin
        cuts = weighted_quantiles(self.risk, mass, np.arange(1, self.groups) / self.groups)
        members = np.searchsorted(cuts, self.risk)
        rows = []
        for group in np.unique(members[mass > 0]):
            within = members == group
            observed = study.measure("", self._observed_in(within), "logit")
            size, own = len(np.unique(study.sample.subjects[within])), mass * within
            row = [size, own.sum() / mass.sum(), own @ self.risk / own.sum()]
            rows.append([*row, observed.estimate, observed.bse, *observed.conf_int(alpha)])
        columns = ["subjects", "share", "predicted", "observed", "se", "lower", "upper"]
        return pd.DataFrame(rows, pd.RangeIndex(1, len(rows) + 1, name="group"), columns)

    def _observed_in(self, within: Bools) -> Linearized:
        status, study = self._status, self.study
        if isinstance(status, ProductLimit) and study.censoring is None:
            # The group's own Kaplan-Meier estimate allows its censoring to differ from others'.
            status = ProductLimit(status.window, study.weights * within)
            known = status.mass.sum() > 1 - 1e-6 and not (
                len(status.exhausted) and study.at_origin is None
            )
        else:
            known = status.mass @ within > 0
        if not known:
            return Linearized(np.nan, np.full(len(within), np.nan))
        risk = status.mean(status.is_case & within) / status.mean(within)
        own = status is not self._status
        return Linearized(risk.value, risk.influence * within) if own else risk

    def summary(self, alpha: float = 0.05) -> Report:
        """Return the overall measures and the groups."""
        measures, obstacle = [self.observed, self.expected], self._certain
        if self.on_own_data:
            obstacle = OWN_DATA
        else:
            measures.append(self.observed_to_expected)
        if obstacle is None:
            measures += [self.slope, self.intercept] if self.at is None else [self.slope]
        frames = [tabulate(measures, alpha), self.to_frame(alpha)]
        heading = self.study.heading({"Risk": self.name}, *filter(None, [obstacle]))
        return heading.report("Calibration", frames, alpha)

    def plot(self, ax: Axes | None = None, *, label: Any = None, alpha: float = 0.05) -> Axes:
        """Draw each group's observed risk, with its interval, against its mean predicted risk."""
        return calibration_plot(self.to_frame(alpha), label, ax)


def observed_to_expected(
    study: EvaluatedStudy, status: Status, risk: Floats, at: float | None
) -> Measure:
    """Return the cohort's risk over its mean predicted risk."""
    expected = estimators.expected_risk(study, status, risk)
    if expected.value <= 0:
        raise ValueError("Every predicted risk is 0, so there is no observed-to-expected ratio.")
    ratio = estimators.observed_risk(status) / expected
    return study.measure(label("observed_to_expected", at), ratio, "log")


def calibration(
    data: pd.DataFrame,
    time: Column | None = None,
    event: Column | None = None,
    risk: Column | None = None,
    at: float | None = None,
    design: Design | None = None,
    *,
    outcome: Column | None = None,
    groups: int = 10,
    estimator: str = "weighted",
    entry: Column | None = None,
    start: float | None = None,
    censoring: str = "km",
    id: Column | None = None,
    subset: Column | None = None,
) -> CalibrationCurve:
    """Compare predicted risks with those that the whole cohort would have shown.

    Parameters
    ----------
    data, time, event, risk, at, design, outcome, entry, start, censoring, id, subset
        As in ``brier_score``, for one time.
    groups : int
        The number of groups in the curve, cut at the cohort's quantiles of predicted risk.
    estimator : {"weighted", "ipw"}
        That of the slope's and the intercept's regressions, as in ``CoxPH`` and ``GLM``.

    Returns
    -------
    CalibrationCurve
        With ``observed_to_expected``, ``slope``, ``intercept``, ``curve`` and ``plot()``.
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
        estimator=estimator,
        id=id,
        subset=subset,
    )
    curve = CalibrationCurve(
        study, str(column.name), as_risk(column, study), study.read_time(at), groups
    )
    curve._status  # noqa: B018 (refuses a time at which nobody is followed)
    return curve
