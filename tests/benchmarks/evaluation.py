"""The measures of prediction beside R. Run as `python -m tests.benchmarks.evaluation`."""

import numpy as np

import twophase as tp
from tests.benchmarks.harness import best_time, report, run_r

SURVIVAL = {"time": "time", "event": "event"}


def cohort(size):
    data = tp.datasets.breast_cohort(size, rng=1)
    risks = {"risk": 0.2, "base": 0.0}
    return data.assign(**{n: tp.datasets.breast_cohort_risk(data, 13, b) for n, b in risks.items()})


def compare(work, run, package, call, read, data, target=2, errors=0.01):
    """Time `run`, which returns a measure, beside an R call whose estimate and error are `read`."""
    measure = run()
    script = f"run <- function() {call}; r <- run(); answer(value = {read}, time = best_time(run))"
    theirs = run_r(["survival", package], script, d=data)
    if theirs:
        np.testing.assert_allclose(measure.estimate, theirs["value"][0], rtol=1e-6)
        np.testing.assert_allclose(measure.bse, theirs["value"][1], rtol=errors)
    report(work, best_time(run, 1.0), f"R {package}", theirs and theirs["time"], target)


def weighted():
    data = cohort(100_000)
    design = tp.Bernoulli.draw(data, np.where(data["event"], 1.0, 0.12), id="id", rng=1)
    sample = data.assign(w=design.weights)[design.sampled]
    shared = {"design": design, "score": "risk", **SURVIVAL}
    size = f"n = {len(sample):,}"
    index = "concordance(Surv(time, event) ~ risk, d, weights = w, reverse = TRUE{})"
    read = "c(r$concordance, sqrt(r$var))"
    compare(
        f"Concordance, weighted, {size}",
        lambda: tp.concordance(data, **shared),
        "survival",
        index.format(""),
        read,
        sample,
    )
    compare(
        f"Uno's concordance, weighted, {size}",
        lambda: tp.concordance(data, method="uno", horizon=13, **shared),
        "survival",
        index.format(', timewt = "n/G2", ymax = 13'),
        read,
        sample,
    )
    compare(
        f"Calibration slope, weighted, {size}",
        lambda: tp.calibration_slope(data, estimator="ipw", **shared),
        "survival",
        "coxph(Surv(time, event) ~ risk, d, weights = w, robust = TRUE)",
        "c(coef(r), sqrt(vcov(r)))",
        sample,
    )


def unweighted():
    data = cohort(22_000)
    score = 'Score(list(d$risk), Surv(time, event) ~ 1, d, times = 13, null.model = FALSE, metrics = "{}")'
    compare(
        "Brier score, n = 22,000",
        lambda: tp.brier_score(data, risk="risk", at=13, **SURVIVAL),
        "riskRegression",
        score.format("brier"),
        "c(r$Brier$score$Brier, r$Brier$score$se)",
        data,
    )
    compare(
        "Time-dependent AUC, n = 22,000",
        lambda: tp.roc(data, score="risk", at=13, **SURVIVAL).auc,
        "riskRegression",
        score.format("auc"),
        "c(r$AUC$score$AUC, r$AUC$score$se)",
        data,
    )
    curve = 'roc(d$event, d${}, direction = "<", levels = 0:1)'
    compare(
        "AUC, n = 22,000",
        lambda: tp.roc(data, "event", "risk").auc,
        "pROC",
        f"{{ curve <- {curve.format('risk')}; c(auc(curve), sqrt(var(curve))) }}",
        "r",
        data,
    )
    compare(
        "Paired difference of AUCs, n = 22,000",
        lambda: tp.added_value("base", "risk", data=data, outcome="event")["auc"],
        "pROC",
        f"roc.test({curve.format('risk')}, {curve.format('base')})",
        "unname(-diff(r$estimate) / c(1, r$statistic))",
        data,
    )


if __name__ == "__main__":
    weighted()
    unweighted()
