"""Failed assays and raking: bias, coverage and gain for coefficients, risks and measures."""

from functools import partial

import numpy as np
import pandas as pd
import pytest
from scipy.special import expit

import twophase as tp
from tests.glm.coverage import assert_coverage, coefficients, rows, run

pytestmark = pytest.mark.slow

FORMULA = "Surv(time, event) ~ marker + z"
IMPUTE = "marker ~ surrogate + z + event"
AUXILIARIES = "~ event * (surrogate + z)"
PATIENTS = pd.DataFrame({"marker": [0.0, 1.0], "z": [0.0, 1.0]}, ["risk, typical", "risk, high"])


def true_risk(data):
    return -np.expm1(-10 * 0.012 * np.exp(0.5 * data["marker"] + 0.4 * data["z"]))


TRUTH = {"marker": 0.5, "z": 0.4, **true_risk(PATIENTS)}


def cohort(rng, size=3000):
    z = rng.normal(size=size)
    data = {"z": z, "marker": 0.3 * z + rng.normal(size=size)}
    data["surrogate"] = data["marker"] + 0.7 * rng.normal(size=size)
    data["risk"] = true_risk(data)
    onset, censoring = rng.exponential(-10 / np.log1p(-data["risk"])), rng.uniform(5, 15, size)
    data |= {"time": np.minimum(onset, censoring), "event": (onset <= censoring).astype(int)}
    data["worked"] = rng.random(size) > np.where(data["event"], 0.25, 0.05)
    return pd.DataFrame(data)


def estimates(fit):
    risks = fit.absolute_risk(PATIENTS, 10)
    return pd.concat(
        [
            coefficients(fit),
            rows(risks.index, risks["risk"], risks["se"], risks[["lower", "upper"]]),
        ]
    )


def case_cohort(data, rng):
    return tp.CaseCohort.draw(data, "event", size=500, rng=rng)


def nested(data, rng):
    return tp.NestedCaseControl.draw(data, "time", "event", rng=rng)


def ignoring_failures(data, rng):
    design = case_cohort(data, rng)
    kept = design.sampled & data["worked"]
    return tp.Bernoulli(data[kept], kept[kept], design.probabilities[kept])


FAILED = {
    "strata": lambda data, rng: case_cohort(data, rng).adjust_for_nonresponse(data, "worked"),
    "response model": lambda data, rng: case_cohort(data, rng).adjust_for_nonresponse(
        data, "worked", model="~ event + z"
    ),
    "nested": lambda data, rng: nested(data, rng).adjust_for_nonresponse(data, "worked"),
    "then calibrated": lambda data, rng: FAILED["strata"](data, rng).calibrate(AUXILIARIES, data),
    "calibrated first": lambda data, rng: (
        case_cohort(data, rng).calibrate(AUXILIARIES, data).adjust_for_nonresponse(data, "worked")
    ),
}


def weighted(make_design, data, rng):
    design = make_design(data, rng)
    return estimates(tp.CoxPH.from_formula(FORMULA, data.loc[design.subjects.index], design).fit())


def assert_unbiased(table, truth):
    assert (table["bias"].abs() < 0.05 * table.index.get_level_values("term").map(truth)).all()


def test_failed_assays():
    analyses = {name: partial(weighted, make) for name, make in FAILED.items()}
    table = run(cohort, analyses | {"ignored": partial(weighted, ignoring_failures)}, TRUTH)
    assert table.loc[("ignored", "risk, typical"), "bias"] < -0.1 * TRUTH["risk, typical"]
    assert_unbiased(table.drop("ignored", level=0), TRUTH)
    assert_coverage(table, cohort, analyses, TRUTH)


def measures(data, design):
    return {
        "C": tp.concordance(data, "time", "event", "risk", design),
        "AUC": tp.roc(data, time="time", event="event", score="risk", at=10, design=design).auc,
        "Brier": tp.brier_score(data, "time", "event", "risk", 10, design),
    }


def raked(make_design, rake, data, rng):
    fit = tp.CoxPH.from_formula(FORMULA, data, make_design(data, rng)).fit()
    fit = tp.rake(fit, IMPUTE) if rake else fit
    own = [
        rows([k], m.estimate, m.bse, [m.conf_int()]) for k, m in measures(data, fit.design).items()
    ]
    return pd.concat([estimates(fit), *own])


def test_raking():
    population = measures(cohort(np.random.default_rng(0), 2_000_000), None)
    truth = TRUTH | {name: measure.estimate for name, measure in population.items()}
    analyses = {
        "weighted": partial(raked, case_cohort, False),
        "raked": partial(raked, case_cohort, True),
        "raked, failed assays": partial(raked, FAILED["strata"], True),
    }
    table = run(cohort, analyses, truth)
    assert_unbiased(table, truth)
    gain = table.loc["raked", "sd"] / table.loc["weighted", "sd"]
    assert (gain < 1).all(), gain
    assert_coverage(table, cohort, analyses, truth)


def binary_cohort(rng, size=3000):
    data = cohort(rng, size)
    data["event"] = rng.binomial(1, expit(-2.2 + 0.5 * data["marker"] + 0.4 * data["z"]))
    data["worked"] = rng.random(size) > np.where(data["event"], 0.25, 0.05)
    return data


def logistic(estimator, impute, data, rng):
    design = tp.CaseControl.draw(data, "event", rng=rng).adjust_for_nonresponse(data, "worked")
    fit = tp.GLM.from_formula(
        "event ~ marker + z", data, design, family="binomial", estimator=estimator
    ).fit()
    fit = tp.rake(fit, impute) if impute else fit
    risks = fit.get_prediction(PATIENTS)
    own = rows(PATIENTS.index, risks.predicted, risks.se, risks.conf_int())
    return pd.concat([coefficients(fit).drop("Intercept"), own])


def test_failed_assays_in_a_case_control_study():
    truth = TRUTH | dict(zip(PATIENTS.index, expit([-2.2, -1.3]), strict=True))
    analyses = {
        "weighted": partial(logistic, "weighted", None),
        "offset": partial(logistic, "offset", None),
        "raked": partial(logistic, "weighted", IMPUTE),
        "raked, no surrogate": partial(logistic, "weighted", "marker ~ z + event"),
    }
    table = run(binary_cohort, analyses, truth)
    assert_unbiased(table, truth)
    assert (table.loc["raked", "sd"] < table.loc["weighted", "sd"]).all()
    assert_coverage(table, binary_cohort, analyses, truth)
