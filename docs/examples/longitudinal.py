"""Genotype 1,600 of 3,932 smokers, chosen by their pattern of chronic bronchitis.

The cohort is simulated. Sampling those whose outcome varies keeps nearly all the precision for the
within-subject effect of smoking, at the expense of the covariates that are fixed in time.
"""

import pandas as pd

import twophase as tp
from twophase.datasets import LUNG_FORMULA, lung_cohort

cohort = lung_cohort(rng=1)


def analyse(design, estimator=None):
    data = cohort if design is None else cohort.assign(snp=cohort["snp"].where(design.sampled))
    return tp.MarginalizedTransition.from_formula(
        LUNG_FORMULA, data, design, id="id", visit="visit", estimator=estimator
    ).fit()


fits = {
    "full cohort": analyse(None),
    "random sample": analyse(tp.Bernoulli.draw(cohort, 1600 / 3932, id="id", rng=2)),
}
for sizes in [(100, 1400, 100), (275, 1050, 275), (450, 700, 450)]:
    design = tp.ResponsePattern.draw(cohort, id="id", outcome="y", sizes=sizes, rng=2)
    for estimator in ("acml", "weighted"):
        fits[f"{sizes} {estimator}"] = analyse(design, estimator)

errors = pd.DataFrame({name: fit.bse for name, fit in fits.items()}).T
print("Standard errors")
print(errors[["within(smk)", "snp:within(smk)", "snp", "female"]].round(3))

fit = fits["(275, 1050, 275) acml"]
print(fit.summary())
print("The effect of smoking in carriers of the T allele")
print(fit.t_test("within(smk) + snp:within(smk)"))
