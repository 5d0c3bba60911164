"""One cohort with every kind of outcome, every design, and every analysis of it."""

from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import pandas as pd

import twophase as tp

SURVIVAL = "Surv(time, event) ~ x + z"
BINARY = "event ~ x + z"
REPEATED = "y ~ x + z + visit"
EXPENSIVE = ("x", "risk", "early_risk")
FOLLOW_UP = {"time": "time", "event": "event"}


@dataclass(frozen=True)
class Study:
    """A row per subject, a row per visit, the design, and the horizon of the predictions."""

    data: pd.DataFrame
    visits: pd.DataFrame
    design: tp.Design | None = None
    horizon: float = 4.0

    def under(self, design):
        """Forget the expensive columns outside the design's sample."""
        measured = design.to_frame().query("sampled")["id"]
        data, visits = (
            frame.assign(**{c: frame[c].where(frame["id"].isin(measured)) for c in EXPENSIVE})
            for frame in (self.data, self.visits)
        )
        return replace(self, data=data, visits=visits, design=design)


def make_study(size, rng):
    z, noise = rng.normal(size=(2, size))
    x = 0.4 * z + noise
    rate = 0.02 * np.exp(0.5 * x + 0.3 * z)
    failure, censoring = rng.exponential(1 / rate), rng.uniform(4, 6, size)
    death = rng.exponential(100, size)
    time = np.minimum.reduce([failure, death, censoring])
    columns = {
        "id": np.arange(size) + 1,
        "time": time.round(3) + 0.001,
        "event": (failure == time).astype(int),
        "died": (death == time).astype(int),
        "x": x.round(4),
        "z": z.round(4),
        "site": rng.choice(["north", "south"], size),
        "high": (z > 0.3).astype(int),
        "risk": -np.expm1(-4 * rate).round(6),
        "early_risk": -np.expm1(-2 * rate).round(6),
        "cheap_risk": -np.expm1(-0.1 * np.exp(0.5 * z)).round(6),
        "chance": (0.15 + 0.15 * (z > 0.3) + 0.6 * (failure == time)).round(2),
        "assayed": (rng.random(size) < np.where(failure == time, 0.75, 0.95)).astype(int),
    }
    data = pd.DataFrame(columns)
    visits = data.merge(pd.DataFrame({"visit": [0, 1, 2]}), how="cross")
    plan = tp.MarginalizedTransition.from_formula(
        "~ x + z + visit", visits, id="id", visit="visit", latent=None
    )
    return Study(data, visits.assign(y=plan.simulate([-2, 0.5, 0.3, 0.1, 1.5], rng=rng)))


def case_cohort(study, rng, strata=None):
    return tp.CaseCohort.draw(study.data, "event", fraction=0.2, strata=strata, id="id", rng=rng)


def nested(study, rng, **matching):
    return tp.NestedCaseControl.draw(study.data, "time", "event", id="id", rng=rng, **matching)


def extremes(study, rng):
    working = tp.CoxPH.from_formula("Surv(time, event) ~ z", study.data).fit()
    return tp.ResidualExtremes.draw(
        study.data, working, study.data["id"].count() // 4, id="id", rng=rng
    )


DESIGNS = {
    "Stratified": lambda s, rng: tp.Stratified.draw(
        s.data,
        dict.fromkeys([(0, 0), (0, 1), (1, 0), (1, 1)], s.data["id"].count() // 30),
        ["event", "high"],
        id="id",
        rng=rng,
    ),
    "Bernoulli": lambda s, rng: tp.Bernoulli.draw(s.data, "chance", id="id", rng=rng),
    "CaseCohort": case_cohort,
    "CaseCohort, stratified": lambda s, rng: case_cohort(s, rng, "high"),
    "CaseControl": lambda s, rng: tp.CaseControl.draw(
        s.data, "event", 2, match="high", id="id", rng=rng
    ),
    "NestedCaseControl": lambda s, rng: nested(s, rng, match="site", controls_per_case=2),
    "Counter-matched": lambda s, rng: nested(s, rng, counter_match="high"),
    "Nested, smoothed": lambda s, rng: nested(s, rng, match="site", controls_per_case=2).smooth(),
    "GoodnessOfFit": lambda s, rng: tp.GoodnessOfFit.draw(
        s.data, "event", "cheap_risk", controls_per_case=2, id="id", rng=rng
    ),
    "ResidualExtremes": extremes,
    "ResponsePattern": lambda s, rng: tp.ResponsePattern.draw(
        s.visits, "id", "y", probabilities=(0.25, 0.6, 1), rng=rng
    ),
    "Calibrated": lambda s, rng: case_cohort(s, rng).calibrate("~ z * event", s.data),
    "Adjusted for failed assays": lambda s, rng: case_cohort(s, rng).adjust_for_nonresponse(
        s.data, "assayed"
    ),
}


def fitted(model, formula, /, **options):
    """Return the analysis that fits a model. With no design it is the cohort's ordinary fit."""

    def analysis(study):
        repeated = formula == REPEATED
        own = {"id": "id", "visit": "visit", "latent": None} if repeated else {}
        own |= {"family": "binomial"} if formula == BINARY else {}
        data = study.visits if repeated else study.data
        if study.design is None:
            plain = {SURVIVAL: tp.CoxPH, BINARY: tp.GLM, REPEATED: tp.MarginalizedTransition}
            return plain[formula].from_formula(formula, data, **own).fit()
        seeded = (
            {"imputations": 10, "rng": 1, "progress": False}
            if model is tp.MultipleImputation
            else {}
        )
        return model.from_formula(formula, data, study.design, **own, **options).fit(**seeded)

    return analysis


def imputed(model, formula, impute="x ~ z"):
    return fitted(tp.MultipleImputation, formula, model=model, impute=impute)


cox = fitted(tp.CoxPH, SURVIVAL)
MODELS = {
    "Cox": cox,
    "Cox, ipw": fitted(tp.CoxPH, SURVIVAL, estimator="ipw"),
    "Prentice": fitted(tp.CoxPH, SURVIVAL, estimator="prentice"),
    "Self-Prentice": fitted(tp.CoxPH, SURVIVAL, estimator="self-prentice"),
    "Lin-Ying": fitted(tp.CoxPH, SURVIVAL, estimator="lin-ying"),
    "Borgan I": fitted(tp.CoxPH, SURVIVAL, estimator="borgan-i"),
    "Borgan II": fitted(tp.CoxPH, SURVIVAL, estimator="borgan-ii"),
    "Borgan III": fitted(tp.CoxPH, SURVIVAL, estimator="borgan-iii"),
    "Barlow": fitted(tp.CoxPH, SURVIVAL, estimator="barlow"),
    "conditional": fitted(tp.ConditionalLogit, SURVIVAL),
    "GLM": fitted(tp.GLM, BINARY),
    "GLM, ipw": fitted(tp.GLM, BINARY, estimator="ipw"),
    "offsets": fitted(tp.GLM, BINARY, estimator="offset"),
    "visits": fitted(tp.MarginalizedTransition, REPEATED, estimator="weighted"),
    "WL": fitted(tp.MarginalizedTransition, REPEATED, estimator="wl"),
    "ACML": fitted(tp.MarginalizedTransition, REPEATED, estimator="acml"),
    "sieve Cox": fitted(tp.SieveCoxPH, SURVIVAL, expensive="x"),
    "sieve GLM": fitted(tp.SieveGLM, BINARY, expensive="x"),
    "imputed Cox": imputed(tp.CoxPH, SURVIVAL),
    "imputed GLM": imputed(tp.GLM, BINARY),
    "imputed visits": imputed(tp.MarginalizedTransition, REPEATED, "x ~ z + event"),
    "raked": lambda s: tp.rake(cox(s), impute="x ~ z") if s.design else cox(s),
}


def timed(measure, column="risk"):
    return lambda s: measure(s.data, **{column: "risk"}, at=s.horizon, design=s.design, **FOLLOW_UP)


def curve(estimator, **options):
    def analysis(study):
        curves = estimator(study.data, design=study.design, **FOLLOW_UP, **options)
        return curves.to_frame([study.horizon])

    return analysis


def added(study):
    base = tp.CoxPH.from_formula("Surv(time, event) ~ z", study.data, study.design).fit()
    return tp.added_value(base, cox(study), times=[study.horizon])


MEASURES = {
    "concordance": lambda s: tp.concordance(s.data, score="risk", design=s.design, **FOLLOW_UP),
    "Brier": timed(tp.brier_score),
    "integrated Brier": lambda s: tp.integrated_brier_score(
        s.data,
        risk=["early_risk", "risk"],
        at=[s.horizon / 2, s.horizon],
        design=s.design,
        **FOLLOW_UP,
    ),
    "slope": lambda s: tp.calibration_slope(s.data, score="x", design=s.design, **FOLLOW_UP),
    "calibration": lambda s: timed(tp.calibration)(s).observed_to_expected,
    "net benefit": lambda s: timed(tp.decision_curve)(s).net_benefit(0.1),
    "AUC in time": lambda s: timed(tp.roc, "score")(s).auc,
    "AUC": lambda s: tp.roc(s.data, outcome="event", score="risk", design=s.design).auc,
    "evaluate": lambda s: tp.evaluate(cox(s), times=[s.horizon]),
    "added value": added,
    "Kaplan-Meier": curve(tp.kaplan_meier),
    "incidence": curve(tp.cumulative_incidence, competing="died"),
    "characteristics": lambda s: tp.baseline_table(s.data, ["x"], s.design).to_frame(),
}
ANALYSES = MODELS | MEASURES
COLUMNS = {
    "Weights": ["Cox", "Cox, ipw", "GLM", "GLM, ipw", "visits", "WL", "raked", *MEASURES],
    "Prentice": ["Prentice"],
    "Self-Prentice, Lin-Ying": ["Self-Prentice", "Lin-Ying"],
    "Borgan, Barlow": ["Borgan I", "Borgan II", "Borgan III", "Barlow"],
    "Conditional logit": ["conditional"],
    "Offsets": ["offsets"],
    "ACML": ["ACML"],
    "Sieve": ["sieve Cox", "sieve GLM"],
    "Imputation": ["imputed Cox", "imputed GLM", "imputed visits"],
}


def documented_cells():
    """Return the analyses that the manual's table says each design allows."""
    page = (Path(__file__).parents[2] / "docs" / "choosing.md").read_text("utf-8")
    table = page[page.index("| Design | Weights |") :].split("\n\n")[0].replace("`", "")
    head, _, *rows = (
        [cell.strip() for cell in line.split("|")[1:-1]] for line in table.split("\n")
    )
    return {
        row[0]: [
            name
            for column, cell in zip(head, row, strict=True)
            if cell == "yes"
            for name in COLUMNS[column]
        ]
        for row in rows
    }


def read(result, horizon=4.0):
    """Return the estimates above their standard errors; a survival fit's end with a risk."""
    if isinstance(result, pd.DataFrame):
        name = next(name for name in ("estimate", "survival", "risk") if name in result)
        return result[[name, "se"]].to_numpy().T
    if not hasattr(result, "params"):
        return np.array([np.ravel(result.estimate), np.ravel(result.bse)])
    table = np.array([result.params, result.bse])
    if not hasattr(result, "absolute_risk"):
        return table
    profile = {"x": 0.0, "z": 0.0, "site": "north", "high": 0}
    return np.hstack([table, read(result.absolute_risk(profile, horizon))])
