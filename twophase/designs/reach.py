"""Whether an analysis can do without the subjects whom a design gave no chance of selection.

Matching takes every case and leaves out non-cases who are like no case, so weights estimate the
analysis of a cohort with too few non-cases. What is known of those subjects (their follow-up and
matched variables) says how far that moves the estimates. ``docs/mathematics/nested.md`` derives it.
"""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple, Protocol

import numpy as np
import pandas as pd

from twophase._inputs.columns import Groups, holds_numbers
from twophase._inputs.formulas.terms import Covariates
from twophase._inputs.times import FollowUp
from twophase._numerics.arrays import Bools, Floats, Ints, group_sums
from twophase._numerics.eligibility import Condition, Eligibility
from twophase._numerics.omission import Omission, explained_directions, relative_rates, whiten
from twophase._support.messages import counted

MOST_BIAS = 0.3  # standard errors, at which a 95% interval covers 94%
MOST_SHARE = 0.05  # by which risks may be overstated, however wide their intervals are
_WHOLLY = 1 - 1e-8
_STRATA_AS_TERMS = 50  # bounds the cost; past it only strata of the matched variables count


class Analysis(NamedTuple):
    """What a weighted analysis is of. Arrays have a value for each analysed row.

    ``subjects`` are numbers in the design. ``outcome`` is the follow-up, a binary outcome, or None
    for anything else. ``covariates`` holds the terms and strata that the analysis conditions on.
    """

    subjects: Ints
    outcome: FollowUp | Bools | None
    covariates: Covariates | None


class Weights(Protocol):
    """The design that an analysis is weighted by, which may be an adjusted one."""

    @property
    def sample(self) -> Ints:
        """The sampled subjects' numbers."""

    @property
    def sample_weights(self) -> Floats:
        """Their weights."""

    def phase_two(self, influence: Floats) -> Floats:
        """Apply the phase-two variance."""


class Shift(NamedTuple):
    """What leaving the unreached out does: its share of the risk, and its bias in standard errors."""

    share: float
    bias: float

    @property
    def matters(self) -> bool:
        """Whether it is past either limit."""
        return self.share > MOST_SHARE or self.bias > MOST_BIAS


_UNBOUNDED = Shift(np.inf, np.inf)


class _Variable(NamedTuple):
    """A matched variable: each member's level if matching was exact, and value if it is a number."""

    levels: Ints | None
    values: Floats | None


@dataclass(frozen=True, eq=False)
class Reach:
    """A design's *members*: its sampled subjects, followed by those who had no chance.

    Attributes
    ----------
    sample, weights : the sampled subjects' numbers in the design, and their weights.
    unreached : how many subjects each later member stands for.
    strata, calipers : each member's matching stratum, and values of the caliper variables.
    is_case, outright : whether a member is a case, and could be sampled other than as a control.
    spells, owners : the members' rows of follow-up, and the member of each; None if not known.
    levels : each member's counter-matching level, if there are any.
    ceiling : a cheap bound for hazards of the design's own cases, which spares most fits the rest.
    """

    sample: Ints
    weights: Floats
    unreached: Floats
    cohort_size: int
    strata: Groups
    calipers: list[Floats]
    is_case: Bools
    outright: Bools
    spells: FollowUp | None = None
    owners: Ints | None = None
    levels: Ints | None = None
    ceiling: Shift = _UNBOUNDED

    def shift(self, analysis: Analysis, design: Weights) -> Shift:
        """Measure what leaving the unreached out does to an analysis."""
        if not len(self.unreached):
            return Shift(0.0, 0.0)
        if not self.ceiling.matters and self._has_every_case(analysis):
            return self.ceiling
        return _Restored(self, analysis, design).shift()

    def _has_every_case(self, analysis: Analysis) -> bool:
        """Say whether the analysis is of the hazard of all the sampled cases, at their own times."""
        outcome, cases = analysis.outcome, self.is_case[: len(self.sample)]
        if not isinstance(outcome, FollowUp) or outcome.event.sum() != cases.sum():
            return False
        members = np.searchsorted(self.sample, np.sort(analysis.subjects[outcome.event]))
        return np.array_equal(members, np.flatnonzero(cases)) and self.shares_time_scale(analysis)

    def describe(self, shift: Shift) -> str:
        """Say who had no chance, and what that does."""
        count = int(self.unreached.sum())
        absent = self.strata.counts(np.arange(len(self.is_case)) < len(self.sample)) == 0
        where = f", among them all with {self.strata.describe(absent)}" if absent.any() else ""
        return (
            f"{'Matching' if self.variables else 'The sampling'} gave {counted(count, 'subject')} "
            f"({count / self.cohort_size:.1%}) no chance of selection{where}. No weight stands for "
            f"them, and they hold {shift.share:.1%} of this analysis's expected outcomes, so it "
            f"could be biased by {shift.bias:.2f} standard errors (the limits are "
            f"{MOST_SHARE:.0%} and {MOST_BIAS})."
        )

    def has_own_endpoint(self, analysis: Analysis) -> bool:
        """Say whether the events are the design's cases, at the design's times if it has any."""
        members, outcome = np.searchsorted(self.sample, analysis.subjects), analysis.outcome
        events = outcome.event if isinstance(outcome, FollowUp) else outcome
        if events is None or not np.array_equal(
            np.unique(members[events]), np.unique(members[self.is_case[members]])
        ):
            return False
        if self.spells is None:
            return not isinstance(outcome, FollowUp)
        return self.shares_time_scale(analysis)

    def shares_time_scale(self, analysis: Analysis) -> bool:
        """Say whether the events come in the order of the design's own times, in whatever unit."""
        spells, outcome = self.spells, analysis.outcome
        if spells is None or not isinstance(outcome, FollowUp):
            return False
        if outcome.entry is None and spells.entry is not None and spells.entry.any():
            return False
        members = np.searchsorted(self.sample, analysis.subjects[outcome.event])
        own, theirs = outcome.exit[outcome.event], self.exits[members]
        if np.array_equal(own, theirs):
            return True
        order = np.argsort(own)
        return np.array_equal(np.sign(np.diff(own[order])), np.sign(np.diff(theirs[order])))

    @cached_property
    def variables(self) -> list[_Variable]:
        """The exactly matched variables, then those with a caliper, then any counter-matched level."""
        index, codes, found = self.strata.to_index(), self.strata.codes, []
        for place in range(len(self.strata.names)):
            labels = pd.Series(index.get_level_values(place))
            values = labels.to_numpy(np.float64)[codes] if holds_numbers(labels) else None
            found.append(_Variable(pd.factorize(labels)[0][codes], values))
        found += [_Variable(None, values) for values in self.calipers]
        return found if self.levels is None else [*found, _Variable(self.levels, None)]

    @cached_property
    def exits(self) -> Floats:
        """The time of each member's first event, or else of the end of follow-up."""
        assert self.spells is not None
        assert self.owners is not None
        if len(self.owners) == len(self.is_case):
            return group_sums(self.owners, self.spells.exit, len(self.owners))
        last, first = np.zeros(len(self.is_case)), np.full(len(self.is_case), np.inf)
        np.maximum.at(last, self.owners, self.spells.exit)
        np.minimum.at(first, self.owners[self.spells.event], self.spells.exit[self.spells.event])
        return np.minimum(first, last)


class _Restored:
    """One analysis, with the unreached put back. Arrays have a value for each member."""

    def __init__(self, reach: Reach, analysis: Analysis, design: Weights) -> None:
        self.design, self.sampled = design, np.searchsorted(reach.sample, design.sample)
        self.reach, self.outcome, self.covariates = reach, analysis.outcome, analysis.covariates
        self.members = np.searchsorted(reach.sample, analysis.subjects)
        self.is_on_design_scale = reach.shares_time_scale(analysis)
        size = len(reach.is_case)
        self.omitted = np.arange(size) >= len(reach.sample)
        self.analysed = np.bincount(self.members, minlength=size) > 0
        self.weights = np.zeros(size)
        self.weights[self.sampled] = design.sample_weights * self.analysed[self.sampled]
        events = self.outcome.event if isinstance(self.outcome, FollowUp) else self.outcome
        self.events = np.zeros(size, dtype=bool)
        self.events[self.members if events is None else self.members[events]] = True
        # The unreached are known to be free of an event only if it would have had them sampled.
        self.is_known = events is not None and bool(reach.outright[self.events].all())

    def shift(self) -> Shift:
        """Measure what leaving the unreached out does."""
        if not self.events.any():
            return Shift(0.0, 0.0)
        weights, omitted = self.weights, self.omitted
        weights[omitted] = self._in_subset()
        exposure = self._exposure()
        if self.is_known and not (weights * exposure)[omitted].any():
            return Shift(0.0, 0.0)
        directions, explained = self._directions()
        seen = weights * exposure * (self.is_known | ~omitted)
        risks = exposure * relative_rates(directions[explained > 0.5], weights * self.events, seen)
        omission = Omission.build(weights * risks, directions, explained, omitted)
        lost, variance = self._lost_events(), omission.information
        share = float(max(omission.loss[0], lost) / omission.expected.sum())
        bias = max(omission.largest_bias(variance), lost / np.sqrt(variance[0, 0]))
        # Sampling only adds variance, so what passes without it passes with it.
        if self.outcome is None or Shift(share, bias).matters:
            variance = variance + self._sampling_variance(omission.x, risks)
            bias = max(omission.largest_bias(variance), lost / np.sqrt(variance[0, 0]))
        return Shift(share, float(bias))

    def _sampling_variance(self, x: Floats, risks: Floats) -> Floats:
        """Return the phase-two variance of the Poisson model's score."""
        sampled = self.sampled
        x, weights = x[:, sampled], self.weights[sampled]
        if self.outcome is None:  # residuals of one standard deviation, unrelated to the weights
            return (x * weights * np.maximum(weights - 1, 0)) @ x.T
        scores = (x * ((self.events - risks) * self.analysed)[sampled]).T
        return scores.T @ self.design.phase_two(scores)

    def _in_subset(self) -> Floats:
        """Count the unreached in the part of the cohort that the analysed subjects are from."""
        reach, analysed, sampled = self.reach, self.analysed, ~self.omitted
        if analysed[sampled].all():
            return reach.unreached
        inside = np.ones_like(analysed)
        for levels, values in [_Variable(1 * reach.is_case, None), *reach.variables]:
            if levels is not None:
                inside &= _any_in_group(levels, analysed) | ~_any_in_group(levels, sampled)
            if values is not None:
                above, below = values >= values[analysed].min(), values <= values[analysed].max()
                if analysed[sampled & above & below].all():  # the subset is a range of it
                    for side in (above, below):
                        inside &= side | side[sampled].all()
        # Any other condition is taken to keep as many of the unreached as of the sampled controls.
        controls = reach.weights * (inside & ~reach.outright)[sampled]
        kept = controls @ analysed[sampled] / controls.sum() if controls.any() else 1.0
        return reach.unreached * inside[self.omitted] * kept

    @cached_property
    def _strata(self) -> Ints:
        """The crossing of the matched variables that the analysis is stratified on."""
        codes = np.zeros(len(self.omitted), dtype=np.intp)
        own = None if self.covariates is None else self.covariates.strata
        if own is None:
            return codes
        for name, (levels, _) in zip(self.reach.strata.names, self.reach.variables, strict=False):
            assert levels is not None
            by_row, of_stratum = levels[self.members], np.zeros(len(own), dtype=np.intp)
            of_stratum[own.codes] = by_row
            is_telling = name in own.names or np.ptp(by_row)  # one level fits into any strata
            if is_telling and np.array_equal(of_stratum[own.codes], by_row):
                codes = pd.factorize(codes * (levels.max() + 1) + levels)[0]
        return codes

    def _exposure(self) -> Floats:
        """Return each member's expected events, if no covariate had an effect."""
        spells, owners, strata = self.reach.spells, self.reach.owners, self._strata
        weights, events, time = self.weights, self.events, np.ones(len(self.weights))
        if spells is not None and owners is not None and isinstance(self.outcome, FollowUp):
            if self.is_on_design_scale:
                times = self.reach.exits[events]
                at_risk = Condition.between(
                    strata[events], times, strata[owners], spells.entry, spells.exit
                )
                sets = Eligibility([at_risk], owners, len(weights))
                return sets.integrals(weights[events] / sets.totals(weights))
            lengths = spells.exit if spells.entry is None else spells.exit - spells.entry
            time[:] = group_sums(owners, lengths, len(time))
        totals = np.maximum(np.bincount(strata, weights * time), np.finfo(float).tiny)
        return time * (np.bincount(strata, weights * events) / totals)[strata]

    def _directions(self) -> tuple[Floats, Floats]:
        """Return the functions of each matched variable that the terms follow, and how closely.

        Where the terms give each level its own effect, a level with no event has no risk, and
        its unreached subjects are dropped.
        """
        variables, size = self.reach.variables, len(self.weights)
        found = [(np.zeros((0, size)), np.zeros(0))]
        if self.covariates is None or not variables:
            return found[0]
        subjects = np.flatnonzero(self.analysed)
        terms = whiten(self._terms(self.covariates, subjects))
        crossed = self.reach.strata.codes
        if len(self.reach.strata.names) > 1 and _is_saturated(terms, crossed[subjects]):
            variables = [_Variable(crossed, None), *variables[len(self.reach.strata.names) :]]
        for levels, values in variables:
            found.append(explained_directions(terms, subjects, levels, values))
            if levels is not None and _is_saturated(terms, levels[subjects]):
                self.weights[self.omitted & ~_any_in_group(levels, self.events)] = 0.0
        directions, explained = zip(*found, strict=True)
        return np.vstack(directions), np.concatenate(explained)

    def _terms(self, covariates: Covariates, subjects: Ints) -> Floats:
        """Return what the analysis adjusts for, averaged over the rows of each of ``subjects``.

        Strata and another time scale adjust too, as bands of age or age at entry do for age.
        """
        columns, strata, outcome = [covariates.exog], covariates.strata, self.outcome
        if strata is not None and len(strata) <= _STRATA_AS_TERMS:
            columns.append(strata.codes[:, None] == np.arange(1, len(strata)))
        places = np.searchsorted(subjects, self.members)
        means = group_sums(places, np.hstack(columns), len(subjects)) / np.bincount(places)[:, None]
        if not isinstance(outcome, FollowUp) or outcome.entry is None or self.is_on_design_scale:
            return means
        entries = np.full(len(subjects), np.inf)
        np.minimum.at(entries, places, outcome.entry)
        return np.column_stack([means, entries])

    def _lost_events(self) -> float:
        """Estimate the events of another endpoint among the unreached who left early.

        Leaving early is what kept them out of every set, and the event can be why they left.
        """
        if self.is_known or self.outcome is None or self.reach.spells is None:
            return 0.0
        reach, exits = self.reach, self.reach.exits
        early = self.weights * ~reach.outright * (exits <= np.median(exits[reach.is_case]))
        omitted = early @ (self.omitted & _any_in_group(self._strata, self.events))
        sampled = early[~self.omitted].sum()
        return float(omitted * (early @ self.events) / sampled) if sampled else 0.0


def _any_in_group(codes: Ints, flags: Bools) -> Bools:
    return (np.bincount(codes, flags) > 0)[codes]


def _is_saturated(terms: Floats, levels: Ints) -> bool:
    """Say whether whitened terms span an indicator of each of two or more levels."""
    counts = np.bincount(levels)
    seen = counts > 0
    if not 1 < seen.sum() <= terms.shape[1] + 1:
        return False
    sums = group_sums(levels, terms, len(counts))[seen]
    return bool(((sums**2).sum(axis=1) / counts[seen]).sum() > _WHOLLY * (seen.sum() - 1))
