"""Sieve fits to samples of the National Wilms Tumor Study, beside the full cohort's fit."""

import pandas as pd

import twophase as tp

FORMULA = "Surv(time, event) ~ unfavorable + advanced + age"

cohort = tp.datasets.wilms()

# The local laboratory's histology is known for everyone; the central one's is expensive.
working = tp.CoxPH.from_formula(
    "Surv(time, event) ~ local_unfavorable + advanced + age", cohort
).fit()
case_cohort = tp.CaseCohort(cohort, "event", "subcohort", strata="local_unfavorable")
extremes = tp.ResidualExtremes.draw(cohort, working, case_cohort.sample_size, rng=1)
few_extremes = tp.ResidualExtremes.draw(cohort, working, 400, rng=1)


def sieve_fit(design):
    study = cohort.assign(unfavorable=cohort["unfavorable"].where(design.sampled))
    return tp.SieveCoxPH.from_formula(FORMULA, study, design, expensive="unfavorable").fit()


fit = sieve_fit(case_cohort)
print(fit.summary(), fit.compare_with_weighted().round(3), sep="\n\n", end="\n\n")

assays = case_cohort.sample_size
fits = {
    ("full cohort", len(cohort)): tp.CoxPH.from_formula(FORMULA, cohort).fit(),
    ("case-cohort, weighted", assays): tp.CoxPH.from_formula(FORMULA, cohort, case_cohort).fit(),
    ("case-cohort, sieve", assays): fit,
    ("extreme residuals, sieve", assays): sieve_fit(extremes),
    ("extreme residuals, sieve", 400): sieve_fit(few_extremes),
}
table = {
    key: each.params.map("{:.3f}".format) + each.bse.map(" ({:.3f})".format)
    for key, each in fits.items()
}
print("Log hazard ratios and their standard errors")
print(pd.DataFrame(table).T.rename_axis(["analysis", "assays"]).to_string())
