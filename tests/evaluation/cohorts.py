"""Small cohorts with ties, and the calls that several tests make on them."""

import numpy as np
import pandas as pd

import twophase as tp

SURVIVAL = {"time": "time", "event": "event"}


def small(size=160, seed=5):
    """Unsorted rows with tied times and scores, some late entries, and unequal probabilities."""
    rng = np.random.default_rng(seed)
    x, z = rng.normal(size=(2, size)).round(1)
    onset = np.ceil(rng.exponential(12 * np.exp(-0.8 * x - 0.4 * z)))
    lost = np.ceil(rng.exponential(14 * np.exp(-0.5 * z)))
    time, chance = np.minimum(onset, lost), rng.uniform(0.45, 0.95, size)
    frame = pd.DataFrame({"id": np.arange(size) + 100, "time": time, "x": x, "z": z})
    return frame.assign(
        event=(onset <= lost) * 1,
        entry=np.floor(time * rng.random(size) * (rng.random(size) < 0.4)),
        risk=1 / (1 + np.exp(0.8 - x)),
        other=1 / (1 + np.exp(0.8 - z)),
        group=rng.choice(["a", "b"], size),
        chance=chance,
        sampled=rng.random(size) < chance,
    )


def bernoulli(data):
    return tp.Bernoulli(data, "sampled", "chance", id="id")


def cox(data, design, terms="x + z", entry=False, **options):
    outcome = "Surv(entry, time, event)" if entry else "Surv(time, event)"
    return tp.CoxPH.from_formula(f"{outcome} ~ {terms}", data, design, **options).fit()


def logistic(data, design, terms="x + z", family="binomial", **options):
    return tp.GLM.from_formula(f"event ~ {terms}", data, design, family=family, **options).fit()


def every_measure(data, design, at=6, entry="entry", estimator="weighted"):
    """Return the estimates and errors of every function that takes columns."""
    shared = {"design": design, "entry": entry, **SURVIVAL}
    curve = tp.roc(data, score="x", at=at, **shared)
    calibration = tp.calibration(data, risk="risk", at=at, estimator=estimator, **shared)
    table = tp.baseline_table(data, ["x", "group"], design, by="event").to_frame()
    measures = [
        tp.concordance(data, score="x", **shared),
        tp.concordance(data, score="x", method="uno", horizon=at, strata="group", **shared),
        tp.brier_score(data, risk="risk", at=at, censoring="~ z", **shared),
        tp.integrated_brier_score(data, risk=["other", "risk"], at=[at / 2, at], **shared),
        tp.calibration_slope(data, score="x", estimator=estimator, **shared),
        tp.decision_curve(data, risk="risk", at=at, **shared).net_benefit(0.3),
        tp.roc(data, "event", ["x", "z"], design, adjust="group").auc,
        tp.added_value("other", "risk", at, data=data, are_risks=True, **shared)[
            f"nri at {at:.10g}"
        ],
        curve.auc,
        curve.tpr(0.3),
        calibration.observed_to_expected,
        calibration.slope,
    ]
    rows = [[measure.estimate, measure.bse] for measure in measures]
    return np.vstack([rows, table[["estimate", "se"]]])
