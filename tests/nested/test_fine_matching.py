"""Weighted analyses are refused where those who had no chance of selection would bias them."""

import pickle
import re
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest

import twophase as tp
from tests.nested import cohorts, fine
from twophase._inputs.formulas.terms import Covariates
from twophase._numerics.omission import heterogeneity
from twophase.designs.base import Design
from twophase.designs.reach import Analysis, Shift

pytestmark = pytest.mark.filterwarnings("ignore::twophase.WeightWarning")

DATA = fine.cohort(1)
FORMULA = "Surv(time, event) ~ marker + age + smoker"
TERMS = ["marker", "age", "smoker"]
REFUSED = "no chance of selection.*Valid instead"
SURVIVAL = {"time": "time", "event": "event"}
ANALYSES = {
    "Cox": lambda d: tp.CoxPH.from_formula(FORMULA, DATA, d).fit(),
    "Cox arrays": lambda d: tp.CoxPH(DATA["time"], DATA[TERMS], DATA["event"], design=d).fit(),
    "age scale": lambda d: tp.CoxPH.from_formula("Surv(age, age + time, event) ~ marker", DATA, d),
    "death": lambda d: tp.CoxPH.from_formula("Surv(time, death) ~ marker", DATA, d),
    "logistic": lambda d: tp.GLM.from_formula("event ~ marker + age", DATA, d, family="binomial"),
    "linear arrays": lambda d: tp.GLM(DATA["marker"], DATA[["age"]].assign(one=1), design=d),
    "Kaplan-Meier": lambda d: tp.kaplan_meier(DATA, **SURVIVAL, design=d),
    "incidence": lambda d: tp.cumulative_incidence(DATA, "time", "event", "death", design=d),
    "concordance": lambda d: tp.concordance(data=DATA, score="marker", **SURVIVAL, design=d),
    "ROC": lambda d: tp.roc(DATA, "event", "marker", d),
    "table": lambda d: tp.baseline_table(DATA, TERMS, d),
}


def draw(data=DATA, **options):
    return cohorts.draw(data, **options)


def refusal(analysis, *arguments, **options):
    with pytest.raises(ValueError, match=REFUSED) as caught:
        analysis(*arguments, **options)
    return str(caught.value)


@pytest.mark.parametrize("name", ANALYSES)
def test_every_entry_point(name):
    narrow = draw(match="smoker", caliper={"age": 0.05})
    by_clinic = tp.CaseControl.draw(DATA, "event", match="clinic", id="id", rng=1)
    for design in (narrow, by_clinic, narrow.calibrate("~ age", DATA)):
        refusal(ANALYSES[name], design)
    assert "design.smooth()" in refusal(ANALYSES[name], narrow)
    coarse = draw(match=["smoker", "band"], also_sampled="death")
    assert (coarse.inclusion == 0).any()
    for design in (coarse, coarse.calibrate("~ age", DATA), narrow.smooth()):
        ANALYSES[name](design)


def test_fits_that_rest_on_weights():
    design = draw(match="clinic")
    observed = pd.Series(np.arange(len(DATA)) % 20 > 0)
    refusal(ANALYSES["Cox"], design.adjust_for_nonresponse(DATA, observed, strata="event"))
    refusal(tp.evaluate, tp.ConditionalLogit.from_formula(FORMULA, DATA, design).fit())
    matched = tp.CaseControl.draw(DATA, "event", match="clinic", id="id", rng=1)
    options = {"family": "binomial", "estimator": "offset"}
    refusal(tp.GLM.from_formula, "event ~ marker", DATA, matched, **options)


def test_the_share_is_what_the_hazard_would_be_overstated_by():
    """Half of 400 subjects are in a stratum with no case, and all are at risk throughout."""
    data = pd.DataFrame({"id": range(400), "site": np.repeat(["a", "b"], 200), "time": 100.0})
    data["event"] = 1 * (data["id"] < 4)
    data.loc[:3, "time"] = [1.0, 2.0, 3.0, 4.0]
    design = draw(data, match="site", controls_per_case=199)
    share = np.mean(200 / np.array([400, 399, 398, 397]))
    assert refusal(tp.kaplan_meier, data, **SURVIVAL, design=design) == (
        "Matching gave 200 subjects (50.0%) no chance of selection, among them all with site = "
        f"'b'. No weight stands for them, and they hold {share:.1%} of this analysis's expected "
        f"outcomes, so it could be biased by {share * 4**0.5:.2f} standard errors (the limits are "
        "5% and 0.3). Valid instead: ConditionalLogit on the sets as drawn, for hazard ratios of "
        "what was not matched on; the whole cohort with no design, for variables that are known "
        "for everyone."
    )
    by_site = tp.kaplan_meier(data, **SURVIVAL, by="site", design=design)
    assert by_site.to_frame(5)["survival"].item() == pytest.approx(196 / 200)


def test_the_bound_is_the_shift_of_the_cohorts_own_fit():
    """Where every eligible control is taken, the only error is that of leaving subjects out."""
    design = draw(caliper={"age": 0.25}, controls_per_case=len(DATA))
    whole, part = (
        tp.GLM.from_formula("event ~ age", rows, family="poisson").fit("nonrobust")
        for rows in (DATA, DATA[design.sampled])
    )
    moved = part.params - whole.params
    expected = (moved @ np.linalg.solve(whole.cov_params(), moved)) ** 0.5
    message = refusal(tp.GLM.from_formula, "event ~ age", DATA, design, family="poisson")
    assert float(re.search(r"by ([\d.]+) standard", message)[1]) == pytest.approx(expected, rel=0.1)


@pytest.mark.parametrize("outcome", ["Surv(time, event)", "Surv(365.25 * time, event)"])
def test_strata_of_the_matched_variables_lose_nobody(outcome):
    design = draw(match=["smoker", "clinic"], controls_per_case=len(DATA))
    formula = f"{outcome} ~ marker + age + strata(smoker, clinic)"
    whole = tp.CoxPH.from_formula(formula, DATA).fit()
    fit = tp.CoxPH.from_formula(formula, DATA, design).fit()
    np.testing.assert_allclose(fit.params, whole.params, rtol=1e-7)
    labels = 2 * DATA["clinic"].cat.codes + DATA["smoker"]
    tp.CoxPH(DATA["time"], DATA[["marker"]], DATA["event"], strata=labels, design=design)
    refusal(tp.CoxPH.from_formula, f"{outcome} ~ marker + strata(smoker)", DATA, design)


def test_strata_do_not_save_another_endpoint():
    design = draw(match="clinic", also_sampled="death")
    formula = "Surv(time, death) ~ marker + strata(clinic)"
    assert "ConditionalLogit" not in refusal(tp.CoxPH.from_formula, formula, DATA, design)


def test_early_events_of_another_endpoint_are_missed():
    """Few leave before their stratum's first case, but many of them leave by dying."""
    design = draw(match="region")
    ANALYSES["Cox"](design)
    refusal(ANALYSES["death"], design)
    ANALYSES["death"](draw(match="region", also_sampled="death"))


def test_a_stratum_with_no_case_and_no_risk():
    """The model's own terms say that the young, who have no case, have next to no risk."""
    young = DATA[DATA["event"] == 0].head(500)
    young = young.assign(id=young["id"] + len(DATA), band=-20, age=young["age"] - 120)
    data = pd.concat([DATA, young], ignore_index=True)
    for design in (draw(data, match="band"), draw(data, caliper={"age": 8})):
        tp.CoxPH.from_formula(FORMULA, data, design)
        refusal(tp.CoxPH.from_formula, "Surv(time, event) ~ smoker", data, design)
        tp.kaplan_meier(data, **SURVIVAL, design=design, subset=data["band"] > 0)
    matched = tp.CaseControl.draw(data, "event", match="band", id="id", rng=1)
    tp.GLM.from_formula("event ~ marker + C(band)", data, matched, family="binomial")
    refusal(tp.GLM.from_formula, "event ~ smoker", data, matched, family="binomial")


@pytest.mark.parametrize("match", ["smoker", "band", ["smoker", "band"], "region", "year"])
def test_the_cheap_ceiling_is_above_the_measured_shift(match):
    design = draw(match=match)
    model = tp.CoxPH.from_formula(FORMULA + " + strata(smoker, band, year, region)", DATA, design)
    analysis = Analysis(
        design.sample[model.sample.subjects], model.follow_up, Covariates(model.exog)
    )
    measured = replace(design.reach, ceiling=Shift(1, 1)).shift(analysis, design)
    assert measured.share <= design.reach.ceiling.share
    assert measured.bias <= design.reach.ceiling.bias


def test_a_counter_matched_level_counts_as_a_matched_variable():
    """Where a region's cases are all of one level, that level's non-cases have no chance."""
    changed = (DATA["event"] == 1) & (DATA["region"].cat.codes < 10)
    data = DATA.assign(smoker=DATA["smoker"].mask(changed, 1))
    design = draw(data, match="region", counter_match="smoker")
    messages = [
        refusal(tp.CoxPH.from_formula, f"Surv(time, event) ~ {term}", data, design)
        for term in ("1", "smoker")
    ]
    without, within = (float(re.search(r"by ([\d.]+) standard", each)[1]) for each in messages)
    assert within > without


def test_the_cases_alone_are_complete():
    tp.baseline_table(DATA, TERMS, draw(match="clinic"), subset="event")


def test_the_verdict_reads_only_the_sampled_rows():
    design = draw(match="smoker", caliper={"age": 0.05})
    messages = {
        refusal(tp.CoxPH.from_formula, FORMULA, rows, design)
        for rows in (DATA, DATA[design.sampled], DATA.sample(frac=1, random_state=0))
    }
    split = cohorts.split_rows(DATA.assign(entry=0.0))
    rules = {"entry": "entry", "match": "smoker", "caliper": {"age": 0.05}}
    by_rows = cohorts.declare(split, sets=design.sets, **rules)
    formula = FORMULA.replace("Surv(", "Surv(entry, ")
    messages.add(refusal(tp.CoxPH.from_formula, formula, split, by_rows))
    assert len(messages) == 1


def test_a_case_control_design_that_does_not_list_everyone():
    design = tp.CaseControl.draw(DATA, "event", match="clinic", id="id", rng=1)
    sample = DATA.assign(sampled=design.sampled)[design.sampled | ~DATA["clinic"].duplicated()]
    sizes = DATA.groupby("clinic", observed=True).size()
    declared = tp.CaseControl(sample, "event", "sampled", "clinic", cohort_size=sizes, id="id")
    messages = [
        refusal(tp.GLM.from_formula, "event ~ marker", sample, each, family="binomial")
        for each in (design, declared)
    ]
    assert messages[0] == messages[1]
    assert "ConditionalLogit of the sampled rows, with the strata as groups=" in messages[0]
    tp.ConditionalLogit.from_formula("event ~ marker", DATA[design.sampled], groups="clinic").fit()


def test_smoothing_is_not_offered_or_made_for_many_small_groups():
    by_clinic = draw(match="clinic")
    assert "smooth" not in refusal(ANALYSES["Cox"], by_clinic)
    refusal(ANALYSES["Cox"], by_clinic.smooth())
    data = fine.cohort(1, 40_000)
    data["clinic"] = data["clinic"].cat.codes
    with pytest.raises(ValueError, match=r"fits a curve in 'clinic'.*store them as text"):
        draw(data, match="clinic").smooth()
    draw(data, match="year").smooth()


def test_a_refusal_fits_no_model_with_a_term_for_each_of_many_groups(monkeypatch):
    monkeypatch.delattr(tp.NestedCaseControl, "smooth")
    assert "ConditionalLogit" in refusal(ANALYSES["Cox"], draw(match="clinic"))


def test_smoothing_is_not_offered_for_an_effect_that_lone_cases_pull():
    narrow = draw(match="smoker", caliper={"age": 0.05})
    assert "but not for the effect of 'age'" in refusal(ANALYSES["Cox"], narrow)
    assert "but not" not in refusal(ANALYSES["Kaplan-Meier"], narrow)
    data = DATA[DATA["age"].between(42, 58)]
    message = refusal(tp.CoxPH.from_formula, FORMULA, data, draw(data, caliper={"age": 0.05}))
    assert "design.smooth(), before any adjustment, if risk changes smoothly with 'age'" in message
    assert "but not" not in message


def test_the_evidence_of_heterogeneity_is_a_likelihood_ratio():
    counts = np.arange(200.0)
    chances = np.exp(counts * np.log(2) - 2 - np.append(0, np.cumsum(np.log(counts[1:]))))
    ratios = [heterogeneity(np.array([count]), np.array([2.0])) for count in counts]
    assert np.exp(np.log(chances) + ratios).sum() == pytest.approx(1)


def test_a_saved_fit_is_not_judged_again(monkeypatch):
    design = draw(match="clinic")
    with monkeypatch.context() as patch:
        patch.setattr(Design, "require_reach", lambda *_: None)
        fit = ANALYSES["Cox"](design)
    reopened = pickle.loads(pickle.dumps(fit))
    pd.testing.assert_frame_equal(*(f.absolute_risk(DATA.head(2), 5) for f in (fit, reopened)))
    refusal(reopened.model.rebuild)
