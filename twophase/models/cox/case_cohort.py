"""The named estimators of case-cohort studies."""

from __future__ import annotations

from copy import copy
from typing import Any, cast

import numpy as np

from twophase._numerics.arrays import Floats, Ints, group_sums
from twophase._numerics.partial_likelihood import PartialLikelihood
from twophase._numerics.swapping import SwappedIntervals
from twophase.designs.cells import CellDesign
from twophase.designs.stratified import Stratified
from twophase.models.cox.weighting import Weighting
from twophase.protocols.estimator import Replicate


class CaseCohortWeighting(Weighting):
    """Lin-Ying and Borgan II: the same weights, with the information as phase one's variance."""

    published = True  # whether "design" means the information plus the subcohort's variance

    def __init__(self, subcohort: Stratified, unbiased: bool, *arguments: Any) -> None:
        """``unbiased`` says whether the published variance divides by n - 1, and not by n."""
        super().__init__(*arguments)
        assert self.sample.design is not None
        self.design = self.sample.design
        self.subcohort, self.unbiased = subcohort, unbiased

    def apply_variance(self, units: Floats, cov_type: str) -> Floats:
        """Apply the variance operator: phase two's alone for the published variance."""
        if self.is_model_based(cov_type):
            return cast(CellDesign, self.design).phase_two(units, unbiased=self.unbiased)
        return super().apply_variance(units, cov_type)

    def is_model_based(self, cov_type: str) -> bool:
        """Say whether phase one's variance comes from the information."""
        return self.published and cov_type == "design"


class SubcohortWeighting(CaseCohortWeighting):
    """Self-Prentice and Borgan I: the risk sets hold the subcohort alone, so ties are Breslow's."""

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        self.subcohort.require_weights()
        self.members = np.flatnonzero(self.subcohort.is_sampled[self.design.sample])

    def _member_weights(self, replicate: Replicate | None) -> Floats:
        subcohort = self.subcohort
        weights = (
            subcohort.sample_weights
            if replicate is None
            else subcohort.reweight(replicate.multiplicity)
        )
        return weights[np.searchsorted(subcohort.sample, self.design.sample[self.members])]

    def _row_weights(self, member_weights: Floats) -> Floats:
        weights = np.zeros(self.sample.count)
        weights[self.members] = member_weights
        return weights[self.subjects]

    def _event_weights(self, replicate: Replicate | None) -> Floats:
        weights = self.weights if replicate is None else replicate.weights
        return weights[self.subjects[self.risk_sets.events]]

    def cohort_likelihood(self, replicate: Replicate | None = None) -> PartialLikelihood:
        """Return the likelihood in which the weighted subcohort stands for the cohort."""
        sets, at_risk = self.risk_sets, self._row_weights(self._member_weights(replicate))
        events = self._event_weights(replicate)
        # Where none of the subcohort is at risk, the cases make up their own risk set.
        deserted = sets.by_event(sets.intervals.totals((at_risk > 0).astype(np.float64))) == 0
        own = np.where(deserted, events, at_risk[sets.events]) if deserted.any() else None
        return self._likelihood(at_risk, efron=False, event_weights=events, own_weights=own)

    def influence(self, event_part: Floats, risk_part: Floats) -> Floats:
        """Return influence values that add up to the statistic's error under the design's weights."""
        risk_part *= self._row_weights(self._member_weights(None)) / self.row_weights
        return super().influence(event_part, risk_part)

    def units(self, event_part: Floats, risk_part: Floats, cov_type: str) -> Floats:
        """Return the values by subject; only the risk sets vary with the choice of subcohort."""
        if self.is_model_based(cov_type):
            return self.sample.by_subject(risk_part.T, self.subjects)[self.members]
        return self.influence(event_part, risk_part)

    def apply_variance(self, units: Floats, cov_type: str) -> Floats:
        """Apply the variance operator: the subcohort's for the published variance."""
        if self.is_model_based(cov_type):
            return self.subcohort.phase_two(units, unbiased=self.unbiased)
        return super().apply_variance(units, cov_type)


class PrenticeWeighting(SubcohortWeighting):
    """Prentice: the unweighted subcohort, which a case from outside joins at its own event time.

    Its baseline and every variance are Self and Prentice's, as in a fit saved in format version 1.
    """

    holds_in_thin_strata = True

    def likelihood(self, replicate: Replicate | None = None) -> PartialLikelihood:
        """Return Prentice's pseudo-likelihood."""
        counts = 1.0 if replicate is None else replicate.multiplicity[self.subcohort.sample]
        at_risk = self._row_weights(np.ones(len(self.members)) * counts)
        events = self._event_weights(replicate)
        return self._likelihood(at_risk, self.efron, event_weights=events, own_weights=events)


class PublishedPrenticeWeighting(PrenticeWeighting):
    """The same, with the plain sandwich of Prentice's own likelihood."""

    def for_sandwich(self) -> Weighting:
        """Return Prentice's likelihood, on the scale of the cohort."""
        arguments = self.sample, self.risk_sets, self.x, self.offset, self.efron
        return JoiningWeighting(self.subcohort, self.unbiased, *arguments).for_sandwich()


class JoiningWeighting(SubcohortWeighting):
    """The weighted subcohort, which a case joins at its own time with the weight of a member.

    Where each risk set lies within one sampling stratum, the weights cancel and this is Prentice's
    estimator. After failed assays, everyone also has the inverse of its chance of a result.
    """

    holds_in_thin_strata = jackknifed = True
    published = _linked = False

    def _likelihood_with(self, at_risk: Floats, events: Floats, own: Floats) -> PartialLikelihood:
        return self._likelihood(
            at_risk, self.efron, event_weights=events, own_weights=own, linked=self._linked
        )

    def _member_weights(self, replicate: Replicate | None) -> Floats:
        weights = super()._member_weights(replicate)
        drawn = self.design.unadjusted
        if drawn is self.design:
            return weights
        before = (
            drawn.sample_weights if replicate is None else drawn.reweight(replicate.multiplicity)
        )
        before = before[np.searchsorted(drawn.sample, self.design.sample[self.members])]
        after = (self.weights if replicate is None else replicate.weights)[self.members]
        return weights * after / np.where(before > 0, before, 1.0)

    def _sampling_strata(self) -> Ints:
        return self.subcohort.cells.codes[self.design.sample[self.subjects]]

    def _own_weights(self, member_weights: Floats, replicate: Replicate | None) -> Floats:
        """Return the mean weight of the members from each case's stratum."""
        cells, numbers = self.subcohort.cells, self.design.sample
        counts = np.ones(len(numbers)) if replicate is None else replicate.multiplicity[numbers]
        of_members = cells.codes[numbers[self.members]]
        totals, sizes = (
            group_sums(of_members, each, len(cells))
            for each in (member_weights, counts[self.members])
        )
        means, events = np.maximum(totals / np.maximum(sizes, 1), 1.0), self.risk_sets.events
        return means[self._sampling_strata()[events]] * counts[self.subjects[events]]

    def cohort_likelihood(self, replicate: Replicate | None = None) -> PartialLikelihood:
        """Return the pseudo-likelihood, on the scale of the cohort."""
        weights = self._member_weights(replicate)
        own = self._own_weights(weights, replicate)
        return self._likelihood_with(
            self._row_weights(weights), self._event_weights(replicate), own
        )

    def for_sandwich(self) -> Weighting:
        """Return the same, with a case's place in its own risk set as part of its score."""
        linked = copy(self)
        linked._linked = True
        return linked


class BarlowWeighting(JoiningWeighting):
    """Barlow: the weighted subcohort, and each case with a weight of 1 at its own time."""

    holds_in_thin_strata = False

    def _own_weights(self, member_weights: Floats, replicate: Replicate | None) -> Floats:
        return self._event_weights(replicate)


class SwappingWeighting(JoiningWeighting):
    """Borgan III: a case from outside the subcohort takes the place of a member from its stratum.

    Borgan and others choose that member at random. Here each of the m gives up 1 / m of its place.
    """

    def _likelihood_with(self, at_risk: Floats, events: Floats, own: Floats) -> PartialLikelihood:
        sets, strata = self.risk_sets, self._sampling_strata()
        outside = ~self.subcohort.is_sampled[self.design.sample[self.subjects[sets.events]]]
        given_up = outside / self.subcohort.cell_samples[strata[sets.events]]
        return self._likelihood(
            at_risk,
            self.efron,
            event_weights=events,
            own_weights=own,
            alone=True,
            linked=self._linked,
            intervals=SwappedIntervals(sets, strata, given_up),
        )

    def _own_weights(self, member_weights: Floats, replicate: Replicate | None) -> Floats:
        own = super()._own_weights(member_weights, replicate)
        as_member = self._row_weights(member_weights)[self.risk_sets.events]
        return np.where(as_member > 0, as_member, own)


class PublishedSwappingWeighting(SwappingWeighting):
    """Borgan III with its published variance, which takes the risk sets to be large."""

    published, jackknifed = True, False


def within_sampling_strata(subcohort: Stratified, subjects: Ints, strata: Ints | None) -> bool:
    """Say whether each of a model's ``strata`` holds cohort ``subjects`` of one sampling stratum."""
    cells = subcohort.cells.codes[subjects]
    strata = np.zeros_like(cells) if strata is None else strata
    example = np.empty(strata.max() + 1, dtype=np.intp)
    example[strata] = cells
    return bool((example[strata] == cells).all())
