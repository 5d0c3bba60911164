"""Pooled results against Rubin's rules, worked from fits to the completed data sets."""

import pickle
from functools import cache

import numpy as np
import pandas as pd
import pytest
import statsmodels.formula.api as smf
from numpy.testing import assert_allclose
from scipy import stats

import twophase as tp
from tests.imputation.cohorts import complete, imputing, study
from twophase.missing.pooling.rubin import Pooled

COUNT = 5
CASES = {
    "cox": ("cox", "x * z + strata(site)", "x ~ w", {"ties": "breslow"}),
    "logistic": ("logistic", "x + I(x**2) + grade * z", ["x ~ w", "grade ~ w"], {}),
    "linear": ("linear", "carrier * site", "carrier ~ w", {}),
    "visits": ("visits", "x * within(dose)", "x ~ w", {}),
    "visits, binary": ("visits", "carrier * visit", "carrier ~ w", {"latent": "~ 1"}),
}
PROFILES = pd.DataFrame({"x": [-1, 0.5], "z": [0, 1.0], "site": ["north", "south"]})


@cache
def pooled_and_each(name, cov_type="nonrobust"):
    kind, terms, impute, options = CASES[name]
    fit = imputing(kind, terms, *study(kind, 500), impute, **options).fit(
        COUNT, rng=1, cov_type=cov_type
    )
    each = [complete(kind, terms, fit.completed(n), **options).fit(cov_type) for n in range(COUNT)]
    return fit, each


def rubin(estimates, variances, complete_degrees):
    within, between = np.mean(variances, axis=0), np.var(estimates, axis=0, ddof=1)
    total = within + (1 + 1 / COUNT) * between
    share = 1 - within / total
    observed = (complete_degrees + 1) / (complete_degrees + 3) * complete_degrees * (1 - share)
    degrees = 1 / (share**2 / (COUNT - 1) + 1 / observed)
    increase = total / within - 1
    missing = (increase + 2 / (degrees + 3)) / (increase + 1)
    return np.mean(estimates, axis=0), np.sqrt(total), degrees, missing, np.sqrt(between / COUNT)


@pytest.mark.parametrize("cov_type", ["nonrobust", "robust"])
@pytest.mark.parametrize("name", CASES)
def test_rubins_rules(name, cov_type):
    fit, each = pooled_and_each(name, cov_type)
    size = fit.facts["Events"] if name == "cox" else 500
    estimates, variances = [own.params for own in each], [own.bse**2 for own in each]
    mean, error, degrees, missing, noise = rubin(estimates, variances, size - len(fit.params))
    # The longitudinal fit stops within 1e-4 of its maximum, and takes the information there.
    rtol = 2e-3 if name.startswith("visits") else 1e-6
    assert_allclose(fit.estimates, estimates, atol=1e-5)
    assert_allclose([fit.params, fit.bse, fit.df], [mean, error, degrees], rtol, 1e-5)
    assert_allclose([fit.fmi, fit.mcse], [missing, noise], rtol, 1e-5)
    assert_allclose(fit.pvalues, 2 * stats.t.sf(np.abs(mean / error), degrees), rtol, 1e-4)
    assert_allclose(fit.conf_int()[1], mean + stats.t.isf(0.025, degrees) * error, rtol, 1e-4)


def test_a_contrast_has_its_own_degrees_of_freedom():
    fit, each = pooled_and_each("cox")
    tests = [own.t_test("x + x:z") for own in each]
    estimates, variances = [t.effect.item() for t in tests], [t.sd.item() ** 2 for t in tests]
    mean, error, degrees, *_ = rubin(estimates, variances, fit.df_resid)
    expected = 2 * stats.t.sf(abs(mean / error), degrees)
    assert_allclose(fit.t_test("x + x:z").pvalue, expected, rtol=1e-5)
    assert_allclose(fit.wald_test("x + x:z = 0").pvalue, expected, rtol=1e-5)
    assert_allclose(fit.t_test("x, z").pvalue, fit.pvalues[["x", "z"]])
    assert_allclose(fit.wald_test_terms().table["pvalue"], fit.pvalues)


@pytest.mark.parametrize("missing", [[0.8, 0.8, 0.8], [0.9, 0.4, 0.01]])
def test_a_joint_test_holds_its_level_with_few_imputations(missing):
    rng, rejected, count = np.random.default_rng(1), 0, 2000
    between = np.sqrt(missing)
    for _ in range(count):
        estimates = rng.standard_normal(3) + between * rng.standard_normal((20, 3))
        pooled, mean = Pooled(estimates, np.diag(1 - between**2), 1e6), estimates.mean(axis=0)
        statistic = mean @ np.linalg.solve(pooled.total, mean) / 3
        rejected += stats.f.sf(statistic, 3, pooled.hotelling(np.eye(3))[0]) < 0.05
    assert 0.035 < rejected / count < 0.065


@pytest.mark.parametrize("cov_type", ["nonrobust", "robust"])
def test_risks_are_pooled_on_the_log_cumulative_hazard(cov_type):
    fit, each = pooled_and_each("cox", cov_type)
    tables = [own.cumulative_hazard(PROFILES, [4, 7], start=1) for own in each]
    logs = [np.log(table["hazard"]) for table in tables]
    mean, error, *_ = rubin(logs, [(t["se"] / t["hazard"]) ** 2 for t in tables], 100)
    risks = fit.absolute_risk(PROFILES, [4, 7], start=1)
    # Each jump of the baseline is pooled on the log scale, and not their sum.
    assert_allclose(np.log(-np.log1p(-risks["risk"])), mean, atol=1e-3)
    hazards = fit.cumulative_hazard(PROFILES, [4, 7], start=1)
    assert_allclose(hazards["se"] / hazards["hazard"], error, rtol=1e-5)
    assert ((risks["lower"] < risks["risk"]) & (risks["risk"] < risks["upper"])).all()


def test_predicted_probabilities_have_the_pooled_error():
    fit, each = pooled_and_each("logistic")
    rows = PROFILES.assign(grade="ii")
    parts = [own.get_prediction(rows, which="linear").summary_frame() for own in each]
    mean, error, *_ = rubin([p.iloc[:, 0] for p in parts], [p.iloc[:, 1] ** 2 for p in parts], 100)
    found = fit.get_prediction(rows, which="linear").summary_frame()
    assert_allclose(found.iloc[:, :2].T, [mean, error], rtol=1e-5)


@pytest.mark.parametrize("name", ["logistic", "visits"])
def test_completed_data_keeps_everything_that_was_known(name):
    (fit, each), (data, design) = pooled_and_each(name), study(CASES[name][0], 500)
    first = fit.completed(0)
    pd.testing.assert_frame_equal(
        first.drop(columns=["x", "grade"]), data.drop(columns=["x", "grade"])
    )
    assert (first == data)[design.sampled].all(axis=None)
    assert (first["x"] != data["x"])[~design.sampled].all()
    assert (first.groupby("id")["x"].nunique() == 1).all()
    long = fit.completed_long()
    assert long["imputation"].value_counts().tolist() == [len(data)] * COUNT
    assert_allclose(long["x"][long["imputation"] == 3], fit.completed(3)["x"])
    assert_allclose([own.params for own in fit.fits()], [own.params for own in each], atol=1e-5)
    with pytest.raises(ValueError, match="numbered 0 to 4"):
        fit.completed(COUNT)
    with pytest.raises(ValueError, match="already has a column 'z'"):
        fit.completed_long("z")


def test_the_default_number_follows_the_missing_information():
    data, design = study("linear")
    much = imputing("linear", "x + z", data, design, "x ~ 1")
    fit = much.fit(rng=1)
    assert 0 <= fit.imputations - 100 * much.chain.missing_fraction.max() < 5
    assert fit.imputations > 50
    assert (fit.mcse < 0.125 * fit.bse).all()
    little = imputing("linear", "x + z", data.assign(x=data["x"].mask(data["id"] % 20 == 0)))
    assert little.fit(rng=1).imputations == 20


@pytest.mark.parametrize("name", ["cox", "visits, binary"])
def test_any_number_of_workers_gives_the_same_result(name):
    fit, _ = pooled_and_each(name)
    shared = fit.model.fit(COUNT, rng=1, n_jobs=2)
    pd.testing.assert_frame_equal(shared.estimates, fit.estimates, check_exact=True)
    assert not np.allclose(fit.model.fit(COUNT, rng=2).params, fit.params)


def test_progress_is_shown_on_request(capsys):
    model = pooled_and_each("linear")[0].model
    model.fit(3, rng=1, progress=True)
    assert "imputations: 100%" in capsys.readouterr().err
    model.fit(3, rng=1, progress=False)
    assert not capsys.readouterr().err


@pytest.mark.parametrize("name", CASES)
def test_a_saved_fit_keeps_its_imputations_and_can_draw_them_again(name):
    fit, _ = pooled_and_each(name)
    loaded = pickle.loads(pickle.dumps(fit))
    pd.testing.assert_frame_equal(loaded.completed(2), fit.completed(2)[loaded.model.frame.columns])
    assert_allclose(loaded.model.fit(COUNT, rng=1).params, fit.params, atol=1e-9)
    loaded.remove_data()
    pd.testing.assert_frame_equal(loaded.imputation_frame(), fit.imputation_frame())
    with pytest.raises(ValueError, match="remove_data"):
        loaded.completed(0)


def test_pooled_results_have_no_influence_values():
    fit, _ = pooled_and_each("cox")
    with pytest.raises(ValueError, match="each completed fit has its own"):
        _ = fit.influence
    assert isinstance(fit._results, tp.PooledCoxPHResults)


@pytest.mark.parametrize("other", ["pooled", "cheap"])
def test_competing_risks_follow_rubins_rules_on_the_log_risk(other):
    fit, each = pooled_and_each("cox")
    data, design = study("cox", 500)
    data["died"] = (data["event"] == 0) & (data["id"] % 3 == 0)
    if other == "cheap":
        death = tp.CoxPH.from_formula("Surv(time, died) ~ z", data).fit()
        deaths = [death] * COUNT
    else:
        formula = "Surv(time, died) ~ x + z"
        model = tp.MultipleImputation(formula, data, design, model=tp.CoxPH, impute="x ~ w")
        death = model.fit(COUNT, rng=2)
        deaths = [tp.CoxPH.from_formula(formula, death.completed(n)).fit() for n in range(COUNT)]
    pairs = zip(each, deaths, strict=True)
    tables = [one.absolute_risk(PROFILES, [4, 7], competing=two) for one, two in pairs]
    logs, variances = (
        [np.log(t["risk"]) for t in tables],
        [(t["se"] / t["risk"]) ** 2 for t in tables],
    )
    mean, error, *_ = rubin(logs, variances, 100)
    found = fit.absolute_risk(PROFILES, [4, 7], competing=death)
    assert_allclose(np.log(found["risk"]), mean, atol=5e-3)
    assert_allclose(found["se"] / found["risk"], error, rtol=1e-5)
    assert ((found["lower"] < found["risk"]) & (found["risk"] < found["upper"])).all()
    assert death.absolute_risk(PROFILES, 5, competing=fit)["se"].gt(0).all()
    with pytest.raises(ValueError, match="have the event of two of the fits"):
        fit.absolute_risk(PROFILES, 5, competing=each[0])


@pytest.mark.parametrize("name", CASES)
def test_pool_gives_what_imputation_does(name):
    fit, each = pooled_and_each(name)
    found = pickle.loads(pickle.dumps(tp.pool(iter(each))))
    rtol = 2e-3 if name.startswith("visits") else 1e-6
    assert_allclose(found.summary_frame(), fit.summary_frame(), 10 * rtol, 1e-4)
    assert_allclose(found.imputation_frame(), fit.imputation_frame(), rtol, 1e-5)
    pvalues = (own.wald_test_terms().table["pvalue"].astype(float) for own in (found, fit))
    assert_allclose(*pvalues, 10 * rtol, 1e-4)
    assert "Rubin's rules on 5 imputations" in str(found.summary())
    rows = fit.completed(0).head(9)
    assert_allclose(found.predict(rows), fit.predict(rows), atol=1e-4)
    if name == "cox":
        assert_allclose(*(own.absolute_risk(PROFILES, [4, 7]) for own in (found, fit)), rtol=1e-5)
    assert each[0].influence.shape[1] == len(found.params)  # the fits keep their data


def test_pool_takes_statsmodels_fits():
    fit, _ = pooled_and_each("linear")
    each = [smf.ols("y ~ carrier * site", fit.completed(n)).fit() for n in range(COUNT)]
    found = tp.pool(each)
    expected = rubin([own.params for own in each], [own.bse**2 for own in each], each[0].df_resid)
    assert_allclose([found.params, found.bse, found.df, found.fmi, found.mcse], expected)
    assert list(found.params.index) == list(each[0].params.index)
    assert "OLS, pooled" in str(pickle.loads(pickle.dumps(found)).summary())
    with pytest.raises(ValueError, match="Only twophase's own fits"):
        found.predict(fit.completed(0))
    cox = pooled_and_each("cox")[0]
    frames = [cox.completed(n) for n in range(COUNT)]
    theirs = tp.pool(smf.phreg("time ~ x + z", d, status=d["event"]).fit() for d in frames)
    ours = tp.pool(complete("cox", "x + z", d).fit() for d in frames)
    assert_allclose([theirs.params, theirs.bse], [ours.params, ours.bse], rtol=1e-5)
    assert_allclose(theirs.df, ours.df, rtol=1e-4)


def test_pool_tests_a_statsmodels_category_as_one_term():
    fit = pooled_and_each("cox")[0]
    pooled = tp.pool(smf.ols("y ~ x + grade", fit.completed(n)).fit() for n in range(3))
    joint = pooled.wald_test("grade[T.ii] = 0, grade[T.iii] = 0")
    assert_allclose(pooled.wald_test_terms().table.loc["grade", "pvalue"], joint.pvalue)


def test_pool_keeps_each_terms_degrees_of_freedom_under_a_design():
    data, design = study("cox")
    one = tp.CoxPH.from_formula("Surv(time, event) ~ x + z", data, design).fit()
    found = tp.pool([one] * 3)
    assert_allclose([found.params, found.bse], [one.params, one.bse])
    assert_allclose(found.df, np.minimum(one.df, found.df_resid), atol=2)


def test_pool_predicts_only_if_the_terms_are_the_same():
    fit, _ = pooled_and_each("cox")
    frames = [fit.completed(n) for n in range(COUNT)]
    same = tp.pool(complete("cox", "x + bs(z, df=3)", d).fit() for d in frames)
    assert same.absolute_risk(PROFILES, 5)["se"].gt(0).all()
    found = tp.pool(complete("cox", "scale(x) + z", d).fit() for d in frames)
    assert "its own centres, knots or cuts in 'scale(x)'" in " ".join(found.notes)
    with pytest.raises(ValueError, match="Write the numbers into the formula"):
        found.absolute_risk(PROFILES, 5)


def test_pool_refuses_what_is_not_one_model():
    fit, each = pooled_and_each("cox")
    other = complete("cox", "x + z", fit.completed(0)).fit()
    for fits, message in [
        (each[0], "a list of fits"),
        (each[:1], "two or more"),
        ([each[0], other], "differ in their coefficients"),
        (
            [other, complete("cox", "x + z + strata(grade)", fit.completed(1)).fit()],
            "their formula",
        ),
        (
            [other, complete("cox", "x + z", fit.completed(1), design=fit.design).fit()],
            "their design",
        ),
        (
            [other, complete("cox", "x + z", fit.completed(1)[::2]).fit()],
            "not of the same subjects",
        ),
        ([fit, fit], "fit 0 is a PooledCoxPHResults"),
        ([each[0], each[0].params], "fit 1 is a Series"),
    ]:
        with pytest.raises((TypeError, ValueError), match=message):
            tp.pool(fits)
