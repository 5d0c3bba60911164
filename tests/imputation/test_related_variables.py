"""Covariates with gaps that restate each other, the sampling strata or a centre."""

import numpy as np
import pandas as pd
import pytest

import twophase as tp
from tests.imputation.cohorts import complete, imputing, single
from twophase.missing.imputation import chain

SIZE = 2000


def smokers(seed=1):
    """Return a cohort whose pack-years are 0 just for non-smokers, and who has gaps."""
    data, rng = single(SIZE, seed), np.random.default_rng(seed)
    data["smoker"] = data["carrier"]
    data["packyears"] = data["smoker"] * rng.normal(26, 4, SIZE).round()
    return data, rng.random(SIZE) < 0.15 * (1 + data["event"])


def lacking(data, gaps, *names):
    return data.assign(**{name: data[name].mask(gaps) for name in names})


@pytest.mark.parametrize("pair", [("smoker", "packyears"), ("band", "w")])
def test_a_category_that_is_missing_with_what_determines_it_is_refused(pair):
    data, gaps = smokers()
    data = lacking(data.assign(band=np.where(data["w"] > 0.5, "high", "low")), gaps, *pair)
    with pytest.raises(ValueError, match=f"'{pair[1]}' all but determines '{pair[0]}'"):
        imputing("cox", " + ".join(["x", *pair]), data, None, list(pair))


def test_the_advised_single_column_keeps_the_smokers_association_with_the_exposure():
    data, gaps = smokers()
    terms = "x + packyears + I(packyears > 0)"
    fit = imputing("cox", terms, lacking(data, gaps, "packyears"), None, "packyears").fit(10, rng=1)
    assert (abs(fit.params - complete("cox", terms, data).fit().params) < 1.5 * fit.bse).all()
    own = [d["x"][gaps].corr(d["packyears"][gaps] > 0) for d in map(fit.completed, range(10))]
    assert abs(np.mean(own) - data["x"][gaps].corr(data["smoker"][gaps])) < 0.1


def test_no_imputation_contradicts_a_known_category_that_rules_values_out():
    data, gaps = smokers()
    model = imputing(
        "cox", "x + smoker + packyears", lacking(data, gaps, "packyears"), None, "packyears"
    )
    fit = model.fit(60, rng=1, progress=False)
    wrong = (fit.imputed["packyears"] > 0) != data["smoker"][gaps].to_numpy(bool)
    assert wrong.mean(axis=1).max() < 0.03


def test_a_chain_that_cannot_forget_its_start_is_refused(monkeypatch):
    monkeypatch.setattr(chain, "MAX_CYCLES", 20)  # to be quick
    data, gaps = smokers()
    data["v"] = data["w"] + 0.05 * np.random.default_rng(2).normal(size=SIZE)
    with pytest.raises(ValueError, match="'v', 'w' still depend on their starting values"):
        imputing("cox", "w + v", lacking(data, gaps, "w", "v"), None, ["w", "v"]).fit(2, rng=1)


@pytest.mark.parametrize("others", ["unknown", "no"])
def test_strata_that_were_made_from_a_covariate_with_gaps(others):
    full, gaps = smokers()
    data = lacking(full, gaps, "smoker")
    data["stratum"] = data["smoker"].map({0: "no", 1: "yes"}).fillna(others)
    design = tp.CaseCohort.draw(data, "event", fraction=0.2, strata="stratum", rng=1)
    call = "cox", "x + smoker", data, design, ["x ~ 1", "smoker"]
    with pytest.raises(ValueError, match=r"made from 'smoker'.*independent='stratum'"):
        imputing(*call)
    with pytest.raises(ValueError, match=r"made from 'smoker'.*in the whole cohort"):
        imputing(*call, within_sample=True, independent="stratum")
    fit = imputing(*call, independent="stratum").fit(5, rng=1)
    assert abs(fit.imputed["smoker"].mean() - full["smoker"][gaps].mean()) < 0.08


def test_strata_that_were_recorded_apart_inform_the_gaps():
    full, gaps = smokers()
    data = lacking(full.assign(stratum=full["smoker"]), gaps, "smoker")
    design = tp.CaseCohort.draw(data, "event", fraction=0.2, strata="stratum", rng=1)
    fit = imputing("cox", "x + smoker", data, design, ["x ~ 1", "smoker"]).fit(3, rng=1)
    assert (fit.imputed["smoker"] == full["smoker"][gaps].to_numpy()).mean() > 0.98


def test_a_band_far_from_the_middle_is_found_too():
    data, gaps = smokers()
    data = lacking(data, gaps, "z").eval("high = z > 1.2")
    design = tp.CaseCohort.draw(data, "event", fraction=0.2, strata="high", rng=1)
    with pytest.raises(ValueError, match="'high', which seems to be made from 'z'"):
        imputing("cox", "x + z", data, design, ["x ~ 1", "z"])


def test_strata_that_only_predict_a_variable_may_hold_all_of_its_gaps():
    wilms = tp.datasets.wilms()
    design = tp.CaseCohort(wilms, "event", "subcohort", strata="local_unfavorable")
    failed = (wilms["local_unfavorable"] == 1) & (wilms.index % 10 == 0)
    gappy = lacking(wilms, failed, "unfavorable")
    fit = imputing("cox", "unfavorable", gappy, design, "unfavorable", within_sample=True).fit(
        5, rng=1
    )
    whole = complete("cox", "unfavorable", wilms, design=design).fit()
    assert (abs(fit.params - whole.params) < 0.5 * whole.bse).all()


def test_a_stratum_that_is_in_the_model_may_hold_all_of_the_gaps():
    data, gaps = smokers()
    data = lacking(data, gaps & (data["smoker"] == 1), "packyears")
    design = tp.CaseCohort.draw(data, "event", fraction=0.2, strata="smoker", rng=1)
    fit = imputing("cox", "x + smoker + packyears", data, design, ["x ~ 1", "packyears"]).fit(
        3, rng=1
    )
    assert (fit.imputed["packyears"] > 0).mean() > 0.98


def test_a_centre_that_lacks_a_covariate_has_a_wide_interval_and_harms_no_other():
    full = single(SIZE).assign(centre=np.resize(list("abc"), SIZE))
    data = lacking(full, full["centre"] == "c", "z")
    fit = imputing("cox", "x + z + centre", data, None, "z").fit(30, rng=1, progress=False)
    whole = complete("cox", "x + z + centre", full).fit()
    assert fit.bse["centre[T.c]"] > 2 * whole.bse["centre[T.c]"]
    assert (abs(fit.params - whole.params) < 1.5 * fit.bse).all()
    assert "the effect of centre[T.c]" in " ".join(fit.notes)


@pytest.mark.parametrize("shares", [(0.7, 0.03), (0.03, 0.7)])
def test_a_linear_models_variance_may_differ_where_the_gaps_are(shares):
    """With one variance for all, the effect would be off by a fifth or more."""
    full, rng = single(20_000), np.random.default_rng(2)
    noisy = full["grade"] == "iii"
    full["y"] = 0.3 * full["x"] + rng.normal(0, np.where(noisy, 2, 1))
    data = lacking(full, rng.random(len(full)) < np.where(noisy, *shares), "x")
    fit = imputing("linear", "x + grade", data, None, "x").fit(10, rng=1, progress=False)
    assert abs(fit.params["x"] / complete("linear", "x + grade", full).fit().params["x"] - 1) < 0.07


def test_random_gaps_keep_the_least_squares_slope_of_an_outcome_that_multiplies():
    full, rng = single(20_000), np.random.default_rng(2)
    full["y"] = np.exp(0.3 * full["x"] + 0.3 * full["z"] + 0.6 * rng.normal(size=len(full)))
    data = lacking(full, rng.random(len(full)) < 0.7, "x")
    fit = imputing("linear", "x + z", data, None, "x").fit(10, rng=1, progress=False)
    assert abs(fit.params["x"] / complete("linear", "x + z", full).fit().params["x"] - 1) < 0.08


def test_ordered_categories_keep_their_order():
    data, gaps = smokers()
    data["grade"] = pd.Categorical(data["grade"].mask(gaps), ["iii", "ii", "i"], ordered=True)
    fit = imputing("cox", "x + I(grade >= 'ii')", data, None, "grade").fit(2, rng=1)
    assert fit.completed(0)["grade"].dtype == data["grade"].dtype


def test_an_auxiliary_with_gaps_is_a_category_where_a_formula_says_so():
    data, gaps = smokers()
    data["region"] = (data["id"] % 8).mask(gaps)
    design = tp.CaseCohort(data, "event", "sub")
    fit = imputing("cox", "x", data, design, ["x ~ C(region)", "region"]).fit(2, rng=1)
    assert fit.facts["Imputed, region"].startswith("categories")


def test_an_entry_time_is_not_imputed():
    data, gaps = smokers()
    data["start"] = (data["time"] / 2).mask(gaps)
    with pytest.raises(ValueError, match="'start' says when follow-up starts"):
        tp.MultipleImputation("Surv(start, time, event) ~ x", data, model=tp.CoxPH, impute="start")
