"""What a model supplies for imputation: each subject's likelihood at candidate covariates."""

from __future__ import annotations

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Mapping
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

from twophase._inputs.formulas.factors import evaluate_factors
from twophase._inputs.formulas.formula import Formula
from twophase._inputs.formulas.terms import Terms
from twophase._inputs.rows import Rows
from twophase._numerics.arrays import Bools, Floats, Ints
from twophase._numerics.candidate_scores import Derivatives, Linear
from twophase._numerics.scaling import standardize
from twophase.models.base import MAXITER

# For each imputed variable: J candidates of n subjects, and what turns a flat run into a column.
Values = Mapping[str, Floats]
Decoders = Mapping[str, Callable[[Floats], Any]]
_ROUNDING = 1e-5  # a file may have stored the column with few digits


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


class OutcomeLikelihood(ABC):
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

    def __init__(self, model: Any, decoders: Decoders) -> None:
        self.model, self.decoders = model, decoders

    @property
    def formulas(self) -> list[Formula]:
        """The model's formulas."""
        return [self.model.terms.formula]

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
    def completed(self, values: Values) -> Any:
        """Return the model with each subject's only candidate as its data."""

    def refit(self, draw: Draw, cov_type: str) -> Refit:
        """Fit the model to a completed data set."""
        found = self.completed(draw.values)._maximize(self.basis @ draw.params, MAXITER)
        return Refit(found.params, found.covariance(cov_type), found.diverging, found.converged)

    def refresh(self, candidates: Any, params: Floats, weigh: Callable[[Floats], Floats]) -> Floats:
        """Update whatever is not among the parameters; ``weigh`` turns ``loglike`` into weights."""
        return params

    def perturb(self, params: Floats, deviation: Floats) -> Floats:
        """Return a draw of the parameters, given a normal deviation from their estimate."""
        return params + deviation

    def subject_means(self, values: Floats) -> Floats:
        """Average a value of each row over each subject's rows."""
        sample = self.model.sample
        if sample.one_row_each:
            return values
        means = sample.by_subject(values) / np.bincount(sample.subjects)
        # What is left of deviations from the subject's mean is only rounding.
        return np.asarray(means * (means.std() > _ROUNDING * values.std()))


def columns_without(terms: Terms, names: Collection[str]) -> list[int]:
    """Return the positions of the terms that read none of some variables."""
    reading = set()
    for term in terms.formula.parsed.terms:
        if any(name in factor.values for factor in term for name in names):
            with suppress(ValueError):  # an offset, or a term that others span, has no columns
                reading.add(terms.find(":".join(factor.text for factor in term)))
    return [p for label, own in terms.positions.items() if label not in reading for p in own]


def standard_basis(matrix: Floats) -> Floats:
    """Return B such that ``matrix @ B`` has unit spread, and is centred if it has a constant."""
    constant = np.flatnonzero((matrix == 1).all(axis=0))[:1]
    scaling = standardize(matrix.T, center=len(constant) > 0)[1]
    basis = np.diag(1 / scaling.sd)
    basis[constant] = -scaling.center / scaling.sd
    basis[constant, constant] = 1.0
    return basis


class LinearOutcomeLikelihood(OutcomeLikelihood):
    """For a model with one linear predictor. Only the columns that can change are rebuilt.

    The parameters start with those of the fixed columns, and then the varying ones.
    """

    def __init__(self, model: Any, decoders: Decoders) -> None:
        super().__init__(model, decoders)
        terms, sample = model.terms, model.sample
        formula, rows = terms.formula, Rows(model.frame, sample.rows)
        self._subjects = None if sample.one_row_each else sample.subjects
        factors = {factor.text: factor for factor in formula.parsed.factors}
        moving = {text: f for text, f in factors.items() if decoders.keys() & f.values}
        self._plain = [t for t, f in moving.items() if f.is_name and t not in terms.levels]
        self._coded = [factor for text, factor in moving.items() if text not in self._plain]
        self._read = {n: rows.cleaned(n).array for n in formula.columns_of(self._coded)}
        known = evaluate_factors(formula, rows, terms.states, None, True, terms.levels)
        columns = {u: terms.factor_columns(u, known[u[0]]) for own in terms.blocks for u in own}
        varies = [False] * terms.has_intercept
        self._blocks = {}
        for block in terms.blocks:
            moves = any(text in moving for text, _ in block)
            width = math.prod(len(columns[use]) for use in block)
            varies += [moves] * (width - len(terms.dropped.get(block, ())))
            if moves:
                self._blocks[block] = [None if u[0] in moving else columns[u] for u in block]
        self.order = np.argsort(varies, kind="stable")
        self._fixed, self._varying = np.split(self.order, [varies.count(False)])
        self.covariates = {
            model.param_names[place]: self.subject_means(model.exog[:, place])
            for place in self._fixed
        }
        if model.offset is not None:
            self.covariates["the offset"] = self.subject_means(model.offset)

    def _set_basis(self, of_coefficients: Floats, others: int) -> None:
        """Take the standardized coefficients, and then some ``others``, as the parameters."""
        self.basis = np.pad(of_coefficients[:, self.order], [(0, 0), (0, others)])
        self.is_cheap = np.append(np.isin(self.order, self._fixed), np.ones(others, dtype=bool))

    def _standardize(self, scale: Floats, shift: Floats) -> None:
        """Take each column times ``scale`` plus ``shift`` as its standard form."""
        self._scale, self._shift = scale[:, None], shift[:, None]
        self._standard = self.model.exog.T[self._fixed] * self._scale[self._fixed]
        self._standard += self._shift[self._fixed]

    def _columns(self, values: Values) -> Floats:
        """Return the varying columns: v-by-J-by-r."""
        terms = self.model.terms
        if self._subjects is not None:
            values = {name: own[:, self._subjects] for name, own in values.items()}
        count, rows = next(iter(values.values())).shape
        decoded = {name: self.decoders[name](own.ravel()) for name, own in values.items()}
        factors: dict[str, Any] = {name: decoded[name][None] for name in self._plain}
        if self._coded:
            tiled = np.tile(np.arange(rows), count)
            read = {
                name: decoded[name] if name in decoded else own.take(tiled)
                for name, own in self._read.items()
            }
            frame = pd.DataFrame(read, self.model.sample.rows[tiled], copy=False)
            factors |= evaluate_factors(
                terms.formula, Rows(frame), terms.states, None, True, terms.levels, self._coded
            )
        products = [np.empty((0, count, rows))]
        for block, fixed in self._blocks.items():
            product, *others = (
                terms.factor_columns(use, factors[use[0]]).reshape(-1, count, rows)
                if known is None
                else known[:, None]
                for use, known in zip(block, fixed, strict=True)
            )
            for other in others:
                product = other[:, None] * product
                product = product.reshape(-1, *product.shape[2:])
            products.append(terms.kept(block, product))
        return np.concatenate(products)

    def prepare(self, values: Values) -> Linear:
        """Return the standardized covariates of the candidates' rows."""
        varying = self._columns(values)
        varying *= self._scale[self._varying, None]
        varying += self._shift[self._varying, None]
        return Linear(self._standard, list(varying))

    def completed(self, values: Values) -> Any:
        """Return the model with the varying columns replaced."""
        exog = self.model.exog.copy(order="F")
        exog.T[self._varying] = self._columns(values)[:, 0]
        return self.model._replace(exog=exog)
