"""A risk model given by its published coefficients."""

from __future__ import annotations

from collections.abc import Mapping

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike
from scipy.special import expit

from twophase._inputs.columns import as_numbers, check_frame, get_column, has_column
from twophase._inputs.formulas.formula import Formula
from twophase._inputs.rows import Rows
from twophase._inputs.times import as_times
from twophase._numerics.arrays import Floats
from twophase._support.messages import some

_TO_HAZARD = {
    "cumulative_hazard": lambda values: values,
    "survival": lambda values: -np.log(values),
    "risk": lambda values: -np.log1p(-values),
}


class PublishedModel:
    """A Cox or logistic model from the literature, for ``GoodnessOfFit.draw(risk=...)``.

    Call it as ``model(data, times)``, or ``model(data)`` if it is logistic, for the risks.

    Parameters
    ----------
    coefficients : mapping or Series
        Log hazard ratios or log odds ratios. A key is a column, an expression such as
        ``"age - 50"`` or ``"stage == 2"``, or ``"Intercept"``.
    baseline : DataFrame, optional
        For a Cox model: ``time``, and one of ``cumulative_hazard``, ``survival`` and ``risk``,
        for a subject whose terms are all zero. The hazard is taken as constant between the times
        listed, and after the last. With no baseline the model is logistic.
    """

    def __init__(
        self, coefficients: Mapping[str, float] | pd.Series, baseline: pd.DataFrame | None = None
    ) -> None:
        given = pd.Series(coefficients, name="coefficients")
        self.coefficients = pd.Series(as_numbers(given).copy(), given.index)
        self.baseline = None if baseline is None else _read_baseline(baseline)
        if baseline is None and "Intercept" not in given:
            raise ValueError(
                "Give a baseline table for a Cox model, or an 'Intercept' for a logistic one."
            )

    def __call__(self, data: pd.DataFrame, times: ArrayLike | None = None) -> pd.Series:
        """Return each row's risk: by its own entry of ``times``, for a Cox model."""
        eta = self.linear_predictor(data)
        if self.baseline is None:
            if times is not None:
                raise ValueError("A model with no baseline table is logistic, and takes no times.")
            return pd.Series(expit(eta), data.index, name="risk")
        if times is None:
            raise ValueError("A model with a baseline table needs the follow-up times; give time=.")
        knots, hazards = self.baseline
        if isinstance(times, pd.Series):
            times = get_column(data, times, "times")
        wanted = np.asarray(times, dtype=np.float64)
        last_rate = (hazards[-1] - hazards[-2]) / (knots[-1] - knots[-2])
        hazard = np.interp(wanted, knots, hazards) + last_rate * np.maximum(wanted - knots[-1], 0)
        return pd.Series(-np.expm1(-hazard * np.exp(eta)), data.index, name="risk")

    def linear_predictor(self, data: pd.DataFrame) -> Floats:
        """Return the sum of the coefficients times their terms."""
        check_frame(data)
        rows, eta = Rows(data), np.zeros(len(data))
        for term, coefficient in self.coefficients.items():
            if term == "Intercept":
                eta += coefficient
                continue
            code = f"`{term}`" if has_column(data, term) else term
            formula = Formula.read(f"~ I({code})", data)
            values = as_numbers(
                formula.series(formula.parsed.terms[0][0], rows), allow_missing=True
            )
            lacking = np.logical_or.reduce(list(formula.missing(rows).values()))
            eta += coefficient * np.where(lacking, np.nan, values)
        return eta


def _read_baseline(table: pd.DataFrame) -> tuple[Floats, Floats]:
    check_frame(table, "baseline")
    kinds = [name for name in _TO_HAZARD if name in table.columns]
    if len(kinds) != 1 or not has_column(table, "time"):
        raise ValueError(
            f"baseline needs the column 'time', and one of {some(_TO_HAZARD)}; it has "
            f"{some(table.columns)}."
        )
    times = as_times(Rows(table).column("time", "baseline"))
    order = np.argsort(times)
    order = order[times[order] > 0]
    with np.errstate(all="ignore"):
        hazards = np.append(0.0, _TO_HAZARD[kinds[0]](as_numbers(table[kinds[0]]))[order])
    times = np.append(0.0, times[order])
    rises = (np.diff(hazards) >= 0).all() and (np.diff(times) > 0).all()
    if not (rises and 0 < hazards[-1] < np.inf):
        raise ValueError(
            f"baseline must list each time once, with a {kinds[0]!r} that implies a risk between "
            "0 and 1 that never falls. Write percentages as fractions."
        )
    return times, hazards
