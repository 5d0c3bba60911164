"""Absolute risk under competing events, from a proportional-hazards fit for each cause.

At each event time, let a be the profile's jump in the cause's own hazard and h the sum of all the
causes' jumps. The risk grows by S (1 - exp(-h)) a / h, where S = exp(-sum of the earlier h). With
no competing event this is 1 - exp(-H), and the causes' risks never add up to more than 1.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING

import numpy as np
import pandas as pd

from twophase._inputs.times import merge_rounding
from twophase._numerics.arrays import Floats, Ints
from twophase.models.joint_errors import JointErrors

if TYPE_CHECKING:
    from twophase.models.survival import RiskRequest, SurvivalResults

MAX_WORK = 20_000_000_000  # estimates times the event times, or subjects, that each one sums over
_CHUNK_CELLS = 2**18
_CERTAIN = 600.0  # a log relative hazard past which nothing changes but the risk of overflow


def competing_risks(
    fits: Sequence[SurvivalResults], requests: Sequence[RiskRequest], intervals: bool
) -> tuple[Floats, Floats]:
    """Return the first cause's risk and its standard error, for the first request's estimates."""
    errors = JointErrors(fits)
    intervals = intervals and not any(fit.withheld.any() for fit in fits)
    own = requests[0]
    shape = len(own.profiles.complete), len(own.times)
    event_times = sum(len(fit.baseline.times) for fit in fits)
    width = event_times + errors.subject_count() if intervals else event_times
    _check_work(shape[0] * (shape[1] if intervals else 1), width)

    # Each cause's position of the first cause's complete profiles; NaN where it lacks a covariate.
    places = np.array(
        [
            r.profiles.spread(np.arange(len(r.profiles.complete), dtype=float))[
                own.profiles.complete
            ]
            for r in requests
        ]
    )
    known = np.flatnonzero(~np.isnan(places).any(axis=0))
    causes = [
        _Cause(fit, request, at[known].astype(np.intp))
        for fit, request, at in zip(fits, requests, places, strict=True)
    ]
    start, stop = (ends.reshape(shape)[known] for ends in (own.start, own.stop))
    risk, se = np.full((2, *shape), np.nan)
    for members in _sharing_strata(causes):
        grid = _Grid(causes, members[0])
        for chunk in _chunks(members, width):
            first, last = grid.windows(start[chunk], stop[chunk])
            curves = _Curves(grid.hazards(chunk, first))
            risk[known[chunk]] = np.take_along_axis(curves.risk, last, axis=1)
            for pairs in _chunks(np.arange(last.size * intervals), width):
                rows, columns = np.divmod(pairs, shape[1])
                slopes = curves.slopes(rows, last[rows, columns])
                variance = errors.variance(grid.derivatives(slopes, chunk[rows]))
                se[known[chunk[rows]], columns] = np.sqrt(np.maximum(variance, 0.0))
    withheld = np.logical_or.reduce([cause.withheld for cause in causes])
    risk[known] = np.where(withheld, np.nan, np.minimum(risk[known], 1.0))
    return risk.ravel(), np.where(np.isnan(risk), np.nan, se).ravel()


def _check_work(estimates: int, width: int) -> None:
    if estimates * width > MAX_WORK:
        raise ValueError(
            f"{estimates:,} competing-risk estimates, each a sum of {width:,} terms, is past the "
            f"limit of {MAX_WORK:,} terms. Ask for fewer at once, or give intervals=False."
        )


def _chunks(items: Ints, width: int) -> Iterator[Ints]:
    step = max(1, _CHUNK_CELLS // width)
    return (items[start : start + step] for start in range(0, len(items), step))


class _Cause:
    """One fit's view of the profiles."""

    def __init__(self, fit: SurvivalResults, request: RiskRequest, places: Ints) -> None:
        self.baseline, covariates = fit.baseline, request.profiles.covariates
        log_relative = self.baseline.log_relative_hazard(covariates, fit.params)[places]
        self.relative = np.exp(np.minimum(log_relative, _CERTAIN))
        self.deviations = covariates.exog[places] - self.baseline.center
        self.strata = 0 * places if covariates.strata is None else covariates.strata.codes[places]
        self.withheld = request.withheld.reshape(-1, len(request.times))[places]


def _sharing_strata(causes: list[_Cause]) -> list[Ints]:
    """Group the profiles that have the same baseline for every cause."""
    codes = 0 * causes[0].strata
    for cause in causes:
        codes = pd.factorize(codes * len(cause.baseline.observed) + cause.strata)[0]
    return np.split(np.argsort(codes), np.cumsum(np.bincount(codes)))[:-1]


class _Grid:
    """All the causes' event times in the strata of one profile."""

    def __init__(self, causes: list[_Cause], profile: int) -> None:
        self.causes = causes
        self.slots = [
            slice(*np.searchsorted(c.baseline.slot_strata, c.strata[profile] + np.arange(2)))
            for c in causes
        ]
        times = [c.baseline.times[own] for c, own in zip(causes, self.slots, strict=True)]
        # Time 0 keeps the grid from being empty in strata with no event.
        merged = merge_rounding(np.concatenate([*times, [0.0]]))
        self.times, places = np.unique(merged, return_inverse=True)
        self.places = np.split(places, np.cumsum([len(own) for own in times]))[:-1]
        self.jumps = np.array(
            [
                np.bincount(at, cause.baseline.jumps[own], len(self.times))
                for cause, own, at in zip(causes, self.slots, self.places, strict=True)
            ]
        )

    def windows(self, start: Floats, stop: Floats) -> tuple[Ints, Ints]:
        """Return each profile's first grid point, and how many there are up to each of its times."""
        unstratified = np.zeros(len(self.times), dtype=np.intp)
        grid = replace(self.causes[0].baseline, times=self.times, slot_strata=unstratified)
        windows = grid.windows(start.ravel(), stop.ravel(), None)
        return windows.first.reshape(start.shape)[:, 0], windows.last.reshape(start.shape)

    def hazards(self, profiles: Ints, first: Ints) -> Floats:
        """Return the jumps by cause, profile and grid point; 0 before each profile's start."""
        relative = np.array([cause.relative[profiles] for cause in self.causes])
        begun = np.arange(len(self.times)) >= first[:, None]
        return relative[:, :, None] * self.jumps[:, None, :] * begun

    def derivatives(self, slopes: Floats, profiles: Ints) -> list[tuple[Floats, Floats]]:
        """Turn slopes on the grid into each fit's, in its log jumps and at fixed jumps in params."""
        parts = []
        for i, cause in enumerate(self.causes):
            own, at = self.slots[i], self.places[i]
            by_slot = np.zeros((len(profiles), len(cause.baseline.times)))
            by_slot[:, own] = slopes[i][:, at] * (cause.baseline.jumps[own] / self.jumps[i, at])
            parts.append((by_slot, by_slot.sum(axis=1)[:, None] * cause.deviations[profiles]))
        return parts


class _Curves:
    """The risk curves of some profiles. ``risk[:, k]`` is the risk after k grid points."""

    def __init__(self, hazards: Floats) -> None:
        self.hazards, self.total = hazards, hazards.sum(axis=0)
        self.survival = np.ones_like(self.total)
        np.exp(-np.cumsum(self.total[:, :-1], axis=1), out=self.survival[:, 1:])
        self.divisor = np.maximum(self.total, np.finfo(np.float64).tiny)
        self.leaving = -np.expm1(-self.total)
        self.steps = self.survival * self.leaving * (hazards[0] / self.divisor)
        self.risk = np.zeros((len(self.total), self.total.shape[1] + 1))
        np.cumsum(self.steps, axis=1, out=self.risk[:, 1:])

    def slopes(self, rows: Ints, last: Ints) -> Floats:
        """Return the derivative of each ``risk[rows, last]`` in each cause's log jumps."""
        total, divisor, hazards = self.total[rows], self.divisor[rows], self.hazards[:, rows]
        bend = np.exp(-total) - self.leaving[rows] / divisor
        later = self.risk[rows, last][:, None] - self.risk[rows, 1:]
        slopes = hazards * (self.survival[rows] * (hazards[0] / divisor) * bend - later)
        slopes[0] += self.steps[rows]
        return slopes * (np.arange(total.shape[1]) < last[:, None])
