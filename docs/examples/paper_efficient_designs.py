"""The advantage of sampling extreme residuals, when there are fewer assays than cases.

Cohorts of 2,000 have about 500 events and a budget of 300 assays. Every sample is analysed by sieve
maximum likelihood, so the differences are those of the designs.
"""

import argparse
from functools import partial

import numpy as np
import pandas as pd

import twophase as tp

BUDGET, EFFECT = 300, 0.3


def make_cohort(rng, cheap_effect, size=2000):
    """Make a cohort whose marker x is correlated 0.3 with the cheap covariate z."""
    z, noise = rng.normal(size=(2, size))
    x = 0.3 * z + np.sqrt(0.91) * noise
    onset = rng.exponential(np.exp(-EFFECT * x - cheap_effect * z) / 0.04)
    censoring = rng.uniform(0, 12, size)
    outcome = {"time": np.minimum(onset, censoring), "event": 1 * (onset <= censoring)}
    return pd.DataFrame({**outcome, "x": x, "z": z})


def case_control(cohort, rng):
    return tp.CaseControl.draw(cohort, "event", cases=BUDGET // 2, rng=rng)


def extremes(cohort, rng, terms, bands=None):
    working = tp.CoxPH.from_formula(f"Surv(time, event) ~ {terms}", cohort).fit()
    return tp.ResidualExtremes.draw(cohort, working, BUDGET, bands=bands, rng=rng)


def sieve(draw, terms):
    def analysis(cohort, rng):
        formula = f"Surv(time, event) ~ {terms}"
        return tp.SieveCoxPH.from_formula(formula, cohort, draw(cohort, rng), expensive="x").fit()

    return analysis


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--full", action="store_true", help="run 500 replicates; the paper has no simulation"
    )
    parser.add_argument("--replicates", type=int, help="run this many instead")
    parser.add_argument("--jobs", type=int, default=1, help="worker processes")
    options = parser.parse_args()
    replicates = options.replicates or (500 if options.full else 8)

    simple = {"cases and controls at random": case_control, "Lawless": partial(extremes, terms="1")}
    by_residual = {
        "extreme residuals": partial(extremes, terms="z", bands=1),
        "extreme residuals in bands": partial(extremes, terms="z"),
    }
    settings = [
        ("No cheap covariate (paper: Lawless's design is best)", 0, "x", simple),
        ("A strong one (paper: extremes within strata are best)", 1, "x + z", simple | by_residual),
    ]
    for title, cheap_effect, terms, designs in settings:
        make = partial(make_cohort, cheap_effect=cheap_effect)
        analyses = {name: sieve(draw, terms) for name, draw in designs.items()}
        result = tp.simulate(make, analyses, {"x": EFFECT}, replicates, 2018, options.jobs)
        table = result.to_frame().query("term == 'x'").set_index("analysis")
        columns = [
            "bias",
            "bias_mcse",
            "sd",
            "mean_se",
            "coverage",
            "efficiency",
            "efficiency_mcse",
        ]
        print(f"{title}; {replicates} replicates\n{table[columns].round(3).to_string()}\n")


if __name__ == "__main__":
    main()
