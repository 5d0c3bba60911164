"""Measures of predicted risks: the Brier score, net benefit, and reclassification."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from twophase._numerics.arrays import Bools, Floats
from twophase._numerics.measures.linearized import Linearized
from twophase._numerics.measures.status import Status

_SAME = 1e-12  # risks that differ by rounding alone have not moved


@dataclass(frozen=True)
class Risk:
    """Each row's predicted risk.

    ``through_fit`` turns a statistic's derivatives in the risks into those in the weights that the
    model was fitted to. Without it the risks are taken as fixed.
    """

    values: Floats
    through_fit: Callable[[Floats], Floats] | None = None

    def move(self, estimate: Linearized, on_risk: Callable[[], Floats]) -> Linearized:
        """Add the effect of having fitted the model to an estimate's influence values."""
        if self.through_fit is None:
            return estimate
        return Linearized(estimate.value, estimate.influence + self.through_fit(on_risk()))


def brier(status: Status, risk: Risk) -> Linearized:
    """Return the mean squared difference between the risk and the outcome."""
    error = risk.values - status.is_case
    return risk.move(status.mean(error**2), lambda: 2 * status.mass * error)


def scaled_brier(status: Status, risk: Risk) -> Linearized:
    """Return the share by which the risks lower the Brier score of one risk for everyone."""
    overall = np.full(len(status.mass), status.mass @ status.is_case / status.mass.sum())
    return (brier(status, risk) / brier(status, Risk(overall))).complement()


def net_benefit(status: Status, risk: Risk, threshold: float) -> Linearized:
    """Return the true positives less the weighted false ones, treating from ``threshold`` up.

    Treating someone whose risk is the threshold is worth nothing, so the fit's error does not count.
    """
    worth = np.where(status.is_case, 1.0, -threshold / (1 - threshold))
    return status.mean(worth * (risk.values >= threshold))


def mean_risk(status: Status, risk: Risk, among: Bools) -> Linearized:
    """Return the mean risk of the cases, or of the controls."""
    total = risk.move(status.mean(risk.values * among), lambda: status.mass * among)
    return total / status.mean(among)


def discrimination_slope(status: Status, risk: Risk) -> Linearized:
    """Return the cases' mean risk less the controls'. Its change is the IDI."""
    return mean_risk(status, risk, status.is_case) - mean_risk(status, risk, ~status.is_case)


def net_moved_up(
    status: Status, old: Risk, new: Risk, among: Bools, cuts: Floats | None
) -> Linearized:
    """Return the share of some rows whose risk moves up, less the share whose risk moves down.

    With ``cuts``, only a move to another category of risk counts.
    """
    mass = status.mass * among
    before, after = old.values, new.values
    if cuts is None:
        change = after - before
        total = status.mean(np.sign(change) * (np.abs(change) > _SAME * before) * among)
    else:
        was, now = (np.searchsorted(cuts, risk, side="right") for risk in (before, after))
        total = status.mean(np.sign(now - was) * among)

    def on_risk(own: Floats, other: Floats) -> Floats:
        if cuts is None:
            scale = np.maximum(own * (1 - own), _SAME)  # on the logit, changes are of one size
            change = (own - other) / np.maximum((scale + other * (1 - other)) / 2, _SAME)
            return 2 * mass * _step_slope(change, 0.0, _width(status, change, mass)) / scale
        # Crossing a cut matters only if the other risk is in a category next to it.
        category = np.searchsorted(cuts, other, side="right")
        slopes = [
            _step_slope(own, cut, _width(status, own, mass, cut * (1 - cut)))
            * ((category == k) | (category == k + 1))
            for k, cut in enumerate(cuts)
        ]
        return mass * np.sum(slopes, axis=0)

    total = new.move(total, lambda: on_risk(after, before))
    total = old.move(total, lambda: -on_risk(before, after))
    return total / status.mean(among)


def _step_slope(values: Floats, cut: float, width: float) -> Floats:
    """Return the slope of a step at ``cut``, smoothed by a normal kernel."""
    if width <= _SAME:
        return np.zeros(len(values))
    return np.exp(-0.5 * ((values - cut) / width) ** 2) / (width * np.sqrt(2 * np.pi))


def _width(status: Status, values: Floats, mass: Floats, per_logit: float = 1.0) -> float:
    """Return about how far refitting moves a prediction, or Silverman's width if that is less.

    A wider kernel would reach across the gap between the two groups of a binary marker, and count
    subjects as crossing a cut that they are nowhere near.
    """
    shares = mass / mass.sum()
    sd = np.sqrt(shares @ (values - shares @ values) ** 2)
    cases = int(status.is_case.sum())
    moved = per_logit / np.sqrt(max(min(cases, len(values) - cases), 1))
    return float(min(moved, 0.9 * sd * (shares @ shares) ** 0.2))
