"""Any estimator that sets a weighted sum of its rows' values to zero."""

from __future__ import annotations

from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike

from twophase._inputs.formulas.probes import FAILURES, nearly_equal
from twophase._inputs.own_code import changed_code
from twophase._numerics.arrays import Bools, Floats
from twophase._numerics.roots import Equations, Linearization, find_root, is_nearly_linear
from twophase._support.messages import check_count, counted, some
from twophase.models.base import CollinearError, Model
from twophase.models.labels import read_params
from twophase.protocols.estimator import MAXITER, Replicate, Solution

MAX_PARAMETERS = 500
_SPLITS = 4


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
    fingerprint : sums of the rows' values, which tell the user's code from other code.
    """

    is_weighted = True
    estimator = "ipw"
    start: Floats
    fingerprint: Floats | None

    def row_values(self, params: Floats, among: Bools | None = None) -> Floats:
        """Return the unweighted values, rows by parameters, of the analysed rows or some alone."""
        raise NotImplementedError

    @property
    def _code_name(self) -> str:
        raise NotImplementedError

    def _near_start(self, values_at: Equations) -> Floats:
        """Return the values at the start and beside it, where no parameter of 0 hides a column."""
        beside = self.start + 1e-3 * (np.abs(self.start) + 1e-3)
        with np.errstate(all="ignore"):
            return np.hstack([values_at(each) for each in (self.start, beside)])

    def _require_same_code(self) -> None:
        """Refuse code that has changed since it was first run, as when a global variable has."""
        values = np.nan_to_num(self._near_start(self.row_values), posinf=0.0, neginf=0.0)
        shares = 1 + np.cos(np.arange(len(values))) / 2
        now = np.append(shares @ np.abs(values), shares @ np.maximum(values, 0))
        if self.fingerprint is None:
            self.fingerprint = now
        if not np.allclose(now, self.fingerprint, rtol=1e-9, atol=0):
            raise changed_code([self._code_name])

    def _require_own_rows(self, point: Linearization) -> None:
        """Refuse values that rest on an unweighted summary of the rows.

        Such a summary differs between the subjects with high and with low values.
        """
        subjects = self.sample.subjects
        totals = self.sample.by_subject(point.values[:, :_SPLITS]).T
        for among in (subjects % 2 == 0, *((own > own.mean())[subjects] for own in totals)):
            try:
                with np.errstate(all="ignore"):
                    alone = self.row_values(point.params, among) if among.any() else None
            except FAILURES:  # some of the rows may lack a category
                continue
            if alone is not None and not all(map(nearly_equal, alone.T, point.values[among].T)):
                raise ValueError(
                    "A row's values depend on other subjects' rows, as they do with a mean or a "
                    "rank, which would ignore the weights. Make that quantity a parameter with its "
                    "own equation, or a column."
                )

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

    def score_obs(self, params: ArrayLike) -> Floats:
        """Return each analysed row's weighted values."""
        return self.row_weights[:, None] * self.row_values(read_params(params, self.param_names))

    def score(self, params: ArrayLike) -> Floats:
        """Return the sum that the estimates make zero."""
        return self.score_obs(params).sum(axis=0)

    def hessian(self, params: ArrayLike) -> Floats:
        """Return the derivative of ``score``, equations by parameters."""
        return self.solution_at(read_params(params, self.param_names)).point.jacobian

    def solve(self, start: Floats | None = None, maxiter: int = MAXITER) -> EquationSolution:
        """Find the estimates."""
        check_count("The number of parameters", len(self.param_names), limit=MAX_PARAMETERS)
        self._require_same_code()
        weights, start = self.row_weights, self.start if start is None else start
        point, iterations, converged = find_root(self.row_values, weights, start, maxiter)
        solution = EquationSolution(self, point)
        solution.iterations, solution.converged = iterations, converged
        self._require_own_rows(point)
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
        self._require_same_code()
        with np.errstate(all="ignore"):
            return EquationSolution(
                self, Linearization.at(self.row_values, self.row_weights, params)
            )

    def refit(self, replicate: Replicate, start: Floats) -> tuple[Floats, Bools]:
        """Return the estimates under other weights, and which of them were not found."""
        self._require_same_code()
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
