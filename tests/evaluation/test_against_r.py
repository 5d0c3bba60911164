"""Agreement with survival, pROC, riskRegression and survey, as frozen by reference.R."""

import json
from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy.special import logit

import twophase as tp
from tests.evaluation.cohorts import SURVIVAL

R = json.loads(Path(__file__).with_name("reference.json").read_text())
TIMES = [365, 1000, 1826]
CONVERGED = 1e-7  # both sides stop their regressions' iterations at about 1e-8


def risk(score, time):
    return 1 - np.exp(-0.04 * (time / 1000) ** 0.3 * np.exp(score))


@pytest.fixture
def data(wilms):
    months = (12 * wilms["age"]).round()
    wilms["score"] = (150 * wilms["unfavorable"] + 50 * wilms["advanced"] + months) / 100
    wilms["other"] = (120 * wilms["local_unfavorable"] + 25 * wilms["stage"]) / 100
    wilms["entry"] = np.minimum(wilms["id"] % 7 * 40, wilms["time"] - 1)
    return wilms.assign(risk=risk(wilms["score"], 1826))


@pytest.fixture
def design(data):
    return tp.CaseCohort(data, "event", "subcohort", strata="local_unfavorable", id="id")


def check(measure, expected, errors=1e-8):
    assert measure.estimate == pytest.approx(expected[0], rel=CONVERGED)
    assert measure.bse == pytest.approx(expected[1], rel=errors)


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("harrell", {}),
        ("horizon", {"horizon": 365}),
        ("strata", {"strata": "study"}),
        ("entry", {"entry": "entry"}),
    ],
)
def test_concordance(data, name, options):
    check(tp.concordance(data, score="score", **SURVIVAL, **options), R[name])


def test_unos_concordance(data):
    index = tp.concordance(data, score="score", method="uno", horizon=1826, **SURVIVAL)
    check(index, R["uno"], errors=1e-3)  # R takes the censoring weights as known


def test_weighted_concordance(data, design):
    fit = tp.CoxPH.from_formula("Surv(time, event) ~ unfavorable + advanced + age", data).fit()
    index = tp.concordance(data, score=fit.predict(), design=design, **SURVIVAL)
    assert index.estimate == pytest.approx(0.69449982149, abs=1e-6)
    assert tp.evaluate(fit)["concordance"].estimate == pytest.approx(0.70263241345, abs=1e-6)


def test_calibration_slope(data):
    check(tp.calibration_slope(data, score="score", **SURVIVAL), R["slope"])
    late = tp.calibration_slope(data, score="score", entry="entry", strata="study", **SURVIVAL)
    check(late, R["slope_entry"])


@pytest.mark.parametrize(
    ("name", "censoring", "errors"), [("km", "km", 1e-3), ("cox", "~ study + age", 1e-2)]
)
def test_brier_scores_and_areas(data, name, censoring, errors):
    shared, expected = {"censoring": censoring, **SURVIVAL}, R[name]
    risks = [risk(data["score"], time) for time in TIMES]
    scores = tp.brier_score(data, risk=risks, at=TIMES, **shared)
    assert_allclose(scores.estimate, expected["brier"], rtol=CONVERGED)
    assert_allclose(scores.bse, expected["brier_se"], rtol=errors)
    mean = tp.integrated_brier_score(data, risk=risks, at=TIMES, rule="step", **shared)
    assert mean.estimate == pytest.approx(expected["ibs"][-1], rel=CONVERGED)
    changes = tp.added_value("score", "other", TIMES, data=data, **shared)
    for k, time in enumerate(TIMES):
        area = tp.roc(data, score="score", at=time, **shared).auc
        check(area, (expected["auc"][k], expected["auc_se"][k]), errors)
        change = (expected["auc_change"][k], expected["auc_change_se"][k])
        check(changes[f"auc at {time}"], change, errors)


@pytest.mark.parametrize(("name", "entry"), [("observed", None), ("observed_entry", "entry")])
def test_observed_risk(data, name, entry):
    check(tp.calibration(data, risk="risk", at=1826, entry=entry, **SURVIVAL).observed, R[name])


def test_binary_outcome(data):
    curves = [tp.roc(data, "event", score) for score in ("score", "other")]
    check(curves[0].auc, R["auc"])
    assert_allclose([curve.tpr(0.2).estimate for curve in curves], R["tpr"], rtol=1e-8)
    change = tp.added_value("score", "other", data=data, outcome="event")["auc"]
    assert change.estimate / change.bse == pytest.approx(R["delong_z"], rel=1e-8)
    check(tp.brier_score(data, outcome="event", risk="risk"), R["binary_brier"], 2e-4)  # n - 1


def test_calibration_and_means_under_a_design(data, design):
    curve = tp.calibration(data, outcome="event", risk="risk", design=design, estimator="ipw")
    check(curve.slope, R["design_slope"], 1e-3)
    check(curve.intercept, R["design_intercept"], 1e-3)
    slope = tp.calibration_slope(
        data, outcome="event", score=logit(data["risk"]), design=design, estimator="ipw"
    )
    check(slope, R["design_slope"], 1e-3)
    table = tp.baseline_table(data, ["age", "unfavorable"], design).to_frame()
    assert_allclose(table["estimate"], [R["design_age"][0], R["design_unfavorable"][0]], rtol=1e-8)
    assert_allclose(table["se"], [R["design_age"][1], R["design_unfavorable"][1]], rtol=1e-3)
