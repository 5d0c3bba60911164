"""Slips that contradict a design are errors that name their cause."""

import numpy as np
import pandas as pd
import pytest
import statsmodels.formula.api as smf
from numpy.testing import assert_allclose
from scipy.stats import hypergeom

import twophase as tp
from twophase.designs.chance import is_beyond_chance

COX = "Surv(time, event) ~ unfavorable + age"
OUTCOME = {"time": "time", "event": "event"}


@pytest.fixture
def study(wilms):
    return wilms.assign(sampled=wilms["event"] | wilms["subcohort"], family=wilms["id"] // 3)


def cox(data, design=None, **options):
    return tp.CoxPH.from_formula(COX, data, design, **options).fit()


DECLARED = {
    "simple": lambda d, **k: tp.Stratified(d, "sampled", **k),
    "stratified": lambda d, **k: tp.Stratified(d, "sampled", ["event", "study"], **k),
    "case-cohort": lambda d, **k: tp.CaseCohort(d, "event", "sampled", "study", **k),
    "case-control": lambda d, **k: tp.CaseControl(d, "event", "sampled", "study", **k),
}


@pytest.mark.parametrize("declare", DECLARED.values(), ids=DECLARED)
def test_only_sampled_rows_need_the_cohorts_size_and_a_census_gives_its_own(study, declare):
    with pytest.raises(ValueError, match=r"1,154 subjects.*only the sampled rows.*cohort_size="):
        declare(study.query("sampled == 1"))
    everyone = study.assign(sampled=True)
    census = declare(everyone, cohort_size=len(everyone))
    assert (census.weights == 1).all()
    assert not census.notes
    assert_allclose(cox(everyone, census).params, cox(everyone).params)


@pytest.mark.parametrize("strata", [None, "local_unfavorable"])
@pytest.mark.parametrize("whole", [True, False])
def test_a_subcohort_that_follows_the_outcome(study, strata, whole):
    study["control"] = study["sampled"] - study["event"]
    sizes = len(study) if strata is None else study[strata].value_counts()
    rows = study if whole else study.query("sampled == 1")
    for flag, held in (("sampled", 571), ("control", 0)):
        with pytest.raises(ValueError, match=f"'{flag}' is not a random.* {held} of the 571 cases"):
            tp.CaseCohort(rows, "event", flag, strata, cohort_size=sizes)
    advised = tp.CaseControl(rows, "event", "sampled", strata, cohort_size=sizes)
    right = tp.CaseCohort(study, "event", "subcohort", strata)
    assert_allclose(cox(rows, advised).bse, cox(study, right).bse)


def test_a_stratified_subcohort_is_judged_by_its_strata(study):
    drawn = tp.CaseCohort.draw(study, "event", {0: 200, 1: 380}, strata="local_unfavorable", rng=1)
    declared = tp.CaseCohort(study, "event", drawn.subcohort.sampled, "local_unfavorable")
    assert declared.weights.equals(drawn.weights)
    with pytest.raises(ValueError, match="strata= must name"):
        tp.CaseCohort(study, "event", drawn.subcohort.sampled)


@pytest.mark.parametrize(
    ("cohort", "cases", "size"), [(4028, 571, 668), (300, 8, 20), (90, 60, 45)]
)
def test_a_random_subcohort_is_refused_less_than_once_in_a_million(cohort, cases, size):
    chances = np.full(cases, size / cohort)
    refused = [k for k in range(cases + 1) if is_beyond_chance(np.arange(cases) < k, chances)]
    assert cases in refused
    assert hypergeom.pmf(refused, cohort, cases, size).sum() < 1e-6


def test_a_slight_imbalance_in_a_huge_cohort_is_no_slip(wilms):
    huge = pd.concat([wilms] * 50, ignore_index=True)
    assert tp.CaseCohort(huge, "event", "subcohort").cohort_size == len(huge)


ANALYSES = {
    "cox": cox,
    "ipw": lambda d, g: cox(d, g, estimator="ipw"),
    "prentice": lambda d, g: cox(d, g, estimator="prentice"),
    "glm": lambda d, g: tp.GLM.from_formula("event ~ age", d, g, family="binomial"),
    "calibrated": lambda d, g: cox(d, g.calibrate("~ age", d)),
    "cox arrays": lambda d, g: tp.CoxPH(d["time"], d["age"], d["event"], design=g),
    "ipw arrays": lambda d, g: tp.CoxPH(d["time"], d["age"], d["event"], design=g, estimator="ipw"),
    "glm ipw arrays": lambda d, g: tp.GLM(d["event"], d["age"], design=g, estimator="ipw"),
    "glm arrays": lambda d, g: tp.GLM(d["event"], d["age"], design=g),
    "sieve": lambda d, g: tp.SieveCoxPH.from_formula(COX, d, g, expensive="unfavorable"),
    "imputation": lambda d, g: tp.MultipleImputation.from_formula(
        COX, d, g, model=tp.CoxPH, impute="unfavorable ~ age"
    ),
    "table of the outcome": lambda d, g: tp.baseline_table(d, ["age", "event"], design=g),
    "curve": lambda d, g: tp.kaplan_meier(d, design=g, **OUTCOME),
    "concordance": lambda d, g: tp.concordance(d, score="age", design=g, **OUTCOME),
    "slope": lambda d, g: tp.calibration_slope(
        d, score="age", design=g, estimator="ipw", **OUTCOME
    ),
    "roc": lambda d, g: tp.roc(d, "event", "age", g),
    "evaluate": lambda d, g: tp.evaluate(cox(d), data=d, design=g),
    "table": lambda d, g: tp.baseline_table(d, "age", g, by="event"),
}


@pytest.mark.parametrize("analyse", ANALYSES.values(), ids=ANALYSES)
def test_event_and_subcohort_swapped(study, analyse):
    with pytest.raises(ValueError, match="not swapped"):
        analyse(study, tp.CaseCohort(study, "subcohort", "event"))


def test_a_swap_is_found_by_values_where_the_columns_have_no_names(study):
    swapped = tp.CaseCohort(study, study["subcohort"].to_numpy(), study["event"].to_numpy())
    with pytest.raises(ValueError, match=r"holds 85 of the 85 cases.*not swapped"):
        cox(study, swapped)


def test_the_outcome_as_the_flag_of_other_designs(study):
    for design in (
        tp.Stratified(study, "event", "subcohort"),
        tp.Bernoulli(study, "event", 0.14),
        tp.CaseControl(study, "subcohort", "event"),
        tp.CaseCohort(study[:60], "subcohort", "event"),
    ):
        with pytest.raises(ValueError, match="'event', which the design takes as the flag"):
            cox(study[: design.cohort_size], design)
    with pytest.raises(ValueError, match=r"571 cases of 'sampled' and 0 controls.*not swapped"):
        tp.CaseControl(study, "sampled", "event")


def test_the_subcohort_alone_is_a_design_and_not_a_subset(study):
    design = tp.CaseCohort(study, "event", "subcohort")
    with pytest.raises(ValueError, match=r"subset= follows.*design\.subcohort"):
        cox(study, design, subset="subcohort")
    alone = cox(study, design.subcohort, estimator="ipw")
    assert_allclose(alone.params, cox(study.query("subcohort == 1")).params, rtol=1e-6)
    assert_allclose(cox(study, design, subset="sampled").params, cox(study, design).params)


def test_a_subject_who_was_certain_to_be_sampled_and_is_not(study):
    study["chance"] = np.where(study["event"] == 1, 1, 0.166)
    for declare in (
        lambda: tp.Bernoulli(study, "subcohort", "chance"),
        lambda: tp.Bernoulli(study, "subcohort", weights=1 / study["chance"]),
        lambda: tp.GoodnessOfFit(study, "subcohort", "chance"),
        lambda: tp.ResponsePattern(study, "id", "event", "subcohort", (0.166, 1, 1)),
    ):
        with pytest.raises(ValueError, match=r"certain for 486 subjects.*adjust_for_nonresponse"):
            declare()


@pytest.fixture
def visits():
    rng = np.random.default_rng(1)
    frame = pd.DataFrame({"id": np.repeat(np.arange(80), 4), "t": np.tile(np.arange(4.0), 80)})
    return frame.assign(y=rng.normal(size=80)[frame["id"]] + rng.normal(size=320))


REPEATED = {
    "mixed": lambda d: smf.mixedlm("y ~ t", d, groups="id").fit(),
    "gee": lambda d: smf.gee("y ~ t", "id", d).fit(),
    "ours": lambda d: tp.GLM.from_formula("y ~ t", d, id="id").fit(),
    "ols": lambda d: smf.ols("y ~ t", d).fit(),
}


@pytest.mark.parametrize("kind", REPEATED)
def test_extremes_refuse_a_fit_to_repeated_measurements(visits, kind):
    fit, first = REPEATED[kind](visits), visits.query("t == 0").reset_index(drop=True)
    given = [(visits, "id"), (first, "id"), (first, None)] + [(visits, None)] * (kind != "ols")
    for data, id in given:
        with pytest.raises(ValueError, match="one residual for each subject"):
            tp.ResidualExtremes.draw(data, fit, 20, id=id)
        with pytest.raises(ValueError, match="one residual for each subject"):
            tp.ResidualExtremes(data, data["id"] < 20, residual=fit, id=id)


def test_extremes_take_clustered_subjects_and_periods_of_follow_up(visits, study):
    people = visits.assign(person=np.arange(320))
    fit = REPEATED["mixed"](people)
    design = tp.ResidualExtremes.draw(people, fit, 20, id="person")
    assert_allclose(design.to_frame()["residual"], fit.resid)
    periods = tp.split_follow_up(study, time="time", event="event", at=[365])
    split = tp.CoxPH.from_formula(COX.replace("time", "entry, time"), periods, id="id").fit()
    design = tp.ResidualExtremes.draw(periods, split, 100, id="id", rng=1)
    assert_allclose(design.working_residual, cox(study).resid_martingale, atol=1e-8)
    with pytest.raises(ValueError, match="Give id="):
        tp.ResidualExtremes.draw(periods, split, 100)


def test_extremes_refuse_other_fits_without_a_residual_for_each_subject(study):
    by_age = study.sort_values("age")
    for fit in (cox(study), smf.ols("time ~ age", study).fit()):
        same = [tp.ResidualExtremes.draw(d, fit, 50, id="id", rng=1) for d in (study, by_age)]
        assert same[1].sampled.sort_index().equals(same[0].sampled)
        with pytest.raises(ValueError, match="no longer lines up with the working model"):
            tp.ResidualExtremes.draw(by_age.reset_index(drop=True), fit, 50, id="id")
    with pytest.raises(ValueError, match="4 residuals for each row"):
        tp.ResidualExtremes.draw(study, smf.mnlogit("stage ~ age", study).fit(disp=0), 50)
    with pytest.raises(TypeError, match=r"results of fit\(\)"):
        tp.ResidualExtremes.draw(study, smf.ols("time ~ age", study), 50)


def test_a_design_is_not_a_column(study):
    design = tp.CaseCohort(study, "event", "subcohort")
    calibrated = design.calibrate("~ age", study)
    for value in (design.subcohort, design, calibrated.unadjusted, calibrated.parent):
        with pytest.raises(TypeError, match=r"not a column.*design\.subcohort\.sampled"):
            study["sub"] = value
        with pytest.raises(TypeError, match="not a column"):
            study.loc[value]
    for value in (design.strata, design.cells):
        with pytest.raises(ValueError, match="Length of values"):
            study["sub"] = value
    assert "sub" not in study
    assert (design.subcohort.sampled == study["subcohort"]).all()
    assert pd.Series({"plain": design, "raked": calibrated})["plain"] is design


def test_ids_that_lost_their_leading_zeros(study):
    padded = study.assign(id=study["id"].astype(str).str.zfill(4))
    design = tp.CaseCohort(padded, "event", "subcohort", id="id")
    hint = r"Leading zeros seem to have been lost: .*dtype={'id': str}"
    for ids in (study["id"], study["id"].astype(str), study["id"] * 1.0):
        data = study.assign(id=ids)
        for analyse in (
            lambda d: cox(d, design),
            lambda d: tp.CoxPH(d["time"], d["age"], d["event"], design=design, id=d["id"]),
            lambda d: tp.concordance(d, score="age", design=design, **OUTCOME),
            lambda d: tp.SieveCoxPH.from_formula(COX, d, design, expensive="unfavorable"),
            lambda d: design.calibrate("~ age", d),
            lambda d: design.covariance(d.set_index("id")["age"]),
        ):
            with pytest.raises(ValueError, match=hint):
                analyse(data)
    numbered = tp.CaseCohort(study, "event", "subcohort", id="id")
    with pytest.raises(ValueError, match=hint):
        cox(padded, numbered)
    with pytest.raises(ValueError, match="types differ: '1' stands for 1"):
        cox(study.astype({"id": str}), numbered)
    with pytest.raises(ValueError, match=r"does not know\.$"):
        cox(study.assign(id=study["id"] + 10_000), numbered)
    laboratory = study[["id", "unfavorable"]].astype({"id": str})
    with pytest.raises(ValueError, match="just the ids with leading zeros"):
        cox(padded.drop(columns="unfavorable").merge(laboratory, how="left"), design)


def test_a_family_as_id_is_not_blamed_on_a_merge(study):
    design = tp.CaseCohort(study, "event", "subcohort", id="id")
    for analyse in (
        lambda: cox(study, id="family"),
        lambda: cox(study, design, id="family"),
        lambda: cox(study, tp.Stratified.draw(study, 300, id="family", rng=1)),
        lambda: tp.GLM(study["event"], study["age"], design=design, id=study["family"]),
        lambda: tp.CoxPH(study["time"], study["age"], study["event"], id=study["family"]),
        lambda: tp.kaplan_meier(study, id="family", **OUTCOME),
        lambda: tp.concordance(study, score="age", id="family", **OUTCOME),
        lambda: tp.CaseCohort(study, "event", "subcohort", id="family"),
    ):
        with pytest.raises(ValueError, match="a family, clinic or other group") as caught:
            analyse()
        assert not {"merge", "remove"} & set(str(caught.value).lower().split())
    with pytest.raises(ValueError, match=r"copies.*merge has doubled"):
        cox(pd.concat([study, study[:3]]), id="id")


def test_arguments_that_would_have_no_effect(study):
    study = study.assign(risk=0.1 + study["age"] / 100, entry=0.0)
    logistic = tp.PublishedModel({"Intercept": -2, "age": 0.1})
    fitted = tp.GLM.from_formula("event ~ age", study, family="binomial").fit()
    for risk in (logistic, fitted):
        with pytest.raises(ValueError, match="time= has no effect"):
            tp.GoodnessOfFit.draw(study, "event", risk, "time")
    for time in ("time", None):
        with pytest.raises(ValueError, match="entry= needs a survival model"):
            tp.GoodnessOfFit.draw(study, "event", "risk", time, entry="entry")
    with pytest.raises(ValueError, match="takes no times"):
        logistic(study, study["time"])


def test_a_published_models_times_are_aligned_by_index(study):
    model = tp.PublishedModel({"age": 0.1}, pd.DataFrame({"time": [1826], "risk": [0.1]}))
    expected = 1 - 0.9 ** (study["time"] / 1826 * np.exp(0.1 * study["age"]))
    assert_allclose(model(study, study["time"][::-1]), expected)
