"""The baseline hazard as a parameter, and its block of the information.

In terms of the cumulative hazard at the event times the block is tridiagonal, except for one entry
for each unmeasured subject who entered late.
"""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property

import numpy as np
from scipy import sparse
from scipy.linalg import lapack

from twophase._numerics.arrays import Bools, Floats, Ints
from twophase._numerics.intervals import Intervals
from twophase._numerics.risk_sets import RiskSets, Slots
from twophase._storage.stored import Stored

_SOLVE_TOLERANCE = 1e-20  # on squared residuals
_MAX_SOLVE_STEPS = 200
_CHUNK_CELLS = 2_000_000


@dataclass(frozen=True)
class HazardGrid:
    """The event times of each stratum, end to end, and the run of them that each subject saw."""

    slots: Slots
    events: Floats  # the count at each time
    intervals: Intervals

    @classmethod
    def build(
        cls, exit: Floats, event: Bools, entry: Floats | None = None, strata: Ints | None = None
    ) -> HazardGrid:
        """Find the event times, leaving the subjects in their order."""
        sets = RiskSets.build(exit, event, entry, strata)
        first, last = np.empty((2, len(exit)), dtype=np.intp)
        first[sets.order], last[sets.order] = sets.intervals.first, sets.intervals.last
        events = sets.sum_events(np.ones(len(sets.events)))
        return cls(sets.slots, events, Intervals(first, last, len(events)))

    @cached_property
    def opens_stratum(self) -> Bools:
        """Whether each time is its stratum's first."""
        return np.diff(self.slots.strata, prepend=-1) != 0

    def exposure(self, jumps: Floats) -> Floats:
        """Sum the jumps over each subject's follow-up."""
        return self.intervals.integrals(jumps, exact=self.intervals.needs_exact(jumps))

    def at_risk(self, values: Floats) -> Floats:
        """Sum the subjects' positive values over each risk set."""
        totals = self.intervals.totals(values)
        if self.intervals.needs_exact(totals):
            return self.intervals.totals(values, exact=True)
        return totals

    def incidence(self) -> sparse.csc_array:
        """Return the derivative of exposure in the strata's cumulative hazards (times by subjects)."""
        return _incidence(self.intervals, self.opens_stratum)

    def difference(self, cumulative: Floats) -> Floats:
        """Turn the strata's cumulative hazards into jumps."""
        return cumulative - np.concatenate([[0.0], cumulative[:-1]]) * ~self.opens_stratum

    def following(self, values: Floats) -> Floats:
        """Return the value at the stratum's next time, or zero after its last."""
        return np.concatenate([(values * ~self.opens_stratum)[1:], [0.0]])


@dataclass(frozen=True)
class HazardInformation(Stored, tag="hazard information"):
    """The information on the cumulative hazards with all other parameters held fixed."""

    diagonal: Floats
    subdiagonal: Floats
    remainder: sparse.csr_array | None  # subtracted from the tridiagonal part

    @classmethod
    def build(
        cls, grid: HazardGrid, incidence: sparse.csc_array, complete: Floats, missing: Floats
    ) -> HazardInformation:
        """Combine the jumps' complete-data information with the subjects' missing information.

        Far from the maximum the difference may not be positive, and the first is then used alone.
        """
        following = grid.following(complete)
        diagonal, subdiagonal = complete + following, -following[:-1]
        if incidence.nnz and incidence.data.min() < 0:
            remainder = sparse.csr_array((incidence * missing) @ incidence.T)
            return cls(diagonal, subdiagonal, remainder)
        observed = cls(diagonal - incidence @ missing, subdiagonal, None)
        return observed if observed._factor()[2] == 0 else cls(diagonal, subdiagonal, None)

    def solve(self, right: Floats) -> Floats:
        """Premultiply a matrix (times by columns) by the inverse."""
        pivots, multipliers, _ = self._factor()

        def solve_tridiagonal(columns: Floats) -> Floats:
            return np.asarray(lapack.dpttrs(pivots, multipliers, columns)[0])

        if self.remainder is None:
            return solve_tridiagonal(right)
        # Conjugate gradients, preconditioned by the tridiagonal part. `image` is that part times
        # `direction`, which the recurrence gives without multiplying.
        solution, residual, image = np.zeros_like(right), right.copy(), right.copy()
        direction = solve_tridiagonal(residual)
        size = initial = np.einsum("tc,tc->c", residual, direction)
        for _ in range(_MAX_SOLVE_STEPS):
            product = image - self.remainder @ direction
            curvature = np.einsum("tc,tc->c", direction, product)
            active = size > _SOLVE_TOLERANCE * initial
            if (curvature[active] <= 0).any():
                return solve_tridiagonal(right)
            if not active.any():
                break
            length = np.divide(size, curvature, out=np.zeros_like(size), where=active)
            solution += length * direction
            residual -= length * product
            smoothed = solve_tridiagonal(residual)
            previous, size = size, np.einsum("tc,tc->c", residual, smoothed)
            carry = np.divide(size, previous, out=np.zeros_like(size), where=active)
            direction, image = smoothed + carry * direction, residual + carry * image
        return solution

    def _factor(self) -> tuple[Floats, Floats, int]:
        # LAPACK's wrapper wants one subdiagonal entry even for a single time.
        subdiagonal = self.subdiagonal if self.subdiagonal.size else np.zeros(1)
        pivots, multipliers, failed = lapack.dpttrf(self.diagonal, subdiagonal)
        return pivots, multipliers, failed


@dataclass(frozen=True)
class HazardEstimate(Stored, tag="hazard estimate"):
    """The fitted baseline hazard, and its covariance with everything else estimated.

    The strata's cumulative hazards have covariance ``inverse(information) + loadings loadings'``,
    and covariance ``loadings coefficient_loadings'`` with the coefficients.
    """

    jumps: Floats
    opens_stratum: Bools
    information: HazardInformation
    loadings: Floats
    coefficient_loadings: Floats

    def window_moments(self, windows: Intervals) -> tuple[Floats, Floats]:
        """Return the variance of each window's hazard, and its covariance with the coefficients."""
        gradient = _incidence(windows, self.opens_stratum)
        by_time, by_window = gradient.tocsr(), gradient.T
        variance = np.zeros(len(windows.first))
        covariance = by_window @ (self.loadings @ self.coefficient_loadings.T)
        ends = np.unique(gradient.indices)
        for times in np.array_split(ends, -(-len(ends) * len(self.jumps) // _CHUNK_CELLS)):
            units = np.zeros((len(self.jumps), len(times)))
            units[times, np.arange(len(times))] = 1.0
            columns = self.information.solve(units) + self.loadings @ self.loadings[times].T
            # A window has one or two ends: pair each end in this chunk with all of its window's.
            own = by_time[times].tocoo()
            pairs = by_window[own.col].tocoo()
            terms = own.data[pairs.row] * pairs.data * columns[pairs.col, own.row[pairs.row]]
            variance += np.bincount(own.col[pairs.row], terms, len(variance))
        return variance, covariance


def _incidence(intervals: Intervals, opens_stratum: Bools) -> sparse.csc_array:
    first, last = intervals.first, intervals.last
    exposed = last > first
    late = exposed & ~np.append(opens_stratum, True)[first]
    present = np.column_stack([late, exposed])
    times = np.column_stack([first, last])[present] - 1
    signs = np.broadcast_to([-1.0, 1.0], present.shape)[present]
    starts = np.concatenate([[0], np.cumsum(present.sum(axis=1))])
    return sparse.csc_array((signs, times, starts), shape=(len(opens_stratum), len(exposed)))
