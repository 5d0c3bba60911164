"""The outcome's likelihood at candidate covariates, for a model with one linear predictor."""

from __future__ import annotations

import math
from collections.abc import Collection
from contextlib import suppress
from typing import Any, TypeVar

import numpy as np
import pandas as pd

from twophase._inputs.formulas.factors import evaluate_factors
from twophase._inputs.formulas.formula import Formula
from twophase._inputs.formulas.terms import Terms
from twophase._inputs.rows import Rows
from twophase._numerics.arrays import Floats
from twophase._numerics.candidate_scores import Linear
from twophase._numerics.scaling import standardize
from twophase.models.base import Model
from twophase.protocols.outcome_likelihood import Decoders, OutcomeLikelihood, Values

M = TypeVar("M", bound=Model)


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


class LinearOutcomeLikelihood(OutcomeLikelihood[M]):
    """For a model with one linear predictor. Only the columns that can change are rebuilt.

    The parameters start with those of the fixed columns, and then the varying ones.
    """

    def __init__(self, model: M, decoders: Decoders) -> None:
        super().__init__(model, decoders)
        terms, sample = model.require_formula(), model.sample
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
            model.param_names[place]: model.sample.subject_means(model.exog[:, place])
            for place in self._fixed
        }
        if model.offset is not None:
            self.covariates["the offset"] = model.sample.subject_means(model.offset)

    @property
    def formulas(self) -> list[Formula]:
        """The model's formula."""
        return [self.model.require_formula().formula]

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
        terms = self.model.require_formula()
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

    def completed(self, values: Values) -> M:
        """Return the model with the varying columns replaced."""
        exog = self.model.exog.copy(order="F")
        exog.T[self._varying] = self._columns(values)[:, 0]
        return self.model._replace(exog=exog)
