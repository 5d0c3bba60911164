"""What must hold of the default weighted fit, whatever the data."""

import pickle
from dataclasses import replace
from functools import cache

import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm
from numpy.testing import assert_allclose

import twophase as tp
from tests.weighted.settings import HARD, OTHERS, Setting, case_cohort

pytestmark = pytest.mark.filterwarnings("ignore::twophase.WeightWarning")

SETTINGS = HARD | OTHERS
EVERY = pytest.mark.parametrize("name", SETTINGS)
SURVIVAL = pytest.mark.parametrize("name", [n for n, s in SETTINGS.items() if s.family is None])


@cache
def study(name):
    return SETTINGS[name].study(np.random.default_rng(4))


def numbers(fit):
    return np.array([fit.params, fit.bse, fit.df])[:, -3:]


@EVERY
def test_the_variance_is_the_designs_of_the_influence_values(name):
    data, design = study(name)
    fit = SETTINGS[name].model(data, design).fit()
    assert_allclose(fit.cov_params(), design.covariance(fit.influence.to_numpy()), atol=1e-12)


@EVERY
def test_the_start_the_units_and_saving_do_not_matter(name):
    setting, (data, design) = SETTINGS[name], study(name)
    model = setting.model(data, design)
    fit = model.fit()
    assert_allclose(numbers(model.fit(start_params=fit.params + 0.2)), numbers(fit), 1e-5)
    assert_allclose(numbers(pickle.loads(pickle.dumps(fit))), numbers(fit), 1e-5)
    moved = setting.model(data.assign(x=2000 + 1e3 * data["x"]), design).fit()
    expected = np.array([fit.params["x"] / 1e3, fit.bse["x"] / 1e3, fit.df["x"]])
    assert_allclose([moved.params["x"], moved.bse["x"], moved.df["x"]], expected, 1e-5)


@SURVIVAL
def test_splitting_follow_up_changes_nothing(name):
    setting, (data, design) = SETTINGS[name], study(name)
    rows = tp.split_follow_up(data, "time", "event", [2, 5, 52], "entry")
    formula = "Surv(entry, time, event) ~ x + z" + " + strata(centre)" * bool(setting.strata)
    whole = tp.CoxPH.from_formula(formula, data, design).fit()
    split = tp.CoxPH.from_formula(formula, rows, design).fit()
    assert_allclose(numbers(split), numbers(whole), 1e-6)


@pytest.mark.parametrize("family", [None, "binomial"])
@pytest.mark.parametrize("rounded", [False, True])
def test_the_corrections_fade_as_the_study_grows(family, rounded):
    gaps = []
    for size in (2_000, 20_000, 200_000):
        setting = Setting(size, size // 20, case_cohort(size // 10), family=family, rounded=rounded)
        data, design = setting.study(np.random.default_rng(size))
        fit, plain = (setting.model(data, design, estimator=e).fit() for e in ("weighted", "ipw"))
        widths = (fit.conf_int() @ [-1, 1]) / (plain.conf_int() @ [-1, 1])
        gaps.append([(fit.params / plain.params - 1).abs().max(), (widths - 1).abs().max()])
    assert (np.array(gaps) < [[0.2], [0.02], [0.003]]).all(), gaps


@pytest.mark.parametrize("name", ["85 cases", "logistic"])
def test_with_no_design_nothing_is_corrected(name):
    fit, plain = (
        SETTINGS[name].model(study(name)[0], None, estimator=e).fit() for e in ("weighted", "ipw")
    )
    assert str(fit.summary()) == str(plain.summary())
    assert np.isinf(fit.df).all()


def test_removing_the_data_keeps_every_test_and_interval():
    data, design = study("logistic")
    fit, bare = (SETTINGS["logistic"].model(data, design).fit() for _ in range(2))
    bare.remove_data()
    assert_allclose(bare.wald_test("x, z - b").pvalue, fit.wald_test("x, z - b").pvalue)
    assert_allclose(bare.get_prediction(data).conf_int(), fit.get_prediction(data).conf_int())


def test_every_interval_uses_students_t():
    setting, (data, design) = HARD["23 cases"], study("23 cases")
    fit = setting.model(data, design).fit()
    hazard = fit.cumulative_hazard(setting.high_risk[0], 5).iloc[0]
    logistic = tp.GLM.from_formula("event ~ x", data, design, family="binomial").fit()
    effects, slope = (
        logistic.get_margeff(),
        tp.calibration_slope(data, "time", "event", "x", design),
    )
    bootstrap = fit.model.fit("bootstrap", replicates=50, rng=1)
    multiples = [
        np.log(hazard["upper"] / hazard["hazard"]) * hazard["hazard"] / hazard["se"],
        (effects.conf_int()[0, 1] - effects.margeff[0]) / effects.margeff_se[0],
        (slope.conf_int()[1] - slope.estimate) / slope.bse,
        (bootstrap.conf_int().loc["x", 1] - fit.params["x"]) / bootstrap.bse["x"],
    ]
    assert all(2 < multiple < 3.2 for multiple in multiples), multiples
    assert "Student's t" in str(fit.summary())


def test_the_calibration_slope_is_the_default_fits_coefficient():
    data, design = study("200 strata")
    fit = tp.CoxPH.from_formula("Surv(time, event) ~ x + strata(centre)", data, design).fit()
    slope = tp.calibration_slope(data, "time", "event", "x", design, strata="centre")
    assert_allclose([slope.estimate, slope.bse, slope.df], numbers(fit).ravel())


def test_raking_keeps_the_estimator():
    data, design = study("85 cases")
    for estimator in ("weighted", "ipw"):
        fit = SETTINGS["85 cases"].model(data, design, estimator=estimator).fit()
        assert tp.rake(fit, "x ~ surrogate").use_t == (estimator == "weighted")


@pytest.mark.filterwarnings("ignore::twophase.InfluenceWarning")
@pytest.mark.parametrize("family", [None, "binomial"])
@pytest.mark.parametrize("outlier", [30, 999])
def test_an_outlier_cannot_throw_the_estimate(family, outlier):
    setting = replace(HARD["85 cases"], family=family)
    data, design = setting.study(np.random.default_rng(5))
    for event in (0, 1):
        row = data.index[design.sampled & (data["event"] == event)][0]
        spoilt = data.assign(x=data["x"].mask(data.index == row, outlier))
        fit, plain = (setting.model(spoilt, design, estimator=e).fit() for e in ("weighted", "ipw"))
        assert np.isfinite(fit.conf_int()).all(axis=None)
        assert -0.1 < fit.params["x"] < plain.params["x"] + 0.7


@pytest.mark.filterwarnings("ignore::twophase.ConvergenceWarning")
def test_a_step_never_gives_an_impossible_mean():
    rng = np.random.default_rng(6)
    family = sm.families.Binomial(sm.families.links.Log())
    for _ in range(20):
        data = pd.DataFrame({"x": rng.random(400)})
        data["y"] = rng.random(400) < 0.1 * 8 ** data["x"]
        design = tp.CaseControl.draw(data, "y", cases=40, rng=rng)
        fit = tp.GLM.from_formula("y ~ x", data, design, family=family).fit()
        assert fit.fittedvalues.max() <= 1 + 1e-12


@pytest.mark.filterwarnings("ignore::twophase.TwoPhaseWarning")
def test_a_small_sigma_is_not_thrown_upwards():
    visits = pd.DataFrame({"id": np.arange(1600) // 4, "visit": np.arange(1600) % 4})
    moves = []
    for seed in range(8):
        rng = np.random.default_rng(seed)
        data = visits.assign(x=rng.normal(size=1600))
        layout = {"id": "id", "visit": "visit"}
        plan = tp.MarginalizedTransition.from_formula("~ x", data, **layout)
        data["y"] = plan.simulate([-1, 0.5, 0.5, np.log(0.4)], rng=rng)
        design = tp.Stratified.draw(data, 120, id="id", rng=rng)
        fit, plain = (
            tp.MarginalizedTransition.from_formula(
                "y ~ x", data, design, estimator=name, **layout
            ).fit()
            for name in ("weighted", "wl")
        )
        moves.append((fit.params - plain.params).abs().max())
    assert 0 < max(moves) < 0.25


@pytest.mark.filterwarnings("ignore::twophase.TwoPhaseWarning")
@pytest.mark.parametrize("family", [None, "binomial"])
def test_sparse_data_is_not_moved_far(family):
    setting = Setting(600, 10, case_cohort(25), 1.0, "log-normal", strata=0 if family else 6)
    setting = replace(setting, family=family)
    for seed in range(60):
        fit = setting.model(*setting.study(np.random.default_rng(seed))).fit()
        assert np.ptp(fit.model.exog @ np.broadcast_to(fit.bias_step, len(fit.params))) < 4 + 1e-9


def test_a_separated_fit_reopens_with_its_risks():
    data, design = study("85 cases")
    data = data.assign(rare=1 * ((data["event"] == 0) & (data["id"] % 9 == 0)))
    with pytest.warns(tp.SeparationWarning):
        fit = tp.CoxPH.from_formula("Surv(time, event) ~ x + rare", data, design).fit()
    risks = [
        own.absolute_risk({"x": 2, "rare": 0}, 5)["risk"]
        for own in (fit, pickle.loads(pickle.dumps(fit)))
    ]
    assert_allclose(*risks)
