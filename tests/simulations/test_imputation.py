"""Bias and coverage of multiple imputation, with a new cohort each time."""

import warnings
from functools import cache, partial
from itertools import product

import numpy as np
import pandas as pd
import pytest
from scipy.special import expit

import twophase as tp
from tests.imputation.cohorts import (
    CONFOUNDED,
    CONFOUNDED_EFFECTS,
    CONFOUNDERS,
    LINEAR_OUTCOMES,
    SHAPES,
    confounded,
    linear_cohort,
    outcomes,
    shaped,
)
from twophase.datasets import LUNG_FORMULA, lung_cohort

pytestmark = pytest.mark.slow

REPLICATES = 2000
FEW = 10  # imputations, where the default number would take hours; the intervals allow for it
SURVIVAL = "Surv(time, event) ~ x * z"
EFFECTS = {"x": 0.5, "z": 0.4, "x:z": -0.3}
PROFILES = pd.DataFrame({"x": [0.0, 1.5], "z": [0.0, 0.0]}, ["typical risk", "high risk"])
RATE = 0.012
RISKS = -np.expm1(-5 * RATE * np.exp(EFFECTS["x"] * PROFILES["x"]))
REPEATED = {"Intercept": -1.2, "x": 0.8, "z": 0.6, "x:z": -0.6, "gamma": 1.0}
VISITS = {"id": "id", "visit": "visit", "latent": None}


def single_cohort(size, rng):
    z = rng.standard_normal(size)
    x = 0.4 * z + np.sqrt(1 - 0.4**2) * rng.standard_normal(size)
    eta = EFFECTS["x"] * x + EFFECTS["z"] * z + EFFECTS["x:z"] * x * z
    onset, censoring = rng.exponential(np.exp(-eta) / RATE), rng.uniform(4, 10, size)
    outcomes = {"time": np.minimum(onset, censoring), "event": onset <= censoring}
    return pd.DataFrame({"x": x, "z": z, "y": rng.random(size) < expit(eta - 2)} | outcomes)


def repeated_cohort(size, rng):
    """A binary marker, a covariate and a surrogate, which is right nine times in ten; three visits."""
    z = rng.random(size) < 0.5
    x = rng.random(size) < np.where(z, 0.5, 0.3)
    ids, visits = np.divmod(np.arange(3 * size), 3)
    cohort = pd.DataFrame({"id": ids, "visit": visits, "x": 1.0 * x[ids], "z": 1.0 * z[ids]})
    truth = tp.MarginalizedTransition.from_formula("~ x * z", cohort, **VISITS)
    surrogate = x ^ (rng.random(size) < 0.1)
    return cohort.assign(w=1.0 * surrogate[ids], y=truth.simulate(REPEATED, rng=rng))


def impute(formula, cohort, design, rng, impute="x ~ 1", count=None, **options):
    model = tp.MultipleImputation.from_formula(formula, cohort, design, impute=impute, **options)
    return model.fit(count, rng=rng)


def cox(cohort, rng):
    design = tp.Stratified.draw(cohort, {True: 150, False: 150}, "event", rng=rng)
    return impute(SURVIVAL, cohort, design, rng, model=tp.CoxPH)


def logistic(cohort, rng):
    design = tp.CaseControl.draw(cohort, "y", cases=150, rng=rng)
    return impute("y ~ x * z", cohort, design, rng, model=tp.GLM, family="binomial")


def longitudinal(cohort, rng):
    design = tp.ResponsePattern.draw(cohort, "id", "y", (60, 80, 60), rng=rng)
    model = tp.MarginalizedTransition
    return impute("y ~ x * z", cohort, design, rng, "x ~ w", model=model, **VISITS)


def failed_assays(cohort, rng):
    design = tp.CaseCohort.draw(cohort, "event", fraction=0.25, rng=rng)
    failed = rng.random(len(cohort)) < np.where(cohort["event"], 0.25, 0.05)
    fit = impute(SURVIVAL, cohort.assign(x=cohort["x"].mask(failed)), design, rng, model=tp.CoxPH)
    risks = fit.absolute_risk(PROFILES, 5).rename(columns={"risk": "estimate"})
    return {"coefficients": fit, "risks": risks[["estimate", "se", "lower", "upper"]]}


def detection_limit(cohort, rng):
    """A fifth of the cohort is below the limit, and is reported as half of it."""
    design = tp.CaseCohort.draw(cohort, "event", fraction=0.25, rng=rng)
    level, limit = np.exp(cohort["x"]), np.exp(-0.8416)
    reported = cohort.assign(x=level.where(level > limit, limit / 2))
    formula = "Surv(time, event) ~ log(x) * z"
    return impute(formula, reported, design, rng, model=tp.CoxPH, detection_limit=limit)


MODELS = {
    "cox": ("Surv(time, event)", "event", {"model": tp.CoxPH}),
    "logistic": ("y", "y", {"model": tp.GLM, "family": "binomial"}),
}


def any_shape(shape, kind, cohort, rng):
    response, case, options = MODELS[kind]
    design = tp.CaseCohort.draw(cohort, case, size=300, rng=rng)
    return impute(f"{response} ~ {SHAPES[shape][2]} + z", cohort, design, rng, count=FEW, **options)


@cache
def shape_truth(shape, kind):
    """The threshold's model is wrong, so its truth is the fit to a cohort of two million."""
    _, effect, term = SHAPES[shape]
    if term == "x":
        return {"x": effect, "z": 0.4}
    response, _, options = MODELS[kind]
    cohort, own = shaped(shape, 2_000_000, np.random.default_rng(0)), dict(options)
    fit = own.pop("model").from_formula(f"{response} ~ {term} + z", cohort, **own).fit()
    return fit.params.drop("Intercept", errors="ignore").to_dict()


def skewed_cohort(size, rng):
    """A log-normal marker, analysed as it is, and a surrogate whose log has a correlation of 0.9."""
    z, noise, error = rng.standard_normal((3, size))
    x = np.exp(0.3 * z + 0.7 * noise)
    cohort = pd.DataFrame({"x": x, "z": z, "w": x * np.exp(0.35 * error)})
    return cohort.assign(**outcomes(0.25 * (x - 1.3) + 0.4 * z, rng))


def with_surrogate(cohort, rng):
    design = tp.CaseCohort.draw(cohort, "event", fraction=0.15, rng=rng)
    return impute("Surv(time, event) ~ x + z", cohort, design, rng, "x ~ w", FEW, model=tp.CoxPH)


def with_confounders(kind, options, cohort, rng):
    response, case, own = MODELS[kind]
    if options.get("model") is tp.ConditionalLogit:
        design = tp.NestedCaseControl.draw(cohort, "time", "event", controls_per_case=2, rng=rng)
    else:
        design = tp.CaseCohort.draw(cohort, case, size=600, rng=rng)
    names = ["x ~ 1", *CONFOUNDERS]
    return impute(f"{response} ~ {CONFOUNDED}", cohort, design, rng, names, FEW, **own | options)


def competing_cohort(size, rng):
    """A third die first by five years, whatever their marker."""
    cohort = shaped("normal", size, rng)
    death = rng.exponential(np.exp(-0.3 * cohort["z"]) / DEATH_RATE)
    died = death < cohort["time"]
    return cohort.assign(
        time=cohort["time"].clip(upper=death), event=cohort["event"] * ~died, died=died
    )


def competing(method, cohort, rng):
    """Both causes are fitted to one sample, so that their errors are shared."""
    design = tp.CaseCohort.draw(cohort, "event", size=300, rng=rng)
    formulas = [f"Surv(time, {cause}) ~ x + z" for cause in ("event", "died")]
    if method == "sieve":
        fits = [
            tp.SieveCoxPH.from_formula(f, cohort, design, expensive="x", auxiliary=[]).fit()
            for f in formulas
        ]
    else:
        fits = [impute(f, cohort, design, rng, count=FEW, model=tp.CoxPH) for f in formulas]
    risks = fits[0].absolute_risk(PROFILES, 5, competing=fits[1])
    return risks.rename(columns={"risk": "estimate"})[["estimate", "se", "lower", "upper"]]


DEATH_RATE = 0.08
OWN_RATES = 0.011 * np.exp(0.5 * PROFILES["x"])
COMPETING_RISKS = OWN_RATES / (OWN_RATES + DEATH_RATE) * -np.expm1(-5 * (OWN_RATES + DEATH_RATE))
WITHIN = {"within_sample": True}
CONFOUNDED_ANALYSES = {
    "whole-cox": ("cox", {}),
    "whole-logistic": ("logistic", {}),
    "within-cox": ("cox", WITHIN),
    "within-logistic": ("logistic", WITHIN),
    "within-prentice": ("cox", WITHIN | {"estimator": "prentice"}),
    "within-conditional": ("cox", WITHIN | {"model": tp.ConditionalLogit}),
}
ON_LOG = {name.replace("x", "log(x)"): value for name, value in EFFECTS.items()}
SETTINGS = {
    "cox": (partial(single_cohort, 3000), cox, EFFECTS),
    "logistic": (partial(single_cohort, 3000), logistic, EFFECTS | {"Intercept": -2.0}),
    "failed-assays": (partial(single_cohort, 1200), failed_assays, EFFECTS | RISKS.to_dict()),
    "detection-limit": (partial(single_cohort, 1200), detection_limit, ON_LOG),
    "longitudinal": (partial(repeated_cohort, 2000), longitudinal, REPEATED),
}
for shape, kind in product(SHAPES, MODELS):
    SETTINGS[f"shape-{shape.replace(' ', '-')}-{kind}"] = (
        partial(shaped, shape, 3000),
        partial(any_shape, shape, kind),
        partial(shape_truth, shape, kind),
    )
for name, size in {"large": 3000, "small": 1000}.items():
    SETTINGS[f"surrogate-{name}"] = (
        partial(skewed_cohort, size),
        with_surrogate,
        {"x": 0.25, "z": 0.4},
    )
for method in ("imputed", "sieve"):
    SETTINGS[f"competing-{method}"] = (
        partial(competing_cohort, 3000),
        partial(competing, method),
        COMPETING_RISKS.to_dict(),
    )
for name, (kind, options) in CONFOUNDED_ANALYSES.items():
    SETTINGS[f"confounders-{name}"] = (
        partial(confounded, 3000, outcome=MODELS[kind][1]),
        partial(with_confounders, kind, options),
        CONFOUNDED_EFFECTS,
    )


def run(name, replicates, seed):
    """Return each term's figures. A bias is a share of the truth, so positive is away from zero."""
    make_cohort, analysis, truth = SETTINGS[name]
    truth = truth() if callable(truth) else truth
    simulation = tp.simulate(make_cohort, {name: analysis}, truth, replicates, seed)
    table = simulation.to_frame().set_index("term").loc[list(truth)]
    estimates = simulation.estimates.groupby("term")["estimate"]
    # The median's Monte Carlo error, from the order statistics one binomial error either side.
    low, high = (estimates.quantile(0.5 + side / np.sqrt(4 * replicates)) for side in (-1, 1))
    table = table.assign(
        median_bias=estimates.median() / table["truth"] - 1,
        median_mcse=(high - low) / 2 / table["truth"].abs(),
        mean_bias=table["bias"] / table["truth"],
        mean_mcse=table["bias_mcse"] / table["truth"].abs(),
    )
    biases = ["median_bias", "median_mcse", "mean_bias", "mean_mcse"]
    shown = table[["truth", "replicates", *biases, "sd", "mean_se", "coverage", "failed"]]
    print(f"\n{name}\n{shown.round(4).to_string()}", flush=True)
    assert (table["failed"] <= 0.005 * replicates).all()
    return table


def targets_met(table):
    unbiased, covered = table["median_bias"].abs() < 0.05, table["coverage"].between(0.93, 0.97)
    return pd.DataFrame({"bias": unbiased, "coverage": covered})


@pytest.mark.filterwarnings("ignore::twophase.TwoPhaseWarning")
@pytest.mark.parametrize("name", SETTINGS)
def test_bias_and_coverage(name):
    met = targets_met(run(name, REPLICATES, seed=1))
    if not met.all(axis=None):  # among many figures, one will miss by chance
        met |= targets_met(run(name, 10_000, seed=2))
    assert met.all(axis=None), met


@pytest.mark.parametrize("sizes", [(100, 1400, 100), (275, 1050, 275), (450, 700, 450)], ids=str)
def test_baseline_covariates_keep_the_full_cohorts_errors(sizes):
    cohort, layout = lung_cohort(rng=1), {"id": "id", "visit": "visit"}
    design = tp.ResponsePattern.draw(cohort, "id", "y", sizes, rng=2)
    model = tp.MarginalizedTransition
    full = model.from_formula(LUNG_FORMULA, cohort, **layout).fit()
    imputing = tp.MultipleImputation(
        LUNG_FORMULA, cohort, design, model=model, impute="snp ~ 1", **layout
    )
    fit = imputing.fit(10, rng=3)
    ratios = (fit.bse / full.bse)[["between(smk)", "female", "cigs", "packyears", "age", "bmi"]]
    print(f"\n{sizes}, {fit.imputations} imputations\n{ratios.round(4).to_string()}")
    assert ratios.between(0.9, 1.1).all()


def awkward_cohort(name, rng, size=4000):
    """A cohort that breaks one assumption of the likelihood that values are drawn from."""
    z, noise = rng.standard_normal((2, size))
    x = 0.4 * z ** (2 if name == "curved mean" else 1) + noise
    rate = {"tied times": 0.1, "dependent censoring": 0.04}.get(name, 0.02)
    onset, censoring = rng.exponential(np.exp(-0.5 * x - 0.4 * z) / rate), rng.uniform(4, 10, size)
    if name == "dependent censoring":
        censoring = np.minimum(censoring, rng.exponential(8 * np.exp(-0.7 * x)))
    time = np.minimum(onset, censoring)
    time = np.ceil(time / 2) if name == "tied times" else time
    return pd.DataFrame({"x": x, "z": z, "time": time, "event": onset <= censoring})


@pytest.mark.parametrize("name", ["tied times", "dependent censoring", "curved mean"])
def test_a_broken_assumption_is_harmless(name):
    replicates = 60
    formula, rng, rows = "Surv(time, event) ~ x + z", np.random.default_rng(1), []
    for _ in range(replicates):
        cohort = awkward_cohort(name, rng)
        design = tp.Stratified.draw(cohort, {True: 300, False: 300}, "event", rng=rng)
        model = tp.MultipleImputation(formula, cohort, design, model=tp.CoxPH, impute="x ~ 1")
        fit, full = model.fit(3, rng=rng), tp.CoxPH.from_formula(formula, cohort).fit()
        rows.append(fit.params["x"] - full.params["x"])
    bias, error = np.mean(rows), np.std(rows) / np.sqrt(replicates)
    print(f"\n{name}: {bias:.3f} ({error:.3f}) from the full cohort's 0.5")
    assert abs(bias) < 0.025 + 2 * error


@pytest.mark.filterwarnings("ignore::twophase.TwoPhaseWarning")
def test_failed_assays_leave_no_bias_in_a_large_cohort():
    """A small sample's bias shrinks with the cohort, where a fault of the imputation would stay."""
    replicates, rng, shares = 150, np.random.default_rng(1), []
    for _ in range(replicates):
        cohort = single_cohort(24_000, rng)
        fit = failed_assays(cohort, rng)["coefficients"]
        full = tp.CoxPH.from_formula(SURVIVAL, cohort).fit()
        shares.append((fit.params - full.params) / pd.Series(EFFECTS))
    table = pd.DataFrame(shares).agg(["mean", "sem"])
    print(f"\nless the full cohort's estimate, as a share of the truth\n{table.round(4)}")
    assert (table.loc["mean"].abs() < 3 * table.loc["sem"]).all()


def under_extremes(outcome, replicates, seed):
    """Return how often each method refuses or warns, and how it does where it answers."""
    rng, formula, rows = np.random.default_rng(seed), "y ~ x + z", []
    truth = tp.GLM.from_formula(formula, linear_cohort(outcome, 2_000_000, rng)).fit().params["x"]
    for _ in range(replicates):
        cohort = linear_cohort(outcome, 2000, rng)
        working = tp.GLM.from_formula("y ~ z", cohort).fit()
        design = tp.ResidualExtremes.draw(cohort, working, 400, rng=rng)
        for method, fit in {
            "imputation": partial(impute, formula, cohort, design, rng, count=FEW, model=tp.GLM),
            "sieve": tp.SieveGLM.from_formula(formula, cohort, design, expensive="x").fit,
        }.items():
            with warnings.catch_warnings(action="ignore"):
                try:
                    result = fit()
                except ValueError as error:
                    if "errors are not normal" not in str(error):
                        raise
                    rows.append((method, 1, 0, np.nan, np.nan))
                    continue
            lower, upper = result.conf_int().loc["x"]
            warned = "errors are not normal" in " ".join(result.notes)
            rows.append((method, 0, warned, result.params["x"] / truth - 1, lower < truth < upper))
    columns = ["method", "refused", "warned", "bias", "coverage"]
    table = pd.DataFrame(rows, columns=columns).set_index("method").astype(float)
    table = table.groupby("method").mean()
    print(f"\n{outcome}\n{table.round(3).to_string()}", flush=True)
    return table


@pytest.mark.filterwarnings("ignore::twophase.TwoPhaseWarning")
@pytest.mark.parametrize("outcome", LINEAR_OUTCOMES)
def test_a_linear_model_under_extremes_is_near_or_refused(outcome):
    table = under_extremes(outcome, 400, seed=1)
    assert ((table["refused"] > 0.95) | (table["bias"].abs() < 0.1)).all()
    assert outcome != "normal" or (table["refused"] == 0).all()
