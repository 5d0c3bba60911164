"""How each estimator weights the partial likelihood, and which variance it reports."""

from __future__ import annotations

from typing import Any

import numpy as np

from twophase._numerics.arrays import Bools, Floats, Ints
from twophase._numerics.partial_likelihood import PartialLikelihood
from twophase._numerics.risk_sets import RiskSets
from twophase.designs.base import Replicate
from twophase.designs.sample import Sample

ESTIMATORS = {
    "ipw": "inverse probability weighting",
    "prentice": "Prentice",
    "self-prentice": "Self-Prentice",
    "lin-ying": "Lin-Ying",
    "borgan-i": "Borgan I",
    "borgan-ii": "Borgan II",
}
_STRATIFIED = ("borgan-i", "borgan-ii")
_SUBCOHORT_ONLY = ("prentice", "self-prentice", "borgan-i")


class Weighting:
    """Every sampled subject, with the design's weight, is in the risk sets of its follow-up.

    A statistic's *parts* are its derivatives in each event's weight (q-by-D) and in each row's
    weight as a member of risk sets (q-by-n). Its variance is u' ``spread(u)`` for
    u = ``units(parts)``, plus its model-based variance where ``is_model_based``.
    """

    def __init__(
        self, sample: Sample, risk_sets: RiskSets, x: Floats, offset: Floats | None, efron: bool
    ) -> None:
        self.sample, self.risk_sets, self.x, self.offset, self.efron = (
            sample,
            risk_sets,
            x,
            offset,
            efron,
        )
        self.weights = sample.weights
        self.subjects: Ints = sample.subjects[risk_sets.order]

    def _likelihood(self, risk_weights: Floats, efron: bool, **weights: Any) -> PartialLikelihood:
        return PartialLikelihood(
            self.risk_sets, self.x, risk_weights, efron=efron, offset=self.offset, **weights
        )

    def cohort_likelihood(self, replicate: Replicate | None = None) -> PartialLikelihood:
        """Return the estimate of the cohort's likelihood, which gives the baseline and the variance."""
        weights = self.weights if replicate is None else replicate.weights
        return self._likelihood(weights[self.subjects], self.efron)

    def likelihood(self, replicate: Replicate | None = None) -> PartialLikelihood | None:
        """Return the likelihood that gives the coefficients, if it is another one."""
        return None

    def influence(self, event_part: Floats, risk_part: Floats) -> Floats:
        """Return unweighted influence values by subject. This may overwrite ``risk_part``."""
        for own, events in zip(risk_part, event_part, strict=True):
            own[self.risk_sets.events] += events
        return self.sample.by_subject(risk_part.T, self.subjects, overwrite=True)

    def units(self, event_part: Floats, risk_part: Floats, cov_type: str) -> Floats:
        """Return the values by subject that the variance is made of."""
        return self.influence(event_part, risk_part)

    def spread(self, units: Floats, cov_type: str) -> Floats:
        """Apply the variance operator."""
        return (
            self.sample.sandwich(units) if cov_type == "robust" else self.sample.both_phases(units)
        )

    def is_model_based(self, cov_type: str) -> bool:
        """Say whether phase one's variance comes from the information."""
        return cov_type == "nonrobust"


class CaseCohortWeighting(Weighting):
    """Lin-Ying and Borgan II: the same weights, with the information as phase one's variance."""

    def __init__(self, estimator: str, is_case: Bools, sample: Sample, *arguments: Any) -> None:
        who = f"estimator={estimator!r}"
        if sample.design is None:
            raise ValueError(f"{who} needs a CaseCohort design; with no design, leave it out.")
        self.design: Any = sample.design
        self.subcohort = self.design.require_subcohort(who, sample.present, is_case[sample.present])
        self.unbiased = estimator in _STRATIFIED
        if len(self.subcohort.cells) > 1 and estimator not in _STRATIFIED:
            raise ValueError(
                f"{who} is for a subcohort that is not stratified. Use 'ipw' (the default), "
                "'borgan-i' or 'borgan-ii'."
            )
        super().__init__(sample, *arguments)

    def spread(self, units: Floats, cov_type: str) -> Floats:
        """Apply the variance operator: phase two's alone for the published variance."""
        if cov_type == "design":
            return self.design.phase_two(units, unbiased=self.unbiased)
        return super().spread(units, cov_type)

    def is_model_based(self, cov_type: str) -> bool:
        """Say whether phase one's variance comes from the information."""
        return cov_type == "design"


class SubcohortWeighting(CaseCohortWeighting):
    """Self-Prentice and Borgan I: the risk sets hold the subcohort alone, so ties are Breslow's."""

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        self.subcohort.require_weights()
        self.members = np.flatnonzero(self.subcohort.is_sampled[self.design.sample])

    def _row_weights(self, member_weights: Floats) -> Floats:
        weights = np.zeros(self.sample.count)
        weights[self.members] = member_weights
        return weights[self.subjects]

    def _event_weights(self, replicate: Replicate | None) -> Floats:
        weights = self.weights if replicate is None else replicate.weights
        return weights[self.subjects[self.risk_sets.events]]

    def cohort_likelihood(self, replicate: Replicate | None = None) -> PartialLikelihood:
        """Return the likelihood in which the weighted subcohort stands for the cohort."""
        subcohort, sets = self.subcohort, self.risk_sets
        at_risk = self._row_weights(
            subcohort.sample_weights
            if replicate is None
            else subcohort.reweight(replicate.multiplicity)
        )
        events = self._event_weights(replicate)
        # Where none of the subcohort is at risk, the cases make up their own risk set.
        deserted = sets.spread(sets.intervals.totals((at_risk > 0).astype(np.float64))) == 0
        own = np.where(deserted, events, at_risk[sets.events]) if deserted.any() else None
        return self._likelihood(at_risk, efron=False, event_weights=events, own_weights=own)

    def influence(self, event_part: Floats, risk_part: Floats) -> Floats:
        """Return influence values that add up to the statistic's error under the design's weights."""
        risk_part *= self._row_weights(self.subcohort.sample_weights) / self.weights[self.subjects]
        return super().influence(event_part, risk_part)

    def units(self, event_part: Floats, risk_part: Floats, cov_type: str) -> Floats:
        """Return the values by subject; only the risk sets vary with the choice of subcohort."""
        if cov_type == "design":
            return self.sample.by_subject(risk_part.T, self.subjects)[self.members]
        return self.influence(event_part, risk_part)

    def spread(self, units: Floats, cov_type: str) -> Floats:
        """Apply the variance operator: the subcohort's for the published variance."""
        if cov_type == "design":
            return self.subcohort.phase_two(units, unbiased=self.unbiased)
        return super().spread(units, cov_type)


class PrenticeWeighting(SubcohortWeighting):
    """Prentice: the unweighted subcohort, which a case from outside joins at its own event time."""

    def likelihood(self, replicate: Replicate | None = None) -> PartialLikelihood:
        """Return Prentice's pseudo-likelihood."""
        counts = 1.0 if replicate is None else replicate.multiplicity[self.subcohort.sample]
        at_risk = self._row_weights(np.ones(len(self.members)) * counts)
        events = self._event_weights(replicate)
        return self._likelihood(at_risk, self.efron, event_weights=events, own_weights=events)


def choose_weighting(estimator: str, event: Bools, sample: Sample, *arguments: Any) -> Weighting:
    """Return an estimator's weighting; ``arguments`` are those of ``Weighting`` after the sample."""
    if estimator == "ipw":
        return Weighting(sample, *arguments)
    is_case = np.bincount(sample.subjects[event], minlength=sample.count) > 0
    kind = SubcohortWeighting if estimator in _SUBCOHORT_ONLY else CaseCohortWeighting
    kind = PrenticeWeighting if estimator == "prentice" else kind
    return kind(estimator, is_case, sample, *arguments)
