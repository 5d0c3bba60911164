"""Judge a model for relapse of Wilms tumour, and what central histology adds to it."""

import twophase as tp

cohort = tp.datasets.wilms()
design = tp.CaseCohort(cohort, "event", "subcohort", strata="local_unfavorable", id="id")
cohort["unfavorable"] = cohort["unfavorable"].where(design.sampled)  # read for the sample alone

columns = ["age", "stage", "unfavorable"]
print(tp.baseline_table(cohort, columns, design, by="event", categorical="stage"))

cheap = "Surv(time, event) ~ local_unfavorable + C(stage) + age"
base = tp.CoxPH.from_formula(cheap, cohort, design).fit()
extended = tp.CoxPH.from_formula(f"{cheap} + unfavorable", cohort, design).fit()

evaluation = tp.evaluate(extended, times=1826, cv=5, rng=1)
print(evaluation.summary())
print(evaluation.calibration(groups=5).summary())

added = tp.added_value(base, extended, times=1826, cv=5, thresholds=[0.1, 0.2], rng=1)
print(added.summary())

# The same score, judged on the sample as if it were the cohort.
cohort["risk"] = extended.absolute_risk(cohort, 1826)["risk"]
sample = cohort[design.sampled]
print("Weighted:  ", tp.brier_score(cohort, "time", "event", "risk", 1826, design))
print("Unweighted:", tp.brier_score(sample, "time", "event", "risk", 1826))
