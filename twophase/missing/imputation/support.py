"""The values that a variable can be given, and the narrow bins that its sums run over.

An imputed value is one that some measured subject has. Sums over all of those would grow with the
square of the study, so neighbouring values form a bin, which one of them stands for.
"""

from __future__ import annotations

import heapq
from dataclasses import dataclass
from itertools import pairwise

import numpy as np
import pandas as pd

from twophase._inputs.formulas.factors import evaluate_factors
from twophase._inputs.formulas.terms import Terms
from twophase._inputs.rows import Rows
from twophase._numerics.arrays import Floats, Ints, group_sums
from twophase._numerics.tilt.terms import independent_rows, is_indicator
from twophase.missing.imputation.tail import TRANSFORMS, Tail
from twophase.missing.imputation.variables import ImputedVariable
from twophase.models.marginalized.visits import SUBJECT_FUNCTIONS

MAX_BINS = 64
FEWEST_BINS = 6


@dataclass(frozen=True)
class Support:
    """A variable's K distinct values, in rising order; those of any ``tail`` come first.

    Attributes
    ----------
    counts : the number of measured subjects that each stands for.
    features : the primary features (F-by-K), standardised among those subjects.
    """

    values: Floats
    counts: Floats
    features: Floats
    is_category: bool
    tail: Tail | None

    @classmethod
    def of(cls, variable: ImputedVariable, terms: list[Terms], tail: Tail | None = None) -> Support:
        """Find the values. With no ``tail``, those below a limit are not among them."""
        values, counts = np.unique(variable.values[variable.known], return_counts=True)
        if tail is not None:
            kept, size = values >= tail.limit, len(tail.values)
            each = (variable.below.sum() + counts[~kept].sum()) / size
            values = np.append(tail.values, values[kept])
            counts = np.append(np.full(size, each), counts[kept])
        features, shares = _features(variable, values, terms), counts / counts.sum()
        features -= (features @ shares)[:, None]
        features /= np.sqrt(features**2 @ shares)[:, None]
        return cls(values, counts.astype(np.float64), features, variable.labels is not None, tail)

    @property
    def tail_size(self) -> int:
        """The number of values that are assumed, and not measured."""
        return 0 if self.tail is None else len(self.tail.values)

    def places(self, values: Floats) -> Ints:
        """Return the positions of some values, or of the next lower ones."""
        return np.maximum(np.searchsorted(self.values, values, "right") - 1, 0)


def _features(variable: ImputedVariable, values: Floats, terms: list[Terms]) -> Floats:
    """Return a category's indicators, or the model's own functions of a number."""
    if variable.labels is not None:
        return np.eye(len(values))[1:]
    rows = [np.empty((0, len(values)))]
    for own in terms:
        rows += _model_functions(own, variable.name, values)
    steps = np.count_nonzero(np.diff(np.vstack(rows), axis=1).any(axis=0))
    if variable.scale != "linear" or variable.below.any() or 2 * steps < len(values) - 1:
        rows.append(TRANSFORMS[variable.scale][0](values)[None])
    every = np.vstack(rows)
    return every[independent_rows(every)]


def _model_functions(terms: Terms, name: str, values: Floats) -> list[Floats]:
    formula = terms.formula
    factors = [
        factor
        for factor in formula.parsed.factors
        if formula.columns_of([factor]) == [name]
        and not set(factor.functions) & set(SUBJECT_FUNCTIONS)
    ]
    rows = Rows(pd.DataFrame({name: values}))
    found = evaluate_factors(formula, rows, terms.states, None, True, terms.levels, factors)
    uses = dict.fromkeys(use for block in terms.blocks for use in block if use[0] in found)
    return [terms.factor_columns(use, found[use[0]]) for use in uses]


@dataclass(frozen=True)
class Bins:
    """Runs of a support's values.

    Attributes
    ----------
    of_value : each value's bin.
    points : the value that stands for each bin.
    counts : the number of measured subjects in each.
    groups : the free mass that each has; those of a tail share one.
    donors, starts : the values' positions, once for each subject, and where each bin's begin.
    """

    of_value: Ints
    points: Ints
    counts: Floats
    groups: Ints
    donors: Ints
    starts: Ints

    @classmethod
    def of(cls, support: Support, metric: Floats, tolerance: float) -> Bins:
        """Split until the rows of ``metric`` (by values) vary by at most ``tolerance`` within bins."""
        size, counts = len(support.values), support.counts
        edges = np.arange(size + 1)
        if not support.is_category and size > FEWEST_BINS:
            fixed = {0, support.tail_size, size}
            for feature in filter(is_indicator, support.features):
                fixed.update((np.flatnonzero(np.diff(feature)) + 1)[:MAX_BINS].tolist())
            edges = _split(metric, counts / counts.sum(), sorted(fixed), tolerance)
        of_value = np.arange(len(edges) - 1).repeat(np.diff(edges))
        totals = group_sums(of_value, counts, len(edges) - 1)
        means = group_sums(of_value, (metric * counts).T, len(totals)) / totals[:, None]
        # Rounded, so that the last bits do not choose between two values.
        distances = ((metric.T - means[of_value]) ** 2).sum(axis=1).round(7)
        points = np.array([a + distances[a:b].argmin() for a, b in pairwise(edges)])
        repeats = np.where(np.arange(size) < support.tail_size, 1, counts).astype(np.intp)
        starts = np.append(0, np.cumsum(repeats))[edges]
        groups = np.append(0, np.cumsum(edges[1:-1] >= support.tail_size))
        return cls(of_value, points, totals, groups, np.arange(size).repeat(repeats), starts)

    def shares_of(self, reach: Ints) -> Floats:
        """Return the share of each bin (by subjects) that is among the first ``reach`` donors."""
        return np.clip((reach - self.starts[:-1, None]) / np.diff(self.starts)[:, None], 0, 1)

    def donor(self, bins: Ints, fractions: Floats, reach: Ints) -> Ints:
        """Return the value that lies a fraction of the way through what is in reach of each bin."""
        first, stop = self.starts[bins], np.minimum(self.starts[bins + 1], reach)
        places = first + (fractions * (stop - first)).astype(np.intp)
        return self.donors[np.clip(places, first, stop - 1)]


def _split(metric: Floats, shares: Floats, edges: list[int], tolerance: float) -> Ints:
    """Keep making the cut that takes most from the variance within bins."""
    mass = np.append(0, np.cumsum(shares))
    sums = np.pad(np.cumsum(metric * shares, axis=1), [(0, 0), (1, 0)])

    def between(first: Ints | slice, stop: Ints | slice) -> Floats:
        totals = sums[:, stop] - sums[:, first]
        return np.asarray((totals * totals).sum(axis=0) / (mass[stop] - mass[first]))

    def add_best(first: int, stop: int) -> None:
        if stop - first > 1:
            low, cuts, high = slice(first, first + 1), slice(first + 1, stop), slice(stop, stop + 1)
            gains = (between(low, cuts) + between(cuts, high) - between(low, high)).round(9)
            heapq.heappush(offers, (-gains.max(), first + 1 + int(gains.argmax()), first, stop))

    offers: list[tuple[float, int, int, int]] = []
    left = (metric**2 @ shares).sum() - between(np.array(edges[:-1]), np.array(edges[1:])).sum()
    for run in pairwise(edges):
        add_best(*run)
    while offers and len(edges) <= MAX_BINS and (left > tolerance or len(edges) <= FEWEST_BINS):
        loss, cut, first, stop = heapq.heappop(offers)
        edges.append(cut)
        left += loss
        add_best(first, cut)
        add_best(cut, stop)
    return np.sort(edges)
