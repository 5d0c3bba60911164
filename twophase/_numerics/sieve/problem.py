"""The arrays that define a sieve likelihood.

The expensive covariates take the K distinct values that were measured, the *support*. Given the
cheap data of subject i, support point k has probability proportional to

    exp(tilt_ik) sum_j B_ij p_kj,

where B is the sieve basis and each column of the masses p sums to one. A sieve has either several
basis functions or a tilt.
"""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from twophase._numerics.arrays import Floats, Ints
from twophase._numerics.sieve.outcomes import Outcome


@dataclass(frozen=True)
class Products:
    """Columns that are each a cheap factor times a function of the expensive covariates.

    Column a, for subject i at support point k, is ``cheap[a, i] * features[feature_of[a], k]``.
    """

    cheap: Floats  # columns by subjects
    features: Floats  # features by support points
    feature_of: Ints  # columns

    @classmethod
    def empty(cls, subjects: int, points: int) -> Products:
        """Return no columns."""
        return cls(np.empty((0, subjects)), np.empty((0, points)), np.empty(0, dtype=np.intp))

    def __len__(self) -> int:
        return len(self.feature_of)

    def at(self, subjects: Ints, points: Ints) -> Floats:
        """Evaluate the columns (rows of the result) for paired subjects and support points."""
        return self.cheap[:, subjects] * self.features[:, points][self.feature_of]

    def slopes(self, coefficients: Floats) -> Floats:
        """Return each subject's coefficient on each feature (features by subjects)."""
        placed = np.zeros((len(self.features), len(self)))
        placed[self.feature_of, np.arange(len(self))] = coefficients
        return placed @ self.cheap

    def select(self, columns: Ints) -> Products:
        """Keep some columns, and the features that they use."""
        used, feature_of = np.unique(self.feature_of[columns], return_inverse=True)
        return Products(self.cheap[columns], self.features[used], feature_of)


@dataclass(frozen=True)
class Basis:
    """Non-negative functions of the cheap data that sum to one, a few of them non-zero at a time.

    Subject i has the value ``values[m, i]`` on function ``functions[m, i]``, and zero on the rest.
    No function is listed twice for one subject; a place that is not needed holds function -1 and
    value 0.
    """

    functions: Ints
    values: Floats

    @classmethod
    def histogram(cls, bins: Ints) -> Basis:
        """Return the indicators of bins numbered from zero."""
        return cls(bins[None, :], np.ones((1, len(bins))))

    @property
    def size(self) -> int:
        """The number of functions."""
        return int(self.functions.max()) + 1


@dataclass(frozen=True)
class SieveProblem:
    """A cohort, its regression model, and the sieve for its expensive covariates."""

    outcome: Outcome
    columns: Products
    offset: Floats
    point: Ints  # each subject's support point; -1 if unmeasured
    basis: Basis
    tilt: Products
