"""The default sieve: the likelihood under a tilt that grows, and its checks."""

from __future__ import annotations

from dataclasses import dataclass, replace

import numpy as np

from twophase._numerics.arrays import Floats
from twophase._numerics.newton import solve_information
from twophase._numerics.sieve.fit import SieveFit, StandardisedSieve
from twophase._numerics.sieve.likelihood import SieveLikelihood
from twophase._numerics.sieve.misfit import Misfit, find_misfit
from twophase._numerics.sieve.problem import Products, SieveProblem
from twophase._numerics.tilt.growth import MAX_ROUNDS, ScoreTests, knot_count
from twophase._numerics.tilt.terms import (
    MAX_PAIRED,
    Term,
    candidate_terms,
    independent_rows,
    shape_features,
    standardise,
    term_values,
)

_MISFIT_KNOTS = 3

# The conditions that a term multiplies: one twice for a curve, and none for a fitted index.
TermFactors = tuple[int, ...]


@dataclass(frozen=True)
class GrownSieve:
    """The fit, the number of terms that its tilt grew by, and what the data say against it."""

    fit: SieveFit
    added: int
    selection_pvalues: Floats
    confounding: float = 0.0  # the share of the sample's residuals that the conditions explain
    misfit: Misfit | None = None
    misfit_factors: tuple[TermFactors, ...] = ()


def fit_default_sieve(
    problem: SieveProblem,
    conditions: Floats,
    outcome_dependent: list[Floats],
    start: Floats | None = None,
    maxiter: int = 100,
) -> GrownSieve:
    """Fit with a tilt on ``conditions`` (variables by subjects, none of them redundant).

    Each of ``outcome_dependent`` is a block of selection variables, on which the sieve may not
    condition. Its p-value tests whether it still predicts the expensive covariates.
    """
    measured = np.flatnonzero(problem.point >= 0)
    points = problem.point[measured]
    linear = standardise(conditions)
    features = problem.columns.features
    primary = standardise(features[independent_rows(features[:, points])], points)
    tilt = Products(
        np.tile(linear, (len(primary), 1)), primary, np.arange(len(primary)).repeat(len(linear))
    )
    first = len(tilt)
    if not first:
        tilt = problem.tilt
    sieve = StandardisedSieve(replace(problem, tilt=tilt))
    params, iterations = sieve.approach(sieve.start(start), maxiter)

    features = np.vstack([primary, shape_features(problem.columns.features, points)])
    for _ in range(MAX_ROUNDS if first else 0):
        tests, residuals = _score_tests(sieve.likelihood, params, features, len(primary))
        knots = knot_count(len(measured))
        cheap = _candidates(sieve, params, linear, len(primary), knots, len(linear))[0]
        chosen, feature_of = tests.further(cheap[:, measured], len(linear))
        if not len(chosen):
            break
        tilt = _extend(tilt, cheap[chosen], features[feature_of])
        params, steps = sieve.approach(sieve.with_tilt(tilt, params), maxiter - iterations)
        iterations += steps

    maximum = sieve.finish(params, maxiter - iterations)
    pvalues = np.empty(0)
    if outcome_dependent:
        tests, residuals = _score_tests(sieve.likelihood, maximum.params, features, len(primary))
        pvalues = np.array([tests.pvalue(each[:, measured]) for each in outcome_dependent])
    fit = sieve.summarise(replace(maximum, iterations=iterations + maximum.iterations))
    if not first:
        return GrownSieve(fit, 0, pvalues)
    cheap, terms = _candidates(
        sieve, maximum.params, linear, len(primary), _MISFIT_KNOTS, MAX_PAIRED
    )
    varying = np.flatnonzero(cheap.std(axis=1) > 0.5)
    misfit = find_misfit(problem, fit, cheap[varying])
    lacking = (
        tuple(_factors(terms[varying[n]], len(linear)) for n in misfit.terms) if misfit else ()
    )
    confounding = _explained(residuals, linear[:, measured])
    return GrownSieve(fit, len(tilt) - first, pvalues, confounding, misfit, lacking)


def _score_tests(
    likelihood: SieveLikelihood, params: Floats, features: Floats, primary: int
) -> tuple[ScoreTests, Floats]:
    """Return the tests, and the measured subjects' residuals given the cheap data alone."""
    problem, subjects, nodes = likelihood.problem, likelihood.measured, likelihood.nodes
    assert nodes is not None
    state = likelihood.state(params)
    density, values = likelihood.integrand(state, subjects, nodes.points)
    values = np.exp(values - values.max(axis=0))
    to_nodes = state.masses[:, None] * nodes.interpolation_at(likelihood.cells.point)
    values /= to_nodes.sum(axis=0) @ values
    mean = features @ to_nodes @ values
    fitted = np.array([_row_of(features, own) for own in problem.tilt.features], dtype=np.intp)
    tests = ScoreTests(
        features[:, problem.point[subjects]] - mean,
        (features[:, None] * features) @ to_nodes @ values - mean[:, None] * mean,
        primary,
        problem.tilt.cheap[:, subjects],
        fitted[problem.tilt.feature_of],
        problem.outcome.density(state.slopes[:1, subjects], subjects, state.nuisance).score[0],
    )
    return tests, to_nodes.sum(axis=0) @ (values * density.score)


def _explained(residuals: Floats, variables: Floats) -> float:
    """Return the share of the sample's residuals that some variables explain; the cohort's is zero."""
    columns, residuals = standardise(variables).T, standardise(residuals[None])[0]
    return float(np.var(columns @ solve_information(columns.T @ columns, residuals @ columns)))


def _candidates(
    sieve: StandardisedSieve,
    params: Floats,
    linear: Floats,
    features: int,
    knots: int,
    most_curved: int,
) -> tuple[Floats, list[Term]]:
    """Return the values of the terms that might be added, and the terms."""
    state = sieve.likelihood.state(params)
    indexes = standardise(np.vstack([state.tilt_slopes[:features], state.slopes[:1]]))
    bases = np.vstack([linear, indexes])
    slopes = params[sieve.likelihood.tilt][: features * len(linear)].reshape(features, -1)
    terms = candidate_terms(bases, slopes, knots, most_curved)
    return term_values(terms, bases), terms


def _factors(term: Term, conditions: int) -> TermFactors:
    if max(term.rows) >= conditions:
        return ()
    return term.rows if term.is_straight else (term.rows[0], term.rows[-1])


def _extend(tilt: Products, cheap: Floats, features: Floats) -> Products:
    known = tilt.features
    for feature in features:
        if not (known == feature).all(axis=1).any():
            known = np.vstack([known, feature])
    feature_of = np.concatenate([tilt.feature_of, [_row_of(known, each) for each in features]])
    return Products(np.vstack([tilt.cheap, cheap]), known, feature_of)


def _row_of(rows: Floats, row: Floats) -> int:
    return int((rows == row).all(axis=1).argmax())
