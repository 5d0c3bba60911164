"""The measures of a score or a risk in a study, as estimates with influence values."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import replace

import numpy as np
import pandas as pd
from statsmodels.genmod import families

from twophase._inputs.columns import as_groups
from twophase._inputs.formulas.terms import Covariates
from twophase._numerics.arrays import Bools, Floats, Ints
from twophase._numerics.glm import QuasiLikelihood
from twophase._numerics.measures.linearized import Linearized, weighted_mean
from twophase._numerics.measures.pairs import pair_sums
from twophase._numerics.measures.ranks import dense_ranks
from twophase._numerics.measures.status import ProductLimit, Status
from twophase._numerics.newton import collapsed, maximize
from twophase._numerics.partial_likelihood import PartialLikelihood
from twophase._numerics.risk_sets import RiskSets
from twophase._numerics.scaling import first_dependent, standardize
from twophase._support.warnings import SeparationWarning, warn
from twophase.evaluation.study import EvaluatedStudy
from twophase.models.base import MAXITER, CollinearError
from twophase.models.cox.model import CoxPH
from twophase.models.cox.solution import MAX_STEP
from twophase.models.glm.family import GLMFamily
from twophase.models.glm.model import GLM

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
    labels = {"outcome": study.outcome, "names": [f"x{j}" for j in range(exog.shape[1])]}
    model: CoxPH | GLM
    if study.follow_up is not None:
        model, times = CoxPH.__new__(CoxPH), replace(study.times, event=event)
        model._set_up(times.take(np.flatnonzero(rows)), own, sample, estimator, "efron", **labels)
    elif event[rows].all():
        return None
    else:
        model, kind = GLM.__new__(GLM), GLMFamily.read("binomial")
        model._set_up(pd.Series(event[rows]), own, sample, kind, estimator, **labels)
    try:
        solution = model._maximize(None, MAXITER)
    except CollinearError:
        return None
    if not solution.converged or solution.diverging.any():
        return None
    influence, subjects = np.zeros(len(rows)), sample.subjects
    influence[rows] = solution.influence[subjects, -1] / np.bincount(subjects)[subjects]
    return Linearized(float(solution.params[-1]), influence)


def logistic(is_case: Bools, x: Floats, weights: Floats) -> Floats | None:
    """Return the coefficients of a weighted logistic fit to p-by-n covariates, if it has one.

    The first coefficient is the intercept, at the covariates' means.
    """
    scaled, scaling = standardize(x)
    scaled, sd = np.vstack([np.ones(len(weights)), scaled]), np.append(1.0, scaling.sd)
    likelihood = QuasiLikelihood(families.Binomial(), is_case.astype(np.float64), scaled, weights)
    zero = np.zeros(len(scaled))
    null = likelihood(zero).information
    if first_dependent(null, null[0, 0]):
        return None
    maximum = maximize(likelihood, zero, max_step=MAX_STEP)
    at = maximum.at
    if not maximum.converged or (maximum.diverging | collapsed(at.information, null)).any():
        return None
    return maximum.params / sd


def calibration_intercept(study: EvaluatedStudy, log_odds: Floats) -> Linearized:
    """Return what to add to the log odds so that the mean risk is the observed one."""
    ones = np.ones(len(log_odds))
    found = _coefficient(study, study.event, ones > 0, Covariates(ones[:, None], log_odds))
    return found or Linearized(np.nan, np.full(len(log_odds), np.nan))
