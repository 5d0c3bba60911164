"""A fit's own sample is never judged as if it were a cohort, and other data is left alone."""

import io

import numpy as np
import pandas as pd
import pytest

import twophase as tp

COHORT = tp.datasets.wilms()
DESIGN = tp.CaseCohort(COHORT, "event", "subcohort", "local_unfavorable", id="id")
SAMPLE = COHORT[DESIGN.sampled]
MEASURED = COHORT.assign(unfavorable=COHORT["unfavorable"].where(DESIGN.sampled))
FORMULA = "Surv(time, event) ~ unfavorable + advanced + age"
REFUSAL = "own two-phase sample.*design="


def cox(data=COHORT, design=DESIGN, formula=FORMULA, **options):
    return tp.CoxPH.from_formula(formula, data, design, **options).fit()


def unlabelled(rows):
    return rows.drop(columns="id").sample(frac=1, random_state=1).reset_index(drop=True)


OWN = {
    "as they are": {"data": SAMPLE},
    "no labels": {"data": unlabelled(SAMPLE)},
    "from a file": {"data": pd.read_csv(io.StringIO(SAMPLE.to_csv()), dtype={"age": "float32"})},
    "some": {"data": SAMPLE.query("study == 4")},
    "some, no labels": {"data": unlabelled(SAMPLE)[:300]},
    "another assay": {"data": SAMPLE.assign(unfavorable=SAMPLE["local_unfavorable"])},
    "subset": {"data": COHORT, "subset": DESIGN.sampled},
}


@pytest.mark.parametrize("given", OWN.values(), ids=OWN)
def test_the_fits_own_sampled_rows_need_their_design(given):
    base = cox(formula="Surv(time, event) ~ age")
    with pytest.raises(ValueError, match=REFUSAL):
        tp.evaluate(cox(), 1826, **given)
    with pytest.raises(ValueError, match=REFUSAL):
        tp.added_value(base, cox(), 1826, **given)


def test_the_advice_gives_the_cohorts_score():
    for given in ({}, {"data": SAMPLE, "design": DESIGN}):
        brier = tp.evaluate(cox(), 1826, **given)["brier at 1826"]
        assert brier.estimate == pytest.approx(0.112, abs=5e-4)


def nested():
    design = tp.NestedCaseControl.draw(COHORT, "time", "event", rng=1)
    fit = tp.ConditionalLogit.from_formula(FORMULA, COHORT, design).fit()
    return fit, COHORT[design.sampled]


def sample_alone():
    design = tp.CaseCohort(SAMPLE, "event", "subcohort", cohort_size=len(COHORT))
    return cox(SAMPLE, design), SAMPLE


def only_results():
    rows = SAMPLE[SAMPLE["id"] % 9 > 0]
    return cox(rows, DESIGN.adjust_for_nonresponse(COHORT, COHORT["id"] % 9 > 0)), rows


def logistic():
    return tp.GLM.from_formula("event ~ unfavorable", COHORT, DESIGN, family="binomial").fit()


def sieve(design):
    options = {"expensive": "unfavorable", "family": "binomial"}
    return tp.SieveGLM.from_formula("event ~ unfavorable", MEASURED, design, **options).fit()


FITS = {
    "nested": nested,
    "failed assays": only_results,
    "sample alone": sample_alone,
    "trained on a part": lambda: (cox(subset=COHORT["study"] == 3), SAMPLE.query("study == 4")),
    "calibrated": lambda: (cox(design=DESIGN.calibrate("~ age", COHORT)), SAMPLE),
    "few values": lambda: (logistic(), unlabelled(SAMPLE)),
    "few values, some": lambda: (logistic(), SAMPLE[:300].reset_index(drop=True)),
    "sieve": lambda: (sieve(tp.CaseCohort(COHORT, "event", "subcohort")), SAMPLE),
    "sieve with no design": lambda: (sieve(None), SAMPLE),
}


@pytest.mark.parametrize("make", FITS.values(), ids=FITS)
def test_every_kind_of_fit(make):
    fit, rows = make()
    with pytest.raises(ValueError, match=REFUSAL):
        tp.evaluate(fit, data=rows)


def test_a_cohort_whose_marker_is_empty_outside_the_sample():
    with pytest.raises(ValueError, match=REFUSAL), pytest.warns(tp.MissingDataWarning):
        tp.evaluate(cox(MEASURED), 1826, data=MEASURED)


def test_whole_cohorts_are_judged_unweighted_even_if_they_are_numbered_alike():
    other = COHORT.sample(500, random_state=1).set_axis(SAMPLE.index[:500]).assign(id=SAMPLE["id"])
    fit = logistic()
    for data in (COHORT, COHORT[:200], other, unlabelled(other)):
        expected = np.mean((data["event"] - fit.predict(data)) ** 2)
        assert tp.evaluate(fit, data=data)["brier"].estimate == pytest.approx(expected)
        assert tp.evaluate(cox(), data=data)["concordance"].design is None


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"fpr": 0.1}, "fpr=.*times="),
        ({"censoring": "~ age"}, "censoring=.*times="),
    ],
)
def test_options_that_need_times(options, message):
    with pytest.raises(ValueError, match=message):
        tp.evaluate(cox(), **options)
    with pytest.raises(ValueError, match=message):
        tp.added_value(cox(), cox(), **options)


@pytest.mark.parametrize("options", [{"replicates": 999}, {"n_jobs": 2}, {"progress": True}])
def test_options_of_the_bootstrap_need_it(options):
    with pytest.raises(ValueError, match="for method='bootstrap'"):
        tp.added_value(cox(), cox(), **options)


def test_the_members_of_the_fits_own_sets_are_its_sample(wilms):
    design = tp.NestedCaseControl.draw(wilms, "time", "event", controls_per_case=5, id="id", rng=1)
    fit = tp.CoxPH.from_formula("Surv(time, event) ~ unfavorable + age", wilms, design).fit()
    with pytest.raises(ValueError, match="own two-phase sample"):
        tp.evaluate(fit, 1500, data=design.sets.merge(wilms, on="id"))
