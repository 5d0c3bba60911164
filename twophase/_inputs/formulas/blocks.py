"""The products of factors that give a formula's terms a matrix of full rank."""

from __future__ import annotations

import math
from collections.abc import Collection, Iterator
from functools import lru_cache
from itertools import combinations

import formulaic
import numpy as np
import pandas as pd

from twophase._inputs.formulas.categories import Category
from twophase._inputs.formulas.factors import Factor
from twophase._inputs.formulas.parsing import Term

Use = tuple[str, bool]  # a factor, and whether it loses a column
Block = tuple[Use, ...]  # factors to multiply, the first changing fastest


def spans_intercept(factor: Factor) -> bool:
    """Say whether a factor's columns add up to one, as dummies and a full spline basis do."""
    return isinstance(factor, Category) or (len(factor) > 1 and np.allclose(factor.sum(axis=0), 1))


def term_blocks(
    terms: tuple[Term, ...], factors: dict[str, Factor], intercept: bool
) -> dict[Term, list[Block]]:
    """Split each term that has columns into the products that keep the matrix of full rank."""
    texts = list(factors)
    spanning = tuple(map(spans_intercept, factors.values()))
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


def width(block: Block, factors: dict[str, Factor]) -> int:
    """Count the columns of a product."""
    uses = [(factors[text], reduced) for text, reduced in block]
    return math.prod(len(f.groups if isinstance(f, Category) else f) - less for f, less in uses)


def refuse_ambiguous(
    terms: tuple[Term, ...], factors: dict[str, Factor], absorbed: Collection[str]
) -> None:
    """Refuse a formula whose model in R lacks an effect that it has in patsy and formulaic.

    R drops a level of ``a`` in ``x:a`` if ``x`` is part of any earlier term, even of ``x:z``. Its
    model then depends on the order of the levels. Effects of ``absorbed`` factors do not count.
    """
    categorical = {text for text, factor in factors.items() if isinstance(factor, Category)}
    if not categorical or max(map(len, terms)) < 2:
        return
    own = [frozenset(factor.text for factor in term) for term in terms]
    wanted, in_r = dict[frozenset[str], Term](), set[frozenset[str]]()
    for number, term in enumerate(own):
        levelled = term & categorical
        reduced = {f for f in levelled if any(term - {f} <= earlier for earlier in own[:number])}
        wanted |= {term - lacking: terms[number] for lacking in _subsets(levelled)}
        in_r |= {term - lacking for lacking in _subsets(levelled - reduced)}
    for effect, source in wanted.items():
        if effect not in in_r and not effect.issubset(absorbed):
            lacking = ":".join(factor.text for factor in source if factor.text in effect)
            raise ValueError(
                f"The formula has {':'.join(factor.text for factor in source)} without {lacking}. "
                "R would then hold an effect at zero for one level, and patsy would not. Add "
                f"{lacking} to the formula, which gives patsy's model in both."
            )


def _subsets(items: frozenset[str]) -> Iterator[frozenset[str]]:
    for size in range(len(items) + 1):
        yield from map(frozenset, combinations(sorted(items), size))
