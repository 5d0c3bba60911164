"""Twenty imputations beside twenty fits to complete data, and beside chained equations.

With --full, also how time and memory grow with the cohort.
"""

import sys

import numpy as np
import pandas as pd
from statsmodels.genmod import families
from statsmodels.genmod.generalized_linear_model import GLM
from statsmodels.imputation import mice

import twophase as tp
from tests.benchmarks.harness import best_time, peak_memory, report, run_r
from tests.imputation.cohorts import CONFOUNDED, CONFOUNDED_EFFECTS, CONFOUNDERS, confounded
from twophase.datasets import LUNG_FORMULA, lung_cohort

IMPUTATIONS = 20
TERMS = " + ".join(tp.datasets.breast_cohort_effects(0.5).index)


def breast(size):
    data = tp.datasets.breast_cohort(size, 0.5, rng=size)
    data["carrier"] = 1.0 * (data["marker"] > data["marker"].median())
    return data, tp.CaseCohort.draw(data, "event", fraction=0.1, rng=1)


def impute(formula, data, design, name, **options):
    model = tp.MultipleImputation.from_formula(
        formula, data, design, impute=f"{name} ~ 1", **options
    )
    return model.fit(IMPUTATIONS, rng=1, progress=False)


def beside_complete_fits(work, formula, data, design, name, model, **options):
    """The target is at most twice the time of as many fits, from the frame to the errors."""
    fits = []
    ours = best_time(
        lambda: fits.append(impute(formula, data, design, name, model=model, **options)), 0.5
    )
    full = model.from_formula(formula, data, **options).fit()
    assert ((fits[0].params - full.params).abs() < 4 * fits[0].bse).all()
    one = best_time(lambda: model.from_formula(formula, data, **options).fit().bse, 0.3)
    ratio = ours / (IMPUTATIONS * one)
    verdict = "met" if ratio <= 2 else "MISSED"
    print(
        f"{work:<58} {ours * 1e3:>9.2f} ms   {ratio:.2f} times 20 fits (at most 2, {verdict})",
        flush=True,
    )


def beside_chained_equations(size=2000):
    """statsmodels' MICE imputes from a linear model, here with no burn-in and no skipped cycles."""
    data, design = breast(size)
    formula = f"event ~ {TERMS}"
    data = data[["event", *TERMS.split(" + ")]].astype(float)
    data["marker"] = data["marker"].where(design.sampled)
    theirs = []

    def chained():
        imputer = mice.MICEData(data, rng=np.random.default_rng(1))
        family = {"family": families.Binomial()}
        theirs.append(mice.MICE(formula, GLM, imputer, 0, init_kwds=family).fit(0, IMPUTATIONS))

    def ours():
        return impute(formula, data, None, "marker", model=tp.GLM, family="binomial")

    their_time, fit = best_time(chained, 0.1), ours()
    assert (np.abs(theirs[0].params - fit.params) < 2 * fit.bse).all()
    report(f"logistic, N = {size:,}", best_time(ours, 0.5), "statsmodels MICE", their_time, 2)


SMCFCS = """
cohort$school <- factor(cohort$school, c("a", "b", "c"))
kinds <- c("norm", "norm", "norm", "norm", "logreg", "logreg", "mlogit", "", "")
formula <- "Surv(time, event) ~ {terms}"
start <- cpu()
capture.output(imputed <- smcfcs(cohort, "coxph", formula, kinds, m = 1, numit = {iterations}))
answer(time = cpu() - start, coef = unname(coef(coxph(as.formula(formula), imputed$impDatasets[[1]]))))
"""


def with_confounders(size):
    data = confounded(size, np.random.default_rng(size)).drop(columns="y")
    design = tp.CaseCohort.draw(data, "event", fraction=0.1, rng=1)
    data["x"] = data["x"].where(design.sampled)
    formula, options = (
        f"Surv(time, event) ~ {CONFOUNDED}",
        {"model": tp.CoxPH, "impute": ["x ~ 1", *CONFOUNDERS]},
    )
    return data, lambda: tp.MultipleImputation(formula, data, design, **options).fit(
        IMPUTATIONS, rng=1, progress=False
    )


def beside_smcfcs(size=60_000, iterations=10):
    """smcfcs's imputations are independent, so one is timed, with its default of ten iterations.

    With nine in ten unmeasured, that is short of convergence, which favours its time. So our answer
    is compared with the truth here, and with its converged answer in the tests.
    """
    (data, run), fits = with_confounders(size), []
    ours = best_time(lambda: fits.append(run()), 0.1)
    script = SMCFCS.format(terms=CONFOUNDED, iterations=iterations)
    theirs = run_r(["smcfcs", "survival"], script, cohort=data)
    assert (np.abs(fits[0].params - pd.Series(CONFOUNDED_EFFECTS)) < 4 * fits[0].bse).all()
    work = f"a marker and six covariates with gaps, N = {size:,}"
    report(work, ours, "smcfcs", theirs and IMPUTATIONS * theirs["time"], 20)
    if theirs is not None:
        ours_and_theirs = f"{fits[0].params['x']:.2f}, and smcfcs's {theirs['coef'][0]:.2f}"
        print(f"  the marker's {CONFOUNDED_EFFECTS['x']} is estimated as {ours_and_theirs}")
    tenth = best_time(with_confounders(size // 10)[1], 0.1)
    print(
        f"  {peak_memory(run) / 1e9:.2f} GB at most (target 2); {ours / tenth:.1f} times a tenth's time"
    )


def awkward(size):
    """Tied days, delayed entry, 1,000 strata, 50 covariates and string ids."""
    rng = np.random.default_rng(0)
    data = breast(size)[0].assign(**{f"v{n}": rng.standard_normal(size) for n in range(43)})
    data["time"] = np.ceil(data["time"] * 12)
    data["entry"] = np.floor(data["time"] * rng.random(size) / 2)
    data["id"], data["clinic"] = "s" + data.index.astype(str), rng.integers(1000, size=size)
    design = tp.CaseCohort.draw(data, "event", fraction=0.1, id="id", rng=1)
    wide = " + ".join([TERMS, *(f"v{n}" for n in range(43))])
    profiles = data.sample(10_000, replace=True, random_state=1)

    def cox(terms, **options):
        formula = f"Surv(entry, time, event) ~ {terms}"
        return impute(formula, data, design, "marker", model=tp.CoxPH, **options)

    fit = cox(TERMS)
    return {
        "ties and entry": lambda: cox(TERMS),
        "1,000 strata": lambda: cox(f"{TERMS} + strata(clinic)", independent="clinic"),
        "50 covariates": lambda: cox(wide),
        "a spline of the marker": lambda: cox(TERMS.replace("marker", "cr(marker, df=4)")),
        "10,000 risks": lambda: fit.absolute_risk(profiles, [60, 120], start=12),
        "completed data": lambda: [fit.completed(n) for n in range(IMPUTATIONS)],
    }


def growth(size=3000):
    small, large = awkward(size), awkward(10 * size)
    for name in small:
        times = [best_time(each[name], 0.01) for each in (small, large)]
        memory = [peak_memory(each[name]) for each in (small, large)]
        print(
            f"{name + f', N = {size:,}':<58} {times[0] * 1e3:>9.2f} ms   at ten times the size, "
            f"{times[1] / times[0]:.1f}x the time and {memory[1] / memory[0]:.1f}x the memory",
            flush=True,
        )


def main():
    for size in (6550, 100_000):
        data, design = breast(size)
        for name in ("marker", "carrier"):
            terms, label = TERMS.replace("marker", name), f"{name}, N = {size:,}"
            survival, binary = f"Surv(time, event) ~ {terms}", f"event ~ {terms}"
            beside_complete_fits(f"Cox, {label}", survival, data, design, name, tp.CoxPH)
            beside_complete_fits(
                f"logistic, {label}", binary, data, design, name, tp.GLM, family="binomial"
            )
    data = lung_cohort(rng=1)
    design = tp.ResponsePattern.draw(data, "id", "y", (275, 1050, 275), rng=1)
    model, layout = tp.MarginalizedTransition, {"id": "id", "visit": "visit"}
    beside_complete_fits("longitudinal, lung", LUNG_FORMULA, data, design, "snp", model, **layout)
    beside_chained_equations()
    beside_smcfcs()
    if "--full" in sys.argv:
        growth()


if __name__ == "__main__":
    main()
