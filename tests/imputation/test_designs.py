"""One large cohort for each design and each known trap: the answer must be the full cohort's."""

from functools import cache

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from scipy.special import expit

import twophase as tp
from tests.imputation.cohorts import (
    SHAPES,
    complete,
    imputing,
    linear_cohort,
    repeated,
    shaped,
    single,
)

SIZE = 6000


@cache
def cohort():
    return single(SIZE, rate=0.015).assign(high=lambda data: data["w"] > 0.7)


def assert_agrees(kind, terms, data, design, impute="x ~ 1", cov_type="nonrobust", **options):
    """The difference from the full cohort's fit has the variance that imputation adds."""
    model = imputing(kind, terms, data, design, impute, **options)
    fit = model.fit(20, rng=1, cov_type=cov_type, progress=False)
    full = complete(kind, terms, data, **options).fit(cov_type)
    assert fit.converged
    added = full.bse**2 * (1 / (1 - model.chain.missing_fraction) - 1) * (1 + 1 / 20)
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


@pytest.mark.parametrize("kind", ["cox", "logistic"])
@pytest.mark.parametrize("shape", SHAPES)
@pytest.mark.filterwarnings("ignore::twophase.InfluenceWarning")
def test_a_marker_of_any_shape(shape, kind):
    data = shaped(shape, 12_000, np.random.default_rng(1))
    data["event"] = data["event" if kind == "cox" else "y"]
    design = tp.CaseCohort.draw(data, "event", size=1200, rng=1)
    fit = assert_agrees(kind, f"{SHAPES[shape][2]} + z", data, design)
    assert fit.facts["Imputed, x"].startswith("a free distribution")
    assert fit.completed(0)["x"].isin(data["x"][design.sampled]).all()


@pytest.mark.parametrize(
    ("shape", "marker"),
    [
        ("normal", lambda x: x + 5),
        ("log-normal", np.exp),
        ("normal in its cube root", lambda x: (x + 4.5) ** 3),
    ],
)
def test_the_summary_says_what_shape_is_taken_below_a_limit(shape, marker):
    data = cohort().assign(x=lambda data: marker(data["x"]))
    design = tp.CaseCohort(data, "event", "sub")
    fit = imputing("logistic", "x + z", data, design, detection_limit=marker(-1)).fit(2, rng=1)
    assert fit.facts["Imputed, x"].endswith(f"below the limit, taken as {shape}")


def test_the_root_of_a_count_may_be_zero():
    data = shaped("count", SIZE, np.random.default_rng(1))
    assert_agrees("cox", "sqrt(x) + z", data, tp.CaseCohort.draw(data, "event", size=600, rng=1))


def test_a_predictor_whose_effect_bends_gets_a_curve():
    data = cohort().assign(x=lambda data: data["x"] + np.abs(data["z"]))
    fit = assert_agrees("cox", "x + z", data, balanced(data), "x ~ w")
    assert fit.model.chain.imputers[0].marker.grown


def test_a_spline_of_the_marker():
    assert_agrees(
        "cox", "ns(x, df=3) + z", cohort(), tp.CaseCohort(cohort(), "event", "sub"), "x ~ w"
    )


@pytest.mark.parametrize("noise", [0.1, 0.3])
def test_a_surrogate_that_is_nearly_the_marker(noise):
    data = cohort().assign(w=lambda d: d["x"] + noise * np.random.default_rng(2).normal(size=SIZE))
    assert_agrees("cox", "x + z", data, balanced(data), "x ~ w")


def extremes_with(outcome):
    data = linear_cohort(outcome, 20_000, np.random.default_rng(2))
    return data, tp.ResidualExtremes.draw(data, complete("linear", "z", data).fit(), 4000, rng=1)


@pytest.mark.parametrize("outcome", ["very skewed", "heavy tails", "log-normal", "a ceiling"])
@pytest.mark.filterwarnings("ignore::twophase.InfluenceWarning")
def test_extreme_sampling_is_refused_if_the_shape_of_the_errors_matters(outcome):
    data, design = extremes_with(outcome)
    with pytest.raises(ValueError, match=r"errors are not normal.*Transform the outcome"):
        imputing("linear", "x + z", data, design, "x ~ 1").fit(2, rng=1)
    with pytest.raises(ValueError, match=r"errors are not normal.*Transform the outcome"):
        tp.SieveGLM.from_formula("y ~ x + z", data, design, expensive="x").fit()


@pytest.mark.parametrize("outcome", ["very skewed", "log-normal", "a ceiling"])
@pytest.mark.filterwarnings("ignore::twophase.InfluenceWarning")
def test_a_few_gaps_that_depend_on_the_outcome_serve_any_errors(outcome):
    data = extremes_with(outcome)[0]
    chances = np.where(data["y"] > data["y"].median(), 0.16, 0.08)
    gappy = data.assign(x=data["x"].mask(np.random.default_rng(3).random(len(data)) < chances))
    fit = imputing("linear", "x + z", gappy, None, "x").fit(5, rng=1, progress=False)
    assert abs(fit.params["x"] / complete("linear", "x + z", data).fit().params["x"] - 1) < 0.05


def test_the_advised_transform_is_then_right():
    data = extremes_with("log-normal")[0].eval("y = log(y)")
    design = tp.ResidualExtremes.draw(data, complete("linear", "z", data).fit(), 4000, rng=1)
    assert_agrees("linear", "x + z", data, design, "x ~ 1")


@pytest.mark.filterwarnings("ignore::twophase.InfluenceWarning")
@pytest.mark.parametrize("outcome", ["very skewed", "log-normal"])
def test_in_a_random_sample_skewed_errors_serve_imputation_and_not_the_sieve(outcome):
    """The sieve would take the skewness of the unmeasured for an effect, and nearly treble it."""
    data = extremes_with(outcome)[0]
    design = tp.Bernoulli.draw(data, 0.1, rng=1)
    assert_agrees("linear", "x + z", data, design, "x ~ 1")
    with pytest.raises(ValueError, match=r"errors are not normal.*use MultipleImputation"):
        tp.SieveGLM.from_formula("y ~ x + z", data, design, expensive="x").fit()


@pytest.mark.filterwarnings("ignore::twophase.InfluenceWarning")
def test_a_skewed_marker_is_not_taken_for_skewed_errors():
    data = single(20_000).eval("x = exp(0.7 * x)").eval("y = 0.5 * x + 0.4 * z")
    data["y"] += np.random.default_rng(2).normal(size=len(data))
    design = tp.ResidualExtremes.draw(data, complete("linear", "z", data).fit(), 2000, rng=1)
    sieve = tp.SieveGLM.from_formula("y ~ x + z", data, design, expensive="x").fit()
    imputed = imputing("linear", "x + z", data, design, "x ~ 1").fit(10, rng=1, progress=False)
    for fit in (sieve, imputed):
        assert abs(fit.params["x"] - 0.5) < 3 * fit.bse["x"]
