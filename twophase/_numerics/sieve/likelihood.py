"""The sieve log-likelihood, with its score and observed information.

With f_i the outcome's density, q_ik = exp(tilt_ik) sum_j B_ij p_kj, and k_i the support point of a
measured subject, the log-likelihood is

    sum_measured [log f_i(k_i) + tilt_i(k_i) + sum_j B_ij log p_(k_i)j]
        + sum_unmeasured log sum_k f_i(k) q_ik - sum_all log sum_k q_ik.

The information is Louis's: the complete-data information less the variance of the complete-data
score given what was observed.

The parameters are, in order: the coefficients, the tilt's coefficients, the log residual standard
deviation of a linear outcome (together the *dense* ones); the log jumps of a baseline hazard; and
the cells' log masses.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial

import numpy as np
from scipy import sparse
from scipy.special import softmax

from twophase._numerics.arrays import Floats, Ints, group_sums
from twophase._numerics.sieve import mixture
from twophase._numerics.sieve.hazard import HazardInformation
from twophase._numerics.sieve.masses import Cells, MassDirections, mass_directions
from twophase._numerics.sieve.nodes import Nodes, choose_nodes, spread_subjects
from twophase._numerics.sieve.outcomes import Density, Linear, ProportionalHazards
from twophase._numerics.sieve.problem import SieveProblem
from twophase._numerics.sieve.step import SievePoint

_BLOCK_SUBJECTS = 1000  # so that a block's arrays stay in the processor's cache
_BEST_ACCURACY = 1e-12
# A ridge on the standardised tilt keeps it finite where the cheap data determine a binary marker.
TILT_PRECISION = 1e-2


@dataclass(frozen=True)
class State:
    """The parameters in the form that the sums over subjects use."""

    slopes: Floats  # features by subjects; the first feature is the constant
    tilt_slopes: Floats
    nuisance: Floats
    masses: Floats


class SieveLikelihood:
    """The likelihood of a problem whose columns have the coefficients ``to_terms @ parameters``.

    The problem's first feature must be the constant one.
    """

    def __init__(self, problem: SieveProblem, to_terms: Floats) -> None:
        self.problem = problem
        columns, tilt, outcome = problem.columns, problem.tilt, problem.outcome
        self.measured = np.flatnonzero(problem.point >= 0)
        self.cells = Cells.occupied(problem.basis, problem.point)
        self.grid = outcome.grid if isinstance(outcome, ProportionalHazards) else None
        self.has_sigma = isinstance(outcome, Linear)
        self.nodes: Nodes | None = None

        self.coefficients = slice(0, to_terms.shape[1])
        self.tilt = slice(self.coefficients.stop, self.coefficients.stop + len(tilt))
        self.dense = slice(0, self.tilt.stop + self.has_sigma)
        times = 0 if self.grid is None else len(self.grid.events)
        self.hazard = slice(self.dense.stop, self.dense.stop + times)
        self.log_masses = slice(self.hazard.stop, self.hazard.stop + len(self.cells.counts))

        self._tilt_terms = slice(len(columns), len(columns) + len(tilt))
        self._to_terms = np.zeros((self._tilt_terms.stop + 1, self.dense.stop))
        self._to_terms[: len(columns), self.coefficients] = to_terms
        extra = np.arange(len(tilt) + self.has_sigma)
        self._to_terms[len(columns) + extra, self.tilt.start + extra] = 1.0
        self._features = np.vstack([columns.features, tilt.features])
        self._channel_of = np.concatenate(
            [columns.feature_of, len(columns.features) + tilt.feature_of]
        )

        points = problem.point[self.measured]
        self._incidence = None if self.grid is None else self.grid.incidence()
        self._measured_block = self._block(self.measured, columns.at(self.measured, points))
        self._measured_columns = self._to_terms[: len(columns)].T @ self._measured_block.multiples
        self._measured_tilt = tilt.at(self.measured, points).sum(axis=1)
        multiples = np.vstack([columns.cheap, tilt.cheap])
        self._blocks = [self._block(run, multiples[:, run]) for run in self._unmeasured_runs()]
        functions, values = problem.basis.functions.ravel(), problem.basis.values.ravel()
        self._function_sizes = np.bincount(functions + 1, values)[1:]
        self._probe_factors = np.empty((0, 0))

    def state(self, params: Floats) -> State:
        """Unpack the parameters."""
        terms = self._to_terms @ params[self.dense]
        slopes = self.problem.columns.slopes(terms[: self._tilt_terms.start])
        slopes[0] += self.problem.offset
        if self.grid is None:
            nuisance = np.full(len(self.problem.point), terms[-1])
        else:
            nuisance = self.grid.exposure(np.exp(params[self.hazard]))
        tilt_slopes = self.problem.tilt.slopes(params[self.tilt])
        return State(slopes, tilt_slopes, nuisance, self.cells.normalise(params[self.log_masses]))

    def integrand(self, state: State, subjects: Ints, points: Ints) -> tuple[Density, Floats]:
        """Return the outcome's density, and its log plus the tilt, at support points (rows)."""
        problem = self.problem
        predictor = problem.columns.features[:, points].T @ state.slopes[:, subjects]
        density = problem.outcome.density(predictor, subjects, state.nuisance)
        if not len(problem.tilt):
            return density, density.log
        return density, density.log + self.tilt_at(state, subjects, points)

    def evaluate(self, params: Floats, accuracy: float) -> SievePoint:
        """Evaluate with the subjects' integrals correct to a relative ``accuracy``."""
        point = self._evaluate(params, accuracy)
        if np.isnan(point.value) and accuracy > _BEST_ACCURACY:
            # Interpolation weights have both signs, so coarse ones can make an integral negative.
            return self.evaluate(params, accuracy * 1e-3)
        return point

    def _evaluate(self, params: Floats, accuracy: float) -> SievePoint:
        problem, cells, state = self.problem, self.cells, self.state(params)
        pooled = self.pooled_masses(state)
        pooled = np.maximum(pooled / pooled.sum(), 1e-200)
        self.nodes = choose_nodes(partial(self._probes, state), pooled, accuracy, self.nodes)
        points = self.nodes.points
        masses = mass_directions(cells, state.masses, self.nodes)
        terms, subjects = self._tilt_terms.stop, len(problem.point)
        size = terms + 1 + sum(len(each.place) for each in masses)
        sums = mixture.Sums(
            value=float(cells.counts @ np.log(state.masses)),
            score=np.zeros(terms),
            information=np.zeros((size, size)),
            node_weights=np.zeros((len(masses), len(points))),
            nuisance_score=np.zeros(subjects),
            nuisance_missing=np.zeros(subjects),
            hazard_cross=np.zeros((self.hazard.stop - self.hazard.start, size)),
        )
        predictor = params[self.dense] @ self._measured_columns + problem.offset[self.measured]
        density = problem.outcome.density(predictor[None], self.measured, state.nuisance)
        mixture.add_measured(sums, self._measured_block, density)
        channels = mixture.Channels(self._features[:, points], len(state.slopes), self._channel_of)
        for block in self._blocks:
            integrand = self.integrand(state, block.subjects, points)
            mixture.add_unmeasured(sums, block, channels, masses, *integrand)
        if len(problem.tilt):
            tilt, own = params[self.tilt], self._tilt_terms
            sums.value += (self._measured_tilt - TILT_PRECISION * tilt / 2) @ tilt
            sums.score[own] += self._measured_tilt - TILT_PRECISION * tilt
            sums.information[own, own] += TILT_PRECISION * np.eye(len(tilt))
            for start in range(0, subjects, 2 * _BLOCK_SUBJECTS):
                run = slice(start, start + 2 * _BLOCK_SUBJECTS)
                values = self.tilt_at(state, run, points)
                mixture.add_normaliser(
                    sums, problem.tilt.cheap[:, run], channels, masses[0], values
                )
        return self._point(sums, params, state, masses)

    def pooled_masses(self, state: State) -> Floats:
        """Return the masses before any tilt, added up over the basis functions."""
        cells, size = self.cells, self.cells.point.max() + 1
        return group_sums(cells.point, state.masses * self._function_sizes[cells.function], size)

    def expected_counts(self, params: Floats) -> Floats:
        """Return the number of the cohort's subjects that are expected at each support point."""
        state = self.state(params)
        pooled = self.pooled_masses(state)
        if not len(self.problem.tilt):
            return pooled
        counts, points = np.zeros(len(pooled)), np.arange(len(pooled))
        for start in range(0, len(self.problem.point), _BLOCK_SUBJECTS):
            tilt = self.tilt_at(state, slice(start, start + _BLOCK_SUBJECTS), points)
            counts += softmax(tilt + np.log(pooled)[:, None], axis=0).sum(axis=1)
        return counts

    def tilt_at(self, state: State, subjects: Ints | slice, points: Ints) -> Floats:
        """Return the tilt at support points (rows)."""
        return np.dot(self.problem.tilt.features[:, points].T, state.tilt_slopes[:, subjects])

    def _unmeasured_runs(self) -> Iterator[Ints]:
        """Yield runs of subjects with the same basis functions and neighbouring exit times."""
        subjects = np.flatnonzero(self.problem.point < 0)
        functions = self.problem.basis.functions[:, subjects]
        order = np.lexsort(
            functions if self.grid is None else [self.grid.intervals.last[subjects], *functions]
        )
        changes = np.flatnonzero(np.diff(functions[:, order], axis=1).any(axis=0)) + 1
        for group in np.split(subjects[order], changes):
            if group.size:
                yield from np.array_split(group, -(-len(group) // _BLOCK_SUBJECTS))

    def _block(self, subjects: Ints, multiples: Floats) -> mixture.Block:
        basis, times, incidence = self.problem.basis, np.empty(0, dtype=np.intp), None
        if self._incidence is not None:
            own = self._incidence[:, subjects]
            times, rows = np.unique(own.indices, return_inverse=True)
            shape = (len(times), len(subjects))
            incidence = sparse.csc_array((own.data, rows, own.indptr), shape=shape)
        used = basis.functions[:, subjects[0]] >= 0
        functions, values = basis.functions[used, subjects[0]], basis.values[:, subjects][used]
        multiples = np.ascontiguousarray(multiples)
        return mixture.Block(subjects, multiples, functions, values, times, incidence)

    def _probes(self, state: State, count: int) -> Floats:
        """Return integrands of subjects across the cohort, times quadratics in the features.

        The quadratics put the integrands' first two derivatives in the span of the rows.
        """
        problem = self.problem
        everyone, points = np.arange(len(problem.point)), np.arange(self._features.shape[1])
        residual = problem.outcome.density(state.slopes[:1], everyone, state.nuisance).score
        traits = np.vstack([state.slopes[1:], state.tilt_slopes])
        traits = np.vstack([residual, traits[np.ptp(traits, axis=1) > 0]])
        subjects = spread_subjects(traits, count)
        logs = self.integrand(state, subjects, points)[1]
        if len(problem.tilt):
            logs = np.hstack([logs, self.tilt_at(state, subjects[::3], points)])
        if self._probe_factors.shape != logs.shape:
            mix = np.random.default_rng(0).normal(size=(2, len(self._features), logs.shape[1]))
            self._probe_factors = (self._features.T @ mix[0]) * (self._features.T @ mix[1])
        return np.asarray((np.exp(logs - logs.max(axis=0)) * self._probe_factors).T)

    def _point(
        self, sums: mixture.Sums, params: Floats, state: State, masses: list[MassDirections]
    ) -> SievePoint:
        """Move the sums from terms to parameters, and add what no single subject contributes."""
        cells, terms = self.cells, len(self._to_terms)
        information = np.tril(sums.information) + np.tril(sums.information, -1).T

        def to_parameters(matrix: Floats) -> Floats:
            return np.hstack([matrix[:, :terms] @ self._to_terms, matrix[:, terms:]])

        expected = cells.counts + np.concatenate(
            [each.to_nodes @ row for each, row in zip(masses, sums.node_weights, strict=True)]
        )
        mass_score = expected - state.masses * cells.totals(expected)
        dense_score = np.append(sums.score, sums.nuisance_score.sum()) @ self._to_terms
        hazard_score, hazard, jumps = np.empty(0), None, np.exp(params[self.hazard])
        if self.grid is not None:
            fitted = jumps * self.grid.at_risk(-sums.nuisance_score)
            sums.value += float(self.grid.events @ params[self.hazard])
            hazard_score = self.grid.events - fitted
            # The two counts agree at the maximum, and their mean gives the better step before it.
            complete = (self.grid.events + fitted) / 2 / jumps**2
            hazard = HazardInformation.build(
                self.grid, self._incidence, complete, sums.nuisance_missing
            )
        return SievePoint(
            value=sums.value,
            score=np.concatenate([dense_score, hazard_score, mass_score]),
            information=to_parameters(to_parameters(information).T),
            cells=cells,
            masses=state.masses,
            reduced=masses,
            grid=self.grid,
            jumps=jumps,
            hazard=hazard,
            hazard_cross=to_parameters(sums.hazard_cross),
            measured_columns=self._measured_columns,
        )
