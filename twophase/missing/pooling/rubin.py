"""Rubin's rules, with Barnard and Rubin's degrees of freedom."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from twophase._numerics.arrays import Bools, Floats
from twophase._storage.stored import Stored
from twophase.protocols.outcome_likelihood import Refit


@dataclass(frozen=True, eq=False)
class Pooled(Stored, tag="pooled estimates"):
    """The m-by-p ``estimates``, the mean of their covariances, and the complete data's ``degrees``.

    Design-based fits also have ``term_degrees``. A contrast takes the fewest among its parameters.
    """

    estimates: Floats
    within: Floats
    degrees: float
    term_degrees: Floats | None = None

    @classmethod
    def of(cls, fits: Sequence[Refit], degrees: float) -> Pooled:
        """Pool some fits, which have at most these ``degrees`` of freedom."""
        inverse = np.mean([np.broadcast_to(1 / fit.degrees, len(fit.params)) for fit in fits], 0)
        return cls(
            np.array([fit.params for fit in fits]),
            np.mean([fit.covariance for fit in fits], axis=0),
            max(degrees, 1),
            1 / np.fmax(inverse, 1 / max(degrees, 1)) if inverse.any() else None,
        )

    @cached_property
    def between(self) -> Floats:
        """The covariance of the estimates over the imputations."""
        deviations = self.estimates - self.estimates.mean(axis=0)
        return np.asarray(deviations.T @ deviations / (len(deviations) - 1))

    @cached_property
    def added(self) -> Floats:
        """What the missing values and the finite number of imputations add to the covariance."""
        return (1 + 1 / len(self.estimates)) * self.between

    @cached_property
    def total(self) -> Floats:
        """The covariance of the mean of the estimates."""
        return self.within + self.added

    def shares(self, contrasts: Floats) -> Floats:
        """Return the share of each contrast's variance that is ``added``."""
        added, total = (
            ((contrasts @ own) * contrasts).sum(axis=1) for own in (self.added, self.total)
        )
        return np.asarray(added / np.where(total > 0, total, 1.0))

    def _combine(
        self, used: Bools, share: Floats | float, inverse_large_sample: Floats | float
    ) -> Floats:
        own = self.degrees if self.term_degrees is None else self.term_degrees
        degrees = np.where(used, own, self.degrees).min(axis=-1)
        observed = (degrees + 1) / (degrees + 3) * degrees * (1 - share)
        return np.asarray(1 / (inverse_large_sample + 1 / np.maximum(observed, 1.0)))

    def degrees_of(self, contrasts: Floats) -> Floats:
        """Return the degrees of freedom of each contrast."""
        shares = self.shares(contrasts)
        return self._combine(contrasts != 0, shares, shares**2 / (len(self.estimates) - 1))

    @property
    def by_parameter(self) -> Floats:
        """The degrees of freedom of each parameter."""
        return self.degrees_of(np.eye(len(self.within)))

    def hotelling(self, contrasts: Floats) -> tuple[float, float]:
        """Return the denominator's degrees of freedom when Wald's statistic over k is taken as F, and 1.

        The estimated covariance is matched to a Wishart matrix, and the statistic's mean to an F's.
        Terms may differ in their missing information. For one contrast this is ``degrees_of``.
        """
        added, total = (contrasts @ own @ contrasts.T for own in (self.added, self.total))
        scale = np.sqrt(np.where(total.diagonal() > 0, total.diagonal(), 1.0))
        inverse = np.linalg.pinv(total / np.outer(scale, scale), hermitian=True, rtol=1e-12)
        shares = inverse @ (added / np.outer(scale, scale))
        rank = max(round(np.vdot(inverse, total / np.outer(scale, scale))), 1)
        inverse_degrees = (np.vdot(shares, shares.T) + shares.trace() ** 2) / (2 * rank)
        return float(
            self._combine(
                np.abs(contrasts).sum(axis=0) > 0,
                shares.trace() / rank,
                inverse_degrees / (len(self.estimates) - 1),
            )
        ), 1.0

    def missing_information(self) -> Floats:
        """Return each parameter's fraction of missing information."""
        identity = np.eye(len(self.within))
        shares = self.shares(identity)
        return np.asarray(shares + (1 - shares) * 2 / (self.degrees_of(identity) + 3))
