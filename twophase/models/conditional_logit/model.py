"""Conditional logistic regression: its data, its likelihood and its fit."""

from __future__ import annotations

from dataclasses import replace
from functools import partial
from typing import Any, Self

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike

from twophase._inputs.columns import (
    Column,
    Columns,
    Groups,
    as_groups,
    as_indicator,
    as_list,
    cross,
)
from twophase._inputs.formulas.formula import Formula
from twophase._inputs.formulas.limits import check_cells
from twophase._inputs.formulas.terms import Covariates, Terms
from twophase._inputs.rows import Rows
from twophase._inputs.times import FollowUp
from twophase._numerics.arrays import Bools, Floats
from twophase._numerics.conditional import ConditionalLikelihoodAt
from twophase._numerics.newton import Maximum, collapsed, maximize
from twophase.designs.base import Design
from twophase.designs.nested.risk_set_design import matched_design
from twophase.designs.population import population_of
from twophase.designs.sample import Sample, check_design
from twophase.models.arrays import ArrayInput
from twophase.models.conditional_logit.aliquots import own_batches
from twophase.models.conditional_logit.at_risk import check_at_risk
from twophase.models.conditional_logit.data import ConditionalData
from twophase.models.conditional_logit.results import ConditionalLogitResults
from twophase.models.conditional_logit.sets import (
    DesignSets,
    LabelledSets,
    compared_rows,
)
from twophase.models.conditional_logit.solution import ConditionalSolution
from twophase.models.conditional_logit.time_scale import WHO
from twophase.models.cox.solution import MAX_STEP
from twophase.protocols.estimator import MAXITER, Replicate


class ConditionalLogit(ConditionalData, tag="conditional logit"):
    """Conditional logistic regression of matched sets, exact for any number of cases in a set.

    On the sets of a nested case-control study this is Cox's partial likelihood, and the
    coefficients are log hazard ratios. Most users want ``from_formula``.

    Parameters
    ----------
    endog : array_like
        Whether the row is a case; with a design, whether the subject has an event.
    exog : array_like or None
        The covariates, with no constant.
    groups, time, at_risk, counter_match, design
        As in ``from_formula``, with a value for each row.
    strata, offset : array_like, optional
        Each row's baseline stratum, which goes with ``time``, and its offset.
    id : array_like, optional
        With a design, each row's subject. The default is the index.
    """

    title = "Conditional logistic regression"
    _results_class = ConditionalLogitResults
    _data_names = ("offset", "matched", "follow_up", "other_aliquots")

    def __init__(
        self,
        endog: ArrayLike,
        exog: ArrayLike | None,
        groups: ArrayLike | None = None,
        *,
        time: ArrayLike | None = None,
        at_risk: ArrayLike | None = None,
        counter_match: ArrayLike | None = None,
        strata: ArrayLike | None = None,
        offset: ArrayLike | None = None,
        design: Design | None = None,
        id: ArrayLike | None = None,
    ) -> None:
        others = {"time": time, "at_risk": at_risk, "counter_match": counter_match}
        _check_source(design, groups, others)
        if design is None and id is not None:
            raise ValueError("id= matches rows to a design. With groups=, leave it out.")
        if design is None and strata is not None and time is None:
            raise ValueError(
                "strata= is for a baseline hazard, which needs time= and at_risk= too. The "
                "matched sets are groups=."
            )
        given = ArrayInput(
            endog, exog, design, id, groups=groups, strata=strata, offset=offset, **others
        )
        columns = given.columns
        self._set_up(
            as_indicator(columns["endog"]),
            None,
            given.covariates(),
            given.sample,
            None if groups is None else as_groups(columns["groups"]),
            columns,
            subsetted=False,
            outcome=str(columns["endog"].name),
            names=given.names,
            labelled=given.labelled,
        )

    @classmethod
    def from_formula(
        cls,
        formula: str | Formula,
        data: pd.DataFrame,
        design: Design | None = None,
        *,
        groups: Columns | None = None,
        time: Column | None = None,
        at_risk: Column | None = None,
        counter_match: Column | None = None,
        subset: Column | None = None,
    ) -> Self:
        """Make the model from a formula and a frame.

        Parameters
        ----------
        formula : str
            With a design, ``"Surv(time, event) ~ ..."`` or ``"Surv(entry, exit, event) ~ ..."``;
            a member's covariates are those of its row at the set's time. With ``groups``,
            ``"case ~ ..."``, where ``strata(x)`` gives each matching stratum its own baseline.
            Either may have ``offset(x)``. The time may be on any scale that keeps the design's
            risk sets, such as ``time / 365.25``, and risks are then on that scale.
        data : DataFrame
            With a design, the cohort or its sampled rows. With ``groups``, a row for each member
            of each set. After ``PullList.merge``, a subject who was assayed in several batches
            has in each set the values of that set's batch.
        design : NestedCaseControl, optional
            It supplies the sets, the numbers at risk and any counter-matching weights.
        groups : str, Series or list of them, optional
            Each row's matched set, where there is no design. As in R's ``clogit``, ``strata(set)``
            in the formula will do in its place.
        time, at_risk : str or Series, optional
            With ``groups``, for a baseline hazard: the case's time, and the number who were
            eligible for the set, its case included.
        counter_match : str or Series, optional
            With ``groups``: each row's counter-matching level. ``at_risk`` is then of the row's
            own level, and the offset log(at risk / sampled) is added.
        subset : str or Series, optional
            An indicator of the rows to analyse. The others are left out of every set.
        """
        others = {"time": time, "at_risk": at_risk, "counter_match": counter_match}
        formula = Formula.read(formula, data).about(population_of(data, design))
        has_strata = any(factor.is_call_of("strata") for factor in formula.parsed.factors)
        sets_are_strata = has_strata and all(
            own is None for own in (design, groups, *others.values())
        )
        if not sets_are_strata:
            _check_source(design, groups, others)
        sample = Sample.select(data, design, subset=subset, several_rows=formula.has_entry)
        sample, rows = _complete_members(sample, data, formula)
        follow_up = formula.follow_up(rows) if design is not None and formula.is_survival else None
        event = as_indicator(formula.response(rows)) if follow_up is None else follow_up.event
        labels = [as_groups(rows.column(column, "groups")) for column in as_list(groups)]
        sets = cross(labels, len(rows)) if labels else None
        compared = partial(compared_rows, sample, event, follow_up, sets, subset is not None)
        terms, covariates = Terms.learn(formula, rows, intercept=False, compared=compared)
        if sets_are_strata:
            sets, covariates = covariates.strata, replace(covariates, strata=None)
        model = cls.__new__(cls)
        model._set_up(
            event,
            follow_up,
            covariates,
            sample,
            sets,
            {role: rows.column(spec, role) for role, spec in others.items() if spec is not None},
            subsetted=subset is not None,
            outcome=formula.outcome,
            names=terms.names,
            terms=terms,
            frame=data,
            options={"groups": groups, **others, "subset": subset},
        )
        model._use_own_batches(terms, rows)
        return model

    def _set_up(
        self,
        event: Bools,
        follow_up: FollowUp | None,
        covariates: Covariates,
        sample: Sample,
        groups: Groups | None,
        columns: dict[str, pd.Series],
        subsetted: bool,
        **labels: Any,
    ) -> None:
        strata = covariates.strata
        if groups is not None:
            self.matched = LabelledSets.read(groups, event, columns, strata)
        elif strata is not None:
            raise ValueError(
                "The design's sets and matching strata take the place of strata(). Remove it, or "
                "use CoxPH."
            )
        else:
            if not sample.one_row_each:
                if follow_up is None:
                    raise ValueError("Several rows a subject need Surv(entry, exit, event).")
                follow_up.refuse_overlap(sample.subjects, sample.ids)
            self.matched = matched = DesignSets.read(sample, event, follow_up, subsetted)
            rules = matched.design.risk_sets.rules
            strata = rules.strata if rules.strata.names and not rules.calipers else None
        check_cells(len(self.matched.rows), len(labels["names"]))
        self.strata = strata and strata.take(sample.rows[:0])
        self.follow_up, self.has_design = follow_up, groups is None
        self.samples_risk_sets = self.matched.log_weights is not None
        self.lost_rows = groups is not None and (subsetted or bool(sample.notes))
        self.offset, self.has_offset = covariates.offset, covariates.offset is not None
        self._attach(event.astype(np.float64), covariates.exog, sample, **labels)
        self._require_a_comparison()

    def _require_a_comparison(self) -> None:
        if self.matched.is_case.all():
            raise ValueError(f"No matched set has both a case and a control of {self.outcome}.")

    def _use_own_batches(self, terms: Terms, rows: Rows) -> None:
        own = own_batches(terms, rows, self.matched)
        self.matched, self.other_aliquots = own.matched, own.others
        self.failed_aliquots, self.aliquot_notes = own.failed, tuple(own.notes)
        self._require_a_comparison()

    def with_covariates(self, data: pd.DataFrame) -> Self:
        """Return this model on other values of the covariates, in a frame of the same rows."""
        model = super().with_covariates(data)
        if self.other_aliquots is not None:
            rows = Rows(data, self.sample.rows)
            model.other_aliquots = own_batches(self.require_formula(), rows, self.matched).others
        return model

    def _search(
        self, start: Floats | None, maxiter: int, weights: Floats | None = None
    ) -> tuple[Maximum[ConditionalLikelihoodAt], Bools]:
        """Maximise, and flag the coefficients that are infinite."""
        maximum = maximize(
            lambda beta: (
                self.likelihood(beta, weights) if start is not None or beta.any() else self._at_zero
            ),
            np.zeros(len(self.param_names)) if start is None else start * self.scaling.sd,
            maxiter=maxiter,
            max_step=MAX_STEP,
        )
        lost = collapsed(maximum.at.information, self._at_zero.information)
        return maximum, maximum.diverging | lost

    def solve(self, start: Floats | None = None, maxiter: int = MAXITER) -> ConditionalSolution:
        """Find the estimates."""
        self._refuse_collinear(
            self._at_zero.information, self.likelihood.cases.sum(), "constant within matched sets"
        )
        maximum, infinite = self._search(start, maxiter)
        solution = ConditionalSolution(self, maximum.params, maximum.at).found_by(maximum)
        solution.diverging = infinite
        doubts = [own.message for own in check_at_risk(self.matched) if own.is_concern]
        solution.notes += [*self.aliquot_notes, *doubts]
        return solution

    def solution_at(self, params: Floats) -> ConditionalSolution:
        """Describe the model at known estimates."""
        return ConditionalSolution(self, params * self.scaling.sd, self._at(params))

    def refit(self, replicate: Replicate, start: Floats) -> tuple[Floats, Bools]:
        """Return the estimates under other weights, and which of them were not found."""
        weights = self.matched.set_weights(self.sample, replicate)
        maximum, infinite = self._search(start, 100, weights)
        return maximum.params / self.scaling.sd, infinite | (not maximum.converged)

    def _facts(self) -> dict[str, Any]:
        matched, cases = self.matched, self.likelihood.cases
        fewest, most = matched.sizes.min(), matched.sizes.max()
        facts: dict[str, Any] = {} if self.has_design else {"Design": "matched sets"}
        facts |= {"Events": int(cases.sum()), "Sets": len(cases)}
        facts["Set size"] = int(most) if fewest == most else f"{fewest:,} to {most:,}"
        idle = {"Sets with no control": int((cases == matched.sizes).sum())}
        idle["Sets with no case, left out"] = matched.caseless
        idle["Failed aliquots, left out"] = self.failed_aliquots
        return facts | {name: count for name, count in idle.items() if count}


def _check_source(design: Design | None, groups: Any, others: dict[str, Any]) -> None:
    check_design(design)
    if design is None:
        if groups is None or (isinstance(groups, (list, tuple)) and not groups):
            raise ValueError(
                f"{WHO} needs matched sets: give groups=, the column of each row's set, or a "
                "NestedCaseControl design."
            )
        if others["time"] is not None and others["at_risk"] is None:
            raise ValueError(
                "time= is for a baseline hazard, which needs at_risk= too. Give both, or neither."
            )
        return
    design.require_matched_sets(WHO)
    for name, value in ({"groups": groups} | others).items():
        if value is not None:
            raise ValueError(f"{name}= is for sets with no design; a design supplies its own.")


def _complete_members(sample: Sample, data: pd.DataFrame, formula: Formula) -> tuple[Sample, Rows]:
    """Keep the rows that are in a set, and deal with those that lack a variable."""
    if sample.design is not None:
        design = matched_design(sample.design, WHO)
        sample = sample.keep(design.in_sets[design.sample[sample.subjects]])
    rows = Rows(data, sample.rows)
    missing = formula.missing(rows)
    try:
        sample, kept = sample.complete(missing)
    except ValueError as error:
        if sample.design is None:
            raise
        raise ValueError(
            f"{error} Both go with CoxPH. For {WHO}'s coefficients, subset= leaves these subjects "
            "out of their sets."
        ) from None
    return sample, rows.keep(kept)
