"""The cohort behind a sample, whose centres, scales and quantiles a formula uses."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Collection
from contextlib import suppress
from dataclasses import replace
from functools import cache, cached_property
from typing import TypeVar

import numpy as np
import pandas as pd

from twophase._inputs.columns import Column
from twophase._inputs.formulas.factors import evaluate_factors, factor_values
from twophase._inputs.formulas.formula import Formula
from twophase._inputs.formulas.memory import (
    ASK_FOR_NUMBERS,
    OwnRows,
    Population,
    Represented,
    reads_alike,
)
from twophase._inputs.formulas.terms import Terms
from twophase._inputs.rows import Rows
from twophase._numerics.arrays import Bools, Floats, Ints
from twophase._support.warnings import TwoPhaseWarning
from twophase.designs.base import Design
from twophase.designs.chance import BEYOND_CHANCE

Built = TypeVar("Built")
_STEPS = 32  # the points at which two distributions are compared
_MOST_UNREACHED = 0.1  # so that a quantile is of the cohort to within that share at worst
_WHOLE, _WEIGHTED = "the whole cohort", "the sample's weights"


def population_of(
    data: pd.DataFrame, design: Design | None, id: Column | None = None
) -> Population:
    """Return the cohort that a frame and its design describe."""
    return Population(id=id) if design is None else SampledCohort(data, design)


class SampledCohort(Population):
    """A cohort with a design: known whole for some columns, and through the weights for the rest."""

    def __init__(self, data: pd.DataFrame, design: Design) -> None:
        super().__init__(_WHOLE)
        self.data, self.design = data, design

    @cached_property
    def _located(self) -> tuple[Ints, Ints, bool]:
        """The subjects' rows, each one's number in the design, and whether nobody is lacking."""
        found, numbers = self.design.cohort.locate(self.data, self.design.is_sampled)
        return found.rows, numbers[found.codes], len(found) == self.design.cohort_size

    @cached_property
    def _weights(self) -> Floats:
        """The weight of each row of the frame."""
        design, (positions, numbers, _) = self.design, self._located
        unreached = 0 if design.reach is None else design.reach.unreached.sum()
        if not design.has_weights or unreached > _MOST_UNREACHED * design.cohort_size:
            raise ValueError(
                "it needs the cohort's distribution, which this design's weights cannot give, since "
                f"many subjects had no chance of selection. {ASK_FOR_NUMBERS}"
            )
        by_subject, weights = np.zeros(len(design.subjects)), np.zeros(len(self.data))
        by_subject[design.sample] = design.sample_weights
        weights[positions] = by_subject[numbers]
        return weights

    def whole(self, rows: Rows, names: Collection[str]) -> Represented | None:
        """Return the whole cohort, unless a column has gaps or stand-ins outside the sample."""
        positions, numbers, is_everyone = self._located
        every = Rows(rows.data, positions)
        if not (is_everyone and reads_alike(rows, every, names)):
            return None
        drawn = self.design.unadjusted
        outside = ~drawn.is_sampled[numbers]
        if any(flags[outside].any() for flags in every.missing(names).values()):
            return None
        for name in names:
            values = every.numbers(name)
            if values is None:
                values = pd.factorize(every.cleaned(name), sort=True)[0]
            if _is_filled_in(values, outside, drawn.inclusion[numbers], numbers):
                return None
        return Represented(every, source=self.source)

    def weighted(self, rows: Rows, names: Collection[str]) -> Represented:
        """Return the measured rows with their weights."""
        return self.analysed(self.measured(rows, names), names)

    def measured(self, rows: Rows, names: Collection[str]) -> Rows:
        """Return every sampled subject's rows, whatever ``subset=`` keeps."""
        positions, numbers, _ = self._located
        sampled = Rows(rows.data, positions[self.design.is_sampled[numbers]])
        return sampled if reads_alike(rows, sampled, names) else rows

    def subjects(self, data: pd.DataFrame) -> Ints | None:
        """Return the number in the design of each row's subject, unless each has one row."""
        positions, numbers, _ = self._located
        if np.bincount(numbers).max() == 1:
            return None
        subjects = np.full(len(data), -1)
        subjects[positions] = numbers
        return subjects

    def analysed(self, rows: Rows, names: Collection[str]) -> Represented:
        """Return some sampled rows with their weights."""
        return Represented(rows, self._weights[rows.positions], _WEIGHTED)


def _is_filled_in(values: Floats, outside: Bools, chances: Floats, subjects: Ints) -> bool:
    """Say whether a column's values outside the sample are not like those that it stands for.

    They are if they are all one value, or if their distribution is further from the weighted
    sample's than the Dvoretzky-Kiefer-Wolfowitz bound allows. The weights are valid either way.
    """
    lucky = np.flatnonzero(~outside & (chances < 1) & ~np.isnan(values))
    unseen, seen = values[outside], values[lucky]
    if len(unseen) and (unseen == unseen[0]).all():
        return bool((seen != unseen[0]).any())
    reached = outside & (chances > 0)
    if not (len(lucky) and reached.any()):
        return False
    shares = 1 / chances[lucky] - 1
    shares /= shares.sum()
    steps = np.quantile(seen, np.linspace(0, 1, _STEPS), method="lower")
    observed = np.searchsorted(np.sort(values[reached]), steps, "right") / reached.sum()
    expected = np.cumsum(np.bincount(np.searchsorted(steps, seen), shares, _STEPS))
    by_subject = np.bincount(subjects[lucky], shares)
    noise = by_subject @ by_subject + 1 / np.count_nonzero(np.bincount(subjects[reached]))
    return bool(2 * np.exp(-2 * np.abs(observed - expected).max() ** 2 / noise) < BEYOND_CHANCE)


class ModelledCohort(Population):
    """A cohort in which a model fills in the ``expensive`` columns, so that the rest are known.

    The weights describe those columns if every sampled subject has them, and otherwise ``fitted``
    does. ``incomplete`` names those that some lack.
    """

    def __init__(
        self,
        data: pd.DataFrame,
        design: Design | None,
        expensive: Collection[str],
        incomplete: Collection[str],
        fitted: Callable[[], Represented],
        id: Column | None = None,
    ) -> None:
        super().__init__(_WHOLE, id)
        self.sample = None if design is None else SampledCohort(data, design)
        self.expensive, self.incomplete = set(expensive), set(incomplete)
        self.fitted = cache(fitted)

    def whole(self, rows: Rows, names: Collection[str]) -> Represented | None:
        """Return the whole cohort, for cheap columns."""
        return super().whole(rows, names) if self.expensive.isdisjoint(names) else None

    def weighted(self, rows: Rows, names: Collection[str]) -> Represented:
        """Return the sample with its weights if they serve, and else the fitted distribution."""
        if self.sample is not None and self.incomplete.isdisjoint(names):
            with suppress(ValueError):
                return self.sample.weighted(rows, names)
        return self.fitted()

    def analysed(self, rows: Rows, names: Collection[str]) -> Represented:
        """Return the analysed rows, for cheap columns."""
        if not self.expensive.isdisjoint(names):
            raise ValueError(f"it cannot be computed for the whole cohort. {ASK_FOR_NUMBERS}")
        return Represented(rows)


def told_apart(formula: Formula, terms: Terms, rows: Rows, expensive: Collection[str]) -> Formula:
    """Add to a formula, as they stand, the expensive columns whose values its terms put in groups.

    A model of groups alone would be a poor guide to the distribution within them.
    """
    added = []
    for name in formula.columns_of(formula.parsed.factors):
        if name in expensive and rows.numbers(name) is not None:
            own = [factor for factor in formula.parsed.factors if name in factor.values]
            found = evaluate_factors(
                terms.formula, rows, terms.states, None, True, terms.levels, own
            )
            values = [factor_values(factor) for factor in found.values()]
            if np.unique(np.vstack(values), axis=1).shape[1] < rows.cleaned(name).nunique():
                added.append(f"`{name}`")
    return replace(formula, text=" + ".join([formula.text, *added]))


def first_model(build: Callable[..., Built], formula: Formula) -> Built:
    """Make a first model of the whole cohort, whose statistics are those of the measured subjects.

    It is of the ``subset=`` if the other rows cannot be modelled. The second model gives any warnings.
    """
    formula = replace(formula, population=OwnRows())
    with warnings.catch_warnings(action="ignore", category=TwoPhaseWarning):
        try:
            return build(formula, subset=None)
        except ValueError:
            return build(formula)
