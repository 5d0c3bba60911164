"""Bias and coverage of GLM's coefficients, risks and marginal effects."""

from functools import partial

import numpy as np
import pandas as pd
import pytest
from scipy.special import expit

import twophase as tp
from tests.glm.coverage import assert_coverage, coefficients, rows, run

pytestmark = pytest.mark.slow

EFFECTS = {"Intercept": -3.2, "x": 0.5, "z": 0.4, "band": 0.5}
PATIENT = pd.DataFrame({"x": [1.0], "z": [0.5], "band": [2]})


def linear(data):
    return EFFECTS["Intercept"] + sum(EFFECTS[name] * data[name] for name in ("x", "z", "band"))


def cohort(rng, size=5000):
    band, z = rng.choice(3, size, p=[0.6, 0.3, 0.1]), rng.normal(size=size)
    data = {"band": band, "z": z, "x": 0.3 * z + 0.3 * band + rng.normal(size=size)}
    eta = linear(data)
    data["case"] = rng.random(size) < expit(eta)
    data["count"] = rng.poisson(np.exp(eta + 3))
    data["level"] = eta + rng.normal(size=size)
    return pd.DataFrame(data)


def logistic(estimator, options, data, rng):
    design = tp.CaseControl.draw(data, "case", rng=rng, **options)
    fit = tp.GLM.from_formula(
        "case ~ x + z + band", data, design, family="binomial", estimator=estimator
    ).fit()
    risk, effect = fit.get_prediction(PATIENT), fit.get_margeff(variables="x")
    return pd.concat(
        [
            coefficients(fit),
            rows(["risk"], risk.predicted, risk.se, risk.conf_int()),
            rows(["marginal effect"], effect.margeff, effect.margeff_se, effect.conf_int()),
        ]
    )


def test_logistic():
    designs = {
        "unmatched": {},
        "matched": {"match": "band"},
        "balanced": {"match": "band", "balanced": True, "cases": 240},
    }
    analyses = {
        f"{name}, {estimator}": partial(logistic, estimator, options)
        for name, options in designs.items()
        for estimator in ("weighted", "offset")
    }
    risks = expit(linear(cohort(np.random.default_rng(0), 2_000_000)))
    truth = EFFECTS | {
        "risk": expit(linear(PATIENT))[0],
        "marginal effect": EFFECTS["x"] * (risks * (1 - risks)).mean(),
    }
    table = run(cohort, analyses, truth)
    assert (table["bias"].abs() < 0.05 * table.index.get_level_values(1).map(truth).map(abs)).all()
    for name in designs:
        assert (
            table.loc[(f"{name}, offset", "x"), "sd"] < table.loc[(f"{name}, weighted", "x"), "sd"]
        )
    assert_coverage(table, cohort, analyses, truth)


def on_outcome(outcome, family, cuts, data, rng):
    strata = np.digitize(data[outcome], cuts)
    design = tp.Stratified.draw(data, {0: 200, 1: 200, 2: 200}, strata, rng=rng)
    return tp.GLM.from_formula(f"{outcome} ~ x + z + band", data, design, family=family).fit()


def test_other_families():
    analyses = {
        "poisson": partial(on_outcome, "count", "poisson", [1, 4]),
        "gaussian": partial(on_outcome, "level", "gaussian", [-4, -1.5]),
    }
    truth = {(name, term): value for name in analyses for term, value in EFFECTS.items()}
    truth["poisson", "Intercept"] += 3
    table = run(cohort, analyses, truth)
    assert (table["bias"].abs() < 0.01).all()
    assert_coverage(table, cohort, analyses, truth)
