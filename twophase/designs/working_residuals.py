"""Each subject's residual under a working model, from a column or from fitted results."""

from __future__ import annotations

from typing import Any

import numpy as np
import pandas as pd
from statsmodels.base.model import Model, Results
from statsmodels.duration.hazard_regression import PHReg
from statsmodels.genmod.generalized_estimating_equations import GEE
from statsmodels.regression.mixed_linear_model import MixedLM

from twophase._inputs.columns import Column, as_numbers, get_column, holds_numbers
from twophase._numerics.arrays import Floats, group_representatives, group_sums
from twophase._support.messages import counted
from twophase.designs.cohort import CohortReader
from twophase.designs.external_risk import log_odds, read_complete, require_finite
from twophase.protocols.risk_model import OutcomeKind, RiskModel, WorkingModel, is_fit, unwrapped
from twophase.protocols.selection import WORKING_RISK

_VALID = (
    "residual must be a column, or the results of fit() of a Cox, logistic or linear model of one "
    "outcome in the whole cohort"
)


def working_model(residual: object) -> WorkingModel | None:
    """Read a fit, twophase's or statsmodels'; None for a column."""
    fit = unwrapped(residual)
    if isinstance(fit, RiskModel):
        return fit.working_model()
    if isinstance(residual, Model):
        raise TypeError(f"{_VALID}; this model has not been fitted.")
    return _of_statsmodels(residual) if is_fit(residual) else None


def _of_statsmodels(fit: Results) -> WorkingModel:
    model, labels = fit.model, fit.model.data.row_labels
    kind: OutcomeKind | None = "binary" if set(np.unique(model.endog)) <= {0, 1} else None
    if isinstance(model, PHReg):
        if np.any(model.entry):
            raise ValueError("For delayed entry, fit the working model with twophase's CoxPH.")
        rows = model.status - fit.predict(pred_type="cumhaz").predicted_values
        kind, score = "survival", fit.predict().predicted_values
    else:
        # statsmodels' results have no common name for these.
        rows = getattr(fit, "resid_response", None)
        rows = getattr(fit, "resid", None) if rows is None else rows
        if rows is not None and np.ndim(rows) > 1:
            raise ValueError(f"{_VALID}; this fit has {np.shape(rows)[1]} residuals for each row.")
        score = None if rows is None else fit.predict()
    size = len(model.endog)
    is_grouped = isinstance(model, (MixedLM, GEE)) and len(model.group_labels) < size
    columns = {str(model.endog_names): _labelled(model.endog, labels)}
    return WorkingModel(
        _labelled(rows, labels), _labelled(score, labels), kind, size, is_grouped, columns
    )


def read_residuals(
    reader: CohortReader, residual: Column, fit: WorkingModel | None
) -> tuple[Floats, dict[str, Any]]:
    """Return each subject's residual, and its working model's score where that is known."""
    if fit is None:
        return read_complete(reader, residual, "residual"), {}
    _require_one_each(reader, fit)
    if fit.residuals is None:
        raise TypeError(f"{_VALID}; this model has no residuals.")
    data, subjects = reader.data, reader.subjects
    _refuse_moved_rows(data, fit)
    rows, score = (
        as_numbers(subjects.column(data, each, "residual"), allow_missing=True)
        for each in (fit.residuals, fit.score)
    )
    score = log_odds(score) if fit.outcome_kind == "binary" else score
    totals = require_finite(reader, group_sums(subjects.codes, rows, len(subjects)), "residual")
    return totals, {WORKING_RISK: score[group_representatives(subjects.codes, len(subjects))]}


def _require_one_each(reader: CohortReader, fit: WorkingModel) -> None:
    """Refuse a working model that does not give each of the data's subjects one residual.

    The martingale residuals of a subject's periods of follow-up add up to the subject's own.
    """
    subjects, fitted = reader.subjects, fit.size
    if fitted > len(subjects.rows):
        problem = f"was fitted to {fitted:,} rows, and the data has {len(subjects.rows):,}"
        advice = "Fit it to this very frame."
    elif not (subjects.one_row_each or fit.outcome_kind == "survival"):
        problem = f"has {fitted:,} residuals for {counted(len(subjects), 'subject')}"
        advice = "If id= is a family or other group, give each subject's own id."
    elif not reader.has_id and fit.groups_rows:
        problem = "puts several rows in one group, and with no id= each row counts as a subject"
        advice = "Give id=, the column that says whose each row is."
    else:
        return
    raise ValueError(
        f"The design needs one residual for each subject, but the working model {problem}. {advice} "
        "Repeated measurements have no estimator under this design: model one summary of each "
        "subject, such as a mean or a slope, in a frame with a row for each; or use "
        "ResponsePattern for a binary outcome, or Stratified on bands of the summary."
    )


def _refuse_moved_rows(data: pd.DataFrame, fit: WorkingModel) -> None:
    """Refuse a frame that was reordered and relabelled after the fit: residuals go by the index."""
    for name, column in fit.columns.items():
        if name not in data.columns or len(column) != len(data):
            continue
        pair = [get_column(data, spec, "residual") for spec in (column, name)]
        if all(holds_numbers(each) or each.dtype == bool for each in pair):
            then, now = (np.nan_to_num(as_numbers(each, allow_missing=True)) for each in pair)
            if (then != now).any() and (np.sort(then) == np.sort(now)).all():
                raise ValueError(
                    f"The data no longer lines up with the working model: {name!r} has moved in "
                    f"{counted((then != now).sum(), 'row')}, as after sorting or merging and a "
                    "reset index. Fit the working model to this very frame."
                )


def _labelled(values: Any, labels: pd.Index | None) -> Any:
    is_plain = np.ndim(values) == 1 and not isinstance(values, pd.Series)
    return pd.Series(values, labels) if is_plain and labels is not None else values
