"""Table 2 and the relative variances of the paper on sampling by repeated binary outcomes.

1,600 of 3,932 simulated smokers are genotyped, at random or by their pattern of bronchitis. With no
options this is a quick look, which imputes three times and under one design.
"""

import argparse

import numpy as np
import pandas as pd

import twophase as tp
from twophase.datasets import LUNG_FORMULA, LUNG_PARAMS, lung_cohort

LAYOUT = {"id": "id", "visit": "visit"}
DESIGNS = {"random": None, "A": (100, 1400, 100), "B": (275, 1050, 275), "C": (450, 700, 450)}
KEY_TERMS = ["within(smk)", "snp:within(smk)", "snp", "female"]
BASELINE = ["between(smk)", "female", "cigs", "packyears", "age", "bmi"]
# The paper's mean standard errors. Its full-cohort estimates are LUNG_PARAMS.
PAPER = pd.DataFrame.from_dict(
    {
        "snp": [0.07, 0.11, 0.11, 0.15, 0.20, 0.15, 0.12, 0.13, 0.12],
        "within(smk)": [0.20, 0.31, 0.28, 0.21, 0.30, 0.21, 0.25, 0.25, 0.23],
        "snp:within(smk)": [0.22, 0.36, 0.34, 0.23, 0.33, 0.23, 0.28, 0.28, 0.27],
        "visit": [0.01, 0.02, 0.01, 0.01, 0.01, 0.01, 0.01, 0.02, 0.01],
        "between(smk)": [0.10, 0.15, 0.10, 0.21, 0.25, 0.10, 0.15, 0.17, 0.10],
        "female": [0.06, 0.10, 0.06, 0.15, 0.19, 0.06, 0.11, 0.12, 0.06],
        "cigs": [0.02, 0.04, 0.02, 0.05, 0.07, 0.02, 0.04, 0.04, 0.02],
        "packyears": [0.04, 0.06, 0.04, 0.08, 0.12, 0.04, 0.06, 0.08, 0.04],
        "age": [0.05, 0.08, 0.05, 0.11, 0.15, 0.05, 0.08, 0.09, 0.05],
        "bmi": [0.04, 0.06, 0.04, 0.09, 0.12, 0.04, 0.07, 0.08, 0.04],
        "gamma": [0.10, 0.15, 0.10, 0.10, 0.10, 0.10, 0.11, 0.11, 0.10],
        "log_sigma": [0.04, 0.06, 0.04, 0.07, 0.07, 0.04, 0.05, 0.05, 0.04],
    },
    orient="index",
    columns=["full", "random ML", "random MI"]
    + [f"{design} {method}" for design in "AB" for method in ("ACML", "WL", "MI")],
)


def draw(cohort, sizes, rng):
    if sizes is None:
        return tp.Stratified.draw(cohort, 1600, id="id", rng=rng)
    return tp.ResponsePattern.draw(cohort, "id", "y", sizes, rng=rng)


def fit(data, design=None, estimator=None):
    model = tp.MarginalizedTransition
    return model.from_formula(LUNG_FORMULA, data, design, estimator=estimator, **LAYOUT).fit()


def on_the_sample(sizes, method):
    def analyse(cohort, rng):
        design = draw(cohort, sizes, rng)
        return (
            fit(cohort[design.sampled]) if method == "ML" else fit(cohort, design, method.lower())
        )

    return analyse


def imputing(sizes, imputations):
    return lambda cohort, rng: tp.MultipleImputation.from_formula(
        LUNG_FORMULA,
        cohort,
        draw(cohort, sizes, rng),
        model=tp.MarginalizedTransition,
        impute="snp ~ 1",
        **LAYOUT,
    ).fit(imputations, rng=rng)


def run(analyses, replicates, jobs):
    """Return a row per replicate, analysis and term. Every run sees the same cohorts."""
    return tp.simulate(
        lambda rng: lung_cohort(rng=rng), analyses, LUNG_PARAMS, replicates, rng=2018, n_jobs=jobs
    ).estimates


def show(title, values, errors, paper=None):
    cells = values.map("{:.3f}".format) + errors.map(" ({:.3f})".format)
    if paper is not None:
        cells += paper.reindex_like(values).map(lambda x: "" if np.isnan(x) else f" [{x:.2f}]")
    print(f"{title}\n{cells.T.to_string()}\n")


def by_analysis(values):
    """Return the means over the replicates, and their Monte Carlo errors."""
    terms = values.groupby("term", sort=False)
    return terms.mean().loc[PAPER.index], terms.sem().loc[PAPER.index]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--full", action="store_true", help="run the paper's 500 replicates")
    parser.add_argument("--replicates", type=int, help="run this many instead")
    parser.add_argument("--imputed", type=int, help="impute in only this many of the replicates")
    parser.add_argument("--jobs", type=int, default=1, help="worker processes")
    options = parser.parse_args()
    replicates = options.replicates or (500 if options.full else 2)
    is_quick = not (options.full or options.replicates)

    analyses = {"full": lambda cohort, rng: fit(cohort)}
    for name, sizes in DESIGNS.items():
        for method in ("ACML", "WL") if sizes else ("ML",):
            analyses[f"{name} {method}"] = on_the_sample(sizes, method)
    imputers = {f"{name} MI": imputing(sizes, 20) for name, sizes in DESIGNS.items()}
    if is_quick:
        imputers = {"B MI": imputing(DESIGNS["B"], 3)}
    rows = pd.concat(
        [
            run(analyses, replicates, options.jobs),
            run(imputers, options.imputed or replicates, options.jobs),
        ]
    )
    wide = rows.pivot(index=["replicate", "term"], columns="analysis")
    order = sorted(analyses | imputers, key=lambda name: ["full", *DESIGNS].index(name.split()[0]))
    estimates, errors = wide["estimate"][order], wide["se"][order]

    print(f"{replicates} replicates: ours (Monte Carlo error) [the paper's]\n{DESIGNS}\n")
    # The paper holds one cohort fixed, so its averages scatter only around that cohort's fit.
    show(
        "Mean estimate less the full cohort's",
        *by_analysis(estimates.sub(estimates["full"], axis=0)),
    )
    show("Mean standard error", *by_analysis(errors), PAPER)

    variances = errors**2
    reference = variances.notna().mul(variances["random ML"], axis=0).where(variances.notna())
    mean_variance = by_analysis(variances)[0]
    ratios = by_analysis(reference)[0] / mean_variance
    noise = by_analysis(reference - variances.mul(ratios, level="term"))[1] / mean_variance
    published = (1 / PAPER**2).mul(PAPER["random ML"] ** 2, axis=0)
    title = "Variance under random sampling, over each analysis's"
    show(title, ratios.loc[KEY_TERMS], noise.loc[KEY_TERMS], published)

    means, noise = by_analysis(errors[list(imputers)].div(errors["full"], axis=0))
    title = "Standard error after imputation, over the full cohort's"
    show(title, means.loc[BASELINE], noise.loc[BASELINE])


if __name__ == "__main__":
    main()
