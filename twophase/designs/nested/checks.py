"""What can be wrong with a nested case-control sample as a picture of its cohort."""

from __future__ import annotations

import numpy as np

from twophase._inputs.times import FollowUp
from twophase._numerics.arrays import Floats, Ints
from twophase._support.messages import counted
from twophase._support.warnings import WeightWarning, warn
from twophase.designs.base import Design
from twophase.designs.chance import BEYOND_CHANCE
from twophase.designs.nested.control_rules import conditional_obstacle
from twophase.designs.nested.sets import SampledRiskSets
from twophase.designs.reach import Analysis, Reach, Shift

_SURPRISING = 4.0  # standard errors
# Some always leave before their stratum's first case, so only a larger share is a warning.
_UNMATCHED_SHARE = 0.01
_UNSEEN_SHARE = 0.05
_HEADROOM = 10  # strata; the hazards of fewer may add up to less than one subject's


def check_declared_sample(design: Design, sets: SampledRiskSets) -> None:
    """Refuse a sample that the declared rules could not give."""
    subjects, chances, is_sampled = design.subjects, design.inclusion, design.is_sampled
    cases = sets.cases
    if not is_sampled[cases].all():
        raise ValueError(
            f"Among the cases, {subjects.describe(cases[~is_sampled[cases]])} are not marked as "
            "sampled. Mark cases and controls alike; if only some cases were taken, give cases=."
        )
    impossible = is_sampled & (chances == 0)
    if impossible.any():
        raise ValueError(
            f"The sampled {subjects.describe(impossible)} could be no case's control. Check "
            "entry=, match= and caliper=; give also_sampled= for those measured for another reason."
        )
    if is_sampled.all() and (
        np.log(chances).sum() < np.log(BEYOND_CHANCE) or _is_just_used_up(sets)
    ):
        raise ValueError(
            "Every subject in the data is sampled, so it seems to hold only the sampled rows. The "
            "probabilities need the whole cohort's follow-up. With only the sets, use "
            "ConditionalLogit with groups=. A cohort that was measured in full needs no design."
        )


def _is_just_used_up(sets: SampledRiskSets) -> bool:
    """Say whether most sets are of strata that never ran short, though no control served twice.

    The sampled rows alone then pass for a cohort in which everyone was sure to be drawn.
    """
    strata = sets.rules.strata.codes[sets.leaders]
    return not sets.rules.reuse and np.isin(strata, strata[sets.short]).mean() < 0.5


def report_unlikely_sample(design: Design) -> list[str]:
    """Warn of a sample whose size, or sum of weights, the declared rules would hardly give."""
    chances = design.inclusion
    expected, sd = chances.sum(), np.sqrt(chances @ (1 - chances))
    possible = chances > 0
    total, size = design.sample_weights.sum(), possible.sum()
    if abs(design.sample_size - expected) > _SURPRISING * sd + 1:
        found = f"{design.sample_size:,} subjects are sampled, where about {expected:,.0f} would be"
    elif abs(total - size) > max(
        _SURPRISING * np.sqrt((1 / chances[possible] - 1).sum()), 0.02 * size
    ):
        found = f"The weights sum to {total:,.0f}, far from the {size:,} subjects they stand for"
    else:
        return []
    advice = "Check that the number of controls and the matching are those that the study used."
    return [warn(WeightWarning, f"{found}. {advice}")]


def find_reach(design: Design, sets: SampledRiskSets, outright: Floats) -> Reach:
    """Gather what is known of the sampled subjects, and of those who had no chance."""
    rules, never = sets.rules, np.flatnonzero(design.inclusion == 0)
    members = np.append(design.sample, never)
    places = np.full(len(outright), -1)
    places[members] = np.arange(len(members))
    rows = np.flatnonzero(places[rules.owners] >= 0)
    spells, owners = rules.spells.take(rows), places[rules.owners[rows]]
    omitted = np.flatnonzero(owners >= design.sample_size)
    return Reach(
        design.sample,
        design.sample_weights,
        np.ones(len(never)),
        design.cohort_size,
        rules.strata.take(members),
        calipers=[caliper.values[members] for caliper in rules.calipers],
        is_case=rules.is_case[members],
        outright=outright[members] > 0,
        spells=spells,
        owners=owners,
        levels=rules.levels.codes[members] if rules.levels.names else None,
        ceiling=_ceiling(sets, spells.take(omitted), members[owners[omitted]]),
    )


def _ceiling(sets: SampledRiskSets, spells: FollowUp, subjects: Ints) -> Shift:
    """Bound what hazards lose without some rows, by giving each the hazard of all strata together.

    With M expected events lost from a stratum that has D, no contrast moves by more than the root
    of the sum of M^2 / D standard errors. Calipers and counter-matching cut strata up, so that a
    contrast may rest on those M alone.
    """
    rules, latest = sets.rules, spells.exit.max(initial=0.0)
    times = rules.event_times[sets.cases]
    early = np.flatnonzero(times <= latest)
    early = early[np.argsort(times[early])]
    at_risk = sets.by_set(sets.at_risk)[sets.case_sets[early]].sum(axis=1)
    hazard = np.append(0.0, np.cumsum(rules.is_case.sum() / len(times) / at_risk))
    expected = hazard[np.searchsorted(times[early], spells.exit, side="right")]
    if spells.entry is not None:
        expected -= hazard[np.searchsorted(times[early], spells.entry, side="right")]
    expected *= max(1.0, _HEADROOM / len(rules.strata))
    lost = np.bincount(rules.strata.codes[subjects], expected, len(rules.strata))
    cases = np.bincount(rules.strata.codes[sets.cases], minlength=len(lost))
    shares = lost / np.maximum(cases, np.maximum(lost, 1e-300))
    squared = lost.sum() if rules.calipers or rules.levels.names else lost @ shares
    return Shift(float(shares.max()), float(squared) ** 0.5)


def name_conditional_fit(sets: SampledRiskSets, reach: Reach, analysis: Analysis) -> list[str]:
    """Name ``ConditionalLogit`` in a refusal, if it can estimate the analysis's hazard ratios."""
    if not reach.has_own_endpoint(analysis) or conditional_obstacle(sets):
        return []
    where = "the sets as drawn" if sets.controls is not None else "a design declared with sets="
    return [f"ConditionalLogit on {where}, for hazard ratios of what was not matched on"]


def report_no_chance(design: Design, sets: SampledRiskSets) -> list[str]:
    """Count the subjects whom no weight stands for, and warn if they are more than a few."""
    never, rules, notes = np.flatnonzero(design.inclusion == 0), sets.rules, []
    if not len(never):
        return []
    at_risk = rules.unmatched().eligibility(sets.leaders, never).integrals(np.ones(len(sets))) > 0
    unmatched, unseen = at_risk.sum(), (~at_risk).sum()
    if unmatched:
        share = unmatched / design.cohort_size
        with_sets = np.bincount(rules.strata.codes[sets.cases], minlength=len(rules.strata)) > 0
        where = "" if with_sets.all() else f" No set has {rules.strata.describe(~with_sets)}."
        message = (
            f"{'Matching' if rules.is_matched else 'The sampling'} gave "
            f"{counted(unmatched, 'subject')} ({share:.1%}) no chance of selection, so weighted "
            f"estimates leave them out.{where} A weighted analysis that this would bias is "
            "refused."
        )
        if not conditional_obstacle(sets):
            message += " ConditionalLogit is not affected."
        serious = share > _UNMATCHED_SHARE or not with_sets.all()
        notes.append(warn(WeightWarning, message) if serious else message)
    if unseen > _UNSEEN_SHARE * design.cohort_size:
        message = (
            f"{counted(unseen, 'subject')} ({unseen / design.cohort_size:.1%}) were at risk at no "
            "set's time, and had no chance of selection. That does not affect hazards of the "
            "sets' own cases on this time scale; any other weighted estimate leaves them out, "
            "and is refused if that would bias it."
        )
        notes.append(warn(WeightWarning, message))
    return notes
