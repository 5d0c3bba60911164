"""An imputed variable's distribution given the others: the sieve's tilt, on the bins of its values."""

from __future__ import annotations

from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

import numpy as np

from twophase._numerics.arrays import Floats, Ints, quadratic_forms
from twophase._numerics.candidate_scores import ScorePart, normalize
from twophase._numerics.small_sample import TINY
from twophase._numerics.tilt.growth import ScoreTests, knot_count
from twophase._numerics.tilt.terms import (
    Term,
    candidate_terms,
    is_indicator,
    shape_features,
    term_values,
)
from twophase.missing.imputation.support import Bins, Support

# Of a slope, for an indicator or two standard deviations: it only keeps sparse levels finite.
PRIOR_SD = 2.5
_WITHIN_BINS = 0.01  # of the unexplained variance, where everyone is imputed
_LEAST_UNEXPLAINED = 0.01
_SHARES = (1.0, 0.3, 0.0)  # of a normal marker's tilt, which a strong one may overshoot
_STRONG = 3.0
_MOST_CURVED = 20
_MOST_CANDIDATES = 2500  # the score tests hold their covariance matrix


class Grown(NamedTuple):
    """A term that joined the tilt. Its bases are ``weights @ conditions``."""

    weights: Floats
    term: Term
    center: float
    sd: float
    feature: int


@dataclass(frozen=True)
class Marker:
    """The distribution. Its parameters are the free log masses, and then the tilt's coefficients.

    Attributes
    ----------
    features : the primary ones and then those of shape, at the R bins.
    log_base, masses : the log masses are ``log_base + masses @ parameters``.
    units : what turns each of the tilt's coefficients into a slope on the scale of ``PRIOR_SD``.
    """

    support: Support
    bins: Bins
    features: Floats
    log_base: Floats
    masses: Floats
    units: Floats
    grown: tuple[Grown, ...] = ()

    @classmethod
    def begin(
        cls, support: Support, places: Ints, conditions: Floats, response: Floats, unknown: float
    ) -> tuple[Marker, Floats]:
        """Return the first tilt and its starting values, which are right for a normal marker.

        The measured subjects have these ``places`` in the support, ``conditions`` and standardised
        ``response``. A share of the cohort is ``unknown``.
        """
        seen = support.features[:, places]
        slopes = regress(seen, np.vstack([conditions, response]))
        residuals = seen - slopes @ np.vstack([conditions, response])
        unexplained = np.atleast_2d(np.cov(residuals, bias=True))
        unexplained += _LEAST_UNEXPLAINED * np.eye(len(seen))
        metric = np.linalg.solve(np.linalg.cholesky(unexplained), support.features)
        bins = Bins.of(support, metric, _WITHIN_BINS * len(metric) / np.sqrt(unknown))

        features = support.features
        if not support.is_category:
            features = np.vstack([features, shape_features(features, places)])
        log_base = np.zeros(len(bins.counts))
        if support.tail is not None:
            assumed = np.log(np.bincount(bins.of_value[: support.tail_size], support.tail.masses))
            log_base[: len(assumed)] = assumed
        masses = np.eye(bins.groups[-1] + 1)[bins.groups]
        counts, at_bins = bins.counts @ masses, support.features[:, bins.points]
        tilt, centred = (
            np.linalg.solve(unexplained, slopes[:, :-1]),
            at_bins - seen.mean(axis=1)[:, None],
        )
        logs = at_bins.T @ tilt @ conditions
        narrowing = np.linalg.inv(unexplained) - np.linalg.inv(
            unexplained + np.cov(seen - residuals)
        )
        guess = -logs.mean(axis=1) - quadratic_forms(centred, narrowing) / 2
        starts = {
            share: _free_masses(share * logs + log_base[:, None], share * guess, bins, places)
            for share in (_SHARES if logs.std(axis=1).max() > _STRONG else _SHARES[:1])
        }
        share = max(starts, key=lambda own: starts[own][0])
        free, tilt, reference = starts[share][1], share * tilt, counts.argmax()
        feature_units = [
            np.ptp(own) if is_indicator(own) else min(left, 1.0)
            for own, left in zip(
                support.features, 1 / np.linalg.inv(unexplained).diagonal(), strict=True
            )
        ]
        units = np.outer(feature_units, [unit_of(row) for row in conditions]).ravel()
        marker = cls(
            support,
            bins,
            features[:, bins.points],
            log_base,
            np.delete(masses, reference, 1),
            units,
        )
        return marker, np.append(np.delete(free - free[reference], reference), tilt)

    @property
    def primary(self) -> int:
        """The number of primary features."""
        return len(self.support.features)

    @property
    def nodes(self) -> Floats:
        """The values that stand for the bins, R-by-1."""
        return self.support.values[self.bins.points, None]

    @cached_property
    def precision(self) -> Floats:
        """The prior precision of each parameter."""
        return np.append(np.zeros(self.masses.shape[1]), (self.units / PRIOR_SD) ** 2)

    @cached_property
    def skew_of_draws(self) -> Floats:
        """What to add to normal draws of the log masses, so that they have a gamma variable's mean."""
        counts = np.bincount(self.bins.groups, self.bins.counts)
        return np.asarray(-0.5 / counts[self.bins.groups])

    def parts(self, conditions: Floats, start: int) -> list[ScorePart]:
        """Return the tilt's score for some subjects, if its parameters begin at ``start``."""
        terms = [(feature, conditions) for feature in range(self.primary)]
        for own in self.grown:
            values = (own.term.of(own.weights @ conditions) - own.center) / own.sd
            terms.append((own.feature, values[None]))
        parts, start = [], start + self.masses.shape[1]
        for feature, columns in terms:
            parts.append(ScorePart(start, self.features[feature, :, None], columns))
            start += len(columns)
        return parts

    def log_weights(
        self, parts: list[ScorePart], params: Floats, start: int, shift: Floats | None = None
    ) -> Floats:
        """Return the log chance of each bin (by subjects), less a constant for each subject."""
        free = params[start : start + self.masses.shape[1]]
        base = self.log_base + self.masses @ free + (0.0 if shift is None else shift)
        features = [base, *(part.residuals[:, 0] for part in parts)]
        slopes = [params[part.positions] @ part.columns for part in parts]
        return np.asarray(np.array(features).T @ np.array([np.ones(len(slopes[0])), *slopes]))

    def tests(
        self, conditions: Floats, response: Floats, weights: Floats, seen: Floats
    ) -> ScoreTests:
        """Return tests on subjects whose bins have these chances, before and after measurement."""
        features, parts = self.features, self.parts(conditions, 0)
        mean = features @ weights
        feature_of = np.arange(self.primary).repeat(len(conditions))
        return ScoreTests(
            features @ seen - mean,
            (features[:, None] * features) @ weights - mean[:, None] * mean,
            self.primary,
            np.vstack([part.columns for part in parts]),
            np.append(feature_of, [own.feature for own in self.grown]).astype(np.intp),
            response - regress(response[None], conditions)[0] @ conditions,
        )

    def grow(self, tests: ScoreTests, conditions: Floats, response: Floats, own: Floats) -> Marker:
        """Add the terms that the ``tests`` call for, at the distribution's ``own`` parameters."""
        count, primary = len(conditions), self.primary
        slopes = own[self.masses.shape[1] :][: primary * count].reshape(primary, count)
        indexes = np.vstack([slopes, regress(response[None], conditions)])
        spreads = (indexes @ conditions).std(axis=1, keepdims=True)
        weights = np.vstack([np.eye(count), indexes / np.where(spreads > 1e-9, spreads, np.inf)])
        bases = weights @ conditions
        terms = candidate_terms(bases, slopes, knot_count(len(response)), _MOST_CURVED)
        simple = count + primary
        if (len(terms) - simple) * primary + simple * len(self.features) > _MOST_CANDIDATES:
            return self
        grown, units = list(self.grown), list(self.units)
        for number, feature in zip(*tests.further(term_values(terms, bases), count), strict=True):
            term, values = terms[number], terms[number].of(bases)
            alone = Term(tuple(range(len(term.rows))), term.knot)
            grown.append(
                Grown(weights[list(term.rows)], alone, values.mean(), values.std(), feature)
            )
            units.append(unit_of(values / values.std()))
        return replace(self, grown=tuple(grown), units=np.array(units))


def _free_masses(logs: Floats, guess: Floats, bins: Bins, places: Ints) -> tuple[float, Floats]:
    """Match the masses to the counts under a tilt; return the log-likelihood, and their logs."""
    groups, counts = bins.groups, np.bincount(bins.groups, bins.counts)
    free = np.log(counts) + np.bincount(groups, guess * bins.counts) / counts
    for _ in range(3):
        weights, totals = normalize(logs + free[groups, None])
        free += np.log(counts / np.maximum(np.bincount(groups, weights.sum(axis=1)), TINY))
    own = bins.of_value[places]
    return float((logs[own, np.arange(len(own))] + free[groups[own]] - totals).sum()), free


def unit_of(standardised: Floats) -> float:
    """Return an indicator's range, and two standard deviations of anything else."""
    spread = float(np.ptp(standardised))
    return spread if spread > 0 and is_indicator(standardised) else 2.0


def regress(values: Floats, predictors: Floats) -> Floats:
    """Return the slopes of each row of ``values`` on standardised predictors, which may be redundant."""
    centred = predictors - predictors.mean(axis=1, keepdims=True)
    gram = centred @ centred.T + np.eye(len(centred))
    return np.asarray(np.linalg.solve(gram, centred @ values.T).T)
