"""The Newton driver that every likelihood is maximised with."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Generic, Protocol, TypeVar, cast

import numpy as np
from scipy.linalg import lapack

from twophase._numerics.arrays import Bools, Floats

_MAX_HALVINGS = 40
_NEGLIGIBLE_EIGENVALUE = 1e-13
_DIVERGING_STEP = 1e-3
_FAR_OUT = 20.0
_COLLAPSE = 1e9


class LocalModel(Protocol):
    """An objective at one point: its value, its gradient, and the step that it proposes."""

    @property
    def value(self) -> float:
        """The objective; not finite where it cannot be evaluated."""

    @property
    def score(self) -> Floats:
        """The gradient."""

    def step(self) -> Floats:
        """Return the score premultiplied by the inverse information, or an approximation of it."""


@dataclass(frozen=True)
class Quadratic:
    """A log-likelihood at one point, with its score (p) and dense information (p-by-p)."""

    value: float
    score: Floats
    information: Floats

    def step(self) -> Floats:
        """Return Newton's step."""
        return solve_information(self.information, self.score)


Local = TypeVar("Local", bound=LocalModel)


@dataclass(frozen=True)
class Maximum(Generic[Local]):
    """Where the driver stopped, the objective there, and the step that it would have taken next."""

    params: Floats
    at: Local
    remaining_step: Floats
    iterations: int
    converged: bool

    @property
    def diverging(self) -> Bools:
        """Flag the parameters that run to infinity, given covariates scaled to unit spread.

        A monotone likelihood flattens, so the decrement vanishes while the steps stay large.
        """
        stopped_far_out = np.abs(self.params) > _FAR_OUT
        return (np.abs(self.remaining_step) > _DIVERGING_STEP) & (self.converged | stopped_far_out)


def solve_information(information: Floats, right: Floats) -> Floats:
    """Solve with a symmetric matrix; where it is not positive definite, keep the direction uphill."""
    if not information.size:
        return np.zeros_like(right)
    _, solution, failed = lapack.dposv(information, right)
    if not failed:
        return np.asarray(solution)
    eigenvalues, vectors = np.linalg.eigh(information)
    sizes = np.abs(eigenvalues)
    sizes = np.maximum(sizes, _NEGLIGIBLE_EIGENVALUE * (sizes.max() or 1.0))
    return np.asarray((vectors / sizes) @ (vectors.T @ right))


def invert_information(information: Floats) -> Floats:
    """Invert an information matrix."""
    inverse = solve_information(information, np.eye(len(information)))
    return (inverse + inverse.T) / 2


def collapsed(information: Floats, reference: Floats) -> Bools:
    """Flag the parameters that have all but lost the information that they had at ``reference``.

    One long step along a monotone likelihood can land where the score rounds to zero, which leaves
    ``Maximum.diverging`` no step to see.
    """
    variances, before = (
        invert_information(matrix).diagonal() for matrix in (information, reference)
    )
    return np.asarray(variances > _COLLAPSE * before)


def maximize(
    objective: Callable[[Floats], Local],
    start: Floats,
    *,
    maxiter: int = 100,
    tol: float = 1e-9,
    max_step: float = np.inf,
) -> Maximum[Local]:
    """Maximise by Newton's method with step halving.

    Convergence is judged on the Newton decrement, score' step, which is the squared distance to
    the maximum in standard errors. One more step follows the first decrement below ``tol``,
    unless that decrement is already ten thousand times smaller and the step short. No step moves a
    parameter by more than ``max_step``, in units of what its column adds to the others; that needs
    the objective to give its ``information``.
    """
    params = np.array(start, dtype=np.float64)
    with np.errstate(all="ignore"):  # a trial point may overflow; it is then rejected
        current = objective(params)
        if not _is_finite(current):
            raise ValueError("The likelihood is not finite at the starting values.")
        was_close = False
        first = cast(Quadratic, current).information if max_step < np.inf else None
        for iteration in range(maxiter + 1):
            step = current.step()
            decrement = float(current.score @ step)
            close = abs(decrement) < tol
            longest = np.abs(step).max(initial=0.0)
            is_negligible = abs(decrement) < tol * 1e-4 and longest <= _DIVERGING_STEP
            if close and (was_close or is_negligible):
                return Maximum(params, current, step, iteration, converged=True)
            was_close = close
            if iteration == maxiter:
                break
            length = 1.0
            if first is not None and longest > max_step:
                length = min(1.0, max_step / np.abs(step / inflation(first)).max())
            accepted = line_search(objective, params, current.value, length * step)
            if accepted is None:
                break
            params, current = accepted
    return Maximum(params, current, step, iteration, converged=close)


def inflation(information: Floats) -> Floats:
    """Return the roots of the variance inflation factors.

    Columns such as a year and its square have huge coefficients that all but cancel.
    """
    factors = invert_information(information).diagonal() * information.diagonal()
    return np.asarray(np.sqrt(np.maximum(factors, 1.0)))


def _is_finite(local: LocalModel) -> bool:
    return bool(np.isfinite(local.value) and np.isfinite(local.score).all())


def line_search(
    objective: Callable[[Floats], Local], params: Floats, value: float, step: Floats
) -> tuple[Floats, Local] | None:
    """Halve a step until it is no worse than ``value``; None if it never is."""
    rounding = 1e-12 * (1.0 + abs(value))
    for _ in range(_MAX_HALVINGS):
        trial = objective(params + step)
        if _is_finite(trial) and trial.value >= value - rounding:
            return params + step, trial
        step = step / 2
    return None
