"""Bias and coverage under nested case-control sampling, with a new cohort in each replicate."""

from functools import cache, partial

import numpy as np
import pandas as pd
import pytest
from scipy import stats

import twophase as tp
from tests.nested import cohorts
from twophase.designs.nested.sets import fill_sets

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore::twophase.WeightWarning")]

REPLICATES = 2000
HORIZON = 15.0
EFFECTS = tp.datasets.breast_cohort_effects()
PROFILE = {"age": 44, "menarche": 12, "biopsy": 0, "pregnancy": 1, "relative": 0, "white": 1}


def with_bands(data):
    quartiles = 42.8 + 4.11 * np.array([-0.6745, 0, 0.6745])
    return data.assign(quartile=np.digitize(data["age"], quartiles), year=data["age"].round())


WOMAN = with_bands(pd.DataFrame([PROFILE | {"marker": 1.0}]))
RISK = tp.datasets.breast_cohort_risk(WOMAN, HORIZON).item()


def breast(rng):
    data = with_bands(tp.datasets.breast_cohort(rng=rng))
    data["surrogate"] = data["marker"] + rng.normal(size=len(data)) > 1
    return data


def formula(without=()):
    return "Surv(time, event) ~ " + " + ".join(EFFECTS.index.drop(list(without)))


def table(rows):
    return pd.DataFrame.from_dict(rows, "index", columns=["estimate", "se", "lower", "upper"])


def first_row(estimates):
    return estimates.to_numpy()[0, 1:5]


def coefficients(method, fit):
    columns = np.column_stack([fit.params, fit.bse, fit.conf_int()])
    return {f"{method} {term}": row for term, row in zip(fit.params.index, columns, strict=True)}


def describe(method, fit):
    risk = first_row(fit.absolute_risk(WOMAN, HORIZON))
    return coefficients(method, fit) | {f"{method} risk": risk}


def both_methods(data, rng, methods=("conditional", "weighted"), absorbed=(), **options):
    design = tp.NestedCaseControl.draw(data, "time", "event", rng=rng, **options)
    models = {
        "conditional": lambda: tp.ConditionalLogit.from_formula(formula(absorbed), data, design),
        "weighted": lambda: tp.CoxPH.from_formula(formula(), data, design),
        "smoothed": lambda: tp.CoxPH.from_formula(formula(), data, design.smooth()),
    }
    rows = {}
    for method in methods:
        rows |= describe(method, models[method]().fit())
    return table(rows)


def run(make_cohort, analyses, truth, replicates=REPLICATES, rng=1):
    result = tp.simulate(make_cohort, analyses, truth, replicates, rng=rng, progress=False)
    frame = result.to_frame().set_index(["analysis", "term"])
    print(
        f"\n{frame[['bias', 'sd', 'mean_se', 'coverage', 'failed']].round(4).to_string()}",
        flush=True,
    )
    return frame


def judge(make_cohort, name, analysis, truth):
    """Require nominal coverage and little bias. A method that misses is rerun once, for longer."""

    def misses(frame):
        frame = frame.loc[name]
        good = frame["coverage"].between(0.935, 0.965) & (frame["bias"].abs() < 0.15 * frame["sd"])
        return set(frame.index[~good])

    missed = misses(run(make_cohort, {name: analysis}, truth))
    if missed:
        if getattr(analysis, "func", None) is both_methods:
            analysis = partial(analysis, methods=sorted({term.split()[0] for term in missed}))
        missed &= misses(run(make_cohort, {name: analysis}, truth, 5 * REPLICATES, rng=2))
    assert not missed


METHODS = ("conditional", "weighted", "smoothed")
DESIGNS = {
    "unmatched": {},
    "race": {"match": "white", "absorbed": ["white"]},
    "race and quartile": {"match": ["white", "quartile"], "absorbed": ["white"]},
    "fine": {"match": ["white", "year"], "absorbed": ["white", "age"], "methods": METHODS[::2]},
    "counter-matched": {"counter_match": "surrogate"},
    "half of the cases": {"cases": 0.5, "controls_per_case": 2},
}
TRUTH = {
    f"{method} {term}": value
    for method in METHODS
    for term, value in {**EFFECTS, "risk": RISK}.items()
}


@pytest.mark.parametrize("name", DESIGNS)
def test_the_breast_cancer_setting(name):
    judge(breast, name, partial(both_methods, **DESIGNS[name]), TRUTH)


def with_entry_and_caliper(data, rng):
    design = cohorts.draw(data, rng, **cohorts.RULES["caliper"])
    rows = {}
    for method, model in [("conditional", tp.ConditionalLogit), ("weighted", tp.CoxPH)]:
        rows |= coefficients(
            method, model.from_formula("Surv(entry, time, event) ~ x + z", data, design).fit()
        )
    return table(rows)


@pytest.mark.parametrize("size", [2000, 6000])
def test_delayed_entry_and_a_caliper(size):
    truth = {
        f"{method} {term}": value for method in METHODS for term, value in [("x", 0.6), ("z", 0.3)]
    }
    judge(
        lambda rng: cohorts.cohort(size, rng, rate=0.02), "caliper", with_entry_and_caliper, truth
    )


@pytest.mark.parametrize("name", cohorts.RULES)
def test_frequencies_of_selection(name):
    size, draws = 300, 10_000
    design = cohorts.draw(cohorts.cohort(size), controls_per_case=3, **cohorts.RULES[name])
    plan, rng, counts = design.risk_sets, np.random.default_rng(1), np.zeros(size)
    eligibility, chances = plan.rules.eligibility(plan.cases), design.inclusion
    for _ in range(draws):
        controls = fill_sets(plan, eligibility, np.arange(size), rng).controls
        counts[np.union1d(controls, plan.cases)] += 1
    print(f"\n{name}: frequencies are within {np.abs(counts / draws - chances).max():.4f}")
    lower, upper = stats.binom.interval(1 - 1e-3 / size, draws, chances)
    assert ((lower <= counts) & (counts <= upper)).all()


def death_rate(data, marker_effect):
    return 0.015 * np.exp(0.06 * (data["age"] - 42.8) + marker_effect * data["marker"])


def mortal(rng, marker_effect):
    data = tp.datasets.breast_cohort(rng=rng)
    death = rng.exponential(1 / death_rate(data, marker_effect))
    died = death < data["time"]
    time, event = np.minimum(death, data["time"]), data["event"] * ~died
    return data.assign(time=time, event=event, death=died, high=data["marker"] > 0)


def true_incidence(data, marker_effect, times=HORIZON, steps=300):
    """Add up the chance of onset in each short interval, times that of being alive then."""
    grid, rate = (
        np.linspace(0, np.max(times), steps + 1),
        death_rate(data, marker_effect).to_numpy(),
    )
    risks = [tp.datasets.breast_cohort_risk(data, time) for time in grid]
    middles = (grid[1:] + grid[:-1]) / 2
    gains = (np.diff(risks, axis=0) * np.exp(-np.outer(middles, rate))).mean(axis=1)
    return np.interp(times, grid, np.append(0, np.cumsum(gains)))


@cache
def high_marker_population():
    return tp.datasets.breast_cohort(200_000, rng=0).query("marker > 0")


def shared_design(data, rng):
    """Controls are drawn for cancers; the deaths are measured too, and reuse those controls."""
    design = tp.NestedCaseControl.draw(data, "time", "event", also_sampled="death", rng=rng)
    cancer = tp.CoxPH.from_formula(formula(), data, design).fit()
    death = tp.CoxPH.from_formula("Surv(time, death) ~ age + marker", data, design).fit()
    curves = tp.cumulative_incidence(data, "time", "event", "death", by="high", design=design)
    return table(
        {
            "risk": first_row(cancer.absolute_risk(WOMAN, HORIZON, competing=death)),
            "curve": first_row(curves.to_frame(HORIZON).iloc[[1]]),
            "death marker": [
                death.params["marker"],
                death.bse["marker"],
                *death.conf_int().iloc[1],
            ],
        }
    )


def test_competing_fits_that_share_a_design():
    truth = {"risk": true_incidence(WOMAN, 0.4), "death marker": 0.4}
    truth["curve"] = true_incidence(high_marker_population(), 0.4)
    judge(partial(mortal, marker_effect=0.4), "shared design", shared_design, truth)


def full_cohort_deaths(data, rng):
    death = tp.CoxPH.from_formula("Surv(time, death) ~ age", data).fit()
    nested = tp.NestedCaseControl.draw(data, "time", "event", rng=rng)
    case_cohort = tp.CaseCohort.draw(data, "event", fraction=0.12, rng=rng)
    models = {
        "weighted": tp.CoxPH.from_formula(formula(), data, nested),
        "conditional": tp.ConditionalLogit.from_formula(formula(), data, nested),
        "case-cohort": tp.CoxPH.from_formula(formula(), data, case_cohort),
    }
    risks = {k: m.fit().absolute_risk(WOMAN, HORIZON, competing=death) for k, m in models.items()}
    return table({name: first_row(risk) for name, risk in risks.items()})


def test_a_competing_fit_on_the_full_cohort():
    truth = dict.fromkeys(["weighted", "conditional", "case-cohort"], true_incidence(WOMAN, 0.0))
    judge(partial(mortal, marker_effect=0.0), "full cohort", full_cohort_deaths, truth)


def test_kaplan_meier_limits_and_simultaneous_band():
    times = np.arange(1.0, 22.5, 0.25)
    population = high_marker_population()
    truth = np.array([1 - tp.datasets.breast_cohort_risk(population, t).mean() for t in times])
    pointwise, everywhere = [], []
    for rng in np.random.default_rng(1).spawn(REPLICATES):
        data = tp.datasets.breast_cohort(rng=rng)
        design = tp.NestedCaseControl.draw(data, "time", "event", rng=rng)
        curve = tp.kaplan_meier(data, "time", "event", design=design, subset=data["marker"] > 0)
        point = curve.to_frame(HORIZON).iloc[0]
        pointwise.append(point["lower"] < truth[times == HORIZON].item() < point["upper"])
        band = curve.to_frame(times, simultaneous=True, rng=rng)
        everywhere.append(not ((truth < band["lower"]) | (truth > band["upper"])).any())
    print(f"\nKaplan-Meier: pointwise {np.mean(pointwise)}, band {np.mean(everywhere)}")
    assert 0.935 <= np.mean(pointwise) <= 0.965
    assert 0.935 <= np.mean(everywhere) <= 0.965
