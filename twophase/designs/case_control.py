"""Case-control sampling from a cohort: unmatched, frequency-matched or balanced."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace
from functools import cached_property
from numbers import Real
from typing import Any, Self

import numpy as np
import pandas as pd

from twophase._inputs.columns import Column, Columns, Groups, truth_of
from twophase._numerics.arrays import Bools, Floats, Ints
from twophase._support.messages import check_count, counted, some
from twophase._support.parallel import Seed
from twophase._support.warnings import WeightWarning, warn
from twophase.designs.cells import (
    ByStratum,
    CellDesign,
    allocate,
    by_stratum,
    draw_from_cells,
    refuse_sample_alone,
    split_by_case,
    unlisted_subjects,
)
from twophase.designs.cohort import CohortReader
from twophase.designs.reach import Analysis, Reach
from twophase.protocols.selection import Selection


class CaseControl(CellDesign, tag="case-control design"):
    """Cases and controls drawn at random from a cohort, within matching strata or not.

    Each stratum's sampled cases stand for its cases, and its sampled controls for its non-cases.

    Parameters
    ----------
    data : DataFrame
        The cohort, or only its sampled rows together with ``cohort_size``.
    outcome : str or Series
        Whether the subject is a case; with several rows a subject, in any of them.
    sampled : str or Series
        Whether the subject was sampled, as a case or as a control.
    match : str, Series or list of them, optional
        The strata of frequency matching, or of a balanced design. Cut a continuous variable into
        the bands that were matched on.
    cohort_size : int or mapping, optional
        The size of the cohort, by stratum if there are strata; the data must then hold every case.
        If it does not, give the size of each cell: ``{0: non_cases, 1: cases}``, or with strata
        ``{(stratum, 0): non_cases, (stratum, 1): cases, ...}``.
    id : str, optional
        The column of subjects' ids. The default is the index.

    Notes
    -----
    Matching gives the controls of a stratum with no case no chance of selection. They are counted
    in a ``WeightWarning``, and an analysis that would be biased without them is refused.
    """

    valid_estimators = "GLM, weighted or with estimator='offset', and weighted CoxPH"

    def __init__(
        self,
        data: pd.DataFrame,
        outcome: Column,
        sampled: Column,
        match: Columns | None = None,
        *,
        cohort_size: ByStratum | None = None,
        id: Column | None = None,
    ) -> None:
        reader = CohortReader(data, id)
        strata, cells = _read_cells(reader, outcome, match)
        is_sampled = reader.indicator(sampled, "sampled")
        without_cohort = (
            " With no cohort, only odds ratios can be estimated: fit a binomial GLM with no "
            "design, and the matching strata as terms."
        )
        refuse_sample_alone(is_sampled, cohort_size, without_cohort)
        _require_both_outcomes(reader, cells.counts(is_sampled))
        self._set_up(reader, is_sampled, strata, cells, _unlisted(cohort_size, strata, cells))

    @classmethod
    def draw(
        cls,
        data: pd.DataFrame,
        outcome: Column,
        controls_per_case: float = 1,
        cases: ByStratum | None = None,
        match: Columns | None = None,
        balanced: bool = False,
        *,
        id: Column | None = None,
        rng: Seed = None,
    ) -> Self:
        """Draw cases and controls from the cohort.

        Parameters
        ----------
        controls_per_case : float
            The number of controls for each sampled case. A stratum that is short of controls
            gives all that it has.
        cases : int or mapping, optional
            The number of cases to draw from each stratum, or a total, which is shared in proportion
            to the strata's cases. The default is every case.
        balanced : bool
            Share the controls, and a total of ``cases``, equally among the strata of ``match``.
            What a small stratum cannot give comes from the others.
        rng : int or Generator, optional
            The same seed draws the same ids, whatever the order of the rows.
        """
        reader = CohortReader(data, id)
        strata, cells = _read_cells(reader, outcome, match)
        if not (isinstance(controls_per_case, Real) and 0 < float(controls_per_case) < np.inf):
            raise ValueError(f"controls_per_case must be above 0; got {controls_per_case!r}.")
        if balanced and not strata.names:
            raise ValueError("balanced=True needs match=, the strata to balance.")
        non_cases, all_cases = cells.counts().reshape(-1, 2).T
        drawn = _cases_to_draw(cases, all_cases, strata, balanced)
        if balanced:
            total = min(round(controls_per_case * int(drawn.sum())), non_cases.sum())
            controls = allocate(total, np.ones(len(strata)), non_cases)
        else:
            wanted = np.maximum(np.rint(controls_per_case * drawn), np.minimum(drawn, 2))
            controls = np.minimum(wanted, non_cases).astype(np.intp)
        uniforms = reader.subjects.uniforms(np.random.default_rng(rng))
        sizes = np.column_stack([controls, drawn]).ravel()
        is_sampled = draw_from_cells(cells.codes, sizes, uniforms)
        design = cls.__new__(cls)
        design._set_up(reader, is_sampled, strata, cells, np.zeros_like(sizes))
        short = (controls < np.rint(controls_per_case * drawn)) & (controls == non_cases)
        if short.any() and not balanced:
            design.notes.append(f"Short of controls, so all are sampled: {strata.describe(short)}.")
        return design

    def _set_up(
        self, reader: CohortReader, is_sampled: Bools, strata: Groups, cells: Groups, unlisted: Ints
    ) -> None:
        self.is_case = cells.codes % 2 == 1
        self.strata = strata
        super().__init__(
            reader.cohort,
            is_sampled,
            cells,
            unlisted,
            selected_on=strata.to_columns(),
            outcome_names=(reader.names["outcome"],),
        )
        self.refuse_empty_cells()
        unreached = self.cell_sizes[self._unreached].sum()
        if unreached:
            message = (
                f"Matching gave {counted(unreached, 'subject')} ({unreached / self.cohort_size:.1%} "
                f"of the cohort) no chance of selection, since there is no case in "
                f"{strata.describe(self._unreached[::2])}. Weighted estimates leave them out, "
                "and are refused if that would bias them."
            )
            self.notes.append(warn(WeightWarning, message))
        if self._lone_cells.any():
            self.notes.append(
                f"A single control was matched in {strata.describe(self._lone_cells[::2])}; the "
                "variance there is an upper bound."
            )

    def _declare(self, known: Selection) -> Selection:
        return replace(known, is_case=self.is_case, cells=self.cells)

    @cached_property
    def _unreached(self) -> Bools:
        """Flag the cells of controls whose stratum has no case and no sample."""
        no_case = np.repeat(self.cell_sizes[1::2] == 0, 2)
        return no_case & (self.cell_samples == 0) & (self.cell_sizes > 0)

    @cached_property
    def _lone_cells(self) -> Bools:
        """Flag the cells in which one control is all that the stratum's one case called for."""
        lone = (self.cell_samples == 1) & (self.cell_sizes > 1)
        lone[::2] &= self.cell_samples[1::2] == 1
        lone[1::2] = False
        return lone

    @property
    def _excused_cells(self) -> Bools:
        return self._unreached | self._lone_cells

    @cached_property
    def _lone_controls(self) -> Ints:
        return np.flatnonzero(self._lone_cells[self.cells.codes[self.sample]])

    def phase_two(self, influence: Floats, *, unbiased: bool = True) -> Floats:
        """Apply each cell's variance. A lone control's is taken about zero, which overstates it."""
        applied, lone = super().phase_two(influence, unbiased=unbiased), self._lone_controls
        weights = self.sample_weights[lone, None]
        applied[lone] = weights * (weights - 1) * influence[lone]
        return applied

    def reweight(self, multiplicity: Floats) -> Floats:
        """Recompute each cell's weight. A lone control keeps its own, or it would never vary."""
        weights, lone = super().reweight(multiplicity), self._lone_controls
        weights[lone] = multiplicity[self.sample[lone]] * self.sample_weights[lone]
        return weights

    def require_weights(self) -> None:
        """Allow weighting: each analysis asks ``reach`` about the strata that have no case."""

    @cached_property
    def reach(self) -> Reach:
        """The controls of the strata that have no case, who need not be listed in the data."""
        cells = np.append(self.cells.codes[self.sample], np.flatnonzero(self._unreached))
        is_case = cells % 2 == 1
        return Reach(
            self.sample,
            self.sample_weights,
            1.0 * self.cell_sizes[self._unreached],
            self.cohort_size,
            Groups(cells // 2, self.strata.labels, self.strata.names),
            calipers=[],
            is_case=is_case,
            outright=is_case,
        )

    def _valid_without_reach(self, analysis: Analysis) -> list[str]:
        if not self.reach.has_own_endpoint(analysis):
            return []
        return ["ConditionalLogit of the sampled rows, with the strata as groups=, for odds ratios"]

    @property
    def baseline_strata(self) -> Ints:
        """Each subject's matching stratum."""
        return self.strata.codes

    @property
    def description(self) -> str:
        """The design in a few words."""
        names = ", ".join(self.strata.names)
        return f"case-control, within strata of {names}" if names else "case-control"

    def _own_columns(self) -> dict[str, Any]:
        return {"case": self.is_case}

    def _own_facts(self) -> dict[str, Any]:
        sizes, samples = (
            c.reshape(-1, 2).sum(axis=0) for c in (self.cell_sizes, self.cell_samples)
        )
        return {
            "Cases": f"{samples[1]:,} of {sizes[1]:,}",
            "Controls": f"{samples[0]:,} of {sizes[0]:,}",
        }


def _read_cells(
    reader: CohortReader, outcome: Column, match: Columns | None
) -> tuple[Groups, Groups]:
    strata = reader.groups(match, "match")
    is_case = reader.event(outcome, "outcome")
    name = reader.names["outcome"]
    if is_case.all() or not is_case.any():
        raise ValueError(f"{name!r} has no {'controls' if is_case.any() else 'cases'}.")
    return strata, split_by_case(strata, is_case, name)


def _require_both_outcomes(reader: CohortReader, cell_samples: Ints) -> None:
    """Refuse a sample with no control or no case, which no merging of strata would mend."""
    controls, cases = cell_samples.reshape(-1, 2).sum(axis=0)
    if not (controls and cases):
        raise ValueError(
            f"{reader.names['sampled']!r} marks {counted(cases, 'case')} of "
            f"{reader.names['outcome']!r} and {counted(controls, 'control')}. It must mark everyone "
            "sampled, cases and controls alike. Check that outcome= and sampled= are not swapped."
        )


def _cases_to_draw(
    cases: ByStratum | None, available: Ints, strata: Groups, balanced: bool
) -> Ints:
    if cases is None:
        return available
    if isinstance(cases, (Mapping, pd.Series)):
        sizes = np.array([check_count("cases", n, 0) for n in by_stratum(cases, strata, "cases")])
        short = sizes > available
        if short.any():
            raise ValueError(
                f"cases asks for {some(sizes[short])} from {strata.describe(short)}, where there "
                f"are only {some(available[short])}."
            )
        return sizes
    if check_count("cases", cases) > available.sum():
        raise ValueError(f"cases is {cases:,}, but the cohort has {available.sum():,}.")
    shares: Floats = np.ones(len(strata)) if balanced else available.astype(np.float64)
    return allocate(int(cases), shares, available)


def _unlisted(cohort_size: ByStratum | None, strata: Groups, cells: Groups) -> Ints:
    """Count each cell's subjects that the data does not hold, from sizes by stratum or by cell."""
    if isinstance(cohort_size, (Mapping, pd.Series)):
        sizes = {(k if isinstance(k, tuple) else (k,)): size for k, size in cohort_size.items()}
        if all(len(key) == len(cells.names) for key in sizes):
            status = {False: "non-cases", True: "cases", None: None}
            by_cell = {
                (*key[:-1], status[truth_of(key[-1])] or key[-1]): size
                for key, size in sizes.items()
            }
            return unlisted_subjects(by_cell, cells)
    controls = unlisted_subjects(cohort_size, strata)
    return np.column_stack([controls, np.zeros_like(controls)]).ravel()
