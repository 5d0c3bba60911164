"""A sample that is declared by its weights, with or without its cohort."""

import json
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose

import twophase as tp

SURVEY = json.loads(Path(__file__).with_name("weights.json").read_text())
COX = "Surv(time, event) ~ unfavorable + age"


@pytest.fixture
def trial(wilms):
    return wilms.assign(
        sampled=(wilms["event"] | wilms["subcohort"]) == 1,
        wt=np.where(wilms["event"] == 1, 1, 5 + wilms["stage"] / 2),
    )


def numbers(data, design):
    fit = tp.CoxPH.from_formula(COX, data, design).fit()
    risk = fit.absolute_risk({"unfavorable": 1, "age": 3}, 1826)
    return [*fit.params, *fit.bse, *risk[["risk", "se"]].iloc[0], *tp.evaluate(fit, 1826).bse]


def test_against_survey(trial):
    rows = trial[trial["sampled"]]
    design = tp.Bernoulli(rows, "sampled", weights="wt")
    fits = {
        "cox": tp.CoxPH.from_formula(COX, rows, design, estimator="ipw"),
        "logistic": tp.GLM.from_formula(
            "event ~ unfavorable + age", rows, design, family="binomial", estimator="ipw"
        ),
    }
    for name, model in fits.items():
        fit = model.fit()
        assert_allclose(fit.params, SURVEY[name], rtol=1e-7)
        # survey takes the number sampled as fixed, and so divides by one fewer.
        assert_allclose(fit.bse * np.sqrt(1154 / 1153), SURVEY[f"{name}_se"], rtol=1e-7)
    phase_two = design.covariance_by_phase(rows["age"]).phase_two
    assert_allclose(phase_two.ravel(), SURVEY["phase_two_of_total_age"], rtol=1e-10)


@pytest.mark.parametrize("outside", ["known", np.nan, 0, "no rows"])
def test_weights_are_inverse_probabilities_whatever_lies_outside(trial, outside, tmp_path):
    expected = numbers(trial, tp.Bernoulli(trial, "sampled", 1 / trial["wt"]))
    if outside == "no rows":
        trial = trial[trial["sampled"]]
    elif outside != "known":
        trial["wt"] = trial["wt"].where(trial["sampled"], outside)
    tp.Bernoulli(trial, "sampled", weights="wt", id="id").save(tmp_path / "design.json")
    design = tp.load_design(tmp_path / "design.json")
    assert_allclose(design.weights, trial["wt"].where(trial["sampled"], 0))
    assert_allclose(numbers(trial, design), expected, rtol=1e-10)
    with pytest.raises(ValueError, match="'wt' is not what the design was made from"):
        numbers(trial.assign(wt=trial["wt"] * 2), design)


def test_calibration_and_the_sieve_take_weights_as_they_take_probabilities(trial):
    found = []
    published = trial["wt"].where(trial["sampled"], 0)
    for given in ({"probability": 1 / trial["wt"]}, {"weights": published}):
        design = tp.Bernoulli(trial, "sampled", **given)
        sieve = tp.SieveGLM.from_formula(
            "event ~ unfavorable + C(stage)",
            trial,
            design,
            expensive="unfavorable",
            family="binomial",
        ).fit()
        found.append([*sieve.params, *numbers(trial, design.calibrate("~ stage + event", trial))])
    assert_allclose(*found, rtol=1e-8)


def test_the_cohorts_size_is_declared_or_listed_or_the_sum_of_the_weights(trial):
    rows = trial[trial["sampled"]]
    estimated = tp.Bernoulli(rows, "sampled", weights="wt")
    assert estimated.cohort_size == round(rows["wt"].sum())
    assert "sum of the weights" in estimated.notes[0]
    for design in (
        tp.Bernoulli(trial, "sampled", weights="wt"),
        tp.Bernoulli(rows, "sampled", weights="wt", cohort_size=4028),
        tp.GoodnessOfFit(rows, "sampled", 1 / rows["wt"], cohort_size=4028),
    ):
        assert (design.cohort_size, design.notes) == (4028, [])
    assert tp.Bernoulli(rows, "sampled", weights=1).cohort_size == 1154
    assert tp.Bernoulli(rows, "sampled", weights=1.005).cohort_size == 1160
    for size in (1154, 40_280):
        with pytest.warns(tp.WeightWarning, match=f"far from the {size:,}"):
            tp.Bernoulli(rows, "sampled", weights="wt", cohort_size=size)


def test_a_response_pattern_design_takes_the_cohorts_size():
    visits = tp.datasets.lung_cohort(rng=1)
    drawn = tp.ResponsePattern.draw(visits, "id", "y", probabilities=(0.2, 0.9, 0.5), rng=1)
    rows = visits[drawn.sampled].assign(sampled=True)
    size = drawn.cohort_size
    design = tp.ResponsePattern(rows, "id", "y", "sampled", (0.2, 0.9, 0.5), cohort_size=size)
    assert (design.cohort_size, design.notes) == (size, [])


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (lambda wt: {"weights": wt / wt.mean()}, "'wt' is below 1.*571 subjects.*normalised"),
        (lambda wt: {"weights": wt / wt.sum(), "cohort_size": 4028}, "below 1"),
        (lambda wt: {"weights": 1 / wt}, "as probability="),
        (lambda wt: {"weights": -wt}, "below 1"),
        (lambda wt: {"probability": wt}, "as weights="),
        (lambda wt: {"weights": wt.mask(wt == 1)}, "missing or 0 for the sampled 571 subjects"),
        (lambda wt: {"weights": wt.mask(wt == 1, 0)}, "missing or 0"),
        (lambda wt: {"weights": wt.mask(wt == 1, np.inf)}, "infinite"),
        (lambda wt: {"weights": wt, "cohort_size": 1000}, "smaller than the 1,154 subjects"),
        (lambda wt: {"weights": wt, "cohort_size": {0: 3622, 1: 406}}, "whole number"),
        (lambda wt: {"weights": wt, "cohort_size": 10**12}, "the limit"),
    ],
)
def test_clear_errors(trial, options, message):
    rows = trial[trial["sampled"]]
    with pytest.raises(ValueError, match=message):
        tp.Bernoulli(rows, "sampled", **options(rows["wt"]))


@pytest.mark.parametrize("options", [{}, {"probability": 0.3, "weights": "wt"}])
def test_one_of_probability_and_weights(trial, options):
    with pytest.raises(TypeError, match="probability= or weights="):
        tp.Bernoulli(trial, "sampled", **options)


@pytest.mark.slow
def test_intervals_cover_from_the_sampled_rows_alone():
    rng, count, size = np.random.default_rng(0), 2000, 3000
    truth = np.array([0.5, -np.expm1(-0.1)])
    found = []
    for _ in range(count):
        x, z = rng.normal(size=(2, size))
        onset = rng.exponential(10 * np.exp(-0.5 * x))
        cohort = pd.DataFrame({"x": x, "time": onset.clip(max=1.2), "event": onset < 1.2})
        cohort["wt"] = np.where(cohort["event"], 1.25, np.where(z > 0, 4, 12))
        rows = cohort[rng.random(size) * cohort["wt"] < 1].assign(sampled=True)
        design = tp.Bernoulli(rows, "sampled", weights="wt")
        fit = tp.CoxPH.from_formula("Surv(time, event) ~ x", rows, design).fit()
        risk = fit.absolute_risk({"x": 0.0}, 1.0)[["risk", "se", "lower", "upper"]].iloc[0]
        found.append([[fit.params["x"], fit.bse["x"], *fit.conf_int().loc["x"]], risk.to_numpy()])
    estimate, se, lower, upper = np.array(found).transpose(2, 0, 1)
    coverage = ((lower < truth) & (truth < upper)).mean(axis=0)
    print(estimate.mean(axis=0), truth, estimate.std(axis=0), se.mean(axis=0), coverage)
    assert_allclose(estimate.mean(axis=0), truth, rtol=0.02)
    assert_allclose(coverage, 0.95, atol=0.02)


def test_a_published_file_needs_no_flag(wilms):
    rows = wilms.assign(wt=1 + 4 * (wilms["event"] == 0), sampled=1)
    assert tp.Bernoulli(rows, weights="wt").weights.equals(
        tp.Bernoulli(rows, "sampled", weights="wt").weights
    )
    with pytest.raises(ValueError, match="missing or 0 for the sampled"):
        tp.Bernoulli(rows.assign(wt=rows["wt"].mask(rows["id"] > 9)), weights="wt")
