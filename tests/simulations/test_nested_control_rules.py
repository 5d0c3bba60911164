"""Bias and coverage where a control serves once or is never a case, with new cohorts each time."""

from functools import partial
from itertools import product

import numpy as np
import pandas as pd
import pytest

import twophase as tp
from tests.nested.cohorts import CONTROL_RULES, common_outcome, draw
from tests.simulations.test_nested import REPLICATES, coefficients, first_row, run, table

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore::twophase.WeightWarning")]

FORMULA = "Surv(time, event) ~ x + z"
PROFILE = pd.DataFrame({"x": [0.0], "z": 0.0})
HORIZON, LATE_START = 9.999, 2.0


def with_failures(data, design, rng):
    worked = pd.Series(rng.random(len(data)) < 0.8 + 0.1 * data["event"])
    return design.adjust_for_nonresponse(data, worked)


def fit_by(method, formula, data, design, rng):
    hidden = data.assign(x=data["x"].where(design.sampled))
    if method == "conditional":
        return tp.ConditionalLogit.from_formula(formula, hidden, design).fit()
    if method == "sieve":
        return tp.SieveCoxPH.from_formula(formula, hidden, design, expensive="x").fit()
    if method == "imputation":
        options = {"model": tp.CoxPH, "impute": "x ~ z"}
        return tp.MultipleImputation.from_formula(formula, hidden, design, **options).fit(rng=rng)
    if method == "smoothed":
        design = design.smooth()
    if method == "calibrated":
        design = design.calibrate("~ z + time + event", data)
    if method == "failed assays":
        design = with_failures(data, design, rng)
    options = {"cov_type": "bootstrap", "replicates": 100, "rng": rng, "progress": False}
    model = tp.CoxPH.from_formula(formula, hidden, design)
    return model.fit(**options) if method == "bootstrap" else model.fit()


def analyse(data, rng, methods, **options):
    design, rows = draw(data, rng, **options), {}
    formula = FORMULA.replace("time", "entry, time") if "entry" in options else FORMULA
    start = {"start": LATE_START} if "entry" in options else {}
    for method in methods:
        fit = fit_by(method, formula, data, design, rng)
        rows |= coefficients(method, fit)
        rows[f"{method} risk"] = first_row(fit.absolute_risk(PROFILE, HORIZON, **start))
    return table(rows)


def true_values(methods, setting, options):
    risk = -np.expm1(-(HORIZON - LATE_START * ("entry" in options)) * setting.get("rate", 0.0197))
    values = {"x": setting.get("effect", 0.9), "z": 0.3, "risk": risk}
    return {f"{method} {term}": values[term] for method in methods for term in values}


def judge(name, methods, setting, options):
    """Require little bias and 93 to 97% coverage. A method that misses is rerun once, for longer."""

    def misses(methods, replicates, rng):
        truth = true_values(methods, setting, options)
        analyses = {name: partial(analyse, methods=methods, **options)}
        frame = run(partial(common_outcome, **setting), analyses, truth, replicates, rng).loc[name]
        good = frame["coverage"].between(0.93, 0.97) & (frame["bias"].abs() < 0.15 * frame["sd"])
        return set(frame.index[~good | (frame["failed"] > 0.01 * replicates)])

    if missed := misses(methods, REPLICATES, 1):
        again = sorted({term.rsplit(" ", 1)[0] for term in missed})
        missed &= misses(again, 5 * REPLICATES, 2)
    assert not missed


SETTINGS = {
    "common": ({}, {}),
    "small": ({"size": 400}, {}),
    "skewed": ({"skewed": True, "effect": 0.5}, {}),
    "running out": ({"size": 1000, "effect": 1.5, "rate": 0.03}, {"controls_per_case": 3}),
    "entry": ({"staggered": True}, {"entry": "entry", "match": "z", "caliper": {"age": 3}}),
    "counter-matched": ({"size": 1000}, {"counter_match": "z"}),
}


@pytest.mark.parametrize(
    ("name", "rule"),
    [
        *product(["common", "small", "skewed"], CONTROL_RULES),
        *product(["running out", "entry"], ["once", "both"]),
        ("counter-matched", "both"),
    ],
)
def test_weighted_fits(name, rule):
    setting, options = SETTINGS[name]
    judge(f"{name}, {rule}", ["weighted"], setting, options | CONTROL_RULES[rule])


@pytest.mark.parametrize("name", ["common", "skewed"])
def test_conditional_fits_with_a_common_entry(name):
    setting, options = SETTINGS[name]
    judge(f"{name}, once", ["conditional"], setting, options | CONTROL_RULES["once"])


@pytest.mark.parametrize("name", ["small", "running out"])
def test_conditional_fits_that_miss_the_target_are_no_worse_than_with_reuse(name):
    """Few pairs bias any conditional fit, and its intervals are wide once most subjects are used."""
    setting, options = SETTINGS[name]
    analyses = {
        f"{name}, {rule}": partial(analyse, methods=["conditional"], reuse=reuse, **options)
        for rule, reuse in [("once", False), ("reused", True)]
    }
    truth = true_values(["conditional"], setting, options)
    found = run(partial(common_outcome, **setting), analyses, truth)
    once, reused = (found.loc[each] for each in analyses)
    assert ((once["bias"] - reused["bias"]).abs() < 0.15 * reused["sd"]).all()
    assert (once["coverage"] >= 0.93).all()


def test_other_weights():
    judge("common, once", ["smoothed", "calibrated", "failed assays"], {}, CONTROL_RULES["once"])


@pytest.mark.parametrize("method", ["sieve", "imputation", "bootstrap"])
def test_slower_methods(method):
    judge("600, both", [method], {"size": 600}, CONTROL_RULES["both"])


@pytest.mark.parametrize("rule", ["once", "non-cases"])
def test_the_conditional_fits_that_are_refused_would_be_biased(rule):
    def unaware(data, rng):
        design = draw(data, rng, entry="entry", controls_per_case=2, **CONTROL_RULES[rule])
        with pytest.raises(ValueError, match="controls who stand for everyone at risk"):
            tp.ConditionalLogit.from_formula(FORMULA, data, design)
        members = design.sets.merge(data, on="id")
        return tp.ConditionalLogit.from_formula("case ~ x + z", members, groups="set").fit()

    cohort = partial(common_outcome, staggered=rule == "once")
    found = run(cohort, {rule: unaware}, {"x": 0.9, "z": 0.3}).loc[rule, "x"]
    assert abs(found["bias"]) > 0.3 * found["sd"]
