"""The right-hand side of a formula as a matrix, and the record that rebuilds it for new rows."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pandas as pd

from twophase._inputs.columns import Groups
from twophase._inputs.formulas.absorption import Compared, absorbed_columns, matched_factors
from twophase._inputs.formulas.blocks import Block, Use, refuse_ambiguous, term_blocks, width
from twophase._inputs.formulas.categories import Category, known_groups
from twophase._inputs.formulas.coding import code, column_names, numbered, uses_patsy
from twophase._inputs.formulas.factors import Factor, crossed_strata, evaluate_factors
from twophase._inputs.formulas.formula import Formula, Functions
from twophase._inputs.formulas.limits import check_cells
from twophase._inputs.formulas.memory import State
from twophase._inputs.formulas.parsing import Term
from twophase._inputs.formulas.statistics import describe_learnt
from twophase._inputs.rows import Rows
from twophase._numerics.arrays import Floats
from twophase._storage.stored import Stored
from twophase._support.messages import some


@dataclass(frozen=True)
class Covariates:
    """``exog`` is n-by-p and stored by column, so ``exog.T`` is a contiguous p-by-n array."""

    exog: Floats
    offset: Floats | None = None
    strata: Groups | None = None


@dataclass(frozen=True, eq=False)
class Terms(Stored, tag="terms"):
    """What was learnt from the fitted rows: levels, contrasts, knots and centres.

    Attributes
    ----------
    names : the label of each column, as statsmodels' current formula engine would write it.
    positions : the columns of each term.
    blocks : the products of factors that make the columns after the intercept.
    states : what each factor's transforms learnt.
    levels : each categorical factor's levels.
    codings : a levels-by-columns matrix for each use of a categorical factor in ``blocks``.
    strata : the labels of the ``strata()`` terms, crossed.
    dropped : the columns that matching or strata absorb, of each block that keeps others.
    absorbed : the labels of all the columns that they absorb.
    notes : what the summary says of those, and of the centres and quantiles learnt.
    """

    formula: Formula
    names: list[str]
    positions: dict[str, list[int]]
    has_intercept: bool
    blocks: list[Block]
    states: dict[str, State]
    levels: dict[str, Groups]
    codings: dict[Use, Floats]
    strata: Groups | None
    dropped: dict[Block, list[int]]
    absorbed: list[str]
    notes: list[str]

    @classmethod
    def learn(
        cls,
        formula: Formula,
        rows: Rows,
        *,
        intercept: bool = True,
        functions: Functions | None = None,
        compared: Callable[[], Compared | None] = lambda: None,
    ) -> tuple[Terms, Covariates]:
        """Learn the terms on complete rows, and return them with those rows' covariates.

        With ``intercept=False`` the model has a baseline in its place: factors are coded as if
        there were an intercept, and ``strata()`` is allowed. ``compared`` gives any other groups
        within which it compares rows, such as matched sets.
        """
        states: dict[str, State] = {}
        factors = evaluate_factors(formula, rows, states, functions)
        return cls.of_factors(formula, rows, factors, states, intercept, compared)

    @classmethod
    def of_factors(
        cls,
        formula: Formula,
        rows: Rows,
        factors: dict[str, Factor],
        states: dict[str, State],
        intercept: bool,
        compared: Callable[[], Compared | None] = lambda: None,
    ) -> tuple[Terms, Covariates]:
        """Do what ``learn`` does, with factors that have been evaluated already."""
        parsed = formula.parsed
        _check_specials(parsed.terms, strata_allowed=not intercept)
        has_intercept = intercept and parsed.has_intercept
        by_term = term_blocks(parsed.terms, factors, has_intercept or not intercept)
        blocks = [block for own in by_term.values() for block in own]
        check_cells(len(rows), sum(width(block, factors) for block in blocks) + has_intercept)
        strata = crossed_strata(parsed.terms, factors, len(rows))
        is_crossed = any(len(term) > 1 for term in by_term)
        groups = compared() if is_crossed else None
        matched = matched_factors(factors, strata, groups) if is_crossed else set()
        refuse_ambiguous(parsed.terms, factors, matched)

        labels = parsed.typed if uses_patsy() else {text: text for text in factors}
        codings, suffixes = {}, {}
        for use in dict.fromkeys(use for block in blocks for use in block):
            (text, reduced), factor = use, factors[use[0]]
            if isinstance(factor, Category):
                codings[use], suffixes[use] = code(text, factor, reduced)
            else:
                suffixes[use] = numbered(len(factor), states.get(text, {}))[reduced:]
        dropped = absorbed_columns(by_term, factors, codings, matched) if matched else {}
        names = ["Intercept"] * has_intercept
        positions, absorbed = {name: [0] for name in names}, []
        notes = describe_learnt(parsed.factors, states)
        for term, own in by_term.items():
            start, label = len(names), ":".join(labels[factor.text] for factor in term)
            for block in own:
                every = column_names([labels[use[0]] + s for s in suffixes[use]] for use in block)
                lost = [every[place] for place in dropped.get(block, ())]
                names += [name for name in every if name not in lost]
                absorbed += lost
                if len(lost) == len(every):
                    blocks.remove(block)
                    del dropped[block]
                elif lost:
                    notes.append(f"The coefficients of {label} are differences from {some(lost)}.")
            if len(names) > start:
                positions[label] = list(range(start, len(names)))
        if absorbed:
            within = "strata" if groups is None else groups.name
            notes.insert(0, f"Dropped, since the {within} absorb them: {some(absorbed)}.")

        levels = {
            t: f.groups.take(rows.positions[:0])
            for t, f in factors.items()
            if isinstance(f, Category)
        }
        terms = cls(
            replace(formula, population=None),
            names,
            positions,
            has_intercept,
            blocks,
            states,
            levels,
            codings,
            None if strata is None else strata.take(rows.positions[:0]),
            dropped,
            absorbed,
            notes,
        )
        return terms, terms._assemble(factors, len(rows), strata)

    def covariates(
        self, rows: Rows, *, functions: Functions | None = None, extrapolate: bool = False
    ) -> Covariates:
        """Build the covariates of other complete rows. A category not seen before is an error.

        With ``extrapolate``, a B-spline is held at its edge beyond its range instead of refusing.
        """
        factors = evaluate_factors(
            self.formula, rows, self.states, functions, extrapolate, self.levels
        )
        strata = crossed_strata(self.formula.parsed.terms, factors, len(rows))
        if strata is not None and self.strata is not None:
            strata = known_groups(strata, self.strata)
        return self._assemble(factors, len(rows), strata)

    def without_subjects(self, data: pd.DataFrame) -> Terms:
        """Return the terms with nothing in them that could identify one of the data's rows."""
        return replace(self, formula=self.formula.without_subjects(data))

    @property
    def has_b_spline(self) -> bool:
        """Whether some term is not defined beyond the range of the fitted rows."""
        return any("bs" in factor.functions for factor in self.formula.parsed.factors)

    def find(self, name: str) -> str:
        """Return the label of a term, however its spaces and quotes are typed."""
        labels = {_loosely(label): label for label in self.positions}
        if _loosely(name) not in labels:
            raise ValueError(f"The model has no term {name!r}; it has {', '.join(self.positions)}.")
        return labels[_loosely(name)]

    def contrast_of(self, name: str) -> tuple[list[Any], Floats]:
        """Return a categorical main effect's levels, and each level's row of the model matrix."""
        label = self.find(name)
        for (text, reduced), coding in self.codings.items():
            if _loosely(text) == _loosely(label) and ((text, reduced),) in self.blocks:
                contrast = np.zeros((len(coding), len(self.names)))
                contrast[:, self.positions[label]] = coding
                return self.levels[text].labels, contrast
        raise ValueError(f"{name!r} is not a categorical main effect.")

    def _assemble(self, factors: dict[str, Factor], size: int, strata: Groups | None) -> Covariates:
        matrix = np.empty((len(self.names), size))
        filled = int(self.has_intercept)
        matrix[:filled] = 1.0
        for block in self.blocks:
            product, *others = (self.factor_columns(use, factors[use[0]]) for use in block)
            for other in others:
                product = (other[:, None] * product).reshape(len(other) * len(product), size)
            product = self.kept(block, product)
            matrix[filled : filled + len(product)] = product[: len(matrix) - filled]
            filled += len(product)
        if filled != len(matrix):
            raise ValueError(
                f"The formula makes {filled:,} columns of these rows, and made {len(matrix):,} of "
                "the fitted ones. For a category, write C(x)."
            )
        offset = None
        for term in self.formula.parsed.terms:
            if term[0].is_call_of("offset"):
                values = factors[term[0].text]
                if isinstance(values, Category) or len(values) != 1:
                    raise ValueError(f"{term[0].text} must be one column of numbers.")
                offset = values[0] + (0.0 if offset is None else offset)
        return Covariates(matrix.T, offset, strata)

    def kept(self, block: Block, columns: Floats) -> Floats:
        """Return a block's columns (by anything) without those that are absorbed."""
        return np.delete(columns, self.dropped[block], axis=0) if block in self.dropped else columns

    def factor_columns(self, use: Use, factor: Factor) -> Floats:
        """Return the columns (by rows) that one use of a factor in a block contributes."""
        if isinstance(factor, Category):
            return self.codings[use].T.take(factor.groups.codes, axis=1)
        return factor[use[1] :]


def _loosely(label: str) -> str:
    return re.sub(r"[\s`]", "", label).replace('"', "'")


def _check_specials(terms: Iterable[Term], strata_allowed: bool) -> None:
    for term in terms:
        for factor in term:
            if factor.is_call_of("offset") and len(term) > 1:
                raise ValueError(f"{factor.text} cannot be in an interaction.")
            if factor.is_call_of("strata") and not strata_allowed:
                raise ValueError(f"{factor.text} needs a model with a baseline hazard; use C().")
