"""The Cox model's full likelihood at candidate covariates, for imputation.

The hazard's jump at slot k is b_k exp(V_k (params - anchor)), with V_k = (-Z_k, B_k). b is
Breslow's estimate and Z the risk sets' means, both as of the last ``refresh``, and B marks which of
a few runs of slots holds k. Z is how Breslow's estimate follows the coefficients in complete data,
however many strata there are, and B lets it follow them in other ways. So the information is close
to the profile likelihood's, at the cost of a few parameters.
"""

from __future__ import annotations

from collections.abc import Callable

import numpy as np

from twophase._numerics.arrays import Bools, Floats, group_representatives, group_sums
from twophase._numerics.candidate_scores import Derivatives, Linear, ScorePart, sum_rows
from twophase._numerics.intervals import Intervals
from twophase._numerics.risk_sets import RiskSets
from twophase._numerics.scaling import standardize
from twophase.models.cox.data import CoxData
from twophase.models.outcome_likelihood import LinearOutcomeLikelihood
from twophase.protocols.outcome_likelihood import Decoders, Values

_MAX_RUNS = 6
_FEWEST_EVENTS = 10  # in a stratum with a baseline of its own
_LARGEST_ETA = 100.0  # a candidate beyond it has no weight, and must not overflow


class CoxOutcomeLikelihood(LinearOutcomeLikelihood[CoxData]):
    """Each subject's log(hazard at its event) less its cumulative hazard."""

    def __init__(self, model: CoxData, decoders: Decoders, to_impute: bool) -> None:
        super().__init__(model, decoders)
        if model.recurrent and to_impute:
            raise ValueError(
                "Imputation needs each subject's likelihood, which a Cox model does not give for "
                "repeated events. Analyse the first event, or use weighting."
            )
        sets, scaling = _baseline_sets(model) if to_impute else model._sorted[0], model.scaling
        self._standardize(1 / scaling.sd, -scaling.center / scaling.sd)
        back = np.argsort(sets.order)
        self._intervals = Intervals(
            sets.intervals.first[back], sets.intervals.last[back], len(sets.slots)
        )
        self._event, self._event_rows = model.status.astype(np.float64), sets.order[sets.events]
        self._event_slots, self._counts = sets.event_slots, np.bincount(sets.event_slots)
        self.degrees = len(sets.events)
        runs = min(round(self.degrees ** (1 / 3) / 2) + 1, _MAX_RUNS)
        run = np.unique(sets.tie_starts * runs // self.degrees, return_inverse=True)[1]
        self._runs = (run == np.arange(run[-1] + 1)[:, None]).astype(np.float64)
        self._set_basis(np.diag(1 / scaling.sd), len(self._runs))
        self._offset = None if model.offset is None else model.offset - model.offset.mean()
        self._describe_subjects()

    def _describe_subjects(self) -> None:
        model, sample = self.model, self.model.sample
        self.response = sample.by_subject(self._event)
        entry, exit = np.full(sample.count, np.inf), np.zeros(sample.count)
        np.minimum.at(entry, sample.subjects, -1.0 if model.entry is None else model.entry)
        np.maximum.at(exit, sample.subjects, model.endog)
        if model.entry is not None:
            self.covariates["entry time"] = entry
        self.early_exit = _early_exit(entry, exit, self.response > 0)
        if model.strata is not None:
            # A subject whose stratum changes is described by its first.
            in_time = np.argsort(model.endog)
            first = in_time[group_representatives(sample.subjects[in_time], sample.count)]
            self.covariates["the strata"] = model.strata.take(first)

    def start(self, params: Floats) -> Floats:
        """Return the standardized coefficients, and take their Breslow estimate as the baseline."""
        start = np.append((params / self._scale[:, 0])[self.order], np.zeros(len(self._runs)))
        own = Linear((self.model.exog.T * self._scale + self._shift)[self.order])
        self._anchor_at(own, start, np.ones((1, len(self._event))))
        return start

    def _anchor_at(self, candidates: Linear, params: Floats, weights: Floats) -> None:
        risks = weights * np.exp(self._predictor(candidates, params))
        totals = self._intervals.totals(risks.sum(axis=0))
        self._exact = self._intervals.needs_exact(totals)
        if self._exact:
            totals = self._intervals.totals(risks.sum(axis=0), exact=True)
        means = self._intervals.totals(candidates.sums(risks), exact=self._exact) / totals
        self._anchor, self._slot_covariates = params, np.vstack([-means, self._runs])
        self._log_breslow = np.log(self._counts / totals)

    def refresh(
        self, candidates: Linear, params: Floats, weigh: Callable[[Floats], Floats]
    ) -> Floats:
        """Take a step of EM in the baseline's jumps."""
        weights = weigh(self.loglike(candidates, params))[:, self.model.sample.subjects]
        params = np.append(params[: len(candidates)], np.zeros(len(self._runs)))
        self._anchor_at(candidates, params, weights)
        return params

    def _predictor(self, candidates: Linear, params: Floats) -> Floats:
        eta = candidates.predictor(params[: len(candidates)], self._offset)
        return np.asarray(np.minimum(eta, _LARGEST_ETA, out=eta))

    def _log_jumps(self, params: Floats) -> Floats:
        return np.asarray(self._log_breslow + (params - self._anchor) @ self._slot_covariates)

    def loglike(self, candidates: Linear, params: Floats) -> Floats:
        """Return each candidate's log-likelihood, without the baseline's jump at the event."""
        hazard = self._intervals.integrals(np.exp(self._log_jumps(params)), exact=self._exact)
        rows = self._predictor(candidates, params)
        expected = np.exp(rows)
        expected *= hazard
        rows *= self._event
        rows -= expected
        if self._subjects is None:
            return rows
        return group_sums(self._subjects, rows.T, len(self.response)).T

    def derivatives(self, candidates: Linear, params: Floats) -> Derivatives:
        """Return each candidate's log-likelihood with its derivatives."""
        intervals, by_slot, fixed = self._intervals, self._slot_covariates, candidates.fixed
        log_jumps = self._log_jumps(params)
        jumps = np.exp(log_jumps)
        hazard = intervals.integrals(jumps, exact=self._exact)
        slopes = intervals.integrals(by_slot * jumps, exact=self._exact)
        eta = self._predictor(candidates, params)
        risks = np.exp(eta)
        expected = risks * hazard
        loglike = eta * self._event - expected
        loglike[:, self._event_rows] += log_jumps[self._event_slots]
        at_risk, at_event = -slopes, np.zeros_like(slopes)
        at_risk[: len(fixed)] -= fixed * hazard
        at_event[: len(fixed)] = fixed
        at_event[:, self._event_rows] += by_slot[:, self._event_slots]
        parts = [ScorePart(0, risks, at_risk), ScorePart(0, self._event, at_event)]
        parts += candidates.varying_parts(self._event - expected)

        def information(weights: Floats) -> Floats:
            weighted, own = weights * risks, slice(len(candidates))
            totals = intervals.totals(weighted.sum(axis=0), exact=self._exact)
            matrix = (by_slot * (totals * jumps)) @ by_slot.T
            cross = candidates.sums(weighted) @ slopes.T
            matrix[own] += cross
            matrix[:, own] += cross.T
            matrix[own, own] += candidates.gram(weighted * hazard)
            return np.asarray(matrix)

        rows = Derivatives(loglike, parts, information)
        if self._subjects is None:
            return rows
        return sum_rows(rows, self._subjects, len(self.response), len(params))

    def completed(self, values: Values) -> CoxData:
        """Return the completed model, which shares the risk sets."""
        model, sets = super().completed(values), self.model._sorted[0]
        model._sorted = sets, *standardize(model.exog.T, sets.order)
        return model


def _baseline_sets(model: CoxData) -> RiskSets:
    """Return the risk sets, with the strata that have few events merged.

    A small stratum's own baseline would absorb its events, and leave them nothing to say of x.
    """
    if model.strata is not None:
        codes = model.strata.codes
        is_small = model.strata.counts(model.status)[codes] < _FEWEST_EVENTS
        if is_small.any():
            merged = np.unique(np.where(is_small, -1, codes), return_inverse=True)[1]
            return RiskSets.build(model.endog, model.status, model.entry, merged)
    return model._sorted[0]


def _early_exit(entry: Floats, exit: Floats, event: Bools) -> Floats:
    """Return each subject's censoring martingale, weighted by the risk that censoring hides.

    A variable that is correlated with it changes who stays at risk in just the way that would bias
    a coefficient. It is zero if nobody is censored before the last event.
    """
    times, counts = np.unique(exit[~event], return_counts=True)
    # At a tie the events come first, so they are not at risk of that censoring.
    last = np.where(event, *(np.searchsorted(times, exit, side) for side in ("left", "right")))
    intervals = Intervals(np.searchsorted(times, entry, "right"), last, len(times))
    at_risk, later_events = intervals.totals(np.array([np.ones(len(event)), event]))
    hidden = later_events / at_risk
    own = np.where(event, 0.0, np.append(0.0, hidden)[last])
    return np.asarray(own - intervals.integrals(hidden * counts / at_risk))
