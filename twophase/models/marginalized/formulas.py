"""The model's three formulas, read from a frame of visits."""

from __future__ import annotations

from collections.abc import Collection
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pandas as pd

from twophase._inputs.columns import (
    Column,
    as_indicator,
    as_numbers,
    check_frame,
    has_column,
    refuse_rows,
)
from twophase._inputs.formulas.formula import Formula, Functions
from twophase._inputs.formulas.memory import Population
from twophase._inputs.formulas.terms import Covariates, Terms
from twophase._inputs.rows import Rows, any_missing
from twophase._numerics.arrays import Bools, Floats
from twophase._support.messages import counted
from twophase._support.warnings import MissingDataWarning, warn
from twophase.designs.response_pattern import filled_rows
from twophase.designs.sample import Sample
from twophase.models.marginalized.visits import (
    SUBJECT_FUNCTIONS,
    VisitOrder,
    splits_by_subject,
    subject_functions,
)

GAP = "gap"
DEPENDENCE = ("gamma", "log_sigma")


@dataclass(frozen=True)
class Matrices:
    """The covariates of the analysed rows. ``transition`` is zero at first visits."""

    mean: Covariates
    transition: Floats
    latent: Floats


def dependence_names(prefix: str, names: list[str]) -> list[str]:
    """Label the coefficients of gamma or of log sigma."""
    return [prefix if name == "Intercept" else f"{prefix}_{name}" for name in names]


def array_columns(prefix: str, values: Any, rows: int) -> dict[str, Any]:
    """Name the columns of an array of covariates for gamma or log sigma; True is a constant."""
    if values is None or isinstance(values, (bool, np.bool_)):
        return {prefix: np.ones(rows)} if values else {}
    if isinstance(values, str):
        raise TypeError(f"{values!r} is a formula; use from_formula.")
    labelled = isinstance(values, (pd.Series, pd.DataFrame))
    frame = pd.DataFrame(values)
    names = [
        "Intercept" if (column == 1).all() else str(name) if labelled else f"x{place + 1}"
        for place, (name, column) in enumerate(frame.items())
    ]
    if len(set(names)) < len(names):
        raise ValueError(f"The covariates of {prefix} repeat a column.")
    columns = [column if labelled else column.to_numpy() for _, column in frame.items()]
    return dict(zip(dependence_names(prefix, names), columns, strict=True))


def array_matrix(columns: dict[str, pd.Series], names: Collection[str]) -> Floats:
    """Put some of the columns that were read from arrays in a matrix."""
    matrix = np.empty((len(columns["endog"]), len(names)), order="F")
    for values, name in zip(matrix.T, names, strict=True):
        values[:] = as_numbers(columns[name])
        refuse_rows(np.isinf(values), columns[name], "is infinite")
    return matrix


def read_formulas(
    data: pd.DataFrame, population: Population, mean: str | Formula, transition: Any, latent: Any
) -> list[Formula | None]:
    """Bind the formulas of the mean, the transition and the random intercept to the columns."""
    check_frame(data)
    mean = Formula.read(mean, data, SUBJECT_FUNCTIONS).about(population)
    response = mean.parsed.response
    formulas: list[Formula | None] = [mean]
    for name, text in {"transition": transition, "latent": latent}.items():
        if text is None:
            formulas.append(None)
            continue
        if not isinstance(text, (str, Formula)):
            raise TypeError(f"{name} must be a formula such as '~ 1', or None; got {text!r}.")
        columns = _with_gap(data, np.nan) if name == "transition" else data
        formula = Formula.read(text, columns, SUBJECT_FUNCTIONS)
        formula = replace(formula, population=mean.population)
        factors = formula.parsed.factors
        if formula.outcome or any(factor.is_call_of("offset") for factor in factors):
            raise ValueError(f"{name} takes a right-hand side with no offset, such as '~ female'.")
        if response is not None and response.is_name and response.text in formula.columns:
            raise ValueError(
                f"{name} cannot use the response {response.text!r}; gamma already multiplies the "
                "previous one."
            )
        formulas.append(formula if factors or formula.parsed.has_intercept else None)
    return formulas


def complete_visits(
    data: pd.DataFrame, sample: Sample, formulas: list[Formula | None], visit: Column | None
) -> tuple[Sample, VisitOrder]:
    """Leave out the missed visits, deal with missing covariates, and put the rest in order."""
    mean, transition, latent = formulas
    assert mean is not None
    sample = _without_missed_visits(data, sample, mean)
    rows = Rows(data, sample.rows)
    # A transition's covariates are not used at a first visit.
    later_only = (
        [name for name in transition.required() if has_column(data, name)] if transition else []
    )
    lacking = any_missing(mean.missing(rows), latent.missing(rows) if latent else {})
    if visit is not None:
        column = rows.column(visit, "visit")
        if not (dated := filled_rows(column)).all():
            lacking[str(column.name)] = ~dated
    while True:
        sample, _ = sample.complete(lacking)
        rows = Rows(data, sample.rows)
        visits = VisitOrder.read(
            None if visit is None else rows.column(visit, "visit"),
            sample,
            bool(transition or latent),
        )
        is_later = np.zeros(len(rows), dtype=bool)
        is_later[visits.order[visits.later]] = True
        missing = rows.missing(later_only)
        lacking = {name: own for name, flags in missing.items() if (own := flags & is_later).any()}
        if not lacking:
            return sample, visits


def _without_missed_visits(data: pd.DataFrame, sample: Sample, formula: Formula) -> Sample:
    """Drop rows with no response, as long as a sampled subject keeps some row."""
    if formula.parsed.response is None or sample.design is None:
        return sample
    lacking = Rows(data, sample.rows).missing(formula.columns_of([formula.parsed.response]))
    if not lacking:
        return sample
    missed: Bools = np.logical_or.reduce(list(lacking.values()))
    missed &= np.bincount(sample.subjects, ~missed)[sample.subjects] > 0
    if not missed.any():
        return sample
    message = (
        f"Dropped {counted(missed.sum(), 'row')} with no {formula.outcome!r}, as missed visits."
    )
    return replace(sample.keep(~missed), notes=[*sample.notes, warn(MissingDataWarning, message)])


def read_response(data: pd.DataFrame, sample: Sample, formula: Formula | None) -> Floats:
    """Return the 0/1 responses; zeros for a formula that has none, which can only simulate."""
    if formula is None or formula.parsed.response is None:
        return np.zeros(len(sample.rows))
    return as_indicator(formula.response(Rows(data, sample.rows))).astype(np.float64)


def build_matrices(
    data: pd.DataFrame, sample: Sample, visits: VisitOrder, parts: list[Any]
) -> tuple[list[Any], Matrices]:
    """Evaluate the three parts, each a formula to learn, terms already learnt, or None."""
    mean, transition, latent = parts
    rows, functions = Rows(data, sample.rows), subject_functions(sample.subjects)
    mean, covariates = _evaluate(mean, rows, functions)
    latent, by_latent = _evaluate(latent, rows, functions)
    later = visits.order[visits.later]
    if transition is not None:
        formula = transition.formula if isinstance(transition, Terms) else transition
        if GAP in formula.columns:
            gaps = np.full(len(data), np.nan)
            gaps[sample.rows[later]] = visits.gaps()
            data = _with_gap(data, gaps)
        if splits_by_subject(formula):
            raise ValueError(
                "within() and between() are not available in the transition formula, which has no "
                "first visits. Put the subject's mean in a column of the data."
            )
    transition, by_transition = _evaluate(transition, Rows(data, sample.rows[later]), {})
    padded = np.zeros((len(rows), by_transition.exog.shape[1]), order="F")
    padded[later] = by_transition.exog
    return [mean, transition, latent], Matrices(covariates, padded, by_latent.exog)


def _evaluate(
    part: Formula | Terms | None, rows: Rows, functions: Functions
) -> tuple[Terms | None, Covariates]:
    if part is None:
        return None, Covariates(np.empty((len(rows), 0)))
    if isinstance(part, Terms):
        return part, part.covariates(rows, functions=functions, extrapolate=True)
    return Terms.learn(part, rows, functions=functions)


def _with_gap(data: pd.DataFrame, gaps: Any) -> pd.DataFrame:
    """Offer the time since the previous visit as a column, unless the user has one of that name."""
    return data if has_column(data, GAP) else data.assign(**{GAP: gaps})
