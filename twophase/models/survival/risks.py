"""The predictions of a proportional-hazards fit."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from twophase._numerics.arrays import Floats, Ints
from twophase._support.messages import counted
from twophase._support.warnings import ExtrapolationWarning, warn
from twophase.models.risks import LinearRisks
from twophase.models.survival.baseline import Baseline

NO_HAZARD = -700.0  # keeps the order of scores where a baseline has had no event


@dataclass(frozen=True)
class HazardRisks(LinearRisks):
    """Risks that run from ``origin``. The baseline is fitted only if they, or strata, need it."""

    origin: float | None
    fit_baseline: Callable[[], Baseline]

    @cached_property
    def baseline(self) -> Baseline:
        """The baseline hazard."""
        return self.fit_baseline()

    @property
    def strata(self) -> Ints | None:  # type: ignore[override]
        """Each row's stratum of the baseline, if there are several."""
        groups = self.covariates.strata
        return groups.codes if groups is not None and len(groups) > 1 else None

    def periods(self, time: float | None) -> tuple[Floats, Floats, Ints | None]:
        """Return the start, end and number of a period for each stratum."""
        groups = self.covariates.strata
        numbers = None if groups is None else np.arange(len(groups))
        count = 1 if numbers is None else len(numbers)
        return np.full(count, self.origin), np.full(count, time), numbers

    def by_row(self, of_strata: np.ndarray) -> np.ndarray:
        """Give each row its stratum's value."""
        groups = self.covariates.strata
        return of_strata[
            np.zeros(len(self.score), dtype=np.intp) if groups is None else groups.codes
        ]

    def linear(self, time: float | None) -> Floats:
        """Return the log cumulative hazard up to a time."""
        baseline = self.baseline
        log_hazard = np.maximum(
            baseline.log_hazard(baseline.windows(*self.periods(time))), NO_HAZARD
        )
        at_centre = baseline.center @ self.params[: len(baseline.center)]
        return self.score + self.by_row(log_hazard - at_centre - baseline.shift)

    def risk(self, time: float | None) -> Floats:
        """Return the predicted risks."""
        with np.errstate(over="ignore"):
            return -np.expm1(-np.exp(self.linear(time)))

    def check_period(self, time: float) -> list[str]:
        """Refuse a period that the model has not seen, and warn if some of its strata have not."""
        unseen = self.by_row(self.baseline.unobserved(*self.periods(time)))
        period = f"the period from {self.origin:g} to {time:g}"
        if unseen.all():
            earliest, latest = (
                self.baseline.observed[:, 0].min(),
                self.baseline.observed[:, 1].max(),
            )
            raise ValueError(
                f"The model cannot predict for {period}: it was fitted to follow-up from "
                f"{earliest:g} to {latest:g}. Change times= or start=."
            )
        if unseen.any():
            message = (
                f"For {counted(unseen.sum(), 'row')}, the stratum's follow-up does not cover "
                f"{period}. The hazard outside it is taken as zero."
            )
            return [warn(ExtrapolationWarning, message)]
        return []
