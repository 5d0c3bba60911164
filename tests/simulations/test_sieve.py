"""Coverage and level of the default sieve, in cohorts of 2,000 with about 400 measured."""

from functools import partial
from itertools import product

import numpy as np
import pandas as pd
import pytest
from scipy.special import expit, logit

import twophase as tp
from tests.sieve import cohorts

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore::twophase.TwoPhaseWarning")]
COLUMNS = ["failed", "bias", "sd", "mean_se", "coverage", "power"]


def fit_cox(kind, data, rng):
    terms = " + ".join(name for name in ["x", *cohorts.EFFECTS] if name in data)
    design = cohorts.draw(kind, data, rng)
    return tp.SieveCoxPH.from_formula(
        f"Surv(time, event) ~ {terms}", data, design, expensive="x"
    ).fit()


def judge(label, make, analysis, truth, lowest=0.93, highest=0.97, replicates=2000, refused=0.005):
    """Require coverage within limits; a miss is rerun once, at length and with a new seed."""

    def run(count, seed):
        entropy = np.random.default_rng([seed, *label.encode()])
        result = tp.simulate(make, {label: analysis}, truth, count, entropy, progress=False)
        table = result.to_frame().set_index("term")[COLUMNS]
        print(f"\n{label}, {count} replicates\n{table.round(4)}", flush=True)
        assert table["failed"].max() <= refused * count
        return table["coverage"]

    coverage = run(replicates, 1)
    missed = ~coverage.between(lowest, highest)
    if missed.any():
        coverage[missed] = run(10_000, 2)[missed]
    assert coverage.between(lowest, highest).all(), coverage


@pytest.mark.parametrize(
    ("covariates", "kind"), [*product([6, 1], cohorts.DESIGNS), (6, "banded residuals")]
)
def test_cox_coverage(covariates, kind):
    def analysis(data, rng):
        fit = fit_cox(kind, data, rng)
        profile = dict.fromkeys(fit.params.index, 0.0) | {"x": 1.0, "z1": 1.0}
        risk = fit.absolute_risk(profile, 8).rename(columns={"risk": "estimate"})
        table = (
            fit.conf_int()
            .set_axis(["lower", "upper"], axis=1)
            .assign(estimate=fit.params, se=fit.bse)
        )
        assert fit.converged
        return pd.concat([table, risk[table.columns].set_axis(["risk"])])

    truth = cohorts.truth(covariates, 0.5) | {"risk": -np.expm1(-8 * cohorts.RATE * np.e)}
    make = partial(cohorts.cohort, covariates=covariates)
    judge(f"{kind}, {covariates} covariates", make, analysis, truth)


@pytest.mark.parametrize("kind", cohorts.DESIGNS)
@pytest.mark.parametrize("covariates", [6, 1])
def test_cox_level(covariates, kind):
    """The marker has no effect, so one less its coverage is the Wald test's type I error."""

    def analysis(data, rng):
        fit = fit_cox(kind, data, rng)
        assert fit.converged
        return pd.DataFrame({"estimate": fit.params, "se": fit.bse}).loc[["x"]]

    make = partial(cohorts.cohort, covariates=covariates, effect=0.0)
    judge(f"no effect, {kind}, {covariates} covariates", make, analysis, {"x": 0.0}, 0.935, 0.965)


@pytest.mark.parametrize(
    ("outcome", "kind"),
    [("case", "goodness of fit"), ("y", "extreme residuals")],
)
def test_glm_coverage(outcome, kind):
    family = "binomial" if outcome == "case" else "gaussian"
    cheap = " + ".join(cohorts.EFFECTS)

    def analysis(data, rng):
        working = tp.GLM.from_formula(f"{outcome} ~ {cheap}", data, family=family).fit()
        if kind == "goodness of fit":
            design = tp.GoodnessOfFit.draw(
                data, outcome, working, cases=150, controls_per_case=5 / 3, rng=rng
            )
        else:
            design = tp.ResidualExtremes.draw(data, working, 400, rng=rng)
        formula = f"{outcome} ~ x + {cheap}"
        return tp.SieveGLM.from_formula(formula, data, design, expensive="x", family=family).fit()

    truth = cohorts.truth(6, 0.5) | {"Intercept": cohorts.INTERCEPTS[outcome]}
    judge(f"{family}, {kind}", partial(cohorts.cohort, covariates=6), analysis, truth)


@pytest.mark.parametrize("strata", [1, 6])
def test_wilms_with_a_simulated_marker(strata):
    """The real outcome is U-shaped in age, which the model ignores.

    A marker of prevalence 0.2 is drawn given the outcome, with a log odds ratio of 0.5.
    """
    wilms = tp.datasets.wilms()
    working = tp.GLM.from_formula("event ~ C(stage) + age", wilms, family="binomial").fit()
    without = logit(working.predict()) - 0.11  # the log odds of those who lack the marker
    shift = np.logaddexp(0, without) - np.logaddexp(0, without + 0.5)
    chance = expit(logit(0.2) + 0.5 * wilms["event"] + shift)
    options = {"strata": pd.qcut(without, strata, labels=False), "bands": 1} if strata > 1 else {}

    def make(rng):
        return wilms.assign(marker=1 * (rng.random(len(wilms)) < chance))

    def analysis(data, rng):
        design = tp.ResidualExtremes.draw(data, working, 400, rng=rng, **options)
        fit = tp.SieveGLM.from_formula(
            "event ~ marker + C(stage) + age", data, design, expensive="marker", family="binomial"
        ).fit()
        return pd.DataFrame({"estimate": fit.params, "se": fit.bse}).loc[["marker"]]

    judge(f"Wilms, {strata} strata", make, analysis, {"marker": 0.5})


@pytest.mark.parametrize(
    "marker", ["binary", "log-normal", "curved", "product", "changing spread", "exponential errors"]
)
def test_markers_that_are_not_normal_and_linear(marker):
    """A short run, whose limits are three Monte Carlo errors wide."""

    def analysis(data, rng):
        fit = fit_cox("banded residuals", data, rng)
        return pd.DataFrame({"estimate": fit.params, "se": fit.bse}).loc[["x", "z1"]]

    make = partial(cohorts.cohort, covariates=6, marker=marker)
    judge(
        f"{marker} marker", make, analysis, {"x": 0.5, "z1": 0.5}, 0.917, 0.983, 400, refused=0.01
    )


def test_wilms_sampled_by_local_histology():
    """Fresh subcohorts of the one real cohort, judged against its own fit."""
    wilms, formula = tp.datasets.wilms(), "Surv(time, event) ~ unfavorable + advanced + age"
    full = tp.CoxPH.from_formula(formula, wilms).fit().params

    def analysis(model, data, rng, **options):
        sizes = {0: 450, 1: 150}
        design = tp.CaseCohort.draw(data, "event", sizes, strata="local_unfavorable", rng=rng)
        errors = model.from_formula(formula, data, design, **options).fit().params - full
        return {**errors, "all within 0.15": float(errors.abs().max() < 0.15)}

    analyses = {
        "sieve": partial(analysis, tp.SieveCoxPH, expensive="unfavorable"),
        "ipw": partial(analysis, tp.CoxPH, estimator="ipw"),
    }
    table = tp.simulate(lambda rng: wilms, analyses, None, 200, rng=1, progress=False).to_frame()
    table = table.set_index(["analysis", "term"])[["failed", "mean", "sd"]]
    print(f"\n{table.round(3)}")
    assert table["failed"].max() == 0
    assert table.loc[("sieve", "all within 0.15"), "mean"] >= 0.9
