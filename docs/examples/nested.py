"""A nested case-control study within the National Wilms Tumor Study, beside the full cohort."""

import numpy as np
import pandas as pd

import twophase as tp

FORMULA = "Surv(time, event) ~ unfavorable + C(stage) + age"

cohort = tp.datasets.wilms()
design = tp.NestedCaseControl.draw(
    cohort, time="time", event="event", match="study", controls_per_case=2, id="id", rng=2027
)
print(design.summary(), end="\n\n")

# The central laboratory's histology is the expensive variable: keep it for the sample alone.
study = cohort.assign(unfavorable=cohort["unfavorable"].where(design.sampled))
by_study = f"{FORMULA} + strata(study)"
fits = {
    "conditional": tp.ConditionalLogit.from_formula(FORMULA, study, design).fit(),
    "weighted": tp.CoxPH.from_formula(by_study, study, design).fit(),
    "full cohort": tp.CoxPH.from_formula(by_study, cohort).fit(),
}
print(fits["conditional"].summary(), end="\n\n")

ratios = pd.DataFrame({name: np.exp(fit.params) for name, fit in fits.items()})
print("Hazard ratios", ratios.round(2), sep="\n", end="\n\n")

child = {"unfavorable": 1, "stage": 3, "age": 4, "study": 4}
risks = pd.DataFrame({name: fit.absolute_risk(child, 1826).iloc[0] for name, fit in fits.items()})
print("Five-year risk of relapse: unfavourable histology, stage 3, age 4")
print(risks.T.round(3), end="\n\n")

curves = tp.kaplan_meier(study, "time", "event", by="unfavorable", design=design)
print(curves.summary(times=[365, 1826]))
