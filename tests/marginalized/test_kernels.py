"""The array kernels against a slow implementation written from the model's definition."""

import itertools
from dataclasses import replace

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy.optimize import brentq
from scipy.special import expit, logit, roots_hermitenorm

from twophase._numerics.marginalized.estimation import estimate
from twophase._numerics.marginalized.intercepts import Predictors
from twophase._numerics.marginalized.likelihood import Likelihood, Regressors
from twophase._numerics.marginalized.series import Series
from twophase._numerics.quadrature import Quadrature

NODES, WEIGHTS = roots_hermitenorm(200)
WEIGHTS = WEIGHTS / WEIGHTS.sum()
FINE = Quadrature(3)
DEPENDENCE = pytest.mark.parametrize(("transition", "latent"), [(2, 2), (1, 1), (2, 0), (0, 2)])


def enumerate_paths(delta, gamma, sigma):
    """Return the probability of every series of responses."""
    chances = {}
    for path in itertools.product((0, 1), repeat=len(delta)):
        given_z = np.ones_like(NODES)
        for j, (previous, response) in enumerate(zip((0, *path), path, strict=False)):
            conditional = delta[j] + gamma[j] * previous + sigma[j] * NODES
            given_z *= expit(conditional if response else -conditional)
        chances[path] = WEIGHTS @ given_z
    return chances


def brute_force(eta, gamma, sigma):
    delta = []

    def excess(value):
        paths = enumerate_paths([*delta, value], gamma, sigma)
        return sum(chance for path, chance in paths.items() if path[-1]) - expit(eta[len(delta)])

    for _ in eta:
        delta.append(brentq(excess, -40, 40, xtol=1e-13))
    return enumerate_paths(delta, gamma, sigma)


def small_problem(transition, latent, subjects=12, columns=3, longest=4):
    rng = np.random.default_rng(1)
    visits = 1 + np.arange(subjects) % longest
    rows = visits.sum()

    def matrix(width):
        return np.column_stack([np.ones(rows), rng.uniform(-1, 1, (rows, 9))])[:, :width]

    regressors = Regressors(
        matrix(columns), matrix(transition), matrix(latent), rng.normal(size=rows) / 2, visits
    )
    params = rng.uniform(-0.6, 0.6, columns + transition + latent)
    return rng.integers(0, 2, rows).astype(float), regressors, params, rng


def simulated(subjects, visits, gamma, sigma, seed=0):
    rng = np.random.default_rng(seed)
    rows = subjects * visits
    ones = np.ones((rows, 1))
    mean = np.column_stack(
        [ones, rng.normal(size=rows), np.repeat(rng.random(subjects) < 0.4, visits)]
    )
    regressors = Regressors(mean, ones, ones, np.zeros(rows), np.full(subjects, visits))
    truth = np.array([-1, 0.5, 0.5, gamma, np.log(sigma)])
    return regressors.series().simulate(regressors.predictors(truth), rng), regressors


@DEPENDENCE
def test_likelihood_and_ascertainment_equal_enumeration(transition, latent):
    response, regressors, params, rng = small_problem(transition, latent)
    sampling = rng.uniform(0.1, 1, (12, 3))
    likelihood = Likelihood(response, regressors, sampling=sampling)
    point = likelihood.evaluate(params, FINE)
    beta, gamma, log_sigma = np.split(params, [3, 3 + transition])
    eta = regressors.mean @ beta + regressors.offset
    gamma = regressors.transition @ gamma
    sigma = np.exp(regressors.latent @ log_sigma) * (latent > 0)
    total = 0
    for subject, rows in enumerate(np.split(np.arange(len(eta)), regressors.visits.cumsum()[:-1])):
        paths = brute_force(eta[rows], gamma[rows], sigma[rows])
        selection = {path: sampling[subject, any(path) + all(path)] for path in paths}
        sampled = sum(paths[path] * selection[path] for path in paths)
        observed = tuple(response[rows].astype(int).tolist())
        assert_allclose(point.contributions.loglike[subject], np.log(paths[observed]), atol=1e-10)
        assert_allclose(point.contributions.log_ascertainment[subject], np.log(sampled), atol=1e-10)
        total += np.log(paths[observed] * selection[observed] / sampled)
    assert_allclose(point.value, total, atol=1e-9)


@pytest.mark.parametrize(("gamma", "sigma"), [(0.5, 2.3), (-6, 1), (15, 0.3), (3, 8), (25, None)])
@pytest.mark.parametrize("centre", [0, -25, 25])
def test_marginal_means_are_the_logistic_means(gamma, sigma, centre):
    eta = centre + np.array([-1.5, 2.0, 0.3, -0.4, 0.9])
    paths = np.array(list(itertools.product((0.0, 1.0), repeat=len(eta))))
    at = Predictors(
        np.tile(eta, len(paths)), np.full(paths.size, float(gamma)), sigma and np.array([sigma])
    )
    series = Series(np.full(len(paths), len(eta)), latent=sigma is not None)
    chances = np.exp(series.contributions(paths.ravel(), at, Quadrature(), None).loglike)
    assert_allclose(chances.sum(), 1, atol=1e-12)
    assert_allclose(np.log(chances @ paths) - np.log(chances @ (1 - paths)), eta, atol=1e-9)


@DEPENDENCE
@pytest.mark.parametrize("corrected", [False, True])
@pytest.mark.parametrize(("columns", "longest"), [(6, 4), (2, 11)])
def test_derivatives_match_differences(transition, latent, corrected, columns, longest):
    response, regressors, params, rng = small_problem(transition, latent, 22, columns, longest)
    sampling = rng.uniform(0.1, 1, (22, 3)) if corrected else None
    likelihood = Likelihood(response, regressors, rng.uniform(1, 3, 22), sampling)
    grid = Quadrature(sigma=3.0 if latent else None)
    point = likelihood.evaluate(params, grid)
    pairs = [
        (likelihood.evaluate(params + step, grid), likelihood.evaluate(params - step, grid))
        for step in 1e-5 * np.eye(len(params))
    ]
    by_subject = [
        likelihood.subject_loglikes(up.contributions)
        - likelihood.subject_loglikes(down.contributions)
        for up, down in pairs
    ]
    scores = likelihood.subject_scores(point.derivatives)
    assert_allclose(scores, np.transpose(by_subject) / 2e-5, atol=1e-6)
    assert_allclose(point.score, [(up.value - down.value) / 2e-5 for up, down in pairs], atol=1e-5)
    information = [(down.score - up.score) / 2e-5 for up, down in pairs]
    assert_allclose(likelihood.information(point), information, atol=5e-4)


def test_a_subject_does_not_depend_on_the_others_in_its_block():
    response, regressors, params, _ = small_problem(2, 2, subjects=1300, longest=40)
    grid = Quadrature(sigma=3.0)
    together = Likelihood(response, regressors).evaluate(params, grid).contributions.loglike
    starts = regressors.series().starts
    for subject in (0, 17, 39, 641, 1299):
        rows = slice(starts[subject], starts[subject] + regressors.visits[subject])
        alone = Regressors(
            *(matrix[rows] for matrix in regressors.matrices),
            regressors.offset[rows],
            regressors.visits[[subject]],
        )
        value = Likelihood(response[rows], alone).evaluate(params, grid).value
        assert_allclose(value, together[subject], atol=1e-7)


def test_a_long_series_does_not_underflow():
    response = (np.arange(1500) % 3 == 0).astype(float)
    at = Predictors(np.zeros(1500), np.zeros(1500), None)
    terms = Series(np.array([1500]), latent=False).contributions(response, at, Quadrature(), None)
    assert_allclose(terms.loglike, 1500 * np.log(0.5))


def test_simulated_series_have_the_enumerated_probabilities():
    eta, gamma, sigma = logit([0.2, 0.6, 0.4]), np.array([0, 1.5, -1]), np.array([1, 2, 1.5])
    count = 60_000
    at = Predictors(*(np.tile(values, count) for values in (eta, gamma, sigma)))
    drawn = Series(np.full(count, 3), latent=True).simulate(at, np.random.default_rng(0))
    observed = np.bincount((drawn.reshape(count, 3) @ [4, 2, 1]).astype(int))
    expected = count * np.array(list(brute_force(eta, gamma, sigma).values()))
    assert ((observed - expected) ** 2 / expected).sum() < 24.3  # chi-squared(7), 0.1% tail


def test_large_sigma_agrees_with_a_much_finer_grid():
    likelihood = Likelihood(*simulated(300, 12, gamma=1, sigma=4))
    default, finer = estimate(likelihood), estimate(likelihood, level=5)
    assert default.converged
    assert_allclose(default.params, finer.params, atol=1e-6)
    assert_allclose(default.loglike, finer.loglike, atol=1e-4)
    errors = [np.sqrt(np.diag(fit.covariance)) for fit in (default, finer)]
    assert_allclose(*errors, atol=1e-4)


def test_a_rough_grid_is_refined_until_it_passes():
    likelihood = Likelihood(*simulated(200, 8, gamma=1, sigma=3))
    refined = estimate(likelihood, level=-1)
    assert refined.quadrature.level > -1
    assert_allclose(refined.params, estimate(likelihood).params, atol=1e-5)


def test_the_boundary_is_reported_just_when_the_likelihood_falls_away_from_it():
    reported = []
    for seed in range(12):
        response, regressors = simulated(150, 4, gamma=1, sigma=1e-9, seed=seed)
        likelihood = Likelihood(response, regressors)
        fit = estimate(likelihood)
        plain = estimate(Likelihood(response, replace(regressors, latent=regressors.latent[:, :0])))
        slope = likelihood.evaluate(np.append(plain.params, -5), Quadrature()).score[-1]
        assert fit.converged
        assert fit.on_boundary == (slope < 0)
        assert fit.loglike > plain.loglike - 1e-8
        if fit.on_boundary:
            assert_allclose(fit.params[:-1], plain.params, atol=1e-7)
        reported.append(fit.on_boundary)
    assert set(reported) == {False, True}


@pytest.mark.parametrize("start", [[0, 0, 0, 0, -20], [3, -3, 3, -5, 2.5], [-8, 0, 0, 9, 0]])
def test_poor_starting_values_reach_the_same_maximum(start):
    likelihood = Likelihood(*simulated(200, 5, gamma=1, sigma=1.5))
    assert_allclose(
        estimate(likelihood, np.array(start, dtype=float)).params,
        estimate(likelihood).params,
        atol=1e-6,
    )
