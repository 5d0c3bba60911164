"""A Cox model whose influence values, and perhaps whose estimates, allow for small risk sets."""

from __future__ import annotations

from functools import cached_property
from typing import TYPE_CHECKING, Any

import numpy as np

from twophase._numerics.arrays import Floats
from twophase._numerics.glm import weighted_gram
from twophase._numerics.newton import invert_information
from twophase._numerics.partial_likelihood import PartialLikelihoodAt
from twophase._numerics.small_sample import bias_step, inflated_influence
from twophase._numerics.thin_sets import Shares
from twophase.models.cox.solution import CoxSolution
from twophase.models.cox.weighting import Jackknifed, Weighting

if TYPE_CHECKING:
    from twophase.models.cox.model import CoxPH


class JackknifedSolution(CoxSolution):
    """The maximum of the likelihood, with influence values that hold in small risk sets."""

    @cached_property
    def _shares(self) -> Shares:
        plain = self.model.weighting
        shares = Shares(self.maximum, plain.subjects, plain.sample.count)
        if (
            not self.model.is_corrected
        ):  # with equal weights the full stretch overstates the variance
            shares.stretch **= 0.5
        return shares

    def _scores(self, members: Floats, partners: Floats | float = 1.0) -> tuple[Floats, Floats]:
        """Return the subjects' n-by-p scores under some factors, and their p-by-n parts as members."""
        plain, shares = self.model.weighting, self._shares
        event_part, risk_part = self.maximum.score_parts()
        if not self.model.is_corrected:  # only the subcohort is in the risk sets
            risk_part *= self.maximum.likelihood.risk_weights / plain.weights[plain.subjects]
        as_members = plain.sample.by_subject(risk_part.T, plain.subjects, overwrite=True).T
        scores = as_members * members
        event_part *= shares.event_factors(members, partners)
        for own, events in zip(scores, event_part, strict=True):
            np.add.at(own, shares.event_subjects, events)
        return scores.T, as_members

    @cached_property
    def _inflated(self) -> tuple[Floats, Floats]:
        """The influence on the standardized coefficients, and each subject's factor for leverage."""
        shares, weights = self._shares, self.model.weighting.weights
        scores, as_members = self._scores(shares.stretch)
        curvature = shares.curvature(as_members, weights)
        return inflated_influence(scores, self.scaled_inverse, curvature, weights)

    @cached_property
    def weighting(self) -> Weighting:
        """Turns any statistic's parts into influence values."""
        return Jackknifed(self.model.weighting, self._shares, self._inflated[1])

    @cached_property
    def influence(self) -> Floats:
        """Unweighted influence values by subject."""
        return self._inflated[0] / self.spread

    def units(self, cov_type: str) -> Floats:
        """Return the values by subject that the standardized coefficients' variance is made of."""
        return self._inflated[0]


class CorrectedSolution(JackknifedSolution):
    """The default estimator: one step from the maximum, which removes the bias of small samples."""

    def __init__(
        self, model: CoxPH, beta: Floats, maximum: PartialLikelihoodAt, converged: bool
    ) -> None:
        super().__init__(model, beta, maximum)
        weighting: Any = model.weighting
        shares, weights = self._shares, weighting.weights
        balance = shares.balance(weighting.as_non_case)
        scores, as_members = self._scores(shares.stretch * balance.members, balance.partners)
        curvature = shares.curvature(as_members, weights)
        # The factor f scales a member's terms and their slope alike.
        lost = shares.served * (1 - balance.members**2) * curvature.second**2
        inverse = invert_information(maximum.information - weighted_gram(as_members, lost))
        self._inflated = inflated_influence(scores, inverse, curvature, weights)
        if converged:
            phase_two = weighting.sample.design.phase_two
            step = bias_step(self._inflated[0], inverse, curvature, phase_two)
            step += inverse @ balance.score
            self.beta, self.bias_step = beta + step, step / self.spread
            self.params = self.beta / self.spread
            del self.at
