"""Bias and coverage of users' own estimators, in large, small and skewed studies."""

from functools import partial

import numpy as np
import pandas as pd
import pytest

import twophase as tp
from tests.equations.weibull import TRUTH, Weibull, make_cohort
from tests.glm.coverage import assert_coverage, coefficients, run

pytestmark = pytest.mark.slow
PROFILE = pd.DataFrame({"x": 1.0, "z": 0.0}, ["risk"])
RISK = -np.expm1(-np.exp(TRUTH["Intercept"] + TRUTH["x"]) * 5**1.3)


def mean(params, rows):
    return rows["x"] - params["mean"]


def analyse(draw, cohort, rng):
    design = draw(cohort, rng)
    data = cohort.assign(x=cohort["x"].where(design.sampled))
    fit = Weibull.from_formula("Surv(time, event) ~ x + z", data, design).fit()
    average = tp.EstimatingEquation(mean, data, design, {"mean": 0.0}, columns="x").fit()
    raked = coefficients(tp.rake(average, "x ~ proxy + z")).set_axis(["raked mean"])
    return pd.concat(
        [coefficients(fit), fit.predict_risk(PROFILE, 5), coefficients(average), raked]
    )


DRAWS = {
    "case-cohort": lambda cohort, rng: tp.CaseCohort.draw(cohort, "event", fraction=0.2, rng=rng),
    "nested": lambda cohort, rng: tp.NestedCaseControl.draw(
        cohort, "time", "event", controls_per_case=2, rng=rng
    ),
}


@pytest.mark.filterwarnings("ignore::twophase.TwoPhaseWarning")
@pytest.mark.parametrize(
    ("size", "skewed"), [(3000, False), (700, False), (3000, True), (700, True)]
)
def test_coverage(size, skewed):
    make = partial(make_cohort, size=size, skewed=skewed)
    average = np.exp(1.16 / 8) if skewed else 0.0
    truth = TRUTH | {"risk": RISK, "mean": average, "raked mean": average}
    analyses = {name: partial(analyse, draw) for name, draw in DRAWS.items()}
    assert_coverage(run(make, analyses, truth), make, analyses, truth)
