"""Simulated cohorts with a marker `x` that depends on one or six cheap covariates."""

import numpy as np
import pandas as pd
from scipy.special import expit

import twophase as tp

EFFECTS = {"z1": 0.5, "z2": -0.3, "z3": 0.2, "z4": 0.4, "z5": -0.4, "z6": 0.3}
RATE = 0.007
INTERCEPTS = {"case": -2.7, "y": 1.0}


def cheap_terms(covariates):
    return list(EFFECTS)[:covariates]


def truth(covariates, effect):
    return {"x": effect} | {name: EFFECTS[name] for name in cheap_terms(covariates)}


def cohort(rng, covariates=1, effect=0.5, marker="normal", size=2000):
    """The marker's correlation with z1 is 0.5; with six covariates the multiple one is 0.58.

    The outcomes are (time, event), with about 8% events, the binary `case` and the continuous `y`.
    """
    rng = np.random.default_rng(rng)
    normal = rng.normal(size=(3, size))
    shares = np.array([[0.5], [0.3], [0.2]])
    binary = 1.0 * (rng.random((3, size)) < shares)
    z = np.vstack([normal[0], 0.3 * normal[0] + np.sqrt(0.91) * normal[1], normal[2], binary])
    others = np.vstack([normal[1:], (binary - shares) / np.sqrt(shares * (1 - shares))])
    weight = 0.3 if covariates > 1 else 0.0
    index = 0.5 * z[0] + weight * np.array([1, -1, 1, -1, 1]) @ others / np.sqrt(5)
    spread = np.sqrt(0.75 - weight**2)
    noise = spread * rng.normal(size=size)
    x = {
        "normal": lambda: index + noise,
        "log-normal": lambda: np.exp(0.7 * (index + noise)) - 1.28,
        "binary": lambda: 2.0 * (rng.random(size) < expit(2.5 * index - 1)) - 0.7,
        "curved": lambda: 0.7 * index + 0.25 * (z[0] ** 2 - 1) + noise,
        "product": lambda: 0.7 * index + 0.35 * z[0] * z[2] + noise,
        "changing spread": lambda: index + np.exp(0.3 * z[0]) * noise,
        "exponential errors": lambda: index + spread * (rng.exponential(size=size) - 1),
    }[marker]()
    names = cheap_terms(covariates)
    eta = effect * x + np.array([EFFECTS[name] for name in names]) @ z[:covariates]
    onset = rng.exponential(np.exp(-eta) / RATE)
    censoring = np.minimum(rng.exponential(30, size), 10)
    columns = {
        "id": np.arange(size),
        "time": np.minimum(onset, censoring),
        "event": 1 * (onset <= censoring),
        "case": 1 * (rng.random(size) < expit(INTERCEPTS["case"] + eta)),
        "y": INTERCEPTS["y"] + eta + rng.normal(size=size),
        "x": x,
    }
    return pd.DataFrame(columns | dict(zip(names, z, strict=False)))


def draw(kind, data, rng, size=400):
    """Draw about `size` subjects for the survival outcome."""
    names = [name for name in EFFECTS if name in data]
    cases = data["event"].sum()
    if kind == "case-cohort":
        fraction = (size - cases) / (len(data) - cases)
        return tp.CaseCohort.draw(data, "event", fraction=fraction, id="id", rng=rng)
    if kind == "goodness of fit":
        baseline = pd.DataFrame({"time": [10], "cumulative_hazard": [10 * RATE]})
        external = tp.PublishedModel({name: EFFECTS[name] + 0.1 for name in names}, baseline)
        return tp.GoodnessOfFit.draw(
            data, "event", external, "time", size / cases - 1, id="id", rng=rng
        )
    working = tp.CoxPH.from_formula(f"Surv(time, event) ~ {' + '.join(names)}", data).fit()
    residual = working if kind == "banded residuals" else working.resid_martingale
    return tp.ResidualExtremes.draw(data, residual, size, id="id", rng=rng)


DESIGNS = ["case-cohort", "goodness of fit", "extreme residuals"]
