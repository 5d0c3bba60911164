"""A fitted model as the measures see it: the rows to judge it on, and its predictions for them."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd
from statsmodels.genmod import families

from twophase._inputs.columns import Column, NoColumnError, as_indicator
from twophase._inputs.formulas.terms import Covariates
from twophase._inputs.rows import Rows
from twophase._numerics.arrays import Floats, Ints
from twophase._numerics.measures.hazard_influence import HazardInfluence
from twophase._support.messages import counted
from twophase._support.warnings import ExtrapolationWarning, warn
from twophase.designs.base import Design, Replicate
from twophase.designs.population import population_of
from twophase.designs.sample import Sample
from twophase.evaluation.arguments import binary_study, read_censoring, survival_study, with_period
from twophase.evaluation.own_sample import refuse_own_sample
from twophase.evaluation.study import EvaluatedStudy
from twophase.models.cox.model import CoxPH
from twophase.models.further_columns import OtherRowsError, read_formula_for, with_columns_of
from twophase.models.glm.model import GLM
from twophase.models.results import Results
from twophase.models.survival.baseline import Baseline
from twophase.models.survival.results import SurvivalResults

WEIGHTED_MODELS = (CoxPH, GLM)  # their own rows are the design's sample
_NO_HAZARD = -700.0  # keeps the order of scores where a baseline has had no event


def unwrap(fit: Any, name: str = "fit") -> Any:
    """Return the results of a model that predicts an event, and refuse anything else."""
    results = getattr(fit, "_results", fit)
    if not isinstance(results, Results):
        raise TypeError(
            f"{name} must be the results of a twophase model's fit(); got {type(fit).__name__}. For "
            "predictions from another source, use concordance, brier_score, roc or calibration."
        )
    model = results.model
    if not (is_survival(results) or isinstance(family_of(model), families.Binomial)):
        raise ValueError(
            f"This fit ({model.title}) does not predict a subject's risk of an event. Valid are Cox "
            "and binomial models, weighted, sieve or imputed, and ConditionalLogit with a Surv() "
            "formula and a NestedCaseControl design."
        )
    return results


def family_of(model: Any) -> Any:
    """Return the family of a generalized linear model of any kind, and None for other models."""
    return getattr(getattr(model, "kind", None), "family", None)


def is_survival(results: Any) -> bool:
    """Say whether a fit is of a time to an event."""
    model = results.model
    return isinstance(results, SurvivalResults) and (
        model.terms is None or model.outcome.startswith("Surv(")
    )


def covariates_of(results: Any, frame: pd.DataFrame, rows: Ints) -> Covariates:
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
    """A fit's predictions for some rows; ``refit`` holds other estimates and their baseline."""

    results: Any
    covariates: Covariates
    origin: float | None
    refit: tuple[Floats, Baseline | None] | None = None

    @property
    def _params(self) -> Floats:
        params = self.results.params if self.refit is None else self.refit[0]
        return params[: self.covariates.exog.shape[1]]

    @property
    def baseline(self) -> Baseline:
        """The baseline hazard."""
        return (self.refit and self.refit[1]) or self.results.baseline

    @cached_property
    def score(self) -> Floats:
        """The linear predictor. It is summed by column, so that equal rows stay exactly tied."""
        exog, offset = self.covariates.exog, self.covariates.offset
        score = np.zeros(len(exog)) if offset is None else offset.copy()
        for column, coefficient in zip(exog.T, self._params, strict=True):
            score += column * coefficient
        return score

    @property
    def strata(self) -> Ints | None:
        """Each row's stratum of the baseline, if there are several."""
        groups = self.covariates.strata
        return groups.codes if groups is not None and len(groups) > 1 else None

    def _periods(self, time: float) -> tuple[Floats, Floats, Ints | None]:
        """Return the start, end and number of a period for each stratum."""
        groups = self.covariates.strata
        numbers = None if groups is None else np.arange(len(groups))
        count = 1 if numbers is None else len(numbers)
        return np.full(count, self.origin), np.full(count, time), numbers

    def _by_row(self, of_strata: Any) -> Any:
        groups = self.covariates.strata
        return of_strata[
            np.zeros(len(self.score), dtype=np.intp) if groups is None else groups.codes
        ]

    def linear(self, time: float | None) -> Floats:
        """Return the log cumulative hazard up to a time, or a binary model's linear predictor."""
        if time is None:  # under some links the risk falls as the linear predictor rises
            return self.score * np.sign(family_of(self.results.model).link.deriv(0.5))
        baseline = self.baseline
        log_hazard = np.maximum(
            baseline.log_hazard(baseline.windows(*self._periods(time))), _NO_HAZARD
        )
        return self.score + self._by_row(
            log_hazard - baseline.center @ self._params - baseline.shift
        )

    def risk(self, time: float | None) -> Floats:
        """Return the predicted risks."""
        with np.errstate(over="ignore"):
            if time is None:
                return family_of(self.results.model).link.inverse(self.score).clip(0.0, 1.0)
            return -np.expm1(-np.exp(self.linear(time)))

    def check_follow_up(self, time: float, notes: list[str]) -> None:
        """Refuse a period that the model has not seen, and warn if some of its strata have not."""
        unseen = self._by_row(self.baseline.unobserved(*self._periods(time)))
        period = f"the period from {self.origin:g} to {time:g}"
        if unseen.all():
            earliest, latest = (
                self.baseline.observed[:, 0].min(),
                self.baseline.observed[:, 1].max(),
            )
            raise ValueError(
                f"The model cannot predict for {period}: it was fitted to follow-up from "
                f"{earliest:g} to {latest:g}. Change times= or start=."
            )
        if unseen.any():
            message = (
                f"For {counted(unseen.sum(), 'row')}, the stratum's follow-up does not cover "
                f"{period}. The hazard outside it is taken as zero."
            )
            notes.append(warn(ExtrapolationWarning, message))

    def resampled(self, replicate: Replicate, with_baseline: bool) -> Predictor | None:
        """Fit the model again to a bootstrap replicate; None if it has no finite estimate."""
        results = self.results
        params, failed = results.model._refit(
            replicate, np.where(results.withheld, 0, results.params)
        )
        if (failed & ~results.withheld).any():
            return None
        baseline = self._refit_baseline(replicate, params) if with_baseline else None
        return Predictor(results, self.covariates, self.origin, (params, baseline))

    def _refit_baseline(self, replicate: Replicate, params: Floats) -> Baseline:
        return replace(self.results.baseline, jumps=self.results._refit_baseline(replicate, params))

    @cached_property
    def _chain(self) -> HazardInfluence:
        return HazardInfluence(self.results.solution.maximum)

    @property
    def has_influence(self) -> bool:
        """Whether the fit's influence values are those of the design's sample, and are finite."""
        return isinstance(self.results.model, WEIGHTED_MODELS) and not self.results.withheld.any()

    def through_fit(self, time: float | None) -> Callable[[Floats], Floats] | None:
        """Return ``Risk.through_fit`` for the model's own rows, where it has influence values."""
        results, model = self.results, self.results.model
        if not self.has_influence:
            return None
        subjects, solution = model.sample.subjects, results.solution
        rows_of_subject = np.bincount(subjects)[subjects]

        def through_glm(on_risk: Floats) -> Floats:
            gradient = (on_risk * model.family.link.inverse_deriv(self.score)) @ model.exog
            return (solution.influence @ gradient)[subjects] / rows_of_subject

        if time is None:
            return through_glm
        linear, windows = self.linear(time), self.baseline.windows(*self._periods(time))
        risk_slope = np.exp(linear - np.exp(np.minimum(linear, -_NO_HAZARD)))
        at = solution.maximum
        hazards = windows.integrals(at.sets.sum_events(at.jumps), exact=windows.subtracts)

        def through_cox(on_risk: Floats) -> Floats:
            on_linear = on_risk * risk_slope
            by_stratum = np.bincount(self._by_row(np.arange(len(hazards))), on_linear, len(hazards))
            on_jumps = windows.totals(by_stratum / np.where(hazards > 0, hazards, 1.0))
            by_subject = solution.weighting.influence(*self._chain.parts(on_linear, on_jumps))
            return by_subject[subjects, 0] / rows_of_subject

        return through_cox


def given_own_data(
    results: Any, censoring: str, data: pd.DataFrame | None, design: Design | None
) -> Any:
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
    results: Any,
    start: float | None,
    censoring: str,
    data: pd.DataFrame | None = None,
    design: Design | None = None,
    id: Column | None = None,
    subset: Column | None = None,
) -> tuple[EvaluatedStudy, Predictor]:
    """Return the study that a fit is judged on, its own unless ``data`` is given, and its predictions."""
    model, survival = results.model, is_survival(results)
    is_own = data is None and isinstance(model, WEIGHTED_MODELS)
    if is_own:
        sample, frame = model.sample, model.frame
        outcome = model.follow_up if survival else model.endog == 1
        covariates = Covariates(model.exog, model.offset, model.strata if survival else None)
        if not (survival or sample.one_row_each):
            raise ValueError("The fit has several rows for a subject; the measures take one.")
    else:
        if model.terms is None:
            raise ValueError("This needs a model that was made by from_formula.")
        formula, frame = model.terms.formula, data
        if data is None:
            frame, design, subset = model.frame, _own_design(model), model.options.get("subset")
            id = model.options.get("id")
        sample = Sample.select(frame, design, id=id, subset=subset, several_rows=formula.has_entry)
        if data is None and design is None:
            sample = _own_rows(model, sample)
        sample, rows = sample.complete_rows(frame, formula)
        formula = formula.about(population_of(frame, design, id))
        if data is not None and design is None:
            refuse_own_sample(model, rows)
        outcome = formula.follow_up(rows) if survival else as_indicator(formula.response(rows))
        covariates = covariates_of(results, frame, sample.rows)
    estimator = "ipw" if model.estimator == "ipw" else "weighted"
    study = (survival_study if survival else binary_study)(
        sample, model.outcome, outcome, estimator
    )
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
    return study, Predictor(results, covariates, study.origin if survival else None)


def _own_design(model: Any) -> Design | None:
    design = model.design
    try:
        if design is not None:
            design.require_weights()
    except ValueError as error:
        raise ValueError(
            f"The measures weight the measured subjects up to the cohort, and this design "
            f"({design.description}) has no valid weights. Evaluate the fit on another sample, with "
            "data= and design=; the fit's own Wald tests show whether a marker matters."
        ) from error
    return design


def _own_rows(model: Any, sample: Sample) -> Sample:
    """Keep the rows that a model with no design analysed, and refuse if some were not measured."""
    sample = sample.keep(np.isin(sample.rows, model.sample.rows))
    if model.terms.formula.missing(Rows(model.frame, sample.rows)):
        raise ValueError(
            "Only some subjects were measured, and the measures need the weights that make them "
            "stand for the cohort. Fit the model with design=."
        )
    return sample
