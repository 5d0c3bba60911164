"""The check that a formula has a design's endpoint, on any time scale that keeps its risk sets."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from twophase._inputs.times import FollowUp
from twophase._numerics.arrays import Bools, Floats, Ints
from twophase._numerics.risk_sets import Slots
from twophase._storage.stored import Stored
from twophase.designs.nested.risk_set_design import RiskSetDesign
from twophase.models.survival.baseline import has_delayed_entry, observed_spans

WHO = "ConditionalLogit"
TIME_ROUNDING = 1e-7  # a file may have stored the times as 4-byte floats


@dataclass(frozen=True, eq=False)
class TimeScale(Stored, tag="time scale"):
    """The time of each of a design's sets. See ``Baseline`` for the rest."""

    times: Floats
    observed: Floats
    delayed: bool

    @classmethod
    def of_design(cls, design: RiskSetDesign) -> TimeScale:
        """Return the scale on which the sets were drawn."""
        rules = design.risk_sets.rules
        observed = observed_spans(rules.spells, rules.strata.take(rules.owners))
        return cls(design.risk_sets.times, observed, bool(rules.entries.any()))


@dataclass(frozen=True)
class _History:
    """Each subject's first entry, first event and last exit; infinite where it has none."""

    entries: Floats
    events: Floats
    exits: Floats

    @classmethod
    def of(cls, follow_up: FollowUp, owners: Ints, count: int) -> _History:
        entries = np.full(len(owners), -np.inf) if follow_up.entry is None else follow_up.entry
        events = np.where(follow_up.event, follow_up.exit, np.inf)
        least = [_least(times, owners, count) for times in (entries, events, -follow_up.exit)]
        return cls(least[0], least[1], -least[2])

    def events_by(self, times: Floats, owners: Ints, cases: Ints, strata: Ints) -> Ints:
        """Count the events of ``cases`` up to each time in its owner's stratum, and in earlier strata."""
        order = cases[np.lexsort((self.events[cases], strata[cases]))]
        return Slots(self.events[order], strata[order]).after(times, strata[owners])


def _least(values: Floats, owners: Ints, count: int) -> Floats:
    least = np.full(count, np.inf)
    np.minimum.at(least, owners, values)
    return least


def read_time_scale(
    design: RiskSetDesign,
    subjects: Ints,
    event: Bools,
    follow_up: FollowUp | None,
    partial: bool,
) -> TimeScale | None:
    """Check the rows' endpoint, and return their time scale unless it is the design's.

    ``partial`` says that a subset may have taken some of a subject's rows. A set whose case's
    event is not among the rows has no time.
    """
    rules, expected = design.risk_sets.rules, design.is_case[subjects]
    if follow_up is None:
        _check_events(design, subjects, event, expected)
        return None
    exits = follow_up.exit
    on_time = np.abs(exits - rules.event_times[subjects]) <= TIME_ROUNDING * (exits + 1)
    if on_time[event & expected].all():
        _check_events(design, subjects, event, expected & on_time)
        return None
    own = _History.of(follow_up, subjects, len(design.subjects))
    is_first = exits == own.events[subjects]
    if not partial:
        is_first |= np.isinf(own.events[subjects])
    _check_events(design, subjects, event, expected & is_first)
    return _rescale(design, subjects, follow_up, own, partial)


def _check_events(design: RiskSetDesign, subjects: Ints, event: Bools, expected: Bools) -> None:
    differs = event != expected
    if not design.random_cases and differs.any():  # the chosen cases are an endpoint too
        chosen = event != (expected & np.isin(subjects, design.risk_sets.cases))
        differs = differs if chosen.any() else chosen
    if differs.any():
        event_name, time_name = design.outcome_names[:2]
        who = design.subjects.describe(np.unique(subjects[differs]))
        design.refuse(
            WHO, f"the design's own endpoint ({event_name!r} at {time_name!r}), but {who} differ"
        )


def _rescale(
    design: RiskSetDesign, subjects: Ints, follow_up: FollowUp, own: _History, partial: bool
) -> TimeScale:
    """Refuse follow-up that puts anyone at risk for other events of its stratum than the design's."""
    risk_sets, rules = design.risk_sets, design.risk_sets.rules
    drawn = _History.of(rules.spells, rules.owners, len(design.subjects))
    cases, whole = (
        np.flatnonzero(np.isfinite(own.events)),
        np.unique(subjects[:0] if partial else subjects),
    )
    owners = np.r_[cases, whole]
    old, new = (np.r_[each.events[cases], each.exits[whole]] for each in (drawn, own))
    slope = np.ptp(new) / np.ptp(old) if np.ptp(old) else new.max() / (old.max() or 1.0)
    origin = new.min() - slope * old.min()
    # Times that are distinct on one scale may be equal up to rounding on the other.
    margin = 2 * TIME_ROUNDING * max(new.max(), slope * old.max())
    is_linear = bool((np.abs(origin + slope * old - new) <= margin).all())
    # As on the design's own scale, a formula may leave the entry times to the design.
    leaves_entry = follow_up.entry is None and is_linear
    if not leaves_entry:
        owners = np.r_[owners, whole]
        old, new = np.r_[old, drawn.entries[whole]], np.r_[new, own.entries[whole]]
    among = owners, cases, rules.strata.codes
    moved = drawn.events_by(old, *among) > own.events_by(new + margin, *among)
    moved |= own.events_by(new, *among) > drawn.events_by(old + margin / (slope or 1.0), *among)
    if moved.any():
        design.refuse(
            WHO,
            f"the design's own time scale ({design.outcome_names[1]!r}), or one that keeps its risk "
            f"sets, but these change for {design.subjects.describe(np.unique(owners[moved]))}",
        )
    times = _least(own.events[risk_sets.cases], risk_sets.case_sets, len(risk_sets))
    original = TimeScale.of_design(design)
    delayed = original.delayed if leaves_entry else has_delayed_entry(follow_up, subjects)
    if not is_linear:  # so nothing is known of the unsampled subjects' times
        return TimeScale(times, observed_spans(follow_up, rules.strata.take(subjects)), delayed)
    observed = np.maximum(origin + slope * original.observed, 0.0)
    observed[:, 0] *= delayed
    return TimeScale(times, observed, delayed)
