"""The Cox model: its data, its likelihood and its fit."""

from __future__ import annotations

from functools import partial
from typing import Any, Self

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike

from twophase._inputs.columns import Column
from twophase._inputs.formulas.absorption import Compared
from twophase._inputs.formulas.formula import Formula
from twophase._inputs.formulas.terms import Covariates, Terms
from twophase._inputs.times import FollowUp
from twophase._numerics.arrays import Bools, Floats
from twophase._numerics.newton import collapsed, maximize
from twophase._numerics.partial_likelihood import PartialLikelihoodAt
from twophase._support.messages import check_choice
from twophase._support.warnings import WeightWarning, warn
from twophase.designs.base import Design
from twophase.designs.population import population_of
from twophase.designs.sample import Sample
from twophase.models.arrays import ArrayInput
from twophase.models.conditional_logit.records import refuse_mixed_batches
from twophase.models.cox.corrected import CorrectedSolution, JackknifedSolution
from twophase.models.cox.data import CoxData
from twophase.models.cox.estimators import ESTIMATORS, choose_weighting
from twophase.models.cox.outcome_likelihood import CoxOutcomeLikelihood
from twophase.models.cox.results import CoxPHResults
from twophase.models.cox.solution import MAX_STEP, CoxSolution
from twophase.models.cox.weighting import Weighting
from twophase.protocols.estimator import MAXITER, Replicate
from twophase.protocols.outcome_likelihood import Decoders

TIES = ("efron", "breslow")
_BRESLOW_ONLY = ("self-prentice", "borgan-i")
_TOLERABLE_NOISE = 0.05


class CoxPH(CoxData, tag="Cox model"):
    """Cox's proportional-hazards model, for a full cohort or a two-phase sample.

    The hazard of a row in stratum s is ``h_s(t) exp(x @ params + offset)``. Most users want
    ``from_formula``.

    Parameters
    ----------
    endog : array_like
        The time at which each row ends.
    exog : array_like or None
        The covariates, with no constant.
    status : array_like, optional
        Whether the row ends in an event. By default all do.
    entry, strata, offset : array_like, optional
        Each row's entry time, stratum and offset.
    design, estimator, ties, id
        As in ``from_formula``. Rows are matched to the design by ``id``, or else by index. Plain
        arrays must follow the rows of the design's data, or its sampled rows.
    """

    title = "Cox proportional-hazards regression"
    _results_class = CoxPHResults
    _data_names = ("status", "entry", "offset", "strata")

    def __init__(
        self,
        endog: ArrayLike,
        exog: ArrayLike | None,
        status: ArrayLike | None = None,
        *,
        entry: ArrayLike | None = None,
        strata: ArrayLike | None = None,
        offset: ArrayLike | None = None,
        design: Design | None = None,
        estimator: str = "weighted",
        ties: str | None = None,
        id: ArrayLike | None = None,
    ) -> None:
        status = np.ones(np.shape(endog), dtype=bool) if status is None else status
        given = ArrayInput(
            endog, exog, design, id, status=status, entry=entry, strata=strata, offset=offset
        )
        columns = given.columns
        self._set_up(
            FollowUp.read(columns.get("entry"), columns["endog"], columns["status"]),
            given.covariates(),
            given.sample,
            estimator,
            ties,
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
        estimator: str = "weighted",
        ties: str | None = None,
        id: Column | None = None,
        subset: Column | None = None,
    ) -> Self:
        """Make the model from a formula and a frame.

        Parameters
        ----------
        formula : str
            ``"Surv(time, event) ~ ..."`` or ``"Surv(entry, exit, event) ~ ..."``. The right-hand
            side may have ``strata(x)`` and ``offset(x)``, or be ``1``.
        data : DataFrame
            The cohort, or its sampled rows. Unsampled rows may be empty.
        design : design, optional
            How the measured subjects were chosen. None means that everyone was measured.
        estimator : str
            ``"weighted"`` works under any design that has weights, and is corrected for thin risk
            sets and small samples. ``"ipw"`` is the textbook weighted fit, as R's survey gives it.
            With no design the two are the same. A ``CaseCohort`` design also allows ``"prentice"``,
            ``"self-prentice"``, ``"lin-ying"``, ``"barlow"``, ``"borgan-i"``, ``"borgan-ii"`` and
            ``"borgan-iii"``.
        ties : {"efron", "breslow"}, optional
            How tied event times are handled. The default is Efron's method, but
            ``"self-prentice"`` and ``"borgan-i"`` have only Breslow's.
        id : str or Series, optional
            The subject of each row, where subjects have several. The default is the design's.
        subset : str or Series, optional
            An indicator of the rows to analyse. The variance still follows the whole design.
        """
        formula = Formula.read(formula, data).about(population_of(data, design, id))
        sample = Sample.select(data, design, id=id, subset=subset, several_rows=formula.has_entry)
        sample, rows = sample.complete_rows(data, formula)
        follow_up = formula.follow_up(rows)
        periods = partial(Compared.in_periods, follow_up)
        terms, covariates = Terms.learn(formula, rows, intercept=False, compared=periods)
        if design is None and covariates.strata is not None:
            refuse_mixed_batches(data, formula.columns)
        model = cls.__new__(cls)
        model._set_up(
            follow_up,
            covariates,
            sample,
            estimator,
            ties,
            outcome=formula.outcome,
            names=terms.names,
            terms=terms,
            frame=data,
            options={"estimator": estimator, "ties": ties, "id": id, "subset": subset},
        )
        return model

    def _set_up(
        self,
        follow_up: FollowUp,
        covariates: Covariates,
        sample: Sample,
        estimator: str,
        ties: str | None,
        **labels: Any,
    ) -> None:
        check_choice("estimator", estimator, ESTIMATORS)
        ties = _choose_ties(ties, estimator)
        if not follow_up.event.any():
            raise ValueError(f"{labels['outcome']} has no events in the rows analysed.")
        if not sample.one_row_each:
            follow_up.refuse_overlap(sample.subjects, sample.ids)
        self.estimator, self.ties = estimator, ties
        self.status, self.entry = follow_up.event, follow_up.entry
        self.offset, self.strata = covariates.offset, covariates.strata
        self.has_offset = self.offset is not None
        self.recurrent = not sample.one_row_each and bool(
            np.bincount(sample.subjects[self.status]).max() > 1
        )
        self._attach(follow_up.exit, covariates.exog, sample, **labels)
        # This also refuses a design that the estimator cannot use.
        self.published_variance = self.weighting.is_model_based("design")
        sample.require_valid_weights(estimator, follow_up, covariates)

    @classmethod
    def of_sample(
        cls, sample: Sample, follow_up: FollowUp, covariates: Covariates, estimator: str = "ipw"
    ) -> Self:
        """Make the model of rows that have been read already, as a step in another analysis."""
        model, names = cls.__new__(cls), [f"x{j}" for j in range(covariates.exog.shape[1])]
        model._set_up(follow_up, covariates, sample, estimator, None, outcome="time", names=names)
        return model

    def _choose_weighting(self, *arguments: Any) -> Weighting:
        return choose_weighting(self, *arguments)

    def solve(self, start: Floats | None = None, maxiter: int = MAXITER) -> CoxSolution:
        """Find the estimates."""
        objective, zero = self._objective, np.zeros(len(self.param_names))
        unused = [objective(zero)]  # handed over, so that its arrays are freed after the first step
        null = self._null_information = unused[0].information
        within = "in the risk sets" if self.strata is None else "within strata"
        self._refuse_collinear(null, objective.total_weight, f"constant {within}")
        maximum = maximize(
            lambda beta: unused.pop() if unused and start is None else objective(beta),
            zero if start is None else start * self.scaling.sd,
            maxiter=maxiter,
            max_step=MAX_STEP,
        )
        solution = self._solution(maximum.params, maximum.at).found_by(maximum)
        solution.diverging |= collapsed(maximum.at.information, null)
        if self.is_corrected:
            solution.correct()
        elif self.design is not None and len(zero):
            self._report_thin_strata(solution)
            self._report_ties(solution)
        return solution

    def _solution(self, beta: Floats, at: PartialLikelihoodAt) -> CoxSolution:
        if self.is_corrected:
            return CorrectedSolution(self, beta, at)
        return (JackknifedSolution if self.weighting.jackknifed else CoxSolution)(self, beta, at)

    def _report_thin_strata(self, solution: CoxSolution) -> None:
        if self.strata is None or self.weighting.holds_in_thin_strata:
            return
        noise = self._objective.risk_set_noise()
        if noise > _TOLERABLE_NOISE:
            message = (
                f"The strata have so few sampled subjects at risk that estimator={self.estimator!r} "
                f"overstates the coefficients, by roughly {noise:.0%} or more. The default "
                "estimator corrects for this."
            )
            solution.notes.append(warn(WeightWarning, message))

    def _report_ties(self, solution: CoxSolution) -> None:
        sets = self.weighting.risk_sets
        if self.estimator != "prentice" or not sets.has_ties:
            return
        likelihood = self._objective
        tied = likelihood.in_own_terms(likelihood.own_weights) - likelihood.own_weights
        others = tied + sets.event_intervals.totals(likelihood.risk_weights)
        share = float(np.mean(tied / (others + likelihood.own_weights)))
        if share > _TOLERABLE_NOISE:
            solution.notes.append(
                f"Tied cases make up {share:.0%} of a risk set, which pulls Prentice's coefficients "
                "towards zero. The default estimator has no such bias."
            )

    def solution_at(self, params: Floats) -> CoxSolution:
        """Describe the model at known estimates."""
        return self._solution(params * self.scaling.sd, self._at(params))

    def refit(self, replicate: Replicate, start: Floats) -> tuple[Floats, Bools]:
        """Return the estimates under other weights, and which of them were not found."""
        weighting, sd = self.weighting, self.scaling.sd
        objective = weighting.likelihood(replicate) or weighting.cohort_likelihood(replicate)
        maximum = maximize(objective, start * sd, max_step=MAX_STEP)
        lost = collapsed(maximum.at.information, self._null_information)
        return maximum.params / sd, maximum.diverging | lost | (not maximum.converged)

    def _default_cov_type(self) -> str:
        if self.estimator == "barlow":
            return "robust"
        # A subject's repeated events are seldom independent, as the information takes them to be.
        return "robust" if self.recurrent and self.is_likelihood else super()._default_cov_type()

    def outcome_likelihood(
        self, decoders: Decoders, to_impute: bool = True
    ) -> CoxOutcomeLikelihood:
        """Return the whole cohort's likelihood, as a function of some columns."""
        return CoxOutcomeLikelihood(self, decoders, to_impute)

    def _facts(self) -> dict[str, Any]:
        facts: dict[str, Any] = {"Events": int(self.status.sum())}
        if self.strata is not None:
            facts["Strata"] = f"{len(self.strata):,} ({', '.join(self.strata.names)})"
        if self.design is not None:
            facts["Estimator"] = ESTIMATORS[self.estimator]
        return facts | {"Ties": self.ties.title()}


def _choose_ties(ties: str | None, estimator: str) -> str:
    if ties is None:
        return "breslow" if estimator in _BRESLOW_ONLY else "efron"
    check_choice("ties", ties, TIES)
    if ties == "efron" and estimator in _BRESLOW_ONLY:
        raise ValueError(
            f"ties='efron' is not available with estimator={estimator!r}, whose risk sets hold the "
            "subcohort and not the tied cases. Leave ties= out, or use the default estimator."
        )
    return ties
