"""A Cox model's data and partial likelihood."""

from __future__ import annotations

from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from twophase._inputs.times import FollowUp
from twophase._numerics.arrays import Bools, Floats
from twophase._numerics.partial_likelihood import PartialLikelihood, PartialLikelihoodAt
from twophase._numerics.risk_sets import RiskSets
from twophase._numerics.scaling import Scaling, standardize
from twophase.models.base import Model
from twophase.models.cox.weighting import Weighting
from twophase.models.labels import read_params


class CoxData(Model):
    """What a Cox model holds, and its objective. ``CoxPH`` reads it and fits it."""

    is_weighted = has_baseline = True
    status: Bools
    entry: Floats | None
    ties: str
    recurrent: bool
    published_variance: bool

    # A fit of format version 1 gives Prentice's estimator Self and Prentice's errors.
    own_sandwich = True

    @property
    def can_be_raked(self) -> bool:
        """Whether the estimator takes any weights, and not only a subcohort's."""
        return self.estimator in ("weighted", "ipw")

    @property
    def follow_up(self) -> FollowUp:
        """The analysed rows' entry times, exit times and events."""
        return FollowUp(self.entry, self.endog, self.status)

    @cached_property
    def _sorted(self) -> tuple[RiskSets, Floats, Scaling]:
        strata = None if self.strata is None else self.strata.codes
        risk_sets = RiskSets.build(self.endog, self.status, self.entry, strata)
        return risk_sets, *standardize(self.exog.T, risk_sets.order)

    @property
    def scaling(self) -> Scaling:
        """How the covariates are standardized for the kernels."""
        return self._sorted[2]

    @cached_property
    def weighting(self) -> Weighting:
        """The estimator's weights and variance."""
        risk_sets, x, _ = self._sorted
        offset = None if self.offset is None else self.offset[risk_sets.order]
        return self._choose_weighting(risk_sets, x, offset, self.ties == "efron")

    def _choose_weighting(self, *arguments: Any) -> Weighting:
        raise NotImplementedError

    @cached_property
    def cohort_likelihood(self) -> PartialLikelihood:
        """The estimate of the whole cohort's partial likelihood."""
        return self.weighting.cohort_likelihood()

    @cached_property
    def _objective(self) -> PartialLikelihood:
        return self.weighting.likelihood() or self.cohort_likelihood

    @cached_property
    def _null_information(self) -> Floats:
        return self._objective(np.zeros(len(self.param_names))).information

    def _standardized(self, params: ArrayLike) -> Floats:
        return read_params(params, self.param_names) * self.scaling.sd

    def _at(self, params: ArrayLike) -> PartialLikelihoodAt:
        return self._objective(self._standardized(params))

    def loglike(self, params: ArrayLike) -> float:
        """Return the log partial likelihood, weighted under a design."""
        return self._at(params).value

    def score(self, params: ArrayLike) -> Floats:
        """Return the gradient of ``loglike``."""
        return self._at(params).score * self.scaling.sd

    def hessian(self, params: ArrayLike) -> Floats:
        """Return the Hessian of ``loglike``."""
        return -self._at(params).information * np.outer(self.scaling.sd, self.scaling.sd)

    def score_obs(self, params: ArrayLike) -> Floats:
        """Return each analysed row's weighted contribution to the score."""
        at = self.cohort_likelihood(self._standardized(params))
        return self.score_residuals(at, at.likelihood.event_weights, at.likelihood.risk_weights)

    def score_residuals(
        self,
        at: PartialLikelihoodAt,
        event_weights: Floats | float = 1.0,
        risk_weights: Floats | float = 1.0,
    ) -> Floats:
        """Return the analysed rows' score residuals at a point of the cohort's likelihood."""
        event_part, residuals = at.score_parts()
        residuals *= risk_weights
        residuals[:, at.sets.events] += event_part * event_weights
        return residuals.T[np.argsort(at.sets.order)] * self.scaling.sd
