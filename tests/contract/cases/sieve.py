import twophase as tp
from tests.contract.case import Case, cohort


def goodness_of_fit(data):
    risk = 1 - 0.96 ** data["time"]
    return tp.GoodnessOfFit.draw(data, "event", risk, "time", id="id", rng=1)


def extremes(data):
    return tp.ResidualExtremes.draw(data, "y", 250, id="id", rng=1)


DEFAULT = {"is_likelihood": True, "llf_is_comparable": False}
SURVIVAL = (tp.SieveCoxPH, "Surv(time, event)", cohort, goodness_of_fit)
LOGISTIC = {"expensive": "x", "family": "binomial", "sieve": "C(group)"}
CASES = [
    Case("sieve-cox", *SURVIVAL, {"expensive": "x"}, **DEFAULT),
    Case("sieve-linear", tp.SieveGLM, "y", cohort, extremes, {"expensive": "x"}, **DEFAULT),
    Case(
        "sieve-logistic",
        tp.SieveGLM,
        "event",
        cohort,
        goodness_of_fit,
        LOGISTIC,
        is_likelihood=True,
    ),
    Case("cox-goodness-of-fit", tp.CoxPH, *SURVIVAL[1:]),
]
