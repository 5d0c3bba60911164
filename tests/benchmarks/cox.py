"""Cox regression beside the PyPI package survival, and R's survival and CaseCohortCoxSurvival."""

import warnings
from functools import partial
from importlib.util import find_spec

import numpy as np
from numpy.testing import assert_allclose

import twophase as tp
from tests.benchmarks.harness import best_time, compare_with_ipw, peak_memory, report, run_r

TERMS = list(tp.datasets.breast_cohort_effects().index)
FORMULA = "Surv(time, event) ~ " + " + ".join(TERMS)


def weighted(size, target):
    cohort = tp.datasets.breast_cohort(round(size / 0.218), rng=size)
    cohort["p"] = np.where(cohort["event"] == 1, 1.0, 0.12)
    sample = cohort[tp.Bernoulli.draw(cohort, "p", rng=1).sampled].assign(sampled=True)
    sample = sample.reset_index(drop=True)
    design = tp.Bernoulli(sample, "sampled", "p", id="id")
    time, event, weights = (
        column.to_numpy() for column in (sample["time"], sample["event"], 1 / sample["p"])
    )
    x = np.ascontiguousarray(sample[TERMS].to_numpy(float))

    def from_arrays(estimator="ipw"):
        return tp.CoxPH(time, x, event, design=design, estimator=estimator).fit().bse

    def from_formula(estimator="ipw"):
        design = tp.Bernoulli(sample, "sampled", "p", id="id")
        return tp.CoxPH.from_formula(FORMULA, sample, design, estimator=estimator).fit().bse

    theirs = dict.fromkeys(["coxph", "coxph_fit"])
    if find_spec("survival"):
        from survival import coxph
        from survival.regression import coxph_fit

        def peer():
            return np.sqrt(np.diag(coxph_fit(time, event, x, weights=weights, robust=True).var))

        assert_allclose(from_arrays(), peer(), rtol=1e-4)

        def front_end():
            return np.sqrt(np.diag(coxph(FORMULA, sample, weights=weights, robust=True).var))

        assert_allclose(from_arrays(), front_end(), rtol=1e-4)
        theirs = {"coxph": best_time(front_end), "coxph_fit": best_time(peer)}
    work, ours = f"weighted Cox, n = {len(sample):,}", best_time(from_arrays)
    for name, seconds in theirs.items():
        report(
            f"{work}, arrays",
            ours,
            f"{name} of survival (PyPI)",
            seconds,
            target if name == "coxph" else 2,
        )
    corrected = compare_with_ipw(f"{work}, arrays", from_arrays)
    report(f"{work}, arrays, corrected", corrected, "coxph of survival (PyPI)", theirs["coxph"], 2)
    script = f"""
        run <- function() sqrt(diag(coxph({FORMULA}, sample, weights = 1 / p, robust = TRUE)$var))
        answer(bse = unname(run()), time = best_time(run))"""
    r = run_r(["survival"], script, sample=sample)
    if r:
        assert_allclose(from_formula(), r["bse"], rtol=1e-4)
    report(f"{work}, formula and design", best_time(from_formula), "coxph", r and r["time"], 2)
    corrected = compare_with_ipw(f"{work}, formula and design", from_formula)
    report(f"{work}, formula and design, corrected", corrected, "coxph", r and r["time"], 2)
    for estimator in ("ipw", "weighted"):
        copies = peak_memory(partial(from_formula, estimator)) / x.nbytes
        print(f"    peak memory, {estimator}: {copies:.1f} copies of the covariates")

    def in_strata(estimator):
        model = tp.CoxPH(time, x, event, strata=clinics, design=design, estimator=estimator)
        return model.fit().bse

    clinics = np.arange(len(time)) % 200
    with warnings.catch_warnings(action="ignore", category=tp.WeightWarning):
        compare_with_ipw(f"{work}, 200 strata", in_strata)


def with_subcohort(size):
    cohort = tp.datasets.breast_cohort(size, rng=size)
    drawn = tp.CaseCohort.draw(cohort, "event", fraction=0.12, rng=1)
    return cohort.assign(subcohort=drawn.subcohort.sampled.astype(int))


def case_cohort(estimator, method):
    cohort = with_subcohort(100_000)

    def ours():
        design = tp.CaseCohort(cohort, "event", "subcohort", id="id")
        return tp.CoxPH.from_formula(FORMULA, cohort, design, estimator=estimator).fit().bse

    script = f"""
        run <- function() {{
          sample <- cohort[cohort$event == 1 | cohort$subcohort == 1, ]
          fit <- cch({FORMULA}, sample, ~subcohort, ~id, cohort.size = nrow(cohort), method = "{method}")
          sqrt(diag(fit$var))
        }}
        answer(bse = unname(run()), time = best_time(run))"""
    r = run_r(["survival"], script, cohort=cohort)
    if r:
        assert_allclose(ours(), r["bse"], rtol=1e-4)
    report(f"case-cohort, {estimator}, N = 100,000", best_time(ours), "cch", r and r["time"], 5)


def absolute_risk():
    cohort = with_subcohort(6550)
    woman = cohort.loc[[0], TERMS]

    def ours():
        design = tp.CaseCohort(cohort, "event", "subcohort", id="id")
        fit = tp.CoxPH.from_formula(FORMULA, cohort, design, estimator="ipw", ties="breslow").fit()
        return fit.absolute_risk(woman, 13)

    script = f"""
        terms <- c({", ".join(f'"{name}"' for name in TERMS)})
        run <- function() caseCohortCoxSurvival(
          data = cohort, status = "event", time = "time", cox.phase2 = terms, subcohort = "subcohort",
          Tau1 = 0, Tau2 = 13, x = woman, print = 0)
        answer(risk = run()$Pi.var[1, 1:2], time = best_time(run))"""
    r = run_r(["CaseCohortCoxSurvival"], script, cohort=cohort, woman=woman)
    if r:  # its weights are the subcohort's, and ours are the non-cases'
        assert_allclose(ours()[["risk", "se"]].iloc[0], np.power(r["risk"], [1, 0.5]), rtol=0.05)
    work = "fit and absolute risk with errors, N = 6,550"
    report(work, best_time(ours), "CaseCohortCoxSurvival", r and r["time"], 100)


if __name__ == "__main__":
    absolute_risk()
    case_cohort("lin-ying", "LinYing")
    case_cohort("prentice", "Prentice")
    for size, target in [(1_400, 3), (96_000, 4), (960_000, 6)]:
        weighted(size, target)
