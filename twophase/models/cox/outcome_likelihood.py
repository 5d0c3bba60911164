"""The Cox model's full likelihood at candidate covariates, for imputation.

The hazard's jump at slot k is b_k exp(V_k (params - anchor)), with V_k = (-Z_k, B_k). b is
Breslow's estimate and Z the risk sets' means, both as of the last ``refresh``, and B marks which of
a few runs of slots holds k. Z is how Breslow's estimate follows the coefficients in complete data,
however many strata there are, and B lets it follow them in other ways. So the information is close
to the profile likelihood's, at the cost of a few parameters.
"""

from __future__ import annotations

from collections.abc import Iterable

import numpy as np

from twophase._numerics.arrays import Bools, Floats, Ints, group_representatives, group_sums
from twophase._numerics.candidate_scores import Derivatives, Linear, ScorePart, sum_rows
from twophase._numerics.intervals import Intervals
from twophase._numerics.risk_sets import RiskSets
from twophase._numerics.scaling import standardize
from twophase.models.cox.data import CoxData
from twophase.models.outcome_likelihood import LinearOutcomeLikelihood
from twophase.protocols.outcome_likelihood import Decoders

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
        back = np.argsort(sets.order)
        self._intervals = Intervals(
            sets.intervals.first[back], sets.intervals.last[back], len(sets.slots)
        )
        self._event, self._slots = model.status.astype(np.float64), np.zeros_like(back)
        self._slots[sets.order[sets.events]] = sets.event_slots
        self._counts = np.bincount(sets.event_slots, model.row_weights[sets.order[sets.events]])
        self.degrees = len(sets.events)
        runs = min(round(self.degrees ** (1 / 3) / 2) + 1, _MAX_RUNS)
        run = np.unique(sets.tie_starts * runs // self.degrees, return_inverse=True)[1]
        self._runs = (run == np.arange(run[-1] + 1)[:, None]).astype(np.float64)
        scale = 1 / scaling.sd
        self._standardize(np.diag(scale), scale, -scaling.center * scale, len(self._runs))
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
        self.early_exit = _early_exit(entry, exit, self.response > 0, sample.weights)
        if model.strata is not None:
            # A subject whose stratum changes is described by its first.
            in_time = np.argsort(model.endog)
            first = in_time[group_representatives(sample.subjects[in_time], sample.count)]
            self.covariates["the strata"] = model.strata.take(first)

    def start(self, params: Floats) -> Floats:
        """Return the standardized coefficients, and take their Breslow estimate as the baseline."""
        rows = np.arange(len(self._event))
        own = Linear(self._exog * self._scale + self._shift, {}, 1, rows, None)
        return self.refresh([(own, np.ones((1, len(rows))))], params / self._scale[:, 0], rows)

    def refresh(
        self, weighted: Iterable[tuple[Linear, Floats]], params: Floats, measured: Ints
    ) -> Floats:
        """Take a step of EM in the baseline's jumps."""
        size = len(self._scale)
        sums = np.empty((1 + size, len(self._event)))
        for candidates, weights in weighted:
            risks = np.exp(self._predictor(candidates, params))
            risks *= weights if candidates.subjects is None else weights[:, candidates.subjects]
            sums[0, candidates.rows] = risks.sum(axis=0)
            sums[1:, candidates.rows] = candidates.sums(risks)
        sums *= self.model.row_weights
        totals = self._intervals.totals(sums)
        self._exact = self._intervals.needs_exact(totals[0])
        if self._exact:
            totals = self._intervals.totals(sums, exact=True)
        self._slot_covariates = np.vstack([-totals[1:] / totals[0], self._runs])
        self._log_breslow = np.log(self._counts / totals[0])
        self._anchor = np.append(params[:size], np.zeros(len(self._runs)))
        return self._anchor

    def _predictor(self, candidates: Linear, params: Floats) -> Floats:
        eta = candidates.predictor(params, self._offset)
        return np.asarray(np.minimum(eta, _LARGEST_ETA, out=eta))

    def _log_jumps(self, params: Floats) -> Floats:
        return np.asarray(self._log_breslow + (params - self._anchor) @ self._slot_covariates)

    def _follow_up(self, rows: Ints) -> tuple[Intervals, Floats]:
        every = self._intervals
        return Intervals(every.first[rows], every.last[rows], every.count), self._event[rows]

    def loglike(self, candidates: Linear, params: Floats) -> Floats:
        """Return each candidate's log-likelihood, without the baseline's jump at the event."""
        (intervals, event), subjects = self._follow_up(candidates.rows), candidates.subjects
        rows = self._predictor(candidates, params)
        expected = np.exp(rows)
        expected *= intervals.integrals(np.exp(self._log_jumps(params)), exact=self._exact)
        rows *= event
        rows -= expected
        return rows if subjects is None else group_sums(subjects, rows.T, subjects.max() + 1).T

    def derivatives(self, candidates: Linear, params: Floats) -> Derivatives:
        """Return ``loglike`` with the derivatives of the whole log-likelihood."""
        (intervals, event), fixed = self._follow_up(candidates.rows), candidates.fixed
        by_slot, jumps = self._slot_covariates, np.exp(self._log_jumps(params))
        hazard = intervals.integrals(jumps, exact=self._exact)
        slopes = intervals.integrals(by_slot * jumps, exact=self._exact)
        loglike = self._predictor(candidates, params)
        risks = np.exp(loglike)
        expected = risks * hazard
        loglike *= event
        loglike -= expected
        at_risk, at_event = -slopes, by_slot.take(self._slots[candidates.rows], axis=1)
        at_risk[: len(fixed)] -= fixed * hazard
        at_event[: len(fixed)] += fixed
        parts = [ScorePart(0, risks, at_risk), ScorePart(0, event, at_event)]
        parts += candidates.varying_parts(np.subtract(event, expected, out=expected))

        def information(weights: Floats) -> Floats:
            weighted, own = weights * risks, slice(len(candidates))
            totals = intervals.totals(weighted.sum(axis=0), exact=self._exact)
            matrix = (by_slot * (totals * jumps)) @ by_slot.T
            cross = candidates.sums(weighted) @ slopes.T
            matrix[own] += cross
            matrix[:, own] += cross.T
            matrix[own, own] += candidates.gram(weighted * hazard)
            return np.asarray(matrix)

        rows, subjects = Derivatives(loglike, parts, information), candidates.subjects
        return rows if subjects is None else sum_rows(rows, subjects, len(params))

    def completed(self) -> CoxData:
        """Return the completed model, which shares the risk sets."""
        model, sets = super().completed(), self.model._sorted[0]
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


def _early_exit(entry: Floats, exit: Floats, event: Bools, weights: Floats) -> Floats:
    """Return each subject's censoring martingale, weighted by the risk that censoring hides.

    A variable that is correlated with it changes who stays at risk in just the way that would bias
    a coefficient. It is zero if nobody is censored before the last event.
    """
    times, which = np.unique(exit[~event], return_inverse=True)
    counts = np.bincount(which, weights[~event], len(times))
    # At a tie the events come first, so they are not at risk of that censoring.
    last = np.where(event, *(np.searchsorted(times, exit, side) for side in ("left", "right")))
    intervals = Intervals(np.searchsorted(times, entry, "right"), last, len(times))
    at_risk, later_events = intervals.totals(np.array([weights, weights * event]))
    hidden = later_events / at_risk
    own = np.where(event, 0.0, np.append(0.0, hidden)[last])
    return np.asarray(own - intervals.integrals(hidden * counts / at_risk))
