"""Four ways to analyse one case-cohort sample of the Wilms tumour cohort.

Central histology is treated as known for the subcohort and the relapses only. Weighting uses those
children alone. Raking, imputation and the sieve also use the stage, age and local histology of the
others, and so bring the errors of stage and age toward the full cohort's.
"""

import pandas as pd

import twophase as tp

FORMULA = "Surv(time, event) ~ unfavorable + C(stage) + age"

full = tp.datasets.wilms()
design = tp.CaseCohort(full, "event", "subcohort", strata="local_unfavorable", id="id")
study = full.assign(unfavorable=full["unfavorable"].where(design.sampled))

weighted = tp.CoxPH.from_formula(FORMULA, study, design).fit()
fits = {
    "full cohort": tp.CoxPH.from_formula(FORMULA, full).fit(),
    "weighting": weighted,
    "raking": tp.rake(weighted, impute="unfavorable ~ local_unfavorable + C(stage) + age"),
    "imputation": tp.MultipleImputation.from_formula(
        FORMULA, study, design, model=tp.CoxPH, impute="unfavorable ~ local_unfavorable"
    ).fit(rng=1),
    "sieve": tp.SieveCoxPH.from_formula(FORMULA, study, design, expensive="unfavorable").fit(),
}
for title, column in [("Log hazard ratios", "params"), ("Standard errors", "bse")]:
    table = pd.DataFrame({name: getattr(fit, column) for name, fit in fits.items()})
    print(f"{title}\n{table.round(3)}\n")

child = {"unfavorable": 1, "stage": 3, "age": 4}
risks = pd.concat({name: fit.absolute_risk(child, 1826) for name, fit in fits.items()})
print("Five-year risk of relapse at age 4, in stage III with unfavourable histology")
print(risks.droplevel(1).drop(columns="time").round(3), end="\n\n")

print(fits["imputation"].summary())
