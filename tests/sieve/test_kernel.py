"""The array kernel against plain EM, and its few nodes against the exact sums."""

from dataclasses import replace

import numpy as np
import pytest
from scipy.interpolate import BSpline
from scipy.special import expit

from tests.sieve.oracle import Oracle
from twophase._numerics.intervals import Intervals
from twophase._numerics.sieve import nodes
from twophase._numerics.sieve.fit import StandardisedSieve, fit_sieve
from twophase._numerics.sieve.hazard import HazardGrid
from twophase._numerics.sieve.influence import influence
from twophase._numerics.sieve.likelihood import TILT_PRECISION
from twophase._numerics.sieve.outcomes import Linear, Logistic, ProportionalHazards
from twophase._numerics.sieve.problem import Basis, Products, SieveProblem


def make(family, sieve, terms="plain", size=150, share=0.55, effect=0.5, rho=0.4, dense=True):
    """Return one small study as the kernel's problem and as the oracle's."""
    rng = np.random.default_rng(size + len(family + sieve + terms))
    z, w, ones = rng.normal(size=size), rng.integers(2, size=size) * 1.0, np.ones(size)
    x = np.array([rho * z + np.sqrt(1 - rho**2) * rng.normal(size=size), rng.normal(size=size)])
    offset = 0.3 * rng.normal(size=size)
    eta = effect * x[0] + 0.3 * z + offset
    times = {}
    if family == "cox":
        entry = np.round(rng.random(size) * w, 1) if terms == "late" else None
        start = 0.0 if entry is None else entry
        wait = np.ceil(10 * rng.exponential(2 * np.exp(-eta))) / 10
        y = 1.0 * (wait < 1.5)
        strata = (z > 0).astype(np.intp) if terms == "late" else None
        times = {
            "exit": np.round(start + np.minimum(wait, 1.5), 1),
            "entry": entry,
            "strata": strata,
        }
        outcome = ProportionalHazards(y, HazardGrid.build(event=y == 1, **times))
    elif family == "logistic":
        outcome = Logistic(y := 1.0 * (rng.random(size) < expit(eta - 0.5)))
    else:
        outcome = Linear(y := 3 + eta + rng.normal(size=size))
    measured = rng.random(size) < share * np.where(y > np.median(y), 1.3, 0.9)
    point = np.where(measured, np.cumsum(measured) - 1, -1)
    u, v = x[:, measured]
    features = np.array([np.ones(len(u)), u, u**2, v, v > 0])
    pairs = [(ones, 1), (z, 0)] + [(ones, 0)] * (family != "cox")
    pairs += {"interaction": [(z, 1), (w, 2)], "several": [(ones, 3), (w, 4)]}.get(terms, [])
    columns = Products(np.array([c for c, _ in pairs]), features, np.array([f for _, f in pairs]))
    columns = columns.select(np.arange(len(columns)))

    tilt = Products.empty(size, len(u))
    if sieve == "spline":
        knots = np.r_[[z.min()] * 3, 0, [z.max()] * 3]
        matrix = BSpline.design_matrix(z, knots, 2)
        basis = Basis(matrix.indices.reshape(-1, 3).T.astype(np.intp), matrix.data.reshape(-1, 3).T)
        matrix = matrix.toarray()
    else:
        bins = np.digitize(z, [-0.5, 0.5]) * (sieve == "bins")
        basis, matrix = Basis.histogram(bins), np.eye(bins.max() + 1)[bins]
    if sieve == "tilt":
        tilt = Products(np.array([z, w, z]), np.array([u, np.tanh(u) ** 2]), np.array([0, 0, 1]))
    problem = SieveProblem(outcome, columns, offset, point, basis, tilt)
    if not dense:
        return problem

    def expand(products):
        return np.einsum("ai,ak->ika", products.cheap, products.features[products.feature_of])

    arrays = expand(columns), point, matrix, expand(tilt), offset
    return problem, Oracle(family, y, *arrays, **times, ridge=TILT_PRECISION)


@pytest.mark.parametrize(
    ("family", "sieve", "terms"),
    [
        ("cox", "bins", "interaction"),
        ("cox", "spline", "late"),
        ("cox", "tilt", "several"),
        ("cox", "tilt", "late"),
        ("logistic", "spline", "interaction"),
        ("logistic", "tilt", "plain"),
        ("logistic", "bins", "several"),
        ("linear", "tilt", "interaction"),
        ("linear", "spline", "several"),
        ("linear", "bins", "plain"),
    ],
)
def test_equals_plain_em(family, sieve, terms):
    problem, oracle = make(family, sieve, terms)
    fit = fit_sieve(problem)
    oracle.maximise()
    assert fit.converged
    np.testing.assert_allclose(fit.params, oracle.theta, atol=1e-6)
    assert fit.log_likelihood == pytest.approx(oracle.log_likelihood(), abs=1e-6)
    if family == "linear":
        assert fit.sigma == pytest.approx(oracle.scale[0], rel=1e-6)
    if family == "cox":
        jumps = fit.hazard.jumps * np.exp(-fit.centre @ fit.params)
        np.testing.assert_allclose(jumps, oracle.scale, rtol=1e-5)
    expected = oracle.profile_covariance()
    errors = np.sqrt(np.diag(expected))
    np.testing.assert_allclose((fit.covariance - expected) / np.outer(errors, errors), 0, atol=2e-4)


@pytest.mark.parametrize("terms", ["plain", "late"])
def test_hazard_variance_inverts_the_whole_hessian(terms):
    problem, oracle = make("cox", "tilt", terms, size=45, share=0.4)
    fit = fit_sieve(problem)
    oracle.maximise()
    best, step = oracle.flat(), 1e-3
    shifts = step * np.eye(len(best))[:-1]  # the last mass is fixed by the others

    def value(shift):
        oracle.set_flat(best + shift)
        return oracle.log_likelihood()

    hessian = np.zeros((len(shifts), len(shifts)))
    for i, j in zip(*np.tril_indices(len(shifts)), strict=True):
        hessian[i, j] = hessian[j, i] = value(shifts[i] + shifts[j]) + value(-shifts[i] - shifts[j])
    alone = np.array([value(shift) + value(-shift) for shift in shifts])
    hessian = (hessian - alone - alone[:, None] + 2 * value(0)) / (2 * step**2)

    covariance = np.linalg.inv(-hessian)

    times = len(oracle.slots)
    opening = int(np.argmax(oracle.slots[:, 0] == oracle.slots[-1, 0]))
    first, last = np.array([0, opening, opening + 1]), np.array([2, times, times - 1])
    inside = (first[:, None] <= np.arange(times)) & (np.arange(times) < last[:, None])
    gradients = np.zeros((3, len(shifts)))
    gradients[:, 2 : 2 + times] = inside * fit.hazard.jumps
    gradients[:, :2] = np.outer(inside @ fit.hazard.jumps, fit.centre)
    variance, cross = fit.hazard.window_moments(Intervals(first, last, times))
    np.testing.assert_allclose(variance, np.diag(gradients @ covariance @ gradients.T), rtol=1e-4)
    np.testing.assert_allclose(cross, gradients @ covariance[:, :2], atol=1e-5)


@pytest.mark.parametrize(("family", "sieve"), [("cox", "tilt"), ("linear", "spline")])
def test_influence_predicts_the_change_from_dropping_a_subject(family, sieve):
    problem = make(family, sieve, size=1500, share=0.3, dense=False)
    fit = fit_sieve(problem)
    values = influence(fit, np.eye(len(fit.params)))
    np.testing.assert_allclose(values.sum(axis=0), 0, atol=1e-4)
    for subject in (np.argmax(problem.point < 0), np.argmax(problem.point >= 0)):
        change = fit.params - fit_sieve(without(problem, subject)).params
        np.testing.assert_allclose(change, values[subject], atol=0.05 * np.abs(change).max())


def without(problem, subject):
    keep = np.arange(len(problem.point)) != subject
    points, point = np.unique(problem.point[keep], return_inverse=True)
    outcome = replace(problem.outcome, response=problem.outcome.response[keep])
    if isinstance(outcome, ProportionalHazards):
        exits = 1.0 * outcome.grid.intervals.last[keep]
        outcome = replace(outcome, grid=HazardGrid.build(exits, outcome.response == 1))
    columns, tilt = (
        Products(each.cheap[:, keep], each.features[:, points[1:]], each.feature_of)
        for each in (problem.columns, problem.tilt)
    )
    basis = Basis(problem.basis.functions[:, keep], problem.basis.values[:, keep])
    return SieveProblem(outcome, columns, problem.offset[keep], point - 1, basis, tilt)


@pytest.mark.parametrize(
    ("family", "sieve", "terms", "effect", "rho"),
    [
        ("cox", "tilt", "interaction", 2.0, 0.95),
        ("cox", "bins", "late", 0.0, 0.0),
        ("logistic", "tilt", "several", 1.5, 0.5),
        ("linear", "bins", "plain", 5.0, 0.8),
        ("linear", "tilt", "interaction", 3.0, 0.97),
    ],
)
def test_nodes_equal_exact_sums(family, sieve, terms, effect, rho, monkeypatch):
    problem = make(family, sieve, terms, 1200, 0.2, effect, rho, dense=False)
    fit = fit_sieve(problem)
    monkeypatch.setattr(nodes, "_FEW_POINTS", 10_000)
    exact = fit_sieve(problem)
    assert fit.converged
    errors = np.sqrt(np.diag(exact.covariance))
    np.testing.assert_allclose((fit.params - exact.params) / errors, 0, atol=1e-4)
    np.testing.assert_allclose(np.sqrt(np.diag(fit.covariance)), errors, rtol=1e-5)


def test_nodes_are_few_however_large_the_support():
    sieve = StandardisedSieve(make("cox", "tilt", size=5000, share=0.4, dense=False))
    sieve.finish(sieve.start(), 50)
    assert len(sieve.likelihood.nodes.points) < 40
