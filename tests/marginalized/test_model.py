import copy

import numpy as np
import pandas as pd
import pytest
import statsmodels.formula.api as smf
from numpy.testing import assert_allclose
from scipy import stats
from scipy.special import expit
from statsmodels.tools.numdiff import approx_fprime

import twophase as tp
from tests.marginalized.helpers import FORMULA, assert_same_fit, cohort, declare, model
from twophase._numerics.small_sample import RowCurvature, bias_step
from twophase.datasets import LUNG_FORMULA, LUNG_PARAMS, lung_cohort

SPLIT = "y ~ snp * within(smk) + between(smk)"


def simulated(params, subjects=300, visits=4, seed=0, **options):
    subject = np.repeat(np.arange(subjects), visits)
    data = pd.DataFrame({"id": subject, "visit": np.tile(np.arange(visits), subjects)})
    data["x"] = subject % 2
    return data.assign(y=model(data, formula="~ x", **options).simulate(params, rng=seed))


def test_without_dependence_it_is_logistic_regression():
    data = cohort()
    fit = model(formula=FORMULA + " + offset(bmi)", transition=None, latent=None, visit=None).fit()
    plain = smf.logit(FORMULA, data, offset=data["bmi"]).fit(disp=False)
    assert_same_fit(fit, plain)
    assert_allclose(fit.llf, plain.llf)
    expected = plain.get_prediction(data, offset=data["bmi"]).summary_frame()
    assert_allclose(fit.get_prediction(data).summary_frame(), expected, rtol=1e-5)
    assert_allclose(fit.get_prediction().summary_frame(), expected, rtol=1e-5)


@pytest.mark.parametrize("estimator", ["acml", "wl"])
def test_derivatives(estimator):
    built = model(None, declare(cohort()), estimator=estimator, transition="~ age", latent="~ smk")
    fit = built.fit()
    away = fit.params.to_numpy() + 0.1
    assert_allclose(built.loglike(fit.params), fit.objective)
    assert_allclose(built.score(fit.params), 0, atol=1e-4)
    assert_allclose(built.loglikeobs(away).sum(), built.loglike(away))
    assert_allclose(
        built.score_obs(away), approx_fprime(away, built.loglikeobs, centered=True), atol=1e-5
    )
    assert_allclose(built.hessian(away), approx_fprime(away, built.score, centered=True), atol=2e-3)
    bread, scores = np.linalg.inv(-built.hessian(fit.params)), built.score_obs(fit.params)
    sandwich = np.sqrt(np.diag(bread @ scores.T @ scores @ bread))
    assert_allclose(built.fit("robust").bse, sandwich, rtol=1e-3)
    assert_allclose(
        np.sqrt(np.diag(fit.design.covariance(fit.influence.to_numpy()))), sandwich, rtol=1e-3
    )


def test_an_offset_moves_its_coefficient():
    plain, moved = model().fit(), model(formula=FORMULA + " + offset(30 * age)").fit()
    assert_allclose(moved.params + 30 * (moved.params.index == "age"), plain.params, atol=1e-6)


def test_within_and_between():
    data = cohort().sample(frac=1, random_state=0)
    mean = data.groupby("id")["smk"].transform("mean")
    by_hand = model(data.assign(b=mean, w=data["smk"] - mean), formula="y ~ snp * w + b").fit()
    data["smk"] = data["smk"].map({0: "No", 1: " yes"})
    fit = model(data, formula=SPLIT).fit()
    assert_same_fit(fit, by_hand)
    assert_allclose(fit.predict(data[::-1]), by_hand.predict()[::-1])
    contrast = fit.t_test("within(smk) + snp:within(smk)")
    assert_allclose(contrast.effect, by_hand.params[["w", "snp:w"]].sum())
    assert_allclose(contrast.sd, by_hand.t_test("w + snp:w").sd)
    with pytest.raises(ValueError, match="must have the column that id= named"):
        fit.predict(data.drop(columns="id"))
    with pytest.raises(ValueError, match=r"'within\(age\)' is constant"):
        model(formula="y ~ within(age)").fit()


def test_the_gap_since_the_previous_visit():
    data = cohort().sample(frac=0.8, random_state=0).sort_index()
    data["elapsed"] = data.groupby("id")["visit"].diff()
    fit = model(data.sample(frac=1, random_state=0), transition="~ log(gap)").fit()
    assert_same_fit(fit, model(data, transition="~ log(elapsed)").fit())
    assert "gamma_log(gap)" in fit.wald_test_terms().table.index
    skipped, intervals = (data["elapsed"] > 1).sum(), data["elapsed"].count()
    assert f"{skipped} of {intervals} intervals skip a visit" in str(fit.summary())
    irregular = data.assign(visit=data["visit"] + data["id"] / 7)
    assert f"{skipped} of {intervals} intervals exceed" in str(model(irregular).fit().summary())


def test_fitting_recovers_simulated_dependence():
    truth = {
        "Intercept": -0.5,
        "x": 0.5,
        "gamma": 1.5,
        "gamma_x": -1,
        "log_sigma": 0,
        "log_sigma_x": 0.8,
    }
    options = {"transition": "~ x", "latent": "~ x"}
    data = simulated(dict(reversed(truth.items())), 3000, 6, **options)
    fit = model(data, formula="y ~ x", **options).fit()
    assert (np.abs(fit.params - pd.Series(truth)) < 3.5 * fit.bse).all()
    assert_allclose(fit.simulate(rng=1).groupby(data["x"]).mean(), expit([-0.5, 0]), atol=0.04)
    with pytest.raises(ValueError, match="Intercept, x, gamma"):
        fit.model.simulate({"x": 1})
    with pytest.raises(ValueError, match="can only simulate"):
        model(data, formula="~ x").fit()


def test_equal_probabilities_correct_nothing():
    data = cohort()
    design = tp.ResponsePattern.draw(data, "id", "y", probabilities=(0.5, 0.5, 0.5), rng=0)
    plain = model(data[design.sampled])
    assert_same_fit(model(data, design).fit(), plain.fit())
    assert_same_fit(model(data, design, estimator="wl").fit(), plain.fit("robust"))


def test_the_weighted_default_of_single_visits_is_the_penalised_logistic_fit():
    data = cohort().groupby("id", as_index=False).last()
    design = tp.CaseControl.draw(data, "y", cases=60, id="id", rng=0)
    options = {"transition": None, "latent": None}
    fit = tp.MarginalizedTransition.from_formula("y ~ cigs", data, design, **options).fit()
    plain = tp.GLM.from_formula("y ~ cigs", data, design, family="binomial", estimator="ipw").fit()
    x, weights, mean = (
        plain.model.exog,
        design.sample_weights,
        plain.fittedvalues.dropna().to_numpy(),
    )
    curvature = mean * (1 - mean)
    inverse = np.linalg.inv((x.T * weights * curvature) @ x)
    leverage = weights * curvature * ((x @ inverse) * x).sum(axis=1)
    influence = plain.influence.to_numpy() / np.sqrt(1 - leverage)[:, None]
    rows = RowCurvature(x.T, curvature, weights * curvature * (1 - 2 * mean))
    step = bias_step(influence, inverse, rows, design.phase_two)
    assert_allclose(fit.influence, influence, rtol=1e-3)
    assert_allclose(fit.params - plain.params, step, atol=plain.bse.min() / 1000)


def test_weighting_under_another_design():
    data = cohort()
    design = tp.Stratified.draw(
        data.groupby("id", as_index=False).first(),
        {0: 100, 1: 120},
        strata="female",
        id="id",
        rng=0,
    )
    fit = model(data, design, id=None).fit()
    assert fit.cov_type == "design"
    assert_allclose(fit.cov_params(), design.covariance(fit.influence.to_numpy()))
    data[["sampled", "probability"]] = (
        design.to_frame()
        .set_index("id")
        .loc[data["id"], ["sampled", "probability"]]
        .to_numpy(float)
    )
    independent = model(
        data, tp.Bernoulli(data, "sampled", "probability", id="id"), estimator="wl"
    ).fit()
    assert_same_fit(model(data, design, estimator="wl").fit("robust"), independent)
    with pytest.raises(ValueError, match=r"needs a ResponsePattern.*estimator='weighted'"):
        model(data, design, estimator="acml")
    with pytest.raises(ValueError, match="not valid for a weighted fit"):
        model(data, design).fit("nonrobust")


@pytest.mark.parametrize("estimator", ["acml", "wl"])
def test_bootstrap(estimator):
    built = model(None, declare(cohort()), estimator=estimator, latent=None)
    assert_allclose(
        built.fit("bootstrap", replicates=100, rng=0).bse, built.fit("robust").bse, rtol=0.25
    )


def test_arrays_and_copies_equal_the_formula():
    data = cohort().sample(frac=1, random_state=0).assign(const=1.0)
    design, columns = declare(data), ["const", "snp", "smk", "age"]
    expected = model(data, design, transition="~ female").fit()
    for convert in (np.asarray, lambda values: values):
        fit = tp.MarginalizedTransition(
            convert(data["y"]),
            convert(data[columns]),
            id=convert(data["id"]),
            visit=convert(data["visit"]),
            transition=convert(data[["const", "female"]]),
            design=design,
        ).fit()
        assert_same_fit(fit, expected)
        assert_allclose(fit.predict(convert(data[columns])), expected.predict(data))
    assert_same_fit(expected.model.rebuild(data).fit(), expected)
    assert_allclose(copy.deepcopy(expected).influence, expected.influence, atol=1e-4)


def test_subject_likelihoods_on_other_covariates():
    data, design = cohort(), declare(cohort())
    fit = model(data, design, SPLIT).fit()
    sampled = fit.model.subject_likelihoods(fit.params)
    log_chance = np.log(design.to_frame().set_index("id")["probability"])
    assert_allclose((sampled["loglike"] - sampled["log_ascertainment"] + log_chance).sum(), fit.llf)
    swapped = model(data.assign(snp=1 - data["snp"]), formula=SPLIT)
    everyone = swapped.with_covariates(data).subject_likelihoods(fit.params, design)
    assert len(everyone) == 400
    assert_allclose(everyone.loc[sampled.index], sampled, atol=1e-9)


def test_likelihood_ratio_tests_of_dependence():
    both, no_latent = model().fit(), model(latent=None).fit()
    statistic, pvalue, _ = both.compare_lr_test(model(transition=None).fit())
    assert_allclose(pvalue, stats.chi2.sf(statistic, 1))
    statistic, pvalue, _ = both.compare_lr_test(no_latent)
    assert_allclose(pvalue, stats.chi2.sf(statistic, 1) / 2)
    with pytest.raises(ValueError, match="not identified"):
        model(latent="~ female").fit().compare_lr_test(no_latent)
    with pytest.raises(ValueError, match="nested"):
        model(transition=None).fit().compare_lr_test(model(formula="y ~ 1", latent=None).fit())


def test_sigma_on_the_boundary():
    data = simulated([-0.5, 0.5, 1], latent=None)
    # A last visit that reverses the first leaves no room for long-range dependence.
    data.loc[data["visit"] == 3, "y"] = 1 - data.loc[data["visit"] == 0, "y"].to_numpy()
    with pytest.warns(tp.BoundaryWarning, match="sigma is 0"):
        fit = model(data, formula="y ~ x").fit()
    plain = model(data, formula="y ~ x", latent=None).fit()
    assert fit.on_boundary
    assert fit.converged
    assert_allclose(fit.bse, [*plain.bse, np.nan], rtol=1e-4)
    assert_allclose(fit.t_test("x").sd, plain.bse["x"], rtol=1e-4)
    assert fit.compare_lr_test(plain)[1] > 0.99
    assert "on the boundary" in str(fit.summary())


def test_sigma_without_limit():
    data = cohort()
    data["y"] = data.groupby("id")["y"].transform("first")
    with pytest.warns(tp.BoundaryWarning, match="hardly vary"):
        fit = model(data, formula="y ~ snp", transition=None).fit()
    assert fit.bse.isna().tolist() == [False, False, True]


@pytest.mark.parametrize("estimator", [None, "acml", "wl"])
@pytest.mark.parametrize(("pattern", "members"), [("all", 1), ("none", 3), ("all", 25)])
def test_separation(estimator, pattern, members):
    data, design = cohort(), declare(cohort())
    chosen = data.loc[(design.patterns == pattern) & data["sampled"], "id"].unique()[:members]
    data["rare"] = data["id"].isin(chosen).astype(int)
    with pytest.warns(tp.SeparationWarning, match="'rare'"):
        fit = model(data, estimator and design, FORMULA + " + rare", estimator=estimator).fit()
    assert fit.bse.index[fit.bse.isna()].tolist() == ["rare"]
    assert (np.isnan(fit.get_prediction(data).se_mean) == (data["rare"] == 1)).all()


def test_a_zero_probability_can_leave_parameters_unidentified():
    data = simulated([-0.5, 0.5, 0.5], visits=2, transition=None)
    design = tp.ResponsePattern.draw(data, "id", "y", probabilities=(0, 1, 0))
    with pytest.warns(tp.IdentificationWarning, match="'x'.*no chance of selection"):
        fit = model(data, design, "y ~ x", transition=None).fit()
    assert fit.pvalues.isna().all()
    assert "cannot identify" in str(fit.summary())


def test_two_visits_identify_only_one_kind_of_dependence():
    pairs = model(cohort().query("visit < 2"), formula="y ~ snp")
    with pytest.raises(ValueError, match="Set transition=None or latent=None"):
        pairs.fit()
    assert pairs.rebuild(latent=None).fit().bse.notna().all()


def test_no_convergence():
    with pytest.warns(tp.ConvergenceWarning):
        fit = model().fit(maxiter=1)
    assert not fit.converged
    assert "did not converge" in str(fit.summary())


def test_extreme_predictions():
    fit = model(formula="y ~ offset(age)").fit()
    frame = fit.get_prediction({"age": [-700, 700, np.nan]}).summary_frame()
    assert (frame.iloc[:2] > 0).all(axis=None)
    assert frame.iloc[2].isna().all()


def test_the_generator_follows_the_published_tables():
    data = lung_cohort(39_320, rng=0)
    assert_allclose(data.groupby("visit")["smk"].mean(), [0.76, 0.74, 0.72, 0.71], atol=0.015)
    means = data.groupby("id").mean()
    assert_allclose([(means["y"] == 0).sum(), (means["y"] == 1).sum()], [20_640, 4_640], rtol=0.06)
    assert_allclose(np.percentile(50 + 10 * means["age"], [5, 50, 95]), [37, 49, 58], atol=0.3)
    fit = model(data[data["id"] < 8000], formula=LUNG_FORMULA).fit()
    assert (np.abs(fit.params - pd.Series(LUNG_PARAMS)) < 3.5 * fit.bse).all()
    pd.testing.assert_frame_equal(lung_cohort(9, rng=1), lung_cohort(9, rng=1))
