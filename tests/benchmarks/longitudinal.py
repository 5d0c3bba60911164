"""MarginalizedTransition beside R's MMLB, at its default of 30 Gauss-Hermite nodes."""

import json
from functools import partial
from pathlib import Path

import pandas as pd
from numpy.testing import assert_allclose

import twophase as tp
from tests.benchmarks.harness import best_time, peak_memory, report, run_r
from twophase.datasets import LUNG_FORMULA, lung_cohort

DATA = Path(__file__).parents[1] / "marginalized" / "data"
REFERENCE = json.loads((DATA / "lung.json").read_text())


def fit(data, formula=REFERENCE["formula"], probabilities=None, estimator=None):
    design = probabilities and tp.ResponsePattern(data, "id", "y", "sampled", probabilities)
    return tp.MarginalizedTransition.from_formula(
        formula, data, design, id="id", visit="visit", estimator=estimator
    ).fit()


def mmlb(data, expected, arguments="", formula=REFERENCE["formula"]):
    """Return MMLB's time, once its estimates are seen to be within its quadrature error of ours."""
    script = f"""
    seconds <- best_time(function() {{
      fit <<- mm({formula}, t.formula = ~1, lv.formula = ~1, id = id, data = visits {arguments})
    }})
    answer(seconds = seconds, params = unname(c(fit$beta, fit$alpha)))
    """
    answer = run_r(["MMLB"], script, visits=data)
    if answer is None:
        return None
    assert_allclose(answer["params"], expected.params, atol=5e-3)
    return answer["seconds"]


def main():
    data = pd.read_csv(DATA / "lung.csv.gz")
    probabilities = REFERENCE["probabilities"]
    share = data.groupby("id")["y"].transform("mean")
    chance = ((share > 0).astype(int) + (share == 1)).map(dict(enumerate(probabilities)))
    sample = data.assign(chance=chance)[data["sampled"] == 1]

    whole = mmlb(data, fit(data))
    report("ML, 3,932 subjects", best_time(partial(fit, data)), "MMLB", whole, 75)
    for estimator, arguments, target in [
        ("acml", f", cond.like = TRUE, samp.probs = c{tuple(probabilities)}", 100),
        ("wl", ", samp.probi = visits$chance", 2),
    ]:
        run = partial(fit, data, probabilities=probabilities, estimator=estimator)
        theirs = mmlb(sample, run(), arguments)
        report(f"{estimator.upper()}, design included", best_time(run), "MMLB", theirs, target)

    formula = "y ~ snp + smk + age"
    small = lung_cohort(200, rng=0)
    run = partial(fit, small, formula)
    report("ML, 200 subjects", best_time(run), "MMLB", mmlb(small, run(), formula=formula), 2)

    run = partial(fit, lung_cohort(100_000, rng=0), LUNG_FORMULA)
    report("ML, 100,000 subjects", best_time(run), "MMLB on 3,932", whole, 1)
    print(f"Peak memory with 100,000 subjects: {peak_memory(run) / 1e6:,.0f} MB")


if __name__ == "__main__":
    main()
