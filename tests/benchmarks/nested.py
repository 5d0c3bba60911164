"""Nested case-control studies, competing risks and curves, beside R.

With `--full`, Epi and multipleNCC run on a cohort of 100,000, which takes them a minute or two.
"""

import sys
import time
import warnings

import numpy as np
from numpy.testing import assert_allclose

import twophase as tp
from tests.benchmarks.harness import best_time, peak_memory, report, run_r

TERMS = " + ".join(tp.datasets.breast_cohort_effects().index)
FORMULA = f"Surv(time, event) ~ {TERMS}"
BUDGET = 0.5  # seconds for each timing


def compare(work, ours, package, call, target, tolerance, **frames):
    """Time `ours` beside R's `call`, which must give the same numbers."""
    script = f"""
        run <- function() found <<- {{ {call} }}
        time <- best_time(run, {BUDGET})
        answer(found = as.vector(unname(unlist(found))), time = time)"""
    r = run_r(["survival", package], script, **frames)
    if r:
        assert_allclose(np.ravel(ours()), r["found"], rtol=tolerance)
    report(work, best_time(ours, BUDGET), package, r and r["time"], target)


def draw(cohort, **options):
    return tp.NestedCaseControl.draw(cohort, "time", "event", id="id", rng=1, **options)


def without_ties(size):
    """The peers do not merge times that are equal up to rounding, so keep all of them apart."""
    cohort = tp.datasets.breast_cohort(size, rng=size)
    return cohort.assign(time=cohort["time"].rank(method="min") * 25 / size)


def sampling(size, targets):
    cohort = without_ties(size)
    cohort["sampled"] = draw(cohort).sampled.astype(int)
    compare(
        f"draw, N = {size:,}",
        lambda: len(draw(cohort).sets),
        "Epi",
        "nrow(ccwc(exit = time, fail = event, data = cohort, silent = TRUE))",
        targets[0],
        0,
        cohort=cohort,
    )
    declared = {"sampled": "sampled", "controls_per_case": 1, "id": "id"}
    compare(
        f"Samuelsen's probabilities, N = {size:,}",
        lambda: tp.NestedCaseControl(cohort, "time", "event", **declared).probabilities,
        "multipleNCC",
        "KMprob(cohort$time, cohort$sampled + cohort$event, 1)",
        targets[1],
        1e-3,
        cohort=cohort,
    )


def conditional():
    cohort = tp.datasets.breast_cohort(100_000, rng=1)
    pairs = draw(cohort).sets.merge(cohort)
    pooled = pairs.assign(set=pairs["set"] // 10)
    for work, sets, target in [
        (f"conditional logit, {len(pairs) // 2:,} pairs", pairs, 5),
        ("exact conditional logit, 10 cases in each set of 20", pooled, 2),
    ]:

        def ours(sets=sets):
            return tp.ConditionalLogit.from_formula(f"case ~ {TERMS}", sets, groups="set").fit().bse

        call = f"sqrt(diag(clogit(case ~ {TERMS} + strata(set), sets)$var))"
        compare(work, ours, "survival", call, target, 1e-5, sets=sets)


def weighted_cox():
    cohort = without_ties(6550)
    cohort["sampled"] = draw(cohort).sampled.astype(int)

    def ours():
        design = tp.NestedCaseControl(
            cohort, "time", "event", sampled="sampled", controls_per_case=1, id="id"
        )
        return tp.CoxPH.from_formula(FORMULA, cohort, design, estimator="ipw").fit().bse

    call = f"""sqrt(diag(wpl(
        {FORMULA}, cohort, cohort$sampled + cohort$event, variance = "Modelbased")$var))"""
    # Its first phase is the inverse information, and ours is from the influence values.
    work = "Cox with Samuelsen's variance, N = 6,550"
    compare(work, ours, "multipleNCC", call, 2, 0.05, cohort=cohort)


def with_deaths(size):
    cohort = without_ties(size)
    death = (cohort["event"] == 0) & (cohort["id"] % 8 == 0)
    return cohort.assign(death=1 * death, cause=cohort["event"] + 2 * death, w=1 + cohort["id"] % 3)


def competing():
    cohort = with_deaths(2000)

    def ours():
        onset, death = (
            tp.CoxPH.from_formula(f"Surv(time, {name}) ~ {TERMS}", cohort).fit()
            for name in ("event", "death")
        )
        return onset.absolute_risk(cohort[:100], 15, competing=death)["se"]

    call = f"""predict(CSC(Hist(time, cause) ~ {TERMS}, cohort), cohort[1:100, ],
        times = 15, cause = 1, se = TRUE, product.limit = FALSE)$absRisk.se"""
    work = "competing risks with errors, N = 2,000, 100 profiles"
    compare(work, ours, "riskRegression", call, 2, 0.02, cohort=cohort)


def curves():
    cohort = with_deaths(100_000)
    compare(
        "Kaplan-Meier with errors at every step, N = 100,000",
        lambda: tp.kaplan_meier(cohort, "time", "event").to_frame()["se"],
        "survival",
        "with(survfit(Surv(time, event) ~ 1, cohort), (surv * std.err)[n.event > 0])",
        2,
        1e-6,
        cohort=cohort,
    )
    sample = with_deaths(1500)

    def weighted():
        design = tp.Bernoulli(sample, sample["w"] > 0, 1 / sample["w"], id="id")
        curve = tp.cumulative_incidence(sample, "time", "event", "death", design=design)
        return curve.to_frame()["se"]

    call = """with(survfit(Surv(time, factor(cause)) ~ 1, sample, weights = w, id = id),
        std.err[n.event[, 2] > 0, 2])"""
    work = "weighted incidence with errors at every step, n = 1,500"
    compare(work, weighted, "survival", call, 2, 1e-6, sample=sample)


def a_million():
    cohort = tp.datasets.breast_cohort(1_000_000, rng=1)
    cases = np.flatnonzero(cohort["event"])[:20_000]
    cohort["event"] = 1 * cohort.index.isin(cases)
    cohort["exit"] = cohort["age"] + cohort["time"] + 0.01
    on_age = {"entry": "age", "match": "white", "caliper": {"menarche": 0.5}}
    for name, scale, rules in [("unmatched", "time", {}), ("entry, caliper", "exit", on_age)]:

        def study(scale=scale, rules=rules):
            design = tp.NestedCaseControl.draw(cohort, scale, "event", id="id", rng=1, **rules)
            formula = f"Surv({'age, ' if rules else ''}{scale}, event) ~ {TERMS} - white"
            for model in (tp.CoxPH, tp.ConditionalLogit):
                model.from_formula(formula, cohort, design).fit()

        start = time.process_time()
        peak = peak_memory(study) + cohort.memory_usage().sum()
        print(
            f"a million subjects, 20,000 cases, {name}: {time.process_time() - start:.1f} s, "
            f"{peak / 1e9:.2f} GB with the data (target 2 GB)"
        )


if __name__ == "__main__":
    warnings.simplefilter("ignore", tp.WeightWarning)
    if "--full" in sys.argv:
        sampling(100_000, (500, 200))
    else:
        sampling(10_000, (2, 2))
    conditional()
    weighted_cox()
    competing()
    curves()
    a_million()
