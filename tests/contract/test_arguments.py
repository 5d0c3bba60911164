"""An argument takes effect or is an error, and a label says what it holds."""

import joblib
import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm
import statsmodels.formula.api as smf
from numpy.testing import assert_allclose, assert_array_equal
from scipy import stats

import twophase as tp
from tests.contract.case import cohort
from tests.contract.cases.cox import case_cohort
from tests.contract.cases.marginalized import LAYOUT, visits
from tests.contract.test_contract import CASES, fitted

SURVIVAL = "Surv(time, event) ~ x + z"
PROFILES = pd.DataFrame({"x": [0.0, 1.0], "z": 0.0})


@pytest.fixture(params=CASES)
def fit(request):
    return fitted(request.param, "default")


@pytest.fixture(scope="module")
def cox():
    return tp.CoxPH.from_formula(SURVIVAL, cohort()).fit()


@pytest.mark.parametrize("name", [name for name in CASES if not name.startswith("imputed")])
def test_bootstrap_arguments_need_a_bootstrap(name):
    model = fitted(name, "default").model
    for keyword, value in {"replicates": 999, "rng": 0, "n_jobs": 2, "progress": True}.items():
        with pytest.raises(ValueError, match=f"{keyword}= would have no effect without cov_type"):
            model.fit(**{keyword: value})


@pytest.mark.parametrize("name", [name for name in CASES if not name.startswith("imputed")])
def test_statsmodels_arguments_and_attributes(name):
    fit = fitted(name, "default")
    for again in (
        fit.model.fit(fit.params),
        fit.model.fit(start_params=fit.params.to_numpy(), method="bfgs", disp=0, full_output=True),
    ):
        assert ((again.params - fit.params).abs() < 0.01 * fit.bse).all()
        assert again.mle_retvals["converged"]
    assert again.mle_settings["optimizer"] == "newton"
    assert (fit.model.df_resid, fit.model.df_model) == (fit.df_resid, fit.df_model)
    with pytest.raises(ValueError, match="method"):
        fit.model.fit(method="guess")


def test_the_sandwich_has_statsmodels_name_too():
    model = tp.GLM.from_formula("event ~ x + z", cohort(), family="binomial")
    peer = smf.logit("event ~ x + z", cohort()).fit(cov_type="HC0", disp=0)
    assert_allclose(model.fit(cov_type="HC0").bse, peer.bse, rtol=1e-6)


@pytest.mark.parametrize("name", CASES)
def test_use_t_chooses_the_normal(name):
    case = CASES[name]
    fit = fitted(name, "default").model.fit(use_t=False, **case.fit_options)
    assert_allclose(fit.pvalues, 2 * stats.norm.sf(fit.tvalues.abs()))
    assert_allclose(fit.conf_int().iloc[:, 1], fit.params + stats.norm.isf(0.025) * fit.bse)
    assert_allclose(fit.t_test(np.eye(len(fit.params))).pvalue, fit.pvalues)
    assert "z" in fit.summary_frame()


def test_the_limits_say_their_scale(fit):
    limits, columns = fit.conf_int(0.1).to_numpy(), ["[0.05", "0.95]"]
    if fit.ratio_name:
        limits, columns = np.exp(limits), ["ratio [0.05", "ratio 0.95]"]
    for table in (fit.summary_frame(0.1), fit.summary2(alpha=0.1).tables[1]):
        assert list(table.columns[-2:]) == columns
        assert_allclose(table[columns], limits)
    assert columns[0] in str(fit.summary(alpha=0.1))


def test_a_model_predicts_from_its_own_columns_alone(fit):
    model, params = fit.model, fit.params
    exog = pd.DataFrame(model.exog, columns=params.index[: model.exog.shape[1]]).dropna().head(9)
    expected = model.predict(params.to_numpy(), exog.to_numpy())
    assert_allclose(model.predict(params[::-1], exog.iloc[:, ::-1]), expected)
    assert_allclose(model.predict(params, exog.iloc[0, ::-1]), expected[0])
    with pytest.raises(ValueError, match="any constant included"):
        model.predict(params, exog.to_numpy()[:, 1:])
    with pytest.raises(ValueError, match=f"params must be {len(params)} numbers"):
        model.predict([*params, 0.0], exog)
    with pytest.raises(ValueError, match="in another place"):
        model.predict(params, exog.iloc[:, 1:].assign(const=1.0))


@pytest.mark.parametrize("name", ["cox", "glm-ipw", "conditional", "sieve-cox", "marginalized"])
def test_a_likelihood_reads_params_by_label(name):
    fit = fitted(name, "default")
    assert_allclose(fit.model.loglike(fit.params[::-1]), fit.model.loglike(fit.params.to_numpy()))
    with pytest.raises(ValueError, match="params must be"):
        fit.model.loglike([0.1])


def test_covariances_and_tests(fit):
    whole, contrast = fit.cov_params().to_numpy(), np.arange(len(fit.params))
    assert fit.cov_params(column=1) == whole[1, 1]
    assert_allclose(fit.cov_params(column=[2, 1]), whole[[2, 1]][:, [2, 1]])
    assert fit.cov_params(contrast) == pytest.approx(contrast @ whole @ contrast)
    with pytest.raises(ValueError, match="scale= is not available"):
        fit.cov_params(scale=4)
    with pytest.raises(ValueError, match="not both"):
        fit.f_test("x = 0", cov_p=whole, invcov=np.eye(1))
    assert fit.wald_test_terms(combine_terms="group").table.index[-1] == "group"
    pairs = fit.t_test_pairwise("C(group)", alpha=0.2).result_frame
    limits = pairs.loc["b-a", ["Conf. Int. Low", "Conf. Int. Upp."]].astype(float)
    assert_allclose(limits, fit.conf_int(0.2).loc["C(group)[T.b]"])


def renderings(report):
    return [str(report), report.as_html(), report.as_latex(), report.as_csv()]


def test_what_is_added_to_a_summary_is_shown(fit):
    report = fit.summary2()
    report.add_title("Table two")
    report.add_dict({"Assay": "ELISA"})
    report.add_df(pd.DataFrame({"drift": [0.123456]}, ["<plate>"]), float_format="%.5f")
    report.tables[1] = report.tables[1].rename(index={"x": "marker"})
    for text in renderings(report):
        assert all(part in text for part in ("Table two", "ELISA", "0.12346", "marker"))
    assert "&lt;plate&gt;" in report.as_html()
    report = fit.summary()
    report.add_table_2cols(fit, "Laboratory", [("Assay:", ["ELISA"])], [("Plates:", ["14"])])
    for text in renderings(report):
        assert all(part in text for part in ("Laboratory", "ELISA"))
    names = [f"term {number}" for number in range(len(fit.params))]
    assert "C(group)" not in str(fit.summary(xname=names)).partition("std err")[2]


def test_the_settings_of_an_added_table(cox):
    report, table = cox.summary2(), pd.DataFrame({"a": "p", "heading": ["q", "long"]}, ["r0", "r1"])
    report.add_df(table, index=False, header=False, align="l")
    assert "\np,q\np,long\n" in report.as_csv()
    assert r"\begin{tabular}{ll}" in report.as_latex()
    assert "q   \n" in str(report)


@pytest.mark.parametrize("estimator", ["self-prentice", "borgan-i"])
def test_efron_is_refused_where_ties_are_breslows(estimator):
    data = cohort()
    options = {"design": case_cohort(data), "estimator": estimator}
    model = tp.CoxPH.from_formula(SURVIVAL, data, **options)
    assert model.fit().facts["Ties"] == "Breslow"
    assert_array_equal(model.rebuild(ties="breslow").fit().params, model.fit().params)
    assert model.rebuild(estimator="ipw").ties == "efron"
    with pytest.raises(ValueError, match="ties='efron' is not available"):
        model.rebuild(ties="efron")
    with pytest.raises(ValueError, match="ties='efron' is not available"):
        tp.CoxPH(data["time"], data["x"], data["event"], ties="efron", **options)


def test_a_probit_link_is_the_normal_one():
    family = sm.families.Binomial(sm.families.links.Probit(dbn=stats.logistic))
    with pytest.raises(ValueError, match=r"Probit\(dbn=\)"):
        tp.GLM.from_formula("event ~ x", cohort(), family=family)


def test_arguments_that_need_another(cox):
    data = cohort()
    with pytest.raises(ValueError, match="rng= would have no effect without simultaneous=True"):
        tp.kaplan_meier(data, "time", "event").to_frame(rng=1)
    with pytest.raises(ValueError, match="alpha= would have no effect without intervals=True"):
        cox.absolute_risk(PROFILES, 5, alpha=0.1, intervals=False)
    with pytest.raises(ValueError, match="2 labels, one for each profile"):
        cox.plot_risk(PROFILES, labels=["both"])
    with pytest.raises(ValueError, match="id= would have no effect without a design"):
        tp.SieveGLM(data["y"], data["x"], expensive="x", id=data["id"])
    make = tp.MarginalizedTransition.from_formula
    with pytest.raises(ValueError, match="'acml' needs a ResponsePattern design"):
        make("y ~ x", visits(), estimator="acml", **LAYOUT)
    with pytest.raises(ValueError, match="grid_level= is for the random intercept"):
        make("y ~ x", visits(), latent=None, grid_level=3, **LAYOUT)


LOG = sm.families.links.Log()
DISPERSED = {
    "gamma": sm.families.Gamma(LOG),
    "inverse Gaussian": sm.families.InverseGaussian(LOG),
    "Tweedie": sm.families.Tweedie(LOG, var_power=1.5),
    "Gaussian, log link": sm.families.Gaussian(LOG),
}


@pytest.mark.parametrize("name", DISPERSED)
def test_likelihood_ratios_take_the_larger_models_dispersion(name):
    data, family = cohort().assign(y=lambda frame: np.exp(frame["y"] / 3)), DISPERSED[name]
    formulas = "y ~ x + z", "y ~ x"
    large, small = (tp.GLM.from_formula(text, data, family=family).fit() for text in formulas)
    peer, smaller = (smf.glm(text, data, family=family).fit(tol=1e-12) for text in formulas)
    assert_allclose(large.llnull, peer.llnull, 1e-6)
    assert_allclose(large.llr, 2 * (peer.llf - peer.llnull), 1e-6)
    expected = (smaller.deviance - peer.deviance) / peer.scale
    assert_allclose(large.compare_lr_test(small)[0], expected, 1e-6)


def test_a_linear_models_likelihood_ratio_is_that_of_least_squares():
    fit, null = tp.GLM.from_formula("y ~ x", cohort()).fit(), smf.ols("y ~ 1", cohort()).fit()
    assert_allclose(fit.llnull, null.llf)


@pytest.mark.parametrize("name", ["cox", "cox-weighted", "conditional", "sieve-cox", "imputed-cox"])
@pytest.mark.parametrize("sign", [1, -1])
def test_a_baseline_that_no_number_can_hold(name, sign):
    data = CASES[name].data()
    fit = CASES[name].fit("x + year", data.assign(year=2000 + sign * data["z"] / 10))
    with pytest.raises(ValueError, match=r"'year' is near 2,000 in the data\. Centre it"):
        fit.baseline_cumulative_hazard()
    assert 0 < fit.cumulative_hazard({"x": 0, "year": 2000}, 5)["hazard"].item() < 1


def test_a_small_baseline_is_given():
    fit = tp.CoxPH.from_formula("Surv(time, event) ~ I(2000 + 10 * z)", cohort()).fit()
    expected = fit.cumulative_hazard({"z": -200}, [0, 5])["hazard"]
    assert 0 < expected.iloc[1] < 1e-20
    assert_allclose(fit.baseline_cumulative_hazard([0, 5]), expected)


@pytest.mark.parametrize("curve", [tp.kaplan_meier, tp.cumulative_incidence])
@pytest.mark.parametrize("weighted", [False, True])
def test_a_curve_that_has_ended_has_no_interval(curve, weighted):
    data = cohort()
    data.loc[0, ["time", "event"]] = 11.0, 1
    curves = curve(data, "time", "event", design=case_cohort(data) if weighted else None)
    table = curves.to_frame([9, 11, 12])
    assert table[curves.name].tolist()[1:] == [curves.name == "risk"] * 2
    assert table[["se", "lower", "upper"]].isna().sum(axis=1).tolist() == [0, 3, 3]


@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
@pytest.mark.parametrize("workers", [1, 2], ids=["one worker", "two workers"])
def test_a_backend_that_returns_only_lists(cox, workers):
    imputer = CASES["imputed-logistic"].fit("x + z").model

    def replicates():
        bootstrap = cox.model.fit("bootstrap", replicates=70, rng=1, progress=False).bootstrap
        return [*bootstrap.params.ravel(), *imputer.fit(3, rng=1, progress=False).params]

    expected = replicates()
    with joblib.parallel_config("multiprocessing", n_jobs=workers):
        assert_array_equal(replicates(), expected)


def test_the_test_against_an_intercept_counts_a_constant_however_it_is_written(wilms):
    def fit(terms):
        return tp.GLM.from_formula(f"event ~ {terms}", wilms, family="binomial").fit()

    assert_allclose(fit("0 + C(study)").llr_pvalue, fit("C(study)").llr_pvalue)
    with pytest.raises(ValueError, match="not nested"):
        _ = fit("0 + age").llr_pvalue
