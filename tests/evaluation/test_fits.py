"""Evaluating fitted models: every kind of fit and design, and cross-validation."""

import pickle
from functools import partial

import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm
from numpy.testing import assert_allclose
from pandas.testing import assert_frame_equal

import twophase as tp
from tests.evaluation.cohorts import SURVIVAL, cox, logistic, small

DATA = small(700).assign(entry=lambda frame: frame["entry"] * (frame["time"] < 15))
DATA["event"] *= DATA["time"] <= 3
CASE_COHORT = tp.CaseCohort.draw(DATA, "event", fraction=0.4, strata="group", id="id", rng=1)
NESTED = tp.NestedCaseControl.draw(DATA, "time", "event", controls_per_case=2, id="id", rng=1)
MATCHED = tp.NestedCaseControl.draw(DATA, "time", "event", match="group", id="id", rng=1)
DESIGNS = {
    "none": None,
    "case-cohort": CASE_COHORT,
    "nested": NESTED,
    "case-control": tp.CaseControl.draw(DATA, "event", match="group", id="id", rng=1),
    "bernoulli": tp.Bernoulli(DATA, "sampled", "chance", id="id"),
    "calibrated": CASE_COHORT.calibrate("~ z + event", DATA),
    "nonresponse": CASE_COHORT.adjust_for_nonresponse(DATA, "sampled"),
}
FORMULA = "Surv(time, event) ~ x + z"


def measured(design):
    return DATA if design is None else DATA.assign(x=DATA["x"].where(design.sampled))


def conditional(data, design, **options):
    return tp.ConditionalLogit.from_formula(FORMULA, data, design, **options).fit()


def sieve(data, design):
    return tp.SieveCoxPH.from_formula(FORMULA, data, design, expensive="x", sieve="C(group)").fit()


def sieve_logistic(data, design):
    options = {"expensive": "x", "sieve": "C(group)", "family": "binomial"}
    return tp.SieveGLM.from_formula("event ~ x + z", data, design, **options).fit()


def imputed(data, design, formula=FORMULA, model=tp.CoxPH, **options):
    pooled = tp.MultipleImputation(formula, data, design, model=model, impute="x ~ z", **options)
    return pooled.fit(imputations=3, rng=1)


FITS = {f"{f.__name__}, {n}": (f, d) for f in (cox, logistic) for n, d in DESIGNS.items()} | {
    "borgan": (lambda *given: cox(*given, estimator="borgan-i"), CASE_COHORT),
    "strata": (lambda *given: cox(*given, "x + z + strata(group)"), CASE_COHORT),
    "raked": (lambda *given: tp.rake(cox(*given), "x ~ z"), CASE_COHORT),
    "offset": (lambda *given: logistic(*given, estimator="offset"), DESIGNS["case-control"]),
    "langholz-borgan": (conditional, NESTED),
    "langholz-borgan, matched": (conditional, MATCHED),
    "sieve": (sieve, CASE_COHORT),
    "sieve, logistic": (sieve_logistic, CASE_COHORT),
    "imputed": (imputed, CASE_COHORT),
    "imputed, logistic": (
        lambda *given: imputed(*given, "event ~ x + z", tp.GLM, family="binomial"),
        CASE_COHORT,
    ),
}


@pytest.mark.parametrize("name", FITS)
def test_a_fit_gives_the_measures_of_its_own_predictions(name):
    make, design = FITS[name]
    fit = make(measured(design), design)
    if hasattr(fit, "absolute_risk"):
        risk = fit.absolute_risk(DATA, 3, intervals=False)["risk"]
        times, suffix, shared = 3, " at 3", {"at": 3, **SURVIVAL}
    else:
        risk, times, suffix, shared = fit.predict(DATA), None, "", {"outcome": "event"}
    shared["design"] = design if name != "raked" else fit.design
    apparent = tp.evaluate(fit, times)
    pairs = {
        "brier": tp.brier_score(DATA, risk=risk, **shared),
        "auc": tp.roc(DATA, score=risk, **shared).auc,
    }
    for label, expected in pairs.items():
        found = apparent[label + suffix]
        assert_allclose([found.estimate, found.bse], [expected.estimate, expected.bse], rtol=1e-8)
    assert "calibration_slope" not in apparent

    validated = tp.evaluate(fit, times, cv=3, rng=1)
    assert validated["calibration_slope"].estimate == pytest.approx(1, abs=0.2)
    assert validated["observed_to_expected" + suffix].estimate == pytest.approx(1, abs=0.1)
    assert_frame_equal(pickle.loads(pickle.dumps(validated)).to_frame(), validated.to_frame())


def test_each_fold_is_predicted_by_a_fit_to_the_others():
    terms = "x + cr(z, df=3)"
    evaluation = tp.evaluate(cox(DATA, CASE_COHORT, terms), 3, cv=3, rng=2)
    found, slopes = evaluation.predictions, []
    assert found["fold"].notna().equals(CASE_COHORT.sampled.rename("fold"))
    for fold, held_out in found.groupby("fold"):
        training = cox(DATA, CASE_COHORT, terms, subset=found["fold"] != fold)
        risks = training.absolute_risk(DATA.loc[held_out.index], 3)["risk"]
        assert_allclose(held_out["risk at 3"], risks)
        shared = {"design": CASE_COHORT, "subset": found["fold"] == fold, **SURVIVAL}
        slopes.append(tp.calibration_slope(DATA, score=training.predict(DATA), **shared).estimate)
    assert evaluation["calibration_slope"].estimate == pytest.approx(np.mean(slopes))


@pytest.mark.parametrize("name", ["cox", "calibrated", "conditional", "sieve"])
def test_a_held_out_subject_teaches_its_fold_nothing(name):
    def predictions(data):
        design = NESTED if name == "conditional" else CASE_COHORT
        design = design.calibrate("~ other", data) if name == "calibrated" else design
        fit = {"conditional": conditional, "sieve": sieve}.get(name, cox)(data, design)
        return tp.evaluate(fit, 3, cv=3, rng=1).predictions.dropna()

    before = predictions(DATA)
    who, changed = before.index[DATA.loc[before.index, "event"] == 0][0], DATA.copy()
    changed.loc[who, ["x", "other"]] += 2
    moved = ~np.isclose(predictions(changed)["risk at 3"], before["risk at 3"], rtol=1e-7, atol=0)
    same_fold = before["fold"] == before.loc[who, "fold"]
    assert list(before.index[same_fold & moved]) == [who]
    assert moved[~same_fold].any()


def test_cross_validated_errors_allow_for_the_folds_overlap():
    evaluation = tp.evaluate(cox(DATA, CASE_COHORT, "other + group + entry"), 3, cv=3, rng=1)
    held_out, shared = evaluation.predictions, {"design": CASE_COHORT, **SURVIVAL}
    fixed = tp.roc(DATA, score=held_out["score"], adjust=held_out["fold"], at=3, **shared).auc
    found = evaluation["auc at 3"]
    assert found.estimate == pytest.approx(fixed.estimate)
    factor = (found.bse / fixed.bse) ** 2
    variance = evaluation["calibration_slope"].bse ** 2 / factor
    assert factor == pytest.approx(1 + 2 * 3 / 2 * variance)
    assert evaluation.roc().auc.bse == found.bse


def test_a_subjects_rows_share_a_fold_and_splitting_them_changes_nothing():
    first = DATA[DATA["time"] > 2].assign(entry=0.0, time=2.0, event=0)
    rest = DATA.assign(entry=2.0 * (DATA["time"] > 2))
    split = pd.concat([first, rest], ignore_index=True)
    whole = tp.evaluate(cox(DATA, None, id="id"), 3, cv=3, rng=1)
    parts = tp.evaluate(cox(split, None, entry=True, id="id"), 3, cv=3, rng=1)
    assert (parts.predictions["fold"].groupby(split["id"]).nunique() == 1).all()
    assert_frame_equal(parts.to_frame(), whole.to_frame())


def test_covariates_that_change_have_a_concordance_and_no_risk():
    later = DATA[DATA["time"] > 2].assign(entry=2.0, x=lambda frame: frame["x"] + 1)
    first = DATA.assign(entry=0.0, event=DATA["event"] * (DATA["time"] <= 2))
    split = pd.concat([first.assign(time=DATA["time"].clip(upper=2)), later], ignore_index=True)
    fit = cox(split, None, entry=True, id="id")
    assert list(tp.evaluate(fit)) == ["concordance"]
    with pytest.raises(ValueError, match="one prediction of a first event"):
        tp.evaluate(fit, 3)


def test_folds_follow_the_seed_and_not_the_order_of_rows():
    shuffled = DATA.sample(frac=1, random_state=0).reset_index(drop=True)
    first, second, third = (
        tp.evaluate(cox(data, CASE_COHORT), 3, cv=3, rng=seed).to_frame()
        for data, seed in [(DATA, 1), (shuffled, 1), (DATA, 2)]
    )
    assert_frame_equal(first, second)
    assert not np.allclose(first, third)


def test_the_seed_also_fixes_the_folds_imputations():
    fit = imputed(DATA, CASE_COHORT)
    assert_frame_equal(*(tp.evaluate(fit, cv=2, rng=1).to_frame() for _ in range(2)))


def test_cases_and_controls_are_spread_evenly():
    design = tp.Bernoulli.draw(DATA, 0.5, id="id", rng=1)
    folds = tp.evaluate(cox(DATA, design), cv=4, rng=1).predictions["fold"]
    assert np.ptp(pd.crosstab(folds, DATA["event"]).to_numpy(), axis=0).max() <= 1


def test_only_the_sampled_rows_and_a_subset():
    rows, sizes = DATA[CASE_COHORT.sampled], DATA["group"].value_counts().to_dict()
    subcohort = CASE_COHORT.to_frame()["subcohort"]
    declared = tp.CaseCohort(rows, "event", subcohort, "group", cohort_size=sizes, id="id")
    found = [
        tp.evaluate(cox(data, design, subset=data["z"] > -1), 3, cv=3, rng=1)
        for data, design in [(DATA, CASE_COHORT), (rows, CASE_COHORT), (rows, declared)]
    ]
    assert_frame_equal(found[0].to_frame(), found[1].to_frame())
    assert_allclose(found[2].bse, found[0].bse, rtol=0.3)  # other folds
    assert found[2].predictions["fold"].notna().equals((rows["z"] > -1).rename("fold"))


def test_other_data_and_a_saved_fit_without_its_own(tmp_path):
    fit = cox(small(300, seed=9), None)
    fit.save(tmp_path / "fit.pickle", remove_data=True)
    reopened = tp.load_results(tmp_path / "fit.pickle")
    evaluation = tp.evaluate(reopened, 3, data=measured(NESTED), design=NESTED)
    expected = tp.calibration_slope(DATA, score=fit.predict(DATA), design=NESTED, **SURVIVAL)
    assert evaluation["calibration_slope"].estimate == pytest.approx(expected.estimate)
    with pytest.raises(ValueError, match="remove_data"):
        tp.evaluate(reopened, 3)


def test_a_fit_to_arrays():
    fit = tp.CoxPH(DATA["time"], DATA[["x", "z"]], DATA["event"]).fit()
    assert_frame_equal(tp.evaluate(fit, 3).to_frame(), tp.evaluate(cox(DATA, None), 3).to_frame())
    with pytest.raises(ValueError, match="from_formula"):
        tp.evaluate(fit, cv=3)


def test_a_model_with_no_covariates_is_no_better_than_chance():
    for fit, times, suffix in [(cox, 3, " at 3"), (logistic, None, "")]:
        found = tp.evaluate(fit(DATA, CASE_COHORT, "1"), times, cv=3, rng=1).estimate
        assert found["auc" + suffix] == pytest.approx(0.5)
        assert found["scaled_brier" + suffix] == pytest.approx(0, abs=0.01)


def test_a_link_that_falls_as_the_risk_rises():
    family = sm.families.Binomial(sm.families.links.LogC())
    fit = logistic(DATA.assign(x=DATA["x"] > 0), None, "x", family)
    assert tp.evaluate(fit)["auc"].estimate > 0.6


def test_the_integrated_score_is_over_the_fits_own_risks():
    fit, grid = cox(DATA, CASE_COHORT), np.linspace(0.15, 3, 20)
    risks = [fit.absolute_risk(DATA, time)["risk"] for time in grid]
    expected = tp.integrated_brier_score(DATA, risk=risks, at=grid, design=CASE_COHORT, **SURVIVAL)
    found = tp.evaluate(fit, [2, 3])["integrated_brier at 3"]
    assert_allclose([found.estimate, found.bse], [expected.estimate, expected.bse])


def test_a_start_time_conditions_the_risks():
    fit = cox(DATA, None, entry=True)
    risk = fit.absolute_risk(DATA, 3, start=1)["risk"]
    expected = tp.brier_score(DATA, risk=risk, at=3, entry="entry", start=1, **SURVIVAL)
    assert tp.evaluate(fit, 3, start=1)["brier at 3"].estimate == pytest.approx(expected.estimate)


def test_calipers_leave_the_measures_that_need_no_baseline():
    design = tp.NestedCaseControl.draw(DATA, "time", "event", caliper={"other": 0.4}, rng=1)
    fit = conditional(DATA, design)
    assert list(tp.evaluate(fit, cv=3, rng=1)) == ["concordance", "calibration_slope"]
    with pytest.raises(ValueError, match="no Langholz-Borgan baseline"):
        tp.evaluate(fit, 3)


def test_refusals_say_what_is_valid():
    fit = cox(DATA, CASE_COHORT)
    extremes = tp.ResidualExtremes(DATA, "sampled")
    for call, message in [
        (lambda: tp.evaluate(tp.GLM.from_formula("x ~ z", DATA).fit()), "Valid are Cox"),
        (lambda: tp.evaluate(sieve(DATA, extremes)), "no valid weights"),
        (lambda: tp.evaluate(sieve(measured(CASE_COHORT), None)), "design="),
        (lambda: tp.evaluate(fit, cv=1), "cv"),
        (lambda: tp.evaluate(fit, cv=500), "too many folds"),
        (lambda: tp.evaluate(fit, cv=3, data=DATA), "own data"),
        (lambda: tp.evaluate(fit, design=NESTED), "data= too"),
        (lambda: tp.evaluate(logistic(DATA, None), 3), "binary"),
        (lambda: tp.evaluate(fit, 3).calibration().slope, "by construction"),
        (lambda: tp.evaluate(fit, [2, 3]).roc(), "one of the times"),
    ]:
        with pytest.raises(ValueError, match=message):
            call()
    with pytest.raises(TypeError, match="twophase model"):
        tp.evaluate(sm.OLS(DATA["x"], DATA["z"]).fit())


def test_a_category_that_one_fold_holds_alone_is_named():
    data = DATA.assign(group=DATA["group"].where(DATA.index != DATA["event"].idxmax(), "rare"))
    with pytest.raises(ValueError, match=r"without fold.*rare"), pytest.warns(tp.TwoPhaseWarning):
        tp.evaluate(logistic(data, None, "x + group"), cv=3, rng=1)


def test_only_the_textbook_slope_is_withheld_where_strata_are_thin():
    cohort = tp.datasets.breast_cohort(rng=1)
    effects = tp.datasets.breast_cohort_effects()
    cohort = cohort.assign(score=cohort[effects.index] @ effects, clinic=cohort["id"] % 200)
    design = tp.CaseCohort.draw(cohort, "event", fraction=0.12, rng=2)
    slope = partial(tp.calibration_slope, cohort, "time", "event", "score", design, strata="clinic")
    assert abs(slope().estimate - 1) < 3 * slope().bse < 0.5
    assert np.isnan(slope(estimator="ipw").estimate)
    assert "slope is withheld" in str(slope(estimator="ipw").summary())
