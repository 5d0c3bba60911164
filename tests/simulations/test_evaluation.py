"""Bias and coverage of the measures of prediction, and the papers' cross-validated slopes."""

import warnings
from functools import cache, partial

import numpy as np
import pandas as pd
import pytest
from scipy.stats import norm

import twophase as tp

pytestmark = pytest.mark.slow

BASE = "Surv(time, event) ~ age + menarche + biopsy + pregnancy + relative + white"
FORMULA = BASE + " + marker"
POPULATION = 1_500_000
COLUMNS = ["truth", "bias", "sd", "mean_se", "coverage"]


def simulate(name, make_cohort, analysis, truth, replicates, seed):
    run = tp.simulate(make_cohort, {name: analysis}, truth, replicates, seed, progress=False)
    table = run.to_frame().set_index("term")[COLUMNS]
    print(f"\n{name}, {replicates} replicates\n{table.round(4).to_string()}")
    return table


def check_coverage(name, make_cohort, analysis, truth):
    table = simulate(name, make_cohort, analysis, truth, 2000, seed=1)
    missed = ~table["coverage"].between(0.93, 0.97)
    if missed.any():  # one of many cells may miss by chance, so a miss is rerun once, at length
        table[missed] = simulate(name, make_cohort, analysis, truth, 10_000, seed=2)[missed]
    assert table["coverage"].between(0.93, 0.97).all()
    return table


def breast(rng, size=6550, effect=0.2):
    return tp.datasets.breast_cohort(size, effect, rng=rng)


def case_cohort(cohort, rng, **options):
    return tp.CaseCohort.draw(cohort, "event", fraction=0.12, rng=rng, **options)


def nested(cohort, rng, **options):
    with warnings.catch_warnings():  # a few who leave before their stratum's first case
        warnings.simplefilter("ignore", tp.WeightWarning)
        return tp.NestedCaseControl.draw(cohort, "time", "event", rng=rng, **options)


def adjusted(cohort, rng):
    observed = rng.random(len(cohort)) < np.where(cohort["event"], 0.9, 0.75)
    design = case_cohort(cohort, rng).adjust_for_nonresponse(cohort, observed)
    return design.calibrate("~ event + time + relative + biopsy + white", cohort)


def enter_late(rng, size=6550):
    cohort = breast(rng, size)
    cohort["entry"] = rng.uniform(-2, 10, size).clip(0)
    return cohort[cohort["time"] > cohort["entry"]]


@cache
def published(formula=FORMULA):
    """A fixed model from another cohort. The default ignores its entry times, so is miscalibrated."""
    return tp.CoxPH.from_formula(formula, enter_late(np.random.default_rng(3))).fit()


@cache
def population_measures():
    return tp.evaluate(published(), 13, data=breast(4, POPULATION)).estimate


@pytest.mark.parametrize("draw", [case_cohort, nested, adjusted])
def test_a_given_model(draw):
    def analysis(cohort, rng):
        return tp.evaluate(published(), 13, data=cohort, design=draw(cohort, rng))

    table = check_coverage(draw.__name__, breast, analysis, population_measures())
    assert abs(table.loc["concordance", "bias"]) < 0.005
    assert abs(table.loc["brier at 13", "bias"]) < 0.002


def test_delayed_entry():
    fit = published(FORMULA.replace("Surv(", "Surv(entry, "))
    truth = tp.evaluate(fit, 13, data=breast(4, POPULATION).assign(entry=0.0)).estimate

    def analysis(cohort, rng):  # Harrell's index depends on the pattern of entry, by definition
        evaluation = tp.evaluate(fit, 13, data=cohort, design=case_cohort(cohort, rng))
        return evaluation.to_frame().drop("concordance")

    check_coverage("delayed entry", enter_late, analysis, truth.drop("concordance"))


def test_censoring_that_depends_on_the_marker():
    def with_risk(rng, size):
        cohort = breast(rng, size, 0.5)
        return cohort.assign(risk=tp.datasets.breast_cohort_risk(cohort, 13, 0.5))

    def make_cohort(rng):
        cohort = with_risk(rng, 6550)
        lost = rng.exponential(40 * np.exp(-0.5 * cohort["marker"]))
        cohort["event"] *= cohort["time"] <= lost
        return cohort.assign(time=np.minimum(cohort["time"], lost))

    def measures(cohort, design=None, censoring="km"):
        shared = {"time": "time", "event": "event", "at": 13, "design": design}
        return {
            "brier": tp.brier_score(cohort, risk="risk", censoring=censoring, **shared),
            "auc": tp.roc(cohort, score="risk", censoring=censoring, **shared).auc,
        }

    # The cohort's own censoring ignores the marker, so the sum of the two hazards is curved in it.
    def analysis(cohort, rng):
        return measures(cohort, case_cohort(cohort, rng), "~ marker + I(marker**2)")

    truth = {name: m.estimate for name, m in measures(with_risk(4, POPULATION)).items()}
    check_coverage("Cox model of censoring", make_cohort, analysis, truth)


@pytest.mark.parametrize("draw", [case_cohort, nested])
def test_a_model_fitted_to_the_sample_against_the_cohorts_fit(draw):
    def analysis(cohort, rng):
        whole = tp.evaluate(tp.CoxPH.from_formula(FORMULA, cohort).fit(), 13).estimate
        fit = tp.CoxPH.from_formula(FORMULA, cohort, draw(cohort, rng)).fit()
        return (tp.evaluate(fit, 13).estimate - whole)[["concordance", "brier at 13"]]

    bias = simulate(f"refitted, {draw.__name__}", breast, analysis, 0.0, 300, seed=1)["bias"]
    assert abs(bias["concordance"]) < 0.005
    assert abs(bias["brier at 13"]) < 0.002


def test_cross_validation_covers_the_fitted_models_true_performance():
    population = breast(4, POPULATION)
    best = tp.CoxPH.from_formula(FORMULA, population).fit()
    information, effects = np.linalg.inv(best.cov_params()), best.params.to_numpy()
    ceiling = tp.evaluate(best)["concordance"].estimate

    def performance(fit):
        """Expand both measures about the true effects: a new population each time is too slow."""
        own = fit.params.to_numpy()
        slope = own @ information @ effects / (own @ information @ own)
        cosine = np.sqrt(slope * (own @ information @ effects) / (effects @ information @ effects))
        return np.array([0.5 + (ceiling - 0.5) * cosine, slope])

    def fit_sample(cohort, rng):
        return tp.CoxPH.from_formula(FORMULA, cohort, case_cohort(cohort, rng)).fit()

    def analysis(cohort, rng):
        fit = fit_sample(cohort, rng)
        table = tp.evaluate(fit, cv=5, rng=rng).to_frame()
        table[["estimate", "lower", "upper"]] -= performance(fit)[:, None]
        return table

    one = fit_sample(breast(5), 6)
    direct = tp.evaluate(one, data=population).estimate
    errors = tp.evaluate(one, cv=5, rng=1).bse
    assert ((performance(one) - direct).abs() < errors / 10).all()  # too little to move coverage
    check_coverage("cross-validation", breast, analysis, 0.0)


@pytest.mark.parametrize("count", [3, 10])
def test_cross_validation_of_pure_noise(count):
    rng, covered = np.random.default_rng(count), []
    names = [f"x{number}" for number in range(count)]
    for _ in range(1000):
        data = pd.DataFrame(rng.normal(size=(1500, count)), columns=names)
        onset = rng.exponential(50, 1500)
        data = data.assign(time=np.minimum(onset, 5), event=onset < 5)
        design = tp.CaseCohort.draw(data, "event", 250, rng=rng)
        fit = tp.CoxPH.from_formula(f"Surv(time, event) ~ {' + '.join(names)}", data, design).fit()
        lower, upper = tp.evaluate(fit, cv=5, rng=rng)["concordance"].conf_int()
        covered.append(lower < 0.5 < upper)
    print(f"\n{count} coefficients: {np.mean(covered)}")
    assert 0.93 <= np.mean(covered) <= 0.97


TABLE_3 = {
    "nested": (nested, [0.903, 0.930, 0.972]),
    "nested, race": (partial(nested, match="white"), [0.901, 0.928, 0.971]),
    "nested, race and age": (partial(nested, match=["white", "quartile"]), [0.898, 0.927, 0.971]),
    "case-cohort": (case_cohort, [0.889, 0.915, 0.960]),
    "stratified": (partial(case_cohort, strata=["white", "half"]), [0.898, 0.923, 0.964]),
}


def like_the_papers(rng, effect=0.2):
    """A slope depends on the risk factors' joint strength, so match their shares among the cases."""
    return tp.datasets.breast_cohort(6550, effect, correlation=0.15, rng=rng)


def simulate_slopes(column, replicates, seed):
    def analysis(cohort, rng):
        cohort = cohort.assign(quartile=pd.qcut(cohort["age"], 4, labels=False))
        cohort["half"] = cohort["quartile"] // 2
        fits = {
            name: tp.CoxPH.from_formula(FORMULA, cohort, draw(cohort, rng), estimator="ipw").fit()
            for name, (draw, _) in TABLE_3.items()
        }
        return {n: tp.evaluate(f, cv=5, rng=rng)["calibration_slope"] for n, f in fits.items()}

    effect = [0.0, 0.2, 0.5][column]
    paper = {name: slopes[column] for name, (_, slopes) in TABLE_3.items()}
    make_cohort = partial(like_the_papers, effect=effect)
    return simulate(f"slopes, marker {effect}", make_cohort, analysis, paper, replicates, seed)


@pytest.mark.parametrize("column", range(3))
def test_cross_validated_slopes(column):
    assert simulate_slopes(column, [600, 400, 200][column], seed=1)["bias"].abs().max() < 0.02


def test_added_value_of_a_continuous_marker():
    def compare(cohort, design=None):
        fits = (tp.CoxPH.from_formula(text, cohort, design).fit() for text in (BASE, FORMULA))
        return tp.added_value(*fits, 13, thresholds=0.1)

    def analysis(cohort, rng):
        return compare(cohort, case_cohort(cohort, rng))

    truth = compare(breast(4, POPULATION, 0.5)).estimate
    check_coverage("added value, Cox", partial(breast, effect=0.5), analysis, truth)


def binary_cohort(rng, size=6000):
    rng = np.random.default_rng(rng)
    x = rng.standard_normal(size)
    marker = rng.random(size) < norm.cdf(0.3 * x - 1)
    risk = 1 / (1 + np.exp(2.6 - 0.7 * x - 1.3 * marker))
    return pd.DataFrame({"x": x, "marker": marker * 1, "case": rng.random(size) < risk})


def compare_logistic(cohort, design=None, **options):
    base, extended = (
        tp.GLM.from_formula(text, cohort, design, family="binomial").fit()
        for text in ("case ~ x", "case ~ x + marker")
    )
    return tp.added_value(base, extended, thresholds=0.1, **options)


def test_added_value_of_a_binary_marker():
    def measures(cohort, design=None):
        by_category = (
            compare_logistic(cohort, design, categories=[0.1, 0.2]).to_frame().loc[["nri"]]
        )
        plain = compare_logistic(cohort, design).to_frame()
        return pd.concat([plain, by_category.add_suffix(", categories", axis=0)])

    def analysis(cohort, rng):
        return measures(cohort, tp.CaseControl.draw(cohort, "case", rng=rng))

    truth = measures(binary_cohort(4, POPULATION))["estimate"]
    check_coverage("added value, logistic", binary_cohort, analysis, truth)


def test_bootstrap_errors_match_the_scatter():
    def analysis(cohort, rng, **options):
        design = tp.CaseControl.draw(cohort, "case", rng=rng)
        return compare_logistic(cohort, design, rng=rng, **options)

    scatter = simulate("scatter", binary_cohort, analysis, None, 1000, seed=1)["sd"]
    bootstrap = partial(analysis, method="bootstrap", replicates=100)
    errors = simulate("bootstrap", binary_cohort, bootstrap, None, 40, seed=2)["mean_se"]
    print((errors / scatter).round(2))
    assert (errors / scatter).between(0.85, 1.2).all()


def test_matched_samples():
    shift, rho = 1.19, 0.5

    def make_cohort(rng):
        case = rng.random(10_000) < 0.1
        x, y = (
            rng.multivariate_normal([0, 0], [[1, rho], [rho, 1]], 10_000) + shift * case[:, None]
        ).T
        return pd.DataFrame({"case": case, "x": x, "y": y, "band": np.floor(x * 4).clip(-4, 10)})

    def analysis(cohort, rng):
        design = tp.CaseControl.draw(cohort, "case", match="band", rng=rng)
        curve = tp.roc(cohort, "case", "y", design)
        base, extended = (
            tp.GLM.from_formula(text, cohort, design, family="binomial").fit()
            for text in ("case ~ x", "case ~ x + y")
        )
        gain = tp.added_value(base, extended)["auc"]
        return {"auc": curve.auc, "tpr": curve.tpr(0.2), "gain": gain}

    alone, both = (norm.cdf(shift / np.sqrt(d)) for d in (2, 1 + rho))
    truth = {"auc": alone, "tpr": norm.cdf(shift + norm.ppf(0.2)), "gain": both - alone}
    table = check_coverage("matched", make_cohort, analysis, truth)
    assert table.loc[["auc", "gain"], "bias"].abs().max() < 0.005


def test_the_full_cohorts_slope():
    """With no sampling, any distance from the paper is due to the simulated cohort."""

    def analysis(cohort, rng):
        fit = tp.CoxPH.from_formula(FORMULA, cohort).fit()
        slope = tp.evaluate(fit, cv=5, rng=rng)["calibration_slope"]
        return {"slope": slope.estimate, "events": cohort["event"].mean(), "se": fit.bse["marker"]}

    paper = {"slope": 0.960, "events": 0.12, "se": 0.035}
    table = simulate("full cohort", like_the_papers, analysis, paper, 300, seed=1)
    assert abs(table.loc["slope", "bias"]) < 0.02
