"""The functions of the marker, and of its conditions, that a tilt is made of."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import combinations
from typing import NamedTuple

import numpy as np
from scipy.linalg import qr

from twophase._numerics.arrays import Floats, Ints

MAX_PAIRED = 12
_WINSOR = 4.0


class Term(NamedTuple):
    """The product of some standardised *bases*, or with a ``knot`` a hinge in one."""

    rows: tuple[int, ...]
    knot: float | None = None

    @property
    def is_straight(self) -> bool:
        """Whether it is one of the bases itself."""
        return len(self.rows) == 1 and self.knot is None

    def of(self, bases: Floats) -> Floats:
        """Evaluate it. A curve or product is held level far out, where few were measured."""
        if self.is_straight:
            return np.asarray(bases[self.rows[0]])
        own = np.clip(bases[list(self.rows)], -_WINSOR, _WINSOR)
        if self.knot is None:
            return np.asarray(own.prod(axis=0))
        return np.asarray(np.maximum(own[0] - self.knot, 0))


def candidate_terms(bases: Floats, slopes: Floats, knots: int, most_curved: int) -> list[Term]:
    """Return the conditions, each feature's fitted index, and then curves and products.

    ``slopes`` (features by conditions) are the tilt's coefficients. The ``bases`` are the
    conditions, those indexes, and the outcome's index. Where the conditions are many, those most
    related to the marker are curved and paired.
    """
    features, count = slopes.shape
    ranked = np.argsort(-np.abs(slopes).max(axis=0)).tolist()
    indexes = range(count, len(bases)) if count > 1 else ()
    terms = [Term((row,)) for row in range(count + features)]
    for row in (*sorted(ranked[:most_curved]), *indexes):
        own = np.clip(bases[row], -_WINSOR, _WINSOR)
        if not is_indicator(own):
            bends = np.quantile(own, np.arange(1, knots + 1) / (knots + 1))
            terms += [Term((row,) * 2), Term((row,) * 3), *(Term((row,), bend) for bend in bends)]
    return terms + [Term(pair) for pair in combinations(sorted(ranked[:MAX_PAIRED]), 2)]


def term_values(terms: Sequence[Term], bases: Floats) -> Floats:
    """Return some terms, standardised, by subjects."""
    values = np.empty((len(terms), bases.shape[1]))
    for row, term in zip(values, terms, strict=True):
        row[:] = term.of(bases)
        row -= row.mean()
        row /= np.sqrt(row @ row / len(row)) or 1.0
    return values


def shape_features(features: Floats, points: Ints | slice) -> Floats:
    """Return smooth functions through which the spread and the skew of each feature can change.

    The measured subjects have the values at ``points``.
    """
    shapes = []
    for feature in features:
        if not is_indicator(feature):
            centred = standardise(feature[None], points)[0]
            damped = np.arcsinh(centred)
            shapes += [centred**2, damped, damped**2]
            lowest = np.partition(np.unique(centred), 1)[:2]
            gap = max(lowest[1] - lowest[0], 0.05)
            shapes += [np.log(centred - lowest[0] + gap)]
    return standardise(np.reshape(shapes, (-1, features.shape[1])), points)


def is_indicator(values: Floats) -> bool:
    """Say whether there are no more than two values."""
    return not ((values > values.min()) & (values < values.max())).any()


def independent_rows(rows: Floats) -> Ints:
    """Return a set of rows that, with a constant, spans them all and has no redundant member."""
    varying = np.flatnonzero(np.ptp(rows, axis=1) > 0)
    if len(varying) < 2:
        return varying
    triangle, order = qr(np.corrcoef(rows[varying]), mode="r", pivoting=True)
    return np.sort(varying[order[np.abs(np.diagonal(triangle)) > 1e-10]])


def standardise(rows: Floats, among: Ints | slice = slice(None)) -> Floats:
    """Give each row a mean of zero and a spread of one ``among`` some of its places."""
    sd = rows[:, among].std(axis=1, keepdims=True)
    return (rows - rows[:, among].mean(axis=1, keepdims=True)) / np.where(sd > 0, sd, 1.0)
