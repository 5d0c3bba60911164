import twophase as tp
from tests.contract.case import Case, cohort
from tests.contract.cases.cox import case_cohort
from tests.contract.cases.marginalized import LAYOUT, by_pattern, visits


def imputed(name, model, response, data, design, **options):
    options |= {"model": model, "impute": "x ~ z"}
    few = {"imputations": 4, "rng": 1}
    return Case(f"imputed-{name}", tp.MultipleImputation, response, data, design, options, few)


CASES = [
    imputed("cox", tp.CoxPH, "Surv(time, event)", cohort, case_cohort),
    imputed("logistic", tp.GLM, "event", cohort, case_cohort, family="binomial"),
    imputed("visits", tp.MarginalizedTransition, "y", visits, by_pattern, **LAYOUT, latent=None),
]
