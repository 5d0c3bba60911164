"""How an estimator weights the partial likelihood, and turns its derivatives into a variance."""

from __future__ import annotations

from functools import cached_property
from typing import Any

from twophase._numerics.arrays import Floats, Ints
from twophase._numerics.partial_likelihood import PartialLikelihood
from twophase._numerics.risk_sets import RiskSets
from twophase._numerics.thin_sets import Shares
from twophase.designs.sample import Sample
from twophase.protocols.estimator import Replicate


class Weighting:
    """Every sampled subject, with the design's weight, is in the risk sets of its follow-up.

    A statistic's *parts* are its derivatives in each event's weight (q-by-D) and in each row's
    weight as a member of risk sets (q-by-n). Its variance is u' ``apply_variance(u)`` for
    u = ``units(parts)``, plus its model-based variance where ``is_model_based``.

    Attributes
    ----------
    holds_in_thin_strata : whether the estimates are unbiased however small the risk sets are.
    jackknifed : whether the design's variance is of ``Jackknifed`` influence values.
    """

    holds_in_thin_strata = False
    jackknifed = False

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

    @cached_property
    def row_weights(self) -> Floats:
        """The design's weight of each row, in the order of the risk sets."""
        return self.weights[self.subjects]

    def _likelihood(self, risk_weights: Floats, efron: bool, **weights: Any) -> PartialLikelihood:
        return PartialLikelihood(
            self.risk_sets, self.x, risk_weights, efron=efron, offset=self.offset, **weights
        )

    def cohort_likelihood(self, replicate: Replicate | None = None) -> PartialLikelihood:
        """Return the estimate of the cohort's likelihood, which gives the baseline and the variance."""
        weights = self.row_weights if replicate is None else replicate.weights[self.subjects]
        return self._likelihood(weights, self.efron)

    def likelihood(self, replicate: Replicate | None = None) -> PartialLikelihood | None:
        """Return the likelihood that gives the coefficients, if it is another one."""
        return None

    def for_sandwich(self) -> Weighting:
        """Return the weighting whose likelihood and influence values give the plain sandwich."""
        return self

    def influence(self, event_part: Floats, risk_part: Floats) -> Floats:
        """Return unweighted influence values by subject. This may overwrite ``risk_part``."""
        for own, events in zip(risk_part, event_part, strict=True):
            own[self.risk_sets.events] += events
        return self.sample.by_subject(risk_part.T, self.subjects, overwrite=True)

    def units(self, event_part: Floats, risk_part: Floats, cov_type: str) -> Floats:
        """Return the values by subject that the variance is made of."""
        return self.influence(event_part, risk_part)

    def apply_variance(self, units: Floats, cov_type: str) -> Floats:
        """Apply the variance operator."""
        return self.sample.variance_operator(cov_type)(units)

    def is_model_based(self, cov_type: str) -> bool:
        """Say whether phase one's variance comes from the information."""
        return cov_type == "nonrobust"


class Jackknifed(Weighting):
    """A weighting at one fit, whose parts are stretched to what leaving a subject out would do."""

    def __init__(self, plain: Weighting, shares: Shares, inflation: Floats) -> None:
        """``inflation`` is each subject's factor for its leverage on the coefficients."""
        super().__init__(plain.sample, plain.risk_sets, plain.x, plain.offset, plain.efron)
        likelihood = shares.at.likelihood
        self._on_rows = shares.by_row(shares.stretch * inflation) / plain.row_weights
        self._on_rows *= likelihood.risk_weights
        self._on_events = shares.event_factors(shares.stretch) * inflation[shares.event_subjects]

    def influence(self, event_part: Floats, risk_part: Floats) -> Floats:
        """Return unweighted influence values by subject. This may overwrite ``risk_part``."""
        risk_part *= self._on_rows
        return super().influence(event_part * self._on_events, risk_part)
