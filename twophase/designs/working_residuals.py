"""Each subject's residual under a working model, from a column or from fitted results."""

from __future__ import annotations

from typing import Any

import numpy as np
import pandas as pd
from statsmodels.duration.hazard_regression import PHReg
from statsmodels.genmod.generalized_estimating_equations import GEE
from statsmodels.regression.mixed_linear_model import MixedLM

from twophase._inputs.columns import as_numbers, get_column, holds_numbers
from twophase._numerics.arrays import Floats, group_representatives, group_sums
from twophase._storage.stored import Stored
from twophase._support.messages import counted
from twophase.designs.cohort import CohortReader
from twophase.designs.external_risk import WORKING_RISK, log_odds, read_complete, require_finite

_VALID = (
    "residual must be a column, or the results of fit() of a Cox, logistic or linear model of one "
    "outcome in the whole cohort"
)


def models_events(residual: Any) -> bool:
    """Say whether ``residual`` is the fit of a survival or a binary outcome."""
    if not hasattr(residual, "predict"):
        return False
    return _is_survival(residual) or set(np.unique(residual.model.endog)) <= {0, 1}


def read_residuals(reader: CohortReader, residual: Any) -> tuple[Floats, dict[str, Any]]:
    """Return each subject's residual, and its working model's score where that is known."""
    if not hasattr(residual, "predict"):
        return read_complete(reader, residual, "residual"), {}
    try:
        _require_one_each(reader, residual)
        rows, score = _residuals_and_scores(residual)
    except AttributeError as error:
        raise TypeError(f"{_VALID}; this model has no residuals.") from error
    data, subjects, model = reader.data, reader.subjects, residual.model
    _refuse_moved_rows(data, residual)
    labels = getattr(model.data, "row_labels", None)
    rows, score = (
        as_numbers(subjects.column(data, _labelled(each, labels), "residual"), allow_missing=True)
        for each in (rows, score)
    )
    totals = require_finite(reader, group_sums(subjects.codes, rows, len(subjects)), "residual")
    return totals, {WORKING_RISK: score[group_representatives(subjects.codes, len(subjects))]}


def _is_survival(fit: Any) -> bool:
    return isinstance(fit.model, PHReg) or hasattr(fit, "resid_martingale")


def _residuals_and_scores(fit: Any) -> tuple[Any, Any]:
    """Return the residual and the linear predictor of each row that the model was fitted to."""
    if isinstance(fit.model, PHReg):
        if np.any(fit.model.entry):
            raise ValueError("For delayed entry, fit the working model with twophase's CoxPH.")
        expected = fit.predict(pred_type="cumhaz").predicted_values
        return fit.model.status - expected, fit.predict().predicted_values
    if _is_survival(fit):
        return fit.resid_martingale, fit.predict()
    rows = fit.resid_response if hasattr(fit, "resid_response") else fit.resid
    if np.ndim(rows) > 1:
        raise ValueError(f"{_VALID}; this fit has {np.shape(rows)[1]} residuals for each row.")
    return rows, log_odds(fit.predict()) if models_events(fit) else fit.predict()


def _require_one_each(reader: CohortReader, fit: Any) -> None:
    """Refuse a working model that does not give each of the data's subjects one residual.

    The martingale residuals of a subject's periods of follow-up add up to the subject's own.
    """
    subjects, fitted = reader.subjects, len(fit.model.endog)
    if fitted > len(subjects.rows):
        problem = f"was fitted to {fitted:,} rows, and the data has {len(subjects.rows):,}"
        advice = "Fit it to this very frame."
    elif not (subjects.one_row_each or _is_survival(fit)):
        problem = f"has {fitted:,} residuals for {counted(len(subjects), 'subject')}"
        advice = "If id= is a family or other group, give each subject's own id."
    elif not reader.has_id and _groups_rows(fit):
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


def _is_ours(fit: Any) -> bool:
    return isinstance(fit.model, Stored)


def _groups_rows(fit: Any) -> bool:
    """Say whether a fit takes several of its rows as one subject's or one cluster's."""
    model = fit.model
    if isinstance(model, (MixedLM, GEE)):
        return len(model.group_labels) < len(model.endog)
    return _is_ours(fit) and not model.sample.one_row_each


def _refuse_moved_rows(data: pd.DataFrame, fit: Any) -> None:
    """Refuse a frame that was reordered and relabelled after the fit: residuals go by the index."""
    model = fit.model
    if _is_ours(fit):
        names = [] if model.terms is None else model.terms.formula.required()
        columns = {name: get_column(model.frame, name, "residual") for name in names}
    else:
        columns = {str(model.endog_names): _labelled(model.endog, model.data.row_labels)}
    for name, column in columns.items():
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
    return values if isinstance(values, pd.Series) or labels is None else pd.Series(values, labels)
