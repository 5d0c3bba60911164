"""What an analysis returns, read as an estimate, a standard error and an interval by term."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from numbers import Real
from typing import Any, Protocol, cast, runtime_checkable

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike
from scipy.special import ndtri

from twophase._numerics.arrays import Floats
from twophase.evaluation.results import Measure
from twophase.models.results import Results
from twophase.protocols.risk_model import is_fit, unwrapped

FIELDS = ("estimate", "se", "lower", "upper")
UNNAMED = "estimate"


@runtime_checkable
class Estimates(Protocol):
    """Any fit, as statsmodels has them."""

    params: ArrayLike
    bse: ArrayLike

    def conf_int(self, alpha: float) -> ArrayLike:
        """Return the limits, a row for each parameter."""


@runtime_checkable
class Tabular(Protocol):
    """Any result that makes a frame of estimates."""

    def to_frame(self) -> pd.DataFrame:
        """Return the frame."""


# FIELDS by term. None is something that the analysis does not give; NaN is a failure to give it.
Readings = dict[str, list[float | None]]


class NotConverged(Exception):
    """An analysis returned a fit that did not converge."""


def read_outcome(
    outcome: Any, alpha: float, phase_one: Mapping[str, float] | None
) -> dict[str, Readings]:
    """Read an analysis's outcome. The keys name the fits of a mapping, and are "" otherwise.

    With ``phase_one``, the full cohort's variances, errors and intervals are phase two's alone.
    """
    parts: dict[str, Readings] = {}
    items = outcome.items() if isinstance(outcome, Mapping) else [("", outcome)]
    for key, value in items:
        name = str(key)
        if isinstance(value, (Real, Measure)):
            row = _read_measure(value, alpha) if isinstance(value, Measure) else [float(value)]
            table, part = {name or UNNAMED: row}, ""
        else:
            table, part = dict(_read_table(value, alpha)), name
        for term, row in table.items():
            parts.setdefault(part, {})[term] = [*row, None, None, None][: len(FIELDS)]
        if phase_one is not None:
            _add_phase_two(parts.get(part, {}), list(table), value, phase_one)
    if not parts:
        raise ValueError("The analysis returned no estimates.")
    return parts


def _read_measure(measure: Measure, alpha: float) -> list[Any]:
    limits = np.ravel(measure.conf_int(alpha))
    return [float(measure.estimate), float(measure.bse), *map(float, limits)]


def _read_table(value: Any, alpha: float) -> Iterator[tuple[str, list[Any]]]:
    is_fitted = is_fit(value) or isinstance(value, Estimates)
    if isinstance(value, pd.Series):
        value = value.to_frame(UNNAMED)
    elif not is_fitted and isinstance(value, Tabular):
        value = value.to_frame()
    if isinstance(value, pd.DataFrame):
        terms, columns = _frame_terms(value), _frame_columns(value, alpha)
    elif is_fitted:
        terms, columns = _fit_terms(value), _fit_columns(value, alpha)
    else:
        raise TypeError(
            "An analysis must return fitted results, a measure, a number, a Series, a frame with "
            f"an 'estimate' column, or a mapping of these; got {type(value).__name__}."
        )
    if len(set(terms)) < len(terms):
        raise ValueError("The analysis returned two estimates with the same label.")
    return zip(terms, np.column_stack(columns).tolist(), strict=True)


def _frame_terms(frame: pd.DataFrame) -> list[str]:
    return [
        ", ".join(str(part) for part in label if not pd.isna(part))
        if isinstance(label, tuple)
        else str(label)
        for label in frame.index
    ]


def _frame_columns(frame: pd.DataFrame, alpha: float) -> list[Floats]:
    name = "risk" if "risk" in frame and UNNAMED not in frame else UNNAMED
    if name not in frame:
        raise ValueError("A frame that an analysis returns needs a column called 'estimate'.")
    estimate = frame[name].to_numpy(np.float64)
    if "se" not in frame:
        return [estimate]
    se = frame["se"].to_numpy(np.float64)
    if "lower" in frame and "upper" in frame:
        return [estimate, se, *frame[["lower", "upper"]].to_numpy(np.float64).T]
    margin = ndtri(1 - alpha / 2) * se
    return [estimate, se, estimate - margin, estimate + margin]


def _fit_terms(fit: Estimates) -> list[str]:
    if isinstance(fit.params, pd.Series):
        return [str(term) for term in fit.params.index]
    params = np.asarray(fit.params)
    names = (cast(Results, fit).model.exog_names if is_fit(fit) else None) or []
    return list(names) if len(names) == len(params) else [f"x{i + 1}" for i in range(len(params))]


def _fit_columns(fit: Estimates, alpha: float) -> list[Floats]:
    fit = cast(Estimates, unwrapped(fit))  # statsmodels' labelling costs as much as a small fit
    # Another library's fit may say this in either way, or not at all.
    search = getattr(fit, "mle_retvals", None) or {}
    if not getattr(fit, "converged", search.get("converged", True)):
        raise NotConverged("The fit did not converge.")
    return [np.asarray(fit.params), np.asarray(fit.bse), *np.asarray(fit.conf_int(alpha)).T]


def _add_phase_two(
    readings: Readings, terms: list[str], value: Any, phase_one: Mapping[str, float]
) -> None:
    """Append to each reading the standard error that sampling from this one cohort adds."""
    own = _own_phase_two(value)
    for place, term in enumerate(terms):
        se = readings[term][1]
        if own is not None and se is not None:
            variance = float(own[place])
        elif se is not None and term in phase_one:
            variance = se**2 - phase_one[term]
        else:
            readings[term].append(None)
            continue
        readings[term].append(max(variance, 0.0) ** 0.5)


def _own_phase_two(value: Any) -> Floats | None:
    """Return a weighted estimate's phase-two variances, which its design gives directly."""
    value = unwrapped(value)
    is_weighted = isinstance(value, Results) and value.has_influence and not value.is_likelihood
    if not (is_weighted or isinstance(value, Measure)) or value.design is None:
        return None
    first, second = map(np.diag, value.design.covariance_by_phase(np.asarray(value.influence)))
    # A variance of another kind, such as Prentice's, does not split in this way.
    return second if np.allclose((first + second) / np.square(value.bse), 1) else None
