"""Scores and risks at the times asked for, and the measures that every table has."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

from twophase._inputs.columns import Groups
from twophase._numerics.arrays import Floats, Ints
from twophase._numerics.measures.linearized import Linearized
from twophase._numerics.measures.status import Status
from twophase._storage.stored import Stored
from twophase._support.messages import some
from twophase.evaluation.calibration import CalibrationCurve
from twophase.evaluation.decision import DecisionCurve
from twophase.evaluation.estimators import concordance_index
from twophase.evaluation.results import label
from twophase.evaluation.roc import ROCCurve, place
from twophase.evaluation.study import EvaluatedStudy
from twophase.protocols.risk_model import Risks


@dataclass(frozen=True, eq=False)
class EvaluatedPredictions(Stored, tag="predictions"):
    """What a model or a marker says of the analysed rows.

    Attributes
    ----------
    score : the linear predictor, or the marker.
    ranking : what orders the whole cohort, which under ``strata`` the score does not.
    linear, risks : by time, what orders the risks, and the risks if there are any.
    """

    name: str
    score: Floats
    ranking: Floats
    linear: dict[float | None, Floats]
    risks: dict[float | None, Floats]
    folds: Ints | None = None
    strata: Ints | None = None
    on_own_data: bool = False

    @classmethod
    def of_fit(
        cls,
        name: str,
        study: EvaluatedStudy,
        predictor: Risks,
        times: list[float | None],
        on_own_data: bool,
    ) -> EvaluatedPredictions:
        """Take a fit's predictions."""
        score, strata = predictor.score, predictor.strata
        linear = {time: predictor.linear(time) for time in times}
        for values in linear.values():
            study.require_one_prediction(values, "The model's prediction")
        return cls(
            name,
            score,
            score if strata is None else predictor.linear(ranking_time(study, times)),
            linear,
            {time: predictor.risk(time) for time in times},
            predictor.folds,
            strata,
            on_own_data,
        )

    @property
    def groups(self) -> Groups | None:
        """The folds, as groups within which scores are compared."""
        if self.folds is None:
            return None
        return Groups(self.folds, list(range(1, self.folds.max() + 2)), ["fold"])

    def overall(self, study: EvaluatedStudy) -> Iterator[tuple[str, Linearized]]:
        """Yield the measures of discrimination over all of follow-up."""
        if study.follow_up is not None:
            yield "concordance", concordance_index(study, self.ranking, self.folds)

    def discrimination(
        self, study: EvaluatedStudy, time: float | None, status: Status, fprs: Floats
    ) -> Iterator[tuple[str, Linearized]]:
        """Yield the measures of discrimination at a time."""
        study.require_cases(time)
        linear = self.linear[time]
        if time is not None:
            index = concordance_index(study, linear, self.folds, time, uno=True)
            yield label("uno_concordance", time), index
        placements = place(status, linear, self.groups)
        yield label("auc", time), placements.area(unbiased=time is None)
        for fpr in fprs:
            yield label(f"tpr({fpr:g})", time), placements.height(fpr)

    def _time(self, at: float | None) -> float | None:
        times = list(self.linear)
        if at is None and len(times) == 1:
            return times[0]
        if not times:
            raise ValueError("A curve is for a time: evaluate again with times=.")
        if at not in times:
            raise ValueError(f"at must be one of the times that were evaluated: {some(times)}.")
        return at

    def _risk(self, at: float | None) -> tuple[Floats, float | None]:
        time = self._time(at)
        if not self.risks:
            raise ValueError("This needs risks; if the columns are, give are_risks=True.")
        return self.risks[time], time

    def roc(self, study: EvaluatedStudy, at: float | None) -> ROCCurve:
        """Return the ROC curve at one of the times."""
        time = self._time(at)
        return ROCCurve(study, self.name, self.linear[time], time, self.groups)

    def calibration(self, study: EvaluatedStudy, at: float | None, groups: int) -> CalibrationCurve:
        """Return the calibration curve at one of the times."""
        return CalibrationCurve(
            study, self.name, *self._risk(at), groups, self.folds, self.on_own_data
        )

    def decision_curve(
        self, study: EvaluatedStudy, at: float | None, thresholds: Any
    ) -> DecisionCurve:
        """Return the decision curve at one of the times."""
        return DecisionCurve.build(study, self.name, *self._risk(at), thresholds)

    def to_frame(self, study: EvaluatedStudy) -> pd.DataFrame:
        """Return the predictions, indexed like the data."""
        columns = {} if self.folds is None else {"fold": self.folds + 1.0}
        columns["score"] = self.score
        columns |= {label("risk", time): risk for time, risk in self.risks.items()}
        return study.sample.like_data(np.column_stack(list(columns.values())), list(columns))


def ranking_time(study: EvaluatedStudy, times: list[Any]) -> float:
    """Return the time whose risk orders the subjects of a model that has several baselines."""
    return max(times) if times else float(np.median(study.times.exit[study.events_by(None)]))


def read_fit_times(study: EvaluatedStudy, times: Any) -> list[float | None]:
    """Read the times of a table, which for a survival outcome may be left out."""
    if times is not None or study.follow_up is None:
        return study.read_times(times, "times")
    if study.censoring is not None:
        raise ValueError("censoring= is for the measures at a time: give times= too.")
    return []
