"""The check that a fault in the model's cheap terms is not passing for a marker's effect.

The likelihood learns about the expensive covariates from the unmeasured subjects too, through the
shape of the outcome's dependence on the cheap variables. Where the model has that shape wrong, the
fit bends the expensive covariates' effects to mend it, which a fit to the full cohort would not do.
"""

from __future__ import annotations

from dataclasses import replace
from typing import NamedTuple

import numpy as np
from scipy.special import chdtrc, chdtri

from twophase._numerics.arrays import Floats, group_sums
from twophase._numerics.forward_selection import select_forward
from twophase._numerics.newton import solve_information
from twophase._numerics.sieve.fit import ROUGH_ACCURACY, SieveFit, StandardisedSieve
from twophase._numerics.sieve.mixture import add_term_information
from twophase._numerics.sieve.problem import Products, SieveProblem

_LEVEL = 1e-3  # of all the tests together
_MOST_TERMS = 8
_DEPENDENT = 1e-6
_CHUNK_SUBJECTS = 5000


class Misfit(NamedTuple):
    """The terms that the outcome calls for, and the error that their absence causes."""

    terms: list[int]
    pvalue: float
    errors: Floats  # by coefficient: the estimate less what the full cohort would give


def find_misfit(problem: SieveProblem, fit: SieveFit, terms: Floats) -> Misfit | None:
    """Test some cheap terms (by subjects) as additions to the model; None if it needs none."""
    if not (len(terms) and fit.converged) or fit.diverging.any():
        return None
    own, threshold = len(fit.params), float(chdtri(1, _LEVEL / len(terms)))
    sieve, start = _widen(problem, fit, terms)
    point = sieve.likelihood.evaluate(start, ROUGH_ACCURACY)
    information = point.profiled_information()[0]
    new = np.arange(own, own + len(terms))
    old = np.delete(np.arange(len(information)), new)
    cross = information[np.ix_(old, new)]
    variance = information[np.ix_(new, new)]
    variance -= cross.T @ solve_information(information[np.ix_(old, old)], cross)
    floor = np.full(len(terms), _DEPENDENT * point.information.diagonal()[new].max())
    chosen, _ = select_forward(point.score[new], variance, 0, floor, threshold, _MOST_TERMS)
    if not chosen:
        return None

    sieve, start = _widen(problem, fit, terms[chosen])
    wider = sieve.summarise(sieve.finish(start, 50))
    statistic = 2 * (wider.log_likelihood - fit.log_likelihood)
    if not statistic > threshold:  # the score test of a term with few events can mislead
        return None
    return Misfit(chosen, float(chdtrc(len(chosen), statistic)), fit.params - _project(wider, own))


def _widen(problem: SieveProblem, fit: SieveFit, terms: Floats) -> tuple[StandardisedSieve, Floats]:
    """Add centred terms to the model; return it, and the fit's parameters with zeros for them."""
    columns = problem.columns
    wider = Products(
        np.vstack([columns.cheap, terms]),
        np.vstack([columns.features, np.ones(columns.features.shape[1])]),
        np.concatenate([columns.feature_of, np.full(len(terms), len(columns.features))]),
    )
    sieve = StandardisedSieve(replace(problem, columns=wider, tilt=fit.sieve.problem.tilt))
    sieve.likelihood.nodes = fit.sieve.likelihood.nodes
    return sieve, np.insert(fit.maximum.params, len(columns), np.zeros(len(terms)))


def _project(wider: SieveFit, own: int) -> Floats:
    """Return what the first ``own`` columns alone would give in a fully measured cohort.

    To first order the other columns' effects pass to them by a regression, whose cross-products
    are the complete-data information. A constant for each stratum stands in for a baseline hazard.
    """
    sieve, params = wider.sieve, wider.maximum.params
    likelihood, columns = sieve.likelihood, sieve.problem.columns
    nodes, state = likelihood.nodes, likelihood.state(params)
    assert nodes is not None
    prior = state.masses @ nodes.interpolation_at(likelihood.cells.point)
    features, subjects = columns.features[:, nodes.points], np.arange(len(sieve.problem.point))
    information, means = np.zeros((len(columns), len(columns))), []
    for run in np.array_split(subjects, -(-len(subjects) // _CHUNK_SUBJECTS)):
        density, logs = likelihood.integrand(state, run, nodes.points)
        posterior = np.exp(logs - logs.max(axis=0)) * prior[:, None]
        moments = (features[:, None] * features) @ (posterior * density.curvature)
        moments /= posterior.sum(axis=0)
        add_term_information(information, columns.cheap[:, run], columns.feature_of, moments)
        means.append(
            np.vstack([moments[0, 0], columns.cheap[:, run] * moments[0, columns.feature_of]])
        )
    if likelihood.grid is not None:
        strata = likelihood.grid.slots.strata[likelihood.grid.intervals.last - 1]
        totals = group_sums(strata, np.hstack(means).T, int(strata.max()) + 1)
        information -= (totals[:, 1:].T / np.maximum(totals[:, 0], 1e-300)) @ totals[:, 1:]
    information = sieve.to_terms.T @ information @ sieve.to_terms
    coefficients = params[likelihood.coefficients]
    projected = solve_information(information[:own, :own], information[:own] @ coefficients)
    return np.asarray(sieve.to_params[:own, :own] @ projected)
