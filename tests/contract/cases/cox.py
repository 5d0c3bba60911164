import twophase as tp
from tests.contract.case import Case, cohort


def case_cohort(data):
    return tp.CaseCohort.draw(data, "event", size=200, id="id", rng=1)


SURVIVAL = (tp.CoxPH, "Surv(time, event)", cohort)
CASES = [
    Case("cox", *SURVIVAL, is_likelihood=True, works_in_mice=True),
    Case("cox-weighted", *SURVIVAL, case_cohort),
    Case("cox-ipw", *SURVIVAL, case_cohort, {"estimator": "ipw"}),
    Case("cox-borgan-iii", *SURVIVAL, case_cohort, {"estimator": "borgan-iii"}),
    Case("cox-prentice", *SURVIVAL, case_cohort, {"estimator": "prentice"}),
]
