"""The right-hand side of a formula as a matrix, and the record that rebuilds it for new rows."""

from __future__ import annotations

import math
import re
from collections.abc import Iterable
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

import formulaic
import numpy as np
import pandas as pd
import patsy
import statsmodels.formula
from formulaic.transforms.contrasts import Contrasts
from patsy.contrasts import code_contrast_matrix

from twophase._inputs.columns import (
    Groups,
    as_groups,
    as_numbers,
    cross,
    holds_numbers,
    refuse_dates,
    refuse_numbers_as_text,
    refuse_rows,
)
from twophase._inputs.expression import Expression
from twophase._inputs.formula import Formula, Functions, Term
from twophase._inputs.rows import Rows
from twophase._inputs.transforms import Category, check_width
from twophase._numerics.arrays import Floats
from twophase._support.messages import counted
from twophase._support.storage import Stored

MAX_CELLS = 1_000_000_000
Factor = Category | Floats  # numbers are columns-by-rows
Block = tuple[tuple[str, bool], ...]  # factors to multiply, and whether each loses a column


def check_cells(rows: int, columns: int) -> None:
    """Refuse a matrix of covariates that is past the size limits."""
    check_width(columns)
    if rows * columns > MAX_CELLS:
        raise ValueError(
            f"The model has {rows:,} rows of {columns:,} columns; the limit is {MAX_CELLS:,} cells."
        )


@dataclass(frozen=True)
class Covariates:
    """``exog`` is n-by-p and stored by column, so ``exog.T`` is a contiguous p-by-n array."""

    exog: Floats
    offset: Floats | None = None
    strata: Groups | None = None


@dataclass(frozen=True, eq=False)
class Terms(Stored):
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
    """

    formula: Formula
    names: list[str]
    positions: dict[str, list[int]]
    has_intercept: bool
    blocks: list[Block]
    states: dict[str, list[dict[str, Any]]]
    levels: dict[str, Groups]
    codings: dict[tuple[str, bool], Floats]
    strata: Groups | None

    @classmethod
    def learn(
        cls,
        formula: Formula,
        rows: Rows,
        *,
        intercept: bool = True,
        functions: Functions | None = None,
    ) -> tuple[Terms, Covariates]:
        """Learn the terms on complete rows, and return them with those rows' covariates.

        With ``intercept=False`` the model has a baseline in its place: factors are coded as if
        there were an intercept, and ``strata()`` is allowed.
        """
        states: dict[str, list[dict[str, Any]]] = {}
        factors = evaluate_factors(formula, rows, states, functions)
        return cls.of_factors(formula, rows, factors, states, intercept=intercept)

    @classmethod
    def of_factors(
        cls,
        formula: Formula,
        rows: Rows,
        factors: dict[str, Factor],
        states: dict[str, list[dict[str, Any]]],
        *,
        intercept: bool,
    ) -> tuple[Terms, Covariates]:
        """Do what ``learn`` does, with factors that have been evaluated already."""
        parsed = formula.parsed
        _check_specials(parsed.terms, strata_allowed=not intercept)
        has_intercept = intercept and parsed.has_intercept
        term_blocks = _term_blocks(parsed.terms, factors, has_intercept or not intercept)
        blocks = [block for own in term_blocks.values() for block in own]
        check_cells(len(rows), sum(_width(block, factors) for block in blocks) + has_intercept)

        like_patsy = statsmodels.formula.options.formula_engine == "patsy"
        labels = {
            factor.text: parsed.typed[factor.text] if like_patsy else factor.text
            for term in term_blocks
            for factor in term
        }
        codings, suffixes = {}, {}
        for text, reduced in {use for block in blocks for use in block}:
            factor = factors[text]
            if isinstance(factor, Category):
                codings[text, reduced], suffixes[text, reduced] = _code(
                    text, factor, reduced, like_patsy
                )
            else:
                first = 0 if like_patsy or "include_intercept=True" in text else 1
                numbered = [f"[{first + i}]" for i in range(reduced, len(factor))]
                suffixes[text, reduced] = numbered if len(factor) > 1 else [""]
        names = ["Intercept"] * has_intercept
        positions = {name: [0] for name in names}
        for term, own in term_blocks.items():
            start = len(names)
            for block in own:
                names += _column_names([labels[use[0]] + s for s in suffixes[use]] for use in block)
            if len(names) > start:
                positions[":".join(labels[f.text] for f in term)] = list(range(start, len(names)))

        levels = {
            t: f.groups.take(rows.positions[:0])
            for t, f in factors.items()
            if isinstance(f, Category)
        }
        strata = _crossed_strata(parsed.terms, factors, len(rows))
        known = None if strata is None else strata.take(rows.positions[:0])
        terms = cls(
            formula, names, positions, has_intercept, blocks, states, levels, codings, known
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
        strata = _crossed_strata(self.formula.parsed.terms, factors, len(rows))
        if strata is not None and self.strata is not None:
            strata = known_groups(strata, self.strata)
        return self._assemble(factors, len(rows), strata)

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
            matrix[filled : filled + len(product)] = product
            filled += len(product)
        offset = None
        for term in self.formula.parsed.terms:
            if term[0].is_call_of("offset"):
                values = factors[term[0].text]
                if isinstance(values, Category) or len(values) != 1:
                    raise ValueError(f"{term[0].text} must be one column of numbers.")
                offset = values[0] + (0.0 if offset is None else offset)
        return Covariates(matrix.T, offset, strata)

    def factor_columns(self, use: tuple[str, bool], factor: Factor) -> Floats:
        """Return the columns (by rows) that one use of a factor in a block contributes."""
        if isinstance(factor, Category):
            return self.codings[use].T.take(factor.groups.codes, axis=1)
        return factor[use[1] :]


def known_groups(groups: Groups, known: Groups) -> Groups:
    """Renumber groups as those of a fit, and refuse one that the fit did not see."""
    numbers = known.find(groups.labels)
    unseen = (numbers < 0) & (groups.counts() > 0)
    if unseen.any():
        raise ValueError(
            f"The fit did not see {groups.describe(unseen)} "
            f"({counted(groups.counts()[unseen].sum(), 'row')}); "
            f"it knows {known.describe(np.ones(len(known), dtype=bool))}."
        )
    return Groups(numbers[groups.codes], known.labels, known.names)


def _loosely(label: str) -> str:
    return re.sub(r"[\s`]", "", label).replace('"', "'")


def _check_specials(terms: Iterable[Term], strata_allowed: bool) -> None:
    for term in terms:
        for factor in term:
            if factor.is_call_of("offset") and len(term) > 1:
                raise ValueError(f"{factor.text} cannot be in an interaction.")
            if factor.is_call_of("strata") and not strata_allowed:
                raise ValueError(f"{factor.text} needs a model with a baseline hazard; use C().")


def evaluate_factors(
    formula: Formula,
    rows: Rows,
    states: dict[str, list[dict[str, Any]]],
    functions: Functions | None = None,
    extrapolate: bool = False,
    levels: dict[str, Groups] | None = None,
    only: Iterable[Expression] | None = None,
) -> dict[str, Factor]:
    """Evaluate the formula's factors, or ``only`` some of them, on complete rows."""
    factors: dict[str, Factor] = {}
    every = (factor for term in formula.parsed.terms for factor in term)
    for expression in dict.fromkeys(every if only is None else only):
        text = expression.text
        if expression.is_name:
            values = rows.numbers(text)
            values = rows.cleaned(text) if values is None else values
        else:
            own = states.setdefault(text, [])
            values = formula.evaluate(expression, rows, own, functions, extrapolate)
        categorical = None if levels is None else text in levels
        factor = _as_factor(values, expression, rows, categorical)
        if levels is not None and isinstance(factor, Category):
            factor = Category(known_groups(factor.groups, levels[text]))
        factors[text] = factor
    return factors


def _as_factor(values: Any, expression: Expression, rows: Rows, categorical: bool | None) -> Factor:
    """Read a factor as numbers or categories: as in the fit if ``categorical`` says, else by type."""
    if isinstance(values, Category):
        return values
    text = expression.text
    if np.shape(values)[:1] != (len(rows),):
        raise ValueError(f"{text} does not give one value for each row.")
    if np.ndim(values) == 1 and (categorical or getattr(values, "dtype", None) != np.float64):
        column = pd.Series(values, copy=False).set_axis(rows.index).rename(text)
        if categorical is None and not (holds_numbers(column) or expression.is_call_of("offset")):
            refuse_dates(column)
            groups = as_groups(column)
            if pd.api.types.is_string_dtype(column.dtype):
                refuse_numbers_as_text(text, groups)
            if column.dtype.kind == "b":
                flags = column.to_numpy(bool).astype(np.intp)
                groups = Groups(flags, [False, True], groups.names)
            return Category(groups)
        if categorical:
            return Category(as_groups(column))
        values = as_numbers(column, allow_missing=True)
    numbers = np.atleast_2d(np.asarray(values, dtype=np.float64).T)
    if not np.isfinite(numbers).all():
        named = pd.Series(index=rows.index, name=text, dtype=float)
        refuse_rows(
            np.asarray(~np.isfinite(numbers).all(axis=0)), named, "is infinite or undefined"
        )
    return numbers


def _spans_intercept(factor: Factor) -> bool:
    """Say whether a factor's columns add up to one, as dummies and a full spline basis do."""
    return isinstance(factor, Category) or (len(factor) > 1 and np.allclose(factor.sum(axis=0), 1))


def _term_blocks(
    terms: tuple[Term, ...], factors: dict[str, Factor], intercept: bool
) -> dict[Term, list[Block]]:
    """Split each term that has columns into the products that keep the matrix of full rank."""
    texts = list(factors)
    spanning = tuple(map(_spans_intercept, factors.values()))
    blocks: dict[Term, list[Block]]
    if any(spanning):
        numbers = tuple(tuple(texts.index(factor.text) for factor in term) for term in terms)
        blocks = {
            term: [tuple((texts[number], reduced) for number, reduced in block) for block in own]
            for term, own in zip(terms, _reductions(numbers, spanning, intercept), strict=True)
        }
    else:
        blocks = {term: [tuple((factor.text, False) for factor in term)] for term in terms}
    return {
        term: own
        for term, own in blocks.items()
        if not all(factor.is_call_of("strata") or factor.is_call_of("offset") for factor in term)
    }


@lru_cache(maxsize=256)
def _reductions(
    terms: tuple[tuple[int, ...], ...], spanning: tuple[bool, ...], intercept: bool
) -> list[list[list[tuple[int, bool]]]]:
    """Ask formulaic, on a stand-in frame of two rows, which factors must lose a column."""
    stand_in = {
        f"f{number}": pd.Categorical(["a", "b"]) if spans else [1.0, 2.0]
        for number, spans in enumerate(spanning)
    }
    written = [":".join(f"f{number}" for number in term) for term in terms]
    text = " + ".join(["1" if intercept else "0", *written])
    structure = formulaic.model_matrix(text, pd.DataFrame(stand_in)).model_spec.structure
    return [
        [[(int(use.factor.expr[1:]), use.reduced) for use in block.factors] for block in own]
        for _, own, _ in structure[intercept:]
    ]


def _width(block: Block, factors: dict[str, Factor]) -> int:
    uses = [(factors[text], reduced) for text, reduced in block]
    return math.prod(len(f.groups if isinstance(f, Category) else f) - less for f, less in uses)


def _code(text: str, factor: Category, reduced: bool, like_patsy: bool) -> tuple[Floats, list[str]]:
    """Return a factor's levels-by-columns coding, and what each column adds to its label."""
    levels, contrast = factor.groups.labels, factor.contrast
    if reduced and len(levels) < 2:
        raise ValueError(
            f"{text} has the single value {levels[0]!r} in the rows analysed, so its effect "
            "cannot be estimated. Remove it from the formula."
        )
    if isinstance(contrast, Contrasts):
        frame = contrast.get_coding_matrix(levels, reduced_rank=reduced)
        pattern = contrast.get_factor_format(levels, reduced_rank=reduced)
        return frame.to_numpy(float), [pattern.format(name="", field=c) for c in frame.columns]
    try:
        coded = code_contrast_matrix(not reduced, levels, contrast, default=patsy.Treatment)
    except patsy.PatsyError as error:
        raise ValueError(f"Cannot code {text}, whose levels are {levels}: {error}") from error
    is_bare_flag = levels[0] is False and not text.startswith("C(")
    return coded.matrix, [
        ""
    ] if reduced and is_bare_flag and not like_patsy else coded.column_suffixes


def _column_names(parts: Iterable[list[str]]) -> list[str]:
    names, *others = parts
    for other in others:
        names = [f"{left}:{right}" for right in other for left in names]
    return names


def _crossed_strata(terms: Iterable[Term], factors: dict[str, Factor], size: int) -> Groups | None:
    texts = dict.fromkeys(f.text for term in terms for f in term if f.is_call_of("strata"))
    parts = [factor.groups for text in texts if isinstance(factor := factors[text], Category)]
    return cross(parts, size) if parts else None
