"""A fitted baseline hazard, and the windows of time that predictions sum it over."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from twophase._inputs.columns import Groups
from twophase._inputs.formulas.terms import Covariates
from twophase._inputs.times import FollowUp, rounding_margin
from twophase._numerics.arrays import Bools, Floats, Ints
from twophase._numerics.intervals import Intervals
from twophase._numerics.risk_sets import Slots
from twophase._storage.stored import Stored

_OVERHANG = 0.02  # how far a window may reach outside follow-up, as a share of its length


@dataclass(frozen=True, eq=False)
class Baseline(Stored, tag="baseline hazard"):
    """The hazard's jumps, for a row whose ``(x - center) @ params + offset`` equals ``shift``.

    Attributes
    ----------
    times, slot_strata, jumps : each event time, its stratum's number, and the jump there.
    strata : the labels of the strata, or None.
    observed : each stratum's earliest entry and latest exit.
    delayed : whether some subjects entered after time 0.
    """

    times: Floats
    slot_strata: Ints
    jumps: Floats
    center: Floats
    shift: float
    strata: Groups | None
    observed: Floats
    delayed: bool

    def windows(self, start: Floats | None, stop: Floats, strata: Ints | None) -> Intervals:
        """Return the slots in each ``(start, stop]``; with no start, from time 0 inclusive."""
        slots = Slots(self.times, self.slot_strata)
        typical = float(self.times.mean())
        start = np.full(len(stop), -1.0) if start is None else start
        if not self.delayed:
            start = np.where(start == 0, -1.0, start)
        first, last = (slots.after(t + rounding_margin(t, typical), strata) for t in (start, stop))
        return Intervals(first, np.maximum(first, last), len(slots))

    def log_hazard(self, windows: Intervals) -> Floats:
        """Return the log of the sum of the jumps in each window."""
        with np.errstate(divide="ignore"):
            return np.log(windows.integrals(self.jumps, exact=windows.subtracts))

    def log_relative_hazard(self, covariates: Covariates, params: Floats) -> Floats:
        """Return what to add to ``log_hazard`` for rows with these covariates."""
        eta = (covariates.exog - self.center) @ params[: len(self.center)] - self.shift
        return eta if covariates.offset is None else eta + covariates.offset

    def unobserved(self, start: Floats, stop: Floats, strata: Ints | None) -> Bools:
        """Flag the windows that reach well outside the time in which anyone was followed."""
        earliest, latest = self.observed[0 if strata is None else strata].T
        margin = _OVERHANG * (latest - earliest)
        return (stop > start) & ((start < earliest - margin) | (stop > latest + margin))


def observed_spans(follow_up: FollowUp, strata: Groups | None) -> Floats:
    """Return each stratum's earliest entry and latest exit."""
    strata = strata or Groups.single(len(follow_up.exit))
    earliest, latest = np.zeros((2, len(strata)))
    np.maximum.at(latest, strata.codes, follow_up.exit)
    if follow_up.entry is not None:
        earliest[:] = np.inf
        np.minimum.at(earliest, strata.codes, follow_up.entry)
    return np.column_stack([earliest, latest])


def has_delayed_entry(follow_up: FollowUp, subjects: Ints) -> bool:
    """Say whether any subject's first row starts after time 0."""
    if follow_up.entry is None:
        return False
    return not np.isin(subjects, subjects[follow_up.entry == 0]).all()


def risk_limits(risk: Floats, se: Floats, critical: Floats | float) -> Floats:
    """Return the lower and upper limits of risks, formed on log(-log(1 - risk))."""
    inside = (risk > 0) & (risk < 1)
    hazard = -np.log1p(-np.where(inside, risk, 0.5))
    with np.errstate(over="ignore"):
        width = critical * se * np.exp(hazard) / hazard
        limits = -np.expm1(-hazard * np.exp([-width, width]))
    return np.where(inside, limits, risk + 0 * width)
