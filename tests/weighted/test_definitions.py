"""The default weighted fit beside slow versions of its definitions."""

import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm
from numpy.testing import assert_allclose
from scipy import stats
from scipy.optimize import root
from statsmodels.tools.numdiff import approx_fprime

import twophase as tp
from tests.weighted.settings import HARD, Setting, case_cohort
from twophase._numerics.degrees import MOST_KEPT_PARAMETERS, Degrees
from twophase._numerics.glm import QuasiLikelihood
from twophase._numerics.small_sample import DifferencedCurvature, RowCurvature

RNG = np.random.default_rng(3)
ROWS = pd.DataFrame({"x": RNG.lognormal(0, 0.5, 90), "z": RNG.normal(size=90)})
ROWS["y"] = RNG.gamma(3, np.exp(0.4 * ROWS["x"]) / 3)
ROWS["case"] = 1 * (RNG.random(90) < 0.15 + 0.15 * ROWS["x"])
ROWS["time"] = RNG.uniform(1, 10, 90)
ROWS["chance"] = np.where(ROWS["case"], 0.9, 0.2)
DESIGN = tp.Bernoulli(ROWS, ROWS["x"] > 0, "chance")
X, W = np.c_[np.ones(90), ROWS[["x", "z"]]], 1 / ROWS["chance"].to_numpy()


def glm(outcome, family, estimator="weighted"):
    formula = f"{outcome} ~ x + z"
    return tp.GLM.from_formula(formula, ROWS, DESIGN, family=family, estimator=estimator).fit()


def penalty_step(beta, scores, information):
    """Take Newton's step on -tr(I^-1 J) / 2, by numerical derivatives."""

    def penalty(at):
        spread = (scores(at).T * W * (W - 1)) @ scores(at)
        return -np.trace(np.linalg.solve(information(at), spread)) / 2

    return np.linalg.solve(information(beta), approx_fprime(beta, penalty, centered=True))


def test_a_linear_model_has_the_penaltys_step_and_hc2_errors():
    beta, y = glm("y", None, "ipw").params.to_numpy(), ROWS["y"].to_numpy()
    information = (X.T * W) @ X
    inflation = 1 / np.sqrt(1 - W * np.diag(X @ np.linalg.solve(information, X.T)))
    residuals = y - X @ beta

    def scores(at):
        return X * (residuals * inflation - X @ (at - beta))[:, None]

    fit = glm("y", None)
    assert_allclose(fit.params - beta, penalty_step(beta, scores, lambda at: information), 1e-5)
    assert_allclose(fit.bse, sm.WLS(y, X, W).fit(cov_type="HC2").bse)


def test_a_logistic_model_bounds_its_leverage_and_takes_the_penaltys_step():
    beta, y = glm("case", "binomial", "ipw").params.to_numpy(), ROWS["case"].to_numpy()

    def mean(at):
        return 1 / (1 + np.exp(-X @ at))

    def information(at, emphasis):
        return (X.T * W * emphasis * mean(at) * (1 - mean(at))) @ X

    def scores(at):
        return X * (emphasis * (y - mean(at)))[:, None]

    per_weight = (
        mean(beta) * (1 - mean(beta)) * np.diag(X @ np.linalg.solve(information(beta, 1), X.T))
    )
    emphasis = 1 / (1 + (W @ W / W.sum() - 1) * per_weight / 2)
    influence = scores(beta) @ np.linalg.inv(information(beta, emphasis))
    step = W @ influence + penalty_step(beta, scores, lambda at: information(at, emphasis))
    fit = glm("case", "binomial")
    assert_allclose(fit.params - beta, step, 1e-5)
    assert_allclose(fit.influence, influence, 1e-6)


@pytest.mark.parametrize(
    "family",
    [
        sm.families.Poisson(),
        sm.families.Binomial(),
        sm.families.Binomial(sm.families.links.CLogLog()),
        sm.families.Gamma(sm.families.links.Log()),
    ],
)
def test_curvatures_are_the_scores_derivatives_where_the_outcome_is_its_mean(family):
    beta, step = np.array([-0.7, 0.1, 0.2]), 1e-3
    likelihood = QuasiLikelihood(family, family.link.inverse(X @ beta), X.T, W)
    if type(family.link) is sm.families.links.Logit:  # its kernel takes only 0 and 1
        likelihood = QuasiLikelihood(family, ROWS["case"].to_numpy(float), X.T, W)
    below, at, above = (likelihood(beta + np.array([k * step, 0, 0])) for k in (-1, 0, 1))
    second, third = at.curvatures()
    assert_allclose(second, (below.row_scores - above.row_scores) / (2 * step), 1e-5)
    bend = (2 * at.row_scores - below.row_scores - above.row_scores) / step**2
    assert_allclose(third, bend, 1e-4, 1e-7)


def test_differences_give_the_same_curvature_as_rows():
    beta, y = np.array([0.1, 0.3, 0.0]), ROWS["y"].to_numpy()
    mean, directions = np.exp(X @ beta), RNG.normal(size=X.shape)
    inverse = np.linalg.inv((X.T * W * mean) @ X)

    def scores(step):
        return X * (y - np.exp(X @ (beta + step)))[:, None]

    rows = RowCurvature(X.T, mean, W * mean)
    differences = DifferencedCurvature(scores, scores(0), W, inverse, DESIGN.phase_two)
    covariance = inverse @ scores(0).T @ DESIGN.phase_two(scores(0)) @ inverse
    assert_allclose(differences.along(directions), rows.along(directions), 1e-3, 1e-4)
    assert_allclose(differences.times(directions), rows.times(directions), 1e-3)
    assert_allclose(differences.slope(covariance), rows.slope(covariance), 1e-3)


def test_a_case_has_a_non_cases_weight_in_its_own_risk_set():
    x, time, cases = X[:, 1:], ROWS["time"].to_numpy(), np.flatnonzero(ROWS["case"])
    weights = (time >= time[cases, None]) * W
    weights[np.arange(len(cases)), cases] = 5.0
    model = tp.CoxPH.from_formula("Surv(time, case) ~ x + z", ROWS, DESIGN)
    fit, beta = model.fit(), np.array([0.3, -0.1])
    expected = W[cases] @ (x[cases] @ beta - np.log(weights @ np.exp(x @ beta)))
    assert model.loglike(beta) == pytest.approx(expected)
    jumps = W[cases] / (weights @ np.exp(x @ fit.params))
    assert fit.baseline_cumulative_hazard([6]).item() == pytest.approx(jumps @ (time[cases] <= 6))


@pytest.mark.parametrize("ties", ["efron", "breslow"])
def test_the_likelihood_has_its_derivatives_under_ties(ties):
    data = ROWS.assign(time=ROWS["time"].round())
    model = tp.CoxPH.from_formula("Surv(time, case) ~ x + z", data, DESIGN, ties=ties)
    point = np.array([0.3, -0.2])
    assert_allclose(model.score(point), approx_fprime(point, model.loglike, centered=True), 1e-6)
    assert_allclose(model.hessian(point), approx_fprime(point, model.score, centered=True), 1e-6)


def test_thin_strata_come_near_the_exactly_unbiased_sum_over_pairs():
    setting = Setting(6000, 1800, case_cohort(800), strata=240)
    data, design = setting.study(np.random.default_rng(1))
    sample = data.assign(w=design.weights)[design.sampled]
    pairs = sample[sample["event"] == 1].merge(sample, on="centre", suffixes=("", "_other"))
    pairs = pairs[pairs["time_other"] >= pairs["time"]]
    own, other = (pairs[[name + end for name in "xzb"]].to_numpy() for end in ("", "_other"))
    sets, weights, most = pd.factorize(pairs["time"])[0], pairs["w_other"], sample["w"].max()
    is_own = pairs["time_other"] == pairs["time"]

    def score(beta):
        risks = np.exp(other @ beta)
        raised = (most - weights) * risks
        totals = np.bincount(sets, weights * risks + raised * is_own)[sets] + raised * ~is_own
        return (weights * risks / totals).to_numpy() @ (own - other)

    fit = setting.model(data, design).fit()
    exact, plain = root(score, fit.params).x, fit.params - fit.solution.bias_step
    assert abs(plain["x"] - exact[0]) > 1.5 * fit.bse["x"]
    assert_allclose(fit.params / fit.bse, exact / fit.bse, atol=0.5)


def test_degrees_of_freedom_are_those_of_the_influence_values():
    fit = glm("case", "binomial")
    contrast = np.array([1.0, 2.0, -1.0])
    d = W * (fit.influence @ contrast)
    degrees = 2 * (d @ d) ** 2 / (d**4).sum()
    test = fit.t_test(contrast)
    assert test.df_denom == pytest.approx(degrees)
    assert test.pvalue == pytest.approx(2 * stats.t.sf(abs(test.tvalue.item()), degrees))
    assert fit.wald_test(contrast).pvalue == pytest.approx(test.pvalue)
    prediction = fit.get_prediction({"x": 2, "z": -1}, which="linear")
    assert_allclose(prediction.conf_int(), test.conf_int())
    margin = stats.t.isf(0.025, fit.df) * fit.bse
    assert_allclose(fit.conf_int(), np.c_[fit.params - margin, fit.params + margin])


def test_a_joint_test_is_hotellings():
    fit = glm("case", "binomial")
    d = W[:, None] * fit.influence[["x", "z"]].to_numpy()
    inverse = np.linalg.inv(d.T @ d)
    degrees = 6 / (np.diag(d @ inverse @ d.T) ** 2).sum() - 1
    statistic = fit.params[1:] @ inverse @ fit.params[1:] / 2 * 88 / 89
    test = fit.wald_test("x = 0, z = 0")
    assert_allclose([test.statistic, test.df_denom], [statistic, degrees])
    assert test.pvalue == pytest.approx(stats.f.sf(statistic, 2, degrees))


@pytest.mark.parametrize("size", [1, 4, MOST_KEPT_PARAMETERS])
def test_degrees_outlive_the_subjects(size):
    influence, contrasts = RNG.standard_t(5, (300, size)), RNG.normal(size=(500, size))
    whole = Degrees.of(influence, np.ones(300))
    d = influence @ contrasts.T
    for degrees in (whole, whole.without_subjects()):
        expected = np.maximum(2 * (d**2).sum(axis=0) ** 2 / (d**4).sum(axis=0), 3)
        assert_allclose(degrees.degrees_of(contrasts), expected)
        assert_allclose(degrees.degrees_of(contrasts[:2]), expected[:2])
        assert_allclose(degrees.hotelling(contrasts[:3]), whole.hotelling(contrasts[:3]))
    assert whole.without_subjects().rows is None


def test_with_very_many_parameters_the_fewest_degrees_stand_in():
    size = MOST_KEPT_PARAMETERS + 1
    whole = Degrees.of(RNG.standard_t(5, (300, size)), np.ones(300))
    bare, pair = whole.without_subjects(), np.eye(size)[:2]
    assert_allclose(bare.degrees_of(np.eye(size)), whole.by_parameter)
    assert bare.degrees_of(pair.sum(axis=0, keepdims=True)) == whole.by_parameter[:2].min()
    assert bare.hotelling(pair)[0] == pytest.approx(whole.by_parameter[:2].min())
    assert whole.without_subjects([[0, 1]]).hotelling(pair) == whole.hotelling(pair)


def test_200_strata_are_not_overstated():
    setting, rng = HARD["200 strata"], np.random.default_rng(2)
    fits = [setting.model(*setting.study(rng)).fit() for _ in range(40)]
    estimates = np.array([fit.params["x"] for fit in fits])
    assert estimates.mean() == pytest.approx(0.5, abs=4 * 0.09 / np.sqrt(40))
    assert not any(fit.notes for fit in fits)


@pytest.mark.parametrize("ties", ["efron", "breslow"])
def test_thin_strata_with_times_in_whole_years_give_the_cohorts_estimate(ties):
    setting = Setting(60_000, 9000, case_cohort(3000), strata=1000, rounded=True)
    data, design = setting.study(np.random.default_rng(1))
    fit, whole = (setting.model(data, own, ties=ties).fit() for own in (design, None))
    assert abs(fit.params["x"] - whole.params["x"]) < 3 * fit.bse["x"] < 0.08
    assert "Tied cases" in setting.model(data, design, estimator="prentice").fit().notes[0]
