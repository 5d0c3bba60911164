"""A conditional logistic model at its estimates: variances, and each set's jump in the hazard."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from twophase._numerics.arrays import Floats, group_sums
from twophase._numerics.conditional import CaseChoices, ConditionalLikelihoodAt
from twophase._numerics.newton import invert_information
from twophase._numerics.risk_sets import RiskSets
from twophase._support.messages import some
from twophase.models.conditional_logit.data import ConditionalData
from twophase.models.conditional_logit.sets import Timeline
from twophase.protocols.estimator import Solution


@dataclass(frozen=True)
class SetJumps:
    """Each set's jump in the baseline, its variance at fixed coefficients, and its p-by-K slope."""

    jumps: Floats
    variances: Floats
    slopes: Floats


class ConditionalSolution(Solution):
    """The sets are the independent units: their scores are martingale differences."""

    model: ConditionalData

    def __init__(self, model: ConditionalData, beta: Floats, at: ConditionalLikelihoodAt) -> None:
        self.sd = model.scaling.sd
        super().__init__(model, beta / self.sd, at.value)
        self.beta, self.at = beta, at

    @cached_property
    def inverse_information(self) -> Floats:
        """The model-based covariance."""
        return invert_information(self.at.information) / np.outer(self.sd, self.sd)

    @cached_property
    def set_influence(self) -> Floats:
        """Each set's influence on the coefficients, K-by-p."""
        return (self.at.set_scores.T * self.sd) @ self.inverse_information

    @cached_property
    def influence(self) -> Floats:
        """Unweighted influence values by subject; a set's belongs to its first case."""
        sample, matched = self.model.sample, self.model.matched
        subjects = sample.subjects[matched.rows[matched.starts]]
        return group_sums(subjects, self.set_influence, sample.count) / sample.weights[:, None]

    def covariance(self, cov_type: str) -> Floats:
        """Return the inverse information, or else the sandwich over the sets."""
        if cov_type == "nonrobust":
            return self.inverse_information
        return self.set_influence.T @ self.set_influence

    @cached_property
    def timeline(self) -> Timeline:
        """Where the sets stand in the cohort's follow-up."""
        timeline = self.model.matched.timeline(self.model.sample)
        if self.model.failed_aliquots:
            raise ValueError(
                "A baseline hazard needs whole sets, and members whose aliquot failed were left "
                "out of this fit. For absolute risk, use CoxPH with the design: it takes each "
                "subject's good aliquot."
            )
        terms = self.model.terms
        if terms and terms.absorbed and not (self.model.has_design or self.model.strata):
            raise ValueError(
                f"The sets are matched on {some(terms.absorbed)}, so a baseline hazard needs the "
                "matching strata. Add strata() of the matched columns to the formula."
            )
        if self.model.lost_rows:
            raise ValueError(
                "A baseline hazard needs every case's set, and rows were left out of this fit. "
                "Pass a frame that has all the cases, and only the controls that are complete."
            )
        return timeline

    @cached_property
    def slots(self) -> RiskSets:
        """The sets in order of stratum and time; those that tie share a slot."""
        timeline = self.timeline
        return RiskSets.build(timeline.times, timeline.seen > 0, None, timeline.strata)

    def by_slot(self, values: Floats) -> Floats:
        """Add up a value per set (on the last axis) within each slot."""
        return self.slots.sum_events(values.take(self.slots.order, axis=-1))

    @cached_property
    def shift(self) -> float:
        """The linear predictor that the jumps are for."""
        eta = self.beta @ self.model.members[0]
        if self.model.member_offsets is not None:
            eta += self.model.member_offsets
        return float(eta.max() + eta.min()) / 2

    @cached_property
    def _choices(self) -> list[CaseChoices]:
        """The choice of each set's d cases, of d - 1 and of d - 2."""
        x, sizes, cases = self.model.members[0], self.model.matched.sizes, self.at.likelihood.cases
        return [CaseChoices(x, sizes, cases - fewer) for fewer in range(3)]

    def jumps_at(self, beta: Floats) -> SetJumps:
        """Return Langholz and Borgan's jumps, 1 / sum(w exp(eta)) for a set with one case.

        With d cases among N members, (N - d + 1) e_{d-1} / (N e_d) is unbiased for the jump, and
        the like ratio of e_{d-2} for its square.
        """
        seen, sizes, cases = self.timeline.seen, self.model.matched.sizes, self.at.likelihood.cases
        x, _, offset = self.model.members
        eta = beta @ x + (0.0 if offset is None else offset) - self.shift
        own, less_one, less_two = (each.moments(eta, seen) for each in self._choices)
        share = (sizes - cases + 1) / sizes
        jumps = share * np.exp(less_one.log_totals - own.log_totals) / seen
        log_ratio = less_two.log_totals + own.log_totals - 2 * less_one.log_totals
        kept = np.exp(np.where(cases > 1, log_ratio, -np.inf)) * (1 + 1 / (sizes - cases + 1))
        slopes = (less_one.means - own.means) * jumps * self.sd[:, None]
        return SetJumps(jumps, jumps**2 * (1 - kept), slopes)

    @cached_property
    def set_jumps(self) -> SetJumps:
        """The jumps at the estimates."""
        return self.jumps_at(self.beta)
