"""The simulated cohort beside the published description of the real one."""

import pytest
from numpy.testing import assert_allclose

import twophase as tp

FACTORS = ["biopsy", "relative", "white"]


def test_correlated_factors_have_the_published_shares():
    cohort = tp.datasets.breast_cohort(400_000, 0.0, correlation=0.15, rng=1)
    assert_allclose(cohort[FACTORS].mean(), [0.162, 0.164, 0.632], atol=0.003)
    assert_allclose(cohort.query("event == 1")[FACTORS].mean(), [0.229, 0.258, 0.719], atol=0.012)


def test_an_impossible_correlation():
    with pytest.raises(ValueError, match="from 0 to 1"):
        tp.datasets.breast_cohort(correlation=-0.2)
