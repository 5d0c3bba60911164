"""A user's own model works wherever the library's do."""

import pickle

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from scipy.optimize import minimize
from scipy.special import expit

import twophase as tp
from tests.equations.weibull import TRUTH, Logistic, Weibull, make_cohort, sampled

FORMULA = "Surv(time, event) ~ x + z"
COHORT = make_cohort(np.random.default_rng(1))
DATA, DESIGN = sampled(COHORT, 2)
FIT = Weibull.from_formula(FORMULA, DATA, DESIGN).fit()


def test_the_estimates_maximise_the_weighted_likelihood():
    rows, weights = DATA[DESIGN.sampled], DESIGN.weights[DESIGN.sampled]

    def loss(p):
        log_hazard = (
            p[0] + p[1] * rows["x"] + p[2] * rows["z"] + np.exp(p[3]) * np.log(rows["time"])
        )
        return -weights @ (rows["event"] * (log_hazard + p[3]) - np.exp(log_hazard))

    found = minimize(loss, list(TRUTH.values()), method="Nelder-Mead", tol=1e-10)
    assert_allclose(FIT.params, found.x, atol=1e-6)
    assert "Weibull regression" in str(FIT.summary())
    assert list(FIT.wald_test_terms().table.index) == list(TRUTH)


def test_a_logistic_model_of_ones_own_is_the_librarys():
    formula = "event ~ x + bs(z, df=4) + offset(z / 5)"
    own, built_in = (
        [model.from_formula(f, DATA, DESIGN, **options).fit() for f in ("event ~ z", formula)]
        for model, options in ((Logistic, {}), (tp.GLM, {"family": "binomial", "estimator": "ipw"}))
    )
    assert_allclose(own[1].params, built_in[1].params, rtol=1e-7)
    assert_allclose(own[1].cov_params(), built_in[1].cov_params(), rtol=1e-6)
    for analyse in (
        lambda fits: tp.evaluate(fits[1]),
        lambda fits: tp.evaluate(fits[1], cv=3, rng=1),
        lambda fits: tp.added_value(*fits),
        lambda fits: tp.added_value(*fits, method="bootstrap", replicates=10, rng=1),
    ):
        assert_allclose(analyse(own).to_frame(), analyse(built_in).to_frame(), rtol=1e-4, atol=1e-8)
    rows = DATA[DESIGN.sampled].head()
    expected = built_in[1].get_prediction(rows).summary_frame()[["mean", "mean_se"]]
    assert_allclose(own[1].predict_risk(rows)[["estimate", "se"]], expected, rtol=1e-5)


@pytest.mark.parametrize("start", [None, 1.0])
def test_evaluate_judges_its_own_risks(start):
    a, b, c, log_shape = FIT.params
    hazard = np.exp(a + b * DATA["x"] + c * DATA["z"])
    risk = -np.expm1(-hazard * (5 ** np.exp(log_shape) - (start or 0) ** np.exp(log_shape)))
    found = tp.evaluate(FIT, 5, start=start)
    expected = tp.brier_score(DATA, "time", "event", risk, 5, DESIGN, start=start)
    assert found["brier at 5"].estimate == pytest.approx(expected.estimate)
    index = tp.concordance(DATA, "time", "event", hazard, DESIGN, start=start)
    assert found["concordance"].bse == pytest.approx(index.bse)


def test_it_is_cross_validated_and_validated_on_other_data():
    other = make_cohort(np.random.default_rng(3), 20_000)
    for found in (tp.evaluate(FIT, 5, cv=5, rng=1), tp.evaluate(FIT, 5, data=other)):
        assert 0.6 < found["calibration_slope"].estimate < 1.4
        assert 0.8 < found["observed_to_expected at 5"].estimate < 1.25


def test_it_is_raked():
    raked = tp.rake(FIT, "x ~ proxy + z")
    assert type(raked.model) is Weibull
    assert (raked.bse[["x", "z"]] < 0.9 * FIT.bse[["x", "z"]]).all()


def test_it_is_simulated_on_workers():
    def analysis(cohort, rng):
        return Weibull.from_formula(FORMULA, *sampled(cohort, rng)).fit()

    table = tp.simulate(make_cohort, {"own": analysis}, TRUTH, replicates=40, rng=1, n_jobs=2)
    table = table.to_frame()
    assert (table["bias"].abs() < 0.7 * table["sd"]).all()
    assert table["mean_se"].div(table["sd"]).between(0.7, 1.4).all()


def test_it_serves_as_a_working_model():
    working = Weibull.from_formula("Surv(time, event) ~ z", COHORT).fit()
    a, c, log_shape = working.params
    risk = -np.expm1(-np.exp(a + c * COHORT["z"]) * COHORT["time"] ** np.exp(log_shape))
    designs = [
        tp.GoodnessOfFit.draw(COHORT, "event", own, "time", rng=1) for own in (working, risk)
    ]
    assert_allclose(designs[0].probabilities, designs[1].probabilities)


@pytest.mark.parametrize("remove_data", [False, True])
def test_it_is_saved(remove_data):
    again = pickle.loads(pickle.dumps(FIT))
    if remove_data:
        again.remove_data()
    profile = pd.DataFrame({"x": [0.0, np.nan], "z": 1.0})
    assert str(again.summary()) == str(FIT.summary())
    assert_allclose(again.predict_risk(profile, 5), FIT.predict_risk(profile, 5))
    assert again.predict_risk(profile, 5).notna().sum().eq(1).all()


def test_what_the_model_has_not_declared_is_refused():
    with pytest.raises(ValueError, match="takes_entry"):
        Weibull.from_formula("Surv(entry, time, event) ~ x", COHORT.assign(entry=0))
    with pytest.raises(ValueError, match="baseline hazard"):
        Weibull.from_formula("Surv(time, event) ~ x + strata(z > 0)", COHORT)
    with pytest.raises(NotImplementedError, match="score_rows"):
        tp.RegressionModel.from_formula("x ~ z", COHORT).fit()
    with pytest.raises(ValueError, match="time="):
        FIT.predict_risk(COHORT)


@pytest.mark.parametrize("remove_data", [False, True])
def test_a_class_that_has_changed_is_not_used_again(remove_data, monkeypatch):
    again = pickle.loads(pickle.dumps(FIT))
    if remove_data:
        again.remove_data()
    score_rows = Weibull.score_rows
    monkeypatch.setattr(Weibull, "risk", lambda self, params, linear, time: expit(linear))
    with pytest.raises(ValueError, match=r"'Weibull\.risk' is not what this fit used"):
        again.predict_risk(COHORT, 5)
    monkeypatch.setattr(Weibull, "score_rows", lambda self, p, linear: score_rows(self, p, -linear))
    with pytest.raises(ValueError, match="remove_data" if remove_data else "score_rows' is not"):
        again.influence  # noqa: B018


def test_a_score_that_summarises_the_rows_is_refused():
    class Centred(Logistic):
        def score_rows(self, params, linear):
            return self.exog * (self.endog - expit(linear - linear.std()))[:, None]

    with pytest.raises(ValueError, match="other subjects' rows"):
        Centred.from_formula("event ~ x", DATA, DESIGN).fit()


def test_a_setting_that_raking_would_lose_is_refused():
    class Tempered(Logistic):
        share = 1.0

        def score_rows(self, params, linear):
            return self.exog * (self.endog - self.share * expit(linear))[:, None]

    model = Tempered.from_formula("event ~ x", DATA, DESIGN)
    model.share = 0.9
    with pytest.raises(ValueError, match="class attribute"):
        tp.rake(model.fit(), "x ~ proxy")


def test_a_model_that_needs_a_start_is_cross_validated():
    class LogBinomial(Logistic):
        def score_rows(self, params, linear):
            return self.exog * ((self.endog - np.exp(linear)) / -np.expm1(linear))[:, None]

        def risk(self, params, linear, time):
            return np.exp(linear)

    fit = LogBinomial.from_formula("event ~ I(x > 0)", DATA, DESIGN).fit([-2, 0])
    assert tp.evaluate(fit, cv=3, rng=1)["auc"].estimate > 0.55


def test_a_risk_that_is_certain_before_the_start_is_refused():
    class Early(Weibull):
        def risk(self, params, linear, time):
            return -np.expm1(-40 - np.exp(linear) * time)

    with pytest.raises(ValueError, match="is 1, to within rounding, by 1"):
        tp.evaluate(Early.from_formula(FORMULA, DATA, DESIGN).fit(), 5, start=1)


@pytest.mark.parametrize("time", [[1, 5], np.array([1, 5]), -1, np.nan])
def test_a_risk_is_by_one_time(time):
    with pytest.raises(ValueError, match="one number"):
        FIT.predict_risk(COHORT[:2], time)
