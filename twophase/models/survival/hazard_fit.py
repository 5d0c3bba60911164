"""What a proportional-hazards fit supplies: its baseline, and the errors of sums of its jumps."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace
from functools import cached_property
from itertools import repeat
from typing import ClassVar, NamedTuple

import numpy as np
import pandas as pd

from twophase._inputs.columns import Groups
from twophase._inputs.formulas.terms import Covariates
from twophase._numerics.arrays import Floats
from twophase._numerics.intervals import Intervals
from twophase._support.messages import check_count
from twophase._support.parallel import replicate_rng
from twophase.models.base import MAX_BOOTSTRAP_VALUES
from twophase.models.results import Results
from twophase.models.survival.baseline import Baseline
from twophase.models.survival.risks import HazardRisks
from twophase.protocols.estimator import Replicate
from twophase.protocols.risk_model import Hazard, OutcomeKind, Risks


class HazardErrors(NamedTuple):
    """One fit's part in the errors of m estimates.

    It is either unweighted ``influence`` values by subject, or a ``variance``, and a ``covariance``
    with the fit's coefficients, that are independent of the other causes' events.
    """

    influence: Floats | None = None
    variance: Floats | float = 0.0
    covariance: Floats | float = 0.0


class HazardFit(Results):
    """A fit with a baseline hazard. A model's results give ``_fit_baseline`` and ``_window_moments``."""

    ratio_name = "hazard ratio"
    is_pooled: ClassVar[bool] = False

    @cached_property
    def baseline(self) -> Baseline:
        """The fitted baseline hazard."""
        return self._fit_baseline()

    def _fit_baseline(self) -> Baseline:
        raise NotImplementedError

    def _report_baseline(self) -> None:
        """Warn, when the baseline is used, of a doubt that the coefficients do not share."""

    def _refit_baseline(self, replicate: Replicate, params: Floats) -> Floats:
        """Return the baseline's jumps in a bootstrap replicate that has these estimates."""
        raise NotImplementedError

    @cached_property
    def replicate_jumps(self) -> Floats | None:
        """The baseline's jumps in each bootstrap replicate, if there are any."""
        bootstrap = self.bootstrap
        if bootstrap is None:
            return None
        shape = len(bootstrap.numbers), len(self.baseline.jumps)
        check_count("replicates times event times", shape[0] * shape[1], 0, MAX_BOOTSTRAP_VALUES)
        jumps, sample = np.empty(shape), self.model.sample
        for own, number, params in zip(jumps, bootstrap.numbers, bootstrap.params, strict=True):
            replicate = sample.replicate(replicate_rng(bootstrap.entropy, number))
            own[:] = self._refit_baseline(replicate, params)
        return jumps

    def _bootstrap_moments(self, windows: Intervals) -> tuple[Floats, Floats]:
        """Return ``_window_moments`` over the bootstrap's replicates."""
        self.model.sample  # noqa: B018 (refuses once the data is removed)
        assert self.bootstrap is not None
        assert self.replicate_jumps is not None
        hazard, ratios = (
            windows.integrals(jumps, exact=windows.subtracts)
            for jumps in (self.baseline.jumps, self.replicate_jumps)
        )
        ratios = (ratios - ratios.mean(axis=0)) / hazard
        return ratios.var(axis=0, ddof=1), ratios.T @ self.bootstrap.params / (len(ratios) - 1)

    def _drop_subjects(self) -> None:
        super()._drop_subjects()
        self.replicate_jumps = None

    def _window_moments(self, windows: Intervals) -> tuple[Floats, Floats]:
        """Return the variance of each window's ``log_hazard``, and its covariance with ``params``.

        Every window has events. The covariance is m-by-p, for the covariates' coefficients.
        """
        raise NotImplementedError

    def hazard_moments(self, windows: Intervals) -> tuple[Floats, Floats]:
        """Return ``_window_moments`` under the fit's kind of variance."""
        return (self._window_moments if self.bootstrap is None else self._bootstrap_moments)(
            windows
        )

    def _hazard_errors(self, by_slot: Floats, by_params: Floats) -> HazardErrors:
        """Return this fit's part in the errors of m functions of its hazard.

        The arguments are their derivatives in each of the baseline's log jumps (m-by-K), and in
        ``params`` while the jumps stay as they are (m-by-p).
        """
        raise NotImplementedError

    def completed_fits(self) -> Iterator[HazardFit]:
        """Yield the fit to each completed data set, which for one that is not pooled is itself."""
        return repeat(self)

    def _window_degrees(self, windows: Intervals) -> tuple[Floats, Floats]:
        """Return the sandwich variance of each window's ``log_hazard``, and its degrees of freedom."""
        raise NotImplementedError

    def _strata(self) -> Groups | None:
        return self.baseline.strata

    def _bic_size(self) -> int:
        return self.facts["Events"]

    @property
    def outcome_kind(self) -> OutcomeKind | None:
        """A time to an event, unless the formula has only a flag of the cases."""
        terms = self.model.terms
        return "survival" if terms is None or terms.formula.is_survival else None

    def _risks(
        self,
        covariates: Covariates,
        origin: float | None,
        params: Floats,
        replicate: Replicate | None,
    ) -> Risks:
        def baseline() -> Baseline:
            if replicate is None:
                return self.baseline
            return replace(self.baseline, jumps=self._refit_baseline(replicate, params))

        return HazardRisks(covariates, params, origin, baseline)

    def risks_in(self, data: pd.DataFrame) -> Hazard:
        """Return each row's cumulative hazard, as a function of a time for each."""
        profiles, baseline = self.profiles(data, extrapolate=True), self.baseline
        covariates = profiles.covariates
        relative = baseline.log_relative_hazard(covariates, self.params)
        strata = None if covariates.strata is None else covariates.strata.codes

        def hazard(times: Floats) -> Floats:
            windows = baseline.windows(None, times[profiles.complete], strata)
            return profiles.for_every_row(np.exp(baseline.log_hazard(windows) + relative))

        return hazard
