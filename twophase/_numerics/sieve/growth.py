"""The default sieve: a log-linear tilt that grows by the terms that the sample calls for.

It starts with every cheap variable times every feature of the expensive ones. Curves, products and
changes of spread or shape then join by score tests. The tests compare each measured value with its
fitted distribution given the subject's outcome, which selection on phase-one data leaves alone.
"""

from __future__ import annotations

from dataclasses import dataclass, replace
from itertools import combinations

import numpy as np
from scipy.linalg import qr
from scipy.special import chdtrc

from twophase._numerics.arrays import Floats, Ints
from twophase._numerics.newton import solve_information
from twophase._numerics.sieve.fit import SieveFit, StandardisedSieve
from twophase._numerics.sieve.likelihood import SieveLikelihood
from twophase._numerics.sieve.misfit import Misfit, find_misfit
from twophase._numerics.sieve.problem import Products, SieveProblem
from twophase._numerics.sieve.selection import select_forward

_MAX_ROUNDS = 4
_DEPENDENT = 1e-6
_MAX_PAIRED = 12
_MISFIT_KNOTS = 3
_WINSOR = 4.0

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
    linear = _standardise(conditions)
    features = problem.columns.features
    primary = _standardise(features[independent_rows(features[:, points])], points)
    tilt = Products(
        np.tile(linear, (len(primary), 1)), primary, np.arange(len(primary)).repeat(len(linear))
    )
    first = len(tilt)
    if not first:
        tilt = problem.tilt
    sieve = StandardisedSieve(replace(problem, tilt=tilt))
    params, iterations = sieve.approach(sieve.start(start), maxiter)

    features = np.vstack([primary, _shape_features(problem.columns.features, points)])
    knots = round(len(measured) ** 0.25)
    for _ in range(_MAX_ROUNDS if first else 0):
        tests = _ScoreTests(sieve.likelihood, params, features)
        cheap, _ = _candidates(sieve, params, linear, len(primary), knots, len(linear))
        shapes = np.arange(len(primary), len(features))
        simple = np.arange(len(linear) + len(primary))
        further = np.arange(len(simple), len(cheap))
        cheap_of = np.concatenate([np.tile(further, len(primary)), np.tile(simple, len(shapes))])
        feature_of = np.concatenate(
            [np.arange(len(primary)).repeat(len(further)), shapes.repeat(len(simple))]
        )
        room = int(np.sqrt(len(measured))) * len(primary) - (len(tilt) - first)
        # Schwarz's threshold, raised where the candidates are so many that some would pass it.
        threshold = max(np.log(len(measured)), 2 * np.log(len(cheap_of) + 1))
        chosen = tests.select(cheap[:, measured][cheap_of], feature_of, threshold, room)
        if not chosen:
            break
        tilt = _extend(tilt, cheap[cheap_of[chosen]], features[feature_of[chosen]])
        params, steps = sieve.approach(sieve.with_tilt(tilt, params), maxiter - iterations)
        iterations += steps

    maximum = sieve.finish(params, maxiter - iterations)
    pvalues = np.empty(0)
    if outcome_dependent:
        tests = _ScoreTests(sieve.likelihood, maximum.params, features)
        pvalues = np.array(
            [tests.pvalue(each[:, measured], len(primary)) for each in outcome_dependent]
        )
    fit = sieve.summarise(replace(maximum, iterations=iterations + maximum.iterations))
    if not first:
        return GrownSieve(fit, 0, pvalues)
    cheap, factors = _candidates(
        sieve, maximum.params, linear, len(primary), _MISFIT_KNOTS, _MAX_PAIRED
    )
    varying = np.flatnonzero(cheap.std(axis=1) > 0.5)
    misfit = find_misfit(problem, fit, cheap[varying])
    lacking = tuple(factors[varying[term]] for term in misfit.terms) if misfit else ()
    confounding = tests.confounding(linear[:, measured])
    return GrownSieve(fit, len(tilt) - first, pvalues, confounding, misfit, lacking)


def independent_rows(rows: Floats) -> Ints:
    """Return a set of rows that, with a constant, spans them all and has no redundant member."""
    varying = np.flatnonzero(np.ptp(rows, axis=1) > 0)
    if len(varying) < 2:
        return varying
    triangle, order = qr(np.corrcoef(rows[varying]), mode="r", pivoting=True)
    return np.sort(varying[order[np.abs(np.diagonal(triangle)) > 1e-10]])


class _ScoreTests:
    """Score tests of further tilt terms, on the measured subjects given their outcomes."""

    def __init__(self, likelihood: SieveLikelihood, params: Floats, features: Floats) -> None:
        problem, subjects, nodes = likelihood.problem, likelihood.measured, likelihood.nodes
        assert nodes is not None
        state = likelihood.state(params)
        density, values = likelihood.integrand(state, subjects, nodes.points)
        values = np.exp(values - values.max(axis=0))
        to_nodes = state.masses[:, None] * nodes.interpolation_at(likelihood.cells.point)
        values /= to_nodes.sum(axis=0) @ values
        self._outcome_residuals = to_nodes.sum(axis=0) @ (values * density.score)
        mean = features @ to_nodes @ values
        self._covariance = (features[:, None] * features) @ to_nodes @ values - mean[:, None] * mean
        self._residuals = features[:, problem.point[subjects]] - mean

        # What is already estimated: the tilt, the masses, and the coefficients, which act on the
        # distribution through the outcome's residual.
        residual = problem.outcome.density(state.slopes[:1, subjects], subjects, state.nuisance)
        each = np.arange(len(features))
        fitted = [_row_of(features, feature) for feature in problem.tilt.features]
        self._known = np.vstack(
            [
                problem.tilt.cheap[:, subjects],
                np.ones((len(each), len(subjects))),
                np.tile(_standardise(residual.score), (len(each), 1)),
            ]
        )
        self._known_features = np.concatenate(
            [np.array(fitted, dtype=np.intp)[problem.tilt.feature_of], each, each]
        )

    def select(self, cheap: Floats, feature_of: Ints, threshold: float, most: int) -> list[int]:
        """Choose candidates one at a time while the best has a statistic above the threshold."""
        return self._forward(cheap, feature_of, threshold, most)[0]

    def pvalue(self, cheap: Floats, features: int) -> float:
        """Test some variables jointly against the leading features."""
        cheap = _standardise(cheap[independent_rows(cheap)])
        feature_of = np.arange(features).repeat(len(cheap))
        chosen, total = self._forward(np.tile(cheap, (features, 1)), feature_of, 0, len(feature_of))
        return float(chdtrc(len(chosen), total)) if chosen else 1.0

    def confounding(self, cheap: Floats) -> float:
        """Return the share of the outcome's residuals that some variables explain in the sample.

        The residuals are given the cheap data alone, so in the cohort the share is zero.
        """
        columns, residuals = _standardise(cheap).T, _standardise(self._outcome_residuals[None])[0]
        return float(np.var(columns @ solve_information(columns.T @ columns, residuals @ columns)))

    def _forward(
        self, cheap: Floats, feature_of: Ints, threshold: float, most: int
    ) -> tuple[list[int], float]:
        known = len(self._known)
        cheap = np.vstack([self._known, cheap])
        feature_of = np.concatenate([self._known_features, feature_of])
        contributions = cheap * self._residuals[feature_of]
        score = contributions.sum(axis=1)
        variance = np.empty((len(cheap), len(cheap)))
        for feature in np.unique(feature_of):
            rows = feature_of == feature
            variance[rows] = cheap[rows] @ (cheap * self._covariance[feature, feature_of]).T
        # Where the sample scatters more than the fit expects, a few outliers would pass any test.
        floor = _DEPENDENT * np.diagonal(variance) + 1e-12
        inflation = np.maximum(1.0, (contributions**2).sum(axis=1) / (floor / _DEPENDENT))
        return select_forward(score, variance, known, floor, threshold, most, inflation)


def _candidates(
    sieve: StandardisedSieve,
    params: Floats,
    linear: Floats,
    features: int,
    knots: int,
    most_curved: int,
) -> tuple[Floats, list[TermFactors]]:
    """Return the linear variables, each feature's fitted index, and then curves and products.

    Where the variables are many, those most related to the expensive covariates are used.
    """
    state = sieve.likelihood.state(params)
    indexes = _standardise(state.tilt_slopes[:features])
    smooth = linear
    if len(linear) > 1:
        smooth = np.vstack([linear, indexes, _standardise(state.slopes[:1])])
    smooth = np.clip(smooth, -_WINSOR, _WINSOR)
    strength = np.abs(params[sieve.likelihood.tilt][: features * len(linear)])
    ranked = np.argsort(-strength.reshape(features, -1).max(axis=0)).tolist()
    curved = [
        number
        for number in (*sorted(ranked[:most_curved]), *range(len(linear), len(smooth)))
        if ((smooth[number] > smooth[number].min()) & (smooth[number] < smooth[number].max())).any()
    ]
    pairs = list(combinations(sorted(ranked[:_MAX_PAIRED]), 2))

    factors: list[TermFactors] = [(row,) for row in range(len(linear))] + [()] * features
    cheap = np.empty((len(factors) + len(curved) * (2 + knots) + len(pairs), linear.shape[1]))
    cheap[: len(factors)] = np.vstack([linear, indexes])

    def add(terms: Floats, product_of: TermFactors) -> None:
        cheap[len(factors) : len(factors) + len(terms)] = _standardise(terms)
        factors.extend([product_of] * len(terms))

    for number in curved:
        row = smooth[number]
        bends = np.quantile(row, np.arange(1, knots + 1) / (knots + 1))
        terms = np.vstack([row * row, row * row * row, np.maximum(row - bends[:, None], 0)])
        add(terms, (number, number) if number < len(linear) else ())
    for a, b in pairs:
        add(smooth[[a]] * smooth[b], (a, b))
    return cheap, factors


def _shape_features(features: Floats, points: Ints) -> Floats:
    """Return smooth functions through which the spread and the skew of each feature can change."""
    shapes = []
    for feature in features:
        if ((feature > feature.min()) & (feature < feature.max())).any():
            centred = _standardise(feature[None], points)[0]
            damped = np.arcsinh(centred)
            shapes += [centred**2, damped, damped**2]
            lowest = np.partition(np.unique(centred), 1)[:2]
            gap = max(lowest[1] - lowest[0], 0.05)
            shapes += [np.log(centred - lowest[0] + gap)]
    return _standardise(np.reshape(shapes, (-1, features.shape[1])), points)


def _extend(tilt: Products, cheap: Floats, features: Floats) -> Products:
    known = tilt.features
    for feature in features:
        if not (known == feature).all(axis=1).any():
            known = np.vstack([known, feature])
    feature_of = np.concatenate([tilt.feature_of, [_row_of(known, each) for each in features]])
    return Products(np.vstack([tilt.cheap, cheap]), known, feature_of)


def _row_of(rows: Floats, row: Floats) -> int:
    return int((rows == row).all(axis=1).argmax())


def _standardise(rows: Floats, among: Ints | slice = slice(None)) -> Floats:
    sd = rows[:, among].std(axis=1, keepdims=True)
    return (rows - rows[:, among].mean(axis=1, keepdims=True)) / np.where(sd > 0, sd, 1.0)
