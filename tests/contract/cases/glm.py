import twophase as tp
from tests.contract.case import Case, cohort


def case_control(data):
    return tp.CaseControl.draw(data, "event", match="group", id="id", rng=1)


LOGISTIC = {"family": "binomial"}
CASES = [
    Case("glm-linear", tp.GLM, "y", cohort, is_likelihood=True, works_in_mice=True),
    Case("glm-logistic", tp.GLM, "event", cohort, options=LOGISTIC, is_likelihood=True),
    Case("glm-weighted", tp.GLM, "event", cohort, case_control, LOGISTIC),
    Case("glm-ipw", tp.GLM, "event", cohort, case_control, LOGISTIC | {"estimator": "ipw"}),
    Case("glm-offset", tp.GLM, "event", cohort, case_control, LOGISTIC | {"estimator": "offset"}),
]
