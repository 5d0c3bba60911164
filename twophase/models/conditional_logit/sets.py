"""The analysed rows arranged in matched sets, from a column of labels or from a design."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np
import pandas as pd
from scipy.special import gammaln

from twophase._inputs.columns import Groups, as_groups, as_numbers, refuse_rows
from twophase._inputs.formulas.absorption import Compared
from twophase._inputs.times import FollowUp, as_times, merge_rounding
from twophase._numerics.arrays import Bools, Floats, Ints, group_representatives
from twophase._storage.stored import Stored
from twophase.designs.nested.risk_set_design import RiskSetDesign, matched_design
from twophase.designs.nested.sets import rows_of
from twophase.designs.sample import Sample
from twophase.models.conditional_logit.time_scale import (
    TIME_ROUNDING,
    WHO,
    TimeScale,
    read_time_scale,
)
from twophase.protocols.estimator import Replicate


@dataclass(frozen=True)
class Timeline:
    """Where the sets stand in the cohort's follow-up. See ``Baseline`` for the last two.

    Attributes
    ----------
    times, strata : each set's time and baseline stratum.
    seen : the chance that a set like each one is among those analysed.
    case_fraction : the part of that chance which is due to a random choice of cases.
    splits_sets : whether a subset took some members of a stratum and left others.
    """

    times: Floats
    strata: Ints
    seen: Floats
    case_fraction: float
    splits_sets: bool
    observed: Floats
    delayed: bool


@dataclass(frozen=True, eq=False)
class MatchedRows(Stored):
    """The members of the sets that have a case, set by set and with the cases first.

    Attributes
    ----------
    rows : each member's position among the analysed rows.
    log_weights : the log of each member's number at risk over number sampled, if that is known.
    sizes, labels : each set's size and label.
    caseless : the number of sets that were left out for having no case.
    """

    rows: Ints
    is_case: Bools
    log_weights: Floats | None
    sizes: Ints
    labels: pd.Index
    caseless: int

    @property
    def starts(self) -> Ints:
        """The position of each set's first member, who is a case."""
        return np.cumsum(self.sizes) - self.sizes

    def without(self, members: Bools) -> tuple[Self, Ints]:
        """Leave some members out, with the sets that lose their cases; also say who is kept."""
        kept, count = np.flatnonzero(~members), len(self.sizes)
        sets = np.repeat(np.arange(count), self.sizes)
        order, numbers, sizes = _arrange(sets[kept], self.is_case[kept], count)
        kept = kept[order]
        smaller = replace(
            self._of_sets(numbers),
            rows=self.rows[kept],
            is_case=self.is_case[kept],
            log_weights=None if self.log_weights is None else self.log_weights[kept],
            sizes=sizes,
            labels=self.labels.take(numbers),
            caseless=self.caseless + count - len(numbers),
        )
        return smaller, kept

    def _of_sets(self, numbers: Ints) -> Self:
        """Keep what a subclass holds for some of the sets."""
        raise NotImplementedError

    def set_weights(self, sample: Sample, replicate: Replicate) -> Floats:
        """Resample whole sets: each counts as often as its first case."""
        return replicate.multiplicity[sample.subjects[self.rows[self.starts]]]

    def timeline(self, sample: Sample) -> Timeline:
        """Place the sets in time."""
        raise NotImplementedError


def _arrange(sets: Ints, is_case: Bools, count: int) -> tuple[Ints, Ints, Ints]:
    """Return the members to keep, in order, and the numbers and sizes of their sets."""
    has_case = np.bincount(sets[is_case], minlength=count) > 0
    order = np.argsort(2 * sets + ~is_case, kind="stable")
    numbers = np.flatnonzero(has_case)
    return order[has_case[sets[order]]], numbers, np.bincount(sets, minlength=count)[numbers]


@dataclass(frozen=True, eq=False)
class LabelledSets(MatchedRows, tag="labelled sets"):
    """Sets that are given by a column. ``times`` and ``strata`` have a value for each set."""

    times: Floats | None
    strata: Groups | None

    @classmethod
    def read(
        cls, groups: Groups, is_case: Bools, columns: dict[str, pd.Series], strata: Groups | None
    ) -> LabelledSets:
        """Read the sets, and the ``time``, ``at_risk`` and ``counter_match`` among ``columns``."""
        rows, numbers, sizes = _arrange(groups.codes, is_case, len(groups))
        leaders = rows[np.cumsum(sizes) - sizes]

        def refuse_varying(values: Any, among: Ints, problem: str) -> None:
            leading = np.zeros(len(groups), dtype=np.intp)
            leading[numbers] = leaders
            sets = groups.codes[among]
            varies = np.bincount(sets, values[among] != values[leading[sets]], len(groups)) > 0
            if varies.any():
                raise ValueError(f"{problem}, but varies in {groups.describe(varies)}.")

        times = None
        if "time" in columns:
            cases, times = np.flatnonzero(is_case), np.zeros(len(is_case))
            times[cases] = merge_rounding(as_times(columns["time"].take(cases)))
            refuse_varying(times, cases, "time must be the same for all of a set's cases")
            times = times[leaders]
        if strata is not None:
            problem = "strata() gives each stratum a baseline, so it must be constant in a set"
            refuse_varying(strata.codes, rows, problem)
            strata = strata.take(leaders)
        log_weights = _read_log_weights(groups, columns)
        return cls(
            rows,
            is_case[rows],
            None if log_weights is None else log_weights[rows],
            sizes,
            groups.to_index().take(numbers),
            len(groups) - len(numbers),
            times,
            strata,
        )

    def _of_sets(self, numbers: Ints) -> Self:
        times = None if self.times is None else self.times[numbers]
        return replace(self, times=times, strata=self.strata and self.strata.take(numbers))

    def timeline(self, sample: Sample) -> Timeline:
        """Place the sets in time. Follow-up is known only as far as the last of them."""
        if self.times is None or self.log_weights is None:
            raise ValueError(
                "A baseline hazard needs each set's time and number at risk: give time= and "
                "at_risk=, or fit the cohort with a NestedCaseControl design."
            )
        strata = self.strata or Groups.single(len(self.times))
        observed = np.tile([0.0, self.times.max()], (len(strata), 1))
        seen = np.ones(len(self.times))
        return Timeline(self.times, strata.codes, seen, 1.0, False, observed, delayed=False)


def _read_log_weights(groups: Groups, columns: dict[str, pd.Series]) -> Floats | None:
    if "at_risk" not in columns:
        if "counter_match" in columns:
            raise ValueError(
                "counter_match needs at_risk=: the number at risk at each row's level."
            )
        return None
    column, pools = columns["at_risk"], groups.codes
    at_risk = as_numbers(column)
    if "counter_match" in columns:
        levels = as_groups(columns["counter_match"])
        pools = pd.factorize(pools * len(levels) + levels.codes)[0]
    sampled = np.bincount(pools)
    refuse_rows(
        at_risk != at_risk[group_representatives(pools, len(sampled))[pools]],
        column,
        "differs from that of the rest of its set",
        "For counter-matched sets, give counter_match= too.",
    )
    refuse_rows(
        ~np.isfinite(at_risk) | (at_risk < sampled[pools]),
        column,
        "is not a number as large as the set",
        "Count everyone who was eligible, and the case.",
    )
    return np.log(at_risk / sampled[pools])


@dataclass(frozen=True, eq=False)
class DesignSets(MatchedRows, tag="design's sets"):
    """The sets of a design; ``numbers`` says which, and ``time_scale`` is None on the design's own.

    Members keep their weights when a subset leaves others out, which keeps the likelihood exact.
    """

    design: RiskSetDesign
    numbers: Ints
    time_scale: TimeScale | None = None

    @classmethod
    def read(
        cls, sample: Sample, event: Bools, follow_up: FollowUp | None, subsetted: bool
    ) -> DesignSets:
        """Find the row that each member has at its set's time."""
        assert sample.design is not None
        design = matched_design(sample.design, WHO)
        risk_sets, subjects = design.risk_sets, design.sample[sample.subjects]
        partial = subsetted and not design.subjects.one_row_each
        time_scale = read_time_scale(design, subjects, event, follow_up, partial)
        sets, members, is_case = risk_sets.members()
        found, rows = rows_of(members, subjects, len(design.subjects))
        if follow_up is not None:
            times = (time_scale or risk_sets).times[sets]
            timed = np.isfinite(times[found])
            listed = found[timed]
            found, rows = _rows_at_risk(follow_up, listed, rows[timed], times)
            absent = np.bincount(listed, minlength=len(members)) > 0
            absent[found] = False
            if absent.any() and not partial:
                who = design.subjects.describe(np.unique(members[absent]))
                design.refuse(WHO, f"the design's own follow-up, but {who} are not at risk in it")
        order, numbers, sizes = _arrange(sets[found], is_case[found], len(risk_sets))
        found = found[order]
        pools = risk_sets.rules.pools_of(sets[found], members[found])
        return cls(
            rows[order],
            is_case[found],
            np.log(risk_sets.at_risk[pools] / risk_sets.sizes[pools]),
            sizes,
            risk_sets.labels.take(numbers),
            0,
            design,
            numbers,
            time_scale,
        )

    def _of_sets(self, numbers: Ints) -> Self:
        return replace(self, numbers=self.numbers[numbers])

    def set_weights(self, sample: Sample, replicate: Replicate) -> Floats:
        """Resample whole sets, and with them the fraction of the cases that they are."""
        design, counts = self.design, replicate.multiplicity
        weights = counts[design.sample[sample.subjects[self.rows[self.starts]]]]
        if design.case_fraction < 1:
            share = counts[design.risk_sets.cases].sum() / counts[design.is_case].sum()
            weights = weights * design.case_fraction / share
        return weights

    def timeline(self, sample: Sample) -> Timeline:
        """Place the sets in the cohort's follow-up."""
        design = self.design
        risk_sets, rules = design.risk_sets, design.risk_sets.rules
        if rules.calipers:
            raise ValueError(
                "Under calipers there is no Langholz-Borgan baseline, since each set stands for "
                "its own part of the cohort. For absolute risk, use CoxPH on this design, "
                "or on design.smooth() if the calipers are narrow."
            )
        if len(risk_sets.cases) < design.is_case.sum() and not design.random_cases:
            raise ValueError(
                "A Langholz-Borgan baseline needs sets for all the cases, or for a random sample "
                "of them. For the risk of the chosen cases, declare the design with those as its "
                "event; otherwise use CoxPH."
            )
        seen, splits_sets = self._chance_of_a_member(sample)
        scale = self.time_scale or TimeScale.of_design(design)
        return Timeline(
            scale.times[self.numbers],
            rules.strata.codes[risk_sets.leaders[self.numbers]],
            seen * design.case_fraction,
            design.case_fraction,
            splits_sets,
            scale.observed,
            scale.delayed,
        )

    def _chance_of_a_member(self, sample: Sample) -> tuple[Floats, bool]:
        """Return the chance that a random set like each one has anyone in the subset.

        A subset is read for the sampled rows alone, so its share of each pool is estimated.
        """
        design, risk_sets = self.design, self.design.risk_sets
        if self.sizes.sum() == risk_sets.sizes.sum():
            return np.ones(len(self.sizes)), False
        outside = design.in_sets[design.sample]
        weights = design.sample_weights * outside
        outside[sample.present] = False
        totals, left_out, count = design.samuelsen.eligibility.totals(
            np.array([weights, weights * outside, outside])
        )
        at_risk, sizes = risk_sets.at_risk, risk_sets.sizes
        spare = at_risk * left_out / np.maximum(totals, 1) - sizes
        log_missed = gammaln(np.maximum(spare, 0) + sizes + 1) - gammaln(np.maximum(spare, 0) + 1)
        log_missed -= gammaln(at_risk + 1) - gammaln(at_risk - sizes + 1)
        missed = risk_sets.by_set(np.where(spare >= 0, np.exp(log_missed), sizes == 0)).prod(axis=1)
        return 1 - missed[self.numbers], bool(risk_sets.by_set(count)[self.numbers].any())


def compared_rows(
    sample: Sample, event: Bools, follow_up: FollowUp | None, labels: Groups | None, subsetted: bool
) -> Compared | None:
    """Return the members of the sets that ``labels`` or the design gives."""
    if labels is not None:
        return Compared(np.arange(len(event)), labels.codes, "matched sets")
    if sample.design is None:
        return None
    sets = DesignSets.read(sample, event, follow_up, subsetted)
    return Compared(sets.rows, np.repeat(np.arange(len(sets.sizes)), sets.sizes), "matched sets")


def _rows_at_risk(
    follow_up: FollowUp, members: Ints, rows: Ints, times: Floats
) -> tuple[Ints, Ints]:
    """Keep, of the pairs of a member and one of its rows, the row that covers the set's time."""
    times = times[members]
    margin = TIME_ROUNDING * times
    covers = times - margin <= follow_up.exit[rows]
    if follow_up.entry is not None:
        covers &= follow_up.entry[rows] < times + margin
    members, rows = members[covers], rows[covers]
    if (members[1:] == members[:-1]).any():  # one row ends at that time, and the next begins
        order = np.lexsort((follow_up.exit[rows], members))
        order = order[np.diff(members[order], prepend=-1) > 0]
        members, rows = members[order], rows[order]
    return members, rows
