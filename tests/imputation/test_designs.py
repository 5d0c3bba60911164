"""One large cohort for each design and each known trap: the answer must be the full cohort's."""

from functools import cache

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from scipy.special import expit

import twophase as tp
from tests.imputation.cohorts import complete, imputing, repeated, single

SIZE = 6000


@cache
def cohort():
    return single(SIZE, rate=0.015).assign(high=lambda data: data["w"] > 0.7)


def assert_agrees(kind, terms, data, design, impute="x ~ 1", cov_type="nonrobust", **options):
    """The difference from the full cohort's fit has the variance that imputation adds."""
    model = imputing(kind, terms, data, design, impute, **options)
    fit = model.fit(6, rng=1, cov_type=cov_type, progress=False)
    full = complete(kind, terms, data, **options).fit(cov_type)
    assert fit.converged
    added = full.bse**2 * (1 / (1 - model.joint.missing_fraction) - 1) * (1 + 1 / 6)
    assert ((fit.params - full.params).abs() < 3.5 * np.sqrt(added) + 0.1 * full.bse).all()
    return fit


def working(data):
    return complete("cox", "z + w", data).fit()


def stratified(data):
    return tp.CaseCohort.draw(data, "event", size={True: 450, False: 150}, strata="high", rng=1)


DESIGNS = {
    "stratified": lambda d: tp.Stratified.draw(d, {True: 600, False: 300}, "high", rng=1),
    "bernoulli": lambda d: tp.Bernoulli.draw(d, np.where(d["event"], 0.7, 0.1), rng=1),
    "case-cohort": stratified,
    "calibrated": lambda d: stratified(d).calibrate("~ z", d),
    "case-control": lambda d: tp.CaseControl.draw(d, "event", match="high", rng=1),
    "caliper": lambda d: tp.NestedCaseControl.draw(d, "time", "event", caliper={"w": 0.1}, rng=1),
    "counter-matched": lambda d: tp.NestedCaseControl.draw(
        d, "time", "event", counter_match="high", rng=1
    ),
    "goodness of fit": lambda d: tp.GoodnessOfFit.draw(d, "event", working(d), "time", rng=1),
    "extremes": lambda d: tp.ResidualExtremes.draw(d, working(d), 900, rng=1),
}
FROM_COLUMNS = {
    "risks": lambda d: tp.GoodnessOfFit.draw(
        d, "event", -np.expm1(working(d).resid_martingale - d["event"]), "time", rng=1
    ),
    "residuals": lambda d: tp.ResidualExtremes.draw(d, working(d).resid_martingale, 900, rng=1),
}


@pytest.mark.parametrize("kind", ["cox", "logistic"])
@pytest.mark.parametrize("name", DESIGNS)
def test_every_design(name, kind):
    assert_agrees(kind, "x + z", cohort(), DESIGNS[name](cohort()))


@pytest.mark.parametrize("name", FROM_COLUMNS)
def test_the_variables_behind_a_column_are_asked_for(name):
    design = FROM_COLUMNS[name](cohort())
    with pytest.raises(ValueError, match="Name those variables in impute="):
        imputing("cox", "x + z", cohort(), design, "x ~ 1")
    assert_agrees("cox", "x + z", cohort(), design, "x ~ w")
    with pytest.raises(ValueError, match="check_selection=False"):
        imputing("logistic", "x + z", cohort(), design, "x ~ w")
    model = imputing("logistic", "x + z", cohort(), design, "x ~ w", check_selection=False)
    fit, full = model.fit(6, rng=1, progress=False), complete("logistic", "x + z", cohort()).fit()
    assert ((fit.params - full.params).abs() < 3 * fit.bse).all()


def test_extreme_residuals_of_a_linear_model():
    data = cohort()
    design = tp.ResidualExtremes.draw(data, complete("linear", "z + w", data).fit(), 600, rng=1)
    assert_agrees("linear", "x * z", data, design)


@pytest.mark.parametrize(
    "draw",
    [
        lambda d: tp.ResponsePattern.draw(d, "id", "y", (100, 300, 100), rng=1),
        lambda d: tp.ResponsePattern.draw(d, "id", "y", probabilities=(0, 0.6, 0.5), rng=1),
        lambda d: tp.Stratified.draw(d, 500, "site", id="id", rng=1),
    ],
    ids=["pattern", "a pattern left out", "stratified"],
)
def test_repeated_responses(draw):
    data = repeated(1500)
    assert_agrees("visits", "carrier * dose + z", data, draw(data), "carrier ~ w")


def test_several_variables_of_each_kind_at_once():
    data = cohort()[:2000]
    impute = ["x ~ w", "grade ~ w", "carrier ~ w"]
    design = tp.CaseCohort(data, "event", "sub")
    assert_agrees("cox", "x + grade + carrier + z", data, design, impute)


def test_a_sample_drawn_for_another_endpoint():
    data = cohort().assign(other=lambda data: data["y"] > 1.8)
    fit = assert_agrees("cox", "x + z", data, tp.CaseControl.draw(data, "other", rng=1))
    assert "other" in fit.facts["Imputed from"]


def test_follow_up_in_several_rows_gives_the_same_imputations():
    data = cohort()[:1000]
    design = tp.CaseCohort(data, "event", "sub", id="id")
    episodes = tp.split_follow_up(data, time="time", event="event", at=[3, 6])
    formula = "Surv(entry, time, event) ~ x + z"
    split = tp.MultipleImputation(formula, episodes, design, model=tp.CoxPH, impute="x ~ w")
    whole = imputing("cox", "x + z", data, design)
    # The two searches start apart, and stop within a hundredth of a standard error.
    assert_allclose(split.fit(3, rng=1).estimates, whole.fit(3, rng=1).estimates, atol=1e-3)


def balanced(data):
    return tp.Stratified.draw(data, {1: 400, 0: 400}, "event", rng=1)


def test_heavily_tied_times():
    data = single(SIZE, rate=0.12)
    data["time"] = np.ceil(data["time"] / 3)
    assert_agrees("cox", "x + z", data, balanced(data))


def test_a_thousand_small_strata():
    data = cohort().assign(clinic=lambda data: data["id"] % 1000)
    assert_agrees("cox", "x + z + strata(clinic)", data, balanced(data), "x ~ w")


def test_censoring_that_depends_on_the_marker():
    data = single(SIZE, rate=0.04)
    death = np.random.default_rng(2).exponential(6 * np.exp(-0.8 * data["x"]))
    data = data.assign(
        event=data["event"] * (data["time"] < death), time=data["time"].clip(0, death)
    )
    assert "censoring" in assert_agrees("cox", "x + z", data, balanced(data)).facts["Imputed from"]
    assumed = imputing("cox", "x + z", data, balanced(data), independent="censoring").fit(2, rng=1)
    assert "Censoring is assumed unrelated" in str(assumed.summary())


@pytest.mark.parametrize("outcome", ["overdispersed", "binary", "skewed"])
def test_an_outcome_whose_distribution_is_not_the_familys(outcome):
    rng, data = np.random.default_rng(2), cohort()
    mean = np.exp(0.4 * data["carrier"] + 0.3 * data["z"])
    y = {
        "overdispersed": rng.poisson(mean * rng.gamma(1, 2, SIZE)),
        "binary": 1 * (rng.random(SIZE) < 0.25 * mean),
        "skewed": np.log(mean) + rng.exponential(size=SIZE),
    }
    family = "gaussian" if outcome == "skewed" else "poisson"
    design, data = tp.Bernoulli.draw(data, 0.15, rng=1), data.assign(y=y[outcome])
    fit = imputing("linear", "carrier + z", data, design, "carrier ~ 1", family=family).fit(
        10, rng=1, cov_type="robust"
    )
    assert abs(fit.params["carrier"] - 0.4) < 3 * fit.bse["carrier"] < 0.35


def test_failed_assays_are_unmeasured_with_or_without_an_adjusted_design():
    data = cohort()[:1500]
    design = tp.CaseCohort(data, "event", "sub", id="id")
    failed = design.sampled & (data["id"] % np.where(data["event"], 4, 20) == 0)
    data = data.assign(x=data["x"].where(design.sampled & ~failed))
    adjusted = design.adjust_for_nonresponse(data, observed=data["x"].notna())
    fits = [imputing("cox", "x + z", data, own).fit(3, rng=1) for own in (design, adjusted, None)]
    for fit in fits[1:]:
        assert_allclose(fit.params, fits[0].params)
    for fit in fits[:2]:
        assert f"{failed.sum()} of them sampled" in fit.facts["Imputed, x"]


def test_selection_on_a_variable_that_was_not_named_is_refused():
    data = cohort()
    chance = pd.Series(np.where(data["event"], 0.9, 0.3 * expit(3 * data["w"])), name="chance")
    design = tp.Bernoulli.draw(data, chance, rng=1)
    with pytest.raises(ValueError, match=r"still predicts 'x'.*Name the variables behind it"):
        imputing("cox", "x + z", data, design, "x ~ 1").fit(2, rng=1)
    assert imputing("cox", "x + z", data, design, "x ~ 1", check_selection=False).fit(2).converged
    assert_agrees("cox", "x + z", data, design, "x ~ w")


@pytest.mark.parametrize(
    ("shape", "marker"),
    [
        ("normal;", lambda x: x + 10),
        ("log-normal", np.exp),
        ("normal in its cube root", lambda x: (x + 4.5) ** 3),
        ("categories", lambda x: np.digitize(x, [-1, 1])),
    ],
)
def test_the_scale_is_chosen_from_the_measurements(shape, marker):
    data = cohort()[:3000].assign(x=lambda data: marker(data["x"]))
    fit = imputing("logistic", "x + z", data, tp.CaseCohort(data, "event", "sub")).fit(2, rng=1)
    assert fit.facts["Imputed, x"].startswith(shape)


def test_a_predictor_whose_effect_bends_gets_a_curve():
    data = cohort().assign(x=lambda data: data["x"] + np.abs(data["z"]))
    fit = assert_agrees("cox", "x + z", data, balanced(data), "x ~ w")
    assert fit.facts["Imputed from"].endswith("a curve in z")


@pytest.mark.parametrize(
    ("fault", "marker"),
    [
        ("skewness", lambda d: d["x"].clip(lower=0)),
        ("kurtosis", lambda d: d["x"] * np.where(d["id"] % 8, 1, 3)),
        ("spread", lambda d: d["x"] * np.where(d["z"] > 0, 2, 1)),
    ],
)
def test_a_marker_that_is_not_normal_is_reported(fault, marker):
    data = cohort().assign(x=marker)
    model = imputing("cox", "x + z", data, tp.CaseCohort(data, "event", "sub"), "x ~ 1")
    with pytest.warns(tp.ImputationWarning, match=fault):
        assert fault in " ".join(model.fit(2, rng=1).notes)


def test_heavy_tailed_errors_under_extreme_sampling_are_reported():
    data = cohort().assign(y=lambda d: 0.5 * d["x"] + np.random.default_rng(2).laplace(size=SIZE))
    model = imputing("linear", "x", data, tp.ResidualExtremes.draw(data, "y", 600, rng=1))
    with pytest.warns(tp.ImputationWarning, match="The outcome's errors have an excess kurtosis"):
        model.fit(2, rng=1)
