"""The predictions of a model with one linear predictor."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property

import numpy as np
from statsmodels.genmod import families

from twophase._inputs.formulas.terms import Covariates
from twophase._numerics.arrays import Floats
from twophase._numerics.glm import is_logistic
from twophase.protocols.risk_model import Risks


@dataclass(frozen=True)
class LinearRisks(Risks):
    """Predictions that rest on some rows' covariates times the first of ``params``."""

    covariates: Covariates
    params: Floats

    @cached_property
    def score(self) -> Floats:
        """The linear predictor. It is summed by column, so that equal rows stay exactly tied."""
        exog, offset = self.covariates.exog, self.covariates.offset
        score = np.zeros(len(exog)) if offset is None else offset.copy()
        for column, coefficient in zip(exog.T, self.params, strict=False):
            score += column * coefficient
        return score


@dataclass(frozen=True)
class MeanRisks(LinearRisks):
    """The risks of a binomial model."""

    family: families.Family

    @property
    def is_log_scale(self) -> bool:  # type: ignore[override]
        """Whether the link is the logit."""
        return is_logistic(self.family)

    def linear(self, time: float | None) -> Floats:
        """Return the linear predictor, reversed under a link that makes the risk fall with it."""
        return self.score * np.sign(self.family.link.deriv(0.5))

    def risk(self, time: float | None) -> Floats:
        """Return the predicted risks."""
        with np.errstate(over="ignore"):
            return self.family.link.inverse(self.score).clip(0.0, 1.0)
