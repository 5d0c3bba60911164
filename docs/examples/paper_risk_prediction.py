"""Risk prediction from nested case-control and case-cohort samples, beside the published figures.

This repeats the simulation of "Empirical evaluation of sub-cohort sampling designs for risk
prediction modeling": its Tables A-3 and A-4, and the discrimination and calibration of Table 3.
"""

import argparse
import textwrap
from functools import partial

import numpy as np
import pandas as pd

import twophase as tp

PAPER, QUICK = 20_000, {"coefficients": 20, "prediction": 2}
TERMS = ["age", "menarche", "biopsy", "pregnancy", "relative", "white", "marker"]
MARKER_EFFECTS = [0.0, 0.2, 0.5]
CASE_COHORT = {
    "unstratified": (None, ["prentice", "self-prentice", "lin-ying"]),
    "stratified": (["white", "older"], ["borgan-i", "borgan-ii"]),
}
MATCHING = {
    "no matching": None,
    "race": ["white"],
    "race and age group": ["white", "age_group"],
    "fine": ["white", "years"],
}

# The paper's figures, in thousandths, by term: the mean estimate, its SD and the coverage.
# NaN is a term that was matched on, or a figure that the paper does not print.
nan = np.nan
PUBLISHED_COEFFICIENTS = {
    "full cohort": (
        [28, -35, 429, -108, 543, 349, 200],
        [9, 23, 83, 71, 80, 78, 35],
        [950.8, nan, 950.4, 950.0, 948.2, 952.4, 951.7],
    ),
    "prentice": (
        [28, -36, 439, -110, 553, 350, 203],
        [14, 38, 146, 116, 144, 119, 57],
        [949.6, 951.2, 948.8, 950.2, 948.0, 949.9, 950.0],
    ),
    "self-prentice": (
        [28, -36, 440, -110, 555, 351, 203],
        [14, 38, 147, 116, 144, 119, 58],
        [949.7, 951.2, 948.8, 950.2, 948.0, 949.9, 950.0],
    ),
    "lin-ying": (
        [28, -36, 438, -110, 553, 350, 203],
        [13, 37, 139, 112, 137, 116, 55],
        [950.2, 949.5, 948.4, 949.7, 948.3, 949.2, 949.7],
    ),
    "borgan-i": (
        [28, -36, 439, -110, 554, 352, 203],
        [12, 38, 146, 117, 143, 96, 58],
        [948.4, 949.6, 948.6, 948.4, 949.8, 950.1, 950.1],
    ),
    "borgan-ii": (
        [28, -36, 437, -110, 552, 351, 203],
        [12, 36, 139, 113, 136, 94, 55],
        [948.2, 949.8, 950.6, 947.7, 951.3, 949.1, 950.8],
    ),
    "conditional, no matching": (
        [28, -36, 435, -110, 549, 351, 202],
        [13, 34, 134, 106, 132, 112, 52],
        [950.2, 950.0, 949.6, 951.2, 949.6, 948.0, 951.0],
    ),
    "conditional, race": (
        [28, -36, 435, -110, 550, nan, 202],
        [13, 34, 133, 106, 129, nan, 52],
        [949.2, 951.2, 949.4, 949.6, 951.2, nan, 948.8],
    ),
    "conditional, race and age group": (
        [28, -36, 435, -110, 550, nan, 202],
        [45, 34, 132, 105, 129, nan, 52],
        [947.3, 949.8, 949.0, 950.4, 950.5, nan, 959.6],
    ),
    "conditional, fine": (
        [nan, -50, 375, -216, 500, nan, 210],
        [nan, 43, 162, 134, 161, nan, 65],
        [nan, 934.5, 937.0, 876.1, 941.2, nan, 945.8],
    ),
    "weighted, no matching": (
        [28, -36, 434, -109, 548, 350, 202],
        [12, 32, 124, 100, 122, 106, 49],
        [948.7, 950.5, 949.2, 949.8, 951.0, 949.2, 949.4],
    ),
    "weighted, race": (
        [28, -36, 435, -110, 550, 347, 202],
        [12, 33, 124, 101, 119, 88, 49],
        [949.6, 948.1, 949.6, 948.0, 950.2, 949.7, 949.9],
    ),
    "weighted, race and age group": (
        [28, -36, 435, -111, 550, 348, 202],
        [10, 33, 123, 100, 119, 87, 49],
        [950.0, 948.7, 948.4, 949.6, 950.2, 950.6, 950.4],
    ),
    "weighted, fine": (
        [25, -38, 464, -112, 578, 313, 210],
        [17, 53, 205, 165, 202, 149, 80],
        [945.8, 951.0, 947.0, 947.8, 946.1, 944.4, 947.6],
    ),
}
# By the marker's effect: the concordance, and the cross-validated calibration slope.
PUBLISHED_MEASURES = {
    "full cohort": ([608, 618, 668], [943, 960, 984]),
    "lin-ying": ([607, 620, 669], [889, 915, 960]),
    "borgan-ii": ([606, 620, 669], [898, 923, 964]),
    "conditional, no matching": ([607, 620, 668], [884, 917, 966]),
    "conditional, race": ([591, 607, 661], [876, 919, 972]),
    "conditional, race and age group": ([584, 602, 658], [857, 909, 971]),
    "conditional, fine": ([584, 601, 659], [826, 895, 970]),
    "weighted, no matching": ([605, 620, 669], [903, 930, 972]),
    "weighted, race": ([606, 620, 668], [901, 928, 971]),
    "weighted, race and age group": ([606, 619, 668], [898, 927, 971]),
    "weighted, fine": ([610, 624, 671], [760, 822, 918]),
}


def make_cohort(marker_effect, rng):
    cohort = tp.datasets.breast_cohort(6550, marker_effect, correlation=0.15, rng=rng)
    age = cohort["age"]
    groups = pd.qcut(age, 4, labels=False)
    return cohort.assign(years=age.round(), age_group=groups, older=groups > 1)


def formula(terms):
    return "Surv(time, event) ~ " + " + ".join(terms)


def draw_samples(cohort, rng):
    """Draw the paper's six samples."""
    designs = {}
    for name, (strata, _) in CASE_COHORT.items():
        designs[name] = tp.CaseCohort.draw(cohort, "event", fraction=0.12, strata=strata, rng=rng)
    for name, match in MATCHING.items():
        designs[name] = tp.NestedCaseControl.draw(cohort, "time", "event", match=match, rng=rng)
    designs["fine"] = without_the_unreached(cohort, designs["fine"], MATCHING["fine"])
    return designs


def without_the_unreached(cohort, design, match):
    """Declare the same sets on those who had a chance of selection, which keeps every weight.

    That is what the paper's weights describe. It is biased, and refused on the whole cohort: do
    not copy this for a real study.
    """
    reached = cohort.loc[design.probabilities > 0, ["time", "event", *match]]
    return tp.NestedCaseControl(reached, "time", "event", match=match, sets=design.sets)


def rows_of(cohort, design):
    return cohort if design is None else cohort.loc[design.sampled.index]


def unmatched_terms(name):
    """Return the terms that vary within matched sets, as the paper counts them."""
    matched = {"no matching": [], "fine": ["white", "age"]}.get(name, ["white"])
    return [term for term in TERMS if term not in matched]


def fit_samples(cohort, designs):
    """Make the paper's fourteen fits."""

    def cox(design=None, estimator="ipw"):
        data = rows_of(cohort, design)
        return tp.CoxPH.from_formula(formula(TERMS), data, design, estimator=estimator).fit()

    fits = {"full cohort": cox()}
    for name, (_, estimators) in CASE_COHORT.items():
        fits |= {estimator: cox(designs[name], estimator) for estimator in estimators}
    for name in MATCHING:
        model = tp.ConditionalLogit.from_formula(
            formula(unmatched_terms(name)), rows_of(cohort, designs[name]), designs[name]
        )
        fits |= {f"conditional, {name}": model.fit(), f"weighted, {name}": cox(designs[name])}
    return fits


def fit_all(cohort, rng):
    return fit_samples(cohort, draw_samples(cohort, rng))


def evaluate_all(cohort, rng):
    """Take each fit's concordance on its own data, and its calibration slope over five folds."""
    fits, measures = fit_all(cohort, rng), {}
    for name in PUBLISHED_MEASURES:
        fit = fits[name]
        data = rows_of(cohort, fit.design)
        measure = {"data": data, "time": "time", "event": "event", "design": fit.design}
        # A matched conditional fit has a baseline for each stratum, which tp.evaluate allows for.
        # Here the linear predictor is judged alone, and so without whatever was matched on.
        concordance = tp.concordance(score=fit.predict(data), **measure).estimate
        held_out = tp.evaluate(fit, cv=5, rng=rng).predictions
        slopes = [
            tp.calibration_slope(
                score=held_out["score"], subset=held_out["fold"] == fold, estimator="ipw", **measure
            )
            for fold in held_out["fold"].dropna().unique()
        ]
        slope = np.mean([each.estimate for each in slopes])
        measures[name] = pd.Series({"concordance": concordance, "slope": slope})
    return measures


def run(analysis, marker_effect, replicates, jobs, truth=None):
    cohorts = partial(make_cohort, marker_effect)
    simulation = tp.simulate(cohorts, {"ours": analysis}, truth, replicates, rng=2022, n_jobs=jobs)
    print(f"\n{replicates:,} replicates with a marker effect of {marker_effect}")
    for note in simulation.describe_problems("warning"):
        print(textwrap.shorten(note, 170))
    table = simulation.to_frame()
    return table.set_index([table["analysis"].str.removeprefix("ours: "), "term"])


def beside(published, table, row, column):
    """Write "paper | ours (Monte Carlo error)"."""
    ours, error = table.loc[row, [column, f"{column}_mcse"]]
    return f"{published / 1000:.3f} | {ours:.3f} ({error:.4f})".replace("nan", "-")


def show(title, cells, columns):
    print(f"\n{title}: paper | ours (Monte Carlo error)")
    print(pd.DataFrame.from_dict(cells, "index", columns=columns).to_string())


def coefficients(replicates, jobs):
    table = run(fit_all, 0.2, replicates, jobs, tp.datasets.breast_cohort_effects(0.2))
    columns = ["mean", "sd", "coverage"]
    for place, term in enumerate(TERMS):
        cells = {
            name: [
                beside(figures[place], table, (name, term), column)
                for column, figures in zip(columns, published, strict=True)
            ]
            for name, published in PUBLISHED_COEFFICIENTS.items()
            if (name, term) in table.index
        }
        show(f"Tables A-3 and A-4, {term}", cells, columns)


def prediction(replicates, jobs):
    tables = [run(evaluate_all, effect, replicates, jobs) for effect in MARKER_EFFECTS]
    for place, measure in enumerate(["concordance", "slope"]):
        cells = {
            name: [
                beside(figure, table, (name, measure), "mean")
                for table, figure in zip(tables, published[place], strict=True)
            ]
            for name, published in PUBLISHED_MEASURES.items()
        }
        show(f"Table 3, {measure}", cells, [f"marker effect {e}" for e in MARKER_EFFECTS])


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--full", action="store_true", help="run the paper's 20,000 replicates")
    parser.add_argument("--replicates", type=int, help="run this many instead")
    parser.add_argument("--jobs", type=int, default=1, help="worker processes")
    parser.add_argument("--only", choices=list(QUICK), help="run one part")
    options = parser.parse_args()
    for part, report in [("coefficients", coefficients), ("prediction", prediction)]:
        if options.only in (None, part):
            report(options.replicates or (PAPER if options.full else QUICK[part]), options.jobs)


if __name__ == "__main__":
    main()
