"""Three case-control samples of 600 from the Wilms tumour cohort, beside the full cohort."""

import pandas as pd

import twophase as tp

FORMULA = "event ~ unfavorable + local_unfavorable + advanced + age"
CHILD = pd.DataFrame({"unfavorable": [1], "local_unfavorable": [1], "advanced": [1], "age": [4]})
DESIGNS = {
    "unmatched": {},
    "matched": {"match": "local_unfavorable"},
    "balanced": {"match": "local_unfavorable", "balanced": True},
}


def logistic(data, design=None, **options):
    return tp.GLM.from_formula(FORMULA, data, design, family="binomial", **options).fit()


def row(fit):
    risk = fit.get_prediction(CHILD)
    cells = {term: (fit.params[term], fit.bse[term]) for term in ("unfavorable", "advanced")}
    cells["risk"] = (risk.predicted[0], risk.se[0])
    return {name: f"{estimate:.3f} ({error:.3f})" for name, (estimate, error) in cells.items()}


cohort = tp.datasets.wilms()
rows = {("full cohort", ""): row(logistic(cohort))}
for name, options in DESIGNS.items():
    design = tp.CaseControl.draw(cohort, "event", cases=300, id="id", rng=1, **options)
    # The central laboratory's histology is the expensive variable: keep it for the sample alone.
    study = cohort.assign(unfavorable=cohort["unfavorable"].where(design.sampled))
    weighted = logistic(study, design)
    raked = tp.rake(weighted, impute="unfavorable ~ local_unfavorable + advanced + age + event")
    rows[name, "weighted"] = row(weighted)
    rows[name, "offset"] = row(logistic(study, design, estimator="offset"))
    rows[name, "raked"] = row(raked)

print(design.summary(), raked.summary(), sep="\n\n", end="\n\n")
print("Log odds ratios and one child's risk of relapse, with standard errors")
print(pd.DataFrame(rows).T)
