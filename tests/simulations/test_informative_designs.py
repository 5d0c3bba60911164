"""The precision and coverage that goodness-of-fit sampling gives with textbook weighting."""

from functools import partial

import pandas as pd
import pytest

import twophase as tp
from tests.sieve import cohorts
from twophase.designs.goodness_of_fit import DEFAULT_FLOOR

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore::twophase.SieveWarning")]

EFFECTS = tp.datasets.breast_cohort_effects()
CHEAP = "Surv(time, event) ~ " + " + ".join(EFFECTS.index.drop("marker"))
FORMULA = f"{CHEAP} + marker"
EXTERNAL = tp.CoxPH.from_formula(CHEAP, tp.datasets.breast_cohort(10_000, rng=0)).fit()


def breast(rng):
    return tp.datasets.breast_cohort(rng=rng)


def case_cohort(data, rng):
    """Every case, and on average as many non-cases."""
    cases = data["event"].sum()
    return tp.CaseCohort.draw(data, "event", fraction=cases / (len(data) - cases), rng=rng)


def goodness_of_fit(data, rng, **options):
    return tp.GoodnessOfFit.draw(data, "event", EXTERNAL, "time", rng=rng, **options)


def weighted(draw, estimator="ipw"):
    return lambda data, rng: tp.CoxPH.from_formula(
        FORMULA, data, draw(data, rng), estimator=estimator
    ).fit()


def run(make, analyses, truth, replicates, terms):
    table = tp.simulate(make, analyses, truth, replicates, rng=1, progress=False).to_frame()
    table = table.set_index(["term", "analysis"])
    shown = ["bias", "sd", "mean_se", "coverage", "efficiency", "efficiency_mcse"]
    print(f"\n{replicates} replicates\n{table.loc[terms, shown].round(4).to_string()}", flush=True)
    print(table.groupby("analysis", sort=False)["coverage"].agg(["min", "max"]), flush=True)
    return table


def test_weighted_goodness_of_fit_beats_lin_ying():
    analyses = {
        "lin-ying": weighted(case_cohort, estimator="lin-ying"),
        "goodness of fit": weighted(goodness_of_fit),
        "goodness of fit, fixed size": weighted(partial(goodness_of_fit, fixed_size=True)),
    }
    table = run(breast, analyses, EFFECTS, 4000, ["marker"])
    assert table.loc[("marker", "goodness of fit"), "efficiency"] >= 1.2
    assert table["coverage"].between(0.935, 0.965).all()


@pytest.mark.parametrize("external", ["right", "wrong"])
def test_floor(external):
    """The wrong model triples every effect, and has the sign of z3 reversed."""
    effects = pd.Series(cohorts.EFFECTS)
    if external == "wrong":
        effects *= [3, 3, -3, 3, 3, 3]
    model = tp.PublishedModel(effects, pd.DataFrame({"time": [10], "risk": [0.07]}))
    formula = "Surv(time, event) ~ x + " + " + ".join(effects.index)

    def make(rng):
        data = cohorts.cohort(rng, 6, size=3000)
        return data.assign(risk=model(data, data["time"]))

    def analysis(floor, data, rng):
        design = tp.GoodnessOfFit.draw(data, "event", "risk", "time", floor=floor, rng=rng)
        return tp.CoxPH.from_formula(formula, data, design, estimator="ipw").fit()

    analyses = {f"floor {f}": partial(analysis, f) for f in (0, 0.1, 0.3, 1)}
    table = run(make, analyses, cohorts.truth(6, 0.5), 1000, ["x", "z1"])
    assert table.xs(f"floor {DEFAULT_FLOOR}", level="analysis")["coverage"].min() > 0.92
