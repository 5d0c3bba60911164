"""Single measures of scores and risks from any source."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import pandas as pd

from twophase._inputs.columns import Column, Columns, as_list
from twophase._inputs.times import requested_times
from twophase._numerics.measures.linearized import Linearized
from twophase._numerics.measures.risks import Risk, brier
from twophase._support.messages import check_choice, counted
from twophase.designs.base import Design
from twophase.evaluation import estimators
from twophase.evaluation.arguments import as_risk, as_score, as_strata, read_study
from twophase.evaluation.results import Measure, Measures, label
from twophase.evaluation.study import EvaluatedStudy


def concordance(
    data: pd.DataFrame,
    time: Column,
    event: Column,
    score: Column,
    design: Design | None = None,
    *,
    entry: Column | None = None,
    horizon: float | None = None,
    method: str = "harrell",
    strata: Columns | None = None,
    start: float | None = None,
    id: Column | None = None,
    subset: Column | None = None,
) -> Measure:
    """Estimate the C-index: how often the subject with the earlier event has the higher score.

    A pair has the weight ``w_i * w_j``. Tied scores count as half, and tied events are not compared.

    Parameters
    ----------
    data : DataFrame
        The cohort, or its sampled rows. Unsampled rows may be empty.
    time, event : str or Series
        The end of follow-up, and whether it is an event.
    score : str or Series
        Any predictor, from any source. A higher score means a higher risk.
    design : design, optional
        How the measured subjects were chosen. None means that everyone was measured.
    entry : str or Series, optional
        The time of delayed entry. With it, a subject may have several rows.
    horizon : float, optional
        Count only the events up to this time.
    method : {"harrell", "uno"}
        Uno's form weights the pairs so that the index does not depend on the pattern of censoring
        or of entry. Give it a ``horizon`` at which many are still followed.
    strata : str, Series or list of them, optional
        Compare subjects only within these groups.
    start : float, optional
        Count only the events after this time.
    id : str or Series, optional
        The subject of each row. The default is the design's.
    subset : str or Series, optional
        An indicator of the rows to analyse. The variance still follows the whole design.

    Returns
    -------
    Measure
        With ``estimate``, ``bse`` and ``conf_int()``.
    """
    check_choice("method", method, ("harrell", "uno"))
    columns = [("score", score), *(("strata", spec) for spec in as_list(strata))]
    study, (values, *labels) = read_study(
        data,
        columns,
        design,
        time=time,
        event=event,
        entry=entry,
        start=start,
        id=id,
        subset=subset,
    )
    if horizon is not None:
        if np.ndim(horizon):
            raise TypeError("horizon must be one time.")
        horizon = float(requested_times(horizon, "horizon")[0])
    uno, groups = method == "uno", as_strata(labels)
    if uno:
        study.require_one_prediction(np.zeros(len(values)), "")
    codes = None if groups is None else groups.codes
    index = estimators.concordance_index(study, as_score(values), codes, horizon, uno=uno)
    return study.measure(label("uno_" * uno + "concordance", horizon), index, "logit")


def brier_score(
    data: pd.DataFrame,
    time: Column | None = None,
    event: Column | None = None,
    risk: Columns | pd.DataFrame | None = None,
    at: float | Sequence[float] | None = None,
    design: Design | None = None,
    *,
    outcome: Column | None = None,
    entry: Column | None = None,
    start: float | None = None,
    censoring: str = "km",
    id: Column | None = None,
    subset: Column | None = None,
) -> Any:
    """Estimate the mean squared difference between the predicted risk and the outcome.

    Parameters
    ----------
    data, time, event, design, entry, id, subset
        As in ``concordance``.
    risk : str or Series; for several times, a list of them or a DataFrame
        The predicted probability of the event by ``at``: one minus the survival.
    at : float or list of float
        The time or times that the risks are for.
    outcome : str or Series
        A binary outcome, in place of ``time``, ``event`` and ``at``.
    start : float, optional
        The time from which the risks run, for those event-free then. The default is 0, or the
        earliest entry.
    censoring : str
        ``"km"`` takes censoring as independent of the risks. Otherwise give the covariates of a
        Cox model of censoring, as in ``"~ age + C(stage)"``. Either is fitted with the weights.

    Returns
    -------
    Measure, or Measures for a list of times
    """
    study, columns = read_study(
        data,
        _risk_columns(risk),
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
    times = study.read_times(at, "at")
    scores = [
        study.measure(label("brier", moment), score, "log")
        for moment, score in zip(times, _brier_scores(study, columns, times), strict=True)
    ]
    return Measures(scores, study.heading()) if np.ndim(at) else scores[0]  # type: ignore[arg-type]


def integrated_brier_score(
    data: pd.DataFrame,
    time: Column,
    event: Column,
    risk: Columns | pd.DataFrame,
    at: Sequence[float],
    design: Design | None = None,
    *,
    rule: str = "trapezoid",
    entry: Column | None = None,
    start: float | None = None,
    censoring: str = "km",
    id: Column | None = None,
    subset: Column | None = None,
) -> Measure:
    """Estimate the Brier score's mean over time, from ``start``, where it is 0, to the last of ``at``.

    Parameters
    ----------
    data, time, event, risk, design, entry, start, censoring, id, subset
        As in ``brier_score``, with a risk for each time.
    at : list of float
        Increasing times; twenty or more, spread over the period.
    rule : {"trapezoid", "step"}
        Join the scores by straight lines, or hold each until the next time, as R's riskRegression
        does. Steps understate the mean unless the times are close together.
    """
    check_choice("rule", rule, ("trapezoid", "step"))
    study, columns = read_study(
        data,
        _risk_columns(risk),
        design,
        time=time,
        event=event,
        entry=entry,
        start=start,
        censoring=censoring,
        id=id,
        subset=subset,
    )
    times: list[Any] = study.read_times(at, "at")
    if len(times) < 2 or times != sorted(times):
        raise ValueError("at must be two or more increasing times.")
    scores = _brier_scores(study, columns, times)
    mean = estimators.integrate(scores, times, study.origin, step=rule == "step")
    return study.measure(label("integrated_brier", times[-1]), mean, "log")


def _risk_columns(risk: Columns | pd.DataFrame | None) -> list[tuple[str, Column]]:
    if risk is None:
        raise TypeError("Give risk=, the predicted probability of the event.")
    if isinstance(risk, pd.DataFrame):
        return [("risk", column) for _, column in risk.items()]
    if isinstance(risk, np.ndarray) and risk.ndim == 2:
        return [("risk", column) for column in risk.T]
    return [("risk", spec) for spec in as_list(risk)]


def _brier_scores(
    study: EvaluatedStudy, columns: list[pd.Series], times: list[float | None]
) -> Iterator[Linearized]:
    if len(columns) != len(times):
        raise ValueError(
            f"risk has {counted(len(columns), 'column')} and at has {counted(len(times), 'time')}; "
            "give a column of risks for each time."
        )
    return (
        brier(study.status(time), Risk(as_risk(column, study)))
        for column, time in zip(columns, times, strict=True)
    )


def calibration_slope(
    data: pd.DataFrame,
    time: Column | None = None,
    event: Column | None = None,
    score: Column | None = None,
    design: Design | None = None,
    *,
    outcome: Column | None = None,
    entry: Column | None = None,
    strata: Columns | None = None,
    estimator: str = "weighted",
    id: Column | None = None,
    subset: Column | None = None,
) -> Measure:
    """Estimate the coefficient of a linear predictor in a weighted Cox or logistic regression.

    It is 1 if the predictor's effects have the right size, and below 1 if they are too large. On
    the data that a model was fitted to it is always 1: use ``evaluate(fit, cv=5)`` there.

    Parameters
    ----------
    data, time, event, design, entry, id, subset
        As in ``concordance``.
    score : str or Series
        The log relative hazard, or the log odds. For probabilities, use ``calibration``.
    outcome : str or Series
        A binary outcome, in place of ``time`` and ``event``.
    strata : str, Series or list of them, optional
        The strata of the Cox model that the score comes from.
    estimator : {"weighted", "ipw"}
        The regression's, as in ``CoxPH`` and ``GLM``.
    """
    if score is None:
        raise TypeError("Give score=, the linear predictor.")
    if outcome is not None and strata is not None:
        raise ValueError("strata= is for survival outcomes.")
    columns = [("score", score), *(("strata", spec) for spec in as_list(strata))]
    study, (values, *labels) = read_study(
        data,
        columns,
        design,
        outcome=outcome,
        time=time,
        event=event,
        estimator=estimator,
        entry=entry,
        id=id,
        subset=subset,
    )
    groups = as_strata(labels)
    slope = estimators.slope(study, as_score(values), None if groups is None else groups.codes)
    return study.measure("calibration_slope", slope)
