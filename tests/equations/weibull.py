"""A whole model of a user's own, written with public names alone."""

import numpy as np
import pandas as pd
from scipy.special import expit

import twophase as tp


class Weibull(tp.RegressionModel):
    """The cumulative hazard is exp(linear) * time ** shape."""

    title = "Weibull regression"
    outcome_kind = "survival"
    further_params = {"log_shape": 0.0}  # noqa: RUF012
    ratio_name = "hazard ratio"

    def score_rows(self, params, linear):
        log_power = np.exp(params[-1]) * np.log(self.endog)
        residual = self.status - np.exp(linear + log_power)
        return np.column_stack([self.exog * residual[:, None], self.status + residual * log_power])

    def risk(self, params, linear, time):
        return -np.expm1(-np.exp(linear) * time ** np.exp(params[-1]))


class Logistic(tp.RegressionModel):
    outcome_kind = "binary"

    def score_rows(self, params, linear):
        return self.exog * (self.endog - expit(linear))[:, None]

    def risk(self, params, linear, time):
        return expit(linear)


TRUTH = {"Intercept": -4.5, "x": 0.5, "z": 0.3, "log_shape": np.log(1.3)}


def make_cohort(rng, size=2000, skewed=False):
    z = rng.normal(size=size)
    x = 0.4 * z + rng.normal(size=size)
    x = np.exp(x / 2) if skewed else x
    linear = TRUTH["Intercept"] + TRUTH["x"] * x + TRUTH["z"] * z
    onset = (rng.exponential(size=size) * np.exp(-linear)) ** (1 / 1.3)
    end = rng.uniform(2, 8, size)
    columns = {"time": np.minimum(onset, end), "event": onset <= end, "x": x, "z": z}
    return pd.DataFrame({"id": np.arange(size), **columns, "proxy": x + rng.normal(size=size) / 2})


def sampled(cohort, rng, size=300):
    design = tp.CaseCohort.draw(cohort, "event", size=size, id="id", rng=rng)
    return cohort.assign(x=cohort["x"].where(design.sampled)), design
