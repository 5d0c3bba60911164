"""An estimator: given weights and a start, its estimates and each subject's influence on them."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Self, TypeVar

import numpy as np

from twophase._numerics.arrays import Bools, Floats
from twophase._numerics.newton import Maximum
from twophase._support.parallel import run_replicates
from twophase._support.warnings import ConvergenceWarning, warn

MAXITER = 100
Outcome = TypeVar("Outcome")


@dataclass(frozen=True)
class Replicate:
    """One bootstrap replicate.

    Attributes
    ----------
    multiplicity : how often each subject of the cohort was drawn; unlisted subjects come last.
    weights : the weight of each sampled subject, multiplicity included.
    """

    multiplicity: Floats
    weights: Floats


class Solution:
    """A model at its estimates. It is not saved: ``solution_at`` makes it again.

    Attributes
    ----------
    bias_step : what a correction for bias added to the objective's maximum, to give ``params``.
    """

    def __init__(self, model: Estimator, params: Floats, llf: float) -> None:
        self.model = model
        self.params = params
        self.llf = llf
        self.bias_step: Floats | float = 0.0
        self.converged = True
        self.iterations = 0
        self.diverging: Bools = np.zeros(len(params), dtype=bool)
        self.notes: list[str] = []

    def correct(self, step: Floats | float | None = None) -> None:
        """Apply the small-sample corrections. ``step`` is a reopened fit's ``bias_step``."""
        found = self._correction()
        self.bias_step = (found if self.converged else 0.0) if step is None else step
        self.params = self.params + self.bias_step

    def _correction(self) -> Floats:
        """Correct the influence values at the maximum, and return the step that removes its bias."""
        raise NotImplementedError

    def found_by(self, maximum: Maximum[Any]) -> Self:
        """Record how the search for the estimates ended."""
        self.converged, self.iterations = maximum.converged, maximum.iterations
        self.diverging = maximum.diverging
        return self

    @cached_property
    def inverse_information(self) -> Floats:
        """The model-based covariance."""
        raise NotImplementedError

    @cached_property
    def influence(self) -> Floats:
        """Unweighted influence values, a row for each subject of the model's sample."""
        raise NotImplementedError

    def covariance(self, cov_type: str) -> Floats:
        """Return the covariance of the estimates, of any kind but the bootstrap's."""
        if cov_type == "nonrobust":
            return self.inverse_information
        return self.sandwich(self.influence, cov_type)

    def sandwich(self, influence: Floats, cov_type: str) -> Floats:
        """Return the design's covariance of some influence values, or the plain sandwich."""
        return influence.T @ self.model.variance_operator(cov_type)(influence)

    def auxiliaries(self) -> dict[str, Floats]:
        """Return, by row, what raking should calibrate on beside the influence values."""
        return {}


class Estimator:
    """What the variance, the bootstrap, raking and the measures need of a model.

    Attributes
    ----------
    is_weighted : whether its rows are the design's sample, with the design's weights.
    """

    is_weighted = False

    @property
    def can_be_raked(self) -> bool:
        """Whether it is the same estimator under any weights, calibrated ones included."""
        return self.is_weighted

    def solve(self, start: Floats | None = None, maxiter: int = MAXITER) -> Solution:
        """Find the estimates under the sample's weights."""
        raise NotImplementedError

    def solution_at(self, params: Floats) -> Solution:
        """Describe the model at known estimates."""
        raise NotImplementedError

    def refit(self, replicate: Replicate, start: Floats) -> tuple[Floats, Bools]:
        """Return the estimates under other weights, and which of them were not found."""
        raise NotImplementedError

    def variance_operator(self, cov_type: str) -> Callable[[Floats], Floats]:
        """Return what gives M u, where u' M u is the variance of influence values u."""
        raise NotImplementedError


def run_bootstrap(
    task: Callable[[np.random.Generator], Outcome | None],
    count: int,
    entropy: int,
    *,
    n_jobs: int | None,
    progress: bool | None,
    needed: str,
    advice: str,
) -> tuple[dict[int, Outcome], list[str]]:
    """Return, by number, the replicates that gave what is ``needed``, and a note on the others."""
    outcomes = run_replicates(
        task, range(count), entropy, n_jobs=n_jobs, progress=progress, label="bootstrap"
    )
    kept = {number: own for number, own in enumerate(outcomes) if own is not None}
    if len(kept) < max(2, count / 2):
        raise ValueError(
            f"Only {len(kept)} of {count} bootstrap replicates gave {needed}: the data is too "
            f"sparse. {advice}"
        )
    if len(kept) == count:
        return kept, []
    message = (
        f"{count - len(kept)} of {count} bootstrap replicates did not give {needed} and are left "
        "out, so the standard errors may be too small."
    )
    return kept, [warn(ConvergenceWarning, message)]
