"""A case-cohort analysis of the National Wilms Tumor Study, beside the full cohort's."""

import numpy as np
import pandas as pd

import twophase as tp

FORMULA = "Surv(time, event) ~ unfavorable + C(stage) + age"


def hazard_ratios(fit):
    limits = np.exp(fit.conf_int())
    return [
        f"{ratio:.2f} ({low:.2f} to {high:.2f})"
        for ratio, (low, high) in zip(np.exp(fit.params), limits.to_numpy(), strict=True)
    ]


cohort = tp.datasets.wilms()
design = tp.CaseCohort(
    cohort, event="event", subcohort="subcohort", strata="local_unfavorable", id="id"
)
print(design.summary(), end="\n\n")

# The central laboratory's histology is the expensive variable: keep it for the sample alone.
study = cohort.assign(unfavorable=cohort["unfavorable"].where(design.sampled))
fit = tp.CoxPH.from_formula(FORMULA, study, design=design).fit()
print(fit.summary(), end="\n\n")

full = tp.CoxPH.from_formula(FORMULA, cohort).fit()
columns = {
    f"case-cohort ({fit.nobs:,} assays)": hazard_ratios(fit),
    f"full cohort ({full.nobs:,} assays)": hazard_ratios(full),
}
print(
    "Hazard ratios with 95% intervals",
    pd.DataFrame(columns, fit.params.index),
    sep="\n",
    end="\n\n",
)

patients = pd.DataFrame(
    {"unfavorable": [0, 0, 1], "stage": [1, 3, 4], "age": [2, 4, 6]},
    index=[
        "favourable, stage 1, age 2",
        "favourable, stage 3, age 4",
        "unfavourable, stage 4, age 6",
    ],
)
print("Five-year risk of relapse", fit.absolute_risk(patients, times=[1826]).round(3), sep="\n")
