"""The likelihoods, the estimates behind the imputations and the draws, against their definitions."""

import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm
from numpy.testing import assert_allclose
from scipy import stats
from scipy.special import expit
from statsmodels.tools.numdiff import approx_fprime

import twophase as tp
from tests.imputation.cohorts import complete, imputing, repeated, single, study
from twophase.missing.imputation.objective import Objective

LOG = sm.families.links.Log()


def at_two_values(model, params):
    """Return the change in each subject's log-likelihood when x goes from -1 to 0.7."""
    outcome = model.likelihood
    own = outcome.start(np.asarray(params))
    values = np.outer([-1.0, 0.7], np.ones(len(outcome.response)))
    return np.diff(outcome.loglike(outcome.prepare({"x": values}), own), axis=0)[0]


@pytest.mark.parametrize(
    ("family", "outcome", "density"),
    [
        ("binomial", "event", lambda y, mean, _: stats.bernoulli.logpmf(y, mean)),
        (
            sm.families.Binomial(sm.families.links.Probit()),
            "event",
            lambda y, mean, _: stats.bernoulli.logpmf(y, mean),
        ),
        ("poisson", "count", lambda y, mean, _: stats.poisson.logpmf(y, mean)),
        ("gaussian", "y", lambda y, mean, scale: stats.norm.logpdf(y, mean, scale**0.5)),
        (
            sm.families.Gamma(LOG),
            "time",
            lambda y, mean, scale: stats.gamma.logpdf(y, 1 / scale, scale=mean * scale),
        ),
    ],
    ids=["logit", "probit", "poisson", "gaussian", "gamma"],
)
def test_a_glm_gives_its_density_with_the_terms_rebuilt(family, outcome, density):
    data, design = study("linear")
    data["count"] = np.floor(np.exp(data["y"] / 2))
    formula = f"{outcome} ~ x * site + I(x**2) + x:z + z + offset(w / 5)"
    fit = tp.GLM.from_formula(formula, data, family=family).fit()
    model = tp.MultipleImputation(formula, data, design, model=tp.GLM, impute="x~1", family=family)
    found = at_two_values(model, fit.params)
    scale = model.likelihood._dispersion
    low, high = (density(data[outcome], fit.predict(data.assign(x=x)), scale) for x in (-1, 0.7))
    assert_allclose(found, high - low, atol=1e-9)


def test_a_cox_model_gives_its_likelihood_under_breslows_baseline():
    data, design = study("cox")
    data["entry"] = data["time"] * np.resize([0, 0.2, 0.6], len(data))
    formula, beta = "Surv(entry, time, event) ~ x * z + strata(site)", np.array([0.5, 0.3, -0.2])
    model = tp.MultipleImputation(formula, data, design, model=tp.CoxPH, impute="x ~ 1")
    entry, time, event, z, site = (
        data[c].to_numpy() for c in ["entry", "time", "event", "z", "site"]
    )
    at_risk = (entry < time[:, None]) & (time[:, None] <= time) & (site[:, None] == site)
    jumps = event / (at_risk @ np.exp(model.cohort.template.exog @ beta))
    etas = [beta[0] * x + beta[1] * z + beta[2] * x * z for x in (-1, 0.7)]
    low, high = (event * eta - (jumps @ at_risk) * np.exp(eta) for eta in etas)
    assert_allclose(at_two_values(model, beta), high - low, atol=1e-10)


def test_the_longitudinal_model_gives_each_subjects_likelihood():
    data, design = study("visits")
    data = data.sample(frac=1, random_state=1)
    terms, options = "x * within(dose) + z", {"transition": "~ x", "latent": "~ 1"}
    params = [-0.5, 0.5, 0.2, 0.4, -0.3, 0.8, 0.3, 0.1]
    model = imputing("visits", terms, data, design, **options)
    low, high = (
        complete("visits", terms, data.assign(x=x), **options).subject_likelihoods(params)
        for x in (-1.0, 0.7)
    )
    assert_allclose(at_two_values(model, params), (high - low)["loglike"], atol=1e-4)


@pytest.mark.parametrize("kind", ["cox", "logistic", "linear", "visits"])
def test_the_score_and_the_information_are_the_derivatives(kind):
    data, design = study(kind, 200)
    impute = ["x ~ w", "grade ~ 1"] if kind != "visits" else "x ~ w"
    joint = imputing(kind, "x * z + grade", data, design, impute, detection_limit={"x": -1}).joint
    seen, hidden = (
        joint.nodes(markers, joint.location, joint.params, 3)
        for markers in (joint.markers, joint.markers.unmeasured())
    )
    objective, params = Objective(joint.outcome, joint.markers, seen, hidden), joint.params + 0.02
    at = objective(params)

    def value_and_score(params):
        moved = objective(params, at.metric)
        return np.append(moved.value, moved.seen.score)

    slopes = approx_fprime(params, value_and_score, 1e-5, centered=True)
    assert_allclose(at.score, slopes[0], rtol=1e-3, atol=1e-3)
    assert_allclose(at.seen.information, -slopes[1:], rtol=1e-4, atol=1e-3)


def estimate_and_error(model, term):
    joint = model.joint
    row = joint.outcome.basis[model.param_names.index(term)]
    return row @ joint.params[: joint.split], np.linalg.norm(row @ joint._root[: joint.split])


def test_a_two_by_two_table_gives_its_odds_ratio_and_woolfs_error():
    data, design = study("logistic", 2000)
    table = pd.crosstab(data["event"][design.sampled], data["carrier"]).to_numpy()
    expected = np.log(table[0, 0] * table[1, 1] / table[0, 1] / table[1, 0])
    woolf = np.sqrt((1 / table).sum())
    model = imputing("logistic", "carrier", data, design, "carrier ~ 1")
    assert_allclose(estimate_and_error(model, "carrier"), [expected, woolf], rtol=2e-3)
    fit = model.fit(300, rng=1, progress=False)
    assert abs(fit.params["carrier"] - expected) < 3 * fit.mcse["carrier"]
    # 300 draws give the variance between imputations to 8%, and it is a third of the total.
    assert_allclose(fit.bse["carrier"], woolf, rtol=0.05)


def test_a_linear_model_gives_the_factored_normal_estimate():
    data = single(3000)
    design = tp.ResidualExtremes.draw(data, "y", 600, rng=1)
    measured = data[design.sampled]
    slope, intercept = np.polyfit(measured["y"], measured["x"], 1)
    left = (measured["x"] - intercept - slope * measured["y"]).var(ddof=1)
    spread = data["y"].var(ddof=0)
    expected = slope * spread / (left + slope**2 * spread)
    found, _ = estimate_and_error(imputing("linear", "x", data, design, "x ~ 1"), "x")
    assert_allclose(found, expected, rtol=2e-3)


def marker_model(joint):
    """Return the only variable's regression, its linear predictor, and its parameters."""
    (link,), own = joint.markers.chain, joint.params[joint.split :]
    return link, own[: len(joint.markers.predictors)] @ joint.markers.predictors, own


def draws(joint, name, count):
    rng, parts = np.random.default_rng(1), np.split(joint.params, [joint.split])
    return np.vstack([joint.draw_given(*parts, rng).values[name] for _ in range(count)])


@pytest.mark.parametrize(("terms", "limit"), [("x * z", None), ("x + I(x**2)", -0.5)])
def test_continuous_draws_follow_the_prior_times_the_likelihood(terms, limit):
    data, design = study("logistic", 800)
    rng = np.random.default_rng(2)
    data["event"] = 1 * (rng.random(800) < expit(2 * data["x"] - 0.6 * data["x"] ** 2))
    design = tp.Bernoulli(data, "sub", 0.3)
    joint = imputing("logistic", terms, data, design, detection_limit=limit).joint
    link, mean, own = marker_model(joint)
    grid, z = np.linspace(-6, 6, 1201)[:, None], data["z"].to_numpy()
    beta = joint.outcome.basis @ joint.params[: joint.split]
    others = beta[2] * grid**2 if limit else (beta[2] + beta[3] * grid) * z
    chance = expit(beta[0] + beta[1] * grid + others)
    density = stats.norm.pdf((grid - link.center) / link.sd, mean, np.exp(own[-1]))
    density *= np.where(data["event"], chance, 1 - chance)
    below = (data["sub"] & (data["x"] <= (limit or -np.inf))).to_numpy()
    density[:, below] *= np.clip((-0.495 - grid) / 0.01, 0, 1)
    cdf = (density.cumsum(axis=0) - density / 2) / density.sum(axis=0)

    drawn = draws(joint, "x", 25)
    places = np.array([np.interp(x, grid[:, 0], c) for x, c in zip(drawn.T, cdf.T, strict=True)])
    groups = [~data["sub"] & (data["event"] == event) for event in (0, 1)] + [below] * bool(limit)
    for group in groups:
        assert stats.kstest(places[group].ravel(), "uniform").pvalue > 0.001
    assert (drawn[:, below] <= -0.5).all()
    kept = data["sub"] & ~below
    assert (drawn[:, kept] == data["x"][kept].to_numpy()).all()


def test_binary_draws_follow_the_prior_odds_times_the_likelihood_ratio():
    data, design = study("visits")
    joint = imputing("visits", "carrier * dose + z", data, design, "carrier ~ w").joint
    params = joint.outcome.basis @ joint.params[: joint.split]
    without, within = (
        complete("visits", "carrier * dose + z", data.assign(carrier=x)).loglikeobs(params)
        for x in (0.0, 1.0)
    )
    unmeasured = ~design.sampled.groupby(data["id"]).first().to_numpy()
    chance = expit(marker_model(joint)[1] + within - without)[unmeasured]
    shares = draws(joint, "carrier", 200)[:, unmeasured].mean(axis=0)
    statistic = (200 * (shares - chance) ** 2 / (chance * (1 - chance))).sum()
    assert 0.001 < stats.chi2.sf(statistic, len(chance)) < 0.999


def test_the_predicted_missing_information_is_what_the_imputations_show():
    data, design = study("logistic", 1000)
    model = imputing("logistic", "x * z", data, design)
    fit = model.fit(300, rng=1, progress=False)
    assert_allclose(fit.fmi, model.joint.missing_fraction, atol=0.06)


def test_the_censoring_predictor_is_a_weighted_martingale():
    data, design = study("cox", 200)
    data["time"] = np.ceil(data["time"])
    data["entry"] = np.floor(data["time"] * np.resize([0, 0.5], len(data)))
    formula = "Surv(entry, time, event) ~ x"
    model = tp.MultipleImputation(formula, data, design, model=tp.CoxPH, impute="x ~ 1")
    expected, is_case = np.zeros(len(data)), data["event"] == 1
    for time in data["time"][~is_case].unique():
        censored = (data["time"] == time) & ~is_case
        at_risk = (data["entry"] < time) & ((data["time"] > time) | censored)
        expected += is_case[at_risk].mean() * (censored - at_risk * censored[at_risk].mean())
    assert_allclose(model.likelihood.early_exit, expected, atol=1e-12)


def test_equal_series_are_evaluated_once():
    data = repeated().query("visit < 2").groupby("id").filter(lambda rows: len(rows) == 2)
    data["carrier"] = data["carrier"].where(data["sub"])
    outcome = imputing("visits", "carrier", data, impute="carrier ~ 1").likelihood
    both = np.outer([0.0, 1.0], np.ones(data["id"].nunique()))
    assert len(outcome.prepare({"carrier": both}).likelihood.weights) == 2 * 2**2
