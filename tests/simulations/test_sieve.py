"""Coverage and level of the default sieve, in cohorts of 2,000 with about 400 measured."""

from functools import partial

import numpy as np
import pandas as pd
import pytest

import twophase as tp
from tests.sieve import cohorts

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore::twophase.SieveWarning")]
COLUMNS = ["failed", "bias", "sd", "mean_se", "coverage", "power"]


def fit_cox(kind, data, rng):
    terms = " + ".join(name for name in ["x", *cohorts.EFFECTS] if name in data)
    design = cohorts.draw(kind, data, rng)
    return tp.SieveCoxPH.from_formula(
        f"Surv(time, event) ~ {terms}", data, design, expensive="x"
    ).fit()


def judge(label, make, analysis, truth, lowest=0.93, highest=0.97, replicates=2000):
    """Require coverage within limits; a miss is rerun once, at length and with a new seed."""

    def run(count, seed):
        entropy = np.random.default_rng([seed, *label.encode()])
        result = tp.simulate(make, {label: analysis}, truth, count, entropy, progress=False)
        table = result.to_frame().set_index("term")[COLUMNS]
        print(f"\n{label}, {count} replicates\n{table.round(4)}", flush=True)
        return table["coverage"]

    coverage = run(replicates, 1)
    missed = ~coverage.between(lowest, highest)
    if missed.any():
        coverage[missed] = run(10_000, 2)[missed]
    assert coverage.between(lowest, highest).all(), coverage


@pytest.mark.parametrize("kind", cohorts.DESIGNS)
@pytest.mark.parametrize("covariates", [6, 1])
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
    [("case", "goodness of fit"), ("case", "extreme residuals"), ("y", "extreme residuals")],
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
