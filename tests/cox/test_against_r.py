"""CoxPH beside R's coxph, cch and svycoxph; reference.R made the frozen values."""

import json
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose

import twophase as tp

HERE = Path(__file__).parent
R = json.loads((HERE / "reference.json").read_text())
DATA = pd.read_csv(HERE / "reference.csv")
NEW = pd.DataFrame({"x": [0.5], "z": 1, "o": 0.2, "s": "b"})
NAMED = ["prentice", "self-prentice", "lin-ying", "borgan-i", "borgan-ii"]
WILMS = "Surv(time, event) ~ unfavorable + advanced + age"


def close(actual, desired):
    assert_allclose(actual, desired, rtol=1e-6, atol=1e-8)


def known_weights(data):
    return tp.Bernoulli(data, data["id"] > 0, "p", id="id")


@pytest.mark.parametrize(
    "r", R["grid"], ids=lambda r: f"{r['formula']}-{r['ties']}-{r['weighted']}"
)
def test_ties_entry_strata_offsets_and_weights(r):
    design = known_weights(DATA) if r["weighted"] else None
    model = tp.CoxPH.from_formula(r["formula"], DATA, design, ties=r["ties"], estimator="ipw")
    fit = model.fit()
    close(fit.params, r["params"])
    close(model.fit("robust").bse, r["robust"])
    close(fit.objective, r["llf"])
    close(fit.resid_martingale[:25], r["martingale"])
    close(fit.resid_score[:25], r["score"])
    close(fit.resid_dfbeta[:25], r["dfbeta"])
    close(np.sort(fit.resid_schoenfeld["x"])[:25], r["schoenfeld"])
    hazard = fit.cumulative_hazard(NEW, [3, 9], start=0)
    close(hazard["hazard"], r["hazard"])
    if not r["weighted"]:
        close(fit.bse, r["nonrobust"])
        close(hazard["se"], r["hazard_se"])
        for transform, statistics in r["zph"].items():
            close(fit.test_proportional_hazards(transform)["statistic"], statistics)


def split_rows(data, cuts):
    return tp.split_follow_up(data, "time", "event", cuts, entry="entry")


@pytest.mark.parametrize("declared_on", ["subjects", "rows"])
def test_time_varying_effect(declared_on):
    rows = split_rows(DATA, [4, 8])
    design = known_weights(DATA if declared_on == "subjects" else rows)
    formula = "Surv(entry, time, event) ~ x + z + x:I(period - 1)"
    fit = tp.CoxPH.from_formula(formula, rows, design, estimator="ipw").fit()
    close(fit.params, R["varying"]["params"])
    close(fit.bse, R["varying"]["robust"])


@pytest.mark.parametrize("cuts", [[], [4, 8]])
@pytest.mark.parametrize("estimator", NAMED)
def test_named_estimators_with_delayed_entry(estimator, cuts):
    design = tp.CaseCohort(
        DATA, "event", "subcohort", "s" if "borgan" in estimator else None, id="id"
    )
    formula = "Surv(entry, time, event) ~ x + z"
    fit = tp.CoxPH.from_formula(formula, split_rows(DATA, cuts), design, estimator=estimator).fit()
    close(fit.params, R["delayed"][estimator]["params"])
    close(fit.bse, R["delayed"][estimator]["bse"])


@pytest.mark.parametrize("estimator", [*NAMED, "ipw"])
def test_wilms_case_cohort(wilms, estimator):
    strata = "local_unfavorable" if estimator.startswith(("borgan", "ipw")) else None
    design = tp.CaseCohort(wilms, "event", "subcohort", strata)
    wilms["unfavorable"] = wilms["unfavorable"].where(design.sampled)
    fit = tp.CoxPH.from_formula(WILMS, wilms, design, estimator=estimator).fit()
    close(fit.params, R["wilms"][estimator]["params"])
    # survey centres phase one's sum of squares with a factor N / (N - 1)
    assert_allclose(
        fit.bse, R["wilms"][estimator]["bse"], rtol=2e-4 if estimator == "ipw" else 1e-6
    )


def test_wilms_full_cohort(wilms):
    fit = tp.CoxPH.from_formula(WILMS, wilms).fit()
    close(fit.params, R["wilms"]["full"]["params"])
    close(fit.bse, R["wilms"]["full"]["bse"])
