"""Baseline hazards and risks, pooled over completed data sets."""

from __future__ import annotations

from dataclasses import replace
from itertools import chain
from typing import Any, NoReturn, cast

import numpy as np
from scipy.special import logsumexp

from twophase._numerics.arrays import Floats
from twophase._numerics.intervals import Intervals
from twophase.missing.pooling.results import RubinResults
from twophase.models.results import NotValidError
from twophase.models.survival.baseline import Baseline
from twophase.models.survival.hazard_fit import HazardFit
from twophase.models.survival.request import RiskRequest
from twophase.models.survival.results import SurvivalResults


class RubinHazards(RubinResults, SurvivalResults):  # type: ignore[misc]
    """Risks are pooled on the log cumulative hazard. A subclass gives ``completed_fits``."""

    is_pooled = True

    def get_prediction(self, exog: Any = None, **options: Any) -> NoReturn:
        """Refuse: a Cox model's predictions with intervals are risks."""
        raise NotValidError("For a Cox model, use absolute_risk.")

    def _report_baseline(self) -> None:
        cast(HazardFit, self._predictor())._report_baseline()

    def _log_factor(self, fit: HazardFit, center: Floats) -> float:
        """Return what moves one fit's log hazard to a common centre, at a shift of 0."""
        return float((center - fit.baseline.center) @ fit.params - fit.baseline.shift)

    def _fit_baseline(self) -> Baseline:
        self._predictor()
        fits = self.completed_fits()
        first = next(fits)
        common, total, of_sums = first.baseline, np.zeros(len(first.baseline.jumps)), 0.0
        for fit in chain([first], fits):
            if not np.array_equal(fit.baseline.times, common.times):
                raise ValueError("Risks are pooled only from fits that have the same event times.")
            factor = self._log_factor(fit, common.center)
            total += np.log(fit.baseline.jumps) + factor
            of_sums += np.log(fit.baseline.jumps.sum()) + factor
        log_jumps = total / self.imputations
        if not (first.is_likelihood and first.model.is_weighted):
            # A sample's small risk sets make single jumps vary, and their mean logs add up too low.
            log_jumps += of_sums / self.imputations - logsumexp(log_jumps)
        shift = -float(log_jumps.mean())
        return replace(common, jumps=np.exp(log_jumps + shift), shift=shift)

    def _window_moments(self, windows: Intervals) -> tuple[Floats, Floats]:
        count, center = self.imputations, self.baseline.center
        logs = np.empty((count, len(windows.first)))
        variance, covariance = np.zeros(logs.shape[1]), np.zeros((logs.shape[1], len(self.params)))
        for own, fit in zip(logs, self.completed_fits(), strict=True):
            of_hazard, with_params = fit.hazard_moments(windows)
            move = center - fit.baseline.center
            variance += of_hazard + 2 * with_params @ move + move @ fit.covariance @ move
            covariance += with_params + move @ fit.covariance
            own[:] = fit.baseline.log_hazard(windows) + self._log_factor(fit, center)
        logs -= logs.mean(axis=0)
        factor = (1 + 1 / count) / (count - 1)
        return (
            variance / count + factor * (logs**2).sum(axis=0),
            covariance / count + factor * logs.T @ (self.pooled.estimates - self.params),
        )

    def _risk_degrees(self, request: RiskRequest) -> Floats | float:
        return float(self.pooled.by_parameter.min())
