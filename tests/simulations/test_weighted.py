"""The default weighted fit in small studies, with skewed markers, and in thin strata."""

import warnings
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
from joblib import Parallel, delayed

import twophase as tp
from tests.weighted.settings import HARD, HORIZON, OTHERS, Setting, case_cohort, failed_assays

pytestmark = pytest.mark.slow

SETTINGS = HARD | OTHERS
BY_REGION = case_cohort({0: 100, 1: 200, 2: 300}, "region")
NAMED = {
    "Prentice, 60 strata": (HARD["60 strata"], "prentice"),
    "Prentice, 200 strata": (HARD["200 strata"], "prentice"),
    "Prentice, stratified subcohort": (Setting(6000, 320, BY_REGION, strata=60), "prentice"),
    "Prentice, failed assays": (Setting(6000, 320, failed_assays(600)), "prentice"),
    "Prentice, failed assays, 60 strata": (
        Setting(6000, 320, failed_assays({0: 100, 1: 200, 2: 300}, "region"), strata=60),
        "prentice",
    ),
    "Borgan III": (replace(HARD["100 strata, surrogate"], strata=0), "borgan-iii"),
    "Borgan III, 100 strata": (HARD["100 strata, surrogate"], "borgan-iii"),
    "Barlow": (Setting(6000, 320, case_cohort(600)), "barlow"),
}


def covers(limits, truth):
    """A withheld interval is NaN, and counts neither way."""
    lower, upper = np.asarray(limits).T
    return np.where(np.isnan(lower), np.nan, (lower <= truth) & (truth <= upper))


def judge_fit(setting, fit):
    truth = setting.effects
    limits = fit.conf_int().loc[truth.index[:3]]
    found = {"estimate": fit.params["x"]} | dict(zip("xzb", covers(limits, truth[:3]), strict=True))
    if setting.strata or setting.cases < 80 or fit.withheld.any():
        return found
    rows, values = np.eye(len(fit.params))[-len(truth) :], truth.to_numpy()
    found["joint"] = fit.wald_test((rows[:3], values[:3])).pvalue > 0.05
    if len(truth) > 3:
        found["global"] = fit.wald_test((rows, values)).pvalue > 0.05
    profile, risk = setting.high_risk
    if setting.family == "binomial":
        found["risk"] = covers(fit.get_prediction(profile).conf_int(), risk)[0]
    elif setting.family is None:
        start = 50.0 * setting.delayed
        limits = fit.absolute_risk(profile, start + HORIZON, start)[["lower", "upper"]]
        found["risk"] = covers(limits, risk)[0]
    return found


def batch(task, seed, numbers):
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", tp.TwoPhaseWarning)
        return [task(np.random.default_rng([seed, number])) for number in numbers]


def run(task, replicates, seed):
    chunks = np.array_split(np.arange(replicates), 20)
    batches = Parallel(-1)(delayed(batch)(task, seed, chunk) for chunk in chunks)
    return pd.DataFrame([row for rows in batches for row in rows], dtype=float)


def figures(name, task, effect, replicates, seed):
    rows = run(task, replicates, seed)
    table = 100 * rows.drop(columns="estimate", errors="ignore").mean()
    if effect:
        table["bias"] = 100 * (rows["estimate"].median() / effect - 1)
    print(f"\n{name}, {replicates}: {table.round(1).to_dict()}")
    return table


def judge(name, task, effect=None, most_bias=5):
    def missed(table):
        # A test of every coefficient at once may be conservative, but must not exceed its level.
        fine = table.between(93, np.where(table.index == "global", 100, 97))
        if effect:
            fine["bias"] = abs(table["bias"]) <= most_bias
        return ~fine

    table = figures(name, task, effect, 2000, seed=1)
    if missed(table).any():  # one of many cells may miss by chance, so a miss is rerun once
        table = table.mask(missed(table), figures(name, task, effect, 10_000, seed=2))
    assert not missed(table).any(), table


def fitting(setting, fit=lambda model, rng: model.fit(), **options):
    def task(rng):
        data, design = setting.study(rng)
        while data["event"].sum() < 2:
            data, design = setting.study(rng)
        return judge_fit(setting, fit(setting.model(data, design, **options), rng))

    setting.high_risk  # noqa: B018 (cached, so that each worker need not find it)
    return task


@pytest.mark.parametrize("name", SETTINGS)
def test_the_default(name):
    setting = SETTINGS[name]
    judge(name, fitting(setting), setting.effect, 10 if name == "logistic" else 5)


@pytest.mark.parametrize("name", ["log-normal marker", "60 strata", "200 strata", "logistic"])
def test_the_textbook_fit_fails_there(name):
    task = fitting(HARD[name], estimator="ipw")
    assert figures(f"ipw, {name}", task, HARD[name].effect, 2000, seed=1)["x"] < 90


@pytest.mark.parametrize("name", NAMED)
def test_named_estimators(name):
    setting, estimator = NAMED[name]
    judge(name, fitting(setting, estimator=estimator), setting.effect)


def test_raking():
    setting = HARD["log-normal marker"]
    task = fitting(setting, lambda model, rng: tp.rake(model.fit(), "x ~ surrogate"))
    judge("raked", task, setting.effect)


@pytest.mark.parametrize("name", ["85 cases", "60 strata"])
def test_the_bootstrap(name):
    task = fitting(HARD[name], lambda model, rng: model.fit("bootstrap", replicates=100, rng=rng))
    judge(f"bootstrap, {name}", task, HARD[name].effect)


def measures(data, design):
    setting = HARD["85 cases"]
    score = data[setting.effects.index] @ setting.effects
    data = data.assign(score=score, risk=-np.expm1(-HORIZON * np.exp(setting.intercept + score)))
    follow_up = {"time": "time", "event": "event", "design": design}
    return {
        "concordance": tp.concordance(data, score="score", **follow_up),
        "Brier": tp.brier_score(data, risk="risk", at=HORIZON, **follow_up),
        "slope": tp.calibration_slope(data, score="score", **follow_up),
    }


def test_measures_with_85_cases():
    setting = HARD["85 cases"]
    population = replace(setting, size=2_000_000, cases=42_500).cohort(np.random.default_rng(0))
    truth = {name: each.estimate for name, each in measures(population, None).items()} | {
        "slope": 1
    }

    def task(rng):
        found = measures(*setting.study(rng))
        return {name: covers(each.conf_int(), truth[name]) for name, each in found.items()}

    judge("measures", task)


def test_intervals_are_hardly_wider_in_the_first_papers_setting():
    effects = tp.datasets.breast_cohort_effects()
    formula = "Surv(time, event) ~ " + " + ".join(effects.index)

    def task(rng):
        cohort = tp.datasets.breast_cohort(rng=rng)
        design = tp.CaseCohort.draw(cohort, "event", fraction=0.12, rng=rng)
        default, textbook = (
            tp.CoxPH.from_formula(formula, cohort, design, estimator=name).fit().conf_int()
            @ [-1, 1]
            for name in ("weighted", "ipw")
        )
        return default / textbook

    ratios = run(task, 2000, seed=1).mean()
    print(f"\nwidth over ipw's: {ratios.round(4).to_dict()}")
    assert (ratios <= 1.03).all()
