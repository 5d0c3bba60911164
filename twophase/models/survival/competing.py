"""Absolute risk under competing events, from a proportional-hazards fit for each cause.

At each event time, let a be the profile's jump in the cause's own hazard and h the sum of all the
causes' jumps. The risk grows by S (1 - exp(-h)) a / h, where S = exp(-sum of the earlier h). With
no competing event this is 1 - exp(-H), and the causes' risks never add up to more than 1.

A profile's risk depends on it only through each cause's relative hazard. So do the *moments* that
its variance is made of, and for many profiles they are interpolated.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np
import pandas as pd

from twophase._inputs.times import merge_rounding
from twophase._numerics.arrays import Floats, Ints
from twophase._numerics.chebyshev import ChebyshevBox
from twophase.models.survival.hazard_fit import HazardFit
from twophase.models.survival.joint_errors import JointErrors
from twophase.models.survival.request import RiskRequest

MAX_WORK = 20_000_000_000  # estimates times the event times, or subjects, that each one sums over
_CHUNK_CELLS = 2**18
_WIDEST = 5.0  # the half-width of log relative hazards past which small risks would lose digits
_CERTAIN = 600.0  # a log relative hazard past which nothing changes but the risk of overflow


def competing_risks(
    fits: Sequence[HazardFit], requests: Sequence[RiskRequest], intervals: bool
) -> tuple[Floats, Floats]:
    """Return the first cause's risk and its standard error, for the first request's estimates."""
    intervals = intervals and not any(fit.withheld.any() for fit in fits)
    if intervals and any(fit.is_pooled for fit in fits):
        risk = competing_risks(fits, requests, False)[0]
        return risk, risk * _pooled_error(fits, requests)
    errors = JointErrors(fits)
    own = requests[0]
    shape = len(own.profiles.complete), len(own.times)
    event_times = sum(len(fit.baseline.times) for fit in fits)
    width = event_times + errors.subject_count() if intervals else event_times

    # Each cause's position of the first cause's complete profiles; NaN where it lacks a covariate.
    places = np.array(
        [
            r.profiles.for_every_row(np.arange(len(r.profiles.complete), dtype=float))[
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
    log_relative = np.array([cause.log_relative for cause in causes])
    groups = [(own, _box(log_relative[:, own], start[own])) for own in _sharing_strata(causes)]
    computed = sum(len(own) if box is None else box.size for own, box in groups)
    _check_work(computed * (shape[1] if intervals else 1), width)
    for members, box in groups:
        grid = _Grid(causes, members[0], errors if intervals else None, width)
        if box is None:
            for chunk in _chunks(members, width):
                moments = grid.moments(log_relative[:, chunk], start[chunk], stop[chunk])
                risk[known[chunk]], se[known[chunk]] = grid.estimates(moments, chunk)
            continue
        nodes, alike = box.nodes(), np.repeat(members[0], box.size)
        at_nodes = np.concatenate(
            [
                grid.moments(nodes[:, some], start[alike[some]], stop[alike[some]])
                for some in _chunks(np.arange(box.size), width)
            ]
        )
        for chunk in _chunks(members, max(box.size, at_nodes[0].size)):
            moments = np.tensordot(box.weights(log_relative[:, chunk]), at_nodes, 1)
            risk[known[chunk]], se[known[chunk]] = grid.estimates(moments, chunk)
    withheld = np.logical_or.reduce([cause.withheld for cause in causes])
    risk[known] = np.where(withheld, np.nan, risk[known].clip(0, 1))
    return risk.ravel(), np.where(np.isnan(risk), np.nan, se).ravel()


def _pooled_error(fits: Sequence[HazardFit], requests: Sequence[RiskRequest]) -> Floats:
    """Return the error of each log risk by Rubin's rules, with the causes' imputations in pairs."""
    completed = zip(*(fit.completed_fits() for fit in fits), strict=False)
    count, (within, total, squares) = 0, np.zeros((3, len(requests[0].start)))
    for own in completed:
        risk, se = competing_risks(own, requests, True)
        risk = np.where(risk == 0, 1.0, risk)
        count, within = count + 1, within + (se / risk) ** 2
        total, squares = total + np.log(risk), squares + np.log(risk) ** 2
    between = np.maximum(squares - total**2 / count, 0.0) / (count - 1)
    return np.asarray(np.sqrt(within / count + (1 + 1 / count) * between))


def _box(log_relative: Floats, start: Floats) -> ChebyshevBox | None:
    """Return the grid to interpolate these profiles from, if that saves time."""
    if np.ptp(start) > 0 or not (np.ptp(log_relative, axis=1) < 2 * _WIDEST).all():
        return None
    box = ChebyshevBox(log_relative)
    return box if 2 * box.size < len(start) else None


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

    def __init__(self, fit: HazardFit, request: RiskRequest, places: Ints) -> None:
        self.baseline, covariates = fit.baseline, request.profiles.covariates
        log_relative = self.baseline.log_relative_hazard(covariates, fit.params)[places]
        self.log_relative = np.minimum(log_relative, _CERTAIN)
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
    """All the causes' event times in the strata of one profile. No ``errors`` means risks alone."""

    def __init__(
        self, causes: list[_Cause], profile: int, errors: JointErrors | None, width: int
    ) -> None:
        self.causes, self.errors, self.width = causes, errors, width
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

    def _windows(self, start: Floats, stop: Floats) -> tuple[Ints, Ints]:
        """Return each profile's first grid point, and how many there are up to each of its times."""
        unstratified = np.zeros(len(self.times), dtype=np.intp)
        grid = replace(self.causes[0].baseline, times=self.times, slot_strata=unstratified)
        windows = grid.windows(start.ravel(), stop.ravel(), None)
        return windows.first.reshape(start.shape)[:, 0], windows.last.reshape(start.shape)

    def moments(self, log_relative: Floats, start: Floats, stop: Floats) -> Floats:
        """Return a vector for each profile and time.

        It holds the risk; its variance from the jumps; its slope in each log relative hazard; and
        the covariance of the jumps' part with every coefficient.
        """
        first, last = self._windows(start, stop)
        begun = np.arange(len(self.times)) >= first[:, None]
        curves = _Curves(np.exp(log_relative)[:, :, None] * self.jumps[:, None, :] * begun)
        risk = np.take_along_axis(curves.risk, last, axis=1)
        if self.errors is None:
            return risk[:, :, None]
        parts = []
        for pairs in _chunks(np.arange(last.size), self.width):
            slopes = curves.slopes(pairs // last.shape[1], last.ravel()[pairs])
            variance, covariance = self.errors.moments(self._by_slot(slopes))
            parts.append(np.c_[risk.ravel()[pairs], variance, slopes.sum(axis=2).T, covariance])
        return np.concatenate(parts).reshape(*last.shape, -1)

    def _by_slot(self, slopes: Floats) -> list[Floats]:
        """Turn slopes on the grid into each fit's, in its own log jumps."""
        parts = []
        for i, cause in enumerate(self.causes):
            own, at = self.slots[i], self.places[i]
            parts.append(np.zeros((slopes.shape[1], len(cause.baseline.times))))
            parts[i][:, own] = slopes[i][:, at] * (cause.baseline.jumps[own] / self.jumps[i, at])
        return parts

    def estimates(self, moments: Floats, profiles: Ints) -> tuple[Floats, Floats | float]:
        """Return the profiles' risks and standard errors from their ``moments``."""
        if self.errors is None:
            return moments[..., 0], np.nan
        by_params = np.concatenate(
            [
                moments[..., 2 + i, None] * cause.deviations[profiles, None]
                for i, cause in enumerate(self.causes)
            ],
            axis=2,
        )
        applied = (
            2 * moments[..., 2 + len(self.causes) :] + by_params @ self.errors.params_covariance
        )
        variance = moments[..., 1] + (applied * by_params).sum(axis=2)
        return moments[..., 0], np.sqrt(np.maximum(variance, 0.0))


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
