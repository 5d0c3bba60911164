"""Running and judging the simulations of GLM and of the adjusted designs."""

import numpy as np
import pandas as pd

import twophase as tp

SHOWN = ["bias", "sd", "mean_se", "coverage"]


def rows(names, estimates, errors, limits):
    table = np.column_stack([estimates, errors, limits])
    return pd.DataFrame(table, names, ["estimate", "se", "lower", "upper"])


def coefficients(fit):
    return rows(fit.params.index, fit.params, fit.bse, fit.conf_int())


def run(make_cohort, analyses, truth, replicates=2000, seed=1):
    study = tp.simulate(
        make_cohort, analyses, truth=truth, replicates=replicates, rng=seed, progress=False
    )
    table = study.to_frame().reset_index().set_index(["analysis", "term"])[SHOWN].sort_index()
    print(f"\n{replicates} replicates\n{table.round(4).to_string()}", flush=True)
    return table


def assert_coverage(table, make_cohort, analyses, truth):
    """One of many cells may miss by chance, so a miss is rerun once, at length."""
    coverage = table["coverage"].loc[list(analyses)].copy()
    missed = coverage.index[~coverage.between(0.93, 0.97)]
    if len(missed):
        again = {name: analyses[name] for name in missed.unique("analysis")}
        coverage[missed] = run(make_cohort, again, truth, 10_000, seed=2)["coverage"][missed]
    assert coverage.between(0.93, 0.97).all(), coverage
