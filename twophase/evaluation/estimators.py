"""The measures of a score or a risk in a study, as estimates with influence values."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import replace

import numpy as np
import pandas as pd

from twophase._inputs.columns import as_groups
from twophase._inputs.formulas.terms import Covariates
from twophase._numerics.arrays import Bools, Floats, Ints
from twophase._numerics.measures.linearized import Linearized, weighted_mean
from twophase._numerics.measures.pairs import pair_sums
from twophase._numerics.measures.ranks import dense_ranks
from twophase._numerics.measures.status import ProductLimit, Status
from twophase._numerics.partial_likelihood import PartialLikelihood
from twophase._numerics.risk_sets import RiskSets
from twophase._support.warnings import SeparationWarning, warn
from twophase.designs.sample import Sample
from twophase.evaluation.study import EvaluatedStudy
from twophase.models.base import CollinearError, Model
from twophase.models.cox.model import CoxPH
from twophase.models.glm.model import GLM
from twophase.models.risks import LinearRisks
from twophase.protocols.estimator import Solution

_TOLERABLE_NOISE = 0.1


def concordance_index(
    study: EvaluatedStudy,
    score: Floats,
    groups: Ints | None = None,
    horizon: float | None = None,
    *,
    uno: bool = False,
) -> Linearized:
    """Return the weighted share of comparable pairs, within ``groups``, that the score orders."""
    study.require_cases(horizon)
    rows, weights, event = study.times, study.weights, study.events_by(horizon)
    emphasis = np.ones(len(score))
    if uno:
        limit = ProductLimit(study.window(rows.exit[event].max()), weights)
        study.check_risk_sets(limit, len(limit.window.times) - 1)
        emphasis = (limit.unit * weights.sum()) ** 2
    sets = RiskSets.build(rows.exit, event, rows.entry, groups)
    sums = pair_sums(sets, dense_ranks(score), weights, weights * emphasis)
    total = (weights * emphasis) @ sums.comparable[0]
    if not total > 1e-9:
        raise ValueError("No pair is comparable: nobody outlives an event while at risk beside it.")
    value = (weights * emphasis) @ sums.concordant[0] / total
    as_event, as_partner = (sums.concordant - value * sums.comparable) / total
    influence = emphasis * as_event + as_partner
    if uno:
        influence += limit.through_unit(2 * weights * emphasis * as_event)
    return Linearized(float(value), influence)


def integrate(
    values: Iterable[Linearized], times: Sequence[float], origin: float, *, step: bool = False
) -> Linearized:
    """Average a measure over time, from 0 at ``origin``, given its values at increasing times."""
    widths = np.diff([origin, *times])
    following = np.append(widths[1:], 0.0)
    shares = (following if step else (widths + following) / 2) / widths.sum()
    terms = (value * share for value, share in zip(values, shares, strict=True))
    return sum(terms, start=next(terms))


def expected_risk(study: EvaluatedStudy, status: Status, risk: Floats) -> Linearized:
    """Return the cohort's mean predicted risk. Those who enter late are not typical of it."""
    if study.at_origin is None:
        return status.mean(risk)
    mean = weighted_mean(risk, study.weights * study.at_origin)
    return Linearized(mean.value, mean.influence * study.at_origin)


def observed_risk(status: Status) -> Linearized:
    """Return the cohort's risk."""
    return status.mean(status.is_case) / status.mean(np.ones(len(status.mass)))


def slope(
    study: EvaluatedStudy,
    score: Floats,
    strata: Ints | None = None,
    folds: Ints | None = None,
    horizon: float | None = None,
) -> Linearized:
    """Regress the outcome on a linear predictor; with ``folds``, average their own slopes.

    Where the score does not vary, or separates the outcomes, the slope is NaN.
    """
    folds = np.zeros(len(score), dtype=np.intp) if folds is None else folds
    count, event = folds.max() + 1, study.events_by(horizon)
    withheld = Linearized(np.nan, np.full(len(score), np.nan))
    if (
        strata is not None
        and not study.corrected
        and _risk_set_noise(study, event, strata * count + folds) > _TOLERABLE_NOISE
    ):
        study.notes.append(
            "The calibration slope is withheld: it is taken within strata, which have too few "
            "sampled subjects at risk for estimator='ipw'. The default estimator corrects for this."
        )
        return withheld
    exog = score[:, None] if study.follow_up else np.column_stack([np.ones(len(score)), score])
    groups = None if strata is None else as_groups(pd.Series(strata))
    mean = Linearized(0.0, np.zeros(len(score)))
    for fold in range(count):
        found = _coefficient(study, event, folds == fold, Covariates(exog, None, groups))
        if found is None:
            message = (
                "The calibration slope is withheld: the score is constant, or orders the outcomes "
                f"perfectly{'' if count == 1 else ', in a fold. Use fewer folds'}."
            )
            study.notes.append(warn(SeparationWarning, message))
            return withheld
        mean += found * (1 / count)
    return mean


def _risk_set_noise(study: EvaluatedStudy, event: np.ndarray, groups: Ints) -> float:
    sets = RiskSets.build(study.times.exit, event, study.times.entry, groups)
    no_covariates = np.empty((0, len(event)))
    return PartialLikelihood(
        sets, no_covariates, study.weights[sets.order], efron=False
    ).risk_set_noise()


def _coefficient(
    study: EvaluatedStudy, event: Bools, rows: Bools, covariates: Covariates
) -> Linearized | None:
    """Regress some rows' outcomes on covariates of every row; return the last one's coefficient."""
    if not event[rows].any():
        return None
    sample, estimator = study.sample.keep(rows), "weighted" if study.corrected else "ipw"
    exog, offset, strata = covariates.exog[rows], covariates.offset, covariates.strata
    own = Covariates(exog, None if offset is None else offset[rows], strata and strata.take(rows))
    model: Model
    if study.follow_up is not None:
        times = replace(study.times, event=event).take(np.flatnonzero(rows))
        model = CoxPH.of_sample(sample, times, own, estimator)
    elif event[rows].all():
        return None
    else:
        model = GLM.of_sample(sample, event[rows].astype(np.float64), own, "binomial", estimator)
    solution = _finite_solution(model)
    if solution is None:
        return None
    influence, subjects = np.zeros(len(rows)), sample.subjects
    influence[rows] = solution.influence[subjects, -1] / np.bincount(subjects)[subjects]
    return Linearized(float(solution.params[-1]), influence)


def _finite_solution(model: Model) -> Solution | None:
    try:
        solution = model.solve()
    except CollinearError:
        return None
    return solution if solution.converged and not solution.diverging.any() else None


def logistic_combination(study: EvaluatedStudy, scores: Floats) -> Floats | None:
    """Return the log odds that a weighted logistic fit to p-by-n scores gives, if it has any."""
    exog = np.column_stack([np.ones(scores.shape[1]), scores.T])
    sample = Sample.of_weights(study.weights)
    model = GLM.of_sample(sample, study.event.astype(np.float64), Covariates(exog), "binomial")
    solution = _finite_solution(model)
    return None if solution is None else LinearRisks(model.covariates, solution.params).score


def calibration_intercept(study: EvaluatedStudy, log_odds: Floats) -> Linearized:
    """Return what to add to the log odds so that the mean risk is the observed one."""
    ones = np.ones(len(log_odds))
    found = _coefficient(study, study.event, ones > 0, Covariates(ones[:, None], log_odds))
    return found or Linearized(np.nan, np.full(len(log_odds), np.nan))
