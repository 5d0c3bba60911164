"""How a tilt grows by the terms that the sample calls for.

It starts with every condition times every *primary* feature, which are the model's own functions of
the marker. Curves, products and changes of spread or shape then join by score tests. The tests
compare each measured value with its fitted distribution given the subject's outcome, which
selection on phase-one data leaves alone.
"""

from __future__ import annotations

import math
from dataclasses import dataclass

import numpy as np
from scipy.special import chdtrc

from twophase._numerics.arrays import Floats, Ints
from twophase._numerics.forward_selection import select_forward
from twophase._numerics.tilt.terms import independent_rows, standardise

MAX_ROUNDS = 4
_DEPENDENT = 1e-6


def knot_count(measured: int) -> int:
    """Return the number of hinges that a curve may have."""
    return round(math.pow(measured, 0.25))


@dataclass(frozen=True)
class ScoreTests:
    """Score tests of further terms of a tilt, on n measured subjects given their outcomes.

    Attributes
    ----------
    residuals, covariance : the features less their fitted means, and F-by-F-by-n.
    primary : the number of primary features, which come first.
    terms, feature_of : the tilt's present terms (by subjects), and the feature of each.
    outcome : the outcome's residuals, through which the model's coefficients act.
    """

    residuals: Floats
    covariance: Floats
    primary: int
    terms: Floats
    feature_of: Ints
    outcome: Floats

    def further(self, candidates: Floats, conditions: int) -> tuple[Ints, Ints]:
        """Return the ``candidate_terms`` that join the tilt, and the feature of each."""
        size, primary = len(self.outcome), self.primary
        shapes, simple = np.arange(primary, len(self.residuals)), np.arange(conditions + primary)
        curved = np.arange(len(simple), len(candidates))
        term_of = np.concatenate([np.tile(curved, primary), np.tile(simple, len(shapes))])
        feature_of = np.concatenate(
            [np.arange(primary).repeat(len(curved)), shapes.repeat(len(simple))]
        )
        room = (int(np.sqrt(size)) + conditions) * primary - len(self.terms)
        # Schwarz's threshold, raised where the candidates are so many that some would pass it.
        threshold = max(np.log(size), 2 * np.log(len(term_of) + 1))
        chosen = self._forward(candidates[term_of], feature_of, threshold, room)[0]
        return term_of[chosen], feature_of[chosen]

    def pvalue(self, variables: Floats) -> float:
        """Test some variables jointly against the primary features."""
        variables = standardise(variables[independent_rows(variables)])
        feature_of = np.arange(self.primary).repeat(len(variables))
        tiled = np.tile(variables, (self.primary, 1))
        chosen, total = self._forward(tiled, feature_of, 0, len(feature_of))
        return float(chdtrc(len(chosen), total)) if chosen else 1.0

    def _forward(
        self, terms: Floats, feature_of: Ints, threshold: float, most: int
    ) -> tuple[list[int], float]:
        # What is already estimated: the tilt, the free distribution, and the coefficients.
        each = np.arange(len(self.residuals))
        levels = np.ones((len(each), len(self.outcome)))
        known = len(self.terms) + 2 * len(each)
        terms = np.vstack([self.terms, levels, levels * standardise(self.outcome[None]), terms])
        feature_of = np.concatenate([self.feature_of, each, each, feature_of])
        contributions = terms * self.residuals[feature_of]
        score = contributions.sum(axis=1)
        variance = np.empty((len(terms), len(terms)))
        for feature in np.unique(feature_of):
            rows, later = (
                np.flatnonzero(feature_of == feature),
                np.flatnonzero(feature_of >= feature),
            )
            weighted = terms[later]
            weighted *= self.covariance[feature, feature_of[later]]
            block = terms[rows] @ weighted.T
            variance[np.ix_(rows, later)], variance[np.ix_(later, rows)] = block, block.T
        # Where the sample scatters more than the fit expects, a few outliers would pass any test.
        floor = _DEPENDENT * np.diagonal(variance) + 1e-12
        inflation = np.maximum(1.0, (contributions**2).sum(axis=1) / (floor / _DEPENDENT))
        return select_forward(score, variance, known, floor, threshold, most, inflation)
