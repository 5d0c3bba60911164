"""Each subject's log-density of the outcome, with derivatives, at hypothetical values of a marker."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, Generic, TypeVar

from twophase._inputs.formulas.formula import Formula
from twophase._numerics.arrays import Bools, Floats, Ints
from twophase._numerics.candidate_scores import Derivatives
from twophase.protocols.estimator import Estimator

# For each imputed variable: J candidates of n subjects, and what turns a flat run into a column.
Values = Mapping[str, Floats]
Decoders = Mapping[str, Callable[[Floats], Any]]
M = TypeVar("M", bound=Estimator)


@dataclass(frozen=True)
class Draw:
    """One imputation (1-by-n values), and the likelihood's parameters that it was drawn at.

    Where the variables are categories, it is the ``chosen`` one of some prepared ``candidates``.
    """

    values: dict[str, Floats]
    params: Floats
    candidates: Any = None
    chosen: Ints | None = None


@dataclass(frozen=True)
class Refit:
    """The fit to one completed data set, in the model's own terms."""

    params: Floats
    covariance: Floats
    withheld: Bools
    converged: bool


class OutcomeLikelihood(ABC, Generic[M]):
    """The likelihood of a model of the whole cohort, as a function of the imputed variables.

    It has parameters of its own, on a standard scale, which may outnumber the model's.

    Attributes
    ----------
    basis : the matrix that turns these parameters into the model's.
    order : which of the model's parameters each of the first of these stands for.
    is_cheap : which of these parameters multiply no imputed variable.
    response : each subject's outcome, as one number.
    covariates : what else is known of each subject, by name.
    early_exit : for follow-up, a measure of being censored early, which is then positive.
    degrees : the number of observations that count towards degrees of freedom.
    """

    basis: Floats
    order: Ints
    is_cheap: Bools
    response: Floats
    covariates: dict[str, Any]
    early_exit: Floats | None = None
    degrees: int

    def __init__(self, model: M, decoders: Decoders) -> None:
        self.model, self.decoders = model, decoders

    @property
    @abstractmethod
    def formulas(self) -> list[Formula]:
        """The model's formulas."""

    @abstractmethod
    def start(self, params: Floats) -> Floats:
        """Return these parameters, given a fit of the model to its own covariates."""

    @abstractmethod
    def prepare(self, values: Values) -> Any:
        """Rebuild the terms at some candidates, for the other methods."""

    @abstractmethod
    def loglike(self, candidates: Any, params: Floats) -> Floats:
        """Return each candidate's log-likelihood, up to a constant for each subject."""

    @abstractmethod
    def derivatives(self, candidates: Any, params: Floats) -> Derivatives:
        """Return each candidate's log-likelihood with its derivatives."""

    @abstractmethod
    def completed(self, values: Values) -> M:
        """Return the model with each subject's only candidate as its data."""

    def refit(self, draw: Draw, cov_type: str) -> Refit:
        """Fit the model to a completed data set."""
        found = self.completed(draw.values).solve(self.basis @ draw.params)
        return Refit(found.params, found.covariance(cov_type), found.diverging, found.converged)

    def refresh(self, candidates: Any, params: Floats, weigh: Callable[[Floats], Floats]) -> Floats:
        """Update whatever is not among the parameters; ``weigh`` turns ``loglike`` into weights."""
        return params

    def perturb(self, params: Floats, deviation: Floats) -> Floats:
        """Return a draw of the parameters, given a normal deviation from their estimate."""
        return params + deviation
