"""One cohort, and every kind of fit that takes a formula."""

from functools import cache

import numpy as np
import pandas as pd
from scipy import stats  # noqa: F401 (formulas call it)

import twophase as tp

SURVIVAL = "Surv(time, event)"
IMPUTATIONS = {"imputations": 4, "rng": 1}


@cache
def cohort(size=1500):
    """A skewed marker x and an age, both with strong effects, so that a sample is not like it."""
    rng = np.random.default_rng(7)
    data = pd.DataFrame({"id": np.arange(size), "age": rng.normal(50, 8, size).round(1)})
    data["x"] = np.exp(0.5 * rng.normal(size=size) + 0.01 * (data["age"] - 50))
    data["sex"], data["stage"] = rng.choice(["f", "m"], size), rng.integers(1, 5, size)
    data["year"] = rng.integers(2015, 2020, size)
    since = data["year"] - 2017
    eta = 1.2 * np.log(data["x"]) + 0.08 * (data["age"] - 50) + 0.25 * since**2 + 0.2 * since
    time = rng.exponential(40 / np.exp(eta))
    return data.assign(time=np.minimum(time, 1.5), event=(time < 1.5) * 1, since=since)


@cache
def case_cohort():
    return tp.CaseCohort.draw(cohort(), "event", size=250, id="id", rng=1)


@cache
def nested():
    return tp.NestedCaseControl.draw(cohort(), "time", "event", controls_per_case=2, id="id", rng=1)


def measured(design, data=None, fill=np.nan):
    data = cohort() if data is None else data
    return data.assign(x=data["x"].where(design.is_sampled[data["id"]], fill))


def visits(data):
    rows = data.loc[data.index.repeat(2)].assign(visit=np.tile([0, 1], len(data)))
    chance = 0.2 + 0.5 * rows["event"]
    return rows.assign(y=np.random.default_rng(3).random(len(rows)) < chance).reset_index(drop=True)


def _longitudinal(terms, data):
    design = tp.Stratified(visits(cohort()), case_cohort().is_sampled.repeat(2), "event", id="id")
    options = {"visit": "visit", "latent": None}
    return tp.MarginalizedTransition.from_formula(f"y ~ {terms}", visits(data), design, **options)


def _survival(kind, design=case_cohort, **options):
    return lambda terms, data: kind.from_formula(f"{SURVIVAL} ~ {terms}", data, design(), **options)


def _binary(kind, **options):
    return lambda terms, data: kind.from_formula(
        f"event ~ {terms}", data, case_cohort(), family="binomial", **options
    )


MODELS = {
    "Cox": _survival(tp.CoxPH),
    "Prentice": _survival(tp.CoxPH, estimator="prentice"),
    "conditional": _survival(tp.ConditionalLogit, nested),
    "GLM": _binary(tp.GLM),
    "longitudinal": _longitudinal,
    "sieve Cox": _survival(tp.SieveCoxPH, expensive="x"),
    "sieve GLM": _binary(tp.SieveGLM, expensive="x"),
    "imputed Cox": _survival(tp.MultipleImputation, model=tp.CoxPH, impute="x ~ age"),
    "imputed GLM": _binary(tp.MultipleImputation, model=tp.GLM, impute="log(x) ~ age"),
}


def design_of(name):
    return nested() if name == "conditional" else case_cohort()


def model(name, terms, data=None):
    return MODELS[name](terms, measured(design_of(name), data))


def fit(name, terms, data=None):
    return model(name, terms, data).fit(**(IMPUTATIONS if "imputed" in name else {}))
