"""The results of a Cox regression."""

from __future__ import annotations

from collections.abc import Callable
from functools import cached_property

import numpy as np
import pandas as pd
from scipy import stats

from twophase._numerics.arrays import Floats
from twophase._numerics.intervals import Intervals
from twophase._numerics.measures.hazard_influence import HazardInfluence
from twophase.diagnostics.findings import Finding
from twophase.models.cox.data import CoxData
from twophase.models.cox.proportionality import proportional_hazards_test
from twophase.models.cox.solution import CoxSolution
from twophase.models.survival.baseline import Baseline, has_delayed_entry, observed_spans
from twophase.models.survival.hazard_fit import HazardErrors
from twophase.models.survival.results import SurvivalResults
from twophase.models.survival.risks import NO_HAZARD, HazardRisks
from twophase.protocols.estimator import Replicate
from twophase.protocols.risk_model import Risks


class CoxPHResults(SurvivalResults, tag="Cox fit"):
    """A fitted Cox model.

    Residuals are indexed like the data, and are NaN for rows that were not analysed.
    """

    model: CoxData
    solution: CoxSolution

    def _fit_baseline(self) -> Baseline:
        model, at = self.model, self.solution.at
        return Baseline(
            times=at.sets.slots.times,
            slot_strata=at.sets.slots.strata,
            jumps=at.sets.sum_events(at.jumps),
            center=model.scaling.center,
            shift=at.shift,
            strata=model.strata and model.strata.take(at.sets.events[:0]),
            observed=observed_spans(model.follow_up, model.strata),
            delayed=has_delayed_entry(model.follow_up, model.sample.subjects),
        )

    def _refit_baseline(self, replicate: Replicate, params: Floats) -> Floats:
        model = self.model
        at = model.weighting.cohort_likelihood(replicate)(params * model.scaling.sd)
        return at.sets.sum_events(at.jumps) * np.exp(self.baseline.shift - at.shift)

    def _window_moments(self, windows: Intervals) -> tuple[Floats, Floats]:
        return self._errors.window_moments(windows, self.cov_type, self.covariance)

    def _window_degrees(self, windows: Intervals) -> tuple[Floats, Floats]:
        return self.solution.window_degrees(windows)

    @property
    def _errors(self) -> CoxSolution:
        return self.solution.under(self.cov_type)

    def _hazard_errors(self, by_slot: Floats, by_params: Floats) -> HazardErrors:
        return HazardErrors(influence=self._errors.hazard_influence(by_slot, by_params))

    @cached_property
    def _chain(self) -> HazardInfluence:
        return HazardInfluence(self.solution.maximum)

    def risk_influence(self, risks: Risks, time: float | None) -> Callable[[Floats], Floats]:
        """Return what turns a measure's slopes in the fitted rows' risks into subjects' influence."""
        assert isinstance(risks, HazardRisks)
        linear, windows = risks.linear(time), self.baseline.windows(*risks.periods(time))
        risk_slope = np.exp(linear - np.exp(np.minimum(linear, -NO_HAZARD)))
        at = self.solution.maximum
        hazards = windows.integrals(at.sets.sum_events(at.jumps), exact=windows.subtracts)

        def influence(on_risk: Floats) -> Floats:
            on_linear = on_risk * risk_slope
            by_stratum = np.bincount(risks.by_row(np.arange(len(hazards))), on_linear, len(hazards))
            on_jumps = windows.totals(by_stratum / np.where(hazards > 0, hazards, 1.0))
            return self.solution.weighting.influence(*self._chain.parts(on_linear, on_jumps))[:, 0]

        return influence

    def _variance_name(self) -> str:
        if self.cov_type == "design" and self.model.published_variance:
            return "design-based, inverse information plus phase two"
        return super()._variance_name()

    @property
    def llnull(self) -> float:
        """The log partial likelihood with no covariates, for a full cohort."""
        self._require_likelihood("A likelihood-ratio test")
        return self.model.loglike(np.zeros(len(self.params)))

    @property
    def llr(self) -> float:
        """The likelihood-ratio statistic against no covariates, for a full cohort."""
        return 2 * (self.llf - self.llnull)

    @property
    def llr_pvalue(self) -> float:
        """The p-value of ``llr``."""
        statistic = self.llr
        self._require_independent_rows()
        return float(stats.chi2.sf(statistic, len(self.params)))

    @property
    def resid_martingale(self) -> pd.Series:
        """Each row's observed less expected number of events, unweighted."""
        observed, expected = self.solution.auxiliaries().values()
        return self.model.sample.like_data(observed - expected, "martingale")

    def _residuals(self) -> pd.Series:
        return self.resid_martingale

    @property
    def resid_deviance(self) -> pd.Series:
        """The martingale residuals, made more symmetric."""
        martingale = self.resid_martingale
        event = self.model.sample.like_data(self.model.status.astype(np.float64))
        expected = (event - martingale).where(event == 1, 1.0)
        deviance = np.sqrt((-2 * (martingale + np.log(expected))).clip(lower=0))
        return (np.sign(martingale) * deviance).rename("deviance")

    @property
    def resid_schoenfeld(self) -> pd.DataFrame:
        """Each event's covariates less their mean in its risk set; NaN for censored rows."""
        at = self.solution.at
        residuals = at.schoenfeld().T * self.solution.sd
        rows = at.sets.order[at.sets.events]
        return self.model.sample.like_data(residuals, self.model.param_names, rows)

    @property
    def resid_score(self) -> pd.DataFrame:
        """Each row's contribution to the score, unweighted."""
        model = self.model
        return model.sample.like_data(model.score_residuals(self.solution.at), model.param_names)

    @property
    def resid_dfbeta(self) -> pd.DataFrame:
        """About how much each row adds to each coefficient; its weight is included."""
        model = self.model
        changes = model.score_obs(self.params) @ self.solution.inverse_information
        return model.sample.like_data(changes, model.param_names)

    def test_proportional_hazards(self, transform: str = "km") -> pd.DataFrame:
        """Test whether each term's effect, and then any, changes with time.

        This is the score test of adding x g(t) to the model. The score's variance is of the fit's
        own kind, so the test holds its level under the design.

        Parameters
        ----------
        transform : {"km", "rank", "identity", "log"}
            g: the cohort's estimated Kaplan-Meier risk, the rank of the time, the time or its log.

        Returns
        -------
        DataFrame
            The ``statistic``, ``df`` and ``pvalue``, by term and in the row ``GLOBAL``. The statistic
            is chi-squared in large samples; the default weighted fit refers it to Hotelling's law.
        """
        if not len(self.params):
            raise ValueError("The model has no covariates to test.")
        cov_type = self.cov_type if self.bootstrap is None else "design"
        return proportional_hazards_test(self._errors, cov_type, transform, self.term_positions)

    def _own_checks(self) -> tuple[list[Finding], list[pd.DataFrame]]:
        times = self.model.endog[self.model.status]
        if not len(self.params) or self.withheld.any() or not np.ptp(times) > 0:
            return [], []
        table = self.test_proportional_hazards()
        finding = Finding.of_test(
            "proportional hazards",
            table["pvalue"].iloc[-1],
            f"Effects change with time, that of {table['pvalue'].iloc[:-1].idxmin()} most clearly, "
            "so the hazard ratios are averages. Use strata() or split_follow_up.",
            "No effect clearly changes with time.",
        )
        return [finding], [table.rename_axis("proportional hazards")]
