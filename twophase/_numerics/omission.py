"""How far leaving out some event-free subjects moves a log-linear model of the events."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np
from scipy.special import gammaln, logsumexp

from twophase._numerics.arrays import Bools, Floats, Ints, group_sums

_ROUNDING = 1e-9
_STEPS = 25
_CONVERGED = 1e-2  # the Newton decrement before the last step; the result only meets a limit


def whiten(exog: Floats) -> Floats:
    """Return orthonormal columns that span the centred columns of an n-by-p matrix."""
    centred = exog - exog.mean(axis=0)
    gram = centred.T @ centred
    lengths = np.sqrt(gram.diagonal())
    varies = lengths > _ROUNDING * np.abs(exog[0]) * np.sqrt(len(exog))
    scale = varies / np.where(varies, lengths, 1.0)
    variances, axes = np.linalg.eigh(gram * np.outer(scale, scale))
    kept = variances > _ROUNDING
    return centred @ (scale[:, None] * axes[:, kept] / np.sqrt(variances[kept]))


def explained_directions(
    terms: Floats, known: Ints, levels: Ints | None, values: Floats | None
) -> tuple[Floats, Floats]:
    """Return a variable's canonical variates with whitened terms, and their squared correlations.

    The terms are those of the subjects in ``known``; the variates are for everyone, a row each.
    They follow a line in the variable's ``values``, and the means of its ``levels`` about that.
    """
    parts = []
    if values is not None and np.ptp(values[known]):
        line = values - values[known].mean()
        line /= np.linalg.norm(line[known])
        slopes = line[known] @ terms
        if levels is None:
            return line[None], np.array([slopes @ slopes])
        by_level = np.zeros(levels.max() + 1)
        by_level[levels] = line
        parts.append(np.outer(by_level, slopes))
        terms = terms - np.outer(line[known], slopes)
    if levels is None:
        return np.zeros((0, 0 if values is None else len(values))), np.zeros(0)
    counts = np.bincount(levels[known], minlength=levels.max() + 1)
    means = group_sums(levels[known], terms, len(counts)) / np.maximum(counts, 1)[:, None]
    means += sum(parts)
    explained, axes = np.linalg.eigh((means.T * counts) @ means)
    kept = explained > _ROUNDING
    return (means @ axes[:, kept] / np.sqrt(explained[kept])).T[:, levels], explained[kept]


@dataclass(frozen=True)
class Omission:
    """A Poisson model of the events, and what its score loses without some subjects.

    Attributes
    ----------
    x : q-by-n; the constant, and the centred directions.
    expected : each subject's expected events, weighted.
    loss : the omitted subjects' expected score, less what the analysis does not follow of it.
    """

    x: Floats
    expected: Floats
    loss: Floats

    @classmethod
    def build(
        cls, expected: Floats, directions: Floats, explained: Floats, omitted: Bools
    ) -> Omission:
        """Take q-by-n ``directions``, each of which counts by the share that is ``explained``."""
        centred = directions - (directions @ expected / expected.sum())[:, None]
        x = np.vstack([np.ones(len(expected)), centred])
        return cls(x, expected, np.sqrt(np.append(1.0, explained)) * (x @ (expected * omitted)))

    @property
    def information(self) -> Floats:
        """The variance of the whole cohort's score."""
        return (self.x * self.expected) @ self.x.T

    def largest_bias(self, variance: Floats) -> float:
        """Return the largest bias of any contrast in its standard errors, given the score's variance."""
        return max(float(self.loss @ _solve(variance, self.loss)), 0.0) ** 0.5


def relative_rates(covariates: Floats, events: Floats, exposure: Floats) -> Floats:
    """Return a Poisson model's fitted events per unit of exposure; ``covariates`` is q-by-n."""
    x = np.vstack([np.ones(len(events)), covariates])
    eta = np.full(len(events), np.log(events.sum() / exposure.sum()))
    for _ in range(_STEPS if len(covariates) else 0):
        mean = exposure * np.exp(eta)
        score = x @ (events - mean)
        step = _solve((x * mean) @ x.T, score)
        change = step @ x
        eta += change / max(1.0, change.max() / 2)
        if score @ step < _CONVERGED:
            break
    return np.exp(eta)


def heterogeneity(events: Floats, expected: Floats) -> float:
    """Return the log likelihood ratio of gamma-distributed group effects against none.

    It averages over their variance, so without such effects it passes log(k) at most once in k.
    """
    shapes = 2.0 ** np.arange(-2, 9)[:, None]
    by_group = gammaln(shapes + events) - gammaln(shapes) + shapes * np.log(shapes) + expected
    by_group -= (shapes + events) * np.log(shapes + expected)
    return float(logsumexp(by_group.sum(axis=1), b=1 / len(shapes)))


def _solve(matrix: Floats, vector: Floats) -> Floats:
    """Solve a symmetric system whose rows may be dependent, or of unlike sizes."""
    scale = 1 / np.sqrt(np.where(matrix.diagonal() > 0, matrix.diagonal(), np.inf))
    scaled = matrix * np.outer(scale, scale) + _ROUNDING * np.eye(len(scale))
    return scale * np.linalg.solve(scaled, scale * vector)
