"""Prentice beyond cch, Barlow and Borgan III; case_cohort.R made the frozen values."""

import json
import re
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from scipy.optimize import minimize

import twophase as tp
from twophase.models.cox.estimators import ESTIMATORS

HERE = Path(__file__).parent
R = json.loads((HERE / "case_cohort.json").read_text())
DATA = pd.read_csv(HERE / "reference.csv")
DATA["clinic"] = DATA["s"] + (DATA["id"] % 3).astype(str)
DATA["assayed"] = DATA["id"] % np.where(DATA["event"], 4, 9) != 0
PLAIN = tp.CaseCohort(DATA, "event", "subcohort", id="id")
STRATIFIED = tp.CaseCohort(DATA, "event", "subcohort", "s", id="id")


def model(right, design, estimator, data=DATA, **options):
    formula = f"Surv(entry, time, event) ~ {right}"
    return tp.CoxPH.from_formula(formula, data, design, estimator=estimator, **options)


@pytest.mark.filterwarnings("ignore::twophase.WeightWarning")
@pytest.mark.parametrize("cuts", [[], [4, 8]])
@pytest.mark.parametrize("r", R["fits"], ids=lambda r: f"{r['estimator']}-{r['right']}-{r['ties']}")
def test_robust_errors_are_coxphs(r, cuts):
    rows = tp.split_follow_up(DATA, "time", "event", cuts, entry="entry")
    stratified = [STRATIFIED] * (r["estimator"] == "prentice" and "strata" in r["right"])
    for design in [PLAIN, *stratified]:
        fit = model(r["right"], design, r["estimator"], rows, ties=r["ties"]).fit("robust")
        assert_allclose(fit.params, r["params"], rtol=1e-6)
        assert_allclose(fit.bse, r["robust"], rtol=1e-6)


def test_barlows_default_is_the_robust_variance():
    assert model("x", PLAIN, "barlow").fit().cov_type == "robust"


def test_prentice_in_one_sampling_stratum_is_cch_there():
    fit = model("x + z", STRATIFIED, "prentice", subset=DATA["s"] == "a").fit()
    assert_allclose(fit.params, R["subset"]["params"], rtol=1e-6)
    assert_allclose(fit.bse, R["subset"]["bse"], rtol=1e-6)


def test_prentices_default_errors_in_strata_are_a_little_above_the_robust_ones():
    cohort = tp.datasets.breast_cohort(rng=1)
    design = tp.CaseCohort.draw(cohort, "event", fraction=0.12, rng=2)
    formula, thin = "Surv(time, event) ~ marker + strata(clinic)", cohort["id"] % 100
    prentice = tp.CoxPH.from_formula(
        formula, cohort.assign(clinic=thin), design, estimator="prentice"
    )
    assert 1 < prentice.fit().bse["marker"] / prentice.fit("robust").bse["marker"] < 1.25


def maximum_by_hand(in_risk_set, event_weights):
    """Maximise Breslow's pseudo-likelihood, given everyone's weight in each case's risk set."""
    data = DATA.assign(time=DATA["time"] + DATA["id"] / 1000)
    x, cases = data[["x", "z"]].to_numpy(), np.flatnonzero(event_weights)
    times = data["time"].to_numpy()[cases, None]
    at_risk = (data["entry"].to_numpy() < times) & (times <= data["time"].to_numpy())
    weights = at_risk * np.array([in_risk_set(case) for case in cases])

    def minus_log_likelihood(beta):
        return event_weights[cases] @ (np.log(weights @ np.exp(x @ beta)) - x[cases] @ beta)

    return data, minimize(minus_log_likelihood, np.zeros(2), method="Nelder-Mead", tol=1e-10).x


def test_borgan_iii_shares_the_swap_among_the_stratums_members():
    member, stratum = DATA["subcohort"].to_numpy(), DATA["s"].to_numpy()
    by_stratum = DATA.groupby("s")["subcohort"]
    weight, size = (by_stratum.transform(how).to_numpy() for how in ("mean", "sum"))

    def in_risk_set(case):
        weights = member / weight
        if not member[case]:
            weights *= 1 - (stratum == stratum[case]) / size
            weights[case] = 1 / weight[case]
        return weights

    data, expected = maximum_by_hand(in_risk_set, DATA["event"].to_numpy())
    assert_allclose(model("x + z", STRATIFIED, "borgan-iii", data).fit().params, expected, 1e-6)


def test_borgan_iii_is_within_the_random_swaps_of_cchs(wilms):
    design = tp.CaseCohort(wilms, "event", "subcohort", "local_unfavorable")
    formula = "Surv(time, event) ~ unfavorable + advanced + age"
    fit = tp.CoxPH.from_formula(formula, wilms, design, estimator="borgan-iii").fit()
    mean, sd = (np.reshape(R["swaps"][name], (2, 3)) for name in ("mean", "sd"))
    assert (np.abs(fit.params - mean[0]) < sd[0] / 4).all()
    assert_allclose(fit.bse, mean[1], rtol=0.02)  # cchs counts the members' own events in phase two


def test_prentice_after_failed_assays_weights_by_the_chance_of_a_result():
    sampled = DATA[PLAIN.sampled]
    chance = DATA["event"].map(sampled.groupby("event")["assayed"].mean())
    result = (DATA["assayed"] / chance).to_numpy()
    members = DATA["subcohort"].to_numpy() * result

    def in_risk_set(case):
        return np.where(np.arange(len(DATA)) == case, members[members > 0].mean(), members)

    data, expected = maximum_by_hand(in_risk_set, DATA["event"].to_numpy() * result)
    data["x"] = data["x"].where(DATA["assayed"])
    design = PLAIN.adjust_for_nonresponse(DATA, "assayed")
    assert_allclose(model("x + z", design, "prentice", data).fit().params, expected, 1e-6)


@pytest.mark.parametrize(
    ("estimator", "right"),
    [("prentice", "x + strata(s)"), ("borgan-iii", "x"), ("borgan-iii", "x + strata(z)")],
)
def test_the_bootstrap_agrees(wilms, estimator, right):
    data = wilms.assign(entry=0, x=wilms["age"], z=wilms["study"], s=wilms["local_unfavorable"])
    design = tp.CaseCohort(data, "event", "subcohort", "s")
    if estimator == "prentice":
        design = design.adjust_for_nonresponse(data, data["id"] % 7 > 0)
    own, child = model(right, design, estimator, data), {"x": 3, "s": 0, "z": 3}
    analytic, resampled = own.fit(), own.fit("bootstrap", replicates=300, rng=1, progress=False)
    assert_allclose(resampled.bse, analytic.bse, rtol=0.15)
    assert_allclose(*(f.absolute_risk(child, 1826) for f in (resampled, analytic)), rtol=0.15)


DESIGNS = {
    "plain": PLAIN,
    "stratified": STRATIFIED,
    "failed": PLAIN.adjust_for_nonresponse(DATA, "assayed"),
    "stratified, failed": STRATIFIED.adjust_for_nonresponse(DATA, "assayed"),
    "calibrated": PLAIN.calibrate("~ z", DATA),
    "calibrated, failed": PLAIN.calibrate("~ z", DATA).adjust_for_nonresponse(DATA, "assayed"),
}


@pytest.mark.parametrize("right", ["x", "x + strata(z)", "x + strata(clinic, z)"])
@pytest.mark.parametrize("design", DESIGNS)
@pytest.mark.parametrize("estimator", ESTIMATORS)
def test_whatever_a_message_recommends_is_fitted(estimator, design, right, recwarn):
    try:
        message = " ".join(model(right, DESIGNS[design], estimator).fit().notes)
    except ValueError as error:
        message = str(error)
        assert "weighted" in message
    named = set(re.findall(r"'([a-z-]+)'", message)) & set(ESTIMATORS)
    for other in (named | {"weighted"}) - {estimator}:
        assert np.isfinite(model(right, DESIGNS[design], other).fit().bse).all()
