"""Goodness-of-fit sampling against case-cohort sampling, in the setting of the paper on it.

Cohorts of 2,000 women have 5% events and a marker that is correlated 0.2 with age. All designs
measure every case and about as many non-cases.
"""

import argparse
from functools import partial

import numpy as np
import pandas as pd

import twophase as tp

CHEAP = "Surv(time, event) ~ age + menarche + biopsy + pregnancy + relative + white"
FORMULA = f"{CHEAP} + marker"
WEIBULL_SHAPE = 0.929
CENSORING_RATE = 0.15  # which leaves about 5% events


def make_cohort(rng, effect, size=2000):
    cohort = tp.datasets.breast_cohort(size, rng=rng)
    cohort["marker"] += 0.05 * cohort["age"] - 2.15
    hazard_at_one = -np.log1p(-tp.datasets.breast_cohort_risk(cohort, 1, effect))
    onset = (rng.exponential(size=size) / hazard_at_one) ** (1 / WEIBULL_SHAPE)
    censoring = np.minimum(rng.exponential(1 / CENSORING_RATE, size), 25)
    return cohort.assign(time=np.minimum(onset, censoring), event=1 * (onset <= censoring))


def case_cohort(cohort, rng):
    cases = cohort["event"].sum()
    return tp.CaseCohort.draw(cohort, "event", fraction=cases / (len(cohort) - cases), rng=rng)


def goodness_of_fit(effect):
    """Fit the external model to 10,000 other women, and return the sampler that uses it."""
    others = make_cohort(np.random.default_rng(0), effect, size=10_000)
    external = tp.CoxPH.from_formula(CHEAP, others).fit()
    return lambda cohort, rng: tp.GoodnessOfFit.draw(cohort, "event", external, "time", rng=rng)


def extremes(cohort, rng):
    working = tp.CoxPH.from_formula(CHEAP, cohort).fit()
    return tp.ResidualExtremes.draw(cohort, working, 2 * cohort["event"].sum(), rng=rng)


def analysis(draw, model=tp.CoxPH, **options):
    return lambda cohort, rng: model.from_formula(
        FORMULA, cohort, draw(cohort, rng), **options
    ).fit()


def run(analyses, effect, replicates, jobs):
    make = partial(make_cohort, effect=effect)
    result = tp.simulate(make, analyses, {"marker": effect}, replicates, rng=2023, n_jobs=jobs)
    return result.to_frame().query("term == 'marker'").set_index("analysis")


def with_error(table, column):
    pairs = zip(table[column], table[f"{column}_mcse"], strict=True)
    return pd.Series([f"{value:.3f} ({error:.3f})" for value, error in pairs], table.index)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--full",
        action="store_true",
        help="run the paper's 500 replicates, and 5,000 for the level",
    )
    parser.add_argument("--replicates", type=int, help="run this many instead")
    parser.add_argument("--jobs", type=int, default=1, help="worker processes")
    options = parser.parse_args()

    draw = goodness_of_fit(0.2)
    analyses = {
        "case-cohort, Lin-Ying": analysis(case_cohort, estimator="lin-ying"),
        "case-cohort, Prentice": analysis(case_cohort, estimator="prentice"),
        "case-cohort, sieve": analysis(case_cohort, tp.SieveCoxPH, expensive="marker"),
        "goodness of fit, weighted": analysis(draw, estimator="ipw"),
        "goodness of fit, sieve": analysis(draw, tp.SieveCoxPH, expensive="marker"),
        "extreme residuals, sieve": analysis(extremes, tp.SieveCoxPH, expensive="marker"),
        "full cohort": analysis(lambda cohort, rng: None),
    }
    replicates = options.replicates or (500 if options.full else 10)
    table = run(analyses, 0.2, replicates, options.jobs)
    shown = {
        name: with_error(table, name)
        for name in ("bias", "sd", "mean_se", "coverage", "efficiency")
    }
    print(f"A log hazard ratio of 0.2; {replicates} replicates, with Monte Carlo errors")
    print(pd.DataFrame(shown).to_string(), end="\n\n")

    # The paper compares estimated variances, and not the scatter of the estimates.
    weighted, sieve = "goodness of fit, weighted", "goodness of fit, sieve"
    prentice = "case-cohort, Prentice"
    for label, pair, paper in (
        ("Weighting against the sieve", [sieve, weighted], "0.75 to 0.95"),
        ("Prentice against the sieve", [sieve, prentice], "0.5 to 0.6"),
        ("Prentice against weighting", [weighted, prentice], "0.6 to 0.7"),
    ):
        errors = table.loc[pair]
        ratio = (errors["mean_se"].iloc[0] / errors["mean_se"].iloc[1]) ** 2
        error = 2 * ratio * np.hypot(*errors["mean_se_mcse"] / errors["mean_se"])  # at most
        print(f"{label}: {ratio:.2f} ({error:.2f}) (paper: {paper})")

    replicates = options.replicates or (5000 if options.full else 40)
    table = run(
        {"weighted": analysis(goodness_of_fit(0), estimator="ipw")}, 0, replicates, options.jobs
    )
    level = with_error(table, "power").iloc[0]
    print(f"Type I error of weighting, {replicates} replicates: {level} (paper: near 0.05)")


if __name__ == "__main__":
    main()
