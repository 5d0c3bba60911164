import twophase as tp
from tests.contract.case import Case, cohort


def nested(data):
    return tp.NestedCaseControl.draw(data, "time", "event", controls_per_case=2, id="id", rng=1)


def matched_sets():
    return nested(cohort()).sets.merge(cohort())


SETS = {"groups": "set", "time": "set_time", "at_risk": "at_risk"}
RESPONSE = "Surv(time, event)"
CASES = [
    Case("cox-nested", tp.CoxPH, RESPONSE, cohort, nested),
    Case("conditional", tp.ConditionalLogit, RESPONSE, cohort, nested, is_likelihood=True),
    Case(
        "conditional-sets",
        tp.ConditionalLogit,
        "case",
        matched_sets,
        options=SETS,
        is_likelihood=True,
        works_in_mice=True,
    ),
]
