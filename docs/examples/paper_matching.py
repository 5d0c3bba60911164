"""How matching controls to cases on risk factors distorts a marker's ROC curve, and the correction.

The settings are those of "Biases Introduced by Choosing Controls to Match Risk Factors of Cases in
Biomarker Research": a risk score x and markers that are normal in cases and in controls.
"""

import argparse
from functools import partial

import numpy as np
import pandas as pd

import twophase as tp

PAPER_SIZE, QUICK_SIZE = 1_000_000, 40_000  # a tenth are cases, of whom a fifth are sampled
FULL_REPLICATES, QUICK_REPLICATES = 10, 4  # the paper has one, which gives no Monte Carlo error


def make_cohort(rng, size, means, in_cases, in_controls):
    """Draw x and the markers, given the cases' means and each marker's correlations with x."""
    case = rng.random(size) < 0.1
    values = rng.standard_normal((size, 1 + len(in_cases)))
    values[case] = values[case] @ np.linalg.cholesky(correlations(in_cases)).T + means
    values[~case] = values[~case] @ np.linalg.cholesky(correlations(in_controls)).T
    cohort = pd.DataFrame(values, columns=["x", "a", "b"][: len(means)])
    return cohort.assign(case=case, band=np.floor(4 * cohort["x"]).clip(-4, 10))


def correlations(with_x):
    matrix = np.eye(1 + len(with_x))
    matrix[0, 1:] = matrix[1:, 0] = with_x
    return matrix


def draw(cohort, rng, match=None):
    return tp.CaseControl.draw(cohort, "case", cases=len(cohort) // 50, match=match, rng=rng)


def unmatched(cohort, rng, measure):
    return measure(cohort[draw(cohort, rng).sampled], None)


def matched_exactly(cohort, rng, measure, in_controls):
    """Make each case's control as the paper does, by drawing its markers given the case's x."""
    cases = cohort[cohort["case"]].sample(len(cohort) // 50, random_state=rng)
    left = correlations(in_controls)[1:, 1:] - np.outer(in_controls, in_controls)
    noise = rng.multivariate_normal(np.zeros(len(left)), left, len(cases))
    controls = cases.assign(case=False)
    controls[["a", "b"][: len(left)]] = np.outer(cases["x"], in_controls) + noise
    return measure(pd.concat([cases, controls], ignore_index=True), None)


def matched_on_bands(cohort, rng, measure, corrected):
    design = draw(cohort, rng, "band")
    return measure(cohort, design) if corrected else measure(cohort[design.sampled], None)


def compare_models(data, design, base, extended):
    fits = (
        tp.GLM.from_formula(
            f"case ~ {terms}", data, design, family="binomial", estimator="ipw"
        ).fit()
        for terms in (base, extended)
    )
    return tp.added_value(*fits)


def one_marker(data, design):
    alone = tp.roc(data, "case", "a", design)
    combined, score = (tp.roc(data, "case", columns, design) for columns in (["x", "a"], "x"))
    # Matching leaves x alone no effect, so it is judged as it stands and not by a fitted model.
    return {
        "AUC": alone.auc.estimate,
        "ROC(0.2)": alone.tpr(0.2).estimate,
        "gain in AUC": combined.auc.estimate - score.auc.estimate,
        "gain in ROC(0.2)": combined.tpr(0.2).estimate - score.tpr(0.2).estimate,
    }


def two_markers(data, design):
    return {
        "AUC, a less b": tp.added_value("b", "a", data=data, design=design, outcome="case")["auc"]
    }


def two_combinations(data, design):
    return {"AUC, x + a less x + b": compare_models(data, design, "x + b", "x + a")["auc"]}


# The measure, the cases' means, and the markers' correlations with x in cases and in controls.
SETTINGS = [
    (one_marker, [1.19, 1.19], [0.5], [0.5]),
    (two_markers, [1.19, 1.19, 0.8], [0.7, 0.1], [0.7, 0.1]),
    (two_combinations, [1.0, 1.0, 1.0], [0.1, 0.7], [0.0, 0.0]),
]
PAPER = {
    "AUC": ("0.80", "0.66"),
    "ROC(0.2)": ("0.64", "0.40"),
    "gain in AUC": ("0.033", "0.183"),
    "gain in ROC(0.2)": ("0.06", "0.24"),
    "AUC, a less b": ("above 0", "below 0"),
    "AUC, x + a less x + b": ("above 0", "below 0"),
}


def run(size, replicates, jobs=1):
    """Return the simulations' rows for every setting and analysis."""
    tables = []
    for measure, means, in_cases, in_controls in SETTINGS:
        analyses = {
            "unmatched": partial(unmatched, measure=measure),
            "exact matching": partial(matched_exactly, measure=measure, in_controls=in_controls),
            "bands": partial(matched_on_bands, measure=measure, corrected=False),
            "bands, corrected": partial(matched_on_bands, measure=measure, corrected=True),
        }
        cohorts = partial(
            make_cohort, size=size, means=means, in_cases=in_cases, in_controls=in_controls
        )
        tables.append(tp.simulate(cohorts, analyses, None, replicates, 2012, jobs).to_frame())
    return pd.concat(tables)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--full", action="store_true", help="use the paper's 1,000,000 subjects")
    parser.add_argument("--replicates", type=int, help="run this many instead")
    parser.add_argument("--jobs", type=int, default=1, help="worker processes")
    options = parser.parse_args()
    size = PAPER_SIZE if options.full else QUICK_SIZE
    replicates = options.replicates or (FULL_REPLICATES if options.full else QUICK_REPLICATES)
    table = pd.DataFrame(PAPER, ["paper, unmatched", "paper, matched"]).T
    for row in run(size, replicates, options.jobs).itertuples():
        table.loc[row.term, row.analysis] = f"{row.mean:.4f} ({row.mean_mcse:.4f})"
    print(f"Means (Monte Carlo errors) over {replicates} cohorts of {size:,}\n")
    print(table.to_string())


if __name__ == "__main__":
    main()
