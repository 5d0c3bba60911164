"""The root of a weighted sum of estimating functions whose derivatives are not known.

Each parameter's step of differencing is the one that changes the rows' values by a set small share,
so neither the accuracy nor the convergence depends on anyone's units.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from twophase._numerics.arrays import Bools, Floats
from twophase._numerics.small_sample import TINY

Equations = Callable[[Floats], Floats]  # from p parameters to the rows' n-by-p values

_CHANGE = 2e-5  # of the rows' spread, at which truncation and rounding are both near 1e-10
_TOLERANCE = 1e-4  # of a step of differencing
_SINGULAR = 1e-8
_TRIES = 20
_MAX_HALVINGS = 30
_ROUGH = 0.2  # by how much a secant over half a standard error may differ from the derivative


@dataclass(frozen=True)
class Linearization:
    """The equations near a point.

    Attributes
    ----------
    values : the rows' values there.
    jacobian : the derivative of their weighted sum, equations by parameters.
    steps : each parameter's step of differencing.
    """

    params: Floats
    values: Floats
    jacobian: Floats
    steps: Floats

    @classmethod
    def at(
        cls, equations: Equations, weights: Floats, params: Floats, steps: Floats | None = None
    ) -> Linearization:
        """Take central differences, trying the given ``steps`` first."""
        values = equations(params)
        spread = np.sqrt(weights @ (values - weights @ values / weights.sum()) ** 2)
        spread[np.ptp(values, axis=0) == 0] = np.inf  # such as one that defines a ratio of others
        plain = 1e-6 * np.maximum(np.abs(params), 1.0)
        jacobian, found = np.zeros((len(params), len(params))), plain.copy()
        for place, unit in enumerate(np.eye(len(params))):
            step = (plain if steps is None else steps)[place]
            for _ in range(_TRIES):
                change = equations(params + step * unit) - equations(params - step * unit)
                size = np.max(np.sqrt(weights @ change**2) / spread) / _CHANGE
                if 0.2 < size < 5 or (size == 0 and change.any()):
                    jacobian[:, place], found[place] = weights @ change / (2 * step), step
                    break
                step *= np.clip(1 / size, 1e-3, 1e3) if np.isfinite(size) else 1e-3
        return cls(params, values, jacobian, found)

    @cached_property
    def _decomposition(self) -> tuple[Floats, Floats, Floats]:
        scaled = self.jacobian * self.steps
        norms = np.linalg.norm(scaled, axis=1)
        norms[norms == 0] = 1.0
        left, sizes, right = np.linalg.svd(scaled / norms[:, None])
        return left.T / norms, sizes, right.T

    @cached_property
    def inverse(self) -> Floats:
        """The inverse of minus the Jacobian, in the directions that the equations determine."""
        left, sizes, right = self._decomposition
        kept = sizes > _SINGULAR * sizes[0]
        return np.asarray(-self.steps[:, None] * (right[:, kept] / sizes[kept]) @ left[kept])

    @property
    def undetermined(self) -> Bools:
        """Flag the parameters that can move without changing the equations."""
        _, sizes, right = self._decomposition
        return np.asarray((np.abs(right[:, sizes <= _SINGULAR * sizes[0]]) > 0.01).any(axis=1))


def find_root(
    equations: Equations, weights: Floats, start: Floats, maxiter: int
) -> tuple[Linearization, int, bool]:
    """Solve by Newton's method; return where it ended, its steps, and whether it converged.

    A step is halved until the next would be shorter, which is Deuflhard's test.
    """
    with np.errstate(all="ignore"):
        if not np.isfinite(equations(start)).all():
            raise ValueError("The equations are not finite at the starting values.")
        point = Linearization.at(equations, weights, start)
        for iteration in range(maxiter + 1):
            step = point.inverse @ (weights @ point.values)
            length = np.linalg.norm(step / point.steps)
            if length < _TOLERANCE or (np.abs(step) <= 1e-14 * np.abs(point.params)).all():
                params = point.params + step
                return replace(point, params=params, values=equations(params)), iteration, True
            for _ in range(_MAX_HALVINGS * (iteration < maxiter)):
                following = point.inverse @ (weights @ equations(point.params + step))
                if np.linalg.norm(following / point.steps) < length:
                    break
                step /= 2
            else:
                break
            point = Linearization.at(equations, weights, point.params + step, point.steps)
    return point, iteration, False


def is_nearly_linear(
    equations: Equations, weights: Floats, point: Linearization, covariance: Floats
) -> bool:
    """Say whether the derivative holds over the estimates' own range, as it does not across jumps."""
    errors = np.sqrt(covariance.diagonal()) + TINY
    sizes, axes = np.linalg.eigh(covariance / np.outer(errors, errors))
    kept = sizes > _SINGULAR
    for axis in (errors[:, None] * axes[:, kept] * np.sqrt(sizes[kept])).T:
        with np.errstate(all="ignore"):
            change = equations(point.params - axis / 2) - equations(point.params + axis / 2)
        if (
            np.abs(point.inverse @ (weights @ change) - axis) > _ROUGH * errors + point.steps
        ).any():
            return False
    return True
