"""From a cohort and a budget to the laboratory's list, and from its results to a fit."""

import numpy as np

import twophase as tp

everything = tp.datasets.breast_cohort(3000, marker_effect=np.log(1.35), rng=1)
cohort = everything.drop(columns="marker")  # what is known before the assays
formula = "Surv(time, event) ~ marker + age + biopsy + relative + white"
marker = tp.AssumedMarker("marker", effect=np.log(1.35))
options = {"estimators": ["weighted", "conditional"], "id": "id", "replicates": 15, "rng": 2}

# 300 assays are too few for every case. Which design makes the most of them?
comparison = tp.compare_designs(cohort, formula, marker, budget=300, **options)
print(comparison.summary())

# How many would the best one need, for a power of 0.9?
best = comparison.to_frame()["design"][0]
needed = tp.compare_designs(cohort, formula, marker, power=0.9, designs=best, **options)
print(needed.summary())

design = needed.draw(rng=3)
pulls = tp.pull_list(design, batch_size=88, rng=4)
print(pulls.summary())

# The laboratory returns a value for each code.
results = pulls.key.merge(everything, on="id")[["code", "marker"]]

study = pulls.merge(cohort, results)
print(tp.CoxPH.from_formula(formula, study, design).fit().summary())
