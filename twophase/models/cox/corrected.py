"""A Cox model whose influence values, and perhaps whose estimates, allow for small risk sets."""

from __future__ import annotations

from dataclasses import replace
from functools import cached_property
from typing import cast

import numpy as np

from twophase._numerics.arrays import Floats, weighted_gram
from twophase._numerics.newton import invert_information
from twophase._numerics.small_sample import bias_step, inflated_influence, within_reach
from twophase._numerics.thin_sets import Shares
from twophase.models.cox.own_weights import OwnWeighting
from twophase.models.cox.solution import CoxSolution
from twophase.models.cox.weighting import Jackknifed, Weighting


class JackknifedSolution(CoxSolution):
    """The maximum of the likelihood, with influence values that hold in small risk sets.

    Where each subject has one row, the work is done in the order of the rows.
    """

    @cached_property
    def _shares(self) -> Shares:
        plain = self.model.weighting
        subjects = None if plain.sample.one_row_each else plain.subjects
        shares = Shares(self.maximum, subjects, plain.sample.count)
        if not self.model.is_corrected:
            # With equal weights and shares p, the exact factor is (1 - p - p^2)^(-1/2).
            shares.stretch **= 0.75
        return shares

    @cached_property
    def _weights(self) -> Floats:
        plain = self.model.weighting
        return plain.row_weights if self._shares.subjects is None else plain.weights

    def _in_sample_order(self, values: Floats) -> Floats:
        plain = self.model.weighting
        in_order = self._shares.subjects is not None
        return (
            values if in_order else plain.sample.by_subject(values, plain.subjects, overwrite=True)
        )

    def _scores(self, members: Floats, partners: Floats | float = 1.0) -> tuple[Floats, Floats]:
        """Return the subjects' n-by-p scores under some factors, and their p-by-n parts as members."""
        plain, shares = self.model.weighting, self._shares
        event_part, as_members = self.maximum.score_parts()
        if not self.model.is_corrected:  # only the subcohort is in the risk sets
            as_members *= self.maximum.likelihood.risk_weights / plain.row_weights
        if shares.subjects is not None:
            as_members = plain.sample.by_subject(as_members.T, shares.subjects).T
        scores = as_members * members
        event_part *= shares.event_factors(members, partners)
        for own, events in zip(scores, event_part, strict=True):
            np.add.at(own, shares.event_subjects, events)
        return scores.T, as_members

    @cached_property
    def _inflated(self) -> tuple[Floats, Floats]:
        """The influence on the standardized coefficients, and the factors for leverage."""
        scores, as_members = self._scores(self._shares.stretch)
        curvature = self._shares.curvature(as_members, self._weights)
        influence, inflation = inflated_influence(
            scores, self.scaled_inverse, curvature, self._weights
        )
        return self._in_sample_order(influence), inflation

    @cached_property
    def weighting(self) -> Weighting:
        """Turns any statistic's parts into influence values."""
        return Jackknifed(self.model.weighting, self._shares, self._inflated[1])

    @cached_property
    def influence(self) -> Floats:
        """Unweighted influence values by subject."""
        return self._inflated[0] / self.sd

    def units(self, cov_type: str) -> Floats:
        """Return the values by subject that the standardized coefficients' variance is made of."""
        return self._inflated[0]


class CorrectedSolution(JackknifedSolution):
    """The default estimator: one step from the maximum, which removes the bias of small samples."""

    def correct(self, step: Floats | float | None = None) -> None:
        """Apply the corrections, and move the baseline to the new estimates."""
        super().correct(step)
        self.beta = self.params * self.sd
        del self.at

    def _correction(self) -> Floats:
        plain, design = cast(OwnWeighting, self.model.weighting), self.model.design
        assert design is not None
        shares, weights = self._shares, self._weights
        balance = shares.balance(plain.as_non_case)
        scores, as_members = self._scores(shares.stretch * balance.members, balance.partners)
        curvature = shares.curvature(as_members, weights)
        # The factor f scales a member's terms and their slope alike.
        lost = shares.served * (1 - balance.members**2) * curvature.second**2
        inverse = invert_information(self.maximum.information - weighted_gram(as_members, lost))
        influence, inflation = inflated_influence(scores, inverse, curvature, weights)
        influence = self._in_sample_order(influence)
        self._inflated = influence, inflation
        if shares.subjects is None:
            curvature = replace(curvature, subjects=plain.subjects)
        step = bias_step(influence, inverse, curvature, design.phase_two_for_bias)
        return within_reach(step + inverse @ balance.score, plain.x) / self.sd
