"""Each subject's influence on the estimates of a sieve fit.

It is the subject's score in every parameter times a column of the covariance, and so the derivative
of the subject's log-likelihood along that column.
"""

from __future__ import annotations

import numpy as np

from twophase._numerics.arrays import Floats, group_sums
from twophase._numerics.sieve.fit import SieveFit
from twophase._numerics.sieve.likelihood import SieveLikelihood

_STEP = 1e-3  # in standard errors
_CHUNK_CELLS = 500_000


def influence(fit: SieveFit, by_params: Floats, by_slot: Floats | None = None) -> Floats:
    """Return the subjects' influence on m estimates, given their slopes in coefficients and log jumps."""
    likelihood, point = fit.sieve.likelihood, fit.maximum.at
    dense, cumulative, directions = point.covariance_root()
    root_counts, grid = np.sqrt(likelihood.cells.counts), likelihood.grid
    values = np.zeros((len(by_params), len(likelihood.problem.point)))
    for number, loadings in enumerate(
        by_params @ fit.sieve.to_params @ dense[likelihood.coefficients]
    ):
        variance, log_jumps, own = 0.0, np.empty(0), np.zeros(len(cumulative))
        if by_slot is not None and grid is not None and point.hazard is not None:
            on_jumps = by_slot[number] / point.jumps
            slopes = on_jumps - grid.following(on_jumps)
            own = point.hazard.solve(slopes[:, None])[:, 0]
            loadings, variance = loadings + slopes @ cumulative, float(slopes @ own)
        if (error := np.sqrt(variance + loadings @ loadings)) == 0:
            continue
        if grid is not None:
            log_jumps = grid.difference(cumulative @ loadings + own) / point.jumps
        masses = [each.directions @ (directions[each.place] @ loadings) for each in point.reduced]
        column = np.concatenate([dense @ loadings, log_jumps, np.concatenate(masses) / root_counts])
        shift = _STEP * column / error
        above, below = (_by_subject(likelihood, fit.maximum.params + s) for s in (shift, -shift))
        values[number] = error * (above - below) / (2 * _STEP)
    return values.T


def _by_subject(likelihood: SieveLikelihood, params: Floats) -> Floats:
    """Return each subject's log-likelihood."""
    problem, cells, nodes = likelihood.problem, likelihood.cells, likelihood.nodes
    assert nodes is not None
    basis, state, measured = problem.basis, likelihood.state(params), likelihood.measured
    to_nodes = state.masses[:, None] * nodes.interpolation_at(cells.point)
    node_masses = group_sums(cells.function, to_nodes, basis.size)
    subjects = np.arange(len(problem.point))
    values, normalisers = np.zeros((2, len(subjects)))
    for run in np.array_split(subjects, -(-len(subjects) * len(nodes.points) // _CHUNK_CELLS)):
        prior = np.einsum("mnr,mn->rn", node_masses[basis.functions[:, run]], basis.values[:, run])
        values[run] = _log_integral(likelihood.integrand(state, run, nodes.points)[1], prior)
        normalisers[run] = _log_integral(likelihood.tilt_at(state, run, nodes.points), prior)

    points, size = problem.point[measured], problem.columns.features.shape[1]
    predictor = (problem.columns.features[:, points] * state.slopes[:, measured]).sum(axis=0)
    tilt = (problem.tilt.features[:, points] * state.tilt_slopes[:, measured]).sum(axis=0)
    keys = basis.functions[:, measured] * size + points
    own = np.searchsorted(cells.function * size + cells.point, keys).clip(max=len(cells.point) - 1)
    values[measured] = (
        problem.outcome.density(predictor[None], measured, state.nuisance).log[0]
        + tilt
        + (basis.values[:, measured] * np.log(state.masses[own])).sum(axis=0)
    )
    if likelihood.grid is not None:
        values += (
            problem.outcome.response * params[likelihood.hazard][likelihood.grid.intervals.last - 1]
        )
    return values - normalisers


def _log_integral(logs: Floats, prior: Floats) -> Floats:
    top = logs.max(axis=0)
    return np.asarray(top + np.log((np.exp(logs - top) * prior).sum(axis=0)))
