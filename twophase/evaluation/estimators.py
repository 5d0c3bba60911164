"""The measures of a score or a risk in a study, as estimates with influence values."""

from __future__ import annotations

from collections.abc import Iterable, Sequence

import numpy as np
from statsmodels.genmod import families

from twophase._numerics.arrays import Floats, Ints
from twophase._numerics.glm import QuasiLikelihood
from twophase._numerics.measures.linearized import Linearized, weighted_mean
from twophase._numerics.measures.pairs import pair_sums
from twophase._numerics.measures.ranks import dense_ranks
from twophase._numerics.measures.status import ProductLimit, Status
from twophase._numerics.newton import collapsed, maximize, solve_information
from twophase._numerics.partial_likelihood import PartialLikelihood
from twophase._numerics.risk_sets import RiskSets
from twophase._numerics.scaling import first_dependent, standardize
from twophase._support.warnings import SeparationWarning, warn
from twophase.evaluation.study import EvaluatedStudy
from twophase.models.cox.solution import MAX_STEP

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
        and _risk_set_noise(study, event, strata * count + folds) > _TOLERABLE_NOISE
    ):
        study.notes.append(
            "The calibration slope is withheld: it is taken within strata, which have too few "
            "sampled subjects at risk for weights. For the slope across strata, give the scores to "
            "calibration_slope."
        )
        return withheld
    value, influence = 0.0, np.zeros(len(score))
    for fold in range(count):
        rows = np.flatnonzero(folds == fold)
        if study.follow_up is None:
            own = logistic(event[rows], score[None, rows], study.weights[rows])
            found = None if own is None else (own[0][1], own[1][1])
        else:
            found = _cox_slope(study, event, score, strata, rows)
        if found is None:
            message = (
                "The calibration slope is withheld: the score is constant, or orders the outcomes "
                f"perfectly{'' if count == 1 else ', in a fold. Use fewer folds'}."
            )
            study.notes.append(warn(SeparationWarning, message))
            return withheld
        value += found[0] / count
        influence[rows] = found[1] / count
    return Linearized(value, influence)


def _risk_set_noise(study: EvaluatedStudy, event: np.ndarray, groups: Ints) -> float:
    sets = RiskSets.build(study.times.exit, event, study.times.entry, groups)
    no_covariates = np.empty((0, len(event)))
    return PartialLikelihood(
        sets, no_covariates, study.weights[sets.order], efron=False
    ).risk_set_noise()


def _cox_slope(
    study: EvaluatedStudy, event: np.ndarray, score: Floats, strata: Ints | None, rows: Ints
) -> tuple[float, Floats] | None:
    if not event[rows].any():
        return None
    own = study.times.take(rows)
    sets = RiskSets.build(
        own.exit, event[rows], own.entry, None if strata is None else strata[rows]
    )
    x, scaling = standardize(score[None, rows], sets.order)
    likelihood = PartialLikelihood(sets, x, study.weights[rows][sets.order], efron=True)
    null = likelihood(np.zeros(1)).information
    if first_dependent(null, likelihood.event_weights.sum()):
        return None
    maximum = maximize(likelihood, np.zeros(1), max_step=MAX_STEP)
    information = maximum.at.information
    if not maximum.converged or (maximum.diverging | collapsed(information, null)).any():
        return None
    (event_part,), (scores,) = maximum.at.score_parts()
    scores[sets.events] += event_part
    influence = np.empty(len(rows))
    influence[sets.order] = scores / (information[0, 0] * scaling.spread[0])
    return maximum.params[0] / scaling.spread[0], influence


def logistic(
    is_case: np.ndarray, x: Floats, weights: Floats, offset: Floats | None = None
) -> tuple[Floats, Floats] | None:
    """Return a weighted logistic fit to p-by-n covariates and its influence values, if it has one.

    The first coefficient is the intercept, at the covariates' means.
    """
    scaled, scaling = standardize(x)
    scaled, spread = np.vstack([np.ones(len(weights)), scaled]), np.append(1.0, scaling.spread)
    likelihood = QuasiLikelihood(families.Binomial(), is_case * 1.0, scaled, weights, offset)
    zero = np.zeros(len(scaled))
    null = likelihood(zero).information
    if first_dependent(null, null[0, 0]):
        return None
    maximum = maximize(likelihood, zero, max_step=MAX_STEP)
    at = maximum.at
    if not maximum.converged or (maximum.diverging | collapsed(at.information, null)).any():
        return None
    influence = solve_information(at.information, np.eye(len(zero))) @ (scaled * at.row_scores)
    return maximum.params / spread, influence / spread[:, None]


def calibration_intercept(study: EvaluatedStudy, log_odds: Floats) -> Linearized:
    """Return what to add to the log odds so that the mean risk is the observed one."""
    found = logistic(study.event, np.empty((0, len(log_odds))), study.weights, log_odds)
    if found is None:
        return Linearized(np.nan, np.full(len(log_odds), np.nan))
    return Linearized(found[0][0], found[1][0])
