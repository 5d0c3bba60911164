import numpy as np
import pytest
from scipy.stats import norm

from twophase.planning.power import PowerCurve, wald_power


def readings(estimate, se, full=np.nan, linear=np.nan):
    margin = norm.isf(0.025) * se
    return np.column_stack(
        np.broadcast_arrays(estimate, se, estimate - margin, estimate + margin, full, linear)
    )


def log_rate_ratios(count, rng):
    """A rare exposure: 25 exposed cases where 15 are expected, and 300 unexposed."""
    exposed, others = rng.poisson(25, count), rng.poisson(300, count)
    return readings(np.log(20 * exposed / others), np.sqrt(1 / exposed + 1 / others))


def test_a_known_error_gives_the_textbook_figures():
    table = readings(np.random.default_rng(1).normal(-0.25, 0.1, 20), np.full(20, 0.1))
    power, error = wald_power(table, -0.25)
    assert (power, error) == pytest.approx((norm.cdf(2.5 - 1.959964), 0), abs=1e-5)
    curve = PowerCurve.of(table, -0.25)
    assert curve(0) == pytest.approx(0.05)
    assert curve.detectable(0.8, -1) == pytest.approx(0.28016, abs=1e-5)


def test_a_small_bias_is_seen_beside_the_first_order_error():
    rng = np.random.default_rng(1)
    linear = rng.normal(0, 0.1, 100)
    table = readings(0.265 + linear + rng.normal(0, 0.01, 100), np.full(100, 0.1), 0.25, linear)
    assert wald_power(table, 0.25)[0] == pytest.approx(norm.cdf(2.65 - 1.96), abs=0.01)
    assert wald_power(table, 0.0)[0] == pytest.approx(0.05)


def test_errors_that_vary_less_within_one_cohort():
    rng = np.random.default_rng(1)
    within, between = rng.normal(0, [[0.4**0.5], [0.6**0.5]], (2, 200_000))
    se = 1 / (4 - 0.45 * within)
    counted = (0.7 / se + within + between > 1.96).mean()
    assert wald_power(readings(0.7 + within * se, se)[:5000], 0.7)[0] == pytest.approx(
        counted, abs=0.01
    )


def test_a_failed_study_detects_nothing():
    table = readings(np.full(10, 1.0), np.full(10, 0.1))
    table[:3] = np.nan
    assert wald_power(table, 1.0)[0] == pytest.approx(0.7)
    assert np.isnan(PowerCurve.of(table, 1.0).detectable(0.8, 1))
    assert wald_power(table[:3], 1.0) == (0, 0)


def test_errors_that_move_with_the_estimate():
    rng, effect = np.random.default_rng(1), np.log(25 / 15)
    many = log_rate_ratios(200_000, rng)
    counted = (many[:, 2] > 0).mean()
    assert PowerCurve.of(many, effect)(effect) == pytest.approx(counted, abs=0.01)
    powers, errors = np.transpose(
        [wald_power(log_rate_ratios(30, rng), effect) for _ in range(100)]
    )
    assert errors.mean() == pytest.approx(powers.std(), rel=0.25)
