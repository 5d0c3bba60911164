"""The arguments that every measure shares, read into a study and its scores."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import pandas as pd

from twophase._inputs.columns import (
    Column,
    Groups,
    as_groups,
    as_indicator,
    as_numbers,
    cross,
    holds_numbers,
    refuse_rows,
    truth_of,
)
from twophase._inputs.formulas.formula import Formula
from twophase._inputs.formulas.terms import Terms
from twophase._inputs.rows import Rows, any_missing
from twophase._inputs.times import FollowUp, requested_times
from twophase._numerics.arrays import Bools, Floats
from twophase._support.warnings import ExtrapolationWarning, warn
from twophase.designs.base import Design
from twophase.designs.sample import Sample
from twophase.evaluation.study import EvaluatedStudy

_OVERHANG = 0.02  # how long before the first entry risks may start, as a share of follow-up
_DEFAULT_FPR = 0.2


def read_study(
    data: pd.DataFrame,
    columns: Sequence[tuple[str, Column]],
    design: Design | None,
    *,
    outcome: Column | None = None,
    time: Column | None = None,
    event: Column | None = None,
    entry: Column | None = None,
    start: float | None = None,
    censoring: str = "km",
    estimator: str = "weighted",
    id: Column | None = None,
    subset: Column | None = None,
) -> tuple[EvaluatedStudy, list[pd.Series]]:
    """Read the outcome, and the analysed rows of further ``columns``, given with their roles."""
    given = {"outcome": outcome, "time": time, "event": event, "entry": entry}
    roles = {role: spec for role, spec in given.items() if spec is not None}
    if set(roles) not in ({"outcome"}, {"time", "event"}, {"time", "event", "entry"}):
        raise TypeError(
            "Give time= and event= (and entry=, if it is delayed) for a survival outcome, or "
            "outcome= alone for a binary one."
        )
    sample = Sample.select(data, design, id=id, subset=subset, several_rows=entry is not None)
    rows = Rows(data, sample.rows)
    series = [rows.column(spec, role) for role, spec in (*roles.items(), *columns)]
    gaps = [{str(column.name): flags} for column in series if (flags := is_missing(column)).any()]
    formula = read_censoring(censoring, data)
    missing = any_missing(*gaps, formula.missing(rows) if formula else {})
    sample, kept = sample.complete(missing)
    series = [column[kept] for column in series] if missing else series
    own = dict(zip(roles, series, strict=False))
    if outcome is not None:
        study = binary_study(
            sample, str(own["outcome"].name), as_indicator(own["outcome"]), estimator
        )
    else:
        name = ", ".join(str(own[role].name) for role in ("entry", "time", "event") if role in own)
        follow_up = FollowUp.read(own.get("entry"), own["time"], own["event"])
        study = survival_study(sample, f"Surv({name})", follow_up, estimator)
    return with_period(study, start, formula, data), series[len(roles) :]


def is_missing(column: pd.Series) -> Bools:
    """Flag the rows that have no value; empty text is none."""
    if column.dtype.kind in "bmM" or holds_numbers(column):
        return np.asarray(pd.isna(column.array))
    return as_groups(column, allow_missing=True).codes < 0


def binary_study(sample: Sample, outcome: str, is_case: Bools, estimator: str) -> EvaluatedStudy:
    """Return the study of a binary outcome that has both cases and controls."""
    if is_case.all() or not is_case.any():
        lacking = "controls" if is_case.any() else "cases"
        raise ValueError(f"{outcome!r} has no {lacking} in the rows analysed.")
    sample.require_valid_weights(estimator, is_case)
    return EvaluatedStudy(sample, outcome, is_case).under(estimator)


def survival_study(
    sample: Sample, outcome: str, follow_up: FollowUp, estimator: str
) -> EvaluatedStudy:
    """Return the study of a survival outcome that has events."""
    if not sample.one_row_each:
        follow_up.refuse_overlap(sample.subjects, sample.ids)
    study = EvaluatedStudy(sample, outcome, follow_up.event, follow_up).under(estimator)
    study.require_cases(None)
    sample.require_valid_weights(estimator, follow_up)
    return study


def read_censoring(censoring: str, data: pd.DataFrame | None) -> Formula | None:
    """Read the formula of a Cox model of censoring; None stands for Kaplan-Meier."""
    if isinstance(censoring, str) and censoring == "km":
        return None
    if not (isinstance(censoring, str) and censoring.strip().startswith("~")):
        raise ValueError(
            "censoring must be 'km', or the covariates of a Cox model of censoring, as in "
            f"'~ age + C(stage)'; got {censoring!r}."
        )
    if data is None:
        raise ValueError("A censoring model needs a fit that was made by from_formula.")
    return Formula.read(censoring, data)


def with_period(
    study: EvaluatedStudy, start: float | None, censoring: Formula | None, data: pd.DataFrame | None
) -> EvaluatedStudy:
    """Add the time from which risks run, and the covariates of a censoring model."""
    if start is None and censoring is None:
        return study
    if study.follow_up is None:
        raise ValueError("start= and censoring= are for survival outcomes.")
    if censoring is not None:
        if not study.sample.one_row_each:
            raise ValueError("A censoring model takes one row a subject; use censoring='km'.")
        _, covariates = Terms.learn(censoring, Rows(data, study.sample.rows), intercept=False)
        if covariates.strata is not None or covariates.offset is not None:
            raise ValueError("censoring cannot have strata() or offset(); write C(x) instead.")
        if covariates.exog.size:
            study = replace(study, censoring=(censoring.text, covariates.exog))
    if start is None:
        return study
    if np.ndim(start) or isinstance(start, str):
        raise TypeError("start must be one time, from which everyone's risk runs.")
    study = replace(study, start=float(requested_times(start, "start")[0]))
    if not study.events_by(None).any():
        raise ValueError(f"{study.outcome} has no events after start={start:g}.")
    if study.origin - start > _OVERHANG * (study.times.exit.max() - study.origin):
        message = (
            f"Nobody is observed between start={start:g} and {study.origin:g}, so events in that "
            "period are not counted."
        )
        study.notes.append(warn(ExtrapolationWarning, message))
    return study


def as_score(column: pd.Series) -> Floats:
    """Read a score: numbers, an indicator, or ordered categories."""
    if not (column.dtype.kind in "bmM" or holds_numbers(column)):
        groups = as_groups(column)
        is_ordered = isinstance(column.dtype, pd.CategoricalDtype) and column.dtype.ordered
        if is_ordered and isinstance(groups.labels[0], str):
            return groups.codes.astype(np.float64)
        if all(truth_of(level) is not None for level in groups.labels):
            return as_indicator(column).astype(np.float64)
    score = as_numbers(column).copy()
    refuse_rows(np.isinf(score), column, "is infinite")
    return score


def as_risk(column: pd.Series, study: EvaluatedStudy) -> Floats:
    """Read each subject's predicted probability of the event."""
    risk = as_numbers(column)
    advice = "A risk is a probability: divide percentages by 100, and convert a linear predictor."
    refuse_rows((risk < -1e-9) | (risk > 1 + 1e-9), column, "is not between 0 and 1", advice)
    study.require_one_prediction(risk, repr(column.name))
    return risk.clip(0.0, 1.0)


def as_strata(columns: Sequence[pd.Series]) -> Groups | None:
    """Cross any number of columns of labels."""
    return cross([as_groups(column) for column in columns], len(columns[0])) if columns else None


def read_rates(fpr: float | Sequence[float] | None, times: list[float | None]) -> Floats:
    """Read the false-positive rates of a table, which only its measures at ``times`` use."""
    if fpr is not None and not times:
        raise ValueError("fpr= is for the ROC curve at a time: give times= too.")
    return read_shares(_DEFAULT_FPR if fpr is None else fpr, "fpr")


def read_shares(values: float | Sequence[float] | Floats, name: str) -> Floats:
    """Read one or more numbers strictly between 0 and 1, and sort them."""
    shares = np.unique(as_numbers(pd.Series(np.atleast_1d(values), name=name)))
    if not ((shares > 0) & (shares < 1)).all():
        raise ValueError(f"{name} must be between 0 and 1, as 0.2 is for 20%; got {values!r}.")
    return shares
