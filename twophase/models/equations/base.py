"""Any estimator that sets a weighted sum of its rows' values to zero."""

from __future__ import annotations

from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike

from twophase._numerics.arrays import Bools, Floats
from twophase._numerics.roots import Linearization, find_root, is_nearly_linear
from twophase._support.messages import check_count, counted, some
from twophase.models.base import CollinearError, Model
from twophase.models.labels import read_params
from twophase.protocols.estimator import MAXITER, Replicate, Solution

MAX_PARAMETERS = 500


class EquationSolution(Solution):
    """The root, at which a subject's influence is the inverse of minus the Jacobian times its values."""

    model: EquationModel

    def __init__(self, model: EquationModel, point: Linearization) -> None:
        super().__init__(model, point.params, np.nan)
        self.point = point

    @cached_property
    def influence(self) -> Floats:
        """Unweighted influence values by subject."""
        return self.model.sample.by_subject(self.point.values @ self.point.inverse.T)

    def covariance(self, cov_type: str) -> Floats:
        """Return the covariance of the estimates, which is withheld away from a root."""
        return super().covariance(cov_type) * (1.0 if self.converged else np.nan)


class EquationModel(Model):
    """The base of ``EstimatingEquation`` and ``RegressionModel``.

    Attributes
    ----------
    start : the starting values.
    """

    is_weighted = True
    estimator = "ipw"
    start: Floats

    def row_values(self, params: Floats) -> Floats:
        """Return the analysed rows' unweighted values, rows by parameters."""
        raise NotImplementedError

    def _as_values(self, returned: Any, index: pd.Index) -> Floats:
        """Read what the user's code returned for the rows of that index."""
        shape = len(index), len(self.param_names)
        parts = returned if isinstance(returned, (list, tuple)) else [returned]
        for part in parts:
            if isinstance(part, (pd.Series, pd.DataFrame)) and not (
                part.index.equals(index) or part.index.equals(pd.RangeIndex(len(index)))
            ):
                raise ValueError("The equations must keep the rows, and their order.")
        if len(parts) == shape[1] and {np.shape(part) for part in parts} - {()} == {shape[:1]}:
            returned = np.column_stack([np.broadcast_to(part, shape[:1]) for part in parts])
        values = np.asarray(returned, dtype=np.float64)
        if values.shape != shape:
            raise ValueError(
                f"The equations must give a value for each of {counted(shape[0], 'row')} and "
                f"{counted(shape[1], 'parameter')}, and not their sum; the shape is {values.shape}."
            )
        return values

    @property
    def is_likelihood(self) -> bool:
        """Always false: equations need not be any likelihood's."""
        return False

    @property
    def uses_t(self) -> bool:
        """Whether intervals take their degrees of freedom from the influence values."""
        return self.design is not None

    @cached_property
    def _row_weights(self) -> Floats:
        return self.sample.weights[self.sample.subjects]

    def score_obs(self, params: ArrayLike) -> Floats:
        """Return each analysed row's weighted values."""
        return self._row_weights[:, None] * self.row_values(read_params(params, self.param_names))

    def score(self, params: ArrayLike) -> Floats:
        """Return the sum that the estimates make zero."""
        return self.score_obs(params).sum(axis=0)

    def hessian(self, params: ArrayLike) -> Floats:
        """Return the derivative of ``score``, equations by parameters."""
        return self.solution_at(read_params(params, self.param_names)).point.jacobian

    def solve(self, start: Floats | None = None, maxiter: int = MAXITER) -> EquationSolution:
        """Find the estimates."""
        check_count("The number of parameters", len(self.param_names), limit=MAX_PARAMETERS)
        weights, start = self._row_weights, self.start if start is None else start
        point, iterations, converged = find_root(self.row_values, weights, start, maxiter)
        solution = EquationSolution(self, point)
        solution.iterations, solution.converged = iterations, converged
        if converged and point.undetermined.any():
            names = some([self.param_names[place] for place in np.flatnonzero(point.undetermined)])
            raise CollinearError(
                f"The equations do not determine {names}. Check that each parameter changes them "
                "smoothly, and in its own way; that no estimate is infinite; and the starting "
                "values. Centre any variable that is far from 0."
            )
        if converged and not is_nearly_linear(
            self.row_values, weights, point, solution.covariance("robust")
        ):
            raise ValueError(
                "The equations are far from linear within a standard error of their root, so the "
                "errors would be wrong. If a parameter is in a comparison, as a quantile is, "
                "replace the step by a smooth function; otherwise the data is too sparse."
            )
        return solution

    def solution_at(self, params: Floats) -> EquationSolution:
        """Describe the model at known estimates."""
        with np.errstate(all="ignore"):
            return EquationSolution(
                self, Linearization.at(self.row_values, self._row_weights, params)
            )

    def refit(self, replicate: Replicate, start: Floats) -> tuple[Floats, Bools]:
        """Return the estimates under other weights, and which of them were not found."""
        weights = replicate.weights[self.sample.subjects]
        point, _, converged = find_root(self.row_values, weights, start, MAXITER)
        return point.params, point.undetermined | (not converged)

    def _default_cov_type(self) -> str:
        return "robust" if self.design is None else "design"

    def _choose_cov_type(self, cov_type: str | None) -> str:
        if cov_type == "nonrobust":
            raise ValueError(
                "cov_type='nonrobust' needs a likelihood. Estimating equations have 'design', "
                "'robust' and 'bootstrap'."
            )
        return super()._choose_cov_type(cov_type)
