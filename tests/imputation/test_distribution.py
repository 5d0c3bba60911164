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
from tests.imputation.cohorts import SHAPES, complete, imputing, repeated, shaped, single, study
from twophase._numerics.candidate_scores import normalize

LOG = sm.families.links.Log()


def at_two_values(model, params):
    """Return the change in each subject's log-likelihood when x goes from -1 to 0.7."""
    outcome = model.likelihood
    own = outcome.start(np.asarray(params))
    backwards = np.arange(len(outcome.response))[::-1]
    candidates = outcome.prepare("x", np.array([[-1.0], [0.7]]), backwards)
    return np.diff(outcome.loglike(candidates, own), axis=0)[0, ::-1]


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
    formula = f"{outcome} ~ x * site + I(x**2) + I(x * w) + x:z + z + offset(w / 5)"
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


@pytest.mark.parametrize("kind", ["cox", "logistic", "linear", "visits", "skewed"])
def test_the_scores_and_their_slopes_are_the_derivatives(kind):
    data, design = study(kind.replace("skewed", "linear"), 1500 if kind == "skewed" else 200)
    if kind == "skewed":
        data["y"] = 0.1 * data["x"] + np.random.default_rng(1).gamma(4, size=len(data))
        kind, design = "linear", tp.ResidualExtremes.draw(data, "y", 400, rng=1)
    impute = ["x ~ w", "grade ~ 1"] if kind != "visits" else "x ~ w"
    chain = imputing(kind, "x * z + grade", data, design, impute, detection_limit={"x": -1}).chain
    imputer = chain.imputers[0]
    objective, blocks = imputer.joint.objective, imputer.blocks(chain.given(0))
    params = imputer.joint.params + 0.02

    def value_and_score(params):
        sums = objective.sums(blocks, params, False)
        return np.append(sums.value, sums.outcome_score)

    at = objective.sums(blocks, params, True)
    slopes = approx_fprime(params, value_and_score, 1e-7, centered=True)
    assert_allclose(at.score, slopes[0], rtol=1e-3, atol=1e-3)
    assert_allclose(at.information.slopes, -slopes[1:], rtol=1e-4, atol=1e-3)


def estimate_and_error(model, term):
    joint = model.chain.imputers[0].joint
    row = joint.objective.outcome.basis[model.param_names.index(term)]
    return row @ joint.params[: len(row)], np.linalg.norm(row @ joint.root[: len(row)])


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


def test_a_logistic_model_with_no_covariate_gives_the_case_control_estimate():
    """Under a free distribution that is the ordinary fit to the measured (Prentice and Pyke, 1979)."""
    data, design = study("logistic", 2000)
    data["x"] = np.floor(np.exp(data["x"] / 2)).clip(upper=5)  # a bin for each value
    expected = complete("logistic", "x", data[design.sampled]).fit()
    found = estimate_and_error(imputing("logistic", "x", data, design, "I(x) ~ 1"), "x")
    assert_allclose(found, [expected.params["x"], expected.bse["x"]], rtol=2e-3)


@pytest.mark.parametrize("shape", ["heavy tails", "changing spread", "count"])
@pytest.mark.filterwarnings("ignore::twophase.InfluenceWarning")
def test_the_estimate_behind_the_imputations_is_near_the_sieves(shape):
    data, formula = shaped(shape, 3000, np.random.default_rng(1)), "y ~ x + z"
    design, family = tp.CaseCohort.draw(data, "y", size=300, rng=1), {"family": "binomial"}
    sieve = tp.SieveGLM.from_formula(formula, data, design, expensive="x", **family).fit()
    model = tp.MultipleImputation(formula, data, design, model=tp.GLM, impute="x ~ 1", **family)
    estimate, error = estimate_and_error(model, "x")
    assert abs(estimate - sieve.params["x"]) < 0.5 * error
    assert_allclose(error, sieve.bse["x"], rtol=0.1)


@pytest.mark.parametrize("shape", SHAPES)
def test_bins_hide_little_of_the_variance_and_never_a_step(shape):
    data = shaped(shape, 3000, np.random.default_rng(1))
    design = tp.CaseCohort.draw(data, "event", size=300, rng=1)
    marker = (
        imputing("cox", f"{SHAPES[shape][2]} + z", data, design, "x ~ 1").chain.imputers[0].marker
    )
    values = marker.support.values[marker.bins.donors]
    standing = marker.nodes[marker.bins.of_value[marker.bins.donors], 0]
    assert_allclose(values, np.sort(data["x"][design.sampled]))
    assert np.mean((values - standing) ** 2) < 0.025 * values.var()
    assert shape != "threshold" or ((values > 0) == (standing > 0)).all()


def prior_and_estimates(chain):
    """Return the log chance of each bin before the outcome is known, and the model's coefficients."""
    imputer = chain.imputers[0]
    marker, joint = imputer.marker, imputer.joint
    split = joint.objective.split
    parts = marker.parts(chain.given(0).conditions, split)
    coefficients = joint.objective.outcome.basis @ joint.params[:split]
    return marker.log_weights(parts, joint.params, split), coefficients


def draws(chain, name, count):
    return np.array([own.values[name] for own in chain.at_estimates(count)])


@pytest.mark.parametrize(("terms", "limit"), [("x * z", None), ("x + I(x**2)", -0.5)])
def test_continuous_draws_follow_the_prior_times_the_likelihood(terms, limit):
    data, design = study("logistic", 800)
    rng = np.random.default_rng(2)
    data["event"] = 1 * (rng.random(800) < expit(2 * data["x"] - 0.6 * data["x"] ** 2))
    design = tp.Bernoulli(data, "sub", 0.3)
    chain = imputing("logistic", terms, data, design, detection_limit=limit).chain
    (logs, beta), marker = prior_and_estimates(chain), chain.imputers[0].marker
    nodes, z = marker.nodes, data["z"].to_numpy()
    others = beta[2] * nodes**2 if limit else (beta[2] + beta[3] * nodes) * z
    chance = expit(beta[0] + beta[1] * nodes + others)
    below = (data["sub"] & (data["x"] <= (limit or -np.inf))).to_numpy()
    logs = logs + np.log(np.where(data["event"], chance, 1 - chance))
    logs[:, below] -= 1e3 * (nodes >= -0.5)
    unknown = (~data["sub"] | below).to_numpy()
    expected = 25 * normalize(logs)[0][:, unknown]

    drawn = draws(chain, "x", 25)
    bins = marker.bins.of_value[marker.support.places(drawn + 1e-9)]
    groups = [~below & (data["event"] == event) for event in (0, 1)] + [below] * bool(limit)
    for group in (np.asarray(own)[unknown] for own in groups):
        counts, means = (
            np.bincount(bins[:, group].ravel(), minlength=len(nodes)),
            expected[:, group].sum(1),
        )
        statistic = ((counts - means) ** 2 / np.maximum(means, 1)).sum()
        assert stats.chi2.sf(statistic, (means > 1).sum()) > 0.001
    assert (drawn[:, below[unknown]] < -0.5).all()
    assert np.isin(drawn[drawn > (limit or -np.inf)], data["x"][data["sub"]]).all()


def test_values_below_a_limit_continue_the_normal_distribution():
    data = single(6000)
    data["level"] = np.maximum(np.exp(data["x"]), 1.0)
    design = tp.CaseCohort(data, "event", "sub")
    fit = imputing("cox", "log(level) + z", data, design, "level ~ w", detection_limit=1).fit(
        4, rng=1
    )
    assert fit.facts["Imputed, level"].endswith("below the limit, taken as log-normal")
    stacked, levels = fit.completed_long(), [0.02, 0.1, 0.25, 0.4]
    assert_allclose(
        np.log(stacked["level"]).quantile(levels), data["x"].quantile(levels), atol=0.12
    )


def test_binary_draws_follow_the_prior_odds_times_the_likelihood_ratio():
    data, design = study("visits")
    chain = imputing("visits", "carrier * dose + z", data, design, "carrier ~ w").chain
    logs, params = prior_and_estimates(chain)
    without, within = (
        complete("visits", "carrier * dose + z", data.assign(carrier=x)).loglikeobs(params)
        for x in (0.0, 1.0)
    )
    unmeasured = ~design.sampled.groupby(data["id"]).first().to_numpy()
    chance = expit(logs[1] - logs[0] + within - without)[unmeasured]
    shares = draws(chain, "carrier", 200).mean(axis=0)
    statistic = (200 * (shares - chance) ** 2 / (chance * (1 - chance))).sum()
    assert 0.001 < stats.chi2.sf(statistic, len(chance)) < 0.999


def test_the_predicted_missing_information_is_what_the_imputations_show():
    data, design = study("logistic", 1000)
    model = imputing("logistic", "x * z", data, design)
    fit = model.fit(300, rng=1, progress=False)
    assert_allclose(fit.fmi, model.chain.missing_fraction, atol=0.06)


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
    both, everyone = np.array([[0.0], [1.0]]), np.arange(data["id"].nunique())
    assert len(outcome.prepare("carrier", both, everyone).likelihood.weights) == 2 * 2**2
