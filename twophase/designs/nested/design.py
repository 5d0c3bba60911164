"""Nested case-control sampling: controls drawn from those at risk at each case's time."""

from __future__ import annotations

from collections.abc import Mapping
from numbers import Real
from typing import Any, Self

import numpy as np
import pandas as pd

from twophase._inputs.columns import Column, Columns
from twophase._numerics.arrays import Bools
from twophase._numerics.eligibility import Eligibility
from twophase._support.parallel import Seed
from twophase.designs.cohort import CohortReader
from twophase.designs.nested.checks import (
    check_declared_sample,
    name_conditional_fit,
    report_no_chance,
    report_unlikely_sample,
)
from twophase.designs.nested.control_rules import (
    refuse_barred_cases,
    refuse_cases_kept_as_controls,
    refuse_too_many_controls,
    refuse_undeclared_rules,
)
from twophase.designs.nested.declared import read_sets
from twophase.designs.nested.matching import MatchingRules
from twophase.designs.nested.risk_set_design import RiskSetDesign
from twophase.designs.nested.samuelsen import (
    control_hazards,
    inclusion_probabilities,
)
from twophase.designs.nested.sets import (
    SampledRiskSets,
    fill_sets,
    marked_cases,
    number_of_cases,
    plan_sets,
    wanted_controls,
)
from twophase.designs.nested.smoothed import SmoothedNestedCaseControl, recommend_smoothing
from twophase.designs.reach import Analysis


class NestedCaseControl(RiskSetDesign, tag="nested design"):
    """Cases, and for each some controls who were at risk at its time.

    The weights are the inverses of the probabilities of ever being sampled. Give ``sets``, or else
    ``sampled`` with ``controls_per_case``; ``ConditionalLogit`` needs the sets.

    Parameters
    ----------
    data : DataFrame
        The whole cohort. A subject may have several rows, each with an ``entry``.
    time, event, entry : str or Series
        The follow-up, on the time scale of the sampling. At risk at t means ``entry < t <= time``.
    match : str, Series or list of them, optional
        The columns in which a control equals its case.
    caliper : mapping, optional
        For each column, how far a control may be from its case. The edge is inside.
    counter_match : str, Series or list of them, optional
        The levels from each of which a set has a fixed number of members, its case included.
    sets : DataFrame, optional
        A row for each member of each set, with the columns ``set``, ``id`` and ``case``. Cases
        with the same time and matched values may share a set.
    sampled : str or Series, optional
        Whether the subject was sampled, as a case or as a control.
    controls_per_case : int, str or Series, optional
        With ``sampled``: how many controls were wanted, or a column with each case's number.
    per_level : int or mapping, optional
        In its place, under counter-matching: a set's number of members from each level.
    cases : str or Series, optional
        With ``sampled``: the cases that were given a set, if not all were.
    random_cases : bool, optional
        Required if some cases have no set: whether those with one are a simple random sample of
        the cases. If not, the others could be sampled only as controls.
    also_sampled : str or Series, optional
        Subjects who are measured whatever the draw, such as the cases of a second endpoint.
    reuse : bool
        Whether a subject may be a control in several sets. If not, the sets are filled in the order
        of their times, and a control who becomes a case still has a set.
    future_cases : bool
        Whether a subject who becomes a case may be a control before that. If not,
        ``ConditionalLogit`` is biased, and is refused.
    id : str, optional
        The column of subjects' ids. The default is the index.
    """

    def __init__(
        self,
        data: pd.DataFrame,
        time: Column,
        event: Column,
        entry: Column | None = None,
        match: Columns | None = None,
        caliper: Mapping[str, float] | None = None,
        counter_match: Columns | None = None,
        *,
        sets: pd.DataFrame | None = None,
        sampled: Column | None = None,
        controls_per_case: int | Column | None = None,
        per_level: int | Mapping[Any, int] | None = None,
        cases: Column | None = None,
        random_cases: bool | None = None,
        also_sampled: Column | None = None,
        reuse: bool = True,
        future_cases: bool = True,
        id: Column | None = None,
    ) -> None:
        sizes = (controls_per_case is not None) + (per_level is not None)
        by_sets = sets is not None and sampled is None and cases is None and not sizes
        if not (by_sets or (sets is None and sampled is not None and sizes == 1)):
            raise ValueError(
                "Give sets= alone, or sampled= with controls_per_case= (or per_level=). To start a "
                "new study, use NestedCaseControl.draw."
            )
        reader = CohortReader(data, id)
        rules = MatchingRules.read(reader, time, event, entry, match, caliper, counter_match)
        rules = rules.restricted(reuse=reuse, future_cases=future_cases)
        is_sampled = None
        if sampled is None:
            risk_sets, eligibility = read_sets(sets, reader.subjects, rules)
        else:
            is_sampled = reader.indicator(sampled, "sampled")
            # Without reuse the order of tied cases counts, and must not be that of the rows.
            order = np.arange(len(is_sampled)) if reuse else reader.subjects.id_order()
            chosen = order[marked_cases(reader, rules, cases)[order]]
            wanted = wanted_controls(reader, rules, chosen, controls_per_case, per_level)
            risk_sets, eligibility = plan_sets(rules, chosen, wanted)
        without = rules.is_case.copy()
        without[risk_sets.cases] = False
        if without.any() and random_cases is None:
            raise ValueError(
                f"Among the cases, {reader.subjects.describe(without)} have no set. Give "
                "random_cases=True if the cases with a set are a random sample of all, and "
                "random_cases=False if they were chosen by a rule, such as subtype or date."
            )
        self._set_up(reader, risk_sets, eligibility, bool(random_cases), also_sampled, is_sampled)
        check_declared_sample(self, risk_sets)
        unsure = without & (self.outright < 1)
        refuse_cases_kept_as_controls(self.subjects, unsure, self.is_sampled, self.hazards)
        if by_sets:
            refuse_undeclared_rules(risk_sets, eligibility)
        else:
            refuse_too_many_controls(risk_sets, self.is_sampled, self.hazards, self.outright)
        self.notes += report_unlikely_sample(self)
        if by_sets:
            self.is_declared = True
            self.notes.append(
                "The sets are taken to follow the declared matching and no other. "
                "design.diagnose(data) looks for more in every column."
            )
        self.notes += report_no_chance(self, risk_sets)

    @classmethod
    def draw(
        cls,
        data: pd.DataFrame,
        time: Column,
        event: Column,
        entry: Column | None = None,
        match: Columns | None = None,
        caliper: Mapping[str, float] | None = None,
        counter_match: Columns | None = None,
        *,
        controls_per_case: int | Column = 1,
        per_level: int | Mapping[Any, int] | None = None,
        cases: float | Column | None = None,
        also_sampled: Column | None = None,
        reuse: bool = True,
        future_cases: bool = True,
        id: Column | None = None,
        rng: Seed = None,
    ) -> Self:
        """Draw each case's controls, without replacement, from the others who are eligible.

        A case with too few eligible controls, or with too few unused ones under ``reuse=False``,
        gets those that there are, and keeps its set.

        Parameters
        ----------
        controls_per_case : int, str or Series
            The number of controls, or a column with each case's number. Under counter-matching
            the case and its controls are shared equally among the levels.
        per_level : int or mapping, optional
            In its place, under counter-matching: a set's number of members from each level.
        cases : int, float, str or Series, optional
            Sample for only some cases: a number or a fraction to choose at random, or an
            indicator of those to take.
        reuse, future_cases : bool
            With False, a control serves in one set only; and no case is ever a control.
        rng : int or Generator, optional
            The same seed draws the same sets, whatever the order of the rows.
        """
        if per_level is not None and not np.array_equal(controls_per_case, 1):
            raise ValueError("Give controls_per_case or per_level, and not both.")
        reader = CohortReader(data, id)
        rules = MatchingRules.read(reader, time, event, entry, match, caliper, counter_match)
        rules = rules.restricted(reuse=reuse, future_cases=future_cases)
        generator, id_order = np.random.default_rng(rng), reader.subjects.id_order()
        at_random = isinstance(cases, Real)
        chosen = id_order[marked_cases(reader, rules, None if at_random else cases)[id_order]]
        if at_random:
            chosen = generator.choice(chosen, number_of_cases(cases, len(chosen)), replace=False)
        chosen = chosen[np.argsort(rules.event_times[chosen], kind="stable")]
        wanted = wanted_controls(reader, rules, chosen, controls_per_case, per_level)
        plan, eligibility = plan_sets(rules, chosen, wanted)
        risk_sets = fill_sets(plan, eligibility, id_order, generator)
        design = cls.__new__(cls)
        design._set_up(reader, risk_sets, eligibility, at_random, also_sampled)
        design.notes += report_no_chance(design, risk_sets)
        return design

    def _set_up(
        self,
        reader: CohortReader,
        risk_sets: SampledRiskSets,
        eligibility: Eligibility,
        random_cases: bool,
        also_sampled: Column | None,
        is_sampled: Bools | None = None,
    ) -> None:
        rules = risk_sets.rules
        self.risk_sets, self.random_cases = risk_sets, random_cases
        self.hazards = control_hazards(risk_sets, eligibility)
        self.outright = np.zeros(len(reader.subjects))
        self.outright[rules.is_case if random_cases else risk_sets.cases] = self.case_fraction
        if is_sampled is None:
            is_sampled = self.in_sets
        outcome_names = [reader.names["event"], reader.names["time"]]
        if also_sampled is not None:
            certain = reader.event(also_sampled, "also_sampled")
            is_sampled, self.outright[certain] = is_sampled | certain, 1.0
            outcome_names.append(reader.names["also_sampled"])
        refuse_barred_cases(reader.subjects, rules, self.outright)
        entered = {reader.names["entry"]: rules.entries} if rules.entries.any() else {}
        super().__init__(
            reader.cohort,
            is_sampled,
            inclusion_probabilities(self.hazards, self.outright),
            selected_on=rules.variables() | entered,
            outcome_names=tuple(outcome_names),
        )

    def smooth(
        self, formula: str | None = None, data: pd.DataFrame | None = None
    ) -> SmoothedNestedCaseControl:
        """Return the same sample, with the non-cases' probabilities from a logistic model.

        Under very fine matching Samuelsen's probabilities are erratic, and zero for some. A model
        lets similar subjects stand for them, at the price of depending on its form. It suits
        quantities such as age, and not many small groups such as centres or families.

        Parameters
        ----------
        formula : str, optional
            The model's right-hand side, in columns that are known for the whole cohort. The
            default has the follow-up and the main effects of the matched variables.
        data : DataFrame, optional
            The cohort, with a row a subject; needed with ``formula``.
        """
        return SmoothedNestedCaseControl(self, formula, data)

    def _valid_without_reach(self, analysis: Analysis) -> list[str]:
        return name_conditional_fit(self.risk_sets, self.reach, analysis) + recommend_smoothing(
            self, analysis
        )
