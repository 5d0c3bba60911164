"""A fit that predicts: its kind of outcome, its risks for rows at times, and their influence."""

from __future__ import annotations

from collections.abc import Callable
from functools import cached_property
from typing import Literal, NamedTuple

import pandas as pd
from statsmodels.base import model, wrapper

from twophase._inputs.formulas.terms import Covariates
from twophase._numerics.arrays import Floats, Ints
from twophase.protocols.estimator import Replicate

OutcomeKind = Literal["survival", "binary"]
Hazard = Callable[[Floats], Floats]  # each row's cumulative hazard by its own time


class Risks:
    """A fit's predictions for some rows. A time of None is a binary outcome's.

    Attributes
    ----------
    strata : each row's stratum of the baseline, if there are several.
    folds : each row's fold, if each was predicted by a fit without it.
    is_log_scale : whether ``score`` is a log relative hazard or a log odds.
    """

    strata: Ints | None = None
    folds: Ints | None = None
    is_log_scale = True

    @cached_property
    def score(self) -> Floats:
        """The linear predictor."""
        raise NotImplementedError

    def linear(self, time: float | None) -> Floats:
        """Return the log cumulative hazard up to a time, or what orders a binary model's risks."""
        raise NotImplementedError

    def risk(self, time: float | None) -> Floats:
        """Return the predicted risks."""
        raise NotImplementedError

    def check_period(self, time: float) -> list[str]:
        """Refuse a period that the fit has not seen, and return notes on any part of one."""
        return []


class WorkingModel(NamedTuple):
    """A fit to the whole cohort, as a design that ranks its residuals reads it.

    Attributes
    ----------
    residuals, score : for each row; None if the model has no residuals.
    size : the number of rows fitted.
    groups_rows : whether it takes several of them as one subject's or one cluster's.
    columns : the values that it was fitted to, by name.
    """

    residuals: pd.Series | Floats | None
    score: pd.Series | Floats | None
    outcome_kind: OutcomeKind | None
    size: int
    groups_rows: bool
    columns: dict[str, pd.Series | Floats]


class RiskModel:
    """What the measures of prediction, and the designs that use a working model, need of a fit."""

    @property
    def outcome_kind(self) -> OutcomeKind | None:
        """What it gives a subject's risk of; None if it gives none."""
        raise NotImplementedError

    def risks_of(self, covariates: Covariates, origin: float | None) -> Risks:
        """Return the predictions for some rows, with risks that run from ``origin``."""
        raise NotImplementedError

    def resampled_risks(
        self, covariates: Covariates, origin: float | None, replicate: Replicate
    ) -> Risks | None:
        """Return the same from a fit to a bootstrap replicate; None if it has no finite estimate."""
        raise NotImplementedError

    def risk_influence(self, risks: Risks, time: float | None) -> Callable[[Floats], Floats]:
        """Return what turns a measure's slopes in the fitted rows' risks into subjects' influence."""
        raise NotImplementedError

    def risks_in(self, data: pd.DataFrame) -> Floats | pd.Series | Hazard:
        """Return each row's risk or, for a survival model, its cumulative hazard as a function."""
        raise NotImplementedError

    def working_model(self) -> WorkingModel:
        """Return the fit's residuals, with what shows whose they are."""
        raise NotImplementedError


def unwrapped(fit: object) -> object:
    """Return the results behind statsmodels' labels, and anything else as it is."""
    return fit._results if isinstance(fit, wrapper.ResultsWrapper) else fit


def is_fit(value: object) -> bool:
    """Say whether a value is the results of a fit, twophase's or statsmodels'."""
    return isinstance(value, (wrapper.ResultsWrapper, model.Results))
