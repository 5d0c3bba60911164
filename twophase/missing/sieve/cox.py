"""Cox's model by sieve maximum likelihood."""

from __future__ import annotations

from functools import cached_property, partial
from typing import Any, Self

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike

from twophase._inputs.columns import Column, Columns
from twophase._inputs.formulas.formula import Formula
from twophase._inputs.rows import Rows
from twophase._inputs.times import FollowUp
from twophase._numerics.arrays import Floats
from twophase._numerics.intervals import Intervals
from twophase._numerics.sieve.hazard import HazardEstimate, HazardGrid
from twophase._numerics.sieve.influence import influence
from twophase._numerics.sieve.outcomes import ProportionalHazards
from twophase.designs.base import Design
from twophase.missing.conditioning import Observed
from twophase.missing.sieve.arrays import read_arrays
from twophase.missing.sieve.base import SieveModel, WeightedModel
from twophase.missing.sieve.results import SieveResults
from twophase.models.cox.model import CoxPH
from twophase.models.survival.baseline import Baseline, has_delayed_entry, observed_spans
from twophase.models.survival.hazard_fit import HazardErrors
from twophase.models.survival.results import SurvivalResults


class SieveCoxPHResults(SieveResults, SurvivalResults, tag="sieve Cox fit"):
    """A Cox model fitted by sieve maximum likelihood."""

    model: SieveCoxPH

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        self.notes.append(
            f"Censoring is assumed independent of {', '.join(self.model.expensive)} given the "
            "cheap covariates. A weighted fit does not need that; where the design has weights, "
            "see compare_with_weighted()."
        )

    @cached_property
    def hazard(self) -> HazardEstimate:
        """The baseline's jumps, with their covariance."""
        assert self.solution.fit.hazard is not None
        return self.solution.fit.hazard

    def _drop_subjects(self) -> None:
        self.__dict__.pop("hazard", None)

    def _fit_baseline(self) -> Baseline:
        model, fit = self.model, self.solution.fit
        assert fit.sieve.likelihood.grid is not None
        slots = fit.sieve.likelihood.grid.slots
        return Baseline(
            times=slots.times,
            slot_strata=slots.strata,
            jumps=self.hazard.jumps,
            center=fit.centre,
            shift=0.0,
            strata=model.strata and model.strata.take(slots.strata[:0]),
            observed=observed_spans(model.follow_up, model.strata),
            delayed=has_delayed_entry(model.follow_up, model.sample.subjects),
        )

    def _window_moments(self, windows: Intervals) -> tuple[Floats, Floats]:
        variance, covariance = self.hazard.window_moments(windows)
        hazard = np.exp(self.baseline.log_hazard(windows))
        return variance / hazard**2, covariance / hazard[:, None]

    def _hazard_errors(self, by_slot: Floats, by_params: Floats) -> HazardErrors:
        return HazardErrors(influence=influence(self.solution.fit, by_params, by_slot))


class SieveCoxPH(SieveModel, tag="sieve Cox model"):
    """Cox's model for a whole cohort in which some covariates are measured on only a sample.

    The likelihood averages each unmeasured subject over the distribution of the expensive
    covariates given the cheap ones, which a *sieve* estimates along with everything else. Selection
    may depend in any way on the outcome and the sieve's variables. Ties are Breslow's. Most users
    want ``from_formula``.

    Parameters
    ----------
    endog, status, entry, strata, offset, id : array_like
        As for ``CoxPH``, with a row for every subject of the cohort.
    exog : array_like
        The covariates, with no constant, and NaN where they were not measured.
    expensive : str, int or list of them
        The names or positions of the expensive columns. Interactions need ``from_formula``.
    sieve : array_like, optional
        Each subject's bin, or a matrix of basis functions whose rows sum to one. The default is
        as in ``from_formula``.
    design : design, optional
    """

    title = "Cox regression by sieve maximum likelihood"
    _results_class = SieveCoxPHResults
    _data_names = (*SieveModel._data_names, "status", "entry", "strata")
    has_baseline = True

    def __init__(
        self,
        endog: ArrayLike,
        exog: ArrayLike,
        status: ArrayLike | None = None,
        *,
        expensive: Any,
        sieve: ArrayLike | None = None,
        entry: ArrayLike | None = None,
        strata: ArrayLike | None = None,
        offset: ArrayLike | None = None,
        design: Design | None = None,
        id: ArrayLike | None = None,
    ) -> None:
        status = np.ones(np.shape(endog), dtype=bool) if status is None else status
        others = {"status": status, "entry": entry, "strata": strata, "offset": offset, "id": id}
        given, vectors, labels = read_arrays(endog, exog, expensive, sieve, design, **others)
        follow_up = FollowUp.read(vectors.get("entry"), vectors["endog"], vectors["status"])
        names = [str(vectors[role].name) for role in ("endog", "status")]
        self._set_up(given, self._observe(follow_up), names, **labels)

    @classmethod
    def from_formula(
        cls,
        formula: str | Formula,
        data: pd.DataFrame,
        design: Design | None = None,
        *,
        expensive: str | list[str],
        sieve: str | None = None,
        auxiliary: Columns | None = None,
        independent: str | list[str] | None = None,
        subset: Column | None = None,
    ) -> Self:
        """Make the model from a formula and the whole cohort.

        Parameters
        ----------
        formula : str
            As for ``CoxPH``. Expensive covariates may be in transforms and in interactions.
        data : DataFrame
            A row for every subject of the cohort.
        design : design, optional
            It says who was sampled and what selection depended on. With none, the measured
            subjects are those who have values. A sampled subject who lacks a value is unmeasured.
        expensive : str or list of str
            The columns that only the sample has.
        sieve : str, optional
            Histogram and B-spline factors, which are crossed, as in ``"C(bins)"`` or
            ``"bs(z, df=8) + C(sex)"``. Whatever it leaves out is taken to be independent of the
            expensive covariates. The default conditions on the model's cheap covariates, the entry
            time and the design's variables, and grows with the sample.
        auxiliary : str, Series or list of them, optional
            Further variables for the default sieve, such as a surrogate, or one that selection
            used without the design's knowledge. They must not affect the outcome, given the
            model's covariates.
        independent : str or list of str, optional
            Cheap variables to leave out of the default sieve, because they are known to be
            independent of the expensive covariates, as a randomised treatment is.
        subset : str or Series, optional
            An indicator of the subjects to analyse.
        """
        return cls._from_formula(
            formula,
            data,
            design,
            cls._read_outcome,
            expensive=expensive,
            sieve=sieve,
            auxiliary=auxiliary,
            independent=independent,
            subset=subset,
        )

    def _read_outcome(self, formula: Formula, rows: Rows) -> Observed:
        return self._observe(formula.follow_up(rows))

    def _observe(self, follow_up: FollowUp) -> Observed:
        if not follow_up.event.any():
            raise ValueError("The outcome has no events in the rows analysed.")
        self.status, self.entry = follow_up.event, follow_up.entry
        return Observed(follow_up.event.astype(np.float64), follow_up)

    @property
    def follow_up(self) -> FollowUp:
        """The subjects' entry times, exit times and events."""
        return FollowUp(self.entry, self.endog, self.status)

    def _outcome(self) -> ProportionalHazards:
        strata = None if self.strata is None else self.strata.codes
        grid = HazardGrid.build(self.endog, self.status, self.entry, strata)
        return ProportionalHazards(self.status.astype(np.float64), grid)

    def _weighted(self) -> WeightedModel:
        columns: dict[str, Any] = {"_exit": self.endog, "_event": self.status}
        formula = "Surv(_exit, _event) ~ 1"
        if self.entry is not None:
            columns["_entry"], formula = self.entry, "Surv(_entry, _exit, _event) ~ 1"
        if self.strata is not None:
            columns["_strata"], formula = self.strata.codes, f"{formula} + strata(_strata)"
        return WeightedModel(partial(CoxPH.from_formula, ties="breslow"), columns, formula)

    def _facts(self) -> dict[str, Any]:
        facts: dict[str, Any] = {"Events": int(self.status.sum())}
        if self.strata is not None:
            facts["Strata"] = f"{len(self.strata):,} ({', '.join(self.strata.names)})"
        return facts | super()._facts() | {"Ties": "Breslow"}
