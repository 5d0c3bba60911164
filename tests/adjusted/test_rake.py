"""Raking on imputed influence."""

import pickle

import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm
from numpy.testing import assert_allclose

import twophase as tp
from tests.glm.wilms import COX, TERMS, R, assert_matches_r, assert_same, case_cohort, measured

IMPUTE = "unfavorable ~ local_unfavorable + advanced + age + event"


def raked(data, design, formula=COX, impute=IMPUTE, **options):
    return tp.rake(tp.CoxPH.from_formula(formula, data, design, **options).fit(), impute)


@pytest.mark.usefixtures("surveys_residuals")
def test_matches_survey(wilms):
    data, design = measured(wilms)
    assert_matches_r(raked(data, design, estimator="ipw"), "raked", errors=2e-4)
    fit = tp.GLM.from_formula(
        f"event ~ {TERMS}", data, design, family="binomial", estimator="ipw"
    ).fit()
    assert_matches_r(tp.rake(fit, impute=IMPUTE), "raked_logistic", errors=2e-4)


@pytest.mark.usefixtures("surveys_residuals")
def test_a_small_sample_is_raked_together(wilms, monkeypatch):
    monkeypatch.setattr("twophase.raking.rake._SUBJECTS_PER_AUXILIARY", 100)
    assert_matches_r(raked(*measured(wilms), estimator="ipw"), "raked_together", errors=2e-4)


def test_a_category_that_no_sampled_control_has(wilms):
    data, design = measured(wilms)
    data["rare"] = (data["id"] % 60 == 0) & ((data["event"] == 1) | ~design.sampled)
    data["rare"] &= (data["event"] == 1) | (data["id"] % 600 == 0)
    fit = raked(data, design, f"{COX} + rare")
    assert "events" in fit.design.names
    assert np.isfinite(fit.bse).all()


def test_cases_with_failed_assays_are_raked_apart(wilms):
    data, design = measured(wilms)
    design = design.adjust_for_nonresponse(data, data["id"] % 7 > 0)
    weights = raked(data, design).design.weights
    assert_allclose(weights.groupby(data["event"]).sum(), [3457, 571])
    assert weights[(data["event"] == 1) & design.sampled].nunique() > 100


def test_probabilities_that_are_known_only_in_the_sample(wilms):
    whole = tp.Bernoulli.draw(wilms, (0.2 + wilms["age"] / 60).mask(wilms["event"] == 1, 1), rng=1)
    partly = tp.Bernoulli(wilms, whole.sampled, whole.probabilities.where(whole.sampled))
    assert_same(raked(wilms, partly), raked(wilms, whole))


def test_the_gain_reaches_risks_and_measures(wilms):
    weighted = tp.CoxPH.from_formula(COX, *measured(wilms)).fit()
    fit = pickle.loads(pickle.dumps(tp.rake(weighted, IMPUTE)))
    full = tp.CoxPH.from_formula(COX, wilms).fit("robust")
    closed = (weighted.bse - fit.bse) / (weighted.bse - full.bse)
    assert (closed[["advanced", "age"]] > 0.35).all()
    assert (fit.bse < R["raked_textbook"]["bse"]).all()
    assert_allclose(fit.design.weights[wilms["event"] == 1], 1, rtol=1e-6)
    children = pd.DataFrame({"unfavorable": 0, "advanced": [0, 1], "age": [1, 9]})
    after, before = (f.absolute_risk(children, 1826) for f in (fit, weighted))
    assert (after["se"] / after["risk"] < 0.95 * before["se"] / before["risk"]).all()
    after, before = (tp.evaluate(f, times=[1826])["concordance"].bse for f in (fit, weighted))
    assert after < 0.95 * before


SAME = {
    "filled outside": lambda d: d.fillna({"unfavorable": 7}),
    "shuffled": lambda d: d.sample(frac=1, random_state=1).reset_index(drop=True),
    "empty rows": lambda d: d.reindex(range(-2, len(d) + 2)),
    "yes and no": lambda d: d.assign(unfavorable=d["unfavorable"].map({0: "no", 1: " Yes"})),
    "nullable": lambda d: d.astype({"unfavorable": "boolean"}),
    "categorical": lambda d: d.assign(unfavorable=pd.Categorical(d["unfavorable"], [0, 1, 2])),
    "arrow": lambda d: d.convert_dtypes(dtype_backend="pyarrow"),
}


@pytest.mark.parametrize("change", SAME)
def test_same_result(wilms, change):
    data, design = measured(wilms)
    changed = SAME[change](data)
    before = changed.copy()
    assert_same(raked(changed, design), raked(data, design), rtol=1e-6)
    pd.testing.assert_frame_equal(changed, before)


def test_split_follow_up(wilms):
    impute = "unfavorable ~ local_unfavorable + age"
    early = wilms.assign(entry=0, time=wilms["time"] / 2, event=0)
    rows = pd.concat([early, wilms.assign(entry=early["time"])], ignore_index=True)
    split = raked(*measured(rows), COX.replace("(time", "(entry, time"), impute)
    assert_same(split, raked(*measured(wilms), impute=impute), rtol=1e-6)


def test_a_prediction_from_the_models_own_covariates_still_helps_them(wilms):
    data, design = measured(wilms)
    data["marker"] = data["unfavorable"] + np.sin(data["id"])
    formula = "Surv(time, event) ~ marker + advanced + age"
    weighted = tp.CoxPH.from_formula(formula, data, design).fit()
    for impute in ("marker ~ advanced + age", "marker ~ 1"):
        assert tp.rake(weighted, impute).bse["advanced"] < 0.85 * weighted.bse["advanced"]


@pytest.mark.parametrize("outcome", ["event", "Surv(time, event)"])
def test_a_prediction_that_gives_the_outcome_away(wilms, outcome):
    data, design = measured(wilms)
    data["marker"] = data["unfavorable"] + np.sin(data["id"])
    model, options = (tp.GLM, {"family": "binomial"}) if outcome == "event" else (tp.CoxPH, {})
    fit = model.from_formula(f"{outcome} ~ marker + advanced + age", data, design, **options).fit()
    assert (
        tp.rake(fit, "marker ~ advanced + age + event").bse["advanced"] < 0.8 * fit.bse["advanced"]
    )


def test_the_scale_of_a_covariate_does_not_matter(wilms):
    data, design = measured(wilms)
    expected = raked(data, design)
    for age in (data["age"] + 2000, data["age"] * 1e6, data["age"] * 1e-6):
        assert_allclose(raked(data.assign(age=age), design).tvalues, expected.tvalues, rtol=1e-5)


@pytest.mark.parametrize(
    ("formula", "family"),
    [
        (f"event ~ {TERMS}", sm.families.Binomial(sm.families.links.Log())),
        ("event ~ unfavorable + advanced + bs(age, df=4)", "gaussian"),
        ("event ~ advanced + center(age) * unfavorable + offset(np.log(time))", "poisson"),
    ],
)
def test_other_families_and_learnt_terms(wilms, formula, family):
    fit = tp.GLM.from_formula(formula, *measured(wilms), family=family).fit()
    assert tp.rake(fit, IMPUTE).bse["advanced"] < 0.9 * fit.bse["advanced"]


@pytest.mark.parametrize("outcome", ["event", "Surv(time, event)"])
def test_separation_in_one_term_spares_the_gain(wilms, outcome):
    data, design = measured(wilms)
    data["rare"] = (data["id"] % 40 == 0) & (data["event"] == 0)
    model, options = (tp.GLM, {"family": "binomial"}) if outcome == "event" else (tp.CoxPH, {})
    with pytest.warns(tp.SeparationWarning):
        fit = model.from_formula(f"{outcome} ~ {TERMS} + rare", data, design, **options).fit()
    with pytest.warns(tp.SeparationWarning):
        assert tp.rake(fit, IMPUTE).bse["advanced"] < 0.9 * fit.bse["advanced"]


def test_a_perfect_predictor_gives_the_cohorts_fit(wilms):
    design = case_cohort(wilms)
    data = wilms.assign(
        marker=np.exp(wilms["age"] / 4).where(design.sampled),
        grade=wilms["stage"].where(design.sampled),
    )
    formula = "Surv(time, event) ~ np.log(marker) + C(grade)"
    inside = data["age"].between(*data["age"][design.sampled].agg(["min", "max"]))
    impute = ["np.log(marker) ~ age", "grade ~ C(stage)"]
    fit = raked(data, design, formula, impute, subset=inside)
    full = tp.CoxPH.from_formula("Surv(time, event) ~ I(age / 4) + C(stage)", wilms[inside])
    full = full.fit("robust")
    assert (np.abs(fit.params.array - full.params.array) < 0.2 * full.bse).all()
    assert_allclose(fit.bse, full.bse, rtol=0.1)


def test_after_failed_assays(wilms):
    data, design = measured(wilms)
    data["unfavorable"] = data["unfavorable"].mask(data["id"] % 7 == 0)
    design = design.adjust_for_nonresponse(data, data["unfavorable"].notna())
    fit = raked(data, design)
    assert fit.design.parent is design
    bootstrap = fit.model.fit("bootstrap", replicates=300, rng=1, progress=False)
    assert_allclose(bootstrap.bse, fit.bse, rtol=0.13)


def test_longitudinal():
    from tests.contract.cases.marginalized import CASES

    case = next(case for case in CASES if case.options.get("estimator") == "wl")
    data = case.data()
    data["flag"] = data["x"] > 0
    for terms, impute in [("x + z", "x ~ z"), ("flag + z", "flag ~ group")]:
        weighted = case.fit(terms, data)
        fit = tp.rake(weighted, impute)
        assert fit.bse["z"] < 0.95 * weighted.bse["z"]
        assert (np.abs(fit.params - weighted.params) < 2.5 * weighted.bse).all()


@pytest.mark.parametrize(
    ("impute", "message"),
    [
        ((), "'unfavorable' is missing for 2,874 subjects.*impute="),
        ("~ age", "one expensive column left"),
        ("stage ~ age", "it has 'stage'"),
        ("unfavorable ~ other", "'other' is missing in 2,874 rows"),
        ([IMPUTE, "age ~ unfavorable"], "predicts from the expensive"),
    ],
)
def test_formula_errors(wilms, impute, message):
    data, design = measured(wilms)
    with pytest.raises(ValueError, match=message):
        raked(data.assign(other=data["unfavorable"]), design, impute=impute)


@pytest.mark.parametrize("code", [0, -99, "no"])
def test_an_expensive_column_that_is_filled_and_not_imputed(wilms, code):
    data, design = measured(wilms)
    marker = data["unfavorable"].map({0: "no", 1: "yes"}) if code == "no" else data["unfavorable"]
    with pytest.raises(ValueError, match=r"'unfavorable' is .* outside the sample.*impute="):
        raked(data.assign(unfavorable=marker.fillna(code)), design, impute=())


def test_fits_that_cannot_be_raked(wilms):
    data, design = measured(wilms)
    with pytest.raises(ValueError, match="needs the whole cohort"):
        raked(data.dropna(), design)
    with pytest.raises(ValueError, match="estimator='weighted'"):
        raked(data, design, estimator="borgan-ii")
    with pytest.raises(ValueError, match="design="):
        raked(wilms, None)
    with pytest.raises(TypeError, match="results"):
        tp.rake(design, IMPUTE)


def test_refuses_a_subset_that_is_known_only_in_the_sample(wilms):
    data, design = measured(wilms)
    with pytest.raises(ValueError, match="subset= to be known for the whole cohort"):
        raked(data, design, subset=(data["unfavorable"] == 1) | design.sampled & (data["age"] > 3))
    assert raked(data, design, subset=data["age"] > 3).converged


def test_refuses_a_marker_that_the_formula_fills_in(wilms):
    data, design = measured(wilms)
    with pytest.raises(ValueError, match="'unfavorable' is missing for everyone outside"):
        raked(data, design, "Surv(time, event) ~ I(unfavorable.fillna(0)) + age", ())
    with pytest.raises(ValueError, match="'unfavorable' is missing for everyone outside"):
        design.calibrate("~ I(unfavorable.fillna(0))", data)
