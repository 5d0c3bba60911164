"""The risks of a working model, in the forms that users have it."""

from __future__ import annotations

import inspect
from collections.abc import Callable
from typing import Any, TypeAlias

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike
from scipy.special import logit
from statsmodels.base.model import Results
from statsmodels.duration.hazard_regression import PHRegResults

from twophase._inputs.columns import Column, as_numbers, get_column
from twophase._inputs.times import as_times
from twophase._numerics.arrays import Floats, group_representatives, group_sums
from twophase._support.messages import some
from twophase.designs.cohort import CohortReader
from twophase.designs.published_model import PublishedModel
from twophase.protocols.risk_model import Hazard, RiskModel, is_fit, unwrapped

EXTREME_RISK = 1e-12
RiskSource: TypeAlias = Column | Results | PublishedModel | Callable[..., ArrayLike]


def read_complete(reader: CohortReader, spec: Column, role: str) -> Floats:
    """Read a finite number for every subject."""
    return require_finite(reader, reader.numbers(spec, role), reader.names[role])


def read_risk(
    reader: CohortReader, risk: RiskSource, time: Column | None, entry: Column | None
) -> tuple[Floats, Floats | None]:
    """Return each subject's risk during follow-up, and a score of it that ignores follow-up.

    The score is None for a column of risks by subjects' own times, where the two cannot be parted.
    """
    subjects = reader.subjects
    data = (
        reader.data if len(subjects.rows) == len(reader.data) else reader.data.take(subjects.rows)
    )
    fit = unwrapped(risk)
    predicted = fit.risks_in(data) if isinstance(fit, RiskModel) else None
    hazard = predicted if callable(predicted) else _hazard_function(risk, data, time is not None)
    if hazard is not None:
        if time is None:
            raise ValueError("risk is a survival model, so give the follow-up times as time=.")
        return _risk_in_follow_up(reader, hazard, time, entry)
    if entry is not None:
        raise ValueError(
            "entry= needs a survival model as risk, and time=. Other risks are taken as they are: "
            "compute them over each subject's own follow-up, from entry, and leave entry= out."
        )
    if time is not None:
        if is_fit(risk) or isinstance(risk, PublishedModel):
            raise ValueError(
                "time= has no effect, since risk is the model of a binary outcome. Leave it out, "
                "or give a survival model."
            )
        reader.last_time(time, "time")
    if is_fit(risk) or callable(risk):
        if predicted is None:
            predicted = risk(data) if callable(risk) else _statsmodels_risks(risk, data)
        rows = _numbers(predicted, data)
        values = require_finite(reader, subjects.constant(rows, "risk"), "risk")
    else:
        values = read_complete(reader, risk, "risk")
    _check_risks(values)
    return values, log_odds(values) if time is None else None


def _hazard_function(risk: RiskSource, data: pd.DataFrame, has_time: bool) -> Hazard | None:
    """Return the cumulative hazard of a survival model, or None for any other kind of risk."""
    if isinstance(risk, PHRegResults):
        return _phreg_hazard(risk, data)
    if isinstance(risk, PublishedModel):
        if risk.baseline is None:
            return None
    elif not (callable(risk) and has_time and _takes_times(risk)):
        return None

    def called_hazard(times: Floats) -> Floats:
        risks = _numbers(risk(data, pd.Series(times, data.index)), data)
        _check_risks(risks)
        return -np.log1p(-np.minimum(risks, 1 - EXTREME_RISK))

    return called_hazard


def _phreg_hazard(results: PHRegResults, data: pd.DataFrame) -> Hazard:
    if results.model.surv.nstrat > 1 or results.model.offset is not None:
        raise ValueError(
            "A PHReg fit does not record the columns of its strata and offset. Fit the working "
            "model with twophase's CoxPH, or pass a column of risks."
        )
    exog = _covariates_for(results, data)
    relative = _numbers(results.predict(exog=exog, pred_type="hr").predicted_values, data)
    [baseline] = results.baseline_cumulative_hazard_function.values()
    return lambda times: baseline(times) * relative


def _statsmodels_risks(results: Results, data: pd.DataFrame) -> ArrayLike:
    return results.predict(_covariates_for(results, data))


def _covariates_for(results: Results, data: pd.DataFrame) -> pd.DataFrame:
    """Return what statsmodels' ``predict`` needs: the frame, or without a formula its columns."""
    if vars(results.model).get("formula") is not None:
        return data
    padded = data.assign(const=1.0)
    names = results.model.exog_names
    return pd.concat([get_column(padded, name, "risk") for name in names], axis=1)


def _takes_times(function: Callable[..., Any]) -> bool:
    try:
        inspect.signature(function).bind(None, None)
    except TypeError:
        return False
    return True


def _risk_in_follow_up(
    reader: CohortReader, hazard: Hazard, time: Column, entry: Column | None
) -> tuple[Floats, Floats]:
    subjects = reader.subjects
    reader.last_time(time, "time")
    exits = as_times(subjects.column(reader.data, time, "time"))
    rows = hazard(exits)
    if entry is not None:
        reader.first_time(entry, "entry")
        entries = as_times(subjects.column(reader.data, entry, "entry"))
        if (entries >= exits).any():
            who = subjects.describe(np.unique(subjects.codes[entries >= exits]))
            raise ValueError(f"{reader.names['entry']!r} is not before the exit time for {who}.")
        rows = np.maximum(rows - hazard(entries), 0.0)
    elif not subjects.one_row_each:
        raise ValueError("Subjects have several rows, so give the start of each as entry=.")
    total = require_finite(reader, group_sums(subjects.codes, rows, len(subjects)), "risk")
    at_the_end = hazard(np.full(len(exits), exits.max()))
    first_rows = group_representatives(subjects.codes, len(subjects))
    return -np.expm1(-total), np.log(np.maximum(at_the_end[first_rows], EXTREME_RISK))


def _numbers(values: Any, data: pd.DataFrame) -> Floats:
    """Read what a model returned for the rows of ``data``."""
    column = values if isinstance(values, pd.Series) else np.asarray(values)
    return as_numbers(get_column(data, column, "risk"), allow_missing=True)


def require_finite(reader: CohortReader, values: Floats, name: str) -> Floats:
    """Return a value for each subject, unless one is missing."""
    if not np.isfinite(values).all():
        raise ValueError(
            f"{name!r} is missing or infinite for {reader.subjects.describe(~np.isfinite(values))}. "
            "Every subject needs one, so fill in the covariates that it is computed from."
        )
    return values


def _check_risks(risks: Floats) -> None:
    invalid = (risks < 0) | (risks > 1)
    if invalid.any():
        raise ValueError(
            f"risk must be a probability, but is {some(risks[invalid])}. Give predicted risks "
            "between 0 and 1, not percentages or a linear predictor."
        )


def log_odds(risks: Floats) -> Floats:
    """Return the log odds, kept finite."""
    return logit(np.clip(risks, EXTREME_RISK, 1 - EXTREME_RISK))
