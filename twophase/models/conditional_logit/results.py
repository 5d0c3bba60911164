"""The results of a conditional logistic regression, with the Langholz-Borgan baseline."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np
import pandas as pd

from twophase._inputs.columns import Groups, as_groups, cross, has_column
from twophase._inputs.formulas.categories import known_groups
from twophase._inputs.formulas.terms import Covariates
from twophase._inputs.rows import Rows
from twophase._numerics.arrays import Floats, Ints
from twophase._numerics.intervals import Intervals
from twophase._support.warnings import WeightWarning
from twophase.diagnostics.findings import Finding
from twophase.models.conditional_logit.at_risk import SEVERAL_POPULATIONS, check_at_risk
from twophase.models.conditional_logit.data import ConditionalData
from twophase.models.conditional_logit.solution import ConditionalSolution
from twophase.models.profiles import Profiles
from twophase.models.survival.baseline import Baseline
from twophase.models.survival.hazard_fit import HazardErrors
from twophase.models.survival.results import SurvivalResults
from twophase.protocols.estimator import Replicate


class ConditionalLogitResults(SurvivalResults, tag="conditional logit fit"):
    """A fitted conditional logistic model.

    Where the numbers at risk are known it has the Langholz-Borgan baseline hazard, one for each
    matching stratum. New data for a risk must then hold the matched columns.
    """

    model: ConditionalData
    solution: ConditionalSolution

    @property
    def ratio_name(self) -> str:  # type: ignore[override]
        """What exp(coefficient) is."""
        return "hazard ratio" if self.model.samples_risk_sets else "odds ratio"

    @property
    def set_influence(self) -> pd.DataFrame:
        """About how much each set adds to each coefficient."""
        values = self.solution.set_influence
        return pd.DataFrame(values, self.model.matched.labels, self.model.param_names, copy=True)

    def _variance_name(self) -> str:
        if self.cov_type in ("robust", "design"):
            return "robust (sandwich over the sets)"
        return super()._variance_name()

    def _strata(self) -> Groups | None:
        return None if self.model.has_design else self.model.strata

    def _own_checks(self) -> tuple[list[Finding], list[pd.DataFrame]]:
        return check_at_risk(self.model.matched), []

    def _report_baseline(self) -> None:
        if SEVERAL_POPULATIONS.message in self.notes:
            SEVERAL_POPULATIONS.report(WeightWarning)

    def profiles(
        self, newdata: Any, *, extrapolate: bool = False, among: Ints | None = None
    ) -> Profiles:
        """Read rows to predict for, with the matching stratum of each."""
        profiles = super().profiles(newdata, extrapolate=extrapolate, among=among)
        known = self.model.strata
        if known is None or not self.model.has_design:
            return profiles
        for name in known.names:
            if not has_column(profiles.frame, name):
                raise ValueError(
                    f"Each matching stratum has its own baseline, so newdata needs {name!r}."
                )
        rows = Rows(profiles.frame, profiles.complete)
        parts = [as_groups(rows.column(n, "newdata"), allow_missing=True) for n in known.names]
        strata, found = cross(parts, len(rows)), profiles.covariates
        kept = strata.codes >= 0
        offset = None if found.offset is None else found.offset[kept]
        covariates = Covariates(found.exog[kept], offset, known_groups(strata.take(kept), known))
        return Profiles(profiles.frame, profiles.complete[kept], covariates)

    def predict(self, exog: Any = None) -> pd.Series:
        """Return the linear predictor, offset included, for new data or the fitted rows.

        It compares subjects who could be in one set. A row that lacks a covariate gives NaN.
        """
        if exog is None:
            return super().predict()
        profiles = super().profiles(exog)  # which needs no matching stratum
        return pd.Series(
            profiles.for_every_row(self.linear_predictor(profiles.covariates)), profiles.frame.index
        )

    def _fit_baseline(self) -> Baseline:
        solution = self.solution
        timeline, slots = solution.timeline, solution.slots.slots
        return Baseline(
            times=slots.times,
            slot_strata=slots.strata,
            jumps=solution.by_slot(solution.set_jumps.jumps),
            center=self.model.scaling.center,
            shift=solution.shift,
            strata=self.model.strata,
            observed=timeline.observed,
            delayed=timeline.delayed,
        )

    def _refit_baseline(self, replicate: Replicate, params: Floats) -> Floats:
        solution, model = self.solution, self.model
        weights = model.matched.set_weights(model.sample, replicate)
        jumps = solution.jumps_at(params * solution.sd).jumps
        return solution.by_slot(weights * jumps)

    def _window_moments(self, windows: Intervals) -> tuple[Floats, Floats]:
        self._refuse_split_sets()

        def add_up(values: Floats) -> Floats:
            return windows.integrals(values, exact=windows.subtracts)

        hazard = add_up(self.baseline.jumps)
        variance, covariance = self._jump_moments(add_up, add_up)
        return variance / hazard**2, covariance / hazard[:, None]

    def _bootstrap_moments(self, windows: Intervals) -> tuple[Floats, Floats]:
        self._refuse_split_sets()
        return super()._bootstrap_moments(windows)

    def _hazard_errors(self, by_slot: Floats, by_params: Floats) -> HazardErrors:
        self._refuse_split_sets()
        weights = by_slot / self.baseline.jumps
        variance, covariance = self._jump_moments(
            lambda values: values @ weights.T, lambda values: values @ weights.T**2
        )
        variance += ((2 * covariance + by_params @ self.covariance) * by_params).sum(axis=1)
        return HazardErrors(variance=variance, covariance=covariance + by_params @ self.covariance)

    def _jump_moments(
        self, add_up: Callable[[Floats], Floats], add_squares: Callable[[Floats], Floats]
    ) -> tuple[Floats, Floats]:
        """Return the variance of m weighted sums of jumps, and their covariance with ``params``.

        The functions sum a value per slot with those weights, and with their squares.
        """
        solution, own = self.solution, self.solution.set_jumps
        variance = add_squares(solution.by_slot(own.variances))
        # Fixing the number of cases that have a set takes part of the variance away.
        saved = (1 - solution.timeline.case_fraction) / len(own.jumps)
        variance -= saved * add_up(self.baseline.jumps) ** 2
        slope = add_up(solution.by_slot(own.slopes)).T
        # Under the model the jumps and the scores are orthogonal.
        cross_term = np.zeros_like(slope)
        if self.cov_type != "nonrobust":
            cross_term = add_up(solution.by_slot(solution.set_influence.T * own.jumps)).T
        covariance = cross_term + slope @ self.covariance
        return variance + ((cross_term + covariance) * slope).sum(axis=1), covariance

    def _refuse_split_sets(self) -> None:
        if self.solution.timeline.splits_sets:
            raise ValueError(
                "After subset= has split the matching strata, a Langholz-Borgan risk has no "
                "standard error. Give intervals=False, use CoxPH, or declare a design on the "
                "subgroup's rows and its members of the sets."
            )
