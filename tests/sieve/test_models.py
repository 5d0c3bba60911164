"""The sieve models against TwoPhaseReg, plain EM and the full cohort."""

import json
from pathlib import Path

import numpy as np
import pandas as pd
import patsy
import pytest
import statsmodels.api as sm
from numpy.testing import assert_allclose
from scipy import stats

import twophase as tp
from tests.imputation.cohorts import single
from tests.sieve import cohorts
from tests.sieve.oracle import Oracle

DATA = Path(__file__).parent / "data"
REFERENCE = json.loads((DATA / "sieve.json").read_text())
SURV = "Surv(time, event) ~ "
WILMS = SURV + "unfavorable + advanced + age"


def small(size=160):
    data = cohorts.cohort(3, 6, size=size)
    rng = np.random.default_rng(4)
    data["time"] = rng.exponential(np.exp(-0.5 * data["x"] - 0.3 * data["z1"])).round(2) + 0.01
    data["event"] = 1 * (rng.random(size) < 0.6)
    data["entry"] = (data["time"] * rng.random(size) * data["z4"]).round(3)
    data["grade"] = rng.choice(["low", "mid", "high"], size)
    data["bin"] = pd.qcut(data["z1"], 3, labels=False)
    measured = rng.random(size) < 0.4 + 0.2 * data["event"]
    return data.assign(x=data["x"].where(measured), grade=data["grade"].where(measured))


@pytest.mark.parametrize("name", REFERENCE)
def test_matches_two_phase_reg(name):
    data, expected = pd.read_csv(DATA / f"{name}.csv"), pd.DataFrame(REFERENCE[name])
    options = {"expensive": "x", "sieve": "C(zbin)"}
    if "cox" in name:
        model = tp.SieveCoxPH.from_formula(SURV + "x + z + w", data, **options)
        arrays = tp.SieveCoxPH(
            data["time"], data[["x", "z", "w"]], data["event"], expensive="x", sieve=data["zbin"]
        )
    else:
        family = sm.families.Binomial() if "logistic" in name else sm.families.Gaussian()
        model = tp.SieveGLM.from_formula("y ~ x + z + w", data, family=family, **options)
        exog, basis = sm.add_constant(data[["x", "z", "w"]].to_numpy()), np.eye(5)[data["zbin"]]
        arrays = tp.SieveGLM(data["y"].to_numpy(), exog, family, expensive=1, sieve=basis)
    for fit in (model.fit(), arrays.fit()):
        assert_allclose(fit.params, expected["params"], atol=1e-6)
        assert_allclose(fit.bse, expected["bse"], rtol=0.02)


@pytest.mark.parametrize(
    ("terms", "expensive", "sieve"),
    [
        ("x * z1 + I(x**2) + z4:np.exp(x / 2)", ["x"], "C(bin)"),
        ("x + C(grade) * z4 + z1", ["x", "grade"], "bs(z1, df=3)"),
        ("bs(x, df=3) + C(bin):x:z2", ["x"], "C(z4) + bs(z1, df=2, degree=1)"),
    ],
)
def test_formulas_equal_plain_em(terms, expensive, sieve):
    data = small()
    formula = f"Surv(entry, time, event) ~ {terms} + strata(z5) + offset(0.2 * z3)"
    fit = tp.SieveCoxPH.from_formula(formula, data, expensive=expensive, sieve=sieve).fit()

    support = data[expensive].dropna()
    pairs = data.drop(columns=expensive).merge(support, how="cross")
    x = patsy.dmatrix(terms, pairs, return_type="dataframe")[fit.params.index].to_numpy()
    basis = patsy.dmatrix(
        "0 + "
        + sieve.replace(" + ", ":")
        .replace("df=3", "df=4, include_intercept=True")
        .replace("df=2", "df=3, include_intercept=True"),
        data,
    )
    oracle = Oracle(
        "cox",
        data["event"].to_numpy(),
        x.reshape(len(data), len(support), -1),
        np.where(data["x"].notna(), data["x"].notna().cumsum() - 1, -1),
        np.asarray(basis),
        offset=0.2 * data["z3"].to_numpy(),
        exit=data["time"].round(6).to_numpy(),
        entry=data["entry"].to_numpy(),
        strata=data["z5"].to_numpy(),
    )
    oracle.maximise()
    assert_allclose(fit.params, oracle.theta, atol=1e-5)
    at_the_end = fit.baseline_cumulative_hazard([100]).iloc[0]
    assert_allclose(
        at_the_end, np.bincount(oracle.slots[:, 0].astype(int), oracle.scale), rtol=1e-4
    )


def test_with_everyone_measured_it_is_the_ordinary_fit(wilms):
    wilms["entry"] = np.floor(wilms["time"] * (wilms["id"] % 4) / 8)
    formula = "Surv(entry, time, event) ~ unfavorable * age + strata(advanced)"
    fit = tp.SieveCoxPH.from_formula(formula, wilms, expensive="unfavorable").fit()
    plain = tp.CoxPH.from_formula(formula, wilms, ties="breslow").fit()
    assert_allclose(fit.params, plain.params, rtol=1e-5)
    assert_allclose(fit.cov_params(), plain.cov_params(), rtol=1e-5)
    risks = [each.absolute_risk(wilms.head(8), [400, 1826], start=100) for each in (fit, plain)]
    assert_allclose(*risks, rtol=1e-4)
    smaller = tp.CoxPH.from_formula(formula.replace("*", "+"), wilms, ties="breslow").fit()
    assert_allclose(fit.lr_test("unfavorable:age"), plain.compare_lr_test(smaller), rtol=1e-5)


def test_profile_likelihood_and_ratio_tests():
    data = small()
    large, reduced = (
        tp.SieveGLM.from_formula(f"y ~ {terms}", data, expensive="x", sieve="C(bin)").fit()
        for terms in ("x + z1 + C(bin)", "x + z1")
    )
    assert_allclose(large.lr_test("C(bin)"), large.compare_lr_test(reduced), rtol=1e-6)
    model, step = reduced.model, np.array([0, 1e-3, 0])
    assert model.loglike(reduced.params) == pytest.approx(reduced.llf)
    assert_allclose(np.linalg.inv(-model.hessian(reduced.params)), reduced.cov_params(), rtol=1e-4)
    away = reduced.params + 0.05
    slope = (model.loglike(away + step) - model.loglike(away - step)) / 2e-3
    assert model.score(away)[1] == pytest.approx(slope, rel=1e-4)
    with pytest.raises(ValueError, match="intercept"):
        large.lr_test("Intercept")


def test_ratio_test_of_default_fits_keeps_one_sieve():
    data = cohorts.cohort(1, 1, size=1500).assign(proxy=lambda d: d["x"] + np.sin(d["id"]))
    design = cohorts.draw("case-cohort", data, 1)
    large, reduced = (
        tp.SieveCoxPH.from_formula(SURV + terms, data, design, expensive="x").fit()
        for terms in ("x + z1 + proxy", "x + z1")
    )
    assert large.llf - reduced.llf > 50  # the proxy predicts the marker, not the outcome
    statistic, _, degrees = large.compare_lr_test(reduced)
    assert degrees == 1
    assert statistic == pytest.approx(large.tvalues["proxy"] ** 2, abs=0.1)


@pytest.mark.parametrize("kind", ["stratified", "residuals", "fitted", "goodness of fit"])
def test_wilms_sampled_by_local_histology_agrees_with_the_cohort(wilms, kind):
    working = tp.CoxPH.from_formula(SURV + "local_unfavorable + advanced + age", wilms).fit()
    design = {
        "stratified": lambda: tp.CaseCohort(wilms, "event", "subcohort", "local_unfavorable"),
        "residuals": lambda: tp.ResidualExtremes.draw(wilms, working.resid_martingale, 1000, rng=1),
        "fitted": lambda: tp.ResidualExtremes.draw(
            wilms, working, 1000, "local_unfavorable", rng=1
        ),
        "goodness of fit": lambda: tp.GoodnessOfFit.draw(wilms, "event", working, "time", rng=1),
    }[kind]()
    options = {"auxiliary": "local_unfavorable"} if kind == "residuals" else {}
    fit = tp.SieveCoxPH.from_formula(WILMS, wilms, design, expensive="unfavorable", **options).fit()
    assert_allclose(fit.params, tp.CoxPH.from_formula(WILMS, wilms).fit().params, atol=0.15)
    text = " ".join(str(fit.summary()).split())
    assert "Censoring is assumed independent of unfavorable" in text
    assert "The outcome is assumed independent of" in text


def test_a_hidden_selection_variable_is_refused_until_it_is_named(wilms):
    chance = np.where(wilms["local_unfavorable"], 1.0, np.where(wilms["event"], 0.6, 0.1))
    design = tp.Bernoulli.draw(wilms.assign(p=chance), "p", rng=1)
    with pytest.raises(ValueError, match="auxiliary="):
        tp.SieveCoxPH.from_formula(WILMS, wilms, design, expensive="unfavorable").fit()
    fit = tp.SieveCoxPH.from_formula(
        WILMS, wilms, design, expensive="unfavorable", auxiliary="local_unfavorable"
    ).fit()
    assert fit.params["unfavorable"] == pytest.approx(1.594, abs=0.15)


@pytest.mark.parametrize("kind", ["event", "copy of event", "time", "own risk", "probability"])
def test_the_default_never_conditions_on_the_outcome(kind):
    data = cohorts.cohort(2, 1, size=1500)
    risk = -np.expm1(-0.007 * data["time"] * np.exp(0.5 * data["z1"]))
    early = (data["time"] < 3).rename("early")
    design = {
        "event": lambda: tp.Stratified.draw(data, {0: 200, 1: 80}, "event", rng=1),
        "copy of event": lambda: tp.Stratified.draw(
            data, {0: 200, 1: 80}, data["event"] == 1, rng=1
        ),
        "time": lambda: tp.Stratified.draw(data, 400, early, rng=1),
        "own risk": lambda: tp.GoodnessOfFit.draw(data, "event", risk, rng=1),
        "probability": lambda: tp.Bernoulli.draw(data, 0.2 + 0.7 * data["event"], rng=1),
    }[kind]()
    fit = tp.SieveCoxPH.from_formula(SURV + "x + z1", data, design, expensive="x").fit()
    assert fit.facts["Sieve"] == "default, given z1"


def test_tails_of_a_continuous_outcome_are_not_conditioned_on():
    data = cohorts.cohort(2, 1, size=1000)
    data["tail"] = pd.qcut(data["y"], [0, 0.1, 0.9, 1], labels=False)
    design = tp.Stratified.draw(data, {0: 90, 1: 60, 2: 90}, "tail", rng=1)
    fit = tp.SieveGLM.from_formula("y ~ x + z1", data, design, expensive="x").fit()
    assert fit.facts["Sieve"] == "default, given z1"
    assert abs(fit.params["x"] - 0.5) < 3 * fit.bse["x"]


@pytest.mark.parametrize(("outcome", "family"), [("y", "gaussian"), ("case", "binomial")])
def test_the_variables_behind_a_column_of_residuals_are_asked_for(outcome, family):
    data = cohorts.cohort(2, 1, size=1500).assign(proxy=lambda d: d["x"] + np.sin(d["id"]))
    working = tp.GLM.from_formula(f"{outcome} ~ z1 + proxy", data, family=family).fit()

    def fit(residual, **options):
        design = tp.ResidualExtremes.draw(data, residual, 300, bands=1, rng=1)
        options |= {"expensive": "x", "family": family}
        return tp.SieveGLM.from_formula(f"{outcome} ~ x + z1", data, design, **options).fit()

    with pytest.raises(ValueError, match="Name those variables in auxiliary="):
        fit(working.resid_response)
    declared = fit(working.resid_response, auxiliary="proxy")
    # The two sieves are of different variables that span the same space.
    assert ((declared.params - fit(working).params).abs() < 0.01 * declared.bse).all()


def test_entry_and_strata_are_conditions_and_independent_removes_them():
    formula = "Surv(entry, time, event) ~ x + z1 * z2 + strata(z5)"
    model = tp.SieveCoxPH.from_formula(formula, small(), expensive="x")
    assert model.sieve_name == "default, given z1, z2, z1:z2, strata(z5), entry time"
    fewer = model.rebuild(independent=["z2", "z5"])
    assert fewer.sieve_name == "default, given z1, entry time"
    assert "Declared independent" in str(fewer.fit().summary())


def test_the_default_grows_where_the_marker_curves():
    data = cohorts.cohort(1, 1, marker="curved", size=3000)
    design = cohorts.draw("case-cohort", data, 1, size=900)
    fit = tp.SieveCoxPH.from_formula(SURV + "x + z1", data, design, expensive="x").fit()
    assert any("The sieve grew by" in note for note in fit.notes)


def test_empty_bins_are_merged_with_a_neighbour():
    data = small()
    data["fine"] = np.where(data["x"].isna() & (data["z1"] > 1), 3, data["bin"])
    fine, coarse = (
        tp.SieveCoxPH.from_formula(SURV + "x + z1", data, expensive="x", sieve=sieve).fit()
        for sieve in ("C(fine)", "C(bin)")
    )
    assert_allclose(fine.params, coarse.params)
    assert any("Merged with a neighbour: 1 function" in note for note in fine.notes)


def test_the_weighted_check_sees_censoring_that_depends_on_the_marker():
    data = cohorts.cohort(1, 1, size=8000)
    lost = np.random.default_rng(2).exponential(8 * np.exp(-1.5 * data["x"]))
    biased = data.assign(
        time=np.minimum(data["time"], lost), event=data["event"] * (data["time"] < lost)
    )
    for frame, is_valid in ((data, True), (biased, False)):
        design = tp.CaseCohort.draw(frame, "event", size=800, rng=1)
        fit = tp.SieveCoxPH.from_formula(
            SURV + "center(x) + z1", frame, design, expensive="x"
        ).fit()
        table = fit.compare_with_weighted()
        weighted = tp.CoxPH.from_formula(SURV + "x + z1", frame, design, ties="breslow").fit()
        assert_allclose(
            table[["weighted", "weighted_se"]].T, [weighted.params, weighted.bse], rtol=1e-6
        )
        assert (table["pvalue"].iloc[0] > 0.01) == is_valid
        assert_allclose(table["pvalue"], 2 * stats.norm.sf(table["difference"].abs() / table["se"]))


def test_subset_and_evaluation(wilms):
    design = tp.CaseCohort(wilms, "event", "subcohort", id="id")
    model = tp.SieveCoxPH.from_formula(WILMS, wilms, design, expensive="unfavorable")
    part = model.rebuild(subset=wilms["study"] == 4).fit()
    blanked = wilms.assign(unfavorable=wilms["unfavorable"].where(design.sampled)).query(
        "study == 4"
    )
    alone = tp.SieveCoxPH.from_formula(WILMS, blanked, expensive="unfavorable").fit()
    assert_allclose(part.params, alone.params)
    weighted = tp.CoxPH.from_formula(
        WILMS, wilms, design, ties="breslow", subset=wilms["study"] == 4
    )
    assert_allclose(part.compare_with_weighted()["weighted_se"], weighted.fit().bse, rtol=1e-6)


def test_bands_of_the_covariates_are_not_conditioned_on(wilms):
    working = tp.GLM.from_formula("event ~ C(stage) + age", wilms, family="binomial").fit()
    bands = pd.qcut(working.predict(), 6, labels=False).rename("band")
    for residual, strata in [
        (working, bands),
        (working.resid_response, bands),
        (working, (wilms["age"] > 3).rename("older")),
    ]:
        design = tp.ResidualExtremes.draw(wilms, residual, 600, [strata, "study"], rng=1)
        formula = "event ~ unfavorable + C(stage) + age"
        model = tp.SieveGLM.from_formula(
            formula, wilms, design, expensive="unfavorable", family="binomial"
        )
        assert model.sieve_name == "default, given C(stage), age, study"


def test_a_continuous_selection_variable_is_not_taken_for_bands():
    data = cohorts.cohort(1, 6, size=1000)
    design = tp.NestedCaseControl.draw(data, "time", "event", caliper={"z3": 0.5}, rng=1)
    model = tp.SieveCoxPH.from_formula(SURV + "x + z1", data, design, expensive="x")
    assert model.sieve_name == "default, given z1, z3"


def test_an_auxiliary_that_affects_the_outcome_is_reported():
    data = cohorts.cohort(1, 6, size=2000)
    design = tp.Stratified.draw(data, 300, rng=1)
    model = tp.SieveGLM.from_formula("y ~ x + z2", data, design, expensive="x", auxiliary="z1")
    with pytest.warns(tp.SieveWarning, match=r"model lacks \(z1;"):
        fit = model.fit()
    weighted = tp.GLM.from_formula("y ~ x + z2", data, design).fit().params["x"]
    assert any(f"gives x {weighted:.4g}" in note for note in fit.notes)
    assert "model lacks" in fit.diagnose().concerns[0]


def test_a_missing_curve_warns_only_where_it_misleads_the_sieve():
    data = cohorts.cohort(1, 1, marker="curved", size=3000)
    data["y"] += 0.4 * data["z1"] ** 2
    few, most = (tp.Stratified.draw(data, size, rng=1) for size in (300, 2950))

    def fit(terms, design, **options):
        return tp.SieveGLM.from_formula(
            f"y ~ {terms}", data, design, expensive="x", **options
        ).fit()

    full = tp.GLM.from_formula("y ~ x + z1", data).fit().params["x"]
    with pytest.warns(tp.SieveWarning, match="errors are not normal"):  # the curve skews them
        unchecked = fit("x + z1", few, sieve="bs(z1, df=6)")
    assert unchecked.params["x"] - full > 3 * unchecked.bse["x"]
    with pytest.warns(tp.SieveWarning, match=r"model lacks \(.*curve.* z1"):
        fit("x + z1", few)
    mended = fit("x + z1 + I(z1**2)", few)
    assert abs(mended.params["x"] - 0.5) < 3 * mended.bse["x"]
    # The curve confounds the full cohort's estimate too, and that is not the sieve's doing.
    nearly_full = fit("x + z1", most)
    assert abs(nearly_full.params["x"] - full) < nearly_full.bse["x"] < (full - 0.5) / 5
    assert any("the model lacks" in note for note in nearly_full.notes)


def test_cases_and_controls_that_do_not_overlap_are_refused(wilms):
    wilms["marker"] = 1 * (np.random.default_rng(0).random(len(wilms)) < 0.2)
    working = tp.GLM.from_formula("event ~ C(stage) + age", wilms, family="binomial").fit()

    def fit(bands, **options):
        design = tp.ResidualExtremes.draw(wilms, working, 400, bands=bands, rng=1)
        formula, options = "event ~ marker + C(stage) + age", {"family": "binomial", **options}
        return tp.SieveGLM.from_formula(formula, wilms, design, expensive="marker", **options).fit()

    with pytest.raises(ValueError, match="hardly overlap"):
        fit(1)
    for valid in (fit(None), fit(1, independent=["stage", "age"])):
        assert abs(valid.params["marker"]) < 3 * valid.bse["marker"] < 0.9


def test_a_sample_drawn_on_another_endpoint():
    data = cohorts.cohort(1, 1, effect=1.0, size=4000)
    data["other"] = data["case"] * (1 - data["event"])
    data["either"] = data["case"] | data["event"]
    data["early"] = data["event"] * (data["time"] < 6)

    def fit(drawn_on, **options):
        design = tp.CaseCohort.draw(data, drawn_on, size=400, rng=1)
        formula = SURV + "x + z1"
        return tp.SieveCoxPH.from_formula(formula, data, design, expensive="x", **options).fit()

    full = tp.CoxPH.from_formula(SURV + "x + z1", data).fit()
    for drawn_on, given in (("case", "z1, case"), ("early", "z1")):
        own = fit(drawn_on)
        assert own.facts["Sieve"] == f"default, given {given}"
        assert (abs(own.params - full.params) < 2.5 * own.bse).all()
    for drawn_on in ("other", "either"):
        with pytest.raises(ValueError, match="contains or excludes"):
            fit(drawn_on)
    vouched = fit("either", auxiliary=[])
    assert vouched.conf_int().loc["x", 1] < full.params["x"]  # the bias that the refusal prevents

    working = tp.GLM.from_formula("y ~ z1", data).fit()
    design = tp.ResidualExtremes.draw(data, working, 400, rng=1)
    with pytest.raises(ValueError, match="Selection used the working model's residual"):
        tp.SieveCoxPH.from_formula(SURV + "x + z1", data, design, expensive="x").fit()


def test_competing_risks_of_a_fully_measured_cohort_have_the_cox_models_errors():
    data = single(400).assign(died=lambda d: (d["event"] == 0) & (d["id"] % 3 == 0))
    formulas = "Surv(time, event) ~ x + z", "Surv(time, died) ~ x"
    sieves = [tp.SieveCoxPH.from_formula(own, data, expensive="x").fit() for own in formulas]
    plain = [tp.CoxPH.from_formula(own, data, ties="breslow").fit() for own in formulas]
    expected = plain[0].absolute_risk(data.head(3), [3, 7], competing=plain[1])
    for other in (sieves[1], plain[1]):
        assert_allclose(
            sieves[0].absolute_risk(data.head(3), [3, 7], competing=other), expected, rtol=1e-4
        )


def test_a_sampled_sieve_risk_keeps_its_error_beside_a_negligible_competing_event():
    data = single(3000).assign(died=lambda d: (d["event"] == 0) & (d["id"] % 300 == 0))
    design = tp.CaseCohort(data, "event", "sub", id="id")
    fit = tp.SieveCoxPH.from_formula("Surv(time, event) ~ x + z", data, design, expensive="x").fit()
    death = tp.CoxPH.from_formula("Surv(time, died) ~ 1", data).fit()
    alone, shared = (fit.absolute_risk(data.head(3), 7, competing=own) for own in (None, death))
    assert_allclose(shared["se"], alone["se"], rtol=0.1)
