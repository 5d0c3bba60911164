"""The outcome's likelihood at candidate covariates, for a model with one linear predictor."""

from __future__ import annotations

import math
from collections.abc import Collection
from contextlib import suppress
from copy import copy
from typing import Self, TypeVar

import numpy as np
import pandas as pd

from twophase._inputs.formulas.blocks import Block, Use
from twophase._inputs.formulas.factors import evaluate_factors
from twophase._inputs.formulas.terms import Terms
from twophase._inputs.rows import Rows
from twophase._numerics.arrays import Bools, Floats, Ints
from twophase._numerics.candidate_scores import Linear
from twophase._numerics.scaling import standardize
from twophase.models.base import Model
from twophase.protocols.outcome_likelihood import Decoders, OutcomeLikelihood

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
    """For a model with one linear predictor. Only the columns that can change are rebuilt."""

    def __init__(self, model: M, decoders: Decoders) -> None:
        super().__init__(model, decoders)
        terms, sample = model.require_formula(), model.sample
        formula, rows = terms.formula, Rows(model.frame, sample.rows)
        self._factors = {factor.text: factor for factor in formula.parsed.factors}
        moving = [factor for factor in self._factors.values() if decoders.keys() & factor.values]
        mixed = [factor for factor in moving if len(formula.columns_of([factor])) > 1]
        self._mixed = {factor.text for factor in mixed}
        self._read = {
            name: rows.cleaned(name).array
            for name in formula.columns_of(mixed)
            if name not in decoders
        }
        self._held = {  # the imputed variables that share a factor with another column
            name: model.frame[name].array.take(sample.rows)
            for name in formula.columns_of(mixed)
            if name in decoders
        }
        known = evaluate_factors(formula, rows, terms.states, None, True, terms.levels)
        columns = {u: terms.factor_columns(u, known[u[0]]) for own in terms.blocks for u in own}
        self._blocks: dict[str, dict[Block, range]] = {name: {} for name in decoders}
        self._crossed: dict[Use, Floats] = {}  # the factors in interactions that can change
        start = int(terms.has_intercept)
        for block in terms.blocks:
            width = math.prod(len(columns[use]) for use in block)
            places = range(start, start := start + width - len(terms.dropped.get(block, ())))
            for name in decoders:
                if any(name in self._factors[text].values for text, _ in block):
                    self._blocks[name][block] = places
                    self._crossed |= {use: columns[use] for use in block if len(block) > 1}
        self._exog = np.ascontiguousarray(model.exog.T)
        self._evaluated: dict[tuple[Use, bytes], Floats] = {}
        self.covariates = {
            model.param_names[place]: sample.subject_means(model.exog[:, place])
            for place in columns_without(terms, decoders)
        }
        if model.offset is not None:
            self.covariates["the offset"] = sample.subject_means(model.offset)

    @property
    def terms(self) -> list[Terms]:
        """The terms of the model's formula."""
        return [self.model.require_formula()]

    def is_cheap(self, name: str) -> Bools:
        """Flag the parameters that multiply nothing made of an imputed variable."""
        flags = np.ones(self.basis.shape[1], dtype=bool)
        flags[[place for places in self._blocks[name].values() for place in places]] = False
        return flags

    def _standardize(self, basis: Floats, scale: Floats, shift: Floats, others: int) -> None:
        """Take each column times ``scale`` plus ``shift``; some ``others`` follow their coefficients."""
        self.basis = np.pad(basis, [(0, 0), (0, others)])
        self._scale, self._shift = scale[:, None], shift[:, None]

    def _rows_of(self, subjects: Ints) -> tuple[Ints, Ints | None]:
        """Return some subjects' rows and, if they have several, which of them each belongs to."""
        sample = self.model.sample
        if sample.one_row_each:
            return subjects, None
        places = np.full(sample.count, -1)
        places[subjects] = np.arange(len(subjects))
        rows = np.flatnonzero(places[sample.subjects] >= 0)
        return rows, places[sample.subjects[rows]]

    def _evaluate(self, use: Use, name: str, values: Floats, rows: Ints) -> Floats:
        """Return a factor's columns at J-by-r values, with the candidates end to end."""
        terms, factor = self.model.require_formula(), self._factors[use[0]]
        decoded = self.decoders[name](values.ravel())
        if factor.is_name and name not in terms.levels:
            return terms.factor_columns(use, decoded[None])
        others, tiled = self._read | self._held, np.tile(rows, len(values))
        read = {
            own: decoded if own == name else others[own].take(tiled)
            for own in terms.formula.columns_of([factor])
        }
        frame = Rows(pd.DataFrame(read, self.model.sample.rows[tiled], copy=False))
        found = evaluate_factors(
            terms.formula, frame, terms.states, None, True, terms.levels, [factor]
        )
        return terms.factor_columns(use, found[factor.text])

    def _factor_columns(self, name: str, values: Floats, rows: Ints) -> dict[Use, Floats]:
        """Return the columns of each factor that reads a variable: k-by-J-by-r, or k-by-J-by-1."""
        terms, columns = self.model.require_formula(), {}
        uses = (use for block in self._blocks[name] for use in block)
        for use in dict.fromkeys(use for use in uses if name in self._factors[use[0]].values):
            factor = self._factors[use[0]]
            if factor.text in self._mixed:
                every = np.broadcast_to(values, (len(values), len(rows)))
                own = self._evaluate(use, name, every, rows)
            elif values.shape[1] == 1:
                own = self._at_few(use, name, values)
            elif factor.text in terms.levels and (factor.is_name or factor.categorized):
                levels, places = np.unique(values, return_inverse=True)
                own = self._at_few(use, name, levels[:, None]).take(places.ravel(), axis=1)
            else:
                own = self._evaluate(use, name, values, rows)
            columns[use] = own.reshape(len(own), len(values), -1)
        return columns

    def _at_few(self, use: Use, name: str, values: Floats) -> Floats:
        """Evaluate a factor of one variable at values that every cycle meets again."""
        key = use, values.tobytes()
        if key not in self._evaluated:
            self._evaluated[key] = self._evaluate(use, name, values, np.zeros(1, dtype=np.intp))
        return self._evaluated[key]

    def _columns(self, name: str, moving: dict[Use, Floats], rows: Ints) -> dict[int, Floats]:
        """Return, by place, the model's columns that are made of the ``moving`` factors."""
        terms, columns = self.model.require_formula(), dict[int, Floats]()
        for block, places in self._blocks[name].items():
            product, *others = (
                moving[use] if use in moving else self._crossed[use].take(rows, axis=1)[:, None]
                for use in block
            )
            for other in others:
                product = other[:, None] * product
                product = product.reshape(-1, *product.shape[2:])
            columns |= zip(places, terms.kept(block, product), strict=True)
        return columns

    def holding(self, name: str, values: Floats, subjects: Ints) -> Self:
        """Return a copy in which some subjects have other values of a variable."""
        rows, owners = self._rows_of(subjects)
        values = values if owners is None else values[owners]
        moving = self._factor_columns(name, values[None], rows)
        other = copy(self)
        other._exog, other._crossed = self._exog.copy(), dict(self._crossed)
        for place, column in self._columns(name, moving, rows).items():
            other._exog[place, rows] = column[0]
        for use in moving.keys() & self._crossed.keys():
            other._crossed[use] = self._crossed[use].copy()
            other._crossed[use][:, rows] = moving[use][:, 0]
        if name in self._held:
            other._held = self._held | {name: self._held[name].copy()}
            other._held[name][rows] = self.decoders[name](values)
        return other

    def prepare(self, name: str, values: Floats, subjects: Ints) -> Linear:
        """Return the standardized covariates of the candidates' rows."""
        rows, owners = self._rows_of(subjects)
        if owners is not None and values.shape[1] > 1:
            values = values[:, owners]
        columns = self._columns(name, self._factor_columns(name, values, rows), rows)
        varying = {p: own * self._scale[p] + self._shift[p] for p, own in columns.items()}
        fixed = self._exog.take(rows, axis=1)
        fixed *= self._scale
        fixed += self._shift
        fixed[list(varying)] = 0.0
        return Linear(fixed, varying, len(values), rows, owners)

    def completed(self) -> M:
        """Return the model with the values that are held as its data."""
        return self.model._replace(exog=self._exog.T)
