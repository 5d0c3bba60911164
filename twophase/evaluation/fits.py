"""A fitted model as the measures see it: the rows to judge it on, and its predictions for them."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd

from twophase._inputs.columns import Column, NoColumnError, as_indicator
from twophase._inputs.formulas.terms import Covariates
from twophase._inputs.rows import Rows
from twophase._inputs.times import FollowUp
from twophase._numerics.arrays import Floats, Ints
from twophase._support.messages import counted
from twophase.designs.base import Design
from twophase.designs.population import population_of
from twophase.designs.sample import Sample
from twophase.evaluation.arguments import binary_study, read_censoring, survival_study, with_period
from twophase.evaluation.own_sample import refuse_own_sample
from twophase.evaluation.study import EvaluatedStudy
from twophase.models.base import Model
from twophase.models.further_columns import OtherRowsError, read_formula_for, with_columns_of
from twophase.models.results import Results
from twophase.protocols.risk_model import Risks, unwrapped


def unwrap(fit: object, name: str = "fit") -> Results:
    """Return the results of a model that predicts an event, and refuse anything else."""
    results = unwrapped(fit)
    if not isinstance(results, Results):
        raise TypeError(
            f"{name} must be the results of a twophase model's fit(); got {type(fit).__name__}. For "
            "predictions from another source, use concordance, brier_score, roc or calibration."
        )
    model = results.model
    if results.outcome_kind is None:
        raise ValueError(
            f"This fit ({model.title}) does not predict a subject's risk of an event. Valid are Cox "
            "and binomial models, weighted, sieve or imputed, and ConditionalLogit with a Surv() "
            "formula and a NestedCaseControl design."
        )
    return results


def covariates_of(results: Results, frame: pd.DataFrame, rows: Ints) -> Covariates:
    """Return a fit's covariates for some complete rows; a spline is held at its edges."""
    profiles = results.profiles(frame, extrapolate=True, among=rows)
    if len(profiles.complete) < len(rows):
        raise ValueError(
            f"The model cannot predict for {counted(len(rows) - len(profiles.complete), 'row')} "
            "with missing values. Fill them in, or leave those rows out with subset=."
        )
    return profiles.covariates


@dataclass(frozen=True)
class Predictor:
    """A fit, and the rows that it predicts for, which are in ``frame``."""

    results: Results
    covariates: Covariates
    origin: float | None
    frame: pd.DataFrame

    @cached_property
    def risks(self) -> Risks:
        """The fit's predictions."""
        return self.results.risks_of(self.covariates, self.origin)

    @property
    def has_influence(self) -> bool:
        """Whether the fit's influence values are those of the design's sample, and are finite."""
        return self.results.model.is_weighted and not self.results.withheld.any()

    def through_fit(self, time: float | None) -> Callable[[Floats], Floats] | None:
        """Return ``Risk.through_fit`` for the model's own rows, where it has influence values."""
        if not self.has_influence:
            return None
        subjects = self.results.model.sample.subjects
        by_subject = self.results.risk_influence(self.risks, time)
        return lambda on_risk: by_subject(on_risk)[subjects] / np.bincount(subjects)[subjects]


def given_own_data(
    results: Results, censoring: str, data: pd.DataFrame | None, design: Design | None
) -> Results | None:
    """Return the fit with more columns, if ``data`` is its own and ``censoring`` needs them."""
    model = results.model
    if data is None or model.frame is None or read_censoring(censoring, data) is None:
        return None
    if design is not None and (model.design is None or not design.is_same(model.design)):
        return None
    try:
        read_formula_for(model, censoring)
    except NoColumnError:
        with suppress(OtherRowsError):
            return results._replace(model=with_columns_of(model, data))
    return None


def read_fit(
    results: Results,
    start: float | None,
    censoring: str,
    data: pd.DataFrame | None = None,
    design: Design | None = None,
    id: Column | None = None,
    subset: Column | None = None,
    filled: dict[str, Any] | None = None,
) -> tuple[EvaluatedStudy, Predictor]:
    """Return the study that a fit is judged on, its own unless ``data`` is given, and its predictions.

    ``filled`` holds any imputed columns that complete its own.
    """
    model, survival = results.model, results.outcome_kind == "survival"
    is_own = data is None and model.is_weighted
    if is_own:
        sample, frame = model.sample, model.frame
        outcome = model.follow_up or model.endog == 1
        covariates = model.covariates
        if not (survival or sample.one_row_each):
            raise ValueError("The fit has several rows for a subject; the measures take one.")
    else:
        formula, frame = model.require_formula().formula, data
        if data is None:
            frame, design, subset = model.frame, _own_design(model), model.options.get("subset")
            id = model.options.get("id")
            if frame is None:
                raise ValueError(
                    "This fit holds no data to be judged on, so give data= and design=."
                )
            frame = frame.assign(**filled or {})
        sample = Sample.select(frame, design, id=id, subset=subset, several_rows=formula.has_entry)
        if data is None and design is None:
            sample = _own_rows(model, sample, frame)
        sample, rows = sample.complete_rows(frame, formula)
        formula = formula.about(population_of(frame, design, id))
        if data is not None and design is None:
            refuse_own_sample(model, rows)
        outcome = formula.follow_up(rows) if survival else as_indicator(formula.response(rows))
        covariates = covariates_of(results, frame, sample.rows)
    estimator = "ipw" if model.estimator == "ipw" else "weighted"
    if isinstance(outcome, FollowUp):
        study = survival_study(sample, model.outcome, outcome, estimator)
    else:
        study = binary_study(sample, model.outcome, outcome, estimator)
    if data is None and frame is not None and str(censoring).strip().startswith("~"):
        read_formula_for(model, censoring)
    censoring_formula = read_censoring(censoring, frame)
    if censoring_formula is not None:
        for name in censoring_formula.missing(Rows(frame, sample.rows)):
            raise ValueError(f"censoring uses {name!r}, which is missing in some analysed rows.")
    study = with_period(study, start, censoring_formula, frame)
    if results.withheld.any() or not results.converged:
        study.notes.append(
            "The model has an infinite estimate or did not converge; see its summary."
        )
    return study, Predictor(results, covariates, study.origin if survival else None, frame)


def _own_design(model: Model) -> Design | None:
    design = model.design
    if design is not None and not design.has_weights:
        raise ValueError(
            f"The measures weight the measured subjects up to the cohort, and this design "
            f"({design.description}) has no valid weights. Evaluate the fit on another sample, with "
            "data= and design=; the fit's own Wald tests show whether a marker matters."
        )
    return design


def _own_rows(model: Model, sample: Sample, frame: pd.DataFrame) -> Sample:
    """Keep the rows that a model with no design analysed, and refuse if some were not measured."""
    sample = sample.keep(np.isin(sample.rows, model.sample.rows))
    if model.require_formula().formula.missing(Rows(frame, sample.rows)):
        raise ValueError(
            "Only some subjects were measured, and the measures need the weights that make them "
            "stand for the cohort. Fit the model with design=. Imputations serve in its place only "
            "for a variable that at least half have."
        )
    return sample
