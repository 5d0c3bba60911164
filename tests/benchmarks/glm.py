"""GLM beside statsmodels and R's glm and survey; calibration and raking beside survey.

`--full` adds larger cohorts, and survey's default two-phase variance, which is n-by-n.
"""

import sys
from functools import partial

import numpy as np
import statsmodels.api as sm
import statsmodels.formula.api as smf
from numpy.testing import assert_allclose

import twophase as tp
from tests.benchmarks.harness import best_time, compare_with_ipw, report, run_r

TERMS = list(tp.datasets.breast_cohort_effects().index)
RIGHT = " + ".join(TERMS)
CHEAP = RIGHT.removesuffix(" + marker")
LOGISTIC, COX = f"event ~ {RIGHT}", f"Surv(time, event) ~ {RIGHT}"
IMPUTE = f"marker ~ surrogate + {CHEAP} + event"
OUTCOMES = {"binomial": "event", "poisson": "event", "gaussian": "time"}
BUDGET = 0.5

_R = f"""
    errors <- function(fit) unname(sqrt(diag(vcov(fit))))
    timed <- function(run) list(bse = run(), time = best_time(run, {BUDGET}))
    declare <- function(d, kept = ~sampled) twophase(
      list(~id, ~id), strata = list(NULL, ~cell), subset = kept, data = d, method = METHOD)
    rake <- function(d, formula) calibrate(declare(d), formula, phase = 2, calfun = "raking")
    logistic <- function(design) errors(svyglm({LOGISTIC}, design, family = quasibinomial()))
    chain <- function(d) {{
      predicted <- predict(lm({IMPUTE}, d, subset = sampled, weights = weight), d)
      predicted <- pmin(pmax(predicted, min(d$marker[d$sampled])), max(d$marker[d$sampled]))
      start <- coef(coxph({COX}, d, subset = sampled, weights = weight, robust = FALSE))
      working <- coxph({COX}, transform(d, marker = predicted), x = TRUE, init = start, iter.max = 0)
      own <- cbind(1, resid(working, "dfbeta") * nrow(d), d$event - resid(working)) * (1 - d$event)
      colnames(own) <- paste0("a", seq_len(ncol(own)))
      errors(svycoxph({COX}, rake(cbind(d, own), reformulate(colnames(own)))))
    }}
    cohort$sampled <- cohort$sampled == 1
    cohort$cell <- interaction(cohort$white, cohort$event)
"""


def compare(work, ours, peer, theirs, rtol):
    """`theirs` holds the peer's standard errors and time, or is None."""
    if theirs:
        assert_allclose(ours(), theirs["bse"], rtol=rtol)
    report(work, best_time(ours, BUDGET), peer, theirs and theirs["time"], 2)


def timed(run):
    return {"bse": run(), "time": best_time(run, BUDGET)}


def full_cohort(size, family):
    cohort = tp.datasets.breast_cohort(size, rng=size)
    formula = f"{OUTCOMES[family]} ~ {RIGHT}"
    y, x = cohort[OUTCOMES[family]].to_numpy(float), sm.add_constant(cohort[TERMS].to_numpy(float))
    # These are faster than statsmodels' own GLM.
    name = {"binomial": "Logit", "poisson": "Poisson", "gaussian": "OLS"}[family]
    quiet = {} if name == "OLS" else {"disp": 0}

    def from_formula():
        return tp.GLM.from_formula(formula, cohort, family=family).fit().bse

    work = f"{family}, N = {size:,}"
    peer = timed(lambda: getattr(sm, name)(y, x).fit(**quiet).bse)
    compare(f"{work}, arrays", lambda: tp.GLM(y, x, family).fit().bse, name, peer, 1e-5)
    peer = timed(lambda: getattr(smf, name.lower())(formula, cohort).fit(**quiet).bse)
    compare(f"{work}, formula", from_formula, name, peer, 1e-5)
    fit = f"lm({formula}, cohort)" if name == "OLS" else f"glm({formula}, {family}, cohort)"
    script = f"""
        run <- function() unname(sqrt(diag(vcov({fit}))))
        answer(bse = run(), time = best_time(run, {BUDGET}))"""
    r = run_r([], script, cohort=cohort)
    compare(f"{work}, formula", from_formula, f"R {fit.split('(')[0]}", r, 1e-3)


def after_the_fit(size):
    cohort = tp.datasets.breast_cohort(size, rng=size)
    fit = tp.GLM.from_formula(LOGISTIC, cohort, family="binomial").fit()
    peer = smf.logit(LOGISTIC, cohort).fit(disp=0)
    for work, run in {
        "marginal effects": lambda fit: fit.get_margeff().margeff_se,
        "risks with errors": lambda fit: fit.get_prediction(cohort).se,
    }.items():
        compare(
            f"{work}, N = {size:,}", partial(run, fit), "Logit", timed(partial(run, peer)), 1e-5
        )


def weighted(size):
    cohort = tp.datasets.breast_cohort(round(size / 0.218), rng=size)
    cohort["p"] = np.where(cohort["event"] == 1, 1.0, 0.12)
    sample = cohort[tp.Bernoulli.draw(cohort, "p", rng=1).sampled].assign(sampled=True)

    def ours(estimator="ipw", formula=LOGISTIC, family="binomial"):
        design = tp.Bernoulli(sample, "sampled", "p")
        model = tp.GLM.from_formula(formula, sample, design, family=family, estimator=estimator)
        return model.fit().bse

    def peer():
        model = smf.glm(
            LOGISTIC, sample, family=sm.families.Binomial(), var_weights=1 / sample["p"]
        )
        return model.fit(cov_type="HC0").bse

    work, theirs = f"weighted logistic, n = {len(sample):,}", timed(peer)
    compare(work, ours, "statsmodels GLM", theirs, 1e-5)
    report(f"{work}, corrected", compare_with_ipw(work, ours), "statsmodels GLM", theirs["time"], 2)
    linear = partial(ours, formula=f"time ~ {RIGHT}", family="gaussian")
    compare_with_ipw(work.replace("logistic", "linear"), linear)


def two_phase(size, method):
    cohort, rng = tp.datasets.breast_cohort(size, rng=size), np.random.default_rng(1)
    drawn = tp.CaseControl.draw(cohort, "event", match="white", rng=rng)
    cohort = cohort.assign(
        sampled=drawn.sampled.astype(int),
        weight=drawn.weights,
        surrogate=cohort["marker"] + rng.normal(size=size),
        worked=(rng.random(size) > np.where(cohort["event"], 0.25, 0.05)).astype(int),
    )

    def declare():
        return tp.CaseControl(cohort, "event", "sampled", "white", id="id")

    def logistic(design):
        return (
            tp.GLM.from_formula(LOGISTIC, cohort, design, family="binomial", estimator="ipw")
            .fit()
            .bse
        )

    # The tolerances of the last two allow for the correction for leverage, which survey lacks.
    works = {
        "case-control logistic": (lambda: logistic(declare()), "logistic(declare(cohort))", 1e-3),
        "failed assays, logistic": (
            lambda: logistic(declare().adjust_for_nonresponse(cohort, "worked")),
            "logistic(declare(cohort, ~ I(sampled & worked == 1)))",
            1e-3,
        ),
        "calibrate, logistic": (
            lambda: logistic(declare().calibrate(f"~ {CHEAP} + event", cohort)),
            f"logistic(rake(cohort, ~ {CHEAP} + event))",
            0.03,
        ),
        "rake, Cox": (
            lambda: (
                tp.rake(
                    tp.CoxPH.from_formula(COX, cohort, declare(), estimator="ipw").fit(), IMPUTE
                ).bse
            ),
            "chain(cohort)",
            0.03,
        ),
    }
    calls = ", ".join(f"timed(function() {call})" for _, call, _ in works.values())
    script = f'METHOD <- "{method}"{_R}answer({calls})'
    answers = run_r(["survey"], script, cohort=cohort) or [None] * len(works)
    for (work, (ours, _, rtol)), theirs in zip(works.items(), answers, strict=True):
        compare(f"{work}, N = {size:,}", ours, f"survey ({method})", theirs, rtol)


if __name__ == "__main__":
    full = "--full" in sys.argv
    for size in (6_550, 100_000, 1_000_000)[: 2 + full]:
        for family in OUTCOMES:
            full_cohort(size, family)
    after_the_fit(10_000)
    for size in (1_400, 96_000, 960_000):
        weighted(size)
    two_phase(6_550, "approx")
    two_phase(100_000 if full else 30_000, "approx")
    if full:
        two_phase(6_550, "full")
