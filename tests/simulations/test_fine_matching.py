"""What weighting is allowed under matching is right, and what is biased is refused."""

from functools import cache

import numpy as np
import pandas as pd
import pytest

import twophase as tp
from tests.nested import fine
from twophase.designs.base import Design

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore::twophase.WeightWarning")]

REPLICATES = 2000
HORIZON = 8.0
PROFILE = pd.DataFrame({"marker": [0.0], "age": 50.0, "smoker": 0})
TERMS = "marker + age + smoker"
COLUMNS = ["estimate", "lower", "upper"]


def coefficients(fit, terms):
    return {term: (fit.params[term], *fit.conf_int().loc[term]) for term in terms}


def cox(data, design):
    fit = tp.CoxPH.from_formula(f"Surv(time, event) ~ {TERMS}", data, design).fit()
    risk = fit.absolute_risk(PROFILE, HORIZON)[["risk", "lower", "upper"]].iloc[0]
    return coefficients(fit, fine.EFFECTS) | {"risk": tuple(risk)}


def marker_alone(data, design):
    fit = tp.CoxPH.from_formula("Surv(time, event) ~ marker", data, design).fit()
    return coefficients(fit, ["marker"])


def death(data, design):
    fit = tp.CoxPH.from_formula("Surv(time, death) ~ marker", data, design).fit()
    return coefficients(fit, ["marker"])


def curve(data, design):
    curves = tp.cumulative_incidence(data, "time", "event", design=design)
    return {"risk": tuple(curves.to_frame(HORIZON)[["risk", "lower", "upper"]].iloc[0])}


def logistic(data, design):
    fit = tp.GLM.from_formula(f"event ~ {TERMS}", data, design, family="binomial").fit()
    risk = fit.get_prediction(PROFILE).summary_frame().to_numpy()[0, [0, 2, 3]]
    return coefficients(fit, fine.EFFECTS) | {"risk": tuple(risk)}


def smoothed_cox(data, design):
    return cox(data, design and design.smooth())


def smoothed_curve(data, design):
    return curve(data, design and design.smooth())


SMOOTHED = {smoothed_cox: cox, smoothed_curve: curve}


def conditional(data, design):
    model = tp.ConditionalLogit if design else tp.CoxPH
    fit = model.from_formula(f"Surv(time, event) ~ {TERMS}", data, design).fit()
    return coefficients(fit, ["marker"])


def nested(**matching):
    options = {"controls_per_case": 2, "also_sampled": "death"} | matching
    return lambda data, rng: tp.NestedCaseControl.draw(data, "time", "event", rng=rng, **options)


def case_control(match):
    return lambda data, rng: tp.CaseControl.draw(data, "event", 2, match=match, rng=rng)


WEIGHTED = [cox, marker_alone, curve, death]
SETTINGS = {
    "age bands": (nested(match=["smoker", "band"]), [*WEIGHTED, logistic]),
    "caliper of 3 years": (nested(caliper={"age": 3}), WEIGHTED),
    "caliper of 1 year": (nested(caliper={"age": 1}), WEIGHTED),
    "40 regions": (nested(match="region"), WEIGHTED),
    "year of age": (nested(match=["smoker", "year"]), [*WEIGHTED, smoothed_cox]),
    "caliper of a month": (
        nested(match="smoker", caliper={"age": 1 / 12}),
        [*WEIGHTED, smoothed_cox, smoothed_curve],
    ),
    "400 clinics": (nested(match="clinic"), [*WEIGHTED, conditional]),
    "case-control, regions": (case_control("region"), [logistic]),
    "case-control, year of age": (case_control("year"), [logistic]),
    "case-control, clinics": (case_control("clinic"), [logistic]),
}
VALID = {"age bands", "40 regions", "case-control, regions"}


@cache
def population(analysis):
    """Average over cohorts, so that the clinics' effects are the population's too."""
    fits = [analysis(fine.cohort([0, number], 20_000), None) for number in range(60)]
    return {term: np.mean([fit[term][0] for fit in fits]) for term in fits[0]}


@pytest.fixture
def refusals(monkeypatch):
    """Record each refusal and go on, to see what would have been reported."""
    recorded, require_reach = [], Design.require_reach

    def record(design, analysis):
        try:
            require_reach(design, analysis)
        except ValueError as error:
            recorded.append(error)

    monkeypatch.setattr(Design, "require_reach", record)
    return recorded


def summarize(draw, analyses, refusals, replicates, seed):
    rows = []
    for number in range(replicates):
        rng = np.random.default_rng([seed, number])
        data = fine.cohort(rng)
        design = draw(data, rng)
        for analysis in analyses:
            refusals.clear()
            advised_against = False
            if analysis in SMOOTHED:  # counted as refused where a refusal does not recommend it
                SMOOTHED[analysis](data, design)
                advised_against = any("not for the effect" in str(error) for error in refusals)
                refusals[:] = [error for error in refusals if "smooth()" not in str(error)]
            for term, (estimate, lower, upper) in analysis(data, design).items():
                truth = population(analysis)[term]
                error, covers = estimate / truth - 1, lower <= truth <= upper
                refused = bool(refusals) or (advised_against and term == "age")
                rows.append((analysis.__name__, term, refused, error, covers))
    frame = pd.DataFrame(rows, columns=["analysis", "term", "refused", "bias", "coverage"])
    cell, figures = ["analysis", "term"], {"bias": "median", "coverage": "mean"}
    table = frame.groupby(cell).agg(figures).add_suffix(" of all")
    table.insert(0, "refused", frame.groupby(cell)["refused"].mean())
    table = table.join(frame[~frame["refused"]].groupby(cell).agg(figures))
    print(f"\n{(100 * table).round(1).to_string()}", flush=True)
    return table


def misses(table):
    """Judge the allowed fits of a cell, unless so few are allowed that the figures are noise."""
    right = (table["bias"].abs() <= 0.05) & table["coverage"].between(0.93, 0.97)
    return set(table.index[~right & (table["refused"] < 0.9)])


@pytest.mark.parametrize("name", SETTINGS)
def test_weighting_is_right_or_refused(name, refusals):
    draw, analyses = SETTINGS[name]
    print(f"\n{name}")
    table = summarize(draw, analyses, refusals, REPLICATES, seed=1)
    if name in VALID:
        assert table.loc[analyses[0].__name__, "refused"].max() < 0.05
    missed = misses(table)
    if missed:  # rerun once, for longer
        again = [each for each in analyses if each.__name__ in {cell[0] for cell in missed}]
        missed &= misses(summarize(draw, again, refusals, 5 * REPLICATES, seed=2))
    assert not missed
