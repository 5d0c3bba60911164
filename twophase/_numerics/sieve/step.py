"""Newton's step and the covariance, by eliminating the baseline hazard and most of the masses."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from twophase._numerics.arrays import Floats
from twophase._numerics.newton import solve_information
from twophase._numerics.sieve.hazard import HazardGrid, HazardInformation
from twophase._numerics.sieve.masses import Cells, MassDirections

_MAX_PREDICTOR_CHANGE = 1.5  # root mean square
_MAX_LOG_CHANGE = 10.0
_SINGULAR = 1e-11  # keeps a monotone likelihood's covariance finite


@dataclass(frozen=True)
class SievePoint:
    """The likelihood at one point.

    ``information`` covers the dense parameters and then the mass directions, and leaves out the
    measured subjects' information on the masses. ``hazard_cross`` has the same columns, and a row
    for each cumulative hazard.
    """

    value: float
    score: Floats
    information: Floats
    cells: Cells
    masses: Floats
    reduced: list[MassDirections]
    grid: HazardGrid | None
    jumps: Floats
    hazard: HazardInformation | None
    hazard_cross: Floats
    measured_columns: Floats  # dense parameters by measured subjects
    held: tuple[int, ...] = ()  # coefficients that a step leaves as they are

    @property
    def _dense(self) -> int:
        return len(self.measured_columns)

    def step(self) -> Floats:
        """Return Newton's step, shortened if it would leave the region where it can be trusted."""
        cells, dense, spans = self.cells, self._dense, self.cells.spans
        root, mass_score = np.sqrt(cells.counts), self.score[-len(cells.counts) :]
        scaled = cells.tangent(self.masses, mass_score / root)
        along = [e.directions.T @ scaled[s] for e, s in zip(self.reduced, spans, strict=True)]
        right = np.concatenate([self.score[:dense], *along])
        # A mass that is too large has more curvature than its count.
        curvature = np.maximum(1.0, 1 - mass_score / cells.counts)
        information = self._with_mass_counts(curvature)

        log_jumps = np.empty(0)
        if self.hazard is None or self.grid is None:
            step = self._solve(information, right)
        else:
            on_jumps = self.score[dense : dense + len(self.jumps)] / self.jumps
            on_cumulative = on_jumps - self.grid.following(on_jumps)
            solved = self.hazard.solve(np.column_stack([self.hazard_cross, on_cumulative]))
            through_hazard = self.hazard_cross.T @ solved
            information -= through_hazard[:, :-1]
            step = self._solve(information, right - through_hazard[:, -1])
            log_jumps = self.grid.difference(solved[:, -1] - solved[:, :-1] @ step) / self.jumps

        for each, span, own in zip(self.reduced, spans, along, strict=True):
            rest = (scaled[span] - each.directions @ own) / curvature[span]
            rest -= each.directions @ (each.directions.T @ rest)
            scaled[span] = rest + each.directions @ step[dense:][each.place]
        logs = np.concatenate([log_jumps, cells.tangent(self.masses, scaled) / root])
        predictor = np.sqrt(np.mean((step[:dense] @ self.measured_columns) ** 2))
        excess = max(1.0, predictor / _MAX_PREDICTOR_CHANGE, np.abs(logs).max() / _MAX_LOG_CHANGE)
        return np.asarray(np.concatenate([step[:dense], logs]) / excess)

    def profiled_information(self) -> tuple[Floats, Floats]:
        """Eliminate the baseline hazard; also return how it falls as the other parameters rise."""
        information = self._with_mass_counts(np.ones(len(self.masses)))
        solved = self.hazard_cross
        if self.hazard is not None:
            solved = self.hazard.solve(self.hazard_cross)
            information -= self.hazard_cross.T @ solved
        return information, solved

    def covariance_root(self) -> tuple[Floats, Floats, Floats]:
        """Factor the covariance at a maximum, the baseline hazard's own part aside.

        Returns the loadings, on independent standard normal variables, of the dense parameters,
        the cumulative hazards and the mass directions. They are NaN if the point is not a maximum.
        """
        information, solved = self.profiled_information()
        information += _SINGULAR * np.eye(len(information))
        try:
            root = np.linalg.inv(np.linalg.cholesky(information)).T
        except np.linalg.LinAlgError:
            root = np.full_like(information, np.nan)
        return root[: self._dense], -solved @ root, root[self._dense :]

    def _solve(self, information: Floats, right: Floats) -> Floats:
        if not self.held:
            return solve_information(information, right)
        step, free = np.zeros(len(right)), np.delete(np.arange(len(right)), self.held)
        step[free] = solve_information(information[np.ix_(free, free)], right[free])
        return step

    def _with_mass_counts(self, curvature: Floats) -> Floats:
        information = self.information.copy()
        masses = information[self._dense :, self._dense :]
        for each, span in zip(self.reduced, self.cells.spans, strict=True):
            own = slice(each.place[0], each.place[-1] + 1)
            masses[own, own] += (each.directions.T * curvature[span]) @ each.directions
        return information
