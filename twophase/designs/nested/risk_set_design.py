"""A sample of risk sets, with Samuelsen's weights and variance."""

from __future__ import annotations

from dataclasses import replace
from functools import cached_property
from typing import Any, Self, cast

import numpy as np
import pandas as pd

from twophase._numerics.arrays import Bools, Floats, Ints
from twophase._support.warnings import WeightWarning
from twophase.designs.base import Design
from twophase.designs.cells import split_by_case
from twophase.designs.nested.checks import find_reach
from twophase.designs.nested.closeness import Closeness
from twophase.designs.nested.control_rules import conditional_obstacle
from twophase.designs.nested.samuelsen import SamuelsenSample
from twophase.designs.nested.sets import SampledRiskSets
from twophase.designs.nested.successive import SuccessiveSample
from twophase.designs.nested.summary import (
    count_sets,
    describe_rules,
    list_members,
    tabulate_strata,
)
from twophase.designs.reach import Reach
from twophase.diagnostics.findings import Finding
from twophase.protocols.estimator import Replicate
from twophase.protocols.selection import Selection


class RiskSetDesign(Design):
    """What a ``NestedCaseControl`` is once it has been read or drawn.

    Attributes
    ----------
    hazards : minus the log of each subject's chance of never being a control.
    outright : each subject's chance of being sampled otherwise, as a case is.
    is_declared : whether the user gave the sets, and so may have left out a rule that they follow.
    """

    risk_sets: SampledRiskSets
    random_cases: bool
    hazards: Floats
    outright: Floats
    is_declared = False

    @property
    def is_case(self) -> Bools:
        """Whether each subject has an event."""
        return self.risk_sets.rules.is_case

    @property
    def in_sets(self) -> Bools:
        """Whether each subject is a member of a set, where the sets are known."""
        flags = np.zeros(len(self.hazards), dtype=bool)
        flags[self.risk_sets.cases] = flags[self.risk_sets.controls] = True
        return flags

    @property
    def case_fraction(self) -> float:
        """The chance that a case was given a set, where they were chosen at random; otherwise 1."""
        return len(self.risk_sets.cases) / self.is_case.sum() if self.random_cases else 1.0

    def _declare(self, known: Selection) -> Selection:
        sets, members = self.risk_sets, None
        if sets.controls is not None and sets.control_sets is not None:
            members = np.r_[sets.case_sets, sets.control_sets], np.r_[sets.cases, sets.controls]
        cells = split_by_case(sets.rules.strata, self.is_case, self.outcome_names[0])
        return replace(known, is_case=self.is_case, cells=cells, has_sets=True, set_members=members)

    @property
    def sets(self) -> pd.DataFrame:
        """A row for each member of each set: ``set``, ``id``, ``case``, ``set_time``, ``at_risk``.

        ``at_risk`` counts the eligible subjects and the case. Under counter-matching it is of the
        member's own level, and ``offset`` is the log of it over the number sampled from there.
        Both are for a conditional analysis, and are left out where that would be biased.
        """
        self._require_members("design.sets")
        return list_members(self.risk_sets, self.subjects.ids, counts=not self._obstacle)

    @cached_property
    def _obstacle(self) -> str | None:
        return conditional_obstacle(self.risk_sets)

    @property
    def valid_estimators(self) -> str:  # type: ignore[override]
        """What a refusal names instead."""
        if self._obstacle:
            return f"SieveCoxPH; MultipleImputation; {Design.valid_estimators}"
        return (
            f"{Design.valid_estimators}, and ConditionalLogit for the design's own endpoint if its "
            "sets are known"
        )

    def _require_members(self, who: str) -> None:
        if self.risk_sets.controls is None:
            self.refuse(who, "the matched sets, and this design was declared without sets=")

    def require_matched_sets(self, who: str) -> Self:
        """Return this design, if its sets are known and conditioning on them is valid."""
        if self._obstacle:
            self.refuse(who, f"controls who stand for everyone at risk, but {self._obstacle}")
        self._require_members(who)
        return self

    def require_weights(self) -> None:
        """Allow weighting: each analysis asks ``reach`` about those who had no chance."""

    @cached_property
    def reach(self) -> Reach:
        """The subjects who were eligible for no set."""
        return find_reach(self, self.risk_sets, self.outright)

    @cached_property
    def samuelsen(self) -> SamuelsenSample:
        """The sampled subjects' dependence on each other."""
        kind = SamuelsenSample if self.risk_sets.rules.reuse else SuccessiveSample
        return kind(self.risk_sets, self.sample, self.hazards, self.outright)

    def phase_two(self, influence: Floats) -> Floats:
        """Apply Samuelsen's variance, or its counterpart for controls who serve once."""
        return self.samuelsen.phase_two(influence)

    def replicate(self, rng: np.random.Generator) -> Replicate:
        """Perturb the subjects and the draws, as Cai and Zheng do, with exponential multipliers."""
        multipliers = rng.standard_exponential(self.cohort_size)
        return Replicate(multipliers, self.samuelsen.perturbed_weights(multipliers, rng))

    @property
    def baseline_strata(self) -> Ints:
        """Each subject's matching stratum, crossed with its level of counter-matching."""
        rules = self.risk_sets.rules
        return rules.pools_of(rules.strata.codes, np.arange(len(self.subjects)))

    @property
    def description(self) -> str:
        """The design in a few words."""
        return describe_rules(self.risk_sets.rules)

    def _own_columns(self) -> dict[str, Any]:
        return {"case": self.is_case}

    def _own_facts(self) -> dict[str, Any]:
        facts = count_sets(self.risk_sets, self.random_cases)
        never = self.inclusion == 0
        return facts | {"No chance of selection": f"{never.sum():,} ({never.mean():.1%})"}

    def _own_tables(self) -> list[pd.DataFrame]:
        return tabulate_strata(self, self.risk_sets.rules)

    @cached_property
    def _closeness(self) -> Closeness | None:
        return Closeness.of(self.risk_sets)

    def _check_own_rules(self, values: pd.DataFrame) -> list[Finding]:
        return [] if self._closeness is None else self._closeness.check(values)

    def report_columns(self, data: pd.DataFrame, names: list[str]) -> list[str]:
        """Warn if declared sets seem to be matched on an analysis's own columns."""
        if not self.is_declared or len(data) < self.cohort_size:
            return []
        findings = self._check_own_rules(self.cohort.by_subject(data, self.is_sampled, [*names]))
        return [note for own in findings for note in own.report(WeightWarning)]


def matched_design(design: Design, who: str) -> RiskSetDesign:
    """Return the design whose sets an estimator conditions on, or refuse."""
    return cast(RiskSetDesign, design.require_matched_sets(who))
