"""Bias, coverage and the level of the proportional-hazards test, in the breast cancer cohort."""

import numpy as np
import pandas as pd
import pytest

import twophase as tp

pytestmark = pytest.mark.slow

EFFECTS = tp.datasets.breast_cohort_effects()
FORMULA = "Surv(time, event) ~ " + " + ".join(EFFECTS.index)
WOMEN = pd.DataFrame([[43, 12.5, 0, 1, 0, 1, 0], [48, 11, 1, 0, 1, 1, 1]], columns=EFFECTS.index)
BY_5, BY_13 = (tp.datasets.breast_cohort_risk(WOMEN, time) for time in (5, 13))
TRUTH = np.r_[EFFECTS, BY_13, (BY_13 - BY_5) / (1 - BY_5)]
NAMES = [*EFFECTS.index, "risk, typical", "risk, high", "risk 5-13, typical", "risk 5-13, high"]
ANALYSES = {
    "full cohort": (None, "ipw"),
    "ipw": ("plain", "ipw"),
    "ipw, stratified": ("stratified", "ipw"),
    "prentice": ("plain", "prentice"),
    "self-prentice": ("plain", "self-prentice"),
    "lin-ying": ("plain", "lin-ying"),
    "borgan-i": ("stratified", "borgan-i"),
    "borgan-ii": ("stratified", "borgan-ii"),
    "weighted": ("plain", "weighted"),
    "weighted, stratified": ("stratified", "weighted"),
    "borgan-iii": ("stratified", "borgan-iii"),
    "barlow": ("plain", "barlow"),
}


def replicate(kind, estimator, rng):
    cohort = tp.datasets.breast_cohort(rng=rng)
    strata = ["white", cohort["age"] > 42.8] if kind == "stratified" else None
    design = kind and tp.CaseCohort.draw(
        cohort, "event", fraction=0.12, strata=strata, id="id", rng=rng
    )
    fit = tp.CoxPH.from_formula(FORMULA, cohort, design, estimator=estimator).fit()
    risks = fit.absolute_risk(WOMEN.iloc[[0, 1, 0, 1]], 13, start=np.array([0, 0, 5, 5]))
    lower, upper = np.vstack([fit.conf_int(), risks[["lower", "upper"]]]).T
    rejected = fit.test_proportional_hazards()["pvalue"] < 0.05
    return np.r_[fit.params, risks["risk"]], (lower <= TRUTH) & (upper >= TRUTH), rejected


def simulate(name, replicates, seed):
    rng = np.random.default_rng([seed, list(ANALYSES).index(name)])
    estimates, covered, rejected = zip(
        *(replicate(*ANALYSES[name], rng) for _ in range(replicates)), strict=True
    )
    bias = (np.mean(estimates, axis=0) - TRUTH) / np.std(estimates, axis=0)
    table = pd.DataFrame({"bias / sd": bias, "coverage": np.mean(covered, axis=0)}, NAMES)
    level = pd.concat(rejected, axis=1).mean(axis=1)
    print(
        f"\n{name}, {replicates} replicates\n{table.join(level.rename('level'), how='outer').round(4)}"
    )
    return bias, pd.concat([table["coverage"], 1 - level.add_prefix("test of ")])


@pytest.mark.parametrize("name", ANALYSES)
def test_coverage_and_level(name):
    bias, rates = simulate(name, 2000, seed=1)
    missed = ~rates.between(0.935, 0.965)
    if missed.any():  # one of many cells may miss by chance, so a miss is rerun once, at length
        rates[missed] = simulate(name, 10_000, seed=2)[1][missed]
    assert rates.between(0.935, 0.965).all(), rates
    assert np.abs(bias).max() < 0.25
