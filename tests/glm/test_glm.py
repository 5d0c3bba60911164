"""GLM against R's survey, statsmodels, and oracles written from the definitions."""

import pickle

import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm
import statsmodels.formula.api as smf
from numpy.testing import assert_allclose
from scipy.special import expit
from statsmodels.tools.numdiff import approx_fprime

import twophase as tp
from tests.glm.wilms import TERMS, assert_matches_r, assert_same, case_cohort, measured

families, links = sm.families, sm.families.links
LOGISTIC = f"event ~ {TERMS}"
MODELS = {
    "logistic": (LOGISTIC, families.Binomial()),
    "probit": (LOGISTIC, families.Binomial(links.Probit())),
    "cloglog": (LOGISTIC, families.Binomial(links.CLogLog())),
    "gaussian": (f"np.log(time) ~ {TERMS}", families.Gaussian()),
    "gamma": (f"time ~ {TERMS}", families.Gamma(links.Log())),
    "poisson": (f"{LOGISTIC} + offset(np.log(time))", families.Poisson()),
}
OTHERS = {
    "risk ratio": ("event ~ unfavorable + advanced", families.Binomial(links.Log())),
    "risk difference": ("event ~ unfavorable + advanced", families.Binomial(links.Identity())),
    "counts": ("stage ~ unfavorable + age", families.Poisson()),
    "inverse gamma": (f"time ~ {TERMS}", families.Gamma()),
    "inverse gaussian": (f"time ~ {TERMS}", families.InverseGaussian(links.Log())),
    "log gaussian": (f"time ~ {TERMS}", families.Gaussian(links.Log())),
    "negative binomial": (f"time ~ {TERMS}", families.NegativeBinomial(alpha=0.7)),
    "tweedie": ("stage ~ unfavorable + age", families.Tweedie(var_power=1.4)),
    "no intercept": ("event ~ 0 + C(stage) + age", families.Binomial()),
}


def logistic(formula, data, design=None, **options):
    return tp.GLM.from_formula(formula, data, design, family="binomial", **options).fit()


@pytest.mark.parametrize("key", MODELS)
def test_weighted_fits_match_survey(wilms, key):
    formula, family = MODELS[key]
    assert_matches_r(
        tp.GLM.from_formula(formula, *measured(wilms), family=family, estimator="ipw").fit(), key
    )


@pytest.mark.filterwarnings("ignore:::statsmodels")
@pytest.mark.parametrize("key", [key for key in MODELS | OTHERS if key != "poisson"])
def test_full_cohort_matches_statsmodels(wilms, key):
    formula, family = (MODELS | OTHERS)[key]
    fit = pickle.loads(pickle.dumps(tp.GLM.from_formula(formula, wilms, family=family).fit()))
    peer = smf.glm(formula, wilms, family=family).fit(tol=0, rtol=1e-11, tol_criterion="params")
    for name in (
        "params",
        "bse",
        "scale",
        "llf",
        "aic",
        "deviance",
        "pearson_chi2",
        "fittedvalues",
    ):
        assert_allclose(getattr(fit, name), getattr(peer, name), rtol=2e-6, err_msg=name)
    for name in ("resid_response", "resid_pearson", "resid_deviance", "resid_working"):
        assert_allclose(getattr(fit, name), getattr(peer, name), 1e-5, 1e-3, err_msg=name)
    assert_allclose(fit.null_deviance, peer.null_deviance)
    rows = wilms.head()
    assert_allclose(
        fit.get_prediction(rows).summary_frame(0.1).iloc[:, :2],
        peer.get_prediction(rows).summary_frame(0.1).iloc[:, :2],
        rtol=1e-5,
    )
    assert_allclose(
        fit.get_prediction(rows).conf_int(), np.sort(peer.get_prediction(rows).conf_int()), 1e-5
    )


@pytest.mark.parametrize("key", ["logistic", "probit", "poisson"])
def test_score_and_hessian_are_derivatives(wilms, key):
    formula, family = MODELS[key]
    model = tp.GLM.from_formula(formula, *measured(wilms), family=family)
    point = model.fit().params.to_numpy() * 0.9
    assert_allclose(model.score(point), approx_fprime(point, model.loglike, centered=True), 1e-5)
    assert_allclose(model.hessian(point), approx_fprime(point, model.score, centered=True), 1e-5)


def test_arrays_give_the_formulas_fit(wilms):
    data, design = measured(wilms)
    expected = tp.GLM.from_formula(MODELS["poisson"][0], data, design, family="poisson").fit()
    x = data[["unfavorable", "advanced", "age"]].assign(const=2.0)
    for convert in (pd.DataFrame, np.asarray):
        model = tp.GLM(
            data["event"], convert(x), "poisson", offset=np.log(data["time"]), design=design
        )
        fit = model.fit()
        assert_allclose(np.roll(fit.params * [1, 1, 1, 2], 1), expected.params)
        assert_allclose(np.roll(fit.bse * [1, 1, 1, 2], 1), expected.bse)
        assert fit.df_model == 3


def offset_fits(data):
    """Return our fit, statsmodels' with the offsets, the sample, and the cells' two counts."""
    formula = "event ~ unfavorable + C(stage) + age"
    cases = data["event"].sum() // 2
    design = tp.CaseControl.draw(data, "event", 2, cases=cases, match="stage", rng=1)
    sample = data[design.sampled]
    sizes, counts = (pd.crosstab(d["stage"], d["event"]) for d in (data, sample))
    offset = np.log((counts / sizes)[1] / (counts / sizes)[0])[sample["stage"]].to_numpy()
    peer = smf.logit(formula, sample, offset=offset).fit(disp=0)
    return logistic(formula, data, design, estimator="offset"), peer, sample, sizes, counts


def test_offset_fit_has_the_sandwich_of_both_phases(wilms):
    fit, peer, sample, sizes, _ = offset_fits(wilms)
    assert_allclose(fit.params, peer.params[fit.params.index], atol=1e-7)
    meat = 0.0
    scores = pd.DataFrame(peer.model.score_obs(peer.params), sample.index)
    for cell, own in scores.groupby([sample["stage"], sample["event"]]):
        fraction = len(own) / sizes.loc[cell]
        meat += fraction * own.T @ own + (1 - fraction) * len(own) * own.cov()
    expected = peer.cov_params() @ meat.to_numpy() @ peer.cov_params().to_numpy()
    assert_allclose(fit.bse[peer.params.index], np.diag(expected) ** 0.5, rtol=1e-6)


def test_offset_fit_is_breslow_and_cains(wilms):
    """Their variance is model-based, so it meets ours in a large cohort where the model is right."""
    rng = np.random.default_rng(1)
    data = wilms.sample(150_000, replace=True, random_state=rng, ignore_index=True)
    risks = logistic("event ~ unfavorable + C(stage) + age", wilms).predict(data)
    fit, peer, sample, sizes, counts = offset_fits(data.assign(event=rng.binomial(1, risks)))
    risk = np.asarray(peer.predict())
    slopes = pd.DataFrame(peer.model.exog * (risk * (1 - risk))[:, None])
    slopes = slopes.groupby(sample["stage"].to_numpy()).sum().to_numpy()
    removed = (slopes.T * (1 / counts - 1 / sizes).sum(axis=1).to_numpy()) @ slopes
    inverse = peer.cov_params().to_numpy()
    errors = np.diag(inverse - inverse @ removed @ inverse) ** 0.5
    assert_allclose(fit.bse[peer.params.index], errors, rtol=0.02)


@pytest.mark.parametrize("estimator", ["ipw", "offset"])
def test_a_model_of_the_matched_variable_alone_is_the_cohorts(wilms, estimator):
    design = tp.CaseControl.draw(wilms, "event", cases=200, match="stage", balanced=True, rng=2)
    fit = logistic("event ~ C(stage)", wilms, design, estimator=estimator)
    assert_same(fit, logistic("event ~ C(stage)", wilms))
    assert_allclose(fit.predict(wilms), wilms.groupby("stage")["event"].transform("mean"))
    assert_allclose(fit.fittedvalues.dropna(), fit.predict(wilms)[design.sampled])


def test_offset_fit_under_any_design_drawn_on_the_outcome(wilms):
    design = case_cohort(wilms)
    expected = logistic(LOGISTIC, wilms, design, estimator="offset")
    assert "local_unfavorable" in expected.notes[0]
    for same in (
        tp.Stratified(wilms, design.sampled, ["event", "local_unfavorable"]),
        tp.CaseControl(wilms, "event", design.sampled, "local_unfavorable"),
    ):
        assert_same(logistic(LOGISTIC, wilms, same, estimator="offset"), expected)
    flipped = logistic(f"I(1 - event) ~ {TERMS}", wilms, design, estimator="offset")
    assert_allclose(flipped.params, -expected.params)


@pytest.mark.parametrize("estimator", ["ipw", "offset"])
def test_bootstrap_agrees_with_the_design_variance(wilms, estimator):
    model = tp.GLM.from_formula(LOGISTIC, *measured(wilms), family="binomial", estimator=estimator)
    bootstrap = model.fit("bootstrap", replicates=400, rng=1, progress=False)
    assert_allclose(bootstrap.bse, model.fit().bse, rtol=0.12)


def test_rows_of_one_subject_are_a_cluster(wilms):
    halves = pd.concat(
        [wilms.assign(time=wilms["time"] / 2, event=event) for event in (0, wilms["event"])],
        ignore_index=True,
    )
    formula = MODELS["poisson"][0]
    split = tp.GLM.from_formula(
        formula, halves, case_cohort(halves), family="poisson", estimator="ipw"
    ).fit()
    assert_matches_r(split, "poisson")
    assert_same(
        tp.GLM.from_formula(formula, halves, family="poisson", id="id").fit(),
        tp.GLM.from_formula(formula, wilms, family="poisson").fit("robust"),
    )


def test_a_subset_is_a_domain(wilms):
    data, design = measured(wilms)
    part = logistic("event ~ age", data, design, subset="advanced", estimator="ipw")
    whole = logistic("event ~ 0 + C(advanced) + C(advanced):age", data, design, estimator="ipw")
    assert_allclose(part.params, whole.params.iloc[[1, 3]])
    assert_allclose(part.bse, whole.bse.iloc[[1, 3]])


@pytest.mark.parametrize("dummy", [False, True])
def test_marginal_effects_match_statsmodels(wilms, dummy):
    peer = smf.logit(LOGISTIC, wilms).fit(disp=0).get_margeff(dummy=dummy)
    fit = logistic(LOGISTIC, wilms)
    for own in (fit, tp.GLM(wilms["event"], fit.model.exog, "binomial").fit()):
        effects = own.get_margeff(dummy=dummy)
        assert_allclose(effects.summary_frame(), peer.summary_frame(), 1e-6, 1e-9)
    assert "Marginal effects" in str(effects.summary())


def test_marginal_effects_follow_interactions_and_the_weights(wilms):
    data, design = measured(wilms)
    formula = "event ~ unfavorable * age + I(age**2) + C(stage)"
    fit = logistic(formula, data, design)
    sample, weights = data[design.sampled], design.weights[design.sampled]

    def effects(params):
        b, risk = pd.Series(params, fit.params.index), expit(fit.model.exog @ params)
        slope = b["age"] + 2 * b.filter(like="**").iloc[0] * sample["age"]
        slope += b["unfavorable:age"] * sample["unfavorable"]
        at = [expit(x @ params) for x in staged]
        return np.column_stack([slope * risk * (1 - risk), at[1] - at[0]])

    staged = [fit.profiles(sample.assign(stage=stage)).covariates.exog for stage in (1, 4)]
    params = fit.params.to_numpy()
    estimate = weights @ effects(params) / weights.sum()
    gradient = approx_fprime(params, lambda p: weights @ effects(p) / weights.sum(), centered=True)
    influence = (effects(params) - estimate) / weights.sum() + fit.influence.to_numpy() @ gradient.T
    table = fit.get_margeff().summary_frame().loc[["age", "stage: 4 vs 1"]]
    assert_allclose(table["dy/dx"], estimate, rtol=1e-6)
    assert_allclose(table["std err"] ** 2, np.diag(design.covariance(influence)), rtol=1e-5)


@pytest.mark.parametrize("key", MODELS | OTHERS)
def test_exact_marginal_effects_equal_the_differenced_ones(wilms, key):
    formula, family = (MODELS | OTHERS)[key]
    data, design = measured(wilms)
    data["âge y"] = data["age"]
    name = "age" if "age" in formula.split() else "advanced"
    exact, differenced = (
        tp.GLM.from_formula(text, data, design, family=family).fit().get_margeff().summary_frame()
        for text in (
            formula.replace(" age", " `âge y`"),
            formula.replace(f" {name}", f" I({name})"),
        )
    )
    assert_allclose(exact.iloc[:, :2], differenced.iloc[:, :2], rtol=1e-5)


def test_marginal_effect_through_a_spline(wilms):
    spline, cubic = (
        logistic(f"event ~ {terms}", wilms).get_margeff()
        for terms in ("bs(age, df=3)", "age + I(age**2) + I(age**3)")
    )
    assert_allclose(spline.summary_frame(), cubic.summary_frame(), rtol=1e-4, atol=1e-9)


@pytest.mark.parametrize("term", ["I(age > 5)", "I(1.0 * (age > 5))"])
def test_a_step_has_no_marginal_effect(wilms, term):
    fit = logistic(f"event ~ advanced + {term}", wilms)
    with pytest.raises(ValueError, match="steps with 'age'"):
        fit.get_margeff()
    assert fit.get_margeff(variables="advanced").margeff > 0
