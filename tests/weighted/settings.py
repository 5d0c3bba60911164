"""Small studies, skewed markers and thin strata: cohorts with known coefficients, and their designs."""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cached_property

import numpy as np
import pandas as pd
from scipy.optimize import brentq
from scipy.special import expit

import twophase as tp

MARKERS = {
    "normal": lambda u, rng: u,
    "log-normal": lambda u, rng: np.exp(0.7 * u),
    "rare": lambda u, rng: 1.0 * (u > 1.96),
    "gamma": lambda u, rng: rng.gamma(2, 0.7, len(u)),
    "count": lambda u, rng: 1.0 * rng.poisson(np.exp(0.4 * u)),
    "heavy": lambda u, rng: 0.8 * u / np.sqrt(rng.chisquare(6, len(u)) / 6),
}
HORIZON = 5.0


def case_cohort(size, strata=None):
    def draw(data, rng):
        return tp.CaseCohort.draw(data, "event", size, strata=strata, id="id", rng=rng)

    return draw


def nested(**rules):
    return lambda data, rng: tp.NestedCaseControl.draw(
        data, "time", "event", id="id", rng=rng, **rules
    )


def goodness_of_fit(data, rng):
    working = tp.CoxPH.from_formula("Surv(time, event) ~ z + b + surrogate", data).fit()
    return tp.GoodnessOfFit.draw(
        data, "event", working, "time", controls_per_case=2, id="id", rng=rng
    )


def declared(data, rng):
    """Probabilities that depend on a covariate and on the centre, and that nothing explains."""
    chance = (0.06 + 0.03 * (data["centre"] % 4)) * np.exp(0.4 * data["z"].clip(-2, 2))
    chance = chance.where(data["event"] == 0, 0.9)
    return tp.Bernoulli.draw(data.assign(chance=chance), "chance", id="id", rng=rng)


def failed_assays(size, strata=None):
    def draw(data, rng):
        assayed = rng.random(len(data)) < np.where(data["event"] == 1, 0.75, 0.9)
        design = case_cohort(size, strata)(data, rng)
        return design.adjust_for_nonresponse(data, pd.Series(assayed, data.index))

    return draw


@dataclass(frozen=True)
class Setting:
    """The marker x beside a normal and a binary covariate. Censoring is uniform over ten years."""

    size: int
    cases: int
    draw: Callable
    effect: float = 0.5
    marker: str = "normal"
    others: int = 0
    strata: int = 0
    family: str | None = None
    delayed: bool = False
    rounded: bool = False
    options: dict = field(default_factory=dict)

    @cached_property
    def effects(self):
        further = {f"v{j}": 0.1 for j in range(self.others)}
        return pd.Series({"x": self.effect, "z": 0.3, "b": 0.4} | further)

    def _covariates(self, size, rng):
        u = rng.standard_normal(size)
        columns = {name: rng.standard_normal(size) for name in self.effects.index}
        columns |= {"x": MARKERS[self.marker](u, rng), "b": 1.0 * (rng.random(size) < 0.4)}
        eta = sum(columns[name] * effect for name, effect in self.effects.items())
        columns["surrogate"] = 1 * (u + 0.7 * rng.standard_normal(size) > 1)
        columns["centre"] = rng.integers(self.strata or 1, size=size)
        columns["id"] = np.arange(size)
        columns["region"] = columns["centre"] % 3
        return columns, eta + (columns["centre"] + 0.5) / (self.strata or 1) - 0.5

    @cached_property
    def intercept(self):
        """The log baseline rate, or intercept, that gives the expected number of cases."""
        rng = np.random.default_rng(0)
        eta = self._covariates(100_000, rng)[1]
        if self.family == "binomial":
            return brentq(lambda a: expit(a + eta).mean() - self.cases / self.size, -20, 5)
        years = rng.uniform(0, 10, len(eta))
        return brentq(
            lambda a: -np.expm1(-np.exp(a + eta) * years).mean() - self.cases / self.size, -20, 5
        )

    def cohort(self, rng):
        columns, eta = self._covariates(self.size, rng)
        eta, censoring = eta + self.intercept, rng.uniform(0, 10, self.size)
        if self.family == "binomial":
            return pd.DataFrame(columns | {"event": 1 * (rng.random(self.size) < expit(eta))})
        if self.family == "poisson":
            count = rng.poisson(np.exp(eta) * 5)
            return pd.DataFrame(columns | {"y": count, "event": 1 * (count > 0)})
        if self.family == "gaussian":
            y = eta + rng.gamma(3, 0.6, self.size)
            return pd.DataFrame(columns | {"y": y, "event": 1 * (y > self.intercept + 4)})
        failure = rng.exponential(np.exp(-eta))
        if self.rounded:
            failure, censoring = np.ceil(failure), np.ceil(censoring)
        entry = rng.uniform(40, 60, self.size).round(0 if self.rounded else 6) * self.delayed
        follow_up = {"time": entry + np.minimum(failure, censoring), "entry": entry}
        return pd.DataFrame(columns | follow_up | {"event": 1 * (failure <= censoring)})

    def model(self, data, design, **options):
        terms, options = " + ".join(self.effects.index), self.options | options
        if self.family is not None:
            formula = f"{'event' if self.family == 'binomial' else 'y'} ~ {terms}"
            return tp.GLM.from_formula(formula, data, design, family=self.family, **options)
        outcome = "Surv(entry, time, event)" if self.delayed else "Surv(time, event)"
        formula = f"{outcome} ~ {terms}{' + strata(centre)' * bool(self.strata)}"
        return tp.CoxPH.from_formula(formula, data, design, **options)

    def study(self, rng):
        data = self.cohort(rng)
        return data, self.draw(data, rng)

    @cached_property
    def high_risk(self):
        """A profile whose marker is at its 97.5th centile, and its true risk."""
        rng = np.random.default_rng(0)
        marker = MARKERS[self.marker](rng.standard_normal(100_000), rng)
        profile = dict.fromkeys(self.effects.index, 0.0) | {"z": 1.0, "b": 1.0}
        profile["x"] = 1.0 if self.marker == "rare" else float(np.quantile(marker, 0.975))
        eta = self.intercept + self.effects @ pd.Series(profile)
        return profile, expit(eta) if self.family else -np.expm1(-HORIZON * np.exp(eta))


def case_control(ratio):
    return lambda data, rng: tp.CaseControl.draw(data, "event", ratio, id="id", rng=rng)


def calibrated(data, rng):
    return case_cohort(250)(data, rng).calibrate("~ z + b + surrogate", data)


def by_outcome(data, rng):
    return tp.Stratified.draw(data, {0: 100, 1: 50}, "event", id="id", rng=rng)


# The corrections were developed on these.
HARD = {
    "85 cases": Setting(4000, 85, case_cohort(200), 0.7),
    "23 cases": Setting(2000, 23, case_cohort(125), 0.7),
    "8 cases": Setting(2000, 8, case_cohort(125), 0.7),
    "log-normal marker": Setting(4000, 165, case_cohort(300), 0.4, "log-normal"),
    "rare marker": Setting(4000, 280, case_cohort(300), 1.0, "rare"),
    "15 covariates": Setting(4000, 170, case_cohort(300), others=12),
    "60 strata": Setting(6000, 320, case_cohort(600), strata=60),
    "200 strata": Setting(6000, 320, case_cohort(600), strata=200),
    "100 strata, surrogate": Setting(
        6000, 320, case_cohort({0: 300, 1: 300}, "surrogate"), strata=100
    ),
    "60 strata, goodness of fit": Setting(6000, 320, goodness_of_fit, strata=60),
    "200 strata, whole years": Setting(6000, 320, case_cohort(600), strata=200, rounded=True),
    "nested 1:1": Setting(4000, 93, nested(), 0.7),
    "logistic": Setting(4000, 80, case_control(1), 0.4, "log-normal", family="binomial"),
    "Poisson": Setting(3000, 200, case_cohort(200), 0.5, "heavy", family="poisson"),
}
# And not on these.
OTHERS = {
    "age scale, whole years": Setting(
        5000, 130, case_cohort(350), 0.4, "gamma", delayed=True, rounded=True
    ),
    "calibrated, heavy tails": Setting(3000, 110, calibrated, 0.6, "heavy"),
    "declared, 80 strata": Setting(5000, 280, declared, 0.4, "count", strata=80),
    "nested 1:2, 30 strata": Setting(3000, 200, nested(match="b", controls_per_case=2), strata=30),
    "common event, failed assays, 40 strata": Setting(
        2000, 400, failed_assays(300), 0.6, strata=40
    ),
    "logistic, 9 covariates": Setting(5000, 150, case_control(2), 0.6, others=6, family="binomial"),
    "Poisson, gamma marker": Setting(
        5000, 160, case_control(1.5), 0.4, "gamma", others=2, family="poisson"
    ),
    "linear": Setting(2000, 100, by_outcome, 0.5, "count", family="gaussian"),
}
