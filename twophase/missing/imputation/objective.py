"""What the parameters of the imputation model are estimated from.

The likelihood of what was observed has two factors: the measured values given the outcome, and the
outcome with nothing measured. The second speaks of an imputed variable's effect only through the
shape of the outcome's distribution, so that overdispersion, skewness or tied times pass for an
effect, and with most subjects unmeasured it would outvote the first. It is therefore used only for
the *cheap* parameters: those of the outcome that multiply no imputed variable.
"""

from __future__ import annotations

from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import numpy as np
from scipy.linalg import block_diag

from twophase._numerics.arrays import Floats
from twophase._numerics.candidate_scores import (
    Derivatives,
    expected_score,
    missing_information,
    normalize,
)
from twophase.missing.imputation.boundary import Held
from twophase.missing.imputation.markers import Markers, Placed
from twophase.protocols.outcome_likelihood import OutcomeLikelihood


@dataclass(frozen=True)
class Nodes:
    """Every subject's candidates for integration; ``log_base`` is log(weight / density)."""

    scores: Floats
    placed: Placed
    prepared: Any
    log_base: Floats


class Mixture:
    """A log-likelihood that is summed over each subject's candidates, at one point."""

    def __init__(self, factors: list[Derivatives], log_base: Floats, size: int) -> None:
        self.factors, self._size = factors, size
        self._parts = [part for factor in factors for part in factor.parts]
        self.weights, self.value = normalize(sum((own.loglike for own in factors), log_base))
        self.score = expected_score(self._parts, self.weights, size)

    @cached_property
    def complete_information(self) -> Floats:
        """The information that complete data would be expected to have."""
        return np.asarray(block_diag(*(own.information(self.weights) for own in self.factors)))

    @cached_property
    def missing_information(self) -> Floats:
        """What is lost of that."""
        return missing_information(self._parts, self.weights, self._size)

    @cached_property
    def information(self) -> Floats:
        """Minus the Hessian."""
        return self.complete_information - self.missing_information


@dataclass(frozen=True)
class Objective:
    """The model, with nodes for what is known of each subject and for nothing being known."""

    outcome: OutcomeLikelihood
    markers: Markers
    seen: Nodes
    hidden: Nodes
    held: Held = field(default_factory=Held.nothing)

    def __call__(self, params: Floats, metric: Floats | None = None) -> ObjectiveAt:
        """Evaluate it. By default the ``metric`` is this point's own."""
        split = len(self.outcome.is_cheap)

        def factors(nodes: Nodes) -> list[Derivatives]:
            return [
                self.outcome.derivatives(nodes.prepared, params[:split]),
                self.markers.derivatives(nodes.placed, params[split:], split),
            ]

        hidden = Mixture(factors(self.hidden), self.hidden.log_base, len(params))
        shared = self.seen.placed is self.hidden.placed
        own = hidden.factors if shared else factors(self.seen)
        seen = Mixture(own, self.seen.log_base, len(params))
        return ObjectiveAt(self, params, seen, hidden, metric)


class ObjectiveAt:
    """The penalized log-likelihood of the measured values given the outcome, less U' M U / 2.

    U is the score of the cheap parameters in the outcome's own likelihood, and the ``metric`` M
    is the inverse of its variance. So the inverse of ``information`` is the estimates' covariance.
    """

    def __init__(
        self,
        objective: Objective,
        params: Floats,
        seen: Mixture,
        hidden: Mixture,
        metric: Floats | None,
    ) -> None:
        self.objective, self.params, self.seen, self.hidden = objective, params, seen, hidden
        markers, cheap = objective.markers, np.flatnonzero(objective.outcome.is_cheap)
        before = (len(params) - markers.size, 0)
        self._precision, tilt = np.pad(markers.precision, before), np.pad(markers.tilt, before)
        self._slopes, own = hidden.information[cheap], hidden.score[cheap]
        if metric is None:
            held = objective.held.within(objective.outcome.is_cheap)
            metric = held.invert(self._slopes[:, cheap])
        self.metric = metric
        penalty = own @ self.metric @ own + self._precision @ params**2
        self.value = float(seen.value - hidden.value + tilt @ params - penalty / 2)
        self.score = seen.score - hidden.score + own @ self.metric @ self._slopes
        self.score += tilt - self._precision * params

    @cached_property
    def information(self) -> Floats:
        """Minus the Hessian, but for a term in U."""
        conditional = self.seen.information - self.hidden.information + np.diag(self._precision)
        return np.asarray(conditional + self._slopes.T @ self.metric @ self._slopes)

    def step(self) -> Floats:
        """Return Newton's step."""
        return self.objective.held.solve(self.information, self.score)

    def holding(self, held: Held) -> ObjectiveAt:
        """Return the same point with these directions held, under the metric that applies here."""
        objective = replace(self.objective, held=held)
        return ObjectiveAt(objective, self.params, self.seen, self.hidden, None)
