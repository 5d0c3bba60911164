"""The columns that matching or strata absorb, since they never differ between rows compared."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np
import pandas as pd

from twophase._inputs.columns import Groups
from twophase._inputs.formulas.blocks import Block, Use, spans_intercept
from twophase._inputs.formulas.categories import Category
from twophase._inputs.formulas.factors import Factor, factor_values
from twophase._inputs.formulas.parsing import Term
from twophase._inputs.times import FollowUp
from twophase._numerics.arrays import Floats, Ints, group_representatives


@dataclass(frozen=True)
class Compared:
    """Groups within which a likelihood compares rows: each member's row and group, and their name."""

    rows: Ints
    groups: Ints
    name: str

    @classmethod
    def in_periods(cls, follow_up: FollowUp) -> Compared | None:
        """Group rows into the periods that no row's follow-up crosses, if there are several."""
        if follow_up.entry is None:
            return None
        order = np.argsort(follow_up.entry)
        opens = follow_up.entry[order][1:] >= np.maximum.accumulate(follow_up.exit[order])[:-1]
        return cls(order, np.append(0, np.cumsum(opens)), "risk sets") if opens.any() else None


def matched_factors(
    factors: dict[str, Factor], strata: Groups | None, compared: Compared | None
) -> set[str]:
    """Return the factors that are constant within the strata and the groups compared."""
    if compared is None and strata is not None:
        compared = Compared(np.arange(len(strata.codes)), strata.codes, "")
    if compared is None:
        return set()
    rows, groups = compared.rows, compared.groups
    groups, distinct = pd.factorize(groups * len(strata) + strata.codes[rows] if strata else groups)
    beside = rows[group_representatives(groups, len(distinct))][groups]
    columns = {text: factor_values(factor) for text, factor in factors.items()}
    return {t for t, own in columns.items() if np.array_equal(own[..., rows], own[..., beside])}


def absorbed_columns(
    blocks: dict[Term, list[Block]],
    factors: dict[str, Factor],
    codings: dict[Use, Floats],
    matched: set[str],
) -> dict[Block, list[int]]:
    """Return the columns that each block loses.

    A product of matched factors loses all. One whose other factors have a column for every level
    loses the last of those, as in R, since together they add up to such a product. A matched term
    that is crossed with nothing is left, to be refused: its effect is what was asked for.
    """
    crossed = {
        name
        for term in blocks
        if any(factor.text not in matched for factor in term)
        for factor in term
        for name in factor.values
    }
    lost = {}
    for term, own in blocks.items():
        if all(name in crossed for factor in term for name in factor.values):
            for block in own:
                parts = [_within(use, factors[use[0]], codings, matched) for use in block]
                flags = np.ones(1, dtype=bool)
                for part in parts:
                    flags = np.outer(part, flags).ravel()
                if flags.any() and any(text in matched for text, _ in block):
                    lost[block] = np.flatnonzero(flags).tolist()
    return lost


def _within(use: Use, factor: Factor, codings: dict[Use, Floats], matched: set[str]) -> np.ndarray:
    """Flag the columns of one factor that go into the absorbed products."""
    text, reduced = use
    count = codings[use].shape[1] if isinstance(factor, Category) else len(factor) - reduced
    flags = np.full(count, text in matched)
    if text not in matched and not reduced and spans_intercept(factor):
        to_one: np.ndarray = np.ones(count)
        if isinstance(factor, Category):
            to_one = np.linalg.lstsq(codings[use], np.ones(len(codings[use])))[0]
        flags[np.flatnonzero(np.abs(to_one) > 1e-9)[-1]] = True
    return flags
