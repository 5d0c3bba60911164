from functools import cache

from numpy.testing import assert_allclose

import twophase as tp

FORMULA = "y ~ snp + smk + age"
PROBABILITIES = (0.3, 0.9, 0.6)


@cache
def _cohort():
    data = tp.datasets.lung_cohort(400, rng=3)
    design = tp.ResponsePattern.draw(data, "id", "y", probabilities=PROBABILITIES, rng=4)
    return data.assign(sampled=design.sampled)


def cohort():
    return _cohort().copy()


def declare(data, probabilities=PROBABILITIES, **options):
    return tp.ResponsePattern(data, "id", "y", "sampled", probabilities, **options)


def model(data=None, design=None, formula=FORMULA, **options):
    data = cohort() if data is None else data
    options = {"id": "id", "visit": "visit"} | options
    return tp.MarginalizedTransition.from_formula(formula, data, design, **options)


def assert_same_fit(fit, expected):
    assert_allclose(fit.params, expected.params, atol=1e-6)
    assert_allclose(fit.bse, expected.bse, rtol=2e-4)
