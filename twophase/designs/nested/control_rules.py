"""What ``reuse=False`` and ``future_cases=False`` rule out, and the signs of their being left out."""

from __future__ import annotations

import numpy as np
from scipy import stats
from scipy.special import gammaln

from twophase._inputs.subjects import Subjects
from twophase._numerics.arrays import Bools, Floats, Ints
from twophase._numerics.eligibility import Eligibility
from twophase.designs.chance import BEYOND_CHANCE
from twophase.designs.nested.matching import MatchingRules
from twophase.designs.nested.sets import SampledRiskSets
from twophase.designs.reach import MOST_BIAS


def refuse_barred_cases(subjects: Subjects, rules: MatchingRules, outright: Floats) -> None:
    """Refuse cases who could be sampled neither as cases nor as controls."""
    barred = ~rules.may_serve & (outright == 0)
    if barred.any():
        raise ValueError(
            f"Among the cases, {subjects.describe(barred)} have no set, and future_cases=False bars "
            "them as controls, so nobody in the sample could stand for them. If they are measured "
            "anyway, give also_sampled=. If the rule bars only the cases with a set, make those the "
            "event."
        )


def refuse_cases_kept_as_controls(
    subjects: Subjects, unsure: Bools, is_sampled: Bools, hazards: Floats
) -> None:
    """Refuse a sample that has all the ``unsure`` cases, who could enter it only as controls."""
    if is_sampled[unsure].all() and np.prod(-np.expm1(-hazards[unsure])) < BEYOND_CHANCE:
        raise ValueError(
            f"Among the cases, {subjects.describe(unsure)} have no set, yet all are sampled, which "
            "chance gives less than once in a million. If every case was to be measured, as when "
            "an earlier control gets no set of its own, give the event column as also_sampled=, "
            "and random_cases=False."
        )


def refuse_undeclared_rules(sets: SampledRiskSets, eligibility: Eligibility) -> None:
    """Refuse known sets that keep to a rule which was not declared, if chance would not."""
    assert sets.controls is not None
    rules, findings = sets.rules, {}
    may_be_once = rules.reuse and len(np.unique(sets.controls)) == len(sets.controls)
    may_be_non_cases = rules.future_cases and not rules.is_case[sets.controls].any()
    if may_be_once and _is_beyond_chance(sets.drawn, sets.available, sets.count_used()):
        findings["reuse=False"] = "no control is in two sets"
    if may_be_non_cases:
        cases = rules.count_eligible(
            eligibility, sets.cases, sets.case_pools, rules.is_case.astype(np.float64)
        )
        if _is_beyond_chance(sets.drawn, sets.count_unused(), np.rint(cases).astype(np.intp)):
            findings["future_cases=False"] = "no control becomes a case"
    if findings:
        raise ValueError(
            f"Among the {len(sets.controls):,} controls of these sets, "
            f"{' and '.join(findings.values())}, which chance gives less than once in a million. "
            f"If that was the study's rule, give {' and '.join(findings)}, since the probabilities "
            "depend on it. If such rows were removed from sets=, put them back."
        )


def _is_beyond_chance(drawn: Ints, available: Ints, avoided: Ints) -> bool:
    """Say whether every pool's draw would hardly ever miss ``avoided`` of its subjects."""
    others = available - avoided
    missed = gammaln(others + 1) - gammaln(others - drawn + 1)
    missed -= gammaln(available + 1) - gammaln(available - drawn + 1)
    return bool(missed.sum() < np.log(BEYOND_CHANCE))


def refuse_too_many_controls(
    sets: SampledRiskSets, is_sampled: Bools, hazards: Floats, outright: Floats
) -> None:
    """Refuse, where the sets are not known, more distinct controls than the declared rules give.

    A draw adds nobody to the sample if it falls on a case or on an earlier control.
    """
    left_out = [name for name, allowed in sets.rules.control_rules.items() if allowed]
    if not left_out:
        return
    others = outright < 1
    others[sets.cases] = False
    draws, found = sets.drawn.sum(), (is_sampled & others).sum()
    expected = -np.expm1(-hazards[others]).sum()
    if stats.poisson.cdf(max(draws - found, 0), max(draws - expected, 0.0)) < BEYOND_CHANCE:
        raise ValueError(
            f"The sample has {found:,} distinct controls, where {draws:,} draws would give about "
            f"{expected:,.0f}; chance gives so many less than once in a million. Give "
            f"{' or '.join(f'{name}=False' for name in left_out)} if that was the study's rule, and "
            "otherwise check the number of controls."
        )


def conditional_obstacle(sets: SampledRiskSets) -> str | None:
    """Say why the controls do not stand for all who were at risk, if they do not."""
    rules = sets.rules
    if not rules.future_cases:
        return (
            "under future_cases=False they are those who stay free of the event, which overstates "
            "hazard ratios"
        )
    if rules.reuse:
        return None
    if rules.levels.names:
        return "under reuse=False counter-matching uses up the scarce levels"
    if not (rules.calipers or rules.has_late_entry):
        return None
    # The likelihood lacks an offset, the log chance of being unused. Its spread bounds the bias.
    as_controls = sets.planned / (sets.sizes + sets.shortfall)
    bias = np.sqrt(sets.depletion.unevenness @ as_controls)
    if bias <= MOST_BIAS:
        return None
    return (
        "under reuse=False, with delayed entry or calipers, they are more often those whom few "
        f"earlier sets could take, which could bias a coefficient by {bias:.2f} standard errors "
        f"(the limit is {MOST_BIAS})"
    )
