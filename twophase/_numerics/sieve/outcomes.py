"""The outcome's log-density as a function of the linear predictor, with its derivatives.

Each outcome has at most one *nuisance* value a subject: the cumulative baseline hazard over the
subject's follow-up, or the logarithm of the residual standard deviation.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from scipy.special import expit

from twophase._numerics.arrays import Floats, Ints
from twophase._numerics.sieve.hazard import HazardGrid


class Density(NamedTuple):
    """A log-density, its scores, and its negated second derivatives; each is nodes by subjects."""

    log: Floats
    score: Floats
    curvature: Floats
    nuisance_score: Floats | None = None
    mixed_curvature: Floats | None = None
    nuisance_curvature: Floats | None = None


@dataclass(frozen=True)
class Logistic:
    """A binary response."""

    response: Floats

    def density(self, predictor: Floats, subjects: Ints, nuisance: Floats) -> Density:
        """Evaluate at a predictor that is nodes by subjects."""
        response, mean = self.response[subjects], expit(predictor)
        softplus = np.maximum(predictor, 0) + np.log1p(np.exp(-np.abs(predictor)))
        return Density(response * predictor - softplus, response - mean, mean * (1 - mean))


@dataclass(frozen=True)
class Linear:
    """A normal response of constant variance."""

    response: Floats

    def density(self, predictor: Floats, subjects: Ints, nuisance: Floats) -> Density:
        """Evaluate at a predictor that is nodes by subjects."""
        log_sigma = nuisance[subjects]
        precision = np.exp(-2 * log_sigma)
        residual = self.response[subjects] - predictor
        score = residual * precision
        square = residual * score
        log = -0.5 * square - (log_sigma + 0.5 * np.log(2 * np.pi))
        curvature = np.broadcast_to(precision, log.shape)
        return Density(log, score, curvature, square - 1, 2 * score, 2 * square)


@dataclass(frozen=True)
class ProportionalHazards:
    """A censored time. The events' log baseline hazards are added by the likelihood."""

    response: Floats
    grid: HazardGrid

    def density(self, predictor: Floats, subjects: Ints, nuisance: Floats) -> Density:
        """Evaluate at a predictor that is nodes by subjects."""
        event, risk = self.response[subjects], np.exp(predictor)
        expected = risk * nuisance[subjects]
        return Density(event * predictor - expected, event - expected, expected, -risk, risk)


Outcome = Logistic | Linear | ProportionalHazards
