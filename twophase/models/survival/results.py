"""Baseline hazards and absolute risks, for every proportional-hazards fit."""

from __future__ import annotations

from collections.abc import Sequence
from numbers import Real
from typing import TYPE_CHECKING, Any, TypeAlias, cast

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike

from twophase._inputs.columns import Column, as_list
from twophase._inputs.rows import Rows
from twophase._inputs.times import as_times, requested_times
from twophase._numerics.arrays import Floats, Ints
from twophase._numerics.degrees import critical_value
from twophase._numerics.intervals import Intervals
from twophase._numerics.small_sample import TINY
from twophase._support.messages import check_alpha, counted, refuse_unused
from twophase._support.warnings import ExtrapolationWarning, warn
from twophase.models.plots import risk_plot
from twophase.models.survival.baseline import risk_limits
from twophase.models.survival.competing import competing_risks
from twophase.models.survival.hazard_fit import HazardFit
from twophase.models.survival.request import RiskRequest
from twophase.models.wrapper import ResultsWrapper
from twophase.protocols.risk_model import unwrapped

if TYPE_CHECKING:
    from matplotlib.axes import Axes

Competing: TypeAlias = ResultsWrapper | Sequence[ResultsWrapper] | None
MAX_PREDICTIONS = 15_000_000
_PLOTTED_TIMES = 200
_LARGEST_LOG = 708.0  # of a double, and of its inverse, that keeps all its digits


class SurvivalResults(HazardFit):
    """The results of a model with a baseline hazard."""

    def _risk_degrees(self, request: RiskRequest) -> Floats | float:
        """Return the degrees of freedom of each requested log cumulative hazard.

        It is the sum of the baseline's and of a contrast. Their inverse degrees of freedom are
        averaged by their variances, which costs no pass over the subjects for each profile.
        """
        if self.degrees is None or self.withheld.any():
            return np.inf
        windows, which = self._distinct_windows(request)
        own_variance, own_degrees = (
            np.zeros(len(windows.first)),
            np.full(len(windows.first), np.inf),
        )
        used = windows.first < windows.last
        if used.any():
            nonempty = Intervals(windows.first[used], windows.last[used], windows.count)
            own_variance[used], own_degrees[used] = self._window_degrees(nonempty)
        deviations = request.profiles.covariates.exog - self.baseline.center
        errors, degrees = (each[:, None] for each in self.combination_errors(deviations))
        noise = (own_variance / own_degrees)[which] + errors**2 / degrees
        return ((own_variance[which] + errors**2 + TINY) / (noise + TINY**2)).ravel()

    def _limits(self, request: RiskRequest, alpha: float, intervals: bool = True) -> Floats:
        """Return the multiples of a standard error for each estimate and its two limits."""
        degrees = self._risk_degrees(request) if intervals else np.inf
        return np.array([[0.0], [-1.0], [1.0]]) * critical_value(check_alpha(alpha), degrees)

    def baseline_cumulative_hazard(
        self, times: ArrayLike | None = None
    ) -> pd.Series | pd.DataFrame:
        """Return the cumulative hazard at all covariates zero, indexed by time.

        Where there are strata there is a column for each. The default ``times`` are the event
        times. For standard errors, see ``cumulative_hazard``.
        """
        baseline = self.baseline
        self._report_baseline()
        wanted = np.unique(baseline.times) if times is None else requested_times(times)
        count = 1 if baseline.strata is None else len(baseline.strata)
        _check_size(count, len(wanted))
        strata = None if baseline.strata is None else np.repeat(np.arange(count), len(wanted))
        log_hazard = baseline.log_hazard(baseline.windows(None, np.tile(wanted, count), strata))
        at_zero = -baseline.center @ self.params[: len(baseline.center)] - baseline.shift
        if (np.abs(log_hazard[np.isfinite(log_hazard)] + at_zero) > _LARGEST_LOG).any():
            raise ValueError(self._why_no_baseline(at_zero))
        hazard = np.exp(log_hazard + at_zero).reshape(count, -1)
        index = pd.Index(wanted, name="time")
        if baseline.strata is None:
            return pd.Series(hazard[0], index, name="cumulative_hazard")
        return pd.DataFrame(hazard.T, index, baseline.strata.to_index())

    def _why_no_baseline(self, at_zero: float) -> str:
        center = self.baseline.center
        parts = np.abs(center * self.params[: len(center)])
        cause = "the offset is far from 0"
        if parts.max(initial=0.0) > abs(self.baseline.shift):
            place = parts.argmax()
            cause = f"{self.model.param_names[place]!r} is near {center[place]:,.4g} in the data"
        return (
            f"The hazard at all covariates zero is exp({at_zero:,.0f}) times a typical subject's, "
            f"which no number can hold, because {cause}. Centre it by subtracting a typical value, "
            "or give cumulative_hazard a profile of real values."
        )

    def risk_request(
        self, newdata: Any, times: ArrayLike, start: float | Column | None, extend: bool
    ) -> RiskRequest:
        """Read the arguments of a prediction."""
        baseline, wanted = self.baseline, requested_times(times)
        self._report_baseline()
        if start is None and baseline.delayed:
            raise ValueError(
                "After a fit with delayed entry, give start=: the time, such as the age, from which "
                "the risk runs."
            )
        profiles = self.profiles(newdata, extrapolate=extend)
        _check_size(len(profiles.frame), len(wanted))
        count = len(profiles.complete)
        if start is None or isinstance(start, (Real, float)):
            starts = np.repeat(requested_times(float(start or 0), "start"), count)
        else:
            starts = as_times(Rows(profiles.frame, profiles.complete).column(start, "start"))
        starts, stops = np.repeat(starts, len(wanted)), np.tile(wanted, count)
        if count and (stops < starts).all():
            raise ValueError(
                f"times must not be before start ({starts.min():g}): both are on the model's time "
                "scale, so give the ends of the intervals and not their lengths."
            )
        groups = profiles.covariates.strata
        strata = None if groups is None else np.repeat(groups.codes, len(wanted))
        unobserved = baseline.unobserved(starts, stops, strata) & (not extend)
        if unobserved.any():
            earliest, latest = baseline.observed[0 if strata is None else strata[unobserved][0]]
            warn(
                ExtrapolationWarning,
                f"Withheld {counted(unobserved.sum(), 'estimate')} reaching outside follow-up, "
                f"which runs from {earliest:g} to {latest:g}. extend=True takes the hazard "
                "there as zero.",
            )
        return RiskRequest(profiles, wanted, starts, stops, strata, unobserved | (stops < starts))

    def _distinct_windows(self, request: RiskRequest) -> tuple[Intervals, Ints]:
        """Return the request's different windows, and which one each profile has at each time."""
        every = self.baseline.windows(request.start, request.stop, request.strata)
        which, keys = pd.factorize(every.first * (every.count + 1) + every.last)
        first, last = np.divmod(keys, every.count + 1)
        return Intervals(first, last, every.count), which.reshape(-1, len(request.times))

    def _log_hazard(self, request: RiskRequest, intervals: bool) -> tuple[Floats, Floats]:
        """Return each requested log cumulative hazard, and its standard error if ``intervals``."""
        baseline, covariates = self.baseline, request.profiles.covariates
        windows, which = self._distinct_windows(request)
        relative = baseline.log_relative_hazard(covariates, self.params)
        log_hazard = (baseline.log_hazard(windows)[which] + relative[:, None]).ravel()
        if not intervals or self.withheld.any():
            return log_hazard, np.full(len(log_hazard), np.nan)
        deviations = covariates.exog - baseline.center
        count, size = len(windows.first), deviations.shape[1]
        variance, covariance = np.zeros(count), np.zeros((count, size))
        used = windows.first < windows.last
        if used.any():
            nonempty = Intervals(windows.first[used], windows.last[used], windows.count)
            variance[used], covariance[used] = self.hazard_moments(nonempty)
        total = variance[which]
        total += ((deviations @ self.covariance[:size, :size]) * deviations).sum(axis=1)[:, None]
        for own, column in zip(covariance.T, deviations.T, strict=True):
            total += 2 * own[which] * column[:, None]
        return log_hazard, np.sqrt(np.maximum(total, 0.0)).ravel()

    def cumulative_hazard(
        self,
        newdata: Any,
        times: ArrayLike,
        start: float | Column | None = None,
        *,
        alpha: float = 0.05,
        extend: bool = False,
    ) -> pd.DataFrame:
        """Return cumulative hazards as ``absolute_risk`` returns risks, in the column ``hazard``."""
        request = self.risk_request(newdata, times, start, extend)
        log_hazard, error = self._log_hazard(request, intervals=True)
        with np.errstate(over="ignore"):
            hazard, lower, upper = np.exp(log_hazard + self._limits(request, alpha) * error)
            return request.tidy(
                hazard=np.exp(log_hazard), se=hazard * error, lower=lower, upper=upper
            )

    def absolute_risk(
        self,
        newdata: Any,
        times: ArrayLike,
        start: float | Column | None = None,
        competing: Competing = None,
        *,
        alpha: float = 0.05,
        extend: bool = False,
        intervals: bool = True,
    ) -> pd.DataFrame:
        """Return the risk of an event in ``(start, time]``, for someone event-free at ``start``.

        Parameters
        ----------
        newdata : DataFrame
            A row per profile. Its covariates hold throughout the interval.
        times : float or list of float
            The ends of the intervals.
        start : float, str or Series, optional
            Their beginning. It is required after a fit with delayed entry, and is 0 otherwise.
        competing : results or list of them, optional
            Cause-specific fits, on the same time, for the events that would prevent this one.
            Without them the risk is that of a world with no such events. For intervals, each
            shares this fit's design or uses the full cohort, and the errors are from the subjects'
            influence values, also after a bootstrap. Sieve and pooled fits use the full cohort.
        alpha : float
            The limits are at level ``1 - alpha``, and are formed on the log cumulative hazard.
        extend : bool
            Give estimates that reach outside the observed follow-up, or the range of a B-spline,
            instead of withholding or refusing them.
        intervals : bool
            False skips the standard errors, and works after ``remove_data``.

        Returns
        -------
        DataFrame
            ``time``, ``risk``, ``se``, ``lower`` and ``upper``, a row per profile and time,
            indexed by the labels of ``newdata``. A profile that lacks a covariate, and a time
            before its start, give NaN. The errors follow the fit's ``cov_type``.
        """
        request = self.risk_request(newdata, times, start, extend)
        if not intervals:
            refuse_unused("intervals=True", alpha=None if alpha == 0.05 else alpha)
        others = _competing_fits(competing)
        if others:
            requests = [fit.risk_request(newdata, times, start, extend) for fit in others]
            risk, se = competing_risks([self, *others], [request, *requests], intervals)
            lower, upper = risk_limits(risk, se, self._limits(request, alpha, intervals)[-1])
            return request.tidy(risk=risk, se=se, lower=lower, upper=upper)
        log_hazard, error = self._log_hazard(request, intervals)
        with np.errstate(over="ignore"):
            hazard = np.exp(log_hazard)
            limits = log_hazard + self._limits(request, alpha, intervals) * error
            _, lower, upper = -np.expm1(-np.exp(limits))
        se = np.exp(log_hazard - hazard) * error
        return request.tidy(risk=-np.expm1(-hazard), se=se, lower=lower, upper=upper)

    def plot_risk(
        self,
        newdata: Any,
        times: ArrayLike | None = None,
        start: float | None = None,
        competing: Competing = None,
        *,
        labels: Sequence[Any] | None = None,
        alpha: float = 0.05,
        ax: Axes | None = None,
    ) -> Axes:
        """Draw each profile's risk curve with its pointwise band, labelled by its index."""
        if times is None:
            events = np.unique(self.baseline.times[self.baseline.times >= (start or 0)])
            chosen = np.linspace(0, len(events) - 1, _PLOTTED_TIMES * bool(len(events))).round()
            end = self.baseline.observed[:, 1].max()
            times = np.unique(np.r_[start or 0, events[chosen.astype(np.intp)], end])
        risks = self.absolute_risk(
            newdata, np.sort(requested_times(times)), start, competing, alpha=alpha
        )
        index = self._as_frame(newdata).index
        if labels is not None and (isinstance(labels, str) or len(labels) != len(index)):
            raise ValueError(
                f"labels must be a list of {counted(len(index), 'label')}, one for each profile."
            )
        return risk_plot(risks, list(index if labels is None else labels), ax)


def _competing_fits(competing: Competing) -> list[SurvivalResults]:
    fits = [unwrapped(fit) for fit in as_list(competing)]
    for fit in fits:
        if not isinstance(fit, SurvivalResults):
            raise TypeError(
                f"competing takes fitted survival models, one for each competing event; got "
                f"{type(fit).__name__}."
            )
    return cast(list[SurvivalResults], fits)


def _check_size(profiles: int, times: int) -> None:
    if profiles * times > MAX_PREDICTIONS:
        raise ValueError(
            f"{profiles:,} profiles at {times:,} times is past the limit of {MAX_PREDICTIONS:,} "
            "estimates. Ask for fewer at once."
        )
