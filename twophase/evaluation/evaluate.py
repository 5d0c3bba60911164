"""Every measure of one fitted model."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np
import pandas as pd
from scipy.special import logit

from twophase._inputs.columns import Column
from twophase._numerics.arrays import Floats
from twophase._numerics.measures.linearized import Linearized
from twophase._numerics.measures.risks import Risk, brier, scaled_brier
from twophase._support.parallel import Seed
from twophase.designs.base import Design
from twophase.evaluation import estimators
from twophase.evaluation.arguments import read_rates
from twophase.evaluation.calibration import OWN_DATA, CalibrationCurve, observed_to_expected
from twophase.evaluation.completed import completed_columns, pooled_measures
from twophase.evaluation.cross_validation import Folds, cross_validate, fold_overlap
from twophase.evaluation.decision import DecisionCurve
from twophase.evaluation.fits import Predictor, given_own_data, read_fit, unwrap
from twophase.evaluation.predictions import EvaluatedPredictions, ranking_time, read_fit_times
from twophase.evaluation.results import Measure, MeasureHeading, Measures, label
from twophase.evaluation.roc import ROCCurve
from twophase.evaluation.study import EvaluatedStudy
from twophase.models.wrapper import ResultsWrapper
from twophase.protocols.risk_model import Risks

_INTEGRATION_STEPS = 20
_NEARLY_CERTAIN = 1e-15
OPTIMISTIC = "The model was fitted to these data, so the measures are optimistic; cv= removes that."
CENSORING_NOTE = "The concordances do not use the censoring model."


class Evaluation(Measures, tag="evaluation"):
    """The measures of one model. ``evaluation["auc at 5"]`` is one, by its label in the summary.

    The curves take ``at=``, one of the times evaluated, where there were several.
    """

    def __init__(
        self,
        measures: list[Measure],
        heading: MeasureHeading,
        study: EvaluatedStudy,
        predicted: EvaluatedPredictions,
    ) -> None:
        super().__init__(measures, heading)
        self.study, self.predicted = study, predicted

    @property
    def predictions(self) -> pd.DataFrame:
        """Each row's ``score`` and risks, and its ``fold`` if it was held out; indexed like the data."""
        return self.predicted.to_frame(self.study)

    def roc(self, at: float | None = None) -> ROCCurve:
        """Return the ROC curve; under cross-validation, the mean of the folds' curves."""
        return self.predicted.roc(self.study, at)

    def calibration(self, at: float | None = None, *, groups: int = 10) -> CalibrationCurve:
        """Return the calibration curve."""
        return self.predicted.calibration(self.study, at, groups)

    def decision_curve(
        self, at: float | None = None, *, thresholds: Sequence[float] | None = None
    ) -> DecisionCurve:
        """Return the decision curve."""
        return self.predicted.decision_curve(self.study, at, thresholds)


def evaluate(
    fit: ResultsWrapper,
    times: float | Sequence[float] | None = None,
    cv: int | None = None,
    rng: Seed = None,
    *,
    fpr: float | Sequence[float] | None = None,
    start: float | None = None,
    censoring: str = "km",
    data: pd.DataFrame | None = None,
    design: Design | None = None,
    id: Column | None = None,
    subset: Column | None = None,
) -> Evaluation:
    """Estimate how well a fitted model predicts in the whole cohort.

    Parameters
    ----------
    fit : results
        A Cox or binomial fit (weighted, sieve or imputed), or a Langholz-Borgan fit. Where
        imputation filled gaps in the sample, the measures are pooled over the completed samples.
    times : float or list of float, optional
        For a survival model, the times by which the event is predicted. Without them there are
        only the concordance and the calibration slope.
    cv : int, optional
        The number of folds of cross-validation, by subject. Knots, centres, levels, calibrated
        weights, imputations, coefficients and the baseline are learnt again without each fold.
    rng : int or Generator, optional
        The seed of the folds. They do not depend on the order of the rows.
    fpr : float or list of float, optional
        The false-positive rates at which to report the true-positive rate; 0.2 by default.
    start, censoring
        As in ``brier_score``.
    data, design, id, subset
        Other data to validate the model on, with its own design, as in ``from_formula``. With no
        ``design`` it is taken as a whole cohort, so the fit's own sampled rows are refused. If
        ``censoring`` names columns that the fit lacks, as a reopened fit does, ``data`` may be the
        fit's own cohort, and then supplies them.

    Returns
    -------
    Evaluation
        With ``summary()``, ``to_frame()``, ``predictions``, ``roc()``, ``calibration()`` and
        ``decision_curve()``. The intervals are for the performance of the model as fitted.
    """
    results = unwrap(fit)
    if id is None and subset is None and (own := given_own_data(results, censoring, data, design)):
        results, data, design = own, None, None
    if data is None and not (design is None and id is None and subset is None):
        raise ValueError("design=, id= and subset= describe other data: give data= too.")
    if data is not None and cv is not None:
        raise ValueError("cv= is for the model's own data; other data needs no cross-validation.")
    each, folds = [], None
    for filled in completed_columns(results) if data is None else [{}]:
        study, whole = read_fit(results, start, censoring, data, design, id, subset, filled)
        if cv is not None:
            folds = folds or Folds.draw(study, results.model, cv, rng)
        each.append(_evaluate(study, whole, times, fpr, folds, data is None))
    return pooled_measures(each)


def _evaluate(
    study: EvaluatedStudy,
    whole: Predictor,
    times: float | Sequence[float] | None,
    fpr: float | Sequence[float] | None,
    folds: Folds | None,
    is_own: bool,
) -> Evaluation:
    model, cv = whole.results.model, None if folds is None else folds.count
    wanted = read_fit_times(study, times)
    fprs = read_rates(fpr, wanted)
    if study.follow_up is not None and wanted:
        study.notes.extend(whole.risks.check_period(ranking_time(study, wanted)))
    predictor = whole.risks
    if folds is not None:
        predictor = cross_validate(study, whole, folds)
    on_own_data = cv is None and is_own
    predicted = EvaluatedPredictions.of_fit("Model", study, predictor, wanted, on_own_data)
    slope = _slope(study, predicted, whole)
    if cv is not None and slope is not None:
        study = replace(study, overlap=fold_overlap(whole, cv, study.measure("", slope).bse))
    measures = list(_concordances(study, predicted))
    if slope is not None:
        measures.append(study.score_measure("calibration_slope", slope, "linear"))
    if study.follow_up is None and not on_own_data:
        intercept = estimators.calibration_intercept(study, _log_scale(study, predicted, whole))
        measures.append(study.measure("calibration_intercept", intercept))
    measures += _at_times(study, predicted, fprs)
    if study.follow_up is not None and wanted:
        measures.append(_integrated_brier(study, predictor, ranking_time(study, wanted)))
    notes = [OPTIMISTIC, OWN_DATA] if on_own_data else []
    if predicted.strata is not None:
        notes.append(strata_note(study, wanted))
    if study.censoring is not None:
        notes.append(CENSORING_NOTE)
    facts = {"Model": model.formula or model.title, **validation(cv, is_own)}
    return Evaluation(measures, study.heading(facts, *notes), study, predicted)


def validation(cv: int | None, own_data: bool) -> dict[str, str]:
    """Return the summary's line on what the predictions were judged against."""
    if cv is not None:
        return {"Validation": f"{cv:g}-fold cross-validation, by subject"}
    return {"Validation": "none (apparent performance)" if own_data else "other data"}


def strata_note(study: EvaluatedStudy, times: list[float | None]) -> str:
    """Say how a model with several baselines orders the subjects."""
    return (
        "Each stratum has its own baseline, so the concordance orders subjects by their risk at "
        f"{ranking_time(study, times):g}."
    )


def _slope(
    study: EvaluatedStudy, predicted: EvaluatedPredictions, whole: Predictor
) -> Linearized | None:
    """Return the calibration slope, if the model has one that is not 1 by construction."""
    if predicted.on_own_data or not np.ptp(whole.risks.score) > 0:
        return None
    return estimators.slope(
        study, _log_scale(study, predicted, whole), predicted.strata, predicted.folds
    )


def _log_scale(study: EvaluatedStudy, predicted: EvaluatedPredictions, whole: Predictor) -> Floats:
    """Return the log relative hazards, or the log odds whatever the link."""
    if whole.risks.is_log_scale:
        return predicted.score
    return logit(predicted.risks[None].clip(_NEARLY_CERTAIN, 1 - _NEARLY_CERTAIN))


def _concordances(study: EvaluatedStudy, predicted: EvaluatedPredictions) -> Iterator[Measure]:
    for name, estimate in predicted.overall(study):
        yield study.score_measure(name, estimate)
    strata, folds = predicted.strata, predicted.folds
    if strata is not None:
        groups = strata if folds is None else strata * (folds.max() + 1) + folds
        within = estimators.concordance_index(study, predicted.score, groups)
        yield study.score_measure("concordance_within_strata", within)


def _at_times(
    study: EvaluatedStudy, predicted: EvaluatedPredictions, fprs: Floats
) -> Iterator[Measure]:
    for time, risk in predicted.risks.items():
        status = study.status(time)
        for name, estimate in predicted.discrimination(study, time, status, fprs):
            yield study.score_measure(name, estimate)
        yield study.measure(label("brier", time), brier(status, Risk(risk)), "log")
        yield study.score_measure(
            label("scaled_brier", time), scaled_brier(status, Risk(risk)), "linear"
        )
        if not predicted.on_own_data:
            yield observed_to_expected(study, status, risk, time)


def _integrated_brier(study: EvaluatedStudy, predictor: Risks, end: float) -> Measure:
    grid = np.linspace(study.origin, end, _INTEGRATION_STEPS + 1)[1:].tolist()
    scores = (brier(study.status(time), Risk(predictor.risk(time))) for time in grid)
    mean = estimators.integrate(scores, grid, study.origin) if end > study.origin else next(scores)
    return study.measure(label("integrated_brier", end), mean, "log")
