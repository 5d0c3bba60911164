"""What the parameters of a variable's imputation model are estimated from.

The likelihood of what was observed has two factors: the measured values given the outcome, and the
outcome with the variable unmeasured. The second speaks of the variable's effect only through the
shape of the outcome's distribution, so that overdispersion, skewness or tied times pass for an
effect, and with most subjects unmeasured it would outvote the first. It is therefore used only for
the *cheap* parameters: those of the outcome that multiply nothing made of the variable.
"""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import numpy as np

from twophase._numerics.arrays import Floats, Ints
from twophase._numerics.candidate_scores import (
    ScorePart,
    missing_information,
    normalize,
    total_score,
)
from twophase.missing.imputation.marker import Marker
from twophase.protocols.outcome_likelihood import OutcomeLikelihood


@dataclass(frozen=True)
class Block:
    """Some subjects, at every bin. They have known ``bins``, a ``log_reach`` of each, or neither."""

    subjects: Ints
    candidates: Any
    tilt: list[ScorePart]
    bins: Ints | None = None
    log_reach: Floats | None = None

    def given_seen(self, log_weights: Floats) -> Floats:
        """Leave out what is above a limit."""
        return log_weights if self.log_reach is None else log_weights + self.log_reach


@dataclass
class Information:
    """The sums of second order.

    Attributes
    ----------
    conditional : the expected information of the measured values given the outcome.
    slopes, variance : minus the derivative of the outcome's own score, and its variance.
    complete, lost : what complete data would know of the outcome's parameters, and what is lost.
    """

    conditional: Floats
    slopes: Floats
    variance: Floats
    complete: Floats
    lost: Floats


@dataclass
class Sums:
    """The first factor's value and score, and the second's score in the outcome's parameters."""

    value: float
    score: Floats
    outcome_score: Floats
    information: Information | None


@dataclass(frozen=True)
class Objective:
    """The parameters are the outcome's and then the marker's.

    Where the subjects are a sample, its ``weights`` apply to the second factor. The first needs
    none, since selection depended only on what it is given.
    """

    outcome: OutcomeLikelihood
    marker: Marker
    weights: Floats | None

    @property
    def split(self) -> int:
        """The number of the outcome's parameters."""
        return int(self.outcome.basis.shape[1])

    def log_weights(self, block: Block, params: Floats, shift: Floats | None = None) -> Floats:
        """Return the log chance of each bin given the outcome, less a constant for each subject."""
        logs = self.marker.log_weights(block.tilt, params, self.split, shift)
        logs += self.outcome.loglike(block.candidates, params[: self.split])
        return logs

    def sums(self, blocks: Iterable[Block], params: Floats, second_order: bool) -> Sums:
        """Add up over some subjects."""
        size, split = len(params), self.split
        shapes = (size, size), (split, size), (split, split), (split, split), (split, size)
        information = Information(*map(np.zeros, shapes)) if second_order else None
        sums = Sums(0.0, np.zeros(size), np.zeros(split), information)
        for block in blocks:
            self._add(sums, block, params)
        return sums

    def _add(self, sums: Sums, block: Block, params: Floats) -> None:
        size, split = len(params), self.split
        outcome = self.outcome.derivatives(block.candidates, params[:split])
        logs = self.marker.log_weights(block.tilt, params, split)
        logs += outcome.loglike
        weights, totals = normalize(logs)
        emphasis = None if self.weights is None else self.weights[block.subjects]
        means = [part.mean(weights) for part in outcome.parts]
        counted = means if emphasis is None else [own * emphasis for own in means]
        sums.outcome_score += total_score(outcome.parts, counted, split)

        parts, seen = [*outcome.parts, *block.tilt], None
        if block.bins is not None:
            own = block.bins * len(totals) + np.arange(len(totals))
            seen_totals, counts = logs.take(own), np.bincount(block.bins, minlength=len(logs))
            actual = [_at_bins(part.residuals, block.bins, own) for part in parts]
        elif block.log_reach is not None:
            seen, seen_totals = normalize(block.given_seen(logs))
            counts, actual = seen.sum(axis=1), [part.mean(seen) for part in parts]
        is_measured = block.bins is not None or seen is not None
        if is_measured:
            means += [part.mean(weights) for part in block.tilt]
            surprises = [one - mean for one, mean in zip(actual, means, strict=True)]
            sums.value += float((seen_totals - totals).sum())
            sums.score += total_score(parts, surprises, size)
            sums.score[self.masses] += (counts - weights.sum(axis=1)) @ self.marker.masses
        if (information := sums.information) is None:
            return

        def both(emphasis: Floats | None) -> tuple[Floats, Floats]:
            complete = outcome.information(weights if emphasis is None else weights * emphasis)
            return complete, self._missing(parts, weights, size, emphasis)

        complete, missing = both(None)
        lost = missing if seen is None else self._missing(parts, seen, size, None)
        if block.bins is not None:
            lost = np.zeros_like(missing)
        information.conditional += missing - lost
        information.complete += complete
        information.lost += lost[:split]
        if emphasis is not None:
            complete, missing = both(emphasis**2)
        information.variance += complete - missing[:split, :split]
        if emphasis is not None:
            complete, missing = both(emphasis)
        information.slopes[:, :split] += complete
        information.slopes -= missing[:split]

    @property
    def masses(self) -> slice:
        """The places of the free log masses among the parameters."""
        return slice(self.split, self.split + self.marker.masses.shape[1])

    def _missing(
        self, parts: list[ScorePart], weights: Floats, size: int, emphasis: Floats | None
    ) -> Floats:
        """Return the variance of the score, with each bin's constant turned into the free masses."""
        every, masses = missing_information(parts, weights, size, emphasis), self.marker.masses
        every[self.masses] = masses.T @ every[size:]
        every[:, self.masses] = every[:, size:] @ masses
        return every[:size, :size]


def _at_bins(residuals: Floats, bins: Ints, cells: Ints) -> Floats:
    if residuals.ndim == 1:
        return residuals
    return residuals.take(bins if residuals.shape[1] == 1 else cells)
