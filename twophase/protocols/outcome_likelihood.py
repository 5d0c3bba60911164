"""Each subject's log-density of the outcome, with derivatives, at hypothetical values of a marker."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import Any, ClassVar, Generic, Self, TypeVar

import numpy as np

from twophase._inputs.formulas.terms import Terms
from twophase._numerics.arrays import Bools, Floats, Ints
from twophase._numerics.candidate_scores import Derivatives
from twophase.protocols.estimator import Estimator, Solution

# For each imputed variable, what turns a flat run of its values into a column.
Decoders = Mapping[str, Callable[[Floats], Any]]
M = TypeVar("M", bound=Estimator)


@dataclass(frozen=True)
class Refit:
    """The fit to one completed data set, in the model's own terms."""

    params: Floats
    covariance: Floats
    withheld: Bools
    converged: bool
    degrees: Floats | float = np.inf  # of each parameter, where the fit has t intervals

    @classmethod
    def of(cls, found: Solution, cov_type: str) -> Refit:
        """Keep what pooling needs of a solution."""
        return cls(found.params, found.covariance(cov_type), found.diverging, found.converged)


class OutcomeLikelihood(ABC, Generic[M]):
    """The likelihood of a model with no design, as a function of one imputed variable at a time.

    It has parameters of its own, on a standard scale, which start with one for each of the model's.

    Attributes
    ----------
    basis : the matrix that turns these parameters into the model's.
    response : each subject's outcome, as one number.
    covariates : what else is known of each subject, by name.
    early_exit : for follow-up, a measure of being censored early, which is then positive.
    degrees : the number of observations that count towards degrees of freedom.
    is_divisible : whether preparing a few subjects costs less than preparing them all.
    """

    basis: Floats
    response: Floats
    covariates: dict[str, Any]
    early_exit: Floats | None = None
    degrees: int
    is_divisible: ClassVar[bool] = True

    def __init__(self, model: M, decoders: Decoders) -> None:
        self.model, self.decoders = model, decoders

    @property
    @abstractmethod
    def terms(self) -> list[Terms]:
        """The terms of each of the model's formulas."""

    @abstractmethod
    def is_cheap(self, name: str) -> Bools:
        """Flag the parameters that multiply nothing made of an imputed variable."""

    @abstractmethod
    def start(self, params: Floats) -> Floats:
        """Return these parameters, given a fit of the model to its own covariates."""

    @abstractmethod
    def holding(self, name: str, values: Floats, subjects: Ints) -> Self:
        """Return a copy in which some subjects have other values of a variable."""

    @abstractmethod
    def prepare(self, name: str, values: Floats, subjects: Ints) -> Any:
        """Rebuild the terms at J candidates of n subjects: J-by-n, or J-by-1 if they are shared."""

    @abstractmethod
    def loglike(self, candidates: Any, params: Floats) -> Floats:
        """Return each candidate's log-likelihood, up to a constant for each subject."""

    @abstractmethod
    def derivatives(self, candidates: Any, params: Floats) -> Derivatives:
        """Return each candidate's log-likelihood with its derivatives."""

    @abstractmethod
    def completed(self) -> M:
        """Return the model with the values that are held as its data."""

    def refit(self, params: Floats, cov_type: str) -> Refit:
        """Fit the completed model, starting from some of these parameters."""
        return Refit.of(self.completed().solve(self.basis @ params), cov_type)

    def refresh(
        self, weighted: Iterable[tuple[Any, Floats]], params: Floats, measured: Ints
    ) -> Floats:
        """Update whatever is not among the parameters, given everyone's candidates and weights.

        The ``measured`` subjects have the variable that those are candidates of.
        """
        return params

    def perturb(self, params: Floats, deviation: Floats) -> Floats:
        """Return a draw of the parameters, given a normal deviation from their estimate."""
        return params + deviation
