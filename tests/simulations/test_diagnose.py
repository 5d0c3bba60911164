"""How often diagnose() raises a concern when nothing is wrong."""

import numpy as np
import pandas as pd
import pytest

import twophase as tp
from tests.matrix.cells import DESIGNS, SURVIVAL, make_study
from tests.sieve import cohorts

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore::twophase.TwoPhaseWarning")]


@pytest.mark.parametrize("size", [600, 3000])
def test_false_alarms(size):
    rng, found = np.random.default_rng(size), []
    for _ in range(300):
        whole = make_study(size, rng)
        for name, draw in DESIGNS.items():
            if (
                name == "Stratified"
                and whole.data.value_counts(["event", "high"]).min() < size // 30
            ):
                continue  # a stratum is too small for its draw
            design = draw(whole, rng)
            found.append((name, "design", bool(design.diagnose(whole.data).concerns)))
            if design.has_weights:
                fit = tp.CoxPH.from_formula(SURVIVAL, whole.under(design).data, design).fit()
                found.append((name, "fit", bool(fit.diagnose().concerns)))
    rates = pd.DataFrame(found, columns=["design", "of", "alarm"]).pivot_table(
        "alarm", "design", "of"
    )
    print(f"\n{rates.round(3)}\n{rates.mean().round(4)}")
    assert rates.mean().max() < 0.01


@pytest.mark.parametrize("kind", ["case-cohort", "goodness of fit"])
def test_the_sieve_and_the_weighted_fit_agree_when_the_model_is_right(kind):
    rng, pvalues = np.random.default_rng(3), []
    for _ in range(1000):
        data = cohorts.cohort(rng, 1)
        design = cohorts.draw(kind, data, rng)
        model = tp.SieveCoxPH.from_formula(
            "Surv(time, event) ~ x + z1", data, design, expensive="x"
        )
        pvalues.append(model.fit().compare_with_weighted()["pvalue"])
    level = (pd.DataFrame(pvalues) < 0.05).mean()
    print(f"\n{kind}\n{level}")
    assert level.max() < 0.07
