"""ROC curves from placement values: where each score falls among the controls of its group.

With one group this is the ordinary curve. With several it is their curves' mean, weighted by their
cases: the covariate-adjusted curve. Tied scores make a straight segment.
"""

from __future__ import annotations

import numpy as np
from scipy.special import ndtri

from twophase._numerics.arrays import Floats, Ints, group_sums
from twophase._numerics.measures.linearized import Linearized
from twophase._numerics.measures.ranks import dense_ranks
from twophase._numerics.measures.status import Status

_ROUNDING = 1e-12


class Placements:
    """The ROC curve of a score. Every group that has a case must have a control.

    Attributes
    ----------
    above, tied : the shares of the group's controls that score above a row, and the same as it.
    """

    def __init__(self, status: Status, score: Floats, groups: Ints | None = None) -> None:
        self.status, self.ranks = status, dense_ranks(score, groups)
        self.groups = np.zeros(len(score), dtype=np.intp) if groups is None else groups
        self.cases, self.controls = status.mass * status.is_case, status.mass * ~status.is_case
        self.group_cases = self._in_group(self.cases)
        self.group_controls = self._in_group(self.controls)
        self.above, self.tied = self._place(self.controls, self.group_controls)

    def _in_group(self, values: Floats) -> Floats:
        return group_sums(self.groups, values, self.groups.max() + 1)[self.groups]

    def _place(self, mass: Floats, totals: Floats) -> tuple[Floats, Floats]:
        tied = group_sums(self.ranks, mass, self.ranks.max() + 1)
        ends = np.cumsum(np.bincount(self.groups, mass))[self.groups]
        above = ends - np.cumsum(tied)[self.ranks]
        return _ratio(above, totals).clip(0, 1), _ratio(tied[self.ranks], totals)

    def _linearized(self, of_cases: Floats, of_controls: Floats, corrected: bool) -> Linearized:
        """Average ``of_cases``; ``of_controls`` is a control's effect on its group's average."""
        total, is_case = self.cases.sum(), self.status.is_case
        value = float(self.cases @ of_cases / total)
        of_controls = of_controls - _ratio(
            self._in_group(self.controls * of_controls), self.group_controls
        )
        per_control = _ratio(self.group_cases, self.group_controls)
        on_mass = np.where(is_case, of_cases - value, of_controls * per_control) / total
        if corrected:
            counts = np.bincount(is_case, self.status.weights, 2)[is_case.astype(np.intp)]
            on_mass *= np.sqrt(counts / np.maximum(counts - 1, 1))
        return Linearized(value, self.status.influence(on_mass))

    def area(self, *, unbiased: bool = False) -> Linearized:
        """Return the area under the curve; ``unbiased`` gives DeLong's divisors of n - 1."""
        cases_above, cases_tied = self._place(self.cases, self.group_cases)
        return self._linearized(
            1 - self.above - self.tied / 2, cases_above + cases_tied / 2, unbiased
        )

    def _positive(self, fpr: Floats | float) -> Floats:
        """Return how far each row is positive at the threshold of a false-positive rate."""
        excess = fpr - self.above
        partly = _ratio(excess, self.tied).clip(0, 1)
        return np.where(self.tied > 0, partly, excess >= -_ROUNDING)

    def heights(self, fprs: Floats) -> Floats:
        """Return the true-positive rates alone, at some false-positive rates."""
        return np.array([self.cases @ self._positive(fpr) for fpr in fprs]) / self.cases.sum()

    def height(self, fpr: float) -> Linearized:
        """Return the true-positive rate at a false-positive rate, whose threshold is estimated."""
        positive = self._positive(fpr)
        return self._linearized(positive, -self._slopes(fpr) * positive, corrected=False)

    def _slopes(self, fpr: float) -> Floats:
        """Estimate the slope of each row's group's curve, with Hall and Sheather's bandwidth."""
        size = np.maximum(_ratio(self.group_controls**2, self._in_group(self.controls**2)), 1)
        z = ndtri(fpr)
        shape = 1.5 * 1.96**2 * np.exp(-(z**2)) / (2 * np.pi) / (2 * z**2 + 1)
        width = np.minimum(np.cbrt(shape / size), min(fpr, 1 - fpr))
        # Well inside a run of tied scores, the slope is that segment's own.
        inside = np.zeros(self.groups.max() + 1)
        np.maximum.at(
            inside, self.groups, np.minimum(fpr - self.above, self.above + self.tied - fpr)
        )
        room = inside[self.groups]
        width = np.where(room > 2 * np.sqrt(fpr * (1 - fpr) / size), np.minimum(room, width), width)
        rise = self._positive(fpr + width) - self._positive(fpr - width)
        return _ratio(self._in_group(self.cases * rise), self.group_cases) / (2 * width)

    def corners(self, score: Floats) -> tuple[Floats, Floats, Floats]:
        """Return the thresholds of one group's curve, from the highest, and both rates at each."""
        thresholds = np.full(self.ranks.max() + 1, np.inf)
        np.minimum.at(thresholds, self.ranks, score)
        used = np.bincount(self.ranks, self.status.mass)[::-1] > 0
        fpr, tpr = (
            np.append(0.0, np.cumsum(np.bincount(self.ranks, mass)[::-1][used]))
            for mass in (self.controls, self.cases)
        )
        return np.append(np.inf, thresholds[::-1][used]), fpr / fpr[-1], tpr / tpr[-1]


def _ratio(top: Floats, bottom: Floats) -> Floats:
    return np.divide(top, bottom, out=np.zeros(len(bottom)), where=bottom > 0)
