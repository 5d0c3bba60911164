"""The score test of proportional hazards, with the variance that the design gives the score."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np
import pandas as pd
from scipy import stats

from twophase._numerics.arrays import Floats
from twophase._numerics.degrees import Degrees
from twophase._numerics.partial_likelihood import PartialLikelihoodAt
from twophase._support.messages import check_choice
from twophase.models.cox.solution import CoxSolution

TRANSFORMS = ("km", "rank", "identity", "log")


def proportional_hazards_test(
    solution: CoxSolution, cov_type: str, transform: str, terms: dict[str, list[int]]
) -> pd.DataFrame:
    """Test adding x g(t) to the model, for each term's columns and for all of them."""
    check_choice("transform", transform, TRANSFORMS)
    at, weighting = solution.maximum, solution.weighting
    weights = at.likelihood.mean_weights
    times = _transformed_times(solution, transform)
    times = times - np.average(times, weights=weights)
    if not np.ptp(times) > 0:
        raise ValueError("A test of proportional hazards needs events at two or more times.")
    times /= np.abs(times).max()
    score = at.schoenfeld() @ (at.likelihood.event_weights * times)
    cross_information = at.weighted_information(times)
    projection = cross_information @ solution.scaled_inverse
    variance: Floats = np.zeros_like(projection)
    if weighting.is_model_based(cov_type):
        variance += at.weighted_information(times**2) - projection @ cross_information
    small_sample = None
    if cov_type != "nonrobust":
        pairs = zip(at.score_parts(times), at.score_parts(), strict=True)
        event_part, risk_part = (timed - projection @ plain for timed, plain in pairs)
        units = weighting.units(event_part, risk_part, cov_type)
        variance += units.T @ weighting.apply_variance(units, cov_type)
        small_sample = Degrees.of(units, weighting.weights) if solution.model.is_corrected else None
    rows = {}
    for name, own in (terms | {"GLOBAL": list(range(len(score)))}).items():
        block = variance[np.ix_(own, own)]
        degrees = np.linalg.matrix_rank(block, rtol=1e-10, hermitian=True)
        inverse = np.linalg.pinv(block, rtol=1e-10, hermitian=True)
        statistic = np.nan if solution.diverging[own].any() else score[own] @ inverse @ score[own]
        pvalue = stats.chi2.sf(statistic, degrees)
        if small_sample is not None:
            denominator, factor = small_sample.hotelling(np.eye(len(score))[own])
            pvalue = stats.f.sf(factor * statistic / max(degrees, 1), degrees, denominator)
        rows[name] = statistic, degrees, pvalue
    return pd.DataFrame.from_dict(rows, "index", columns=["statistic", "df", "pvalue"])


def _transformed_times(solution: CoxSolution, transform: str) -> Floats:
    """Return g(t) for each event, as the whole cohort would define it, ignoring strata."""
    at: PartialLikelihoodAt = solution.maximum
    times = at.sets.by_event(at.sets.slots.times)
    if transform == "identity":
        return times
    if transform == "log":
        if times.min() <= 0:
            raise ValueError("transform='log' cannot be used with an event at time 0.")
        return np.log(times)
    follow_up = solution.model.follow_up
    sample = solution.model.sample
    weights = sample.weights[sample.subjects]
    exited_before = _weight_below(follow_up.exit, weights)
    if transform == "rank":
        return (exited_before(times, "left") + exited_before(times, "right")) / 2
    distinct, which = np.unique(times, return_inverse=True)
    entered = (
        weights.sum()
        if follow_up.entry is None
        else _weight_below(follow_up.entry, weights)(distinct, "left")
    )
    hazard = np.bincount(which, at.likelihood.event_weights) / (
        entered - exited_before(distinct, "left")
    )
    return 1 - np.append(1.0, np.cumprod(1 - hazard))[which]


def _weight_below(values: Floats, weights: Floats) -> Callable[[Floats, Any], Floats]:
    order = np.argsort(values)
    running = np.append(0.0, np.cumsum(weights[order]))
    return lambda points, side: running[np.searchsorted(values[order], points, side)]
