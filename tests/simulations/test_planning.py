"""Predicted power beside the share of rejections in whole studies, each with a new cohort.

The prediction sees one cohort without its marker. The studies share no code with the planner: they
generate the marker before the outcome, size their own designs, and count p-values.
"""

import warnings
from functools import partial

import numpy as np
import pandas as pd
import pytest
from scipy.special import expit

import twophase as tp

pytestmark = pytest.mark.slow


def hidden(cohort, design, marker):
    return cohort.assign(**{marker: cohort[marker].where(design.sampled)})


class Breast:
    """Survival, a normal marker, and a budget below the number of cases."""

    formula = "Surv(time, event) ~ marker + age + biopsy + relative + white"
    marker, term, budget, options = tp.AssumedMarker("marker", 0.28), "marker", 300, {}
    pairs = (
        ("random", "weighted"),
        ("case-control", "weighted"),
        ("nested case-control", "conditional"),
        ("goodness-of-fit", "weighted"),
        ("extreme residuals", "sieve"),
    )

    def cohort(self, rng):
        return tp.datasets.breast_cohort(3000, 0.28, rng=rng)

    def draw(self, name, cohort, rng):
        if name == "random":
            return tp.Stratified.draw(cohort, 300, rng=rng)
        if name == "case-control":
            return tp.CaseControl.draw(cohort, "event", cases=150, rng=rng)
        if name == "nested case-control":  # 156 pairs have about 300 distinct members
            return tp.NestedCaseControl.draw(cohort, "time", "event", cases=156, rng=rng)
        working = tp.CoxPH.from_formula(self.formula.replace("marker + ", ""), cohort).fit()
        if name == "goodness-of-fit":
            return tp.GoodnessOfFit.draw(
                cohort, "event", working, "time", cases=150, fixed_size=True, rng=rng
            )
        return tp.ResidualExtremes.draw(cohort, working, 300, rng=rng)

    def fit(self, estimator, cohort, design):
        model = {
            "weighted": tp.CoxPH.from_formula,
            "conditional": tp.ConditionalLogit.from_formula,
            "sieve": partial(tp.SieveCoxPH.from_formula, expensive="marker"),
        }[estimator]
        return model(self.formula, cohort, design).fit()


class Carriers(Breast):
    """Survival with delayed entry, a rare allele, and several controls for every case."""

    formula = "Surv(entry, time, event) ~ marker + z"
    marker, budget = tp.AssumedMarker("marker", 0.65, prevalence=0.06), 1000
    pairs = (
        ("case-control", "weighted"),
        ("case-cohort", "weighted"),
        ("nested case-control", "weighted"),
    )

    def cohort(self, rng):
        entry, z, allele = rng.uniform(0, 5, 5000), rng.normal(size=5000), rng.random(5000) < 0.06
        onset = entry + rng.exponential(150 * np.exp(-0.65 * allele - 0.4 * z))
        end = entry + rng.uniform(3, 12, 5000)
        columns = {"time": np.minimum(onset, end), "event": onset < end, "marker": allele * 1.0}
        return pd.DataFrame({"entry": entry, "z": z, **columns})

    def draw(self, name, cohort, rng):
        cases = cohort["event"].sum()
        if name == "case-control":
            return tp.CaseControl.draw(cohort, "event", 1000 / cases - 1, rng=rng)
        if name == "case-cohort":
            fraction = (1000 - cases) / (5000 - cases)
            return tp.CaseCohort.draw(cohort, "event", fraction=fraction, rng=rng)
        # Three controls for each of about 280 cases are about 1,000 distinct subjects.
        return tp.NestedCaseControl.draw(
            cohort, "time", "event", "entry", controls_per_case=3, rng=rng
        )


class Diagnoses:
    """A binary outcome, and a binary marker with a confounder and a surrogate."""

    formula, term, budget, options = "y ~ x + z", "x", 300, {}
    pairs = (
        ("random", "weighted"),
        ("random", "sieve"),
        ("case-control", "weighted"),
        ("goodness-of-fit", "weighted"),
    )

    @property
    def marker(self):
        population = self.cohort(np.random.default_rng(0), 1_000_000)
        related = population[["z", "report"]].corrwith(population["x"])
        return tp.AssumedMarker("x", 0.7, population["x"].mean(), related)

    def cohort(self, rng, size=3000):
        z = rng.normal(size=size)
        x = 1.0 * (rng.random(size) < expit(-1.5 + 0.7 * z))
        report = 1.0 * (rng.random(size) < np.where(x, 0.6, 0.15))
        y = 1.0 * (rng.random(size) < expit(-2 + 0.7 * x + 0.6 * z))
        return pd.DataFrame({"y": y, "x": x, "z": z, "report": report})

    def draw(self, name, cohort, rng):
        if name == "random":
            return tp.Stratified.draw(cohort, 300, rng=rng)
        if name == "case-control":
            return tp.CaseControl.draw(cohort, "y", cases=150, rng=rng)
        working = tp.GLM.from_formula("y ~ z", cohort, family="binomial").fit()
        return tp.GoodnessOfFit.draw(cohort, "y", working, cases=150, fixed_size=True, rng=rng)

    def fit(self, estimator, cohort, design):
        sieve = partial(tp.SieveGLM.from_formula, expensive="x", auxiliary="report")
        model = sieve if estimator == "sieve" else tp.GLM.from_formula
        return model(self.formula, cohort, design, family="binomial").fit()


class Lung:
    """A longitudinal outcome, and an allele's interaction with smoking."""

    formula = "y ~ snp * within(smk) + between(smk)"
    term, budget, options = "snp:within(smk)", 1200, {"id": "id", "visit": "visit"}
    marker = tp.AssumedMarker("snp", {"snp": -0.08, term: -0.57}, prevalence=0.76)
    pairs = (("patterns 1:4:1", "ACML"),)

    def cohort(self, rng):
        return tp.datasets.lung_cohort(rng=rng)

    def draw(self, name, cohort, rng):
        return tp.ResponsePattern.draw(cohort, "id", "y", (200, 800, 200), rng=rng)

    def fit(self, estimator, cohort, design):
        return tp.MarginalizedTransition.from_formula(
            self.formula, cohort, design, **self.options
        ).fit()


def predict(study, seed):
    marker, rng = study.marker, np.random.default_rng(seed)
    cohort = study.cohort(rng).drop(columns=marker.name)
    tables = [
        tp.compare_designs(
            cohort,
            study.formula,
            marker,
            study.budget,
            term=study.term,
            designs=design,
            estimators=estimator,
            rng=seed,
            progress=False,
            **study.options,
        ).to_frame()
        for design, estimator in study.pairs
    ]
    return pd.concat(table.iloc[:1] for table in tables).set_index(["design", "estimator"])


def count_rejections(study, pairs, replicates, seed):
    rng, marker, rows = np.random.default_rng(seed), study.marker.name, []
    for _ in range(replicates):
        cohort = study.cohort(rng)
        designs = {name: study.draw(name, cohort, rng) for name in dict(pairs)}
        for name, estimator in pairs:
            design = designs[name]
            try:
                fit = study.fit(estimator, hidden(cohort, design, marker), design)
                rejected, se = fit.pvalues[study.term] < 0.05, fit.bse[study.term]
            except ValueError:  # a study that cannot be analysed detects nothing
                rejected, se = False, np.nan
            rows.append((name, estimator, design.sample_size, se, rejected))
    frame = pd.DataFrame(rows, columns=["design", "estimator", "assays", "se", "power"])
    return frame.groupby(["design", "estimator"], sort=False).mean()


@pytest.mark.parametrize("kind", [Breast, Carriers, Diagnoses, Lung])
def test_predicted_power(kind):
    study = kind()
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", tp.TwoPhaseWarning)
        predicted = predict(study, seed=1)[["assays", "se", "power", "power_mcse"]]
        found = count_rejections(study, study.pairs, 2000, seed=2)
        print(
            f"\n{kind.__doc__}\n{predicted.join(found.add_suffix('_found')).round(3).to_string()}"
        )
        missed = found.index[(predicted["power"] - found["power"]).abs() > 0.03]
        if len(missed):  # one of many cells may miss by chance, so a miss is rerun once, at length
            found.loc[missed] = count_rejections(study, list(missed), 10_000, seed=3)
            print(f"With 10,000 replicates:\n{found.loc[missed].round(3)}")
    assert (predicted["power"] - found["power"]).abs().max() <= 0.03
