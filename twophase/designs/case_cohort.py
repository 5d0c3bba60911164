"""Case-cohort sampling: a random subcohort, and every case."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace
from functools import cached_property
from numbers import Real
from typing import Any, Self

import numpy as np
import pandas as pd

from twophase._inputs.columns import Column, Columns, Groups
from twophase._numerics.arrays import Bools, Ints
from twophase._support.messages import counted
from twophase._support.parallel import Seed
from twophase.designs.cells import (
    ByStratum,
    CellDesign,
    by_stratum,
    draw_from_cells,
    refuse_sample_alone,
    sample_sizes,
    split_by_case,
    unlisted_subjects,
)
from twophase.designs.chance import is_beyond_chance
from twophase.designs.cohort import CohortReader
from twophase.designs.stratified import Stratified
from twophase.protocols.selection import Selection


class CaseCohort(CellDesign, tag="case-cohort design"):
    """A random subcohort, stratified or not, together with every case.

    Cases have weight 1. The subcohort's non-cases stand for the non-cases of their stratum.

    Parameters
    ----------
    data : DataFrame
        The cohort, or only its sampled rows together with ``cohort_size``.
    event : str or Series
        Whether the subject is a case; with several rows a subject, in any of them.
    subcohort : str or Series
        Whether the subject is in the subcohort, case or not.
    strata : str, Series or list of them, optional
        The strata from which the subcohort was drawn.
    cohort_size : int or mapping, optional
        The size of the cohort, cases included; by stratum if there are strata. It is required if
        everyone in the data is sampled; a census gives its number of subjects.
    id : str, optional
        The column of subjects' ids. The default is the index.
    """

    def __init__(
        self,
        data: pd.DataFrame,
        event: Column,
        subcohort: Column,
        strata: Columns | None = None,
        *,
        cohort_size: ByStratum | None = None,
        id: Column | None = None,
    ) -> None:
        reader = CohortReader(data, id)
        groups = reader.groups(strata, "strata")
        in_subcohort = reader.indicator(subcohort, "subcohort")
        self._set_up(reader, event, in_subcohort, groups, unlisted_subjects(cohort_size, groups))
        refuse_sample_alone(self.is_sampled, cohort_size)
        if imbalance := self._imbalance(np.flatnonzero(self.is_case)):
            raise ValueError(
                f"{reader.names['subcohort']!r} is not a random subcohort: it holds {imbalance}. It "
                "must mark those who were drawn whatever their outcome, not everyone who was "
                "measured, nor the non-cases alone; and strata= must name any strata of the draw. "
                "If only the sample of non-cases is known, declare a CaseControl design."
            )
        self.refuse_empty_cells()

    @classmethod
    def draw(
        cls,
        data: pd.DataFrame,
        event: Column,
        size: ByStratum | None = None,
        fraction: ByStratum | None = None,
        strata: Columns | None = None,
        *,
        id: Column | None = None,
        rng: Seed = None,
    ) -> Self:
        """Draw a subcohort, whatever the subjects' outcomes, and add the cases.

        Parameters
        ----------
        size : int or mapping, optional
            The subcohort's size in each stratum, or a total. A total is shared in proportion to
            the strata's sizes, with at least two from each.
        fraction : float or mapping, optional
            Its share of the cohort, or of each stratum. Give this or ``size``.
        rng : int or Generator, optional
            The same seed draws the same ids, whatever the order of the rows.
        """
        reader = CohortReader(data, id)
        groups = reader.groups(strata, "strata")
        if size is not None and fraction is None:
            sizes = sample_sizes(size, groups)
        elif fraction is not None and size is None:
            sizes = _sizes_from(fraction, groups)
        else:
            raise ValueError("Give the subcohort's size or its fraction, and not both.")
        uniforms = reader.subjects.uniforms(np.random.default_rng(rng))
        in_subcohort = draw_from_cells(groups.codes, sizes, uniforms)
        design = cls.__new__(cls)
        design._set_up(reader, event, in_subcohort, groups, unlisted_subjects(None, groups))
        design.refuse_empty_cells()
        return design

    def _set_up(
        self,
        reader: CohortReader,
        event: Column,
        in_subcohort: Bools,
        strata: Groups,
        unlisted: Ints,
    ) -> None:
        self.is_case = reader.event(event, "event")
        self.in_subcohort = in_subcohort
        self.strata = strata
        name = reader.names["event"]
        super().__init__(
            reader.cohort,
            self.is_case | in_subcohort,
            split_by_case(strata, self.is_case, name),
            np.column_stack([unlisted, np.zeros_like(unlisted)]).ravel(),
            selected_on=strata.to_columns(),
            outcome_names=(name,),
        )

    def _declare(self, known: Selection) -> Selection:
        return replace(known, is_case=self.is_case, cells=self.cells)

    def _imbalance(self, cases: Ints, *, only_excess: bool = False) -> str:
        """Describe the subcohort's share of some cases, if a random draw cannot explain it."""
        stratum_sizes = self.cell_sizes.reshape(-1, 2).sum(axis=1)
        fractions = self.strata.counts(self.in_subcohort) / stratum_sizes
        members, chances = self.in_subcohort[cases], fractions[self.strata.codes[cases]]
        if not is_beyond_chance(members, chances) or (
            only_excess and members.sum() < chances.sum()
        ):
            return ""
        return (
            f"{members.sum():,} of the {counted(len(cases), 'case')}, where about "
            f"{chances.sum():,.0f} are expected"
        )

    def require_trait(self, flagged: Ints, what: str) -> None:
        """Refuse a trait that picks out the subcohort.

        The cases show this, since they are sampled whether they are in it or not.
        """
        if imbalance := self._imbalance(flagged[self.is_case[flagged]], only_excess=True):
            raise ValueError(
                f"{what} follows membership of the subcohort, which should be random: among the "
                f"subjects that it marks, the subcohort holds {imbalance}. Check that the design's "
                f"event= ({self.outcome_names[0]!r}) and subcohort= are not swapped. To analyse the "
                "subcohort alone, give design.subcohort as the design."
            )

    @cached_property
    def subcohort(self) -> Stratified:
        """The subcohort alone, as a design; ``design.subcohort.sampled`` flags its members."""
        unlisted = (self.cell_sizes - self.cells.counts())[::2]
        return Stratified.from_arrays(self.cohort, self.in_subcohort, self.strata, unlisted)

    def require_subcohort(
        self, who: str, members: Ints, is_case: Bools, *, failed_assays: bool = False
    ) -> Stratified:
        """Return the subcohort, if the estimator's cases are this design's."""
        differs = is_case != self.is_case[self.sample[members]]
        if differs.any():
            subjects = self.subjects.describe(self.sample[members][differs])
            event = self.outcome_names[0]
            self.refuse(who, f"the design's own endpoint, {event!r}, which differs for {subjects}")
        return self.subcohort

    @property
    def baseline_strata(self) -> Ints:
        """Each subject's sampling stratum."""
        return self.strata.codes

    @property
    def description(self) -> str:
        """The design in a few words."""
        names = ", ".join(self.strata.names)
        return f"case-cohort, stratified by {names}" if names else "case-cohort"

    def _own_columns(self) -> dict[str, Any]:
        return {"case": self.is_case, "subcohort": self.in_subcohort}

    def _own_facts(self) -> dict[str, Any]:
        size, cases = self.in_subcohort.sum(), (self.in_subcohort & self.is_case).sum()
        return {
            "Cases": self.is_case.sum(),
            "Subcohort": f"{size:,} ({size / self.cohort_size:.1%}), of whom {cases:,} are cases",
        }


def _sizes_from(fraction: ByStratum, strata: Groups) -> Ints:
    available = strata.counts()
    mapped = isinstance(fraction, (Mapping, pd.Series))
    shares = by_stratum(fraction, strata, "fraction") if mapped else [fraction]
    if not all(isinstance(share, Real) and 0 < float(share) <= 1 for share in shares):
        raise ValueError(f"fraction must be above 0 and at most 1; got {fraction!r}.")
    sizes = np.rint(np.array(shares) * available).astype(np.intp)
    return np.clip(sizes, np.minimum(available, 2), available)
