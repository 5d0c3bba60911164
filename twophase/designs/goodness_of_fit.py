"""Goodness-of-fit sampling: favour the subjects whose outcome an existing model predicts worst."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace
from numbers import Real
from typing import Any, Self

import numpy as np
import pandas as pd
from scipy.optimize import brentq

from twophase._inputs.columns import Column, Columns, Groups
from twophase._numerics.arrays import Bools, Floats, Ints, group_sums
from twophase._support.messages import check_count
from twophase._support.parallel import Seed
from twophase.designs.bernoulli import IndependentDesign
from twophase.designs.cells import ByStratum, allocate, sample_sizes, split_by_case
from twophase.designs.cohort import CohortReader
from twophase.designs.external_risk import EXTREME_RISK, RiskSource, read_risk
from twophase.protocols.selection import WORKING_RISK, Selection

DEFAULT_FLOOR = 0.3


class GoodnessOfFit(IndependentDesign, tag="goodness-of-fit design"):
    """Subjects sampled with probability min(1, c D), where D = |event - predicted risk|.

    The risk comes from a model of the cheap covariates. Use ``draw`` to start a study, and the
    constructor to declare one that was sampled independently with known probabilities.

    Parameters
    ----------
    data : DataFrame
        The cohort, or only its sampled rows.
    sampled : str or Series
        Whether the subject was sampled.
    probability : str or Series
        The subject's probability of being sampled. It may be empty for unsampled subjects.
    cohort_size : int, optional
        The size of the cohort, as in ``Bernoulli``.
    id : str, optional
        The column of subjects' ids. The default is the index.
    """

    valid_estimators = "CoxPH and GLM with their default, weighted estimator, SieveCoxPH, SieveGLM"

    def __init__(
        self,
        data: pd.DataFrame,
        sampled: Column,
        probability: Column,
        *,
        cohort_size: int | None = None,
        id: Column | None = None,
    ) -> None:
        reader = CohortReader(data, id)
        inclusion = reader.numbers(probability, "probability")
        name = reader.names["probability"]
        is_sampled = reader.indicator(sampled, "sampled")
        self.cells: Groups | None = None
        self.is_case: Bools | None = None
        self.floor: float | None = None
        self.working_residual: Floats | None = None
        self.fixed_size = False
        super().__init__(
            reader.cohort, is_sampled, inclusion, name=name, selected_on={name: inclusion}
        )
        self._set_cohort_size(cohort_size)

    @classmethod
    def draw(
        cls,
        data: pd.DataFrame,
        event: Column,
        risk: RiskSource,
        time: Column | None = None,
        controls_per_case: float = 1,
        cases: ByStratum | None = None,
        strata: Columns | None = None,
        *,
        entry: Column | None = None,
        floor: float = DEFAULT_FLOOR,
        fixed_size: bool = False,
        id: Column | None = None,
        rng: Seed = None,
    ) -> Self:
        """Draw a sample from the cohort.

        Parameters
        ----------
        event : str or Series
            Whether the subject is a case.
        risk : str, Series, fitted results, PublishedModel or callable
            The external model. A column holds each subject's predicted risk: for a survival
            outcome, by the end of that subject's own follow-up. Results are twophase's or
            statsmodels', fitted from a formula. A callable is called as ``risk(data, times)`` if
            it takes two arguments and ``time`` is given, and otherwise as ``risk(data)``.
        time, entry : str or Series, optional
            The end and the start of follow-up, for a survival model. Give ``time`` also with a
            column of risks that depend on it.
        controls_per_case : float
            The number of non-cases to draw for each case drawn.
        cases : int or mapping, optional
            The number of cases to draw, in all or by stratum. The default is every case.
        strata : str, Series or list of them, optional
            For the balanced design: the non-cases, and a total of ``cases``, are shared equally
            among the strata, as far as their sizes allow.
        floor : float
            No probability is below this share of the mean probability of the subject's stratum
            and case status, which bounds the weights. With 0 there is no bound.
        fixed_size : bool
            Draw exactly the numbers asked for, with the same probabilities. By default subjects
            are drawn independently, and the numbers hold on average.
        rng : int or Generator, optional
            The same seed draws the same ids, whatever the order of the rows.
        """
        if not (isinstance(floor, Real) and 0 <= floor <= 1):
            raise ValueError(f"floor must be between 0 and 1; got {floor!r}.")
        reader = CohortReader(data, id)
        is_case = reader.event(event, "event")
        groups = reader.groups(strata, "strata")
        cells = split_by_case(groups, is_case, reader.names["event"])
        sizes = _cell_sizes(cells, groups, is_case, cases, controls_per_case)
        own_risk, score = read_risk(reader, risk, time, entry)
        inclusion = _probabilities(np.abs(is_case - own_risk), cells.codes, sizes, floor)

        generator = np.random.default_rng(rng)
        uniforms = reader.subjects.uniforms(generator)
        is_sampled = uniforms < inclusion
        if fixed_size:
            is_sampled = _draw_systematically(inclusion, cells.codes, sizes, uniforms, generator)
        selected_on = groups.to_columns()
        if score is not None:
            selected_on[WORKING_RISK] = score
        design = cls.__new__(cls)
        design.cells, design.floor, design.fixed_size = cells, float(floor), bool(fixed_size)
        IndependentDesign.__init__(
            design,
            reader.cohort,
            is_sampled,
            inclusion,
            selected_on=selected_on,
            outcome_names=tuple(reader.names[r] for r in ("event", "time") if r in reader.names),
        )
        design.is_case = is_case
        design.working_residual = is_case + np.log1p(-np.minimum(own_risk, 1 - EXTREME_RISK))
        return design

    def _declare(self, known: Selection) -> Selection:
        if self.cells is None:
            return replace(known, baseline={}, outcome_dependent=known.baseline)
        residual = self.working_residual
        return replace(known, is_case=self.is_case, cells=self.cells, working_residual=residual)

    @property
    def baseline_strata(self) -> Ints | None:
        """Each subject's stratum of balancing."""
        return None if self.cells is None else self.cells.codes // 2

    @property
    def description(self) -> str:
        """The design in a few words."""
        names = ", ".join(self.cells.names[:-1]) if self.cells else ""
        return "goodness-of-fit sample" + (f", balanced on {names}" if names else "")

    def phase_two(self, influence: Floats) -> Floats:
        """Apply the independent variance or, at a fixed size, Hajek's approximation in each cell."""
        if not self.fixed_size or self.cells is None:
            return super().phase_two(influence)
        count, cells, weights = len(self.cells), self.cells.codes[self.sample], self.sample_weights
        room = 1 - self.inclusion[self.sample]
        uncertain = group_sums(cells, (room > 0).astype(np.float64), count)
        weighted = weights[:, None] * influence
        totals = np.where(uncertain > 1, group_sums(cells, room, count), np.inf)
        means = group_sums(cells, room[:, None] * weighted, count) / totals[:, None]
        factor = room * weights * (uncertain / np.maximum(uncertain - 1, 1))[cells]
        return factor[:, None] * (weighted - means[cells])

    def both_phases(self, influence: Floats) -> Floats:
        """Add the two phases."""
        return self.phase_one(influence) + self.phase_two(influence)

    def reweight(self, multiplicity: Floats) -> Floats:
        """Keep the probabilities; at a fixed size, rescale them to the number drawn in each cell."""
        weights = super().reweight(multiplicity)
        if not self.fixed_size or self.cells is None:
            return weights
        count, uncertain = len(self.cells), self.inclusion < 1
        expected = group_sums(self.cells.codes, multiplicity * self.inclusion * uncertain, count)
        drawn = group_sums(self.cells.codes, multiplicity * self.is_sampled * uncertain, count)
        ratio = (expected / np.maximum(drawn, 1))[self.cells.codes]
        return weights * np.where(uncertain, ratio, 1.0)[self.sample]

    def _own_facts(self) -> dict[str, Any]:
        facts: dict[str, Any] = {"Smallest probability": np.nanmin(self.inclusion)}
        if self.floor is not None:
            facts["Floor"] = f"{self.floor:g} of the mean probability in each row below"
            facts["Sampling"] = "fixed size" if self.fixed_size else "independent"
        return facts

    def _own_tables(self) -> list[pd.DataFrame]:
        if self.cells is None or self.floor is None:
            return []
        cells, sizes = self.cells, self.cells.counts()
        expected = group_sums(cells.codes, self.inclusion, len(cells))
        lowest = self.floor * expected / np.maximum(sizes, 1)
        at_floor = (self.inclusion <= lowest[cells.codes] * (1 + 1e-9)) & (self.inclusion < 1)
        table = {
            "cohort": sizes,
            "expected": np.rint(expected).astype(np.intp),
            "sampled": cells.counts(self.is_sampled),
            "floor": lowest,
            "at the floor": cells.counts(at_floor),
        }
        return [pd.DataFrame(table, cells.to_index())[sizes > 0]]


def _cell_sizes(
    cells: Groups, strata: Groups, is_case: Bools, cases: ByStratum | None, ratio: float
) -> Ints:
    """Return the number to draw from each cell: a stratum's non-cases, then its cases."""
    if isinstance(ratio, bool) or not (isinstance(ratio, Real) and 0 < ratio < np.inf):
        raise ValueError(f"controls_per_case must be a positive number; got {ratio!r}.")
    if is_case.all() or not is_case.any():
        raise ValueError(f"{cells.names[-1]!r} must mark some subjects as cases, and not all.")
    controls, case_sizes = cells.counts().reshape(-1, 2).T
    equal = np.ones(len(strata))
    if isinstance(cases, (Mapping, pd.Series)):
        case_sizes = sample_sizes(cases, strata.take(is_case), "cases")
    elif cases is not None:
        if check_count("cases", cases) > case_sizes.sum():
            raise ValueError(f"cases is {cases:,}, but the cohort has {case_sizes.sum():,} cases.")
        case_sizes = allocate(int(cases), equal, case_sizes)
    wanted = round(ratio * case_sizes.sum())
    if wanted > controls.sum():
        raise ValueError(
            f"controls_per_case={ratio:g} asks for {wanted:,} non-cases, but the cohort has "
            f"{controls.sum():,}. Lower it, or draw fewer cases with cases=."
        )
    return np.column_stack([allocate(wanted, equal, controls), case_sizes]).ravel()


def _probabilities(misfit: Floats, cells: Ints, sizes: Ints, floor: float) -> Floats:
    """Solve for the constant that gives each cell its expected size."""
    inclusion = np.zeros(len(cells))
    misfit = np.maximum(misfit, EXTREME_RISK)
    order = np.argsort(cells, kind="stable")
    members = np.split(order, np.cumsum(np.bincount(cells, minlength=len(sizes)))[:-1])
    for own, size in zip(members, sizes, strict=True):
        if size:
            inclusion[own] = _proportional(misfit[own], size / len(own), floor)
    return inclusion


def _proportional(misfit: Floats, fraction: float, floor: float) -> Floats:
    """Return clip(c misfit, floor fraction, 1), with c such that the mean is ``fraction``."""
    if fraction == 1 or floor == 1:
        return np.full(len(misfit), fraction)

    def at(log_constant: float) -> Floats:
        return np.clip(np.exp(log_constant) * misfit, floor * fraction, 1.0)

    bounds = np.log(fraction / misfit.max()) - 1, 1 - np.log(misfit.min())
    return at(brentq(lambda log_constant: at(log_constant).mean() - fraction, *bounds, xtol=1e-14))


def _draw_systematically(
    inclusion: Floats, cells: Ints, sizes: Ints, uniforms: Floats, rng: np.random.Generator
) -> Bools:
    """Lay each cell's probabilities end to end in random order, and take points a unit apart."""
    uncertain = np.flatnonzero(inclusion < 1)
    order = uncertain[np.argsort((cells + uniforms)[uncertain])]
    starts = rng.random(len(sizes))[cells[order]]
    ends = np.cumsum(inclusion[order])
    chosen = inclusion >= 1
    chosen[order] = np.floor(ends - starts) > np.floor(ends - inclusion[order] - starts)
    return chosen
