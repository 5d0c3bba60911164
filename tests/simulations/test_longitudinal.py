"""Bias, coverage and precision under the three response-pattern designs of the lung study."""

import numpy as np
import pandas as pd
import pytest
from joblib import Parallel, delayed

import twophase as tp
from twophase.datasets import LUNG_FORMULA, LUNG_PARAMS, lung_cohort

REPLICATES = 2000
BASELINE_REPLICATES = 100  # the full cohort and the random sample supply only standard errors
DESIGNS = {"A": (100, 1400, 100), "B": (275, 1050, 275), "C": (450, 700, 450)}
SUM = "within(smk) + snp:within(smk)"
TRUTH = pd.Series(LUNG_PARAMS | {SUM: LUNG_PARAMS["within(smk)"] + LUNG_PARAMS["snp:within(smk)"]})


def analyse(cohort, design, estimator=None):
    fit = tp.MarginalizedTransition.from_formula(
        LUNG_FORMULA, cohort, design, id="id", visit="visit", estimator=estimator
    ).fit()
    contrast = fit.t_test(SUM)
    lower, upper = np.vstack([fit.conf_int(), contrast.conf_int()]).T
    covered = (lower <= TRUTH) & (upper >= TRUTH)
    return np.array(
        [np.append(fit.params, contrast.effect), np.append(fit.bse, contrast.sd), covered]
    )


def replicate(number):
    rng = np.random.default_rng([1, number])
    cohort = lung_cohort(rng=rng)
    fits = {}
    for name, sizes in DESIGNS.items():
        design = tp.ResponsePattern.draw(cohort, "id", "y", sizes, rng=rng)
        for estimator in ("acml", "weighted"):
            fits[f"{name} {estimator}"] = analyse(cohort, design, estimator)
    if number < BASELINE_REPLICATES:
        chosen = cohort["id"].isin(1 + rng.choice(3932, 1600, replace=False))
        fits |= {"full": analyse(cohort, None), "random": analyse(cohort[chosen], None)}
    return fits


def summarize(replicates):
    tables = {}
    for name in replicates[0]:
        found = [fits[name] for fits in replicates if name in fits]
        estimates, errors, covered = np.stack(found, axis=1)
        misses = estimates - TRUTH.to_numpy()
        columns = {
            "bias": misses.mean(axis=0),
            "sd": misses.std(axis=0, ddof=1),
            "mean_se": errors.mean(axis=0),
            "coverage": covered.mean(axis=0),
        }
        tables[name] = pd.DataFrame(columns, TRUTH.index)
    return pd.concat(tables)


def judge(table):
    def ascending(term, *analyses):
        return table["mean_se"].xs(term, level=1)[list(analyses)].is_monotonic_increasing

    for term in ("within(smk)", "snp:within(smk)"):
        assert ascending(term, "full", "A acml", "B acml", "C acml")
        assert ascending(term, "B acml", "random")
        assert ascending(term, "A acml", "B weighted", "A weighted")
        assert ascending(term, "B weighted", "C weighted")
    for term in ("snp", "between(smk)", "female", "cigs", "packyears", "age", "bmi"):
        assert ascending(term, "full", "random", "B acml", "B weighted", "A acml", "A weighted")
    assert ascending("gamma", "full", "A acml", "B acml", "random")
    assert ascending("log_sigma", "full", "B acml", "random", "A acml")

    sampled = table.drop(["full", "random"])
    unbiased = sampled["bias"].abs() < 0.2 * sampled["sd"]
    missed = list(sampled.index[~(unbiased & sampled["coverage"].between(0.93, 0.97))])
    assert not missed


@pytest.mark.slow
def test_both_estimators_under_the_three_designs():
    table = summarize(Parallel(-1)(delayed(replicate)(number) for number in range(REPLICATES)))
    print(table.round(4).to_string())
    judge(table)
