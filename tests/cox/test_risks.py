import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose

import twophase as tp

PATIENTS = pd.DataFrame({"unfavorable": [0, 1], "advanced": [0, 1], "age": [2, 5]}, ["low", "high"])


@pytest.fixture
def fit(wilms):
    design = tp.CaseCohort(wilms, "event", "subcohort", "local_unfavorable")
    formula = "Surv(time, event) ~ unfavorable + advanced + age"
    return tp.CoxPH.from_formula(formula, wilms, design, ties="breslow").fit()


def test_the_frame_is_tidy(fit):
    risks = fit.absolute_risk(PATIENTS, [0, 365, 1826])
    assert list(risks.columns) == ["time", "risk", "se", "lower", "upper"]
    assert list(risks.index) == ["low"] * 3 + ["high"] * 3
    assert (risks[risks["time"] == 0].to_numpy() == 0).all()
    assert risks.eval("0 <= lower <= risk <= upper <= 1").all()


def test_risk_follows_from_the_baseline(fit):
    hazard = fit.baseline_cumulative_hazard([365, 1826]).diff().iloc[1] * np.exp(
        fit.predict(PATIENTS)
    )
    assert_allclose(fit.absolute_risk(PATIENTS, 1826, start=365)["risk"], 1 - np.exp(-hazard))


def test_start_may_be_a_column(fit):
    risks = fit.absolute_risk(PATIENTS.assign(since=[100, 400]), [300, 900], start="since")
    assert_allclose(risks.loc["low"], fit.absolute_risk(PATIENTS[:1], [300, 900], 100))
    assert_allclose(risks.iloc[[3]], fit.absolute_risk(PATIENTS[1:], 900, 400))
    assert np.isnan(risks["risk"].iloc[2])
    with pytest.raises(ValueError, match="not their lengths"):
        fit.absolute_risk(PATIENTS, 5, start=60)


def test_extreme_linear_predictors(fit):
    risks = fit.absolute_risk(PATIENTS.assign(age=np.array([-700, 700]) / fit.params["age"]), 1826)
    assert np.isfinite(risks.to_numpy()).all()
    assert 0 < risks.loc["low", "risk"] < 1e-300
    assert risks.loc["high", "risk"] == 1


def test_an_incomplete_profile_gives_nan(fit):
    risks = fit.absolute_risk(PATIENTS.assign(age=[np.nan, 5]), 1826)
    assert risks.loc["low"].drop("time").isna().all()
    assert_allclose(risks.loc["high"], fit.absolute_risk(PATIENTS, 1826).loc["high"])
    assert fit.absolute_risk(PATIENTS.assign(age=np.nan), 1826)["risk"].isna().all()


def test_risk_beyond_follow_up_is_withheld(fit):
    with pytest.warns(tp.ExtrapolationWarning, match="0 to 6"):
        risks = fit.absolute_risk(PATIENTS[:1], [6000, 9000])
    assert list(risks["risk"].isna()) == [False, True]
    assert (
        fit.absolute_risk(PATIENTS[:1], 9000, extend=True)["risk"].item() == risks["risk"].iloc[0]
    )


def test_delayed_entry_needs_a_start(wilms):
    wilms["exit"] = wilms["age"] + wilms["time"] / 365.25
    fit = tp.CoxPH.from_formula("Surv(age, exit, event) ~ unfavorable", wilms).fit()
    with pytest.raises(ValueError, match="start="):
        fit.absolute_risk(PATIENTS, 8)
    assert fit.absolute_risk(PATIENTS, 8, start="age")["risk"].between(0.05, 0.9).all()


def test_baseline_has_a_column_for_each_stratum(wilms):
    both = tp.CoxPH.from_formula("Surv(time, event) ~ strata(study, advanced)", wilms).fit()
    one = tp.CoxPH.from_formula(
        "Surv(time, event) ~ 1", wilms.query("study == 4 and advanced == 0")
    ).fit()
    assert_allclose(
        both.baseline_cumulative_hazard([500])[4, 0], one.baseline_cumulative_hazard([500])
    )
    with pytest.raises(ValueError, match="did not see"):
        both.absolute_risk({"study": 5, "advanced": 0}, 500)


def test_risks_without_the_data(fit):
    before = fit.absolute_risk(PATIENTS, 1826)
    fit.remove_data()
    assert_allclose(fit.absolute_risk(PATIENTS, 1826, intervals=False)["risk"], before["risk"])
    with pytest.raises(ValueError, match="remove_data"):
        fit.absolute_risk(PATIENTS, 1826)


def test_too_many_predictions_are_refused(fit):
    with pytest.raises(ValueError, match="limit of 15,000,000"):
        fit.absolute_risk(PATIENTS.sample(10_000, replace=True, random_state=1), np.arange(6000))


def test_risk_plot(fit, axes):
    lines = fit.plot_risk(PATIENTS, ax=axes).get_lines()
    assert [line.get_label() for line in lines] == ["low", "high"]
    assert len(axes.collections) == 2
    assert_allclose(lines[1].get_ydata()[-1], fit.absolute_risk(PATIENTS, 6000).loc["high", "risk"])
